//! Graph-to-graph rewrites. Each keeps the meaning, up to the order of floating-point operations.

mod attention;
mod dense;
mod elementwise;
mod gated;
mod masks;
mod norms;
mod packed;
mod packing;
mod projections;
mod recurrent;
mod requantize;
mod rotary;
mod scales;
mod siblings;
mod split;
mod split_k;
mod unfold;
mod updates;
mod upsampled;
mod widened;

pub use unfold::MIN_GROUP_CHANNELS;

use crate::precision::{Precisions, uncast};
use crate::{NearMiss, Options};
use anyhow::Result;
use itertools::Itertools;
use std::cell::OnceCell;
use std::collections::HashMap;
use std::sync::Arc;
use truexec_ir::{Builder, Graph, Index, Op, ScalarOp, Value};

/// A graph that is ready to be planned.
pub struct Rewritten {
    pub graph: Graph,
    /// The model's own operation count for each node whose arithmetic no longer shows it, by origin.
    pub model_flops: HashMap<Arc<str>, u64>,
    pub near_misses: Vec<NearMiss>,
}

pub fn rewrite(graph: &Graph, options: &Options, divides_exactly: bool) -> Result<Rewritten> {
    let (mut model_flops, mut near_misses) = (HashMap::new(), Vec::new());
    // A pass copies the whole graph, and a new shape waits for that. So one is left out if its operator is absent.
    let has = |graph: &Graph, is_wanted: fn(&Op) -> bool| graph.nodes.iter().any(|node| is_wanted(&node.op));
    let has_matmuls = |graph: &Graph| has(graph, |op| *op == Op::MatMul);
    let mut run = |graph: &Graph, rule: &mut Rule| apply(graph, options, &mut near_misses, rule);
    // Assigned and not shadowed, so that each graph is freed as soon as the next is made.
    let mut graph = run(graph, &mut requantize::cancel)?;
    if has(&graph, |op| matches!(op, Op::Update(_))) {
        graph = run(&graph, &mut updates::select_unless_in_place)?;
        graph = run(&graph, &mut updates::unmask_caches)?;
    }
    if has(&graph, |op| matches!(op, Op::Recurrent(_))) {
        graph = run(&graph, &mut recurrent::unroll_large)?;
    }
    graph = run(&graph, &mut scales::hoist)?;
    if !divides_exactly && has(&graph, |op| *op == Op::Map(ScalarOp::Div)) {
        graph = run(&graph, &mut elementwise::multiply_by_reciprocal)?;
    }
    graph = run(&graph, &mut elementwise::merge_factors)?;
    graph = run(&graph, &mut rotary::swap_halves_by_view)?;
    graph = run(&graph, &mut siblings::merge)?;
    graph = run(&graph, &mut projections::merge)?;
    if has(&graph, |op| matches!(op, Op::Dequantize(_))) {
        graph = run(&graph, &mut packed::keep_for_matmuls)?;
    }
    graph = run(&graph, &mut gated::split_halves)?;
    graph = run(&graph, &mut elementwise::map_before_concat)?;
    if has(&graph, |op| matches!(op, Op::Gather { .. })) {
        graph = run(&graph, &mut elementwise::widen_after_gather)?;
    }
    if has_matmuls(&graph) {
        graph = run(&graph, &mut attention::fuse)?;
    }
    if options.precision.is_none() {
        graph = run(&graph, &mut widened::mark_weights)?;
    }
    if let Some(packing) = &options.packing {
        graph = packing::pack(Pass::new(&graph, options, &mut near_misses), packing)?;
    } else if options.has_dense_ports {
        graph = dense::lay_out_ports(Pass::new(&graph, options, &mut near_misses))?;
    }
    let mut run = |graph: &Graph, rule: &mut Rule| apply(graph, options, &mut near_misses, rule);
    for respell in [upsampled::convolve_phases, unfold::gemm, unfold::tiny_matmuls] {
        let mut counted = HashMap::new();
        graph = run(&graph, &mut |pass, value| {
            let respelled = respell(pass, value)?;
            if let (Some(_), Some(origin)) = (respelled, pass.old[value].origins.first()) {
                *counted.entry(origin.clone()).or_default() += pass.old.flops(value);
            }
            Ok(respelled)
        })?;
        // The earlier count is the model's.
        model_flops = counted.into_iter().chain(model_flops).collect();
    }
    if has_matmuls(&graph) {
        let folder = norms::Folder::default();
        graph = run(&graph, &mut |pass, value| folder.fold(pass, value))?;
        graph = run(&graph, &mut split_k::split)?;
    }
    if has(&graph, |op| matches!(op, Op::Reduce(_))) {
        let splitter = split::Splitter::default();
        graph = run(&graph, &mut |pass, value| splitter.split(pass, value))?;
    }
    graph.outputs.sort_by_key(|(name, _)| options.states.contains_key(name));
    Ok(Rewritten { graph, model_flops, near_misses: near_misses.into_iter().unique().collect() })
}

/// If it returns a value of the new graph, that stands for the old node.
type Rule<'a> = dyn FnMut(&mut Pass, Value) -> Result<Option<Value>> + 'a;

/// One walk that copies a graph, with some nodes replaced.
pub struct Pass<'a> {
    old: &'a Graph,
    options: &'a Options,
    precisions: OnceCell<Precisions<'a>>,
    users: Vec<Vec<Value>>,
    is_output: Vec<bool>,
    builder: Builder,
    copies: Vec<Option<Value>>,
    near_misses: &'a mut Vec<NearMiss>,
}

/// Copies `graph`, and asks `rule` at each node.
fn apply(
    graph: &Graph,
    options: &Options,
    near_misses: &mut Vec<NearMiss>,
    rule: &mut Rule,
) -> Result<Graph> {
    let mut pass = Pass::new(graph, options, near_misses);
    pass.walk(rule)?;
    pass.finish(|pass, _, output| pass.copy(output))
}

/// Whether `value` multiplies activations by one constant matrix.
fn has_weights(graph: &Graph, value: Value) -> bool {
    let node = &graph[value];
    node.op == Op::MatMul && !node.is_constant && {
        let weights = &graph[node.inputs[1]];
        weights.is_constant && weights.shape.len() == 2
    }
}

/// What `value` views, if its leading axes, of these sizes, count through all of that in order.
pub fn viewed_in_order(graph: &Graph, value: Value, sizes: &[usize]) -> Option<Value> {
    let Op::View { coordinates, fill: None } = &graph[value].op else { return None };
    let source = graph[value].inputs[0];
    let is_in_order =
        Index::flatten(coordinates, &graph[source].shape) == Index::flatten(&Index::axes(sizes), sizes);
    (is_in_order && graph[source].elements() == sizes.iter().product()).then_some(source)
}

/// Whether `value` is a constant whose rows are all the same.
fn is_per_column(graph: &Graph, value: Value) -> bool {
    is_vector_along(graph, value, graph[value].shape.len() - 1)
}

/// Whether `value` is a constant that changes along `axis` alone.
fn is_vector_along(graph: &Graph, value: Value, axis: usize) -> bool {
    let node = &graph[value];
    let is_repeated = |other: usize| match &node.op {
        Op::View { coordinates, .. } => coordinates.iter().all(|index| !index.uses(other)),
        _ => node.shape[other] == 1,
    };
    node.is_constant && (0..node.shape.len()).filter(|&other| other != axis).all(is_repeated)
}

impl<'a> Pass<'a> {
    /// A pass that has copied only the inputs.
    fn new(old: &'a Graph, options: &'a Options, near_misses: &'a mut Vec<NearMiss>) -> Self {
        let mut pass = Self {
            old,
            options,
            precisions: OnceCell::new(),
            users: old.users(),
            is_output: vec![false; old.nodes.len()],
            builder: Builder::default(),
            copies: vec![None; old.nodes.len()],
            near_misses,
        };
        old.outputs.iter().for_each(|(_, value)| pass.is_output[value.0] = true);
        for (name, value) in &old.inputs {
            pass.copies[value.0] = Some(pass.builder.input(name, old[*value].dtype, &old[*value].shape));
        }
        pass
    }

    /// Asks `rule` at each node that has no copy yet.
    fn walk(&mut self, rule: &mut Rule) -> Result<()> {
        for value in self.old.values() {
            if self.copies[value.0].is_none() {
                self.stand_for(&[value]);
                self.copies[value.0] = rule(self, value)?;
                self.copy(value)?;
            }
        }
        Ok(())
    }

    /// The new graph, with what `result` makes of each old output and its position.
    fn finish(mut self, mut result: impl FnMut(&mut Self, usize, Value) -> Result<Value>) -> Result<Graph> {
        let outputs = self.old.outputs.iter().enumerate();
        let outputs = outputs.map(|(position, (name, value))| {
            anyhow::Ok((name.clone(), result(&mut self, position, *value)?))
        });
        let outputs: Vec<_> = outputs.try_collect()?;
        self.builder.inherit_live(self.old, |value| self.copies[value.0]);
        Ok(self.builder.finish(outputs))
    }

    /// The precisions of the old graph.
    fn precisions(&self) -> &Precisions<'a> {
        self.precisions.get_or_init(|| Precisions::new(self.old, self.options))
    }

    /// Notes for the plan's dump why the pattern that ends at `value` was left as it is.
    fn near_miss(&mut self, outcome: &'static str, value: Value, reason: String) {
        self.near_misses.push(NearMiss { outcome, node: self.name(value), reason });
    }

    /// The model's node or input that an old value stands for, quoted.
    fn name(&self, value: Value) -> String {
        let input = || self.old.inputs.iter().find(|(_, input)| *input == value).map(|(name, _)| &**name);
        let name = self.old[value].origins.last().map(|origin| &**origin).or_else(input);
        name.map_or_else(|| "an unnamed node".into(), |name| format!("`{}`", name.escape_debug()))
    }

    /// What stands for `value` in the new graph. A node that the walk has not reached is copied now.
    fn copy(&mut self, value: Value) -> Result<Value> {
        let mut pending = vec![value];
        while let Some(&next) = pending.last() {
            if self.copies[next.0].is_none() {
                let inputs = &self.old[next].inputs;
                let Some(copies) =
                    inputs.iter().map(|input| self.copies[input.0]).collect::<Option<Vec<_>>>()
                else {
                    pending.extend(inputs.iter().rev());
                    continue;
                };
                self.stand_for(&[next]);
                self.copies[next.0] = Some(self.builder.copy(&self.old[next], &copies)?);
            }
            pending.pop();
        }
        Ok(self.copies[value.0].expect("it was copied last"))
    }

    fn inputs(&mut self, value: Value) -> Result<Vec<Value>> {
        let old = self.old;
        old[value].inputs.iter().map(|&input| self.copy(input)).collect()
    }

    /// A vector of the new graph that holds the first elements of `value` along `axis`.
    fn vector_along(&mut self, value: Value, axis: usize) -> Result<Value> {
        let (shape, copy) = (&self.old[value].shape, self.copy(value)?);
        let mut coordinates = vec![Index::default(); shape.len()];
        coordinates[axis] = Index::var(0, shape[axis]);
        self.builder.view(copy, &shape[axis..=axis], coordinates)
    }

    /// Gives the nodes made from now on the origins of these old ones.
    fn stand_for(&mut self, values: &[Value]) {
        self.builder.set_origins(values.iter().flat_map(|&value| self.old[value].origins.iter().cloned()));
    }

    /// Whether the weights of `matmul` must stay as they are: packed, or the same in all plans of a decoder.
    fn keeps_weights(&self, matmul: Value) -> bool {
        let weights = &self.old[self.old[matmul].inputs[1]];
        matches!(weights.op, Op::Dequantize(_)) || self.options.is_decoder && weights.is_constant
    }

    /// Whether `value` is the first matmul of a fused attention.
    fn feeds_attention(&self, value: Value) -> bool {
        self.users[value.0].iter().any(|&user| matches!(self.old[user].op, Op::Attention { .. }))
    }

    fn only_user(&self, value: Value) -> Option<Value> {
        self.users[value.0].iter().copied().all_equal_value().ok().filter(|_| !self.is_output[value.0])
    }

    /// The operation and the inputs of a node of the new graph.
    fn parts(&self, value: Value) -> (Op, Vec<Value>) {
        let node = &self.builder.graph()[value];
        (node.op.clone(), node.inputs.clone())
    }
}
