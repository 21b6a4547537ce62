//! Runs the matmuls that share an input, such as a layer's queries, keys and values, as one.

use super::{Pass, has_weights, is_per_column};
use anyhow::Result;
use itertools::Itertools;
use truexec_ir::{Op, ScalarOp, Value};
use truexec_tensor::DType;

/// Each slice names all of its siblings, so merging takes time with the square of their number.
const MAX_READERS: usize = 64;

/// What the merged result goes through next: an operation, and the node of each sibling that takes it.
struct Step {
    op: ScalarOp,
    dtype: DType,
    nodes: Vec<Option<Value>>,
}

pub fn merge(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    let (old, options) = (pass.old, pass.options);
    let can_merge = |node: Value| has_weights(old, node) && options.pin(&old[node]).is_none();
    if !can_merge(value) {
        return Ok(None);
    }
    let input = old[value].inputs[0];
    if pass.users[input.0].len() > MAX_READERS {
        return Ok(None);
    }
    let siblings = pass.users[input.0].iter().copied().filter(|&user| can_merge(user)).collect_vec();
    if siblings.len() < 2 || siblings[0] != value {
        return Ok(None);
    }
    let mut ends = siblings.clone();
    let steps = std::iter::from_fn(|| advance(pass, &mut ends)).collect_vec();
    // A slice of the merged result has no epilogue of its own, so other work would need a kernel.
    let only_viewed = |end: &Value| {
        !pass.is_output[end.0]
            && pass.users[end.0].iter().all(|&user| matches!(old[user].op, Op::View { .. } | Op::MatMul))
    };
    if !ends.iter().all(only_viewed) {
        return Ok(None);
    }

    let last = old[value].shape.len() - 1;
    let widths = siblings.iter().map(|&sibling| old[sibling].shape[last]).collect_vec();
    let weights: Vec<_> = siblings.iter().map(|&sibling| pass.copy(old[sibling].inputs[1])).try_collect()?;
    let input = pass.copy(input)?;
    pass.stand_for(&siblings);
    let weights = pass.builder.concat(&weights, 0)?;
    let mut merged = pass.builder.matmul_transposed(input, weights)?;
    for step in &steps {
        merged = take_step(pass, merged, step, &widths)?;
    }
    let mut start = 0;
    for (end, width) in ends.into_iter().zip(widths) {
        pass.copies[end.0] = Some(pass.builder.slice(merged, last, start, width, 1)?);
        start += width;
    }
    Ok(pass.copies[value.0])
}

/// Moves `ends` past a cast that all of them take, or a scale or a bias that some do.
fn advance(pass: &Pass, ends: &mut [Value]) -> Option<Step> {
    let old = pass.old;
    let next = |end: Value| {
        let user = pass.only_user(end)?;
        let Op::Map(op @ (ScalarOp::Cast | ScalarOp::Add | ScalarOp::Mul)) = old[user].op else {
            return None;
        };
        let columns = old[user].inputs.iter().filter(|&&input| is_per_column(old, input)).count();
        (columns == op.arity() - 1).then_some(user)
    };
    let leader = &old[ends.iter().find_map(|&end| next(end))?];
    let (&Op::Map(op), dtype) = (&leader.op, leader.dtype) else { return None };
    let matching =
        |&end: &Value| next(end).filter(|&user| old[user].op == leader.op && old[user].dtype == dtype);
    let nodes = ends.iter().map(matching).collect_vec();
    if op == ScalarOp::Cast && nodes.contains(&None) {
        return None;
    }
    ends.iter_mut().zip(&nodes).for_each(|(end, node)| *end = node.unwrap_or(*end));
    Some(Step { op, dtype, nodes })
}

fn take_step(pass: &mut Pass, merged: Value, step: &Step, widths: &[usize]) -> Result<Value> {
    let old = pass.old;
    let taken = step.nodes.iter().flatten().copied().collect_vec();
    if step.op == ScalarOp::Cast {
        pass.stand_for(&taken);
        return pass.builder.cast(merged, step.dtype);
    }
    let mut columns = Vec::new();
    for (node, &width) in step.nodes.iter().zip(widths) {
        let constant = node.and_then(|node| old[node].inputs.iter().find(|&&input| old[input].is_constant));
        columns.push(match constant {
            Some(&constant) => pass.first_row(constant)?,
            None => pass.builder.full(step.dtype, &[width], i64::from(step.op == ScalarOp::Mul))?,
        });
    }
    pass.stand_for(&taken);
    let columns = pass.builder.concat(&columns, 0)?;
    pass.builder.map(step.op, &[merged, columns])
}
