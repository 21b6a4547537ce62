//! The attention of `attention_mma.cu`: which tiles fit a GPU, and how one is launched.

use super::{Tile, describe_operands, scored_batches};
use crate::source::Source;
use crate::{Grid, Launch, Machine};
use itertools::Itertools;
use std::fmt;
use truexec_plan::Attention;

/// One variant of the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    tile: Tile,
    /// Each takes 16 queries, or 32 with half as many loads from shared memory for each MMA.
    warps: usize,
}

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "flash mma {}x{}, {} warps", self.tile.q, self.tile.kv, self.warps)
    }
}

/// The most promising first. There are none if the GPU has no MMA for the precision.
pub fn configs(machine: Machine, attention: &Attention) -> Vec<Config> {
    let max_v = if attention.qk_dim > 256 { 128 } else { 256 };
    let v = attention.v_dim.div_ceil(attention.v_dim.div_ceil(max_v)).next_multiple_of(32);
    let configs = [
        Config { tile: Tile { q: 128, kv: 64, v }, warps: 4 },
        Config { tile: Tile { q: 128, kv: 32, v }, warps: 4 },
        Config { tile: Tile { q: 64, kv: 64, v }, warps: 4 },
        Config { tile: Tile { q: 128, kv: 64, v }, warps: 8 },
        Config { tile: Tile { q: 64, kv: 32, v }, warps: 4 },
        Config { tile: Tile { q: 32, kv: 16, v }, warps: 2 },
    ];
    let fits = |&Config { tile, warps }: &Config| {
        let per_16_queries = tile.kv / 2 + tile.preloaded_registers(attention) + tile.v / 2;
        machine.has_mma(attention.precision)
            && shared_bytes(tile, attention) + 256 <= machine.shared_bytes
            && tile.q / (16 * warps) * per_16_queries + 32 <= 256
            && tile.suits(attention)
    };
    let leaves_sms_idle = |Config { tile, .. }: &Config| {
        tile.q > 64 && scored_batches(attention) * tile.per_head(attention) < machine.sm_count
    };
    let fitting = configs.into_iter().filter(fits).sorted_by_cached_key(leaves_sms_idle).collect_vec();
    // The widest heads need this one where shared memory is small.
    let smallest = Config { tile: Tile { q: 16, kv: 16, v }, warps: 1 };
    if fitting.is_empty() && fits(&smallest) { vec![smallest] } else { fitting }
}

/// Q, and two stages of K and V. Each row has 16 bytes to spare.
fn shared_bytes(tile: Tile, attention: &Attention) -> usize {
    let size = attention.precision.operand_type().size();
    let (k_pitch, v_pitch) = ((size * attention.qk_dim).next_multiple_of(32) + 16, size * tile.v + 16);
    tile.q * k_pitch + 2 * tile.kv * (k_pitch + v_pitch)
}

pub fn launch(mut source: Source, attention: &Attention, Config { tile, warps }: Config) -> Launch {
    source.constants([("THREADS", 32 * warps)]);
    describe_operands(&mut source, attention);
    tile.define_softmax(&mut source, attention, true);
    source.include_mma_sync(attention.precision);
    source.append(include_str!("../cuda/attention_mma.cu"));
    let grid = Grid::new(scored_batches(attention) * tile.per_head(attention), 32 * warps);
    source.finish(Grid { shared_bytes: shared_bytes(tile, attention), ..grid })
}
