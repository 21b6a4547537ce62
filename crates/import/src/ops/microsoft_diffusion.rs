//! The operators that ONNX Runtime's optimizer writes into diffusion models, whose images have their channels last.

use super::activation::gelu;
use super::convolution::{convolve, with_bias};
use super::normalization::{channel_affine, standardize_groups};
use super::{Operator, many, one, wide};
use crate::call::Call;
use crate::expr::Expr;
use anyhow::Result;

pub const OPERATORS: &[Operator] = &[
    one("com.microsoft.BiasAdd", |op| Ok(op.input(0)? + op.input(1)? + op.input(2)?)),
    wide("com.microsoft.BiasSplitGelu", gated_gelu),
    one("com.microsoft.GroupNorm", |op| restored(op, group_norm(op, image(op, 0)?)?)),
    one("com.microsoft.NhwcConv", conv),
    many("com.microsoft.SkipGroupNorm", skip_group_norm),
];

fn gated_gelu(op: Call) -> Result<Expr> {
    let [values, gates] = (op.input(0)? + op.input(1)?).chunks(2)?;
    Ok(values * gelu(gates))
}

fn conv(op: Call) -> Result<Expr> {
    let channels_first = |position| op.input(position)?.move_axis(3, 1);
    with_bias(convolve(op, channels_first(0)?, channels_first(1)?)?, op.optional(2)?)?.move_axis(1, 3)
}

fn channel_axis(op: Call) -> usize {
    if op.flag("channels_last", true) { 3 } else { 1 }
}

/// An input as `[N, C, H, W]`. One of `[N, C]` has a single pixel.
fn image(op: Call, position: usize) -> Result<Expr> {
    match op.input(position)? {
        x if x.rank() == 2 => x.unsqueeze(2)?.unsqueeze(3),
        x => x.move_axis(channel_axis(op), 1),
    }
}

fn restored<'a>(op: Call<'a>, x: Expr<'a>) -> Result<Expr<'a>> {
    x.move_axis(1, channel_axis(op))
}

fn group_norm<'a>(op: Call<'a>, x: Expr<'a>) -> Result<Expr<'a>> {
    let grouped = standardize_groups(x, op.count("groups", None)?, op.float("epsilon").unwrap_or(1e-5))?;
    let y = channel_affine(grouped.reshape(&x.sizes())?, op.input(1)?, op.input(2)?)?;
    Ok(if op.flag("activation", false) { y * y.sigmoid() } else { y }.cast(x.dtype()))
}

fn skip_group_norm(op: Call) -> Result<Vec<Expr>> {
    let sum = with_bias(image(op, 0)? + image(op, 3)?, op.optional(4)?)?;
    Ok(vec![restored(op, group_norm(op, sum)?)?, restored(op, sum)?])
}
