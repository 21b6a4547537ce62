//! Quantiles of a series, with 95% intervals that still hold when neighbouring samples are correlated.

use statrs::distribution::{ContinuousCDF, StudentsT};

/// Few and long batches, so that each outlasts the correlation. Student's t pays for their small number.
const BATCHES: usize = 8;
/// The fewest samples whose range holds the median with 95% confidence.
const MIN_SAMPLES_FOR_INTERVAL: usize = 6;
const NORMAL_97_5: f64 = 1.959_963_984_540_054;

/// A 95% confidence interval.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    /// The lower end.
    pub low: f64,
    /// The upper end.
    pub high: f64,
}

impl Interval {
    /// Whether `value` lies inside, the ends included.
    pub fn contains(self, value: f64) -> bool {
        (self.low..=self.high).contains(&value)
    }

    /// Half the width, as a fraction of the midpoint.
    pub fn relative_half_width(self) -> f64 {
        if self.high == self.low { 0.0 } else { (self.high - self.low) / (self.high + self.low).abs() }
    }
}

/// At least one finite sample, in the order measured.
#[derive(Clone, Debug)]
pub struct Series<'a> {
    pub(crate) values: &'a [f64],
    pub(crate) sorted: Vec<f64>,
}

impl<'a> Series<'a> {
    /// `None` if there are no values, or one is not finite.
    pub fn new(values: &'a [f64]) -> Option<Self> {
        (!values.is_empty() && values.iter().all(|value| value.is_finite())).then(|| {
            let mut sorted = values.to_vec();
            sorted.sort_unstable_by(f64::total_cmp);
            Self { values, sorted }
        })
    }

    /// The smallest sample.
    pub fn min(&self) -> f64 {
        self.sorted[0]
    }

    /// The largest sample.
    pub fn max(&self) -> f64 {
        self.sorted[self.sorted.len() - 1]
    }

    /// The arithmetic mean.
    pub fn mean(&self) -> f64 {
        self.sorted.iter().sum::<f64>() / self.sorted.len() as f64
    }

    /// The middle sample.
    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// The quantile at `fraction`, from 0 to 1, interpolated as NumPy does, however few the samples.
    pub fn quantile(&self, fraction: f64) -> f64 {
        quantile_of_sorted(&self.sorted, fraction)
    }

    /// The quantile at `fraction`, if there are [enough samples](samples_needed) to speak of it.
    pub fn percentile(&self, fraction: f64) -> Option<f64> {
        (self.values.len() >= samples_needed(fraction)).then(|| self.quantile(fraction))
    }

    /// The 95% interval of the median; `None` below six samples.
    pub fn median_interval(&self) -> Option<Interval> {
        self.interval(0.5)
    }

    /// The 95% interval of the quantile at `fraction`.
    ///
    /// It asks how uncertain the *share* of samples below the quantile is, and reads that range of
    /// shares off the sorted samples. Shares are bounded, so heavy tails cannot disturb it.
    pub fn interval(&self, fraction: f64) -> Option<Interval> {
        let count = self.values.len();
        if count < samples_needed(fraction).max(MIN_SAMPLES_FOR_INTERVAL) {
            return None;
        }
        let independent = NORMAL_97_5 * (fraction * (1.0 - fraction) / count as f64).sqrt();
        let margin = independent.max(self.correlated_margin(self.quantile(fraction)));
        let at = |rank: f64| self.sorted[(rank.max(0.0) as usize).min(count - 1)];
        Some(Interval {
            low: at(((fraction - margin) * count as f64).floor() - 1.0),
            high: at(((fraction + margin) * count as f64).ceil()),
        })
    }

    /// The margin of the share of samples below `level`, from how it varies between consecutive batches.
    fn correlated_margin(&self, level: f64) -> f64 {
        let batches = BATCHES.min(self.values.len());
        let share_below =
            |batch: &[f64]| batch.iter().filter(|&&value| value <= level).count() as f64 / batch.len() as f64;
        let shares: Vec<f64> = split_evenly(self.values, batches).map(share_below).collect();
        let (count, freedom) = (batches as f64, batches as f64 - 1.0);
        let mean = shares.iter().sum::<f64>() / count;
        let variance = shares.iter().map(|share| (share - mean).powi(2)).sum::<f64>() / freedom;
        let student = StudentsT::new(0.0, 1.0, freedom).expect("there are at least six batches");
        student.inverse_cdf(0.975) * (variance / count).sqrt()
    }

    /// Counts the samples in `bins` equal bins from `low` to `high`. Those outside are not counted.
    pub fn histogram(&self, low: f64, high: f64, bins: usize) -> Vec<usize> {
        let mut counts = vec![0; bins.max(1)];
        let last = counts.len() - 1;
        for value in self.sorted.iter().filter(|value| (low..=high).contains(value)) {
            // An empty range gives NaN, which casts to the first bin.
            counts[(((value - low) / (high - low) * bins as f64) as usize).min(last)] += 1;
        }
        counts
    }
}

/// How many samples it takes to be 95% sure that one lies beyond the quantile: 299 for p99.
///
/// No number is enough unless `fraction` lies strictly between 0 and 1.
pub fn samples_needed(fraction: f64) -> usize {
    let inside = fraction.max(1.0 - fraction);
    if inside < 1.0 { (0.05f64.ln() / inside.ln()).ceil() as usize } else { usize::MAX }
}

/// The median of any values; `None` if there are none, or one is not finite.
pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    Series::new(&values.into_iter().collect::<Vec<_>>()).map(|series| series.median())
}

pub(crate) fn quantile_of_sorted(sorted: &[f64], fraction: f64) -> f64 {
    let position = fraction.clamp(0.0, 1.0) * (sorted.len() - 1) as f64;
    let (below, above) = (sorted[position.floor() as usize], sorted[position.ceil() as usize]);
    below + (above - below) * position.fract()
}

/// Consecutive parts whose lengths differ by at most one.
pub(crate) fn split_evenly(values: &[f64], parts: usize) -> impl Iterator<Item = &[f64]> {
    (0..parts).map(move |part| &values[part * values.len() / parts..(part + 1) * values.len() / parts])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_interpolate_as_numpy_does() {
        let series = Series::new(&[4.0, 1.0, 10.0, 2.0]).unwrap();
        assert_eq!([0.0, 0.25, 0.5, 1.0].map(|fraction| series.quantile(fraction)), [1.0, 1.75, 3.0, 10.0]);
        assert_eq!(series.mean(), 4.25);
    }

    #[test]
    fn a_tail_needs_samples() {
        assert_eq!([0.9, 0.99, 0.999].map(samples_needed), [29, 299, 2995]);
        let values = vec![1.0; 299];
        assert_eq!(Series::new(&values).unwrap().percentile(0.99), Some(1.0));
        assert_eq!(Series::new(&values[1..]).unwrap().percentile(0.99), None);
        let series = Series::new(&values).unwrap();
        assert_eq!([0.0, 1.0, 99.0, f64::NAN].map(|fraction| series.percentile(fraction)), [None; 4]);
    }

    #[test]
    fn six_samples_give_their_range_and_five_give_nothing() {
        let values = [3.0, 1.0, 6.0, 2.0, 5.0, 4.0];
        assert_eq!(Series::new(&values).unwrap().median_interval(), Some(Interval { low: 1.0, high: 6.0 }));
        assert_eq!(Series::new(&values[1..]).unwrap().median_interval(), None);
    }

    #[test]
    fn nothing_is_computed_from_bad_samples() {
        assert!(Series::new(&[]).is_none());
        assert!(Series::new(&[1.0, f64::NAN]).is_none());
    }

    #[test]
    fn a_histogram_includes_both_ends() {
        let series = Series::new(&[1.0, 1.1, 2.0, 3.0, 9.0]).unwrap();
        assert_eq!(series.histogram(1.0, 3.0, 2), [2, 2]);
        assert_eq!(series.histogram(2.0, 2.0, 2), [1, 0]);
    }
}
