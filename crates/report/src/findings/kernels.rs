//! Findings about where the time goes: to kernels that are far too slow, or to the host.

use itertools::Itertools;

use super::{Code, Finding};
use crate::profile::{Profile, min_ms};
use crate::report::Report;
use crate::words::{self, count, figure, milliseconds, percent, scaled};
use truexec_summary::{KernelSummary, PlanSummary, Roofline};

/// A kernel that is timed on its own takes some microseconds however little it does, and says nothing then.
const LAUNCH_ALLOWANCE_MS: f64 = 0.02;
/// Beyond its launch, a slow kernel takes this many times what its roofline allows.
const SLOW_FACTOR: f64 = 25.0;
const NOTABLE_SLOW_SHARE: f64 = 0.2;
const NOTABLE_HOST_SHARE: f64 = 0.1;

pub(crate) struct SlowKernel<'a> {
    kernel: &'a KernelSummary,
    ms: f64,
    min_ms: f64,
}

/// The kernels that are far below `roofline`, the costliest first; none unless they take a notable share.
pub(crate) fn slow_kernels<'a>(
    plan: &'a PlanSummary,
    profile: &Profile,
    roofline: &Roofline,
) -> Vec<SlowKernel<'a>> {
    let timed = plan.kernels.iter().zip(&profile.kernels).filter(|(kernel, _)| !kernel.is_host_segment());
    let slow = timed
        .filter_map(|(kernel, time)| {
            Some(SlowKernel { kernel, ms: time.ms, min_ms: min_ms(roofline, kernel)?.0 })
        })
        .filter(|own| own.min_ms > 0.0 && own.ms > LAUNCH_ALLOWANCE_MS + SLOW_FACTOR * own.min_ms)
        .sorted_by(|left, right| right.ms.total_cmp(&left.ms))
        .collect_vec();
    let total_ms: f64 = profile.kernels.iter().map(|time| time.ms).sum();
    if slow.iter().map(|own| own.ms).sum::<f64>() >= NOTABLE_SLOW_SHARE * total_ms {
        slow
    } else {
        Vec::new()
    }
}

pub(super) fn slow_kernel(report: &Report) -> Option<Finding> {
    let (plan, profile) = report.any_profile()?;
    let slow = slow_kernels(plan, profile, profile.roofline.as_ref()?);
    let describe = |SlowKernel { kernel, ms, min_ms }: &SlowKernel| {
        let nodes =
            if kernel.nodes.is_empty() { kernel.name.clone() } else { words::some_of(&kernel.nodes, 3) };
        format!(
            "{nodes} takes {}, at {}% of its roofline.",
            milliseconds(*ms),
            words::digits(100.0 * min_ms / ms, 2)
        )
    };
    let share = slow.iter().map(|own| own.ms).sum::<f64>() / profile.total_ms;
    (!slow.is_empty()).then(|| {
        Finding::new(
            Code::SlowKernel,
            format!("{} of the time goes to {} far below the GPU's limits.", percent(share), count(slow.len(), "kernel")),
            slow.iter().take(3).map(describe).join(" "),
            "Such a kernel has too little parallel work, or reads memory out of order. Try a larger batch, or spell \
             those nodes in another way; `truexec extract` cuts them out, to time them alone or to report them.",
        )
    })
}

pub(super) fn host_segment(report: &Report) -> Option<Finding> {
    let (plan, profile) = report.any_profile()?;
    let segments = plan
        .kernels
        .iter()
        .zip(&profile.kernels)
        .filter(|(kernel, _)| kernel.is_host_segment())
        .collect_vec();
    let (first, ms) = (segments.first()?.0, segments.iter().map(|(_, time)| time.ms).sum::<f64>());
    let share = Some(ms / profile.total_ms).filter(|&share| share >= NOTABLE_HOST_SHARE)?;
    let nodes: usize = segments.iter().map(|(kernel, _)| kernel.nodes.len()).sum();
    let flops: f64 = segments.iter().map(|(kernel, _)| kernel.flops as f64).sum();
    let work = match flops > 0.0 {
        true => {
            format!(", and does {}, {} of all", scaled(flops, "FLOP"), percent(flops / plan.flops() as f64))
        }
        false => String::new(),
    };
    let place = if report.on_gpu() {
        "runs on the CPU"
    } else {
        "is not compiled, and would stay on the CPU beside a GPU"
    };
    Some(Finding::new(
        Code::HostSegment,
        format!("{} of the time goes to a part of the model that {place}.", percent(share)),
        format!(
            "Shapes depend on the data from {} on. That segment of {} takes {} of {} ms{work}.",
            first.nodes.first().unwrap_or(&first.name),
            count(nodes, "node"),
            figure(ms),
            figure(profile.total_ms)
        ),
        "Export the model with fixed sizes there, or cut it with `truexec extract` and build each part for a \
         range of shapes. If an input's values decide the shapes, give them: --inputs, or trtexec's --loadInputs.",
    ))
}
