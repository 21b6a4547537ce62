//! ONNX Runtime's attention operators and their rotary embedding, spelled as the standard ones are.

use super::attention::{Scores, appended, merge_heads, rotate, split_heads, weighted};
use super::normalization::{affine, inverse_root_mean_square};
use super::{Operator, many, wide};
use crate::call::{Call, size, sizes};
use crate::expr::Expr;
use crate::known::Deferred;
use crate::live::Size;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use truexec_tensor::{DType, Dims};

pub const OPERATORS: &[Operator] = &[
    many("com.microsoft.Attention", projected_attention)
        .note("without a shared cache buffer or rotary embedding"),
    many("com.microsoft.GroupQueryAttention", grouped_query_attention).note("with a cache of floats"),
    many("com.microsoft.MultiHeadAttention", multi_head_attention),
    wide("com.microsoft.RotaryEmbedding", rotary_embedding),
];

/// Accepts attributes only while they have the value that turns their feature off.
fn require_off(op: Call, switches: &[&'static str]) -> Result<()> {
    match switches.iter().find(|name| op.int(name).is_some_and(|value| value > 0)) {
        Some(name) => bail!("the attribute `{name}` is not supported"),
        None => Ok(()),
    }
}

/// A scale of zero stands for the default.
fn scores<'a>(op: Call<'a>, queries: Expr<'a>, keys: Expr<'a>) -> Result<Scores<'a>> {
    Scores::new(op, queries, keys, op.float("scale").filter(|&scale| scale != 0.0))
}

/// Attention under a `mask` of lengths or of zeros and ones, which lowers scores by a finite amount.
fn padded_attention<'a>(
    op: Call<'a>,
    [queries, keys, values]: [Expr<'a>; 3],
    past_length: Size<'a>,
    mask: Option<Expr<'a>>,
    bias: Option<Expr<'a>>,
) -> Result<Expr<'a>> {
    let (mut scores, penalty) =
        (scores(op, queries, keys)?.biased(bias)?, op.float("mask_filter_value").unwrap_or(-10000.0));
    let [batch, _, query_count, key_count] = scores.values.sizes_of()?;
    if let Some(mask) = mask.map(|mask| mask.cast(DType::I64)) {
        let (places, bounds) = (scores.key_positions()?, |half: usize| {
            let batch = batch.fixed().ok_or(Deferred)? as usize;
            mask.slice(0, half * batch, batch)?.along(0, 4)
        });
        let is_hidden = match mask.sizes()[..] {
            [count] if count == batch => places.ge(bounds(0)?),
            [count] if count == batch * 2 => places.ge(bounds(0)?) | places.lt(bounds(1)?),
            [_, _] => mask.unsqueeze(1)?.unsqueeze(1)?.le(0.0),
            [_, _, _] => mask.unsqueeze(1)?.le(0.0),
            _ => bail!("a mask of {} is not supported", Dims(&mask.shape())),
        };
        scores = scores.biased(Some(scores.values.number(penalty).when(is_hidden, 0.0)))?;
    }
    if op.flag("unidirectional", false) {
        let queries = op.positions(&scores.values.sizes(), 2)?;
        let mut is_visible = scores.key_positions()?.le(queries + past_length);
        // Where keys outnumber the queries and their past, ONNX Runtime's last query sees them all.
        if (past_length + query_count).lt(key_count).fixed().ok_or(Deferred)? == 1 {
            is_visible = is_visible | queries.equals(query_count - 1);
        }
        scores = scores.only(is_visible)?;
    }
    merge_heads(weighted(scores.weights(false)?, values)?)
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
    let past_length = cached(0)?.size(2)? - parts[1].size(2)?;
    let result = padded_attention(op, [parts[0], cached(0)?, cached(1)?], past_length, mask, bias)?;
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
    let width = given(0)?.sizes_of::<3>().and(given(0)?.length(2))?;
    let part = |position: usize| match given(position)? {
        x if x.rank() == 4 => Ok(x),
        x => {
            let bias = op.optional(3)?.map(|all| all.slice(0, position * width, x.length(2)?)).transpose()?;
            split_heads(x.plus(bias), heads)
        }
    };
    let (keys, values) = (appended(op.optional(6)?, part(1)?)?, appended(op.optional(7)?, part(2)?)?);
    let past_length = keys.size(2)? - part(1)?.size(2)?;
    let result =
        padded_attention(op, [part(0)?, keys, values], past_length, op.optional(4)?, op.optional(5)?)?;
    Ok(vec![result, keys, values])
}

/// Each sample's new keys and values go into the cache where its own earlier ones end.
fn grouped_query_attention<'a>(op: Call<'a>) -> Result<Vec<Expr<'a>>> {
    require_off(op, &["qk_output", "sliding_window_cache", "kv_cache_bit_width"])?;
    op.choice("k_quant_type", &["NONE"]).and(op.choice("v_quant_type", &["NONE"]))?;
    let (heads, key_heads) = (op.count("num_heads", None)?, op.count("kv_num_heads", None)?);
    let parts = match op.optional(1)? {
        Some(keys) => vec![
            split_heads(op.input(0)?, heads)?,
            split_heads(keys, key_heads)?,
            split_heads(op.input(2)?, key_heads)?,
        ],
        None => split_heads(op.input(0)?, heads + 2 * key_heads)?.split(1, &[heads, key_heads, key_heads])?,
    };
    let ([batch, _, length, _], one) = (parts[0].sizes_of()?, Size::from(1));
    let room = op.optional(3)?.map_or(Ok(0.into()), |past| past.size(2))?;
    let total = match op.input(6)?.to_size() {
        // A cache whose length is live grows by just the new keys.
        Err(error) if error.is::<Deferred>() && room.is_live() => room + length,
        total => total?,
    };
    let is_first = length.equals(total).fixed().ok_or(Deferred)? == 1;
    let ends = op.input(5)?.cast(DType::I64).reshape(&[batch, one, one, one])? + 1.0;
    let starts = if is_first { ends.number(0) } else { ends - length };
    let (is_rotary, interleaved) = (op.flag("do_rotary", false), op.flag("rotary_interleaved", false));
    let tables = op.optional(7)?.zip(op.optional(8)?);
    let tables =
        is_rotary.then(|| tables.context("`do_rotary` needs cos_cache and sin_cache")).transpose()?;
    let counted =
        (op.iota(length)? + starts).broadcast(&[batch, one, one, length])?.reshape(&[batch, length])?;
    let positions = match op.optional(9)? {
        // A first prompt counts on from its first position.
        Some(given) if is_first => counted + given.flattened()?.at(0, 0)?,
        given => given.unwrap_or(counted),
    };
    let turned = |x: Expr<'a>| {
        let Some((cosines, sines)) = tables else { return Ok(x) };
        rotate(op, x, cosines.take(0, positions)?, sines.take(0, positions)?, interleaved)
    };
    let is_updated = !is_first && !length.is_live() && (room.is_live() || room.max(total) == room);
    let cached = |past: Option<Expr<'a>>, new: Expr<'a>| {
        let mut sizes = new.sizes();
        sizes[2] = room.max(total);
        if sizes[2] == length && is_first {
            return Ok(new);
        }
        if let Some(past) = past.filter(|_| is_updated) {
            let starts = starts.filled(0)?.at_bound();
            return past.with_sizes(&sizes)?.at_bound().update(2, starts, new.at_bound())?.with_sizes(&sizes);
        }
        let [samples, heads, length, width] = new.dims()?;
        let shape = [samples, heads, sizes[2].fixed().ok_or(Deferred)? as usize, width];
        let offsets = op.positions(&shape, 2)? - starts;
        let old = past.map_or(Ok(new.number(0)), |past| past.remap(2, shape[2], 0, |place| place))?;
        let fresh =
            new.take_along(2, offsets.clamp(0.0, length as f64 - 1.0))?.when(offsets.lt(length as f64), 0.0);
        anyhow::Ok(old.when(offsets.lt(0.0), fresh))
    };
    let queries = turned(head_norm(op, parts[0], 14, "q_norm_epsilon")?)?;
    let keys = cached(op.optional(3)?, turned(head_norm(op, parts[1], 15, "k_norm_epsilon")?)?)?;
    let values = cached(op.optional(4)?, parts[2])?;

    // A sink is one more key, whose score is given and whose value is zero. So attention stays one kernel.
    let is_smooth = op.int("smooth_softmax") == Some(1);
    let sinks = op.optional(11)?.or(is_smooth.then(|| op.scalar(DType::F32, 0)));
    let key_count = keys.size(2)?;
    let extended = |x: Expr<'a>, axis| match key_count + usize::from(sinks.is_some()) {
        wanted if x.size(axis)? == wanted => Ok(x),
        wanted => x.masked(&[axis], 0)?.remap(axis, wanted, 0, |key| key),
    };
    let bias = op.optional(10)?.map(|bias| extended(bias, 3)).transpose()?;
    let behind = op.int("local_window_size").filter(|&size| size >= 0).map(|size| size - 1);
    ensure!(behind != Some(-1), "its local_window_size is zero");
    let mut scores = scores(op, queries, extended(keys, 2)?)?.capped().biased(bias)?;
    let is_causal = op.flag("causal", true);
    ensure!(is_causal || behind.is_none(), "local_window_size needs causal=1");
    scores = scores.windowed(starts, behind, is_causal.then_some(0))?;
    // Only in a first prompt do queries lie beyond a sample's end. A window might leave those no key at all.
    if !is_causal || is_first && behind.is_none() {
        scores = scores.only(scores.key_positions()?.lt(ends))?;
    }
    if let Some(sinks) = sinks {
        let is_sink = scores.key_positions()?.equals(key_count);
        scores.values = scores.values.unless(is_sink, sinks.cast(scores.values.dtype()).along(1, 4)?);
    }
    let mixed = merge_heads(weighted(scores.weights(false)?, extended(values, 2)?)?)?;
    let cleared = |cache: Expr<'a>| match is_updated {
        true => anyhow::Ok(cache.when(op.positions(&cache.sizes(), 2)?.lt(ends), 0.0)),
        false => Ok(cache),
    };
    Ok(vec![mixed, cleared(keys)?, cleared(values)?])
}

/// The RMS norm of each head of `x`, if there is a weight for it at `position`.
fn head_norm<'a>(op: Call<'a>, x: Expr<'a>, position: usize, own_epsilon: &'static str) -> Result<Expr<'a>> {
    let epsilon = op.float(own_epsilon).or(op.float("qk_norm_epsilon")).unwrap_or(1e-6);
    let Some(weight) = op.optional(position)? else { return Ok(x) };
    let normalized = x.widened() * inverse_root_mean_square(x.widened(), &[3], epsilon)?;
    Ok(affine(normalized, weight, None)?.cast(x.dtype()))
}

fn rotary_embedding(op: Call) -> Result<Expr> {
    require_off(op, &["is_packed_batching"])?;
    ensure!(op.float("scale").is_none_or(|scale| scale == 1.0), "the attribute `scale` is not supported");
    let [input, positions, cosines, sines] = op.inputs()?;
    let (stated, pairs) = (op.int("num_heads").filter(|&heads| heads > 0), cosines.dims::<2>()?[1].max(1));
    // Its documentation takes the first columns of a wider table, and ONNX Runtime reads it as if it were narrow.
    if let Some(rotated) = op.int("rotary_embedding_dim").filter(|&count| count > 0) {
        let wanted = rotated / 2;
        ensure!(
            wanted == pairs as i64,
            "with rotary_embedding_dim={rotated}, cos_cache and sin_cache must have {wanted} columns, not {pairs}"
        );
        ensure!(stated.is_some() || input.rank() == 4, "rotary_embedding_dim needs num_heads");
    }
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
