//! Weights that are read where they lie, and widened to `f32` just before their use: a GEMV's, and any packed ones.

use crate::convert::convert;
use crate::memory::{CACHE_LINE, Memory, PREFETCH_BYTES, Span};
use crate::microkernel::panel_columns;
use bytemuck::{cast_slice, cast_slice_mut};
use rten_simd::ops::{BitOps, Extend, IntOps, Interleave, NumOps, ToFloat};
use rten_simd::{Isa, Simd};
use std::ops::Range;
use truexec_ir::Blocks;
use truexec_plan::{Matrix, Packed};
use truexec_tensor::DType;

pub struct Columns<'a> {
    /// The type that weights are rounded to.
    dtype: DType,
    matrix: Matrix,
    weights: Span<'a>,
    blocks: Option<Blocks>,
    scales: Option<Span<'a>>,
    zeros: Option<Span<'a>>,
}

impl<'a> Columns<'a> {
    pub fn new(dtype: DType, matrix: Matrix, packed: Option<Packed>, memory: &Memory<'a>) -> Self {
        Self {
            dtype,
            matrix,
            weights: memory[&matrix.buffer],
            blocks: packed.map(|packed| packed.blocks),
            scales: packed.map(|packed| memory[&packed.scales]),
            zeros: packed.and_then(|packed| packed.zeros).map(|zeros| memory[&zeros]),
        }
    }

    /// The weights of `column`, in place or in `widened`. That is as long as a column, and `spare` twice.
    #[inline(always)]
    pub fn get<'b, I: Isa>(
        &self,
        isa: I,
        column: usize,
        widened: &'b mut [f32],
        spare: &mut [f32],
    ) -> &'b [f32]
    where
        'a: 'b,
    {
        if let Some(blocks) = self.blocks {
            self.unpack(isa, blocks, column, widened, spare);
            return widened;
        }
        let (start, size) = (self.matrix.offset + column * self.matrix.row_stride, self.dtype.size());
        let bytes = self.weights.part(start * size, widened.len() * size).bytes();
        match bytemuck::try_cast_slice(bytes) {
            Ok(floats) if self.dtype == DType::F32 => return floats,
            _ => convert(self.dtype, bytes, DType::F32, cast_slice_mut(widened)),
        }
        widened
    }

    #[inline(always)]
    fn unpack<I: Isa>(&self, isa: I, blocks: Blocks, column: usize, weights: &mut [f32], spare: &mut [f32]) {
        let (bytes, shorts, floats) = (isa.u8(), isa.i16(), isa.f32());
        let (per_block, rest) = spare.split_at_mut(2 * weights.len() / blocks.size);
        self.read_per_block(isa, blocks, column, per_block);
        let (scales, zeros) = per_block.split_at(per_block.len() / 2);
        let mut codes = self.codes(blocks, column, weights.len());
        prefetch_after(isa, codes);
        if blocks.bits == 4 {
            codes = spread_nibbles(isa, codes, cast_slice_mut(rest));
        }
        let mut position = 0;
        for run in codes.chunks(bytes.len()) {
            let run = load_bytes(isa, run);
            for half in [bytes.extend_low(run), bytes.extend_high(run)] {
                let half = half.reinterpret_cast::<I::I16>();
                for quarter in [shorts.extend_low(half), shorts.extend_high(half)] {
                    // No block is shorter than a vector.
                    let block = position >> blocks.size.trailing_zeros();
                    if let Some(target) = weights.get_mut(position..position + floats.len()) {
                        let steps = floats.sub(isa.i32().to_float(quarter), floats.splat(zeros[block]));
                        floats.store(floats.mul(steps, floats.splat(scales[block])), target);
                    }
                    position += floats.len();
                }
            }
        }
        self.round(weights, spare);
    }

    /// Unpacks `columns` side by side into the rows of `panel`, and repeats the last in the lanes that are left.
    /// `spare` is as long as `panel`.
    #[inline(always)]
    pub fn unpack_panel<I: Isa>(&self, isa: I, columns: Range<usize>, panel: &mut [f32], spare: &mut [f32]) {
        let (ints, floats, width) = (isa.i32(), isa.f32(), panel_columns());
        let (blocks, k) = (self.blocks.expect("the weights are packed"), panel.len() / width);
        let (count, per_word) = (k / blocks.size, 32 / blocks.bits);
        // Codes and scales are transposed while they are few. The weights then come out as whole vectors of a row.
        let (of_column, rest) = spare.split_at_mut(2 * count);
        let (per_block, rest) = rest.split_at_mut(2 * count * width);
        let words = cast_slice_mut::<_, i32>(&mut rest[..k / per_word * width]);
        for lane in 0..width {
            let column = (columns.start + lane).min(columns.end - 1);
            self.read_per_block(isa, blocks, column, of_column);
            for (row, &number) in per_block.chunks_exact_mut(width).zip(&*of_column) {
                row[lane] = number;
            }
            for (row, &word) in words.chunks_exact_mut(width).zip(self.codes(blocks, column, k).as_chunks().0)
            {
                row[lane] = i32::from_le_bytes(word);
            }
        }
        let ((scales, zeros), mask) = (per_block.split_at(count * width), ints.splat((1 << blocks.bits) - 1));
        for (word, rows) in panel.chunks_exact_mut(per_word * width).enumerate() {
            let block = (word * per_word) >> blocks.size.trailing_zeros();
            for lane in (0..width).step_by(floats.len()) {
                let scale = floats.load(&scales[block * width + lane..]);
                let zero = floats.load(&zeros[block * width + lane..]);
                let mut codes = ints.load(&words[word * width + lane..]);
                for row in 0..per_word {
                    let steps = floats.sub(ints.to_float(ints.and(codes, mask)), zero);
                    floats.store(floats.mul(steps, scale), &mut rows[row * width + lane..]);
                    codes = if blocks.bits == 4 {
                        ints.shift_right::<4>(codes)
                    } else {
                        ints.shift_right::<8>(codes)
                    };
                }
            }
        }
        panel.chunks_mut(k).for_each(|weights| self.round(weights, spare));
    }

    fn codes(&self, blocks: Blocks, column: usize, k: usize) -> &'a [u8] {
        self.weights.part(self.matrix.offset + column * self.matrix.row_stride, k / blocks.per_byte()).bytes()
    }

    /// Fills one half of `target` with a column's scales, and the other with its zero points.
    #[inline(always)]
    fn read_per_block<I: Isa>(&self, isa: I, blocks: Blocks, column: usize, target: &mut [f32]) {
        let count = target.len() / 2;
        let bytes = count * self.dtype.size();
        for (numbers, span) in target.chunks_exact_mut(count).zip([self.scales, self.zeros]) {
            match span.map(|span| span.part(column * bytes, bytes).bytes()) {
                Some(stored) => {
                    prefetch_after(isa, stored);
                    convert(self.dtype, stored, DType::F32, cast_slice_mut(numbers));
                }
                None => numbers.fill(blocks.middle()),
            }
        }
    }

    fn round(&self, weights: &mut [f32], spare: &mut [f32]) {
        if self.dtype != DType::F32 {
            let narrow = &mut cast_slice_mut(spare)[..weights.len() * self.dtype.size()];
            convert(DType::F32, cast_slice(weights), self.dtype, narrow);
            convert(self.dtype, narrow, DType::F32, cast_slice_mut(weights));
        }
    }
}

/// Fetches as many bytes as `run` has, some way after it.
#[inline(always)]
fn prefetch_after<I: Isa>(isa: I, run: &[u8]) {
    for line in (0..run.len()).step_by(CACHE_LINE) {
        isa.u8().prefetch(run.as_ptr().wrapping_add(line + PREFETCH_BYTES));
    }
}

/// A vector of `run`, which may be shorter. Only AVX-512 has a masked load of bytes, so a whole one does without.
#[inline(always)]
fn load_bytes<I: Isa>(isa: I, run: &[u8]) -> I::U8 {
    if run.len() == isa.u8().len() { isa.u8().load(run) } else { isa.u8().load_pad(run).0 }
}

/// The 4-bit `codes`, a byte each, at the start of `spare`. That needs room for two more vectors.
#[inline(always)]
fn spread_nibbles<'a, I: Isa>(isa: I, codes: &[u8], spare: &'a mut [u8]) -> &'a [u8] {
    let ops = isa.u8();
    for (number, run) in codes.chunks(ops.len()).enumerate() {
        let (run, target) = (load_bytes(isa, run), &mut spare[2 * number * ops.len()..]);
        let (low, high) = (ops.and(run, ops.splat(0xf)), ops.shift_right::<4>(run));
        ops.store(ops.interleave_low(low, high), target);
        ops.store(ops.interleave_high(low, high), &mut target[ops.len()..]);
    }
    &spare[..2 * codes.len()]
}
