//! Runs whose causes are known, because they are put in.

use truexec_report::{
    Code, DeviceKind, DeviceSummary, Finding, KernelKind, KernelSummary, PlanSummary, Precision, Profile,
    Reading, Report, Sample, Saved, Telemetry,
};

/// Back-to-back requests on a quiet GPU, with 0.5% of noise; `disturb` may change each before it is placed.
pub fn run(count: usize, compute_ms: f64, disturb: impl Fn(usize, &mut Sample)) -> Report {
    let mut random = fastrand::Rng::with_seed(compute_ms.to_bits());
    let (mut report, mut now_ms) = (Report::default(), 0.0);
    for position in 0..count {
        let mut sample = Sample::default();
        sample.compute_ms = compute_ms * (0.995 + 0.01 * random.f64());
        (sample.enqueue_ms, sample.copy_in_ms, sample.copy_out_ms) = (0.008, 0.02, 0.01);
        disturb(position, &mut sample);
        sample.latency_ms += sample.queue_ms + sample.copy_in_ms + sample.compute_ms + sample.copy_out_ms;
        sample.start_ms = now_ms;
        now_ms += sample.compute_ms;
        sample.end_ms = now_ms + sample.copy_in_ms + sample.copy_out_ms;
        report.samples.push(sample);
    }
    report.model = "model.onnx".into();
    report.device = gpu();
    report.batch = Some(1);
    report.wall_seconds = Some(now_ms / 1e3);
    with_clock(report, |_| 1980.0)
}

pub fn steady(compute_ms: f64) -> Report {
    run(1000, compute_ms, |_, _| {})
}

fn gpu() -> DeviceSummary {
    DeviceSummary::new(DeviceKind::Cuda, "Test GPU")
}

/// The run with a reading beside each sample.
pub fn with_clock(mut report: Report, clock_mhz: impl Fn(usize) -> f64) -> Report {
    let mut telemetry = Telemetry::default();
    telemetry.max_clock_mhz = Some(1980.0);
    for (position, &start_ms) in report.samples.start_ms.iter().enumerate() {
        let mut reading = Reading::default();
        (reading.at_ms, reading.clock_mhz) = (start_ms, Some(clock_mhz(position)));
        reading.energy_joules = Some(0.3 * start_ms);
        telemetry.readings.push(reading);
    }
    report.telemetry = Some(telemetry);
    changed(report, |_| {})
}

pub fn changed(mut report: Report, change: impl FnOnce(&mut Report)) -> Report {
    change(&mut report);
    report.analyze();
    report
}

/// The run with a plan of GEMMs, each given by its node, precision, GFLOP and time.
pub fn with_plan(
    report: Report,
    requested: Option<Precision>,
    kernels: &[(&str, Precision, u64, f64)],
) -> Report {
    let mut plan = PlanSummary::default();
    (plan.device, plan.requested, plan.batch) = (gpu(), requested, 1);
    for (position, &(node, precision, gigaflops, _)) in kernels.iter().enumerate() {
        let mut kernel = KernelSummary::new(format!("matmul{position}"), KernelKind::MatMul, precision);
        (kernel.nodes, kernel.flops, kernel.bytes) =
            (vec![node.into()], gigaflops * 1_000_000_000, 50_000_000);
        kernel.tactic = "128x128".into();
        plan.kernels.push(kernel);
    }
    changed(report, |report| {
        report.plan = Some(plan);
        report.profile = Some(Profile::new(kernels.iter().map(|kernel| kernel.3), None));
    })
}

pub fn codes(findings: &[Finding]) -> Vec<Code> {
    findings.iter().map(|finding| finding.code).collect()
}

/// Each finding's code, message and evidence.
pub fn told(findings: &[Finding]) -> String {
    let tell = |finding: &Finding| format!("{}: {}\n  {}\n", finding.code, finding.message, finding.evidence);
    findings.iter().map(tell).collect()
}

/// The runs in a file with this content, or the whole error.
pub fn read(content: impl AsRef<[u8]>) -> Result<Vec<Report>, String> {
    let mut saved = Saved::default();
    saved.add("file", content.as_ref()).map_err(|error| format!("{error:#}"))?;
    saved.runs.iter_mut().for_each(|run| (run.source, run.source_run) = (None, None));
    Ok(saved.runs)
}
