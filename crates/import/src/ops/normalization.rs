//! Normalizations. Their statistics are computed in `F32` at least, whatever the model's types.

use super::pooling::{norm, spatial_axes};
use super::{Operator, many, wide};
use crate::call::{Call, axes};
use crate::expr::Expr;
use anyhow::{Result, ensure};
use itertools::Itertools;
use truexec_ir::ReduceOp;
use truexec_tensor::DType;

pub const OPERATORS: &[Operator] = &[
    many("BatchNormalization", batch_norm),
    wide("GroupNormalization", group_norm),
    wide("InstanceNormalization", instance_norm),
    wide("LRN", local_response_norm).batched(&[0]),
    many("LayerNormalization", layer_norm),
    wide("LpNormalization", lp_norm),
    wide("MeanVarianceNormalization", mean_variance_norm),
    many("RMSNormalization", rms_norm),
    many("SimplifiedLayerNormalization", rms_norm).note("ONNX Runtime's name for RMSNormalization"),
];

/// A tensor with mean zero and variance one, and how it was made.
pub struct Standardized<'a> {
    pub values: Expr<'a>,
    pub mean: Expr<'a>,
    pub inverse_deviation: Expr<'a>,
}

pub fn standardize<'a>(x: Expr<'a>, axes: &[usize], epsilon: f64) -> Result<Standardized<'a>> {
    let x = x.widened();
    let mean = x.mean(axes)?;
    let inverse_deviation = inverse_root_mean_square(x - mean, axes, epsilon)?;
    Ok(Standardized { values: (x - mean) * inverse_deviation, mean, inverse_deviation })
}

pub fn inverse_root_mean_square<'a>(x: Expr<'a>, axes: &[usize], epsilon: f64) -> Result<Expr<'a>> {
    Ok(1.0 / ((x * x).mean(axes)? + epsilon).sqrt())
}

/// `x * scale + bias` in the type and shape of `x`.
pub fn affine<'a>(x: Expr<'a>, scale: Expr<'a>, bias: Option<Expr<'a>>) -> Result<Expr<'a>> {
    let fitted = |factor: Expr<'a>| factor.cast(x.dtype()).broadcast(&x.sizes());
    Ok((x * fitted(scale)?).plus(bias.map(fitted).transpose()?))
}

pub fn channel_affine<'a>(x: Expr<'a>, scale: Expr<'a>, bias: Expr<'a>) -> Result<Expr<'a>> {
    affine(x, scale.along(1, x.rank())?, Some(bias.along(1, x.rank())?))
}

fn epsilon(op: Call) -> f64 {
    op.ignore(&["stash_type"]);
    op.float("epsilon").unwrap_or(1e-5)
}

fn batch_norm(op: Call) -> Result<Vec<Expr>> {
    op.ignore(&["is_test"]);
    let (input, momentum) = (op.input(0)?, op.float("momentum").unwrap_or(0.9));
    let (x, rank) = (input.widened(), input.rank());
    let is_spatial = op.flag("spatial", true);
    if !is_spatial && rank > 2 && op.input(1)?.rank() == 1 {
        op.note("BatchNormalization has spatial=0 but a parameter for each channel, as MXNet wrote it; it is taken as spatial=1");
    }
    let parameter = |position| {
        let given = op.input(position)?.cast(x.dtype());
        if rank > 1 && (is_spatial || given.rank() == 1) { given.along(1, rank) } else { Ok(given) }
    };
    let (mut mean, mut variance, mut outputs) = (parameter(3)?, parameter(4)?, Vec::new());
    if op.flag("training_mode", false) {
        let others = (0..rank).filter(|&axis| axis != 1).collect_vec();
        let (old, centered) = ([mean, variance], x - x.mean(&others)?);
        (mean, variance) = (x.mean(&others)?, (centered * centered).mean(&others)?);
        for (old, new) in old.into_iter().zip([mean, variance]) {
            outputs.push((old * momentum + new * (1.0 - momentum)).flattened()?.cast(op.input(3)?.dtype()));
        }
    }
    let scale = parameter(1)? / (variance + epsilon(op)).sqrt();
    outputs.insert(0, affine(x, scale, Some(parameter(2)? - mean * scale))?.cast(input.dtype()));
    Ok(outputs)
}

/// Standardizes each of `groups` runs of the channels of `x[N, C, ..]`, as `[N, groups, C / groups, ..]`.
pub fn standardize_groups(x: Expr, groups: usize, epsilon: f64) -> Result<Expr> {
    let (sizes, channels) = (x.sizes(), x.length(1)?);
    ensure!(channels % groups == 0, "{channels} channels do not make {groups} groups");
    let grouped =
        x.reshape(&[&[sizes[0], groups.into(), (channels / groups).into()], &sizes[2..]].concat())?;
    Ok(standardize(grouped, &spatial_axes(grouped), epsilon)?.values)
}

fn group_norm(op: Call) -> Result<Expr> {
    let ([x, scale, bias], groups) = (op.inputs()?, op.count("num_groups", None)?);
    let grouped = standardize_groups(x, groups, epsilon(op))?;
    // Before opset 21, a whole group has one scale.
    match scale.elements() == groups {
        true => channel_affine(grouped, scale, bias)?.reshape(&x.sizes()),
        false => channel_affine(grouped.reshape(&x.sizes())?, scale, bias),
    }
}

fn instance_norm(op: Call) -> Result<Expr> {
    let [x, scale, bias] = op.inputs()?;
    channel_affine(standardize(x, &spatial_axes(x), epsilon(op))?.values, scale, bias)
}

fn local_response_norm(op: Call) -> Result<Expr> {
    let (x, size) = (op.input(0)?, op.count("size", None)?);
    let shape = x.shape_of_at_least(2)?;
    let neighbours = (x * x).padded(&[&shape[..], &[size]].concat(), 0, |mut at| {
        at[1] = at[1].clone() + at.remove(shape.len()) + -((size as i64 - 1) / 2);
        at
    })?;
    let energy = neighbours.reduce_away(ReduceOp::Sum, &[shape.len()])?
        * (op.float("alpha").unwrap_or(1e-4) / size as f64);
    Ok(x / (energy + op.float("bias").unwrap_or(1.0)).pow(op.float("beta").unwrap_or(0.75)))
}

fn trailing_axes(op: Call, x: Expr) -> Result<Vec<usize>> {
    Ok((op.axis(-1, x.rank())?..x.rank()).collect())
}

fn layer_norm(op: Call) -> Result<Vec<Expr>> {
    let (x, statistics_type) = (op.input(0)?, op.dtype("stash_type")?.unwrap_or(DType::F32));
    let Standardized { values, mean, inverse_deviation } =
        standardize(x, &trailing_axes(op, x)?, epsilon(op))?;
    let result = affine(values, op.input(1)?, op.optional(2)?)?.cast(x.dtype());
    Ok(vec![result, mean.cast(statistics_type), inverse_deviation.cast(statistics_type)])
}

fn lp_norm(op: Call) -> Result<Expr> {
    let x = op.input(0)?;
    let length = norm(op, x, |powers| powers.sum(&[op.axis(-1, x.rank())?]))?;
    Ok((x / length).unless(length.equals(0.0), 0.0))
}

fn mean_variance_norm(op: Call) -> Result<Expr> {
    let x = op.input(0)?;
    let axes = axes(&op.ints("axes").unwrap_or(vec![0, 2, 3]), x.rank())?;
    let centered = x - x.mean(&axes)?;
    Ok(centered / ((centered * centered).mean(&axes)?.sqrt() + op.float("epsilon").unwrap_or(1e-9)))
}

fn rms_norm(op: Call) -> Result<Vec<Expr>> {
    let (x, scale) = (op.input(0)?.widened(), op.input(1)?);
    let factor = inverse_root_mean_square(x, &trailing_axes(op, x)?, epsilon(op))?;
    Ok(vec![affine(x * factor, scale, None)?.cast(scale.dtype()), factor])
}
