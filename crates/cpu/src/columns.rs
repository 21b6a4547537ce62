//! Weights that are read where they lie, and widened to `f32` just before their use: a GEMV's, and any packed ones.

use crate::convert::convert;
use crate::memory::{Memory, Span};
use bytemuck::{cast_slice, cast_slice_mut};
use std::ops::Range;
use truexec_ir::Blocks;
use truexec_plan::{Matrix, Packed};
use truexec_tensor::DType;

/// The weights that are unpacked together. No block is shorter, and no panel narrower.
const LANES: usize = 16;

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

    /// The weights of `column`, in place or in `widened`. That and `spare` are as long as a column.
    #[inline(always)]
    pub fn get<'b>(&self, column: usize, widened: &'b mut [f32], spare: &mut [f32]) -> &'b [f32]
    where
        'a: 'b,
    {
        if let Some(blocks) = self.blocks {
            self.unpack(blocks, column, widened, spare);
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
    fn unpack(&self, blocks: Blocks, column: usize, weights: &mut [f32], spare: &mut [f32]) {
        let (bytes, count) = (self.codes(blocks, column, weights.len()), weights.len() / blocks.size);
        let (per_block, rest) = spare.split_at_mut(2 * count);
        self.read_per_block(blocks, column, per_block);
        let (scales, zeros) = per_block.split_at(count);
        let codes = if blocks.bits == 8 {
            bytes
        } else {
            let pairs = &mut cast_slice_mut::<_, u16>(rest)[..bytes.len()];
            for (pair, &byte) in pairs.iter_mut().zip(bytes) {
                *pair = ((u16::from(byte) | u16::from(byte) << 4) & 0x0f0f).to_le();
            }
            cast_slice(pairs)
        };
        let runs = weights.as_chunks_mut::<LANES>().0.iter_mut().zip(codes.as_chunks::<LANES>().0);
        for (run, (weights, codes)) in runs.enumerate() {
            let block = (LANES * run) >> blocks.size.trailing_zeros();
            *weights = codes.map(|code| (f32::from(code) - zeros[block]) * scales[block]);
        }
        self.round(weights, spare);
    }

    /// Unpacks `columns` side by side into the rows of `panel`, which have `width`, and repeats the last in the lanes
    /// that are left. `spare` is twice as long as a column.
    #[inline(always)]
    pub fn unpack_panel(&self, columns: Range<usize>, width: usize, panel: &mut [f32], spare: &mut [f32]) {
        let (blocks, k) = (self.blocks.expect("the weights are packed"), panel.len() / width);
        let (count, per_word, mask) = (k / blocks.size, 32 / blocks.bits, (1 << blocks.bits) - 1);
        for first in (0..width).step_by(LANES) {
            let mut codes = [&[][..]; LANES];
            for (lane, per_block) in spare.chunks_exact_mut(2 * count).take(LANES).enumerate() {
                let column = (columns.start + first + lane).min(columns.end - 1);
                self.read_per_block(blocks, column, per_block);
                codes[lane] = self.codes(blocks, column, k).as_chunks::<4>().0;
            }
            let (mut scales, mut zeros, mut words) = ([0.0; LANES], [0.0; LANES], [0; LANES]);
            for (word, rows) in panel.chunks_exact_mut(per_word * width).enumerate() {
                if (word * per_word) & (blocks.size - 1) == 0 {
                    let block = (word * per_word) >> blocks.size.trailing_zeros();
                    for lane in 0..LANES {
                        scales[lane] = spare[2 * count * lane + block];
                        zeros[lane] = spare[2 * count * lane + count + block];
                    }
                }
                for lane in 0..LANES {
                    words[lane] = i32::from_le_bytes(codes[lane][word]);
                }
                for row in 0..per_word {
                    for (lane, weight) in rows[row * width + first..][..LANES].iter_mut().enumerate() {
                        *weight = ((words[lane] & mask) as f32 - zeros[lane]) * scales[lane];
                        words[lane] >>= blocks.bits;
                    }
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
    fn read_per_block(&self, blocks: Blocks, column: usize, target: &mut [f32]) {
        let count = target.len() / 2;
        let bytes = count * self.dtype.size();
        for (numbers, span) in target.chunks_exact_mut(count).zip([self.scales, self.zeros]) {
            match span.map(|span| span.part(column * bytes, bytes).bytes()) {
                Some(stored) => convert(self.dtype, stored, DType::F32, cast_slice_mut(numbers)),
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
