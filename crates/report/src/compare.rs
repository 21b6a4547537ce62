//! Two runs side by side: a ratio with its interval, a verdict, and why they differ.

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::{Serialize, Serializer};
use truexec_stats::{Interval, Ratio, Verdict};

use crate::findings::{Code, Finding};
use crate::json::Schema;
use crate::plan_difference::{self, KernelChange};
use crate::report::{PrecisionSummary, Report};
use crate::samples::{Summary, ends};
use crate::words::{self, percent};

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
}

fn serialize_verdict<S: Serializer>(verdict: &Verdict, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&format!("{verdict:?}").to_lowercase())
}

impl Comparison {
    /// The change below which two runs are not told apart, unless another is given.
    pub const DEFAULT_THRESHOLD: f64 = 0.02;

    /// Compares two separate runs.
    pub fn of_runs(base: &Report, new: &Report, threshold: f64) -> Result<Self> {
        let (base_side, new_side) = (side(base, "base")?, side(new, "new")?);
        let ratio = if base.samples == new.samples && base.compute_ms == new.compute_ms {
            // One run given twice has no sampling error.
            let exact = (1.0, Some(Interval { low: 1.0, high: 1.0 }));
            Ratio::of_medians(exact, exact)
        } else {
            Ratio::of_medians(estimate(base, &base_side.compute_ms), estimate(new, &new_side.compute_ms))
        };
        Self::new(base, new, ratio, threshold, None)
    }

    /// Compares two runs that took turns; each round is a `(base, new)` pair of median compute times.
    pub fn of_rounds(base: &Report, new: &Report, rounds: &[(f64, f64)], threshold: f64) -> Result<Self> {
        let ratio = Ratio::of_pairs(rounds).context("no round of the comparison was completed")?;
        Self::new(base, new, ratio, threshold, Some(rounds.len()))
    }

    fn new(base: &Report, new: &Report, ratio: Ratio, threshold: f64, rounds: Option<usize>) -> Result<Self> {
        let changes = plan_difference::between(base, new);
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
            findings: widened(base, new, &changes)
                .or_else(|| no_longer_asked(base, new, ratio))
                .into_iter()
                .chain(own_findings(base, new, rounds.is_some()))
                .collect(),
            changes,
        })
    }
}

/// The findings of the two runs that bear on the verdict. It rests on medians, so a thin tail does not;
/// and taking turns cancels jitter.
fn own_findings(base: &Report, new: &Report, took_turns: bool) -> Vec<Finding> {
    let is_relevant = |finding: &&Finding| match finding.code {
        Code::TooFewSamples => false,
        Code::Bimodal | Code::Outliers | Code::Drift => !took_turns,
        _ => true,
    };
    let of_base = base.findings.iter().filter(is_relevant);
    let of_new = new.findings.iter().filter(is_relevant).filter(|finding| !base.findings.contains(finding));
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
        precision: report.precision.clone(),
    })
}

/// The median and its interval. A log's trace of averages shows how much the level wandered. Without
/// even that, the median surely lies between the minimum and the tail.
fn estimate(report: &Report, compute: &Summary) -> (f64, Option<Interval>) {
    let from_trace = || {
        let averages = Summary::of(&report.samples.compute_ms).filter(|averages| averages.median > 0.0)?;
        Some(averages.median_interval?.map(|end| end * compute.median / averages.median))
    };
    let tail = compute.p90.or(compute.p95).or(compute.p99).or(compute.max);
    let bounds = compute.min.zip(tail).filter(|_| report.iterations.is_none_or(|count| count >= 6));
    let interval = compute.median_interval.or_else(from_trace).or(bounds.map(Into::into));
    (compute.median, interval.map(|[low, high]| Interval { low, high }))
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

/// A finding if the new run does notably more of its arithmetic in wide formats, whatever was asked for.
fn widened(base: &Report, new: &Report, changes: &[KernelChange]) -> Option<Finding> {
    let ((before, base_measure), (after, measure)) = (base.precision.executed(), new.precision.executed());
    if before.is_empty() || after.is_empty() || base_measure != measure {
        return None;
    }
    let growth = |bits: u32| {
        let [before, after] = [before, after].map(|shares| {
            shares
                .iter()
                .filter(|(precision, _)| precision.bits() > bits)
                .map(|(_, share)| share)
                .sum::<f64>()
        });
        after - before
    };
    let moved = before.keys().map(|precision| growth(precision.bits())).fold(0.0, f64::max);
    if moved < 0.05 {
        return None;
    }
    let mut evidence =
        format!("The {measure} were {}, and are {}.", words::shares(before), words::shares(after));
    let wider = || changes.iter().filter(|change| change.is_wider());
    let nodes = words::some_of(wider().filter_map(|change| change.nodes.first()), 3);
    if !nodes.is_empty() {
        evidence += &format!(" Wider now: {nodes}.");
    }
    let reasons = words::some_of(wider().filter_map(|change| change.wider_because.as_ref()).unique(), 3);
    let requested = |report: &Report| words::requested(report.precision.requested);
    let advice = if base.precision.requested != new.precision.requested {
        format!(
            "The base asked for {} and the new run for {}: set --precision alike.",
            requested(base),
            requested(new)
        )
    } else if reasons.is_empty() {
        "Both asked for the same, so the model's own types changed: check its export, or set --precision."
            .into()
    } else {
        format!("Remove the reason: {reasons}.")
    };
    let message = format!("{} of the {measure} run in a wider precision than in the base.", percent(moved));
    Some(Finding::new(Code::PrecisionFallback, message, evidence, advice))
}

/// Logs seldom show what was executed, but they do show that a slower run lost its precision flag.
fn no_longer_asked(base: &Report, new: &Report, ratio: Ratio) -> Option<Finding> {
    let (before, after) = (base.precision.requested?, new.precision.requested);
    let is_unknown = [base, new].iter().any(|run| run.precision.executed().0.is_empty());
    (is_unknown && ratio.value > 1.2 && after.unwrap_or_default().bits() > before.bits()).then(|| {
        Finding::new(
            Code::PrecisionFallback,
            format!("The new run has likely lost {before}: the base asked for it, and the new one did not."),
            format!("The new run takes {} times as long, with {}.", words::figure(ratio.value), words::requested(after)),
            format!(
                "Build it with --{before} too. TensorRT 11 has no such flag and takes the types from the model, \
                 so convert the model first."
            ),
        )
    })
}
