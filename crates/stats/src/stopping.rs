//! When a run has warmed up, and when it has measured enough.

use crate::series::{Series, median, samples_needed, split_evenly};

/// How many of the first samples still belong to the warm-up, or `None` while it is not over.
///
/// The run is cut into ten blocks. The last four set the level; the warm-up ends after the last block
/// whose median is off that level, and is over only if that is within the first half.
pub fn warm_up_length(values: &[f64]) -> Option<usize> {
    const BLOCKS: usize = 10;
    let blocks: Vec<f64> =
        split_evenly(values, BLOCKS).map(|block| median(block.iter().copied())).collect::<Option<_>>()?;
    let level = median(blocks[6..].iter().copied())?;
    // Steps between neighbours measure the noise. On a slope, the distance from the level outgrows them.
    let step = median(blocks[4..].windows(2).map(|pair| (pair[1] - pair[0]).abs()))?;
    let tolerance = (3.0 * step).max(0.01 * level);
    let cold = blocks.iter().rposition(|block| (block - level).abs() > tolerance).map_or(0, |last| last + 1);
    let one_way = blocks[4..].is_sorted() || blocks[4..].iter().rev().is_sorted();
    let sloping = one_way && (blocks[4] - level).abs() > 0.02 * level;
    (cold <= BLOCKS / 2 && !sloping).then_some(cold * values.len() / BLOCKS)
}

/// What a [`StoppingRule`] makes of the samples so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// More samples are needed.
    Continue,
    /// The median's interval is tight.
    Settled,
    /// Time ran out before it was.
    Unsettled,
}

/// Stops a run when the median's interval is tight and a p99 can be given, or when time runs out.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct StoppingRule {
    /// The widest acceptable half-width of the interval, as a fraction of the median.
    pub tolerance: f64,
    /// A burst runs at higher clocks than a sustained load, so no run is shorter than this.
    pub min_seconds: f64,
    /// The time after which the run ends, settled or not.
    pub max_seconds: f64,
}

impl Default for StoppingRule {
    fn default() -> Self {
        Self { tolerance: 0.01, min_seconds: 1.0, max_seconds: 10.0 }
    }
}

impl StoppingRule {
    /// Judges the `values` measured in `seconds`. It sorts them, so ask at intervals and not per sample.
    pub fn judge(&self, values: &[f64], seconds: f64) -> Progress {
        let out_of_time = seconds >= self.max_seconds;
        if !out_of_time && (seconds < self.min_seconds || values.len() < samples_needed(0.99)) {
            return Progress::Continue;
        }
        let interval = Series::new(values).and_then(|series| series.median_interval());
        match interval {
            Some(interval) if interval.relative_half_width() <= self.tolerance => Progress::Settled,
            _ if out_of_time => Progress::Unsettled,
            _ => Progress::Continue,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warm_up_ends_where_the_times_level_off() {
        let cooling: Vec<f64> = (0..1000).map(|step| 1.0 + (-f64::from(step) / 40.0).exp()).collect();
        assert_eq!(warm_up_length(&cooling), Some(200));
        assert_eq!(warm_up_length(&cooling[..100]), None);
        assert_eq!(warm_up_length(&[3.0; 50]), Some(0));
        assert_eq!(warm_up_length(&[3.0; 9]), None);
    }

    #[test]
    fn a_run_stops_when_tight_or_says_that_it_is_not() {
        let rule = StoppingRule::default();
        let wandering: Vec<f64> = (0..400).map(|step| 1.0 + f64::from(step) / 400.0).collect();
        assert_eq!(rule.judge(&[1.0; 400], 0.5), Progress::Continue);
        assert_eq!(rule.judge(&[1.0; 100], 2.0), Progress::Continue);
        assert_eq!(rule.judge(&[1.0; 400], 2.0), Progress::Settled);
        assert_eq!(rule.judge(&[1.0; 100], 10.0), Progress::Settled);
        assert_eq!(rule.judge(&wandering, 2.0), Progress::Continue);
        assert_eq!(rule.judge(&wandering, 10.0), Progress::Unsettled);
    }
}
