//! Writes an engine's file atomically.

use super::header::{Blob, Bucket, Header, Prepared, Shape, StoredTensor};
use super::{FORMAT, MAGIC, PAGE, PREFIX_BYTES, hash, update};
use crate::engine::Shared;
use crate::specialization::{Specialization, Values};
use crate::{Origin, Shapes};
use anyhow::{Context, Result};
use prost::Message;
use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::Path;
use truexec_onnx::dtype_to_code;
use truexec_tensor::{DType, Tensor, release_pages, write_atomically};

const BLOB_ALIGNMENT: usize = 64;
/// A smaller weight saves nothing worth having, and may be folded into a kernel as it is.
const MIN_NARROWED_BYTES: usize = 1024;

/// What follows the header: tensors, each with the type that it is stored in.
#[derive(Default)]
struct Payload {
    pieces: Vec<(Tensor, DType)>,
    length: usize,
}

/// Gives `take` the bytes of `tensor` in `dtype`, a piece at a time, so that no weight is in memory twice.
fn stream(tensor: &Tensor, dtype: DType, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    const PIECE_BYTES: usize = 1 << 24;
    let (all, own) = (tensor.bytes(), tensor.dtype());
    for piece in all.chunks(PIECE_BYTES) {
        if dtype == own {
            take(piece)?;
        } else {
            let part = Tensor::from_bytes(own, [piece.len() / own.size()], all.slice_ref(piece))?;
            take(truexec_cpu::cast(&part, dtype)?.bytes())?;
        }
        release_pages(piece);
    }
    Ok(())
}

fn hash_as(tensor: &Tensor, dtype: DType) -> Result<blake3::Hash> {
    let mut hasher = blake3::Hasher::new();
    stream(tensor, dtype, |piece| {
        update(&mut hasher, piece);
        Ok(())
    })?;
    Ok(hasher.finalize())
}

impl Payload {
    fn add(&mut self, tensor: &Tensor, dtype: DType) -> Result<Blob> {
        let (offset, length) = (self.length as u64, tensor.len() * dtype.size());
        self.pieces.push((tensor.clone(), dtype));
        self.length += length.next_multiple_of(BLOB_ALIGNMENT);
        Ok(Blob { offset, length: length as u64, blake3: hash_as(tensor, dtype)?.as_bytes().to_vec() })
    }

    fn add_bytes(&mut self, bytes: Vec<u8>) -> Result<Blob> {
        self.add(&Tensor::from_bytes(DType::U8, [bytes.len()], bytes)?, DType::U8)
    }

    fn add_tensor(
        &mut self,
        name: &str,
        tensor: &Tensor,
        dtype: DType,
        model_dtype: DType,
    ) -> Result<StoredTensor> {
        Ok(StoredTensor {
            name: name.into(),
            dtype: dtype_to_code(dtype) as i32,
            model_dtype: (model_dtype != dtype).then(|| dtype_to_code(model_dtype) as i32),
            shape: Shape::of(tensor.shape()),
            data: self.add(tensor, dtype)?,
        })
    }

    fn add_prepared(&mut self, specialization: &Specialization) -> Result<Prepared> {
        let bound = specialization.bound.iter();
        let bound = bound.map(|(name, tensor)| self.add_tensor(name, tensor, tensor.dtype(), tensor.dtype()));
        Ok(Prepared {
            shapes: shapes(&specialization.shapes),
            bound_inputs: bound.collect::<Result<_>>()?,
            cache: self.add_bytes(specialization.compiled.executable.save())?,
        })
    }

    fn add_bucket(&mut self, bucket: &Specialization) -> Result<Bucket> {
        Ok(Bucket {
            bounds: shapes(&bucket.shapes),
            tokens: bucket.packing.as_ref().map(|packing| packing.tokens as u64),
            cache: self.add_bytes(bucket.compiled.executable.save())?,
        })
    }
}

fn shapes(shapes: &Shapes) -> BTreeMap<String, Shape> {
    shapes.0.iter().map(|(name, shape)| (name.clone(), Shape::of(shape))).collect()
}

/// The weights that every plan uses only rounded to one narrower type.
fn narrowed(engine: &Shared) -> HashMap<&str, DType> {
    fn of_one(specialization: &Specialization) -> HashMap<&str, DType> {
        let listed = specialization.compiled.plan.narrowed.iter();
        let free = listed.filter(|(name, _)| !specialization.exact_weights.contains(name));
        free.map(|(name, dtype)| (name.as_str(), *dtype)).collect()
    }
    let common = engine.ready().map(|specialization| of_one(specialization)).reduce(|mut common, other| {
        common.retain(|name, dtype| other.get(name) == Some(dtype));
        common
    });
    common.unwrap_or_default()
}

/// Names a model by its content, wherever its weights were stored.
pub fn model_hash(graph: &[u8], weights: &Values) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    hasher.update(graph);
    for tensor in weights.values() {
        hasher.update(hash_as(tensor, tensor.dtype())?.as_bytes());
    }
    Ok(hasher.finalize().to_hex().to_string())
}

pub fn save(engine: &Shared, path: &Path) -> Result<()> {
    let (source, options, narrowed) = (&engine.source, &engine.source.options, narrowed(engine));
    let ((graph, weights), mut payload) = (source.model.to_parts()?, Payload::default());
    let (origin, source_hash) = match &source.origin {
        Some(Origin { source, source_hash, .. }) => (source.clone(), source_hash.clone()),
        None => (options.source.clone(), model_hash(&graph, &weights)?),
    };
    let graph = payload.add_bytes(graph)?;
    let stored = weights.iter().map(|(name, tensor)| {
        let narrow = narrowed.get(name.as_str()).filter(|_| tensor.bytes().len() >= MIN_NARROWED_BYTES);
        let [dtype, model_dtype] =
            [narrow, source.weight_types.get(name)].map(|dtype| dtype.copied().unwrap_or(tensor.dtype()));
        payload.add_tensor(name, tensor, dtype, model_dtype)
    });
    let header = Header {
        release: env!("CARGO_PKG_VERSION").into(),
        source: origin.map(|path| path.to_string_lossy().into()),
        source_hash,
        graph,
        weights: stored.collect::<Result<_>>()?,
        precision: options.precision.map(|precision| precision.to_string()),
        pins: options.pins.iter().map(|(name, precision)| (name.clone(), precision.to_string())).collect(),
        architecture: options.architecture,
        pad_to_prepared: options.pad_to_prepared,
        capacities: source.capacities.iter().map(|(node, &room)| (node.clone(), room as u32)).collect(),
        skips_padding: options.skips_padding,
        buckets: engine.buckets.iter().map(|bucket| payload.add_bucket(bucket)).collect::<Result<_>>()?,
        compiling: Some(engine.compiling.clone().unwrap_or_default()),
        min_shapes: shapes(&source.range.min),
        max_shapes: shapes(&source.range.max),
        prepared: engine
            .prepared
            .iter()
            .map(|prepared| payload.add_prepared(prepared))
            .collect::<Result<_>>()?,
        summary: serde_json::to_string(&engine.prepared[0].summary)?,
    };
    let header = header.encode_to_vec();
    let length = u32::try_from(header.len()).context("the engine's header is over 4 GiB")?;
    write_atomically(path, |file| {
        let mut start =
            [&MAGIC[..], &FORMAT.to_le_bytes(), &length.to_le_bytes(), hash(&header).as_bytes(), &header]
                .concat();
        start.resize((PREFIX_BYTES + header.len()).next_multiple_of(PAGE), 0);
        file.write_all(&start)?;
        let mut padding = 0;
        for (tensor, dtype) in &payload.pieces {
            file.write_all(&[0; BLOB_ALIGNMENT][..padding])?;
            stream(tensor, *dtype, |piece| Ok(file.write_all(piece)?))?;
            let length = tensor.len() * dtype.size();
            padding = length.next_multiple_of(BLOB_ALIGNMENT) - length;
        }
        Ok(())
    })
}
