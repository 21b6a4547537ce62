//! Nodes that move no data: every one is a `View`.

use super::{Builder, check_size};
use crate::{Index, Op, Value};
use anyhow::{Result, ensure};
use itertools::Itertools;
use truexec_tensor::{Dims, Scalar};

/// Keeps a long chain of views linear. A report lists the nodes before these as folded away.
const MAX_INHERITED_ORIGINS: usize = 32;

impl Builder {
    /// A tensor of `shape` that reads `x` at `coordinates`, which are written in [`Index::axes`] of `shape`.
    pub fn view(&mut self, x: Value, shape: &[usize], coordinates: Vec<Index>) -> Result<Value> {
        let is_within = coordinates.iter().zip(self.shape(x)).all(|(index, &size)| index.is_within(size));
        ensure!(is_within || shape.contains(&0), "a view reads outside the shape {}", Dims(self.shape(x)));
        self.view_or(x, shape, coordinates, None)
    }

    /// Like [`Builder::view`], but where a coordinate is out of bounds the result is `fill`.
    pub fn padded_view(
        &mut self,
        x: Value,
        shape: &[usize],
        coordinates: Vec<Index>,
        fill: impl Into<Scalar>,
    ) -> Result<Value> {
        self.view_or(x, shape, coordinates, Some(fill.into().cast(self.dtype(x))))
    }

    /// The same elements in row-major order under another shape.
    pub fn reshape(&mut self, x: Value, shape: &[usize]) -> Result<Value> {
        check_size(shape)?;
        let (from, elements) = (self.shape(x), shape.iter().product::<usize>());
        ensure!(self.graph[x].elements() == elements, "cannot reshape {} to {}", Dims(from), Dims(shape));
        let coordinates = Index::flatten(&Index::axes(shape), shape).unflatten(from);
        self.view(x, shape, coordinates)
    }

    /// Axis `i` of the result is axis `order[i]` of `x`.
    pub fn transpose(&mut self, x: Value, order: &[usize]) -> Result<Value> {
        let from = self.shape(x);
        let is_permutation = order.iter().copied().sorted().eq(0..from.len());
        ensure!(is_permutation, "{order:?} is not an order of the axes of {}", Dims(from));
        let shape = order.iter().map(|&axis| from[axis]).collect_vec();
        let coordinates = order.iter().zip(Index::axes(&shape)).sorted_by_key(|(axis, _)| **axis);
        self.view(x, &shape, coordinates.map(|(_, index)| index).collect())
    }

    /// Moves axis `from` to position `to`, and keeps the order of the others.
    pub fn move_axis(&mut self, x: Value, from: usize, to: usize) -> Result<Value> {
        self.check_axis(x, from.max(to))?;
        let mut order = (0..self.shape(x).len()).filter(|&axis| axis != from).collect_vec();
        order.insert(to, from);
        self.transpose(x, &order)
    }

    /// Repeats `x` along new leading axes and along its axes of size one.
    pub fn broadcast(&mut self, x: Value, shape: &[usize]) -> Result<Value> {
        let from = self.shape(x);
        if from == shape {
            return Ok(x);
        }
        let sizes_fit =
            from.iter().rev().zip(shape.iter().rev()).all(|(&size, &wanted)| size == 1 || size == wanted);
        ensure!(from.len() <= shape.len() && sizes_fit, "cannot broadcast {} to {}", Dims(from), Dims(shape));
        let added = shape.len() - from.len();
        let coordinates =
            from.iter().enumerate().map(|(axis, &size)| Index::var(added + axis, size)).collect();
        self.view(x, shape, coordinates)
    }

    /// Takes `count` positions of `axis`, from `start` on and `step` apart.
    pub fn slice(&mut self, x: Value, axis: usize, start: usize, count: usize, step: i64) -> Result<Value> {
        self.check_axis(x, axis)?;
        let mut shape = self.shape(x).to_vec();
        let reach = step.unsigned_abs().saturating_mul(count.saturating_sub(1) as u64);
        ensure!(reach <= shape[axis] as u64, "a slice reaches outside the shape {}", Dims(&shape));
        shape[axis] = count;
        let mut coordinates = Index::axes(&shape);
        coordinates[axis] = Index::var(axis, count) * step + start as i64;
        self.view(x, &shape, coordinates)
    }

    pub(super) fn view_or(
        &mut self,
        x: Value,
        shape: &[usize],
        coordinates: Vec<Index>,
        fill: Option<Scalar>,
    ) -> Result<Value> {
        check_size(shape)?;
        let source = &self.graph[x];
        ensure!(
            coordinates.len() == source.shape.len(),
            "a view needs a coordinate for each axis of {}",
            Dims(&source.shape)
        );
        let (dtype, is_empty) = (source.dtype, source.elements() == 0);
        let is_within = coordinates.iter().zip(&source.shape).all(|(index, &size)| index.is_within(size));
        let fill = fill.filter(|_| !is_within);
        match (&source.op, fill) {
            (_, None) if shape == source.shape && coordinates == Index::axes(shape) => Ok(x),
            (_, Some(fill)) if is_empty => self.full(dtype, shape, fill),
            (Op::View { coordinates: inner, fill: inner_fill }, None)
                if !shape.contains(&0) && !inner.iter().any(Index::is_tangled) =>
            {
                let (composed, base, fill) = (
                    inner.iter().map(|index| index.at(&coordinates)).collect(),
                    source.inputs[0],
                    *inner_fill,
                );
                let latest = &source.origins[source.origins.len().saturating_sub(MAX_INHERITED_ORIGINS)..];
                let both = latest.iter().chain(&self.origins).unique().cloned().collect();
                let own = std::mem::replace(&mut self.origins, both);
                let view = self.view_or(base, shape, composed, fill);
                self.origins = own;
                view
            }
            _ => self.push(Op::View { coordinates, fill }, &[x], dtype, shape),
        }
    }
}
