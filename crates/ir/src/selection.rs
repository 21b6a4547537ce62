//! The nodes that select a number of things that only the data tells: NonZero and non-maximum suppression.
//!
//! Each result has room for all that could be selected, holds zeros in the rest of it, and ends with the count.

use crate::Node;
use anyhow::Result;
use itertools::Itertools;
use truexec_tensor::Tensor;

/// How non-maximum suppression measures and limits its candidates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Nms {
    /// How many of a row's best candidates take part, if not all.
    pub max_candidates: Option<usize>,
    /// Whether each side of a box is longer by one, as where coordinates count pixels and include both ends.
    pub counts_box_ends: bool,
    /// The same for an intersection.
    pub counts_shared_ends: bool,
}

/// The least corner of a box, and then its greatest.
type Corners = [f32; 4];

impl Nms {
    /// Writes the survivors of one row of `scores` to `result`. The scores share `boxes` in equal runs.
    pub fn suppress(self, scores: &[f32], boxes: &[f32], threshold: f32, result: &mut [i32]) {
        let (boxes, _) = boxes.as_chunks();
        let box_of = |position: usize| boxes[position / (scores.len() / boxes.len())];
        let eligible = scores.iter().positions(|score| !score.is_nan());
        // Adding zero makes the two zeros tie.
        let best_first = eligible.sorted_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
        let mut kept = Vec::new();
        for candidate in best_first.take(self.max_candidates.unwrap_or(usize::MAX)) {
            if kept.len() + 1 == result.len() {
                break;
            }
            if !kept.iter().any(|&better| self.overlap(box_of(better), box_of(candidate), threshold)) {
                kept.push(candidate);
            }
        }
        write_counted(kept, result);
    }

    /// Whether the IoU exceeds `threshold`. Every step is rounded to `F32`, so that all back ends decide alike.
    fn overlap(self, a: Corners, b: Corners, threshold: f32) -> bool {
        let shared = shared_area(a, b, self.counts_shared_ends);
        let area = |own| shared_area(own, own, self.counts_box_ends);
        shared > 0.0 && shared / (area(a) + area(b) - shared) > threshold
    }
}

fn shared_area(a: Corners, b: Corners, counts_ends: bool) -> f32 {
    let [width, height] = [0, 1].map(|axis| a[axis + 2].min(b[axis + 2]) - a[axis].max(b[axis]));
    let margin = f32::from(counts_ends);
    if width >= 0.0 && height >= 0.0 { (width + margin) * (height + margin) } else { 0.0 }
}

/// Writes the positions of the bytes of `flags` that are not zero to `result`.
pub fn find_non_zero(flags: &[u8], result: &mut [i32]) {
    write_counted(flags.iter().positions(|&flag| flag != 0), result);
}

fn write_counted(positions: impl IntoIterator<Item = usize>, result: &mut [i32]) {
    result.fill(0);
    let count = result.iter_mut().zip(positions).map(|(slot, position)| *slot = position as i32).count();
    result[result.len() - 1] = count as i32;
}

pub(crate) fn non_zero(node: &Node, flags: &Tensor) -> Result<Tensor> {
    let mut result = vec![0; node.elements()];
    find_non_zero(flags.bytes(), &mut result);
    Tensor::new(node.shape.clone(), result)
}

pub(crate) fn nms(node: &Node, nms: Nms, operands: &[&Tensor]) -> Result<Tensor> {
    let [scores, boxes, threshold] =
        [operands[0].values::<f32>()?, operands[1].values()?, operands[2].values()?];
    let (rows, groups, mut result) = (node.shape[0], operands[1].shape()[0], vec![0; node.elements()]);
    for (row, (scores, result)) in
        scores.chunks(scores.len() / rows).zip(result.chunks_mut(node.shape[1])).enumerate()
    {
        let own = &boxes[row / (rows / groups) * (boxes.len() / groups)..][..boxes.len() / groups];
        nms.suppress(scores, own, threshold[0], result);
    }
    Tensor::new(node.shape.clone(), result)
}
