//! The Hopper GEMM of `gemm_wgmma.cu`: what a configuration needs, and how one is launched.

mod heuristic;
mod tensor_maps;

pub use heuristic::configs;

use super::{POINTWISE, accumulator_type, describe_window, element_bytes};
use crate::source::Source;
use crate::wgmma::{self, Form};
use crate::{Field, Grid, Launch, Machine, epilogue};
use std::fmt;
use truexec_plan::{Gemm, Problem};

const MAX_STAGES: usize = 16;

/// How the consumer warpgroups share the work, under CUTLASS's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Schedule {
    /// There is one.
    Single,
    /// Two split the rows of each tile.
    Cooperative,
    /// Two take tiles in turns, so that one's epilogue overlaps the other's mainloop.
    PingPong,
}

/// One variant of the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    schedule: Schedule,
    tile_m: usize,
    tile_n: usize,
    tile_k_bytes: usize,
    /// The CTAs of a cluster along M, which multicast B to each other.
    multicast: usize,
    /// The CTAs of a cluster that split one tile's K.
    split_k: usize,
    /// How many CTAs must fit one SM's shared memory: this kernel's, or under PDL the next one's.
    ctas_per_sm: usize,
}

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "wgmma {}x{}", self.tile_m, self.tile_n)?;
        let features = [
            (self.schedule == Schedule::PingPong, "ping-pong".to_owned()),
            (self.multicast > 1, format!("multicast {}", self.multicast)),
            (self.split_k > 1, format!("split-K {}", self.split_k)),
            (self.ctas_per_sm > 1, format!("{} CTAs/SM", self.ctas_per_sm)),
        ];
        features
            .iter()
            .filter(|(applies, _)| *applies)
            .try_for_each(|(_, name)| write!(formatter, ", {name}"))
    }
}

impl Config {
    fn consumers(self) -> usize {
        if self.schedule == Schedule::Single { 1 } else { 2 }
    }

    /// The `wgmma`s of 64 rows that one consumer issues for each slice of K.
    fn mmas_m(self) -> usize {
        self.tile_m / if self.schedule == Schedule::Cooperative { 128 } else { 64 }
    }

    /// The accumulators of one thread.
    pub(crate) fn accumulators(self) -> usize {
        self.mmas_m() * self.tile_n / 2
    }

    /// Whether the producers give their registers to the consumers, for which they must be a whole warpgroup.
    fn uses_setmaxnreg(self) -> bool {
        self.consumers() > 1 && self.accumulators() > 64
    }

    fn threads(self) -> usize {
        128 * self.consumers() + if self.uses_setmaxnreg() { 128 } else { 64 }
    }

    /// How many CTAs fit an SM's registers.
    fn occupancy(self) -> usize {
        match (self.consumers(), self.accumulators()) {
            (1, ..=32) => 3,
            (1, ..=128) | (2, ..=64) => 2,
            _ => 1,
        }
    }

    /// The registers that a consumer thread may use. Each of an SM's four partitions has 512 for each lane.
    fn registers(self) -> usize {
        let warps = (self.occupancy() * self.threads() / 32).div_ceil(4);
        if self.uses_setmaxnreg() { 232 } else { (512 / warps / 8 * 8).min(248) }
    }

    fn stage_bytes(self) -> usize {
        (self.tile_m + self.tile_n) * self.tile_k_bytes
    }

    /// The partial sums that a CTA receives in split-K's reduction.
    fn reduction_bytes(self) -> usize {
        4 * self.tile_m * self.tile_n * (self.split_k - 1) / self.split_k
    }

    /// A multicast cluster's tiles count as one.
    fn tiles_m(self, gemm: &Gemm) -> usize {
        gemm.m.div_ceil(self.tile_m * self.multicast)
    }

    fn tiles_n(self, gemm: &Gemm) -> usize {
        gemm.n.div_ceil(self.tile_n)
    }

    /// The size of a grid that is not persistent.
    fn ctas(self, gemm: &Gemm) -> usize {
        gemm.batches * self.tiles_m(gemm) * self.tiles_n(gemm) * self.multicast * self.split_k
    }

    fn k_tiles_per_tap(self, gemm: &Gemm) -> usize {
        (gemm.channels * element_bytes(gemm)).div_ceil(self.tile_k_bytes)
    }

    fn k_tiles(self, gemm: &Gemm) -> usize {
        gemm.taps() * self.k_tiles_per_tap(gemm)
    }

    /// The shared memory that is left for the pipeline.
    fn pipeline_bytes(self, machine: Machine, gemm: &Gemm) -> usize {
        let per_column = epilogue::per_column_loads(&gemm.epilogue).len().max(1);
        let (tables, mbarriers) =
            (self.consumers() * 2 * per_column * self.tile_n * 4, 8 * (2 * MAX_STAGES + 2));
        // Static memory is padded to the alignment of the dynamic one, at most 128 bytes.
        let taken = tables + mbarriers + 128 + wgmma::TILE_ALIGNMENT;
        machine.shared_bytes_per_cta(self.ctas_per_sm).saturating_sub(taken)
    }

    /// As many as fit, but no more than a CTA has K tiles in all.
    fn stages(self, machine: Machine, gemm: &Gemm) -> usize {
        let tiles_per_cta = if self.split_k > 1 { 1 } else { self.ctas(gemm).div_ceil(machine.sm_count) };
        let k_tiles = (self.k_tiles(gemm).div_ceil(self.split_k) * tiles_per_cta).max(2);
        (self.pipeline_bytes(machine, gemm) / self.stage_bytes()).min(k_tiles).min(MAX_STAGES)
    }
}

pub fn launch(mut source: Source, gemm: &Gemm, config: Config) -> Launch {
    let (machine, bytes, unit) = (source.generator.machine, element_bytes(gemm), tensor_maps::unit(gemm));
    let (stages, tiles_m, tiles_n) =
        (config.stages(machine, gemm), config.tiles_m(gemm), config.tiles_n(gemm));
    let b_is_constant = source.generator.buffers[gemm.b.buffer.0].is_constant();
    // CTAs that run together should share the larger operand, so that it comes from DRAM once.
    let raster_along_m = gemm.n * gemm.taps() > gemm.pixels();

    let parameters = &mut source.parameters;
    parameters.add("a", Field::Map(tensor_maps::of_a(gemm, config)));
    parameters.add("b", Field::Map(tensor_maps::of_b(gemm, config)));
    parameters.add("backwards", Field::Backwards);
    parameters.add("next_weights", Field::NextWeights);
    parameters.add("next_weights_bytes", Field::NextWeightsBytes);
    parameters.ints([
        ("tiles", gemm.batches * tiles_m * tiles_n),
        ("tiles_per_batch", tiles_m * tiles_n),
        ("raster_tiles", if raster_along_m { tiles_m } else { tiles_n }),
        ("raster_along_m", raster_along_m.into()),
        ("stages", stages),
        ("k_tiles", config.k_tiles(gemm)),
        ("k_tiles_per_tap", config.k_tiles_per_tap(gemm)),
        ("b_tap_stride", gemm.b.row_stride * bytes / unit),
        ("a_group_stride", if gemm.window.is_some() { gemm.a.batch_stride * bytes / unit } else { 0 }),
        ("column_groups_per_batch", tensor_maps::column_groups_per_batch(gemm)),
        ("is_im2col", gemm.window.is_some().into()),
        ("b_is_constant", b_is_constant.into()),
    ]);
    describe_window(&mut source, &gemm.window.unwrap_or(POINTWISE));
    source.constants([
        ("CONSUMERS", config.consumers()),
        ("MMAS_M", config.mmas_m()),
        ("TILE_N", config.tile_n),
        ("TILE_K_BYTES", config.tile_k_bytes),
        ("MULTICAST", config.multicast),
        ("SPLIT_K", config.split_k),
        ("MAP_UNIT", unit),
        ("COLUMN_STRIDE", tensor_maps::column_stride(gemm)),
        ("THREADS", config.threads()),
        ("CTAS_PER_SM", config.occupancy()),
        ("REGISTERS", config.registers()),
        ("MAX_STAGES", MAX_STAGES),
    ]);
    source.flag("PING_PONG", config.schedule == Schedule::PingPong);
    source.flag("SETMAXNREG", config.uses_setmaxnreg());
    let per_column = epilogue::per_column_loads(&gemm.epilogue);
    epilogue::define(&mut source, &gemm.epilogue, gemm.domain(), accumulator_type(gemm), &per_column);
    source.append(include_str!("../../cuda/sm90.cu"));
    source.append(wgmma::function("wgmma", gemm.precision, config.tile_n, Form::SharedA));
    source.append(include_str!("../../cuda/gemm_wgmma_tiles.cu"));
    source.append(include_str!("../../cuda/gemm_wgmma_epilogue.cu"));
    source.append(include_str!("../../cuda/gemm_wgmma.cu"));
    source.finish(Grid {
        ctas: config.ctas(gemm),
        threads: config.threads(),
        shared_bytes: wgmma::TILE_ALIGNMENT + (stages * config.stage_bytes()).max(config.reduction_bytes()),
        cluster: config.multicast * config.split_k,
        is_persistent: config.split_k == 1,
    })
}
