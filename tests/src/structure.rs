//! Norms, pooling, views, concatenations, gathers and reductions.

use crate::{Case, Sketch, rounded_tolerance};
use anyhow::Result;
use itertools::{Itertools, iproduct};
use truexec_ir::{Index, ReduceOp, ScalarOp, Value};
use truexec_report::Precision;
use truexec_tensor::{DType, Scalar, Tensor};

type Draw = fn(&mut Sketch) -> Result<Vec<Value>>;

const REDUCTIONS: [ReduceOp; 4] = [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Min, ReduceOp::Max];

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    let norms: [(&str, &[usize], &[usize]); 6] = [
        ("layer", &[2, 19, 768], &[2]),
        ("short_rows", &[301, 5], &[1]),
        ("long_rows", &[3, 20011], &[1]),
        ("split_rows", &[2, 131_072], &[1]),
        ("instance", &[2, 6, 17, 19], &[2, 3]),
        ("channels", &[2, 48, 9, 7], &[1]),
    ];
    let in_networks: [(&str, Draw); 6] = [
        ("pool/between_convolutions", pooling),
        ("pool/over_padding", padded_pooling),
        ("concat/in_place", concatenations),
        ("gather/embeddings", embeddings),
        ("norm/large_activations", large_activations),
        ("reduce/softmax", softmaxes),
    ];
    for precision in [Precision::Fp32, Precision::Fp16] {
        let tolerance = rounded_tolerance(precision);
        for (name, shape, axes) in norms {
            cases.push(Case::new(&format!("norm/{name}"), precision, tolerance, move |sketch| {
                let x = sketch.floats(shape);
                Ok(vec![sketch.norm(x, axes, 1e-5)?])
            }));
        }
        cases.extend(in_networks.map(|(name, draw)| Case::new(name, precision, tolerance, draw)));
    }
    let alone: [(&str, Draw); 5] = [
        ("view/moves", views),
        ("view/ports", ports),
        ("gather/axes", gathers),
        ("reduce/types", reductions),
        ("setup/constants", constants),
    ];
    cases.extend(alone.map(|(name, draw)| Case::new(name, Precision::Fp32, 2e-5, draw)));
    cases
}

fn pooling(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let image = sketch.floats(&[2, 16, 19, 22]);
    let x = sketch.conv_norm(image, 40, 1, 1, 1)?;
    let (peaks, sums) = (sketch.pool(ReduceOp::Max, x, 3, 2)?, sketch.pool(ReduceOp::Sum, x, 2, 2)?);
    let y = sketch.conv_norm(peaks, 24, 3, 1, 1)?;
    let means = sketch.mean(y, &[2, 3])?;
    Ok(vec![sums, sketch.map(ScalarOp::Mul, &[y, means])?, sketch.pool(ReduceOp::Max, image, 5, 1)?])
}

/// Windows that take in the value of an earlier Pad, over more channels than one of the CPU's blocks has.
fn padded_pooling(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let (image, shape) = (sketch.floats(&[1, 8, 5, 6]), [1, 264, 7, 8]);
    let x = sketch.conv_norm(image, shape[1], 1, 1, 1)?;
    let mut coordinates = Index::axes(&shape);
    coordinates[2..].iter_mut().for_each(|index| *index = index.clone() + -1);
    let padded = sketch.padded_view(x, &shape, coordinates, 0.5)?;
    let pooled = |op| {
        let y = sketch.pool(op, padded, 2, 1)?;
        sketch.conv_norm(y, 8, 1, 1, 1)
    };
    [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Min, ReduceOp::Max].into_iter().map(pooled).collect()
}

/// Parts that are also read where they lie, one that is upsampled, one twice, and nested ones.
fn concatenations(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let image = sketch.floats(&[2, 16, 8, 10]);
    let first = sketch.conv_norm(image, 32, 1, 1, 1)?;
    let second = sketch.conv_norm(first, 24, 3, 1, 1)?;
    let small = sketch.conv_norm(second, 5, 3, 2, 1)?;
    let mut coordinates = Index::axes(&[2, 5, 8, 10]);
    coordinates[2..].iter_mut().for_each(|index| *index = index.floor_div(2));
    let upsampled = sketch.view(small, &[2, 5, 8, 10], coordinates)?;
    let inner = sketch.concat(&[second, upsampled], 1)?;
    let joined = sketch.concat(&[first, inner, image, second], 1)?;
    Ok(vec![sketch.conv_norm(joined, 16, 3, 1, 1)?, sketch.concat(&[first, first], 3)?])
}

fn embeddings(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let (table, ids) = (sketch.weights(&[1100, 64], 1.0), sketch.integers(DType::I32, &[2, 9], -1100..1100));
    let rows = sketch.take(table, 0, ids)?;
    let normal = sketch.norm(rows, &[2], 1e-5)?;
    Ok(vec![sketch.linear(normal, 10)?])
}

/// The squares of these activations are far outside FP16's range.
fn large_activations(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let x = sketch.floats(&[9, 64]);
    let y = sketch.linear(x, 128)?;
    let large = sketch.map_scalar(ScalarOp::Mul, y, 3000.0)?;
    Ok(vec![sketch.norm(large, &[1], 1e-5)?])
}

fn softmaxes(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let x = sketch.floats(&[3, 16, 333]);
    let x = sketch.map_scalar(ScalarOp::Mul, x, 4.0)?;
    [&[0][..], &[1], &[2], &[1, 2]].iter().map(|axes| sketch.softmax(x, axes)).collect()
}

fn views(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let mut outputs = Vec::new();
    for dtype in [DType::U8, DType::F16, DType::F32, DType::I64] {
        let x = sketch.integers(dtype, &[3, 34, 70], 0..200);
        let turned = sketch.transpose(x, &[2, 0, 1])?;
        let shifted = Index::axes(&[4, 40, 75]).into_iter().zip([0, -3, -1]).map(|(axis, by)| axis + by);
        outputs.extend([
            sketch.reshape(turned, &[21, 340])?,
            sketch.slice(x, 2, 68, 23, -3)?,
            sketch.padded_view(x, &[4, 40, 75], shifted.collect(), 7)?,
        ]);
    }
    Ok(outputs)
}

/// An input as an output, one tensor as two, a constant, an empty tensor, a scalar and an unused input.
fn ports(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let [x, _, empty, scalar] = [&[5, 3][..], &[2], &[0, 3], &[]].map(|shape| sketch.floats(shape));
    let (sum, weights) = (sketch.map(ScalarOp::Add, &[x, scalar])?, sketch.weights(&[40], 1.0));
    Ok(vec![
        x,
        sum,
        sum,
        weights,
        empty,
        sketch.map(ScalarOp::Neg, &[scalar])?,
        sketch.concat(&[empty, x], 0)?,
    ])
}

fn gathers(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let (x, picks) = (sketch.floats(&[7, 9, 11]), sketch.integers(DType::I64, &[4, 5], -7..7));
    let mut outputs: Vec<_> = (0..3).map(|axis| sketch.take(x, axis, picks)).try_collect()?;
    let order = sketch.integers(DType::I64, &[6], 0..4);
    let repicked = sketch.take(picks, 0, order)?;
    outputs.push(sketch.take(outputs[1], 0, repicked)?);
    Ok(outputs)
}

fn reductions(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let mut outputs = Vec::new();
    for (dtype, op) in iproduct!([DType::F32, DType::F64, DType::I8, DType::I32, DType::U64], REDUCTIONS) {
        let x = sketch.integers(dtype, &[5, 37, 3], 1..3);
        outputs.extend([sketch.reduce(op, x, &[1], false)?, sketch.reduce(op, x, &[0, 2], true)?]);
    }
    let flags = sketch.integers(DType::Bool, &[20, 3], 0..2);
    let with_nan = |at: usize| Scalar::Float(if at == 40 { f64::NAN } else { at as f64 });
    let with_nan = sketch.given(Tensor::from_fn(DType::F32, [3, 35], with_nan));
    for (x, op) in iproduct!([flags, with_nan], [ReduceOp::Min, ReduceOp::Max]) {
        outputs.push(sketch.reduce(op, x, &[1], false)?);
    }
    Ok(outputs)
}

/// Each kind of kernel, on constants, so that it runs in the setup.
fn constants(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let (x, weights) = (sketch.floats(&[20, 30]), sketch.weights(&[20, 24], 1.0));
    let product = sketch.linear(weights, 30)?;
    let normal = sketch.norm(product, &[1], 1e-5)?;
    let sums = sketch.scan(ReduceOp::Sum, normal, 0)?;
    let order = sketch.sort_order(weights, 1, 24, false)?;
    Ok(vec![sketch.map(ScalarOp::Add, &[x, sums])?, sketch.take(x, 1, order)?, normal])
}
