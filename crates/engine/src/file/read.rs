//! Reads an engine's file. It is mapped, and each way in which it can be broken has its own message.

use super::header::{Blob, Bucket, Header, Shape, StoredTensor};
use super::write::model_hash;
use super::{FORMAT, MAGIC, PAGE, PREFIX_BYTES, hash};
use crate::compiled::Footprint;
use crate::engine::{SavedBucket, Wanted};
use crate::range::Range;
use crate::source::Source;
use crate::specialization::Values;
use crate::{BuildOptions, Shapes};
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use prost::Message;
use rayon::prelude::*;
use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use truexec_error::{ErrorKind, OrKind};
use truexec_onnx::{Model, dtype_from_code};
use truexec_summary::PlanSummary;
use truexec_tensor::{DType, MIN_MAPPED_BYTES, SourceFile, Tensor, map_file};

const REMEDY: &str = "copy it again, or rebuild it with `truexec build`";

/// An engine's file, opened without a device and without reading its weights.
#[derive(Debug)]
pub struct EngineFile {
    header: Header,
    payload: Bytes,
    summary: PlanSummary,
    file: Option<SourceFile>,
    /// What engines and decoders that are made of it must keep to.
    memory_limit: Option<u64>,
}

/// Where an engine came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// The version of truexec that wrote the file.
    pub release: String,
    /// The ONNX file, as the build named it.
    pub source: Option<PathBuf>,
    /// A hash of that model's graph and weights.
    pub source_hash: String,
}

/// How an engine's range is served, in words.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct StoredCoverage {
    /// The most that each bucket holds.
    pub buckets: Vec<String>,
    /// See [`crate::Engine::compiling_shapes`].
    pub compiling: Option<String>,
}

impl Origin {
    /// Whether `model` is the one that the engine was built from.
    pub fn is_of(&self, model: &Model) -> Result<bool> {
        let (graph, weights) = model.to_parts()?;
        Ok(model_hash(&graph, &weights)? == self.source_hash)
    }
}

fn dtype(code: i32) -> Result<DType> {
    dtype_from_code(code.into()).with_context(|| format!("it has the unknown element type {code}"))
}

fn shapes(stored: &BTreeMap<String, Shape>) -> Shapes {
    stored.iter().map(|(name, shape)| (name, shape.to_vec())).collect()
}

impl EngineFile {
    /// Whether `path` is a file that starts like an engine.
    pub fn is_engine(path: impl AsRef<Path>) -> bool {
        let (path, mut start) = (path.as_ref(), [0; 4]);
        // Reading a pipe would take its bytes away.
        path.is_file()
            && std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && MAGIC.starts_with(&start)
    }

    /// Opens a file and checks its header.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let open = || {
            let (bytes, file) = map_file(path, MIN_MAPPED_BYTES)?;
            anyhow::Ok(Self { file: Some(file), ..Self::from_bytes(bytes)? })
        };
        open().with_context(|| format!("cannot load {}", path.display())).or_kind(ErrorKind::BadModel)
    }

    /// Like [`EngineFile::open`], for a file's contents.
    #[doc(hidden)]
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Self> {
        let bytes = bytes.into();
        let reach = |needed: u64| {
            let found = bytes.len();
            ensure!(
                needed <= found as u64,
                "the engine is truncated: it has {found} bytes, and needs {needed}; {REMEDY}"
            );
            Ok(())
        };
        ensure!(
            bytes.starts_with(&MAGIC[..4]),
            "the file is not a truexec engine; `truexec build` makes one from ONNX"
        );
        reach(PREFIX_BYTES as u64)?;
        ensure!(bytes.starts_with(MAGIC), "the engine is damaged, as by a transfer in text mode; {REMEDY}");
        let [format, length] = [8, 12].map(|at| u32::from_le_bytes(std::array::from_fn(|k| bytes[at + k])));
        ensure!(
            format == FORMAT,
            "the engine has format {format}, and this truexec reads format {FORMAT}; update truexec, or rebuild the engine from its ONNX file"
        );
        let end = PREFIX_BYTES + length as usize;
        reach(end.next_multiple_of(PAGE) as u64)?;
        let encoded = &bytes[PREFIX_BYTES..end];
        ensure!(hash(encoded) == bytes[16..PREFIX_BYTES], "the engine's header is damaged; {REMEDY}");
        let header = Header::decode(encoded).context("the engine's header is malformed")?;
        ensure!(!header.prepared.is_empty(), "the engine's header is malformed: it names no shapes");
        let summary = serde_json::from_str(&header.summary).context("the engine's header is malformed")?;
        let start = end.next_multiple_of(PAGE);
        let file = Self { header, payload: bytes.slice(start..), summary, file: None, memory_limit: None };
        let ends = file.blobs().into_iter().map(|(_, blob)| blob.offset.saturating_add(blob.length));
        reach(ends.max().unwrap_or(0).saturating_add(start as u64))?;
        Ok(file)
    }

    /// Where the engine came from.
    pub fn origin(&self) -> Origin {
        let Header { release, source, source_hash, .. } = &self.header;
        Origin {
            release: release.clone(),
            source: source.as_ref().map(PathBuf::from),
            source_hash: source_hash.clone(),
        }
    }

    /// What the engine executed where it was built.
    pub fn summary(&self) -> &PlanSummary {
        &self.summary
    }

    /// The options that it was built with, with every shape spelled out.
    pub fn options(&self) -> Result<BuildOptions> {
        let header = &self.header;
        let pins = header.pins.iter().map(|(name, precision)| Ok((name.clone(), precision.parse()?)));
        Ok(BuildOptions {
            precision: header.precision.as_deref().map(str::parse).transpose()?,
            pins: pins.collect::<Result<_>>()?,
            shapes: shapes(&header.prepared[0].shapes),
            min_shapes: shapes(&header.min_shapes),
            max_shapes: shapes(&header.max_shapes),
            prepared_shapes: header.prepared[1..].iter().map(|prepared| shapes(&prepared.shapes)).collect(),
            pad_to_prepared: header.pad_to_prepared,
            skips_padding: header.skips_padding,
            architecture: header.architecture,
            source: self.origin().source,
            ..BuildOptions::default()
        })
    }

    /// How its range was served where it was built, unless a release without buckets wrote it.
    #[doc(hidden)]
    pub fn coverage(&self) -> Option<StoredCoverage> {
        let Header { buckets, compiling, .. } = &self.header;
        let describe = |bucket: &Bucket| match bucket.tokens {
            Some(tokens) => format!("{tokens} tokens"),
            None => shapes(&bucket.bounds).to_string(),
        };
        let compiling = Some(compiling.clone()?).filter(|text| !text.is_empty());
        Some(StoredCoverage { buckets: buckets.iter().map(describe).collect(), compiling })
    }

    /// The model, with its weights in the types that they are stored in.
    pub fn model(&self) -> Result<Model> {
        self.check_unchanged()?;
        self.check("its graph", &self.header.graph)?;
        Model::from_parts(self.bytes(&self.header.graph), self.tensors(&self.header.weights)?)
    }

    /// The model's own type of each weight that is stored in a narrower one.
    #[doc(hidden)]
    pub fn narrowed_weights(&self) -> Result<BTreeMap<String, DType>> {
        let narrowed =
            self.header.weights.iter().filter_map(|weight| Some((&weight.name, weight.model_dtype?)));
        narrowed.map(|(name, code)| Ok((name.clone(), dtype(code)?))).collect()
    }

    /// Reads the whole file, on all cores, and checks every hash.
    pub fn verify(&self) -> Result<()> {
        self.check_unchanged()?;
        self.blobs().par_iter().try_for_each(|(what, blob)| self.check(what, blob))
    }

    /// The same under a memory limit, if there is one. Fails if the opt or the max shapes exceed that.
    #[doc(hidden)]
    pub fn within(self, memory_limit: Option<u64>) -> Result<Self> {
        let file = Self { memory_limit, ..self };
        if let Some(limit) = memory_limit {
            file.source()?.check_ends_of_range(&file.tensors(&file.header.prepared[0].bound_inputs)?)?;
            Footprint { weight_bytes: file.summary.weight_bytes, context_bytes: file.summary.arena_bytes }
                .check_limit(limit)?;
        }
        Ok(file)
    }

    pub(crate) fn source(&self) -> Result<Source> {
        let (options, model) = (self.options()?, self.model()?);
        let range = Range { min: options.min_shapes.clone(), max: options.max_shapes.clone() };
        for prepared in &self.header.prepared {
            let has_all = model.graph.inputs.iter().all(|input| prepared.shapes.contains_key(&input.name));
            ensure!(has_all, "the engine's header is malformed: an input has no shape");
            let is_in_range = range.check(&shapes(&prepared.shapes)).is_ok();
            ensure!(is_in_range, "the engine's header is malformed: its shapes are outside its range");
        }
        let (weight_types, origin) = (self.narrowed_weights()?, Some(self.origin()));
        Ok(Source {
            options: BuildOptions { memory_limit: self.memory_limit, ..options }.suited_to(&model),
            model,
            weight_types,
            range,
            capacities: self
                .header
                .capacities
                .iter()
                .map(|(node, &room)| (node.clone(), room as usize))
                .collect(),
            origin,
            notes: Vec::new(),
            files: self.file.iter().cloned().collect(),
        })
    }

    pub(crate) fn specializations(&self) -> Result<Vec<Wanted>> {
        let prepared = self.header.prepared.iter().map(|prepared| {
            let saved = Some(self.bytes(&prepared.cache)).filter(|cache| !cache.is_empty());
            Ok(Wanted {
                shapes: shapes(&prepared.shapes),
                values: self.tensors(&prepared.bound_inputs)?,
                saved,
            })
        });
        prepared.collect()
    }

    pub(crate) fn saved_buckets(&self) -> Vec<SavedBucket> {
        let saved = |Bucket { bounds, tokens, cache }: &Bucket| SavedBucket {
            bounds: shapes(bounds),
            tokens: tokens.map(|tokens| tokens as usize),
            saved: self.bytes(cache),
        };
        self.header.buckets.iter().filter(|bucket| bucket.cache.length > 0).map(saved).collect()
    }

    fn check_unchanged(&self) -> Result<()> {
        self.file.iter().try_for_each(SourceFile::check_unchanged)
    }

    fn blobs(&self) -> Vec<(String, &Blob)> {
        let Header { graph, weights, prepared, buckets, .. } = &self.header;
        let tensors = weights.iter().chain(prepared.iter().flat_map(|prepared| &prepared.bound_inputs));
        let tensors = tensors.map(|tensor| (format!("the tensor `{}`", tensor.name), &tensor.data));
        let caches =
            prepared.iter().map(|prepared| &prepared.cache).chain(buckets.iter().map(|bucket| &bucket.cache));
        let caches = caches.map(|cache| ("its compiled kernels".into(), cache));
        tensors.chain(caches).chain([("its graph".into(), graph)]).collect()
    }

    fn bytes(&self, blob: &Blob) -> Bytes {
        self.payload.slice(blob.offset as usize..(blob.offset + blob.length) as usize)
    }

    fn check(&self, what: &str, blob: &Blob) -> Result<()> {
        if hash(&self.bytes(blob)) != blob.blake3[..] {
            bail!(
                ErrorKind::BadModel
                    .error(format!("the engine is damaged: the checksum of {what} does not match; {REMEDY}"))
            );
        }
        Ok(())
    }

    fn tensors(&self, stored: &[StoredTensor]) -> Result<Values> {
        let tensor = |StoredTensor { name, dtype: code, shape, data, .. }: &StoredTensor| {
            Ok((name.clone(), Tensor::from_bytes(dtype(*code)?, shape.to_vec(), self.bytes(data))?))
        };
        stored.iter().map(tensor).collect()
    }
}
