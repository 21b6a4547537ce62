//! Each kernel's time, set against what the device could do at best.

use serde::{Deserialize, Serialize};

use crate::findings::slow_kernels;
use crate::samples::Summary;
use truexec_summary::{KernelSummary, PlanSummary, Roofline};

/// The limit that a kernel would reach first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Bound {
    /// Arithmetic.
    Compute,
    /// Memory bandwidth.
    Memory,
}

/// The shortest time that a kernel could take. Unknown for a GEMM whose peak was not measured.
pub(crate) fn min_ms(roofline: &Roofline, kernel: &KernelSummary) -> Option<(f64, Bound)> {
    let memory = 1e3 * kernel.bytes as f64 / roofline.bytes_per_second;
    let compute = match kernel.kind.is_heavy() {
        true => 1e3 * kernel.flops as f64 / roofline.flops_per_second.get(&kernel.precision)?,
        false => 0.0,
    };
    let limit = if compute > memory { (compute, Bound::Compute) } else { (memory, Bound::Memory) };
    limit.0.is_finite().then_some(limit)
}

/// The time of the plan's kernel at the same position.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct KernelTime {
    /// The kernel's name.
    pub name: String,
    /// Its median time when run on its own.
    pub ms: f64,
    /// Its mean time.
    pub mean_ms: Option<f64>,
    /// Its roofline time over its real time. Above 1, its data came from the cache, or it is an attention that
    /// skipped masked keys, whose FLOPs count all the same.
    pub roofline_share: Option<f64>,
    /// The limit that `roofline_share` refers to.
    pub bound: Option<Bound>,
}

/// A plan, timed kernel by kernel.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Profile {
    /// The sum of the kernels' times.
    pub total_ms: f64,
    /// The real compute time less that sum: negative where kernels overlap in the real run.
    pub gap_ms: Option<f64>,
    /// The inferences that each kernel's time is the median of.
    pub passes: Option<usize>,
    /// The device's measured limits.
    pub roofline: Option<Roofline>,
    /// The kernels, in the plan's order.
    pub kernels: Vec<KernelTime>,
}

impl Profile {
    /// A profile from each kernel's time, in the plan's order. Analysing the report fills in the rest.
    pub fn new(kernel_ms: impl IntoIterator<Item = f64>, roofline: Option<Roofline>) -> Self {
        let kernels = kernel_ms.into_iter().map(|ms| KernelTime { ms, ..KernelTime::default() }).collect();
        Self { kernels, roofline, ..Self::default() }
    }

    /// The same, from several inferences that each give every kernel's time.
    pub fn of_passes(passes: &[Vec<f64>], roofline: Option<Roofline>) -> Self {
        let time = |kernel: usize| {
            let times: Vec<f64> = passes.iter().filter_map(|pass| pass.get(kernel).copied()).collect();
            let summary = Summary::of(&times).unwrap_or_default();
            KernelTime { ms: summary.median, mean_ms: summary.mean, ..KernelTime::default() }
        };
        let kernels = (0..passes.first().map_or(0, Vec::len)).map(time).collect();
        Self { kernels, roofline, passes: Some(passes.len()), ..Self::default() }
    }

    /// Whether `plan` would have a `slow-kernel` finding on a device with these limits.
    #[doc(hidden)]
    pub fn has_slow_kernels(&self, plan: &PlanSummary, roofline: &Roofline) -> bool {
        !slow_kernels(plan, self, roofline).is_empty()
    }

    pub(crate) fn analyze(&mut self, plan: &PlanSummary, compute_ms: Option<f64>) {
        for (time, kernel) in self.kernels.iter_mut().zip(&plan.kernels) {
            let limit = self.roofline.as_ref().and_then(|roofline| min_ms(roofline, kernel));
            let limit = limit.filter(|_| time.ms > 0.0 && !kernel.is_host_segment());
            time.name.clone_from(&kernel.name);
            time.roofline_share = limit.map(|(min_ms, _)| min_ms / time.ms);
            time.bound = limit.map(|(_, bound)| bound);
        }
        self.total_ms = self.kernels.iter().map(|time| time.ms).sum();
        self.gap_ms = compute_ms.map(|compute_ms| compute_ms - self.total_ms);
    }
}
