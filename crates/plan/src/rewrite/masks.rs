//! Finds which keys attention's masks leave to each query, so that a kernel can skip the other tiles.
//!
//! No kind of mask is recognized as such. The ranges are reductions of the model's own mask, so they are right for
//! causal, window and padding masks however an exporter spelled them. For a constant mask the setup computes them;
//! for any other one small kernel does, which all layers share.

use super::{Pass, uncast, viewed_in_order};
use anyhow::Result;
use itertools::Itertools;
use std::collections::BTreeSet;
use truexec_ir::{Builder, Graph, Index, KeyRanges, Op, ReduceOp, ScalarOp, Value};
use truexec_tensor::DType;

/// A score this low has a weight of exactly zero beside any that FP16 can hold. The least FP16 is below it.
const MASKED: f64 = -6e4;
/// With fewer keys there is hardly a whole tile to skip.
const MIN_KEYS: usize = 129;
/// A mask that a request brings must serve this many heads or rows, or finding its ranges costs too much.
const MIN_SHARING: usize = 4;

enum Mask {
    Added(Value),
    /// Keys are replaced by a very low score where the condition has the value `when`.
    Selected {
        condition: Value,
        when: bool,
    },
}

/// The ranges of the masks that are the last steps to `scores`. `inside` has the nodes since the first matmul.
pub fn key_ranges(pass: &mut Pass, scores: Value, inside: &BTreeSet<Value>) -> Result<Option<KeyRanges>> {
    match of_last_masks(pass, scores, inside, usize::MAX)? {
        // Whatever bias each head has, the last mask of a decoder's scores is the length of its cache.
        None if pass.options.is_decoder => of_last_masks(pass, scores, inside, 1),
        ranges => Ok(ranges),
    }
}

fn of_last_masks(
    pass: &mut Pass,
    scores: Value,
    inside: &BTreeSet<Value>,
    count: usize,
) -> Result<Option<KeyRanges>> {
    let old = pass.old;
    let (mut unmasked, mut masks) = (scores, Vec::new());
    while let Some((before, mask)) = last_step(old, unmasked, inside).filter(|_| masks.len() < count) {
        masks.extend(mask);
        unmasked = before;
    }
    if masks.is_empty() || old[scores].shape[old[scores].shape.len() - 1] < MIN_KEYS {
        return Ok(None);
    }
    let verdicts: Vec<_> = masks.into_iter().map(|mask| judge(pass, mask)).try_collect()?;
    let (unmasked, builder) = (pass.copy(unmasked)?, &mut pass.builder);
    let Verdict { mut is_masked, mut is_untouched } = verdicts[0];
    let shape = builder.shape(is_masked).to_vec();
    for verdict in &verdicts[1..] {
        let others =
            [builder.reshape(verdict.is_masked, &shape)?, builder.reshape(verdict.is_untouched, &shape)?];
        is_masked = builder.map(ScalarOp::Or, &[is_masked, others[0]])?;
        is_untouched = builder.map(ScalarOp::And, &[is_untouched, others[1]])?;
    }

    // Heads and rows that share a mask share its ranges.
    let last = shape.len() - 1;
    let varies = |axis| {
        axis == last || [is_masked, is_untouched].iter().any(|&flags| builder.varies_along(flags, axis))
    };
    let distinct = (0..=last).map(|axis| if varies(axis) { shape[axis] } else { 1 }).collect_vec();
    let is_shared = MIN_SHARING * distinct.iter().product::<usize>() <= old[scores].elements();
    if !is_shared && !builder.graph()[is_masked].is_constant {
        return Ok(None);
    }
    let [is_masked, is_untouched] =
        [is_masked, is_untouched].map(|flags| builder.view(flags, &distinct, Index::axes(&distinct)));
    let bounds = bounds(builder, Verdict { is_masked: is_masked?, is_untouched: is_untouched? })?;
    let bounds = builder.broadcast(bounds, &[&shape[..last], &[KeyRanges::BOUNDS]].concat())?;
    Ok(Some(KeyRanges { unmasked, bounds }))
}

/// What `scores` were before their last step, if that is a mask, a cast or a regrouping of the heads.
fn last_step(old: &Graph, scores: Value, inside: &BTreeSet<Value>) -> Option<(Value, Option<Mask>)> {
    let node = &old[scores];
    let is_masking = |fill: Value| old.uniform_value(fill).is_some_and(|fill| fill.to_f64() <= MASKED);
    let is_score = |value: Value| inside.contains(&value);
    let (before, mask) = match (&node.op, &node.inputs[..]) {
        (Op::Map(ScalarOp::Add), &[a, b]) if is_score(a) => (a, Mask::Added(b)),
        (Op::Map(ScalarOp::Add), &[a, b]) => (b, Mask::Added(a)),
        (Op::Map(ScalarOp::Select), &[condition, x, fill]) if is_masking(fill) => {
            (x, Mask::Selected { condition, when: false })
        }
        (Op::Map(ScalarOp::Select), &[condition, fill, x]) if is_masking(fill) => {
            (x, Mask::Selected { condition, when: true })
        }
        // A floor against overflow changes only scores that are masked in any case.
        (Op::Map(ScalarOp::Max), &[x, floor])
            if old.uniform_value(floor)?.to_f64() <= f64::from(f32::MIN) =>
        {
            return Some((x, None));
        }
        _ => {
            let source = viewed_in_order(old, scores, &node.shape).unwrap_or_else(|| uncast(old, scores));
            return (source != scores).then_some((source, None));
        }
    };
    let (Mask::Added(operand) | Mask::Selected { condition: operand, .. }) = mask;
    (is_score(before) && !is_score(operand)).then_some((before, Some(mask)))
}

/// For each score, whether a mask rules it out, and whether the mask leaves it as it is. A bias does neither.
#[derive(Clone, Copy)]
struct Verdict {
    is_masked: Value,
    is_untouched: Value,
}

fn judge(pass: &mut Pass, mask: Mask) -> Result<Verdict> {
    Ok(match mask {
        Mask::Added(bias) => {
            let (bias, builder) = (pass.copy(bias)?, &mut pass.builder);
            let is_masked = builder.map_scalar(ScalarOp::LessEqual, bias, MASKED)?;
            Verdict { is_masked, is_untouched: builder.map_scalar(ScalarOp::Equal, bias, 0.0)? }
        }
        Mask::Selected { condition, when } => {
            let holds = pass.copy(condition)?;
            let fails = pass.builder.map(ScalarOp::Not, &[holds])?;
            if when {
                Verdict { is_masked: holds, is_untouched: fails }
            } else {
                Verdict { is_masked: fails, is_untouched: holds }
            }
        }
    })
}

/// [`KeyRanges::bounds`] for each row.
fn bounds(builder: &mut Builder, Verdict { is_masked, is_untouched }: Verdict) -> Result<Value> {
    use ScalarOp::{Add, Equal, Less, Or, Select};
    let last = builder.shape(is_masked).len() - 1;
    let count = builder.shape(is_masked)[last];
    let keys = builder.iota(count)?;
    let keys = builder.cast(keys, DType::I32)?;
    let ends = builder.map_scalar(Add, keys, 1)?;
    let (zero, count) = (builder.scalar(DType::I32, 0), builder.scalar(DType::I32, count as i64));
    let extreme = |builder: &mut Builder, op, choice: [Value; 3]| {
        let chosen = builder.map(Select, &choice)?;
        builder.reduce(op, chosen, &[last], true)
    };

    let first = extreme(builder, ReduceOp::Min, [is_masked, count, keys])?;
    let end = extreme(builder, ReduceOp::Max, [is_masked, zero, ends])?;
    // A finite mask over a whole row still gives a softmax, over all of its keys.
    let is_empty = builder.map(Equal, &[end, zero])?;
    let (first, end) =
        (builder.map(Select, &[is_empty, zero, first])?, builder.map(Select, &[is_empty, count, end])?);

    let first_untouched = extreme(builder, ReduceOp::Min, [is_untouched, keys, count])?;
    let is_before = builder.map(Less, &[keys, first_untouched])?;
    let goes_on = builder.map(Or, &[is_before, is_untouched])?;
    let end_untouched = extreme(builder, ReduceOp::Min, [goes_on, count, keys])?;
    builder.concat(&[first, end, first_untouched, end_untouched], last)
}
