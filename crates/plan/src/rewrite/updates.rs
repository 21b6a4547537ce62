//! Keeps a cache where it is: its updates are stored in place, and matmuls read it there.

use super::Pass;
use anyhow::Result;
use truexec_ir::{Graph, Index, Mask, Op, ScalarOp, Value};

/// Spells an update as a select over the whole tensor, unless it is the next value of the state that it updates, and
/// nothing else reads that state.
pub fn select_unless_in_place(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    let (old, node) = (pass.old, &pass.old[value]);
    let Op::Update(axis) = node.op else { return Ok(None) };
    let is_next = |(name, input): &(String, Value)| {
        *input == node.inputs[0]
            && pass.options.states.contains_key(name)
            && old.outputs.contains(&(name.clone(), value))
    };
    if pass.only_user(node.inputs[0]) == Some(value) && old.inputs.iter().any(is_next) {
        return Ok(None);
    }
    let (inputs, shape, builder) = (pass.inputs(value)?, &node.shape, &mut pass.builder);
    let (rank, length) = (shape.len(), old[node.inputs[2]].shape[axis]);
    let with_coordinate = |coordinate: Index| {
        let mut coordinates = Index::axes(shape);
        coordinates[axis] = coordinate;
        coordinates
    };
    // Picking each start from those that there are fails for any other.
    let (valid, starts) = (builder.iota(shape[axis] - length + 1)?, inputs[1]);
    let mut across = shape.clone();
    across[axis] = 1;
    let starts = builder.view(starts, &across, Index::axes(&across))?;
    let starts = builder.take(valid, 0, starts)?;
    let positions = builder.iota(shape[axis])?;
    let positions = builder.view(positions, shape, vec![Index::var(axis, shape[axis])])?;
    let offsets = builder.map(ScalarOp::Sub, &[positions, starts])?;
    let nearest = builder.map_scalar(ScalarOp::Max, offsets, 0)?;
    let nearest = builder.map_scalar(ScalarOp::Min, nearest, length as i64 - 1)?;
    let updates =
        builder.gather(inputs[2], shape, with_coordinate(Index::var(rank, length)), &[(nearest, length)])?;
    let is_updated = builder.map(ScalarOp::Equal, &[offsets, nearest])?;
    builder.map(ScalarOp::Select, &[is_updated, updates, inputs[0]]).map(Some)
}

/// Both operands of a matmul are masked beyond a live K, since zero times a stale NaN is not zero. A state holds only
/// zeros and what was once live, so the other operand's mask will do, and the cache need not be copied.
pub fn unmask_caches(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    let (old, node) = (pass.old, &pass.old[value]);
    let (Op::MatMul, &[weights, values]) = (&node.op, &node.inputs[..]) else { return Ok(None) };
    let Some((own, other)) = zero_mask(old, values).zip(zero_mask(old, weights)) else { return Ok(None) };
    let is_copy = |at: &Value| matches!(old[*at].op, Op::View { fill: None, .. } | Op::Map(ScalarOp::Cast));
    let cache = std::iter::successors(Some(own.source), |at| is_copy(at).then(|| old[*at].inputs[0])).last();
    if own.live.extent != other.live.extent
        || !cache.is_some_and(|cache| matches!(old[cache].op, Op::Update(_)))
    {
        return Ok(None);
    }
    let (weights, mut unmasked) = (pass.copy(weights)?, pass.copy(own.source)?);
    if matches!(old[values].op, Op::View { .. }) {
        unmasked = pass.builder.copy(&old[values], &[unmasked])?;
    }
    pass.stand_for(&[value]);
    pass.builder.copy(node, &[weights, unmasked]).map(Some)
}

/// The mask of zeros that `operand` is, or is a view of.
fn zero_mask(graph: &Graph, operand: Value) -> Option<Mask> {
    let is_view = matches!(graph[operand].op, Op::View { fill: None, .. });
    graph
        .as_mask(if is_view { graph[operand].inputs[0] } else { operand })
        .filter(|mask| mask.fill.to_f64() == 0.0)
}
