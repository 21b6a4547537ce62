//! The text that scripts read, word for word in trtexec's layout, and our findings after it.

use super::line::Line;
use super::log::{general, info, warn};
use anyhow::Result;
use itertools::Itertools;
use truexec_engine::{Device, PlanSummary};
use truexec_report::{Load, Report, Samples, Transfers};
use truexec_stats::Series;

/// Of a longer trace, only this many lines at each end are printed.
const TRACE_END: usize = 200;
const UNSTABLE_PERCENT: f64 = 2.5;

pub fn device(device: &Device) -> Result<()> {
    let summary = device.summary();
    info(format!("=== Device Information ===\nSelected Device: {}", summary.name))?;
    match summary.architecture.and_then(|name| name.strip_prefix("sm_")?.parse::<u32>().ok()) {
        Some(capability) => info(format!("Compute Capability: {}.{}", capability / 10, capability % 10)),
        None => info("Back end: cpu"),
    }
}

/// What the engine executes.
pub fn plan(plan: &PlanSummary) -> Result<()> {
    let shares = plan
        .flops_share()
        .iter()
        .map(|(precision, share)| format!("{precision} = {}%", general(1e2 * share)))
        .join(", ");
    if plan.synthetic_scales {
        let text =
            "UNFIT FOR USE: the 8-bit scales are invented. The timings hold, but the outputs are wrong.";
        warn(text);
        info(text)?;
    }
    if shares.is_empty() { Ok(()) } else { info(format!("FLOPs by precision: {shares}")) }
}

/// The inputs and outputs of the run that is about to start.
pub fn bindings(facts: &Report) -> Result<()> {
    let Some(plan) = &facts.plan else { return Ok(()) };
    for input in &facts.inputs {
        let kind = if input.values.starts_with("given") { "loaded" } else { "random" };
        info(format!("Using {kind} values for input {} ({})", input.name, input.values))?;
    }
    for (role, tensors) in [("Input", &plan.inputs), ("Output", &plan.outputs)] {
        for tensor in tensors {
            info(format!(
                "{role} binding for {} with dimensions {} is created.",
                tensor.name,
                tensor.shape.iter().join("x")
            ))?;
        }
    }
    info(format!("Samples per query: {}", plan.batch))
}

pub fn load(load: &Load) -> Result<()> {
    let state = |is_on: bool| if is_on { "Enabled" } else { "Disabled" };
    info(format!(
        "=== Inference Options ===\nInference Streams: {}\nData transfers: {}\nCUDA Graph: {}",
        load.streams,
        state(load.transfers != Transfers::None),
        state(load.cuda_graph)
    ))
}

pub fn performance(line: &Line, report: &Report, warm_up_ms: f64) -> Result<()> {
    let (samples, wall) = (&report.samples, general(report.wall_seconds.unwrap_or(0.0)));
    let percents: Vec<f64> =
        line.text("percentile").unwrap_or("90,95,99").split(',').flat_map(str::parse).collect();
    let stages = [
        ("Latency", &samples.latency_ms),
        ("Enqueue Time", &samples.enqueue_ms),
        ("H2D Latency", &samples.copy_in_ms),
        ("GPU Compute Time", &samples.compute_ms),
        ("D2H Latency", &samples.copy_out_ms),
    ];
    let mut lines = vec![
        format!("Warmup completed {} queries over {} ms", report.warm_up_ms.len(), general(warm_up_ms)),
        format!("Timing trace has {} queries over {wall} s\n\n=== Trace details ===", samples.len()),
    ];
    lines.extend(trace(samples, line.number("avgRuns").unwrap_or(10).max(1)));
    lines.push(format!(
        "\n=== Performance summary ===\nThroughput: {} qps",
        general(report.batches_per_second.unwrap_or(0.0))
    ));
    lines.extend(
        stages.iter().filter_map(|(name, times)| {
            Some(format!("{name}: {}", figures(&Series::new(times)?, &percents)))
        }),
    );
    lines.push(format!("Total Host Walltime: {wall} s"));
    lines
        .push(format!("Total GPU Compute Time: {} s", general(samples.compute_ms.iter().sum::<f64>() / 1e3)));
    info(lines.join("\n"))?;
    warnings(report).into_iter().for_each(warn);
    Ok(())
}

fn figures(series: &Series, percents: &[f64]) -> String {
    let named =
        [("min", series.min()), ("max", series.max()), ("mean", series.mean()), ("median", series.median())];
    let percentiles =
        percents.iter().map(|percent| (format!("percentile({percent}%)"), series.quantile(percent / 1e2)));
    let all = named.into_iter().map(|(name, ms)| (name.to_owned(), ms)).chain(percentiles);
    all.map(|(name, ms)| format!("{name} = {} ms", general(ms))).join(", ")
}

fn trace(samples: &Samples, runs: usize) -> Vec<String> {
    let average = |group: usize| {
        let mean =
            |times: &Vec<f64>| general(times[group * runs..][..runs].iter().sum::<f64>() / runs as f64);
        let [compute, latency, enqueue] =
            [&samples.compute_ms, &samples.latency_ms, &samples.enqueue_ms].map(mean);
        format!(
            "Average on {runs} runs - GPU latency: {compute} ms - Host latency: {latency} ms (enqueue {enqueue} ms)"
        )
    };
    let (groups, mut lines) = (samples.len() / runs, vec![format!("Trace averages of {runs} runs:")]);
    if groups <= 2 * TRACE_END {
        lines.extend((0..groups).map(average));
    } else {
        lines.extend((0..TRACE_END).map(average));
        lines.push(format!("... Omitting {} lines", groups - 2 * TRACE_END));
        lines.extend((groups - TRACE_END..groups).map(average));
    }
    lines
}

/// trtexec's own warnings, under its own conditions.
fn warnings(report: &Report) -> Vec<String> {
    let stages = [&report.enqueue_ms, &report.copy_in_ms, &report.compute_ms, &report.copy_out_ms];
    let [enqueue, copy_in, compute, copy_out] =
        stages.map(|stage| stage.as_ref().map_or(0.0, |times| times.median));
    let bounds = [
        (enqueue > 0.8 * compute, "Enqueue Time", "--useCudaGraph launches all the kernels at once."),
        (
            copy_in >= compute,
            "host-to-device transfers for the inputs",
            "--noDataTransfers leaves the copies out.",
        ),
        (
            copy_out >= compute,
            "device-to-host transfers for the outputs",
            "--noDataTransfers leaves the copies out.",
        ),
    ];
    let bound = |(_, cause, hint)| {
        format!(
            "* Throughput may be bound by {cause} rather than GPU Compute and the GPU may be under-utilized.\n  {hint}"
        )
    };
    let mut warnings = bounds.into_iter().filter(|(applies, ..)| *applies).map(bound).collect_vec();

    let times = &report.samples.compute_ms;
    let mean = times.iter().sum::<f64>() / times.len() as f64;
    let variation =
        1e2 * (times.iter().map(|ms| (ms - mean).powi(2)).sum::<f64>() / times.len() as f64).sqrt() / mean;
    if variation > UNSTABLE_PERCENT {
        warnings.push(format!(
            "* GPU compute time is unstable, with coefficient of variance = {}%.",
            general(variation)
        ));
    }
    if report.load.streams > 1 {
        warnings.push("* Multiple inference streams are used. Latencies may not be accurate, since the streams share the device.".into());
    }
    warnings
}

pub fn findings(report: &Report) -> Result<()> {
    let mut lines = vec!["\n=== Findings of truexec ===".to_owned()];
    if let Some((samples, batch)) = report.samples_per_second.zip(report.batch) {
        lines.push(format!("A query is a batch of {batch}, so this run did {} samples/s.", general(samples)));
    }
    lines.extend(report.notes.iter().map(|note| format!("Note: {note}")));
    lines.extend(report.findings.iter().map(|finding| {
        format!(
            "Finding {}: {}\n  Evidence: {}\n  Advice: {}",
            finding.code, finding.message, finding.evidence, finding.advice
        )
    }));
    lines.extend(report.findings.is_empty().then(|| "No findings.".into()));
    info(lines.join("\n"))
}
