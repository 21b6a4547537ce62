//! GEMVs: each column's weights are widened once, into the first-level cache, and meet every row there.

use crate::columns::Columns;
use crate::gemm_packed::MixedInputGemm;
use crate::interpreter::{Routine, Tile, nth_run};
use crate::memory::{Memory, PREFETCH_BYTES, Span};
use crate::operand::with_scratch;
use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;
use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};
use std::ops::Range;
use truexec_plan::{Action, BufferId, Gemv, Problem, Side};

/// The weights of one job: enough to be worth waking a thread for.
const JOB_WEIGHTS: usize = 1 << 16;
/// A thread reads this many distant columns side by side, since one stream keeps too few loads in flight.
const STREAMS: usize = 4;
/// A dot product loads both factors of each multiplication. With more rows, packed weights are worth putting into panels.
const MAX_DOTTED_ROWS: usize = 3;
/// Stands for the twins' accumulators of one job, which its epilogue loads.
const TWINS: BufferId = BufferId(usize::MAX);

/// A GEMV's programs.
pub struct Routines {
    prologue: Routine,
    epilogue: Routine,
}

impl Routines {
    pub fn of(gemv: &Gemv) -> Self {
        let ([_, row, column], mut epilogue) = (gemv.domain().variables(), gemv.epilogue.clone());
        let address = row * job_columns(gemv) as i64 + column.modulo(job_columns(gemv));
        let twins = epilogue.instructions.iter_mut().filter(|step| step.action == Action::Twin);
        twins.for_each(|step| step.action = Action::Load(TWINS, address.clone()));
        Self { prologue: Routine::prologue(&gemv.prologue), epilogue: Routine::epilogue(&epilogue) }
    }
}

fn job_columns(gemv: &Gemv) -> usize {
    (JOB_WEIGHTS / gemv.k).max(1).next_multiple_of(16)
}

pub fn run(gemv: &Gemv, routines: &Routines, memory: &Memory) -> Result<()> {
    let (&Gemv { m, n, k, .. }, width) = (gemv, job_columns(gemv));
    let mut activations = vec![0f32; m * k];
    let all = Tile { batch: 0, rows: 0..m, columns: 0..k };
    routines.prologue.run_on_accumulators(&all, cast_slice_mut(&mut activations), memory)?;
    if gemv.packed.is_some() && gemv.twin.is_none() && m > MAX_DOTTED_ROWS {
        let weights = Columns::new(gemv.precision.operand_type(), gemv.weights, gemv.packed, memory);
        let gemm = MixedInputGemm { activations: &activations, weights, n, k, rounds_to_tf32: false };
        return gemm.run(&routines.epilogue, memory);
    }
    (0..n.div_ceil(width)).into_par_iter().try_for_each(|job| {
        let tile = Tile { columns: nth_run(n, width, job), ..all.clone() };
        with_scratch([STREAMS * k, 2 * k, 2 * m * width], |[widened, spare, sums]| {
            let (own, twins) = sums.split_at_mut(m * width);
            let targets = [(&mut *own, tile.columns.len()), (&mut *twins, width)];
            for (side, (Side { weights, packed }, (accumulators, stride))) in
                gemv.sides().zip(targets).enumerate()
            {
                let weights = Columns::new(gemv.precision.operand_type(), weights, packed, memory);
                let (columns, activations) = (tile.columns.clone(), &activations);
                Products { gemv, side, weights, columns, activations, widened, spare, accumulators, stride }
                    .dispatch();
            }
            let mut memory = memory.clone();
            memory.insert(TWINS, Span::readable(cast_slice(twins)));
            routines.epilogue.run_on_accumulators(
                &tile,
                cast_slice_mut(&mut own[..m * tile.columns.len()]),
                &memory,
            )
        })
    })
}

/// All rows times some columns.
struct Products<'a> {
    gemv: &'a Gemv,
    side: usize,
    weights: Columns<'a>,
    columns: Range<usize>,
    activations: &'a [f32],
    widened: &'a mut [f32],
    spare: &'a mut [f32],
    accumulators: &'a mut [f32],
    /// From one row of those to the next.
    stride: usize,
}

impl SimdOp for Products<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (count, k) = (self.columns.len(), self.gemv.k);
        let turns = count.div_ceil(STREAMS);
        // Packed columns are so short that they are better read as one stream.
        let (step, apart) = if self.gemv.packed.is_some() { (STREAMS, 1) } else { (1, turns) };
        for first in (0..turns).map(|turn| turn * step) {
            let positions: [_; STREAMS] =
                std::array::from_fn(|stream| (first + stream * apart).min(count - 1));
            let mut weights = [&[][..]; STREAMS];
            for (stream, widened) in self.widened.chunks_exact_mut(k).enumerate() {
                let row = self.gemv.weight_row(self.columns.start + positions[stream], self.side);
                weights[stream] = self.weights.get(isa, row, widened, self.spare);
            }
            for (row, activations) in self.activations.chunks_exact(k).enumerate() {
                for (position, sum) in positions.into_iter().zip(dots(isa, activations, weights)) {
                    self.accumulators[row * self.stride + position] = sum;
                }
            }
        }
    }
}

/// The dot products of `left` with runs of its length.
#[inline(always)]
pub fn dots<I: Isa, const N: usize>(isa: I, left: &[f32], rights: [&[f32]; N]) -> [f32; N] {
    let ops = isa.f32();
    let (lanes, mut sums, mut totals) = (ops.len(), [ops.zero(); N], [0.0; N]);
    for (step, vector) in left.chunks_exact(lanes).enumerate() {
        for (sum, right) in sums.iter_mut().zip(rights) {
            ops.prefetch(right.as_ptr().wrapping_add(step * lanes).wrapping_byte_add(PREFETCH_BYTES));
            *sum = ops.mul_add(ops.load(vector), ops.load(&right[step * lanes..][..lanes]), *sum);
        }
    }
    let done = left.len() / lanes * lanes;
    for ((total, sum), right) in totals.iter_mut().zip(sums).zip(rights) {
        *total = ops.sum(sum) + left[done..].iter().zip(&right[done..]).map(|(x, y)| x * y).sum::<f32>();
    }
    totals
}
