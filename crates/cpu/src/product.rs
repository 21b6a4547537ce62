//! Matmuls and convolutions, a tile at a time, with the epilogue run while the tile is in the cache.

use crate::gemm::{Packed, ROW_UNIT, TILE_ROWS};
use crate::interpreter::{Routine, Tile, even_share, nth_run, runs};
use crate::memory::{Memory, Span};
use crate::operand::{Operand, with_scratch};
use anyhow::Result;
use bytemuck::cast_slice_mut;
use rayon::prelude::*;
use std::ops::Range;
use truexec_plan::{Precision, Product, Window};

/// With this many columns, a tile's sums are still in the cache when its epilogue runs.
const TILE_COLUMNS: usize = 128;
/// A sum of this many products of 8-bit integers is exact in `f32`.
const EXACT_DEPTH: usize = 1024;
/// Jobs for each thread, so that none waits long for the last.
const JOBS_PER_THREAD: usize = 6;
/// Fewer multiplications than this are not worth waking another thread for.
const LEAST_JOB: usize = 1 << 18;

/// All that packing `b` depends on. It leaves out the rows, so that engines for several shapes share it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Packing {
    precision: Precision,
    batches: usize,
    columns: usize,
    taps: usize,
    channels: usize,
    /// The offset, the batch stride and the row stride.
    strides: [usize; 3],
}

/// `b`, packed: for each batch and tile of columns, the parts of the sum.
pub struct Panels(Vec<Vec<Packed>>);

impl Packing {
    pub fn of(product: &Product) -> Self {
        let &Product { precision, domain: [batches, _, columns], channels, b, .. } = product;
        let strides = [b.offset, b.batch_stride, b.row_stride];
        Self { precision, batches, columns, taps: product.taps(), channels, strides }
    }

    fn depth(&self) -> usize {
        self.taps * self.channels
    }

    fn tile_columns(&self) -> usize {
        even_share(self.columns, TILE_COLUMNS, 32)
    }

    fn column_tiles(&self) -> usize {
        self.columns.div_ceil(self.tile_columns())
    }

    fn parts(&self) -> impl Iterator<Item = Range<usize>> {
        runs(0..self.depth(), if self.precision == Precision::Int8 { EXACT_DEPTH } else { self.depth() })
    }

    pub fn pack(&self, span: Span) -> Result<Panels> {
        let ([offset, batch_stride, row_stride], depth) = (self.strides, self.depth());
        let pack_tile = |tile: usize| {
            let columns = nth_run(self.columns, self.tile_columns(), tile % self.column_tiles());
            let start =
                offset + tile / self.column_tiles() * batch_stride + columns.start * self.taps * row_stride;
            with_scratch([columns.len() * depth, 0, 0], |[dense, ..]| {
                Operand { span, precision: self.precision }.read_rows(
                    start,
                    row_stride,
                    self.channels,
                    dense,
                );
                let pack = |part: Range<usize>| {
                    Packed::new(&dense[part.start..], [part.len(), columns.len()], [1, depth])
                };
                self.parts().map(pack).collect()
            })
        };
        (0..self.batches * self.column_tiles())
            .into_par_iter()
            .map(pack_tile)
            .collect::<Result<_>>()
            .map(Panels)
    }
}

pub fn run(product: &Product, panels: &Panels, epilogue: &Routine, memory: &Memory) -> Result<()> {
    let (packing, [batches, rows, columns]) = (Packing::of(product), product.domain);
    let (height, width) = (even_share(rows, TILE_ROWS, ROW_UNIT), packing.tile_columns());
    let (down, across, depth) = (rows.div_ceil(height), packing.column_tiles(), packing.depth());
    // A job gathers its rows once, so it takes as many columns as leaves every thread enough jobs.
    let wanted = (rayon::current_num_threads() * JOBS_PER_THREAD).div_ceil(batches * down);
    let tiles_per_job = across.div_ceil(wanted);
    let groups = across.div_ceil(tiles_per_job);
    let (in_place, zeros) = (rows_in_place(product, memory), vec![0.0; product.channels]);

    let job = |job: usize| {
        let (batch, rows) = (job / down / groups, nth_run(rows, height, job % down));
        let addresses = addresses(product, batch, rows.clone());
        let widened = if in_place.is_some() { 0 } else { rows.len() * depth };
        with_scratch([widened, height * width, height * width], |[widened, sums, part]| {
            let operand = Operand { span: memory[&product.a.buffer], precision: product.precision };
            for (run, address) in widened.chunks_exact_mut(product.channels).zip(&addresses) {
                match address {
                    Some(address) => operand.read(*address, run),
                    None => run.fill(0.0),
                }
            }
            let runs: Vec<_> = match in_place {
                Some(all) => {
                    addresses.iter().map(|at| at.map_or(&zeros[..], |at| &all[at..][..zeros.len()])).collect()
                }
                None => widened.chunks_exact(depth).collect(),
            };
            nth_run(across, tiles_per_job, job / down % groups).try_for_each(|tile| {
                let parts = &panels.0[batch * across + tile];
                let tile = Tile { batch, rows: rows.clone(), columns: nth_run(columns, width, tile) };
                let sums = &mut sums[..tile.rows.len() * tile.columns.len()];
                match product.precision {
                    Precision::Int8 => sum_integers(parts, widened, depth, part, cast_slice_mut(sums)),
                    _ => parts[0].multiply_runs(&runs, sums),
                }
                epilogue.run_on_sums(&tile, cast_slice_mut(sums), memory)
            })
        })
    };
    let least_jobs = LEAST_JOB.div_ceil(height * width * tiles_per_job * depth);
    (0..batches * groups * down)
        .into_par_iter()
        .with_min_len(least_jobs)
        .with_max_len(least_jobs)
        .try_for_each(job)
}

/// All of `a`, if it can be multiplied where it lies.
fn rows_in_place<'a>(product: &Product, memory: &Memory<'a>) -> Option<&'a [f32]> {
    let is_written = product.epilogue.stores().any(|(buffer, _)| buffer == product.a.buffer);
    let is_plain = product.precision == Precision::Fp32 && !is_written;
    is_plain.then(|| bytemuck::try_cast_slice(memory[&product.a.buffer].bytes()).ok())?
}

fn sum_integers(parts: &[Packed], left: &[f32], stride: usize, scratch: &mut [f32], sums: &mut [i32]) {
    let scratch = &mut scratch[..sums.len()];
    sums.fill(0);
    for (position, part) in parts.iter().enumerate() {
        part.multiply(&left[position * EXACT_DEPTH..], stride, scratch);
        sums.iter_mut().zip(&*scratch).for_each(|(sum, &addend)| *sum = sum.wrapping_add(addend as i32));
    }
}

/// For each of `rows` and each of its taps, the address of the channels there, or `None` in the padding.
fn addresses(product: &Product, batch: usize, rows: Range<usize>) -> Vec<Option<usize>> {
    let address =
        |pixel: usize| product.a.offset + batch * product.a.batch_stride + pixel * product.a.row_stride;
    let Some(window @ Window { input, taps, axes, .. }) = product.window else {
        return rows.map(|row| Some(address(row))).collect();
    };
    let mut addresses = Vec::with_capacity(rows.len() * product.taps());
    for row in rows {
        let (image, position) = output_pixel(&window, row);
        let descend = |outer: Option<usize>, axis: usize, tap: usize| {
            let padded = position[axis] * axes[axis].stride + tap * axes[axis].dilation;
            let inside = padded.checked_sub(axes[axis].padding[0]).filter(|&inside| inside < input[axis]);
            Some(outer? * input[axis] + inside?)
        };
        for plane in (0..taps[0]).map(|tap| descend(Some(image), 0, tap)) {
            for line in (0..taps[1]).map(|tap| descend(plane, 1, tap)) {
                addresses.extend((0..taps[2]).map(|tap| descend(line, 2, tap).map(address)));
            }
        }
    }
    addresses
}

/// The image that `row` belongs to, and its place in it.
fn output_pixel(window: &Window, row: usize) -> (usize, [usize; 3]) {
    let [depth, height, width] = window.output;
    (row / width / height / depth, [row / width / height % depth, row / width % height, row % width])
}
