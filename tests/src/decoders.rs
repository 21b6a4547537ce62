//! What a decoder's steps are made of: GEMVs, packed weights, attention for a few queries, and updates of a cache.

use crate::{Case, Sketch, rounded_tolerance};
use anyhow::Result;
use itertools::iproduct;
use truexec_ir::{Blocks, Index, ScalarOp, Value};
use truexec_report::Precision;
use truexec_tensor::{DType, Scalar, Tensor};

#[derive(Clone, Copy)]
struct Linear {
    rows: usize,
    columns: usize,
    k: usize,
    blocks: Option<Blocks>,
    has_zeros: bool,
}

const fn dense(rows: usize, columns: usize, k: usize) -> Linear {
    Linear { rows, columns, k, blocks: None, has_zeros: false }
}

impl Linear {
    const fn packed(self, bits: usize, size: usize) -> Self {
        Self { blocks: Some(Blocks { bits, size }), ..self }
    }

    const fn with_zeros(self) -> Self {
        Self { has_zeros: true, ..self }
    }
}

const LINEARS: &[(&str, Linear)] = &[
    ("one_row", dense(1, 200, 256)),
    ("long_ragged", dense(3, 21, 4104)),
    ("eight_rows", dense(8, 130, 72)),
    ("int4", dense(1, 150, 1024).packed(4, 32)),
    ("int4_long", dense(2, 17, 9216).packed(4, 128).with_zeros()),
    ("int4_short_blocks", dense(5, 40, 96).packed(4, 16).with_zeros()),
    ("int4_odd_blocks", dense(19, 33, 160).packed(4, 32)),
    ("int8", dense(1, 70, 608).packed(8, 32)),
    ("int8_zeros", dense(4, 36, 96).packed(8, 32).with_zeros()),
];

/// Too many rows for a GEMV, or too long ones.
const MIXED_INPUTS: &[(&str, Linear)] = &[
    ("int4", dense(70, 45, 192).packed(4, 64).with_zeros()),
    ("int4_odd_blocks", dense(33, 97, 160).packed(4, 32)),
    ("int4_short_blocks", dense(65, 40, 32).packed(4, 16).with_zeros()),
    ("int4_many_tiles", dense(260, 264, 384).packed(4, 128)),
    ("int4_long", dense(40, 72, 2080).packed(4, 32).with_zeros()),
    ("int4_longest", dense(1, 5, 30_016).packed(4, 64)),
    ("int8", dense(40, 24, 96).packed(8, 16)),
    ("int8_zeros", dense(130, 136, 224).packed(8, 32).with_zeros()),
];

/// Samples, the heads of a group, queries, keys, and the channels of a head.
const STEPS: &[(&str, [usize; 5])] = &[
    ("one_query", [2, 2, 1, 700, 64]),
    ("short", [1, 2, 1, 9, 32]),
    ("ungrouped", [3, 1, 1, 330, 128]),
    ("groups_of_7", [1, 7, 1, 2100, 128]),
    ("groups_of_11", [2, 11, 1, 70, 40]),
    ("heads_of_80", [2, 3, 3, 150, 80]),
    ("heads_of_256", [1, 2, 2, 140, 256]),
];

pub fn cases() -> Vec<Case> {
    let (mut cases, floats) = (Vec::new(), [Precision::Fp32, Precision::Fp16, Precision::Bf16]);
    let gemvs = iproduct!(["gemv"], LINEARS, floats);
    let gemms = iproduct!(["mixed"], MIXED_INPUTS, floats.into_iter().chain([Precision::Tf32]));
    for (family, &(name, linear), precision) in gemvs.chain(gemms) {
        // The weights are exact in every precision, but for 8-bit codes in BF16.
        let is_exact = precision != Precision::Bf16 || linear.blocks.is_none_or(|blocks| blocks.bits == 4);
        let tolerance = if is_exact { 1e-4 } else { rounded_tolerance(precision) };
        cases.push(Case::new(&format!("{family}/{name}"), precision, tolerance, move |sketch| {
            let x = sketch.operand(&[linear.rows, linear.k], false)?;
            let y = multiply(sketch, x, linear)?;
            Ok(vec![sketch.per_channel(ScalarOp::Add, y, 1)?])
        }));
    }
    for (&(name, sizes), precision) in iproduct!(STEPS, floats) {
        let draw = move |sketch: &mut Sketch| step_of_attention(sketch, sizes);
        cases.push(Case::new(&format!("step/{name}"), precision, rounded_tolerance(precision), draw));
    }
    for precision in [Precision::Fp32, Precision::Fp16] {
        let tolerance = rounded_tolerance(precision);
        for (name, linear) in [("dense", dense(2, 96, 2400)), ("int4", dense(1, 96, 128).packed(4, 32))] {
            let draw = move |sketch: &mut Sketch| gated_layer(sketch, linear);
            cases.push(Case::new(&format!("gemv/gated_{name}"), precision, tolerance, draw));
        }
        for (name, linear, distance) in
            [("halves", dense(1, 96, 64), 8), ("neighbours", dense(3, 96, 96).packed(4, 32), 1)]
        {
            let draw = move |sketch: &mut Sketch| rotation(sketch, linear, distance);
            cases.push(Case::new(&format!("gemv/rotated_{name}"), precision, tolerance, draw));
        }
        let draw = |sketch: &mut Sketch| gated_layer(sketch, dense(50, 96, 128).packed(4, 32));
        cases.push(Case::new("mixed/gated", precision, tolerance, draw));
        cases.push(Case::new("gemv/siblings", precision, tolerance, siblings));
        cases.push(Case::new("gemv/tied_table", precision, tolerance, tied_table));
    }
    cases.push(Case::new("step/update", Precision::Fp32, 0.0, |sketch| {
        let (cache, new) = (sketch.floats(&[3, 2, 9, 4]), sketch.floats(&[3, 2, 2, 4]));
        let starts = sketch.integers(DType::I64, &[3, 1, 1, 1], 0..8);
        Ok(vec![sketch.update(cache, 2, starts, new)?])
    }));
    cases.into_iter().map(Case::of_a_decoder).collect()
}

/// K-major weights, whose results are of about the size of their inputs.
fn weights(sketch: &mut Sketch, linear: Linear) -> Result<Value> {
    let Linear { columns, k, blocks, has_zeros, .. } = linear;
    let size = 2f64.powi(-(k.ilog2() as i32) / 2);
    let Some(blocks) = blocks else {
        let weights =
            sketch.noise(&[columns, k], size).cast(sketch.precision.operand_type()).cast(DType::F32);
        return Ok(sketch.constant(weights));
    };
    let mut table = |dtype: DType, width: usize, number: &dyn Fn(f64) -> f64| {
        let noise = sketch.noise(&[columns, width], 1.0);
        let element = |position: usize| Scalar::Float(number(noise.get(position).to_f64().abs()));
        sketch.constant(Tensor::from_fn(dtype, [columns, width], element))
    };
    let (count, middle) = (k / blocks.size, f64::from(blocks.middle()));
    let codes = table(DType::U8, k / blocks.per_byte(), &|share| (256.0 * share).floor());
    let scales = table(DType::F32, count, &|share| (1.0 + (4.0 * share).floor()) * size / middle / 4.0);
    let zeros = has_zeros.then(|| table(DType::F32, count, &|share| (middle * (0.5 + share)).floor()));
    sketch.dequantize(blocks, codes, scales, zeros)
}

/// A matmul of `x` with 4-bit weights.
pub fn packed_linear(sketch: &mut Sketch, x: Value, columns: usize) -> Result<Value> {
    let k = sketch.shape(x)[sketch.shape(x).len() - 1];
    multiply(sketch, x, dense(0, columns, k).packed(4, 32))
}

fn multiply(sketch: &mut Sketch, x: Value, linear: Linear) -> Result<Value> {
    let weights = weights(sketch, linear)?;
    sketch.matmul_transposed(x, weights)
}

/// A norm, a gated MLP and a residual.
fn gated_layer(sketch: &mut Sketch, up: Linear) -> Result<Vec<Value>> {
    let x = sketch.floats(&[up.rows, up.k]);
    let normed = sketch.norm(x, &[1], 1e-5)?;
    let normed = sketch.per_channel(ScalarOp::Mul, normed, 1)?;
    let (gate, value) = (multiply(sketch, normed, up)?, multiply(sketch, normed, up)?);
    let gate = sketch.map(ScalarOp::Sigmoid, &[gate])?;
    let gated = sketch.map(ScalarOp::Mul, &[gate, value])?;
    let branch = multiply(sketch, gated, Linear { columns: up.k, k: up.columns, ..up })?;
    Ok(vec![sketch.map(ScalarOp::Add, &[x, branch])?])
}

/// Queries and keys that are turned, each channel with the one `distance` away, and values that are not.
fn rotation(sketch: &mut Sketch, linear: Linear, distance: usize) -> Result<Vec<Value>> {
    let x = sketch.floats(&[linear.rows, linear.k]);
    let joined = multiply(sketch, x, linear)?;
    let joined = sketch.per_channel(ScalarOp::Add, joined, 1)?;
    let mut outputs = Vec::new();
    let (width, row, channel) = (32, Index::var(0, linear.rows), Index::var(1, 32));
    for start in [0, 32] {
        let part = sketch.slice(joined, 1, start, width, 1)?;
        let partner = channel.clone()
            + channel.floor_div(distance).modulo(2) * -(2 * distance as i64)
            + distance as i64;
        let partners = sketch.view(part, &[linear.rows, width], vec![row.clone(), partner.clamped(width)])?;
        let (own, other) =
            (sketch.per_channel(ScalarOp::Mul, part, 1)?, sketch.per_channel(ScalarOp::Mul, partners, 1)?);
        outputs.push(sketch.map(ScalarOp::Add, &[own, other])?);
    }
    outputs.push(sketch.slice(joined, 1, 64, 32, 1)?);
    Ok(outputs)
}

fn siblings(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let x = sketch.floats(&[1, 2, 64]);
    let projection = |columns: usize| {
        let y = multiply(sketch, x, dense(2, columns, 64).packed(4, 32).with_zeros())?;
        sketch.split_heads(y, columns / 16)
    };
    [64, 32, 32].map(projection).into_iter().collect()
}

/// One packed table gives the embeddings and the logits.
fn tied_table(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let (table, ids) =
        (weights(sketch, dense(2, 90, 64).packed(4, 32))?, sketch.integers(DType::I64, &[2, 1], 0..90));
    let embedded = sketch.take(table, 0, ids)?;
    Ok(vec![sketch.matmul_transposed(embedded, table)?])
}

/// Grouped-query attention over a padded cache.
fn step_of_attention(sketch: &mut Sketch, sizes: [usize; 5]) -> Result<Vec<Value>> {
    let [samples, group, q_len, kv_len, width] = sizes;
    let (q, shape) =
        (sketch.floats(&[samples, 2 * group, q_len, width]), [samples, 2 * group, kv_len, width]);
    let mut shared = || {
        let (cache, mut coordinates) = (sketch.floats(&[samples, 2, kv_len, width]), Index::axes(&shape));
        coordinates[1] = coordinates[1].floor_div(group);
        sketch.view(cache, &shape, coordinates)
    };
    let (k, v) = (shared()?, shared()?);
    let scores = sketch.matmul_transposed(q, k)?;
    let scores = sketch.map_scalar(ScalarOp::Mul, scores, 2.0 / (width as f64).sqrt())?;
    let scores = sketch.padding_mask(scores)?;
    let weights = sketch.softmax(scores, &[3])?;
    Ok(vec![sketch.matmul(weights, v)?])
}
