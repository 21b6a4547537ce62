//! A verification laid out for a terminal.

use super::Outcome;
use super::cause::{Cause, Difference};
use itertools::Itertools;
use truexec_bench::{Culprit, Deviation, Verification};
use truexec_build::{Accuracy, Matches, Spread};
use truexec_engine::Engine;
use truexec_report::printable;
use truexec_tensor::{Family, fold_names};

pub fn text(outcome: &Outcome, engine: &Engine) -> String {
    let Verification { outputs, faults, warnings, max_error, samples, .. } = &outcome.verification;
    let outputs = folded(outputs);
    let width = outputs.iter().map(|output| output.name.chars().count()).fold("output".len(), usize::max);
    let extent = if *samples > 1 { format!(", in the worst of {samples} samples") } else { String::new() };
    let mut lines = vec![
        format!("Outputs on {}, beside {}{extent}", engine.device(), outcome.reference),
        format!(
            "  {:width$}      error      max difference     cosine   top-1  not finite  worst channel",
            "output"
        ),
    ];
    lines.extend(outputs.iter().map(|output| row(output, width)));
    lines.extend(outputs.iter().filter_map(spread));
    lines.extend(over_all_samples(&outcome.verification));
    if outcome.synthetic_scales {
        lines.push("The 8-bit scales are made up: the engine is good for timing only.".into());
    }
    lines.extend(faults.iter().map(|fault| format!("FAILED: {fault}.")));
    if faults.is_empty() {
        lines.push(format!("PASSED: every output is within a relative error of {max_error}."));
    }
    lines.extend(warnings.iter().map(|warning| format!("WARNING: {warning}.")));
    lines.extend(outcome.first_difference.iter().map(difference));
    lines.extend(outcome.verification.culprit.iter().map(culprit));
    lines.extend(outcome.cause.map(cause));
    lines.iter().map(|line| printable(line)).join("\n")
}

/// The outputs, with only the worst of many that are alike, as a decoder's caches are.
fn folded(outputs: &[Deviation]) -> Vec<Deviation> {
    let worst = |family: &Family<()>| {
        let stem = family.name.strip_suffix('*').filter(|_| family.count > 1);
        let is_member = |name: &str| stem.map_or(name == family.name, |stem| name.starts_with(stem));
        let members = outputs.iter().filter(|output| is_member(&output.name));
        let mut worst = members.max_by(|a, b| a.relative_error.total_cmp(&b.relative_error))?.clone();
        if stem.is_some() {
            worst.name = format!("{} (worst of {})", worst.name, family.count);
        }
        Some(worst)
    };
    fold_names(outputs.iter().map(|output| (&output.name, ()))).iter().filter_map(worst).collect()
}

fn spread(output: &Deviation) -> Option<String> {
    let Spread { median, p90, p99, max, .. } = output.spread.as_ref()?;
    Some(format!(
        "The errors of `{}`: median {median:.2e}, p90 {p90:.2e}, p99 {p99:.2e}, max {max:.2e}.",
        output.name
    ))
}

fn over_all_samples(verification: &Verification) -> Vec<String> {
    let mut lines = Vec::new();
    if verification.samples > 1 && !verification.worst_samples.is_empty() {
        lines.push("The worst samples:".into());
        lines.extend(
            verification
                .worst_samples
                .iter()
                .map(|sample| format!("  {:>9.2e}  {}", sample.error, sample.name)),
        );
    }
    let detections = verification.outputs.iter().find_map(|output| output.detections.as_ref());
    lines.extend(detections.map(|Matches { matched, missed, extra, .. }| {
        format!("Detections, by overlap and class: {matched} matched, {missed} missed, {extra} extra.")
    }));
    lines.extend(verification.accuracy.iter().map(|Accuracy { model, reference, .. }| {
        format!("Top-1 accuracy: {:.2}%, and {:.2}% for the reference.", 100.0 * model, 100.0 * reference)
    }));
    lines
}

fn difference(Difference { tensor, node, operator, fault, after }: &Difference) -> String {
    let after = after.as_ref().map_or(String::new(), |name| format!(" Up to `{name}` they agree."));
    format!("The first tensor to differ is `{tensor}`, from node `{node}` ({operator}): {fault}.{after}")
}

fn culprit(Culprit { kernel, tactic, nodes, fault, .. }: &Culprit) -> String {
    let nodes = nodes.iter().map(|node| format!("`{node}`")).join(", ");
    format!("The first kernel to go wrong is {kernel} ({tactic}), for {nodes}: {fault}.")
}

fn cause(cause: Cause) -> String {
    let explanation = match cause {
        Cause::Reference => {
            "and the model fails in FP32 too, so the precision is not the cause. Check that the reference is of this \
             model and these inputs; inner tensors in --expected show where the two part."
        }
        Cause::Precision => {
            "and the model passes in FP32, so the cause is the precision or the scales. `--precision best` finds the \
             layers that need more bits."
        }
        Cause::Unknown => {
            "so the cause is the precision, the scales or the reference. Verify the float model in FP32 to tell which."
        }
    };
    format!("Each kernel is right on its own inputs, {explanation}")
}

fn row(output: &Deviation, width: usize) -> String {
    let Deviation { name, relative_error, largest_difference, cosine, not_finite, .. } = output;
    let top1 = output.top1_agreement.map_or("-".into(), |share| format!("{:.1}%", 100.0 * share));
    let channel = output.channels.as_ref().map_or("-".into(), |channels| {
        format!("{:.2e} at {} of axis {}", channels.worst_error, channels.worst, channels.axis)
    });
    format!(
        "  {name:width$}  {relative_error:>9.2e}  {largest_difference:>18.2e}  {cosine:>9.6}  {top1:>6}  {not_finite:>10}  {channel}"
    )
}
