//! The table that `--precision best` prints.

use itertools::Itertools;
use truexec_build::{Candidate, Search};

pub fn table(search: &Search) -> String {
    let max_error = search.max_error;
    let fp16_ms = search.candidates[0].median_ms;
    let row = |(position, candidate): (usize, &Candidate)| {
        let Candidate { precision, float_layers, error, median_ms, .. } = candidate;
        let verdict = match position == search.chosen {
            true => "  chosen",
            false if !candidate.is_within_budget => "  over the budget",
            false => "",
        };
        let (name, speed, gates) = (precision.name(), fp16_ms / median_ms, gates(candidate));
        format!(
            "  {name:<9}  {:>13}  {error:>8.5}  {median_ms:>9.3}  {speed:>11.2}x{verdict}{gates}",
            float_layers.len()
        )
    };
    let budget = if max_error.is_finite() { format!("a budget of {max_error}") } else { "the gates".into() };
    let mut lines = vec![
        format!("Speed against error, for {budget} (held-out inferences: {})", search.held_out),
        "  precision  kept in float     error  median ms  against fp16".into(),
    ];
    lines.extend(search.candidates.iter().enumerate().map(row));
    for candidate in search.candidates.iter().filter(|candidate| !candidate.float_layers.is_empty()) {
        let names = candidate.float_layers.iter().map(|name| truexec_report::printable(name)).join(", ");
        lines.push(format!("  {} keeps in float, the most sensitive first: {names}", candidate.precision));
    }
    lines.join("\n")
}

/// What was measured of a candidate for the gates, in parentheses, if there are any.
pub fn gates(candidate: &Candidate) -> String {
    let figures = [("top-1 agreement", candidate.top1_agreement), ("accuracy drop", candidate.accuracy_drop)];
    let known = figures
        .iter()
        .filter_map(|(name, share)| Some(format!("{name} {:.1}%", 100.0 * (*share)?)))
        .join(", ");
    if known.is_empty() { known } else { format!(" ({known})") }
}
