//! Every operation on elements, and every cast, for each type at the edges of its range.

use crate::{Case, Sketch};
use anyhow::Result;
use truexec_ir::ScalarOp::{self, *};
use truexec_ir::Value;
use truexec_report::Precision;
use truexec_tensor::DType::{self, *};
use truexec_tensor::{Scalar, Tensor};

const TYPES: [DType; 15] = [Bool, U8, I8, U16, I16, U32, I32, U64, I64, F8E4M3, F8E5M2, F16, Bf16, F32, F64];

#[rustfmt::skip]
const OPERATIONS: [ScalarOp; 40] = [
    Neg, Abs, Not, IsNan, Floor, Ceil, Round, Sqrt, Exp, Log, Erf, Sigmoid, Sin, Cos, Tan, Asin, Acos, Atan, Sinh,
    Cosh, Tanh, Asinh, Acosh, Atanh, Add, Sub, Mul, Div, Rem, Pow, Min, Max, And, Or, Xor, ShiftLeft, ShiftRight,
    Equal, Less, LessEqual,
];

pub fn cases() -> Vec<Case> {
    let case = |dtype: DType| {
        let tolerance = if dtype == F64 { 1e-12 } else { 2e-6 };
        let casts =
            Case::new(&format!("cast/{dtype}"), Precision::Fp32, 0.0, move |sketch| casts(sketch, dtype));
        let draw = move |sketch: &mut Sketch| operations(sketch, dtype);
        // 8-bit floats are for storage only.
        let computes = !matches!(dtype, F8E4M3 | F8E5M2);
        [
            Some(casts),
            computes.then(|| Case::new(&format!("scalar/{dtype}"), Precision::Fp32, tolerance, draw)),
        ]
    };
    let whole = Case::new("scalar/whole_quotients", Precision::Fp16, 0.0, whole_quotients);
    let gelu = Case::new("scalar/gelu", Precision::Fp16, 2e-3, gelu);
    TYPES.into_iter().flat_map(case).flatten().chain([whole, gelu]).collect()
}

/// Through the bend, and on to where a polynomial would turn back and a square overflow.
fn gelu(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let near = Tensor::from_fn(F32, [256], |k| (k as f64 / 32.0 - 5.0).into());
    let far = Tensor::from_fn(F32, [256], |k| (3.0 * (-1.3f64).powi(k as i32)).into());
    let mut results = Vec::new();
    for tensor in [near, far] {
        let x = sketch.given(tensor);
        results.push(sketch.gelu(x)?);
    }
    Ok(results)
}

/// Exact multiples of a divisor whose reciprocal is rounded down, known in the build and only in the run.
fn whole_quotients(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let x = sketch.given(Tensor::from_fn(F32, [64], |k| (41.0 * k as f64).into()));
    let divisor = sketch.given(Tensor::from_fn(F32, [1], |_| 41.0.into()));
    let quotients = [sketch.map_scalar(Div, x, 41.0)?, sketch.map(Div, &[x, divisor])?];
    Ok(vec![sketch.map(Floor, &[quotients[0]])?, sketch.cast(quotients[1], I64)?])
}

fn edges(dtype: DType) -> Vec<Scalar> {
    let floats = [
        0.0,
        -0.25,
        0.5,
        1.0,
        -1.0,
        1.5,
        2.5,
        -3.5,
        17.0,
        -300.0,
        f64::INFINITY,
        f64::NEG_INFINITY,
        f64::NAN,
    ];
    match dtype.integer_range() {
        Some((least, greatest)) => [least, greatest, -7, -1, 0, 1, 2, 3, 8, 33, 300].map(Scalar::Int).into(),
        None => floats.map(Scalar::Float).into(),
    }
}

fn operations(sketch: &mut Sketch, dtype: DType) -> Result<Vec<Value>> {
    let values = edges(dtype);
    let count = values.len();
    let [x, y] =
        [[count, 1], [1, count]].map(|shape| sketch.given(Tensor::from_fn(dtype, shape, |at| values[at])));
    // The evaluator limits exponents to 32 bits, and so do networks.
    let small = sketch.integers(dtype, &[1, count], 0..7);
    let is_less = sketch.map(Less, &[x, y])?;
    let mut outputs = vec![sketch.map(Select, &[is_less, x, y])?];
    for op in OPERATIONS.into_iter().filter(|op| op.accepts(dtype)) {
        let second = if op == Pow && dtype.is_integer() { small } else { y };
        outputs.push(sketch.map(op, &[x, second][..op.arity()])?);
    }
    Ok(outputs)
}

fn casts(sketch: &mut Sketch, dtype: DType) -> Result<Vec<Value>> {
    let values = edges(dtype);
    let x = sketch.given(Tensor::from_fn(dtype, [values.len()], |at| values[at]));
    let mut outputs: Vec<_> = TYPES.iter().map(|&to| sketch.cast(x, to)).collect::<Result<_>>()?;
    for to in [I8, U8, I16, F8E4M3].into_iter().filter(|_| dtype.is_float()) {
        outputs.push(sketch.quantize(x, to)?);
    }
    Ok(outputs)
}
