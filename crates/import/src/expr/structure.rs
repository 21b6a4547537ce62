//! The operations on an [`Expr`] that change its shape. Each checks its axes and sizes.

use super::Expr;
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use truexec_ir::{Blocks, Index, Op, Recurrence, RecurrentInputs, ReduceOp, WindowAxis};
use truexec_tensor::{Dims, Scalar};

/// Views.
impl<'a> Expr<'a> {
    /// A tensor of `shape`, whose element `at` some coordinates is this one's at `source(at)`.
    pub fn view(self, shape: &[usize], source: impl FnOnce(Vec<Index>) -> Vec<Index>) -> Result<Self> {
        let coordinates = self.coordinates(shape, source)?;
        self.build(|builder| builder.view(self.value, shape, coordinates))
    }

    /// Like [`Expr::view`], with `fill` wherever the source lies outside.
    pub fn padded(
        self,
        shape: &[usize],
        fill: impl Into<Scalar>,
        source: impl FnOnce(Vec<Index>) -> Vec<Index>,
    ) -> Result<Self> {
        let coordinates = self.coordinates(shape, source)?;
        self.build(|builder| builder.padded_view(self.value, shape, coordinates, fill))
    }

    fn coordinates(
        self,
        shape: &[usize],
        source: impl FnOnce(Vec<Index>) -> Vec<Index>,
    ) -> Result<Vec<Index>> {
        // Refuses a shape so large that arithmetic on its coordinates would overflow.
        self.number(0).broadcast(shape)?;
        Ok(source(Index::axes(shape)))
    }

    /// Gives `axis` another size, and reads its position `i` from `source(i)`, or `fill` if that lies outside.
    pub fn remap(
        self,
        axis: usize,
        size: usize,
        fill: impl Into<Scalar>,
        source: impl FnOnce(Index) -> Index,
    ) -> Result<Self> {
        let mut shape = self.shape_of_at_least(axis + 1)?;
        shape[axis] = size;
        self.padded(&shape, fill, |mut at| {
            at[axis] = source(at[axis].clone());
            at
        })
    }

    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        self.build(|builder| builder.reshape(self.value, shape))
    }

    pub fn flattened(self) -> Result<Self> {
        self.reshape(&[self.elements()])
    }

    pub fn transpose(self, order: &[usize]) -> Result<Self> {
        self.build(|builder| builder.transpose(self.value, order))
    }

    pub fn move_axis(self, from: usize, to: usize) -> Result<Self> {
        self.build(|builder| builder.move_axis(self.value, from, to))
    }

    pub fn broadcast(self, shape: &[usize]) -> Result<Self> {
        self.build(|builder| builder.broadcast(self.value, shape))
    }

    pub fn unsqueeze(self, axis: usize) -> Result<Self> {
        let mut shape = self.shape_of_at_least(axis)?;
        shape.insert(axis, 1);
        self.reshape(&shape)
    }

    /// The elements as a tensor of `rank` that extends along `axis` only, ready to be broadcast.
    pub fn along(self, axis: usize, rank: usize) -> Result<Self> {
        ensure!(axis < rank, "there is no axis {axis} in a tensor of rank {rank}");
        self.reshape(&(0..rank).map(|k| if k == axis { self.elements() } else { 1 }).collect_vec())
    }

    pub fn strided(self, axis: usize, start: usize, count: usize, step: i64) -> Result<Self> {
        self.build(|builder| builder.slice(self.value, axis, start, count, step))
    }

    pub fn slice(self, axis: usize, start: usize, count: usize) -> Result<Self> {
        self.strided(axis, start, count, 1)
    }

    /// One position of `axis`, without that axis.
    pub fn at(self, axis: usize, position: usize) -> Result<Self> {
        let slice = self.slice(axis, position, 1)?;
        let mut shape = slice.shape();
        shape.remove(axis);
        slice.reshape(&shape)
    }

    pub fn reversed(self, axis: usize) -> Result<Self> {
        let size = self.shape_of_at_least(axis + 1)?[axis];
        self.strided(axis, size.saturating_sub(1), size, -1)
    }

    /// Consecutive slices of `lengths`, which add up to the size of `axis`.
    pub fn split(self, axis: usize, lengths: &[usize]) -> Result<Vec<Self>> {
        let shape = self.shape_of_at_least(axis + 1)?;
        let fits = lengths.iter().sum::<usize>() == shape[axis];
        ensure!(fits, "cannot split axis {axis} of {} into parts of {lengths:?}", Dims(&shape));
        let starts = lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length)));
        starts.zip(lengths).map(|(start, &length)| self.slice(axis, start, length)).collect()
    }

    /// `N` slices of one length.
    pub fn chunks<const N: usize>(self, axis: usize) -> Result<[Self; N]> {
        let parts = self.split(axis, &[self.shape_of_at_least(axis + 1)?[axis] / N; N])?;
        Ok(std::array::from_fn(|part| parts[part]))
    }
}

/// Joining and picking.
impl<'a> Expr<'a> {
    pub fn concat(parts: &[Self], axis: usize) -> Result<Self> {
        let rejoined = parts
            .iter()
            .copied()
            .coalesce(|first, second| first.rejoined(second, axis).ok_or((first, second)));
        let values = rejoined.map(|part| part.value).collect_vec();
        parts
            .first()
            .context("there is nothing to concatenate")?
            .build(|builder| builder.concat(&values, axis))
    }

    /// The one view that this and `next` are the two halves of, as after a split. It saves copying both.
    fn rejoined(self, next: Self, axis: usize) -> Option<Self> {
        let [first, second] =
            [self, next].map(|part| self.session.builder.borrow().graph()[part.value].clone());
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

    /// Replaces `axis` by the axes of `subscripts`.
    pub fn take(self, axis: usize, subscripts: Self) -> Result<Self> {
        self.build(|builder| builder.take(self.value, axis, subscripts.value))
    }

    /// A tensor of `shape`. On each axis that `subscripts` names, the coordinate is read from that
    /// tensor, which broadcasts to `shape`. `others(at)` gives the remaining coordinates, in order.
    pub fn gather(
        self,
        shape: &[usize],
        subscripts: &[(usize, Self)],
        others: impl FnOnce(Vec<Index>) -> Vec<Index>,
    ) -> Result<Self> {
        let (from, mut coordinates) = (self.shape(), self.coordinates(shape, others)?);
        ensure!(
            coordinates.len() + subscripts.len() == from.len(),
            "the indices do not fit the shape {}",
            Dims(&from)
        );
        for (number, &(axis, _)) in subscripts.iter().enumerate() {
            coordinates.insert(axis, Index::var(shape.len() + number, from[axis]));
        }
        let subscripts =
            subscripts.iter().map(|&(axis, subscript)| (subscript.value, from[axis])).collect_vec();
        self.build(|builder| builder.gather(self.value, shape, coordinates, &subscripts))
    }

    /// For each element of `subscripts`, the element at the same coordinates but for the one on `axis`.
    pub fn take_along(self, axis: usize, subscripts: Self) -> Result<Self> {
        self.gather(&subscripts.shape_of_at_least(axis + 1)?, &[(axis, subscripts)], |mut at| {
            at.remove(axis);
            at
        })
    }

    /// Writes or combines `updates[count, width]` into the `rows[count]` of this `[.., width]` matrix.
    pub fn scatter(self, op: Option<ReduceOp>, rows: Self, updates: Self) -> Result<Self> {
        self.build(|builder| builder.scatter(op, self.value, rows.value, updates.value))
    }

    /// This tensor with `updates` in the place of its positions from `starts` on, along `axis`.
    pub fn update(self, axis: usize, starts: Self, updates: Self) -> Result<Self> {
        self.build(|builder| builder.update(self.value, axis, starts.value, updates.value))
    }

    /// These unsigned codes of `bits`, packed into bytes along the last axis.
    pub fn pack(self, bits: usize) -> Result<Self> {
        self.build(|builder| builder.pack(self.value, bits))
    }

    /// The floats that these packed codes stand for.
    pub fn dequantize(self, blocks: Blocks, scales: Self, zeros: Option<Self>) -> Result<Self> {
        let zeros = zeros.map(|zeros| zeros.cast(scales.dtype()).value);
        self.build(|builder| builder.dequantize(blocks, self.value, scales.value, zeros))
    }

    pub fn sort_order(self, axis: usize, count: usize, descending: bool) -> Result<Self> {
        self.build(|builder| builder.sort_order(self.value, axis, count, descending))
    }
}

/// Reductions, matmuls and convolutions. The reduced axes stay, with size one, unless the name says otherwise.
impl<'a> Expr<'a> {
    pub fn reduce(self, op: ReduceOp, axes: &[usize]) -> Result<Self> {
        self.build(|builder| builder.reduce(op, self.value, axes, true))
    }

    pub fn reduce_away(self, op: ReduceOp, axes: &[usize]) -> Result<Self> {
        self.build(|builder| builder.reduce(op, self.value, axes, false))
    }

    pub fn sum(self, axes: &[usize]) -> Result<Self> {
        self.reduce(ReduceOp::Sum, axes)
    }

    pub fn mean(self, axes: &[usize]) -> Result<Self> {
        let (total, shape) = (self.sum(axes)?, self.shape());
        Ok(total / axes.iter().map(|&axis| shape[axis] as f64).product::<f64>())
    }

    pub fn scan(self, op: ReduceOp, axis: usize) -> Result<Self> {
        self.build(|builder| builder.scan(op, self.value, axis))
    }

    pub fn softmax(self, axes: &[usize]) -> Result<Self> {
        self.build(|builder| builder.softmax(self.value, axes))
    }

    pub fn matmul(self, other: Self) -> Result<Self> {
        self.build(|builder| builder.matmul(self.value, other.value))
    }

    /// `self[.., M, K]` times the transpose of `other[.., N, K]`.
    pub fn matmul_transposed(self, other: Self) -> Result<Self> {
        self.build(|builder| builder.matmul_transposed(self.value, other.value))
    }

    /// A recurrent layer, to whose gates each step of this adds. See [`RecurrentInputs`].
    pub fn recurrent(
        self,
        recurrence: Recurrence,
        [weights, bias, initial, lengths]: [Self; 4],
    ) -> Result<Self> {
        let [x, weights, bias, initial, lengths] =
            [self, weights, bias, initial, lengths].map(|input| input.value);
        self.build(|builder| {
            builder.recurrent(recurrence, RecurrentInputs { x, weights, bias, initial, lengths })
        })
    }

    pub fn conv(self, weights: Self, groups: usize, window: &[WindowAxis]) -> Result<Self> {
        self.build(|builder| builder.conv(self.value, weights.value, groups, window))
    }
}
