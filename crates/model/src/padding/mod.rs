//! Proves that padding a model's inputs leaves its outputs as they are, for all data at one pair of shapes.
//!
//! The model is imported with and without the padding. Each output gets a formula for an element at any
//! coordinates, and the two formulas must be the same once what the masks cancel is left out. So a branch
//! or a constant that follows a size shows, like any other difference. Nothing is run.
//!
//! The proof takes for granted that:
//! - without padding the model computes no NaN, nothing overflows, and each softmax has an unmasked score;
//! - scores are small beside a mask's constant, which must be at least 1,000.

mod bounds;
mod leak;
mod masked;
mod table;
mod term;
mod trace;

pub use masked::ignored_padding;

use anyhow::Result;
use itertools::{Itertools, izip};
use std::borrow::Cow;
use std::collections::HashSet;
use trace::{Shared, Tracer};
use truexec_import::{Bindings, import, labels, limits::MAX_AXES};
use truexec_ir::{Builder, Graph, Node, Op, RecurrentInputs, Value};
use truexec_onnx::{Model, ValueInfo};

/// What a trace takes of the stack for each node on its way, with room for a build that is not optimized.
const STACK_BYTES_PER_NODE: usize = 32 << 10;

/// What the padding of an input holds. That of a mask holds zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filler {
    /// Zeros.
    Zeros,
    /// Any finite values, so that the proof shows that no unmasked output depends on a masked token.
    Anything,
}

/// For each output of `exact`, whether it is proved to be the corner of that of `padded`.
///
/// Both graphs are imports of one model, and `padded` is the one with the larger inputs.
pub fn unchanged_outputs(exact: &Graph, padded: &Graph, filler: Filler) -> Result<Vec<bool>> {
    let (exact, padded) = (&unrolled(exact)?, &unrolled(padded)?);
    let prove = || {
        let shapes =
            |ports: &[(String, _)]| ports.iter().map(|&(_, value)| exact[value].shape.clone()).collect_vec();
        let data =
            shapes(&exact.inputs).iter().map(|shape| shape.iter().map(|&size| 0..size).collect()).collect();
        let corners = shapes(&exact.outputs);
        let mut shared = Shared { terms: Default::default(), data, filler, marks: None, stored: Vec::new() };
        let [before, after] = [exact, padded].map(|graph| {
            let mut tracer = Tracer::new(graph, &mut shared);
            let terms =
                izip!(&graph.outputs, &corners).map(|(&(_, value), corner)| tracer.corner(value, corner));
            let terms = terms.collect_vec();
            shared.terms.is_padded = true;
            terms
        });
        izip!(before, after).map(|(before, after)| before.is_some() && before == after).collect()
    };
    on_a_deep_stack(longest_path(exact).max(longest_path(padded)), prove)
}

/// Runs a trace that recurses through this many `nodes`.
fn on_a_deep_stack<T: Send>(nodes: usize, prove: impl FnOnce() -> T + Send) -> Result<T> {
    let stack_bytes = (1 << 20) + STACK_BYTES_PER_NODE * nodes;
    std::thread::scope(|scope| {
        let prover = std::thread::Builder::new().stack_size(stack_bytes).spawn_scoped(scope, prove)?;
        Ok(prover.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// The proof follows single elements, and so a recurrent layer step by step.
fn unrolled(graph: &Graph) -> Result<Cow<'_, Graph>> {
    if !graph.nodes.iter().any(|node| matches!(node.op, Op::Recurrent(_))) {
        return Ok(Cow::Borrowed(graph));
    }
    let (mut builder, mut copies) = (Builder::default(), Vec::<Value>::new());
    for node in &graph.nodes {
        builder.set_origins(node.origins.iter().cloned());
        let node = Node { inputs: node.inputs.iter().map(|input| copies[input.0]).collect(), ..node.clone() };
        copies.push(match node.op {
            Op::Input(position) => builder.input(&graph.inputs[position].0, node.dtype, &node.shape),
            Op::Recurrent(recurrence) => builder.unrolled(recurrence, RecurrentInputs::of(&node))?,
            _ => builder.copy(&node, &node.inputs)?,
        });
    }
    Ok(Cow::Owned(builder.finish(graph.outputs.iter().map(|(name, value)| (name.clone(), copies[value.0])))))
}

fn longest_path(graph: &Graph) -> usize {
    let mut lengths: Vec<usize> = Vec::new();
    for node in &graph.nodes {
        lengths.push(1 + node.inputs.iter().map(|input| lengths[input.0]).max().unwrap_or(0));
    }
    lengths.into_iter().max().unwrap_or(0)
}

/// The label and the operator of the first node from which on the padding may show in an output.
pub fn first_changed_node(
    model: &Model,
    exact: &Bindings,
    padded: &Bindings,
    filler: Filler,
) -> Result<Option<String>> {
    let imports = |model: &Model| {
        anyhow::Ok([
            import(model, exact, &truexec_cpu::evaluate)?,
            import(model, padded, &truexec_cpu::evaluate)?,
        ])
    };
    let (nodes, [before, after]) = (&model.graph.nodes, imports(model)?);
    let is_output = |name: &str| model.graph.outputs.iter().any(|output| output.name == name);
    // Shape arithmetic differs in every model, and matters only once it meets data.
    let is_watched = |name: &&String| match (before.tensors.get(*name), after.tensors.get(*name)) {
        (Some(before), Some(after)) => !before.is_constant || !after.is_constant || is_output(name),
        _ => false,
    };
    let names = nodes.iter().flat_map(|node| &node.outputs).filter(is_watched).collect_vec();
    let mut watched = model.clone();
    watched.graph.outputs = names.iter().copied().map(ValueInfo::untyped).collect();
    let [before, after] = imports(&watched)?;
    let verdicts = izip!(&names, unchanged_outputs(&before.graph, &after.graph, filler)?);
    let changed: HashSet<_> =
        verdicts.filter_map(|(name, holds)| (!holds).then_some(name.as_str())).collect();

    // A change that later nodes undo, as when tokens are flattened for a GEMM, is harmless.
    let mut shown: HashSet<_> = model.graph.outputs.iter().map(|output| output.name.as_str()).collect();
    let mut first = None;
    for (node, label) in izip!(nodes, labels(nodes)).rev() {
        if node.outputs.iter().any(|name| shown.contains(name.as_str()) && changed.contains(name.as_str())) {
            shown.extend(node.reads());
            first = Some(format!("`{label}` ({})", node.op_type));
        }
    }
    Ok(first)
}

/// The integers that the model tests for equality with. A size that is one of them may take a branch of its own.
pub fn compared_sizes(model: &Model) -> Vec<usize> {
    let bodies = model.functions.iter().flat_map(|function| &function.nodes);
    let mut pending = model.graph.nodes.iter().chain(bodies).collect_vec();
    let (mut constants, mut compared) = (Vec::from_iter(model.graph.initializers.clone()), HashSet::new());
    while let Some(node) = pending.pop() {
        for graph in node.subgraphs() {
            pending.extend(&graph.nodes);
            constants.extend(graph.initializers.clone());
        }
        constants.extend(node.outputs.first().cloned().zip(node.constant_value()));
        compared.extend(node.inputs.iter().filter(|_| node.is("Equal")));
    }
    constants.retain(|(name, tensor)| {
        compared.contains(name) && tensor.dtype().is_integer() && tensor.len() <= MAX_AXES
    });
    let numbers = constants.iter().flat_map(|(_, tensor)| tensor.scalars());
    numbers.filter_map(|number| number.to_int().try_into().ok()).sorted().dedup().collect()
}
