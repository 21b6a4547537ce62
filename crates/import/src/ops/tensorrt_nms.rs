//! The NMS plugins of TensorRT, and MMDeploy's variant. Each gives a fixed number of detections for an image.

use super::detection::{Overlap, Rectangle, floats, survivors};
use super::{Operator, many};
use crate::call::{Call, check_foldable, missing};
use crate::expr::Expr;
use anyhow::{Context, Result, ensure};
use itertools::{Itertools, iproduct};
use truexec_tensor::{DType, Dims};

pub const OPERATORS: &[Operator] = &[
    many("BatchedNMSDynamic_TRT", batched_nms),
    many("BatchedNMS_TRT", |op| {
        let mut outputs = batched_nms(op)?;
        outputs[0] = outputs[0].flattened()?;
        Ok(outputs)
    }),
    many("EfficientNMS_TRT", efficient_nms).note("without anchors"),
];

/// One box as one class.
#[derive(Clone, Copy)]
struct Detection {
    corners: [f32; 4],
    score: f32,
    class: usize,
    /// The box's position among those of its image.
    index: usize,
}

/// The inputs of a plugin: `boxes[batch, count, 1 or classes, 4]` and `scores[batch, count, classes]`.
struct Candidates {
    boxes: Vec<f32>,
    scores: Vec<f32>,
    batch: usize,
    count: usize,
    classes: usize,
    /// One, or one for each class.
    boxes_each: usize,
    background: i64,
}

impl Candidates {
    fn read(boxes: Expr, scores: Expr, background: Option<i64>) -> Result<Self> {
        let boxes = if boxes.rank() == 3 { boxes.unsqueeze(2)? } else { boxes };
        let scores = if scores.rank() == 4 { scores.reshape(&scores.shape()[..3])? } else { scores };
        let ([batch, count, classes], boxes_each) = (scores.dims()?, boxes.dims::<4>()?[2]);
        ensure!(
            boxes.shape() == [batch, count, boxes_each, 4] && [1, classes].contains(&boxes_each),
            "the boxes {} do not fit the scores {}",
            Dims(&boxes.shape()),
            Dims(&scores.shape())
        );
        let (boxes, scores, background) = (floats(boxes)?, floats(scores)?, background.unwrap_or(-1));
        Ok(Self { boxes, scores, batch, count, classes, boxes_each, background })
    }

    /// Those of an image whose score `is_eligible`, best first.
    fn of_image(&self, image: usize, is_eligible: impl Fn(f32) -> bool) -> Vec<Detection> {
        let detection = |(index, class): (usize, usize)| {
            let row = image * self.count + index;
            let (score, start) = (
                self.scores[row * self.classes + class],
                (row * self.boxes_each + class % self.boxes_each) * 4,
            );
            (is_eligible(score) && class as i64 != self.background).then(|| Detection {
                corners: std::array::from_fn(|k| self.boxes[start + k]),
                score,
                class,
                index,
            })
        };
        let eligible = iproduct!(0..self.count, 0..self.classes).filter_map(detection);
        eligible.sorted_by(|a, b| b.score.total_cmp(&a.score)).collect()
    }
}

/// What is kept of each image, in a fixed number of slots.
struct Detections<'a> {
    op: Call<'a>,
    images: Vec<Vec<Detection>>,
    slots: usize,
}

impl<'a> Detections<'a> {
    fn new(
        op: Call<'a>,
        batch: usize,
        slots: usize,
        detect: impl Fn(usize) -> Vec<Detection>,
    ) -> Result<Self> {
        check_foldable(&[batch, slots, 4])?;
        Ok(Self { op, images: (0..batch).map(detect).collect(), slots })
    }

    fn slot(&self, position: usize) -> Option<&Detection> {
        self.images[position / self.slots].get(position % self.slots)
    }

    /// A number for each slot, which is `empty` where nothing was detected.
    fn column(&self, dtype: DType, empty: f64, number: fn(&Detection) -> f64) -> Result<Expr<'a>> {
        self.op.table(dtype, &[self.images.len(), self.slots], |k| self.slot(k).map_or(empty, number))
    }

    fn counts(&self) -> Result<Expr<'a>> {
        self.op.table(DType::I32, &[self.images.len(), 1], |image| self.images[image].len() as i64)
    }

    fn boxes(&self) -> Result<Expr<'a>> {
        let corner = |k: usize| self.slot(k / 4).map_or(0.0, |found| f64::from(found.corners[k % 4]));
        self.op.table(self.op.input(0)?.dtype(), &[self.images.len(), self.slots, 4], corner)
    }

    fn scores(&self) -> Result<Expr<'a>> {
        self.column(self.op.input(1)?.dtype(), 0.0, |found| found.score.into())
    }

    fn classes(&self, dtype: DType, empty: f64) -> Result<Expr<'a>> {
        self.column(dtype, empty, |found| found.class as f64)
    }
}

fn efficient_nms(op: Call) -> Result<Vec<Expr>> {
    op.ignore(&["plugin_version", "plugin_namespace"]);
    let [boxes, logits] = op.inputs()?;
    let scores = if op.flag("score_activation", false) { logits.sigmoid() } else { logits };
    let candidates = Candidates::read(boxes, scores, op.int("background_class"))?;
    let (slots, min_score) =
        (op.count("max_output_boxes", Some(100))?, op.float("score_threshold").unwrap_or(0.5));
    let overlap =
        Overlap { threshold: op.float("iou_threshold").unwrap_or(0.5) as f32, ..Overlap::default() };
    let (is_centered, ignores_class) = (op.flag("box_coding", false), op.flag("class_agnostic", false));
    let rectangle = |found: Detection| Rectangle::new(&found.corners, is_centered);
    let suppresses = |a: Detection, b: Detection| {
        (ignores_class || a.class == b.class) && rectangle(a).overlaps(rectangle(b), overlap)
    };
    let decoded = |found: Detection| {
        let Rectangle { min, max } = rectangle(found);
        Detection { corners: [min[0], min[1], max[0], max[1]], ..found }
    };
    let found = Detections::new(op, candidates.batch, slots, |image| {
        let eligible = candidates.of_image(image, |score| score >= min_score as f32);
        survivors(eligible, slots, suppresses).into_iter().map(decoded).collect()
    })?;
    Ok(vec![found.counts()?, found.boxes()?, found.scores()?, found.classes(DType::I32, 0.0)?])
}

/// The attributes of a batched NMS, whatever its plugin calls them.
struct BatchedNms {
    classes: usize,
    background: Option<i64>,
    /// How many boxes of each class take part.
    top_k: usize,
    /// How many of an image's survivors are kept.
    keep_top_k: usize,
    score_threshold: f32,
    overlap: Overlap,
    clips_boxes: bool,
}

impl BatchedNms {
    fn detect(self, op: Call) -> Result<Detections> {
        let candidates = Candidates::read(op.input(0)?, op.input(1)?, self.background)?;
        let (stated, scored) = (self.classes, candidates.classes);
        ensure!(stated == scored, "it is set up for {stated} classes, but has scores for {scored}");
        let rectangle = |found: Detection| Rectangle::new(&found.corners, false);
        let suppresses = |a: Detection, b: Detection| {
            a.class == b.class && rectangle(a).overlaps(rectangle(b), self.overlap)
        };
        let clipped = |found: Detection| match self.clips_boxes {
            true => Detection { corners: found.corners.map(|corner| corner.clamp(0.0, 1.0)), ..found },
            false => found,
        };
        Detections::new(op, candidates.batch, self.keep_top_k, |image| {
            let mut eligible = candidates.of_image(image, |score| score > self.score_threshold);
            // The plugin breaks ties by class first.
            eligible.sort_by(|a, b| b.score.total_cmp(&a.score).then(a.class.cmp(&b.class)));
            let mut taken = vec![0; self.classes];
            eligible.retain(|found| {
                taken[found.class] += 1;
                taken[found.class] <= self.top_k
            });
            survivors(eligible, self.keep_top_k, suppresses).into_iter().map(clipped).collect()
        })
    }
}

fn threshold(op: Call, name: &'static str) -> Result<f32> {
    Ok(op.float(name).with_context(|| missing(name))? as f32)
}

fn batched_nms(op: Call) -> Result<Vec<Expr>> {
    // `scoreBits` lets the plugin sort FP16 scores inexactly.
    op.ignore(&["plugin_version", "plugin_namespace", "scoreBits"]);
    let (boxes, classes) = (op.input(0)?, op.count("numClasses", None)?);
    let boxes_each = if boxes.rank() == 4 { boxes.shape()[2] } else { 1 };
    let wanted = if op.flag("shareLocation", boxes_each == 1) { 1 } else { classes };
    ensure!(boxes_each == wanted, "its shareLocation does not fit the boxes {}", Dims(&boxes.shape()));
    let box_margin = if op.flag("isNormalized", true) { 0.0 } else { 1.0 };
    let intersection_margin = if op.flag("caffeSemantics", true) { box_margin } else { 0.0 };
    let nms = BatchedNms {
        classes,
        background: op.int("backgroundLabelId"),
        top_k: op.count("topK", None)?,
        keep_top_k: op.count("keepTopK", None)?,
        score_threshold: threshold(op, "scoreThreshold")?,
        overlap: Overlap { threshold: threshold(op, "iouThreshold")?, box_margin, intersection_margin },
        clips_boxes: op.flag("clipBoxes", true),
    };
    let found = nms.detect(op)?;
    Ok(vec![found.counts()?, found.boxes()?, found.scores()?, found.classes(boxes.dtype(), -1.0)?])
}

/// Gives boxes and scores side by side, then the labels, then the boxes' positions.
pub fn mmdeploy_nms(op: Call) -> Result<Vec<Expr>> {
    // This plugin measures boxes alike whether or not they are normalized, and the third output shows itself.
    op.ignore(&["is_normalized", "return_index"]);
    let nms = BatchedNms {
        classes: op.count("num_classes", None)?,
        background: op.int("background_label_id"),
        top_k: if op.int("topk") == Some(-1) { usize::MAX } else { op.count("topk", None)? },
        keep_top_k: op.count("keep_topk", None)?,
        score_threshold: threshold(op, "score_threshold")?,
        overlap: Overlap { threshold: threshold(op, "iou_threshold")?, ..Overlap::default() },
        clips_boxes: op.flag("clip_boxes", true),
    };
    let found = nms.detect(op)?;
    Ok(vec![
        Expr::concat(&[found.boxes()?, found.scores()?.unsqueeze(2)?], 2)?,
        found.classes(DType::I32, -1.0)?,
        found.column(DType::I32, -1.0, |found| found.index as f64)?,
    ])
}
