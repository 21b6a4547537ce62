//! Norms between matmuls: those that are folded into the weights, and look-alikes that must not be.

use crate::{Case, Sketch, rounded_tolerance};
use anyhow::Result;
use truexec_ir::{ReduceOp, ScalarOp, Value};
use truexec_report::Precision;
use truexec_tensor::DType;

const WIDTH: usize = 96;

type Norm = fn(&mut Sketch, Value) -> Result<Value>;

const NORMS: [(&str, Norm); 9] = [
    ("folded/layer", |sketch, x| sketch.norm(x, &[2], 1e-5)),
    ("folded/root_mean_square", root_mean_square),
    ("folded/without_gamma", |sketch, x| standardized(sketch, x, 2)),
    ("folded/reshaped", reshaped),
    ("folded/tiny_gamma", |sketch, x| with_gamma(sketch, x, 1e-7)),
    ("folded/huge_gamma", |sketch, x| with_gamma(sketch, x, 1e7)),
    ("whole/mean_of_columns", |sketch, x| standardized(sketch, x, 1)),
    ("whole/twice_the_mean", twice_the_mean),
    ("whole/gamma_for_each_row", gamma_for_each_row),
];

pub fn cases() -> Vec<Case> {
    let (precision, tolerance) = (Precision::Fp16, rounded_tolerance(Precision::Fp16));
    let between = NORMS.map(|(name, norm)| {
        Case::new(&format!("norm/{name}"), precision, tolerance, move |sketch| between_matmuls(sketch, norm))
    });
    let others = [
        Case::new("norm/folded/equal_values", precision, tolerance, equal_values),
        Case::new("norm/folded/in_a_half_model", precision, tolerance, in_a_half_model),
        Case::new("norm/two_layers", precision, tolerance, |sketch| {
            let x = sketch.floats(&[2, 75, 128]);
            let y = sketch.transformer_layer(x, 2)?;
            Ok(vec![sketch.transformer_layer(y, 2)?])
        }),
    ];
    between.into_iter().chain(others).collect()
}

/// The rows lie far from zero, so that a mean left in them would show, and the norm is also a residual.
fn between_matmuls(sketch: &mut Sketch, norm: Norm) -> Result<Vec<Value>> {
    let x = sketch.floats(&[1, WIDTH, 40]);
    let rows = sketch.linear(x, WIDTH)?;
    let rows = sketch.map_scalar(ScalarOp::Add, rows, 1.5)?;
    let normal = norm(sketch, rows)?;
    let weights = sketch.weights(&[WIDTH, WIDTH], 0.15);
    let projected = sketch.matmul(normal, weights)?;
    Ok(vec![sketch.map(ScalarOp::Add, &[projected, normal])?])
}

fn over_their_size(sketch: &mut Sketch, x: Value) -> Result<Value> {
    let squares = sketch.map(ScalarOp::Mul, &[x, x])?;
    let energy = sketch.mean(squares, &[2])?;
    let size = sketch.map(ScalarOp::Sqrt, &[energy])?;
    let one = sketch.scalar(DType::F32, 1.0);
    let factor = sketch.map(ScalarOp::Div, &[one, size])?;
    sketch.map(ScalarOp::Mul, &[factor, x])
}

fn root_mean_square(sketch: &mut Sketch, x: Value) -> Result<Value> {
    let normal = over_their_size(sketch, x)?;
    sketch.per_channel(ScalarOp::Mul, normal, 2)
}

fn standardized(sketch: &mut Sketch, x: Value, mean_axis: usize) -> Result<Value> {
    let mean = sketch.mean(x, &[mean_axis])?;
    let centered = sketch.map(ScalarOp::Sub, &[x, mean])?;
    over_their_size(sketch, centered)
}

fn reshaped(sketch: &mut Sketch, x: Value) -> Result<Value> {
    let normal = sketch.norm(x, &[2], 1e-5)?;
    sketch.reshape(normal, &[WIDTH, WIDTH])
}

fn twice_the_mean(sketch: &mut Sketch, x: Value) -> Result<Value> {
    let total = sketch.reduce(ReduceOp::Sum, x, &[2], true)?;
    let twice = sketch.map_scalar(ScalarOp::Div, total, WIDTH as f64 / 2.0)?;
    let moved = sketch.map(ScalarOp::Sub, &[x, twice])?;
    over_their_size(sketch, moved)
}

fn gamma_for_each_row(sketch: &mut Sketch, x: Value) -> Result<Value> {
    let normal = standardized(sketch, x, 2)?;
    let scaled = sketch.per_channel(ScalarOp::Mul, normal, 1)?;
    sketch.per_channel(ScalarOp::Mul, scaled, 2)
}

fn with_gamma(sketch: &mut Sketch, x: Value, size: f64) -> Result<Value> {
    let (normal, gamma) = (standardized(sketch, x, 2)?, sketch.weights(&[WIDTH], size));
    sketch.map(ScalarOp::Mul, &[normal, gamma])
}

/// Every row has one value throughout, and epsilon alone keeps the factor finite.
fn equal_values(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let x = sketch.integers(DType::I8, &[1, 5, 8], -3..4);
    let (x, ones) = (sketch.cast(x, DType::F32)?, sketch.full(DType::F32, &[8, 128], 1.0)?);
    let rows = sketch.matmul(x, ones)?;
    let normal = sketch.norm(rows, &[2], 1e-12)?;
    Ok(vec![sketch.linear(normal, WIDTH)?])
}

/// As a model that was exported in FP16 spells it: the norm is wide between two casts.
fn in_a_half_model(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let project = |sketch: &mut Sketch, x: Value| {
        let weights = sketch.noise(&[WIDTH, WIDTH], 0.15).cast(DType::F16);
        let (x, weights) = (sketch.cast(x, DType::F16)?, sketch.constant(weights));
        sketch.matmul(x, weights)
    };
    let x = sketch.floats(&[2, 30, WIDTH]);
    let rows = project(sketch, x)?;
    let wide = sketch.cast(rows, DType::F32)?;
    let normal = sketch.norm(wide, &[2], 1e-5)?;
    Ok(vec![project(sketch, normal)?])
}
