//! A data set that can be read again and again, and the pieces that it is streamed in.

use crate::{Feed, Samples};
use anyhow::{Context, Result};
use itertools::{Itertools, izip};
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use truexec_model::InputShapes;
use truexec_onnx::Graph;
use truexec_tensor::Tensor;

/// Samples that are read on demand, so that they need never be in memory together.
#[derive(Clone)]
pub struct DataSet(Arc<AssertUnwindSafe<Box<Start>>>);

type Start = dyn Fn(&Graph) -> Result<Samples> + Send + Sync;

/// The shapes that the inferences of a data set have.
pub struct Extent {
    /// The first inference.
    pub first: Feed,
    /// The min size on each axis.
    pub min: InputShapes,
    /// The max size on each axis.
    pub max: InputShapes,
}

impl DataSet {
    /// A data set of which `start` begins a pass, for the inputs that a graph declares.
    pub fn new(start: impl Fn(&Graph) -> Result<Samples> + Send + Sync + 'static) -> Self {
        Self(Arc::new(AssertUnwindSafe(Box::new(start))))
    }

    /// The arrays that [`Samples::open`] takes.
    pub fn of_files(source: impl Into<String>) -> Self {
        let source = source.into();
        Self::new(move |graph| Samples::from_files(graph, &source))
    }

    /// Starts a pass.
    pub fn samples(&self, graph: &Graph) -> Result<Samples> {
        (self.0.0)(graph)
    }

    /// Finds its shapes, which takes a pass if they may differ.
    #[doc(hidden)]
    pub fn extent(&self, graph: &Graph) -> Result<Extent> {
        let mut samples = self.samples(graph)?;
        let first = samples.next().context("there are no samples")??;
        let mut min: InputShapes =
            first.iter().map(|(name, tensor)| (name.clone(), tensor.shape().into())).collect();
        let mut max = min.clone();
        if !samples.have_one_shape() {
            for feed in samples {
                for (name, tensor) in feed? {
                    let [low, high] =
                        [&mut min, &mut max].map(|shapes| shapes.entry(name.clone()).or_default());
                    for (low, high, &size) in izip!(low, high, tensor.shape()) {
                        (*low, *high) = (size.min(*low), size.max(*high));
                    }
                }
            }
        }
        Ok(Extent { first, min, max })
    }
}

impl fmt::Debug for DataSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("DataSet(..)")
    }
}

/// A file, or a line of one: arrays whose first axis may count several samples.
pub struct Part {
    /// How the user finds it.
    pub name: String,
    /// An array for each input.
    pub arrays: Feed,
    /// What the user should be told about it.
    pub notes: Vec<String>,
}

impl Part {
    /// A part that needs no notes.
    pub fn new(name: impl Into<String>, arrays: Feed) -> Self {
        Self { name: name.into(), arrays, notes: Vec::new() }
    }
}

/// Where a sample is in its data set.
#[derive(Clone, Debug)]
pub struct SampleId {
    /// Its place among all samples.
    pub index: usize,
    /// The name of its [`Part`].
    pub part: Arc<str>,
    /// Its place in that part.
    pub position: usize,
    /// The number of samples in that part.
    pub part_len: usize,
}

impl fmt::Display for SampleId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.part_len {
            1 => formatter.write_str(&self.part),
            _ => write!(formatter, "{}[{}]", self.part, self.position),
        }
    }
}

/// One inference of a data set.
#[derive(Clone, Debug)]
pub struct Batch {
    /// Its inputs.
    pub feed: Feed,
    /// Its batch size.
    pub size: usize,
    /// The samples that it starts with. Any others repeat these. Empty if it is not told apart into samples.
    pub samples: Vec<SampleId>,
}

impl Batch {
    /// An inference that is no part of a data set.
    pub fn whole(feed: Feed) -> Self {
        Self { feed, size: 1, samples: Vec::new() }
    }
}

/// One of `count` equal slices of the first axis, if that axis has this size.
pub fn slice_of(tensor: &Tensor, position: usize, count: usize) -> Option<Tensor> {
    let size = tensor.bytes().len() / count;
    let (_, rest) = tensor.shape().split_first().filter(|(first, _)| **first == count)?;
    Tensor::from_bytes(
        tensor.dtype(),
        [&[1], rest].concat(),
        tensor.bytes().slice(position * size..(position + 1) * size),
    )
    .ok()
}

/// The order of a data set's files: by name, or by number if the names differ in nothing else.
pub fn in_order(mut files: Vec<String>) -> Vec<String> {
    files.sort();
    fn split_at_number(name: &str) -> Option<(&str, u64)> {
        let end = name.rfind(|letter: char| letter.is_ascii_digit())? + 1;
        let start = name[..end].trim_end_matches(|letter: char| letter.is_ascii_digit()).len();
        Some((&name[..start], name[start..end].parse().ok()?))
    }
    if files.iter().map(|name| Some(split_at_number(name)?.0)).all_equal() {
        files.sort_by_cached_key(|name| split_at_number(name).map(|(_, number)| number));
    }
    files
}

/// Inferences that are kept in memory: all that fit a budget, or else evenly spaced ones.
#[derive(Debug)]
pub struct Thinned {
    /// Those that were kept, in order.
    pub feeds: Vec<Feed>,
    /// How many were offered.
    pub offered: usize,
    stride: usize,
    bytes: usize,
}

impl Default for Thinned {
    fn default() -> Self {
        Self { feeds: Vec::new(), offered: 0, stride: 1, bytes: 0 }
    }
}

impl Thinned {
    const MAX_BYTES: usize = 256 << 20;

    /// Offers the next inference.
    pub fn push(&mut self, feed: Feed) {
        let bytes = |feed: &Feed| feed.iter().map(|(_, tensor)| tensor.bytes().len()).sum::<usize>();
        if self.offered.is_multiple_of(self.stride) {
            self.bytes += bytes(&feed);
            self.feeds.push(feed);
        }
        self.offered += 1;
        if self.bytes > Self::MAX_BYTES && self.feeds.len() > 1 {
            self.feeds = std::mem::take(&mut self.feeds).into_iter().step_by(2).collect();
            (self.stride, self.bytes) = (2 * self.stride, self.feeds.iter().map(bytes).sum());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use truexec_tensor::{Bytes, DType};

    #[test]
    fn files_come_by_number_only_if_nothing_else_tells_them_apart() {
        let ordered = |names: &str| in_order(names.split(' ').map(String::from).collect()).join(" ");
        assert_eq!(ordered("v2/10.npz v2/9.NPZ v2/1.npz"), "v2/1.npz v2/9.NPZ v2/10.npz");
        assert_eq!(ordered("b9.jpg a9.jpg a10.jpg"), "a10.jpg a9.jpg b9.jpg");
    }

    #[test]
    fn what_does_not_fit_is_thinned_evenly() -> Result<()> {
        let (bytes, mut kept) = (Bytes::from(vec![0; 60 << 20]), Thinned::default());
        for number in 0..13 {
            kept.push(vec![(
                number.to_string(),
                Tensor::from_bytes(DType::U8, [bytes.len()], bytes.clone())?,
            )]);
        }
        assert_eq!(kept.feeds.iter().map(|feed| &feed[0].0).join(" "), "0 4 8 12");
        Ok(())
    }
}
