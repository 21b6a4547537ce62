//! Views, reductions and matmuls of an [`Expr`]. Each checks its axes and sizes, and masks the live axes that
//! it reads across.

use super::Expr;
use crate::known::Deferred;
use crate::live::{Size, bounds, to_sizes};
use crate::session::Session;
use anyhow::{Result, ensure};
use itertools::{Itertools, izip};
use truexec_ir::{Blocks, Index, LiveAxis, Recurrence, RecurrentInputs, ReduceOp, WindowAxis};
use truexec_tensor::DType;
use truexec_tensor::{Dims, Scalar};

/// Views.
impl<'a> Expr<'a> {
    /// `0..count` as `I64`.
    pub fn iota(session: &'a Session<'a>, count: impl Into<Size<'a>>) -> Result<Self> {
        let count = count.into();
        let value = session.builder.borrow_mut().iota(count.bound())?;
        Self::new(session, value).with_sizes(&[count])
    }

    /// An `I64` tensor of this one's shape, whose elements are their own coordinates on `axis`.
    pub fn positions(self, axis: usize) -> Result<Self> {
        Self::iota(self.session, self.size(axis)?)?.view(&self.sizes(), |at| vec![at[axis].clone()])
    }

    /// A tensor of `shape`, whose element `at` some coordinates is this one's at `source(at)`.
    ///
    /// A live axis can only be followed as it is, by one of the same size.
    pub fn view(
        self,
        shape: &[impl Into<Size<'a>> + Copy],
        source: impl FnOnce(Vec<Index>) -> Vec<Index>,
    ) -> Result<Self> {
        let sizes = to_sizes(shape);
        let coordinates = self.coordinates(&sizes, source)?;
        self.check_followed(&sizes, &coordinates, &[])?;
        self.build(|builder| builder.view(self.node, &bounds(&sizes), coordinates))?.with_sizes(&sizes)
    }

    /// Like [`Expr::view`], with `fill` wherever the source lies outside.
    pub fn padded(
        self,
        shape: &[impl Into<Size<'a>> + Copy],
        fill: impl Into<Scalar>,
        source: impl FnOnce(Vec<Index>) -> Vec<Index>,
    ) -> Result<Self> {
        let sizes = to_sizes(shape);
        let coordinates = self.coordinates(&sizes, source)?;
        self.check_followed(&sizes, &coordinates, &[])?;
        self.build(|builder| builder.padded_view(self.node, &bounds(&sizes), coordinates, fill))?
            .with_sizes(&sizes)
    }

    pub(super) fn coordinates(
        self,
        sizes: &[Size],
        source: impl FnOnce(Vec<Index>) -> Vec<Index>,
    ) -> Result<Vec<Index>> {
        // Refuses a shape so large that arithmetic on its coordinates would overflow.
        self.number(0).broadcast(&bounds(sizes))?;
        Ok(source(Index::axes(&bounds(sizes))))
    }

    /// Gives `axis` another size, and reads its position `i` from `source(i)`, or `fill` if that lies outside.
    pub fn remap(
        self,
        axis: usize,
        size: impl Into<Size<'a>>,
        fill: impl Into<Scalar>,
        source: impl FnOnce(Index) -> Index,
    ) -> Result<Self> {
        let mut sizes = self.sizes_of_at_least(axis + 1)?;
        sizes[axis] = size.into();
        self.padded(&sizes, fill, |mut at| {
            at[axis] = source(at[axis].clone());
            at
        })
    }

    pub fn transpose(self, order: &[usize]) -> Result<Self> {
        let turned = self.build(|builder| builder.transpose(self.node, order))?;
        let sizes = self.sizes();
        turned.with_sizes(&order.iter().map(|&axis| sizes[axis]).collect_vec())
    }

    pub fn move_axis(self, from: usize, to: usize) -> Result<Self> {
        let moved = self.build(|builder| builder.move_axis(self.node, from, to))?;
        let mut sizes = self.sizes();
        let size = sizes.remove(from);
        sizes.insert(to, size);
        moved.with_sizes(&sizes)
    }

    /// Takes `count` positions of `axis`, from `start` on and `step` apart. What lies outside is unspecified.
    pub fn window(self, axis: usize, start: Size<'a>, count: Size<'a>, step: i64) -> Result<Self> {
        let mut sizes = self.sizes_of_at_least(axis + 1)?;
        let own = std::mem::replace(&mut sizes[axis], count);
        let (whole, last) = (self.at_bound(), own.bound() as f64 - 1.0);
        let picked = match start.fixed() {
            _ if own == 0 => whole,
            Some(start) => whole.remap(axis, count.bound(), 0, |position| position * step + start)?,
            None => {
                let places =
                    Self::iota(self.session, count.bound())? * step as f64 + start.scalar(self.session);
                whole.take(axis, places.clamp(0.0, last))?
            }
        };
        // A shorter run of the same elements gets a node of its own, lest its readers be taken for those of all.
        let is_shortened =
            count.is_live() && count != own && !picked.is_constant() && picked.node == self.node;
        if is_shortened { picked.with_sizes(&sizes)?.masked(&[axis], 0)? } else { picked }.with_sizes(&sizes)
    }

    /// Like [`Expr::window`], for positions that must all lie inside.
    pub fn strided(
        self,
        axis: usize,
        start: impl Into<Size<'a>>,
        count: impl Into<Size<'a>>,
        step: i64,
    ) -> Result<Self> {
        let (start, count, size) = (start.into(), count.into(), self.size(axis)?);
        if ![start, count, size].iter().any(|size| size.is_live()) {
            let sliced =
                self.build(|builder| builder.slice(self.node, axis, start.bound(), count.bound(), step))?;
            return Ok(sliced.with_live(self.live_axes()));
        }
        let furthest = if step > 0 { start + (count - 1) * Size::Fixed(step) } else { start };
        (furthest + 1).assume_at_most(size)?;
        self.window(axis, start, count, step)
    }

    pub fn slice(self, axis: usize, start: impl Into<Size<'a>>, count: impl Into<Size<'a>>) -> Result<Self> {
        self.strided(axis, start, count, 1)
    }

    /// One position of `axis`, without that axis.
    pub fn at(self, axis: usize, position: usize) -> Result<Self> {
        self.slice(axis, position, 1)?.without_axes(&[axis])
    }

    pub fn reversed(self, axis: usize) -> Result<Self> {
        let size = self.size(axis)?;
        self.window(axis, size - 1, size, -1)
    }

    /// Consecutive slices of `lengths`, which add up to the size of `axis`.
    pub fn split(self, axis: usize, lengths: &[impl Into<Size<'a>> + Copy]) -> Result<Vec<Self>> {
        let (lengths, size) = (to_sizes(lengths), self.size(axis)?);
        let total: Size = lengths.iter().copied().sum();
        let fits = total == size || total.is_live() || size.is_live();
        ensure!(fits, "cannot split axis {axis} of {} into parts of {lengths:?}", Dims(&self.bounds()));
        total.assume_equal(size)?;
        let starts =
            lengths.iter().scan(Size::Fixed(0), |end, &length| Some(std::mem::replace(end, *end + length)));
        starts.zip(&lengths).map(|(start, &length)| self.window(axis, start, length, 1)).collect()
    }

    /// `N` slices of one length.
    pub fn chunks<const N: usize>(self, axis: usize) -> Result<[Self; N]> {
        let parts = self.split(axis, &[self.size(axis)? / N; N])?;
        Ok(std::array::from_fn(|part| parts[part]))
    }
}

/// Packed weights.
impl Expr<'_> {
    /// These unsigned codes of `bits`, packed into bytes along the last axis.
    pub fn pack(self, bits: usize) -> Result<Self> {
        self.build(|builder| builder.pack(self.value(), bits))
    }

    /// The floats that these packed codes stand for.
    pub fn dequantize(self, blocks: Blocks, scales: Self, zeros: Option<Self>) -> Result<Self> {
        let zeros = zeros.map(|zeros| zeros.cast(scales.dtype()).value());
        self.build(|builder| builder.dequantize(blocks, self.value(), scales.value(), zeros))
    }
}

/// Reductions, matmuls and convolutions. The reduced axes stay, with size one, unless the name says otherwise.
impl<'a> Expr<'a> {
    pub fn reduce(self, op: ReduceOp, axes: &[usize]) -> Result<Self> {
        let x = self.masked(axes, op.identity(self.dtype()))?;
        Ok(x.build(|builder| builder.reduce(op, x.node, axes, true))?.with_live(x.live_axes()))
    }

    pub fn reduce_away(self, op: ReduceOp, axes: &[usize]) -> Result<Self> {
        let x = self.masked(axes, op.identity(self.dtype()))?;
        let moved = |live: LiveAxis| LiveAxis {
            axis: live.axis - axes.iter().filter(|&&axis| axis < live.axis).count(),
            ..live
        };
        Ok(x.build(|builder| builder.reduce(op, x.node, axes, false))?
            .with_live(x.live_axes().into_iter().map(moved)))
    }

    pub fn sum(self, axes: &[usize]) -> Result<Self> {
        self.reduce(ReduceOp::Sum, axes)
    }

    pub fn mean(self, axes: &[usize]) -> Result<Self> {
        let (total, sizes) = (self.sum(axes)?, self.sizes());
        Ok(total / axes.iter().map(|&axis| sizes[axis]).product::<Size>())
    }

    pub fn scan(self, op: ReduceOp, axis: usize) -> Result<Self> {
        Ok(self.build(|builder| builder.scan(op, self.node, axis))?.with_live(self.live_axes()))
    }

    pub fn softmax(self, axes: &[usize]) -> Result<Self> {
        let x = self.masked(axes, f64::NEG_INFINITY)?;
        Ok(x.build(|builder| builder.softmax(x.node, axes))?.with_live(self.live_axes()))
    }

    /// NumPy's `matmul`.
    pub fn matmul(self, other: Self) -> Result<Self> {
        if !self.is_live() && !other.is_live() {
            return self.build(|builder| builder.matmul(self.node, other.node));
        }
        match (self.rank(), other.rank()) {
            (0, _) | (_, 0) => Err(Deferred.into()),
            (1, rank) => {
                let product = self.unsqueeze(0)?.matmul(other)?;
                product.without_axes(&[rank.saturating_sub(2)])
            }
            (rank, 1) => self.matmul(other.unsqueeze(1)?)?.without_axes(&[rank - 1]),
            (_, rank) => {
                // The mask comes before the transpose, so that attention finds its values in the model's own layout.
                let other = other.fitted(rank - 2, self.size(self.rank() - 1)?)?.masked(&[rank - 2], 0)?;
                self.multiplied(other.move_axis(rank - 2, rank - 1)?)
            }
        }
    }

    /// `self[.., M, K]` times the transpose of `other[.., N, K]`.
    pub fn matmul_transposed(self, other: Self) -> Result<Self> {
        let last = other.sizes_of_at_least(2)?.len() - 1;
        self.multiplied(other.fitted(last, self.size(self.rank().saturating_sub(1))?)?.masked(&[last], 0)?)
    }

    /// [`Expr::matmul_transposed`], where `other` is masked already. Zero times a stale NaN is NaN, so both must be.
    fn multiplied(self, other: Self) -> Result<Self> {
        let [left, right] = [self.sizes_of_at_least(2)?, other.sizes()];
        let ([own, others], [rows, columns]) = (
            [&left, &right].map(|sizes| sizes[..sizes.len() - 2].to_vec()),
            [&left, &right].map(|sizes| sizes[sizes.len() - 2]),
        );
        let batch = Self::common_sizes(&[own, others])?;
        let within = |x: Self| x.fitted_to(&[&batch[..], &x.sizes()[x.rank() - 2..]].concat());
        let [a, b] = [within(self)?.masked(&[left.len() - 1], 0)?, within(other)?];
        let product = self
            .build(|builder| builder.matmul_transposed(a.node, b.node))?
            .with_sizes(&[batch, vec![rows, columns]].concat())?;
        // A sum of nothing is zero, which fused attention would not know: its softmax of no keys is NaN.
        Ok(match Size::Fixed(0).lt(left[left.len() - 1]) {
            Size::Fixed(_) => product,
            has_terms => product.when(has_terms.scalar(self.session).cast(DType::Bool), 0.0),
        })
    }

    /// A recurrent layer, to whose gates each step of this adds. See [`RecurrentInputs`].
    pub fn recurrent(
        self,
        recurrence: Recurrence,
        [weights, bias, initial, lengths]: [Self; 4],
    ) -> Result<Self> {
        let [x, weights, bias, initial, lengths] = [self, weights, bias, initial, lengths].map(Self::value);
        self.build(|builder| {
            builder.recurrent(recurrence, RecurrentInputs { x, weights, bias, initial, lengths })
        })
    }

    /// Convolves `self[N, C, spatial..]`. Padding follows the live end of an axis.
    pub fn conv(self, weights: Self, groups: usize, window: &[WindowAxis]) -> Result<Self> {
        let padded =
            izip!(2.., window).filter(|(_, axis)| axis.padding[1] > 0).map(|(axis, _)| axis).collect_vec();
        let (x, filter) = (self.masked(&padded, 0)?, weights.value());
        let sums = x.build(|builder| builder.conv(x.node, filter, groups, window))?;
        let mut sizes = sums.sizes();
        for LiveAxis { axis, extent } in self.live_axes() {
            let size = Size::Live(self.session, extent);
            ensure!(axis != 1, Deferred);
            sizes[axis] =
                if axis == 0 { size } else { size.windows(window[axis - 2], weights.length(axis)?)? };
        }
        sums.with_sizes(&sizes)
    }
}
