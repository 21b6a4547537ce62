//! Quantized tensors, spelled so that the planner finds the 8-bit GEMMs in them.

use super::arithmetic::check_saturates;
use super::convolution::{convolve, with_bias};
use super::{Operator, many, one};
use crate::call::{Call, size};
use crate::expr::Expr;
use anyhow::{Result, bail, ensure};
use itertools::{Itertools, izip};
use truexec_ir::{Blocks, ReduceOp};
use truexec_onnx::NarrowType;
use truexec_tensor::{DType, Dims};

pub const OPERATORS: &[Operator] = &[
    one("ConvInteger", |op| integer_conv(op, signed(op, 0, 2)?, signed(op, 1, 3)?)),
    one("DequantizeLinear", dequantize_linear)
        .note("also of 2-bit and 4-bit integers and FP4, and with FP8 or E8M0 scales"),
    many("DynamicQuantizeLinear", |op| {
        let Quantized { data, scale, zero } = quantize_dynamically(op.input(0)?)?;
        Ok(vec![data, scale, zero])
    }),
    one("MatMulInteger", |op| integer_matmul(signed(op, 0, 2)?, signed(op, 1, 3)?)),
    one("QLinearConv", quantized_conv).batched(&[0]),
    one("QLinearMatMul", quantized_matmul),
    one("QuantizeLinear", quantize_linear)
        .note("to integers of 2 to 16 bits, to FP4, and with `saturate` to E4M3 and E5M2"),
    one("com.microsoft.DequantizeLinear", dequantize_linear),
    one("com.microsoft.QuantizeLinear", quantize_linear),
];

/// The type of a quantized tensor.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Native(DType),
    Narrow(NarrowType),
}

impl Format {
    /// The one that the attribute `name` gives.
    pub fn stated(op: Call, name: &'static str) -> Result<Option<Self>> {
        match op.int(name).and_then(NarrowType::from_code) {
            Some(narrow) => Ok(Some(Self::Narrow(narrow))),
            None => Ok(op.dtype(name)?.map(Self::Native)),
        }
    }

    /// Rounds `steps`, which are already divided by their scale, and moves them by a zero point.
    pub fn round<'a>(self, steps: Expr<'a>, zero: Option<Expr<'a>>) -> Result<Expr<'a>> {
        Ok(match self {
            Self::Native(dtype) => round_to(dtype, steps, zero),
            Self::Narrow(NarrowType::Float8E8M0) => bail!("E8M0 is a type for scales, not for data"),
            Self::Narrow(narrow @ NarrowType::Float4E2M1) => {
                let x = steps.plus(zero.map(|zero| zero.cast(steps.dtype()))).clamp(-6.0, 6.0);
                let spacing = x.number(2).unless(x.abs().lt(4.0), 1.0).unless(x.abs().lt(2.0), 0.5);
                ((x / spacing).round() * spacing).quantize(narrow.held_as())
            }
            Self::Narrow(narrow) => {
                let values = narrow.values().into_iter();
                let (min, max) = (values.clone().fold(0.0, f64::min), values.fold(0.0, f64::max));
                round_to(narrow.held_as(), steps, zero).clamp(min, max)
            }
        })
    }
}

/// `parameter`, which has an element for each block of `block` sizes, at every position of `shape`.
pub fn spread_blocks<'a>(parameter: Expr<'a>, shape: &[usize], block: &[usize]) -> Result<Expr<'a>> {
    let counts = izip!(shape, block).map(|(size, &block)| size.div_ceil(block)).collect_vec();
    let given = parameter.shape();
    ensure!(given == counts, "its scales must be {}, but they are {}", Dims(&counts), Dims(&given));
    parameter.view(shape, |at| izip!(at, block).map(|(index, &block)| index.floor_div(block)).collect())
}

/// A block of `size` elements along `axis`, in a tensor of `rank`.
pub fn block_along(axis: usize, size: usize, rank: usize) -> Vec<usize> {
    (0..rank).map(|k| if k == axis { size } else { 1 }).collect()
}

/// A scale or zero point for the whole of `x`, each position of an axis, or each block.
fn spread<'a>(op: Call<'a>, parameter: Expr<'a>, x: Expr<'a>) -> Result<Expr<'a>> {
    let (shape, block) = (x.bounds(), size(op.int("block_size").unwrap_or(0))?);
    if parameter.elements() == 1 {
        op.ignore(&["axis"]);
        return parameter.only();
    }
    let axis = op.axis(1, shape.len())?;
    if block > 0 {
        return spread_blocks(parameter, &x.shape(), &block_along(axis, block, shape.len()));
    }
    if parameter.rank() < shape.len().max(2) {
        return parameter.along(axis, shape.len())?.broadcast(&x.sizes());
    }
    // TensorRT needs no `block_size`, and takes the blocks from the shape of the scales.
    let block = izip!(&shape, parameter.shape()).map(|(size, count)| (size / count.max(1)).max(1));
    spread_blocks(parameter, &x.shape(), &block.collect_vec())
}

/// The zero point at `position`, unless it is absent or zero.
fn zero_point(op: Call, position: usize) -> Result<Option<Expr>> {
    Ok(op.optional(position)?.filter(|zero| !zero.is_zero()))
}

/// Rounds `steps`, which are already divided by their scale, and moves them by a zero point.
pub fn round_to<'a>(dtype: DType, steps: Expr<'a>, zero: Option<Expr<'a>>) -> Expr<'a> {
    let Some(zero) = zero else { return steps.quantize(dtype) };
    (if dtype.is_integer() { steps.round() } else { steps } + zero.cast(steps.dtype())).quantize(dtype)
}

pub fn quantize_linear(op: Call) -> Result<Expr> {
    let of_zero =
        op.optional(2)?.map(|zero| op.narrow_type(2).map_or(Format::Native(zero.dtype()), Format::Narrow));
    quantize_to(op, of_zero.or(Format::stated(op, "output_dtype")?).unwrap_or(Format::Native(DType::U8)))
}

pub fn quantize_to(op: Call, format: Format) -> Result<Expr> {
    // The division is in FP32 at least, like all arithmetic inside a kernel.
    op.ignore(&["precision"]);
    check_saturates(op, if let Format::Native(dtype) = format { dtype } else { DType::I8 })?;
    let x = op.input(0)?.as_float();
    let steps = x / spread(op, op.input(1)?.cast(x.dtype()), x)?;
    format.round(steps, zero_point(op, 2)?.map(|zero| spread(op, zero, x)).transpose()?)
}

pub fn dequantize_linear<'a>(op: Call<'a>) -> Result<Expr<'a>> {
    let ([x, scale], block) = (op.inputs()?, size(op.int("block_size").unwrap_or(0))?);
    let keeps_type = op.dtype("output_dtype")?.is_none_or(|dtype| dtype == scale.dtype());
    if block > 0 && keeps_type && x.rank() == 2 && scale.rank() == 2 && x.is_constant() {
        let axis = op.axis(1, 2)?;
        let rows = |x: Expr<'a>| x.move_axis(axis, 1);
        let zeros = zero_point(op, 2)?.map(rows).transpose()?;
        if let Some(weights) = packed_in_blocks(op, rows(x)?, rows(scale)?, zeros, block)? {
            return weights.move_axis(1, axis);
        }
    }
    dequantize(op, |parameter| spread(op, parameter, x))
}

/// The node's first input, given as rows of `steps`, dequantized so that it can stay packed on the device. That takes
/// integers of 4 or 8 bits, in rows and blocks of an even length.
pub fn packed_in_blocks<'a>(
    op: Call<'a>,
    steps: Expr<'a>,
    scales: Expr<'a>,
    zeros: Option<Expr<'a>>,
    size: usize,
) -> Result<Option<Expr<'a>>> {
    let bits = match (op.narrow_type(0), steps.dtype()) {
        (Some(NarrowType::Int4 | NarrowType::Uint4), _) => 4,
        (None, DType::I8 | DType::U8) => 8,
        _ => return Ok(None),
    };
    let (blocks, [rows, length]) = (Blocks { bits, size }, steps.dims()?);
    let is_per_block = |x: Expr| x.shape() == [rows, length.div_ceil(size)];
    let fits = (size | length).is_multiple_of(2) && is_per_block(scales) && zeros.is_none_or(is_per_block);
    if !fits || !scales.dtype().is_float() || scales.dtype().size() == 1 {
        return Ok(None);
    }
    // Codes are unsigned, and by default centered.
    let (shift, zeros) = match (steps.dtype(), zeros) {
        (DType::I8, zeros) => (f64::from(blocks.middle()), zeros),
        (_, zeros) => (0.0, Some(zeros.unwrap_or(op.full(DType::I32, &scales.shape(), 0)?))),
    };
    let unsigned = |x: Expr<'a>| x.cast(DType::I32) + shift;
    dequantize_blocks(unsigned(steps).pack(bits)?, blocks, scales, zeros.map(unsigned)).map(Some)
}

/// Dequantizes rows of `codes`. Kernels take whole blocks whose size is a power of two, so others are cut into those.
pub fn dequantize_blocks<'a>(
    codes: Expr<'a>,
    blocks: Blocks,
    scales: Expr<'a>,
    zeros: Option<Expr<'a>>,
) -> Result<Expr<'a>> {
    let ([rows, bytes], given) = (codes.dims()?, blocks.size);
    let length = bytes * blocks.per_byte();
    let size = 1 << (given | length).trailing_zeros();
    let repeated = |x: Expr<'a>| spread_blocks(x, &[rows, length / size], &[1, given / size]);
    let per_block = |x: Expr<'a>| if size == given { Ok(x) } else { repeated(x) };
    codes.dequantize(Blocks { size, ..blocks }, per_block(scales)?, zeros.map(per_block).transpose()?)
}

/// `spread` brings the scale and the zero point to the shape of the data.
pub fn dequantize<'a>(op: Call<'a>, spread: impl Fn(Expr<'a>) -> Result<Expr<'a>>) -> Result<Expr<'a>> {
    let (x, scale) = (op.input(0)?, op.input(1)?);
    ensure!(scale.dtype().is_float(), "its scale must be a float, not {}", scale.dtype());
    ensure!(!x.dtype().is_float() || x.dtype().size() == 1, "its input is {}, and not quantized", x.dtype());
    let own = if scale.dtype().size() == 1 { DType::F32 } else { scale.dtype() };
    let dtype = op.dtype("output_dtype")?.unwrap_or(own);
    ensure!(dtype.is_float(), "its output_dtype must be a float, not {dtype}");
    // A 16-bit float holds every 8-bit number, but no wider ones.
    let working = if x.dtype().size() == 1 && dtype == own { dtype } else { DType::F32 };
    let zero = zero_point(op, 2)?.map(|zero| spread(zero.cast(working))).transpose()?;
    let steps = zero.map_or(x.cast(working), |zero| x.cast(working) - zero);
    Ok((steps * spread(scale.cast(working))?).cast(dtype))
}

pub struct Quantized<'a> {
    pub data: Expr<'a>,
    pub scale: Expr<'a>,
    pub zero: Expr<'a>,
}

/// `x` as `U8` over its own range.
pub fn quantize_dynamically(x: Expr) -> Result<Quantized> {
    let axes = (0..x.rank()).collect_vec();
    let min = x.reduce_away(ReduceOp::Min, &axes)?.min(0.0);
    let range = x.reduce_away(ReduceOp::Max, &axes)?.max(0.0) - min;
    let scale = (range / 255.0).unless(range.equals(0.0), 1.0);
    let zero = (-min / scale).quantize(DType::U8);
    Ok(Quantized { data: round_to(DType::U8, x / scale, Some(zero)), scale, zero })
}

/// `I8` data, which tensor cores take, and its `I32` zero point unless that is zero.
#[derive(Clone, Copy)]
pub struct Signed<'a> {
    data: Expr<'a>,
    zero: Option<Expr<'a>>,
}

impl<'a> Signed<'a> {
    pub fn new(data: Expr<'a>, zero: Option<Expr<'a>>) -> Result<Self> {
        let dtype = data.dtype();
        ensure!(matches!(dtype, DType::I8 | DType::U8), "its operands must be int8 or uint8, not {dtype}");
        let shift = if dtype == DType::U8 { 128.0 } else { 0.0 };
        let zero = zero.unwrap_or(data.number(0));
        let is_centered = zero.stored().is_some_and(|zero| zero.scalars().all(|zero| zero.to_f64() == shift));
        let shifted = |x: Expr<'a>| x.cast(DType::I32) - shift;
        let data = if dtype == DType::U8 { shifted(data).cast(DType::I8) } else { data };
        Ok(Self { data, zero: (!is_centered).then(|| shifted(zero)) })
    }
}

pub fn signed(op: Call, data: usize, zero: usize) -> Result<Signed> {
    Signed::new(op.input(data)?, op.optional(zero)?)
}

/// A zero point or scale of the left operand of a matmul, where a vector has one for each row.
fn for_rows(parameter: Expr) -> Result<Expr> {
    if parameter.elements() == 1 {
        parameter.only()
    } else if parameter.rank() == 1 {
        parameter.unsqueeze(1)
    } else {
        Ok(parameter)
    }
}

/// `(a - za)(b - zb)`, multiplied out so that the one large GEMM is of 8-bit data.
pub fn integer_matmul<'a>(a: Signed<'a>, b: Signed<'a>) -> Result<Expr<'a>> {
    let result_shape = a.data.matmul(b.data)?.sizes();
    let left = if a.data.rank() == 1 { a.data.unsqueeze(0)? } else { a.data };
    let right = if b.data.rank() == 1 { b.data.unsqueeze(1)? } else { b.data };
    let mut product = left.matmul(right)?;
    let (left_zero, k) = (a.zero.map(for_rows).transpose()?, left.length(left.rank() - 1)? as f64);
    if let Some(zero) = left_zero {
        product = product - zero * right.cast(DType::I32).sum(&[right.rank() - 2])?;
    }
    if let Some(zero) = b.zero {
        let sums = left.cast(DType::I32).sum(&[left.rank() - 1])?;
        product = product - zero * left_zero.map_or(sums, |left_zero| sums - left_zero * k);
    }
    product.reshape(&result_shape)
}

/// Like [`integer_matmul`]. Padding stands for the zero point, so its corrections are convolutions of ones.
fn integer_conv<'a>(op: Call<'a>, x: Signed<'a>, weights: Signed<'a>) -> Result<Expr<'a>> {
    let centered = |filter: Expr<'a>| {
        let product = convolve(op, x.data, filter)?;
        let Some(zero) = x.zero else { return Ok(product) };
        let ones = op.full(DType::I8, &[&[1], &x.data.shape()[1..]].concat(), 1)?;
        anyhow::Ok(product - zero.only()? * convolve(op, ones, filter)?)
    };
    let product = centered(weights.data)?;
    let Some(zero) = weights.zero else { return Ok(product) };
    let (filter, groups) = (weights.data.shape(), op.count("group", Some(1))?);
    let sums = centered(op.full(DType::I8, &[&[groups], &filter[1..]].concat(), 1)?)?;
    let sums = sums.remap(1, filter[0], 0, |channel| channel.floor_div(filter[0] / groups))?;
    Ok(product - zero.along(1, product.rank())? * sums)
}

/// Brings the accumulators of a `QLinear` operator to its output's scale and type.
fn requantize<'a>(op: Call<'a>, accumulators: Expr<'a>, scale: Expr<'a>) -> Result<Expr<'a>> {
    let steps = accumulators.as_float() * (scale / for_rows(op.input(6)?)?.widened());
    Ok(round_to(op.input(7)?.dtype(), steps, zero_point(op, 7)?.map(for_rows).transpose()?))
}

fn quantized_conv(op: Call) -> Result<Expr> {
    let accumulators = with_bias(integer_conv(op, signed(op, 0, 2)?, signed(op, 3, 5)?)?, op.optional(8)?)?;
    requantize(op, accumulators, op.input(1)?.only()? * op.input(4)?.along(1, accumulators.rank())?)
}

fn quantized_matmul(op: Call) -> Result<Expr> {
    let accumulators = integer_matmul(signed(op, 0, 2)?, signed(op, 3, 5)?)?;
    requantize(op, accumulators, for_rows(op.input(1)?)?.widened() * op.input(4)?.widened())
}
