//! The ways to run a kernel, as plain data.

use crate::attention::Flash;
use crate::fused::Spread;
use crate::product::{GroupTile, WarpTile};
use std::fmt;

/// One way to run a kernel. Its text names it among the tactics of that kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tactic {
    /// The simplest kernel: it takes every problem, and is the reference for the others.
    Plain,
    /// The plain product with larger tiles.
    LargeTiles,
    /// A fused kernel with vector accesses and threads that share rows.
    Spread(Spread),
    /// A product on `mma.sync`.
    Warps(WarpTile),
    /// A product on `wgmma`.
    Groups(GroupTile),
    /// Flash attention.
    Flash(Flash),
}

impl Tactic {
    /// Whether the kernel's multiplications run on tensor cores.
    pub fn uses_tensor_cores(self) -> bool {
        matches!(self, Self::Warps(_) | Self::Groups(_) | Self::Flash(_))
    }

    /// Whether so much is unrolled that NVRTC takes most of a second.
    pub fn is_slow_to_compile(self) -> bool {
        match self {
            Self::Groups(tile) => tile.sums() > 64,
            Self::Flash(flash) => flash.keys > 64,
            _ => false,
        }
    }
}

impl fmt::Display for Tactic {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain => formatter.write_str("plain"),
            Self::LargeTiles => formatter.write_str("plain 128x128"),
            Self::Spread(spread) => spread.fmt(formatter),
            Self::Warps(tile) => tile.fmt(formatter),
            Self::Groups(tile) => tile.fmt(formatter),
            Self::Flash(flash) => flash.fmt(formatter),
        }
    }
}
