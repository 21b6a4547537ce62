//! What the inputs and the plan show before anything is timed.

use itertools::Itertools;
use truexec_engine::{PlanSummary, Precision, SkippedPadding, Tensor};
use truexec_import::is_mask;
use truexec_report::{DeviceKind, Padding, Report};

/// Counts of input elements: those that are computed on, and those of them that hold no data.
#[derive(Default)]
pub(crate) struct Positions {
    computed: f64,
    padded: f64,
    masked: f64,
}

impl Positions {
    /// Adds an inference of `batch` samples, which `plan` ran.
    pub(crate) fn add(&mut self, feed: &[(String, Tensor)], plan: &PlanSummary, batch: usize) {
        let given: usize = feed.iter().map(|(_, tensor)| tensor.len()).sum();
        let run = if plan.padded_inputs.is_empty() { &plan.inputs } else { &plan.padded_inputs };
        let run: usize = run.iter().map(|input| input.shape.iter().product::<usize>()).sum();
        let masks =
            feed.iter().filter(|(name, _)| is_mask(name)).filter_map(|(_, mask)| Masked::of(mask, batch));
        let Masked { left, right } = masks.min_by(|a, b| a.share().total_cmp(&b.share())).unwrap_or_default();
        let (given, padded) = (given as f64, run.saturating_sub(given) as f64);
        let (masked, padded) = match plan.skipped_padding {
            None => (left + right, padded),
            Some(SkippedPadding::Right) => (left, 0.0),
            Some(_) => (0.0, 0.0),
        };
        self.masked += given * masked;
        self.padded += padded;
        self.computed += given * (1.0 - left - right + masked) + padded;
    }

    pub(crate) fn padding(&self) -> Option<Padding> {
        let mut padding = Padding::default();
        (padding.masked_share, padding.padded_share) =
            (self.masked / self.computed, self.padded / self.computed);
        (self.masked + self.padded > 0.0).then_some(padding)
    }
}

/// The shares of a mask of tokens that are zeros, before its samples' tokens and after them.
#[derive(Default)]
struct Masked {
    left: f64,
    right: f64,
}

impl Masked {
    /// `None` unless `mask` has a row for each sample, of ones with zeros at an end.
    fn of(mask: &Tensor, batch: usize) -> Option<Self> {
        let &[rows, length] = mask.shape() else { return None };
        let values = mask.scalars().map(|value| value.to_f64()).collect_vec();
        let is_padded = |row: &[f64]| {
            matches!(row.iter().dedup().collect_vec()[..], [0.0 | 1.0] | [1.0, 0.0] | [0.0, 1.0])
        };
        let zeros = values.iter().filter(|&&value| value == 0.0).count();
        (rows == batch && zeros < values.len() && values.chunks(length).all(is_padded)).then_some(())?;
        let left: usize =
            values.chunks(length).map(|row| row.iter().take_while(|&&value| value == 0.0).count()).sum();
        let [left, right] = [left, zeros - left].map(|count| count as f64 / values.len() as f64);
        Some(Self { left, right })
    }

    fn share(&self) -> f64 {
        self.left + self.right
    }
}

/// Records the first use of some shapes, if it waited for a compiler.
pub(crate) fn note_compilation(report: &mut Report, has_compiled: bool, ms: f64) {
    if has_compiled {
        let waits = report.compilations.get_or_insert_default();
        (waits.first_uses, waits.longest_ms) = (waits.first_uses + 1, waits.longest_ms.max(ms));
    }
}

/// What to tell someone who measures an FP32 file on a GPU, without its tensor cores. A file that is partly in 16
/// bits gets a finding instead.
pub(crate) fn tensor_core_note(plan: &PlanSummary) -> Option<String> {
    let shares = plan.flops_share();
    let has_16_bits = shares.keys().any(|precision| precision.bits() == 16);
    let share = shares.get(&Precision::Fp32).filter(|&&share| share > 0.5 && !has_16_bits)?;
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
