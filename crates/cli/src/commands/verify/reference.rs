//! Where the right outputs of each inference come from: a model in FP32, or the user's files.

use crate::console::note;
use anyhow::{Context, Result};
use itertools::Itertools;
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use truexec_bench::{Bench, Untuned};
use truexec_build::data_reader;
use truexec_engine::{BuildOptions, DType, Device, Model, Precision, Shapes, ValueInfo};
use truexec_quant::{Batch, Feed, Runner, SampleId, Session, slice_of};
use truexec_tensor::{Tensor, read_npz};

pub fn in_fp32() -> Untuned {
    let mut options = BuildOptions::default();
    options.precision = Some(Precision::Fp32);
    Untuned::like(&Device::cpu(), &options)
}

pub enum Reference<'a> {
    Model { session: Session<'a>, outputs: Vec<String> },
    Expected(Box<Expected>),
}

impl<'a> Reference<'a> {
    pub fn of_model(runner: &'a Untuned, model: Model) -> Result<Self> {
        let outputs = model.graph.outputs.iter().map(|output| output.name.clone()).collect();
        Ok(Self::Model { session: runner.load(model)?, outputs })
    }

    /// The outputs of the whole batch, or those of each of its samples.
    pub fn outputs(&mut self, batch: &Batch) -> Result<Vec<Feed>> {
        match self {
            Self::Model { session, outputs } => {
                let tensors = session(&batch.feed).context("cannot run the reference")?;
                Ok(vec![outputs.iter().cloned().zip(tensors).collect()])
            }
            Self::Expected(expected) if batch.samples.is_empty() => {
                Ok(vec![expected.read(&expected.source.clone())?])
            }
            Self::Expected(expected) => {
                batch.samples.iter().map(|sample| expected.of_sample(sample)).collect()
            }
        }
    }
}

/// The files of `--expected`. Besides the outputs they may hold any of the model's inner tensors.
pub struct Expected {
    source: PathBuf,
    /// Whether `source` has a file for each of the files in `inputs`, and not one for them all.
    is_paired: bool,
    inputs: PathBuf,
    outputs: Vec<ValueInfo>,
    shapes: Shapes,
    inner: HashSet<String>,
    /// The file that was read last, which may hold many samples.
    recent: Option<(PathBuf, Feed)>,
    said: HashSet<String>,
}

impl Expected {
    pub fn new(source: &str, inputs: Option<&str>, bench: &Bench) -> Self {
        let (engine, first) = (bench.engine(), bench.outputs());
        let mut outputs = engine.outputs().to_vec();
        outputs.iter_mut().zip(first).for_each(|(output, (_, tensor))| output.dtype = Some(tensor.dtype()));
        let shapes = first.iter().map(|(name, tensor)| (name, tensor.shape())).collect();
        let computed = engine.graph().nodes.iter().flat_map(|node| &node.outputs);
        let inner =
            computed.filter(|name| !name.is_empty() && first.iter().all(|(output, _)| output != *name));
        Self {
            source: source.into(),
            is_paired: data_reader(&outputs, &shapes).parts(source).is_ok_and(|parts| parts != [source]),
            inputs: inputs.unwrap_or_default().into(),
            inner: inner.cloned().collect(),
            outputs,
            shapes,
            recent: None,
            said: HashSet::new(),
        }
    }

    fn of_sample(&mut self, sample: &SampleId) -> Result<Feed> {
        let file = if self.is_paired { self.twin(Path::new(&*sample.part))? } else { self.source.clone() };
        let (tensors, name) = (self.read(&file)?, file.display());
        if self.is_paired && sample.part_len == 1 {
            return Ok(tensors);
        }
        let position = if self.is_paired { sample.position } else { sample.index };
        let own = |(output, tensor): (String, Tensor)| {
            // The output of a lone sample may have been saved without its batch axis.
            if sample.index == 0
                && self.shapes.0.get(&output).is_some_and(|own| own.get(1..) == Some(tensor.shape()))
            {
                return Ok((output, tensor));
            }
            let count = tensor.shape().first().copied().filter(|&count| position < count);
            let own = count.and_then(|count| slice_of(&tensor, position, count));
            let own = own
                .with_context(|| format!("the first axis of `{output}` in {name} counts too few samples"))?;
            Ok((output, own))
        };
        tensors.into_iter().map(own).collect()
    }

    /// The file or folder that has the name of the input `part`, with any ending.
    fn twin(&self, part: &Path) -> Result<PathBuf> {
        let within = part.strip_prefix(&self.inputs).ok().filter(|rest| !rest.as_os_str().is_empty());
        let plain = self.source.join(within.or(part.file_name().map(Path::new)).unwrap_or(part));
        let endings = ["npz", "npy", "pb", "bin", "raw", ""].into_iter();
        let others =
            endings.flat_map(|ending| [plain.with_extension(ending), plain.with_added_extension(ending)]);
        let is_arrays = !truexec_data::holds_images(&plain.to_string_lossy());
        let mut candidates =
            is_arrays.then(|| plain.clone()).into_iter().chain(others.filter(|other| *other != plain));
        candidates.find(|path| path.exists()).with_context(|| {
            format!("{} has no file that is named like {}", self.source.display(), part.display())
        })
    }

    fn read(&mut self, path: &Path) -> Result<Feed> {
        if let Some((_, tensors)) = self.recent.as_ref().filter(|(known, _)| known == path) {
            return Ok(tensors.clone());
        }
        // The type of an inner tensor matters only for raw bytes, which must be outputs.
        let inner = self.inner_names(path).into_iter().map(|name| {
            let mut tensor = ValueInfo::untyped(name);
            tensor.dtype = Some(DType::F32);
            tensor
        });
        let wanted = self.outputs.iter().cloned().chain(inner).collect_vec();
        let data = data_reader(&wanted, &self.shapes).keeping_types().read(&path.to_string_lossy())?;
        data.notes.into_iter().filter(|text| self.said.insert(text.clone())).for_each(note);
        Ok(self.recent.insert((path.into(), data.tensors)).1.clone())
    }

    /// The inner tensors that `path` may have.
    fn inner_names(&self, path: &Path) -> Vec<String> {
        let text = path.to_string_lossy();
        match path.metadata() {
            Ok(kind) if kind.is_dir() => self.inner.iter().cloned().collect(),
            // Looking into a pipe would take its bytes away.
            Ok(kind) if kind.is_file() => {
                let arrays = read_npz(path).unwrap_or_default().into_iter();
                arrays.map(|(name, _)| name).filter(|name| self.inner.contains(name)).collect()
            }
            _ => self.inner.iter().filter(|name| text.contains(&format!("{name}:"))).cloned().collect(),
        }
    }
}
