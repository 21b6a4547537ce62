//! Non-maximum suppression, which is computed here once boxes and scores are known.

use super::selection::index_vector;
use super::{Operator, many, one};
use crate::call::{Call, check_foldable};
use crate::expr::Expr;
use anyhow::{Result, ensure};
use itertools::Itertools;
use truexec_tensor::{DType, Dims};

pub const OPERATORS: &[Operator] = &[
    one("NonMaxSuppression", non_max_suppression),
    many("EfficientNMS_TRT", efficient_nms).note("TensorRT's plugin, also in the domains `TRT` and `trt`"),
    many("TRT.EfficientNMS_TRT", efficient_nms),
    many("trt.EfficientNMS_TRT", efficient_nms),
];

/// The least and the greatest coordinate on each of two axes.
#[derive(Clone, Copy)]
struct Rectangle([[f32; 2]; 2]);

impl Rectangle {
    /// From two opposite corners, or from a centre and a size.
    fn new(numbers: &[f32], is_centered: bool) -> Self {
        Self([0, 1].map(|axis| match (numbers[axis], numbers[axis + 2]) {
            (centre, size) if is_centered => [centre - size / 2.0, centre + size / 2.0],
            (a, b) => [a.min(b), a.max(b)],
        }))
    }

    fn shared_area(self, other: Self) -> f32 {
        self.0.iter().zip(other.0).map(|(a, b)| (a[1].min(b[1]) - a[0].max(b[0])).max(0.0)).product()
    }

    /// Whether their intersection over their union is above `threshold`.
    fn overlaps(self, other: Self, threshold: f32) -> bool {
        let shared = self.shared_area(other);
        shared > 0.0 && shared / (self.shared_area(self) + other.shared_area(other) - shared) > threshold
    }
}

fn floats(x: Expr) -> Result<Vec<f32>> {
    Ok(x.cast(DType::F32).data()?.values()?.into_owned())
}

/// The positions of the `scores` that are eligible, best first, that no better one suppresses: at most `most`.
fn survivors(
    scores: &[f32],
    is_eligible: impl Fn(f32) -> bool,
    most: usize,
    suppresses: impl Fn(usize, usize) -> bool,
) -> Vec<usize> {
    let candidates = scores
        .iter()
        .positions(|&score| is_eligible(score))
        .sorted_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let mut kept = Vec::new();
    for candidate in candidates {
        if kept.len() < most && !kept.iter().any(|&better| suppresses(better, candidate)) {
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
    let (most, overlap, least) =
        (setting(2)?.unwrap_or(0.0) as usize, setting(3)?.unwrap_or(0.0) as f32, setting(4)?);
    let rectangles = boxes.chunks(4).map(|numbers| Rectangle::new(numbers, is_centered)).collect_vec();
    let mut selected = Vec::new();
    for (row, scores) in scores.chunks(count.max(1)).enumerate() {
        let own = &rectangles[row / classes * count..];
        let is_eligible = |score: f32| least.is_none_or(|least| f64::from(score) > least);
        let kept = survivors(scores, is_eligible, most, |a, b| own[a].overlaps(own[b], overlap));
        selected.extend(kept.into_iter().flat_map(|position| [row / classes, row % classes, position]));
    }
    index_vector(op, &selected)?.reshape(&[selected.len() / 3, 3])
}

/// Gives the number of detections, and their boxes, scores and classes padded with zeros.
fn efficient_nms(op: Call) -> Result<Vec<Expr>> {
    op.ignore(&["plugin_version", "plugin_namespace"]);
    let [boxes, logits] = op.inputs()?;
    let [batch, count, classes] = logits.dims()?;
    let by_class = if boxes.rank() == 3 { boxes.unsqueeze(2)? } else { boxes };
    let numbers = floats(by_class)?;
    let boxes_each = by_class.dims::<4>()?[2];
    by_class.broadcast(&[batch, count, classes, 4])?;
    ensure!(
        numbers.len() == batch * count * boxes_each * 4,
        "the boxes {} do not fit the scores",
        Dims(&boxes.shape())
    );
    let scores = floats(if op.flag("score_activation", false) { logits.sigmoid() } else { logits })?;
    let (most, background) =
        (op.count("max_output_boxes", Some(100))?, op.int("background_class").unwrap_or(-1));
    let (least, overlap) =
        (op.float("score_threshold").unwrap_or(0.5) as f32, op.float("iou_threshold").unwrap_or(0.5) as f32);
    let (is_centered, ignores_class) = (op.flag("box_coding", false), op.flag("class_agnostic", false));
    check_foldable(&[batch, most, 4])?;

    let detect = |image: usize| {
        let rectangle = |k: usize| {
            let start = ((image * count + k / classes) * boxes_each + k % classes % boxes_each) * 4;
            Rectangle::new(&numbers[start..start + 4], is_centered)
        };
        let own = scores[image * count * classes..][..count * classes].iter().enumerate();
        let own = own
            .map(|(k, &score)| if (k % classes) as i64 == background { f32::NAN } else { score })
            .collect_vec();
        let suppresses = |a, b| {
            (ignores_class || a % classes == b % classes) && rectangle(a).overlaps(rectangle(b), overlap)
        };
        let kept = survivors(&own, |score| score >= least, most, suppresses);
        kept.into_iter().map(|k| (rectangle(k), own[k], k % classes)).collect_vec()
    };
    let found = (0..batch).map(detect).collect_vec();
    let slot = |position: usize| found[position / most].get(position % most);
    Ok(vec![
        op.table(DType::I32, &[batch, 1], |image| found[image].len() as i64)?,
        op.table(boxes.dtype(), &[batch, most, 4], |k| {
            slot(k / 4).map_or(0.0, |found| f64::from(found.0.0[k % 2][k % 4 / 2]))
        })?,
        op.table(logits.dtype(), &[batch, most], |k| slot(k).map_or(0.0, |found| f64::from(found.1)))?,
        op.table(DType::I32, &[batch, most], |k| slot(k).map_or(0, |found| found.2 as i64))?,
    ])
}
