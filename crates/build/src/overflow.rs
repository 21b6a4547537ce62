//! Finds the tensors that FP16 cannot hold, and pins their nodes to TF32.
//!
//! The model is run once in BF16. That plan stores the same tensors in 16 bits, but has FP32's range,
//! so all overflows show in one pass, each with its true size.

use crate::Untuned;
use anyhow::Result;
use itertools::Itertools;
use std::collections::BTreeMap;
use std::fmt;
use truexec_engine::{BuildOptions, Device, Magnitude, Model, Precision};
use truexec_error::Message;
use truexec_quant::Feed;

/// Half of FP16's maximum, since other data may go somewhat further than the samples.
const MAX_SAFE: f64 = 32752.0;
/// A residual that overflows does so in every later layer.
const MAX_NAMED: usize = 5;

/// A tensor that is too large, or nearly too large, for FP16.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Overflow {
    /// The nodes that make it, which one kernel computes together. None if it is an input.
    pub nodes: Vec<String>,
    /// The nodes of the matmuls and convolutions that read it.
    pub readers: Vec<String>,
    /// Its largest magnitude, to two digits. It is infinite if not even BF16 holds it, as with a mask.
    pub greatest: f64,
}

impl Overflow {
    /// Pins the nodes that make and read the tensor to TF32, which has the digits of FP16 and the range of FP32.
    /// A node that is pinned already keeps its pin.
    pub fn pin(&self, options: &mut BuildOptions) {
        self.pin_unless(&patterns(options), options);
    }

    /// Returns whether that added a pin.
    fn pin_unless(&self, patterns: &[String], options: &mut BuildOptions) -> bool {
        let earlier = options.pins.len();
        for node in self.nodes.iter().chain(&self.readers) {
            if !patterns.iter().any(|pattern| truexec_import::matches_pattern(pattern, node)) {
                options.pins.entry(node.clone()).or_insert(Precision::Tf32);
            }
        }
        options.pins.len() > earlier
    }
}

/// The pins that stand for several nodes.
fn patterns(options: &BuildOptions) -> Vec<String> {
    options.pins.keys().filter(|name| name.contains('*')).cloned().collect()
}

/// Pins what would overflow on `feeds`, with notes on the first tensors, and returns whether that added any pins.
pub fn pin_overflows(
    model: &Model,
    device: &Device,
    options: &mut BuildOptions,
    feeds: impl IntoIterator<Item = Result<Feed>>,
    notes: &mut Vec<Message>,
) -> Result<bool> {
    device.announce("Looking for values beyond FP16");
    let (patterns, earlier) = (patterns(options), options.pins.len());
    let overflows = find_overflows(model, device, options, feeds)?;
    for (number, overflow) in overflows.iter().enumerate() {
        let outcome = if overflow.pin_unless(&patterns, options) { ", so it is pinned to tf32" } else { "" };
        if number < MAX_NAMED {
            notes.push(format!("{overflow}{outcome}").into());
        }
    }
    if let more @ 1.. = overflows.len().saturating_sub(MAX_NAMED) {
        let rest = format!("the same holds for {more} more; a profile shows which kernels are pinned");
        notes.push(rest.into());
    }
    Ok(options.pins.len() > earlier)
}

impl fmt::Display for Overflow {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (role, nodes) =
            if self.nodes.is_empty() { ("input", &self.readers) } else { ("result", &self.nodes) };
        let nodes = nodes.iter().format_with(", ", |node, write| write(&format_args!("`{node}`")));
        let max =
            if self.greatest.is_finite() { format!("about {}", self.greatest) } else { "infinity".into() };
        write!(formatter, "the {role} of {nodes} reaches {max}, and FP16 ends at 65504")
    }
}

/// The tensors of `model` that would overflow FP16 on any of `feeds`, in the order in which they are made.
pub fn find_overflows(
    model: &Model,
    device: &Device,
    options: &BuildOptions,
    feeds: impl IntoIterator<Item = Result<Feed>>,
) -> Result<Vec<Overflow>> {
    let mut wide = options.clone();
    wide.precision = Some(Precision::Bf16);
    let runner = Untuned::like(device, &wide);
    let (mut contexts, mut found) = (runner.contexts(model.clone()), BTreeMap::new());
    for feed in feeds {
        let feed = feed?;
        let context = contexts.for_feed(&feed)?;
        context.set_inputs(&feed)?;
        for (position, Magnitude { nodes, readers, max, .. }) in context.magnitudes()?.into_iter().enumerate()
        {
            if max > MAX_SAFE {
                let (_, known) = found.entry((nodes, readers)).or_insert((position, 0.0));
                *known = max.max(*known);
            }
        }
    }
    let in_order = found.into_iter().sorted_by_key(|(_, (position, _))| *position);
    Ok(in_order
        .map(|((nodes, readers), (_, greatest))| Overflow { nodes, readers, greatest: two_digits(greatest) })
        .collect())
}

fn two_digits(number: f64) -> f64 {
    let unit = 10f64.powf(number.log10().floor() - 1.0);
    if number.is_finite() { (number / unit).round() * unit } else { number }
}
