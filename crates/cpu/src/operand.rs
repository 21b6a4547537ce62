//! What GEMM and attention share: their operands, widened to `f32`, and scratch memory.
//!
//! Widening an operand loses nothing, so only the order of the sums differs from a tensor core's.

use crate::convert::convert;
use crate::memory::{Block, Span};
use anyhow::Result;
use bytemuck::cast_slice_mut;
use std::cell::Cell;
use truexec_plan::Precision;
use truexec_tensor::DType;

thread_local!(static SCRATCH: Cell<[Block; 3]> = Cell::default());

/// Lends this thread's scratch memory, as three arrays of the given lengths.
pub fn with_scratch<T>(lengths: [usize; 3], run: impl FnOnce([&mut [f32]; 3]) -> Result<T>) -> Result<T> {
    // Taken out, because a thread that waits inside `run` may start another job.
    let mut blocks = SCRATCH.take();
    blocks
        .iter_mut()
        .zip(lengths)
        .try_for_each(|(block, length)| block.reserve(length * size_of::<f32>()))?;
    let [a, b, c] = &mut blocks;
    let outcome = run([a.first(lengths[0]), b.first(lengths[1]), c.first(lengths[2])]);
    SCRATCH.set(blocks);
    outcome
}

pub fn round_to_tf32(values: &mut [f32]) {
    let finite = values.iter_mut().filter(|x| x.is_finite());
    finite.for_each(|x| *x = f32::from_bits((x.to_bits() + 0x1000) & !0x1fff));
}

/// A buffer of a GEMM's or attention's operands.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub span: Span<'a>,
    pub precision: Precision,
}

impl Operand<'_> {
    /// Fills `target` with what a tensor core would be given, from the element at `start` on.
    pub fn read(self, start: usize, target: &mut [f32]) {
        let dtype = self.precision.operand_type();
        let source = self.span.part(start * dtype.size(), target.len() * dtype.size());
        convert(dtype, source.bytes(), DType::F32, cast_slice_mut(target));
        if self.precision == Precision::Tf32 {
            round_to_tf32(target);
        }
    }

    /// Fills `target` with rows of `width`, the first at `start` and the others `stride` apart.
    pub fn read_rows(self, start: usize, stride: usize, width: usize, target: &mut [f32]) {
        let run = if stride == width { target.len() } else { width };
        target
            .chunks_exact_mut(run)
            .enumerate()
            .for_each(|(row, cells)| self.read(start + row * stride, cells));
    }
}
