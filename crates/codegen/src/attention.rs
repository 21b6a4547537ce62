//! Attention: a plain kernel, and flash attention on `mma.sync` and on `wgmma`.

use crate::scalar::storage_type;
use crate::source::Source;
use crate::wgmma::{self, Form};
use crate::{Field, Generator, Grid, Launch, Machine, Tactic, TensorMap, epilogue};
use itertools::Itertools;
use std::fmt;
use truexec_plan::{Attention, Heads, Precision, Problem, ROW};
use truexec_tensor::DType;

const OPERANDS: [&str; 3] = ["queries", "keys", "values"];
const MAX_STAGES: usize = 4;
/// What the alignment of tiles and the barriers take.
const SPARE_BYTES: usize = 1024 + 256;

/// The queries of a block, and the keys that it takes at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    rows: usize,
    pub(crate) tile_kv: usize,
    is_wgmma: bool,
}

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "flash {} {}x{}",
            if self.is_wgmma { "wgmma" } else { "mma" },
            self.rows,
            self.tile_kv
        )
    }
}

impl Config {
    /// The columns of the values, padded.
    fn width(self, attention: &Attention) -> usize {
        attention.v_dim.next_multiple_of(if self.is_wgmma { 64 } else { 32 })
    }

    /// Warpgroups come with one more warp, which issues their copies.
    fn threads(self) -> usize {
        2 * self.rows + if self.is_wgmma { 32 } else { 0 }
    }

    /// The bytes of the queries, and of one stage of keys and values.
    fn memory(self, attention: &Attention) -> [usize; 2] {
        let (unit, padding) = if self.is_wgmma { (64, 0) } else { (16, 16) };
        let key_pitch = 2 * attention.qk_dim.next_multiple_of(unit) + padding;
        let tiles = if self.is_wgmma { 2 } else { 1 };
        [tiles * self.rows * key_pitch, self.tile_kv * (key_pitch + 2 * self.width(attention) + padding)]
    }

    /// What a thread holds: its scores, what it loads for them, its sums, and a few addresses.
    fn registers(self, attention: &Attention) -> usize {
        let is_shared_by_rows = self.is_wgmma && attention.score.loads().all(|(_, at)| !at.uses(ROW));
        let loaded = if is_shared_by_rows { self.tile_kv / 4 } else { self.tile_kv / 2 };
        self.tile_kv / 2 + loaded + self.width(attention) / 2 + if self.is_wgmma { 16 } else { 32 }
    }

    /// How many blocks fit a multiprocessor's registers. Each quarter of one has 512 for each lane.
    fn resident(self, attention: &Attention) -> usize {
        (512 / self.registers(attention) * 4 / (self.threads() / 32)).min(4)
    }

    fn stages(self, machine: Machine, attention: &Attention) -> usize {
        let ([queries, stage], steps) = (self.memory(attention), attention.kv_len.div_ceil(self.tile_kv));
        // A block that is alone leaves room for the next kernel to start.
        let room = machine
            .shared_bytes_per_cta(self.resident(attention).max(2))
            .saturating_sub(SPARE_BYTES + queries);
        if self.is_wgmma { (room / stage).min(steps + 1).clamp(2, MAX_STAGES) } else { 2 }
    }

    fn shared_bytes(self, machine: Machine, attention: &Attention) -> usize {
        let [queries, stage] = self.memory(attention);
        queries + self.stages(machine, attention) * stage + if self.is_wgmma { 1024 } else { 0 }
    }
}

pub fn tactics(machine: Machine, attention: &Attention) -> Vec<Tactic> {
    let (batches, rows) = (attention.batches, attention.q_len);
    let is_supported = match attention.precision {
        Precision::Fp16 => machine.architecture >= 75,
        Precision::Bf16 => machine.architecture >= 80,
        _ => false,
    };
    let is_wgmma = machine.has_wgmma();
    let shapes: &[_] = match is_wgmma {
        true => &[(128, 64), (64, 128), (64, 64), (192, 64), (128, 128), (64, 192)],
        false => &[(128, 64), (64, 64), (64, 32), (32, 16)],
    };
    let fits = |config: &Config| {
        config.shared_bytes(machine, attention) + 256 <= machine.shared_bytes
            && config.registers(attention) <= 256
            && config.resident(attention) > 0
            && config.tile_kv < 2 * attention.kv_len.next_multiple_of(64)
            && config.rows < 2 * rows.next_multiple_of(64)
    };
    let leaves_room =
        |config: &Config| config.rows > 64 && batches * rows.div_ceil(config.rows) < machine.sm_count;
    let flashes = shapes.iter().map(|&(rows, keys)| Config { rows, tile_kv: keys, is_wgmma });
    flashes
        .filter(|config| is_supported && fits(config))
        .sorted_by_key(leaves_room)
        .map(Tactic::Flash)
        .collect()
}

pub fn launch(generator: &Generator, attention: &Attention, tactic: Tactic) -> Launch {
    let (batches, rows, columns) = (attention.batches, attention.q_len, attention.v_dim);
    let mut source = Source::new(generator);
    let config = if let Tactic::Flash(config) = tactic { Some(config) } else { None };
    source.parameters.ints([("batches", batches), ("heads", attention.heads), ("kv_len", attention.kv_len)]);
    source.alias("Operand", storage_type(attention.precision.operand_type()));
    source.constants([("QK_DIM", attention.qk_dim)]);
    source.flag("ZERO_IF_MASKED", attention.zero_if_masked);
    let score_lanes = if config.is_some() { 2 } else { 1 };
    epilogue::define_score(&mut source, &attention.score, attention.score_domain(), score_lanes);
    epilogue::define(&mut source, &attention.epilogue, attention.domain(), DType::F32, &[]);

    let Some(config) = config else {
        describe_heads(&mut source, attention);
        source.constants([("THREADS", 128)]);
        source.append(include_str!("cuda/attention_plain.cu"));
        return source.finish(Grid::new((batches * rows * columns / 8).div_ceil(128), 128));
    };
    source.parameters.ints([("row_tiles", rows.div_ceil(config.rows))]);
    source.constants([("TILE_KV", config.tile_kv), ("WIDTH", config.width(attention))]);
    source.append(include_str!("cuda/online_softmax.cu"));
    if config.is_wgmma {
        is_wgmma(&mut source, attention, config);
    } else {
        describe_heads(&mut source, attention);
        source.constants([("WARPS", config.rows / 16)]);
        source.append(include_str!("cuda/mma_sync.cu"));
        source.append(include_str!("cuda/attention_mma.cu"));
    }
    let grid = Grid::new(batches * rows.div_ceil(config.rows), config.threads());
    let shared_bytes = config.shared_bytes(generator.machine, attention);
    source.finish(Grid { shared_bytes, is_persistent: config.is_wgmma, ..grid })
}

fn describe_heads(source: &mut Source, attention: &Attention) {
    let parameters = &mut source.parameters;
    for (name, Heads { matrix, head_stride }) in
        OPERANDS.into_iter().zip([attention.q, attention.k, attention.v])
    {
        parameters.add(name, parameters.pointer(matrix.buffer, matrix.offset as i64, false));
        for (axis, stride) in
            [("batch", matrix.batch_stride), ("head", head_stride), ("row", matrix.row_stride)]
        {
            parameters.longs([(&format!("{name}_{axis}_stride"), stride)]);
        }
    }
    source.append(include_str!("cuda/heads.cu"));
}

fn is_wgmma(source: &mut Source, attention: &Attention, config: Config) {
    let &Attention {
        batches,
        q_len: rows,
        v_dim: columns,
        heads,
        kv_len: length,
        qk_dim: channels,
        precision,
        ..
    } = attention;
    let shapes = [
        [channels, rows, config.rows],
        [channels, length, config.tile_kv],
        [columns, length, config.tile_kv],
    ];
    for ((name, operand), [width, height, tile]) in
        OPERANDS.into_iter().zip([attention.q, attention.k, attention.v]).zip(shapes)
    {
        let (matrix, bytes) = (operand.matrix, |stride: usize| (2 * stride).max(16));
        let axes = [
            [2 * width, 1, 128],
            [height, bytes(matrix.row_stride), tile],
            [heads, bytes(operand.head_stride), 1],
            [batches / heads, bytes(matrix.batch_stride), 1],
        ]
        .map(|[size, stride, box_size]| crate::MapAxis { size, stride, box_size })
        .to_vec();
        let map = TensorMap {
            buffer: matrix.buffer,
            offset: 2 * matrix.offset,
            is_tf32: false,
            axes,
            im2col: None,
        };
        source.parameters.add(name, Field::Map(map));
    }
    source.parameters.ints([("stages", config.stages(source.generator.machine, attention))]);
    source.parameters.ints([("tiles", batches * rows.div_ceil(config.rows))]);
    source.parameters.add("backwards", Field::Backwards);
    source.constants([("GROUPS", config.rows / 64), ("RESIDENT", config.resident(attention))]);
    source.constants([("MAX_STAGES", MAX_STAGES)]);
    source.append(include_str!("cuda/sm90.cu"));
    source.append(wgmma::function("start_keys", precision, config.tile_kv, Form::SharedAOverwriting));
    source.append(wgmma::function("multiply_keys", precision, config.tile_kv, Form::SharedA));
    source.append(wgmma::function("multiply_values", precision, 64, Form::RegisterA));
    source.append(include_str!("cuda/attention_wgmma.cu"));
}
