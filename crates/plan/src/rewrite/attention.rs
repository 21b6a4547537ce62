//! Recognizes `softmax(f(queries * keys^T)) * values`, where `f` is any elementwise function.

use super::masks::key_ranges;
use super::{Pass, uncast, viewed_in_order};
use crate::precision::before_widening;
use crate::{Attention, Precision, register_type};
use anyhow::Result;
use std::collections::BTreeSet;
use std::ops::Range;
use truexec_ir::{Graph, Index, Node, Op, ReduceOp, ScalarOp, Value};
use truexec_tensor::DType;

/// Wider heads of 16-bit floats do not fit the kernels' shared memory, and run as two matmuls.
const MAX_HEAD_DIM: usize = 512;
/// The accumulators of wider values do not fit the registers, so the scores are computed for each part of them.
const MAX_WHOLE_HEAD_DIM: usize = 256;
/// Two matmuls are then faster, unless there are so few scores that launches count, or too many to store.
const SCORES_WORTH_STORING: Range<usize> = 1 << 18..1 << 27;
/// How many nodes may lie between the first matmul and the softmax.
pub const MAX_SCORE_NODES: usize = 24;

pub fn fuse(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    let (old, node) = (pass.old, &pass.old[value]);
    if node.op != Op::MatMul || node.is_constant {
        return Ok(None);
    }
    let Match { qk, scores, narrow_v, zero_if_masked, inside } = match recognize(pass, value) {
        Ok(found) => found,
        Err(reason) => {
            if follows_a_softmax(old, node.inputs[0]) {
                pass.near_miss("attention is not fused", value, reason);
            }
            return Ok(None);
        }
    };
    let ranges = key_ranges(pass, scores, &inside)?;
    let [scores, qk, transposed] =
        [scores, qk, narrow_v.unwrap_or(node.inputs[1])].map(|part| pass.copy(part));
    pass.stand_for(&inside.into_iter().chain([value]).collect::<Vec<_>>());
    let (builder, weights_shape, rank) = (&mut pass.builder, &old[node.inputs[0]].shape, node.shape.len());
    let scores = builder.reshape(scores?, weights_shape)?;
    let batched = [&node.shape[..rank - 2], &[node.shape[rank - 1], weights_shape[rank - 1]]].concat();
    let transposed = match (narrow_v, &old[node.inputs[1]]) {
        (Some(_), Node { op: Op::View { coordinates, .. }, shape, .. }) => {
            builder.view(transposed?, shape, coordinates.clone())?
        }
        _ => transposed?,
    };
    let transposed = builder.broadcast(transposed, &batched)?;
    let values = builder.move_axis(transposed, rank - 2, rank - 1)?;
    let result = builder.attention(scores, values, qk?, ranges, zero_if_masked)?;
    builder.cast(result, node.dtype).map(Some)
}

struct Match {
    /// The first matmul.
    qk: Value,
    /// The softmax's input.
    scores: Value,
    /// What V was before the model widened it.
    narrow_v: Option<Value>,
    zero_if_masked: bool,
    /// The nodes that the attention kernel would never store.
    inside: BTreeSet<Value>,
}

/// The attention that ends in the matmul `pv`, or the reason why there is none that a kernel can run.
fn recognize(pass: &Pass, pv: Value) -> Result<Match, String> {
    let (old, node) = (pass.old, &pass.old[pv]);
    let mut pattern = Pattern { graph: old, inside: BTreeSet::new(), searched: BTreeSet::new() };
    let (weights, live_keys) = pattern.without_live_mask(node.inputs[0]);
    let (weights, zero_if_masked) = pattern.without_nan_guard(weights);
    let scores = pattern.softmax_input(weights).ok_or_else(|| {
        format!("its left operand, from {}, is not a softmax over the last axis", pass.name(weights))
    })?;
    if live_keys.is_some() && live_keys != masked_keys(old, scores, f64::NEG_INFINITY) {
        return Err("its softmax and its values have different live lengths".into());
    }
    let qk = pattern.first_matmul(scores, MAX_SCORE_NODES).ok_or_else(|| {
        format!("its scores, from {}, are not an elementwise function of a matmul", pass.name(scores))
    })?;

    let is_shared = |inner: &&Value| {
        let stays_inside = |user: &Value| *user == pv || pattern.inside.contains(user);
        pass.is_output[inner.0] || !pass.users[inner.0].iter().all(stays_inside) || **inner == node.inputs[1]
    };
    if let Some(&shared) = pattern.inside.iter().find(is_shared) {
        return Err(format!("the result of {} is needed elsewhere too", pass.name(shared)));
    }
    if register_type(old[scores].dtype) != DType::F32 {
        return Err(format!("its softmax is in {}", old[scores].dtype));
    }
    let own = [qk, pv].map(|matmul| pass.precisions().gemm(matmul));
    let is_unasked = pass.options.precision.is_none() && pass.options.pin(node).is_none();
    let narrow_v = before_widening(old, node.inputs[1])
        .filter(|&narrow| old[narrow].dtype == old[qk].dtype && (is_unasked || own[0] == own[1]));
    let precisions = if narrow_v.is_some() { [own[0]; 2] } else { own };
    let has_tf32 = pass.options.architecture.is_none_or(|gpu| gpu >= 80);
    let is_step = pass.options.is_decoder && node.shape[node.shape.len() - 2] <= Attention::FEW_QUERIES;
    let max_head_dim = match precisions {
        [Some(Precision::Fp16), Some(Precision::Fp16)] | [Some(Precision::Bf16), Some(Precision::Bf16)] => {
            MAX_HEAD_DIM
        }
        [Some(Precision::Tf32), Some(Precision::Tf32)] if has_tf32 => MAX_HEAD_DIM / 2,
        // A few queries need no tensor cores.
        [Some(Precision::Fp32), Some(Precision::Fp32)] if is_step => MAX_HEAD_DIM / 2,
        // Two matmuls would be faster, but not on every sequence's padding.
        [Some(Precision::Fp32), Some(Precision::Fp32)] if pass.options.packing.is_some() => MAX_HEAD_DIM / 2,
        _ => {
            let [first, second] =
                precisions.map(|precision| precision.map_or("another type", Precision::name));
            return Err(format!(
                "its matmuls run in {first} and {second}, not both on fp16, bf16 or tf32 tensor cores"
            ));
        }
    };
    for operand in [old[qk].inputs[0], pv] {
        let head_dim = old[operand].shape[old[operand].shape.len() - 1];
        if head_dim > max_head_dim {
            return Err(format!("its head dimension is {head_dim}, and the limit is {max_head_dim}"));
        }
        if head_dim > MAX_WHOLE_HEAD_DIM && SCORES_WORTH_STORING.contains(&old[scores].elements()) {
            return Err(format!("with a head dimension of {head_dim}, two matmuls are faster"));
        }
    }
    Ok(Match { qk, scores, narrow_v, zero_if_masked, inside: pattern.inside })
}

/// The live extent beyond which the last axis of `value` is masked with `fill`.
fn masked_keys(graph: &Graph, value: Value, fill: f64) -> Option<Value> {
    let mask = graph.as_mask(value)?;
    (mask.live.axis + 1 == graph[value].shape.len() && mask.fill.to_f64() == fill).then_some(mask.live.extent)
}

/// Whether a few elementwise steps lead to `value` from the division of a softmax, over whatever axis.
fn follows_a_softmax(graph: &Graph, value: Value) -> bool {
    let before = |&value: &Value| {
        let node = &graph[value];
        let is_data = |input: &&Value| !graph[**input].is_constant && graph[**input].dtype != DType::Bool;
        node.inputs.iter().find(is_data).copied().filter(|_| matches!(node.op, Op::Map(_) | Op::View { .. }))
    };
    std::iter::successors(Some(value), before).take(MAX_SCORE_NODES).any(|value| {
        graph[value].op == Op::Map(ScalarOp::Div)
            && graph[graph[value].inputs[0]].op == Op::Map(ScalarOp::Exp)
    })
}

struct Pattern<'a> {
    graph: &'a Graph,
    inside: BTreeSet<Value>,
    /// The nodes from which the first matmul has been looked for.
    searched: BTreeSet<Value>,
}

impl<'a> Pattern<'a> {
    /// `weights` before those beyond the live keys are made zero, and the number of these keys. A softmax of as many
    /// has made them zero already.
    fn without_live_mask(&mut self, weights: Value) -> (Value, Option<Value>) {
        let Some(extent) = masked_keys(self.graph, weights, 0.0) else { return (weights, None) };
        self.inside.insert(weights);
        (self.graph[weights].inputs[1], Some(extent))
    }

    /// `weights` before its NaNs are replaced by zero, and whether they are.
    fn without_nan_guard(&mut self, weights: Value) -> (Value, bool) {
        let weights = self.unwrapped(weights);
        if let Some(&[condition, zero, kept]) = self.operands(weights, ScalarOp::Select)
            && self.graph.uniform_value(zero).is_some_and(|fill| fill.to_f64() == 0.0)
            && self.operands(condition, ScalarOp::IsNan) == Some(&[kept])
        {
            return (self.unwrapped(kept), true);
        }
        (weights, false)
    }

    /// What `weights` is the softmax of along its last axis.
    fn softmax_input(&mut self, weights: Value) -> Option<Value> {
        let &[powers, row_sum] = self.operands(weights, ScalarOp::Div)? else { return None };
        let &[shifted] = self.operands(powers, ScalarOp::Exp)? else { return None };
        let &[scores, row_max] = self.operands(shifted, ScalarOp::Sub)? else { return None };
        let is_softmax = self.is_row_reduction(row_sum, ReduceOp::Sum, powers)
            && self.is_row_reduction(row_max, ReduceOp::Max, scores);
        is_softmax.then_some(scores)
    }

    /// The matmul that `value` is an elementwise function of.
    fn first_matmul(&mut self, value: Value, depth: usize) -> Option<Value> {
        let node = &self.graph[value];
        let found = match node.op {
            _ if node.is_constant || depth == 0 || !self.searched.insert(value) => None,
            Op::MatMul => Some(value),
            Op::Map(_) => node.inputs.iter().find_map(|&input| self.first_matmul(input, depth - 1)),
            _ if self.only_regroups_batches(value) => self.first_matmul(node.inputs[0], depth - 1),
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
        while uncast(self.graph, value) != value || self.only_regroups_batches(value) {
            self.inside.insert(value);
            value = self.graph[value].inputs[0];
        }
        value
    }

    /// Whether `spread` repeats along each row what `op` makes of that row of `rows`.
    fn is_row_reduction(&mut self, spread: Value, op: ReduceOp, rows: Value) -> bool {
        let Op::View { coordinates, fill: None } = &self.graph[spread].op else { return false };
        let (reduced, shape) = (self.graph[spread].inputs[0], &self.graph[rows].shape);
        self.inside.extend([spread, reduced]);
        self.graph[reduced].op == Op::Reduce(op)
            && self.graph[reduced].inputs == [rows]
            && *coordinates == Index::axes(&shape[..shape.len() - 1])
    }

    fn only_regroups_batches(&self, value: Value) -> bool {
        let (graph, shape) = (self.graph, &self.graph[value].shape);
        viewed_in_order(graph, value, shape)
            .is_some_and(|source| graph[source].shape.last_chunk::<2>() == shape.last_chunk())
    }
}
