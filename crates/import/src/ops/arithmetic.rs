//! Elementwise arithmetic, comparisons, logic and casts.

use super::erfc::erfc;
use super::{Operator, one, wide};
use crate::call::{Call, missing};
use crate::expr::Expr;
use anyhow::{Context, Result, ensure};
use truexec_ir::ScalarOp::{self, *};
use truexec_tensor::DType;

pub const OPERATORS: &[Operator] = &[
    one("Abs", |op| unary(op, Abs)),
    one("Acos", |op| unary(op, Acos)),
    one("Acosh", |op| unary(op, Acosh)),
    one("Add", |op| binary(op, Add)),
    one("And", |op| binary(op, And)),
    one("Asin", |op| unary(op, Asin)),
    one("Asinh", |op| unary(op, Asinh)),
    one("Atan", |op| unary(op, Atan)),
    one("Atanh", |op| unary(op, Atanh)),
    one("BitShift", bit_shift),
    one("BitwiseAnd", |op| binary(op, And)),
    one("BitwiseNot", |op| unary(op, Not)),
    one("BitwiseOr", |op| binary(op, Or)),
    one("BitwiseXor", |op| binary(op, Xor)),
    one("Cast", |op| cast(op, op.dtype("to")?.with_context(|| missing("to"))?))
        .note("to an 8-bit float, only with `saturate`"),
    one("CastLike", |op| cast(op, op.input(1)?.dtype())),
    one("Ceil", |op| unary(op, Ceil)),
    one("Clip", clip),
    one("Cos", |op| unary(op, Cos)),
    one("Cosh", |op| unary(op, Cosh)),
    one("Div", |op| binary(op, Div)),
    one("Equal", |op| binary(op, Equal)),
    wide("Erf", |op| Ok(op.input(0)?.as_float().erf())),
    wide("Erfc", |op| Ok(erfc(op.input(0)?.as_float()))).note("not ONNX's, but tf2onnx leaves it in"),
    one("Exp", |op| unary(op, Exp)),
    wide("Expm1", |op| Ok(expm1(op.input(0)?))),
    one("Floor", |op| unary(op, Floor)),
    one("Greater", |op| Ok(op.input(0)?.gt(op.input(1)?))),
    one("GreaterOrEqual", |op| Ok(op.input(0)?.ge(op.input(1)?))),
    one("IsInf", is_infinite),
    one("IsNaN", |op| unary(op, IsNan)),
    one("Less", |op| binary(op, Less)),
    one("LessOrEqual", |op| binary(op, LessEqual)),
    one("Log", |op| unary(op, Log)),
    wide("Log1p", |op| Ok(log1p(op.input(0)?))),
    one("Max", |op| fold(op, Max)),
    wide("Mean", |op| Ok(fold(op, Add)? / op.inputs.len() as f64)),
    one("Min", |op| fold(op, Min)),
    one("Mod", modulo),
    one("Mul", |op| binary(op, Mul)),
    one("Neg", |op| unary(op, Neg)),
    one("Not", |op| unary(op, Not)),
    one("Or", |op| binary(op, Or)),
    one("Pow", power),
    one("Reciprocal", |op| Ok(1.0 / op.input(0)?)),
    one("Round", |op| unary(op, Round)),
    one("Sign", |op| Ok(sign(op.input(0)?))),
    one("Sin", |op| unary(op, Sin)),
    one("Sinh", |op| unary(op, Sinh)),
    one("Sqrt", |op| unary(op, Sqrt)),
    one("Sub", |op| binary(op, Sub)),
    one("Sum", |op| fold(op, Add)),
    one("Tan", |op| unary(op, Tan)),
    one("Where", |op| Ok(op.input(1)?.when(op.input(0)?, op.input(2)?))),
    one("Xor", |op| binary(op, Xor)),
];

pub fn unary(op: Call, function: ScalarOp) -> Result<Expr> {
    Ok(op.input(0)?.apply(function))
}

fn binary(op: Call, function: ScalarOp) -> Result<Expr> {
    Ok(op.input(0)?.combine(function, op.input(1)?))
}

fn fold(op: Call, function: ScalarOp) -> Result<Expr> {
    let inputs = op.all_inputs()?;
    Ok(inputs[1..].iter().fold(inputs[0], |total, &next| total.combine(function, next)))
}

fn bit_shift(op: Call) -> Result<Expr> {
    binary(op, if op.choice("direction", &["LEFT", "RIGHT"])? == "LEFT" { ShiftLeft } else { ShiftRight })
}

fn cast(op: Call, dtype: DType) -> Result<Expr> {
    // It concerns only a type that is not supported.
    op.ignore(&["round_mode"]);
    check_saturates(op, dtype)?;
    Ok(op.input(0)?.cast(dtype))
}

pub fn check_saturates(op: Call, dtype: DType) -> Result<()> {
    let is_float8 = dtype.is_float() && dtype.size() == 1;
    ensure!(op.flag("saturate", true) || !is_float8, "saturate=0 is not supported for {dtype}");
    Ok(())
}

fn clip(op: Call) -> Result<Expr> {
    let x = op.input(0)?;
    let bound =
        |name, position| anyhow::Ok(op.optional(position)?.or(op.float(name).map(|bound| x.number(bound))));
    let raised = bound("min", 1)?.map_or(x, |min| x.max(min));
    Ok(bound("max", 2)?.map_or(raised, |max| raised.min(max)))
}

fn is_infinite(op: Call) -> Result<Expr> {
    let x = op.input(0)?.widened();
    let detects = |name, infinity| x.equals(infinity) & op.scalar(DType::Bool, op.flag(name, true));
    Ok(detects("detect_positive", f64::INFINITY) | detects("detect_negative", f64::NEG_INFINITY))
}

fn modulo(op: Call) -> Result<Expr> {
    let [x, divisor] = op.inputs()?;
    Ok(if op.flag("fmod", false) { x.remainder(divisor) } else { floored_remainder(x, divisor) })
}

/// The remainder that has the sign of the divisor.
pub fn floored_remainder<'a>(x: Expr<'a>, divisor: Expr<'a>) -> Expr<'a> {
    let rest = x.remainder(divisor);
    let signs_differ = rest.lt(0.0).combine(Xor, divisor.lt(0.0));
    (rest + divisor).when(signs_differ & !rest.equals(0.0), rest)
}

fn power(op: Call) -> Result<Expr> {
    let [base, exponent] = op.inputs()?;
    let common = match (base.dtype(), exponent.dtype()) {
        (base, exponent) if base == exponent => base,
        (base, exponent) if base.is_integer() && exponent.is_float() => DType::F64,
        _ => base.widened().dtype(),
    };
    Ok(base.cast(common).pow(exponent.cast(common)).cast(base.dtype()))
}

pub fn sign(x: Expr) -> Expr {
    x.unless(x.gt(0.0), 1.0).unless(x.lt(0.0), -1.0)
}

/// `exp(x) - 1`. Near zero it is `2 tanh(x/2) / (1 - tanh(x/2))`, which cancels no digits.
pub fn expm1(x: Expr) -> Expr {
    let half = (x * 0.5).tanh();
    (2.0 * half / (1.0 - half)).when(x.abs().lt(1.0), x.exp() - 1.0)
}

/// `log(1 + x)`. Near zero it is `2 atanh(x / (2 + x))`, which loses no digits of `x`.
pub fn log1p(x: Expr) -> Expr {
    (2.0 * (x / (x + 2.0)).apply(Atanh)).when(x.abs().lt(0.5), (x + 1.0).log())
}
