//! The ratio of separate runs. Each has its own memory layout, clocks and neighbours, so two runs of one
//! program differ by more than the samples within either would suggest.

use statrs::distribution::{ContinuousCDF, StudentsT};

use crate::compare::Ratio;
use crate::series::{Interval, Series};

/// Even on a quiet GPU two runs may differ by this share.
const MIN_ALLOWANCE: f64 = 0.015;
/// On a CPU, the cores and the addresses that a process gets last for a whole run, and never show within it.
const MIN_CPU_ALLOWANCE: f64 = 0.08;
/// The allowance is the spread of the samples, up to this.
const MAX_ALLOWANCE: f64 = 0.15;
/// Other work only ever slows a sample, so this quantile shows the time that the program itself needs.
const UNDISTURBED: f64 = 0.05;
/// A run whose median is this many times its undisturbed time may have had no undisturbed sample at all.
const SWAMPED: f64 = 1.9;
/// What sharing a core throughout may have added to every sample of such a run.
const SHARED_CORE: f64 = 2.0;
/// With fewer degrees of freedom, the variance between runs is all but unknown.
const MIN_FREEDOM: usize = 3;

/// What one run shows of a program's time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Level {
    median: Estimate,
    /// Known only of a run that has enough samples.
    undisturbed: Option<Estimate>,
    /// The share by which another run may differ: the width of the middle 90% of the samples, within bounds.
    allowance: f64,
    /// The time of a fixed loop beside the run.
    probe: Option<f64>,
}

type Estimate = (f64, Option<Interval>);

impl Level {
    /// A positive median with its interval, and the run's samples if they are known.
    pub fn new(median: f64, interval: Option<Interval>, samples: Option<&Series>) -> Self {
        let samples = samples.filter(|samples| samples.min() > 0.0);
        let width = |samples: &Series| samples.quantile(1.0 - UNDISTURBED) - samples.quantile(UNDISTURBED);
        Self {
            median: (median, interval),
            undisturbed: samples.and_then(undisturbed),
            allowance: samples
                .map_or(0.0, |samples| width(samples) / samples.median())
                .clamp(MIN_ALLOWANCE, MAX_ALLOWANCE),
            probe: None,
        }
    }

    /// The same, of a run on a CPU.
    pub fn on_cpu(self) -> Self {
        Self { allowance: self.allowance.max(MIN_CPU_ALLOWANCE), ..self }
    }

    /// The same, with the times of a fixed loop before the run and after it.
    pub fn with_probe(self, times: Option<[f64; 2]>) -> Self {
        // What did not last from one to the other has left undisturbed samples.
        Self { probe: times.map(|[before, after]| before.min(after)).filter(|&time| time > 0.0), ..self }
    }

    /// The factor by which the machine was slower during this run than during `other`.
    fn handicap(&self, other: &Self) -> f64 {
        self.probe.zip(other.probe).map_or(1.0, |(own, other)| (own / other).max(1.0))
    }
}

fn undisturbed(samples: &Series) -> Option<Estimate> {
    let (time, mut interval) = (samples.percentile(UNDISTURBED)?, samples.interval(UNDISTURBED)?);
    if samples.median() > SWAMPED * time {
        interval.low = interval.low.min(time / SHARED_CORE);
    }
    Some((time, Some(interval)))
}

impl Ratio {
    /// The ratio of the medians of two sides that were each run once or more; `None` if one was not.
    ///
    /// Its interval rests on the undisturbed times, which vary far less, and is widened for the noise between
    /// runs: by what five runs in all show of it, and at least by an allowance that shrinks with each repeat.
    pub fn of_runs(base: &[Level], new: &[Level]) -> Option<Self> {
        let (first_base, first_new, all) = (base.first()?, new.first()?, || base.iter().chain(new));
        let logs = |side: &[Level], time: &dyn Fn(&Level) -> f64| {
            side.iter().map(|run| time(run).ln()).collect::<Vec<_>>()
        };
        let median = |run: &Level| run.median.0;
        let value = (mean(&logs(new, &median)) - mean(&logs(base, &median))).exp();

        let are_long = all().all(|run| run.undisturbed.is_some());
        let steady = |run: &Level| run.undisturbed.filter(|_| are_long).unwrap_or(run.median);
        let (base_logs, new_logs) = (logs(base, &|run| steady(run).0), logs(new, &|run| steady(run).0));
        let allowance = all().map(|run| run.allowance).fold(0.0, f64::max).ln_1p()
            / (base.len().min(new.len()) as f64).sqrt();
        let interval = match margin_between_runs(&base_logs, &new_logs) {
            Some(margin) => {
                let best = |logs: &[f64]| logs.iter().copied().fold(f64::INFINITY, f64::min);
                let of_means = point((mean(&new_logs) - mean(&base_logs)).exp());
                let of_best = point((best(&new_logs) - best(&base_logs)).exp());
                Some(hull(widened(of_means, margin), widened(hull(of_means, of_best), allowance)))
            }
            None => {
                let of_pair = |base: &Level, new: &Level| {
                    let Interval { low, high } = Self::of_medians(steady(base), steady(new)).interval?;
                    Some(Interval { low: low / new.handicap(base), high: high * base.handicap(new) })
                };
                let pairs = base.iter().flat_map(|base| new.iter().map(move |new| of_pair(base, new)));
                let widest =
                    pairs.fold(of_pair(first_base, first_new), |one, other| Some(hull(one?, other?)));
                widest.map(|interval| widened(interval, allowance))
            }
        };
        Some(Self {
            value,
            interval: interval.map(|interval| hull(interval, widened(point(value), allowance / 2.0))),
        })
    }
}

/// The 95% margin of the difference of two means, by Student's t with a pooled variance.
fn margin_between_runs(base: &[f64], new: &[f64]) -> Option<f64> {
    let freedom = Some(base.len() + new.len() - 2).filter(|&freedom| freedom >= MIN_FREEDOM)? as f64;
    let squares = |values: &[f64]| values.iter().map(|value| (value - mean(values)).powi(2)).sum::<f64>();
    let variance = (squares(base) + squares(new)) / freedom;
    let error = (variance * (1.0 / base.len() as f64 + 1.0 / new.len() as f64)).sqrt();
    Some(StudentsT::new(0.0, 1.0, freedom).ok()?.inverse_cdf(0.975) * error)
}

fn point(value: f64) -> Interval {
    Interval { low: value, high: value }
}

fn widened(interval: Interval, log_margin: f64) -> Interval {
    Interval { low: interval.low / log_margin.exp(), high: interval.high * log_margin.exp() }
}

fn hull(one: Interval, other: Interval) -> Interval {
    Interval { low: one.low.min(other.low), high: one.high.max(other.high) }
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}
