//! Attention and its relatives, spelled out in the form that the planner fuses into one kernel.

use super::convolution::with_bias;
use super::{Operator, many, wide};
use crate::call::{Call, size};
use crate::expr::Expr;
use crate::limits::check_steps;
use anyhow::{Context, Result, ensure};
use truexec_ir::{ReduceOp, WindowAxis};
use truexec_tensor::{DType, Dims};

pub const OPERATORS: &[Operator] = &[
    many("Attention", attention)
        .note("one kernel in FP16 and BF16, for heads of up to 256 channels in steps of 8"),
    many("CausalConvWithState", causal_conv),
    many("LinearAttention", linear_attention).note("unrolled, a token at a time"),
    wide("RotaryEmbedding", rotary_embedding),
];

/// `[batch, length, heads * width]` as `[batch, heads, length, width]`.
pub fn split_heads(x: Expr, heads: usize) -> Result<Expr> {
    let ([batch, length, _], channels) = (x.sizes_of()?, x.length(2)?);
    ensure!(channels % heads == 0, "{channels} channels do not make {heads} heads");
    x.reshape(&[batch, length, heads.into(), (channels / heads).into()])?.move_axis(2, 1)
}

pub fn merge_heads(x: Expr) -> Result<Expr> {
    let [batch, heads, length, width] = x.sizes_of()?;
    x.move_axis(1, 2)?.reshape(&[batch, length, heads * width])
}

/// Repeats each head on axis 1, so that there are `heads`.
fn share_heads(x: Expr, heads: usize) -> Result<Expr> {
    let own = x.length(1)?;
    ensure!(own > 0 && heads.is_multiple_of(own), "{heads} heads cannot share {own}");
    x.remap(1, heads, 0, |head| head.floor_div(heads / own))
}

/// `past` followed by `new`, along the sequence.
pub fn appended<'a>(past: Option<Expr<'a>>, new: Expr<'a>) -> Result<Expr<'a>> {
    past.map_or(Ok(new), |past| Expr::concat(&[past, new], 2))
}

/// How well each query matches each key, as `[batch, heads, queries, keys]`.
#[derive(Clone, Copy)]
pub struct Scores<'a> {
    op: Call<'a>,
    pub values: Expr<'a>,
}

impl<'a> Scores<'a> {
    pub fn new(op: Call<'a>, queries: Expr<'a>, keys: Expr<'a>, scale: Option<f64>) -> Result<Self> {
        let ([batch, ..], heads, width) = (queries.sizes_of::<4>()?, queries.length(1)?, queries.length(3)?);
        let keys = keys.fitted(0, batch)?;
        let [key_batch, ..] = keys.sizes_of::<4>()?;
        ensure!(batch == key_batch, "its queries have a batch of {batch:?}, and its keys of {key_batch:?}");
        let products = queries.matmul_transposed(share_heads(keys, heads)?)?;
        Ok(Self { op, values: products.widened() * scale.unwrap_or((width as f64).sqrt().recip()) })
    }

    /// Squeezes the scores into the range that the attribute `softcap` gives.
    pub fn capped(self) -> Self {
        let cap = self.op.float("softcap").filter(|&cap| cap > 0.0);
        Self { values: cap.map_or(self.values, |cap| (self.values / cap).tanh() * cap), ..self }
    }

    pub fn biased(self, bias: Option<Expr<'a>>) -> Result<Self> {
        let bias = bias.map(|bias| bias.cast(self.values.dtype()).broadcast(&self.values.sizes()));
        Ok(Self { values: self.values.plus(bias.transpose()?), ..self })
    }

    pub fn only(self, is_allowed: Expr<'a>) -> Result<Self> {
        Ok(Self {
            values: self.values.when(is_allowed.broadcast(&self.values.sizes())?, f64::NEG_INFINITY),
            ..self
        })
    }

    pub fn key_positions(self) -> Result<Expr<'a>> {
        self.op.positions(&self.values.sizes(), 3)
    }

    /// Allows keys that lie at most `behind` and `ahead` of a query, where the first query is at `offset`.
    pub fn windowed(mut self, offset: Expr<'a>, behind: Option<i64>, ahead: Option<i64>) -> Result<Self> {
        let (keys, queries) = (self.key_positions()?, self.op.positions(&self.values.sizes(), 2)? + offset);
        if let Some(behind) = behind {
            self = self.only((queries - keys).le(behind as f64))?;
        }
        ahead.map_or(Ok(self), |ahead| self.only(keys.le(queries + ahead as f64)))
    }

    /// The softmax. If a query `may_see_nothing`, its weights are then zeros.
    pub fn weights(self, may_see_nothing: bool) -> Result<Expr<'a>> {
        let weights = self.values.softmax(&[3])?;
        Ok(if may_see_nothing { weights.unless(weights.is_nan(), 0.0) } else { weights })
    }
}

pub fn weighted<'a>(weights: Expr<'a>, values: Expr<'a>) -> Result<Expr<'a>> {
    values.sizes_of::<4>()?;
    weights.cast(values.dtype()).matmul(share_heads(values, weights.length(1)?)?)
}

fn attention<'a>(op: Call<'a>) -> Result<Vec<Expr<'a>>> {
    // The softmax is always computed in FP32 at least.
    op.ignore(&["softmax_precision", "q_num_heads", "kv_num_heads"]);
    let is_packed = op.input(0)?.rank() == 3;
    let heads = |position, count| {
        if is_packed { split_heads(op.input(position)?, op.count(count, None)?) } else { op.input(position) }
    };
    let queries = heads(0, "q_num_heads")?;
    let keys = appended(op.optional(4)?, heads(1, "kv_num_heads")?)?;
    let values = appended(op.optional(5)?, heads(2, "kv_num_heads")?)?;
    let plain = Scores::new(op, queries, keys, op.float("scale"))?;
    let [_, _, query_count, key_count] = plain.values.sizes_of()?;

    let (mut scores, mask) = (plain.capped(), op.optional(3)?);
    if let Some(mask) = mask {
        // A short mask hides the keys that it does not reach.
        let last = mask.sizes_of_at_least(1)?.len() - 1;
        let extended = |mask: Expr<'a>, hidden: f64| match mask.size(last)? == key_count {
            true => Ok(mask),
            false => mask.masked(&[last], hidden)?.remap(last, key_count, hidden, |key| key),
        };
        scores = match mask.dtype() {
            DType::Bool => scores.only(extended(mask, 0.0)?)?,
            _ => scores.biased(Some(extended(mask.cast(plain.values.dtype()), f64::NEG_INFINITY)?))?,
        };
    }
    let lengths = op.optional(6)?.map(|lengths| lengths.along(0, 4)).transpose()?;
    let past = (key_count - heads(1, "kv_num_heads")?.size(2)?).scalar(op.session);
    let [behind, ahead] =
        ["left_window_size", "right_window_size"].map(|name| op.int(name).filter(|&size| size >= 0));
    let ahead = if op.flag("is_causal", false) { Some(0) } else { ahead };
    scores = scores.windowed(lengths.map_or(past, |lengths| lengths - query_count), behind, ahead)?;
    if let Some(lengths) = lengths {
        scores = scores.only(scores.key_positions()?.lt(lengths))?;
    }
    let weights = scores.weights(mask.is_some() || lengths.is_some() || behind.is_some())?;
    let result = weighted(weights, values)?.cast(queries.dtype());
    let stages = [plain.values, plain.capped().values, scores.values, weights];
    let shown = stages
        .get(size(op.int("qk_matmul_output_mode").unwrap_or(0))?)
        .context("its qk_matmul_output_mode is above 3")?;
    Ok(vec![if is_packed { merge_heads(result)? } else { result }, keys, values, shown.cast(queries.dtype())])
}

/// Turns pairs of the channels of `x[batch, heads, length, width]` by angles given as `[batch, length, pairs]`.
/// Channels beyond those pairs stay.
pub fn rotate<'a>(
    op: Call<'a>,
    x: Expr<'a>,
    cosines: Expr<'a>,
    sines: Expr<'a>,
    interleaved: bool,
) -> Result<Expr<'a>> {
    let (width, pairs) =
        (x.sizes_of::<4>().and(x.length(3))?, cosines.sizes_of::<3>().and(cosines.length(2))?);
    ensure!(2 * pairs <= width, "it has {pairs} angles for a head of {width} channels");
    let (turned, kept) = (x.slice(3, 0, 2 * pairs)?, x.slice(3, 2 * pairs, width - 2 * pairs)?);
    // Partners lie `distance` apart, and `side` tells the second from the first.
    let distance = if interleaved { 1 } else { pairs };
    let side = |channel: &truexec_ir::Index| channel.floor_div(distance).modulo(2);
    let spread = |angles: Expr<'a>| {
        let pair = |channel: truexec_ir::Index| {
            if interleaved { channel.floor_div(2) } else { channel.modulo(pairs) }
        };
        angles.unsqueeze(1)?.remap(3, 2 * pairs, 0, pair)
    };
    let partners = turned.remap(3, 2 * pairs, 0, |channel| {
        let start = channel.floor_div(2 * distance) * (2 * distance) as i64;
        start + channel.modulo(distance) + side(&channel) * -(distance as i64) + distance as i64
    })?;
    let signs =
        op.table(x.dtype(), &[2 * pairs], |channel| if channel / distance % 2 == 0 { -1.0 } else { 1.0 })?;
    Expr::concat(&[turned * spread(cosines)? + partners * (spread(sines)? * signs), kept], 3)
}

fn rotary_embedding(op: Call) -> Result<Expr> {
    op.ignore(&["num_heads"]);
    let (input, positions) = (op.input(0)?, op.optional(3)?);
    let x = if input.rank() == 3 { split_heads(input, op.count("num_heads", None)?)? } else { input };
    let turned = op.int("rotary_embedding_dim").filter(|&count| count != 0).map_or(x.length(3), size)?;
    let angles = |position| {
        let table = op.input(position)?;
        positions.map_or(Ok(table), |positions| table.take(0, positions))?.slice(2, 0, turned / 2)
    };
    let rotated = rotate(op, x, angles(1)?, angles(2)?, op.flag("interleaved", false))?;
    if input.rank() == 3 { merge_heads(rotated) } else { Ok(rotated) }
}

fn causal_conv(op: Call) -> Result<Vec<Expr>> {
    let ([x, weights], dilation) = (op.inputs()?, op.count("dilation", Some(1))?);
    let ([batch, channels, length], [_, _, taps]) = (x.dims()?, weights.dims()?);
    let history = size(taps.saturating_sub(1).saturating_mul(dilation) as i64)?;
    let past = op.optional(3)?.unwrap_or(op.full(x.dtype(), &[batch, channels, history], 0)?);
    ensure!(
        past.shape() == [batch, channels, history],
        "its state must be {}",
        Dims(&[batch, channels, history])
    );
    let (joined, bias) = (appended(Some(past), x)?, op.optional(2)?);
    let window = [WindowAxis { dilation, ..WindowAxis::DENSE }];
    let sums = with_bias(if length == 0 { x } else { joined.conv(weights, channels, &window)? }, bias)?;
    let is_plain = op.choice("activation", &["none", "silu", "swish"])? == "none";
    Ok(vec![if is_plain { sums } else { sums * sums.sigmoid() }, joined.slice(2, length, history)?])
}

fn linear_attention<'a>(op: Call<'a>) -> Result<Vec<Expr<'a>>> {
    op.ignore(&["chunk_size"]);
    let (query_heads, key_heads) = (op.count("q_num_heads", None)?, op.count("kv_num_heads", None)?);
    let state_heads = op.int("v_num_heads").filter(|&count| count != 0).map_or(Ok(key_heads), size)?;
    let heads = |position, own, wanted| share_heads(split_heads(op.input(position)?.widened(), own)?, wanted);
    let queries = heads(0, query_heads, query_heads.max(state_heads))?;
    let (keys, values) = (heads(1, key_heads, state_heads)?, heads(2, state_heads, state_heads)?);
    let ([batch, output_heads, length, key_width], value_width) = (queries.dims()?, values.dims::<4>()?[3]);
    check_steps(length)?;

    let rule = op.choice("update_rule", &["gated_delta", "linear", "gated", "delta"])?;
    let decays = rule.starts_with("gated").then(|| heads(4, state_heads, state_heads)).transpose()?;
    let rates = rule
        .ends_with("delta")
        .then(|| op.input(5)?.widened().transpose(&[0, 2, 1])?.unsqueeze(3))
        .transpose()?;
    let scale = op.float("scale").filter(|&scale| scale != 0.0).unwrap_or((key_width as f64).sqrt().recip());
    let state_shape = [batch, state_heads, key_width, value_width];
    let initial = op.optional(3)?.unwrap_or(op.input(0)?.number(0)).broadcast(&state_shape)?;

    let mut state = initial.widened();
    let mut outputs = vec![op.full(state.dtype(), &[batch, output_heads, 0, value_width], 0)?];
    let mut history = vec![state.unsqueeze(1)?.slice(1, 0, 0)?];
    for time in 0..length {
        let (row, column) = (|x: Expr<'a>| x.slice(2, time, 1), |x: Expr<'a>| x.at(2, time)?.unsqueeze(3));
        let (key, mut update) = (column(keys)?, row(values)?);
        if let Some(decays) = decays {
            state = state * column(decays)?.exp();
        }
        if let Some(rates) = rates {
            update = row(rates)? * (update - (state * key).sum(&[2])?);
        }
        state = state + key * update;
        outputs.push(
            (share_heads(state, output_heads)? * column(queries)?).reduce(ReduceOp::Sum, &[2])? * scale,
        );
        history.push(state.unsqueeze(1)?);
    }
    let result = merge_heads(Expr::concat(&outputs, 2)?)?.cast(op.input(0)?.dtype());
    Ok(vec![result, state.cast(initial.dtype()), Expr::concat(&history, 1)?.cast(initial.dtype())])
}
