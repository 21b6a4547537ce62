//! The few small tensors that say which token of the padded batch each packed one is.

use super::axes::Grid;
use crate::rewrite::dense::{Rows, count_up};
use anyhow::Result;
use truexec_ir::ScalarOp::{Add, And, Div, Less, LessEqual, Max, Min, Mul, Select, Sub};
use truexec_ir::{Builder, Index, LiveAxis, ReduceOp, Sequences, Value};
use truexec_tensor::DType;

/// Values of the new graph. All but `extent` are `I32`.
pub struct Tokens {
    pub grid: Grid,
    /// The batch and the sequence of the request.
    pub rows: Rows,
    /// The size of the packed axis, and how much of it is live.
    pub bound: usize,
    pub extent: Value,
    runs: Runs,
    /// For each packed token. They are within the grid for one that is not live too.
    pub sample: Value,
    pub position: Value,
}

/// For each sample, the one run of positions that is kept, and where it starts among the packed tokens.
#[derive(Clone, Copy)]
struct Runs {
    start: Value,
    first: Value,
    length: Value,
}

impl Tokens {
    /// Every token of the request.
    pub fn all(builder: &mut Builder, rows: Rows, bound: usize) -> Result<Self> {
        let grid = Grid { samples: rows.bounds[0], length: rows.bounds[1] };
        let samples = count_up(builder, grid.samples)?;
        let runs = Runs {
            start: builder.map(Mul, &[samples, rows.sizes[1]])?,
            first: builder.full(DType::I32, &[grid.samples], 0)?,
            length: live_lengths(builder, &rows)?,
        };
        let (extent, digits) = (rows.extent(builder)?, rows.digits(builder, bound)?);
        Ok(Self { grid, rows, bound, extent, runs, sample: digits[0], position: digits[1] })
    }

    /// Each sample's tokens up to the last that `mask` leaves; with `skips_left`, only from the first.
    ///
    /// Masked tokens in between are computed, and so is a sample that is masked throughout: a finite mask gives that
    /// one a softmax over all its keys.
    pub fn unmasked(
        builder: &mut Builder,
        rows: Rows,
        bound: usize,
        mask: Value,
        skips_left: bool,
    ) -> Result<Self> {
        let grid = Grid { samples: rows.bounds[0], length: rows.bounds[1] };
        let (zero, positions) = (builder.scalar(DType::I32, 0), count_up(builder, grid.length)?);
        let mut is_kept = builder.cast(mask, DType::Bool)?;
        for (coordinate, &size) in rows.coordinates(builder)?.into_iter().zip(&rows.sizes) {
            let is_live = builder.map(Less, &[coordinate, size])?;
            is_kept = builder.map(And, &[is_kept, is_live])?;
        }
        let extreme = |builder: &mut Builder, op, kept: Value, other: Value| {
            let chosen = builder.map(Select, &[is_kept, kept, other])?;
            builder.reduce(op, chosen, &[1], false)
        };
        let ends = builder.map_scalar(Add, positions, 1)?;
        let end = extreme(builder, ReduceOp::Max, ends, zero)?;
        let has_tokens = builder.map(Less, &[zero, end])?;
        let whole = live_lengths(builder, &rows)?;
        let end = builder.map(Select, &[has_tokens, end, whole])?;
        let mut first = builder.full(DType::I32, &[grid.samples], 0)?;
        if skips_left {
            let aligned = builder.map_scalar(Div, positions, Sequences::ALIGNMENT as i64)?;
            let aligned = builder.map_scalar(Mul, aligned, Sequences::ALIGNMENT as i64)?;
            let earliest = extreme(builder, ReduceOp::Min, aligned, rows.sizes[1])?;
            first = builder.map(Select, &[has_tokens, earliest, zero])?;
        }
        let length = builder.map(Sub, &[end, first])?;
        let stop = builder.scan(ReduceOp::Sum, length, 0)?;
        let runs = Runs { start: builder.map(Sub, &[stop, length])?, first, length };
        let count = builder.view(stop, &[], vec![(grid.samples as i64 - 1).into()])?;
        let extent = builder.cast(count, DType::I64)?;

        // A token's sample is the number of samples that stop at it or before.
        let tokens = count_up(builder, bound)?;
        let column = builder.reshape(tokens, &[bound, 1])?;
        let is_past = builder.map(LessEqual, &[stop, column])?;
        let is_past = builder.cast(is_past, DType::I32)?;
        let sample = builder.reduce(ReduceOp::Sum, is_past, &[1], false)?;
        let sample = builder.map_scalar(Min, sample, grid.samples as i64 - 1)?;
        let origin = builder.map(Sub, &[runs.start, first])?;
        let origin = builder.take(origin, 0, sample)?;
        let position = builder.map(Sub, &[tokens, origin])?;
        let position = builder.map_scalar(Min, position, grid.length as i64 - 1)?;
        let position = builder.map_scalar(Max, position, 0)?;
        Ok(Self { grid, rows, bound, extent, runs, sample, position })
    }

    pub fn live(&self) -> LiveAxis {
        LiveAxis { axis: 0, extent: self.extent }
    }

    pub fn sequences(&self, builder: &mut Builder) -> Result<Sequences> {
        let Runs { start, first, length } = self.runs;
        let columns = [start, first, length, builder.full(DType::I32, &[self.grid.samples], 0)?];
        let columns = columns.map(|column| builder.reshape(column, &[self.grid.samples, 1]));
        let columns = columns.into_iter().collect::<Result<Vec<_>>>()?;
        Ok(Sequences { table: builder.concat(&columns, 1)? })
    }

    /// Where the tokens at `position` of `sample` lie. Without those two, all tokens of the grid.
    pub fn locate(&self, builder: &mut Builder, at: Option<[Value; 2]>) -> Result<Located> {
        let Runs { start, first, length } = self.runs;
        let position =
            at.map_or_else(|| count_up(builder, self.grid.length), |[_, position]| Ok(position))?;
        let [start, first, length] = [start, first, length].map(|of_samples| match at {
            Some([sample, _]) => builder.take(of_samples, 0, sample),
            None => builder.reshape(of_samples, &[self.grid.samples, 1]),
        });
        let (within, zero) = (builder.map(Sub, &[position, first?])?, builder.scalar(DType::I32, 0));
        let sides = [builder.map(LessEqual, &[zero, within])?, builder.map(Less, &[within, length?])?];
        let (is_packed, token) = (builder.map(And, &sides)?, builder.map(Add, &[start?, within])?);
        Ok(Located { is_packed, token: builder.map(Select, &[is_packed, token, zero])? })
    }
}

/// Tokens of the padded batch.
#[derive(Clone, Copy)]
pub struct Located {
    pub is_packed: Value,
    /// The place of each on the packed axis, or zero.
    pub token: Value,
}

impl Located {
    /// A tensor of `shape` that reads `packed` at `within` for the tokens at `at`, and is zero for those left out.
    pub fn read(
        self,
        builder: &mut Builder,
        packed: Value,
        shape: &[usize],
        at: &[Index],
        within: &[Index],
    ) -> Result<Value> {
        let [is_packed, token] =
            [self.is_packed, self.token].map(|value| builder.view(value, shape, at.to_vec()));
        let bound = builder.shape(packed)[0];
        let coordinates = [&[Index::var(shape.len(), bound)], within].concat();
        let picked = builder.gather(packed, shape, coordinates, &[(token?, bound)])?;
        let zero = builder.scalar(builder.dtype(packed), 0);
        builder.map(Select, &[is_packed?, picked, zero])
    }
}

/// The request's length for each of its samples, and zero for the rest of the batch.
fn live_lengths(builder: &mut Builder, rows: &Rows) -> Result<Value> {
    let (samples, zero) = (count_up(builder, rows.bounds[0])?, builder.scalar(DType::I32, 0));
    let is_live = builder.map(Less, &[samples, rows.sizes[0]])?;
    builder.map(Select, &[is_live, rows.sizes[1], zero])
}
