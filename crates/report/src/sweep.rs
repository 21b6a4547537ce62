//! A series of runs over batch, shape, precision and streams, and what it says about the device.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use truexec_stats::{Line, Series};

use crate::findings::{Code, Finding};
use crate::json::Schema;
use crate::report::Report;
use crate::words::{self, figure, milliseconds, percent};
use truexec_summary::Precision;

/// The knee is the smallest batch that reaches this share of a curve's best throughput.
const KNEE_SHARE: f64 = 0.9;
/// A device is full when doubling the batch once more would raise its rate of samples by less than this.
const SATURATED_GAIN: f64 = 0.10;

/// What stays the same along a curve: everything but the batch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Setting {
    /// The precision asked for; `None` is the file's own types.
    pub precision: Option<Precision>,
    /// Execution contexts that ran side by side.
    pub streams: usize,
    /// The swept sizes other than the batch, such as `sequence=128`.
    pub shape: String,
}

impl Setting {
    /// Describes one curve's setting.
    pub fn new(precision: Option<Precision>, streams: usize, shape: impl Into<String>) -> Self {
        Self { precision, streams, shape: shape.into() }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let streams = (self.streams > 1).then(|| format!("{} streams", self.streams));
        let shape = (!self.shape.is_empty()).then(|| self.shape.clone());
        let parts = [Some(words::requested(self.precision).to_owned()), shape, streams];
        formatter.pad(&parts.into_iter().flatten().join(", "))
    }
}

/// One run of a sweep, or the reason why there is none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Point {
    /// Samples in one inference.
    pub batch: usize,
    /// The rest of the setting.
    #[serde(flatten)]
    pub setting: Setting,
    /// The median compute time.
    pub compute_ms: Option<f64>,
    /// The median latency, or the compute time where only that is known.
    pub latency_ms: Option<f64>,
    /// The latency at the sweep's percentile. A run that is too short to have one gives its max.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tail_latency_ms: Option<f64>,
    /// The throughput in samples.
    pub samples_per_second: Option<f64>,
    /// Why it did not run, such as a lack of memory.
    pub failure: Option<String>,
    /// The whole run.
    pub report: Option<Report>,
}

impl Point {
    /// A point that ran, or the reason why it did not.
    pub fn new(batch: usize, setting: Setting, outcome: Result<Report, String>) -> Self {
        let failure = outcome.as_ref().err().cloned();
        Self { batch, setting, failure, report: outcome.ok(), ..Self::default() }
    }

    fn analyze(&mut self, percentile: Option<f64>) {
        let Some(report) = &mut self.report else { return };
        report.analyze();
        self.compute_ms = report.median_ms();
        self.latency_ms = report.latency_ms.as_ref().map(|latency| latency.median).or(self.compute_ms);
        self.samples_per_second = report.samples_per_second;
        let latencies = Series::new(&report.samples.latency_ms).zip(percentile);
        self.tail_latency_ms =
            latencies.map(|(series, percent)| series.percentile(percent / 1e2).unwrap_or(series.max()));
    }
}

/// How the time grows with the batch, for one setting.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Curve {
    /// What stays the same along it.
    #[serde(flatten)]
    pub setting: Setting,
    /// The part of the compute time that does not depend on the batch.
    pub fixed_ms: f64,
    /// The compute time that each further sample adds.
    pub per_sample_ms: f64,
    /// The smallest batch with 90% of the best throughput; `None` if it still rises at the largest.
    pub knee: Option<usize>,
    /// What the step between the two largest batches gained in samples per compute time.
    pub last_gain: f64,
    /// What doubling the largest batch would gain, if the time went on growing as in that step.
    pub next_gain: f64,
}

/// A series of runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Sweep {
    schema: Schema,
    /// The name of the model file.
    pub model: String,
    /// The latency that the best point may not exceed.
    pub latency_limit_ms: Option<f64>,
    /// The percentile that the limit is on, such as 99. `None` is the median.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latency_percentile: Option<f64>,
    /// The position in `points` of the highest throughput within the limit.
    pub best: Option<usize>,
    /// The same for each shape, such as a sequence length, that has a point within the limit.
    pub best_by_shape: Vec<usize>,
    /// A curve for each setting that ran at two batch sizes or more.
    pub curves: Vec<Curve>,
    /// Whether the device is full, one for each curve; then what else bears on the figures.
    pub findings: Vec<Finding>,
    /// What a reader should know, such as that the model was rebatched.
    pub notes: Vec<String>,
    /// The runs.
    pub points: Vec<Point>,
}

impl Sweep {
    /// A sweep of these points, analysed.
    pub fn new(model: impl Into<String>, points: Vec<Point>, latency_limit_ms: Option<f64>) -> Self {
        let mut sweep = Self { model: model.into(), points, latency_limit_ms, ..Self::default() };
        sweep.analyze();
        sweep
    }

    /// The sweep that separate runs amount to, if they share a device and a kind of input and differ in batch.
    pub fn of_runs(reports: &[Report]) -> Option<Self> {
        let first = reports.first()?;
        let point = |report: &Report| {
            let setting = Setting::new(
                report.precision.requested.or(report.precision.flags.first().copied()),
                report.load.streams,
                "",
            );
            Some(Point::new(
                report.batch.filter(|_| is_one_series(first, report))?,
                setting,
                Ok(report.clone()),
            ))
        };
        let sweep = Self::new(&first.model, reports.iter().map(point).collect::<Option<_>>()?, None);
        (!sweep.curves.is_empty()).then_some(sweep)
    }

    /// The same sweep, with its limit on this percentile of the latency, such as 99.
    pub fn with_latency_percentile(mut self, percentile: Option<f64>) -> Self {
        self.latency_percentile = percentile;
        self.analyze();
        self
    }

    pub(crate) fn shapes(&self) -> impl Iterator<Item = &str> {
        self.points.iter().map(|point| point.setting.shape.as_str()).unique()
    }

    /// The position of the highest throughput within the limit, among the points that are `wanted`.
    fn best_among(&self, wanted: impl Fn(&Point) -> bool) -> Option<usize> {
        let is_allowed = |point: &Point| {
            let latency = point.tail_latency_ms.or(point.latency_ms);
            self.latency_limit_ms.is_none_or(|limit| latency.is_some_and(|latency| latency <= limit))
        };
        let rates = (self.points.iter().enumerate()).filter_map(|(position, point)| {
            Some((position, point.samples_per_second.filter(|_| wanted(point) && is_allowed(point))?))
        });
        rates.max_by(|left, right| left.1.total_cmp(&right.1)).map(|(position, _)| position)
    }

    pub(crate) fn analyze(&mut self) {
        self.points.iter_mut().for_each(|point| point.analyze(self.latency_percentile));
        self.best = self.best_among(|_| true);
        self.best_by_shape =
            self.shapes().filter_map(|shape| self.best_among(|point| point.setting.shape == shape)).collect();

        let (curves, mut findings): (Vec<_>, Vec<_>) =
            self.settings().filter_map(|setting| fit(setting, &self.measured(setting))).unzip();
        findings.extend(self.findings_of_points());
        (self.curves, self.findings) = (curves, findings);
    }

    pub(crate) fn settings(&self) -> impl Iterator<Item = &Setting> {
        self.points.iter().map(|point| &point.setting).unique()
    }

    /// The points of one setting that have a time, by ascending batch.
    pub(crate) fn measured(&self, setting: &Setting) -> Vec<&Point> {
        let ran = |point: &&Point| &point.setting == setting && point.compute_ms.is_some_and(|ms| ms > 0.0);
        self.points
            .iter()
            .filter(ran)
            .sorted_by_key(|point| point.batch)
            .dedup_by(|a, b| a.batch == b.batch)
            .collect()
    }

    /// Each kind of finding that bears on the medians, once, from the last point that has it.
    fn findings_of_points(&self) -> Vec<Finding> {
        let all = self.points.iter().rev().flat_map(|point| {
            point.report.iter().flat_map(|report| &report.findings).map(move |finding| (point, finding))
        });
        all.filter(|(_, finding)| !matches!(finding.code, Code::TooFewSamples | Code::Outliers))
            .unique_by(|(_, finding)| finding.code)
            .map(|(point, finding)| finding.about(&format!("At batch {} ({})", point.batch, point.setting)))
            .collect()
    }
}

/// Whether two runs take the same for each sample, on the same device.
pub(crate) fn does_same_work(first: &Report, second: &Report) -> bool {
    let sample_shapes = |report: &Report| {
        let inputs = report.plan.iter().flat_map(|plan| &plan.inputs);
        inputs
            .map(|input| (input.name.clone(), input.shape.iter().skip(1).copied().collect_vec()))
            .collect_vec()
    };
    first.device.name == second.device.name && sample_shapes(first) == sample_shapes(second)
}

/// Whether two runs are of one network, as far as their FLOPs or else their files' paths tell.
///
/// A network often has a file for each batch and precision: `net_b1.fp16.trt`, `net_b8.int8.trt`.
pub(crate) fn is_same_network(first: &Report, second: &Report) -> bool {
    let flops = |report: &Report| {
        Some(report.plan.as_ref().filter(|plan| plan.is_complete())?.flops() as f64 / report.batch? as f64)
    };
    if let Some((first, second)) = flops(first).zip(flops(second)) {
        return (first - second).abs() <= 0.05 * first;
    }
    let words = |report: &Report| {
        let path = report.model_path.as_ref().unwrap_or(&report.model).to_lowercase();
        let path = Precision::ALL.iter().fold(path, |path, precision| path.replace(precision.name(), ""));
        let runs = path.chars().chunk_by(char::is_ascii_digit);
        let words = runs
            .into_iter()
            .map(|(_, run)| run.filter(|letter| letter.is_alphanumeric()).collect::<String>());
        words.filter(|word| !word.is_empty()).collect_vec()
    };
    let (ours, theirs) = (words(first), words(second));
    let are_batches = |one: &str, other: &str| {
        first.batch.is_some() && (one.parse().ok(), other.parse().ok()) == (first.batch, second.batch)
    };
    ours.len() == theirs.len()
        && ours.iter().zip(&theirs).all(|(one, other)| one == other || are_batches(one, other))
}

/// Whether two runs may be points of one sweep.
pub(crate) fn is_one_series(first: &Report, second: &Report) -> bool {
    first.batch.is_some() == second.batch.is_some()
        && does_same_work(first, second)
        && is_same_network(first, second)
}

/// One setting's curve, and whether the device is full at its end.
fn fit(setting: &Setting, points: &[&Point]) -> Option<(Curve, Finding)> {
    let times: Vec<_> =
        points.iter().filter_map(|point| Some((point.batch as f64, point.compute_ms?))).collect();
    let line = Line::fit(&times)?;
    let [.., (batch_before, ms_before), (last_batch, last_ms)] = times[..] else { return None };
    // Judged on compute time alone: copies or the host may cap the throughput of a device that has room.
    let last_gain = (last_batch / last_ms) / (batch_before / ms_before) - 1.0;
    let slope = ((last_ms - ms_before) / (last_batch - batch_before)).max(0.0);
    let next_gain = (2.0 * last_ms / (last_ms + slope * last_batch) - 1.0).max(0.0);
    let is_saturated = next_gain < SATURATED_GAIN;

    let rate = |point: &Point| {
        point.samples_per_second.or(point.compute_ms.map(|ms| 1e3 * point.batch as f64 / ms)).unwrap_or(0.0)
    };
    let best_rate = points.iter().map(|point| rate(point)).fold(0.0, f64::max);
    let knee = points.iter().find(|point| rate(point) >= KNEE_SHARE * best_rate)?.batch;
    let knee = (is_saturated || (knee as f64) < last_batch).then_some(knee);

    let evidence = format!(
        "A batch costs {} plus {} per sample. From batch {batch_before} to {last_batch} the time grows {} times \
         and the compute throughput {} {}; doubling the batch again would gain about {}.",
        milliseconds(line.intercept.max(0.0)),
        milliseconds(line.slope.max(0.0)),
        figure(last_ms / ms_before),
        if last_gain < 0.0 { "falls" } else { "rises" },
        percent(last_gain.abs()),
        percent(next_gain),
    );
    let finding = match knee.filter(|_| is_saturated) {
        Some(knee) => Finding::new(
            Code::Saturated,
            format!(
                "The device is full {} ({setting}): the time grows in step with the batch.",
                onset(knee, &times, line)
            ),
            evidence,
            "A larger batch adds latency and little throughput; only less work helps, such as a narrower \
             precision. Utilization readings say whether a kernel was running, not how full the device was.",
        ),
        None => Finding::new(
            Code::Starved,
            format!("The device still has room at batch {last_batch} ({setting})."),
            evidence,
            "A larger batch, or more streams, will raise the throughput.",
        ),
    };
    let curve = Curve {
        setting: setting.clone(),
        fixed_ms: line.intercept,
        per_sample_ms: line.slope,
        knee,
        last_gain,
        next_gain,
    };
    Some((curve, finding))
}

/// From which batch on a device is full. Across a wide gap between two runs, only the fit can say.
fn onset(knee: usize, times: &[(f64, f64)], line: Line) -> String {
    let before = times.iter().map(|&(batch, _)| batch).rfind(|&batch| batch < knee as f64);
    let Some((before, &(last_batch, last_ms))) =
        before.filter(|batch| 2.0 * batch < knee as f64).zip(times.last())
    else {
        return format!("from batch {knee} on");
    };
    let rate = KNEE_SHARE * last_batch / last_ms;
    let fitted =
        (rate * line.intercept / (1.0 - rate * line.slope)).ceil().max(before + 1.0).min(knee as f64);
    format!(
        "at batch {knee}, and by the fit from about {fitted}, though nothing between {before} and {knee} was run"
    )
}
