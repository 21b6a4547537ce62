//! Nodes that join, pick, combine or order elements.

use super::Builder;
use crate::{Index, Nms, Op, ReduceOp, ScalarOp, Value};
use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use truexec_tensor::{DType, Dims};

impl Builder {
    /// Joins `parts`, whose shapes differ on `axis` only.
    pub fn concat(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        ensure!(!parts.is_empty(), "there is nothing to concatenate");
        let dtype = self.common_dtype(parts)?;
        self.check_axis(parts[0], axis)?;
        let mut shape = self.shape(parts[0]).to_vec();
        for &part in &parts[1..] {
            let (first, other) = (self.shape(parts[0]), self.shape(part));
            let fits =
                first.len() == other.len() && (0..first.len()).all(|k| k == axis || first[k] == other[k]);
            ensure!(
                fits,
                "cannot concatenate {} and {} on axis {axis}: the other axes differ",
                Dims(first),
                Dims(other)
            );
            shape[axis] += other[axis];
        }
        match parts.iter().copied().filter(|&part| self.shape(part)[axis] > 0).collect_vec()[..] {
            [only] => Ok(only),
            ref filled => self.push(Op::Concat(axis), filled, dtype, &shape),
        }
    }

    /// A tensor of `shape` that reads `data` at `coordinates`; see [`Op::Gather`].
    ///
    /// Each subscript is an integer tensor that broadcasts to `shape`, with the number of things
    /// that it chooses among. Subscript `k` is `Index::var(shape.len() + k, size)`.
    pub fn gather(
        &mut self,
        data: Value,
        shape: &[usize],
        coordinates: Vec<Index>,
        subscripts: &[(Value, usize)],
    ) -> Result<Value> {
        let from = self.shape(data);
        let is_within = coordinates.len() == from.len()
            && coordinates.iter().zip(from).all(|(index, &size)| index.is_within(size));
        ensure!(is_within || shape.contains(&0), "a gather reads outside the shape {}", Dims(from));
        let mut inputs = vec![data];
        for &(subscript, _) in subscripts {
            let subscript = self.subscript(subscript)?;
            inputs.push(self.broadcast(subscript, shape)?);
        }
        let sizes = subscripts.iter().map(|&(_, size)| size).collect_vec();
        // Subscripts that are the same everywhere make it a view.
        let fixed = |(&input, &size): (&Value, &usize)| {
            crate::resolve_subscript(self.graph.uniform_value(input)?.to_int(), size).ok()
        };
        if let Some(positions) = inputs[1..].iter().zip(&sizes).map(fixed).collect::<Option<Vec<_>>>() {
            let point = Index::axes(shape)
                .into_iter()
                .chain(positions.iter().map(|&position| (position as i64).into()))
                .collect_vec();
            return self.view(data, shape, coordinates.iter().map(|index| index.at(&point)).collect());
        }
        self.push(Op::Gather { coordinates, sizes }, &inputs, self.dtype(data), shape)
    }

    /// Replaces `axis` of `data` by the axes of `subscripts`, like NumPy's `take`.
    pub fn take(&mut self, data: Value, axis: usize, subscripts: Value) -> Result<Value> {
        self.check_axis(data, axis)?;
        let (from, picked) = (self.shape(data).to_vec(), self.shape(subscripts).to_vec());
        let shape = [&from[..axis], &picked, &from[axis + 1..]].concat();
        let mut coordinates = Index::axes(&shape);
        let own_axes =
            coordinates.splice(axis..axis + picked.len(), [Index::var(shape.len(), from[axis])]).collect();
        let subscripts = self.view(subscripts, &shape, own_axes)?;
        self.gather(data, &shape, coordinates, &[(subscripts, from[axis])])
    }

    /// Combines the elements along `axes`, which stay with size one if `keep_axes`.
    pub fn reduce(&mut self, op: ReduceOp, x: Value, axes: &[usize], keep_axes: bool) -> Result<Value> {
        axes.iter().try_for_each(|&axis| self.check_axis(x, axis))?;
        let (from, dtype) = (self.shape(x).to_vec(), self.dtype(x));
        ensure!(op.step().accepts(dtype), "{op:?} is not defined on {dtype}");
        let (reduced, kept): (Vec<_>, Vec<_>) = (0..from.len()).partition(|axis| axes.contains(axis));
        let shape = kept.iter().map(|&axis| from[axis]).collect_vec();
        let result = match reduced.iter().map(|&axis| from[axis]).product() {
            0 => self.full(dtype, &shape, op.identity(dtype))?,
            1 => self.reshape(x, &shape)?,
            _ => {
                let arranged = self.transpose(x, &[kept, reduced].concat())?;
                self.push(Op::Reduce(op), &[arranged], dtype, &shape)?
            }
        };
        let with_ones =
            from.iter().enumerate().map(|(axis, &size)| if axes.contains(&axis) { 1 } else { size });
        if keep_axes { self.reshape(result, &with_ones.collect_vec()) } else { Ok(result) }
    }

    /// The softmax over `axes`, spelled the way that attention is recognized by.
    pub fn softmax(&mut self, x: Value, axes: &[usize]) -> Result<Value> {
        let max = self.reduce(ReduceOp::Max, x, axes, true)?;
        let shifted = self.map(ScalarOp::Sub, &[x, max])?;
        let weights = self.map(ScalarOp::Exp, &[shifted])?;
        let total = self.reduce(ReduceOp::Sum, weights, axes, true)?;
        self.map(ScalarOp::Div, &[weights, total])
    }

    /// Combines each element with all before it on `axis`.
    pub fn scan(&mut self, op: ReduceOp, x: Value, axis: usize) -> Result<Value> {
        ensure!(op.step().accepts(self.dtype(x)), "{op:?} is not defined on {}", self.dtype(x));
        self.check_axis(x, axis)?;
        self.along(Op::Scan(op), x, axis, self.shape(x)[axis], self.dtype(x))
    }

    /// The first `count` of the positions that sort `axis`; see [`Op::Sort`].
    pub fn sort_order(&mut self, x: Value, axis: usize, count: usize, descending: bool) -> Result<Value> {
        self.check_axis(x, axis)?;
        let shape = self.shape(x);
        ensure!(count <= shape[axis], "K is {count}, but axis {axis} of {} is shorter", Dims(shape));
        self.along(Op::Sort { descending }, x, axis, count, DType::I64)
    }

    /// Writes `updates[count, width]` into the rows `subscripts[count]` of `data[rows, width]`; see [`Op::Scatter`].
    pub fn scatter(
        &mut self,
        op: Option<ReduceOp>,
        data: Value,
        subscripts: Value,
        updates: Value,
    ) -> Result<Value> {
        let dtype = self.common_dtype(&[data, updates])?;
        ensure!(op.is_none_or(|op| op.step().accepts(dtype)), "{op:?} is not defined on {dtype}");
        let [shape, picked, given] = [data, subscripts, updates].map(|value| self.shape(value).to_vec());
        let fits = matches!((&shape[..], &picked[..]), (&[_, width], &[count]) if given == [count, width]);
        ensure!(fits, "cannot scatter {} by {} into {}", Dims(&given), Dims(&picked), Dims(&shape));
        let subscripts = self.subscript(subscripts)?;
        if picked == [0] {
            Ok(data)
        } else {
            self.push(Op::Scatter(op), &[data, subscripts, updates], dtype, &shape)
        }
    }

    /// Writes `updates` into `data`, from `starts` on along `axis`; see [`Op::Update`].
    ///
    /// `starts` broadcasts to the other axes: it is one number, or one for each sample.
    pub fn update(&mut self, data: Value, axis: usize, starts: Value, updates: Value) -> Result<Value> {
        self.check_axis(data, axis)?;
        let dtype = self.common_dtype(&[data, updates])?;
        let [shape, run] = [data, updates].map(|value| self.shape(value).to_vec());
        let fits = |k: usize| if k == axis { run[k] <= shape[k] } else { run[k] == shape[k] };
        ensure!(
            run.len() == shape.len() && (0..run.len()).all(fits),
            "cannot write {} into {} along axis {axis}",
            Dims(&run),
            Dims(&shape)
        );
        let starts = self.subscript(starts)?;
        let starts = self.broadcast(starts, &run)?;
        match run[axis] {
            _ if run.contains(&0) => Ok(data),
            length if length == shape[axis] => Ok(updates),
            _ => self.push(Op::Update(axis), &[data, starts, updates], dtype, &shape),
        }
    }

    /// The positions at which the vector `flags` is true; see [`Op::NonZero`].
    pub fn non_zero(&mut self, flags: Value) -> Result<Value> {
        let (dtype, shape) = (self.dtype(flags), self.shape(flags));
        let is_suited = dtype == DType::Bool && shape.len() == 1 && shape[0] < i32::MAX as usize;
        ensure!(is_suited, "cannot list the true elements of {dtype} {}", Dims(shape));
        match shape[0] {
            0 => self.full(DType::I32, &[1], 0),
            length => self.push(Op::NonZero, &[flags], DType::I32, &[length + 1]),
        }
    }

    /// Up to `max_kept` survivors of each row of `scores`; see [`Op::Nms`].
    pub fn nms(
        &mut self,
        nms: Nms,
        scores: Value,
        boxes: Value,
        threshold: Value,
        max_kept: usize,
    ) -> Result<Value> {
        let inputs = [scores, boxes, threshold];
        let (dtype, [scored, boxed, single]) =
            (self.common_dtype(&inputs)?, inputs.map(|input| self.shape(input)));
        let (&[rows, candidates], &[groups, count, 4], [], DType::F32) = (scored, boxed, single, dtype)
        else {
            bail!("cannot suppress {dtype} boxes of {} with scores of {}", Dims(boxed), Dims(scored))
        };
        if rows * candidates == 0 || max_kept == 0 {
            return self.full(DType::I32, &[rows, max_kept + 1], 0);
        }
        let fits =
            rows.is_multiple_of(groups) && candidates.is_multiple_of(count) && candidates < i32::MAX as usize;
        ensure!(fits, "scores of {} cannot share boxes of {}", Dims(scored), Dims(boxed));
        self.push(Op::Nms(nms), &inputs, DType::I32, &[rows, max_kept + 1])
    }

    fn subscript(&mut self, value: Value) -> Result<Value> {
        ensure!(self.dtype(value).is_integer(), "indices must be integers, not {}", self.dtype(value));
        self.cast(value, DType::I64)
    }

    /// Applies `op`, which works on the last axis, to `axis`, and gives that `length` results.
    fn along(&mut self, op: Op, x: Value, axis: usize, length: usize, dtype: DType) -> Result<Value> {
        let last = self.shape(x).len().saturating_sub(1);
        let arranged = self.move_axis(x, axis, last)?;
        let shape = [&self.shape(arranged)[..last], &[length]].concat();
        let result = self.push(op, &[arranged], dtype, &shape)?;
        self.move_axis(result, last, axis)
    }
}
