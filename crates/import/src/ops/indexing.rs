//! Operators that read or write elements by index. An index out of range is an error on every device.

use super::arithmetic::floored_remainder;
use super::selection::true_positions;
use super::{Operator, many, one};
use crate::call::{Call, axis, missing, size};
use crate::expr::Expr;
use crate::live::{Size, bounds, to_sizes};
use anyhow::{Context, Result, ensure};
use itertools::{Itertools, izip};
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
    many("TopK", top_k).note("any K, also one that depends on data"),
];

fn gather(op: Call) -> Result<Expr> {
    let [data, indices] = op.inputs()?;
    let axis = op.axis(0, data.rank())?;
    let size = i128::from(data.size(axis)?.range().min);
    // Evenly spaced indices, such as those of position embeddings, are a slice.
    let stored = indices.stored().filter(|stored| stored.len() > 1 && stored.dtype().is_integer());
    let positions =
        stored.iter().flat_map(|stored| stored.scalars()).map(|index| index.to_int()).collect_vec();
    if let Ok(step) = positions.iter().tuple_windows().map(|(a, b)| b - a).all_equal_value()
        && positions.iter().all(|position| (0..size).contains(position))
    {
        let shape = [&data.sizes()[..axis], &indices.sizes(), &data.sizes()[axis + 1..]].concat();
        return data.strided(axis, positions[0] as usize, positions.len(), step as i64)?.reshape(&shape);
    }
    data.take(axis, indices)
}

/// The coordinates that the last axis of `indices` lists, as tensors without that axis.
fn coordinates(indices: Expr, max_count: usize) -> Result<Vec<Expr>> {
    let last = indices.sizes_of_at_least(1)?.len() - 1;
    let count = indices.length(last)?;
    ensure!(
        count <= max_count,
        "its indices have {count} coordinates, but the data has {max_count} axes to index"
    );
    (0..count).map(|k| indices.at(last, k)).collect()
}

fn gather_nd(op: Call) -> Result<Expr> {
    let ([data, indices], batch_rank) = (op.inputs()?, size(op.int("batch_dims").unwrap_or(0))?);
    let (from, mut picked) =
        (data.sizes_of_at_least(batch_rank)?, indices.sizes_of_at_least(batch_rank + 1)?);
    let coordinates = coordinates(indices, from.len() - batch_rank)?;
    picked.pop();
    let slice = &from[batch_rank + coordinates.len()..];
    let spread = [&picked[..], &vec![1.into(); slice.len()]].concat();
    let subscripts =
        coordinates.iter().enumerate().map(|(k, index)| Ok((batch_rank + k, index.reshape(&spread)?)));
    let subscripts = subscripts.collect::<Result<Vec<_>>>()?;
    let data = (0..batch_rank).try_fold(data, |data, axis| data.fitted(axis, picked[axis]))?;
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
    let (steps, lengths) = (x.positions(time)?, lengths.along(batch, x.rank())?.cast(DType::I64));
    x.take_along(time, (lengths - steps - 1.0).when(steps.lt(lengths), steps))
}

/// Scatters as the attribute `reduction` says, by a function that takes the data, the updates and a way to
/// combine them.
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
            let ones = |x: Expr<'a>| wide(x).number(1).broadcast(&x.sizes());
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
    let sizes = data.sizes_of_at_least(coordinates.len())?;
    let (indexed, slice) = sizes.split_at(coordinates.len());
    let picked = coordinates.first().context("its indices have no coordinates")?.sizes();
    let wanted = [&picked, slice].concat();
    let updates =
        izip!(0..updates.rank(), &wanted).try_fold(updates, |x, (axis, &size)| x.fitted(axis, size))?;
    ensure!(
        updates.sizes() == wanted,
        "the updates must be {}, but they are {}",
        Dims(&bounds(&wanted)),
        Dims(&updates.bounds())
    );
    let (height, width) =
        (bounds(indexed).iter().product::<usize>(), bounds(slice).iter().product::<usize>());
    let mut rows = op.scalar(DType::I64, 0);
    for (coordinate, &size, stride) in izip!(coordinates, indexed, row_major_strides(&bounds(indexed))) {
        // The scatter itself checks a subscript only against all of the rows.
        let checked = if size == height && coordinates.len() == 1 {
            coordinate.cast(DType::I64)
        } else {
            coordinate.resolved(size)?
        };
        rows = rows + checked * stride as f64;
    }
    let whole_rows = updates
        .with_sizes(&[picked, to_sizes(&bounds(slice))].concat())?
        .reshape(&[rows.count(), width.into()])?;
    let matrix = data.at_bound().reshape(&[height, width])?;
    matrix.scatter(combine, rows.flattened()?, whole_rows)?.reshape(&data.bounds())?.with_sizes(&sizes)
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
    let sizes = indices.sizes();
    ensure!(sizes.len() == data.rank(), "the indices and the data differ in rank");
    // Indices that are only repeated over the last axes, as PyTorch expands them, move whole rows.
    let is_whole =
        |k: usize| k > axis && !indices.varies_along(k) && sizes[k] == data.sizes()[k] && sizes[k] != 0;
    let indexed = (0..sizes.len()).rfind(|&k| !is_whole(k)).map_or(0, |last| last + 1);
    let indices = (indexed..sizes.len()).try_fold(indices, |indices, _| {
        indices.window(indexed, 0.into(), 1.into(), 1)?.without_axes(&[indexed])
    })?;
    let coordinate = |k| if k == axis { Ok(indices) } else { indices.positions(k) };
    scatter(op, data, &(0..indexed).map(coordinate).collect::<Result<Vec<_>>>()?, updates, combine)
}

fn scatter_nd(op: Call) -> Result<Expr> {
    if let Some(filled) = masked_fill(op) {
        return Ok(filled);
    }
    let coordinates = coordinates(op.input(1)?, op.input(0)?.rank())?;
    with_reduction(op, |data, updates, combine| scatter(op, data, &coordinates, updates, combine))
}

/// PyTorch spells `x[mask] = number` as a scatter at the places that `NonZero` finds, where a select will do.
fn masked_fill(op: Call) -> Option<Expr> {
    let [data, places, updates] = op.inputs().ok()?;
    let mask = op.session.live.borrow().masks.get(&places.at_bound().value()).cloned();
    let mask = op.tensor_of(&mask?).ok()?;
    let is_uniform =
        (0..updates.rank()).all(|axis| !updates.varies_along(axis)) && !updates.bounds().contains(&0);
    let replaces = op.text("reduction").is_none_or(|reduction| reduction == "none");
    let is_all = places.sizes_of().ok()? == [true_positions(op, mask).ok()?.count(), mask.rank().into()];
    (is_uniform && replaces && is_all && data.sizes().starts_with(&mask.sizes())).then_some(())?;
    let number = updates.at_bound().flattened().ok()?.at(0, 0).ok()?;
    let spread = [mask.sizes(), vec![1.into(); data.rank() - mask.rank()]].concat();
    Some(data.unless(mask.reshape(&spread).ok()?, number))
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
    let count = op.optional(1)?.map(Expr::to_size).transpose()?.or(op.int("k").map(Size::Fixed));
    let (count, axis) = (count.with_context(|| missing("K"))?, op.axis(-1, x.rank())?);
    ensure!(count.range().max >= 0, "K is negative");
    Size::Fixed(0).assume_at_most(count)?;
    let order = x.sort_order(axis, count, op.flag("largest", true))?;
    Ok(vec![x.take_along(axis, order)?, order])
}
