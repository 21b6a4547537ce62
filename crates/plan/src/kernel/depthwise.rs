//! Depthwise convolutions, which have no sum over channels and so nothing for a tensor core to do.

use super::{Matrix, Problem, Window, parts};
use crate::{Domain, Program};
use std::fmt;
use truexec_tensor::DType;

/// Gives its epilogue, at each output pixel and channel, the sum over taps of
/// `image[pixel(row, tap), channel] * filter[tap, channel]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Depthwise {
    /// The type of the image. The filter has the accumulators' type: `F32`, or `I32` for an `I8` image.
    pub image_type: DType,
    /// The batch size.
    pub images: usize,
    /// The channels of the image, and of the result.
    pub channels: usize,
    /// Which pixels each output pixel reads.
    pub window: Window,
    /// A row for each pixel.
    pub image: Matrix,
    /// A row for each tap.
    pub filter: Matrix,
    /// Turns the accumulator into stores.
    pub epilogue: Program,
}

parts!(Depthwise { operands: [image.buffer, filter.buffer], results: [], programs: [epilogue] });

impl Problem for Depthwise {
    fn kind(&self) -> &'static str {
        "depthwise"
    }

    fn can_skip(&self) -> bool {
        true
    }

    fn domain(&self) -> Domain {
        Domain::matrix(self.images * self.window.output.iter().product::<usize>(), self.channels)
    }

    fn operand_bytes(&self) -> Option<usize> {
        let [pixels, taps] =
            [self.window.input, self.window.taps].map(|sizes| sizes.iter().product::<usize>());
        Some(self.channels * (self.images * pixels * self.image_type.size() + taps * size_of::<f32>()))
    }
}

impl fmt::Display for Depthwise {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}x{} by {}", self.domain().rows, self.channels, self.window)
    }
}
