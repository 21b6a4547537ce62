//! Non-maximum suppression, which is computed here once boxes and scores are known.

use super::selection::index_vector;
use super::{Operator, one};
use crate::call::Call;
use crate::expr::Expr;
use anyhow::{Result, ensure};
use itertools::Itertools;
use truexec_tensor::{DType, Dims};

pub const OPERATORS: &[Operator] = &[one("NonMaxSuppression", non_max_suppression)];

/// A box, by its corners.
#[derive(Clone, Copy)]
pub struct Rectangle {
    pub min: [f32; 2],
    pub max: [f32; 2],
}

/// When one box suppresses another.
#[derive(Clone, Copy, Default)]
pub struct Overlap {
    /// The IoU that must be exceeded.
    pub threshold: f32,
    /// What is added to each side of a box: one, where coordinates count pixels and include both ends.
    pub box_margin: f32,
    /// The same for the intersection.
    pub intersection_margin: f32,
}

impl Rectangle {
    /// From two opposite corners, or from a centre and a size.
    pub fn new(numbers: &[f32], is_centered: bool) -> Self {
        let corner = |side: f32, pick: fn(f32, f32) -> f32| {
            [0, 1].map(|axis| match (numbers[axis], numbers[axis + 2]) {
                (centre, size) if is_centered => centre + side * size / 2.0,
                (a, b) => pick(a, b),
            })
        };
        Self { min: corner(-1.0, f32::min), max: corner(1.0, f32::max) }
    }

    fn shared_area(self, other: Self, margin: f32) -> f32 {
        let side = |axis: usize| self.max[axis].min(other.max[axis]) - self.min[axis].max(other.min[axis]);
        [side(0), side(1)].iter().map(|&side| if side >= 0.0 { side + margin } else { 0.0 }).product()
    }

    pub fn overlaps(self, other: Self, overlap: Overlap) -> bool {
        let shared = self.shared_area(other, overlap.intersection_margin);
        let area = |own: Self| own.shared_area(own, overlap.box_margin);
        shared > 0.0 && shared / (area(self) + area(other) - shared) > overlap.threshold
    }
}

pub fn floats(x: Expr) -> Result<Vec<f32>> {
    Ok(x.cast(DType::F32).data()?.values()?.into_owned())
}

/// The first `max` of `candidates`, which come best first, that no better survivor suppresses.
pub fn survivors<T: Copy>(
    candidates: impl IntoIterator<Item = T>,
    max: usize,
    suppresses: impl Fn(T, T) -> bool,
) -> Vec<T> {
    let mut kept = Vec::new();
    for candidate in candidates {
        if kept.len() < max && !kept.iter().any(|&better| suppresses(better, candidate)) {
            kept.push(candidate);
        }
    }
    kept
}

fn non_max_suppression(op: Call) -> Result<Expr> {
    let ([boxes, scores], is_centered) = (op.inputs()?, op.flag("center_point_box", false));
    let [batch, classes, count] = scores.dims()?;
    ensure!(
        boxes.shape() == [batch, count, 4],
        "the boxes {} do not fit the scores {}",
        Dims(&boxes.shape()),
        Dims(&scores.shape())
    );
    let (boxes, scores) = (floats(boxes)?, floats(scores)?);
    let setting =
        |position| op.optional(position)?.filter(|given| given.elements() > 0).map(Expr::float).transpose();
    let (max_boxes, min_score) = (setting(2)?.unwrap_or(0.0) as usize, setting(4)?);
    let overlap = Overlap { threshold: setting(3)?.unwrap_or(0.0) as f32, ..Overlap::default() };
    let rectangles = boxes.chunks(4).map(|numbers| Rectangle::new(numbers, is_centered)).collect_vec();
    let mut selected = Vec::new();
    for (row, scores) in scores.chunks(count.max(1)).enumerate() {
        let own = &rectangles[row / classes * count..];
        let eligible = scores.iter().positions(|&score| min_score.is_none_or(|min| f64::from(score) > min));
        let candidates = eligible.sorted_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let kept = survivors(candidates, max_boxes, |a, b| own[a].overlaps(own[b], overlap));
        selected.extend(kept.into_iter().flat_map(|position| [row / classes, row % classes, position]));
    }
    index_vector(op, &selected)?.reshape(&[selected.len() / 3, 3])
}
