//! Findings about work that did not run in the precision asked for.

use itertools::Itertools;

use super::{Code, Finding};
use crate::report::Report;
use crate::words::{self, percent};
use truexec_summary::{DeviceKind, KernelSummary, PlanSummary, Precision};

/// Attention and a network's first and last layers keep a wider precision by design, and come to less than this.
const NOTABLE_SHARE: f64 = 0.10;

pub(super) fn without_scales(report: &Report) -> Option<Finding> {
    let requested = report.precision.requested.filter(|precision| precision.is_quantized())?;
    let advice = format!(
        "Calibrate on real data with `truexec quantize MODEL -o OUT --precision {requested} --calib DATA`."
    );
    if report.precision.synthetic_scales {
        let message =
            format!("The {requested} scales are invented: the timings hold, but the outputs are wrong.");
        let evidence = "The model had no Q/DQ nodes, and no calibration data was given.";
        return Some(Finding::new(Code::Int8WithoutQdq, message, evidence, advice));
    }
    let plan = report.plan.as_ref().filter(|plan| plan.is_complete())?;
    let lacks_scales = |kernel: &KernelSummary| {
        !kernel.precision.is_quantized()
            && kernel.wider_because.as_ref().is_none_or(|why| why.starts_with("no Q/DQ"))
    };
    plan.arithmetic_kernels().all(lacks_scales).then(|| {
        let message =
            format!("{requested} was asked for, but the model has no scales, so none of it runs so.");
        let evidence = format!("Executed: {}.", words::shares(&report.precision.flops_share));
        Finding::new(Code::Int8WithoutQdq, message, evidence, advice)
    })
}

pub(super) fn fallback(report: &Report) -> Option<Finding> {
    let precision = &report.precision;
    let (requested, (shares, measure)) = (precision.requested?, precision.executed());
    if shares.is_empty() {
        return precision.builder_warnings.first().map(|warning| {
            Finding::new(
                Code::PrecisionFallback,
                format!("The builder warned that work runs wider than the {requested} asked for."),
                format!("It said: {warning}"),
                "To see how much, add --profilingVerbosity=detailed --exportLayerInfo=FILE, and explain the log \
                 together with that file.",
            )
        });
    }
    let wider: f64 = shares
        .iter()
        .filter(|(executed, _)| executed.bits() > requested.bits())
        .map(|(_, share)| share)
        .sum();
    if wider < NOTABLE_SHARE {
        return None;
    }
    let mut evidence = format!("By {measure}: {}.", words::shares(shares));
    if !precision.time_share.is_empty() {
        evidence += &format!(" By time: {}.", words::shares(&precision.time_share));
    }
    evidence.extend(report.plan.iter().flat_map(|plan| reasons(plan, requested)));
    let is_the_gpus_doing = report.plan.as_ref().is_some_and(|plan| {
        let lacks_kernel = |why: &String| why.starts_with("this GPU has no");
        let by_gpu = wider_kernels(plan, requested)
            .filter(|kernel| kernel.wider_because.as_ref().is_some_and(lacks_kernel));
        2 * flops(by_gpu) > flops(wider_kernels(plan, requested))
    });
    let advice = match is_the_gpus_doing {
        true => {
            "The cause is the GPU, and not the model. `truexec sweep` shows which precision is fastest on it."
        }
        false => "Remove what keeps those nodes in a wider precision. A profile shows what each costs.",
    };
    Some(Finding::new(
        Code::PrecisionFallback,
        format!("{} of the {measure} ran wider than the {requested} asked for.", percent(wider)),
        evidence,
        advice,
    ))
}

/// A model that was exported in 16 bits, and whose file says FP32 for much of it.
pub(super) fn promoted(report: &Report) -> Option<Finding> {
    let plan = report.plan.as_ref().filter(|plan| plan.device.kind != DeviceKind::Cpu)?;
    let narrow = *report.precision.flops_share.keys().find(|precision| precision.bits() == 16)?;
    // A pinned layer has a reason of its own.
    let by_file = || wider_kernels(plan, narrow).filter(|kernel| kernel.wider_because.is_none());
    let wide = flops(by_file()) as f64 / flops(plan.arithmetic_kernels()) as f64;
    let first = by_file().next().filter(|_| report.precision.requested.is_none() && wide >= NOTABLE_SHARE)?;
    Some(Finding::new(
        Code::PrecisionFallback,
        format!(
            "{} of the FLOPs ran in fp32, without tensor cores, though the model is partly {narrow}.",
            percent(wide)
        ),
        format!(
            "The file's own types say so, first at {}. After an FP32 mask, PyTorch's exporter promotes all that follows.",
            first.label()
        ),
        format!("Unless that is meant, give --precision {narrow}."),
    ))
}

fn wider_kernels(plan: &PlanSummary, requested: Precision) -> impl Iterator<Item = &KernelSummary> {
    plan.arithmetic_kernels().filter(move |kernel| kernel.precision.bits() > requested.bits())
}

fn flops<'a>(kernels: impl Iterator<Item = &'a KernelSummary>) -> u128 {
    kernels.map(|kernel| u128::from(kernel.flops)).sum()
}

/// A sentence for each of the costliest reasons, naming the nodes of its largest kernels.
fn reasons(plan: &PlanSummary, requested: Precision) -> Vec<String> {
    let groups = wider_kernels(plan, requested)
        .into_group_map_by(|kernel| (kernel.precision, kernel.wider_because.as_deref()));
    groups
        .into_iter()
        .sorted_by_key(|(key, kernels)| (std::cmp::Reverse(flops(kernels.iter().copied())), *key))
        .take(3)
        .map(|((precision, reason), mut kernels)| {
            kernels.sort_by_key(|kernel| std::cmp::Reverse(kernel.flops));
            let nodes = words::some_of(kernels.iter().map(|kernel| kernel.label()), 3);
            format!(" In {precision} ({}): {nodes}.", reason.unwrap_or("no reason recorded"))
        })
        .collect()
}
