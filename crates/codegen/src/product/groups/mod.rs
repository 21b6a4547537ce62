//! Products on Hopper's `wgmma`: what a tile needs, and how one is launched.

mod choice;
mod maps;

pub use choice::tiles;

use super::{POINTWISE, describe_window, element_bytes, sum_type};
use crate::source::Source;
use crate::warpgroup::{Operands, warpgroup_multiply};
use crate::{Field, Grid, Launch, Machine, epilogue};
use std::fmt;
use truexec_plan::Product;

const MOST_STAGES: usize = 16;
/// Tiles start at a multiple of this many bytes.
const TILE_ALIGNMENT: usize = 1024;

/// The part of the result that a block computes at a time, and how. `product_groups.cu` explains the terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GroupTile {
    groups: usize,
    slabs: usize,
    columns: usize,
    alternates: bool,
    sharers: usize,
    split: usize,
    step: usize,
    /// How many blocks must fit one multiprocessor's shared memory: this kernel's, or the next one's.
    neighbours: usize,
}

impl fmt::Display for GroupTile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "wgmma {}x{}", self.rows(), self.columns)?;
        let traits = [
            (self.alternates, "alternating".to_owned()),
            (self.groups == 1 && self.slabs > 1, "one group".to_owned()),
            (self.sharers > 1, "paired".to_owned()),
            (self.split > 1, format!("split {}", self.split)),
            (self.neighbours > 1, format!("{} an SM", self.neighbours)),
        ];
        traits.iter().filter(|(applies, _)| *applies).try_for_each(|(_, name)| write!(formatter, ", {name}"))
    }
}

impl GroupTile {
    fn rows(self) -> usize {
        64 * self.slabs * if self.alternates { 1 } else { self.groups }
    }

    /// The accumulators of one thread.
    pub(crate) fn sums(self) -> usize {
        self.slabs * self.columns / 2
    }

    /// Whether the loading warps hand their registers to the others, for which they must be a whole group.
    fn trades_registers(self) -> bool {
        self.groups > 1 && self.sums() > 64
    }

    fn threads(self) -> usize {
        128 * self.groups + if self.trades_registers() { 128 } else { 64 }
    }

    /// How many blocks fit a multiprocessor's registers.
    fn resident(self) -> usize {
        match (self.groups, self.sums()) {
            (1, ..=32) => 3,
            (1, ..=128) | (2, ..=64) => 2,
            _ => 1,
        }
    }

    /// The registers that a multiplying thread may use. A quarter of a multiprocessor has 512 for each lane.
    fn registers(self) -> usize {
        let warps = (self.resident() * self.threads() / 32).div_ceil(4);
        if self.trades_registers() { 232 } else { (512 / warps / 8 * 8).min(248) }
    }

    fn stage_bytes(self) -> usize {
        (self.rows() + self.columns) * self.step
    }

    fn exchange_bytes(self) -> usize {
        4 * self.rows() * self.columns * (self.split - 1) / self.split
    }

    /// The tiles, or pairs of tiles, down and across one batch.
    fn counts(self, product: &Product) -> [usize; 2] {
        [product.domain[1].div_ceil(self.rows() * self.sharers), product.domain[2].div_ceil(self.columns)]
    }

    fn blocks(self, product: &Product) -> usize {
        product.domain[0] * self.counts(product).iter().product::<usize>() * self.sharers * self.split
    }

    fn steps_per_tap(self, product: &Product) -> usize {
        (product.channels * element_bytes(product)).div_ceil(self.step)
    }

    fn steps(self, product: &Product) -> usize {
        product.taps() * self.steps_per_tap(product)
    }

    /// The shared memory that is left for the ring.
    fn room(self, machine: Machine, product: &Product) -> usize {
        let tables =
            self.groups * 2 * epilogue::staged_loads(&product.epilogue).len().max(1) * self.columns * 4;
        let barriers = 8 * (2 * MOST_STAGES + 2);
        // Static memory is padded to the alignment of the dynamic one, at most 128 bytes.
        machine.shared_bytes_each(self.neighbours).saturating_sub(tables + barriers + 128 + TILE_ALIGNMENT)
    }

    /// As many as fit, but no more than a block has steps in all.
    fn stages(self, machine: Machine, product: &Product) -> usize {
        let tiles_each =
            if self.split > 1 { 1 } else { self.blocks(product).div_ceil(machine.multiprocessors) };
        let steps = (self.steps(product).div_ceil(self.split) * tiles_each).max(2);
        (self.room(machine, product) / self.stage_bytes()).min(steps).min(MOST_STAGES)
    }
}

pub fn launch(mut source: Source, product: &Product, tile: GroupTile) -> Launch {
    let (machine, bytes) = (source.generator.machine, element_bytes(product));
    let (stages, [down, across], unit) =
        (tile.stages(machine, product), tile.counts(product), maps::depth_unit(product));
    let weights_are_constant = source.generator.buffers[product.b.buffer.0].is_constant();
    // Blocks that run together should share the larger operand, so that it is fetched once.
    let rows_are_inner = product.domain[2] * product.taps() > product.pixels();

    let parameters = &mut source.parameters;
    parameters.add("a", Field::Map(maps::activations(product, tile)));
    parameters.add("b", Field::Map(maps::weights(product, tile)));
    parameters.add("backwards", Field::Backwards);
    parameters.add("upcoming", Field::Upcoming);
    parameters.add("upcoming_bytes", Field::UpcomingBytes);
    parameters.ints([
        ("tiles", product.domain[0] * down * across),
        ("tiles_in_batch", down * across),
        ("inner_tiles", if rows_are_inner { down } else { across }),
        ("rows_are_inner", rows_are_inner.into()),
        ("stages", stages),
        ("steps", tile.steps(product)),
        ("steps_per_tap", tile.steps_per_tap(product)),
        ("tap_depth", product.b.row_stride * bytes / unit),
        ("group_depth", if product.window.is_some() { product.a.batch_stride * bytes / unit } else { 0 }),
        ("groups_in_batch", maps::groups_in_batch(product)),
        ("has_window", product.window.is_some().into()),
        ("weights_are_constant", weights_are_constant.into()),
    ]);
    describe_window(&mut source, &product.window.unwrap_or(POINTWISE));
    source.constants([("GROUPS", tile.groups), ("SLABS", tile.slabs), ("TILE_COLUMNS", tile.columns)]);
    source.constants([
        ("SHARERS", tile.sharers),
        ("SPLIT", tile.split),
        ("STEP", tile.step),
        ("DEPTH_UNIT", unit),
    ]);
    source.constants([
        ("THREADS", tile.threads()),
        ("RESIDENT", tile.resident()),
        ("REGISTERS", tile.registers()),
    ]);
    source.constants([("MOST_STAGES", MOST_STAGES), ("SPACING", maps::spacing(product))]);
    source.flag("ALTERNATES", tile.alternates);
    source.flag("TRADES_REGISTERS", tile.trades_registers());
    let staged = epilogue::staged_loads(&product.epilogue);
    epilogue::define(&mut source, &product.epilogue, product.domain, sum_type(product), &staged);
    source.append(include_str!("../../cuda/hopper.cu"));
    source.append(warpgroup_multiply("multiply", product.precision, tile.columns, Operands::Shared));
    source.append(include_str!("../../cuda/product_groups.cu"));
    source.finish(Grid {
        blocks: tile.blocks(product),
        threads: tile.threads(),
        shared_bytes: TILE_ALIGNMENT + (stages * tile.stage_bytes()).max(tile.exchange_bytes()),
        cluster: tile.sharers * tile.split,
        is_persistent: tile.split == 1,
    })
}
