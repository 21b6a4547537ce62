//! Arithmetic on the lanes of a block.
//!
//! What networks spend time on has a loop that the compiler vectorizes. Everything else goes through
//! [`ScalarOp::apply`], which defines the operations.

use super::step::Axes;
use crate::math::{self, ROUNDER};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use truexec_ir::{ReduceOp, ScalarOp};
use truexec_tensor::{DType, Scalar};

/// What one pass over a block computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Function {
    Scalar(ScalarOp),
    /// An `F32` times its sigmoid. As one pass, its arithmetic hides the cache misses of the store that follows.
    Silu,
}

/// Applies `function` to operands of `dtype`. An operand that it lacks repeats the one before.
#[inline(always)]
#[expect(clippy::redundant_closure, reason = "only a closure can be forced into the loop")]
#[rustfmt::skip]
pub fn apply(function: Function, dtype: DType, operands: [&[u8]; 3], result: DType, target: &mut [u8]) {
    use ScalarOp::*;
    let [a, b, _] = operands;
    let Function::Scalar(op) = function else {
        return unary(a, target, #[inline(always)] |x: f32| x * math::sigmoid(x));
    };
    macro_rules! float {
        ($type:ty) => {
            match op {
                Neg => return unary(a, target, |x: $type| -x),
                Abs => return unary(a, target, <$type>::abs),
                IsNan => return unary(a, target, |x: $type| u8::from(x.is_nan())),
                Floor => return unary(a, target, <$type>::floor),
                Ceil => return unary(a, target, <$type>::ceil),
                Round => return unary(a, target, <$type>::round_ties_even),
                Sqrt => return unary(a, target, <$type>::sqrt),
                Log => return unary(a, target, <$type>::ln),
                Add => return binary(a, b, target, |x: $type, y| x + y),
                Sub => return binary(a, b, target, |x: $type, y| x - y),
                Mul => return binary(a, b, target, |x: $type, y| x * y),
                Div => return binary(a, b, target, |x: $type, y| x / y),
                Pow => return binary(a, b, target, <$type>::powf),
                Min => return binary(a, b, target, |x: $type, y| if x < y || x.is_nan() { x } else { y }),
                Max => return binary(a, b, target, |x: $type, y| if x > y || x.is_nan() { x } else { y }),
                _ => compare!($type),
            }
        };
    }
    macro_rules! integer {
        ($type:ty) => {
            match op {
                Add => return binary(a, b, target, <$type>::wrapping_add),
                Sub => return binary(a, b, target, <$type>::wrapping_sub),
                Mul => return binary(a, b, target, <$type>::wrapping_mul),
                Div => return binary(a, b, target, |x: $type, y| if y == 0 { 0 } else { x.wrapping_div(y) }),
                Min => return binary(a, b, target, <$type>::min),
                Max => return binary(a, b, target, <$type>::max),
                _ => compare!($type),
            }
        };
    }
    macro_rules! compare {
        ($type:ty) => {
            match op {
                Equal => return binary(a, b, target, |x: $type, y| u8::from(x == y)),
                Less => return binary(a, b, target, |x: $type, y| u8::from(x < y)),
                LessEqual => return binary(a, b, target, |x: $type, y| u8::from(x <= y)),
                _ => {}
            }
        };
    }
    match (op, dtype, result) {
        (Select, ..) if dtype.size() == 1 => return select::<u8>(operands, target),
        (Select, ..) if dtype.size() == 2 => return select::<u16>(operands, target),
        (Select, ..) if dtype.size() == 4 => return select::<u32>(operands, target),
        (Select, ..) => return select::<u64>(operands, target),
        (Exp, DType::F32, _) => return unary(a, target, #[inline(always)] |x| math::exp(x)),
        (Log, DType::F32, _) => return unary(a, target, #[inline(always)] |x| math::log(x)),
        (Atanh, DType::F32, _) => return unary(a, target, #[inline(always)] |x| math::atanh(x)),
        (Erf, DType::F32, _) => return unary(a, target, #[inline(always)] |x| math::erf(x)),
        (Tanh, DType::F32, _) => return unary(a, target, #[inline(always)] |x| math::tanh(x)),
        (Sigmoid, DType::F32, _) => return unary(a, target, #[inline(always)] |x| math::sigmoid(x)),
        (Sin | Cos, DType::F32, _) if are_moderate_angles(cast_slice(a)) => {
            let half_turns = if op == Sin { 0.0 } else { 0.5 };
            return unary(a, target, #[inline(always)] |x| math::sine(x, half_turns));
        }
        (Quantize, DType::F32, DType::I8) => return unary(a, target, |x| quantize(x, -128.0, 127.0)),
        (Quantize, DType::F32, DType::U8) => return unary(a, target, |x| quantize(x, 0.0, 255.0)),
        (Not, DType::Bool, _) => return unary(a, target, |x: u8| x ^ 1),
        (And | Min, DType::Bool, _) => return binary(a, b, target, |x: u8, y| x & y),
        (Or | Max, DType::Bool, _) => return binary(a, b, target, |x: u8, y| x | y),
        (_, DType::F32, _) => float!(f32),
        (_, DType::F64, _) => float!(f64),
        (_, DType::I32, _) => integer!(i32),
        (_, DType::I64, _) => integer!(i64),
        (_, DType::I8, _) => integer!(i8),
        (_, DType::U8, _) => integer!(u8),
        _ => {}
    }
    one_by_one(op, dtype, [a, b], result, target);
}

#[inline(always)]
fn are_moderate_angles(angles: &[f32]) -> bool {
    // Without an early exit, it vectorizes.
    angles.iter().fold(true, |all, x| all & (x.abs() <= math::MAX_ANGLE))
}

/// Fills `target` with the results of a binary `op`. All three are aligned, and of `dtype`.
pub fn combine(op: ScalarOp, dtype: DType, [a, b]: [&[u8]; 2], target: &mut [u8]) {
    apply(Function::Scalar(op), dtype, [a, b, b], dtype, target);
}

fn one_by_one(op: ScalarOp, dtype: DType, [a, b]: [&[u8]; 2], result: DType, target: &mut [u8]) {
    let pairs = a.chunks_exact(dtype.size()).zip(b.chunks_exact(dtype.size()));
    for (cell, (x, y)) in target.chunks_exact_mut(result.size()).zip(pairs) {
        let arguments = [Scalar::read(dtype, x), Scalar::read(dtype, y)];
        op.apply(&arguments[..op.arity()], result).write(result, cell);
    }
}

#[inline(always)]
fn quantize(x: f32, least: f32, greatest: f32) -> u8 {
    if x.is_nan() { 0 } else { (x.clamp(least, greatest) + ROUNDER).to_bits() as u8 }
}

#[inline(always)]
fn unary<S: Pod, T: Pod>(a: &[u8], target: &mut [u8], function: impl Fn(S) -> T) {
    for (cell, &x) in cast_slice_mut(target).iter_mut().zip(cast_slice(a)) {
        *cell = function(x);
    }
}

#[inline(always)]
fn binary<S: Pod, T: Pod>(a: &[u8], b: &[u8], target: &mut [u8], function: impl Fn(S, S) -> T) {
    for ((cell, &x), &y) in cast_slice_mut(target).iter_mut().zip(cast_slice(a)).zip(cast_slice(b)) {
        *cell = function(x, y);
    }
}

#[inline(always)]
fn select<T: Pod>([conditions, a, b]: [&[u8]; 3], target: &mut [u8]) {
    let choices = cast_slice::<_, T>(a).iter().zip(cast_slice::<_, T>(b));
    for ((cell, &condition), (&x, &y)) in cast_slice_mut(target).iter_mut().zip(conditions).zip(choices) {
        *cell = std::hint::select_unpredictable(condition != 0, x, y);
    }
}

/// Combines a block along the axis that is not `kept`.
#[inline(always)]
pub fn reduce(op: ReduceOp, dtype: DType, block: &[u8], kept: Axes, target: &mut [u8]) {
    macro_rules! with {
        ($function:expr) => {
            return reduce_with(cast_slice(block), kept, cast_slice_mut(target), $function)
        };
    }
    match (op, dtype) {
        (ReduceOp::Sum, DType::F32) => with!(|x: f32, y| x + y),
        (ReduceOp::Min, DType::F32) => with!(min_or_nan),
        (ReduceOp::Max, DType::F32) => with!(max_or_nan),
        (ReduceOp::Sum, DType::F64) => with!(|x: f64, y| x + y),
        (ReduceOp::Sum, DType::I32) => with!(i32::wrapping_add),
        (ReduceOp::Sum, DType::I64) => with!(i64::wrapping_add),
        (ReduceOp::Min, DType::I64) => with!(i64::min),
        (ReduceOp::Max, DType::I64) => with!(i64::max),
        _ => {}
    }
    let (size, results) = (dtype.size(), target.len() / dtype.size());
    let count = block.len() / target.len();
    for (result, cell) in target.chunks_exact_mut(size).enumerate() {
        let lane = |k: usize| if kept == Axes::ROWS { result * count + k } else { k * results + result };
        let elements = (0..count).map(|k| Scalar::read(dtype, &block[lane(k) * size..][..size]));
        elements.fold(op.identity(dtype), |total, x| op.step().apply(&[total, x], dtype)).write(dtype, cell);
    }
}

/// Combines `rows` of `f32` where they lie. One that is missing has `fill` in every column.
#[inline(always)]
pub fn pool<'a>(op: ReduceOp, rows: impl Iterator<Item = Option<&'a [u8]>>, fill: f32, target: &mut [f32]) {
    target.fill(op.identity(DType::F32).to_f64() as f32);
    for row in rows {
        match op {
            ReduceOp::Sum => combine_row(row, fill, target, |x, y| x + y),
            ReduceOp::Product => combine_row(row, fill, target, |x, y| x * y),
            ReduceOp::Min => combine_row(row, fill, target, min_or_nan),
            ReduceOp::Max => combine_row(row, fill, target, max_or_nan),
        }
    }
}

#[inline(always)]
fn combine_row(row: Option<&[u8]>, fill: f32, target: &mut [f32], combine: impl Fn(f32, f32) -> f32) {
    let Some(row) = row else { return target.iter_mut().for_each(|cell| *cell = combine(*cell, fill)) };
    for (cell, &bytes) in target.iter_mut().zip(row.as_chunks().0) {
        *cell = combine(*cell, f32::from_ne_bytes(bytes));
    }
}

#[inline(always)]
fn min_or_nan(x: f32, y: f32) -> f32 {
    if x < y || x.is_nan() { x } else { y }
}

#[inline(always)]
fn max_or_nan(x: f32, y: f32) -> f32 {
    if x > y || x.is_nan() { x } else { y }
}

/// Long runs are combined in parts of this many, so that the error of a sum grows slowly.
pub const PART: usize = 512;

#[inline(always)]
fn reduce_with<T: Copy>(block: &[T], kept: Axes, target: &mut [T], combine: impl Fn(T, T) -> T + Copy) {
    if kept == Axes::ROWS {
        let rows = block.chunks_exact(block.len() / target.len());
        for (cell, row) in target.iter_mut().zip(rows) {
            *cell = reduce_run(row, combine);
        }
        return;
    }
    let mut parts = block.chunks(PART * target.len());
    combine_rows(parts.next().expect("a block has a row"), target, combine);
    for part in parts {
        let mut totals = target.to_vec();
        combine_rows(part, &mut totals, combine);
        target.iter_mut().zip(totals).for_each(|(cell, total)| *cell = combine(*cell, total));
    }
}

#[inline(always)]
fn combine_rows<T: Copy>(rows: &[T], target: &mut [T], combine: impl Fn(T, T) -> T) {
    let (first, rest) = rows.split_at(target.len());
    target.copy_from_slice(first);
    for row in rest.chunks_exact(first.len()) {
        for (cell, &x) in target.iter_mut().zip(row) {
            *cell = combine(*cell, x);
        }
    }
}

/// Combines a run that is not empty, in an order that vectorizes.
#[inline(always)]
pub fn reduce_run<T: Copy>(run: &[T], combine: impl Fn(T, T) -> T + Copy) -> T {
    const WIDTH: usize = 16;
    let (whole, rest) = run.split_at(run.len() / WIDTH * WIDTH);
    let mut total = rest.iter().copied().reduce(combine);
    for part in whole.chunks(PART * WIDTH) {
        let mut totals = [part[0]; WIDTH];
        combine_rows(part, &mut totals, combine);
        total = totals.into_iter().chain(total).reduce(combine);
    }
    total.expect("the run is not empty")
}
