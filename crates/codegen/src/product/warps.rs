//! Products on `mma.sync`: which tiles fit a GPU, and how one is launched.

use super::{describe_operands, element_bytes, groups_are_aligned, tile_count};
use crate::scalar::storage_type;
use crate::source::Source;
use crate::{Grid, Launch, Machine};
use itertools::Itertools;
use std::fmt;
use truexec_plan::{Precision, Product};

/// Rows, columns, warps down and across, and the bytes of a row in one stage.
const SHAPES: [[usize; 5]; 9] = [
    [128, 256, 2, 4, 128],
    [256, 128, 4, 2, 64],
    [128, 128, 2, 2, 64],
    [128, 128, 4, 2, 128],
    [128, 64, 4, 1, 64],
    [128, 32, 4, 1, 64],
    [64, 128, 2, 2, 128],
    [64, 64, 2, 2, 128],
    [32, 32, 2, 1, 128],
];

/// The part of the result that a block computes, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WarpTile {
    rows: usize,
    columns: usize,
    warps: [usize; 2],
    step: usize,
    stages: usize,
}

impl fmt::Display for WarpTile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rows, columns, warps: [down, across], stages, .. } = self;
        write!(formatter, "mma {rows}x{columns}, {} warps, {stages} stages", down * across)
    }
}

pub fn tiles(machine: Machine, product: &Product) -> Vec<WarpTile> {
    let oldest = match product.precision {
        Precision::Fp16 | Precision::Int8 => 75,
        Precision::Tf32 | Precision::Bf16 => 80,
        Precision::Fp8 => 89,
        _ => return Vec::new(),
    };
    if machine.architecture < oldest || !groups_are_aligned(product) {
        return Vec::new();
    }
    let fitted = |[rows, columns, down, across, step]: [usize; 5]| {
        let wanted = if rows * columns <= 64 * 64 { 6 } else { 4 };
        let stages = (machine.shared_bytes / ((rows + columns) * step)).min(wanted);
        (stages >= 2).then_some(WarpTile { rows, columns, warps: [down, across], step, stages })
    };
    // A block's time for a step is that of its multiplications, or of its loads if those take longer.
    let cost = |tile: &WarpTile| {
        let waves = tile_count(product, tile.rows, tile.columns).div_ceil(machine.multiprocessors);
        waves * (tile.rows * tile.columns).max(64 * (tile.rows + tile.columns))
    };
    SHAPES.into_iter().filter_map(fitted).sorted_by_key(cost).collect()
}

pub fn launch(mut source: Source, product: &Product, tile: WarpTile) -> Launch {
    let WarpTile { rows, columns, warps: [down, across], step, stages } = tile;
    let depth = product.taps() * (product.channels * element_bytes(product)).next_multiple_of(16);
    describe_operands(&mut source, product);
    source.parameters.ints([("steps", depth.div_ceil(step))]);
    source.constants([("TILE_ROWS", rows), ("TILE_COLUMNS", columns), ("STEP", step), ("STAGES", stages)]);
    source.constants([("WARPS_DOWN", down), ("WARPS_ACROSS", across)]);
    source.flag("HAS_WINDOW", product.window.is_some());
    source.append(include_str!("../cuda/warp_matrix.cu"));
    let is_tf32 = product.precision == Precision::Tf32;
    source.alias("Multiplied", if is_tf32 { "tf32" } else { storage_type(product.precision.operand_type()) });
    source.append(include_str!("../cuda/product_warps.cu"));
    let grid = Grid::new(tile_count(product, rows, columns), 32 * down * across);
    source.finish(Grid { shared_bytes: stages * (rows + columns) * step, ..grid })
}
