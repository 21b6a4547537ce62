//! The NMS plugins of TensorRT, and MMDeploy's variant. Each gives a fixed number of detections for an image.

use super::detection::{Survivors, corners};
use super::{Operator, many};
use crate::call::{Call, check_foldable, missing};
use crate::expr::Expr;
use crate::live::Size;
use anyhow::{Context, Result, ensure};
use truexec_ir::{Nms, ReduceOp};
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

/// The inputs of a plugin.
#[derive(Clone, Copy)]
struct Candidates<'a> {
    /// `[batch, count, 1 or classes, 4]`.
    boxes: Expr<'a>,
    /// `[batch, count, classes]`, with NaN for what takes no part.
    scores: Expr<'a>,
}

/// What is kept of each image, best first, in a fixed number of slots. Each is `[batch, slots]`.
struct Detections<'a> {
    candidates: Candidates<'a>,
    is_filled: Expr<'a>,
    /// The position of a box among those of its image.
    indices: Expr<'a>,
    classes: Expr<'a>,
}

impl<'a> Candidates<'a> {
    fn read(
        boxes: Expr<'a>,
        scores: Expr<'a>,
        background: Option<i64>,
        is_eligible: impl Fn(Expr<'a>) -> Expr<'a>,
    ) -> Result<Self> {
        let boxes = if boxes.rank() == 3 { boxes.unsqueeze(2)? } else { boxes };
        let scores = if scores.rank() == 4 { scores.reshape(&scores.sizes()[..3])? } else { scores };
        let [batch, count, classes] = scores.sizes_of()?;
        let boxes = boxes.fitted(0, batch)?.fitted(1, count)?;
        let fits = |each: Size<'a>| boxes.sizes() == [batch, count, each, 4.into()];
        ensure!(
            fits(1.into()) || fits(classes),
            "the boxes {} do not fit the scores {}",
            Dims(&boxes.bounds()),
            Dims(&scores.bounds())
        );
        let (scores, is_background) =
            (scores.cast(DType::F32), scores.positions(2)?.equals(background.unwrap_or(-1) as f64));
        Ok(Self { boxes, scores: scores.when(is_eligible(scores) & !is_background, f64::NAN) })
    }

    /// Suppresses within each class, and then takes the best of all classes.
    fn detect_by_class(
        self,
        is_centered: bool,
        threshold: f32,
        nms: Nms,
        slots: usize,
    ) -> Result<Detections<'a>> {
        let by_class = self.scores.filled(f64::NAN)?.transpose(&[0, 2, 1])?;
        let ([batch, classes, count], each) = (by_class.dims()?, self.boxes.length(2)?);
        let boxes = corners(self.boxes, is_centered)?.at_bound().move_axis(2, 1)?.reshape(&[
            batch * each,
            count,
            4,
        ])?;
        let scores = by_class.reshape(&[batch * classes, count])?;
        let kept = Survivors::find(scores, boxes, scores.number(f64::from(threshold)), nms, slots.into())?;
        let room = kept.positions.length(1)?;
        let by_image = |x: Expr<'a>| x.reshape(&[batch, classes * room]);
        // NaN is greatest, so it marks the empty places of an ascending sort.
        let keys = by_image((-scores.take_along(1, kept.positions)?).when(kept.are_kept()?, f64::NAN))?;
        let order = keys.sort_order(1, slots.min(classes * room), false)?;
        let (is_filled, indices) =
            (!keys.take_along(1, order)?.is_nan(), by_image(kept.positions)?.take_along(1, order)?);
        self.in_slots(is_filled, indices, order / Size::from(room), slots)
    }

    /// Lets a box suppress those of any class.
    fn detect_across_classes(
        self,
        is_centered: bool,
        threshold: f32,
        slots: usize,
    ) -> Result<Detections<'a>> {
        let (scores, each) = (self.scores.filled(f64::NAN)?, self.boxes.length(2)?);
        let [batch, count, classes] = scores.dims()?;
        let boxes = corners(self.boxes, is_centered)?.at_bound().reshape(&[batch, count * each, 4])?;
        let (scores, classes) = (scores.reshape(&[batch, count * classes])?, Size::from(classes));
        let kept = Survivors::find(
            scores,
            boxes,
            scores.number(f64::from(threshold)),
            Nms::default(),
            slots.into(),
        )?;
        self.in_slots(kept.are_kept()?, kept.positions / classes, kept.positions.remainder(classes), slots)
    }

    fn in_slots(
        self,
        is_filled: Expr<'a>,
        indices: Expr<'a>,
        classes: Expr<'a>,
        slots: usize,
    ) -> Result<Detections<'a>> {
        let batch = self.scores.size(0)?;
        check_foldable(&[batch.bound(), slots, 4])?;
        let widened = |x: Expr<'a>| x.remap(1, slots, 0, |slot| slot)?.with_size(0, batch);
        Ok(Detections {
            candidates: self,
            is_filled: widened(is_filled)?,
            indices: widened(indices)?,
            classes: widened(classes)?,
        })
    }
}

impl<'a> Detections<'a> {
    fn counts(&self) -> Result<Expr<'a>> {
        self.is_filled.cast(DType::I32).reduce(ReduceOp::Sum, &[1])
    }

    /// What `table[batch, count, 1 or classes, width]` has for each slot, or zeros if that is empty.
    fn look_up(&self, table: Expr<'a>) -> Result<Expr<'a>> {
        let [batch, count, each, width] = table.sizes_of()?;
        let rows =
            table.with_size(1, count.bound().into())?.reshape(&[batch, each * count.bound(), width])?;
        let places = (self.indices * each + self.classes.remainder(each)).unsqueeze(2)?;
        let sizes = [batch, self.indices.size(1)?, width];
        let found = if count == 0 {
            rows.with_sizes(&sizes)?
        } else {
            rows.take_along(1, places.broadcast(&sizes)?)?
        };
        Ok(found.when(self.is_filled.unsqueeze(2)?, 0.0))
    }

    fn boxes(&self) -> Result<Expr<'a>> {
        self.look_up(self.candidates.boxes)
    }

    /// As `[batch, slots, 1]`.
    fn scores(&self, dtype: DType) -> Result<Expr<'a>> {
        Ok(self.look_up(self.candidates.scores.unsqueeze(3)?)?.cast(dtype))
    }

    fn column(&self, numbers: Expr<'a>, dtype: DType, empty: f64) -> Expr<'a> {
        numbers.when(self.is_filled, empty).cast(dtype)
    }
}

fn efficient_nms(op: Call) -> Result<Vec<Expr>> {
    op.ignore(&["plugin_version", "plugin_namespace"]);
    let [boxes, logits] = op.inputs()?;
    let scores = if op.flag("score_activation", false) { logits.sigmoid() } else { logits };
    let (slots, min_score) =
        (op.count("max_output_boxes", Some(100))?, op.float("score_threshold").unwrap_or(0.5));
    let candidates =
        Candidates::read(boxes, scores, op.int("background_class"), |scores| scores.ge(min_score))?;
    let (threshold, is_centered) =
        (op.float("iou_threshold").unwrap_or(0.5) as f32, op.flag("box_coding", false));
    let found = match op.flag("class_agnostic", false) {
        true => candidates.detect_across_classes(is_centered, threshold, slots)?,
        false => candidates.detect_by_class(is_centered, threshold, Nms::default(), slots)?,
    };
    Ok(vec![
        found.counts()?,
        corners(found.boxes()?, is_centered)?.cast(boxes.dtype()),
        found.scores(logits.dtype())?.at(2, 0)?,
        found.column(found.classes, DType::I32, 0.0),
    ])
}

/// The attributes of a batched NMS, whatever its plugin calls them.
struct BatchedNms {
    classes: usize,
    background: Option<i64>,
    /// How many of an image's survivors are kept.
    keep_top_k: usize,
    score_threshold: f32,
    iou_threshold: f32,
    nms: Nms,
}

impl BatchedNms {
    fn detect(self, op: Call) -> Result<Detections> {
        let min_score = f64::from(self.score_threshold);
        let candidates =
            Candidates::read(op.input(0)?, op.input(1)?, self.background, |scores| scores.gt(min_score))?;
        let (stated, scored) = (self.classes, candidates.scores.length(2)?);
        ensure!(stated == scored, "it is set up for {stated} classes, but has scores for {scored}");
        candidates.detect_by_class(false, self.iou_threshold, self.nms, self.keep_top_k)
    }
}

/// `boxes`, within the unit square if the attribute `name` says so.
fn clipped<'a>(op: Call<'a>, name: &'static str, boxes: Expr<'a>) -> Expr<'a> {
    if op.flag(name, true) { boxes.clamp(0.0, 1.0) } else { boxes }
}

fn threshold(op: Call, name: &'static str) -> Result<f32> {
    Ok(op.float(name).with_context(|| missing(name))? as f32)
}

fn batched_nms(op: Call) -> Result<Vec<Expr>> {
    // `scoreBits` lets the plugin sort FP16 scores inexactly.
    op.ignore(&["plugin_version", "plugin_namespace", "scoreBits"]);
    let (boxes, classes) = (op.input(0)?, op.count("numClasses", None)?);
    let boxes_each = if boxes.rank() == 4 { boxes.length(2)? } else { 1 };
    let wanted = if op.flag("shareLocation", boxes_each == 1) { 1 } else { classes };
    ensure!(boxes_each == wanted, "its shareLocation does not fit the boxes {}", Dims(&boxes.bounds()));
    let counts_box_ends = !op.flag("isNormalized", true);
    let counts_shared_ends = op.flag("caffeSemantics", true) && counts_box_ends;
    let nms = BatchedNms {
        classes,
        background: op.int("backgroundLabelId"),
        keep_top_k: op.count("keepTopK", None)?,
        score_threshold: threshold(op, "scoreThreshold")?,
        iou_threshold: threshold(op, "iouThreshold")?,
        nms: Nms { max_candidates: Some(op.count("topK", None)?), counts_box_ends, counts_shared_ends },
    };
    let found = nms.detect(op)?;
    Ok(vec![
        found.counts()?,
        clipped(op, "clipBoxes", found.boxes()?),
        found.scores(op.input(1)?.dtype())?.at(2, 0)?,
        found.column(found.classes, boxes.dtype(), -1.0),
    ])
}

/// Gives boxes and scores side by side, then the labels, then the boxes' positions.
pub fn mmdeploy_nms(op: Call) -> Result<Vec<Expr>> {
    // This plugin measures boxes alike whether or not they are normalized, and the third output shows itself.
    op.ignore(&["is_normalized", "return_index"]);
    let nms = BatchedNms {
        classes: op.count("num_classes", None)?,
        background: op.int("background_label_id"),
        keep_top_k: op.count("keep_topk", None)?,
        score_threshold: threshold(op, "score_threshold")?,
        iou_threshold: threshold(op, "iou_threshold")?,
        nms: Nms {
            max_candidates: (op.int("topk") != Some(-1)).then(|| op.count("topk", None)).transpose()?,
            ..Nms::default()
        },
    };
    let found = nms.detect(op)?;
    Ok(vec![
        Expr::concat(&[clipped(op, "clip_boxes", found.boxes()?), found.scores(op.input(1)?.dtype())?], 2)?,
        found.column(found.classes, DType::I32, -1.0),
        found.column(found.indices, DType::I32, -1.0),
    ])
}
