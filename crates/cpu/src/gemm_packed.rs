//! The mixed-input GEMM: a job unpacks a few columns into panels that stay in its cache, and takes its rows past them.

use crate::columns::Columns;
use crate::interpreter::{EvenRuns, Routine, Tile, nth_run, runs};
use crate::memory::{Block, Memory};
use crate::microkernel::{Packed, ROW_UNIT, TILE_ROWS, panel_columns};
use crate::operand::{Operand, round_to_tf32, with_scratch};
use anyhow::Result;
use bytemuck::cast_slice_mut;
use rayon::prelude::*;
use rten_simd::{Isa, SimdOp};
use std::ops::Range;
use truexec_plan::{Gemm, Precision};

const JOB_COLUMNS: usize = 64;
/// A job with this many rows spends next to nothing on unpacking, and its rows fit the last-level cache.
const JOB_ROWS: usize = 8 * TILE_ROWS;

pub fn run(gemm: &Gemm, live_rows: usize, epilogue: &Routine, memory: &Memory) -> Result<()> {
    let &Gemm { precision, n, channels: k, a, b, packed, .. } = gemm;
    let operand = Operand { span: memory[&a.buffer], precision };
    let mut widened = Block::zeroed(live_rows * k * size_of::<f32>())?;
    let activations = widened.first::<f32>(live_rows * k);
    activations.par_chunks_mut(TILE_ROWS * k).enumerate().for_each(|(tile, rows)| {
        operand.read_rows(a.offset + tile * TILE_ROWS * a.row_stride, a.row_stride, k, rows)
    });
    let weights = Columns::new(precision.operand_type(), b, packed, memory);
    MixedInputGemm { activations, weights, n, k, rounds_to_tf32: precision == Precision::Tf32 }
        .run(epilogue, memory)
}

/// Dense rows of `k` activations, times `n` columns of packed weights.
pub struct MixedInputGemm<'a> {
    pub activations: &'a [f32],
    pub weights: Columns<'a>,
    pub n: usize,
    pub k: usize,
    pub rounds_to_tf32: bool,
}

impl MixedInputGemm<'_> {
    pub fn run(&self, epilogue: &Routine, memory: &Memory) -> Result<()> {
        let &Self { activations, ref weights, n, k, rounds_to_tf32 } = self;
        let (across, width) = (n.div_ceil(JOB_COLUMNS), panel_columns());
        let shares = EvenRuns::new(activations.len() / k, JOB_ROWS, ROW_UNIT, across);
        (0..shares.parts * across).into_par_iter().try_for_each(|job| {
            let columns = nth_run(n, JOB_COLUMNS, job % across);
            let lengths = [columns.len().next_multiple_of(width) * k, width * k, TILE_ROWS * JOB_COLUMNS];
            with_scratch(lengths, |[panels, spare, accumulators]| {
                for (columns, panel) in runs(columns.clone(), width).zip(panels.chunks_exact_mut(width * k)) {
                    Unpacking { weights, columns, panel, spare }.dispatch();
                }
                if rounds_to_tf32 {
                    round_to_tf32(panels);
                }
                let panels = Packed::over(panels, k, columns.len());
                runs(shares.nth(job / across), TILE_ROWS).try_for_each(|rows| {
                    let accumulators = &mut accumulators[..rows.len() * columns.len()];
                    panels.multiply(&activations[rows.start * k..], k, accumulators);
                    let tile = Tile { batch: 0, rows, columns: columns.clone() };
                    epilogue.run_on_accumulators(&tile, cast_slice_mut(accumulators), memory)
                })
            })
        })
    }
}

struct Unpacking<'a> {
    weights: &'a Columns<'a>,
    columns: Range<usize>,
    panel: &'a mut [f32],
    spare: &'a mut [f32],
}

impl SimdOp for Unpacking<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        self.weights.unpack_panel(isa, self.columns, self.panel, self.spare);
    }
}
