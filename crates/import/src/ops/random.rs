//! Random tensors. Each element is a hash of a seed and its position, so it is made wherever it is read.
//!
//! A node that has a seed gives the same numbers in every run. The others share an input that the engine changes.

use super::{Operator, one};
use crate::Liveness;
use crate::call::{Call, missing, sizes};
use crate::expr::Expr;
use crate::known::Deferred;
use crate::live::{Size, bounds, to_sizes};
use anyhow::{Context, Result, ensure};
use std::f64::consts::TAU;
use truexec_ir::{ReduceOp, ScalarOp};
use truexec_tensor::{DType, Scalar};

pub const OPERATORS: &[Operator] = &[
    one("Bernoulli", bernoulli),
    one("Multinomial", multinomial),
    one("RandomNormal", |op| normal(op, stated(op)?)),
    one("RandomNormalLike", |op| normal(op, like_input(op)?)),
    one("RandomUniform", |op| uniform(op, stated(op)?)),
    one("RandomUniformLike", |op| uniform(op, like_input(op)?)),
];

struct Form<'a> {
    dtype: DType,
    sizes: Vec<Size<'a>>,
}

fn stated(op: Call) -> Result<Form> {
    let shape = sizes(&op.ints("shape").with_context(|| missing("shape"))?)?;
    Ok(Form { dtype: op.dtype("dtype")?.unwrap_or(DType::F32), sizes: to_sizes(&shape) })
}

fn like_input(op: Call) -> Result<Form> {
    let x = op.input(0)?;
    Ok(Form { dtype: op.dtype("dtype")?.unwrap_or(x.dtype()), sizes: x.sizes() })
}

fn word(op: Call, bits: u64) -> Expr {
    op.scalar(DType::U64, Scalar::Int(bits.into()))
}

/// SplitMix64: the word at `position` of the stream that `seed` starts.
fn split_mix<'a>(op: Call<'a>, seed: Expr<'a>, position: Expr<'a>) -> Expr<'a> {
    let folded = |x: Expr<'a>, by: f64| x.combine(ScalarOp::Xor, x.combine(ScalarOp::ShiftRight, by));
    let state = seed + (position + 1.0) * word(op, 0x9e37_79b9_7f4a_7c15);
    let state = folded(state, 30.0) * word(op, 0xbf58_476d_1ce4_e5b9);
    folded(folded(state, 27.0) * word(op, 0x94d0_49bb_1331_11eb), 31.0)
}

/// What starts the node's stream.
fn seed(op: Call) -> Result<Expr> {
    if let Some(seed) = op.float("seed") {
        return Ok(split_mix(op, word(op, seed.to_bits()), word(op, 0)));
    }
    if op.session.knowledge.borrow().is_running {
        return Ok(word(op, fastrand::u64(..)));
    }
    let mut ledger = op.session.live.borrow_mut();
    ensure!(!ledger.waits_for_data, Deferred);
    let shared = *ledger
        .seed
        .get_or_insert_with(|| op.session.builder.borrow_mut().input(Liveness::SEED, DType::U64, &[]));
    ledger.draws += 1;
    let number = ledger.draws;
    drop(ledger);
    Ok(split_mix(op, Expr::new(op.session, shared), word(op, number)))
}

/// `N` independent tensors of numbers in `[0, 1)`: `F64` for a form of that type, and else `F32`.
fn draw<'a, const N: usize>(op: Call<'a>, form: &Form<'a>) -> Result<[Expr<'a>; N]> {
    let (dtype, digits) = if form.dtype == DType::F64 {
        (DType::F64, f64::MANTISSA_DIGITS)
    } else {
        (DType::F32, f32::MANTISSA_DIGITS)
    };
    let (seed, shape) = (seed(op)?, bounds(&form.sizes));
    let positions = op
        .iota(op.full(dtype, &shape, 0)?.elements())?
        .cast(DType::U64)
        .reshape(&shape)?
        .with_sizes(&form.sizes)?;
    Ok(std::array::from_fn(|k| {
        let bits = split_mix(op, seed, positions * N as f64 + k as f64);
        bits.combine(ScalarOp::ShiftRight, f64::from(u64::BITS - digits)).cast(dtype)
            * 0.5f64.powi(digits as i32)
    }))
}

fn uniform<'a>(op: Call<'a>, form: Form<'a>) -> Result<Expr<'a>> {
    let (low, high, [fraction]) =
        (op.float("low").unwrap_or(0.0), op.float("high").unwrap_or(1.0), draw(op, &form)?);
    Ok((fraction * (high - low) + low).cast(form.dtype))
}

/// By Box and Muller's transform.
fn normal<'a>(op: Call<'a>, form: Form<'a>) -> Result<Expr<'a>> {
    let (mean, scale, [far, turned]) =
        (op.float("mean").unwrap_or(0.0), op.float("scale").unwrap_or(1.0), draw(op, &form)?);
    let standard = (-2.0 * (1.0 - far).log()).sqrt() * (turned * TAU).apply(ScalarOp::Cos);
    Ok((standard * scale + mean).cast(form.dtype))
}

fn bernoulli(op: Call) -> Result<Expr> {
    let (form, chances) = (like_input(op)?, op.input(0)?.as_float());
    let [drawn] = draw(op, &Form { dtype: chances.dtype(), sizes: form.sizes })?;
    Ok(drawn.lt(chances).cast(form.dtype))
}

/// A sample is the number of classes whose cumulative probability a uniform number reaches.
fn multinomial(op: Call) -> Result<Expr> {
    let (logits, count) = (op.input(0)?.cast(DType::F64), op.count("sample_size", Some(1))?);
    let [batch, classes] = logits.sizes_of()?;
    let edges = logits.softmax(&[1])?.scan(ReduceOp::Sum, 1)?.slice(1, 0, (classes - 1).max(0))?;
    let [drawn] = draw(op, &Form { dtype: DType::F64, sizes: vec![batch, count.into(), 1.into()] })?;
    drawn
        .ge(edges.unsqueeze(1)?)
        .cast(op.dtype("dtype")?.unwrap_or(DType::I32))
        .reduce_away(ReduceOp::Sum, &[2])
}
