//! Scans, sorts and scatters, at the sizes where their kernels and their passes change.

use crate::{Case, Sketch};
use anyhow::Result;
use itertools::iproduct;
use truexec_ir::{ReduceOp, Value};
use truexec_report::Precision;
use truexec_tensor::{DType, Scalar, Tensor};

type Draw = fn(&mut Sketch) -> Result<Vec<Value>>;

const REDUCTIONS: [ReduceOp; 4] = [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Min, ReduceOp::Max];

pub fn cases() -> Vec<Case> {
    let draws: [(&str, Draw); 10] = [
        ("scan/types", scans),
        ("scan/long_rows", long_scans),
        ("sort/ties", sorts),
        ("sort/key_types", key_types),
        ("sort/merges", merges),
        ("sort/top_few", top_few),
        ("sort/top_of_long_rows", top_of_long_rows),
        ("scatter/repeats", scatters),
        ("scatter/many_updates", many_updates),
        ("scatter/halves", scattered_halves),
    ];
    draws.map(|(name, draw)| Case::new(name, Precision::Fp32, 1e-4, draw)).into()
}

fn halves(sketch: &mut Sketch, shape: &[usize]) -> Value {
    let tensor = sketch.noise(shape, 4.0).cast(DType::F16);
    sketch.given(tensor)
}

fn scans(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let (floats, integers) = (sketch.floats(&[3, 1500]), sketch.integers(DType::I64, &[6, 7], -3..4));
    let both = iproduct!([floats, integers], REDUCTIONS.into_iter().enumerate());
    both.map(|(x, (number, op))| sketch.scan(op, x, usize::from(number != 1))).collect()
}

fn long_scans(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let inputs = [
        sketch.integers(DType::F16, &[1, 9000], -1..2),
        sketch.integers(DType::I32, &[5, 4999], -9..10),
        sketch.integers(DType::F32, &[1, 140_002], -2..3),
    ];
    inputs.into_iter().map(|x| sketch.scan(ReduceOp::Sum, x, 1)).collect()
}

fn sorts(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let (wide, short) =
        (sketch.integers(DType::I32, &[9, 70], -4..4), sketch.integers(DType::F16, &[3, 600], -4..4));
    let sorts = [(wide, 0, true), (wide, 1, false), (short, 0, false), (short, 1, true)];
    let sort = |(x, axis, descending): (Value, usize, bool)| {
        let count = sketch.shape(x)[axis];
        sketch.sort_order(x, axis, count, descending)
    };
    sorts.into_iter().map(sort).collect()
}

/// Each type's extremes, twice, and both ways.
fn key_types(sketch: &mut Sketch) -> Result<Vec<Value>> {
    use DType::*;
    let floats = [0.0, f64::NAN, -0.0, f64::INFINITY, 1.0, f64::NEG_INFINITY, -f64::NAN, -2.5];
    let sort = |(number, dtype): (usize, DType)| {
        let keys = match dtype.integer_range() {
            Some((min, max)) => [max, 0, min, 1, max - 1, min + 1, max / 2 + 1, min / 2].map(Scalar::Int),
            None => floats.map(Scalar::Float),
        };
        let x = sketch.given(Tensor::from_fn(dtype, [16], |at| keys[at % 8]));
        sketch.sort_order(x, 0, 16, number % 2 == 0)
    };
    [F16, Bf16, F32, F64, I8, U16, U32, I64].into_iter().enumerate().map(sort).collect()
}

fn merges(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let (floats, integers) = (sketch.floats(&[2, 5003]), sketch.integers(DType::I64, &[17_000], -900..900));
    Ok(vec![sketch.sort_order(floats, 1, 5003, true)?, sketch.sort_order(integers, 0, 2500, false)?])
}

/// As in routing tokens to experts.
fn top_few(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let tops =
        [(sketch.floats(&[70, 60]), 2), (halves(sketch, &[37, 256]), 8), (sketch.floats(&[5, 1001]), 11)];
    tops.into_iter().map(|(x, count)| sketch.sort_order(x, 1, count, true)).collect()
}

/// Keys that differ, that tie by the thousand, and that are all equal; and a last part with fewer than are kept.
fn top_of_long_rows(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let tops = [
        (halves(sketch, &[2, 16_400]), 300),
        (sketch.integers(DType::F32, &[1, 17_001], 0..3), 50),
        (sketch.integers(DType::I64, &[1, 3000], 7..8), 100),
        (sketch.integers(DType::U8, &[2, 900], 0..2), 40),
    ];
    tops.into_iter().map(|(x, count)| sketch.sort_order(x, 1, count, true)).collect()
}

fn scatter(sketch: &mut Sketch, op: Option<ReduceOp>, dtype: DType, sizes: [usize; 3]) -> Result<Value> {
    let [rows, width, count] = sizes;
    let [data, updates] = [rows, count].map(|rows| sketch.integers(dtype, &[rows, width], -3..4));
    let subscripts = sketch.integers(DType::I64, &[count], -(rows as i64)..rows as i64);
    sketch.scatter(op, data, subscripts, updates)
}

fn scatters(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let ops = REDUCTIONS.map(Some).into_iter().chain([None]);
    let kinds = [(DType::F32, 37), (DType::I64, 1)].into_iter().cycle();
    ops.zip(kinds).map(|(op, (dtype, width))| scatter(sketch, op, dtype, [11, width, 20])).collect()
}

fn many_updates(sketch: &mut Sketch) -> Result<Vec<Value>> {
    Ok(vec![
        scatter(sketch, Some(ReduceOp::Sum), DType::F32, [5, 12, 3000])?,
        scatter(sketch, Some(ReduceOp::Max), DType::I32, [300, 3, 500])?,
        scatter(sketch, None, DType::U8, [70_001, 1, 1500])?,
    ])
}

fn scattered_halves(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let ops = [(None, [3, 9000, 2]), (Some(ReduceOp::Sum), [700, 8, 40])];
    ops.into_iter().map(|(op, sizes)| scatter(sketch, op, DType::F16, sizes)).collect()
}
