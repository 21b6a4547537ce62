//! Attention with each kind of mask, head size and ragged length, and whole transformer layers.

use crate::{Case, Sketch, rounded_tolerance};
use anyhow::Result;
use truexec_ir::{ScalarOp, Value};
use truexec_report::Precision;
use truexec_tensor::{DType, Tensor};

type Mask = fn(&mut Sketch, Value) -> Result<Value>;

#[derive(Clone, Copy)]
struct Attention {
    samples: usize,
    heads: usize,
    /// How many heads share their keys and values.
    kv_group: usize,
    q_len: usize,
    kv_len: usize,
    qk_dim: usize,
    v_dim: usize,
    mask: Mask,
}

const fn square(length: usize, head_dim: usize, mask: Mask) -> Attention {
    Attention {
        samples: 1,
        heads: 2,
        kv_group: 1,
        q_len: length,
        kv_len: length,
        qk_dim: head_dim,
        v_dim: head_dim,
        mask,
    }
}

const ATTENTIONS: &[(&str, Attention)] = &[
    ("plain", square(128, 64, unmasked)),
    ("padded", Attention { samples: 3, ..square(77, 64, Sketch::padding_mask) }),
    ("padded_long", Attention { samples: 3, q_len: 70, ..square(400, 32, Sketch::padding_mask) }),
    ("left_padded", Attention { samples: 2, heads: 4, ..square(270, 16, causal_and_left_padded) }),
    ("causal", square(197, 32, causal)),
    ("causal_long", Attention { heads: 3, ..square(400, 16, causal) }),
    ("sliding_window", Attention { heads: 1, ..square(450, 16, sliding_window) }),
    ("biased", Attention { samples: 2, heads: 3, ..square(49, 32, biased) }),
    ("biased_and_causal", square(260, 16, |sketch, scores| biased_then(sketch, scores, causal))),
    ("rising", Attention { q_len: 70, ..square(450, 64, rising) }),
    ("cross", Attention { samples: 2, kv_len: 13, ..square(100, 40, Sketch::padding_mask) }),
    ("grouped", Attention { samples: 2, heads: 4, kv_group: 2, ..square(70, 32, causal) }),
    ("one_query", Attention { samples: 2, heads: 4, q_len: 1, ..square(300, 64, Sketch::padding_mask) }),
    ("few_bands", Attention { heads: 6, kv_group: 3, q_len: 3, v_dim: 32, ..square(600, 96, bands) }),
    ("few_queries", Attention { heads: 1, q_len: 19, ..square(1100, 128, unmasked) }),
    ("long_padded_cache", Attention { samples: 2, q_len: 2, ..square(900, 16, Sketch::padding_mask) }),
    ("one_tile_and_a_row", Attention { heads: 1, kv_len: 65, ..square(129, 80, unmasked) }),
    ("heads_of_8", Attention { heads: 4, ..square(20, 8, unmasked) }),
    ("heads_of_128", Attention { q_len: 140, ..square(290, 128, causal) }),
    ("heads_of_256", Attention { heads: 1, q_len: 66, ..square(170, 256, unmasked) }),
    ("heads_of_512", Attention { heads: 1, q_len: 20, ..square(70, 512, unmasked) }),
    ("narrow_values", Attention { q_len: 40, v_dim: 32, ..square(50, 96, unmasked) }),
    ("odd_heads", Attention { heads: 3, q_len: 21, ..square(22, 13, unmasked) }),
];

impl Attention {
    fn draw(self, sketch: &mut Sketch) -> Result<Vec<Value>> {
        let Self { samples, heads, kv_group, q_len, kv_len, qk_dim, v_dim, mask } = self;
        let q = sketch.operand(&[samples, q_len, heads * qk_dim], false)?;
        // Sharp scores show a wrong key that an average over all would hide.
        let q = sketch.map_scalar(ScalarOp::Mul, q, 8.0)?;
        let mut repeated = |head_dim: usize| {
            let x = sketch.operand(&[samples, kv_len, heads / kv_group * head_dim], false)?;
            let x = sketch.reshape(x, &[samples, kv_len, heads / kv_group, 1, head_dim])?;
            let x = sketch.broadcast(x, &[samples, kv_len, heads / kv_group, kv_group, head_dim])?;
            sketch.reshape(x, &[samples, kv_len, heads * head_dim])
        };
        let (k, v) = (repeated(qk_dim)?, repeated(v_dim)?);
        Ok(vec![sketch.attend([q, k, v], heads, mask)?])
    }
}

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for precision in [Precision::Fp32, Precision::Tf32, Precision::Fp16, Precision::Bf16] {
        let tolerance = rounded_tolerance(precision);
        for &(name, attention) in ATTENTIONS {
            let name = format!("attention/{name}");
            cases.push(Case::new(&name, precision, tolerance / 2.0, move |sketch| attention.draw(sketch)));
        }
        cases.push(Case::new("attention/masked_rows", precision, tolerance / 2.0, masked_rows));
        cases.push(Case::new("attention/two_layers", precision, tolerance, |sketch| {
            let x = sketch.floats(&[2, 37, 64]);
            let y = sketch.transformer_layer(x, 2)?;
            Ok(vec![sketch.transformer_layer(y, 2)?])
        }));
    }
    cases
}

fn unmasked(_: &mut Sketch, scores: Value) -> Result<Value> {
    Ok(scores)
}

fn biased(sketch: &mut Sketch, scores: Value) -> Result<Value> {
    let shape = sketch.shape(scores)[1..].to_vec();
    let bias = sketch.weights(&shape, 3.0);
    sketch.map(ScalarOp::Add, &[scores, bias])
}

/// Every hundred keys, the scores leap beyond what a weight could hold under the row max so far.
fn rising(sketch: &mut Sketch, scores: Value) -> Result<Value> {
    let keys = sketch.shape(scores)[3];
    let stairs =
        sketch.given(Tensor::from_fn(DType::F32, [keys], |key| ((key / 100).pow(4) as f64 * 3.0).into()));
    sketch.map(ScalarOp::Add, &[scores, stairs])
}

pub fn causal(sketch: &mut Sketch, scores: Value) -> Result<Value> {
    let (queries, keys) = (sketch.shape(scores)[2], sketch.shape(scores)[3]);
    let (rows, columns) = (sketch.iota(queries)?, sketch.iota(keys)?);
    let rows = sketch.reshape(rows, &[queries, 1])?;
    let is_past = sketch.map(ScalarOp::LessEqual, &[columns, rows])?;
    let never = sketch.scalar(DType::F32, f64::NEG_INFINITY);
    sketch.map(ScalarOp::Select, &[is_past, scores, never])
}

fn biased_then(sketch: &mut Sketch, scores: Value, mask: Mask) -> Result<Value> {
    let scores = biased(sketch, scores)?;
    mask(sketch, scores)
}

/// A stored band, added as an exporter's constant folding leaves it.
fn sliding_window(sketch: &mut Sketch, scores: Value) -> Result<Value> {
    let keys = sketch.shape(scores)[3];
    let bias = |at: usize| if (at / keys).abs_diff(at % keys) <= 150 { 0.0 } else { -1e9 };
    let band = sketch.constant(Tensor::from_fn(DType::F32, [keys, keys], |at| bias(at).into()));
    sketch.map(ScalarOp::Add, &[scores, band])
}

/// Each query sees keys of its own.
fn bands(sketch: &mut Sketch, scores: Value) -> Result<Value> {
    let (queries, keys) = (sketch.shape(scores)[2], sketch.shape(scores)[3]);
    let bias = |at: usize| if at % keys * (queries + 2) / keys == at / keys + 1 { 0.0 } else { -1e9 };
    let mask = sketch.given(Tensor::from_fn(DType::F32, [queries, keys], |at| bias(at).into()));
    sketch.map(ScalarOp::Add, &[scores, mask])
}

/// An input of the least float, as Hugging Face's decoders make it. The first queries see no key at all.
fn causal_and_left_padded(sketch: &mut Sketch, scores: Value) -> Result<Value> {
    let (samples, keys) = (sketch.shape(scores)[0], sketch.shape(scores)[3]);
    let is_seen = |at: usize| (at / keys / keys * 140..=at / keys % keys).contains(&(at % keys));
    let bias = |at: usize| if is_seen(at) { 0.0 } else { f64::from(f32::MIN) };
    let mask = sketch.given(Tensor::from_fn(DType::F32, [samples, 1, keys, keys], |at| bias(at).into()));
    sketch.map(ScalarOp::Add, &[scores, mask])
}

/// Some queries see no key at all, and give zeros; others see none in their first tiles.
fn masked_rows(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let [q, k, v] = [30, 150, 150].map(|rows| sketch.operand(&[2, rows, 32], false));
    let is_seen =
        sketch.given(Tensor::from_fn(DType::Bool, [30, 150], |at| (at % 150 >= at / 150 * 7).into()));
    let scores = sketch.matmul_transposed(q?, k?)?;
    let [never, zero] = [f64::NEG_INFINITY, 0.0].map(|number| sketch.scalar(DType::F32, number));
    let scores = sketch.map(ScalarOp::Select, &[is_seen, scores, never])?;
    let weights = sketch.softmax(scores, &[2])?;
    let is_nan = sketch.map(ScalarOp::IsNan, &[weights])?;
    let weights = sketch.map(ScalarOp::Select, &[is_nan, zero, weights])?;
    Ok(vec![sketch.matmul(weights, v?)?])
}
