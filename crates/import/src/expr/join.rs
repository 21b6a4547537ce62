//! Concatenations, and the choice between two tensors.

use super::Expr;
use crate::known::Deferred;
use crate::live::Size;
use anyhow::{Context, Result, ensure};
use itertools::{Itertools, izip};
use truexec_ir::{Index, Op};
use truexec_tensor::DType;

impl<'a> Expr<'a> {
    pub fn concat(parts: &[Self], axis: usize) -> Result<Self> {
        if !parts.iter().any(|part| part.is_live()) {
            return Self::joined(parts, axis);
        }
        ensure!(parts.iter().map(|part| part.rank()).all_equal(), "its parts differ in rank");
        let size_of = |k: usize| {
            parts.iter().map(move |part| part.sizes()[k]).min_by_key(|size| (size.is_live(), size.bound()))
        };
        let mut sizes = (0..parts[0].rank()).filter_map(size_of).collect_vec();
        let fitted = |part: &Self| {
            (0..sizes.len()).filter(|&k| k != axis).try_fold(*part, |x, k| x.fitted(k, sizes[k]))
        };
        let parts: Vec<_> = parts.iter().map(fitted).try_collect()?;
        // Up to the first part that is live on the axis, each has a fixed place.
        let mut runs = Vec::new();
        for run in parts.split_inclusive(|part| part.sizes()[axis].is_live()) {
            sizes[axis] = run.iter().map(|part| part.sizes()[axis]).sum();
            let whole = run.iter().map(|part| part.at_bound()).collect_vec();
            runs.push(Self::joined(&whole, axis)?.with_sizes(&sizes)?);
        }
        runs[1..].iter().try_fold(runs[0], |past, &new| past.appended(axis, new))
    }

    /// This, which is live on `axis`, followed by `new`.
    fn appended(self, axis: usize, new: Self) -> Result<Self> {
        let (start, mut sizes) = (self.size(axis)?, self.sizes());
        sizes[axis] = start + new.size(axis)?;
        // All of `new`'s bound is written. The sum's own bound is less where the sizes cancel, as in padding.
        let mut room = sizes.clone();
        room[axis] = (start.bound() + new.bounds()[axis]).into();
        let (room, start) = (self.with_sizes(&room)?.at_bound(), start.scalar(self.session));
        room.update(axis, start, new.at_bound())?.with_sizes(&sizes)
    }

    fn joined(parts: &[Self], axis: usize) -> Result<Self> {
        let rejoined = parts
            .iter()
            .copied()
            .coalesce(|first, second| first.rejoined(second, axis).ok_or((first, second)));
        let values = rejoined.map(Self::value).collect_vec();
        parts
            .first()
            .context("there is nothing to concatenate")?
            .build(|builder| builder.concat(&values, axis))
    }

    /// The one view that this and `next` are the two halves of, as after a split. It saves copying both.
    fn rejoined(self, next: Self, axis: usize) -> Option<Self> {
        let [first, second] =
            [self, next].map(|part| self.session.builder.borrow().graph()[part.node].clone());
        let (Op::View { coordinates, fill: None }, length) = (&first.op, *first.shape.get(axis)?) else {
            return None;
        };
        let (mut shape, mut moved) = (second.shape.clone(), Index::axes(&second.shape));
        *shape.get_mut(axis)? = length;
        (first.inputs == second.inputs && shape == first.shape && length > 1).then_some(())?;
        shape[axis] += second.shape[axis];
        moved[axis] = moved[axis].clone() + length as i64;
        // Only a line goes on beyond the range that it was simplified for.
        let is_straight = coordinates.iter().all(|index| index.stride(axis).is_some());
        let continued =
            Op::View { coordinates: coordinates.iter().map(|index| index.at(&moved)).collect(), fill: None };
        (is_straight && continued == second.op).then_some(())?;
        Self::new(self.session, first.inputs[0])
            .view(&shape, |at| coordinates.iter().map(|index| index.at(&at)).collect())
            .ok()
    }

    /// Joins `parts` along a new `axis`.
    pub fn stack(parts: &[Self], axis: usize) -> Result<Self> {
        let parts: Vec<_> = parts.iter().map(|part| part.unsqueeze(axis)).try_collect()?;
        Self::concat(&parts, axis)
    }

    /// This if the flag `condition` is set, and else `other`, whose sizes may differ.
    pub fn or_else(self, condition: Size<'a>, other: Self) -> Result<Self> {
        ensure!(self.rank() == other.rank(), Deferred);
        let sizes =
            izip!(self.sizes(), other.sizes()).map(|(own, others)| own.when(condition, others)).collect_vec();
        let widened = |x: Self| x.with_sizes(&crate::live::to_sizes(&crate::live::bounds(&sizes)));
        let holds = condition.scalar(self.session).cast(DType::Bool);
        widened(self)?.when(holds, widened(other)?).with_sizes(&sizes)
    }
}
