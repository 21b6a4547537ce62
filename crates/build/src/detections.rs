//! Compares a detector's outputs as sets. Two boxes of nearly equal score may change places, and one near a
//! threshold may come or go; row by row, that would look like a wholly different answer.
//!
//! ONNX does not mark such outputs, so they are known by their shapes, and only if the values of both sides fit.

use crate::Deviation;
use anyhow::Result;
use itertools::{Itertools, izip};
use serde::Serialize;
use truexec_tensor::{Difference, Tensor};

/// Two boxes of one class are the same object from this intersection over union on, as in PASCAL VOC.
const MIN_OVERLAP: f64 = 0.5;
/// More rows than this are a dense head's anchors, which keep their places.
const MAX_ROWS: usize = 2000;

/// How a set of detections relates to the reference's.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Matches {
    /// Those that both sides have.
    pub matched: usize,
    /// Those that only the reference has.
    pub missed: usize,
    /// Those that the reference lacks.
    pub extra: usize,
    /// The sum of the scores of those that only one side has.
    pub unmatched_score: f64,
    /// The sum of all scores on both sides.
    pub total_score: f64,
}

impl Matches {
    /// The share that only one side has. Each counts by its score, so a doubtful one counts for little.
    pub fn unmatched_share(&self) -> f64 {
        if self.total_score > 0.0 { self.unmatched_score / self.total_score } else { 0.0 }
    }

    pub(crate) fn add(&mut self, other: &Self) {
        (self.matched, self.missed, self.extra) =
            (self.matched + other.matched, self.missed + other.missed, self.extra + other.extra);
        self.unmatched_score += other.unmatched_score;
        self.total_score += other.total_score;
    }
}

/// One value in each row of an output.
#[derive(Clone, Copy)]
struct Column {
    output: usize,
    at: usize,
}

/// Where the parts of a detection are.
#[derive(Clone, Copy)]
struct Layout {
    /// The first of four coordinates: two lower ones, and then the upper ones.
    corners: Column,
    score: Column,
    class: Option<Column>,
    /// The image's number, where the detections of a batch are in one list.
    image: Option<Column>,
}

struct Detection {
    row: usize,
    image: usize,
    class: f64,
    score: f64,
    corners: [f64; 4],
}

impl Detection {
    fn has_area(&self) -> bool {
        self.corners[0] < self.corners[2] && self.corners[1] < self.corners[3]
    }

    fn overlap(&self, other: &Self) -> f64 {
        let area = |[left, top, right, bottom]: [f64; 4]| (right - left).max(0.0) * (bottom - top).max(0.0);
        let (own, theirs) = (self.corners, other.corners);
        let common = area([
            own[0].max(theirs[0]),
            own[1].max(theirs[1]),
            own[2].min(theirs[2]),
            own[3].min(theirs[3]),
        ]);
        let either = area(own) + area(theirs) - common;
        // Boxes that were clipped to an edge have no area.
        let is_close = izip!(own, theirs).all(|(own, theirs)| (own - theirs).abs() <= 0.02 * theirs.abs());
        if either > 0.0 { common / either } else { f64::from(is_close) }
    }
}

/// The outputs of one side, as rows: all but the last axis of the boxes count those.
struct Rows<'a> {
    outputs: &'a [&'a Tensor],
    sizes: &'a [usize],
}

impl<'a> Rows<'a> {
    fn of(outputs: &'a [&'a Tensor], boxes: usize) -> Option<Self> {
        let (_, sizes) = outputs[boxes].shape().split_last()?;
        (matches!(sizes, [count] | [_, count] if *count <= MAX_ROWS)).then_some(Self { outputs, sizes })
    }

    fn len(&self) -> usize {
        self.sizes.iter().product()
    }

    /// The values in each row of an output, if it has these rows.
    fn width(&self, output: usize) -> Option<usize> {
        Some(self.outputs[output].shape().strip_prefix(self.sizes)?.iter().product())
    }

    /// Whether each row of an output sums to one, as a classifier's with as few classes would.
    fn are_probabilities(&self, output: usize) -> bool {
        let (values, width) = (
            self.outputs[output].scalars().map(|value| value.to_f64()),
            self.width(output).unwrap_or(1).max(1),
        );
        self.len() > 0 && values.chunks(width).into_iter().all(|row| (row.sum::<f64>() - 1.0).abs() < 0.01)
    }

    /// The output that says how many rows of each image are in use, as TensorRT's plugins have.
    fn counts(&self) -> Option<usize> {
        let &[images, _] = self.sizes else { return None };
        let is_count = |tensor: &Tensor| !tensor.dtype().is_float() && tensor.len() == images;
        (0..self.outputs.len()).find(|&output| self.width(output).is_none() && is_count(self.outputs[output]))
    }

    /// `None` if the values do not fit the layout.
    fn detections(&self, layout: Layout) -> Option<Vec<Detection>> {
        let (per_image, mut found) = (*self.sizes.last()?, Vec::new());
        let counts = self.counts().map(|output| self.outputs[output]);
        for row in 0..self.len() {
            let value = |column: Column, offset: usize| {
                Some(
                    self.outputs[column.output]
                        .get(row * self.width(column.output)? + column.at + offset)
                        .to_f64(),
                )
            };
            let whole = |column: Option<Column>| {
                column.map_or(Some(0.0), |column| value(column, 0).filter(|value| value.fract() == 0.0))
            };
            let [Some(left), Some(top), Some(right), Some(bottom)] =
                [0, 1, 2, 3].map(|at| value(layout.corners, at))
            else {
                return None;
            };
            let (score, class, image) = (value(layout.score, 0)?, whole(layout.class)?, whole(layout.image)?);
            let is_counted =
                counts.is_none_or(|counts| ((row % per_image) as f64) < counts.get(row / per_image).to_f64());
            // Unused rows are filled with 0 or -1.
            if is_counted && score != 0.0 && score != -1.0 {
                (left <= right
                    && top <= bottom
                    && (0.0..=1.0).contains(&score)
                    && (right + bottom - left - top).is_finite())
                .then_some(())?;
                let image = row / per_image + image as usize;
                found.push(Detection { row, image, class, score, corners: [left, top, right, bottom] });
            }
        }
        Some(found)
    }

    fn select(&self, output: usize, rows: impl Iterator<Item = usize>) -> Result<Tensor> {
        let (tensor, width) = (self.outputs[output], self.width(output).unwrap_or(0));
        let size = width * tensor.dtype().size();
        let parts = rows.map(|row| &tensor.bytes()[row * size..][..size]).collect_vec();
        Tensor::from_bytes(tensor.dtype(), [parts.len() * width], parts.concat())
    }
}

/// The layouts that exporters use, given which output has the boxes.
fn layouts(rows: &Rows, boxes: usize) -> Vec<Layout> {
    let own = |at| Column { output: boxes, at };
    let lists = (0..rows.outputs.len()).filter(|&output| rows.width(output) == Some(1));
    let lists = lists.map(|output| Column { output, at: 0 }).collect_vec();
    let layout = |corners, score, class| Layout { corners, score, class, image: None };
    let is_float = |column: &&Column| rows.outputs[column.output].dtype().is_float();
    match (rows.width(boxes), &lists[..]) {
        // torchvision, TensorRT's plugins.
        (Some(4), [only]) => lists.iter().filter(is_float).map(|_| layout(own(0), *only, None)).collect(),
        (Some(4), _) => {
            let pairs =
                lists.iter().filter(is_float).cartesian_product(&lists).filter(|(a, b)| a.output != b.output);
            pairs.map(|(score, class)| layout(own(0), *score, Some(*class))).collect()
        }
        // MMDeploy.
        (Some(5), _) => lists.iter().map(|class| layout(own(0), own(4), Some(*class))).collect(),
        // Ultralytics.
        (Some(6), _) => vec![layout(own(0), own(4), Some(own(5)))],
        // YOLOv7.
        (Some(7), _) => vec![Layout { image: Some(own(0)), ..layout(own(1), own(6), Some(own(5))) }],
        _ => Vec::new(),
    }
}

/// For each output that is part of a list of detections, its deviation over the matched ones.
pub(crate) fn deviations(
    names: &[&str],
    outputs: &[&Tensor],
    references: &[&Tensor],
) -> Result<Vec<Option<Deviation>>> {
    for boxes in (0..outputs.len()).filter(|&output| outputs[output].dtype().is_float()) {
        let Some((ours, theirs)) = Rows::of(outputs, boxes).zip(Rows::of(references, boxes)) else {
            continue;
        };
        let are_alike = !theirs.are_probabilities(boxes)
            && ours.sizes.split_last().map(|sizes| sizes.1) == theirs.sizes.split_last().map(|sizes| sizes.1)
            && ours.width(boxes) == theirs.width(boxes);
        let read = |layout: Layout| {
            let (found, wanted) = ours.detections(layout).zip(theirs.detections(layout))?;
            found.iter().chain(&wanted).any(Detection::has_area).then_some((layout, found, wanted))
        };
        let Some((layout, found, wanted)) =
            layouts(&theirs, boxes).into_iter().filter(|_| are_alike).find_map(read)
        else {
            continue;
        };
        let (pairs, matches) = matched(&found, &wanted);
        let deviation = |output: usize| {
            let mut deviation = match ours.width(output).filter(|&width| Some(width) == theirs.width(output))
            {
                Some(_) => {
                    let own = ours.select(output, pairs.iter().map(|[own, _]| own.row))?;
                    Deviation::of(
                        names[output],
                        &own,
                        &theirs.select(output, pairs.iter().map(|[_, other]| other.row))?,
                    )?
                }
                None if ours.counts() == Some(output) => {
                    Deviation::of(names[output], references[output], references[output])?
                }
                None => return Ok(None),
            };
            // Beside coordinates in pixels, an error in the scores would not show.
            if output == layout.score.output {
                let scores: Difference = pairs.iter().map(|[own, other]| (own.score, other.score)).collect();
                deviation.relative_error = deviation.relative_error.max(scores.relative_error());
            }
            (deviation.shape, deviation.reference_shape) =
                (outputs[output].shape().into(), references[output].shape().into());
            (deviation.top1_agreement, deviation.channels, deviation.detections) =
                (None, None, Some(matches.clone()));
            Ok(Some(deviation))
        };
        return (0..outputs.len()).map(deviation).collect();
    }
    Ok(vec![None; outputs.len()])
}

/// The pairs, ours first. The reference's best detection chooses first.
fn matched<'a>(found: &'a [Detection], wanted: &'a [Detection]) -> (Vec<[&'a Detection; 2]>, Matches) {
    let total_score = found.iter().chain(wanted).map(|detection| detection.score).sum();
    let (mut free, mut pairs, mut missed_score) = (found.iter().collect_vec(), Vec::new(), 0.0);
    for wanted in wanted.iter().sorted_by(|left, right| right.score.total_cmp(&left.score)) {
        let alike =
            free.iter().enumerate().filter(|(_, own)| (own.image, own.class) == (wanted.image, wanted.class));
        let likeness = |own: &Detection| own.overlap(wanted) - (own.score - wanted.score).abs();
        let near = alike.filter(|(_, own)| own.overlap(wanted) >= MIN_OVERLAP).rev();
        match near.max_by(|left, right| likeness(left.1).total_cmp(&likeness(right.1))) {
            Some((position, _)) => pairs.push([free.remove(position), wanted]),
            None => missed_score += wanted.score,
        }
    }
    let unmatched_score = missed_score + free.iter().map(|own| own.score).sum::<f64>();
    let (matched, extra) = (pairs.len(), free.len());
    (pairs, Matches { matched, missed: wanted.len() - matched, extra, unmatched_score, total_score })
}
