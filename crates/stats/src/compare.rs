//! Whether one set of times differs from another. A verdict never claims more than its interval shows.

use crate::series::{Interval, Series};

/// How new times relate to base times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Surely shorter, and by more than the threshold.
    Faster,
    /// Surely longer, and by more than the threshold.
    Slower,
    /// Neither, and a change of twice the threshold is ruled out.
    Same,
    /// The samples allow both no change and a notable one.
    Inconclusive,
}

/// A ratio of times, new over base.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Ratio {
    /// The best estimate.
    pub value: f64,
    /// Its 95% interval, if the samples support one.
    pub interval: Option<Interval>,
}

impl Ratio {
    /// The ratio of two positive medians from separate runs, each with its own interval.
    ///
    /// The margins add in quadrature on a log scale, each side apart, since they are often lopsided.
    pub fn of_medians(base: (f64, Option<Interval>), new: (f64, Option<Interval>)) -> Self {
        let value = new.0 / base.0;
        let interval = base.1.zip(new.1).map(|(base_interval, new_interval)| {
            let margin = |new_end: f64, base_end: f64| (new_end / new.0).ln().hypot((base_end / base.0).ln());
            Interval {
                low: value * (-margin(new_interval.low, base_interval.high)).exp(),
                high: value * margin(new_interval.high, base_interval.low).exp(),
            }
        });
        Self { value, interval }
    }

    /// The ratio from interleaved rounds, each a `(base, new)` pair of times. What slows both alike,
    /// such as a falling clock, cancels.
    pub fn of_pairs(rounds: &[(f64, f64)]) -> Option<Self> {
        let ratios: Vec<f64> = rounds.iter().map(|(base, new)| new / base).collect();
        Series::new(&ratios).map(|series| Self { value: series.median(), interval: series.median_interval() })
    }

    /// The verdict, where a change below `threshold` (0.02 for 2%) does not count.
    pub fn verdict(&self, threshold: f64) -> Verdict {
        let Some(Interval { low, high }) = self.interval else { return Verdict::Inconclusive };
        let (notable, ruled_out) = (1.0 + threshold, 1.0 + 2.0 * threshold);
        if low > 1.0 && self.value > notable {
            Verdict::Slower
        } else if high < 1.0 && self.value < 1.0 / notable {
            Verdict::Faster
        } else if low >= 1.0 / ruled_out && high <= ruled_out {
            Verdict::Same
        } else {
            Verdict::Inconclusive
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn verdicts() {
        let within = |median: f64, margin: f64| {
            (median, Some(Interval { low: median - margin, high: median + margin }))
        };
        let cases = [
            (within(1.10, 0.01), Verdict::Slower),
            (within(0.90, 0.01), Verdict::Faster),
            (within(1.01, 0.001), Verdict::Same),
            (within(1.10, 0.20), Verdict::Inconclusive),
            ((3.0, None), Verdict::Inconclusive),
        ];
        for (new, expected) in cases {
            assert_eq!(Ratio::of_medians(within(1.0, 0.001), new).verdict(0.02), expected, "{new:?}");
        }
    }

    #[test]
    fn pairing_cancels_a_common_slowdown() {
        let rounds: Vec<_> = (1..=12).map(|round| (f64::from(round), 1.25 * f64::from(round))).collect();
        let ratio = Ratio::of_pairs(&rounds).unwrap();
        assert_eq!((ratio.value, ratio.verdict(0.02)), (1.25, Verdict::Slower));
    }
}
