//! Findings about what sets the pace: the host, the copies, the arrivals, or a miscount.

use super::{Code, Finding};
use crate::load::Arrivals;
use crate::report::Report;
use crate::samples::Summary;
use crate::words::{figure, milliseconds};
use truexec_summary::Transfers;

fn median(summary: &Option<Summary>) -> Option<f64> {
    summary.as_ref().map(|summary| summary.median)
}

pub(super) fn impossible_throughput(report: &Report) -> Option<Finding> {
    let (claimed, compute) =
        (report.claimed_per_second.or(report.batches_per_second)?, report.compute_ms.as_ref()?);
    let each_ms = compute.mean.map_or(compute.median, |mean| mean.min(compute.median));
    let possible = 1e3 * report.load.streams.max(1) as f64 / each_ms;
    (claimed > 1.25 * possible).then(|| {
        Finding::new(
            Code::ImpossibleThroughput,
            format!(
                "The throughput claimed is {} times what the compute time allows.",
                figure(claimed / possible)
            ),
            format!(
                "At {} each, at most {} batches/s can run, not {}.",
                milliseconds(each_ms),
                figure(possible),
                figure(claimed)
            ),
            "trtexec's --batch=N multiplies the count by N, though an engine from ONNX runs only the batch that it \
             was built for. For a larger batch, change the model with `truexec rebatch`.",
        )
    })
}

pub(super) fn overloaded(report: &Report) -> Option<Finding> {
    let (offered, served) = (report.load.arrivals.rate()?, report.batches_per_second?);
    let waits = &report.samples.queue_ms;
    let last_wait = truexec_stats::median(waits[waits.len() - waits.len() / 5..].iter().copied())?;
    // A queue that keeps up empties again; one that does not grows for as long as the run lasts.
    let is_growing = last_wait > (30.0 * report.wall_seconds?).max(5.0 * report.median_ms()?);
    (is_growing && served < 0.97 * offered).then(|| {
        Finding::new(
            Code::Saturated,
            "Requests arrive faster than they are served, so the latency grows with the length of the run.",
            format!(
                "{} requests/s arrived and {} were served; by the end each waited {}.",
                figure(offered),
                figure(served),
                milliseconds(last_wait)
            ),
            "Lower --rate, or serve several samples in a request: `truexec sweep` finds the best batch.",
        )
    })
}

/// Whether the next request is always waiting. Otherwise the arrivals set the pace, and nothing else does.
fn runs_flat_out(report: &Report) -> bool {
    match report.load.arrivals.rate() {
        Some(_) => overloaded(report).is_some(),
        None => report.load.idle_ms == 0.0,
    }
}

pub(super) fn enqueue_bound(report: &Report) -> Option<Finding> {
    let (enqueue, compute) = (median(&report.enqueue_ms)?, report.median_ms()?);
    (report.on_gpu() && enqueue > 0.8 * compute && runs_flat_out(report)).then(|| {
        let advice = match (report.load.cuda_graph, report.load.transfers) {
            (false, _) => {
                "Launch the kernels as one CUDA graph: the default here, and trtexec's --useCudaGraph."
            }
            (true, Transfers::Pageable) => "Use pinned memory: a copy from pageable memory blocks the host.",
            (true, _) => "Give each request more work: `truexec sweep` shows what a larger batch gains.",
        };
        Finding::new(
            Code::EnqueueBound,
            "The host sets the pace: submitting a request takes about as long as computing it, or longer.",
            format!("Enqueue takes {}, compute {}.", milliseconds(enqueue), milliseconds(compute)),
            advice,
        )
    })
}

pub(super) fn transfer_bound(report: &Report) -> Option<Finding> {
    let [copy_in, copy_out] =
        [&report.copy_in_ms, &report.copy_out_ms].map(|copy| median(copy).unwrap_or(0.0));
    let compute = report.median_ms()?;
    // In a pipeline the two copies overlap each other as well as the compute.
    let copying = match report.load.arrivals {
        Arrivals::Pipelined => copy_in.max(copy_out),
        _ => copy_in + copy_out,
    };
    (copying > compute && runs_flat_out(report)).then(|| {
        Finding::new(
            Code::TransferBound,
            "The copies set the pace: moving the data takes longer than computing on it.",
            format!(
                "Copy-in takes {}, compute {}, copy-out {}.",
                milliseconds(copy_in),
                milliseconds(compute),
                milliseconds(copy_out)
            ),
            "Move fewer bytes (uint8 or FP16 inputs, outputs reduced in the model), or keep the data on the \
             GPU; bench's --no-transfers and trtexec's --noDataTransfers measure that.",
        )
    })
}
