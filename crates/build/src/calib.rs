//! Calibration data in each form that it can be given in, as a stream of inferences' inputs.

use crate::Prompts;
use anyhow::{Result, bail};
use itertools::Itertools;
use std::fmt;
use std::sync::Arc;
use truexec_engine::Model;
use truexec_onnx::Graph;
use truexec_quant::{Batch, Cache, DataSet, Feed, InputRange, Samples};

/// The inputs of one inference after another.
pub type Feeds = Box<dyn Iterator<Item = Result<Feed>>>;

/// What the ranges of a model's tensors are learned from.
#[derive(Clone)]
#[non_exhaustive]
pub enum Calib {
    /// Files of samples, as [`Samples::open`] takes them, or TensorRT's calibration cache.
    Files(String),
    /// An array for each input, whose first axis counts the samples.
    Arrays(Feed),
    /// Samples in any other form, such as photographs.
    DataSet(DataSet),
    /// Starts a pass over the same inferences each time that it is called. A build may make several.
    Feeds(Arc<dyn Fn() -> Feeds + Send + Sync>),
    /// Nothing: the scales are made up, and the engine is marked as good for timing only.
    Synthetic,
}

impl Calib {
    /// The file of a calibration cache.
    pub(crate) fn cache(&self) -> Option<&str> {
        match self {
            Self::Files(path) if Cache::is_cache(path) => Some(path),
            _ => None,
        }
    }

    #[doc(hidden)]
    pub fn has_samples(&self) -> bool {
        !matches!(self, Self::Synthetic) && self.cache().is_none()
    }

    pub(crate) fn pass(&self, model: &Model) -> Result<Pass> {
        let open = |graph: &Graph| match self {
            Self::Files(source) => Samples::from_files(graph, source),
            Self::Arrays(arrays) => Samples::from_arrays(&Model::new(graph.clone(), model.opset()), arrays),
            Self::DataSet(data_set) => data_set.samples(graph),
            Self::Feeds(_) | Self::Synthetic => bail!("made-up scales have no samples"),
        };
        Ok(match (self, Prompts::of(model)) {
            (Self::Feeds(start), None) => Pass::Feeds(start()),
            (Self::Feeds(start), Some(prompts)) => {
                Pass::Feeds(Box::new(start().map(move |feed| prompts.complete(feed?))))
            }
            (_, None) => Pass::Samples(open(&model.graph)?.into()),
            (_, Some(prompts)) => Pass::Samples(prompts.samples(&model.graph, open)?.into()),
        })
    }

    /// The inputs of the first inference, if it has samples.
    #[doc(hidden)]
    pub fn first_feed(&self, model: &Model) -> Result<Option<Feed>> {
        if self.has_samples() { self.pass(model)?.next().transpose() } else { Ok(None) }
    }
}

impl fmt::Debug for Calib {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Files(source) => write!(formatter, "Files({source:?})"),
            Self::Arrays(arrays) => write!(formatter, "Arrays({arrays:?})"),
            Self::DataSet(data_set) => data_set.fmt(formatter),
            Self::Feeds(_) => formatter.write_str("Feeds(..)"),
            Self::Synthetic => formatter.write_str("Synthetic"),
        }
    }
}

/// One pass over the samples.
pub enum Pass {
    Samples(Box<Samples>),
    Feeds(Feeds),
}

impl Pass {
    /// The next inference, with the samples that it holds where those are known.
    pub fn next_batch(&mut self) -> Result<Option<Batch>> {
        match self {
            Self::Samples(samples) => samples.next_batch(),
            Self::Feeds(feeds) => Ok(feeds.next().transpose()?.map(Batch::whole)),
        }
    }

    /// What the user should be told about the samples so far.
    pub fn notes(&self) -> Vec<String> {
        if let Self::Samples(samples) = self { samples.notes() } else { Vec::new() }
    }

    /// The samples so far, in words.
    pub fn describe(&self) -> String {
        let Self::Samples(samples) = self else { return "the given inferences".into() };
        let range = |InputRange { name, least, greatest, .. }: &InputRange| {
            format!("`{name}` from {} to {}", *least as f32, *greatest as f32)
        };
        let (count, ranges) = (samples.read(), samples.ranges().iter().map(range).join(", "));
        format!("{count} sample{}, with {ranges}", if count == 1 { "" } else { "s" })
    }
}

impl Iterator for Pass {
    type Item = Result<Feed>;

    fn next(&mut self) -> Option<Result<Feed>> {
        match self {
            Self::Samples(samples) => samples.next(),
            Self::Feeds(feeds) => feeds.next(),
        }
    }
}
