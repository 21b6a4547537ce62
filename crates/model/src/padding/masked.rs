//! Proves that no unmasked output depends on a masked token, so that a plan may leave those out.
//!
//! One graph is traced, with zeros in the mask and marked elements in the other inputs wherever there is padding.
//! What the mask cancels drops out of an output's formula, and no mark may be left. The model may have fixed shapes.
//!
//! A product with the mask, as after DeBERTa's embeddings, wipes out the marks, and no later layer is then known not to
//! matter at the padding. So the first try also marks what the linear layers read.

use super::leak::Leak;
use super::trace::{Marks, Shared, Tracer};
use super::{Filler, longest_path, on_a_deep_stack, unrolled};
use anyhow::{Result, bail};
use itertools::Itertools;
use std::collections::HashSet;
use std::ops::Range;
use truexec_ir::{Graph, Index, Node, Op, Value};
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
    let with_marks = |values: HashSet<Value>| {
        // A single position has no padding beside it to tell by.
        let is_single_token =
            |(_, output): &(_, Value)| length == 1 && graph[*output].shape.starts_with(grid);
        let mut has_tokens = graph.outputs.iter().map(is_single_token).collect_vec();
        let prove = |kept, has_tokens: &mut [_]| {
            prove(graph, grid, Marks { values: values.clone(), kept }, has_tokens)
        };
        counts.clone().try_for_each(|count| prove(0..count, &mut has_tokens))?;
        let on_the_left =
            counts.clone().all(|count| prove(length - count..length, &mut has_tokens.clone()).is_ok());
        let nodes = values.iter().filter_map(|&value| graph[value].origins.last().cloned()).collect();
        anyhow::Ok(IgnoredPadding { on_the_left, nodes, has_tokens })
    };
    on_a_deep_stack(longest_path(graph), || {
        with_marks(token_operands(graph, mask)).or_else(|_| with_marks(HashSet::new()))
    })?
}

/// The activations of each token that reach a GEMM on weights by elementwise steps and views.
fn token_operands(graph: &Graph, mask: usize) -> HashSet<Value> {
    let (grid, mut has_data) = (&graph[graph.inputs[mask].1].shape, Vec::new());
    for node in &graph.nodes {
        let is_data = matches!(node.op, Op::Input(position) if position != mask);
        has_data.push(is_data || node.inputs.iter().any(|input| has_data[input.0]));
    }
    let has_weights = |node: &&Node| node.op == Op::MatMul && graph[node.inputs[1]].is_constant;
    let mut pending = graph.nodes.iter().filter(has_weights).map(|gemm| gemm.inputs[0]).collect_vec();
    let mut operands = HashSet::new();
    while let Some(value) = pending.pop() {
        let Node { op, inputs, shape, .. } = &graph[value];
        let is_activation = has_data[value.0] && shape.len() > grid.len() && shape.starts_with(grid);
        if is_activation && operands.insert(value) && matches!(op, Op::Map(_) | Op::View { .. }) {
            pending.extend(inputs);
        }
    }
    operands.retain(|&value| graph[value].dtype.is_float());
    operands
}

/// The proof for one place of the samples' tokens. It notes the outputs that have a part for each token.
fn prove(graph: &Graph, grid: &[usize], marks: Marks, has_tokens: &mut [bool]) -> Result<()> {
    let kept = marks.kept.clone();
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
        marks: Some(marks),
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
