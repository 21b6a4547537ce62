//! The ways to run a kernel, as plain data.

use crate::{attention, fused, gemm};
use std::fmt;

/// One way to run a kernel. Its text names it among the tactics of that kernel, in reports and in engine files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tactic {
    /// The simplest kernel: it takes every problem, and is the reference for the others.
    Plain,
    /// A fused kernel with vector accesses, and threads that share rows.
    Fused(fused::Config),
    /// The plain GEMM, on CUDA cores, with larger tiles.
    GemmSimt,
    /// A GEMM on `mma.sync`.
    GemmMma(gemm::mma::Config),
    /// A GEMM on TMA and `wgmma`.
    GemmWgmma(gemm::wgmma::Config),
    /// FlashAttention.
    Flash(attention::Config),
}

impl Tactic {
    /// Whether the kernel's multiplications run on tensor cores.
    pub fn uses_tensor_cores(self) -> bool {
        matches!(self, Self::GemmMma(_) | Self::GemmWgmma(_) | Self::Flash(_))
    }

    /// Whether so much is unrolled that NVRTC takes most of a second.
    pub fn is_slow_to_compile(self) -> bool {
        match self {
            Self::GemmWgmma(config) => config.accumulators() > 64,
            Self::Flash(config) => config.tile_kv > 64,
            _ => false,
        }
    }
}

impl fmt::Display for Tactic {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain => formatter.write_str("plain"),
            Self::Fused(config) => config.fmt(formatter),
            Self::GemmSimt => formatter.write_str("simt 128x128"),
            Self::GemmMma(config) => config.fmt(formatter),
            Self::GemmWgmma(config) => config.fmt(formatter),
            Self::Flash(config) => config.fmt(formatter),
        }
    }
}
