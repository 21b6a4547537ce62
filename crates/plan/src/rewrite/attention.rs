//! Recognizes `softmax(f(queries * keys^T)) * values`, where `f` is any elementwise function.

use super::{Pass, viewed_in_order};
use crate::precision::gemm_precision;
use crate::{Options, Precision};
use anyhow::Result;
use std::collections::BTreeSet;
use truexec_ir::{Graph, Index, Op, ReduceOp, ScalarOp, Value};

/// Wider heads do not fit the kernels' registers, and run as two matmuls.
const MAX_HEAD_CHANNELS: usize = 256;
/// How many nodes may lie between the first matmul and the softmax.
pub const MAX_SCORE_NODES: usize = 24;

pub fn fuse(pass: &mut Pass, value: Value, options: &Options) -> Result<Option<Value>> {
    let (old, node) = (pass.old, &pass.old[value]);
    if node.op != Op::MatMul || node.is_constant {
        return Ok(None);
    }
    let mut pattern = Pattern { graph: old, inside: BTreeSet::new(), searched: BTreeSet::new() };
    let Some((scores, zero_if_masked)) = pattern.softmax_input(node.inputs[0]) else { return Ok(None) };
    let Some(product) = pattern.product(scores, MAX_SCORE_NODES) else { return Ok(None) };

    let is_private = |inner: &Value| {
        let stays_inside = |user: &Value| *user == value || pattern.inside.contains(user);
        !pass.is_output[inner.0] && pass.users[inner.0].iter().all(stays_inside)
    };
    let precisions = [product, value].map(|matmul| gemm_precision(old, matmul, options));
    let widths =
        [old[product].inputs[0], value].map(|operand| old[operand].shape[old[operand].shape.len() - 1]);
    let is_suited = matches!(precisions, [Some(first @ (Precision::Fp16 | Precision::Bf16)), Some(second)] if first == second)
        && widths.iter().all(|&width| width <= MAX_HEAD_CHANNELS && width % 8 == 0);
    if !is_suited || !pattern.inside.iter().all(is_private) || pattern.inside.contains(&node.inputs[1]) {
        return Ok(None);
    }

    let [scores, product, transposed] = [scores, product, node.inputs[1]].map(|part| pass.copy(part));
    pass.stand_for(&pattern.inside.into_iter().chain([value]).collect::<Vec<_>>());
    let (builder, weights_shape, rank) = (&mut pass.builder, &old[node.inputs[0]].shape, node.shape.len());
    let scores = builder.reshape(scores?, weights_shape)?;
    let batched = [&node.shape[..rank - 2], &[widths[1], weights_shape[rank - 1]]].concat();
    let transposed = builder.broadcast(transposed?, &batched)?;
    let values = builder.move_axis(transposed, rank - 2, rank - 1)?;
    builder.attention(scores, values, product?, zero_if_masked).map(Some)
}

struct Pattern<'a> {
    graph: &'a Graph,
    /// The nodes that the attention kernel would never store.
    inside: BTreeSet<Value>,
    /// The nodes from which the first matmul has been looked for.
    searched: BTreeSet<Value>,
}

impl<'a> Pattern<'a> {
    /// What `weights` is the softmax of along its last axis, and whether NaNs in it are replaced by zero.
    fn softmax_input(&mut self, weights: Value) -> Option<(Value, bool)> {
        let mut weights = self.unwrapped(weights);
        let select = self.operands(weights, ScalarOp::Select);
        if let Some(&[condition, zero, kept]) = select {
            let is_zero = self.graph.uniform_value(zero).is_some_and(|fill| fill.to_f64() == 0.0);
            (is_zero && self.operands(condition, ScalarOp::IsNan)? == [kept]).then_some(())?;
            weights = self.unwrapped(kept);
        }
        let &[powers, total] = self.operands(weights, ScalarOp::Div)? else { return None };
        let &[shifted] = self.operands(powers, ScalarOp::Exp)? else { return None };
        let &[scores, peak] = self.operands(shifted, ScalarOp::Sub)? else { return None };
        let is_softmax =
            self.is_row_total(total, ReduceOp::Sum, powers) && self.is_row_total(peak, ReduceOp::Max, scores);
        is_softmax.then_some((scores, select.is_some()))
    }

    /// The matmul that `value` is an elementwise function of.
    fn product(&mut self, value: Value, depth: usize) -> Option<Value> {
        let node = &self.graph[value];
        let found = match node.op {
            _ if node.is_constant || depth == 0 || !self.searched.insert(value) => None,
            Op::MatMul => Some(value),
            Op::Map(_) => {
                let mut fed = node.inputs.iter().filter(|&&input| self.graph[input].shape == node.shape);
                fed.find_map(|&input| self.product(input, depth - 1))
            }
            _ if self.only_regroups_batches(value) => self.product(node.inputs[0], depth - 1),
            _ => None,
        };
        found.inspect(|_| _ = self.inside.insert(value))
    }

    fn operands(&mut self, value: Value, op: ScalarOp) -> Option<&'a [Value]> {
        let node = &self.graph[value];
        (node.op == Op::Map(op)).then(|| {
            self.inside.insert(value);
            &node.inputs[..]
        })
    }

    fn unwrapped(&mut self, mut value: Value) -> Value {
        let is_float_cast = |graph: &Graph, value: Value| {
            graph[value].op == Op::Map(ScalarOp::Cast) && graph[graph[value].inputs[0]].dtype.size() > 1
        };
        while is_float_cast(self.graph, value) || self.only_regroups_batches(value) {
            self.inside.insert(value);
            value = self.graph[value].inputs[0];
        }
        value
    }

    /// Whether `spread` repeats along each row what `op` makes of that row of `rows`.
    fn is_row_total(&mut self, spread: Value, op: ReduceOp, rows: Value) -> bool {
        let Op::View { coordinates, fill: None } = &self.graph[spread].op else { return false };
        let (total, shape) = (self.graph[spread].inputs[0], &self.graph[rows].shape);
        self.inside.extend([spread, total]);
        self.graph[total].op == Op::Reduce(op)
            && self.graph[total].inputs == [rows]
            && *coordinates == Index::axes(&shape[..shape.len() - 1])
    }

    fn only_regroups_batches(&self, value: Value) -> bool {
        let (graph, shape) = (self.graph, &self.graph[value].shape);
        viewed_in_order(graph, value, shape)
            .is_some_and(|source| graph[source].shape.last_chunk::<2>() == shape.last_chunk())
    }
}
