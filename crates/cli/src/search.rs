//! The table that `--precision best` prints.

use itertools::Itertools;
use truexec_build::{Candidate, Search};

pub fn table(search: &Search) -> String {
    let max_error = search.max_error;
    let fp16_ms = search.candidates[0].median_ms;
    let row =
        |(position, Candidate { precision, float_layers, error, median_ms, .. }): (usize, &Candidate)| {
            let verdict = match position == search.chosen {
                true => "  chosen",
                false if *error > max_error => "  over the budget",
                false => "",
            };
            let (name, speed) = (precision.name(), fp16_ms / median_ms);
            format!(
                "  {name:<9}  {:>13}  {error:>8.5}  {median_ms:>9.3}  {speed:>11.2}x{verdict}",
                float_layers.len()
            )
        };
    let mut lines = vec![
        format!(
            "Speed against error, for a budget of {max_error} (held-out inferences: {})",
            search.held_out
        ),
        "  precision  kept in float     error  median ms  against fp16".into(),
    ];
    lines.extend(search.candidates.iter().enumerate().map(row));
    for candidate in search.candidates.iter().filter(|candidate| !candidate.float_layers.is_empty()) {
        let names = candidate.float_layers.iter().map(|name| truexec_report::printable(name)).join(", ");
        lines.push(format!("  {} keeps in float, the most sensitive first: {names}", candidate.precision));
    }
    lines.join("\n")
}
