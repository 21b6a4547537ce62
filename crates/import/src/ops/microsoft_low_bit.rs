//! ONNX Runtime's operators on weights of 2 to 8 bits, which have a scale for each block.

use super::packing::Digits;
use super::quantization::{block_along, dequantize_blocks, packed_in_blocks, spread_blocks};
use super::{Operator, one};
use crate::call::{Call, axis, missing};
use crate::expr::Expr;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use truexec_ir::Blocks;
use truexec_onnx::NarrowType;
use truexec_tensor::{DType, Tensor};

pub const OPERATORS: &[Operator] = &[
    one("com.microsoft.GatherBlockQuantized", gather),
    one("com.microsoft.MatMulBlockQuantizedFp4Weight", nvfp4_matmul),
    one("com.microsoft.MatMulBlockQuantizedFp8Weight", fp8_matmul),
    one("com.microsoft.MatMulBnb4", bitsandbytes_matmul),
    one("com.microsoft.MatMulNBits", integer_matmul).note("also with GPTQ's `g_idx`"),
];

/// The magnitudes of bitsandbytes' FP4, in twelfths. The fourth bit is the sign.
const BITSANDBYTES_FP4: [f64; 8] = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];
/// NormalFloat4: quantiles of the normal distribution, scaled to end at one.
const NF4: [f64; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// The numbers of `bits` that the bytes on the last axis hold, from their low bits up.
fn unpacked<'a>(op: Call<'a>, bytes: Expr<'a>, bits: usize) -> Result<Expr<'a>> {
    ensure!(matches!(bits, 2 | 4 | 8), "weights of {bits} bits are not supported");
    ensure!(bytes.dtype() == DType::U8, "packed weights must be uint8, not {}", bytes.dtype());
    Digits { radix: 1 << bits, count: 8 / bits }.spell(op, bytes)
}

/// A number for each `block` of `axis`, at each of its `length` positions. Numbers beyond those are padding.
fn spread(x: Expr, axis: usize, length: usize, block: usize) -> Result<Expr> {
    x.slice(axis, 0, length.div_ceil(block))?.remap(axis, length, 0, |place| place.floor_div(block))
}

/// `x` times the transpose of `weights[N, K]`, and the bias at `position`.
fn linear<'a>(op: Call<'a>, x: Expr<'a>, weights: Expr<'a>, position: usize) -> Result<Expr<'a>> {
    Ok(x.matmul(weights.cast(x.dtype()).move_axis(0, 1)?)?.plus(op.optional(position)?))
}

/// The weights are `[N, blocks, bytes]`, with a scale and a zero point for each block.
fn integer_matmul<'a>(op: Call<'a>) -> Result<Expr<'a>> {
    // It allows activations to be rounded, and never asks for it.
    op.ignore(&["accuracy_level"]);
    ensure!(
        !op.flag("weight_prepacked", false),
        "its weights are laid out for one device; quantize it without prepacking"
    );
    let [x, packed, scales] = op.inputs()?;
    let (k, n) = (op.count("K", None)?, op.count("N", None)?);
    let (bits, block) = (op.count("bits", Some(4))?, op.count("block_size", None)?);
    let numbers = |x: Expr<'a>| {
        let rows = x.reshape(&[n, x.elements() / n])?;
        anyhow::Ok(if x.dtype() == DType::U8 { unpacked(op, rows, bits)? } else { rows }.as_float())
    };
    let last = x.shape_of_at_least(1)?.len() - 1;
    ensure!(x.shape()[last] == k, "K is {k}, but its input has {} channels", x.shape()[last]);
    let g_idx = op.optional(4)?.map(|g_idx| g_idx.flattened()?.slice(0, 0, k)).transpose()?;
    if matches!(bits, 4 | 8)
        && packed.dtype() == DType::U8
        && block.is_multiple_of(2)
        && let Some(order) = g_idx.map_or(Some(Vec::new()), |g_idx| order_of_blocks(g_idx, block))
    {
        // The last block may be padded, and then meets zeros.
        let (count, length) = (k.div_ceil(block), k.next_multiple_of(block));
        let (mut x, mut codes) = (x, packed.reshape(&[n, length * bits / 8])?);
        if !order.is_sorted() {
            let order =
                op.table(DType::I64, &[length], |place| *order.get(place).unwrap_or(&place) as i64)?;
            x = x.take(last, order.slice(0, 0, k)?)?;
            codes = unpacked(op, codes, bits)?.take(1, order)?.pack(bits)?;
        }
        let zeros = op.optional(3)?.map(|zeros| numbers(zeros)?.slice(1, 0, count)).transpose()?;
        let weights = codes.dequantize(Blocks { bits, size: block }, scales.reshape(&[n, count])?, zeros)?;
        return linear(op, x.remap(last, length, 0, |channel| channel)?, weights, 5);
    }
    let by_block = |x: Expr<'a>| g_idx.map_or_else(|| spread(x, 1, k, block), |g_idx| x.take(1, g_idx));
    let steps = numbers(packed)?.slice(1, 0, k)?;
    let middle = steps.number(2f64.powi(bits.min(8) as i32 - 1));
    let zeros = op.optional(3)?.map_or(Ok(middle), |zeros| by_block(numbers(zeros)?))?;
    linear(op, x, (steps - zeros) * by_block(numbers(scales)?)?, 5)
}

/// The order of the channels that makes whole blocks of those to which GPTQ's `g_idx` gives one scale, if there is one.
fn order_of_blocks(g_idx: Expr, size: usize) -> Option<Vec<usize>> {
    let blocks = g_idx.is_constant().then(|| g_idx.ints().ok())??;
    let order = (0..blocks.len()).sorted_by_key(|&channel| blocks[channel]).collect_vec();
    order
        .iter()
        .enumerate()
        .all(|(place, &channel)| blocks[channel] == (place / size) as i64)
        .then_some(order)
}

/// The weights are one run of codes, the high half of a byte first.
fn bitsandbytes_matmul(op: Call) -> Result<Expr> {
    // It concerns only gradients.
    op.ignore(&["training_mode"]);
    let [x, packed, maxima] = op.inputs()?;
    let (k, n, block) = (op.count("K", None)?, op.count("N", None)?, op.count("block_size", None)?);
    let codebook = match op.int("quant_type").with_context(|| missing("quant_type"))? {
        0 => op.table(DType::F32, &[16], |code| {
            BITSANDBYTES_FP4[code % 8] / if code < 8 { 12.0 } else { -12.0 }
        }),
        1 => op.table(DType::F32, &[16], |code| NF4[code]),
        other => bail!("quant_type {other} is not supported; these are: 0 (FP4), 1 (NF4)"),
    }?;
    let codes = unpacked(op, packed.flattened()?.unsqueeze(1)?, 4)?.reversed(1)?.flattened()?;
    let scales = spread(maxima.flattened()?.as_float(), 0, n * k, block)?;
    let weights = (codebook.take(0, codes.slice(0, 0, n * k)?)? * scales).reshape(&[n, k])?.cast(x.dtype());
    x.matmul(if op.flag("transB", true) { weights.move_axis(0, 1)? } else { weights })
}

fn block_scaled<'a>(
    op: Call<'a>,
    weights: Expr<'a>,
    scales: Expr<'a>,
    default_block: usize,
) -> Result<Expr<'a>> {
    let block = block_along(1, op.count("block_size", Some(default_block))?, 2);
    Ok(weights.as_float() * spread_blocks(scales.as_float(), &weights.dims::<2>()?, &block)?)
}

fn nvfp4_matmul(op: Call) -> Result<Expr> {
    let [x, packed, scale_bytes, global_scale] = op.inputs()?;
    // The activations' scale has no effect where only the weights are quantized.
    op.item(4);
    let values = NarrowType::Float4E2M1.values();
    let weights = op.table(DType::F32, &[16], |code| values[code])?.take(0, unpacked(op, packed, 4)?)?;
    let every_e4m3 = op.constant(Tensor::from_bytes(DType::F8E4M3, [256], Vec::from_iter(0..=u8::MAX))?);
    let scales = every_e4m3.as_float().take(0, scale_bytes)? * global_scale.only()?;
    linear(op, x, block_scaled(op, weights, scales, 16)?, 5)
}

fn fp8_matmul(op: Call) -> Result<Expr> {
    let [mut x, weights, scales] = op.inputs()?;
    if let Some(scale) = op.optional(3)?.map(Expr::only).transpose()? {
        x = ((x.as_float() / scale).quantize(DType::F8E4M3).as_float() * scale).cast(x.dtype());
    }
    linear(op, x, block_scaled(op, weights, scales, 128)?, 4)
}

/// The table has a scale and a zero point for each block of one axis. Its bytes may each hold several numbers.
fn gather<'a>(op: Call<'a>) -> Result<Expr<'a>> {
    let [table, indices, scales] = op.inputs()?;
    let (bits, block) = (op.count("bits", Some(4))?, op.count("block_size", Some(128))?);
    let is_packed = op.narrow_type(0).is_none() && !table.dtype().is_float();
    let named = |name, default| axis(op.int(name).unwrap_or(default), table.rank());
    let (picked, blocked) = (named("gather_axis", 0)?, named("quantize_axis", 1)?);
    let numbers = |x: Expr<'a>| anyhow::Ok(if is_packed { unpacked(op, x, bits)? } else { x }.as_float());
    let steps = numbers(table)?;
    if let (&[_, width], 0, 1) = (&steps.shape()[..], picked, blocked) {
        let zeros =
            op.optional(3)?.map(|zeros| numbers(zeros)?.slice(1, 0, width.div_ceil(block))).transpose()?;
        let kept = match is_packed && bits >= 4 {
            true => Some(dequantize_blocks(table, Blocks { bits, size: block }, scales, zeros)?),
            false => packed_in_blocks(op, table, scales, zeros, block)?,
        };
        if let Some(table) = kept {
            return table.take(0, indices);
        }
    }
    let by_block = |x: Expr<'a>| spread(x, blocked, steps.shape()[blocked], block);
    let middle = steps.number(if is_packed { 1 << (bits - 1) } else { 0 });
    let zeros = op.optional(3)?.map_or(Ok(middle), |zeros| by_block(numbers(zeros)?))?;
    ((steps - zeros) * by_block(scales.as_float())?).cast(scales.dtype()).take(picked, indices)
}
