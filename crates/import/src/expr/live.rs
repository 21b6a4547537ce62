//! The live axes of an [`Expr`]: how they are read, attached, masked, and brought to agree.
//!
//! A live axis takes as many positions as its size can ever be. Whatever gives out such a bound as if it were the size,
//! as [`Expr::shape`] would, puts the node off instead. So an operator that knows nothing of live axes is either
//! right on them or not imported with them.

use super::Expr;
use crate::known::Deferred;
use crate::live::{Size, bounds};
use anyhow::{Result, ensure};
use itertools::Itertools;
use std::cmp::Reverse;
use truexec_ir::{Index, LiveAxis, broadcast_shapes};
use truexec_tensor::{Dims, Scalar};

impl<'a> Expr<'a> {
    pub fn is_live(self) -> bool {
        self.live.is_some()
    }

    pub fn live_axes(self) -> Vec<LiveAxis> {
        self.live.map_or_else(Vec::new, |id| self.session.live.borrow().axes[id].clone())
    }

    /// The shape that it takes in memory.
    pub fn bounds(self) -> Vec<usize> {
        self.session.builder.borrow().shape(self.node).to_vec()
    }

    /// The shape, of which any axis may be live.
    pub fn sizes(self) -> Vec<Size<'a>> {
        let mut sizes = self.bounds().into_iter().map(Size::from).collect_vec();
        self.live_axes()
            .into_iter()
            .for_each(|live| sizes[live.axis] = Size::Live(self.session, live.extent));
        sizes
    }

    /// [`Expr::sizes`], of which there must be `N`.
    pub fn sizes_of<const N: usize>(self) -> Result<[Size<'a>; N]> {
        let sizes = self.sizes();
        self.at_bound().dims::<N>().map(|_| std::array::from_fn(|axis| sizes[axis]))
    }

    /// [`Expr::sizes`], of which there must be at least `rank`.
    pub fn sizes_of_at_least(self, rank: usize) -> Result<Vec<Size<'a>>> {
        self.at_bound().shape_of_at_least(rank).map(|_| self.sizes())
    }

    pub fn size(self, axis: usize) -> Result<Size<'a>> {
        Ok(self.sizes_of_at_least(axis + 1)?[axis])
    }

    /// The size of an axis that must not be live.
    pub fn length(self, axis: usize) -> Result<usize> {
        Ok(self.size(axis)?.fixed().ok_or(Deferred)? as usize)
    }

    /// All that it takes in memory, of which the elements beyond a live extent are unspecified.
    pub fn at_bound(self) -> Self {
        Self { live: None, ..self }
    }

    pub fn with_live(self, axes: impl IntoIterator<Item = LiveAxis>) -> Self {
        let axes = axes.into_iter().sorted().collect_vec();
        if axes.is_empty() {
            return self.at_bound();
        }
        let mut ledger = self.session.live.borrow_mut();
        ledger.note_use(self.node, &axes);
        ledger.axes.push(axes);
        Self { live: Some(ledger.axes.len() - 1), ..self }
    }

    /// The corner of its memory that `sizes` cover. The caller knows that all of that is specified.
    pub fn with_sizes(self, sizes: &[Size<'a>]) -> Result<Self> {
        let (whole, wanted) = (self.at_bound(), bounds(sizes));
        let fitted = match whole.bounds() == wanted {
            true => whole,
            false => {
                whole.build(|builder| builder.padded_view(self.node, &wanted, Index::axes(&wanted), 0))?
            }
        };
        Ok(fitted.with_live(sizes.iter().enumerate().filter_map(|(axis, size)| match *size {
            Size::Live(_, extent) => Some(LiveAxis { axis, extent }),
            Size::Fixed(_) => None,
        })))
    }

    /// [`Expr::with_sizes`] for one axis.
    pub fn with_size(self, axis: usize, size: Size<'a>) -> Result<Self> {
        let mut sizes = self.sizes_of_at_least(axis + 1)?;
        sizes[axis] = size;
        self.with_sizes(&sizes)
    }

    /// Assumes that `axis` has `size`, and gives it that.
    pub fn fitted(self, axis: usize, size: Size<'a>) -> Result<Self> {
        let own = self.size(axis)?;
        if own == size || !own.is_live() && !size.is_live() {
            return Ok(self);
        }
        own.assume_equal(size)?;
        self.with_size(axis, size)
    }

    /// Fills each of `axes` from its live extent up to its bound, which is then its size.
    pub fn masked(self, axes: &[usize], fill: impl Into<Scalar>) -> Result<Self> {
        let (mut x, fill) = (self, fill.into());
        for live in self.live_axes().into_iter().filter(|live| axes.contains(&live.axis)) {
            let others = x.live_axes().into_iter().filter(|other| *other != live);
            x = x.build(|builder| builder.mask(x.node, live, fill))?.with_live(others);
        }
        Ok(x)
    }

    /// [`Expr::masked`] on all axes.
    pub fn filled(self, fill: impl Into<Scalar>) -> Result<Self> {
        self.masked(&(0..self.rank()).collect_vec(), fill)
    }

    /// Repeats it along new leading axes and along its axes of size one.
    pub fn broadcast(self, shape: &[impl Into<Size<'a>> + Copy]) -> Result<Self> {
        let sizes = crate::live::to_sizes(shape);
        let (fitted, wanted) = (self.fitted_to(&sizes)?, bounds(&sizes));
        fitted.build(|builder| builder.broadcast(fitted.node, &wanted))?.with_sizes(&sizes)
    }

    /// Gives the last axes the last of `sizes`, but for those of size one.
    pub(super) fn fitted_to(self, sizes: &[Size<'a>]) -> Result<Self> {
        let pairs = self.sizes().into_iter().enumerate().rev().zip(sizes.iter().rev());
        pairs.filter(|((_, own), _)| *own != 1).try_fold(self, |x, ((axis, _), &size)| x.fitted(axis, size))
    }

    /// The sizes that all of `shapes` broadcast to. Live sizes that meet are taken to be equal, not to be one.
    ///
    /// The shape with the most axes in use decides, so that a mask is fitted to attention's scores and they stay whole.
    pub fn common_sizes(shapes: &[Vec<Size<'a>>]) -> Result<Vec<Size<'a>>> {
        let fixed =
            |shape: &Vec<Size>| shape.iter().map(|size| size.fixed().unwrap_or(1) as usize).collect_vec();
        let fixed = shapes.iter().map(fixed).collect_vec();
        let mut common = crate::live::to_sizes(&broadcast_shapes(fixed.iter().map(Vec::as_slice))?);
        for shape in
            shapes.iter().sorted_by_key(|shape| Reverse(shape.iter().filter(|size| **size != 1).count()))
        {
            let pairs = common.iter_mut().rev().zip(shape.iter().rev());
            pairs.filter(|(known, _)| **known == 1).for_each(|(known, size)| *known = *size);
        }
        Ok(common)
    }

    /// Checks that a view of `sizes` at `coordinates` keeps each live axis as it is, but for those that are `picked`.
    pub(super) fn check_followed(
        self,
        sizes: &[Size<'a>],
        coordinates: &[Index],
        picked: &[usize],
    ) -> Result<()> {
        ensure!(
            coordinates.len() == self.rank(),
            "the indices do not fit the shape {}",
            Dims(&self.bounds())
        );
        for live in self.live_axes().into_iter().filter(|live| !picked.contains(&live.axis)) {
            let is_followed = |(axis, size): (usize, &Size<'a>)| {
                *size == Size::Live(self.session, live.extent)
                    && coordinates[live.axis] == Index::var(axis, size.bound())
            };
            ensure!(sizes.iter().enumerate().any(is_followed), Deferred);
        }
        Ok(())
    }
}
