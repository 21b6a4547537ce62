//! Scatters. Each element is written by the one CTA that owns it, so there are no atomics in global memory.
//!
//! The data is always copied. In place, a kernel would load what it stores, and the tuner, the profiler and
//! `verify` could no longer run it again on the same operands.

use super::{add_buffer, common_width, start_combining};
use crate::scalar::storage_type;
use crate::{Generator, Grid, Launch, Tactic};
use itertools::Itertools;
use std::fmt;
use truexec_plan::{Rows, Scatter};

const THREADS: usize = 256;
/// Bounds the shared memory in which a CTA notes the updates of each of its rows.
const MAX_TILE_ROWS: usize = 4096;

/// How threads share the elements and their updates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    /// The elements of a CTA.
    tile: usize,
    /// The threads that share the updates of one element.
    lanes: usize,
}

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "scatter of {}, {} lanes", self.tile, self.lanes)
    }
}

/// The most elements of the data that one instruction moves.
fn max_vector(generator: &Generator, rows: &Rows) -> usize {
    (16 / generator.buffers[rows.input.0].dtype.size()).min(8)
}

pub fn tactics(generator: &Generator, scatter: &Scatter) -> Vec<Tactic> {
    let (Rows { count, length, .. }, copied) = (scatter.rows, max_vector(generator, &scatter.rows));
    let (vector, sm_count) = (common_width(copied, [length]), generator.machine.sm_count);
    let (min, max) = (THREADS * vector, (4 * THREADS * copied).min(MAX_TILE_ROWS * length));
    let max = 1 << max.ilog2();
    let filling = (count * length / (4 * sm_count)).next_power_of_two().clamp(min, max);
    let whole = [filling, max, min].map(|tile| Config { tile, lanes: 1 });
    // Where rows combine many updates each, threads share them for as long as the GPU has room.
    let per_row = if scatter.op.is_some() { scatter.count / count } else { 0 };
    let room = sm_count * 2048 * vector / (count * length);
    let best = (per_row / 4).min(room).next_power_of_two();
    let lanes = [best, 4 * best, best / 4].into_iter().filter(|&lanes| lanes <= per_row);
    let shared = lanes.map(|lanes| lanes.clamp(1, THREADS)).map(|lanes| Config { tile: min / lanes, lanes });
    shared.filter(|_| per_row > 1).chain(whole).unique().map(Tactic::Scatter).collect()
}

pub fn launch(generator: &Generator, scatter: &Scatter, tactic: Tactic) -> Launch {
    let Rows { count, length, .. } = scatter.rows;
    let mut source = start_combining(generator, &scatter.rows, scatter.op);
    add_buffer(&mut source, "subscripts", Some(scatter.subscripts), false);
    add_buffer(&mut source, "positions", scatter.positions, false);
    add_buffer(&mut source, "updates", Some(scatter.updates), false);
    source.parameters.ints([("count", scatter.count)]);
    source.parameters.report_faults();
    source.constants([("THREADS", THREADS)]);
    source.alias("Update", storage_type(generator.buffers[scatter.updates.0].dtype));
    source.flag("IS_SORTED", scatter.positions.is_some());
    source.append(include_str!("../cuda/rows/updates.cu"));
    let Tactic::Scatter(Config { tile, lanes }) = tactic else {
        source.append(include_str!("../cuda/rows/scatter_plain.cu"));
        return source.finish(Grid::new((count * length).div_ceil(THREADS), THREADS));
    };
    let copied = max_vector(generator, &scatter.rows);
    source.constants([
        ("TILE", tile),
        ("LANES", lanes),
        ("VECTOR", common_width(copied, [length])),
        ("COPIED", copied.min(tile)),
        ("MAX_ROWS", tile.div_ceil(length) + 1),
    ]);
    source.append(format!("constexpr i64 LENGTH = {length};"));
    source.flag("COMBINES", scatter.op.is_some());
    source.append(include_str!("../cuda/block_reduce.cu"));
    source.append(include_str!("../cuda/rows/scatter.cu"));
    source.finish(Grid::new((count * length).div_ceil(tile), THREADS))
}
