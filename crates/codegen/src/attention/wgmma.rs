//! The Hopper attention of `attention_wgmma.cu`: which configurations suit a problem, and how one is launched.

use super::Tile;
use crate::source::Source;
use crate::wgmma::{self, Form};
use crate::{Field, Grid, Launch, Machine, MapAxis, TensorMap};
use itertools::{Itertools, iproduct};
use std::fmt;
use truexec_plan::{Attention, Heads, Problem, Program, ROW};

const MAX_STAGES: usize = 4;
/// The K and V of a section of heads, which should stay in L2 while all of their queries visit them.
const SECTION_BYTES: usize = 20 << 20;

/// One variant of the kernel. `attention_wgmma.cu` explains the terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    tile: Tile,
    is_pipelined: bool,
    split_kv: usize,
    evicts_first: bool,
}

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "flash wgmma {}x{}", self.tile.q, self.tile.kv)?;
        let features = [
            (self.is_pipelined, if self.consumers() > 1 { "ping-pong" } else { "pipelined" }.to_owned()),
            (self.split_kv > 1, format!("split-KV {}", self.split_kv)),
            (self.evicts_first, "evict first".to_owned()),
        ];
        crate::tactic::write_features(formatter, &features)
    }
}

impl Config {
    pub(crate) fn is_slow_to_compile(self) -> bool {
        self.is_pipelined || self.tile.kv > 64
    }

    fn consumers(self) -> usize {
        self.tile.q / 64
    }

    fn uses_setmaxnreg(self) -> bool {
        self.is_pipelined && self.consumers() > 1
    }

    /// A producer that gives up registers must be a whole warpgroup.
    fn threads(self) -> usize {
        128 * self.consumers() + if self.uses_setmaxnreg() { 128 } else { 32 }
    }

    /// What a consumer thread holds: its scores, P or what the scores load, the output, and a few addresses.
    fn needed_registers(self, attention: &Attention) -> usize {
        let Tile { kv, v, .. } = self.tile;
        let besides = if self.is_pipelined { kv / 4 } else { self.tile.preloaded_registers(attention) };
        kv / 2 + besides + v / 2 + 32
    }

    fn producer_registers(self) -> usize {
        if self.consumers() == 3 { 32 } else { 40 }
    }

    /// What `setmaxnreg` can give a consumer thread. Each of an SM's four partitions has 512 for each lane.
    fn consumer_registers(self) -> usize {
        ((512 - self.producer_registers()) / self.consumers() / 8 * 8).min(248)
    }

    fn q_bytes(self, attention: &Attention) -> usize {
        2 * self.tile.q * attention.qk_dim.next_multiple_of(64)
    }

    /// One stage of K and one of V.
    fn stage_bytes(self, attention: &Attention) -> usize {
        2 * self.tile.kv * (attention.qk_dim.next_multiple_of(64) + self.tile.v.next_multiple_of(64))
    }

    /// How many CTAs fit an SM's registers and shared memory.
    fn occupancy(self, machine: Machine, attention: &Attention) -> usize {
        let (registers, min_bytes) =
            (self.needed_registers(attention), self.q_bytes(attention) + 2 * self.stage_bytes(attention));
        let by_registers = match self.uses_setmaxnreg() {
            true => usize::from(registers <= self.consumer_registers()),
            false if registers > 255 => 0,
            false => (512 / registers * 4 / (self.threads() / 32)).min(4),
        };
        (1..=by_registers)
            .rfind(|&ctas| min_bytes + spare_bytes(attention) <= machine.shared_bytes_per_cta(ctas))
            .unwrap_or(0)
    }

    fn stages(self, machine: Machine, attention: &Attention) -> Stages {
        let (q_bytes, stage_bytes) = (self.q_bytes(attention), self.stage_bytes(attention));
        // A small CTA that is alone leaves room for the next kernel to start under PDL.
        let ctas = self.occupancy(machine, attention).max(if self.uses_setmaxnreg() || self.split_kv > 1 {
            1
        } else {
            2
        });
        let room = machine.shared_bytes_per_cta(ctas) - spare_bytes(attention);
        let q = if self.split_kv == 1 && 2 * (q_bytes + stage_bytes) <= room { 2 } else { 1 };
        let wanted = attention.kv_len.div_ceil(self.tile.kv) + 1;
        Stages { q, kv: (room.saturating_sub(q * q_bytes) / stage_bytes).min(wanted).clamp(2, MAX_STAGES) }
    }

    fn ctas(self, attention: &Attention) -> usize {
        attention.batches * self.tile.per_head(attention) * self.split_kv
    }

    /// The time that the busiest SM takes.
    fn estimated_cycles(self, machine: Machine, attention: &Attention) -> usize {
        let Tile { q, kv, v } = self.tile;
        let (tiles, occupancy) = (
            (full_batches(attention) * self.tile.per_head(attention) * self.split_kv)
                .div_ceil(machine.sm_count),
            self.occupancy(machine, attention),
        );
        let (resident, qk_dim) = (occupancy.min(tiles), attention.qk_dim.next_multiple_of(16));
        // With a narrow N, Q K^T is bound by its reads of shared memory.
        let mma = q * (qk_dim * kv.max(32 + kv / 2) + kv * v) / 2048;
        let softmax = q * (kv + 16) / 16;
        let load = self.stage_bytes(attention) / 48;
        let overlapping = self.consumers() * resident + usize::from(self.is_pipelined);
        let step = (mma.max(softmax) + mma.min(softmax) / overlapping.pow(2)).max(load);
        let steps = attention.kv_len.div_ceil(kv).div_ceil(self.split_kv);
        let per_tile = (1500 + 8 * v) / resident + if self.split_kv > 1 { 500 * self.split_kv } else { 0 };
        tiles * (steps * step + per_tile)
    }
}

/// The mbarriers, what the producer hands on with each Q, and the alignment of the tiles.
fn spare_bytes(attention: &Attention) -> usize {
    wgmma::TILE_ALIGNMENT + if attention.varlen.is_some() { 384 } else { 256 }
}

/// The heads of as many samples as could all have the max length.
fn full_batches(attention: &Attention) -> usize {
    attention
        .varlen
        .map_or(attention.batches, |packed| attention.heads * packed.tokens.div_ceil(attention.q_len))
}

struct Stages {
    q: usize,
    kv: usize,
}

/// The most promising first.
pub fn configs(machine: Machine, attention: &Attention) -> Vec<Config> {
    let attention = &worth_skipping(machine, attention);
    let &Attention { kv_len, v_dim, .. } = attention;
    let is_streamed = attention.q_len <= 64
        && attention.kv_group == 1
        && attention.operand_bytes() > Some(2 * SECTION_BYTES);
    let v = if v_dim > 256 { 256 } else { v_dim.next_multiple_of(8) };
    // Besides the usual sizes, those that cover a short sequence, such as a ViT's, with the least padding.
    let snug = [96, 144, 192].map(|max| kv_len.div_ceil(kv_len.div_ceil(max)).next_multiple_of(16));
    let sizes = [128, 96, 80, 64, 32, 176].into_iter().chain(snug).unique();
    let configs = iproduct!([64, 128, 192], sizes, [false, true], [1, 2, 3, 4, 6, 8], [true, false]);
    let configs = configs.map(|(q, kv, is_pipelined, split_kv, evicts_first)| Config {
        tile: Tile { q, kv, v },
        evicts_first,
        is_pipelined,
        split_kv,
    });
    let is_sensible = |config: &Config| {
        let (Config { tile, is_pipelined, split_kv, .. }, steps) = (*config, kv_len.div_ceil(config.tile.kv));
        let can_split = tile.q == 64
            && attention.varlen.is_none()
            && !is_pipelined
            && steps >= 2 * split_kv
            && config.ctas(attention) <= 2 * machine.sm_count;
        config.occupancy(machine, attention) > 0
            && tile.suits(attention)
            && (tile.kv > 32 || snug.contains(&tile.kv) || attention.qk_dim > 256)
            && (split_kv == 1 || can_split)
            && (!is_pipelined || steps > 1)
            && (!config.evicts_first || is_streamed)
    };
    let ranked = configs
        .filter(is_sensible)
        .sorted_by_cached_key(|config| config.estimated_cycles(machine, attention));
    // The estimate is rough, so the best few of each schedule come before the runners-up of any.
    let mut ranks = std::collections::HashMap::<_, usize>::new();
    let mut rank = |config: &Config| {
        let rank = ranks
            .entry((config.tile.q, config.is_pipelined, config.split_kv, config.evicts_first))
            .or_default();
        *rank += 1;
        *rank
    };
    ranked
        .map(|config| (rank(&config), config))
        .sorted_by_cached_key(|(rank, _)| *rank)
        .map(|(_, config)| config)
        .collect()
}

/// The attention without its key ranges, if it is so brief that waiting for them takes longer than they could save.
fn worth_skipping(machine: Machine, attention: &Attention) -> Attention {
    const MAX_BRIEF_KEYS: usize = 512;
    let is_one_wave = full_batches(attention) * attention.q_len.div_ceil(64) <= machine.sm_count;
    match is_one_wave && attention.kv_len <= MAX_BRIEF_KEYS {
        true => Attention { key_ranges: Program::default(), ..attention.clone() },
        false => attention.clone(),
    }
}

pub fn launch(mut source: Source, attention: &Attention, config: Config) -> Launch {
    let attention = &worth_skipping(source.generator.machine, attention);
    let &Attention { batches, heads, kv_group, q_len, kv_len, qk_dim, v_dim, precision, .. } = attention;
    let (machine, tile) = (source.generator.machine, config.tile);
    let stages = config.stages(machine, attention);
    let map =
        |Heads { matrix, head_stride }, columns: usize, rows: usize, box_rows: usize, own_heads: usize| {
            let axis =
                |size, stride: usize, box_size| MapAxis { size, stride: (2 * stride).max(16), box_size };
            // A ragged map's samples start at any row, and count from a whole sample before the buffer.
            let (samples, lead) = match attention.varlen {
                Some(packed) => (axis(packed.tokens + 1, matrix.row_stride, 1), rows * matrix.row_stride),
                None => (axis(batches / heads, matrix.batch_stride, 1), 0),
            };
            let axes = vec![
                MapAxis { size: 2 * columns, stride: 1, box_size: 128 },
                axis(rows, matrix.row_stride, box_rows),
                axis(own_heads, head_stride, 1),
                samples,
            ];
            Field::Map(TensorMap {
                buffer: matrix.buffer,
                offset: 2 * (matrix.offset as i64 - lead as i64),
                is_tf32: false,
                axes,
                im2col: Vec::new(),
            })
        };
    // Only a mask that differs from row to row gives a head's tiles unequal work.
    let is_uneven = attention.key_ranges.loads().any(|(_, address)| address.uses(ROW));
    let max_heads =
        if is_uneven { (SECTION_BYTES / (2 * kv_len * (qk_dim + v_dim)) * kv_group).max(2) } else { 1 };
    let section_heads = batches.div_ceil(batches.div_ceil(max_heads));

    let parameters = &mut source.parameters;
    parameters.add("q", map(attention.q, qk_dim, q_len, tile.q, heads));
    parameters.add("k", map(attention.k, qk_dim, kv_len, tile.kv, heads / kv_group));
    parameters.add("v", map(attention.v, v_dim, kv_len, tile.kv, heads / kv_group));
    parameters.add("backwards", Field::Backwards);
    parameters.ints([
        ("q_stages", stages.q),
        ("stages", stages.kv),
        ("tiles", batches * tile.per_head(attention)),
        ("section_heads", section_heads),
        ("sections", batches.div_ceil(section_heads)),
    ]);
    source.constants([
        ("CONSUMERS", config.consumers()),
        ("SPLIT_KV", config.split_kv),
        ("THREADS", config.threads()),
        ("CTAS_PER_SM", config.occupancy(machine, attention)),
        ("REGISTERS", config.consumer_registers()),
        ("PRODUCER_REGISTERS", config.producer_registers()),
        ("MAX_STAGES", MAX_STAGES),
    ]);
    source.flag("EVICTS_FIRST", config.evicts_first);
    source.flag("PIPELINED", config.is_pipelined);
    source.flag("SETMAXNREG", config.uses_setmaxnreg());
    tile.define_softmax(&mut source, attention, !config.is_pipelined);
    source.append(include_str!("../cuda/sm90.cu"));
    source.append(include_str!("../cuda/pipeline.cu"));
    source.append(wgmma::function("wgmma_qk_first", precision, tile.kv, Form::SharedAOverwriting));
    source.append(wgmma::function("wgmma_qk", precision, tile.kv, Form::SharedA));
    source.append(wgmma::function("wgmma_pv", precision, tile.v, Form::RegisterA));
    source.append(include_str!("../cuda/attention_wgmma_tiles.cu"));
    source.append(include_str!("../cuda/attention_wgmma.cu"));
    let pipelines = stages.q * config.q_bytes(attention) + stages.kv * config.stage_bytes(attention);
    let merged_state = if config.split_kv > 1 { 16 * 128 * (tile.v / 8 + 1) } else { 0 };
    source.finish(Grid {
        ctas: config.ctas(attention),
        threads: config.threads(),
        shared_bytes: wgmma::TILE_ALIGNMENT + pipelines.max(merged_state),
        cluster: config.split_kv,
        is_persistent: config.split_kv == 1,
    })
}
