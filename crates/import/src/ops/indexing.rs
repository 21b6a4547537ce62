//! Operators that read or write elements by index. An index out of range is an error on every device.

use super::arithmetic::floored_remainder;
use super::{Operator, many, one};
use crate::call::{Call, axis, missing, size};
use crate::expr::Expr;
use crate::session::{Item, Step};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use truexec_ir::{ReduceOp, row_major_strides};
use truexec_tensor::{DType, Dims};

pub const OPERATORS: &[Operator] = &[
    one("Gather", gather),
    one("GatherElements", |op| op.input(0)?.take_along(op.axis(0, op.input(0)?.rank())?, op.input(1)?)),
    one("GatherND", gather_nd),
    one("OneHot", one_hot),
    one("ReverseSequence", reverse_sequence),
    one("Scatter", scatter_elements),
    one("ScatterElements", scatter_elements),
    one("ScatterND", scatter_nd),
    one("TensorScatter", tensor_scatter),
    many("TopK", top_k).note("any K; one that depends on data runs in the CPU segment"),
];

fn gather(op: Call) -> Result<Expr> {
    let [data, indices] = op.inputs()?;
    let axis = op.axis(0, data.rank())?;
    let size = data.shape()[axis] as i128;
    // Evenly spaced indices, such as those of position embeddings, are a slice.
    let stored = indices.stored().filter(|stored| stored.len() > 1 && stored.dtype().is_integer());
    let positions =
        stored.iter().flat_map(|stored| stored.scalars()).map(|index| index.to_int()).collect_vec();
    if let Ok(step) = positions.iter().tuple_windows().map(|(a, b)| b - a).all_equal_value()
        && positions.iter().all(|position| (0..size).contains(position))
    {
        let shape = [&data.shape()[..axis], &indices.shape(), &data.shape()[axis + 1..]].concat();
        return data.strided(axis, positions[0] as usize, positions.len(), step as i64)?.reshape(&shape);
    }
    data.take(axis, indices)
}

/// The coordinates that the last axis of `indices` lists, as tensors without that axis.
fn coordinates(indices: Expr, max_count: usize) -> Result<Vec<Expr>> {
    let last = indices.shape_of_at_least(1)?.len() - 1;
    let count = indices.shape()[last];
    ensure!(
        count <= max_count,
        "its indices have {count} coordinates, but the data has {max_count} axes to index"
    );
    (0..count).map(|k| indices.at(last, k)).collect()
}

fn gather_nd(op: Call) -> Result<Expr> {
    let ([data, indices], batch_rank) = (op.inputs()?, size(op.int("batch_dims").unwrap_or(0))?);
    let (from, mut picked) =
        (data.shape_of_at_least(batch_rank)?, indices.shape_of_at_least(batch_rank + 1)?);
    let coordinates = coordinates(indices, from.len() - batch_rank)?;
    picked.pop();
    let slice = &from[batch_rank + coordinates.len()..];
    let spread = [&picked[..], &vec![1; slice.len()]].concat();
    let subscripts =
        coordinates.iter().enumerate().map(|(k, index)| Ok((batch_rank + k, index.reshape(&spread)?)));
    let subscripts = subscripts.collect::<Result<Vec<_>>>()?;
    data.gather(&[&picked, slice].concat(), &subscripts, |at| {
        [&at[..batch_rank], &at[picked.len()..]].concat()
    })
}

fn one_hot(op: Call) -> Result<Expr> {
    let [indices, depth, values] = op.inputs()?;
    let (depth, rank) = (size(depth.int()?)?, indices.rank() + 1);
    let axis = op.axis(-1, rank)?;
    let indices = indices.cast(DType::I64).unsqueeze(axis)?;
    let indices =
        if op.opset() < 11 { indices } else { (indices + depth as f64).when(indices.lt(0.0), indices) };
    let values = values.reshape(&[2])?;
    Ok(values.at(0, 1)?.when(indices.equals(op.iota(depth)?.along(axis, rank)?), values.at(0, 0)?))
}

fn reverse_sequence(op: Call) -> Result<Expr> {
    let [x, lengths] = op.inputs()?;
    let time = axis(op.int("time_axis").unwrap_or(0), x.rank())?;
    let batch = axis(op.int("batch_axis").unwrap_or(1), x.rank())?;
    let (steps, lengths) =
        (op.positions(&x.shape(), time)?, lengths.along(batch, x.rank())?.cast(DType::I64));
    x.take_along(time, (lengths - steps - 1.0).when(steps.lt(lengths), steps))
}

/// Scatters as the attribute `reduction` says, by a function that takes the data, the updates and a way to combine them.
fn with_reduction<'a>(
    op: Call<'a>,
    write: impl Fn(Expr<'a>, Expr<'a>, Option<ReduceOp>) -> Result<Expr<'a>>,
) -> Result<Expr<'a>> {
    let (data, updates) = (op.input(0)?, op.input(2)?);
    let combine = match op.choice("reduction", &["none", "add", "mul", "max", "min", "mean"])? {
        "none" => None,
        "add" => Some(ReduceOp::Sum),
        "mul" => Some(ReduceOp::Product),
        "max" => Some(ReduceOp::Max),
        "min" => Some(ReduceOp::Min),
        _ => {
            let wide = |x: Expr<'a>| if x.dtype().is_float() { x.widened() } else { x.cast(DType::I64) };
            let ones = |x: Expr<'a>| wide(x).number(1).broadcast(&x.shape());
            let total = write(wide(data), wide(updates), Some(ReduceOp::Sum))?;
            let count = write(ones(data)?, ones(updates)?, Some(ReduceOp::Sum))?;
            let whole = if data.dtype().is_float() { total } else { total - floored_remainder(total, count) };
            return Ok((whole / count).cast(data.dtype()));
        }
    };
    write(data, updates, combine)
}

/// Writes `updates` at `coordinates`, which are on the leading axes of `data` and have one shape.
pub fn scatter<'a>(
    op: Call<'a>,
    data: Expr<'a>,
    coordinates: &[Expr<'a>],
    updates: Expr<'a>,
    combine: Option<ReduceOp>,
) -> Result<Expr<'a>> {
    let shape = data.shape_of_at_least(coordinates.len())?;
    let (indexed, slice) = shape.split_at(coordinates.len());
    let picked = coordinates.first().context("its indices have no coordinates")?.shape();
    let wanted = [&picked, slice].concat();
    ensure!(
        updates.shape() == wanted,
        "the updates must be {}, but they are {}",
        Dims(&wanted),
        Dims(&updates.shape())
    );
    let mut rows = op.scalar(DType::I64, 0);
    for ((coordinate, &size), stride) in coordinates.iter().zip(indexed).zip(row_major_strides(indexed)) {
        // Looking a coordinate up checks it against its own axis, and resolves a negative one.
        let checked = if coordinates.len() == 1 {
            coordinate.cast(DType::I64)
        } else {
            op.iota(size)?.take(0, *coordinate)?
        };
        rows = rows + checked * stride as f64;
    }
    let (count, width) = (picked.iter().product(), slice.iter().product());
    let matrix = data.reshape(&[indexed.iter().product(), width])?;
    matrix.scatter(combine, rows.flattened()?, updates.reshape(&[count, width])?)?.reshape(&shape)
}

fn scatter_elements(op: Call) -> Result<Expr> {
    let (axis, indices) = (op.axis(0, op.input(0)?.rank())?, op.input(1)?);
    with_reduction(op, |data, updates, combine| scatter_along(op, data, axis, indices, updates, combine))
}

fn scatter_along<'a>(
    op: Call<'a>,
    data: Expr<'a>,
    axis: usize,
    indices: Expr<'a>,
    updates: Expr<'a>,
    combine: Option<ReduceOp>,
) -> Result<Expr<'a>> {
    let shape = indices.shape();
    ensure!(shape.len() == data.rank(), "the indices and the data differ in rank");
    let coordinate = |k| if k == axis { Ok(indices) } else { op.positions(&shape, k) };
    scatter(op, data, &(0..shape.len()).map(coordinate).collect::<Result<Vec<_>>>()?, updates, combine)
}

fn scatter_nd(op: Call) -> Result<Expr> {
    if let Some(filled) = masked_fill(op) {
        return Ok(filled);
    }
    let coordinates = coordinates(op.input(1)?, op.input(0)?.rank())?;
    with_reduction(op, |data, updates, combine| scatter(op, data, &coordinates, updates, combine))
}

/// PyTorch spells `x[mask] = number` with `NonZero`, which would put all that follows in the CPU segment.
fn masked_fill(op: Call) -> Option<Expr> {
    let steps = op.session.steps.borrow();
    let maker = |item: &Item, operators: &[&str]| {
        let Item::Later { step, .. } = item else { return None };
        let Step { node, reads, .. } = steps.get(*step)?;
        let is_plain = node.ints("perm").is_none_or(|order| order == [1, 0]);
        (is_plain && operators.iter().any(|name| node.is(name))).then_some(reads.first()?.1.clone())
    };
    let mask = op.tensor_of(&maker(&maker(&op.item(1), &["Transpose"])?, &["NonZero"])?).ok()?;
    let sources =
        std::iter::successors(Some(op.item(2)), |item| maker(item, &["Expand", "Reshape", "Slice"]));
    let (data, number) = (op.input(0).ok()?, op.tensor_of(&sources.last()?).ok()?.only().ok()?);
    let replaces = op.text("reduction").is_none_or(|reduction| reduction == "none");
    (replaces && data.shape().starts_with(&mask.shape())).then_some(())?;
    let spread = [mask.shape(), vec![1; data.rank() - mask.rank()]].concat();
    Some(data.unless(mask.cast(DType::Bool).reshape(&spread).ok()?, number))
}

fn tensor_scatter(op: Call) -> Result<Expr> {
    let [cache, update] = op.inputs()?;
    let (axis, shape) = (op.axis(-2, cache.rank())?, update.shape_of_at_least(cache.rank())?);
    let starts = op.optional(2)?.map(|starts| starts.along(0, shape.len())).transpose()?;
    if op.choice("mode", &["linear", "circular"])? == "linear" {
        return cache.update(axis, starts.unwrap_or(op.scalar(DType::I64, 0)), update);
    }
    let places = op.positions(&shape, axis)?.plus(starts);
    let places = floored_remainder(places, places.number(cache.shape()[axis] as i64));
    scatter_along(op, cache, axis, places, update, None)
}

fn top_k(op: Call) -> Result<Vec<Expr>> {
    // A sorted result is right either way.
    op.ignore(&["sorted"]);
    let x = op.input(0)?;
    let count =
        size(op.optional(1)?.map(Expr::int).transpose()?.or(op.int("k")).with_context(|| missing("K"))?)?;
    let axis = op.axis(-1, x.rank())?;
    let order = x.sort_order(axis, count, op.flag("largest", true))?;
    Ok(vec![x.take_along(axis, order)?, order])
}
