//! Padded batches that run as packed tokens.

use crate::{Case, Sketch, rounded_tolerance};
use anyhow::Result;
use truexec_ir::{ReduceOp, ScalarOp, Value};
use truexec_plan::{IgnoredPadding, Packing};
use truexec_report::Precision;
use truexec_tensor::{DType, Tensor};

type Layer = fn(&mut Sketch, Value, Value) -> Result<Value>;

/// For each sample, the first and the end of the positions that the mask leaves.
type Runs = &'static [[usize; 2]];

const SHORT: Runs = &[[0, 21], [0, 1], [0, 0], [7, 21], [3, 9]];
const LONG: Runs = &[[0, 64], [69, 200], [0, 129]];
/// More than a warp has lanes.
const MANY: Runs = &[[2, 5]; 37];

const BATCHES: &[(&str, Runs, usize, Layer)] = &[
    ("attention", SHORT, 64, attention),
    ("long_attention", LONG, 16, attention),
    ("many_samples", MANY, 16, attention),
    ("causal", LONG, 16, causal),
    ("biased", SHORT, 32, biased),
    ("layers", SHORT, 96, |sketch, x, mask| (0..2).try_fold(x, |x, _| layer(sketch, x, mask))),
];

fn masked(sketch: &mut Sketch, scores: Value, mask: Value) -> Result<Value> {
    let shape = sketch.shape(mask).to_vec();
    let keys = sketch.reshape(mask, &[shape[0], 1, 1, shape[1]])?;
    let keys = sketch.cast(keys, DType::F32)?;
    let flags = sketch.map_scalar(ScalarOp::Sub, keys, 1.0)?;
    let bias = sketch.map_scalar(ScalarOp::Mul, flags, 1e5)?;
    sketch.map(ScalarOp::Add, &[scores, bias])
}

fn attention(sketch: &mut Sketch, x: Value, mask: Value) -> Result<Value> {
    sketch.attend([x; 3], 2, |sketch, scores| masked(sketch, scores, mask))
}

fn causal(sketch: &mut Sketch, x: Value, mask: Value) -> Result<Value> {
    sketch.attend([x; 3], 2, |sketch, scores| {
        let scores = crate::attention::causal(sketch, scores)?;
        masked(sketch, scores, mask)
    })
}

/// With a bias for each pair of positions, as in MPNet and T5.
fn biased(sketch: &mut Sketch, x: Value, mask: Value) -> Result<Value> {
    sketch.attend([x; 3], 2, |sketch, scores| {
        let shape = sketch.shape(scores)[1..].to_vec();
        let bias = sketch.weights(&shape, 2.0);
        let scores = sketch.map(ScalarOp::Add, &[scores, bias])?;
        masked(sketch, scores, mask)
    })
}

fn layer(sketch: &mut Sketch, x: Value, mask: Value) -> Result<Value> {
    let channels = sketch.shape(x)[2];
    let operands = [sketch.linear(x, channels)?, sketch.linear(x, channels)?, sketch.linear(x, channels)?];
    let mixed = sketch.attend(operands, 3, |sketch, scores| masked(sketch, scores, mask))?;
    let projected = sketch.linear(mixed, channels)?;
    let sum = sketch.map(ScalarOp::Add, &[projected, x])?;
    sketch.norm(sum, &[2], 1e-5)
}

/// The result for each unmasked token, and the max over those of each sample.
fn draw(sketch: &mut Sketch, runs: Runs, channels: usize, layer: Layer) -> Result<Vec<Value>> {
    let length = max_length(runs);
    let is_kept = |at: usize| (runs[at / length][0]..runs[at / length][1]).contains(&(at % length));
    let mask = sketch.given(Tensor::from_fn(DType::I64, [runs.len(), length], |at| is_kept(at).into()));
    let x = sketch.floats(&[runs.len(), length, channels]);
    let y = layer(sketch, x, mask)?;
    let is_kept = sketch.cast(mask, DType::Bool)?;
    let is_kept = sketch.reshape(is_kept, &[runs.len(), length, 1])?;
    let [tokens, candidates] = [0.0, -9.0].map(|fill| {
        let fill = sketch.scalar(DType::F32, fill);
        sketch.map(ScalarOp::Select, &[is_kept, y, fill])
    });
    Ok(vec![tokens?, sketch.reduce(ReduceOp::Max, candidates?, &[1], false)?])
}

fn max_length(runs: Runs) -> usize {
    runs.iter().map(|[_, end]| *end).max().unwrap_or(0)
}

pub fn cases() -> Vec<Case> {
    let case = |(&(name, runs, channels, layer), precision): (&(&str, Runs, usize, Layer), Precision)| {
        let padding =
            Some(IgnoredPadding { on_the_left: true, nodes: [].into(), has_tokens: vec![true, false] });
        let packing = Some(Packing { input: 0, tokens: runs.len() * max_length(runs), padding });
        let draw = move |sketch: &mut Sketch| draw(sketch, runs, channels, layer);
        Case {
            packing,
            ..Case::new(&format!("packed/{name}"), precision, rounded_tolerance(precision), draw)
        }
    };
    itertools::iproduct!(BATCHES, [Precision::Fp32, Precision::Fp16])
        .chain([(&BATCHES[0], Precision::Tf32)])
        .map(case)
        .collect()
}
