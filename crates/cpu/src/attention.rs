//! Attention, with the scores of only a tile of queries in memory at a time.

use crate::convert::convert;
use crate::interpreter::{Routine, Tile, even_share, nth_run, reduce_run};
use crate::math::{exp, map_in_place};
use crate::memory::Memory;
use crate::microkernel::{Packed, ROW_UNIT, TILE_ROWS};
use crate::operand::{Operand, with_scratch};
use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;
use std::ops::Range;
use truexec_ir::Sequences;
use truexec_plan::{Attention, Domain, Heads, KvParts};
use truexec_tensor::DType;

/// The work on one head of one sample, or on a part of its keys.
struct Job {
    /// The batch of the scores, and their rows and columns.
    batch: usize,
    queries: Range<usize>,
    keys: Range<usize>,
    result_batch: usize,
    /// The row of the operands and of the result at which the queries begin.
    first_row: usize,
}

impl Job {
    fn all(attention: &Attention, live: Domain, memory: &Memory) -> Vec<Self> {
        let &Attention { batches, heads, kv_len, .. } = attention;
        let Some(packed) = attention.varlen else {
            let padded = |result_batch: usize| {
                let keys = nth_run(kv_len, attention.part_length(), result_batch / batches);
                Self {
                    batch: result_batch % batches,
                    queries: 0..live.rows,
                    keys,
                    result_batch,
                    first_row: 0,
                }
            };
            return (0..live.batches).map(padded).collect();
        };
        let of_batch = |batch: usize| {
            let entry = |column| memory[&packed.table].get(batch / heads * Sequences::COLUMNS + column);
            let [first_row, first, length] =
                [0, 1, 2].map(|column| i32::from_ne_bytes(entry(column)) as usize);
            let positions = first..first + length;
            Self {
                batch,
                queries: positions.clone(),
                keys: positions,
                result_batch: batch % heads,
                first_row,
            }
        };
        (0..batches).map(of_batch).filter(|job| !job.queries.is_empty()).collect()
    }

    /// The row at which a query or a key lies.
    fn row(&self, position: usize) -> usize {
        self.first_row + position - self.queries.start
    }
}

pub fn run(
    attention: &Attention,
    live: Domain,
    score: &Routine,
    epilogue: &Routine,
    memory: &Memory,
) -> Result<()> {
    let &Attention { precision, heads, q_len, qk_dim, v_dim, q, k, v, .. } = attention;
    Job::all(attention, live, memory).into_par_iter().try_for_each(|job| {
        let (Job { batch, result_batch, .. }, own_keys) = (&job, &job.keys);
        let (batch, result_batch, kv_len) = (*batch, *result_batch, own_keys.len());
        let height = even_share(job.queries.len(), TILE_ROWS, ROW_UNIT);
        let read = |Heads { matrix, head_stride }, group: usize, first: usize, width, target: &mut [f32]| {
            let head =
                matrix.offset + batch / heads * matrix.batch_stride + batch % heads / group * head_stride;
            let operand = Operand { span: memory[&matrix.buffer], precision };
            operand.read_rows(head + job.row(first) * matrix.row_stride, matrix.row_stride, width, target);
        };
        let (keys, values) = with_scratch([kv_len * qk_dim, kv_len * v_dim, 0], |[left, right, _]| {
            read(k, attention.kv_group, own_keys.start, qk_dim, left);
            read(v, attention.kv_group, own_keys.start, v_dim, right);
            let keys = Packed::new(left, [qk_dim, kv_len], [1, qk_dim])?;
            Ok((keys, Packed::new(right, [kv_len, v_dim], [v_dim, 1])?))
        })?;
        job.queries.clone().into_par_iter().step_by(height).try_for_each(|first| {
            let rows = first..job.queries.end.min(first + height);
            with_scratch(
                [qk_dim, kv_len, v_dim].map(|width| rows.len() * width),
                |[left, scores, accumulators]| {
                    read(q, 1, rows.start, qk_dim, left);
                    keys.multiply(left, qk_dim, scores);
                    let tile = Tile { batch, rows, columns: own_keys.clone() };
                    score.run_on_accumulators(&tile, cast_slice_mut(scores), memory)?;
                    let softmaxes = exponentiate(scores, kv_len, precision.operand_type());
                    if let Some(KvParts { log_means, .. }) = attention.kv_parts {
                        for (row, Softmax { max, sum }) in tile.rows.clone().zip(&softmaxes) {
                            let log_mean = max + (sum / kv_len as f32).ln();
                            memory[&log_means].set(result_batch * q_len + row, log_mean.to_ne_bytes());
                        }
                    }
                    values.multiply(scores, kv_len, accumulators);
                    for (row, Softmax { sum: row_sum, .. }) in
                        accumulators.chunks_exact_mut(v_dim).zip(softmaxes)
                    {
                        let is_masked = attention.zero_if_masked && (row_sum == 0.0 || row_sum.is_nan());
                        row.iter_mut().for_each(|sum| *sum = if is_masked { 0.0 } else { *sum / row_sum });
                    }
                    epilogue.run_on_accumulators(
                        &Tile {
                            batch: result_batch,
                            rows: job.row(first)..job.row(tile.rows.end),
                            columns: 0..v_dim,
                        },
                        cast_slice_mut(accumulators),
                        memory,
                    )
                },
            )
        })
    })
}

/// A row's statistics.
struct Softmax {
    max: f32,
    sum: f32,
}

/// Turns scores into weights of one at most, rounded to `dtype`.
fn exponentiate(scores: &mut [f32], kv_len: usize, dtype: DType) -> Vec<Softmax> {
    let mut rounded = vec![0f32; kv_len];
    let rounded = &mut cast_slice_mut(&mut rounded)[..kv_len * dtype.size()];
    let exponentiate_row = |row: &mut [f32]| {
        let max = reduce_run(row, |x, y| if x > y { x } else { y });
        let shift = if max == f32::NEG_INFINITY { 0.0 } else { max };
        map_in_place(
            row,
            #[inline(always)]
            |score| exp(score - shift),
        );
        let sum = reduce_run(row, |x, y| x + y);
        convert(DType::F32, cast_slice(row), dtype, rounded);
        convert(dtype, rounded, DType::F32, cast_slice_mut(row));
        Softmax { max, sum }
    };
    scores.chunks_exact_mut(kv_len).map(exponentiate_row).collect()
}
