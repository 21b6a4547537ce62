//! Random tensors. They are drawn in the CPU segment, anew at each run unless the node has a seed.

use super::{Operator, one};
use crate::call::{Call, missing, sizes};
use crate::expr::Expr;
use crate::known::Deferred;
use anyhow::{Context, Result, ensure};
use std::cell::RefCell;
use std::f64::consts::TAU;
use truexec_ir::ReduceOp;
use truexec_tensor::DType;

pub const OPERATORS: &[Operator] = &[
    one("Bernoulli", bernoulli),
    one("Multinomial", multinomial),
    one("RandomNormal", |op| normal(op, stated(op)?)),
    one("RandomNormalLike", |op| normal(op, like_input(op)?)),
    one("RandomUniform", |op| uniform(op, stated(op)?)),
    one("RandomUniformLike", |op| uniform(op, like_input(op)?)),
];

struct Form {
    dtype: DType,
    shape: Vec<usize>,
}

fn stated(op: Call) -> Result<Form> {
    let shape = sizes(&op.ints("shape").with_context(|| missing("shape"))?)?;
    Ok(Form { dtype: op.dtype("dtype")?.unwrap_or(DType::F32), shape })
}

fn like_input(op: Call) -> Result<Form> {
    let x = op.input(0)?;
    Ok(Form { dtype: op.dtype("dtype")?.unwrap_or(x.dtype()), shape: x.shape() })
}

/// A tensor whose elements `element` makes from a source of numbers in `[0, 1)`.
fn draw(op: Call, Form { dtype, shape }: Form, element: impl Fn(&mut fastrand::Rng) -> f64) -> Result<Expr> {
    ensure!(op.session.knowledge.borrow().is_running, Deferred);
    let source = RefCell::new(
        op.float("seed").map_or_else(fastrand::Rng::new, |seed| fastrand::Rng::with_seed(seed.to_bits())),
    );
    op.table(dtype, &shape, |_| element(&mut source.borrow_mut()))
}

fn uniform(op: Call, form: Form) -> Result<Expr> {
    let (low, high) = (op.float("low").unwrap_or(0.0), op.float("high").unwrap_or(1.0));
    draw(op, form, |source| low + (high - low) * source.f64())
}

/// By Box and Muller's transform.
fn normal(op: Call, form: Form) -> Result<Expr> {
    let (mean, scale) = (op.float("mean").unwrap_or(0.0), op.float("scale").unwrap_or(1.0));
    draw(op, form, |source| {
        mean + scale * (-2.0 * (1.0 - source.f64()).ln()).sqrt() * (TAU * source.f64()).cos()
    })
}

fn bernoulli(op: Call) -> Result<Expr> {
    let Form { dtype, shape } = like_input(op)?;
    Ok(draw(op, Form { dtype: DType::F64, shape }, fastrand::Rng::f64)?
        .lt(op.input(0)?.cast(DType::F64))
        .cast(dtype))
}

/// A sample is the number of classes whose cumulative probability a uniform number reaches.
fn multinomial(op: Call) -> Result<Expr> {
    let (logits, count) = (op.input(0)?.cast(DType::F64), op.count("sample_size", Some(1))?);
    let [batch, classes] = logits.dims()?;
    let edges = logits.softmax(&[1])?.scan(ReduceOp::Sum, 1)?.slice(1, 0, classes.saturating_sub(1))?;
    let is_reached = draw(op, Form { dtype: DType::F64, shape: vec![batch, count, 1] }, fastrand::Rng::f64)?
        .ge(edges.unsqueeze(1)?);
    is_reached.cast(op.dtype("dtype")?.unwrap_or(DType::I32)).reduce_away(ReduceOp::Sum, &[2])
}
