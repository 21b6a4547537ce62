//! What the inputs and the plan show before anything is timed.

use itertools::Itertools;
use truexec_engine::{PlanSummary, Precision, Tensor};
use truexec_import::is_mask;
use truexec_report::{DeviceKind, Padding, Report, TensorSummary};

/// Counts of input elements: those that are computed on, and those of them that hold no data.
#[derive(Default)]
pub(crate) struct Positions {
    computed: f64,
    padded: f64,
    masked: f64,
}

impl Positions {
    /// Adds an inference of `batch` samples, which ran at the shapes of `computed`.
    pub(crate) fn add(&mut self, feed: &[(String, Tensor)], computed: &[TensorSummary], batch: usize) {
        let given: usize = feed.iter().map(|(_, tensor)| tensor.len()).sum();
        let computed: usize = computed.iter().map(|input| input.shape.iter().product::<usize>()).sum();
        let masks =
            feed.iter().filter(|(name, _)| is_mask(name)).filter_map(|(_, mask)| masked_share(mask, batch));
        self.masked += given as f64 * masks.reduce(f64::min).unwrap_or(0.0);
        self.padded += computed.saturating_sub(given) as f64;
        self.computed += computed as f64;
    }

    pub(crate) fn padding(&self) -> Option<Padding> {
        let mut padding = Padding::default();
        (padding.masked_share, padding.padded_share) =
            (self.masked / self.computed, self.padded / self.computed);
        (self.masked + self.padded > 0.0).then_some(padding)
    }
}

/// The share of zeros in a mask of tokens: a row for each sample, of ones with zeros at an end.
fn masked_share(mask: &Tensor, batch: usize) -> Option<f64> {
    let &[rows, length] = mask.shape() else { return None };
    let values = mask.scalars().map(|value| value.to_f64()).collect_vec();
    let is_padded =
        |row: &[f64]| matches!(row.iter().dedup().collect_vec()[..], [0.0 | 1.0] | [1.0, 0.0] | [0.0, 1.0]);
    let zeros = values.iter().filter(|&&value| value == 0.0).count();
    (rows == batch && zeros < values.len() && values.chunks(length).all(is_padded))
        .then(|| zeros as f64 / values.len() as f64)
}

/// Records the first use of some shapes, if it waited for a compiler.
pub(crate) fn note_compilation(report: &mut Report, has_compiled: bool, ms: f64) {
    if has_compiled {
        let waits = report.compilations.get_or_insert_default();
        (waits.first_uses, waits.longest_ms) = (waits.first_uses + 1, waits.longest_ms.max(ms));
    }
}

/// What to tell someone who measures a GPU without its tensor cores, and did not ask for that.
pub(crate) fn tensor_core_note(plan: &PlanSummary) -> Option<String> {
    let share = plan.flops_share().get(&Precision::Fp32).copied().filter(|&share| share > 0.5)?;
    let has_gemms = plan.kernels.iter().any(|kernel| kernel.kind.is_heavy());
    (plan.device.kind == DeviceKind::Cuda && plan.requested.is_none() && has_gemms).then(|| {
        format!(
            "{:.0}% of the FLOPs run in FP32, the file's own type, which has no tensor cores. In FP16 or \
             TF32 large GEMMs run several times as fast; `truexec compare MODEL MODEL --new-precision fp16` measures \
             the gain and the error.",
            100.0 * share
        )
    })
}
