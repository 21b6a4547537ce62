//! Gathers, scatters and sorts. A subscript is checked against the live size of its axis, and only if it is
//! live itself.

use super::Expr;
use crate::live::{Size, bounds, to_sizes};
use anyhow::{Result, ensure};
use itertools::{Itertools, izip};
use truexec_ir::{Index, Nms, ReduceOp, resolve_subscript};
use truexec_tensor::{DType, Dims};

/// Constant subscripts of up to this many elements are looked through.
const MAX_INSPECTED: usize = 1 << 16;

impl<'a> Expr<'a> {
    /// Replaces `axis` by the axes of `subscripts`.
    pub fn take(self, axis: usize, subscripts: Self) -> Result<Self> {
        let mut sizes = self.sizes();
        ensure!(axis < sizes.len(), "there is no axis {axis} in the shape {}", Dims(&self.bounds()));
        let checked = subscripts.subscripts_among(sizes[axis])?.value();
        sizes.splice(axis..=axis, subscripts.sizes());
        self.build(|builder| builder.take(self.node, axis, checked))?.with_sizes(&sizes)
    }

    /// A tensor of `shape`. On each axis that `subscripts` names, the coordinate is read from that
    /// tensor, which broadcasts to `shape`. `others(at)` gives the remaining coordinates, in order.
    pub fn gather(
        self,
        shape: &[impl Into<Size<'a>> + Copy],
        subscripts: &[(usize, Self)],
        others: impl FnOnce(Vec<Index>) -> Vec<Index>,
    ) -> Result<Self> {
        let (from, sizes) = (self.sizes(), to_sizes(shape));
        let mut coordinates = self.coordinates(&sizes, others)?;
        ensure!(
            coordinates.len() + subscripts.len() == from.len(),
            "the indices do not fit the shape {}",
            Dims(&self.bounds())
        );
        let mut checked = Vec::new();
        for (number, &(axis, subscript)) in subscripts.iter().enumerate() {
            coordinates.insert(axis, Index::var(sizes.len() + number, from[axis].bound()));
            checked.push((
                subscript.fitted_to(&sizes)?.subscripts_among(from[axis])?.value(),
                from[axis].bound(),
            ));
        }
        self.check_followed(&sizes, &coordinates, &subscripts.iter().map(|(axis, _)| *axis).collect_vec())?;
        self.build(|builder| builder.gather(self.node, &bounds(&sizes), coordinates, &checked))?
            .with_sizes(&sizes)
    }

    /// For each element of `subscripts`, the element at the same coordinates but for the one on `axis`.
    pub fn take_along(self, axis: usize, subscripts: Self) -> Result<Self> {
        let (sizes, mut data) = (subscripts.sizes_of_at_least(axis + 1)?, self);
        for (k, own, &size) in izip!(0.., self.sizes(), &sizes) {
            if k != axis && (own.is_live() || size.is_live()) {
                size.assume_at_most(own)?;
                data = data.with_size(k, size)?;
            }
        }
        data.gather(&sizes, &[(axis, subscripts)], |mut at| {
            at.remove(axis);
            at
        })
    }

    /// These subscripts at their bounds, such that a gather fails just if a live one is out of range for `size`.
    fn subscripts_among(self, size: Size<'a>) -> Result<Self> {
        let predicate = self.session.live.borrow().predicate.map(|taken| Self::new(self.session, taken));
        if !self.is_live() && !size.is_live() && predicate.is_none() || self.is_always_among(size) {
            return Ok(self.at_bound());
        }
        ensure!(self.dtype().is_integer(), "indices must be integers, not {}", self.dtype());
        let mut subscripts = self.cast(DType::I64);
        if size.is_live() {
            let extent = size.scalar(self.session);
            let resolved = (subscripts + extent).when(subscripts.lt(0.0), subscripts);
            subscripts = resolved.when(resolved.ge(0.0) & resolved.lt(extent), size.bound() as f64);
        }
        let subscripts = subscripts.filled(0)?;
        Ok(predicate.map_or(subscripts, |taken| subscripts.when(taken, 0.0)))
    }

    /// Whether these are constants that pick the same things whatever `size` turns out to be.
    fn is_always_among(self, size: Size<'a>) -> bool {
        let (whole, least) = (self.at_bound(), size.range().min.max(0) as usize);
        let is_among = |subscript: i128| {
            resolve_subscript(subscript, least).is_ok() && (subscript >= 0 || !size.is_live())
        };
        whole.is_constant()
            && whole.elements() <= MAX_INSPECTED
            && whole.data().is_ok_and(|tensor| tensor.scalars().all(|subscript| is_among(subscript.to_int())))
    }

    /// The positions that these subscripts pick among `size` things. One that is out of range is an error in the run.
    pub fn resolved(self, size: Size<'a>) -> Result<Self> {
        Self::iota(self.session, size)?.take(0, self)
    }

    /// Writes or combines `updates[count, width]` into the `rows[count]` of this `[.., width]` matrix.
    pub fn scatter(self, op: Option<ReduceOp>, rows: Self, updates: Self) -> Result<Self> {
        let ([height, width], [count]) = (self.sizes_of()?, rows.sizes_of()?);
        let updates = updates.fitted(0, count)?.fitted(1, width)?;
        let write = |data: Self, rows: Self, updates: Self| {
            data.build(|builder| builder.scatter(op, data.node, rows.node, updates.node))
        };
        if !count.is_live() {
            return write(self, rows.subscripts_among(height)?, updates)?.with_sizes(&[height, width]);
        }
        let (rows, numbers) = (rows.resolved(height)?, Self::iota(self.session, count.bound())?);
        if let Some(op) = op {
            // The updates beyond the count change nothing, and are spread so that no row gets them all.
            let rows = rows.masked(&[0], -1)?;
            let rows = rows.when(rows.ge(0.0), numbers.remainder(height.bound().max(1) as f64));
            return write(self, rows, updates.masked(&[0], op.identity(self.dtype()))?)?
                .with_sizes(&[height, width]);
        }
        // Only the numbers of the updates are scattered, those beyond the count to a spare row. Each row then
        // fetches its own.
        let none = numbers.cast(DType::I32).number(-1).broadcast(&[height.bound() + 1, 1])?;
        let sources =
            write(none, rows.masked(&[0], height.bound() as i64)?, numbers.cast(DType::I32).unsqueeze(1)?)?;
        let sources = sources.slice(0, 0, height.bound())?;
        let fetched = updates.at_bound().take(0, sources.max(0.0).at(1, 0)?)?.with_sizes(&[height, width])?;
        Ok(fetched.when(sources.ge(0.0).with_size(0, height)?, self))
    }

    /// This tensor with `updates` in the place of its positions from `starts` on, along `axis`.
    pub fn update(self, axis: usize, starts: Self, updates: Self) -> Result<Self> {
        self.build(|builder| builder.update(self.value(), axis, starts.value(), updates.value()))
    }

    /// The positions at which this vector is true, and then how many there are; see [`truexec_ir::Op::NonZero`].
    pub fn non_zero(self) -> Result<Self> {
        self.build(|builder| builder.non_zero(self.value()))
    }

    /// The survivors among these scores, and then how many there are; see [`truexec_ir::Op::Nms`].
    pub fn nms(self, boxes: Self, threshold: Self, nms: Nms, max_kept: usize) -> Result<Self> {
        self.build(|builder| builder.nms(nms, self.value(), boxes.value(), threshold.value(), max_kept))
    }

    /// The first `count` of the positions that sort `axis`.
    pub fn sort_order(self, axis: usize, count: impl Into<Size<'a>>, descending: bool) -> Result<Self> {
        let (mut sizes, mut count) = (self.sizes_of_at_least(axis + 1)?, count.into());
        if count.is_live() || sizes[axis].is_live() {
            count.assume_at_most(sizes[axis])?;
            count = count.min(sizes[axis].bound());
        }
        // Ties keep their order, so what fills the axis comes last even beside its equals.
        let last = match descending {
            true => ReduceOp::Max.identity(self.dtype()),
            false if self.dtype().is_float() => f64::NAN.into(),
            false => ReduceOp::Min.identity(self.dtype()),
        };
        let keys = self.masked(&[axis], last)?;
        sizes[axis] = count;
        keys.build(|builder| builder.sort_order(keys.node, axis, count.bound(), descending))?
            .with_sizes(&sizes)
    }
}
