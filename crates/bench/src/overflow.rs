//! Finds the tensors that FP16 cannot hold, and the pins that keep them wide.
//!
//! The model is run once in BF16. That plan stores the same tensors in 16 bits, but has FP32's range,
//! so all overflows show in one pass, each with its true size.

use crate::Untuned;
use anyhow::Result;
use itertools::Itertools;
use std::collections::BTreeMap;
use std::fmt;
use truexec_engine::{BuildOptions, Device, Magnitude, Model, Precision};
use truexec_quant::Feed;

/// Half of FP16's greatest number, since other data may go somewhat further than the samples.
const GREATEST_SAFE: f64 = 32752.0;

/// A tensor that is too large, or nearly too large, for FP16.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Overflow {
    /// The nodes that make it, which one kernel computes together. None if it is an input.
    pub nodes: Vec<String>,
    /// The nodes of the matmuls and convolutions that read it.
    pub readers: Vec<String>,
    /// Its greatest magnitude, to two digits.
    pub greatest: f64,
}

impl Overflow {
    /// Adds the pins that keep the tensor wide. TF32 has the digits of FP16 and the range of FP32.
    /// A node that is pinned already keeps its pin.
    pub fn pin(&self, options: &mut BuildOptions) {
        let earlier = options.pins.clone();
        for node in self.nodes.iter().chain(&self.readers) {
            if !earlier.keys().any(|pattern| truexec_import::matches_pattern(pattern, node)) {
                options.pins.insert(node.clone(), Precision::Tf32);
            }
        }
    }
}

impl fmt::Display for Overflow {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (role, nodes) =
            if self.nodes.is_empty() { ("input", &self.readers) } else { ("result", &self.nodes) };
        let nodes = nodes.iter().format_with(", ", |node, write| write(&format_args!("`{node}`")));
        write!(formatter, "the {role} of {nodes} reaches about {}, and FP16 ends at 65504", self.greatest)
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
        for (position, Magnitude { nodes, readers, max: greatest, .. }) in
            context.magnitudes()?.into_iter().enumerate()
        {
            if greatest > GREATEST_SAFE {
                let (_, known) = found.entry((nodes, readers)).or_insert((position, 0.0));
                *known = greatest.max(*known);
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
    (number / unit).round() * unit
}
