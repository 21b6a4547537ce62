//! Attention for a few queries: `attention_decode_mma.cu` for 16-bit operands, and `attention_decode_simt.cu` for any.

use super::describe_operands;
use crate::epilogue::{self, VEC};
use crate::source::Source;
use crate::{Grid, Launch, Machine};
use std::fmt;
use truexec_plan::Attention;

/// The size of a `Partial`.
const PARTIAL_BYTES: usize = 48;
/// The queries that are one MMA's.
const MAX_QUERIES: usize = 8;
/// The keys that a warp takes at a time on tensor cores.
const TILE_KV: usize = 16;
const MAX_STAGES: usize = 4;
const MAX_CLUSTER: usize = 8;
/// Which split is best depends on how its clusters fall on the GPCs.
const TIMED_SPLITS: usize = 4;

/// One variant of either kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub(crate) uses_mma: bool,
    warps: usize,
    /// At least two, which leaves room for the kernels before and after it.
    ctas_per_sm: usize,
    /// The CTAs of a cluster, which share the keys.
    split: usize,
}

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "decode {}, {} warps", if self.uses_mma { "mma" } else { "simt" }, self.warps)?;
        let features = [
            (self.ctas_per_sm > 2, format!("{} CTAs/SM", self.ctas_per_sm)),
            (self.split > 1, format!("split-KV {}", self.split)),
        ];
        crate::tactic::write_features(formatter, &features)
    }
}

impl Config {
    fn clusters_per_group(self, attention: &Attention) -> usize {
        // Each vector of a cluster's results takes a thread.
        let room = MAX_QUERIES.min(32 * self.warps * VEC / attention.v_dim);
        queries_per_group(attention).div_ceil(if self.uses_mma { room } else { 1 })
    }

    /// Those of one cluster.
    fn queries(self, attention: &Attention) -> usize {
        queries_per_group(attention).div_ceil(self.clusters_per_group(attention))
    }

    fn ctas(self, attention: &Attention) -> usize {
        attention.batches / attention.kv_group * self.clusters_per_group(attention) * self.split
    }

    /// The bytes that all warps' results take, and those that a CTA gets from its cluster.
    fn partial_bytes(self, attention: &Attention) -> (usize, usize) {
        let results = self.queries(attention) * attention.v_dim / VEC;
        let received = if self.split > 1 { results.next_multiple_of(8 * self.split) } else { 0 };
        (self.warps * results * PARTIAL_BYTES, received * PARTIAL_BYTES)
    }

    fn stage_bytes(self, attention: &Attention) -> usize {
        let channels = attention.qk_dim.next_multiple_of(64) + attention.v_dim.next_multiple_of(64);
        2 * self.warps * TILE_KV * channels
    }

    /// None on CUDA cores.
    fn stages(self, machine: Machine, attention: &Attention) -> usize {
        let room = machine.shared_bytes_per_cta(self.ctas_per_sm) - self.partial_bytes(attention).1;
        let tiles = attention.kv_len.div_ceil(self.split * self.warps * TILE_KV);
        if self.uses_mma { (room / self.stage_bytes(attention)).min(tiles).clamp(1, MAX_STAGES) } else { 0 }
    }

    fn shared_bytes(self, machine: Machine, attention: &Attention) -> usize {
        let (own, received) = self.partial_bytes(attention);
        received + own.max(self.stages(machine, attention) * self.stage_bytes(attention))
    }

    /// Whether every warp has keys, and all CTAs may run at once.
    fn is_worth_splitting(self, machine: Machine, attention: &Attention) -> bool {
        let keys_per_warp = if self.uses_mma { TILE_KV } else { 2 * 32 / lanes(attention) };
        // A cluster stays within one GPC, so some room goes unused. A step is not timed, and leaves a margin for that.
        let room = self.ctas_per_sm * machine.sm_count;
        self.split * self.warps * keys_per_warp <= attention.kv_len
            && self.ctas(attention) <= if attention.is_step { room * 3 / 4 } else { room }
    }
}

/// The queries that read the same K and V.
fn queries_per_group(attention: &Attention) -> usize {
    attention.kv_group * attention.q_len
}

/// The threads that share a key on CUDA cores.
fn lanes(attention: &Attention) -> usize {
    (attention.qk_dim.max(attention.v_dim) / VEC).next_power_of_two()
}

/// The most promising first, if `attention` has few queries. A step gets only that one: how many keys it has depends
/// on the data, so timing could not tell a better one.
pub fn configs(machine: Machine, attention: &Attention) -> Vec<Config> {
    let &Attention { q_len, qk_dim, v_dim, precision, .. } = attention;
    let has_whole_vectors = qk_dim.is_multiple_of(VEC) && v_dim.is_multiple_of(VEC) && lanes(attention) <= 32;
    let is_whole = attention.kv_parts.is_none() && attention.varlen.is_none();
    if q_len > Attention::FEW_QUERIES || !has_whole_vectors || !is_whole {
        return Vec::new();
    }
    let uses_mma = machine.has_16_bit_mma(precision);
    // Warps and CTAs an SM. Wider heads leave room for the pipelines of fewer warps. Small CTAs spread evenly, which
    // pays only for many keys.
    let sizes: &[_] = match qk_dim.max(v_dim) {
        _ if !uses_mma => &[(8, 3)],
        ..=64 => &[(8, 2)],
        65..=128 => &[(4, 2), (2, 4)],
        129.. => &[(4, 2)],
    };
    let suits = |config: &Config| {
        config.split == 1 || machine.has_wgmma() && config.is_worth_splitting(machine, attention)
    };
    let variants = |&(warps, ctas_per_sm): &(usize, usize)| {
        let configs =
            (1..=MAX_CLUSTER).rev().map(move |split| Config { uses_mma, warps, ctas_per_sm, split });
        configs.filter(suits).take(TIMED_SPLITS)
    };
    sizes.iter().flat_map(variants).take(if attention.is_step { 1 } else { usize::MAX }).collect()
}

pub fn launch(mut source: Source, attention: &Attention, config: Config) -> Launch {
    let (Config { warps, split, .. }, domain) = (config, attention.score_domain());
    let machine = source.generator.machine;
    epilogue::define_score(&mut source, "score", &attention.score, domain, 1);
    if attention.has_key_ranges() {
        epilogue::define_key_bound(&mut source, &attention.key_ranges, domain);
    }
    describe_operands(&mut source, attention);
    source.parameters.ints([
        ("queries_per_group", queries_per_group(attention)),
        ("clusters_per_group", config.clusters_per_group(attention)),
    ]);
    source.constants([("THREADS", 32 * warps), ("CTAS_PER_SM", config.ctas_per_sm)]);
    source.constants([("QUERIES", config.queries(attention)), ("V_DIM", attention.v_dim)]);
    source.switch("HAS_KEY_RANGES", attention.has_key_ranges());
    source.append(format!("#define SPLIT {split}"));
    if split > 1 {
        source.append(include_str!("../cuda/sm90.cu"));
    }
    source.append(include_str!("../cuda/attention_decode.cu"));
    if config.uses_mma {
        source.constants([("TILE_KV", TILE_KV), ("STAGES", config.stages(machine, attention))]);
        source.include_mma_sync(attention.precision);
        source.append(include_str!("../cuda/attention_decode_mma.cu"));
    } else {
        source.constants([("LANES", lanes(attention))]);
        source.append(include_str!("../cuda/attention_decode_simt.cu"));
    }
    source.append("#undef SPLIT");
    let shared_bytes = config.shared_bytes(machine, attention);
    source.finish(Grid { cluster: split, shared_bytes, ..Grid::new(config.ctas(attention), 32 * warps) })
}
