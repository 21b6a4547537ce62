//! The `f32` GEMM microkernel that serves every precision.
//!
//! A row of the left side is a list of runs that may lie anywhere, so a convolution reads its image in
//! place. A library's GEMM wants each row in one piece, which copies the image once for every tap.

use crate::memory::Block;
use anyhow::Result;
use bytemuck::cast_slice;
use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

/// The rows whose accumulators are in registers together.
pub const ROW_UNIT: usize = 6;
/// The rows that are multiplied by a panel while it is in the cache.
pub const TILE_ROWS: usize = 11 * ROW_UNIT;
/// The most columns that a panel has on any processor.
const WIDEST: usize = 32;
const UNROLLED: usize = 4;

/// A packed B: panels of columns, each with K rows.
pub struct Packed<Bytes = Block> {
    panels: Bytes,
    k: usize,
    columns: usize,
}

/// The columns of a panel: two vectors, or four where they are short and registers are many.
#[inline(always)]
fn panel_width(lanes: usize) -> usize {
    (2 * lanes).max(16)
}

/// The same on this processor.
pub fn panel_columns() -> usize {
    panel_width(Lanes.dispatch())
}

struct Lanes;

impl SimdOp for Lanes {
    type Output = usize;

    fn eval<I: Isa>(self, isa: I) -> usize {
        isa.f32().len()
    }
}

impl Packed {
    /// Packs a matrix of `shape`: the elements that are summed, and the columns.
    pub fn new(elements: &[f32], [k, columns]: [usize; 2], strides: [usize; 2]) -> Result<Self> {
        let width = panel_columns();
        let count = columns.next_multiple_of(width) * k;
        let mut panels = Block::zeroed(count * size_of::<f32>())?;
        for (panel, first) in panels.first(count).chunks_exact_mut(width * k).zip((0..columns).step_by(width))
        {
            for (k, row) in panel.chunks_exact_mut(width).enumerate() {
                for (cell, column) in row.iter_mut().zip(first..columns) {
                    *cell = elements[k * strides[0] + column * strides[1]];
                }
            }
        }
        Ok(Self { panels, k, columns })
    }
}

impl<'a> Packed<&'a [u8]> {
    /// Panels that the caller has filled.
    pub fn over(panels: &'a [f32], k: usize, columns: usize) -> Self {
        Self { panels: cast_slice(panels), k, columns }
    }
}

impl<Bytes: AsRef<[u8]>> Packed<Bytes> {
    /// Fills the dense `target` with the product of `rows`, which are `stride` apart, and this matrix.
    pub fn multiply(&self, rows: &[f32], stride: usize, target: &mut [f32]) {
        let runs: Vec<_> =
            (0..target.len() / self.columns).map(|row| &rows[row * stride..][..self.k]).collect();
        self.multiply_runs(&runs, target);
    }

    /// The same for rows that each come as an equal number of equally long runs.
    pub fn multiply_runs(&self, runs: &[&[f32]], target: &mut [f32]) {
        let right = Packed { panels: self.panels.as_ref(), k: self.k, columns: self.columns };
        Multiplication { right, runs, target }.dispatch();
    }
}

struct Multiplication<'a> {
    right: Packed<&'a [u8]>,
    runs: &'a [&'a [f32]],
    target: &'a mut [f32],
}

/// A few rows and one panel.
struct Patch<'a> {
    runs: &'a [&'a [f32]],
    panel: &'a [f32],
    /// Memory that is fetched into the cache meanwhile, and the elements by which that goes on at each step.
    ahead: (*const f32, usize),
    /// Starts at the patch's first sum.
    target: &'a mut [f32],
    row_stride: usize,
    columns: usize,
}

impl SimdOp for Multiplication<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (Packed { panels, k, columns }, lanes) = (self.right, isa.f32().len());
        let (width, rows) = (panel_width(lanes), self.target.len() / columns);
        let (runs_per_row, groups) = (self.runs.len() / rows, rows.div_ceil(ROW_UNIT));
        for (position, panel) in cast_slice::<_, f32>(panels).chunks_exact(width * k).enumerate() {
            for (group, runs) in self.runs.chunks(ROW_UNIT * runs_per_row).enumerate() {
                // Weights come from main memory, so each group fetches its share of the next panel.
                let ahead = panel.as_ptr().wrapping_add(panel.len() + panel.len() / groups * group);
                let patch = Patch {
                    runs,
                    panel,
                    ahead: (ahead, (UNROLLED * width).div_ceil(groups)),
                    target: &mut self.target[group * ROW_UNIT * columns + position * width..],
                    row_stride: columns,
                    columns: width.min(columns - position * width),
                };
                macro_rules! for_rows {
                    ($($rows:literal)*) => {
                        match (rows - group * ROW_UNIT).min(ROW_UNIT) {
                            $($rows if patch.columns <= lanes => patch.sum::<I, $rows, 1>(isa),
                            $rows if width == 2 * lanes => patch.sum::<I, $rows, 2>(isa),
                            $rows => patch.sum::<I, $rows, 4>(isa),)*
                            _ => unreachable!("a group has one to six rows"),
                        }
                    };
                }
                for_rows!(1 2 3 4 5 6);
            }
        }
    }
}

impl Patch<'_> {
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "with plain indices the accumulators stay in registers")]
    fn sum<I: Isa, const ROWS: usize, const VECTORS: usize>(self, isa: I) {
        let (ops, (mut ahead, advance)) = (isa.f32(), self.ahead);
        let (lanes, length, runs_per_row) = (ops.len(), self.runs[0].len(), self.runs.len() / ROWS);
        let (width, mut accumulators) = (panel_width(lanes), [[ops.zero(); VECTORS]; ROWS]);
        for (run, weights) in self.panel.chunks_exact(length * width).enumerate() {
            let mut starts = [std::ptr::null(); ROWS];
            for row in 0..ROWS {
                starts[row] = self.runs[row * runs_per_row + run][..length].as_ptr();
            }
            macro_rules! step {
                ($k:expr) => {
                    let mut right = [ops.zero(); VECTORS];
                    for vector in 0..VECTORS {
                        let at = $k * width + vector * lanes;
                        // SAFETY: `k` is below `length`, and `weights` has that many rows, of `VECTORS` at least.
                        right[vector] = unsafe { ops.load_ptr(weights.as_ptr().add(at)) };
                    }
                    for row in 0..ROWS {
                        // SAFETY: `k` is below `length`, which each run was cut to.
                        let left = ops.splat(unsafe { *starts[row].add($k) });
                        for vector in 0..VECTORS {
                            accumulators[row][vector] =
                                ops.mul_add(left, right[vector], accumulators[row][vector]);
                        }
                    }
                };
            }
            for block in 0..length / UNROLLED {
                ops.prefetch(ahead);
                ahead = ahead.wrapping_add(advance);
                step!(UNROLLED * block);
                step!(UNROLLED * block + 1);
                step!(UNROLLED * block + 2);
                step!(UNROLLED * block + 3);
            }
            for k in length / UNROLLED * UNROLLED..length {
                step!(k);
            }
        }
        let mut cells = [0.0; WIDEST];
        for row in 0..ROWS {
            let target = &mut self.target[row * self.row_stride..][..self.columns];
            let is_whole = self.columns == VECTORS * lanes;
            for vector in 0..VECTORS {
                ops.store(
                    accumulators[row][vector],
                    &mut (if is_whole { &mut *target } else { &mut cells })[vector * lanes..],
                );
            }
            if !is_whole {
                target.copy_from_slice(&cells[..self.columns]);
            }
        }
    }
}
