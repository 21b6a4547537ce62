//! The weights of a product, seen by input and by output channel, however they are stored.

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

/// Weights in 8 bits, as their node reads them.
pub struct Rounded {
    pub data: Tensor,
    /// The axis of `data` that counts outputs.
    pub axis: usize,
    pub scales: Vec<f32>,
    /// What rounding adds to each output, on average.
    pub shift: Option<Vec<f32>>,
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
    let least = if dtype == DType::F16 { 2f32.powi(-24) } else { 1e-30 };
    let scale = if range > 0.0 { range } else { 1.0 } / format.greatest();
    representable(scale.max(least), dtype)
}

/// The number of `dtype` that is nearest to `value`.
pub fn representable(value: f32, dtype: DType) -> f32 {
    truexec_tensor::Scalar::Float(value.into()).cast(dtype).to_f64() as f32
}

impl Matrix<'_> {
    pub fn is_finite(&self) -> bool {
        self.values.iter().fold(true, |all, value| all & value.is_finite())
    }

    /// For each input, its greatest weight.
    pub fn input_maxima(&self) -> Vec<f32> {
        self.fold(false, &vec![1.0; self.weights.outputs()], |weight, _| weight.abs(), greater)
    }

    /// For each input, the sum of the squares of its weights.
    pub fn input_energies(&self) -> Vec<f32> {
        self.fold(false, &vec![1.0; self.weights.outputs()], |weight, _| weight * weight, |a, b| a + b)
    }

    /// For each output, its greatest weight once each input's are multiplied by its factor.
    pub fn output_maxima(&self, factors: &[f32]) -> Vec<f32> {
        self.fold(true, factors, |weight, factor| weight.abs() * factor, greater)
    }

    /// Multiplies each input's weights by its factor, and rounds them. `means` are those of the inputs.
    pub fn round(&self, factors: &[f32], means: Option<&[f32]>, format: Format) -> Result<Rounded> {
        let (weights, greatest) = (self.weights, format.greatest());
        let ranges = self.output_maxima(factors).into_iter();
        let scales: Vec<_> = ranges.map(|range| scale_for(range, format, weights.tensor.dtype())).collect();
        let steps_per_unit: Vec<_> = scales.iter().map(|scale| 1.0 / scale).collect();
        let (of_rows, of_columns) = if weights.outputs_first {
            (&steps_per_unit[..], factors)
        } else {
            (factors, &steps_per_unit[..])
        };
        // Adding and subtracting this rounds to the nearest even integer, and is vectorized.
        let rounder = if format == Format::Int8 { 12_582_912.0 } else { 0.0 };
        let mut steps = Vec::with_capacity(self.values.len());
        for ((group, of_rows), of_columns) in
            self.groups().zip(self.split(of_rows)).zip(self.split(of_columns))
        {
            let of_columns = self.per_tap(of_columns);
            for (row, of_row) in group.chunks_exact(of_columns.len()).zip(of_rows) {
                let scaled =
                    row.iter().zip(&of_columns).map(|(weight, of_column)| weight * of_column * of_row);
                steps.extend(scaled.map(|step| step.clamp(-greatest, greatest) + rounder - rounder));
            }
        }
        let mut data = truexec_cpu::cast(&Tensor::new(weights.tensor.shape(), steps)?, format.dtype())?;
        let shift = means.map(|means| self.shift(&data, &scales, factors, means)).transpose()?;
        if weights.is_transposed {
            data = transposed(&data)?;
        }
        Ok(Rounded { data, axis: usize::from(weights.outputs_first == weights.is_transposed), scales, shift })
    }

    fn shift(&self, data: &Tensor, scales: &[f32], factors: &[f32], means: &[f32]) -> Result<Vec<f32>> {
        let steps = truexec_cpu::cast(data, DType::F32)?;
        let rounded = Matrix { weights: self.weights, values: steps.values()? };
        let smoothed: Vec<_> = means.iter().zip(factors).map(|(mean, factor)| mean / factor).collect();
        let response =
            |matrix: &Matrix, to| matrix.fold(true, to, |weight, mean| weight * mean, |a, b| a + b);
        let pairs = itertools::izip!(response(&rounded, &smoothed), scales, response(self, means));
        Ok(pairs.map(|(steps, scale, exact)| steps * scale - exact).collect())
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
        term: impl Fn(f32, f32) -> f32,
        combine: impl Fn(f32, f32) -> f32 + Copy,
    ) -> Vec<f32> {
        let row_length = self.values.len() / self.weights.tensor.shape()[0];
        let accumulate = |totals: &mut [f32], row: &[f32], others: &[f32]| {
            for ((total, &weight), &other) in totals.iter_mut().zip(row).zip(others) {
                *total = combine(*total, term(weight, other));
            }
        };
        let total = |parts: &[f32]| parts.iter().copied().fold(0.0, combine);
        let mut results = Vec::new();
        for (group, others) in self.groups().zip(self.split(others)) {
            let rows = group.chunks_exact(row_length);
            if by_output == self.weights.outputs_first {
                let others = self.per_tap(others);
                results.extend(rows.map(|row| {
                    let mut lanes = [0.0; LANES];
                    let ((runs, rest), (other_runs, other_rest)) =
                        (row.as_chunks::<LANES>(), others.as_chunks::<LANES>());
                    runs.iter().zip(other_runs).for_each(|(run, others)| accumulate(&mut lanes, run, others));
                    accumulate(&mut lanes, rest, other_rest);
                    total(&lanes)
                }));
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

/// The transpose of a matrix of bytes.
fn transposed(matrix: &Tensor) -> Result<Tensor> {
    let (rows, columns) = (matrix.shape()[0], matrix.shape()[1]);
    let column = |column: usize| matrix.bytes()[column..].iter().step_by(columns).copied();
    Tensor::from_bytes(matrix.dtype(), [columns, rows], (0..columns).flat_map(column).collect::<Vec<_>>())
}
