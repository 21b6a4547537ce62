//! Operators that make constants or only rearrange elements. Nearly all become views.

use super::arithmetic::floored_remainder;
use super::{Operator, items, many, one};
use crate::call::{Call, axes, axis, missing, size, sizes};
use crate::expr::Expr;
use crate::known::Deferred;
use crate::limits::{MAX_AXES, MAX_SIZE};
use crate::live::{Size, bounds};
use crate::session::Item;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use truexec_ir::Index;
use truexec_onnx::Attribute;
use truexec_tensor::{DType, Dims, Scalar};

pub const OPERATORS: &[Operator] = &[
    one("CenterCropPad", center_crop_pad),
    one("Concat", concat),
    items("Constant", constant),
    one("ConstantOfShape", constant_of_shape),
    one("DepthToSpace", depth_to_space).batched(&[0]),
    one("Expand", expand),
    one("EyeLike", eye_like),
    one("Flatten", flatten),
    items("Identity", |op| Ok(vec![op.item(0)])),
    one("Pad", pad),
    one("Range", range),
    one("Reshape", reshape),
    one("Shape", shape),
    one("Size", |op| Expr::of_sizes(op.session, &[op.input(0)?.count()])?.only()),
    one("Slice", slice),
    one("SpaceToDepth", space_to_depth).batched(&[0]),
    many("Split", split),
    one("Squeeze", squeeze),
    one("Tile", tile),
    one("Transpose", transpose),
    one("Trilu", triangle),
    one("Unsqueeze", unsqueeze),
];

/// The elements of a tensor that has one for each axis of another.
fn per_axis(list: Expr) -> Result<Vec<Size>> {
    ensure!(list.elements() <= MAX_AXES, "it asks for {} axes, and the limit is {MAX_AXES}", list.elements());
    list.to_sizes()
}

/// A tensor that lists the sizes of another.
fn listed_shape(list: Expr) -> Result<Vec<Size>> {
    per_axis(list)?.into_iter().map(Size::as_extent).collect()
}

/// The given axes, or else the first `count`. There must be `count`.
pub fn axes_or_first(given: Option<Vec<i64>>, count: usize, rank: usize) -> Result<Vec<usize>> {
    let axes = axes(&given.unwrap_or_else(|| (0..count.min(rank) as i64).collect()), rank)?;
    ensure!(axes.len() == count, "it has {count} values for {} axes", axes.len());
    Ok(axes)
}

fn center_crop_pad(op: Call) -> Result<Expr> {
    let (mut x, wanted) = (op.input(0)?, sizes(&op.input(1)?.ints()?)?);
    for (axis, size) in axes_or_first(op.ints("axes"), wanted.len(), x.rank())?.into_iter().zip(wanted) {
        let start = (x.shape()[axis] as i64 - size as i64) / 2;
        x = x.remap(axis, size, 0, |position| position + start)?;
    }
    Ok(x)
}

fn concat(op: Call) -> Result<Expr> {
    let mut parts = op.all_inputs()?;
    // PyTorch lets an empty vector stand beside tensors of any shape.
    if parts.iter().any(|part| part.rank() > 1) {
        parts.retain(|part| part.bounds() != [0]);
    }
    Expr::concat(&parts, axis(op.int("axis").with_context(|| missing("axis"))?, parts[0].rank())?)
}

fn constant(op: Call) -> Result<Vec<Item>> {
    op.ignore(&["sparse_value", "value_int", "value_ints", "value_float", "value_floats"]);
    let item = match op.attribute("value") {
        Some(Attribute::ForeignTensor(packed)) => Some(op.session.foreign_constant(packed)),
        _ => op.node.constant_value().map(|tensor| op.constant(tensor).into()),
    };
    let item = item.filter(|item| item.tensor().is_some());
    Ok(vec![item.context("its value is not a tensor of a supported type")?])
}

fn constant_of_shape(op: Call) -> Result<Expr> {
    let value = match op.attribute("value") {
        None => op.scalar(DType::F32, 0),
        Some(Attribute::Tensor(value)) => op.constant(value.clone()).only()?,
        Some(_) => bail!("its value is not a tensor of a supported type"),
    };
    value.broadcast(&listed_shape(op.input(0)?)?)
}

fn depth_to_space(op: Call) -> Result<Expr> {
    let (x, block) = (op.input(0)?, op.count("blocksize", None)?);
    let [batch, depth, height, width] = x.dims()?;
    let channels = depth / (block * block);
    let blocks = match op.choice("mode", &["DCR", "CRD"])? {
        "DCR" => x.reshape(&[batch, block, block, channels, height, width])?.move_axis(3, 1)?,
        _ => x.reshape(&[batch, channels, block, block, height, width])?,
    };
    blocks.transpose(&[0, 1, 4, 2, 5, 3])?.reshape(&[batch, channels, height * block, width * block])
}

fn space_to_depth(op: Call) -> Result<Expr> {
    let (x, block) = (op.input(0)?, op.count("blocksize", None)?);
    let [batch, channels, height, width] = x.dims()?;
    let order =
        if op.choice("mode", &["DCR", "CRD"])? == "DCR" { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    let (height, width) = (height / block, width / block);
    let blocks = x.reshape(&[batch, channels, height, block, width, block])?;
    blocks.transpose(&order)?.reshape(&[batch, channels * block * block, height, width])
}

fn expand(op: Call) -> Result<Expr> {
    let x = op.input(0)?;
    x.broadcast(&Expr::common_sizes(&[x.sizes(), listed_shape(op.input(1)?)?])?)
}

/// For each element of a matrix, how far it lies above the main diagonal.
fn diagonals<'a>(op: Call<'a>, shape: [Size<'a>; 2]) -> Result<Expr<'a>> {
    Ok(op.positions(&shape, 1)? - op.positions(&shape, 0)?)
}

fn eye_like(op: Call) -> Result<Expr> {
    let (x, diagonal) = (op.input(0)?, op.scalar(DType::I64, op.int("k").unwrap_or(0)));
    Ok(diagonals(op, x.sizes_of()?)?.equals(diagonal).cast(op.dtype("dtype")?.unwrap_or(x.dtype())))
}

fn triangle(op: Call) -> Result<Expr> {
    let x = op.input(0)?;
    let shape = x.sizes_of_at_least(2)?;
    let heights = diagonals(op, [shape[shape.len() - 2], shape[shape.len() - 1]])?;
    let edge = op.optional(1)?.unwrap_or(heights.number(0)).only()?;
    Ok(x.when(if op.flag("upper", true) { heights.ge(edge) } else { heights.le(edge) }, 0.0))
}

fn flatten(op: Call) -> Result<Expr> {
    let x = op.input(0)?;
    let (shape, cut) = (x.sizes(), op.int("axis").unwrap_or(1));
    let (rows, columns) =
        shape.split_at(if cut == shape.len() as i64 { shape.len() } else { axis(cut, shape.len())? });
    x.reshape(&[rows, columns].map(|sizes| sizes.iter().copied().product::<Size>()))
}

fn pad(op: Call) -> Result<Expr> {
    let (mut x, mode) = (op.input(0)?, op.choice("mode", &["constant", "reflect", "edge", "wrap"])?);
    let pads = op.sizes_or_input("pads", 1)?.with_context(|| missing("pads"))?;
    let is_valid = |pad: &Size| pad.fixed().is_none_or(|pad| pad.unsigned_abs() <= MAX_SIZE as u64);
    ensure!(pads.len() % 2 == 0 && pads.iter().all(is_valid), "the pads {pads:?} are not valid");
    let given = op.optional(2)?.filter(|value| value.elements() > 0).map(Expr::only).transpose()?;
    let value = given.unwrap_or(x.number(op.float("value").unwrap_or(0.0)));
    let padded_axes = axes_or_first(op.optional(3)?.map(Expr::ints).transpose()?, pads.len() / 2, x.rank())?;

    // Negative pads crop first, and what is left is then repeated or mirrored.
    let mut before = vec![0; x.rank()];
    let mut shape = x.sizes();
    for (k, &axis) in padded_axes.iter().enumerate() {
        let [first, last] = [pads[k], pads[k + padded_axes.len()]];
        let (Size::Fixed(first), Size::Fixed(last), Size::Fixed(own)) = (first, last, shape[axis]) else {
            x = pad_live_axis(op, x, axis, [first, last], mode, value)?;
            shape[axis] = x.size(axis)?;
            continue;
        };
        before[axis] = first;
        shape[axis] = size(own + first + last)?.into();
        if mode != "constant" {
            let kept = size(own + first.min(0) + last.min(0))?;
            ensure!(kept > 0 || shape[axis] == 0, "there is nothing on axis {axis} to pad with");
            (x, before[axis]) = (x.slice(axis, -first.min(0) as usize, kept)?, first.max(0));
        }
    }
    let from = x.bounds();
    let shifted =
        |at: Vec<Index>| at.into_iter().zip(&before).map(|(index, &before)| index + -before).collect_vec();
    let brought_in = |(index, &size): (Index, &usize)| match mode {
        _ if index.is_within(size) => index,
        "edge" => index.clamped(size),
        "wrap" => index.modulo(size),
        _ => {
            // Over one period the coordinate rises to the last position, and falls again.
            let phase = index.modulo(2 * size.saturating_sub(1));
            (phase.clamped(size) * 2 - phase).clamped(size)
        }
    };
    match (mode, value.stored()) {
        ("constant", Some(fill)) => x.padded(&shape, fill.get(0), shifted),
        ("constant", None) => {
            let is_inside = op.full(DType::Bool, &x.sizes(), true)?.padded(&shape, false, shifted)?;
            Ok(x.padded(&shape, 0, shifted)?.when(is_inside, value))
        }
        _ => x.view(&shape, |at| shifted(at).into_iter().zip(&from).map(brought_in).collect()),
    }
}

/// Pads one axis, whose size or pads are live.
fn pad_live_axis<'a>(
    op: Call<'a>,
    x: Expr<'a>,
    axis: usize,
    [before, after]: [Size<'a>; 2],
    mode: &str,
    value: Expr<'a>,
) -> Result<Expr<'a>> {
    if before == 0 && after == 0 {
        return Ok(x);
    }
    let own = x.size(axis)?;
    let padded = (own + before + after).as_extent()?;
    let places = op.iota(padded)? - before;
    if mode == "constant" {
        let is_inside = (places.ge(0.0) & places.lt(own)).along(axis, x.rank())?;
        return Ok(x.window(axis, Size::Fixed(0) - before, padded, 1)?.when(is_inside, value));
    }
    Size::Fixed(0).assume_at_most(before.min(after))?;
    let places = match mode {
        "edge" => places.clamp(0.0, own - 1),
        "wrap" => floored_remainder(places, own.scalar(op.session)),
        _ => {
            let phase = places.abs().remainder((own - 1) * 2);
            phase.min(-phase + (own - 1) * 2)
        }
    };
    x.take(axis, places)
}

fn range(op: Call) -> Result<Expr> {
    op.ignore(&["stash_type"]);
    let inputs @ [start, limit, step] = op.inputs()?;
    let dtype = start.dtype();
    let known = |input: Expr| input.only().and(input.setting()).map(|tensor| tensor.get(0));
    let stride = known(step)?;
    ensure!(stride.to_bool(), "its step is zero");
    let (count, start) = match inputs.into_iter().map(known).collect::<Result<Vec<_>>>() {
        Err(error) if error.is::<Deferred>() => {
            let (stride, distance) =
                (step.traced()?[0].range().min, limit.only()?.traced()?[0] - start.only()?.traced()?[0]);
            let ahead = (distance * Size::Fixed(stride.signum())).max(0);
            (ahead.div_ceil(size(stride.saturating_abs())?), start.only()?)
        }
        numbers => {
            let numbers = numbers?;
            let count = match numbers[..] {
                [Scalar::Int(start), Scalar::Int(limit), Scalar::Int(step)] => {
                    (limit - start + step - step.signum()) / step
                }
                _ => ((numbers[1].to_f64() - numbers[0].to_f64()) / stride.to_f64()).ceil() as i128,
            };
            (Size::Fixed(count.clamp(0, i64::MAX.into()) as i64), op.scalar(dtype, numbers[0]))
        }
    };
    let step = op.scalar(dtype, stride).widened();
    Ok((op.iota(count.as_extent()?)?.cast(step.dtype()) * step + start.widened()).cast(dtype))
}

fn reshape(op: Call) -> Result<Expr> {
    let (x, target, allows_zero) = (op.input(0)?, per_axis(op.input(1)?)?, op.flag("allowzero", false));
    let from = x.sizes();
    let mismatch = || format!("cannot reshape {} to {target:?}", Dims(&x.bounds()));
    let resolved = target.iter().enumerate().map(|(axis, &wanted)| match wanted {
        Size::Fixed(0) if !allows_zero => from.get(axis).copied().with_context(mismatch),
        Size::Fixed(-1) => Ok(Size::Fixed(1)),
        Size::Fixed(..0) => bail!(mismatch()),
        Size::Fixed(_) => Ok(wanted),
        Size::Live(..) => wanted.as_extent(),
    });
    let mut shape: Vec<_> = resolved.try_collect()?;
    if let Some(free) =
        target.iter().positions(|&size| size == Size::Fixed(-1)).at_most_one().ok().with_context(mismatch)?
    {
        // An empty tensor still says how large its other axes are.
        let is_empty = bounds(&shape).contains(&0);
        let [mut whole, mut rest] = [from, shape.clone()];
        [&mut whole, &mut rest].into_iter().for_each(|sizes| sizes.retain(|&size| !is_empty || size != 0));
        // A live size that is a sum divides exactly only as a whole.
        rest.retain(|size| {
            whole.iter().position(|own| own == size).map(|found| whole.remove(found)).is_none()
        });
        shape[free] = whole.into_iter().product::<Size>() / rest.into_iter().product::<Size>();
    }
    let total: Size = shape.iter().copied().product();
    ensure!(total == x.count() || total.is_live() || x.is_live(), mismatch());
    x.reshape(&shape)
}

/// A bound of a slice of `size` things, which may count from the end or lie outside.
fn bound<'a>(given: Size<'a>, size: Size<'a>, min: i64, max: Size<'a>) -> Size<'a> {
    (given + size).when(given.lt(0), given).max(Size::Fixed(min)).min(max)
}

fn shape(op: Call) -> Result<Expr> {
    let sizes = op.input(0)?.sizes();
    let [start, end] = [op.int("start").unwrap_or(0), op.int("end").unwrap_or(i64::MAX)]
        .map(|given| bound(Size::Fixed(given), sizes.len().into(), 0, sizes.len().into()).bound());
    match &sizes[start..end.max(start)] {
        listed if listed.iter().any(|size| size.is_live()) => Expr::of_sizes(op.session, listed),
        listed => op.table(DType::I64, &[listed.len()], |k| listed[k].range().max),
    }
}

pub fn slice(op: Call) -> Result<Expr> {
    let mut x = op.input(0)?;
    let starts = op.sizes_or_input("starts", 1)?.with_context(|| missing("starts"))?;
    let ends = op.sizes_or_input("ends", 2)?.with_context(|| missing("ends"))?;
    let sliced = axes_or_first(op.ints_or_input("axes", 3)?, starts.len(), x.rank())?;
    let steps = op.optional(4)?.map(Expr::ints).transpose()?.unwrap_or(vec![1; starts.len()]);
    ensure!(
        ends.len() == starts.len() && steps.len() == starts.len(),
        "its starts, ends and steps differ in number"
    );
    for (axis, start, end, step) in itertools::izip!(sliced, starts, ends, steps) {
        ensure!(step != 0, "its step is zero");
        let size = x.size(axis)?;
        let (last, stride) =
            (size - usize::from(step < 0), (step.unsigned_abs() as usize).min(size.bound().max(1)));
        let (start, end) = (bound(start, size, 0, last), bound(end, size, -i64::from(step < 0), last));
        let count = if step > 0 { end - start } else { start - end }.max(0).div_ceil(stride);
        x = x.window(axis, start, count, step.signum() * stride as i64)?;
    }
    Ok(x)
}

fn split(op: Call) -> Result<Vec<Expr>> {
    let x = op.input(0)?;
    let (axis, count) = (op.axis(0, x.rank())?, op.count("num_outputs", Some(op.node.outputs.len()))?);
    ensure!(count == op.node.outputs.len(), "it has {} outputs for {count} parts", op.node.outputs.len());
    let size = x.size(axis)?;
    let lengths: Vec<_> = match op.sizes_or_input("split", 1)?.filter(|lengths| !lengths.is_empty()) {
        Some(lengths) => lengths.into_iter().map(Size::as_extent).try_collect()?,
        None => {
            let longest = size.div_ceil(count.max(1));
            (0..count).map(|part| (size - longest * part).max(0).min(longest)).collect()
        }
    };
    x.split(axis, &lengths)
}

fn squeeze(op: Call) -> Result<Expr> {
    let x = op.input(0)?;
    let sizes = x.sizes();
    let removed = match op.ints_or_input("axes", 1)?.filter(|given| !given.is_empty()) {
        Some(given) => axes(&given, sizes.len())?,
        None => {
            sizes.iter().filter(|size| size.is_live()).try_for_each(|size| size.equals(1).assume_false())?;
            sizes.iter().positions(|&size| size == 1).collect()
        }
    };
    if let Some(axis) = removed.iter().find(|&&axis| sizes[axis] != 1 && !sizes[axis].is_live()) {
        bail!("axis {axis} of {} cannot be squeezed, since its size is not 1", Dims(&x.bounds()));
    }
    removed.iter().try_fold(x, |x, &axis| x.fitted(axis, 1.into()))?.without_axes(&removed)
}

fn tile(op: Call) -> Result<Expr> {
    let (mut x, repeats) = (op.input(0)?, listed_shape(op.input(1)?)?);
    ensure!(
        repeats.len() == x.rank(),
        "it has {} repeats for the shape {}",
        repeats.len(),
        Dims(&x.bounds())
    );
    for (axis, repeats) in repeats.into_iter().enumerate().filter(|(_, repeats)| *repeats != 1) {
        let (mut apart, mut joined) = (x.sizes(), x.sizes());
        apart.insert(axis, repeats);
        joined[axis] = repeats * joined[axis];
        x = x.unsqueeze(axis)?.broadcast(&apart)?.reshape(&joined)?;
    }
    Ok(x)
}

fn transpose(op: Call) -> Result<Expr> {
    let x = op.input(0)?;
    x.transpose(&op.ints("perm").map_or(Ok((0..x.rank()).rev().collect()), |order| axes(&order, x.rank()))?)
}

fn unsqueeze(op: Call) -> Result<Expr> {
    let (x, given) = (op.input(0)?, op.ints_or_input("axes", 1)?.with_context(|| missing("axes"))?);
    ensure!(given.len() <= MAX_AXES, "it adds {} axes, and the limit is {MAX_AXES}", given.len());
    let mut shape = x.sizes();
    axes(&given, shape.len() + given.len())?
        .into_iter()
        .sorted()
        .for_each(|axis| shape.insert(axis, 1.into()));
    x.reshape(&shape)
}
