//! Numbers and lists as a sentence needs them: three or four digits, and always a unit.

use std::collections::BTreeMap;
use std::fmt::Display;
use truexec_tensor::Dims;

use itertools::Itertools;

use crate::telemetry::Process;
use truexec_summary::{Precision, TensorSummary};

/// A number with three significant digits, or all of its whole ones.
pub(crate) fn figure(value: f64) -> String {
    digits(value, 3)
}

pub(crate) fn digits(value: f64, significant: i32) -> String {
    if value == 0.0 || !value.is_finite() {
        return value.abs().to_string();
    }
    if value < 0.0 {
        return format!("-{}", digits(-value, significant));
    }
    if value >= 999.5 {
        return grouped(value.round() as u64);
    }
    let decimals = (significant - 1 - value.log10().floor() as i32).clamp(0, 6) as usize;
    format!("{value:.decimals$}")
}

/// A whole number with its thousands set apart.
pub(crate) fn grouped(value: u64) -> String {
    value.to_string().as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).join(",")
}

pub(crate) fn milliseconds(ms: f64) -> String {
    format!("{} ms", figure(ms))
}

/// A time in whichever of seconds and milliseconds reads better.
pub(crate) fn duration(ms: f64) -> String {
    if ms >= 999.5 { format!("{} s", figure(ms / 1e3)) } else { milliseconds(ms) }
}

/// A fraction as a percentage, which says 0% and 100% only of what is all but exactly so.
pub(crate) fn percent(fraction: f64) -> String {
    let value = 100.0 * fraction;
    let is_near_an_end = (0.05..9.95).contains(&value) || (99.5..99.95).contains(&value);
    format!("{value:.*}%", usize::from(is_near_an_end))
}

/// An amount with a decimal prefix, as in `246 GFLOP`.
pub(crate) fn scaled(value: f64, unit: &str) -> String {
    let prefixes = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    let (scale, prefix) = prefixes.into_iter().find(|&(scale, _)| value >= scale).unwrap_or((1.0, ""));
    format!("{} {prefix}{unit}", figure(value / scale))
}

pub(crate) fn count(amount: usize, noun: &str) -> String {
    format!("{} {noun}{}", grouped(amount as u64), if amount == 1 { "" } else { "s" })
}

/// The first `limit` items, and how many more there are.
pub fn some_of(items: impl IntoIterator<Item = impl Display>, limit: usize) -> String {
    let mut items = items.into_iter();
    let first = items.by_ref().take(limit).join(", ");
    match items.count() {
        0 => first,
        rest => format!("{first} and {} more", grouped(rest as u64)),
    }
}

/// Each precision's share, the largest first.
pub(crate) fn shares(shares: &BTreeMap<Precision, f64>) -> String {
    let largest_first = shares.iter().sorted_by(|left, right| right.1.total_cmp(left.1));
    largest_first.map(|(precision, &share)| format!("{} {precision}", percent(share))).join(", ")
}

pub(crate) fn requested(precision: Option<Precision>) -> &'static str {
    precision.map_or("the file's own types", Precision::name)
}

pub(crate) fn shapes(tensors: &[TensorSummary]) -> String {
    tensors.iter().map(|tensor| format!("{}:{}", tensor.name, Dims(&tensor.shape))).join(", ")
}

pub(crate) fn processes(processes: &[Process]) -> String {
    let describe = |process: &Process| {
        let unnamed = if process.graphics { "a process that draws" } else { "another process" };
        let name = process.name.as_deref().and_then(|path| path.rsplit('/').next()).unwrap_or(unnamed);
        process.pid.map_or(name.to_owned(), |pid| format!("{name} (pid {pid})"))
    };
    some_of(processes.iter().map(describe), 3)
}

/// Text that can neither move a terminal's cursor nor reorder the line around it. Names come from files.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            true => shown.extend(character.escape_default()),
            false => shown.push(character),
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_their_leading_digits() {
        let shown = [0.0, 0.004321, 1.2049, 33.04, 999.7, 155_814.2, -0.25].map(figure);
        assert_eq!(shown, ["0", "0.00432", "1.20", "33.0", "1,000", "155,814", "-0.250"]);
        assert_eq!([0.0, 0.004, 0.5, 0.997, 1.0].map(percent), ["0%", "0.4%", "50%", "99.7%", "100%"]);
    }
}
