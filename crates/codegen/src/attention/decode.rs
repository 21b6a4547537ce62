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
/// A wider head's fragments would not fit the registers.
const MAX_MMA_DIM: usize = 128;

/// One variant of either kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub(crate) uses_mma: bool,
    warps: usize,
    /// The CTAs of a cluster, which share the keys.
    split: usize,
}

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "decode {}, {} warps", if self.uses_mma { "mma" } else { "simt" }, self.warps)?;
        crate::tactic::write_features(formatter, &[(self.split > 1, format!("split-KV {}", self.split))])
    }
}

impl Config {
    /// Either leaves half of an SM's registers to the kernels before and after it.
    fn ctas_per_sm(self) -> usize {
        if self.uses_mma { 2 } else { 3 }
    }

    fn clusters_per_group(self, attention: &Attention) -> usize {
        queries_per_group(attention).div_ceil(if self.uses_mma { MAX_QUERIES } else { 1 })
    }

    /// Those of one cluster.
    fn queries(self, attention: &Attention) -> usize {
        queries_per_group(attention).div_ceil(self.clusters_per_group(attention))
    }

    fn ctas(self, attention: &Attention) -> usize {
        attention.batches / attention.kv_group * self.clusters_per_group(attention) * self.split
    }

    /// Whether every warp has keys, and all CTAs run at once. A cluster stays within one GPC, so some room goes unused.
    fn is_worth_splitting(self, machine: Machine, attention: &Attention) -> bool {
        let keys_per_warp = if self.uses_mma { 16 } else { 2 * 32 / lanes(attention) };
        self.split * self.warps * keys_per_warp <= attention.kv_len
            && 4 * self.ctas(attention) <= 3 * self.ctas_per_sm() * machine.sm_count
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
    let dim = qk_dim.max(v_dim);
    let uses_mma = machine.has_mma(precision) && precision.operand_type().size() == 2 && dim <= MAX_MMA_DIM;
    let warps = if uses_mma && dim > MAX_MMA_DIM / 2 { 6 } else { 8 };
    let configs = [8, 6, 4, 3, 2, 1].into_iter().map(|split| Config { uses_mma, warps, split });
    configs
        .filter(|config| {
            config.split == 1 || machine.has_wgmma() && config.is_worth_splitting(machine, attention)
        })
        .take(if attention.is_step { 1 } else { 3 })
        .collect()
}

pub fn launch(mut source: Source, attention: &Attention, config: Config) -> Launch {
    let (Config { warps, split, .. }, domain) = (config, attention.score_domain());
    epilogue::define_score(&mut source, "score", &attention.score, domain, 1);
    if attention.has_key_ranges() {
        epilogue::define_key_bound(&mut source, &attention.key_ranges, domain);
    }
    describe_operands(&mut source, attention);
    source.parameters.ints([
        ("queries_per_group", queries_per_group(attention)),
        ("clusters_per_group", config.clusters_per_group(attention)),
    ]);
    let queries = config.queries(attention);
    source.constants([("THREADS", 32 * warps), ("CTAS_PER_SM", config.ctas_per_sm())]);
    source.constants([("QUERIES", queries), ("V_DIM", attention.v_dim)]);
    source.switch("HAS_KEY_RANGES", attention.has_key_ranges());
    source.append(format!("#define SPLIT {split}"));
    if split > 1 {
        source.append(include_str!("../cuda/sm90.cu"));
    }
    source.append(include_str!("../cuda/attention_decode.cu"));
    if config.uses_mma {
        source.include_mma_sync(attention.precision);
        source.append(include_str!("../cuda/attention_decode_mma.cu"));
    } else {
        source.constants([("LANES", lanes(attention))]);
        source.append(include_str!("../cuda/attention_decode_simt.cu"));
    }
    source.append("#undef SPLIT");
    let shared_bytes = (warps + split) * queries * attention.v_dim / VEC * PARTIAL_BYTES;
    source.finish(Grid { cluster: split, shared_bytes, ..Grid::new(config.ctas(attention), 32 * warps) })
}
