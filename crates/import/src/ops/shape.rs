//! Operators that make constants or only rearrange elements. Nearly all become views.

use super::{Operator, items, many, one};
use crate::call::{Call, axes, axis, missing, size, sizes};
use crate::expr::Expr;
use crate::limits::{MAX_AXES, MAX_SIZE};
use crate::session::Item;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use truexec_ir::{Index, broadcast_shapes};
use truexec_onnx::Attribute;
use truexec_tensor::{DType, Dims, Scalar};

pub const OPERATORS: &[Operator] = &[
    one("CenterCropPad", center_crop_pad),
    one("Concat", concat),
    items("Constant", constant),
    one("ConstantOfShape", constant_of_shape),
    one("DepthToSpace", depth_to_space),
    one("Expand", expand),
    one("EyeLike", eye_like),
    one("Flatten", flatten),
    items("Identity", |op| Ok(vec![op.item(0)])),
    one("Pad", pad),
    one("Range", range),
    one("Reshape", reshape),
    one("Shape", shape),
    one("Size", |op| Ok(op.scalar(DType::I64, op.input(0)?.elements() as i64))),
    one("Slice", slice),
    one("SpaceToDepth", space_to_depth),
    many("Split", split),
    one("Squeeze", squeeze),
    one("Tile", tile),
    one("Transpose", transpose),
    one("Trilu", triangle),
    one("Unsqueeze", unsqueeze),
];

/// The elements of a tensor that has one for each axis of another.
fn per_axis(list: Expr) -> Result<Vec<i64>> {
    ensure!(list.elements() <= MAX_AXES, "it asks for {} axes, and the limit is {MAX_AXES}", list.elements());
    list.ints()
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
        parts.retain(|part| part.shape() != [0]);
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
    value.broadcast(&sizes(&per_axis(op.input(0)?)?)?)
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
    x.broadcast(&broadcast_shapes([&x.shape()[..], &sizes(&per_axis(op.input(1)?)?)?])?)
}

/// For each element of a matrix, how far it lies above the main diagonal.
fn diagonals(op: Call, shape: [usize; 2]) -> Result<Expr> {
    Ok(op.positions(&shape, 1)? - op.positions(&shape, 0)?)
}

fn eye_like(op: Call) -> Result<Expr> {
    let (x, diagonal) = (op.input(0)?, op.scalar(DType::I64, op.int("k").unwrap_or(0)));
    Ok(diagonals(op, x.dims()?)?.equals(diagonal).cast(op.dtype("dtype")?.unwrap_or(x.dtype())))
}

fn triangle(op: Call) -> Result<Expr> {
    let x = op.input(0)?;
    let shape = x.shape_of_at_least(2)?;
    let heights = diagonals(op, [shape[shape.len() - 2], shape[shape.len() - 1]])?;
    let edge = op.optional(1)?.unwrap_or(heights.number(0)).only()?;
    Ok(x.when(if op.flag("upper", true) { heights.ge(edge) } else { heights.le(edge) }, 0.0))
}

fn flatten(op: Call) -> Result<Expr> {
    let x = op.input(0)?;
    let (shape, cut) = (x.shape(), op.int("axis").unwrap_or(1));
    let (rows, columns) =
        shape.split_at(if cut == shape.len() as i64 { shape.len() } else { axis(cut, shape.len())? });
    x.reshape(&[rows.iter().product(), columns.iter().product()])
}

fn pad(op: Call) -> Result<Expr> {
    let (mut x, mode) = (op.input(0)?, op.choice("mode", &["constant", "reflect", "edge", "wrap"])?);
    let pads = op.ints_or_input("pads", 1)?.with_context(|| missing("pads"))?;
    ensure!(
        pads.len() % 2 == 0 && pads.iter().all(|pad| pad.unsigned_abs() <= MAX_SIZE as u64),
        "the pads {pads:?} are not valid"
    );
    let given = op.optional(2)?.filter(|value| value.elements() > 0).map(Expr::only).transpose()?;
    let value = given.unwrap_or(x.number(op.float("value").unwrap_or(0.0)));
    let padded_axes = axes_or_first(op.optional(3)?.map(Expr::ints).transpose()?, pads.len() / 2, x.rank())?;

    // Negative pads crop first, and what is left is then repeated or mirrored.
    let mut before = vec![0; x.rank()];
    let mut shape = x.shape();
    for (k, &axis) in padded_axes.iter().enumerate() {
        let (first, last) = (pads[k], pads[k + padded_axes.len()]);
        before[axis] = first;
        shape[axis] = size(shape[axis] as i64 + first + last)?;
        if mode != "constant" {
            let kept = size(x.shape()[axis] as i64 + first.min(0) + last.min(0))?;
            ensure!(kept > 0 || shape[axis] == 0, "there is nothing on axis {axis} to pad with");
            (x, before[axis]) = (x.slice(axis, -first.min(0) as usize, kept)?, first.max(0));
        }
    }
    let from = x.shape();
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
            let is_inside = op.full(DType::Bool, &from, true)?.padded(&shape, false, shifted)?;
            Ok(x.padded(&shape, 0, shifted)?.when(is_inside, value))
        }
        _ => x.view(&shape, |at| shifted(at).into_iter().zip(&from).map(brought_in).collect()),
    }
}

fn range(op: Call) -> Result<Expr> {
    op.ignore(&["stash_type"]);
    let inputs: [_; 3] = op.inputs()?;
    let dtype = inputs[0].dtype();
    let known = |input: Expr| input.only().and(input.setting()).map(|tensor| tensor.get(0));
    let (start, limit, step) = (known(inputs[0])?, known(inputs[1])?, known(inputs[2])?);
    ensure!(step.to_bool(), "its step is zero");
    let count = match (start, limit, step) {
        (Scalar::Int(start), Scalar::Int(limit), Scalar::Int(step)) => {
            (limit - start + step - step.signum()) / step
        }
        _ => ((limit.to_f64() - start.to_f64()) / step.to_f64()).ceil() as i128,
    };
    let [start, step] = [start, step].map(|number| op.scalar(dtype, number).widened());
    Ok((op.iota(size(count.clamp(0, i64::MAX.into()) as i64)?)?.cast(step.dtype()) * step + start)
        .cast(dtype))
}

fn reshape(op: Call) -> Result<Expr> {
    let (x, target, allows_zero) = (op.input(0)?, per_axis(op.input(1)?)?, op.flag("allowzero", false));
    let from = x.shape();
    let mismatch = || format!("cannot reshape {} to {target:?}", Dims(&from));
    let resolved = target.iter().enumerate().map(|(axis, &wanted)| match wanted {
        0 if !allows_zero => from.get(axis).copied().with_context(mismatch),
        -1 => Ok(1),
        _ => usize::try_from(wanted).ok().with_context(mismatch),
    });
    let mut shape: Vec<_> = resolved.try_collect()?;
    let product = |shape: &[usize]| shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
    if let Some(free) =
        target.iter().positions(|&size| size == -1).at_most_one().ok().with_context(mismatch)?
    {
        // An empty tensor still says how large its other axes are.
        let filled = |shape: &[usize]| product(&shape.iter().map(|&size| size.max(1)).collect_vec());
        let whole = if shape.contains(&0) { filled(&from) } else { product(&from) };
        shape[free] = whole.zip(filled(&shape)).map(|(whole, rest)| whole / rest).with_context(mismatch)?;
    }
    ensure!(product(&shape) == Some(x.elements()), mismatch());
    x.reshape(&shape)
}

/// A bound of a slice of `size` things, which may count from the end or lie outside.
fn bound(given: i64, size: usize, min: i64, max: i64) -> i64 {
    (if given < 0 { given.saturating_add(size as i64) } else { given }).max(min).min(max)
}

fn shape(op: Call) -> Result<Expr> {
    let shape = op.input(0)?.shape();
    let [start, end] = [op.int("start").unwrap_or(0), op.int("end").unwrap_or(i64::MAX)]
        .map(|given| bound(given, shape.len(), 0, shape.len() as i64) as usize);
    op.table(DType::I64, &[end.saturating_sub(start)], |k| shape[start + k] as i64)
}

pub fn slice(op: Call) -> Result<Expr> {
    let mut x = op.input(0)?;
    let starts = op.ints_or_input("starts", 1)?.with_context(|| missing("starts"))?;
    let ends = op.ints_or_input("ends", 2)?.with_context(|| missing("ends"))?;
    let sliced = axes_or_first(op.ints_or_input("axes", 3)?, starts.len(), x.rank())?;
    let steps = op.optional(4)?.map(Expr::ints).transpose()?.unwrap_or(vec![1; starts.len()]);
    ensure!(
        ends.len() == starts.len() && steps.len() == starts.len(),
        "its starts, ends and steps differ in number"
    );
    for (axis, start, end, step) in itertools::izip!(sliced, starts, ends, steps) {
        ensure!(step != 0, "its step is zero");
        let size = x.shape()[axis];
        let last = size as i64 - i64::from(step < 0);
        let (start, end) = (bound(start, size, 0, last), bound(end, size, -i64::from(step < 0), last));
        let count = (((end - start) * step.signum()).max(0) as u64).div_ceil(step.unsigned_abs()) as usize;
        x = x.strided(axis, start.max(0) as usize, count, if count > 1 { step } else { 1 })?;
    }
    Ok(x)
}

fn split(op: Call) -> Result<Vec<Expr>> {
    let x = op.input(0)?;
    let (axis, count) = (op.axis(0, x.rank())?, op.count("num_outputs", Some(op.node.outputs.len()))?);
    ensure!(count == op.node.outputs.len(), "it has {} outputs for {count} parts", op.node.outputs.len());
    let lengths = match op.ints_or_input("split", 1)?.filter(|lengths| !lengths.is_empty()) {
        Some(lengths) => sizes(&lengths)?,
        None => {
            let size = x.shape()[axis];
            let longest = size.div_ceil(count.max(1));
            (0..count).map(|part| size.saturating_sub(part * longest).min(longest)).collect()
        }
    };
    x.split(axis, &lengths)
}

fn squeeze(op: Call) -> Result<Expr> {
    let x = op.input(0)?;
    let shape = x.shape();
    let removed = match op.ints_or_input("axes", 1)?.filter(|given| !given.is_empty()) {
        Some(given) => axes(&given, shape.len())?,
        None => shape.iter().positions(|&size| size == 1).collect(),
    };
    if let Some(axis) = removed.iter().find(|&&axis| shape[axis] != 1) {
        bail!("axis {axis} of {} cannot be squeezed, since its size is not 1", Dims(&shape));
    }
    without_axes(x, &removed)
}

/// Drops `axes`, which have size one.
pub fn without_axes<'a>(x: Expr<'a>, axes: &[usize]) -> Result<Expr<'a>> {
    let kept = x.shape().into_iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
    x.reshape(&kept.map(|(_, size)| size).collect_vec())
}

fn tile(op: Call) -> Result<Expr> {
    let (x, repeats) = (op.input(0)?, sizes(&per_axis(op.input(1)?)?)?);
    let from = x.shape();
    ensure!(repeats.len() == from.len(), "it has {} repeats for the shape {}", repeats.len(), Dims(&from));
    let shape = from.iter().zip(repeats).map(|(size, repeats)| size.saturating_mul(repeats)).collect_vec();
    x.view(&shape, |at| at.iter().zip(&from).map(|(index, &size)| index.modulo(size)).collect())
}

fn transpose(op: Call) -> Result<Expr> {
    let x = op.input(0)?;
    x.transpose(&op.ints("perm").map_or(Ok((0..x.rank()).rev().collect()), |order| axes(&order, x.rank()))?)
}

fn unsqueeze(op: Call) -> Result<Expr> {
    let (x, given) = (op.input(0)?, op.ints_or_input("axes", 1)?.with_context(|| missing("axes"))?);
    ensure!(given.len() <= MAX_AXES, "it adds {} axes, and the limit is {MAX_AXES}", given.len());
    let mut shape = x.shape();
    axes(&given, shape.len() + given.len())?.into_iter().sorted().for_each(|axis| shape.insert(axis, 1));
    x.reshape(&shape)
}
