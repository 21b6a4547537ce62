//! Two runs side by side: a ratio with its interval, a verdict, and why they differ.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::{Serialize, Serializer};
use truexec_stats::{Interval, Level, Ratio, Series, Verdict};

use crate::findings::between::{no_longer_asked, slower_in_eight_bits, widened};
use crate::findings::{Code, Finding};
use crate::json::Schema;
use crate::plan_difference::{self, KernelChange};
use crate::report::{PrecisionSummary, Report};
use crate::samples::{Summary, ends};
use crate::sweep::does_same_work;
use crate::words;

/// The figures of one of the two runs.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Side {
    /// The name of the model or engine file.
    pub model: String,
    /// The file that the run was read from, or else its model.
    pub name: String,
    /// Samples in one inference.
    pub batch: Option<usize>,
    /// The compute time.
    pub compute_ms: Summary,
    /// The throughput in batches.
    pub batches_per_second: Option<f64>,
    /// The throughput in samples.
    pub samples_per_second: Option<f64>,
    /// The number of separate runs. The other figures are those of the middle one.
    pub runs: usize,
    /// The precision asked for, and those executed.
    pub precision: PrecisionSummary,
}

/// How a new run relates to a base run.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    schema: Schema,
    /// The answer.
    #[serde(serialize_with = "serialize_verdict")]
    pub verdict: Verdict,
    /// The median compute times, new over base.
    pub ratio: f64,
    /// The ratio's 95% interval.
    pub ratio_interval: Option<[f64; 2]>,
    /// The smallest change that counts, as a fraction.
    pub threshold: f64,
    /// The number of rounds, if the two were run interleaved.
    pub rounds: Option<usize>,
    /// The base run.
    pub base: Side,
    /// The new run.
    pub new: Side,
    /// The ways in which the runs are not comparable.
    pub warnings: Vec<String>,
    /// What explains the difference, and the findings of each run.
    pub findings: Vec<Finding>,
    /// The kernels that changed, the costliest first.
    pub changes: Vec<KernelChange>,
    /// How their outputs compare, if both sides are models that were run on the same inputs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outputs: Option<OutputComparison>,
}

/// How the new model's outputs relate to the base's.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct OutputComparison {
    /// The samples that both were run on.
    pub samples: usize,
    /// The relative error of the worst output, in the worst sample.
    pub relative_error: f64,
    /// The error that was allowed.
    pub max_error: f64,
    /// The least top-1 agreement of any output.
    pub top1_agreement: Option<f64>,
    /// How they differ, a sentence each. Empty if they agree.
    pub faults: Vec<String>,
}

fn serialize_verdict<S: Serializer>(verdict: &Verdict, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&format!("{verdict:?}").to_lowercase())
}

impl Comparison {
    /// The change below which two runs are not told apart, unless another is given.
    pub const DEFAULT_THRESHOLD: f64 = 0.02;

    /// Compares two separate runs. The interval allows for the noise between runs, which neither of them shows.
    pub fn of_runs(base: &Report, new: &Report, threshold: f64) -> Result<Self> {
        Self::of_repeated_runs(std::slice::from_ref(base), std::slice::from_ref(new), threshold)
    }

    /// Compares two sides that were each run once or more. Repeats show the noise between runs.
    pub fn of_repeated_runs(base: &[Report], new: &[Report], threshold: f64) -> Result<Self> {
        // Between two kinds of CPU, a difference in the probe is part of what is compared.
        let uses_probes = base.iter().chain(new).map(|run| &run.device.name).all_equal();
        let (base_levels, new_levels) =
            (levels(base, "base", uses_probes)?, levels(new, "new", uses_probes)?);
        let is_same = |(one, other): (&Report, &Report)| {
            one.samples == other.samples && one.compute_ms == other.compute_ms
        };
        let ratio = if base.len() == new.len() && base.iter().zip(new).all(is_same) {
            // What is given twice has no sampling error.
            let exact = (1.0, Some(Interval { low: 1.0, high: 1.0 }));
            Ratio::of_medians(exact, exact)
        } else {
            Ratio::of_runs(&base_levels, &new_levels).context("a side has no runs")?
        };
        let mut comparison = Self::new(middle(base)?, middle(new)?, ratio, threshold, None)?;
        (comparison.base.runs, comparison.new.runs) = (base.len(), new.len());
        Ok(comparison)
    }

    /// Adds how the outputs compare, and a finding if they differ.
    pub fn set_outputs(&mut self, outputs: OutputComparison) {
        if !outputs.faults.is_empty() {
            let finding = Finding::new(
                Code::OutputsDiffer,
                "The two models give different results, so one cannot stand in for the other.",
                format!("On {}: {}.", words::count(outputs.samples, "sample"), outputs.faults.join("; ")),
                "`truexec verify NEW --reference BASE` shows where. If some difference is expected, say how much with \
             --max-error.",
            );
            self.findings.insert(0, finding);
        }
        self.outputs = Some(outputs);
    }

    /// Compares two runs that took turns; each round is a `(base, new)` pair of median compute times.
    pub fn of_rounds(base: &Report, new: &Report, rounds: &[(f64, f64)], threshold: f64) -> Result<Self> {
        let ratio = Ratio::of_pairs(rounds).context("no round of the comparison was completed")?;
        Self::new(base, new, ratio, threshold, Some(rounds.len()))
    }

    fn new(base: &Report, new: &Report, ratio: Ratio, threshold: f64, rounds: Option<usize>) -> Result<Self> {
        let changes = plan_difference::between(base, new);
        let widening = widened(base, new, &changes);
        let own = own_findings(base, new, rounds.is_some(), widening.is_some());
        Ok(Self {
            schema: Schema::default(),
            verdict: ratio.verdict(threshold),
            ratio: ratio.value,
            ratio_interval: ratio.interval.map(ends),
            threshold,
            rounds,
            base: side(base, "base")?,
            new: side(new, "new")?,
            warnings: warnings(base, new),
            findings: widening
                .or_else(|| no_longer_asked(base, new))
                .or_else(|| slower_in_eight_bits(base, new))
                .or_else(|| slower_in_eight_bits(new, base))
                .into_iter()
                .chain(own)
                .collect(),
            changes,
            outputs: None,
        })
    }
}

/// The findings of the two runs that bear on the verdict. It rests on medians, so a thin tail does not;
/// taking turns cancels jitter; and if the new run is found wider than the base, that is said once.
fn own_findings(base: &Report, new: &Report, took_turns: bool, is_widened: bool) -> Vec<Finding> {
    let is_relevant = |finding: &&Finding| match finding.code {
        Code::TooFewSamples => false,
        Code::Bimodal | Code::Outliers | Code::Drift => !took_turns,
        _ => true,
    };
    let of_base = base.findings.iter().filter(is_relevant);
    let is_said = |finding: &Finding| {
        base.findings.contains(finding) || is_widened && finding.code == Code::PrecisionFallback
    };
    let of_new = new.findings.iter().filter(is_relevant).filter(|finding| !is_said(finding));
    (of_base
        .map(|finding| finding.about(if new.findings.contains(finding) { "Both runs" } else { "Base run" })))
    .chain(of_new.map(|finding| finding.about("New run")))
    .collect()
}

fn side(report: &Report, label: &str) -> Result<Side> {
    let compute_ms = report.compute_ms.clone().filter(|compute| compute.median > 0.0);
    Ok(Side {
        model: report.model.clone(),
        name: report.name(),
        batch: report.batch,
        compute_ms: compute_ms.with_context(|| format!("the {label} run has no compute time to compare"))?,
        batches_per_second: report.batches_per_second,
        samples_per_second: report.samples_per_second,
        runs: 1,
        precision: report.precision.clone(),
    })
}

/// The run with the median time.
fn middle(runs: &[Report]) -> Result<&Report> {
    let by_time = runs.iter().sorted_by(|left, right| {
        left.median_ms().unwrap_or(0.0).total_cmp(&right.median_ms().unwrap_or(0.0))
    });
    by_time.into_iter().nth(runs.len() / 2).context("a side has no runs")
}

fn levels(runs: &[Report], label: &str, uses_probes: bool) -> Result<Vec<Level>> {
    for (first, other) in runs.iter().tuple_windows() {
        ensure!(
            first.batch == other.batch
                && first.precision.requested == other.precision.requested
                && does_same_work(first, other),
            "{} and {} differ in their device, shapes or precision, so they are no repeats of the {label} run",
            first.name(),
            other.name()
        );
    }
    let probe = |run: &Report| run.cpu_probe_ms.filter(|_| uses_probes);
    runs.iter().map(|run| Ok(level(run, &side(run, label)?.compute_ms).with_probe(probe(run)))).collect()
}

/// The median and its interval. A log's trace of averages shows how much the level wandered. Without
/// even that, the median surely lies between the minimum and the tail.
fn level(report: &Report, compute: &Summary) -> Level {
    let from_trace = || {
        let averages = Summary::of(&report.samples.compute_ms).filter(|averages| averages.median > 0.0)?;
        Some(averages.median_interval?.map(|end| end * compute.median / averages.median))
    };
    let tail = compute.p90.or(compute.p95).or(compute.p99).or(compute.max);
    let bounds = compute.min.zip(tail).filter(|_| report.iterations.is_none_or(|count| count >= 6));
    let interval = compute.median_interval.or_else(from_trace).or(bounds.map(Into::into));
    let times = Series::new(&report.samples.compute_ms)
        .filter(|_| report.mix.is_empty() && report.samples.are_requests());
    let level =
        Level::new(compute.median, interval.map(|[low, high]| Interval { low, high }), times.as_ref());
    if report.on_gpu() { level } else { level.on_cpu() }
}

fn warnings(base: &Report, new: &Report) -> Vec<String> {
    type Aspect = fn(&Report) -> Option<String>;
    let aspects: [(&str, Aspect); 7] = [
        ("programs", |report| Some(report.producer.clone())),
        ("devices", |report| Some(report.device.name.clone())),
        ("drivers", |report| report.device.driver.clone()),
        ("batch sizes", |report| report.batch.map(|batch| batch.to_string())),
        ("input shapes", |report| match &report.plan {
            Some(plan) => Some(words::shapes(&plan.inputs)),
            None => Some(report.mix.iter().map(|place| &place.shapes).join(" then ")),
        }),
        ("loads", |report| Some(report.load.to_string())),
        ("input values", |report| Some(report.inputs.iter().map(|input| &input.values).unique().join("; "))),
    ];
    let known = |aspect: Aspect, report| aspect(report).filter(|text| !text.is_empty());
    let mut warnings: Vec<String> = (aspects.into_iter())
        .filter_map(|(name, aspect)| {
            let (before, after) = (known(aspect, base)?, known(aspect, new)?);
            (before != after).then(|| format!("The {name} differ: {before} against {after}."))
        })
        .collect();

    let clock = |report: &Report| report.telemetry.as_ref()?.median(|reading| reading.clock_mhz);
    if let Some((before, after)) = clock(base).zip(clock(new)).filter(|(a, b)| (b / a - 1.0).abs() > 0.03) {
        warnings.push(format!("The GPU's clocks differ: {before:.0} against {after:.0} MHz."));
    }
    warnings
}
