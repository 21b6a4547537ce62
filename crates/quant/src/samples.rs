//! Cuts a data set into inferences, one part of it in memory at a time.
//!
//! The first axis of an array counts samples. Data that the model cannot take, or that would spoil the
//! ranges, is refused with the likely cause.

use crate::{Batch, Feed, Part, SampleId, in_order};
use anyhow::{Context, Result, bail, ensure};
use itertools::{Itertools, izip};
use std::collections::VecDeque;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use truexec_error::{ErrorKind, OrKind};
use truexec_onnx::{Dim, Graph, Model, ValueInfo};
use truexec_tensor::{DType, DataReader, Dims, Tensor, Wanted};

const REPEATED: &str = "were repeated to fill one";

/// A stream of inferences' inputs, read from a data set.
pub struct Samples {
    inputs: Vec<ValueInfo>,
    parts: AssertUnwindSafe<Box<dyn Iterator<Item = Result<Part>> + Send + Sync>>,
    /// The samples that make one inference: the model's batch if that is fixed, and otherwise one.
    batch: usize,
    /// The samples of the present part.
    waiting: VecDeque<Sample>,
    /// The batches that are not full yet, each of one size of sample.
    filling: Vec<Vec<Sample>>,
    count: usize,
    ranges: Vec<InputRange>,
    notes: Vec<String>,
    complete: AssertUnwindSafe<Box<dyn Fn(Feed) -> Result<Feed> + Send + Sync>>,
}

struct Sample {
    id: SampleId,
    feed: Feed,
}

/// The min and the max value that the samples gave an input.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names are the documentation")]
pub struct InputRange {
    pub name: String,
    pub least: f64,
    pub greatest: f64,
}

impl Samples {
    /// Opens an `.npz`, a folder of `NAME.npy` files or of one file for each sample, or `name:FILE,...`.
    pub fn open(model: &Model, source: &str) -> Result<Self> {
        Self::from_files(&model.graph, source)
    }

    /// [`Samples::open`], for the inputs of `graph`.
    #[doc(hidden)]
    pub fn from_files(graph: &Graph, source: &str) -> Result<Self> {
        let reader = reader(graph);
        let files = reader.parts(source).or_kind(ErrorKind::BadInput)?;
        let read = move |file: String| read_part(&reader, &file).with_context(|| cannot_use(&file));
        Ok(Self::from_parts(&graph.inputs, in_order(files).into_iter().map(read)))
    }

    /// Takes an array for each input, as an `.npz` holds them.
    pub fn from_arrays(model: &Model, arrays: &[(String, Tensor)]) -> Result<Self> {
        let mut samples = Self::from_parts(&model.graph.inputs, std::iter::empty());
        let is_given = |name: &String| arrays.iter().any(|(given, _)| given == name);
        let part = Part::new("the data", arrays.into());
        let added = reader(&model.graph).check_constants(is_given).and_then(|()| samples.add(part));
        added.or_kind(ErrorKind::BadInput)?;
        Ok(samples)
    }

    /// Cuts `parts` into inferences that fit `inputs`.
    #[doc(hidden)]
    pub fn from_parts(
        inputs: &[ValueInfo],
        parts: impl Iterator<Item = Result<Part>> + Send + Sync + 'static,
    ) -> Self {
        let batch =
            inputs.iter().map(|input| input.shape.as_ref()?.first()?.size()).all_equal_value().ok().flatten();
        let range = |input: &ValueInfo| InputRange {
            name: input.name.clone(),
            least: f64::INFINITY,
            greatest: f64::NEG_INFINITY,
        };
        Self {
            parts: AssertUnwindSafe(Box::new(parts)),
            batch: batch.unwrap_or(1).max(1),
            waiting: VecDeque::new(),
            filling: Vec::new(),
            count: 0,
            ranges: inputs.iter().map(range).collect(),
            notes: Vec::new(),
            inputs: inputs.into(),
            complete: AssertUnwindSafe(Box::new(Ok)),
        }
    }

    /// Has each inference get the inputs that follow from its samples.
    #[doc(hidden)]
    pub fn completed_by(self, complete: impl Fn(Feed) -> Result<Feed> + Send + Sync + 'static) -> Self {
        Self { complete: AssertUnwindSafe(Box::new(complete)), ..self }
    }

    /// Whether all inferences are sure to have the same shapes.
    pub(crate) fn have_one_shape(&self) -> bool {
        let is_fixed = |dims: &Vec<Dim>| dims.iter().skip(1).all(|dim| dim.size().is_some());
        self.inputs.iter().all(|input| input.shape.as_ref().is_some_and(is_fixed))
    }

    /// Adds to [`Samples::notes`], unless they say so already.
    #[doc(hidden)]
    pub fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// The samples that were read so far.
    pub fn read(&self) -> usize {
        self.count
    }

    /// The range of each input in the samples that were read so far.
    pub fn ranges(&self) -> &[InputRange] {
        &self.ranges
    }

    /// What the user should be told about the samples that were read so far.
    pub fn notes(&self) -> Vec<String> {
        let idle = self.ranges.iter().all(|range| (range.least, range.greatest) == (0.0, 0.0));
        let warning =
            idle.then(|| "every sample is all zeros, so the scales will not fit real data".to_owned());
        self.notes.iter().cloned().chain(warning).collect()
    }

    fn add(&mut self, part: Part) -> Result<()> {
        let Part { name, arrays, mut notes } = part;
        let feeds = self.cut(&arrays, &mut notes).with_context(|| cannot_use(&name))?;
        notes.into_iter().for_each(|note| self.note(note));
        let (part, part_len) = (Arc::<str>::from(name), feeds.len());
        for (position, feed) in feeds.into_iter().enumerate() {
            let id = SampleId { index: self.count + position, part: part.clone(), position, part_len };
            self.waiting.push_back(Sample { id, feed });
        }
        self.count += part_len;
        Ok(())
    }

    /// Each sample of `arrays`, in the types that the model takes.
    fn cut(&mut self, arrays: &[(String, Tensor)], notes: &mut Vec<String>) -> Result<Vec<Feed>> {
        let mut stacks = Vec::new();
        for (input, range) in self.inputs.iter().zip(&mut self.ranges) {
            let name = &input.name;
            let (_, array) = arrays
                .iter()
                .find(|(given, _)| given == name)
                .with_context(|| format!("it has no array for the input `{name}`"))?;
            let stack = stacked(input, array, self.batch)?;
            let dtype = input.dtype.unwrap_or(array.dtype());
            if dtype != array.dtype() {
                let doubt = if array.dtype() == DType::U8 && dtype.is_float() {
                    "; if it holds raw pixels, preprocess them first"
                } else {
                    ""
                };
                notes.push(format!("`{name}` was converted from {} to {dtype}{doubt}", array.dtype()));
            }
            let stack = stack.convert(dtype).with_context(|| format!("`{name}`"))?;
            widen(range, &stack)?;
            stacks.push((name, stack));
        }
        let mut counts = stacks.iter().map(|(_, stack)| stack.shape()[0]);
        let Ok(count) = counts.all_equal_value() else {
            let counts =
                stacks.iter().map(|(name, stack)| format!("{} for `{name}`", stack.shape()[0])).join(", ");
            bail!("the inputs need equally many samples, but the first axis counts {counts}");
        };
        ensure!(count > 0, "it holds no samples");
        let sample = |sample: usize| {
            let slice = |(name, stack): &(&String, Tensor)| {
                let size = stack.bytes().len() / count;
                let bytes = stack.bytes().slice(sample * size..(sample + 1) * size);
                anyhow::Ok(((*name).clone(), Tensor::from_bytes(stack.dtype(), &stack.shape()[1..], bytes)?))
            };
            stacks.iter().map(slice).try_collect()
        };
        (0..count).map(sample).collect()
    }

    /// The next inference, with the samples that it holds. Samples of one size are batched together.
    #[doc(hidden)]
    pub fn next_batch(&mut self) -> Result<Option<Batch>> {
        let samples = self.next_samples().or_kind(ErrorKind::BadInput)?;
        let Some(batch) = samples.map(|samples| joined(samples, self.batch)).transpose()? else {
            return Ok(None);
        };
        Ok(Some(Batch { feed: (self.complete.0)(batch.feed)?, ..batch }))
    }

    fn next_samples(&mut self) -> Result<Option<Vec<Sample>>> {
        loop {
            while let Some(sample) = self.waiting.pop_front() {
                let is_alike = |other: &Sample| {
                    izip!(&other.feed, &sample.feed).all(|(a, b)| a.1.shape() == b.1.shape())
                };
                let known = self.filling.iter().position(|batch| is_alike(&batch[0]));
                let mut batch = known.map_or_else(Vec::new, |position| self.filling.remove(position));
                batch.push(sample);
                if batch.len() == self.batch {
                    return Ok(Some(batch));
                }
                self.filling.push(batch);
            }
            match self.parts.next() {
                Some(part) => self.add(part?)?,
                None => break,
            }
        }
        let (batch, left) = (self.batch, self.filling.iter().map(Vec::len).sum::<usize>());
        if left > 0 && !self.notes.iter().any(|note| note.contains(REPEATED)) {
            self.note(format!(
                "the model takes batches of {batch}, so the last {left} of the samples {REPEATED}"
            ));
        }
        Ok(self.filling.pop())
    }
}

impl Iterator for Samples {
    type Item = Result<Feed>;

    fn next(&mut self) -> Option<Result<Feed>> {
        Some(self.next_batch().transpose()?.map(|batch| batch.feed))
    }
}

fn reader(graph: &Graph) -> DataReader {
    let wanted = graph.inputs.iter().filter_map(|input| {
        let sizes =
            |dims: &Vec<Dim>| (0..).zip(dims).map(|(axis, dim)| dim.size().filter(|_| axis > 0)).collect();
        Some(Wanted::new(&input.name, input.dtype?, input.shape.as_ref().map(sizes)))
    });
    let reader =
        DataReader::new(wanted).with_proto_decoder(|bytes| Ok(truexec_onnx::tensor_from_bytes(bytes)?.1));
    reader.keeping_types().refusing_constants(graph.initializers.keys().cloned())
}

fn cannot_use(part: &str) -> String {
    format!("cannot take samples from {part}")
}

fn read_part(reader: &DataReader, file: &str) -> Result<Part> {
    let is_empty = std::fs::metadata(file).is_ok_and(|file| file.is_file() && file.len() == 0);
    ensure!(!is_empty, "the file is empty");
    let data = reader.read(file)?;
    Ok(Part { name: file.into(), arrays: data.tensors, notes: data.notes })
}

/// One inference of `size` samples, which are repeated if they are fewer.
fn joined(mut samples: Vec<Sample>, size: usize) -> Result<Batch> {
    let join = |(position, (name, first)): (usize, &(String, Tensor))| {
        let tensors = samples.iter().cycle().take(size).map(|sample| &sample.feed[position].1);
        let bytes = tensors.map(|tensor| &tensor.bytes()[..]).collect_vec().concat();
        let shape = [&[size], &first.shape()[1..]].concat();
        anyhow::Ok((name.clone(), Tensor::from_bytes(first.dtype(), shape, bytes)?))
    };
    let feed = match size {
        1 => std::mem::take(&mut samples[0].feed),
        _ => samples[0].feed.iter().enumerate().map(join).try_collect()?,
    };
    Ok(Batch { feed, size, samples: samples.into_iter().map(|sample| sample.id).collect() })
}

/// `array` with a first axis that counts samples, and then the shape of one sample as the model takes it.
fn stacked(input: &ValueInfo, array: &Tensor, batch: usize) -> Result<Tensor> {
    let shape = array.shape();
    let Some(declared) = &input.shape else {
        return array.reshape([shape.get(..1).unwrap_or(&[1]), &[1], shape.get(1..).unwrap_or(&[])].concat());
    };
    let fits = |sizes: &[usize], dims: &[Dim]| {
        sizes.len() == dims.len()
            && sizes.iter().zip(dims).all(|(&size, dim)| dim.size().is_none_or(|fixed| fixed == size))
    };
    let has_batch = declared.first().is_some_and(|dim| dim.size().is_none_or(|size| size == batch));
    let sample = &declared[usize::from(has_batch)..];
    // One sample, a stack of them, or a stack of batches.
    let leading =
        shape.len().checked_sub(sample.len()).filter(|&leading| leading <= 1 + usize::from(has_batch));
    if let Some(leading) = leading.filter(|&leading| fits(&shape[leading..], sample)) {
        let count = shape[..leading].iter().product();
        return array.reshape([&[count, 1][..=usize::from(has_batch)], &shape[leading..]].concat());
    }
    let last = &shape[shape.len().saturating_sub(sample.len())..];
    let rotated = |steps: usize| last.iter().copied().cycle().skip(steps).take(last.len()).collect_vec();
    let mut hints = String::new();
    if last.len() == 3 && fits(&rotated(2), sample) {
        hints += "; it looks like NHWC, so transpose it to NCHW";
    } else if last.len() == 3 && fits(&rotated(1), sample) {
        hints += "; it looks like NCHW, so transpose it to NHWC";
    }
    if array.dtype() == DType::U8 && input.dtype.is_some_and(DType::is_float) {
        hints += "; uint8 suggests raw pixels, which need the model's preprocessing";
    }
    let wanted = std::iter::once("N".to_owned()).chain(sample.iter().map(Dim::to_string)).join("x");
    bail!("`{}` is {} {}, and N samples of it are {wanted}{hints}", input.name, array.dtype(), Dims(shape))
}

fn widen(range: &mut InputRange, stack: &Tensor) -> Result<()> {
    const RUN: usize = 1 << 20;
    let size = stack.dtype().size();
    for (run, bytes) in stack.bytes().chunks(RUN * size).enumerate() {
        let part = Tensor::from_bytes(stack.dtype(), [bytes.len() / size], stack.bytes().slice_ref(bytes))?;
        for (position, &value) in truexec_cpu::cast(&part, DType::F64)?.values::<f64>()?.iter().enumerate() {
            let sample = || (run * RUN + position) / (stack.len() / stack.shape()[0]);
            // An additive mask may hold minus infinity on purpose.
            let is_mask = || value < 0.0 && truexec_import::is_mask(&range.name);
            ensure!(
                value.is_finite() || is_mask(),
                "sample {} of `{}` holds {value}; mend or remove it",
                sample(),
                range.name
            );
            (range.least, range.greatest) = (range.least.min(value), range.greatest.max(value));
        }
    }
    Ok(())
}
