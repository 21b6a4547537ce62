//! Operators on the bits of elements.

use super::{Operator, one};
use crate::call::{Call, missing, size};
use crate::expr::Expr;
use anyhow::{Context, Result, ensure};
use truexec_ir::{ReduceOp, ScalarOp};
use truexec_tensor::{DType, Tensor};

pub const OPERATORS: &[Operator] = &[
    one("BitCast", bit_cast).note("to or from a float, in the CPU segment"),
    one("Pack", pack),
    one("Unpack", unpack),
];

fn bit_cast(op: Call) -> Result<Expr> {
    let (x, dtype) = (op.input(0)?, op.dtype("to")?.with_context(|| missing("to"))?);
    ensure!(x.dtype().size() == dtype.size(), "{} and {dtype} differ in width", x.dtype());
    if !x.dtype().is_float() && !dtype.is_float() {
        return Ok(x.cast(dtype));
    }
    Ok(op.constant(Tensor::from_bytes(dtype, x.shape(), x.data()?.bytes().clone())?))
}

/// A way to write a number as `count` digits, the least first.
#[derive(Clone, Copy)]
pub struct Digits {
    pub radix: i64,
    pub count: usize,
}

impl Digits {
    pub fn bits(count: usize) -> Self {
        Self { radix: 2, count }
    }

    fn powers(self, op: Call) -> Result<Expr> {
        op.table(DType::I64, &[self.count], |place| self.radix.pow(place as u32))
    }

    /// Replaces each number on the last axis by its digits.
    pub fn spell<'a>(self, op: Call<'a>, numbers: Expr<'a>) -> Result<Expr<'a>> {
        let mut shape = numbers.shape_of_at_least(1)?;
        let numbers = numbers.cast(DType::I64).unsqueeze(shape.len())?;
        let digits = match self.radix.count_ones() {
            1 => {
                numbers.combine(ScalarOp::ShiftRight, op.iota(self.count)? * f64::from(self.radix.ilog2()))
                    & (self.radix - 1) as f64
            }
            _ => (numbers / self.powers(op)?).remainder(self.radix as f64),
        };
        shape.last_mut().into_iter().for_each(|length| *length *= self.count);
        digits.reshape(&shape)
    }

    /// Reads `length` numbers from the digits on the last axis. Missing digits are zeros.
    fn read<'a>(self, op: Call<'a>, digits: Expr<'a>, length: usize) -> Result<Expr<'a>> {
        let last = digits.rank() - 1;
        let padded = digits.cast(DType::I64).remap(last, length * self.count, 0, |place| place)?;
        let grouped = padded.reshape(&[&digits.shape()[..last], &[length, self.count]].concat())?;
        (grouped * self.powers(op)?).reduce_away(ReduceOp::Sum, &[last + 1])
    }
}

/// How codes make a group, and the bits of a group.
fn grouping(op: Call) -> Result<(Digits, Digits)> {
    let codes = match op.int("bits") {
        Some(bits @ 1..=8) => Digits { radix: 1 << bits, count: 1 },
        _ => Digits { radix: op.count("radix", None)? as i64, count: op.count("group_size", None)? },
    };
    let groups = codes.radix.checked_pow(codes.count as u32).filter(|_| (2..=256).contains(&codes.radix));
    Ok((
        codes,
        Digits::bits((groups.context("its radix or group size is out of range")? - 1).ilog2() as usize + 1),
    ))
}

fn pack(op: Call) -> Result<Expr> {
    let (x, (codes, group), dtype) =
        (op.input(0)?, grouping(op)?, op.dtype("output_type")?.unwrap_or(DType::U8));
    ensure!(matches!(dtype, DType::U8 | DType::U32), "it cannot pack into {dtype}");
    let (axis, word) = (op.axis(-1, x.rank())?, Digits::bits(8 * dtype.size()));
    let groups = x.shape()[axis].div_ceil(codes.count);
    let bits = group.spell(op, codes.read(op, x.move_axis(axis, x.rank() - 1)?, groups)?)?;
    word.read(op, bits, (groups * group.count).div_ceil(word.count))?
        .cast(dtype)
        .move_axis(x.rank() - 1, axis)
}

fn unpack(op: Call) -> Result<Expr> {
    let (x, (codes, group), count) = (op.input(0)?, grouping(op)?, size(op.input(1)?.int()?)?);
    ensure!(matches!(x.dtype(), DType::U8 | DType::U32), "it cannot unpack {}", x.dtype());
    let (axis, word) = (op.axis(-1, x.rank())?, Digits::bits(8 * x.dtype().size()));
    let (last, groups) = (x.rank() - 1, count.div_ceil(codes.count));
    let (needed, found) = ((groups * group.count).div_ceil(word.count), x.shape()[axis]);
    ensure!(needed == found, "{count} codes take {needed} words, but there are {found}");
    let numbers = group.read(op, word.spell(op, x.move_axis(axis, last)?)?, groups)?;
    codes.spell(op, numbers)?.slice(last, 0, count)?.cast(DType::U8).move_axis(last, axis)
}
