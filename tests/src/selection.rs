//! NonZero and non-maximum suppression, with none, few and more candidates than their kernels take at a time.

use crate::{Case, Sketch};
use anyhow::Result;
use truexec_ir::{Nms, ScalarOp, Value};
use truexec_report::Precision;
use truexec_tensor::DType;

type Draw = fn(&mut Sketch) -> Result<Vec<Value>>;

pub fn cases() -> Vec<Case> {
    let draws: [(&str, Draw); 4] = [
        ("selection/non_zero", non_zeros),
        ("selection/nms_rows", nms_rows),
        ("selection/nms_batches", nms_batches),
        ("selection/nms_many_survivors", nms_many_survivors),
    ];
    draws.map(|(name, draw)| Case::new(name, Precision::Fp32, 0.0, draw)).into()
}

fn non_zeros(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let find = |(length, percent): (usize, i64)| {
        let chances = sketch.integers(DType::I32, &[length], 0..100);
        let flags = sketch.map_scalar(ScalarOp::Less, chances, percent)?;
        sketch.non_zero(flags)
    };
    [(1, 100), (37, 50), (300, 0), (4096, 100), (21_003, 4)].map(find).into_iter().collect()
}

/// Boxes of whole coordinates in a square of `side`, so that many are equal, touch or have no area.
fn boxes(sketch: &mut Sketch, groups: usize, count: usize, side: i64) -> Result<Value> {
    let [least, sizes] =
        [-side..side, 0..12].map(|range| sketch.integers(DType::F32, &[groups, count, 2], range));
    let greatest = sketch.map(ScalarOp::Add, &[least, sizes])?;
    sketch.concat(&[least, greatest], 2)
}

/// Scores with many ties, of which about `percent` of a hundred are candidates.
fn scores(sketch: &mut Sketch, shape: [usize; 2], percent: i64) -> Result<Value> {
    let [scores, chances] = [-20..20, 0..100].map(|range| sketch.integers(DType::F32, &shape, range));
    let (is_candidate, none) =
        (sketch.map_scalar(ScalarOp::Less, chances, percent)?, sketch.scalar(DType::F32, f64::NAN));
    sketch.map(ScalarOp::Select, &[is_candidate, scores, none])
}

fn suppress(sketch: &mut Sketch, rule: Nms, scores: Value, boxes: Value, max_kept: usize) -> Result<Value> {
    let threshold = sketch.scalar(DType::F32, 0.25);
    sketch.nms(rule, scores, boxes, threshold, max_kept)
}

fn nms_rows(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let boxes = boxes(sketch, 2, 75, 8)?;
    let in_pixels = Nms { max_candidates: Some(40), counts_box_ends: true, counts_shared_ends: true };
    let settings = [
        (Nms::default(), [4, 75], 80, 75),
        (in_pixels, [2, 75], 100, 7),
        (Nms::default(), [2, 225], 90, 50),
        (Nms::default(), [2, 75], 0, 3),
    ];
    let each = settings.map(|(rule, shape, percent, max_kept)| {
        let scores = scores(sketch, shape, percent)?;
        suppress(sketch, rule, scores, boxes, max_kept)
    });
    each.into_iter().collect()
}

fn nms_batches(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let boxes = boxes(sketch, 1, 2600, 6)?;
    let (spread, equal) = (scores(sketch, [1, 2600], 90)?, sketch.integers(DType::F32, &[1, 2600], 1..2));
    let limited = Nms { max_candidates: Some(2100), ..Nms::default() };
    Ok(vec![
        suppress(sketch, Nms::default(), spread, boxes, 2600)?,
        suppress(sketch, limited, equal, boxes, 2600)?,
    ])
}

/// More than fit the shared memory of an older GPU.
fn nms_many_survivors(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let (boxes, scores) = (boxes(sketch, 1, 3400, 200)?, scores(sketch, [1, 3400], 100)?);
    Ok(vec![suppress(sketch, Nms::default(), scores, boxes, 3400)?])
}
