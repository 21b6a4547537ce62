//! Operators that ONNX has withdrawn, and that old exports still hold.

use super::activation::softplus;
use super::normalization::channel_affine;
use super::{Operator, one, wide};
use crate::call::{Call, missing, size, sizes};
use crate::expr::Expr;
use anyhow::{Context, Result, bail};

pub const OPERATORS: &[Operator] = &[
    wide("Affine", |op| Ok(op.input(0)? * factor(op, "alpha") + op.float("beta").unwrap_or(0.0))),
    one("Crop", crop),
    one("DynamicSlice", super::shape::slice),
    wide("ImageScaler", image_scaler),
    wide("ParametricSoftplus", |op| Ok(softplus(op.input(0)? * factor(op, "beta")) * factor(op, "alpha"))),
    wide("Scale", |op| Ok(op.input(0)? * factor(op, "scale"))),
    wide("ScaledTanh", |op| Ok((op.input(0)? * factor(op, "beta")).tanh() * factor(op, "alpha"))),
];

fn factor(op: Call, name: &'static str) -> f64 {
    op.float(name).unwrap_or(1.0)
}

fn crop(op: Call) -> Result<Expr> {
    let (x, border) = (op.input(0)?, op.ints("border").with_context(|| missing("border"))?);
    let [_, _, height, width] = x.dims()?;
    let [left, top, right, bottom] = sizes(&border)?[..] else { bail!("`border` must have 4 values") };
    let inner = |whole: usize, cut: usize| size(whole as i64 - cut as i64);
    let (height, width) = match sizes(&op.ints("scale").unwrap_or_default())?[..] {
        [] => (inner(height, top + bottom)?, inner(width, left + right)?),
        [height, width] => (height, width),
        _ => bail!("`scale` must have 2 values"),
    };
    x.slice(2, top, height)?.slice(3, left, width)
}

fn image_scaler(op: Call) -> Result<Expr> {
    let (x, biases) = (op.input(0)?, op.floats("bias").unwrap_or(vec![0.0]));
    channel_affine(x, x.number(factor(op, "scale")), op.table(x.dtype(), &[biases.len()], |k| biases[k])?)
}
