//! The weights of a GEMM, seen by input and by output channel, however they are stored.

use crate::Format;
use anyhow::Result;
use std::borrow::Cow;
use truexec_tensor::{DType, Tensor};

/// Independent accumulators, so that a fold over a row is vectorized.
const LANES: usize = 16;

pub struct Weights {
    pub tensor: Tensor,
    /// Whether the first axis counts outputs and the second inputs, or the other way round.
    outputs_first: bool,
    /// Whether the node reads the transpose of `tensor`.
    is_transposed: bool,
    groups: usize,
}

/// Weights in 8 bits, laid out as the float ones are stored.
pub struct Rounded {
    data: Tensor,
    /// One for each output.
    pub scales: Vec<f32>,
}

/// The elements of [`Weights`] as `f32`.
pub struct Matrix<'a> {
    weights: &'a Weights,
    values: Cow<'a, [f32]>,
}

impl Weights {
    pub fn new(tensor: Tensor, outputs_first: bool, is_transposed: bool, groups: usize) -> Self {
        Self { tensor, outputs_first, is_transposed, groups }
    }

    pub fn inputs(&self) -> usize {
        self.tensor.shape()[usize::from(self.outputs_first)] * self.groups
    }

    pub fn outputs(&self) -> usize {
        self.tensor.shape()[usize::from(!self.outputs_first)]
    }

    /// The weights between one input and one output.
    pub fn taps(&self) -> usize {
        self.tensor.shape()[2..].iter().product()
    }

    /// The axis that counts outputs, in the tensor that the node reads.
    pub fn output_axis(&self) -> usize {
        usize::from(self.outputs_first == self.is_transposed)
    }

    /// The 8-bit tensor that the node reads.
    pub fn as_read(&self, rounded: &Rounded) -> Result<Tensor> {
        if self.is_transposed { transposed(&rounded.data) } else { Ok(rounded.data.clone()) }
    }

    /// The weights of about `count` evenly spread outputs, and of equally many from each group. They are
    /// in FP32, since each trial of them would otherwise convert them anew.
    pub fn thinned(&self, count: usize) -> Result<Self> {
        let (inputs, outputs) = (self.inputs() / self.groups, self.outputs());
        let count = count.next_multiple_of(self.groups).min(outputs);
        let (run, mut bytes) = (self.taps() * self.tensor.dtype().size(), Vec::new());
        for (kept, input) in itertools::iproduct!(0..count, 0..inputs) {
            let output = kept * outputs / count;
            let at = if self.outputs_first { output * inputs + input } else { input * outputs + output };
            bytes.extend_from_slice(&self.tensor.bytes()[at * run..][..run]);
        }
        let tensor = Tensor::from_bytes(self.tensor.dtype(), [count, inputs, self.taps()], bytes)?;
        Ok(Self {
            tensor: truexec_cpu::cast(&tensor, DType::F32)?,
            outputs_first: true,
            is_transposed: false,
            ..*self
        })
    }

    pub fn matrix(&self) -> Result<Matrix<'_>> {
        let values = match self.tensor.dtype() {
            DType::F32 => self.tensor.values()?,
            _ => truexec_cpu::cast(&self.tensor, DType::F32)?.values()?.into_owned().into(),
        };
        Ok(Matrix { weights: self, values })
    }
}

/// The greater of two numbers, in the one instruction that `f32::max` is not.
pub fn greater(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

/// The scale that maps `range` to the end of `format`, as a positive number that `dtype` holds.
pub fn scale_for(range: f32, format: Format, dtype: DType) -> f32 {
    let min = if dtype == DType::F16 { 2f32.powi(-24) } else { 1e-30 };
    let scale = if range > 0.0 { range } else { 1.0 } / format.max();
    representable(scale.max(min), dtype)
}

/// The number of `dtype` that is nearest to `value`.
pub fn representable(value: f32, dtype: DType) -> f32 {
    truexec_tensor::Scalar::Float(value.into()).cast(dtype).to_f64() as f32
}

impl Matrix<'_> {
    pub fn is_finite(&self) -> bool {
        self.values.iter().fold(true, |all, value| all & value.is_finite())
    }

    /// For each input, its largest weight.
    pub fn input_maxima(&self) -> Vec<f32> {
        self.fold(false, &vec![1.0; self.weights.outputs()], |weight, _| weight.abs(), greater)
    }

    /// For each input, the sum of the squares of its weights.
    pub fn input_energies(&self) -> Vec<f32> {
        self.fold(false, &vec![1.0; self.weights.outputs()], |weight, _| weight * weight, |a, b| a + b)
    }

    /// For each output, its largest weight once each input's are multiplied by its factor.
    pub fn output_maxima(&self, factors: &[f32]) -> Vec<f32> {
        self.fold(true, factors, |weight, factor| weight.abs() * factor, greater)
    }

    /// Multiplies each input's weights by its factor, and rounds them.
    pub fn round(&self, factors: &[f32], format: Format) -> Result<Rounded> {
        let weights = self.weights;
        let ranges = self.output_maxima(factors).into_iter();
        let scales: Vec<_> = ranges.map(|range| scale_for(range, format, weights.tensor.dtype())).collect();
        let steps_per_unit: Vec<_> = scales.iter().map(|scale| 1.0 / scale).collect();
        let (of_rows, of_columns) = if weights.outputs_first {
            (&steps_per_unit[..], factors)
        } else {
            (factors, &steps_per_unit[..])
        };
        let mut steps = Vec::with_capacity(self.values.len());
        for ((group, of_rows), of_columns) in
            self.groups().zip(self.split(of_rows)).zip(self.split(of_columns))
        {
            let of_columns = self.per_tap(of_columns);
            for (row, of_row) in group.chunks_exact(of_columns.len()).zip(of_rows) {
                let scaled =
                    row.iter().zip(&of_columns).map(|(weight, of_column)| weight * of_column * of_row);
                steps.extend(scaled.map(|step| format.round(step)));
            }
        }
        let data = truexec_cpu::cast(&Tensor::new(weights.tensor.shape(), steps)?, format.dtype())?;
        Ok(Rounded { data, scales })
    }

    /// The outputs for each of `patches`, which hold a value for each input and tap.
    pub fn apply(&self, patches: &[f32]) -> Vec<f32> {
        let (weights, taps, mut results) = (self.weights, self.weights.taps(), Vec::new());
        for patch in patches.chunks_exact(weights.inputs() * taps) {
            if weights.outputs_first {
                for (group, patch) in self.groups().zip(self.split(patch)) {
                    let rows = group.chunks_exact(patch.len());
                    results.extend(rows.map(|row| fold_row(row, patch, |a, b| a * b, |a, b| a + b)));
                }
                continue;
            }
            let mut columns = vec![0.0; weights.outputs() * taps];
            for (row, values) in self.values.chunks_exact(columns.len()).zip(patch.chunks_exact(taps)) {
                let terms = columns.iter_mut().zip(row);
                match values {
                    [value] => terms.for_each(|(total, weight)| *total += weight * value),
                    _ => terms
                        .zip(values.iter().cycle())
                        .for_each(|((total, weight), value)| *total += weight * value),
                }
            }
            results.extend(columns.chunks_exact(taps).map(|taps| taps.iter().sum::<f32>()));
        }
        results
    }

    /// Like [`Self::apply`], with the weights that [`Self::round`] made of these.
    pub fn apply_rounded(&self, rounded: &Rounded, patches: &[f32]) -> Result<Vec<f32>> {
        let steps = truexec_cpu::cast(&rounded.data, DType::F32)?;
        let sums = Matrix { weights: self.weights, values: steps.values()? }.apply(patches);
        Ok(sums.iter().zip(rounded.scales.iter().cycle()).map(|(sum, scale)| sum * scale).collect())
    }

    fn groups(&self) -> impl Iterator<Item = &[f32]> {
        self.split(&self.values)
    }

    fn split<'a>(&self, values: &'a [f32]) -> std::slice::ChunksExact<'a, f32> {
        values.chunks_exact(values.len() / self.weights.groups)
    }

    fn per_tap(&self, values: &[f32]) -> Vec<f32> {
        values.iter().flat_map(|&value| std::iter::repeat_n(value, self.weights.taps())).collect()
    }

    /// Combines, for each output or each input, a term for each of its weights. The term is also given
    /// the element of `others` for the channel at the weight's other end.
    fn fold(
        &self,
        by_output: bool,
        others: &[f32],
        term: impl Fn(f32, f32) -> f32 + Copy,
        combine: impl Fn(f32, f32) -> f32 + Copy,
    ) -> Vec<f32> {
        let row_length = self.values.len() / self.weights.tensor.shape()[0];
        let total = |parts: &[f32]| parts.iter().copied().fold(0.0, combine);
        let mut results = Vec::new();
        for (group, others) in self.groups().zip(self.split(others)) {
            let rows = group.chunks_exact(row_length);
            if by_output == self.weights.outputs_first {
                let others = self.per_tap(others);
                results.extend(rows.map(|row| fold_row(row, &others, term, combine)));
            } else {
                let mut columns = vec![0.0; row_length];
                for (row, &other) in rows.zip(others) {
                    columns
                        .iter_mut()
                        .zip(row)
                        .for_each(|(total, &weight)| *total = combine(*total, term(weight, other)));
                }
                results.extend(columns.chunks_exact(self.weights.taps()).map(total));
            }
        }
        results
    }
}

/// Combines a term for each pair of elements.
fn fold_row(
    row: &[f32],
    others: &[f32],
    term: impl Fn(f32, f32) -> f32,
    combine: impl Fn(f32, f32) -> f32,
) -> f32 {
    let mut lanes = [0.0; LANES];
    let ((runs, rest), (other_runs, other_rest)) = (row.as_chunks::<LANES>(), others.as_chunks::<LANES>());
    for (run, others) in runs.iter().zip(other_runs) {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], term(run[lane], others[lane]));
        }
    }
    let rest = rest.iter().zip(other_rest).map(|(&weight, &other)| term(weight, other)).fold(0.0, &combine);
    lanes.iter().copied().fold(rest, &combine)
}

/// The transpose of a matrix of bytes.
fn transposed(matrix: &Tensor) -> Result<Tensor> {
    let (rows, columns) = (matrix.shape()[0], matrix.shape()[1]);
    let column = |column: usize| matrix.bytes()[column..].iter().step_by(columns).copied();
    Tensor::from_bytes(matrix.dtype(), [columns, rows], (0..columns).flat_map(column).collect::<Vec<_>>())
}
