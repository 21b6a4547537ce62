//! Findings that take two runs: one of them is slower, and the other shows why.

use itertools::Itertools;

use super::{Code, Finding};
use crate::plan_difference::KernelChange;
use crate::report::Report;
use crate::sweep::does_same_work;
use crate::words::{self, figure, milliseconds, percent};
use truexec_summary::Precision;

/// A finding if the new run does notably more of its arithmetic in wide formats, whatever was asked for.
pub(crate) fn widened(base: &Report, new: &Report, changes: &[KernelChange]) -> Option<Finding> {
    let ((before, base_measure), (after, measure)) = (base.precision.executed(), new.precision.executed());
    if before.is_empty() || after.is_empty() || base_measure != measure {
        return None;
    }
    let growth = |bits: u32| {
        let [before, after] = [before, after].map(|shares| {
            shares
                .iter()
                .filter(|(precision, _)| precision.bits() > bits)
                .map(|(_, share)| share)
                .sum::<f64>()
        });
        after - before
    };
    let moved = before.keys().map(|precision| growth(precision.bits())).fold(0.0, f64::max);
    if moved < 0.05 {
        return None;
    }
    let mut evidence =
        format!("The {measure} were {}, and are {}.", words::shares(before), words::shares(after));
    let wider = || changes.iter().filter(|change| change.is_wider());
    let nodes = words::some_of(wider().filter_map(|change| change.nodes.first()), 3);
    if !nodes.is_empty() {
        evidence += &format!(" Wider now: {nodes}.");
    }
    let reasons = words::some_of(wider().filter_map(|change| change.wider_because.as_ref()).unique(), 3);
    let requested = |report: &Report| words::requested(report.precision.requested);
    let advice = if base.precision.requested != new.precision.requested {
        format!(
            "The base asked for {} and the new run for {}: set --precision alike.",
            requested(base),
            requested(new)
        )
    } else if reasons.is_empty() {
        "Both asked for the same, so the model's own types changed: check its export, or set --precision."
            .into()
    } else {
        format!("Remove the reason: {reasons}.")
    };
    let message = format!("{} of the {measure} run in a wider precision than in the base.", percent(moved));
    Some(Finding::new(Code::PrecisionFallback, message, evidence, advice))
}

/// The narrowest type that a run's command names, even where it only loaded an engine.
fn asked(run: &Report) -> Option<Precision> {
    run.precision.requested.or(run.precision.flags.first().copied())
}

fn slowdown(base: &Report, new: &Report) -> Option<f64> {
    Some(new.median_ms()? / base.median_ms()?)
}

/// Logs seldom show what was executed, but they do show that a slower run lost its precision flag.
pub(crate) fn no_longer_asked(base: &Report, new: &Report) -> Option<Finding> {
    let (before, after, ratio) = (asked(base)?, asked(new), slowdown(base, new)?);
    let is_unknown = [base, new].iter().any(|run| run.precision.executed().0.is_empty());
    let is_comparable = base.batch == new.batch || base.batch.zip(new.batch).is_none();
    (is_unknown && is_comparable && ratio > 1.2 && after.unwrap_or_default().bits() > before.bits()).then(|| {
        Finding::new(
            Code::PrecisionFallback,
            format!("The new run has likely lost {before}: the base asked for it, and the new one did not."),
            format!("The new run takes {} times as long, with {}.", figure(ratio), words::requested(after)),
            format!(
                "Build it with --{before} too. TensorRT 11 has no such flag and takes the types from the model, \
                 so convert the model first."
            ),
        )
    })
}

/// A finding if the log of `narrow` asks for 8 bits and is slower than `wide`, which does the same in more.
pub(crate) fn slower_in_eight_bits(wide: &Report, narrow: &Report) -> Option<Finding> {
    let eight = narrow.precision.flags.first().copied().filter(|precision| precision.is_quantized())?;
    let is_explained = narrow.findings.iter().any(|finding| finding.code == Code::PrecisionFallback);
    let is_wider = asked(wide).unwrap_or_default().bits() > eight.bits();
    let ratio = slowdown(wide, narrow).filter(|&ratio| ratio > 1.1)?;
    if is_explained || !is_wider || wide.batch != narrow.batch || !does_same_work(wide, narrow) {
        return None;
    }
    let has_fp16 = narrow.precision.flags.contains(&Precision::Fp16);
    let is_loaded = narrow.precision.requested.is_none();
    let (layers, measure) = narrow.precision.executed();
    let evidence = [
        Some(format!(
            "It takes {} against {}.",
            milliseconds(narrow.median_ms()?),
            milliseconds(wide.median_ms()?)
        )),
        Some(format!(
            "--{eight} only permits 8 bits, and a layer with no scales or no such kernel runs wider"
        )),
        Some(if has_fp16 { "and needs conversions." } else { "and, without --fp16, in FP32." }.into()),
        (!layers.is_empty()).then(|| format!("By {measure}: {}.", words::shares(layers))),
        is_loaded
            .then(|| "The engine was loaded, so the flag had no effect, and only hints at its build.".into()),
    ];
    Some(Finding::new(
        Code::PrecisionFallback,
        format!(
            "The --{eight} run takes {} times as long as that with {}, so much of it likely does not run in {eight}.",
            figure(ratio),
            words::requested(asked(wide))
        ),
        evidence.into_iter().flatten().join(" "),
        format!(
            "Build with --{eight} --fp16 from a model with Q/DQ nodes, which `truexec quantize` writes; a \
             transformer gets no 8-bit kernels without them. --profilingVerbosity=detailed --exportLayerInfo=FILE \
             shows each layer's type."
        ),
    ))
}
