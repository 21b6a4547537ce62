//! The fused operators that ONNX Runtime's optimizer writes. They are taken apart, and fused again by the planner.

use super::activation::{gelu, hard_sigmoid, leaky_relu, tanh_gelu};
use super::attention::{Scores, appended, merge_heads, rotate, split_heads, weighted};
use super::convolution::conv;
use super::matrix::{gemm, scaled};
use super::normalization::{affine, inverse_root_mean_square, standardize};
use super::{Operator, many, one, wide};
use crate::call::{Call, size, sizes};
use crate::expr::Expr;
use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use truexec_ir::ReduceOp;
use truexec_tensor::{DType, Dims};

pub const OPERATORS: &[Operator] = &[
    many("com.microsoft.Attention", projected_attention)
        .note("without a shared cache buffer or rotary embedding"),
    wide("com.microsoft.BiasGelu", |op| Ok(gelu(op.input(0)? + op.input(1)?))),
    many("com.microsoft.EmbedLayerNormalization", |op| {
        embed_layer_norm(op, op.optional(8)?, |k| op.input(k))
    }),
    wide("com.microsoft.FastGelu", |op| Ok(tanh_gelu(op.input(0)?.plus(op.optional(1)?)))),
    one("com.microsoft.FusedConv", fused_conv),
    one("com.microsoft.FusedGemm", fused_gemm),
    one("com.microsoft.FusedMatMul", fused_matmul),
    wide("com.microsoft.Gelu", |op| Ok(gelu(op.input(0)?))),
    one("com.microsoft.GemmFastGelu", matmul_gelu),
    many("com.microsoft.GroupQueryAttention", grouped_query_attention).note("with a cache of floats"),
    many("com.microsoft.MultiHeadAttention", multi_head_attention),
    wide("com.microsoft.QuickGelu", |op| {
        Ok(op.input(0)? * (op.input(0)? * op.float("alpha").unwrap_or(1.702)).sigmoid())
    }),
    wide("com.microsoft.RotaryEmbedding", rotary_embedding),
    many("com.microsoft.SkipLayerNormalization", skip_layer_norm),
    many("com.microsoft.SkipSimplifiedLayerNormalization", skip_rms_norm),
    one("com.microsoft.TransposeMatMul", fused_matmul),
    one("MemcpyFromHost", |op| op.input(0)),
    one("MemcpyToHost", |op| op.input(0)),
];

/// Accepts attributes only while they have the value that turns their feature off.
fn require_off(op: Call, switches: &[&'static str]) -> Result<()> {
    match switches.iter().find(|name| op.int(name).is_some_and(|value| value > 0)) {
        Some(name) => bail!("the attribute `{name}` is not supported"),
        None => Ok(()),
    }
}

fn activated<'a>(op: Call<'a>, x: Expr<'a>, alpha: Option<f64>, beta: Option<f64>) -> Result<Expr<'a>> {
    let wide = x.widened();
    let result = match op
        .choice("activation", &["Identity", "Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "Clip"])?
    {
        "Identity" => return Ok(x),
        "Relu" => wide.max(0.0),
        "LeakyRelu" => leaky_relu(wide, alpha),
        "Sigmoid" => wide.sigmoid(),
        "Tanh" => wide.tanh(),
        "HardSigmoid" => hard_sigmoid(wide, alpha, beta),
        _ => wide.clamp(alpha.unwrap_or(f64::NEG_INFINITY), beta.unwrap_or(f64::INFINITY)),
    };
    Ok(result.cast(x.dtype()))
}

fn fused_conv(op: Call) -> Result<Expr> {
    let parameters = op.floats("activation_params").unwrap_or_default();
    activated(op, conv(op)?.plus(op.optional(3)?), parameters.first().copied(), parameters.get(1).copied())
}

fn fused_gemm(op: Call) -> Result<Expr> {
    activated(op, gemm(op)?, op.float("activation_alpha"), op.float("activation_beta"))
}

fn fused_matmul(op: Call) -> Result<Expr> {
    let operand = |position, transposes_batch, transposes| {
        let x = op.input(position)?;
        let rows = x.rank().saturating_sub(2);
        let x = if op.flag(transposes_batch, false) { x.move_axis(0, rows)? } else { x };
        if op.flag(transposes, false) && x.rank() > 1 { x.move_axis(rows, rows + 1) } else { Ok(x) }
    };
    let product = operand(0, "transBatchA", "transA")?.matmul(operand(1, "transBatchB", "transB")?)?;
    Ok(scaled(product, op.float("alpha").unwrap_or(1.0)))
}

fn matmul_gelu(op: Call) -> Result<Expr> {
    let sum = op.input(0)?.matmul(op.input(1)?)?.plus(op.optional(2)?);
    Ok(tanh_gelu(sum.widened()).cast(sum.dtype()))
}

fn epsilon(op: Call) -> f64 {
    op.float("epsilon").unwrap_or(1e-12)
}

fn last_axis(x: Expr) -> Result<[usize; 1]> {
    Ok([x.shape_of_at_least(1)?.len() - 1])
}

fn skip_layer_norm(op: Call) -> Result<Vec<Expr>> {
    let sum = (op.input(0)? + op.input(1)?).plus(op.optional(4)?);
    let norm = standardize(sum, &last_axis(sum)?, epsilon(op))?;
    Ok(vec![
        affine(norm.values, op.input(2)?, op.optional(3)?)?.cast(sum.dtype()),
        norm.mean,
        norm.inverse_deviation,
        sum,
    ])
}

fn skip_rms_norm(op: Call) -> Result<Vec<Expr>> {
    let sum = (op.input(0)? + op.input(1)?).plus(op.optional(3)?);
    let factor = inverse_root_mean_square(sum.widened(), &last_axis(sum)?, epsilon(op))?;
    Ok(vec![affine(sum.widened() * factor, op.input(2)?, None)?.cast(sum.dtype()), factor * 0.0, factor, sum])
}

/// The tables of words, positions and segments, the scale and the bias are inputs 2 to 6, which `weight` reads.
pub fn embed_layer_norm<'a>(
    op: Call<'a>,
    positions: Option<Expr<'a>>,
    weight: impl Fn(usize) -> Result<Expr<'a>>,
) -> Result<Vec<Expr<'a>>> {
    op.ignore(&["mask_index_type"]);
    let ids = op.input(0)?;
    let [batch, length] = ids.dims()?;
    let positions =
        positions.map_or_else(|| weight(3)?.slice(0, 0, length), |given| weight(3)?.take(0, given))?;
    let segments = op.optional(1)?.map(|ids| weight(4)?.take(0, ids)).transpose()?;
    let sum = (weight(2)?.take(0, ids)? + positions).plus(segments);
    let result = affine(standardize(sum, &[2], epsilon(op))?.values, weight(5)?, Some(weight(6)?))?;
    let mask = op
        .optional(7)?
        .map_or(op.full(DType::I32, &[batch, 1], 0)?, |mask| mask.equals(1.0).cast(DType::I32));
    Ok(vec![result.cast(sum.dtype()), mask.reduce_away(ReduceOp::Sum, &[1])?, sum])
}

/// A scale of zero stands for the default.
fn scores<'a>(op: Call<'a>, queries: Expr<'a>, keys: Expr<'a>) -> Result<Scores<'a>> {
    Scores::new(op, queries, keys, op.float("scale").filter(|&scale| scale != 0.0))
}

/// Attention under a `mask` of lengths or of zeros and ones, which lowers scores by a finite amount.
fn padded_attention<'a>(
    op: Call<'a>,
    [queries, keys, values]: [Expr<'a>; 3],
    mask: Option<Expr<'a>>,
    bias: Option<Expr<'a>>,
) -> Result<Expr<'a>> {
    let (mut scores, penalty) =
        (scores(op, queries, keys)?.biased(bias)?, op.float("mask_filter_value").unwrap_or(-10000.0));
    let [batch, _, query_count, key_count] = scores.values.dims()?;
    if let Some(mask) = mask.map(|mask| mask.cast(DType::I64)) {
        let (places, bounds) = (scores.key_positions()?, |start| mask.slice(0, start, batch)?.along(0, 4));
        let is_hidden = match mask.shape()[..] {
            [count] if count == batch => places.ge(bounds(0)?),
            [count] if count == 2 * batch => places.ge(bounds(0)?) | places.lt(bounds(batch)?),
            [_, _] => mask.unsqueeze(1)?.unsqueeze(1)?.le(0.0),
            [_, _, _] => mask.unsqueeze(1)?.le(0.0),
            _ => bail!("a mask of {} is not supported", Dims(&mask.shape())),
        };
        scores = scores.biased(Some(scores.values.number(penalty).when(is_hidden, 0.0)))?;
    }
    let past = op.scalar(DType::I64, key_count.saturating_sub(query_count) as i64);
    let causal = scores.windowed(past, None, op.flag("unidirectional", false).then_some(0))?;
    merge_heads(weighted(causal.weights(false)?, values)?)
}

fn projected_attention(op: Call) -> Result<Vec<Expr>> {
    let projected = op.input(0)?.matmul(op.input(1)?)?.plus(op.optional(2)?);
    packed_attention(op, projected, op.optional(3)?, op.optional(4)?, op.optional(5)?)
}

/// Self-attention on queries, keys and values that lie side by side in `projected`.
pub fn packed_attention<'a>(
    op: Call<'a>,
    projected: Expr<'a>,
    mask: Option<Expr<'a>>,
    past: Option<Expr<'a>>,
    bias: Option<Expr<'a>>,
) -> Result<Vec<Expr<'a>>> {
    require_off(op, &["do_rotary", "rotary_embedding_dim", "past_present_share_buffer"])?;
    let heads = op.count("num_heads", None)?;
    let widths = op
        .ints("qkv_hidden_sizes")
        .map_or(Ok(vec![projected.dims::<3>()?[2] / 3; 3]), |widths| sizes(&widths))?;
    ensure!(widths.len() == 3, "`qkv_hidden_sizes` must have 3 values");
    let parts: Vec<_> =
        projected.split(2, &widths)?.into_iter().map(|part| split_heads(part, heads)).try_collect()?;
    let cached = |k: usize| appended(past.map(|past| past.at(0, k)).transpose()?, parts[1 + k]);
    let result = padded_attention(op, [parts[0], cached(0)?, cached(1)?], mask, bias)?;
    Ok(if op.wants(1) { vec![result, Expr::stack(&[cached(0)?, cached(1)?], 0)?] } else { vec![result] })
}

fn multi_head_attention(op: Call) -> Result<Vec<Expr>> {
    let (heads, first) = (op.count("num_heads", None)?, op.input(0)?);
    // An input of `[batch, length, heads, parts, width]` also holds the parts that follow it.
    let packed =
        [Some(first), op.optional(1)?].into_iter().flatten().enumerate().find(|(_, x)| x.rank() == 5);
    let given = |position: usize| match packed {
        Some((start, all)) if position >= start => merge_heads(all.at(3, position - start)?.move_axis(2, 1)?),
        _ => op.input(position),
    };
    let width = given(0)?.dims::<3>()?[2];
    let part = |position: usize| match given(position)? {
        x if x.rank() == 4 => Ok(x),
        x => {
            let bias =
                op.optional(3)?.map(|all| all.slice(0, position * width, x.dims::<3>()?[2])).transpose()?;
            split_heads(x.plus(bias), heads)
        }
    };
    let (keys, values) = (appended(op.optional(6)?, part(1)?)?, appended(op.optional(7)?, part(2)?)?);
    Ok(vec![padded_attention(op, [part(0)?, keys, values], op.optional(4)?, op.optional(5)?)?, keys, values])
}

/// Each sample's new keys and values go into the cache where its own earlier ones end.
fn grouped_query_attention<'a>(op: Call<'a>) -> Result<Vec<Expr<'a>>> {
    require_off(op, &["smooth_softmax", "qk_output", "sliding_window_cache", "kv_cache_bit_width"])?;
    op.choice("k_quant_type", &["NONE"]).and(op.choice("v_quant_type", &["NONE"]))?;
    ensure!(op.flag("causal", true), "the attribute `causal` must be 1");
    // They concern only inputs that are not supported.
    op.ignore(&["q_norm_epsilon", "k_norm_epsilon", "qk_norm_epsilon"]);
    let (heads, key_heads) = (op.count("num_heads", None)?, op.count("kv_num_heads", None)?);
    let parts = match op.optional(1)? {
        Some(keys) => vec![
            split_heads(op.input(0)?, heads)?,
            split_heads(keys, key_heads)?,
            split_heads(op.input(2)?, key_heads)?,
        ],
        None => split_heads(op.input(0)?, heads + 2 * key_heads)?.split(1, &[heads, key_heads, key_heads])?,
    };
    let ([batch, _, length, _], total) = (parts[0].dims()?, size(op.input(6)?.int()?)?);
    let ends = op.input(5)?.cast(DType::I64).reshape(&[batch, 1, 1, 1])? + 1.0;
    let starts = if length == total { ends.number(0) } else { ends - length as f64 };
    let (is_rotary, interleaved) = (op.flag("do_rotary", false), op.flag("rotary_interleaved", false));
    let tables = op.optional(7)?.zip(op.optional(8)?).filter(|_| is_rotary);
    let counted = (op.iota(length)? + starts).broadcast(&[batch, 1, 1, length])?.reshape(&[batch, length])?;
    let positions = match op.optional(9)? {
        // A first prompt counts on from its first position.
        Some(given) if length == total => counted + given.flattened()?.at(0, 0)?,
        given => given.unwrap_or(counted),
    };
    let turned = |x: Expr<'a>| {
        let Some((cosines, sines)) = tables else { return Ok(x) };
        rotate(op, x, cosines.take(0, positions)?, sines.take(0, positions)?, interleaved)
    };
    let cached = |past: Option<Expr<'a>>, new: Expr<'a>| {
        let mut shape = new.shape();
        shape[2] = past.map_or(Ok(0), |past| past.dims::<4>().map(|dims| dims[2]))?.max(total);
        if shape[2] == length && length == total {
            return Ok(new);
        }
        let offsets = op.positions(&shape, 2)? - starts;
        let old = past.map_or(Ok(new.number(0)), |past| past.remap(2, shape[2], 0, |place| place))?;
        let fresh =
            new.take_along(2, offsets.clamp(0.0, length as f64 - 1.0))?.when(offsets.lt(length as f64), 0.0);
        anyhow::Ok(old.when(offsets.lt(0.0), fresh))
    };
    let (keys, values) = (cached(op.optional(3)?, turned(parts[1])?)?, cached(op.optional(4)?, parts[2])?);
    let behind = op.int("local_window_size").filter(|&size| size > 0).map(|size| size - 1);
    let bias = op.optional(10)?.map(|bias| bias.remap(3, keys.shape()[2], 0, |key| key)).transpose()?;
    let scores =
        scores(op, turned(parts[0])?, keys)?.capped().biased(bias)?.windowed(starts, behind, Some(0))?;
    Ok(vec![merge_heads(weighted(scores.weights(false)?, values)?)?, keys, values])
}

fn rotary_embedding(op: Call) -> Result<Expr> {
    require_off(op, &["is_packed_batching"])?;
    ensure!(op.float("scale").is_none_or(|scale| scale == 1.0), "the attribute `scale` is not supported");
    op.ignore(&["rotary_embedding_dim"]);
    let [input, positions, cosines, sines] = op.inputs()?;
    let (stated, pairs) = (op.int("num_heads").filter(|&heads| heads > 0), cosines.dims::<2>()?[1].max(1));
    let x = match input.shape()[..] {
        [_, _, channels] => split_heads(input, stated.map_or(Ok((channels / (2 * pairs)).max(1)), size)?)?,
        _ => input,
    };
    // A lone position is that of the first token.
    let positions = if positions.elements() == 1 {
        (op.iota(x.dims::<4>()?[2])? + positions.only()?).unsqueeze(0)?
    } else {
        positions
    };
    let rotated =
        rotate(op, x, cosines.take(0, positions)?, sines.take(0, positions)?, op.flag("interleaved", false))?;
    if input.rank() == 3 { merge_heads(rotated) } else { Ok(rotated) }
}
