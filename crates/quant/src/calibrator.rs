//! The ways from a distribution of magnitudes to the range that 8 bits cover. What lies beyond is clipped.

use crate::Format;
use crate::statistics::{Bin, Histogram};
use anyhow::{Context, Result};
use std::fmt;
use std::str::FromStr;
use truexec_error::ErrorKind;

/// The share of values that `percentile` keeps unless it is told another.
const DEFAULT_PERCENTILE: f64 = 99.999;
/// Ranges are tried down to this many bins, or five octaves, below the largest magnitude.
const CANDIDATES: usize = 80;
/// Entropy is measured on this many equal cells, of which 8 bits keep this many levels.
const CELLS: usize = 2048;
const LEVELS: usize = 128;

/// How an activation's range follows from the values seen.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Calibrator {
    /// The largest magnitude.
    Max,
    /// The magnitude that this percentage of the values does not exceed.
    Percentile(f64),
    /// The range that loses the least information, by Kullback-Leibler divergence.
    Entropy,
    /// The range with the least mean squared error in the outputs of the nodes that read it.
    Mse,
}

impl Calibrator {
    pub(crate) fn range(self, histogram: &Histogram, format: Format) -> f32 {
        let minimize = |cost: &dyn Fn(f32) -> f64| {
            let candidates = histogram.bins().rev().take(CANDIDATES).map(|bin| (bin.high, cost(bin.high)));
            candidates.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(histogram.amax, |(range, _)| range)
        };
        match self {
            _ if histogram.amax == 0.0 => 0.0,
            Self::Max => histogram.amax,
            Self::Percentile(percent) => percentile(histogram, percent),
            Self::Entropy => minimize(&|range| divergence(histogram, range)),
            Self::Mse => minimize(&|range| squared_error(histogram, range, format)),
        }
    }
}

/// What rounding and clipping to `range` add to the sum of squares.
pub fn squared_error(histogram: &Histogram, range: f32, format: Format) -> f64 {
    let error = |Bin { low, high, mass }| {
        let middle = low.midpoint(high);
        mass * (f64::from((middle - range).max(0.0)).powi(2) + format.noise(middle, range))
    };
    histogram.bins().filter(|bin| bin.mass > 0.0).map(error).sum()
}

fn percentile(histogram: &Histogram, percent: f64) -> f32 {
    let mut clipped = histogram.total() * (1.0 - percent / 100.0);
    for Bin { low, high, mass } in histogram.bins().rev() {
        if mass > clipped {
            return high - (high - low) * (clipped / mass) as f32;
        }
        clipped -= mass;
    }
    // So few values are not zero that they are all that matters.
    histogram.amax
}

/// The mass in each cell of `range`. A bin may span many, so its density slopes towards its neighbours'.
fn cells(histogram: &Histogram, range: f32) -> [f64; CELLS] {
    let in_cells = |edge: f32| f64::from(edge / range) * CELLS as f64;
    let bins = histogram
        .bins()
        .map(|bin| (in_cells(bin.low).min(in_cells(bin.high) - 1e-6), in_cells(bin.high), bin.mass));
    let bins: Vec<_> = bins.take_while(|(_, end, _)| *end <= CELLS as f64).collect();
    let density = |(start, end, mass): (f64, f64, f64)| mass / (end - start);
    let mut cells = [0.0; CELLS];
    for (position, &(start, end, _)) in bins.iter().enumerate() {
        let [before, own, after] = [position.saturating_sub(1), position, (position + 1).min(bins.len() - 1)]
            .map(|at| density(bins[at]));
        let slope = ((after - before) / 2.0).clamp(-own, own) / (end - start);
        for (cell, total) in cells.iter_mut().enumerate().take(end.ceil() as usize).skip(start as usize) {
            let (from, to) = (start.max(cell as f64), end.min(cell as f64 + 1.0));
            *total += (to - from) * (own + slope * (from.midpoint(to) - start.midpoint(end)));
        }
    }
    // Zeros are kept exactly, however many there are.
    cells[0] = cells[1];
    cells
}

/// From the clipped distribution to what 8 bits keep of the values within `range`.
fn divergence(histogram: &Histogram, range: f32) -> f64 {
    let mut cells = cells(histogram, range);
    let beyond: f64 = histogram.bins().filter(|bin| bin.high > range).map(|bin| bin.mass).sum();
    let within = cells.iter().sum::<f64>().max(f64::MIN_POSITIVE);
    let mut kept = Vec::with_capacity(CELLS);
    for level in cells.chunks(CELLS / LEVELS) {
        let occupied = level.iter().filter(|&&mass| mass > 0.0).count().max(1);
        kept.resize(kept.len() + level.len(), level.iter().sum::<f64>() / occupied as f64 / within);
    }
    cells[CELLS - 1] += beyond;
    let shares =
        cells.iter().map(|mass| mass / (within + beyond)).zip(kept).filter(|(share, _)| *share > 0.0);
    shares.map(|(share, kept)| share * (share / kept.max(1e-12)).ln()).sum()
}

impl FromStr for Calibrator {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.to_ascii_lowercase().as_str() {
            "max" => Self::Max,
            "entropy" => Self::Entropy,
            "mse" => Self::Mse,
            "percentile" => Self::Percentile(DEFAULT_PERCENTILE),
            other => {
                let percent = other.strip_prefix("percentile:").and_then(|percent| percent.parse().ok());
                let percent = percent.filter(|percent| (50.0..=100.0).contains(percent));
                Self::Percentile(
                    percent.context(ErrorKind::BadOption.error(
                        "choose mse, max, entropy, percentile, or percentile:P with P from 50 to 100",
                    ))?,
                )
            }
        })
    }
}

impl fmt::Display for Calibrator {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Max => formatter.pad("max"),
            Self::Percentile(percent) => write!(formatter, "percentile:{percent}"),
            Self::Entropy => formatter.pad("entropy"),
            Self::Mse => formatter.pad("mse"),
        }
    }
}
