//! The shape of the jitter: two modes, outliers, a period, drift.
//!
//! Each test asks for an effect that is both clear of the noise and large enough to matter, so that
//! plain noise, however it is correlated, shows none.

use crate::series::{Series, median, quantile_of_sorted};

/// An outlier is this many robust deviations above the median...
const OUTLIER_DEVIATIONS: f64 = 8.0;
/// ...and at least this much slower, however tight the other samples are.
const OUTLIER_EXCESS: f64 = 0.10;
/// A group smaller than this is outliers and not a mode.
const SMALLEST_MODE: f64 = 0.05;
const MODE_SEPARATION: f64 = 0.05;
const SMALLEST_DRIFT: f64 = 0.03;
const MIN_SAMPLES_FOR_SHAPE: usize = 40;

/// Two groups of samples with a valley between them.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Modes {
    /// The median of the faster group.
    pub fast: f64,
    /// The median of the slower group.
    pub slow: f64,
    /// Samples above this belong to the slower group.
    pub boundary: f64,
    /// The share of samples in the slower group.
    pub slow_share: f64,
}

/// A lasting change between the first fifth of a run and the last.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Drift {
    /// The median of the first fifth.
    pub first: f64,
    /// The median of the last fifth.
    pub last: f64,
}

impl Series<'_> {
    /// The positions of the samples that are far slower than the rest (than the slower mode, if there
    /// are two).
    pub fn outliers(&self) -> Vec<usize> {
        let start = self.modes().map_or(0, |modes| self.sorted.partition_point(|&v| v <= modes.boundary));
        let usual = &self.sorted[start..];
        let center = quantile_of_sorted(usual, 0.5);
        self.positions_above(center + (OUTLIER_DEVIATIONS * deviation(usual)).max(OUTLIER_EXCESS * center))
    }

    /// The positions of the samples above `level`.
    pub fn positions_above(&self, level: f64) -> Vec<usize> {
        (0..self.values.len()).filter(|&position| self.values[position] > level).collect()
    }

    /// The two modes, if the samples fall into two distinct groups.
    pub fn modes(&self) -> Option<Modes> {
        let count = self.sorted.len();
        if count < MIN_SAMPLES_FOR_SHAPE || self.min() <= 0.0 {
            return None;
        }
        let smallest = ((SMALLEST_MODE * count as f64).ceil() as usize).max(5);
        let (lower, upper) = self.sorted.split_at(best_split(&self.sorted, smallest));
        let (fast, slow) = (quantile_of_sorted(lower, 0.5), quantile_of_sorted(upper, 0.5));

        let gap = slow - fast;
        let near = |level: f64| {
            let below = |limit: f64| self.sorted.partition_point(|&value| value < limit);
            below(level + gap / 6.0) - below(level - gap / 6.0)
        };
        let smaller_peak = near(fast).min(near(slow));
        let distinct = gap >= MODE_SEPARATION * fast
            && gap >= 2.5 * (deviation(lower) + deviation(upper))
            && 3 * near(fast + gap / 2.0) < smaller_peak;
        let boundary = fast + gap / 2.0;
        let slower = count - self.sorted.partition_point(|&value| value <= boundary);
        (distinct && slower.min(count - slower) >= smallest).then(|| Modes {
            fast,
            slow,
            boundary,
            slow_share: slower as f64 / count as f64,
        })
    }

    /// The drift, if the run ends clearly faster or slower than it began.
    pub fn drift(&self) -> Option<Drift> {
        let count = self.values.len();
        if count < MIN_SAMPLES_FOR_SHAPE {
            return None;
        }
        let first = Series::new(&self.values[..count / 5])?;
        let last = Series::new(&self.values[count - count / 5..])?;
        let (early, late) = (first.median_interval()?, last.median_interval()?);
        let clear_change = (late.low - early.high).max(early.low - late.high);
        let drift = Drift { first: first.median(), last: last.median() };
        let change = (drift.last - drift.first).abs();
        (change >= SMALLEST_DRIFT * drift.first && clear_change > change / 3.0).then_some(drift)
    }
}

/// The steady spacing of events at ascending `times`, if they have one. A few may be missing.
pub fn period(times: &[f64]) -> Option<f64> {
    const TOLERANCE: f64 = 0.15;
    let gaps: Vec<f64> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
    let typical = median(gaps.iter().copied()).filter(|&gap| gap > 0.0 && gaps.len() >= 4)?;
    let beats = |gap: f64| (gap / typical).round().clamp(1.0, 3.0);
    let on_beat: Vec<f64> =
        gaps.iter().copied().filter(|&gap| (gap / typical - beats(gap)).abs() <= TOLERANCE).collect();
    (5 * on_beat.len() >= 4 * gaps.len().max(5))
        .then(|| on_beat.iter().sum::<f64>() / on_beat.iter().map(|&gap| beats(gap)).sum::<f64>())
}

/// The standard deviation that a normal distribution with this median absolute deviation would have.
fn deviation(sorted: &[f64]) -> f64 {
    let center = quantile_of_sorted(sorted, 0.5);
    1.4826 * median(sorted.iter().map(|value| (value - center).abs())).unwrap_or(0.0)
}

/// Otsu's split of the logarithms: the one that leaves the most variance between the two groups.
fn best_split(sorted: &[f64], smallest: usize) -> usize {
    // Clamped, so that a few extreme samples cannot pull the split away from the modes.
    let (floor, ceiling) = (sorted[smallest / 2], sorted[sorted.len() - 1 - smallest / 2]);
    let logarithm = |value: &f64| value.clamp(floor, ceiling).ln();
    let total: f64 = sorted.iter().map(logarithm).sum();
    let (mut below, mut best) = (0.0, (0.0, smallest));
    for split in 1..=sorted.len() - smallest {
        below += logarithm(&sorted[split - 1]);
        let (left, right) = (split as f64, (sorted.len() - split) as f64);
        let between = left * right * (below / left - (total - below) / right).powi(2);
        if split >= smallest && between > best.0 {
            best = (between, split);
        }
    }
    best.1
}

#[cfg(test)]
mod tests {
    use super::*;

    fn times(count: usize, level: impl Fn(usize) -> f64) -> Vec<f64> {
        let mut random = fastrand::Rng::with_seed(1);
        (0..count).map(|position| level(position) * (0.995 + 0.01 * random.f64())).collect()
    }

    #[test]
    fn a_frequent_delay_is_a_mode_and_a_rare_one_is_outliers() {
        let frequent = times(600, |position| if position % 6 == 0 { 41.0 } else { 33.0 });
        let series = Series::new(&frequent).unwrap();
        let modes = series.modes().unwrap();
        assert_eq!((modes.fast.round(), modes.slow.round(), modes.slow_share), (33.0, 41.0, 1.0 / 6.0));
        assert_eq!((series.outliers(), series.drift()), (vec![], None));

        let rare = times(600, |position| if position % 200 == 7 { 41.0 } else { 33.0 });
        let series = Series::new(&rare).unwrap();
        assert_eq!((series.modes(), series.outliers()), (None, vec![7, 207, 407]));
    }

    #[test]
    fn a_spike_hides_no_mode() {
        let values = times(400, |position| match position {
            99 => 900.0,
            _ => 2.0 + (position % 2) as f64,
        });
        let series = Series::new(&values).unwrap();
        assert_eq!(series.modes().unwrap().slow.round(), 3.0);
        assert_eq!(series.outliers(), [99]);
    }

    #[test]
    fn a_ramp_is_drift_and_no_mode() {
        let values = times(500, |position| 10.0 + position as f64 / 250.0);
        let series = Series::new(&values).unwrap();
        let drift = series.drift().unwrap();
        assert!((drift.first - 10.2).abs() < 0.05 && (drift.last - 11.8).abs() < 0.05, "{drift:?}");
        assert_eq!(series.modes(), None);
    }

    #[test]
    fn a_period_survives_a_missing_event() {
        assert_eq!(period(&[0.0, 16.0, 33.0, 64.0, 80.0, 96.0]), Some(16.0));
        assert_eq!(period(&[0.0, 3.0, 40.0, 52.0, 140.0, 147.0]), None);
        assert_eq!(period(&[0.0, 16.0, 32.0]), None);
    }
}
