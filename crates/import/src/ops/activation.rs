//! Activation functions, and the softmax family.

use super::arithmetic::{expm1, log1p, unary};
use super::reduction::extreme_position;
use super::{Operator, many, one, wide};
use crate::call::Call;
use crate::expr::Expr;
use anyhow::{Result, ensure};
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
use truexec_ir::{ReduceOp, ScalarOp};
use truexec_tensor::DType;

pub const OPERATORS: &[Operator] = &[
    wide("Celu", celu),
    many("Dropout", dropout).note("not in training mode"),
    wide("Elu", |op| Ok(elu(op.input(0)?, op.float("alpha").unwrap_or(1.0)))),
    wide("GeGLU", |op| Ok(chosen_gelu(op)? * op.input(1)?)),
    wide("Gelu", chosen_gelu),
    wide("HardSigmoid", |op| Ok(hard_sigmoid(op.input(0)?, op.float("alpha"), op.float("beta")))),
    wide("HardSwish", hard_swish),
    one("Hardmax", hardmax),
    wide("LeakyRelu", |op| Ok(leaky_relu(op.input(0)?, op.float("alpha")))),
    wide("LogSoftmax", |op| log_softmax(op.input(0)?, &softmax_axes(op)?)),
    wide("Mish", |op| Ok(op.input(0)? * softplus(op.input(0)?).tanh())),
    one("PRelu", parametric_relu),
    one("Relu", |op| Ok(op.input(0)?.max(0.0))),
    wide("Selu", selu),
    wide("Shrink", shrink),
    one("Sigmoid", |op| unary(op, ScalarOp::Sigmoid)),
    one("Softmax", |op| op.input(0)?.softmax(&softmax_axes(op)?)),
    wide("Softplus", |op| Ok(softplus(op.input(0)?))),
    wide("Softsign", |op| Ok(softsign(op.input(0)?))),
    wide("SwiGLU", |op| Ok(swish(op)? * op.input(1)?)),
    wide("Swish", swish),
    one("Tanh", |op| unary(op, ScalarOp::Tanh)),
    wide("ThresholdedRelu", |op| Ok(thresholded_relu(op.input(0)?, op.float("alpha")))),
];

fn celu(op: Call) -> Result<Expr> {
    let (x, alpha) = (op.input(0)?, op.float("alpha").unwrap_or(1.0));
    Ok(x.max(0.0) + (alpha * expm1(x / alpha)).min(0.0))
}

fn dropout(op: Call) -> Result<Vec<Expr>> {
    op.ignore(&["ratio", "seed", "is_test"]);
    let (x, ratio) = (op.input(0)?, op.optional(1)?);
    if op.optional(2)?.map(Expr::int).transpose()?.is_some_and(|is_training| is_training != 0) {
        let drops = ratio.map(Expr::float).transpose()? != Some(0.0);
        ensure!(!drops, "it is in training mode; export the model after calling `eval()`");
    }
    Ok(vec![x, op.full(if op.opset() < 10 { x.dtype() } else { DType::Bool }, &x.sizes(), 1)?])
}

pub fn elu(x: Expr, alpha: f64) -> Expr {
    (alpha * expm1(x)).when(x.lt(0.0), x)
}

fn chosen_gelu(op: Call) -> Result<Expr> {
    let x = op.input(0)?;
    Ok(if op.choice("approximate", &["none", "tanh"])? == "tanh" { tanh_gelu(x) } else { gelu(x) })
}

pub fn gelu(x: Expr) -> Expr {
    x * ((x * FRAC_1_SQRT_2).erf() + 1.0) * 0.5
}

pub fn tanh_gelu(x: Expr) -> Expr {
    x * (((x + x * x * x * 0.044715) * FRAC_2_PI.sqrt()).tanh() + 1.0) * 0.5
}

pub fn hard_sigmoid(x: Expr, alpha: Option<f64>, beta: Option<f64>) -> Expr {
    (x * alpha.unwrap_or(0.2) + beta.unwrap_or(0.5)).clamp(0.0, 1.0)
}

fn hard_swish(op: Call) -> Result<Expr> {
    let x = op.input(0)?;
    Ok(x * hard_sigmoid(x, Some(1.0 / 6.0), None))
}

pub fn leaky_relu(x: Expr, alpha: Option<f64>) -> Expr {
    (x * alpha.unwrap_or(0.01)).when(x.lt(0.0), x)
}

fn parametric_relu(op: Call) -> Result<Expr> {
    let [x, slope] = op.inputs()?;
    Ok((x * slope.broadcast(&x.sizes())?).when(x.lt(0.0), x))
}

fn selu(op: Call) -> Result<Expr> {
    let alpha = op.float("alpha").unwrap_or(1.673_263_242_354_377_3);
    Ok(elu(op.input(0)?, alpha) * op.float("gamma").unwrap_or(1.050_700_987_355_480_5))
}

fn shrink(op: Call) -> Result<Expr> {
    let x = op.input(0)?.as_float();
    let (bias, threshold) = (op.float("bias").unwrap_or(0.0), op.float("lambd").unwrap_or(0.5));
    Ok((x + bias).when(x.lt(-threshold), (x - bias).when(x.gt(threshold), 0.0)))
}

/// `log(1 + exp(x))`, which does not overflow.
pub fn softplus(x: Expr) -> Expr {
    x.max(0.0) + log1p((-x.abs()).exp())
}

pub fn softsign(x: Expr) -> Expr {
    x / (x.abs() + 1.0)
}

fn swish(op: Call) -> Result<Expr> {
    let x = op.input(0)?;
    Ok(x * (x * op.float("alpha").unwrap_or(1.0)).sigmoid())
}

pub fn thresholded_relu(x: Expr, alpha: Option<f64>) -> Expr {
    x.when(x.gt(alpha.unwrap_or(1.0)), 0.0)
}

fn softmax_axes(op: Call) -> Result<Vec<usize>> {
    softmax_axes_at(op, op.opset())
}

/// Before opset 13, the axis and all that follow it count as one.
pub fn softmax_axes_at(op: Call, opset: i64) -> Result<Vec<usize>> {
    let rank = op.input(0)?.rank();
    Ok(if opset < 13 { (op.axis(1, rank)?..rank).collect() } else { vec![op.axis(-1, rank)?] })
}

pub fn log_softmax<'a>(x: Expr<'a>, axes: &[usize]) -> Result<Expr<'a>> {
    let shifted = x - x.reduce(ReduceOp::Max, axes)?;
    Ok(shifted - shifted.exp().sum(axes)?.log())
}

fn hardmax(op: Call) -> Result<Expr> {
    let (x, axes) = (op.input(0)?, softmax_axes(op)?);
    let (shape, axis) = (x.shape(), axes[0]);
    let (joined, rest) = shape[axis..].split_at(axes.len());
    let rows = [&shape[..axis], &[joined.iter().product()], rest].concat();
    let winner = extreme_position(op, x.reshape(&rows)?, axis, ReduceOp::Max, false)?;
    op.positions(&rows, axis)?.equals(winner).cast(x.dtype()).reshape(&shape)
}
