//! TensorRT's own Q/DQ operators, which TensorRT Model Optimizer and Transformer Engine export.

use super::quantization::{
    Format, block_along, dequantize, dequantize_linear, quantize_linear, quantize_to, spread_blocks,
};
use super::{Operator, many, one, wide};
use crate::call::{Call, missing, size};
use crate::expr::Expr;
use anyhow::{Context, Result, bail, ensure};
use itertools::{Itertools, izip};
use std::f64::consts::LOG2_E;
use truexec_ir::ReduceOp;
use truexec_onnx::NarrowType;
use truexec_tensor::DType;

pub const OPERATORS: &[Operator] = &[
    one("TRT_BlockDequantize", |op| dequantize(op, |scale| spread_over_input(op, scale))),
    one("TRT_BlockQuantize", block_quantize),
    many("TRT_DynamicQuantize", dynamic_quantize),
    many("TRT_FP4DynamicQuantize", nvfp4_quantize),
    wide("TRT_FP4QDQ", nvfp4_round_trip),
    one("TRT_FP8DequantizeLinear", |op| dequantize_from(op, DType::F8E4M3)),
    one("TRT_FP8QuantizeLinear", |op| quantize_as(op, FP8)),
    one("TRT_INT4DequantizeLinear", |op| dequantize_from(op, DType::I8)),
    one("TRT_INT4QuantizeLinear", |op| quantize_as(op, Format::Narrow(NarrowType::Int4))),
    one("TRT_MXFP8DequantizeLinear", |op| dequantize_from(op, DType::F8E4M3)),
    many("TRT_MXFP8DynamicQuantize", mxfp8_quantize),
    one("TRT_MXFP8QuantizeLinear", |op| quantize_as(op, FP8)),
    one("trt.DequantizeLinear", dequantize_linear),
    one("trt.QuantizeLinear", quantize_linear),
];

const FP4: Format = Format::Narrow(NarrowType::Float4E2M1);
const FP8: Format = Format::Native(DType::F8E4M3);
const E8M0: Format = Format::Narrow(NarrowType::Float8E8M0);
const FP4_MAX: f64 = 6.0;
const FP8_MAX: f64 = 448.0;

/// Accepts the attribute `name` only if it repeats the format that the operator's name gives.
fn check_format(op: Call, name: &'static str, format: Format) -> Result<()> {
    ensure!(
        Format::stated(op, name)?.is_none_or(|stated| stated == format),
        "its `{name}` is not its own type"
    );
    Ok(())
}

fn quantize_as(op: Call, format: Format) -> Result<Expr> {
    check_format(op, "output_dtype", format)?;
    quantize_to(op, format)
}

fn dequantize_from(op: Call, held_as: DType) -> Result<Expr> {
    let dtype = op.input(0)?.dtype();
    ensure!(dtype == held_as, "its input is {dtype}; finish the export, which quantizes the weights");
    dequantize_linear(op)
}

/// The attribute `block_shape`, in which -1 stands for the whole axis.
fn block_shape(op: Call) -> Result<Vec<usize>> {
    let (shape, stated) =
        (op.input(0)?.shape(), op.ints("block_shape").with_context(|| missing("block_shape"))?);
    ensure!(stated.len() == shape.len() && !stated.contains(&0), "`block_shape` needs a size for each axis");
    izip!(stated, shape)
        .map(|(block, whole)| if block == -1 { Ok(whole.max(1)) } else { size(block) })
        .collect()
}

fn spread_over_input<'a>(op: Call<'a>, scale: Expr<'a>) -> Result<Expr<'a>> {
    spread_blocks(scale, &op.input(0)?.shape(), &block_shape(op)?)
}

fn block_quantize(op: Call) -> Result<Expr> {
    let x = op.input(0)?.as_float();
    let steps = x / spread_over_input(op, op.input(1)?.cast(x.dtype()))?;
    Format::stated(op, "output_dtype")?.unwrap_or(FP8).round(steps, None)
}

/// How each block of a tensor is scaled so that its absolute maximum fills a format.
struct BlockScaling<'a> {
    block: Vec<usize>,
    data_format: Format,
    scale_format: Format,
    /// What the blocks' scales are themselves divided by, in double quantization.
    global_scale: Option<Expr<'a>>,
}

struct BlockScaled<'a> {
    data: Expr<'a>,
    scales: Expr<'a>,
    /// What each element of `data` is multiplied by to get the input back.
    factors: Expr<'a>,
}

impl<'a> BlockScaling<'a> {
    fn quantize(self, op: Call<'a>) -> Result<BlockScaled<'a>> {
        let x = op.input(0)?.as_float();
        let format_max = match self.data_format {
            FP4 => FP4_MAX,
            FP8 => FP8_MAX,
            _ => bail!("it can quantize only to FP4 and FP8"),
        };
        let global_scale = self.global_scale.map_or(Ok(x.number(1)), |scale| scale.cast(x.dtype()).only())?;
        let exact = self.block_maxima(x.abs())? / format_max / global_scale;
        let scales = match self.scale_format {
            E8M0 => next_power_of_two(op, exact)?,
            Format::Native(dtype) if dtype.is_float() => exact.cast(dtype),
            _ => bail!("its scales must be floats"),
        };
        let factors = spread_blocks(scales.cast(x.dtype()) * global_scale, &x.shape(), &self.block)?;
        let data = self.data_format.round((x / factors).unless(factors.equals(0.0), 0.0), None)?;
        Ok(BlockScaled { data, scales, factors })
    }

    fn block_maxima(&self, x: Expr<'a>) -> Result<Expr<'a>> {
        let rank = x.rank();
        let counts = izip!(x.shape(), &self.block).map(|(size, &block)| size.div_ceil(block)).collect_vec();
        let blocks = x.padded(&[&counts[..], &self.block].concat(), 0, |at| {
            (0..rank)
                .map(|axis| at[axis].clone() * self.block[axis] as i64 + at[rank + axis].clone())
                .collect()
        })?;
        blocks.reduce_away(ReduceOp::Max, &(rank..2 * rank).collect_vec())
    }
}

/// Rounds up to E8M0. The logarithm only proposes a power, since it is not exact.
fn next_power_of_two<'a>(op: Call<'a>, x: Expr<'a>) -> Result<Expr<'a>> {
    let values = NarrowType::Float8E8M0.values();
    let powers = op.table(x.dtype(), &[values.len() - 1], |code| values[code])?;
    let code = ((x.log() * LOG2_E).round() + 127.0).cast(DType::I32).clamp(0.0, 253.0);
    let nearest = powers.take(0, code)?;
    Ok((nearest * 2.0).when(nearest.lt(x), nearest))
}

fn dynamic_quantize(op: Call) -> Result<Vec<Expr>> {
    let scaling = BlockScaling {
        block: block_shape(op)?,
        data_format: Format::stated(op, "output_type")?.with_context(|| missing("output_type"))?,
        scale_format: Format::stated(op, "scale_type")?.unwrap_or(Format::Native(DType::F32)),
        global_scale: op.optional(1)?,
    };
    scaling.quantize(op).map(|scaled| vec![scaled.data, scaled.scales])
}

fn stated_block(op: Call, default_axis: i64, default_size: usize) -> Result<Vec<usize>> {
    let rank = op.input(0)?.rank();
    Ok(block_along(op.axis(default_axis, rank)?, op.count("block_size", Some(default_size))?, rank))
}

fn mxfp8_quantize(op: Call) -> Result<Vec<Expr>> {
    check_format(op, "output_dtype", FP8)?;
    let block = stated_block(op, -1, 32)?;
    let scaling = BlockScaling { block, data_format: FP8, scale_format: E8M0, global_scale: None };
    scaling.quantize(op).map(|scaled| vec![scaled.data, scaled.scales])
}

fn nvfp4<'a>(op: Call<'a>, default_axis: i64, global_scale: Expr<'a>) -> Result<BlockScaled<'a>> {
    let block = stated_block(op, default_axis, 16)?;
    BlockScaling { block, data_format: FP4, scale_format: FP8, global_scale: Some(global_scale) }.quantize(op)
}

fn nvfp4_quantize(op: Call) -> Result<Vec<Expr>> {
    check_format(op, "scale_type", FP8)?;
    nvfp4(op, 1, op.input(1)?).map(|scaled| vec![scaled.data, scaled.scales])
}

/// Marks the weights that the exporter's last step would store as NVFP4.
fn nvfp4_round_trip(op: Call) -> Result<Expr> {
    let x = op.input(0)?;
    let max = x.abs().reduce_away(ReduceOp::Max, &(0..x.rank()).collect_vec())?;
    let scaled = nvfp4(op, -1, (max / (FP4_MAX * FP8_MAX)).unless(max.equals(0.0), 1.0))?;
    Ok(scaled.data.cast(scaled.factors.dtype()) * scaled.factors)
}
