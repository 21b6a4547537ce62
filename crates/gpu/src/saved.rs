//! What an engine file keeps of a build: tactics and compiled kernels.
//!
//! Entries are named by hashes of what they were made from. One from another release or GPU is simply
//! never asked for, so this format needs no migration.

use crate::cache::Key;
use prost::Message;

#[derive(Message)]
pub struct Saved {
    /// The GPU that the tactics were timed on.
    #[prost(string, tag = "1")]
    pub gpu: String,
    #[prost(message, repeated, tag = "2")]
    pub choices: Vec<Entry>,
    #[prost(message, repeated, tag = "3")]
    pub images: Vec<Entry>,
    /// The generic kernels for the other shapes of its range.
    #[prost(message, repeated, tag = "4")]
    pub generic: Vec<Entry>,
}

#[derive(Message)]
pub struct Entry {
    #[prost(bytes, tag = "1")]
    key: Vec<u8>,
    #[prost(bytes, tag = "2")]
    contents: Vec<u8>,
}

impl Entry {
    pub fn new(key: &Key, contents: &[u8]) -> Self {
        Self { key: key.to_vec(), contents: contents.to_vec() }
    }
}

impl Saved {
    pub fn generic(&self) -> impl Iterator<Item = (Key, &[u8])> {
        self.generic.iter().filter_map(|entry| Some((entry.key[..].try_into().ok()?, &entry.contents[..])))
    }

    pub fn choice(&self, key: &Key) -> Option<&[u8]> {
        find(&self.choices, key)
    }

    pub fn image(&self, key: &Key) -> Option<&[u8]> {
        find(&self.images, key)
    }
}

fn find<'a>(entries: &'a [Entry], key: &Key) -> Option<&'a [u8]> {
    entries.iter().find(|entry| entry.key == key).map(|entry| &entry.contents[..])
}
