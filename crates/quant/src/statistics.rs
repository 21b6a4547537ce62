//! What one pass over the samples learns of an activation, in memory that does not grow with their number.
//!
//! Magnitudes are counted by channel in logarithmic bins. Those need no range beforehand, and give the
//! distribution after any rescaling of the channels without a second pass.

use crate::weights::greater;
use anyhow::{Result, ensure};
use rayon::prelude::*;
use truexec_tensor::Tensor;

/// A magnitude's bin is its exponent and the first four bits of its mantissa.
const DROPPED_BITS: u32 = 19;
/// Sixteen octaves, up to the largest magnitude. The first bin also holds all that is smaller.
const BINS: usize = 256;
/// The channels that one thread takes at a time where they lie side by side.
const STRIP: usize = 64;

fn bin(magnitude: f32) -> usize {
    (magnitude.to_bits() >> DROPPED_BITS) as usize
}

fn first_bin(amax: f32) -> usize {
    (bin(amax) + 1).saturating_sub(BINS)
}

fn lower_edge(bin: usize) -> f32 {
    f32::from_bits((bin as u32) << DROPPED_BITS).min(f32::MAX)
}

/// The values seen in one channel of an activation.
#[derive(Clone)]
pub struct Channel {
    /// The largest magnitude.
    pub amax: f32,
    count: f64,
    sum: f64,
    squares: f64,
    bins: [u64; BINS],
}

impl Channel {
    const EMPTY: Self = Self { amax: 0.0, count: 0.0, sum: 0.0, squares: 0.0, bins: [0; BINS] };

    pub fn mean(&self) -> f64 {
        self.sum / self.count
    }

    pub fn mean_square(&self) -> f64 {
        self.squares / self.count
    }

    fn add(&mut self, values: &[f32]) {
        let amax = values.iter().fold(self.amax, |amax, value| greater(amax, value.abs()));
        let first = first_bin(amax);
        let outgrown = (first - first_bin(self.amax)).min(BINS - 1);
        if outgrown > 0 {
            self.bins[outgrown] = self.bins[..=outgrown].iter().sum();
            self.bins[..outgrown].fill(0);
            self.bins.rotate_left(outgrown);
        }
        let (mut sum, mut squares) = (self.sum, self.squares);
        for &value in values {
            self.bins[bin(value.abs()).saturating_sub(first) % BINS] += 1;
            (sum, squares) = (sum + f64::from(value), squares + f64::from(value).powi(2));
        }
        (self.amax, self.count, self.sum, self.squares) =
            (amax, self.count + values.len() as f64, sum, squares);
    }
}

/// Counts the values of an `f32` tensor. Its channels are on axis 1 if it is an image, and otherwise on the last.
pub fn observe(channels: &mut Vec<Channel>, tensor: &Tensor, is_image: bool) -> Result<()> {
    let shape = tensor.shape();
    let axis = if is_image { 1 } else { shape.len() - 1 };
    let (width, run) = (shape[axis], shape[axis + 1..].iter().product::<usize>());
    if channels.is_empty() {
        channels.resize(width, Channel::EMPTY);
    }
    ensure!(channels.len() == width, "its channels went from {} to {width}", channels.len());
    if tensor.is_empty() {
        return Ok(());
    }
    let values = tensor.values::<f32>()?;
    let rows = || values.chunks_exact(width * run);
    if run > 1 {
        channels.par_iter_mut().enumerate().for_each(|(position, channel)| {
            rows().for_each(|row| channel.add(&row[position * run..][..run]));
        });
    } else {
        channels.par_chunks_mut(STRIP).enumerate().for_each(|(strip, channels)| {
            let mut column = Vec::new();
            for (position, channel) in (strip * STRIP..).zip(channels) {
                column.clear();
                column.extend(rows().map(|row| row[position]));
                channel.add(&column);
            }
        });
    }
    ensure!(channels.iter().all(|channel| channel.squares.is_finite()), "it holds NaN or an infinity");
    Ok(())
}

/// The distribution of the magnitudes of several channels.
pub struct Histogram {
    pub amax: f32,
    masses: [f64; BINS],
}

/// Magnitudes between two bounds.
#[derive(Clone, Copy)]
pub struct Bin {
    pub low: f32,
    pub high: f32,
    pub mass: f64,
}

impl Histogram {
    /// Each channel is divided by its factor, and its values together weigh its weight.
    pub fn new(channels: &[&Channel], factors: &[f32], weights: &[f64]) -> Self {
        let amax =
            channels.iter().zip(factors).map(|(channel, factor)| channel.amax / factor).fold(0.0, greater);
        let (mut masses, first) = ([0.0; BINS], first_bin(amax));
        for (channel, factor, weight) in itertools::izip!(channels, factors, weights) {
            let (share, inverse) = (weight / channel.count, 0.5 / factor);
            masses[0] += channel.bins[0] as f64 * share;
            let bins = (first_bin(channel.amax)..).zip(&channel.bins).skip(1);
            for (own, &count) in bins.filter(|(_, count)| **count > 0) {
                let middle = (lower_edge(own) + lower_edge(own + 1).min(channel.amax)) * inverse;
                masses[bin(middle).saturating_sub(first).min(BINS - 1)] += count as f64 * share;
            }
        }
        Self { amax, masses }
    }

    /// The bins in rising order, without the first, whose values are zero or as good as zero.
    pub fn bins(&self) -> impl DoubleEndedIterator<Item = Bin> + Clone {
        let first = first_bin(self.amax);
        let edge = move |position| lower_edge(first + position).min(self.amax);
        (1..BINS).map(move |at| Bin { low: edge(at), high: edge(at + 1), mass: self.masses[at] })
    }

    /// The mass of all values, zeros included.
    pub fn total(&self) -> f64 {
        self.masses.iter().sum()
    }
}
