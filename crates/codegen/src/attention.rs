//! Attention: a plain kernel, and flash attention on `mma.sync` and on `wgmma`.

use crate::scalar::storage_type;
use crate::source::Source;
use crate::warpgroup::{Operands, warpgroup_multiply};
use crate::{Field, Generator, Grid, Launch, Machine, Tactic, TensorMap, epilogue};
use itertools::Itertools;
use std::fmt;
use truexec_plan::{Attention, Heads, Precision, ROW};
use truexec_tensor::DType;

const OPERANDS: [&str; 3] = ["queries", "keys", "values"];
const MOST_STAGES: usize = 4;
/// What the alignment of tiles and the barriers take.
const SPARE_BYTES: usize = 1024 + 256;

/// The queries of a block, and the keys that it takes at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flash {
    rows: usize,
    pub(crate) keys: usize,
    on_groups: bool,
}

impl fmt::Display for Flash {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "flash {} {}x{}",
            if self.on_groups { "wgmma" } else { "mma" },
            self.rows,
            self.keys
        )
    }
}

impl Flash {
    /// The columns of the values, padded.
    fn width(self, attention: &Attention) -> usize {
        attention.domain[2].next_multiple_of(if self.on_groups { 64 } else { 32 })
    }

    /// Warpgroups come with one more warp, which issues their copies.
    fn threads(self) -> usize {
        2 * self.rows + if self.on_groups { 32 } else { 0 }
    }

    /// The bytes of the queries, and of one stage of keys and values.
    fn memory(self, attention: &Attention) -> [usize; 2] {
        let (unit, padding) = if self.on_groups { (64, 0) } else { (16, 16) };
        let key_pitch = 2 * attention.channels.next_multiple_of(unit) + padding;
        let tiles = if self.on_groups { 2 } else { 1 };
        [tiles * self.rows * key_pitch, self.keys * (key_pitch + 2 * self.width(attention) + padding)]
    }

    /// What a thread holds: its scores, what it loads for them, its sums, and a few addresses.
    fn registers(self, attention: &Attention) -> usize {
        let is_shared_by_rows = self.on_groups && attention.score.loads().all(|(_, at)| !at.uses(ROW));
        let loaded = if is_shared_by_rows { self.keys / 4 } else { self.keys / 2 };
        self.keys / 2 + loaded + self.width(attention) / 2 + if self.on_groups { 16 } else { 32 }
    }

    /// How many blocks fit a multiprocessor's registers. Each quarter of one has 512 for each lane.
    fn resident(self, attention: &Attention) -> usize {
        (512 / self.registers(attention) * 4 / (self.threads() / 32)).min(4)
    }

    fn stages(self, machine: Machine, attention: &Attention) -> usize {
        let ([queries, stage], steps) = (self.memory(attention), attention.length.div_ceil(self.keys));
        // A block that is alone leaves room for the next kernel to start.
        let room =
            machine.shared_bytes_each(self.resident(attention).max(2)).saturating_sub(SPARE_BYTES + queries);
        if self.on_groups { (room / stage).min(steps + 1).clamp(2, MOST_STAGES) } else { 2 }
    }

    fn shared_bytes(self, machine: Machine, attention: &Attention) -> usize {
        let [queries, stage] = self.memory(attention);
        queries + self.stages(machine, attention) * stage + if self.on_groups { 1024 } else { 0 }
    }
}

pub fn tactics(machine: Machine, attention: &Attention) -> Vec<Tactic> {
    let [batches, rows, _] = attention.domain;
    let is_supported = match attention.precision {
        Precision::Fp16 => machine.architecture >= 75,
        Precision::Bf16 => machine.architecture >= 80,
        _ => false,
    };
    let on_groups = machine.has_warpgroups();
    let shapes: &[_] = match on_groups {
        true => &[(128, 64), (64, 128), (64, 64), (192, 64), (128, 128), (64, 192)],
        false => &[(128, 64), (64, 64), (64, 32), (32, 16)],
    };
    let fits = |flash: &Flash| {
        flash.shared_bytes(machine, attention) + 256 <= machine.shared_bytes
            && flash.registers(attention) <= 256
            && flash.resident(attention) > 0
            && flash.keys < 2 * attention.length.next_multiple_of(64)
            && flash.rows < 2 * rows.next_multiple_of(64)
    };
    let leaves_room =
        |flash: &Flash| flash.rows > 64 && batches * rows.div_ceil(flash.rows) < machine.multiprocessors;
    let flashes = shapes.iter().map(|&(rows, keys)| Flash { rows, keys, on_groups });
    flashes
        .filter(|flash| is_supported && fits(flash))
        .sorted_by_key(leaves_room)
        .map(Tactic::Flash)
        .collect()
}

pub fn launch(generator: &Generator, attention: &Attention, tactic: Tactic) -> Launch {
    let [batches, rows, columns] = attention.domain;
    let mut source = Source::new(generator);
    let flash = if let Tactic::Flash(flash) = tactic { Some(flash) } else { None };
    source.parameters.ints([("batches", batches), ("heads", attention.heads), ("length", attention.length)]);
    source.alias("Operand", storage_type(attention.precision.operand_type()));
    source.constants([("CHANNELS", attention.channels)]);
    source.flag("ZERO_IF_MASKED", attention.zero_if_masked);
    let score_lanes = if flash.is_some() { 2 } else { 1 };
    epilogue::define_score(&mut source, &attention.score, [batches, rows, attention.length], score_lanes);
    epilogue::define(&mut source, &attention.epilogue, attention.domain, DType::F32, &[]);

    let Some(flash) = flash else {
        describe_heads(&mut source, attention);
        source.constants([("THREADS", 128)]);
        source.append(include_str!("cuda/attention_plain.cu"));
        return source.finish(Grid::new((batches * rows * columns / 8).div_ceil(128), 128));
    };
    source.parameters.ints([("row_tiles", rows.div_ceil(flash.rows))]);
    source.constants([("KEYS", flash.keys), ("WIDTH", flash.width(attention))]);
    source.append(include_str!("cuda/softmax.cu"));
    if flash.on_groups {
        on_groups(&mut source, attention, flash);
    } else {
        describe_heads(&mut source, attention);
        source.constants([("WARPS", flash.rows / 16)]);
        source.append(include_str!("cuda/warp_matrix.cu"));
        source.append(include_str!("cuda/attention_warps.cu"));
    }
    let grid = Grid::new(batches * rows.div_ceil(flash.rows), flash.threads());
    let shared_bytes = flash.shared_bytes(generator.machine, attention);
    source.finish(Grid { shared_bytes, is_persistent: flash.on_groups, ..grid })
}

fn describe_heads(source: &mut Source, attention: &Attention) {
    let parameters = &mut source.parameters;
    for (name, Heads { matrix, head_stride }) in OPERANDS.into_iter().zip(attention.operands) {
        parameters.add(name, parameters.pointer(matrix.buffer, matrix.offset as i64, false));
        for (axis, stride) in
            [("batch", matrix.batch_stride), ("head", head_stride), ("row", matrix.row_stride)]
        {
            parameters.longs([(&format!("{name}_{axis}_stride"), stride)]);
        }
    }
    source.append(include_str!("cuda/heads.cu"));
}

fn on_groups(source: &mut Source, attention: &Attention, flash: Flash) {
    let &Attention { domain: [batches, rows, columns], heads, length, channels, precision, .. } = attention;
    let shapes =
        [[channels, rows, flash.rows], [channels, length, flash.keys], [columns, length, flash.keys]];
    for ((name, operand), [width, height, tile]) in OPERANDS.into_iter().zip(attention.operands).zip(shapes) {
        let (matrix, bytes) = (operand.matrix, |stride: usize| (2 * stride).max(16));
        let axes = vec![
            [2 * width, 1, 128],
            [height, bytes(matrix.row_stride), tile],
            [heads, bytes(operand.head_stride), 1],
            [batches / heads, bytes(matrix.batch_stride), 1],
        ];
        let map = TensorMap {
            buffer: matrix.buffer,
            offset: 2 * matrix.offset,
            is_tf32: false,
            axes,
            windows: None,
        };
        source.parameters.add(name, Field::Map(map));
    }
    source.parameters.ints([("stages", flash.stages(source.generator.machine, attention))]);
    source.parameters.ints([("tiles", batches * rows.div_ceil(flash.rows))]);
    source.parameters.add("backwards", Field::Backwards);
    source.constants([("GROUPS", flash.rows / 64), ("RESIDENT", flash.resident(attention))]);
    source.constants([("MOST_STAGES", MOST_STAGES)]);
    source.append(include_str!("cuda/hopper.cu"));
    source.append(warpgroup_multiply("start_keys", precision, flash.keys, Operands::SharedAnew));
    source.append(warpgroup_multiply("multiply_keys", precision, flash.keys, Operands::Shared));
    source.append(warpgroup_multiply("multiply_values", precision, 64, Operands::Transposed));
    source.append(include_str!("cuda/attention_groups.cu"));
}
