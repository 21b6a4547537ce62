//! The ways to run a kernel, as plain data.

use crate::{attention, depthwise, fused, gemm, gemv, recurrent, rows, stem};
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
    /// A first convolution on `mma.sync`, from a patch of the image in shared memory.
    Stem(stem::Config),
    /// A GEMV, on tensor cores or on CUDA cores.
    Gemv(gemv::Config),
    /// A depthwise convolution that keeps its halo in registers.
    Depthwise(depthwise::Config),
    /// The plain attention, on CUDA cores, with a thread for each query.
    AttentionSimt,
    /// FlashAttention on `mma.sync`.
    AttentionMma(attention::mma::Config),
    /// FlashAttention on TMA and `wgmma`.
    AttentionWgmma(attention::wgmma::Config),
    /// Attention for a few queries, on tensor cores or on CUDA cores.
    AttentionDecode(attention::decode::Config),
    /// A recurrent layer with its weights in registers.
    Recurrent(recurrent::Config),
    /// A scan in tiles, by shuffles.
    Scan(rows::scan::Config),
    /// A sort or a selection in registers.
    Sort(rows::sort::Config),
    /// A scatter that copies tiles, and then mends their updated rows.
    Scatter(rows::scatter::Config),
    /// A stream compaction whose CTAs count again what lies before them.
    NonZero(rows::selection::NonZeroConfig),
    /// Non-maximum suppression in sorted tiles.
    Nms(rows::selection::NmsConfig),
}

impl Tactic {
    /// Whether the kernel's multiplications run on tensor cores.
    pub fn uses_tensor_cores(self) -> bool {
        match self {
            Self::GemmMma(_) | Self::GemmWgmma(_) | Self::Stem(_) => true,
            Self::AttentionMma(_) | Self::AttentionWgmma(_) => true,
            Self::Recurrent(config) => config.uses_mma,
            Self::Gemv(config) => config.uses_mma(),
            Self::AttentionDecode(config) => config.uses_mma,
            _ => false,
        }
    }

    /// Whether so much is unrolled that NVRTC takes most of a second.
    pub fn is_slow_to_compile(self) -> bool {
        match self {
            Self::GemmWgmma(config) => config.accumulators() > 64,
            Self::AttentionWgmma(config) => config.is_slow_to_compile(),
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
            Self::Stem(config) => config.fmt(formatter),
            Self::Gemv(config) => config.fmt(formatter),
            Self::AttentionDecode(config) => config.fmt(formatter),
            Self::Depthwise(config) => config.fmt(formatter),
            Self::AttentionSimt => formatter.write_str("flash simt"),
            Self::AttentionMma(config) => config.fmt(formatter),
            Self::AttentionWgmma(config) => config.fmt(formatter),
            Self::Recurrent(config) => config.fmt(formatter),
            Self::Scan(config) => config.fmt(formatter),
            Self::Sort(config) => config.fmt(formatter),
            Self::Scatter(config) => config.fmt(formatter),
            Self::NonZero(config) => config.fmt(formatter),
            Self::Nms(config) => config.fmt(formatter),
        }
    }
}

/// Appends to a tactic's name those of the features that it has.
pub fn write_features(formatter: &mut fmt::Formatter<'_>, features: &[(bool, String)]) -> fmt::Result {
    features.iter().filter(|(has_it, _)| *has_it).try_for_each(|(_, name)| write!(formatter, ", {name}"))
}
