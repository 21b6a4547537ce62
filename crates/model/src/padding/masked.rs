//! Proves that no unmasked output depends on a masked token, so that a plan may leave those out.
//!
//! One graph is traced, with zeros in the mask and marked elements in the other inputs wherever there is padding.
//! What the mask cancels drops out of an output's formula, and no mark may be left. The model may have fixed shapes.

use super::leak::Leak;
use super::trace::{Shared, Tracer};
use super::{Filler, longest_path, on_a_deep_stack, unrolled};
use anyhow::{Result, bail};
use itertools::Itertools;
use std::ops::Range;
use truexec_ir::{Graph, Index, Value};
use truexec_plan::IgnoredPadding;

/// What the model ignores of the tokens that its input at position `mask` marks with zeros.
///
/// It fails, naming the node, unless padding on the right is ignored. Sequences of one token, of a few, of half
/// the length and of all but one token are proved.
#[doc(hidden)]
pub fn ignored_padding(graph: &Graph, mask: usize) -> Result<IgnoredPadding> {
    let graph = &*unrolled(graph)?;
    let grid = &graph[graph.inputs[mask].1].shape[..];
    let length = grid[1];
    let counts =
        [length / 2, 1, 3, length - 1].into_iter().filter(|count| (1..length).contains(count)).unique();
    on_a_deep_stack(longest_path(graph), || {
        // A single position has no padding beside it to tell by.
        let is_single_token =
            |(_, output): &(_, Value)| length == 1 && graph[*output].shape.starts_with(grid);
        let mut has_tokens = graph.outputs.iter().map(is_single_token).collect_vec();
        counts.clone().try_for_each(|count| prove(graph, grid, 0..count, &mut has_tokens))?;
        let mut on_the_left =
            counts.map(|count| prove(graph, grid, length - count..length, &mut has_tokens.clone()));
        Ok(IgnoredPadding { on_the_left: on_the_left.all(|proof| proof.is_ok()), has_tokens })
    })?
}

/// The proof for samples whose tokens are at the positions `kept`. It notes the outputs that have a part for each token.
fn prove(graph: &Graph, grid: &[usize], kept: Range<usize>, has_tokens: &mut [bool]) -> Result<()> {
    let unpadded = |value: Value| {
        let mut ranges = graph[value].shape.iter().map(|&size| 0..size).collect_vec();
        if graph[value].shape.starts_with(grid) {
            ranges[1] = kept.clone();
        }
        ranges
    };
    let data = graph.inputs.iter().map(|&(_, input)| unpadded(input)).collect();
    let mut shared = Shared {
        terms: Default::default(),
        data,
        filler: Filler::Anything,
        marks_padding: true,
        stored: Vec::new(),
    };
    let mut tracer = Tracer::new(graph, &mut shared);
    let mut leak = |output: Value, at: &[Index]| tracer.at(output, at).map(|term| tracer.terms().leak(&term));
    for ((name, output), has_tokens) in graph.outputs.iter().zip(has_tokens) {
        // A pooled output may have as many channels as the sequence has positions, so the shape alone cannot tell.
        let mut found = leak(*output, &Index::axes(&graph[*output].shape));
        if found.is_none() && graph[*output].shape.starts_with(grid) {
            let within =
                |(axis, range): (usize, Range<usize>)| Index::var(axis, range.len()) + range.start as i64;
            found = leak(*output, &unpadded(*output).into_iter().enumerate().map(within).collect_vec());
            *has_tokens = true;
        }
        let node = |value: Value| {
            graph[value].origins.last().map_or("the model".into(), |node| format!("node `{node}`"))
        };
        match found {
            Some(Leak::None | Leak::Ids) => {}
            Some(Leak::Mixed(Some(place))) => {
                bail!("{} mixes masked tokens into the output `{name}`", node(place))
            }
            Some(_) => bail!("{} takes the output `{name}` from a masked token", node(*output)),
            None => bail!(
                "{} gives the output `{name}` in a way that hides which tokens it comes from",
                node(*output)
            ),
        }
    }
    Ok(())
}
