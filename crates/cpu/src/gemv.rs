//! GEMVs: each column's weights are widened once, into the first-level cache, and meet every row there.

use crate::convert::convert;
use crate::interpreter::{Routine, Tile, nth_run};
use crate::memory::{Memory, Span};
use crate::operand::with_scratch;
use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;
use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};
use std::ops::Range;
use truexec_plan::{Action, BufferId, Gemv, Matrix, Packed, Problem, Side};
use truexec_tensor::DType;

/// The weights of one job: enough to be worth waking a thread for.
const JOB_WEIGHTS: usize = 1 << 16;
/// A thread reads this many distant columns side by side, since one stream keeps too few loads in flight.
const STREAMS: usize = 4;
/// In floats. The processor's own prefetcher stops at the end of each page.
const PREFETCH_DISTANCE: usize = 512;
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
    (0..n.div_ceil(width)).into_par_iter().try_for_each(|job| {
        let tile = Tile { columns: nth_run(n, width, job), ..all.clone() };
        with_scratch([STREAMS * k, k, 2 * m * width], |[widened, spare, sums]| {
            let (own, twins) = sums.split_at_mut(m * width);
            let targets = [(&mut *own, tile.columns.len()), (&mut *twins, width)];
            for (side, (weights, (accumulators, stride))) in gemv.sides().zip(targets).enumerate() {
                let (source, columns) = (Source::new(gemv, side, weights, memory), tile.columns.clone());
                Products { source, columns, activations: &activations, widened, spare, accumulators, stride }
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

/// The weights of one side of a GEMV, where they lie.
struct Source<'a> {
    gemv: &'a Gemv,
    side: usize,
    dtype: DType,
    matrix: Matrix,
    weights: Span<'a>,
    scales: Option<Span<'a>>,
    zeros: Option<Span<'a>>,
}

impl<'a> Source<'a> {
    fn new(gemv: &'a Gemv, side: usize, Side { weights: matrix, packed }: Side, memory: &Memory<'a>) -> Self {
        Self {
            gemv,
            side,
            dtype: gemv.precision.operand_type(),
            matrix,
            weights: memory[&matrix.buffer],
            scales: packed.map(|packed| memory[&packed.scales]),
            zeros: packed.and_then(|packed| packed.zeros).map(|zeros| memory[&zeros]),
        }
    }

    /// The weights of `column`, in place or in `widened`.
    #[inline(always)]
    fn column<'b>(&self, column: usize, widened: &'b mut [f32], spare: &mut [f32]) -> &'b [f32]
    where
        'a: 'b,
    {
        let (gemv, width) = (self.gemv, if self.gemv.packed.is_some() { 1 } else { self.dtype.size() });
        let column = gemv.weight_row(column, self.side);
        let start = (self.matrix.offset + column * self.matrix.row_stride) * width;
        let bytes = self.weights.part(start, gemv.column_bytes()).bytes();
        match (gemv.packed, bytemuck::try_cast_slice(bytes)) {
            (None, Ok(floats)) if self.dtype == DType::F32 => return floats,
            (None, _) => convert(self.dtype, bytes, DType::F32, cast_slice_mut(widened)),
            (Some(packed), _) => self.unpack(packed, column, bytes, widened, spare),
        }
        widened
    }

    #[inline(always)]
    fn unpack(&self, packed: Packed, column: usize, bytes: &[u8], weights: &mut [f32], spare: &mut [f32]) {
        let (blocks, count, size) = (packed.blocks, weights.len() / packed.blocks.size, self.dtype.size());
        let (scales, rest) = spare.split_at_mut(count);
        let (zeros, rest) = rest.split_at_mut(count);
        for (numbers, span) in [(&mut *scales, self.scales), (&mut *zeros, self.zeros)] {
            match span.map(|span| span.part(column * count * size, count * size).bytes()) {
                Some(stored) => convert(self.dtype, stored, DType::F32, cast_slice_mut(numbers)),
                None => numbers.fill(blocks.middle()),
            }
        }
        let codes = if blocks.bits == 8 {
            bytes
        } else {
            let pairs = &mut cast_slice_mut::<_, u16>(rest)[..bytes.len()];
            for (pair, &byte) in pairs.iter_mut().zip(bytes) {
                *pair = ((u16::from(byte) | u16::from(byte) << 4) & 0x0f0f).to_le();
            }
            cast_slice(pairs)
        };
        let runs = weights.as_chunks_mut::<16>().0.iter_mut().zip(codes.as_chunks::<16>().0);
        for (run, (weights, codes)) in runs.enumerate() {
            let block = (16 * run) >> blocks.size.trailing_zeros();
            *weights = codes.map(|code| (f32::from(code) - zeros[block]) * scales[block]);
        }
        if self.dtype != DType::F32 {
            let narrow = &mut cast_slice_mut(spare)[..weights.len() * size];
            convert(DType::F32, cast_slice(weights), self.dtype, narrow);
            convert(self.dtype, narrow, DType::F32, cast_slice_mut(weights));
        }
    }
}

/// All rows times some columns.
struct Products<'a> {
    source: Source<'a>,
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
        let (count, k) = (self.columns.len(), self.source.gemv.k);
        let apart = count.div_ceil(STREAMS);
        for first in 0..apart {
            let positions: [_; STREAMS] =
                std::array::from_fn(|stream| (first + stream * apart).min(count - 1));
            let mut weights = [&[][..]; STREAMS];
            for (stream, widened) in self.widened.chunks_exact_mut(k).enumerate() {
                weights[stream] =
                    self.source.column(self.columns.start + positions[stream], widened, self.spare);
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
            ops.prefetch(right.as_ptr().wrapping_add(step * lanes + PREFETCH_DISTANCE));
            *sum = ops.mul_add(ops.load(vector), ops.load(&right[step * lanes..][..lanes]), *sum);
        }
    }
    let done = left.len() / lanes * lanes;
    for ((total, sum), right) in totals.iter_mut().zip(sums).zip(rights) {
        *total = ops.sum(sum) + left[done..].iter().zip(&right[done..]).map(|(x, y)| x * y).sum::<f32>();
    }
    totals
}
