//! Results as JSON that people can read and diff, and that reads back to the same bits.

use std::io::{self, Write};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::ser::{Formatter, Serializer};

pub(crate) const SCHEMA: u64 = 1;

/// The `"schema": 1` of every document.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Schema(u64);

impl Default for Schema {
    fn default() -> Self {
        Self(SCHEMA)
    }
}

/// JSON with a key on each line, and each list of numbers or names on one.
pub fn to_json(document: &impl Serialize) -> Result<String> {
    let mut bytes = Vec::new();
    document.serialize(&mut Serializer::with_formatter(&mut bytes, KeyPerLine::default()))?;
    Ok(String::from_utf8(bytes)? + "\n")
}

#[derive(Default)]
struct KeyPerLine {
    depth: usize,
    has_keys: bool,
}

impl KeyPerLine {
    fn new_line<W: Write + ?Sized>(&self, writer: &mut W) -> io::Result<()> {
        write!(writer, "\n{:1$}", "", 2 * self.depth)
    }
}

impl Formatter for KeyPerLine {
    fn begin_object<W: Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        (self.depth, self.has_keys) = (self.depth + 1, false);
        writer.write_all(b"{")
    }

    fn begin_object_key<W: Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b"," })?;
        self.new_line(writer)
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }

    fn end_object_value<W: Write + ?Sized>(&mut self, _: &mut W) -> io::Result<()> {
        self.has_keys = true;
        Ok(())
    }

    fn end_object<W: Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        self.depth -= 1;
        if self.has_keys {
            self.new_line(writer)?;
        }
        writer.write_all(b"}")
    }
}
