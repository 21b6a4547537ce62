//! Findings: whatever is surprising about a run, with the evidence and what to do about it.
//!
//! Each rule reads only the report. A healthy run has no findings, and a cause is named only when the
//! data shows it.

pub(crate) mod between;
mod cause;
mod device;
mod jitter;
mod kernels;
mod pace;
mod precision;
mod shapes;

use std::fmt;

use serde::{Deserialize, Serialize};

pub(crate) use kernels::slow_kernels;

use crate::report::Report;

/// The kind of a finding. Scripts may rely on the names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Code {
    /// The throughput claimed is more than the times allow.
    ImpossibleThroughput,
    /// An 8-bit precision was asked of a model with no scales.
    Int8WithoutQdq,
    /// A notable share of the work ran wider than requested.
    PrecisionFallback,
    /// The host sets the pace.
    EnqueueBound,
    /// The copies set the pace.
    TransferBound,
    /// The device is full: more load cannot raise the throughput.
    Saturated,
    /// The device has room.
    Starved,
    /// The times fall into two groups.
    Bimodal,
    /// A few iterations are far slower than the rest.
    Outliers,
    /// The times change over the run.
    Drift,
    /// The GPU ran below its clock.
    Throttled,
    /// Another process was on the GPU.
    GpuShared,
    /// A tail figure rests on too little.
    TooFewSamples,
    /// Kernels far below their roofline take a notable share of the time.
    SlowKernel = 14,
    /// Part of the model runs on the CPU, and takes a notable share of the time.
    HostSegment,
    /// Requests waited for a compiler.
    Recompiled,
    /// A notable share of the work is on masked tokens or on padding.
    PaddingWaste,
    /// The two sides of a comparison give different results.
    OutputsDiffer,
    /// A code from a later version.
    #[serde(other)]
    // Serde needs it last, and it keeps the number that it was released with.
    Unknown = 13,
}

impl fmt::Display for Code {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Something surprising about a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// Its kind.
    pub code: Code,
    /// What happened, in one sentence.
    #[serde(default)]
    pub message: String,
    /// The figures that show it.
    #[serde(default)]
    pub evidence: String,
    /// What to do.
    #[serde(default)]
    pub advice: String,
}

impl Finding {
    pub(crate) fn new(
        code: Code,
        message: impl Into<String>,
        evidence: impl Into<String>,
        advice: impl Into<String>,
    ) -> Self {
        Self { code, message: message.into(), evidence: evidence.into(), advice: advice.into() }
    }

    /// The same finding, said of one run among several.
    pub(crate) fn about(&self, run: &str) -> Self {
        Self { message: format!("{run}: {}", self.message), ..self.clone() }
    }
}

/// The findings of one run. Those that make its figures wrong come before those that explain them.
pub(crate) fn of_run(report: &Report) -> Vec<Finding> {
    let rules = [
        pace::impossible_throughput,
        precision::without_scales,
        precision::fallback,
        precision::promoted,
        kernels::host_segment,
        kernels::slow_kernel,
        shapes::recompiled,
        shapes::padding_waste,
        pace::overloaded,
        pace::enqueue_bound,
        pace::transfer_bound,
        jitter::bimodal,
        jitter::outliers,
        jitter::drift,
        device::throttled,
        device::shared,
        jitter::too_few_samples,
    ];
    // The times of mixed shapes differ by design. A decoder slows as its cache grows, and has a sample a token.
    let is_by_design = |code| {
        !report.mix.is_empty()
            && matches!(code, Code::Bimodal | Code::Outliers | Code::Drift | Code::ImpossibleThroughput)
            || report.generation.is_some() && matches!(code, Code::Drift | Code::TooFewSamples)
    };
    rules.iter().filter_map(|rule| rule(report)).filter(|finding| !is_by_design(finding.code)).collect()
}
