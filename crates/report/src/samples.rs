//! Every timed request, in 64 bits, and the figures that sum up one column of them.

use serde::{Deserialize, Serialize};
use truexec_stats::{Interval, Series};

/// The times of one request, in milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// When it was submitted, from the start of the measurement.
    pub start_ms: f64,
    /// When the host saw its result.
    pub end_ms: f64,
    /// The execution context that ran it, counted from 0.
    pub stream: usize,
    /// The position of its shapes in [`Report::mix`](crate::Report::mix).
    pub place: usize,
    /// How long it waited between its arrival and being served.
    pub queue_ms: f64,
    /// The host's time to submit it.
    pub enqueue_ms: f64,
    /// The copy of its inputs to the device.
    pub copy_in_ms: f64,
    /// The time between two device events around its inference.
    pub compute_ms: f64,
    /// The copy of its outputs to the host.
    pub copy_out_ms: f64,
    /// From arrival to result. In a pipelined run, where a request has no arrival of its own, the sum
    /// of its copies and its compute time.
    pub latency_ms: f64,
}

/// The timed requests in order, as a column per field of [`Sample`]. An empty column was not measured.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each column is the field of `Sample` with the same name")]
pub struct Samples {
    /// In trtexec's trace, each entry is the mean of this many requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub averaged_over: Option<usize>,
    pub start_ms: Vec<f64>,
    pub end_ms: Vec<f64>,
    pub stream: Vec<usize>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub place: Vec<usize>,
    pub queue_ms: Vec<f64>,
    pub enqueue_ms: Vec<f64>,
    pub copy_in_ms: Vec<f64>,
    pub compute_ms: Vec<f64>,
    pub copy_out_ms: Vec<f64>,
    pub latency_ms: Vec<f64>,
}

impl Samples {
    /// Requests of which only the compute time is known.
    pub fn of_compute(compute_ms: impl IntoIterator<Item = f64>) -> Self {
        Self { compute_ms: compute_ms.into_iter().collect(), ..Self::default() }
    }

    /// Appends a request.
    pub fn push(&mut self, sample: Sample) {
        self.start_ms.push(sample.start_ms);
        self.end_ms.push(sample.end_ms);
        self.stream.push(sample.stream);
        // Most runs have one shape, and no such column.
        if sample.place > 0 || !self.place.is_empty() {
            self.place.resize(self.len(), 0);
            self.place.push(sample.place);
        }
        self.queue_ms.push(sample.queue_ms);
        self.enqueue_ms.push(sample.enqueue_ms);
        self.copy_in_ms.push(sample.copy_in_ms);
        self.compute_ms.push(sample.compute_ms);
        self.copy_out_ms.push(sample.copy_out_ms);
        self.latency_ms.push(sample.latency_ms);
    }

    /// The requests in order. What was not measured is zero.
    pub fn iter(&self) -> impl Iterator<Item = Sample> {
        (0..self.len()).map(|position| {
            let at = |column: &[f64]| column.get(position).copied().unwrap_or(0.0);
            Sample {
                start_ms: at(&self.start_ms),
                end_ms: at(&self.end_ms),
                stream: self.stream.get(position).copied().unwrap_or(0),
                place: self.place.get(position).copied().unwrap_or(0),
                queue_ms: at(&self.queue_ms),
                enqueue_ms: at(&self.enqueue_ms),
                copy_in_ms: at(&self.copy_in_ms),
                compute_ms: at(&self.compute_ms),
                copy_out_ms: at(&self.copy_out_ms),
                latency_ms: at(&self.latency_ms),
            }
        })
    }

    /// The number of requests.
    pub fn len(&self) -> usize {
        self.compute_ms.len()
    }

    /// Whether there are no requests.
    pub fn is_empty(&self) -> bool {
        self.compute_ms.is_empty()
    }

    /// Whether there is an entry for every request.
    pub(crate) fn are_requests(&self) -> bool {
        !self.is_empty() && self.averaged_over.is_none()
    }

    /// What an entry is called.
    pub(crate) fn noun(&self) -> String {
        match self.averaged_over {
            Some(count @ 2..) => format!("{count}-iteration average"),
            _ => "iteration".into(),
        }
    }

    /// The times that were measured, by their JSON names.
    pub(crate) fn columns(&self) -> impl Iterator<Item = (&'static str, &[f64])> {
        [
            ("start_ms", &self.start_ms),
            ("end_ms", &self.end_ms),
            ("queue_ms", &self.queue_ms),
            ("enqueue_ms", &self.enqueue_ms),
            ("copy_in_ms", &self.copy_in_ms),
            ("compute_ms", &self.compute_ms),
            ("copy_out_ms", &self.copy_out_ms),
            ("latency_ms", &self.latency_ms),
        ]
        .into_iter()
        .filter_map(|(name, column)| (!column.is_empty()).then_some((name, column.as_slice())))
    }
}

impl FromIterator<Sample> for Samples {
    fn from_iter<Source: IntoIterator<Item = Sample>>(source: Source) -> Self {
        let mut samples = Self::default();
        source.into_iter().for_each(|sample| samples.push(sample));
        samples
    }
}

/// One column's figures, in milliseconds. `None` is a figure that the data cannot support.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// The middle sample.
    pub median: f64,
    /// The median's 95% interval.
    pub median_interval: Option<[f64; 2]>,
    /// The arithmetic mean.
    pub mean: Option<f64>,
    /// The fastest sample.
    pub min: Option<f64>,
    /// The slowest sample.
    pub max: Option<f64>,
    /// The 90th percentile, from 29 samples on.
    pub p90: Option<f64>,
    /// The 95th percentile, from 59 samples on.
    pub p95: Option<f64>,
    /// The 99th percentile, from 299 samples on.
    pub p99: Option<f64>,
    /// The 99th percentile's 95% interval.
    pub p99_interval: Option<[f64; 2]>,
    /// The 99.9th percentile, from 2,995 samples on.
    pub p99_9: Option<f64>,
}

impl Summary {
    /// A column of which only the median is known.
    pub fn of_median(median: f64) -> Self {
        Self { median, ..Self::default() }
    }

    /// These figures, and those of `other` where they have none.
    pub(crate) fn completed_by(&self, other: Self) -> Self {
        Self {
            median: self.median,
            median_interval: self.median_interval.or(other.median_interval),
            mean: self.mean.or(other.mean),
            min: self.min.or(other.min),
            max: self.max.or(other.max),
            p90: self.p90.or(other.p90),
            p95: self.p95.or(other.p95),
            p99: self.p99.or(other.p99),
            p99_interval: self.p99_interval.or(other.p99_interval),
            p99_9: self.p99_9.or(other.p99_9),
        }
    }

    /// Sums up times in the order measured; `None` if there are none.
    pub fn of(times: &[f64]) -> Option<Self> {
        let series = Series::new(times)?;
        Some(Self {
            median: series.median(),
            median_interval: series.median_interval().map(ends),
            mean: Some(series.mean()),
            min: Some(series.min()),
            max: Some(series.max()),
            p90: series.percentile(0.9),
            p95: series.percentile(0.95),
            p99: series.percentile(0.99),
            p99_interval: series.interval(0.99).map(ends),
            p99_9: series.percentile(0.999),
        })
    }
}

pub(crate) fn ends(interval: Interval) -> [f64; 2] {
    [interval.low, interval.high]
}
