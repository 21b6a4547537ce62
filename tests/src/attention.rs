//! Attention with each kind of mask, head size and ragged length, and whole transformer layers.

use crate::{Case, Sketch, rounded_tolerance};
use anyhow::Result;
use truexec_ir::{ScalarOp, Value};
use truexec_report::Precision;
use truexec_tensor::{DType, Tensor};

type Mask = fn(&mut Sketch, Value) -> Result<Value>;

/// A name; samples, heads, queries, keys, and the channels of a key's head and of a value's; and a mask.
const ATTENTIONS: [(&str, [usize; 6], Mask); 13] = [
    ("plain", [1, 2, 128, 128, 64, 64], unmasked),
    ("padded", [3, 2, 77, 77, 64, 64], Sketch::padding_mask),
    ("causal", [1, 2, 197, 197, 32, 32], causal),
    ("biased", [2, 3, 49, 49, 32, 32], biased),
    ("rising", [1, 2, 70, 450, 64, 64], rising),
    ("cross", [2, 2, 100, 13, 40, 40], Sketch::padding_mask),
    ("one_query", [2, 4, 1, 300, 64, 64], Sketch::padding_mask),
    ("one_tile_and_a_row", [1, 1, 129, 65, 80, 80], unmasked),
    ("heads_of_8", [1, 4, 20, 20, 8, 8], unmasked),
    ("heads_of_128", [1, 2, 70, 90, 128, 128], causal),
    ("heads_of_256", [1, 1, 66, 70, 256, 256], unmasked),
    ("narrow_values", [1, 2, 40, 50, 96, 32], unmasked),
    ("odd_heads", [1, 3, 21, 22, 13, 13], unmasked),
];

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for precision in [Precision::Fp32, Precision::Fp16, Precision::Bf16] {
        let tolerance = rounded_tolerance(precision);
        for (name, [samples, heads, queries, keys, channels, columns], mask) in ATTENTIONS {
            cases.push(Case::new(&format!("attention/{name}"), precision, tolerance / 2.0, move |sketch| {
                let shapes = [(queries, channels), (keys, channels), (keys, columns)];
                let [q, k, v] =
                    shapes.map(|(rows, width)| sketch.operand(&[samples, rows, heads * width], false));
                // Sharp scores show a wrong key that an average over all would hide.
                let q = sketch.map_scalar(ScalarOp::Mul, q?, 8.0)?;
                Ok(vec![sketch.attend([q, k?, v?], heads, mask)?])
            }));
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

fn causal(sketch: &mut Sketch, scores: Value) -> Result<Value> {
    let (queries, keys) = (sketch.shape(scores)[2], sketch.shape(scores)[3]);
    let (rows, columns) = (sketch.iota(queries)?, sketch.iota(keys)?);
    let rows = sketch.reshape(rows, &[queries, 1])?;
    let is_past = sketch.map(ScalarOp::LessEqual, &[columns, rows])?;
    let never = sketch.scalar(DType::F32, f64::NEG_INFINITY);
    sketch.map(ScalarOp::Select, &[is_past, scores, never])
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
