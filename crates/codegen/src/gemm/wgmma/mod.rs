//! The Hopper GEMM of `gemm_wgmma.cu`: what a configuration needs, and how one is launched.

mod halo;
mod heuristic;
mod tensor_maps;

pub use heuristic::configs;

use super::{accumulator_type, define_im2col, define_weights, element_bytes};
use crate::source::Source;
use crate::wgmma::{self, Form};
use crate::{Field, Grid, Launch, Machine, epilogue};
use halo::Patch;
use std::fmt;
use truexec_ir::Index;
use truexec_plan::{Action, Gemm, Problem};

const MAX_STAGES: usize = 16;
const MAX_HALO_STAGES: usize = 4;
/// So many stages of packed weights in flight hide DRAM's latency, also behind the smallest tiles.
const MAX_LOOKAHEAD: usize = 8;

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
    /// For a direct convolution, whose taps share one load of the input: the shape of a tile's rows.
    patch: Option<Patch>,
    /// The CTAs of a cluster along M, which multicast B to each other.
    multicast: usize,
    /// The CTAs of a cluster that split one tile's K.
    split_k: usize,
    /// How many CTAs must fit one SM's shared memory: this kernel's, or under PDL the next one's.
    ctas_per_sm: usize,
    /// Whether the producers are a warpgroup that unpacks B.
    unpacks: bool,
}

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "wgmma {}x{}", self.tile_m, self.tile_n)?;
        if let Some(Patch { width, height }) = self.patch {
            write!(formatter, ", halo patch {height}x{width}")?;
        }
        let features = [
            (self.schedule == Schedule::PingPong, "ping-pong".to_owned()),
            (self.multicast > 1, format!("multicast {}", self.multicast)),
            (self.split_k > 1, format!("split-K {}", self.split_k)),
            (self.ctas_per_sm > 1, format!("{} CTAs/SM", self.ctas_per_sm)),
        ];
        crate::tactic::write_features(formatter, &features)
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
        128 * self.consumers() + if self.uses_setmaxnreg() || self.unpacks { 128 } else { 64 }
    }

    /// How many CTAs fit an SM's registers.
    fn occupancy(self) -> usize {
        match (self.consumers(), self.accumulators()) {
            (1, ..=32) => 3,
            (2, 33..) if self.unpacks => 1,
            (1, ..=128) | (2, ..=64) => 2,
            _ => 1,
        }
    }

    /// Those that a producer thread keeps after `setmaxnreg`.
    fn producer_registers(self) -> usize {
        if self.unpacks { 56 } else { 40 }
    }

    /// The registers that a consumer thread may use. Each of an SM's four partitions has 512 for each lane.
    fn registers(self) -> usize {
        let warps = (self.occupancy() * self.threads() / 32).div_ceil(4);
        let launched = (512 / warps / 8 * 8).min(248);
        if self.uses_setmaxnreg() { (3 * launched - self.producer_registers()) / 2 } else { launched }
    }

    fn stage_bytes(self) -> usize {
        (if self.patch.is_some() { 0 } else { self.tile_m } + self.tile_n) * self.tile_k_bytes
    }

    /// The partial sums that a CTA receives in split-K's reduction.
    fn reduction_bytes(self) -> usize {
        4 * self.tile_m * self.tile_n * (self.split_k - 1) / self.split_k
    }

    /// A multicast cluster's tiles count as one.
    fn tiles_m(self, gemm: &Gemm) -> usize {
        self.patch.map_or(gemm.m.div_ceil(self.tile_m), |patch| patch.count(gemm)).div_ceil(self.multicast)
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
        gemm.taps() / self.taps_per_k_tile(gemm) * self.k_tiles_per_tap(gemm)
    }

    /// Each of them is a stage of the pipeline.
    fn taps_per_k_tile(self, gemm: &Gemm) -> usize {
        gemm.window.as_ref().filter(|_| self.patch.is_some()).map_or(1, halo::taps_per_plane)
    }

    /// One input patch. These have a pipeline of their own.
    fn halo_bytes(self, gemm: &Gemm) -> usize {
        let pixels =
            self.patch.zip(gemm.window).map_or(0, |(patch, window)| patch.with_halo(&window).pixels());
        (pixels * self.tile_k_bytes).next_multiple_of(wgmma::TILE_ALIGNMENT)
    }

    /// The K tiles that a CTA goes through in all.
    fn k_tiles_per_cta(self, machine: Machine, gemm: &Gemm) -> usize {
        let tiles = if self.split_k > 1 { 1 } else { self.ctas(gemm).div_ceil(machine.sm_count) };
        self.k_tiles(gemm).div_ceil(self.split_k) * tiles
    }

    /// Two, or as many as fit half of the memory.
    fn halo_stages(self, machine: Machine, gemm: &Gemm) -> usize {
        let fitting = (self.pipeline_bytes(machine, gemm) / 2).checked_div(self.halo_bytes(gemm));
        fitting
            .map_or(0, |fitting| fitting.clamp(2, MAX_HALO_STAGES).min(self.k_tiles_per_cta(machine, gemm)))
    }

    /// The shared memory that is left for the pipeline.
    fn pipeline_bytes(self, machine: Machine, gemm: &Gemm) -> usize {
        let per_column = epilogue::per_column_loads(&gemm.epilogue).len().max(1);
        let (tables, mbarriers) = (
            self.consumers() * 2 * per_column * self.tile_n * 4,
            8 * (2 * (MAX_STAGES + MAX_HALO_STAGES) + 2),
        );
        // Static memory is padded to the alignment of the dynamic one, at most 128 bytes.
        let taken = tables + mbarriers + 128 + wgmma::TILE_ALIGNMENT + self.reduction_bytes();
        machine.shared_bytes_per_cta(self.ctas_per_sm).saturating_sub(taken)
    }

    /// As many as fit, but no more than a CTA goes through.
    fn stages(self, machine: Machine, gemm: &Gemm) -> usize {
        let room = self
            .pipeline_bytes(machine, gemm)
            .saturating_sub(self.halo_stages(machine, gemm) * self.halo_bytes(gemm));
        let needed = (self.k_tiles_per_cta(machine, gemm) * self.taps_per_k_tile(gemm)).max(2);
        // An unpacker's text depends on its stages, and must serve every size of a range.
        (room / self.stage_bytes()).min(if self.unpacks { MAX_STAGES } else { needed.min(MAX_STAGES) })
    }
}

/// Rows of an odd length take no wide stores, so there a warp's lanes should have neighbouring columns.
fn transposes(gemm: &Gemm) -> bool {
    const MIN_COLUMNS: usize = 16;
    let is_along_rows =
        |(_, address): (_, &Index)| address.evaluate(&[0, 0, 1]) - address.evaluate(&[0; 3]) == 1;
    gemm.n >= MIN_COLUMNS && !gemm.n.is_multiple_of(4) && gemm.epilogue.stores().all(is_along_rows)
}

pub fn launch(mut source: Source, gemm: &Gemm, config: Config) -> Launch {
    let (machine, bytes, unit) = (source.generator.machine, element_bytes(gemm), tensor_maps::unit(gemm));
    let (stages, tiles_m, tiles_n) =
        (config.stages(machine, gemm), config.tiles_m(gemm), config.tiles_n(gemm));
    let halo_stages = config.halo_stages(machine, gemm);
    let pipeline_bytes = stages * config.stage_bytes() + halo_stages * config.halo_bytes(gemm);
    let b_is_constant = source.generator.buffers[gemm.b.buffer.0].is_constant();
    // CTAs that run together should share the larger operand, so that it comes from DRAM once.
    let raster_along_m = gemm.n * gemm.bytes_per_column() > gemm.pixels() * gemm.channels * bytes;

    let patched = config.patch.zip(gemm.window);

    let parameters = &mut source.parameters;
    parameters.add("a", Field::Map(tensor_maps::of_a(gemm, config)));
    if !config.unpacks {
        parameters.add("b", Field::Map(tensor_maps::of_b(gemm, config)));
    }
    parameters.add("backwards", Field::Backwards);
    parameters.add("next_weights", Field::NextWeights);
    parameters.add("next_weights_bytes", Field::NextWeightsBytes);
    parameters.divisors([
        ("tiles_per_batch", tiles_m * tiles_n),
        // The tiles along the axis that consecutive CTAs follow.
        ("raster_tiles", if raster_along_m { tiles_m } else { tiles_n }),
        ("rows_per_plane", patched.map_or(1, |(_, window)| window.output[1] * window.output[2])),
        ("k_tiles_per_tap", config.k_tiles_per_tap(gemm)),
    ]);
    parameters.ints([
        // A cluster's tiles count as one.
        ("tiles", gemm.batches * tiles_m * tiles_n),
        ("raster_along_m", raster_along_m.into()),
        (
            "patches_per_plane",
            patched.map_or(0, |(patch, window)| patch.across(&window) * patch.down(&window)),
        ),
        ("stages", stages),
        ("pipeline_bytes", pipeline_bytes),
        ("k_tiles", config.k_tiles(gemm)),
        // Along K, in the tensor maps' units: from one tap's weights to the next's, and between groups' channels.
        ("b_tap_stride", gemm.b.row_stride * bytes / unit),
        ("a_group_stride", if gemm.window.is_some() { gemm.a.batch_stride * bytes / unit } else { 0 }),
        ("column_groups_per_batch", tensor_maps::column_groups_per_batch(gemm)),
        ("is_im2col", gemm.window.is_some().into()),
        ("b_is_constant", b_is_constant.into()),
    ]);
    define_im2col(&mut source, gemm);
    define_weights(&mut source, gemm);
    source.constants([
        ("CONSUMERS", config.consumers()),
        ("MMAS_M", config.mmas_m()),
        ("TILE_N", config.tile_n),
        ("TILE_K_BYTES", config.tile_k_bytes),
        ("MULTICAST", config.multicast),
        ("SPLIT_K", config.split_k),
        ("MAP_UNIT", unit),
        ("THREADS", config.threads()),
        ("CTAS_PER_SM", config.occupancy()),
        ("REGISTERS", config.registers()),
        ("PRODUCER_REGISTERS", config.producer_registers()),
        ("MAX_STAGES", MAX_STAGES),
    ]);
    source.flag("PING_PONG", config.schedule == Schedule::PingPong);
    source.flag("SETMAXNREG", config.uses_setmaxnreg());
    let per_column = epilogue::per_column_loads(&gemm.epilogue);
    let (transposes, accumulator) = (transposes(gemm), accumulator_type(gemm.precision));
    source.flag("TRANSPOSES", transposes);
    let is_constant = |&register| matches!(gemm.epilogue[register].action, Action::Load(buffer, _) if source.generator.buffers[buffer.0].is_constant());
    let has_constant_columns = per_column.iter().all(is_constant);
    source.flag("CONSTANT_COLUMNS", has_constant_columns);
    let width = if transposes { 1 } else { epilogue::VEC };
    epilogue::define_up_to(width, &mut source, &gemm.epilogue, gemm.domain(), accumulator, &per_column);
    source.append(include_str!("../../cuda/sm90.cu"));
    source.append(include_str!("../../cuda/pipeline.cu"));
    source.append(wgmma::function("wgmma", gemm.precision, config.tile_n, Form::SharedA));
    source.append(include_str!("../../cuda/gemm_wgmma_tiles.cu"));
    match patched {
        Some((patch, window)) => {
            let halo = patch.with_halo(&window);
            source
                .parameters
                .divisors([("patches_x", patch.across(&window)), ("patches_y", patch.down(&window))]);
            source.parameters.ints([("a_stages", halo_stages)]);
            source.constants([
                ("PATCH_X", patch.width),
                ("PATCH_Y", patch.height),
                ("HALO_X", halo.width),
                ("HALO_Y", halo.height),
            ]);
            source.constants([
                ("BLOCK_X", if patch.height == 1 { 64 } else { 8 }),
                ("MAX_A_STAGES", MAX_HALO_STAGES),
            ]);
            source.append(include_str!("../../cuda/conv_wgmma_mainloop.cu"));
        }
        None => source.append(include_str!("../../cuda/gemm_wgmma_mainloop.cu")),
    }
    if config.unpacks {
        // The other stages are unpacked, and wait for the consumers.
        source.constants([("LOOKAHEAD", (3 * stages / 4).min(MAX_LOOKAHEAD))]);
        source.append(include_str!("../../cuda/cp_async.cu"));
        source.append(include_str!("../../cuda/packed_tile.cu"));
        source.append(include_str!("../../cuda/gemm_wgmma_unpacker.cu"));
    }
    source.append(include_str!("../../cuda/gemm_wgmma_epilogue.cu"));
    source.append(include_str!("../../cuda/gemm_wgmma.cu"));
    source.finish(Grid {
        ctas: config.ctas(gemm),
        threads: config.threads(),
        shared_bytes: wgmma::TILE_ALIGNMENT + pipeline_bytes + config.reduction_bytes(),
        cluster: config.multicast * config.split_k,
        is_persistent: config.split_k == 1,
    })
}
