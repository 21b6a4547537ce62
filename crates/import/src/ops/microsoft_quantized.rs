//! The operators that ONNX Runtime's quantizers write. GEMMs keep their 8-bit data; the rest is done in floats.

use super::activation::{leaky_relu, softmax_axes_at};
use super::matrix::operand;
use super::microsoft::embed_layer_norm;
use super::microsoft_attention::packed_attention;
use super::pooling::{average, spatial_axes};
use super::quantization::{Quantized, Signed, integer_matmul, quantize_dynamically, round_to, signed};
use super::recurrent::lstm;
use super::{Operator, many, one};
use crate::call::Call;
use crate::expr::Expr;
use anyhow::Result;
use truexec_tensor::DType;

pub const OPERATORS: &[Operator] = &[
    many("com.microsoft.DynamicQuantizeLSTM", dynamic_lstm).note("only its weights are quantized"),
    one("com.microsoft.DynamicQuantizeMatMul", dynamic_matmul),
    one("com.microsoft.MatMulIntegerToFloat", matmul_to_float),
    many("com.microsoft.QAttention", attention),
    many("com.microsoft.QEmbedLayerNormalization", embeddings),
    one("com.microsoft.QGemm", gemm),
    one("com.microsoft.QLinearAdd", |op| stored(op, real(op, 0)? + real(op, 3)?, 6)),
    one("com.microsoft.QLinearAveragePool", |op| pool(op, |x| average(op, x))),
    one("com.microsoft.QLinearConcat", concat),
    one("com.microsoft.QLinearGlobalAveragePool", |op| pool(op, |x| x.mean(&spatial_axes(x)))),
    one("com.microsoft.QLinearLeakyRelu", |op| stored(op, leaky_relu(real(op, 0)?, op.float("alpha")), 3)),
    one("com.microsoft.QLinearMul", |op| stored(op, real(op, 0)? * real(op, 3)?, 6)),
    one("com.microsoft.QLinearSigmoid", |op| stored(op, real(op, 0)?.sigmoid(), 3)),
    one("com.microsoft.QLinearSoftmax", |op| {
        stored(op, real(op, 0)?.softmax(&softmax_axes_at(op, op.int("opset").unwrap_or(13))?)?, 3)
    }),
    one("com.microsoft.QLinearWhere", |op| stored(op, real(op, 1)?.when(op.input(0)?, real(op, 4)?), 7)),
];

/// What the data at `position` stands for. Its scale and zero point follow it.
fn real(op: Call, position: usize) -> Result<Expr> {
    let zero = op.optional(position + 2)?.map_or(op.scalar(DType::F32, 0), Expr::as_float);
    Ok((op.input(position)?.as_float() - zero) * op.input(position + 1)?)
}

/// Quantizes `x` by the scale at `position` and the zero point after it.
fn stored<'a>(op: Call<'a>, x: Expr<'a>, position: usize) -> Result<Expr<'a>> {
    let zero = op.optional(position + 1)?;
    Ok(round_to(
        zero.unwrap_or(op.input(0)?).dtype(),
        x / op.input(position)?,
        zero.filter(|zero| !zero.is_zero()),
    ))
}

fn pool<'a>(op: Call<'a>, function: impl Fn(Expr<'a>) -> Result<Expr<'a>>) -> Result<Expr<'a>> {
    let x = real(op, 0)?;
    let channels = if op.flag("channels_last", false) { x.rank().saturating_sub(1) } else { 1 };
    stored(op, function(x.move_axis(channels, 1)?)?.move_axis(1, channels)?, 3)
}

fn concat(op: Call) -> Result<Expr> {
    let parts = (2..op.inputs.len().max(3)).step_by(3).map(|position| stored(op, real(op, position)?, 0));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    Expr::concat(&parts, op.axis(0, parts[0].rank())?)
}

fn dynamic_matmul(op: Call) -> Result<Expr> {
    let Quantized { data, scale, zero } = quantize_dynamically(op.input(0)?)?;
    let accumulators = integer_matmul(Signed::new(data, Some(zero))?, signed(op, 1, 3)?)?;
    Ok((accumulators.as_float() * (scale * op.input(2)?)).plus(op.optional(4)?))
}

/// Its matrices are transposed, with a scale and a zero point for each direction or for each column.
fn dynamic_lstm(op: Call) -> Result<Vec<Expr>> {
    op.note("DynamicQuantizeLSTM runs in floats on its dequantized weights, so it rounds less than in ONNX Runtime");
    let matrices = |position, scale: usize| {
        let data = op.input(position)?;
        let [directions, _, _] = data.dims()?;
        let parameter = |position| {
            let given = op.input(position)?.as_float();
            given.reshape(&[directions, 1, given.elements() / directions.max(1)])
        };
        ((data.as_float() - parameter(scale + 1)?) * parameter(scale)?).move_axis(1, 2)
    };
    lstm(op, [op.input(0)?, matrices(1, 8)?, matrices(2, 10)?])
}

fn matmul_to_float(op: Call) -> Result<Expr> {
    let (accumulators, scale) = (integer_matmul(signed(op, 0, 4)?, signed(op, 1, 5)?)?, op.input(2)?);
    Ok((accumulators.as_float() * (scale.widened() * op.input(3)?.widened()))
        .cast(scale.dtype())
        .plus(op.optional(6)?))
}

fn attention(op: Call) -> Result<Vec<Expr>> {
    let (accumulators, bias) = (integer_matmul(signed(op, 0, 6)?, signed(op, 1, 7)?)?, op.input(2)?);
    let projected = (accumulators.as_float() * (op.input(3)?.widened() * op.input(4)?.widened()))
        .cast(bias.dtype())
        + bias;
    packed_attention(op, projected, op.optional(5)?, op.optional(8)?, None)
}

fn embeddings(op: Call) -> Result<Vec<Expr>> {
    embed_layer_norm(op, None, |k| {
        Ok((op.input(k)?.as_float() - op.input(k + 11)?.as_float()) * op.input(k + 6)?)
    })
}

fn gemm(op: Call) -> Result<Expr> {
    let matrix =
        |position, transposed| Signed::new(operand(op, position, transposed)?, op.optional(position + 2)?);
    let accumulators = integer_matmul(matrix(0, "transA")?, matrix(3, "transB")?)?.plus(op.optional(6)?);
    let result = accumulators.as_float() * (op.input(1)? * op.input(4)? * op.float("alpha").unwrap_or(1.0));
    if op.optional(7)?.is_some() { stored(op, result, 7) } else { Ok(result) }
}
