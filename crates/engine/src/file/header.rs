//! The header of an engine's file, as protocol-buffer messages. Tags are added and never reused.

use prost::Message;
use std::collections::BTreeMap;

#[derive(Clone, Message)]
pub struct Header {
    /// The version of truexec that wrote the file.
    #[prost(string, tag = "1")]
    pub release: String,
    #[prost(string, optional, tag = "2")]
    pub source: Option<String>,
    #[prost(string, tag = "3")]
    pub source_hash: String,
    /// The ONNX model without its weights.
    #[prost(message, required, tag = "4")]
    pub graph: Blob,
    #[prost(message, repeated, tag = "5")]
    pub weights: Vec<StoredTensor>,
    #[prost(string, optional, tag = "6")]
    pub precision: Option<String>,
    #[prost(btree_map = "string, string", tag = "7")]
    pub pins: BTreeMap<String, String>,
    #[prost(uint32, optional, tag = "8")]
    pub architecture: Option<u32>,
    #[prost(btree_map = "string, message", tag = "9")]
    pub min_shapes: BTreeMap<String, Shape>,
    #[prost(btree_map = "string, message", tag = "10")]
    pub max_shapes: BTreeMap<String, Shape>,
    /// The first is for the shapes that the engine was built for.
    #[prost(message, repeated, tag = "11")]
    pub prepared: Vec<Prepared>,
    /// The room that sizes without a bound start with, by node.
    #[prost(btree_map = "string, uint32", tag = "20")]
    pub capacities: BTreeMap<String, u32>,
    /// The first one's summary, in the JSON of reports.
    #[prost(string, tag = "12")]
    pub summary: String,
    #[prost(bool, tag = "13")]
    pub pad_to_prepared: bool,
    #[prost(bool, tag = "23")]
    pub skips_padding: bool,
    #[prost(message, repeated, tag = "21")]
    pub buckets: Vec<Bucket>,
    /// Which shapes compiled at their first use where it was built. Empty if none did; absent in release 0.1.
    #[prost(string, optional, tag = "22")]
    pub compiling: Option<String>,
}

/// A cache, like that of [`Prepared`]. A load works out its buckets anew, and takes what it finds of them here.
#[derive(Clone, Message)]
pub struct Bucket {
    #[prost(btree_map = "string, message", tag = "1")]
    pub bounds: BTreeMap<String, Shape>,
    #[prost(uint64, optional, tag = "2")]
    pub tokens: Option<u64>,
    #[prost(message, required, tag = "3")]
    pub cache: Blob,
}

/// Bytes that follow the header.
#[derive(Clone, Message)]
pub struct Blob {
    /// Counted from the first page after the header.
    #[prost(uint64, tag = "1")]
    pub offset: u64,
    #[prost(uint64, tag = "2")]
    pub length: u64,
    #[prost(bytes = "vec", tag = "3")]
    pub blake3: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Shape {
    #[prost(uint64, repeated, tag = "1")]
    pub sizes: Vec<u64>,
}

#[derive(Clone, Message)]
pub struct StoredTensor {
    #[prost(string, tag = "1")]
    pub name: String,
    /// ONNX's code for the type of the stored elements.
    #[prost(int32, tag = "2")]
    pub dtype: i32,
    /// The code of the model's own type, if the stored one is narrower.
    #[prost(int32, optional, tag = "3")]
    pub model_dtype: Option<i32>,
    #[prost(message, required, tag = "4")]
    pub shape: Shape,
    #[prost(message, required, tag = "5")]
    pub data: Blob,
}

#[derive(Clone, Message)]
pub struct Prepared {
    #[prost(btree_map = "string, message", tag = "1")]
    pub shapes: BTreeMap<String, Shape>,
    #[prost(message, repeated, tag = "2")]
    pub bound_inputs: Vec<StoredTensor>,
    /// The back end's tactics and compiled kernels: a cache that it may find stale.
    #[prost(message, required, tag = "3")]
    pub cache: Blob,
}

impl Shape {
    pub fn of(shape: &[usize]) -> Self {
        Self { sizes: shape.iter().map(|&size| size as u64).collect() }
    }

    pub fn to_vec(&self) -> Vec<usize> {
        self.sizes.iter().map(|&size| size as usize).collect()
    }
}
