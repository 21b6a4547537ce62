//! Attention for the few queries of a decoder's step. It reads only the keys that the masks leave, where they lie.

use crate::gemv::dots;
use crate::interpreter::{Routine, Tile, reduce_run};
use crate::math::{exp, map_in_place};
use crate::memory::Memory;
use crate::operand::{Operand, with_scratch};
use anyhow::Result;
use bytemuck::cast_slice_mut;
use rayon::prelude::*;
use rten_simd::{Isa, SimdOp};
use std::ops::Range;
use truexec_ir::KeyRanges;
use truexec_plan::{Attention, Heads};

/// An attention's programs.
pub struct Routines {
    key_ranges: Option<Routine>,
    score: Routine,
    epilogue: Routine,
}

impl Routines {
    pub fn of(attention: &Attention) -> Self {
        Self {
            key_ranges: attention.has_key_ranges().then(|| Routine::score(&attention.key_ranges)),
            score: Routine::score(&attention.score),
            epilogue: Routine::epilogue(&attention.epilogue),
        }
    }
}

pub fn run(attention: &Attention, routines: &Routines, memory: &Memory) -> Result<()> {
    let &Attention { batches, q_len, kv_len, qk_dim, v_dim, .. } = attention;
    (0..batches * q_len).into_par_iter().try_for_each(|query| {
        let (batch, row) = (query / q_len, query % q_len);
        let tile = |columns: Range<usize>| Tile { batch, rows: row..row + 1, columns };
        let rows_of = |heads, group| Rows::new(attention, memory, heads, batch, group);
        let mut bounds = [0, kv_len as i32, 0, 0];
        if let Some(ranges) = &routines.key_ranges {
            ranges.run_on_accumulators(&tile(0..KeyRanges::BOUNDS), cast_slice_mut(&mut bounds), memory)?;
        }
        let keys = bounds[0] as usize..bounds[1] as usize;
        with_scratch([qk_dim + v_dim, keys.len(), qk_dim.max(v_dim)], |[vectors, scores, widened]| {
            let (query, result) = vectors.split_at_mut(qk_dim);
            let query = rows_of(attention.q, 1).row(row, query);
            let rows = rows_of(attention.k, attention.kv_group);
            Dots { rows, first: keys.start, query, scores, widened: &mut widened[..qk_dim] }.dispatch();
            routines.score.run_on_accumulators(&tile(keys.clone()), cast_slice_mut(scores), memory)?;

            let max = reduce_run(scores, |x, y| if x > y { x } else { y });
            let shift = if max == f32::NEG_INFINITY { 0.0 } else { max };
            map_in_place(
                scores,
                #[inline(always)]
                |score| exp(score - shift),
            );
            let (sum, rows) = (reduce_run(scores, |x, y| x + y), rows_of(attention.v, attention.kv_group));
            Mix { rows, first: keys.start, weights: scores, result, widened: &mut widened[..v_dim] }
                .dispatch();
            let is_masked = attention.zero_if_masked && (sum == 0.0 || sum.is_nan());
            result.iter_mut().for_each(|value| *value = if is_masked { 0.0 } else { *value / sum });
            routines.epilogue.run_on_accumulators(&tile(0..v_dim), cast_slice_mut(result), memory)
        })
    })
}

/// The queries, keys or values of one head.
#[derive(Clone, Copy)]
struct Rows<'a> {
    operand: Operand<'a>,
    start: usize,
    stride: usize,
}

impl<'a> Rows<'a> {
    fn new(attention: &Attention, memory: &Memory<'a>, heads: Heads, batch: usize, group: usize) -> Self {
        let (Heads { matrix, head_stride }, sample) = (heads, batch / attention.heads);
        Self {
            operand: Operand { span: memory[&matrix.buffer], precision: attention.precision },
            start: matrix.offset
                + sample * matrix.batch_stride
                + batch % attention.heads / group * head_stride,
            stride: matrix.row_stride,
        }
    }

    #[inline(always)]
    fn row(self, row: usize, widened: &mut [f32]) -> &[f32] {
        self.operand.read(self.start + row * self.stride, widened);
        widened
    }
}

/// A query times the keys from `first` on.
struct Dots<'a> {
    rows: Rows<'a>,
    first: usize,
    query: &'a [f32],
    scores: &'a mut [f32],
    widened: &'a mut [f32],
}

impl SimdOp for Dots<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        for (key, score) in (self.first..).zip(self.scores) {
            [*score] = dots(isa, self.query, [self.rows.row(key, self.widened)]);
        }
    }
}

/// The weighted sum of the values from `first` on.
struct Mix<'a> {
    rows: Rows<'a>,
    first: usize,
    weights: &'a [f32],
    result: &'a mut [f32],
    widened: &'a mut [f32],
}

impl SimdOp for Mix<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, _: I) {
        self.result.fill(0.0);
        // What a cache holds beyond its length must not count, even if it is NaN.
        for (key, &weight) in (self.first..).zip(self.weights).filter(|(_, weight)| **weight != 0.0) {
            let values = self.rows.row(key, self.widened);
            self.result.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
        }
    }
}
