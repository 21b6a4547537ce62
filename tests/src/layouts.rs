//! What only larger tensors reach: split reductions, register tiles, and GEMMs that are respelled.

use crate::{Case, Sketch, rounded_tolerance};
use anyhow::Result;
use truexec_ir::{Index, ReduceOp, ScalarOp, Value};
use truexec_plan::Precision;
use truexec_tensor::DType;

type Draw = fn(&mut Sketch) -> Result<Value>;

const GRAPHS: &[(&str, Draw)] = &[
    ("group_norm_nhwc", |sketch| after_a_convolution(sketch, 4)),
    ("instance_norm_nhwc", |sketch| after_a_convolution(sketch, 24)),
    ("group_norm_nchw", |sketch| {
        let x = sketch.floats(&[1, 4, 130, 132]);
        // A mean far from zero would cancel a plain sum of squares.
        let x = sketch.map_scalar(ScalarOp::Add, x, 30.0)?;
        sketch.group_norm(x, 2)
    }),
    ("long_prime_row", |sketch| {
        let x = sketch.floats(&[2, 40_009]);
        sketch.softmax(x, &[1])
    }),
    ("long_columns", |sketch| {
        let x = sketch.floats(&[1031, 40]);
        sketch.reduce(ReduceOp::Max, x, &[0], false)
    }),
    ("transpose", |sketch| {
        let x = sketch.floats(&[2, 72, 40]);
        sketch.transpose(x, &[0, 2, 1])
    }),
    ("odd_transpose", |sketch| {
        let x = sketch.floats(&[91, 101]);
        sketch.transpose(x, &[1, 0])
    }),
    ("gathered_pixels", |sketch| {
        let (x, at) = (sketch.floats(&[16, 300]), sketch.integers(DType::I64, &[900], -300..300));
        sketch.take(x, 1, at)
    }),
    ("pixel_shuffle", |sketch| {
        let x = sketch.floats(&[3, 4, 4, 6, 16]);
        sketch.transpose(x, &[0, 3, 1, 4, 2])
    }),
    ("doubled_then_convolved", |sketch| upsampled(sketch, [2, 2], 3)),
    ("tripled_then_convolved", |sketch| upsampled(sketch, [3, 2], 5)),
    ("cropped_rows", |sketch| {
        let x = sketch.floats(&[3, 50, 24]);
        let y = sketch.linear(x, 40)?;
        let y = sketch.slice(y, 1, 1, 47, 1)?;
        let residual = sketch.floats(&[3, 47, 40]);
        sketch.map(ScalarOp::Add, &[y, residual])
    }),
    ("geglu", |sketch| {
        let x = sketch.floats(&[260, 16]);
        let both = sketch.linear(x, 80)?;
        let (value, gate) = (sketch.slice(both, 1, 0, 40, 1)?, sketch.slice(both, 1, 40, 40, 1)?);
        let gate = sketch.gelu(gate)?;
        sketch.map(ScalarOp::Mul, &[value, gate])
    }),
    ("depthwise_to_nchw", |sketch| {
        let x = sketch.floats(&[1, 72, 44, 44]);
        sketch.conv_norm(x, 72, 3, 1, 72)
    }),
    ("tiny_matmuls", |sketch| {
        let (a, b) = (sketch.floats(&[1100, 4, 4]), sketch.floats(&[1100, 4, 3]));
        sketch.matmul(a, b)
    }),
    ("long_k", |sketch| {
        let x = sketch.floats(&[3, 20_011]);
        sketch.linear(x, 10)
    }),
    ("rotated_halves", |sketch| rotated(sketch, &[2, 16])),
    ("rotated_pairs", |sketch| rotated(sketch, &[16, 2])),
];

pub fn cases() -> Vec<Case> {
    let precisions = [Precision::Fp32, Precision::Fp16];
    let case = |(&(name, draw), precision): (&(&str, Draw), Precision)| {
        Case::new(&format!("layout/{name}"), precision, rounded_tolerance(precision), move |sketch| {
            Ok(vec![draw(sketch)?])
        })
    };
    itertools::iproduct!(GRAPHS, precisions).map(case).collect()
}

fn after_a_convolution(sketch: &mut Sketch, groups: usize) -> Result<Value> {
    let x = sketch.floats(&[1, 8, 40, 36]);
    let y = sketch.conv_norm(x, 24, 1, 1, 1)?;
    let y = sketch.group_norm(y, groups)?;
    sketch.conv_norm(y, 8, 1, 1, 1)
}

fn upsampled(sketch: &mut Sketch, [down, across]: [usize; 2], taps: usize) -> Result<Value> {
    let (x, shape) = (sketch.floats(&[2, 8, 23, 24]), [2, 8, 23 * down, 24 * across]);
    let [image, channel, row, column] = Index::axes(&shape).try_into().expect("there are four axes");
    let large =
        sketch.view(x, &shape, vec![image, channel, row.floor_div(down), column.floor_div(across)])?;
    sketch.conv_norm(large, 8, taps, 1, 1)
}

/// A rotary embedding of heads of 32, whose two sides are the axis of `sides` that has two positions.
fn rotated(sketch: &mut Sketch, sides: &[usize; 2]) -> Result<Value> {
    let x = sketch.floats(&[24, 64]);
    let x = sketch.linear(x, 128)?;
    let x = sketch.reshape(x, &[24, 4, sides[0], sides[1]])?;
    let axis = if sides[0] == 2 { 2 } else { 3 };
    let (first, second) = (sketch.slice(x, axis, 0, 1, 1)?, sketch.slice(x, axis, 1, 1, 1)?);
    let negated = sketch.map(ScalarOp::Neg, &[second])?;
    let swapped = sketch.concat(&[negated, first], axis)?;
    let sines = sketch.weights(&[24, 1, sides[0], sides[1]], 1.0);
    let turned = sketch.map(ScalarOp::Mul, &[swapped, sines])?;
    sketch.map(ScalarOp::Add, &[x, turned])
}
