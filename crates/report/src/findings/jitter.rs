//! Findings about the shape of the times: two modes, outliers, drift, and too few of them to tell.

use truexec_stats::{Series, median, period, samples_needed};

use super::cause::{Cause, Iterations, attribute};
use super::{Code, Finding};
use crate::report::Report;
use crate::words::{self, count, milliseconds, percent};

/// Device events tick in microseconds, and no user notices less than this.
const NOTICEABLE_MS: f64 = 0.01;
/// A delay that a deadline would feel.
const LONG_MS: f64 = 2.0;

fn finding(code: Code, message: String, evidence: String, cause: Cause) -> Finding {
    let (message, evidence) =
        (format!("{message}; {}.", cause.name), format!("{evidence} {}", cause.evidence));
    Finding::new(code, message, evidence, cause.advice)
}

pub(super) fn bimodal(report: &Report) -> Option<Finding> {
    let times = &report.samples.compute_ms;
    let series = Series::new(times)?;
    let modes = series.modes().filter(|modes| modes.slow - modes.fast >= NOTICEABLE_MS)?;
    let slow = series.positions_above(modes.boundary);
    // One change of level that lasts is drift.
    if bursts(&slow).count() == 1 && series.drift().is_some() {
        return None;
    }
    Some(finding(
        Code::Bimodal,
        format!(
            "{} of the {}s take {} instead of {}",
            percent(modes.slow_share),
            report.samples.noun(),
            milliseconds(modes.slow),
            milliseconds(modes.fast)
        ),
        rhythm(report, &slow),
        attribute(
            report,
            Iterations { positions: &slow, typical_ms: modes.slow },
            Iterations { positions: &others(&slow, times.len()), typical_ms: modes.fast },
        ),
    ))
}

pub(super) fn outliers(report: &Report) -> Option<Finding> {
    let samples = &report.samples;
    // Random arrivals queue by chance, which is no fault, so the wait is left out.
    let served: Vec<f64> = (samples.latency_ms.iter().enumerate())
        .map(|(position, latency)| latency - samples.queue_ms.get(position).unwrap_or(&0.0))
        .collect();
    outliers_in(report, &samples.compute_ms, &samples.noun())
        .or_else(|| outliers_in(report, &served, "request"))
        .or_else(|| long_tail(report))
}

/// Outliers that show only in a log's summary.
fn long_tail(report: &Report) -> Option<Finding> {
    let compute = report.compute_ms.as_ref().filter(|_| !report.samples.are_requests())?;
    let (usual_ms, slowest_ms) = (compute.median, compute.max?);
    let exceeds = |ms: f64, min_ms: f64| ms - usual_ms >= min_ms.max(0.2 * usual_ms);
    let is_long = compute.p99.is_some_and(|p99| exceeds(p99, NOTICEABLE_MS)) || exceeds(slowest_ms, LONG_MS);
    let tail = compute.p99.map_or(String::new(), |p99| format!("The p99 is {}. ", milliseconds(p99)));
    (is_long && bimodal(report).is_none()).then(|| {
        Finding::new(
            Code::Outliers,
            format!(
                "Some iterations took up to {} instead of {}; cause unknown.",
                milliseconds(slowest_ms),
                milliseconds(usual_ms)
            ),
            format!("{tail}A summary shows neither when they came, nor the clocks, nor other processes."),
            "Explain the run's --exportTimes file to see their period, or measure with `truexec bench`.",
        )
    })
}

fn outliers_in(report: &Report, times: &[f64], noun: &str) -> Option<Finding> {
    let series = Series::new(times).filter(|_| times.len() >= 20)?;
    let usual_ms = series.median();
    let mut slow = series.outliers();
    slow.retain(|&position| times[position] - usual_ms >= NOTICEABLE_MS);

    // Every long run has a stray hiccup. They matter if they reach the tail figures, cost time, or recur
    // at a size that a deadline would feel.
    let delays = || slow.iter().map(|&position| times[position] - usual_ms);
    let are_frequent = slow.len() >= 2 && 100 * slow.len() >= times.len();
    let are_costly = delays().sum::<f64>() >= 0.01 * usual_ms * times.len() as f64;
    let are_long = delays().filter(|&delay| delay >= LONG_MS).count() >= 2;
    if !(are_frequent || are_costly || are_long) {
        return None;
    }
    let slow_ms = median(slow.iter().map(|&position| times[position]))?;
    Some(finding(
        Code::Outliers,
        format!(
            "{} of {} took about {} instead of {}",
            words::grouped(slow.len() as u64),
            count(times.len(), noun),
            milliseconds(slow_ms),
            milliseconds(usual_ms)
        ),
        format!("The slowest took {}. {}", milliseconds(series.max()), rhythm(report, &slow)),
        attribute(
            report,
            Iterations { positions: &slow, typical_ms: slow_ms },
            Iterations { positions: &others(&slow, times.len()), typical_ms: usual_ms },
        ),
    ))
}

pub(super) fn drift(report: &Report) -> Option<Finding> {
    let times = &report.samples.compute_ms;
    let drift =
        Series::new(times)?.drift().filter(|drift| (drift.last - drift.first).abs() >= NOTICEABLE_MS)?;
    let fifth = times.len() / 5;
    let [first, last] = [0, times.len() - fifth].map(|start| Vec::from_iter(start..start + fifth));
    let first = Iterations { positions: &first, typical_ms: drift.first };
    let last = Iterations { positions: &last, typical_ms: drift.last };
    let (direction, mut cause) = match drift.last > drift.first {
        true => ("slower", attribute(report, last, first)),
        false => ("faster", attribute(report, first, last)),
    };
    if drift.last < drift.first {
        cause.advice =
            "The run may not have warmed up: try a longer one, with bench's --warm-up or trtexec's --warmUp.";
    }
    Some(finding(
        Code::Drift,
        format!(
            "The run ended {} {direction} than it began",
            percent((drift.last / drift.first - 1.0).abs())
        ),
        format!("Its first fifth took {}, its last {}.", milliseconds(drift.first), milliseconds(drift.last)),
        cause,
    ))
}

pub(super) fn too_few_samples(report: &Report) -> Option<Finding> {
    let (iterations, needed) = (report.iterations?, samples_needed(0.99));
    (iterations < needed).then(|| {
        Finding::new(
            Code::TooFewSamples,
            format!("A p99 cannot be told from {}.", count(iterations, "iteration")),
            format!("It takes {needed} to be 95% sure that one of them lies beyond it."),
            format!("If the tail matters, run with --iterations={needed} or more."),
        )
    })
}

/// The first position of each run of consecutive ones.
fn bursts(positions: &[usize]) -> impl Iterator<Item = usize> {
    positions.chunk_by(|earlier, later| earlier + 1 == *later).map(|burst| burst[0])
}

/// The positions below `count` that are not among the ascending `positions`.
fn others(positions: &[usize], count: usize) -> Vec<usize> {
    (0..count).filter(|position| positions.binary_search(position).is_err()).collect()
}

/// When the slow iterations came: their period if they have one, and otherwise their positions.
fn rhythm(report: &Report, slow: &[usize]) -> String {
    let stride = report.samples.averaged_over.unwrap_or(1);
    let positions: Vec<f64> = bursts(slow).map(|position| position as f64 * stride as f64).collect();
    let moments: Vec<f64> = bursts(slow).filter_map(|at| report.samples.start_ms.get(at).copied()).collect();
    match (period(&moments), period(&positions)) {
        (Some(period_ms), Some(iterations)) => {
            format!("They recur every {} ({iterations:.1} iterations).", milliseconds(period_ms))
        }
        (Some(period_ms), None) => format!("They recur every {}.", milliseconds(period_ms)),
        (None, Some(iterations)) => format!("They recur every {iterations:.1} iterations."),
        (None, None) if slow.len() > 20 => "No period shows.".into(),
        (None, None) => format!("No period shows; counting from 0, they are {}.", words::some_of(slow, 5)),
    }
}
