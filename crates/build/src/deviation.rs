//! How far an output is from its reference: as a whole, and channel by channel.
//!
//! The whole is not enough. A detector whose scores were all rounded to zero beside its pixel
//! coordinates is still within a fraction of a percent of its reference.

use crate::{Matches, Spread};
use anyhow::Result;
use itertools::izip;
use serde::Serialize;
use truexec_tensor::{DType, Difference, Tensor};

/// A channel whose largest magnitude is below this share of the output's holds nothing that counts.
const NEGLIGIBLE: f64 = 1e-4;
/// A channel with this relative error has lost what it held.
const LOST: f64 = 0.75;
/// Noise alone gives a channel of fewer values any relative error, so it is lost only if it is all zeros.
pub(crate) const MIN_VALUES: usize = 16;
/// Noise wipes out a few sparse channels. More than this share of them is a fault.
const MAX_LOST_SHARE: f64 = 0.1;
/// The spread of a reference counts as at least this share of its size.
const MIN_SPREAD: f64 = 0.05;

/// The comparison of one output with its reference.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Deviation {
    /// The output's name.
    pub name: String,
    /// Its shape.
    pub shape: Vec<usize>,
    /// The reference's shape. Unless the two agree, nothing else was compared.
    pub reference_shape: Vec<usize>,
    /// The norm of the differences over that of the reference less its mean, since an offset carries no
    /// information. For integers, the share that differs.
    pub relative_error: f64,
    /// The largest difference in one value.
    pub largest_difference: f64,
    /// The cosine of the angle between the two.
    pub cosine: f64,
    /// The share of the rows along the last axis whose largest value is in the same place.
    pub top1_agreement: Option<f64>,
    /// The channels of the axis that fared worst: axis 1 or the last.
    pub channels: Option<ChannelDeviation>,
    /// The values that are NaN, or where only one of the two is infinite.
    pub not_finite: usize,
    /// If it is part of a list of detections, how they match. The other figures are then of the matched ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detections: Option<Matches>,
    /// Over a data set: how the samples' errors are spread.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spread: Option<Spread>,
}

/// The errors along one axis of an output.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ChannelDeviation {
    /// The axis.
    pub axis: usize,
    /// The position on it with the largest relative error.
    pub worst: usize,
    /// That error.
    pub worst_error: f64,
    /// The channels that are not negligible in the reference.
    pub counted: usize,
    /// Those of them that have lost their values.
    pub lost: usize,
}

/// Sums over pairs of a value and its reference.
#[derive(Clone, Copy, Default)]
struct Sums {
    count: usize,
    total: f64,
    difference: Difference,
    value_squares: f64,
    dot: f64,
    amax: f64,
}

impl Sums {
    fn add(&mut self, value: f64, reference: f64) {
        if value.is_finite() && reference.is_finite() {
            (self.count, self.total) = (self.count + 1, self.total + reference);
            self.difference.add(value, reference);
            self.value_squares += value * value;
            self.dot += value * reference;
            self.amax = self.amax.max(reference.abs());
        }
    }

    /// Beside a reference of zeros, the error is absolute.
    fn relative_error(&self) -> f64 {
        let squares = self.difference.reference_squares;
        self.error_beside(if squares > 0.0 { squares } else { 1.0 })
    }

    fn error_beside(&self, reference_squares: f64) -> f64 {
        Difference { reference_squares, ..self.difference }.relative_error()
    }

    /// A few values, or nearly equal ones, have no spread to measure against.
    fn error_over_spread(&self) -> f64 {
        let squares = self.difference.reference_squares;
        if self.count < MIN_VALUES || squares == 0.0 {
            return self.relative_error();
        }
        let spread = squares - self.total.powi(2) / self.count as f64;
        self.error_beside(spread.max(MIN_SPREAD.powi(2) * squares))
    }
}

impl Deviation {
    /// Compares `output` with `reference`, which may have another type, and more or fewer axes of size one.
    pub fn of(name: &str, output: &Tensor, reference: &Tensor) -> Result<Self> {
        let shape = output.shape();
        let sizes =
            |tensor: &Tensor| tensor.shape().iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
        let is_flat = reference.shape() == [output.len()];
        let mut deviation =
            Self { name: name.into(), shape: shape.into(), reference_shape: shape.into(), ..Self::default() };
        if sizes(output) != sizes(reference) && !is_flat {
            (deviation.reference_shape, deviation.relative_error) = (reference.shape().into(), 1.0);
            return Ok(deviation);
        }
        let (wide, wide_reference) =
            (truexec_cpu::cast(output, DType::F64)?, truexec_cpu::cast(reference, DType::F64)?);
        let (values, references) = (wide.values::<f64>()?, wide_reference.values::<f64>()?);
        let (mut sums, mut differing) = (Sums::default(), 0);
        for (&value, &reference) in
            izip!(&*values, &*references).filter(|(value, reference)| value.is_finite() || value != reference)
        {
            sums.add(value, reference);
            differing += usize::from(value != reference);
            match (value - reference).abs() {
                difference if difference.is_finite() => {
                    deviation.largest_difference = deviation.largest_difference.max(difference)
                }
                _ => deviation.not_finite += 1,
            }
        }
        let norms = (sums.value_squares * sums.difference.reference_squares).sqrt();
        deviation.cosine =
            if norms > 0.0 { sums.dot / norms } else { f64::from(sums.difference.error_squares == 0.0) };
        if !output.dtype().is_float() || output.is_empty() {
            deviation.relative_error = differing as f64 / output.len().max(1) as f64;
            return Ok(deviation);
        }
        deviation.relative_error = sums.error_over_spread();
        // A decoder's caches hold no answers.
        let classes = classes(shape).filter(|_| !(shape.len() == 4 && deviation.name.starts_with("present")));
        deviation.top1_agreement = classes.map(|row| top1_agreement(&values, &references, row));
        let axes = (0..shape.len()).filter(|&axis| shape[axis] > 1 && (axis == 1 || axis == shape.len() - 1));
        let along = axes.map(|axis| ChannelDeviation::along(axis, shape, &values, &references, sums.amax));
        deviation.channels =
            along.max_by(|a, b| a.lost_share().total_cmp(&b.lost_share()).then(b.counted.cmp(&a.counted)));
        Ok(deviation)
    }

    /// Whether the output has NaN or lost channels, which its relative error does not show.
    pub(crate) fn is_broken(&self) -> bool {
        let hides_loss = self.relative_error < MAX_LOST_SHARE
            && self.channels.as_ref().is_some_and(|channels| channels.lost_share() > MAX_LOST_SHARE);
        self.not_finite > 0 || hides_loss
    }

    /// What is wrong with the output, given the relative error that it may have.
    pub fn fault(&self, max_error: f64) -> Option<String> {
        let Self { name, shape, reference_shape: wanted, relative_error, not_finite, .. } = self;
        let lost = self
            .channels
            .as_ref()
            .filter(|channels| channels.lost_share() > MAX_LOST_SHARE && max_error < LOST);
        let unmatched = self.detections.as_ref().filter(|matches| matches.unmatched_share() > max_error);
        Some(if let Some(matches @ Matches { matched, missed, extra, .. }) = unmatched {
            format!(
                "`{name}` lacks {missed} of the reference's {} detections and has {extra} others: {:.3} by score, and {max_error} is allowed",
                matched + missed,
                matches.unmatched_share()
            )
        } else if shape != wanted && self.detections.is_none() {
            format!(
                "`{name}` is {}, and its reference {}",
                truexec_tensor::Dims(shape),
                truexec_tensor::Dims(wanted)
            )
        } else if *not_finite > 0 {
            format!("{not_finite} of the values of `{name}` or its reference are NaN or infinite")
        } else if *relative_error > max_error {
            format!("`{name}` has a relative error of {relative_error:.3e}, and {max_error} is allowed")
        } else {
            let ChannelDeviation { axis, worst, counted, lost, .. } = lost?;
            format!(
                "`{name}` has lost {lost} of its {counted} channels on axis {axis}, such as channel {worst}"
            )
        })
    }
}

impl ChannelDeviation {
    fn along(axis: usize, shape: &[usize], values: &[f64], references: &[f64], amax: f64) -> Self {
        let (mut channels, run) = (vec![Sums::default(); shape[axis]], shape[axis + 1..].iter().product());
        for (channel, values, references) in
            izip!((0..shape[axis]).cycle(), values.chunks(run), references.chunks(run))
        {
            izip!(values, references)
                .for_each(|(&value, &reference)| channels[channel].add(value, reference));
        }
        let is_dense = values.len() / shape[axis] >= MIN_VALUES;
        let mut deviation = Self { axis, ..Self::default() };
        for (channel, sums) in channels.iter().enumerate().filter(|(_, sums)| sums.amax > NEGLIGIBLE * amax) {
            let error = sums.relative_error();
            deviation.counted += 1;
            deviation.lost += usize::from(sums.value_squares == 0.0 || is_dense && error >= LOST);
            if error > deviation.worst_error {
                (deviation.worst, deviation.worst_error) = (channel, error);
            }
        }
        deviation
    }

    fn lost_share(&self) -> f64 {
        self.lost as f64 / self.counted.max(1) as f64
    }
}

/// The size of the axis that a top-1 is taken along: the last, but for the ones that pooling leaves behind.
pub(crate) fn classes(shape: &[usize]) -> Option<usize> {
    match *shape {
        [_, classes, 1, 1] | [.., classes] if classes > 1 => Some(classes),
        _ => None,
    }
}

/// The first place of the largest value.
pub(crate) fn top(row: &[f64]) -> Option<usize> {
    (0..row.len()).rev().max_by(|&a, &b| row[a].total_cmp(&row[b]))
}

fn top1_agreement(values: &[f64], references: &[f64], row: usize) -> f64 {
    let agreeing =
        izip!(values.chunks(row), references.chunks(row)).filter(|(ours, theirs)| top(ours) == top(theirs));
    agreeing.count() as f64 / (values.len() / row) as f64
}
