//! Seeded random graphs, which reach the corners of fusion and layout that nobody thought of.
//!
//! Every step is continuous and keeps its result near one, so that rounding errors stay small.

use crate::{Case, Sketch, rounded_tolerance};
use anyhow::Result;
use itertools::Itertools;
use truexec_ir::{Index, ReduceOp, ScalarOp, Value, broadcast_shapes};
use truexec_report::Precision;
use truexec_tensor::DType;

const GRAPHS: usize = 150;
const MAX_ELEMENTS: usize = 6000;

/// `TRUEXEC_TEST_GRAPHS` asks for another number of graphs.
pub fn cases() -> Vec<Case> {
    let count =
        std::env::var("TRUEXEC_TEST_GRAPHS").ok().and_then(|count| count.parse().ok()).unwrap_or(GRAPHS);
    let case = |number: usize| {
        let precision = [Precision::Fp32, Precision::Fp16][number % 2];
        Case::new(&format!("random/{number:03}"), precision, 3.0 * rounded_tolerance(precision), graph)
    };
    (0..count).map(case).collect()
}

fn graph(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let mut values = Vec::new();
    for is_input in [false, true, true] {
        let shape = (0..sketch.rng.usize(2..=4))
            .map(|axis| size(sketch, if axis == 1 { 9 } else { 6 }))
            .collect_vec();
        values.push(if is_input { sketch.floats(&shape) } else { sketch.weights(&shape, 1.0) });
    }
    for _ in 0..sketch.rng.usize(4..30) {
        let reach = if sketch.rng.u8(..4) == 0 { values.len() } else { 2 };
        let x = values[values.len() - 1 - sketch.rng.usize(..reach)];
        let result = step(sketch, x, &values)?;
        if sketch.graph()[result].elements() <= MAX_ELEMENTS && !sketch.shape(result).is_empty() {
            values.push(result);
        }
    }
    let earlier = (0..sketch.rng.usize(..4)).map(|_| values[sketch.rng.usize(..values.len())]);
    Ok(earlier.chain([values[values.len() - 1]]).collect())
}

fn size(sketch: &mut Sketch, choices: usize) -> usize {
    [1, 2, 3, 4, 5, 8, 12, 16, 32][sketch.rng.usize(..choices)]
}

fn step(sketch: &mut Sketch, x: Value, earlier: &[Value]) -> Result<Value> {
    let shape = sketch.shape(x).to_vec();
    let (rank, axis) = (shape.len(), sketch.rng.usize(..shape.len()));
    let partner = |sketch: &mut Sketch, fits: &dyn Fn(&[usize]) -> bool| {
        let fitting = earlier.iter().copied().filter(|&other| fits(sketch.shape(other))).collect_vec();
        sketch.rng.choice(fitting).unwrap_or(x)
    };
    match sketch.rng.usize(..22) {
        0 | 1 => {
            let op = [ScalarOp::Tanh, ScalarOp::Sigmoid, ScalarOp::Erf, ScalarOp::Neg][sketch.rng.usize(..4)];
            sketch.map(op, &[x])
        }
        2..=4 => {
            let other = partner(sketch, &|other| broadcast_shapes([other, &shape[..]]).is_ok());
            let op = [ScalarOp::Add, ScalarOp::Mul, ScalarOp::Max][sketch.rng.usize(..3)];
            let result = sketch.map(op, &[other, x])?;
            sketch.map_scalar(ScalarOp::Mul, result, 0.6)
        }
        5 => sketch.per_channel(ScalarOp::Add, x, axis),
        6..=9 => view(sketch, x, axis),
        10 => {
            let is_alike =
                |other: &[usize]| other.len() == rank && (0..rank).all(|k| k == axis || other[k] == shape[k]);
            let parts = [partner(sketch, &is_alike), x, partner(sketch, &is_alike)];
            let count = sketch.rng.usize(2..=3);
            sketch.concat(&parts[..count], axis)
        }
        11 => sketch.mean(x, &[axis]),
        12 => sketch.reduce(ReduceOp::Max, x, &[axis, rank - 1], false),
        13 => sketch.softmax(x, &[axis]),
        14 => sketch.norm(x, &[axis], 0.5),
        15 | 16 => {
            let columns = size(sketch, 9);
            sketch.linear(x, columns)
        }
        17 | 18 if rank == 4 => {
            let groups = if sketch.rng.u8(..3) == 0 { shape[1] } else { 1 };
            let outputs = if groups == 1 { size(sketch, 9) } else { groups };
            let (taps, stride) = (1 + 2 * sketch.rng.usize(..2), sketch.rng.usize(1..=2));
            sketch.conv_norm(x, outputs, taps, stride, groups)
        }
        19 if rank == 4 => sketch.pool(ReduceOp::Max, x, 3, 1 + axis % 2),
        17..=19 if rank > 1 => {
            let other = partner(sketch, &|other| other == shape);
            let products = sketch.matmul_transposed(x, other)?;
            let scores = sketch.map_scalar(ScalarOp::Mul, products, 1.0 / shape[rank - 1] as f64)?;
            let weights =
                if sketch.rng.bool() { sketch.softmax(scores, &[rank - 1])? } else { return Ok(scores) };
            sketch.matmul(weights, other)
        }
        20 => {
            let sums = sketch.scan(ReduceOp::Sum, x, axis)?;
            sketch.map_scalar(ScalarOp::Div, sums, shape[axis] as f64)
        }
        _ => {
            let (count, limit) = (size(sketch, 6), shape[axis] as i64);
            let picks = sketch.integers(DType::I64, &[count], -limit..limit);
            sketch.take(x, axis, picks)
        }
    }
}

fn view(sketch: &mut Sketch, x: Value, axis: usize) -> Result<Value> {
    let mut shape = sketch.shape(x).to_vec();
    match sketch.rng.usize(..6) {
        0 | 1 => {
            let mut order = (0..shape.len()).collect_vec();
            sketch.rng.shuffle(&mut order);
            sketch.transpose(x, &order)
        }
        2 | 3 => {
            let (mut left, mut sizes) = (shape.iter().product::<usize>(), Vec::new());
            for _ in 0..sketch.rng.usize(1..4) {
                let divisors = (1..=left.min(16)).filter(|divisor| left % divisor == 0).collect_vec();
                sizes.push(divisors[sketch.rng.usize(..divisors.len())]);
                left /= sizes[sizes.len() - 1];
            }
            sizes.push(left);
            sketch.reshape(x, &sizes)
        }
        4 => {
            let (start, step) = (sketch.rng.usize(..shape[axis]), [1, 2, -1][sketch.rng.usize(..3)]);
            let count = if step < 0 { start + 1 } else { (shape[axis] - start).div_ceil(step as usize) };
            sketch.slice(x, axis, start, count, step)
        }
        _ => {
            let (repeats, before) = (sketch.rng.usize(1..=2), sketch.rng.usize(..3));
            shape[axis] = shape[axis] * repeats + before + sketch.rng.usize(..2);
            let mut coordinates = Index::axes(&shape);
            coordinates[axis] = (coordinates[axis].clone() + -(before as i64)).floor_div(repeats);
            sketch.padded_view(x, &shape, coordinates, 0.25)
        }
    }
}
