//! Weights that are packed in blocks of 4-bit or 8-bit codes.

use super::Builder;
use crate::{Blocks, Index, Op, ScalarOp, Value};
use anyhow::{Context, Result, ensure};
use truexec_tensor::{DType, Dims};

impl Builder {
    /// The floats that `codes` stand for; see [`Op::Dequantize`]. They have the type of the scales.
    pub fn dequantize(
        &mut self,
        blocks: Blocks,
        codes: Value,
        scales: Value,
        zeros: Option<Value>,
    ) -> Result<Value> {
        let per_block: Vec<_> = [scales].into_iter().chain(zeros).collect();
        let dtype = self.common_dtype(&per_block)?;
        ensure!(matches!(blocks.bits, 4 | 8), "codes of {} bits cannot stay packed", blocks.bits);
        ensure!(self.dtype(codes) == DType::U8 && dtype.is_float(), "codes must be uint8, and scales floats");
        let (&bytes, rows) = self.shape(codes).split_last().context("packed codes need an axis")?;
        let shape = [rows, &[bytes * blocks.per_byte()]].concat();
        for &parameter in &per_block {
            let given = self.shape(parameter);
            let fits = given.split_last().is_some_and(|(count, leading)| {
                leading == rows && count.checked_mul(blocks.size) == Some(shape[rows.len()])
            });
            ensure!(fits, "{} is not one number for each {} of {}", Dims(given), blocks.size, Dims(&shape));
        }
        self.push(Op::Dequantize(blocks), &[&[codes], &per_block[..]].concat(), dtype, &shape)
    }

    /// What [`Op::Dequantize`] makes of `inputs`, spelled in elementwise nodes.
    pub fn unpack(&mut self, blocks: Blocks, inputs: &[Value]) -> Result<Value> {
        use ScalarOp::{And, Mul, ShiftRight, Sub};
        let (mut shape, dtype) = (self.shape(inputs[1]).to_vec(), self.dtype(inputs[1]));
        let last = shape.len() - 1;
        shape[last] *= blocks.size;
        let mut repeated = |value: Value, times: usize, dtype: DType| {
            let mut coordinates = Index::axes(&shape);
            coordinates[last] = coordinates[last].floor_div(times);
            let spread = self.view(value, &shape, coordinates)?;
            self.cast(spread, dtype)
        };
        let mut codes = repeated(inputs[0], blocks.per_byte(), DType::I32)?;
        let scales = repeated(inputs[1], blocks.size, DType::F32)?;
        let zeros = inputs.get(2).map(|&zeros| repeated(zeros, blocks.size, DType::F32)).transpose()?;
        if blocks.per_byte() > 1 {
            let places = self.iota(blocks.per_byte())?;
            let places = self.cast(places, DType::I32)?;
            let shifts = self.map_scalar(Mul, places, blocks.bits as i64)?;
            let place = Index::var(last, shape[last]).modulo(blocks.per_byte());
            let shifts = self.view(shifts, &shape, vec![place])?;
            let shifted = self.map(ShiftRight, &[codes, shifts])?;
            codes = self.map_scalar(And, shifted, (1 << blocks.bits) - 1)?;
        }
        let zeros = zeros.unwrap_or_else(|| self.scalar(DType::F32, f64::from(blocks.middle())));
        let codes = self.cast(codes, DType::F32)?;
        let steps = self.map(Sub, &[codes, zeros])?;
        let weights = self.map(Mul, &[steps, scales])?;
        self.cast(weights, dtype)
    }

    /// Packs integer `codes` of `bits` along their last axis, as [`Op::Dequantize`] takes them.
    pub fn pack(&mut self, codes: Value, bits: usize) -> Result<Value> {
        let codes = self.cast(codes, DType::I32)?;
        if bits == 8 {
            return self.cast(codes, DType::U8);
        }
        let last = self.shape(codes).len().saturating_sub(1);
        let pairs = self.shape(codes).last().map_or(0, |length| length / 2);
        let (low, high) = (self.slice(codes, last, 0, pairs, 2)?, self.slice(codes, last, 1, pairs, 2)?);
        let high = self.map_scalar(ScalarOp::Mul, high, 16)?;
        let bytes = self.map(ScalarOp::Add, &[low, high])?;
        self.cast(bytes, DType::U8)
    }
}
