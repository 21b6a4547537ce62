//! Non-maximum suppression. Each class of each image has room for all that it may keep, and a count.

use super::selection::true_positions;
use super::{Operator, one};
use crate::call::Call;
use crate::expr::Expr;
use crate::live::Size;
use anyhow::{Result, ensure};
use truexec_ir::Nms;
use truexec_tensor::{DType, Dims};

pub const OPERATORS: &[Operator] = &[one("NonMaxSuppression", non_max_suppression)];

/// `boxes[.., 4]` as their least and then their greatest corner, from two opposite ones or from a centre and a size.
pub fn corners(boxes: Expr, is_centered: bool) -> Result<Expr> {
    let last = boxes.rank() - 1;
    let [first, second] = boxes.cast(DType::F32).chunks(last)?;
    let ends = if is_centered {
        [first - second * 0.5, first + second * 0.5]
    } else {
        [first.min(second), first.max(second)]
    };
    Expr::concat(&ends, last)
}

/// The boxes that each row of scores keeps, best first.
pub struct Survivors<'a> {
    /// `[rows, room]`, with zeros beyond the counts.
    pub positions: Expr<'a>,
    /// `[rows, 1]`.
    pub counts: Expr<'a>,
}

impl<'a> Survivors<'a> {
    /// Of `scores[rows, candidates]`, of which NaNs take no part, and `boxes[groups, count, 4]`; see
    /// [`truexec_ir::Op::Nms`].
    pub fn find(
        scores: Expr<'a>,
        boxes: Expr<'a>,
        threshold: Expr<'a>,
        nms: Nms,
        max_kept: Size<'a>,
    ) -> Result<Self> {
        let scores = scores.filled(f64::NAN)?;
        let room = max_kept.bound().min(scores.length(1)?);
        let found = scores.nms(boxes.at_bound(), threshold.cast(DType::F32), nms, room)?;
        let counts = found.slice(1, room, 1)?;
        let counts = if max_kept.is_live() { counts.min(max_kept.min(room).max(0)) } else { counts };
        Ok(Self { positions: found.slice(1, 0, room)?.cast(DType::I64), counts: counts.cast(DType::I64) })
    }

    /// Which of `positions` are within the counts.
    pub fn are_kept(&self) -> Result<Expr<'a>> {
        Ok(self.positions.positions(1)?.lt(self.counts))
    }
}

fn non_max_suppression(op: Call) -> Result<Expr> {
    let ([boxes, scores], is_centered) = (op.inputs()?, op.flag("center_point_box", false));
    let [batch, classes, count] = scores.sizes_of()?;
    let boxes = boxes.fitted(0, batch)?.fitted(1, count)?;
    ensure!(
        boxes.sizes() == [batch, count, 4.into()],
        "the boxes {} do not fit the scores {}",
        Dims(&boxes.bounds()),
        Dims(&scores.bounds())
    );
    let setting =
        |position| op.optional(position)?.filter(|given| given.elements() > 0).map(Expr::only).transpose();
    let max_kept = setting(2)?.map_or(Ok(Size::Fixed(0)), |given| {
        given.traced().map_or_else(|_| given.to_size(), |sizes| Ok(sizes[0]))
    })?;
    let rows_read = op.session.live.borrow().nms_rows_read.get(&**op.label).copied();
    let max_kept = rows_read.map_or(max_kept, |rows| max_kept.min(rows));
    let (threshold, scores) = (setting(3)?.unwrap_or(op.scalar(DType::F32, 0)), scores.cast(DType::F32));
    let scores = setting(4)?.map_or(scores, |min| scores.when(scores.gt(min.cast(DType::F32)), f64::NAN));
    let (rows, classes) = (batch.bound() * classes.bound(), Size::from(classes.bound()));
    let scores = scores.filled(f64::NAN)?.reshape(&[rows, count.bound()])?;
    let kept = Survivors::find(scores, corners(boxes, is_centered)?, threshold, Nms::default(), max_kept)?;

    let room = kept.positions.length(1)?;
    let (row, position) = if rows == 1 {
        let position = kept.positions.at(0, 0)?.with_size(0, op.counted(kept.counts, room)?)?;
        (position.number(0).broadcast(&position.sizes())?, position)
    } else {
        let places = true_positions(op, kept.are_kept()?)?;
        (places / Size::from(room), kept.positions.flattened()?.take(0, places)?)
    };
    Expr::stack(&[row / classes, row.remainder(classes), position], 1)
}
