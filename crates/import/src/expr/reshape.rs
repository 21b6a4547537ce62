//! Reshapes. The live elements of an axis stay its first ones, so merging into a live axis may have to move them.

use super::Expr;
use crate::live::{Size, bounds, to_sizes};
use anyhow::Result;
use itertools::{Itertools, iproduct, izip};
use std::ops::Range;
use truexec_ir::row_major_strides;
use truexec_tensor::DType;

/// Axes of the source, and those of the result that hold the same elements.
struct Group {
    from: Range<usize>,
    to: Range<usize>,
}

impl<'a> Expr<'a> {
    /// The same elements in row-major order under another shape.
    pub fn reshape(self, shape: &[impl Into<Size<'a>> + Copy]) -> Result<Self> {
        let (from, to) = (self.sizes(), to_sizes(shape));
        if !from.iter().chain(&to).any(|size| size.is_live()) {
            return self.build(|builder| builder.reshape(self.node, &bounds(&to)));
        }
        // From the back, so that the axes of the groups to come keep their numbers.
        let regroup = |x: Self, group: &Group| {
            x.regrouped(group.from.start, &from[group.from.clone()], &to[group.to.clone()])
        };
        groups(&from, &to).iter().rev().try_fold(self.at_bound(), regroup)?.with_sizes(&to)
    }

    pub fn flattened(self) -> Result<Self> {
        self.reshape(&[self.count()])
    }

    /// The number of its elements.
    pub fn count(self) -> Size<'a> {
        self.sizes().into_iter().product()
    }

    pub fn unsqueeze(self, axis: usize) -> Result<Self> {
        let mut sizes = self.sizes_of_at_least(axis)?;
        sizes.insert(axis, 1.into());
        self.reshape(&sizes)
    }

    /// Drops `axes`, which have size one.
    pub fn without_axes(self, axes: &[usize]) -> Result<Self> {
        let kept = self.sizes().into_iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
        self.reshape(&kept.map(|(_, size)| size).collect_vec())
    }

    /// The elements as a tensor of `rank` that extends along `axis` only, ready to be broadcast.
    pub fn along(self, axis: usize, rank: usize) -> Result<Self> {
        anyhow::ensure!(axis < rank, "there is no axis {axis} in a tensor of rank {rank}");
        self.reshape(&(0..rank).map(|k| if k == axis { self.count() } else { 1.into() }).collect_vec())
    }

    /// Replaces the axes from `axis` on, which have the sizes `from`, by axes of the sizes `to`. All are at
    /// their bounds.
    fn regrouped(self, axis: usize, from: &[Size<'a>], to: &[Size<'a>]) -> Result<Self> {
        let total = |sizes: &[Size<'a>]| sizes.iter().copied().product::<Size>();
        total(from).assume_equal(total(to))?;
        let (shape, room) = (self.shape(), |sizes| total(&to_sizes(&bounds(sizes))));
        let around = |inner: &[usize]| [&shape[..axis], inner, &shape[axis + from.len()..]].concat();
        let flat = self.reshape(&around(&[room(from).bound()]))?;
        if is_dense(from) && is_dense(to) {
            return flat.with_size(axis, room(to))?.reshape(&around(&bounds(to)));
        }
        if (axis, from.len()) == (0, 1)
            && let Some(unmerged) = self.unmerged_into(to)?
        {
            return Ok(unmerged);
        }
        let is_narrow = [from, to].iter().all(|sizes| room(sizes).bound() <= i32::MAX as usize);
        let scalar =
            |size: Size<'a>| size.scalar(self.session).cast(if is_narrow { DType::I32 } else { DType::I64 });
        let mut position = scalar(0.into());
        for (k, size) in to.iter().enumerate() {
            let own = Self::iota(self.session, size.bound())?.cast(position.dtype()).along(k, to.len())?;
            position = position * scalar(*size) + own;
        }
        let mut address = scalar(0.into());
        for (k, size, stride) in izip!(0..from.len(), from, row_major_strides(&bounds(from))).rev() {
            let coordinate = if k == 0 { position } else { position.remainder(scalar(*size)) };
            address = address + coordinate * stride as f64;
            position = position / scalar(*size);
        }
        let moved =
            flat.take(axis, address.clamp(0.0, room(from).bound() as f64 - 1.0).broadcast(&bounds(to))?)?;
        if (axis, to.len()) == (0, 1) {
            moved.note_merged(self, from);
        }
        Ok(moved)
    }
}

/// Whether the live elements of these axes lie side by side.
fn is_dense(sizes: &[Size]) -> bool {
    !sizes.iter().skip_while(|size| **size == 1).skip(1).any(|size| size.is_live())
}

/// Cuts both shapes wherever the axes before the cuts are sure to hold as many elements.
fn groups<'a>(from: &[Size<'a>], to: &[Size<'a>]) -> Vec<Group> {
    let (mut found, mut done) = (Vec::new(), [0, 0]);
    while done != [from.len(), to.len()] {
        let [first, second] = done;
        let holds_as_many = |&(end, other): &(usize, usize)| {
            let [held, wanted] =
                [&from[first..end], &to[second..other]].map(|sizes| sizes.iter().copied().product::<Size>());
            [end, other] != done && held == wanted
        };
        // Sizes that are equal only when the model runs are paired if the rest is alike.
        let leaves_as_many = |&(end, other): &(usize, usize)| {
            let [held, wanted] =
                [&from[end..], &to[other..]].map(|sizes| sizes.iter().copied().product::<Size>());
            end > first && other > second && held == wanted
        };
        let cuts = || iproduct!(first..=from.len(), second..=to.len());
        let (end, other) = cuts()
            .find(holds_as_many)
            .or_else(|| cuts().find(leaves_as_many))
            .unwrap_or((from.len(), to.len()));
        found.push(Group { from: first..end, to: second..other });
        done = [end, other];
    }
    found
}
