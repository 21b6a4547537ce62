//! A network's first convolution, whose pixels have too few channels to be the rows of a GEMM's operand.

use super::{Matrix, Problem, Window, parts};
use crate::{Domain, Precision, Program};
use std::fmt;

/// A convolution that computes its input where it reads it, so that the image is neither copied nor unfolded.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stem {
    /// The operands' type in the MMA.
    pub precision: Precision,
    /// The batch size.
    pub images: usize,
    /// The channels of a pixel, which take less than 16 bytes.
    pub channels: usize,
    /// The channels of the result.
    pub n: usize,
    /// Which pixels each output pixel reads. It has no dilation.
    pub window: Window,
    /// As [`crate::Gemm::b`]. They are constant, and each row is padded with zeros.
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
