//! Ranks the configurations that can run a GEMM, so that the tuner need time only a few.

use super::Schedule::{self, Cooperative, PingPong, Single};
use super::{Config, Patch, tensor_maps};
use crate::gemm::element_bytes;
use crate::{Generator, Machine};
use itertools::{Itertools, iproduct};
use truexec_plan::{Gemm, Precision};

#[derive(Clone, Copy)]
struct Tile {
    m: usize,
    n: usize,
    schedule: Schedule,
}

const TILES: [Tile; 16] = [
    Tile { m: 64, n: 32, schedule: Single },
    Tile { m: 64, n: 64, schedule: Single },
    Tile { m: 64, n: 96, schedule: Single },
    Tile { m: 64, n: 128, schedule: Single },
    Tile { m: 128, n: 32, schedule: Cooperative },
    Tile { m: 128, n: 64, schedule: Cooperative },
    Tile { m: 128, n: 96, schedule: Cooperative },
    Tile { m: 128, n: 128, schedule: Cooperative },
    Tile { m: 128, n: 192, schedule: Cooperative },
    Tile { m: 128, n: 256, schedule: Cooperative },
    Tile { m: 256, n: 64, schedule: Cooperative },
    Tile { m: 256, n: 128, schedule: Cooperative },
    Tile { m: 128, n: 64, schedule: PingPong },
    Tile { m: 128, n: 128, schedule: PingPong },
    Tile { m: 64, n: 256, schedule: PingPong },
    Tile { m: 128, n: 192, schedule: PingPong },
];

/// With a halo A costs little to load, so taller tiles pay, which load B less often.
const HALO_TILES: [Tile; 4] = [
    Tile { m: 128, n: 32, schedule: PingPong },
    Tile { m: 256, n: 32, schedule: Cooperative },
    Tile { m: 256, n: 32, schedule: PingPong },
    Tile { m: 256, n: 64, schedule: PingPong },
];
/// So many direct convolutions compete by their estimate. The others come last, and leave room for im2col.
const LEADING_HALOS: usize = 6;

/// The most promising first. There are none if the GPU lacks `wgmma`, or TMA cannot load the operands.
pub fn configs(generator: &Generator, gemm: &Gemm) -> Vec<Config> {
    let machine = generator.machine;
    let is_supported = machine.has_wgmma() && gemm.precision != Precision::Fp32;
    let Some(tile_k_bytes) = tensor_maps::tile_k_bytes(generator, gemm).filter(|_| is_supported) else {
        return Vec::new();
    };
    let im2col = TILES.into_iter().map(|tile| (tile, None));
    let direct =
        TILES.into_iter().chain(HALO_TILES).filter_map(|tile| Some((tile, Some(Patch::best(gemm, tile.m)?))));
    let configs = iproduct!(im2col.chain(direct), [1, 2, 4, 8], [1, 2], 1..=3);
    let configs = configs.map(|((tile, patch), split_k, multicast, ctas_per_sm)| {
        let Tile { m: tile_m, n: tile_n, schedule } = tile;
        let unpacks = gemm.packed.is_some();
        Config { schedule, tile_m, tile_n, tile_k_bytes, patch, multicast, split_k, ctas_per_sm, unpacks }
    });
    let ranked = configs
        .filter(|config| is_sensible(*config, machine, gemm))
        // Less shared memory is no other tactic if all stages fit anyway.
        .unique_by(|config| {
            (
                Config { ctas_per_sm: 1, ..*config },
                config.stages(machine, gemm),
                config.halo_stages(machine, gemm),
            )
        })
        .sorted_by_cached_key(|config| estimated_cycles(*config, machine, gemm) as u64);
    let mut halos = 0;
    let (leading, rest): (Vec<_>, Vec<_>) = ranked.partition(|config| {
        halos += usize::from(config.patch.is_some());
        config.patch.is_none() || halos <= LEADING_HALOS
    });
    [leading, rest].concat()
}

fn is_sensible(config: Config, machine: Machine, gemm: &Gemm) -> bool {
    let Config { tile_m, tile_n, split_k, multicast, .. } = config;
    let (ctas, k_tiles, is_ping_pong) =
        (config.ctas(gemm), config.k_tiles(gemm), config.schedule == PingPong);
    let steps = k_tiles * config.taps_per_k_tile(gemm);
    let vectors = config.accumulators() / 8;
    let can_split_k = vectors.is_multiple_of(split_k)
        && k_tiles >= split_k
        && steps >= 2 * split_k
        && !is_ping_pong
        && ctas <= 2 * machine.sm_count;
    let can_multicast = split_k == 1 && tile_n.is_multiple_of(64) && tile_n >= 128 && gemm.m > tile_m;
    // The largest tiles leave an epilogue few registers, so they pay only where next to no columns are wasted.
    let is_worth_its_registers =
        config.accumulators() <= 128 || 20 * gemm.n.next_multiple_of(tile_n) <= 21 * gemm.n;
    // The unpacking warpgroup needs registers too, and writes only its own CTA's shared memory.
    let can_unpack = config.accumulators() <= 128 && multicast == 1;
    is_worth_its_registers
        && (!config.unpacks || can_unpack)
        && (split_k == 1 || can_split_k)
        && (multicast == 1 || can_multicast)
        && (!is_ping_pong || ctas > machine.sm_count)
        && config.ctas_per_sm <= config.occupancy()
        && config.stages(machine, gemm) >= (steps / split_k).clamp(2, 3)
        && tile_n < 2 * gemm.n.next_multiple_of(32)
        && tile_m < 2 * gemm.m.next_multiple_of(64)
}

/// The time that the busiest SM takes.
fn estimated_cycles(config: Config, machine: Machine, gemm: &Gemm) -> f64 {
    /// The bytes a cycle that L2 gives to one SM alone, and to each when all ask.
    const L2_RATE_ALONE: f64 = 70.0;
    const L2_RATE_SHARED: f64 = 56.0;
    const TMA_LATENCY: f64 = 900.0;
    /// The instructions that an unpacking warp issues for a stage, and for each column of it.
    const UNPACKING: f64 = 100.0;
    const UNPACKING_PER_COLUMN: f64 = 2.0;
    let [m, n, k_bytes] = [config.tile_m, config.tile_n, config.tile_k_bytes].map(|size| size as f64);
    let ctas = config.ctas(gemm);
    let waves = ctas.div_ceil(machine.sm_count) as f64;
    let busy_share = (ctas as f64 / machine.sm_count as f64).min(1.0);
    let resident = (config.ctas_per_sm as f64).min(waves);

    // A stage is bound by the tensor cores or their reads of shared memory, by L2, by TMA's latency, or by unpacking.
    let taps = config.taps_per_k_tile(gemm) as f64;
    let a_bytes = if config.patch.is_some() { config.halo_bytes(gemm) as f64 / taps } else { m * k_bytes };
    let mma = m / 64.0 * k_bytes / 32.0 * (n / 2.0).max((64.0 + n) / 4.0);
    let b_bytes = n * k_bytes * gemm.bytes_per_column() as f64 / (gemm.k() * element_bytes(gemm)) as f64;
    let load = (a_bytes + b_bytes / config.multicast as f64) / L2_RATE_ALONE.min(L2_RATE_SHARED / busy_share);
    let latency = TMA_LATENCY / (config.stages(machine, gemm) as f64 * resident);
    let unpacking = if config.unpacks { UNPACKING + n * UNPACKING_PER_COLUMN } else { 0.0 };
    let stage = mma.max(load).max(latency).max(unpacking);
    let mainloop = config.k_tiles(gemm).div_ceil(config.split_k) as f64 * taps * stage;
    let instructions = (gemm.epilogue.instructions.len() as f64).clamp(4.0, 16.0);
    let epilogue = 300.0 + m * n / config.split_k as f64 * instructions / 128.0;
    let reduction = if config.split_k > 1 { 700.0 + config.reduction_bytes() as f64 / 20.0 } else { 0.0 };

    let overlaps = config.schedule == PingPong || resident > 1.0;
    let later_tile = if overlaps { mainloop.max(epilogue) } else { mainloop + epilogue };
    // A CTA that fills its SM keeps PDL from starting the next kernel early; a cluster must meet first.
    let prologue = if config.ctas_per_sm > 1 { 0.0 } else { 150.0 };
    let prologue = prologue + if config.multicast > 1 { 700.0 } else { 0.0 };
    prologue + mainloop + epilogue + reduction + (waves - 1.0) * (later_tile + reduction)
}
