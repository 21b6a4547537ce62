//! Weights that stay packed until a GEMV or a GEMM has them in its registers.

use crate::BufferId;
use std::fmt;
use truexec_ir::Blocks;

/// The parameters of packed weights: for each column, a dense row of one number a block, in the operands' type.
///
/// K is then a multiple of 32. A GPU copies these numbers in aligned pairs, and so may read one into a buffer's padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packed {
    /// The size of a block is a power of two, and at least 16.
    pub blocks: Blocks,
    /// The scales.
    pub scales: BufferId,
    /// The zero points, unless all are [`Blocks::middle`].
    pub zeros: Option<BufferId>,
}

impl Packed {
    /// The scales, and any zero points.
    pub fn buffers(self) -> impl Iterator<Item = BufferId> {
        [self.scales].into_iter().chain(self.zeros)
    }

    pub(super) fn buffers_mut(&mut self) -> impl Iterator<Item = &mut BufferId> {
        [&mut self.scales].into_iter().chain(&mut self.zeros)
    }
}

impl fmt::Display for Packed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "int{}/{}", self.blocks.bits, self.blocks.size)
    }
}
