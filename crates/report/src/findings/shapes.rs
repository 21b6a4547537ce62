//! Findings about what varying shapes cost: compiling for each, or padding them to one.

use super::{Code, Finding};
use crate::report::Report;
use crate::words::{count, duration, percent};

const NOTABLE_WASTE: f64 = 0.25;

pub(super) fn recompiled(report: &Report) -> Option<Finding> {
    let waits = report.compilations.as_ref()?;
    let first_uses = (waits.first_uses > 0).then(|| {
        format!(
            "The first use of {} compiled, for up to {}.",
            count(waits.first_uses, "shape"),
            duration(waits.longest_ms)
        )
    });
    let repeats = (waits.while_timed > 0).then(|| {
        let requests = count(waits.while_timed, "timed request");
        format!("{requests} compiled again, since more shapes are in use than an engine keeps.")
    });
    let evidence: Vec<_> = first_uses.into_iter().chain(repeats).collect();
    (!evidence.is_empty()).then(|| {
        Finding::new(
            Code::Recompiled,
            format!("{} waited for a compiler.", count(waits.first_uses + waits.while_timed, "request")),
            evidence.join(" "),
            "`truexec inspect` says why the engine's range compiles. Give `truexec build` a --prepare for each shape in \
             use; or prepare a few, and add --pad to serve the others with them.",
        )
    })
}

pub(super) fn padding_waste(report: &Report) -> Option<Finding> {
    let padding = report.padding.as_ref()?;
    let waste = Some(padding.masked_share + padding.padded_share).filter(|&share| share >= NOTABLE_WASTE)?;
    let parts = [
        (padding.masked_share, "masked in the inputs"),
        (padding.padded_share, "added to reach a prepared shape or a bucket"),
    ];
    let parts = parts.into_iter().filter(|(share, _)| *share > 0.0);
    let parts: Vec<_> = parts.map(|(share, what)| format!("{} are {what}", percent(share))).collect();
    Some(Finding::new(
        Code::PaddingWaste,
        format!("{} of the work is on padding.", percent(waste)),
        format!("Of the positions that are computed, {}.", parts.join(", and ")),
        match padding.masked_share > padding.padded_share {
            true => {
                "Give `truexec build` --skip-padding. Or pad less: batch samples of like length, on an engine for a range of lengths."
            }
            false => "Give `truexec build` more shapes to --prepare, just above the common ones.",
        },
    ))
}
