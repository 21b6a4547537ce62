//! Attention, with the scores of only a tile of queries in memory at a time.

use crate::convert::convert;
use crate::gemm::{Packed, ROW_UNIT, TILE_ROWS};
use crate::interpreter::{Routine, Tile, even_share, nth_run, reduce_run};
use crate::math::exp;
use crate::memory::Memory;
use crate::operand::{Operand, with_scratch};
use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;
use truexec_plan::{Attention, Heads};
use truexec_tensor::DType;

pub fn run(attention: &Attention, score: &Routine, epilogue: &Routine, memory: &Memory) -> Result<()> {
    let &Attention { precision, domain: [batches, rows, columns], heads, length, channels, .. } = attention;
    let [queries, keys, values] = attention.operands;
    let height = even_share(rows, TILE_ROWS, ROW_UNIT);
    (0..batches).into_par_iter().try_for_each(|batch| {
        let read = |Heads { matrix, head_stride }, first_row: usize, width, target: &mut [f32]| {
            let head = matrix.offset + batch / heads * matrix.batch_stride + batch % heads * head_stride;
            let operand = Operand { span: memory[&matrix.buffer], precision };
            operand.read_rows(head + first_row * matrix.row_stride, matrix.row_stride, width, target);
        };
        let (keys, values) = with_scratch([length * channels, length * columns, 0], |[left, right, _]| {
            read(keys, 0, channels, left);
            read(values, 0, columns, right);
            let keys = Packed::new(left, [channels, length], [1, channels])?;
            Ok((keys, Packed::new(right, [length, columns], [columns, 1])?))
        })?;
        (0..rows.div_ceil(height)).into_par_iter().try_for_each(|tile| {
            let rows = nth_run(rows, height, tile);
            with_scratch(
                [channels, length, columns].map(|width| rows.len() * width),
                |[left, scores, sums]| {
                    read(queries, rows.start, channels, left);
                    keys.multiply(left, channels, scores);
                    let tile = Tile { batch, rows, columns: 0..length };
                    score.run_on_sums(&tile, cast_slice_mut(scores), memory)?;
                    let totals = exponentiate(scores, length, precision.operand_type());
                    values.multiply(scores, length, sums);
                    for (row, total) in sums.chunks_exact_mut(columns).zip(totals) {
                        let is_masked = attention.zero_if_masked && total.is_nan();
                        row.iter_mut().for_each(|sum| *sum = if is_masked { 0.0 } else { *sum / total });
                    }
                    epilogue.run_on_sums(&Tile { columns: 0..columns, ..tile }, cast_slice_mut(sums), memory)
                },
            )
        })
    })
}

/// Turns scores into weights of one at most, rounded to `dtype`, and returns each row's total.
fn exponentiate(scores: &mut [f32], length: usize, dtype: DType) -> Vec<f32> {
    let mut rounded = vec![0f32; length];
    let rounded = &mut cast_slice_mut(&mut rounded)[..length * dtype.size()];
    let exponentiate_row = |row: &mut [f32]| {
        let peak = reduce_run(row, |x, y| if x > y { x } else { y });
        row.iter_mut().for_each(|score| *score = exp(*score - peak));
        let total = reduce_run(row, |x, y| x + y);
        convert(DType::F32, cast_slice(row), dtype, rounded);
        convert(dtype, rounded, DType::F32, cast_slice_mut(row));
        total
    };
    scores.chunks_exact_mut(length).map(exponentiate_row).collect()
}
