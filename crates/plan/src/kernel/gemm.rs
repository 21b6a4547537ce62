//! Matmuls, and convolutions as implicit GEMMs.

use super::{Packed, Parts, Problem};
use crate::{BufferId, Domain, Precision, Program};
use std::fmt;
use truexec_ir::WindowAxis;
use truexec_tensor::Dims;

/// Tensor-core kernels read B in whole groups of this many of the result's columns.
pub const COLUMN_GROUP: usize = 32;

/// Gives its epilogue, at each batch, row and column, the sum over taps and channels of
/// `a[batch, pixel(row, tap), channel] * b[batch, column * taps + tap, channel]`.
///
/// Both operands are K-major. A convolution's rows are its output pixels, and its batches are its groups.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Gemm {
    /// The operands' type in the MMA. `Tf32` rounds each `F32` operand to 10 bits of mantissa.
    pub precision: Precision,
    /// The number of independent GEMMs.
    pub batches: usize,
    /// The rows of the result.
    pub m: usize,
    /// The columns of the result.
    pub n: usize,
    /// The part of K at each of the filter's taps. A matmul has one tap, so this is its K.
    pub channels: usize,
    /// Which pixels each row of a convolution reads. Without it, `pixel(row, tap)` is `row`.
    pub window: Option<Window>,
    /// The activations: a row for each pixel.
    pub a: Matrix,
    /// The weights. Without groups, dense ones go on to a multiple of [`COLUMN_GROUP`] columns.
    pub b: Matrix,
    /// What turns codes into weights, in a mixed-input GEMM. That is a single matmul, whose weights are constant.
    pub packed: Option<Packed>,
    /// Turns the accumulator into stores.
    pub epilogue: Program,
}

/// Matrices whose rows are contiguous. Every offset and stride is a multiple of 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    /// The buffer, whose type is [`Precision::operand_type`], or bytes if it holds the codes of [`Packed`] weights.
    pub buffer: BufferId,
    /// The address of the first element.
    pub offset: usize,
    /// The distance from one matrix to the next. A grouped convolution's need not be aligned.
    pub batch_stride: usize,
    /// The distance from one row to the next: the leading dimension.
    pub row_stride: usize,
}

/// The geometry of a convolution; each array is over depth, height and width. Pixels and taps count row-major.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// The size of an input image. Images follow each other without a gap.
    pub input: [usize; 3],
    /// The size of an output image.
    pub output: [usize; 3],
    /// The size of the filter.
    pub taps: [usize; 3],
    /// How the filter moves. A tap in the padding reads zero.
    pub axes: [WindowAxis; 3],
}

impl Gemm {
    /// The number of positions in the filter.
    pub fn taps(&self) -> usize {
        self.window.map_or(1, |window| window.taps.iter().product())
    }

    /// The length of each dot product.
    pub fn k(&self) -> usize {
        self.taps() * self.channels
    }

    /// The rows of `a`.
    pub fn pixels(&self) -> usize {
        let images = |window: &Window| self.m / window.output.iter().product::<usize>();
        self.window.map_or(self.m, |window| images(&window) * window.input.iter().product::<usize>())
    }

    /// The bytes of one column's weights, with their scales and zero points if they are packed.
    pub fn bytes_per_column(&self) -> usize {
        let (k, size) = (self.k(), self.precision.operand_type().size());
        self.packed.map_or(k * size, |packed @ Packed { blocks, .. }| {
            k / blocks.per_byte() + k / blocks.size * packed.buffers().count() * size
        })
    }

    pub(super) fn parts(&self) -> Parts<BufferId, &Program> {
        let per_block = self.packed.into_iter().flat_map(Packed::buffers);
        let operands = [self.a.buffer, self.b.buffer].into_iter().chain(per_block).collect();
        Parts { operands, results: Vec::new(), programs: vec![&self.epilogue] }
    }

    pub(super) fn parts_mut(&mut self) -> Parts<&mut BufferId, &mut Program> {
        let per_block = self.packed.iter_mut().flat_map(Packed::buffers_mut);
        let operands = [&mut self.a.buffer, &mut self.b.buffer].into_iter().chain(per_block).collect();
        Parts { operands, results: Vec::new(), programs: vec![&mut self.epilogue] }
    }
}

impl Problem for Gemm {
    fn kind(&self) -> &'static str {
        if self.window.is_some() { "convolution" } else { "matmul" }
    }

    fn can_skip(&self) -> bool {
        true
    }

    fn domain(&self) -> Domain {
        Domain { batches: self.batches, rows: self.m, columns: self.n }
    }

    fn precision(&self) -> Option<Precision> {
        Some(self.precision)
    }

    fn operand_bytes(&self) -> Option<usize> {
        let a =
            self.pixels().min(self.m * self.taps()) * self.channels * self.precision.operand_type().size();
        Some(self.batches * (a + self.n * self.bytes_per_column()))
    }
}

impl fmt::Display for Gemm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.batches > 1 {
            write!(formatter, "{} x ", self.batches)?;
        }
        write!(formatter, "M={} N={} K=", self.m, self.n)?;
        if let Some(window) = &self.window {
            write!(formatter, "{window}x")?;
        }
        write!(formatter, "{}", self.channels)?;
        self.packed.iter().try_for_each(|packed| write!(formatter, " {packed}"))
    }
}

impl fmt::Display for Window {
    /// The filter's size, with a depth only if it has one.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Dims(&self.taps[usize::from(self.taps[0] == 1)..]).fmt(formatter)
    }
}
