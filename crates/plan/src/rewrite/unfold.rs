//! Respells the matmuls and convolutions that no kernel would run well as they are.

use super::Pass;
use crate::Precision;
use crate::sites::domain;
use crate::stems::is_stem;
use anyhow::Result;
use itertools::Itertools;
use truexec_ir::{Builder, Index, Node, Op, ReduceOp, ScalarOp, Value, WindowAxis};

/// Tensor cores consume this many bytes of K in one instruction.
const MMA_K_BYTES: usize = 32;
/// A GEMM wants at least this many channels in a group, and the depthwise kernel this many groups.
pub const MIN_GROUP_CHANNELS: usize = 8;
/// Narrower groups are merged up to this many channels, the least N of a tensor-core tile.
const MERGED_CHANNELS: usize = 32;
/// In FP32 on the CPU, up to the lanes of its widest vector, which would otherwise idle.
const MERGED_LANES: usize = 16;

pub fn gemm(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    let (old, node) = (pass.old, &pass.old[value]);
    if !matches!(node.op, Op::MatMul | Op::Conv { .. }) || is_stem(pass.precisions(), value) {
        return Ok(None);
    }
    let (operands, precision) = (pass.inputs(value)?, pass.precisions().gemm(value));
    let (x, weights, builder) = (operands[0], operands[1], &mut pass.builder);
    let Op::Conv { groups, window } = &node.op else {
        return precision.is_none().then(|| matmul_as_sum(builder, node, x, weights)).transpose();
    };
    let filter = &old[node.inputs[1]].shape[1..];
    let Some(precision) = precision.filter(|_| window.len() <= 3) else {
        return conv_as_sum(builder, node, x, weights, *groups, window).map(Some);
    };
    if *groups > 1 {
        let merged_channels = match (precision, pass.options.architecture) {
            // CUDA cores would pay for the zeros.
            (Precision::Fp32, Some(_)) => 0,
            (Precision::Fp32, None) => MERGED_LANES,
            _ => MERGED_CHANNELS,
        };
        return grouped(builder, node, [x, weights], *groups, window, merged_channels);
    }
    let size = precision.operand_type().size();
    let has_taps = filter[1..].iter().any(|&taps| taps > 1);
    if !has_taps || 2 * filter[0] * size >= MMA_K_BYTES {
        return Ok(None);
    }
    let fits_one_step = filter.iter().product::<usize>() * size <= 2 * MMA_K_BYTES;
    let kept = if fits_one_step { 0 } else { window.len() - 1 };
    with_taps_as_channels(builder, node, x, weights, window, kept, MMA_K_BYTES / size).map(Some)
}

/// A batch of matrices so small that they would fill a few percent of a tensor core's tile.
pub fn tiny_matmuls(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    const MAX_RESULTS: usize = 64;
    const MAX_K: usize = 32;
    const MIN_BATCHES: usize = 1 << 10;
    let (old, node) = (pass.old, &pass.old[value]);
    if node.op != Op::MatMul || pass.precisions().gemm(value).is_none() || pass.feeds_attention(value) {
        return Ok(None);
    }
    let (matrices, k) = (domain(old, value), old[node.inputs[0]].shape[node.shape.len() - 1]);
    let are_many =
        matrices.batches >= MIN_BATCHES && matrices.rows * matrices.columns <= MAX_RESULTS && k <= MAX_K;
    // The rotary angles of a decoder's step are an outer product, which is not worth a launch.
    let is_outer_product = k == 1 && pass.options.is_decoder;
    if !are_many && !is_outer_product {
        return Ok(None);
    }
    let operands = pass.inputs(value)?;
    matmul_as_sum(&mut pass.builder, node, operands[0], operands[1]).map(Some)
}

fn grouped(
    builder: &mut Builder,
    node: &Node,
    [x, weights]: [Value; 2],
    groups: usize,
    window: &[WindowAxis],
    merged_channels: usize,
) -> Result<Option<Value>> {
    let (inputs, outputs) = (builder.shape(weights)[1], node.shape[1] / groups);
    if inputs == 1 && groups >= MIN_GROUP_CHANNELS {
        // With a channel multiplier, each input channel is repeated for its outputs.
        let mut shape = builder.shape(x).to_vec();
        shape[1] = node.shape[1];
        let mut at = Index::axes(&shape);
        at[1] = at[1].floor_div(outputs);
        let repeated = builder.view(x, &shape, at)?;
        return builder.conv(repeated, weights, shape[1], window).map(Some);
    }
    let max_merged = if inputs == 1 { 1 } else { merged_channels / inputs.max(outputs) };
    let merged = (1..=max_merged).rfind(|merged| groups.is_multiple_of(*merged)).unwrap_or(1);
    if merged * inputs < MIN_GROUP_CHANNELS {
        return conv_as_sum(builder, node, x, weights, groups, window).map(Some);
    }
    let weights = block_diagonal(builder, weights, outputs, merged)?;
    builder.conv(x, weights, groups / merged, window).map(Some)
}

/// The weights of every `merged` groups of `outputs` channels as those of one group, with zeros between them.
fn block_diagonal(builder: &mut Builder, weights: Value, outputs: usize, merged: usize) -> Result<Value> {
    let mut shape = builder.shape(weights).to_vec();
    let inputs = shape[1];
    shape[1] *= merged;
    let mut at = Index::axes(&shape);
    at[1] = at[1].clone() - at[0].floor_div(outputs).modulo(merged) * inputs as i64;
    builder.padded_view(weights, &shape, at, 0)
}

/// Gives a convolution of few channels, such as an image's three, rows long enough for tensor cores:
/// the taps of all but the first `kept` spatial axes become channels, padded to a multiple of `unit`.
fn with_taps_as_channels(
    builder: &mut Builder,
    node: &Node,
    x: Value,
    weights: Value,
    window: &[WindowAxis],
    kept: usize,
    unit: usize,
) -> Result<Value> {
    let (image, filter) = (builder.shape(x).to_vec(), builder.shape(weights).to_vec());
    let folded = [&filter[2 + kept..], &filter[1..2]].concat();
    let used: usize = folded.iter().product();
    let channel = Index::var(1, used.next_multiple_of(unit));
    // The outermost digit is not wrapped, so that the padding lies outside the filter.
    let inner: usize = folded[1..].iter().product();
    let mut digits = channel.modulo(inner).unflatten(&folded[1..]);
    digits.insert(0, channel.floor_div(inner));
    let (own_channel, taps) = digits.split_last().expect("there is a channel digit");

    let shape =
        [&[image[0], used.next_multiple_of(unit)], &image[2..2 + kept], &node.shape[2 + kept..]].concat();
    let mut coordinates = Index::axes(&shape);
    coordinates[1] = own_channel.clone();
    for ((coordinate, axis), tap) in coordinates[2 + kept..].iter_mut().zip(&window[kept..]).zip(taps) {
        *coordinate = axis.coordinate(coordinate.clone(), tap.clone());
    }
    // A padded channel reads zero, since an infinite pixel times a zero weight would be NaN.
    coordinates[0] = coordinates[0].clone() + channel.floor_div(used) * image[0] as i64;
    let x = builder.padded_view(x, &shape, coordinates, 0)?;

    let mut shape = [&[filter[0], shape[1]], &filter[2..2 + kept]].concat();
    shape.resize(filter.len(), 1);
    let mut coordinates = Index::axes(&shape);
    coordinates[1] = own_channel.clone();
    coordinates[2 + kept..].clone_from_slice(taps);
    let weights = builder.padded_view(weights, &shape, coordinates, 0)?;

    let mut window = window.to_vec();
    window[kept..].fill(WindowAxis::DENSE);
    builder.conv(x, weights, 1, &window)
}

fn conv_as_sum(
    builder: &mut Builder,
    node: &Node,
    x: Value,
    weights: Value,
    groups: usize,
    window: &[WindowAxis],
) -> Result<Value> {
    let (rank, filter) = (node.shape.len(), builder.shape(weights)[1..].to_vec());
    let shape = [&node.shape[..], &filter].concat();
    let axes = Index::axes(&shape);
    let channel = axes[1].floor_div(node.shape[1] / groups) * filter[0] as i64 + axes[rank].clone();
    let spatial = window
        .iter()
        .enumerate()
        .map(|(k, axis)| axis.coordinate(axes[2 + k].clone(), axes[rank + 1 + k].clone()));
    let x =
        builder.padded_view(x, &shape, [axes[0].clone(), channel].into_iter().chain(spatial).collect(), 0)?;
    let weights = builder.view(weights, &shape, [&axes[1..2], &axes[rank..]].concat())?;
    sum_of_products(builder, node, x, weights)
}

fn matmul_as_sum(builder: &mut Builder, node: &Node, a: Value, b: Value) -> Result<Value> {
    let rank = node.shape.len();
    let shape = [&node.shape[..], &builder.shape(a)[rank - 1..]].concat();
    let axes = Index::axes(&shape);
    let batch = &axes[..builder.shape(b).len() - 2];
    let a = builder.view(a, &shape, [&axes[..rank - 1], &axes[rank..]].concat())?;
    let b = builder.view(b, &shape, [batch, &axes[rank - 1..]].concat())?;
    sum_of_products(builder, node, a, b)
}

fn sum_of_products(builder: &mut Builder, node: &Node, a: Value, b: Value) -> Result<Value> {
    let factors = [builder.cast(a, node.dtype)?, builder.cast(b, node.dtype)?];
    let products = builder.map(ScalarOp::Mul, &factors)?;
    let summed = (node.shape.len()..builder.shape(products).len()).collect_vec();
    builder.reduce(ReduceOp::Sum, products, &summed, false)
}
