//! Why some iterations were slow. A cause is named only if it accounts for half of the delay, or, for
//! another process, if nothing that can be measured does.

use truexec_stats::median;

use crate::report::Report;
use crate::telemetry::Telemetry;
use crate::words::milliseconds;

const HOST_ADVICE: &str = "Look for other work on the CPU, and give the process a core of its own.";

/// The reason behind a set of slow iterations.
pub(super) struct Cause {
    /// Completes "the cause is ...", or says that it is unknown.
    pub(super) name: &'static str,
    pub(super) evidence: String,
    pub(super) advice: &'static str,
}

/// Some of a run's iterations.
#[derive(Clone, Copy)]
pub(super) struct Iterations<'a> {
    pub(super) positions: &'a [usize],
    pub(super) typical_ms: f64,
}

/// Explains why the `slow` iterations took longer than the `usual` ones.
pub(super) fn attribute(report: &Report, slow: Iterations, usual: Iterations) -> Cause {
    let (slow_ms, usual_ms, slow, usual) =
        (slow.typical_ms, usual.typical_ms, slow.positions, usual.positions);
    let contrast = |figure: &dyn Fn(usize) -> Option<f64>| {
        let typical = |positions: &[usize]| median(positions.iter().filter_map(|&position| figure(position)));
        typical(slow).zip(typical(usual))
    };
    let explains = |&(slow, usual): &(f64, f64)| slow - usual >= 0.5 * (slow_ms - usual_ms);
    let against = |(slow, usual)| format!("{} against the usual {}", milliseconds(slow), milliseconds(usual));
    let samples = &report.samples;

    let enqueue = contrast(&|position| samples.enqueue_ms.get(position).copied());
    if let Some(times) = enqueue.filter(explains) {
        return Cause {
            name: "the cause is the host",
            evidence: format!("Submitting them took {}.", against(times)),
            advice: HOST_ADVICE,
        };
    }
    let copies = contrast(&|at| Some(samples.copy_in_ms.get(at)? + samples.copy_out_ms.get(at)?));
    if let Some(times) = copies.filter(explains) {
        return Cause {
            name: "the cause is the copies",
            evidence: format!("Their copies took {}.", against(times)),
            advice: "Look for other traffic on the bus, and use pinned memory on the GPU's own NUMA node.",
        };
    }
    let outside_device = contrast(&|at| {
        let on_device =
            samples.copy_in_ms.get(at)? + samples.compute_ms.get(at)? + samples.copy_out_ms.get(at)?;
        Some(samples.latency_ms.get(at)? - samples.queue_ms.get(at).unwrap_or(&0.0) - on_device)
    });
    let sharing = report.telemetry.as_ref().and_then(Telemetry::signs_of_sharing);
    // Waiting for another process's turn to end also happens outside our own events.
    if let Some(times) = outside_device.filter(|times| explains(times) && sharing.is_none()) {
        return Cause {
            name: "the cause is the host",
            evidence: format!("They spent {} outside the device.", against(times)),
            advice: HOST_ADVICE,
        };
    }
    let clocks = contrast(&|at| report.telemetry.as_ref()?.clock_at(*samples.start_ms.get(at)?));
    if let Some((slow, usual)) = clocks.filter(|(slow, usual)| explains(&(usual_ms * usual / slow, usual_ms)))
    {
        return Cause {
            name: "the cause is the GPU's clock",
            evidence: format!("They ran at {slow:.0} MHz against the usual {usual:.0}."),
            advice: "Lock the clocks, or check the power limit and the cooling.",
        };
    }
    if let Some(signs) = sharing {
        return Cause {
            name: "the likely cause is another process",
            evidence: format!("Neither host, copies nor clock account for it; {signs}."),
            advice: "Measure again without that process: if the delay goes, it was the cause.",
        };
    }
    if report.load.streams > 1 {
        return Cause {
            name: "the likely cause is the other streams",
            evidence: format!("{} streams took turns on one device.", report.load.streams),
            advice: "Streams trade steady latency for throughput. Measure with one to see the engine alone.",
        };
    }
    unknown(report)
}

fn unknown(report: &Report) -> Cause {
    let (evidence, advice) = match &report.telemetry {
        _ if !report.on_gpu() => {
            ("Other work on the CPU could not be seen.".to_owned(), "Measure again on an idle machine.")
        }
        Some(telemetry) if telemetry.unseen.is_empty() => (
            "Neither host, copies nor clock account for it, and no other process showed.".to_owned(),
            "Record the run with Nsight Systems, which also sees the driver and the display.",
        ),
        telemetry => (
            format!(
                "Not seen: {}.",
                telemetry
                    .as_ref()
                    .map_or("clocks, other processes".to_owned(), |seen| seen.unseen.join(", "))
            ),
            "Measure again with the display off, the clocks locked and nothing else on the GPU.",
        ),
    };
    Cause { name: "cause unknown", evidence, advice }
}
