//! The attention of `attention_decode.cu`, for a few queries.

use super::describe_operands;
use crate::epilogue::{self, VEC};
use crate::source::Source;
use crate::{Grid, Launch, Machine};
use std::fmt;
use truexec_plan::Attention;

const MAX_CLUSTER: usize = 8;
/// A CTA's warps leave their results in the first one's static shared memory, 48 bytes a thread of a group.
const MAX_PARTIALS: usize = 512;

/// One variant of the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    warps: usize,
    /// The CTAs of a cluster, which share a query's keys.
    split: usize,
}

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "decode, {} warps", self.warps)?;
        crate::tactic::write_features(formatter, &[(self.split > 1, format!("split-KV {}", self.split))])
    }
}

/// The threads that share a key.
fn lanes(attention: &Attention) -> usize {
    (attention.qk_dim.max(attention.v_dim) / VEC).next_power_of_two()
}

/// The one variant that suits `attention`, if it has few queries. How many keys a step has depends on the data, so
/// timing could not tell a better one.
pub fn config(machine: Machine, attention: &Attention) -> Option<Config> {
    let &Attention { batches, q_len, kv_len, qk_dim, v_dim, .. } = attention;
    let has_whole_vectors = qk_dim.is_multiple_of(VEC) && v_dim.is_multiple_of(VEC) && lanes(attention) <= 32;
    let is_whole = attention.kv_parts.is_none() && attention.varlen.is_none();
    (q_len <= Attention::FEW_QUERIES && has_whole_vectors && is_whole).then_some(())?;
    let (warps, max_cluster) = (8, if machine.has_wgmma() { MAX_CLUSTER } else { 1 });
    let is_worthwhile = |&split: &usize| {
        let groups = split * warps * 32 / lanes(attention);
        split * batches * q_len <= 2 * machine.sm_count
            && 2 * groups <= kv_len
            && split * warps * lanes(attention) <= MAX_PARTIALS
    };
    let split = [8, 4, 2].into_iter().filter(|&split| split <= max_cluster).find(is_worthwhile).unwrap_or(1);
    Some(Config { warps, split })
}

pub fn launch(mut source: Source, attention: &Attention, Config { warps, split }: Config) -> Launch {
    let domain = attention.score_domain();
    epilogue::define_score(&mut source, "score", &attention.score, domain, 1);
    if attention.has_key_ranges() {
        epilogue::define_key_bound(&mut source, &attention.key_ranges, domain);
    }
    describe_operands(&mut source, attention);
    source.constants([("THREADS", 32 * warps), ("LANES", lanes(attention)), ("V_DIM", attention.v_dim)]);
    source.switch("HAS_KEY_RANGES", attention.has_key_ranges());
    source.append(format!("#define SPLIT {split}"));
    if split > 1 {
        source.append(include_str!("../cuda/sm90.cu"));
    }
    source.append(include_str!("../cuda/attention_decode.cu"));
    source.append("#undef SPLIT");
    let grid = Grid::new(attention.batches * attention.q_len * split, 32 * warps);
    source.finish(Grid { cluster: split, ..grid })
}
