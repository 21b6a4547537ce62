//! A network's first convolution, whose pixels have too few channels to be the rows of a GEMM's operand.

use super::{Fused, Gemm, Matrix, Problem, Window, parts};
use crate::{Action, BATCH, BufferId, Domain, Precision, Program, ROW};
use std::fmt;
use truexec_ir::Index;

/// A convolution that computes its input where it reads it, so that the image is neither copied nor unfolded.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stem {
    /// The operands' type in the MMA: any but `Fp32`.
    pub precision: Precision,
    /// The batch size.
    pub images: usize,
    /// The channels of a pixel, which take less than 16 bytes.
    pub channels: usize,
    /// The channels of the result.
    pub n: usize,
    /// Which pixels each output pixel reads. It has no dilation.
    pub window: Window,
    /// As [`Gemm::b`]. They are constant, and each row is padded with zeros.
    pub weights: Matrix,
    /// Runs at each image, pixel and channel. Its last register is the input there.
    pub pixel: Program,
    /// Turns the accumulator into stores.
    pub epilogue: Program,
}

parts!(Stem { operands: [weights.buffer], results: [], programs: [pixel, epilogue] });

impl Stem {
    /// The points that [`Stem::pixel`] runs at.
    pub fn pixel_domain(&self) -> Domain {
        Domain { batches: self.images, rows: self.window.input.iter().product(), columns: self.channels }
    }

    /// The same work in two steps, through a buffer `image` of the operands' type, with its channels innermost.
    pub fn through(&self, image: BufferId) -> (Fused, Gemm) {
        let &Self { precision, channels, n, window, weights, .. } = self;
        let Domain { batches, rows, .. } = self.pixel_domain();
        let [_, pixel, channel] = Domain::matrix(batches * rows, channels).variables();
        let mut program = self.pixel.substitute(&|var| match var.id {
            BATCH => pixel.floor_div(rows),
            ROW => pixel.modulo(rows),
            id => Index::var(id, var.extent),
        });
        let address = pixel * channels as i64 + channel;
        program.push(Action::Store(image, address, program.result()), precision.operand_type());
        let gemm = Gemm {
            precision,
            batches: 1,
            m: self.domain().rows,
            n,
            channels,
            window: Some(window),
            a: Matrix { buffer: image, offset: 0, batch_stride: 0, row_stride: channels },
            b: weights,
            epilogue: self.epilogue.clone(),
        };
        (Fused { rows: batches * rows, columns: channels, program }, gemm)
    }
}

impl Problem for Stem {
    fn kind(&self) -> &'static str {
        "stem"
    }

    fn can_skip(&self) -> bool {
        true
    }

    fn domain(&self) -> Domain {
        Domain::matrix(self.images * self.window.output.iter().product::<usize>(), self.n)
    }

    fn precision(&self) -> Option<Precision> {
        Some(self.precision)
    }
}

impl fmt::Display for Stem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "M={} N={} K={}x{}", self.domain().rows, self.n, self.window, self.channels)
    }
}
