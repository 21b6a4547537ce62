//! Graph-to-graph rewrites. Each keeps the meaning, up to the order of floating-point operations.

mod attention;
mod elementwise;
mod norms;
mod requantize;
mod scales;
mod siblings;
mod unfold;

use crate::Options;
use anyhow::Result;
use itertools::Itertools;
use std::collections::HashMap;
use std::sync::Arc;
use truexec_ir::{Builder, Graph, Index, Op, Value};

/// A graph that is ready to be planned.
pub struct Rewritten {
    pub graph: Graph,
    /// The model's own operation count for each node whose arithmetic no longer shows it, by origin.
    pub model_flops: HashMap<Arc<str>, u64>,
}

pub fn rewrite(graph: &Graph, options: &Options, divides_exactly: bool) -> Result<Rewritten> {
    let mut model_flops = HashMap::new();
    // Assigned and not shadowed, so that each graph is freed as soon as the next is made.
    let mut graph = apply(graph, requantize::cancel)?;
    graph = apply(&graph, |pass, value| scales::hoist(pass, value, options))?;
    if !divides_exactly {
        graph = apply(&graph, |pass, value| elementwise::multiply_by_reciprocal(pass, value, options))?;
    }
    graph = apply(&graph, |pass, value| elementwise::merge_factors(pass, value, options))?;
    graph = apply(&graph, |pass, value| siblings::merge(pass, value, options))?;
    graph = apply(&graph, elementwise::map_before_concat)?;
    graph = apply(&graph, |pass, value| {
        let unfolded = unfold::gemm(pass, value, options)?;
        if let (Some(_), Some(origin)) = (unfolded, pass.old[value].origins.first()) {
            *model_flops.entry(origin.clone()).or_default() += pass.old.flops(value);
        }
        Ok(unfolded)
    })?;
    graph = apply(&graph, |pass, value| attention::fuse(pass, value, options))?;
    let folder = norms::Folder::new(options);
    graph = apply(&graph, |pass, value| folder.fold(pass, value))?;
    graph = apply(&graph, unfold::long_reduction)?;
    Ok(Rewritten { graph, model_flops })
}

/// One walk that copies a graph, with some nodes replaced.
pub struct Pass<'a> {
    old: &'a Graph,
    users: Vec<Vec<Value>>,
    is_output: Vec<bool>,
    builder: Builder,
    copies: Vec<Option<Value>>,
}

/// Copies `graph`. Where `rule` returns a value of the new graph, that stands for the old node.
fn apply(graph: &Graph, mut rule: impl FnMut(&mut Pass, Value) -> Result<Option<Value>>) -> Result<Graph> {
    let mut pass = Pass {
        old: graph,
        users: graph.users(),
        is_output: vec![false; graph.nodes.len()],
        builder: Builder::default(),
        copies: vec![None; graph.nodes.len()],
    };
    graph.outputs.iter().for_each(|(_, value)| pass.is_output[value.0] = true);
    for (name, value) in &graph.inputs {
        pass.copies[value.0] = Some(pass.builder.input(name, graph[*value].dtype, &graph[*value].shape));
    }
    for value in graph.values() {
        if pass.copies[value.0].is_none() {
            pass.stand_for(&[value]);
            pass.copies[value.0] = rule(&mut pass, value)?;
            pass.copy(value)?;
        }
    }
    let outputs: Vec<_> = graph
        .outputs
        .iter()
        .map(|(name, value)| anyhow::Ok((name.clone(), pass.copy(*value)?)))
        .try_collect()?;
    Ok(pass.builder.finish(outputs))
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
fn viewed_in_order(graph: &Graph, value: Value, sizes: &[usize]) -> Option<Value> {
    let Op::View { coordinates, fill: None } = &graph[value].op else { return None };
    let source = graph[value].inputs[0];
    let is_in_order =
        Index::flatten(coordinates, &graph[source].shape) == Index::flatten(&Index::axes(sizes), sizes);
    (is_in_order && graph[source].elements() == sizes.iter().product()).then_some(source)
}

/// Whether `value` is a constant whose rows are all the same.
fn is_per_column(graph: &Graph, value: Value) -> bool {
    let node = &graph[value];
    let leading = 0..node.shape.len() - 1;
    node.is_constant
        && match &node.op {
            Op::View { coordinates, .. } => {
                leading.cartesian_product(coordinates).all(|(axis, index)| !index.uses(axis))
            }
            _ => node.shape[leading].iter().all(|&size| size == 1),
        }
}

impl Pass<'_> {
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

    /// A vector of the new graph that holds the first row of `value`.
    fn first_row(&mut self, value: Value) -> Result<Value> {
        let (shape, copy) = (&self.old[value].shape, self.copy(value)?);
        let (mut coordinates, width) = (vec![Index::default(); shape.len() - 1], shape[shape.len() - 1]);
        coordinates.push(Index::var(0, width));
        self.builder.view(copy, &[width], coordinates)
    }

    /// Gives the nodes made from now on the origins of these old ones.
    fn stand_for(&mut self, values: &[Value]) {
        self.builder.set_origins(values.iter().flat_map(|&value| self.old[value].origins.iter().cloned()));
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
