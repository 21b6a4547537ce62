//! Cuts calibration data into inferences, one part of it in memory at a time.
//!
//! The first axis of an array counts samples. Data that the model cannot take, or that would spoil the
//! ranges, is refused with the likely cause.

use crate::Feed;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use std::collections::VecDeque;
use truexec_error::{ErrorKind, OrKind};
use truexec_onnx::{Dim, Model, ValueInfo};
use truexec_tensor::{DType, DataReader, Dims, Tensor, Wanted};

/// A stream of inferences' inputs, read from files of calibration data.
pub struct Samples {
    inputs: Vec<ValueInfo>,
    reader: DataReader,
    parts: VecDeque<String>,
    /// The samples that make one inference: the model's batch if that is fixed, and otherwise one.
    batch: usize,
    waiting: VecDeque<Feed>,
    count: usize,
    ranges: Vec<InputRange>,
    notes: Vec<String>,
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
        let none = Self::none(model);
        Ok(Self { parts: none.reader.parts(source).or_kind(ErrorKind::BadInput)?.into(), ..none })
    }

    /// Takes an array for each input, as an `.npz` holds them.
    pub fn from_arrays(model: &Model, arrays: &[(String, Tensor)]) -> Result<Self> {
        let mut samples = Self::none(model);
        let checked = samples.reader.check_constants(|name| arrays.iter().any(|(given, _)| given == name));
        checked
            .and_then(|()| samples.add(arrays).context("cannot calibrate on the data"))
            .or_kind(ErrorKind::BadInput)?;
        Ok(samples)
    }

    fn none(model: &Model) -> Self {
        let inputs = model.graph.inputs.clone();
        let wanted = inputs.iter().filter_map(|input| {
            let sizes = |dims: &Vec<Dim>| {
                (0..).zip(dims).map(|(axis, dim)| dim.size().filter(|_| axis > 0)).collect()
            };
            Some(Wanted::new(&input.name, input.dtype?, input.shape.as_ref().map(sizes)))
        });
        let reader =
            DataReader::new(wanted).with_proto_decoder(|bytes| Ok(truexec_onnx::tensor_from_bytes(bytes)?.1));
        let batch =
            inputs.iter().map(|input| input.shape.as_ref()?.first()?.size()).all_equal_value().ok().flatten();
        let range = |input: &ValueInfo| InputRange {
            name: input.name.clone(),
            least: f64::INFINITY,
            greatest: f64::NEG_INFINITY,
        };
        Self {
            parts: VecDeque::new(),
            reader: reader.keeping_types().refusing_constants(model.graph.initializers.keys().cloned()),
            batch: batch.unwrap_or(1).max(1),
            waiting: VecDeque::new(),
            count: 0,
            ranges: inputs.iter().map(range).collect(),
            notes: Vec::new(),
            inputs,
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
        self.notes.iter().cloned().unique().chain(warning).collect()
    }

    fn read_part(&mut self, part: &str) -> Result<()> {
        let is_empty = std::fs::metadata(part).is_ok_and(|file| file.is_file() && file.len() == 0);
        ensure!(!is_empty, "the file is empty");
        let data = self.reader.read(part)?;
        self.notes.extend(data.notes);
        self.add(&data.tensors)
    }

    fn add(&mut self, arrays: &[(String, Tensor)]) -> Result<()> {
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
                self.notes.push(format!("`{name}` was converted from {} to {dtype}{doubt}", array.dtype()));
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
        for sample in 0..count {
            let slice = |(name, stack): &(&String, Tensor)| {
                let size = stack.bytes().len() / count;
                let bytes = stack.bytes().slice(sample * size..(sample + 1) * size);
                anyhow::Ok(((*name).clone(), Tensor::from_bytes(stack.dtype(), &stack.shape()[1..], bytes)?))
            };
            self.waiting.push_back(stacks.iter().map(slice).try_collect()?);
        }
        self.count += count;
        Ok(())
    }

    fn next_feed(&mut self) -> Result<Option<Feed>> {
        while self.waiting.len() < self.batch
            && let Some(part) = self.parts.pop_front()
        {
            self.read_part(&part).with_context(|| format!("cannot calibrate on {part}"))?;
        }
        let (batch, left) = (self.batch, self.waiting.len());
        if batch == 1 || left == 0 {
            return Ok(self.waiting.pop_front());
        }
        if left < batch {
            self.notes.push(format!("the model takes batches of {batch}, so the last {left} of the samples were repeated to fill one"));
        }
        let samples = self.waiting.drain(..batch.min(left)).collect_vec();
        let join = |(position, (name, first)): (usize, &(String, Tensor))| {
            let tensors = || samples.iter().cycle().take(batch).map(|sample| &sample[position].1);
            ensure!(
                tensors().map(Tensor::shape).all_equal(),
                "the model takes batches of {batch}, so the samples of `{name}` need one size"
            );
            let bytes = tensors().map(|tensor| &tensor.bytes()[..]).collect_vec().concat();
            Ok((
                name.clone(),
                Tensor::from_bytes(first.dtype(), [&[batch], &first.shape()[1..]].concat(), bytes)?,
            ))
        };
        samples[0].iter().enumerate().map(join).try_collect().map(Some)
    }
}

impl Iterator for Samples {
    type Item = Result<Feed>;

    fn next(&mut self) -> Option<Result<Feed>> {
        self.next_feed().or_kind(ErrorKind::BadInput).transpose()
    }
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
