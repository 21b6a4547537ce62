//! Ranks the tiles that can run a product, so that the tuner need time only a few.

use super::{GroupTile, maps};
use crate::{Generator, Machine};
use itertools::{Itertools, iproduct};
use truexec_plan::{Precision, Product};

/// Warpgroups, slabs, columns, and whether the groups alternate.
const SHAPES: [(usize, usize, usize, bool); 16] = [
    (1, 1, 32, false),
    (1, 1, 64, false),
    (1, 1, 96, false),
    (1, 1, 128, false),
    (2, 1, 32, false),
    (2, 1, 64, false),
    (2, 1, 96, false),
    (2, 1, 128, false),
    (2, 1, 192, false),
    (2, 1, 256, false),
    (2, 2, 64, false),
    (2, 2, 128, false),
    (2, 2, 64, true),
    (2, 2, 128, true),
    (2, 1, 256, true),
    (2, 2, 192, true),
];

pub fn tiles(generator: &Generator, product: &Product) -> Vec<GroupTile> {
    let machine = generator.machine;
    let step = maps::step(generator, product);
    let Some(step) = step.filter(|_| machine.has_warpgroups() && product.precision != Precision::Fp32) else {
        return Vec::new();
    };
    let clusters = [(1, 1), (2, 1), (1, 2), (1, 4), (1, 8)];
    let tiles = iproduct!(SHAPES, clusters, 1..=3).map(|(shape, (sharers, split), neighbours)| {
        let (groups, slabs, columns, alternates) = shape;
        GroupTile { groups, slabs, columns, alternates, sharers, split, step, neighbours }
    });
    tiles
        .filter(|tile| is_sensible(*tile, machine, product))
        // Less room is no other tactic if all stages fit anyway.
        .unique_by(|tile| (GroupTile { neighbours: 1, ..*tile }, tile.stages(machine, product)))
        .sorted_by_key(|tile| clocks(*tile, machine, product) as u64)
        .collect()
}

fn is_sensible(tile: GroupTile, machine: Machine, product: &Product) -> bool {
    let [_, rows, columns] = product.domain;
    let (blocks, steps, stages) = (tile.blocks(product), tile.steps(product), tile.stages(machine, product));
    let runs = tile.slabs * tile.columns / 16;
    let splits_evenly = runs.is_multiple_of(tile.split)
        && steps >= 2 * tile.split
        && !tile.alternates
        && blocks <= 2 * machine.multiprocessors
        && tile.exchange_bytes() <= tile.room(machine, product);
    let shares_evenly = tile.columns.is_multiple_of(64) && tile.columns >= 128 && rows > tile.rows();
    // The most sums leave an epilogue few registers, so they pay only where next to no columns are wasted.
    let is_worth_its_sums = tile.sums() <= 128 || 20 * columns.next_multiple_of(tile.columns) <= 21 * columns;
    is_worth_its_sums
        && (tile.split == 1 || splits_evenly)
        && (tile.sharers == 1 || shares_evenly)
        && (!tile.alternates || blocks > machine.multiprocessors)
        && tile.neighbours <= tile.resident()
        && stages >= (steps / tile.split).clamp(2, 3)
        && tile.columns < 2 * columns.next_multiple_of(32)
        && tile.rows() < 2 * rows.next_multiple_of(64)
}

/// An estimate of the time that the busiest multiprocessor takes.
fn clocks(tile: GroupTile, machine: Machine, product: &Product) -> f64 {
    /// The bytes a clock that L2 gives to one multiprocessor alone, and to each when all ask.
    const FETCH_RATES: [f64; 2] = [70.0, 56.0];
    const FETCH_LATENCY: f64 = 900.0;
    let [rows, columns, step] = [tile.rows(), tile.columns, tile.step].map(|size| size as f64);
    let blocks = tile.blocks(product);
    let waves = blocks.div_ceil(machine.multiprocessors) as f64;
    let busy = (blocks as f64 / machine.multiprocessors as f64).min(1.0);
    let together = (tile.neighbours as f64).min(waves);

    let multiplying = rows / 64.0 * step / 32.0 * (columns / 2.0).max((64.0 + columns) / 4.0);
    let fetching = (rows + columns / tile.sharers as f64) * step / FETCH_RATES[0].min(FETCH_RATES[1] / busy);
    let waiting = FETCH_LATENCY / (tile.stages(machine, product) as f64 * together);
    let summing = tile.steps(product).div_ceil(tile.split) as f64 * multiplying.max(fetching).max(waiting);
    let instructions = (product.epilogue.instructions.len() as f64).clamp(4.0, 16.0);
    let finishing = 300.0 + rows * columns / tile.split as f64 * instructions / 128.0;
    let exchanging = if tile.split > 1 { 700.0 + tile.exchange_bytes() as f64 / 20.0 } else { 0.0 };

    let overlaps = tile.alternates || together > 1.0;
    let each = if overlaps { summing.max(finishing) } else { summing + finishing };
    // A block that fills its multiprocessor keeps the next kernel from starting early; a pair must meet first.
    let starting = if tile.neighbours > 1 { 0.0 } else { 150.0 };
    let starting = starting + if tile.sharers > 1 { 700.0 } else { 0.0 };
    starting + summing + finishing + exchanging + (waves - 1.0) * (each + exchanging)
}
