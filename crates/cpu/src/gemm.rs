//! Matmuls and convolutions, a tile at a time, with the epilogue run while the tile is in the cache.

use crate::im2col::for_each_pixel;
use crate::interpreter::{EvenRuns, Routine, Tile};
use crate::memory::Memory;
use crate::microkernel::{Packed, ROW_UNIT, TILE_ROWS};
use crate::operand::{Operand, with_scratch};
use crate::panels::{EXACT_K, Panels};
use crate::winograd;
use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;
use truexec_plan::{Domain, Gemm, Precision};

/// Jobs for each thread, so that none waits long for the last.
const JOBS_PER_THREAD: usize = 6;
/// Fewer multiplications than this are not worth waking another thread for.
const MIN_JOB: usize = 1 << 18;

pub fn run(gemm: &Gemm, live: Domain, panels: &Panels, epilogue: &Routine, memory: &Memory) -> Result<()> {
    if let Some(window) = gemm.window.filter(|_| winograd::suits(gemm)) {
        return winograd::run(gemm, live, &window, panels, epilogue, memory);
    }
    let (batches, rows, k) = (live.batches, live.rows, gemm.k());
    let (width, across) = (panels.widest(), panels.of_batch(0).len());
    let row_tiles = EvenRuns::new(rows, TILE_ROWS, ROW_UNIT, batches * across);
    let (height, down) = (row_tiles.longest(), row_tiles.parts);
    // A job gathers its rows once, so it takes as many columns as leaves every thread enough jobs.
    let wanted = (rayon::current_num_threads() * JOBS_PER_THREAD).div_ceil(batches * down);
    let tiles_per_job = across.div_ceil(wanted);
    let groups = across.div_ceil(tiles_per_job);
    let (span, zeros, window) = (memory[&gemm.a.buffer], vec![0.0; gemm.channels], gemm.window.as_ref());
    let is_in_place = gemm.precision == Precision::Fp32 && span.is_aligned_for::<f32>();
    let in_place = |address: usize| cast_slice(span.part(4 * address, 4 * gemm.channels).bytes());

    let job = |job: usize| {
        let (batch, rows) = (job / down / groups, row_tiles.nth(job % down));
        let first = gemm.a.offset + batch * gemm.a.batch_stride;
        let (taps, address) = (gemm.taps(), |pixel: usize| first + pixel * gemm.a.row_stride);
        let widened = if is_in_place { 0 } else { rows.len() * k };
        with_scratch([widened, height * width, height * width], |[widened, accumulators, part]| {
            let mut runs = Vec::with_capacity(rows.len() * taps);
            if is_in_place {
                for_each_pixel(window, rows.clone(), |pixel| {
                    runs.push(pixel.map(address).map_or(&zeros[..], in_place))
                });
            } else {
                let (operand, mut targets) =
                    (Operand { span, precision: gemm.precision }, widened.chunks_exact_mut(gemm.channels));
                for_each_pixel(window, rows.clone(), |pixel| {
                    match (pixel, targets.next().unwrap_or_default()) {
                        (Some(pixel), run) => operand.read(address(pixel), run),
                        (None, run) => run.fill(0.0),
                    }
                });
                runs.extend(widened.chunks_exact(k));
            }
            let mut tiles =
                panels.of_batch(batch).skip(job / down % groups * tiles_per_job).take(tiles_per_job);
            tiles.try_for_each(|(columns, parts)| {
                let tile = Tile { batch, rows: rows.clone(), columns };
                let accumulators = &mut accumulators[..tile.rows.len() * tile.columns.len()];
                match gemm.precision {
                    Precision::Int8 => sum_integers(parts, widened, k, part, cast_slice_mut(accumulators)),
                    _ => parts[0].multiply_runs(&runs, accumulators),
                }
                epilogue.run_on_accumulators(&tile, cast_slice_mut(accumulators), memory)
            })
        })
    };
    let min_jobs = MIN_JOB.div_ceil(height * width * tiles_per_job * k);
    (0..batches * groups * down)
        .into_par_iter()
        .with_min_len(min_jobs)
        .with_max_len(min_jobs)
        .try_for_each(job)
}

fn sum_integers(
    parts: &[Packed],
    left: &[f32],
    stride: usize,
    scratch: &mut [f32],
    accumulators: &mut [i32],
) {
    let scratch = &mut scratch[..accumulators.len()];
    accumulators.fill(0);
    for (position, part) in parts.iter().enumerate() {
        part.multiply(&left[position * EXACT_K..], stride, scratch);
        accumulators
            .iter_mut()
            .zip(&*scratch)
            .for_each(|(sum, &addend)| *sum = sum.wrapping_add(addend as i32));
    }
}
