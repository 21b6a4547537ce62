//! The `mma.sync` GEMM of `gemm_mma.cu`: which configurations fit a GPU, and how one is launched.

use super::{describe_operands, element_bytes, groups_are_aligned, packed, tile_count};
use crate::source::Source;
use crate::{Grid, Launch, Machine};
use itertools::Itertools;
use std::fmt;
use truexec_plan::Gemm;

/// A CTA's tile, and how its warps divide it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Tile {
    m: usize,
    n: usize,
    k_bytes: usize,
    warps_m: usize,
    warps_n: usize,
}

const TILES: [Tile; 9] = [
    Tile { m: 128, n: 256, k_bytes: 128, warps_m: 2, warps_n: 4 },
    Tile { m: 256, n: 128, k_bytes: 64, warps_m: 4, warps_n: 2 },
    Tile { m: 128, n: 128, k_bytes: 64, warps_m: 2, warps_n: 2 },
    Tile { m: 128, n: 128, k_bytes: 128, warps_m: 4, warps_n: 2 },
    Tile { m: 128, n: 64, k_bytes: 64, warps_m: 4, warps_n: 1 },
    Tile { m: 128, n: 32, k_bytes: 64, warps_m: 4, warps_n: 1 },
    Tile { m: 64, n: 128, k_bytes: 128, warps_m: 2, warps_n: 2 },
    Tile { m: 64, n: 64, k_bytes: 128, warps_m: 2, warps_n: 2 },
    Tile { m: 32, n: 32, k_bytes: 128, warps_m: 2, warps_n: 1 },
];

/// One variant of the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    tile: Tile,
    stages: usize,
}

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Tile { m, n, warps_m, warps_n, .. } = self.tile;
        write!(formatter, "mma {m}x{n}, {} warps, {} stages", warps_m * warps_n, self.stages)
    }
}

/// The most promising first. There are none if the GPU has no MMA for the precision.
pub fn configs(machine: Machine, gemm: &Gemm) -> Vec<Config> {
    if !machine.has_mma(gemm.precision) || !groups_are_aligned(gemm) {
        return Vec::new();
    }
    let fitted = |tile: Tile| {
        let pipeline_k_bytes = tile.k_bytes * if tile.m * tile.n <= 64 * 64 { 6 } else { 4 };
        // Wider stages are fewer, so that as many CTAs share an SM.
        let tile = if gemm.packed.is_some() { Tile { k_bytes: packed::TILE_K_BYTES, ..tile } } else { tile };
        let wanted = pipeline_k_bytes / tile.k_bytes;
        let stages = (machine.shared_bytes / ((tile.m + tile.n) * tile.k_bytes)).min(wanted);
        (stages >= 2).then_some(Config { tile, stages })
    };
    // A CTA's time for a K tile is that of its MMAs, or of its loads if those take longer.
    let cost = |&Config { tile: Tile { m, n, .. }, .. }: &Config| {
        tile_count(gemm, m, n).div_ceil(machine.sm_count) * (m * n).max(64 * (m + n))
    };
    TILES.into_iter().filter_map(fitted).sorted_by_cached_key(cost).collect()
}

pub fn launch(mut source: Source, gemm: &Gemm, config: Config) -> Launch {
    let Config { tile: Tile { m, n, k_bytes, warps_m, warps_n }, stages } = config;
    let padded_k_bytes = gemm.taps() * (gemm.channels * element_bytes(gemm)).next_multiple_of(16);
    describe_operands(&mut source, gemm);
    source.parameters.ints([("k_tiles", padded_k_bytes.div_ceil(k_bytes))]);
    source.constants([("TILE_M", m), ("TILE_N", n), ("TILE_K_BYTES", k_bytes), ("STAGES", stages)]);
    source.constants([("WARPS_M", warps_m), ("WARPS_N", warps_n)]);
    source.flag("IS_CONVOLUTION", gemm.window.is_some());
    source.include_mma_sync(gemm.precision);
    if gemm.packed.is_some() {
        source.append(include_str!("../cuda/packed_tile.cu"));
    }
    source.append(include_str!("../cuda/gemm_mma.cu"));
    let grid = Grid::new(tile_count(gemm, m, n), 32 * warps_m * warps_n);
    source.finish(Grid { shared_bytes: stages * (m + n) * k_bytes, ..grid })
}
