//! Proposes ways to deal a fused kernel's domain to threads, so that its accesses are wide and coalesced.

use super::{Along, Config, PLAIN, RegisterTile, statements_per_row};
use crate::Generator;
use crate::epilogue::vector_width;
use itertools::{Itertools, iproduct};
use truexec_ir::{Atom, Index};
use truexec_plan::{Action, BufferId, COLUMN, Fused, Program, ROW, Register};

/// The most points that one thread holds at once.
const MAX_UNROLLED: usize = 96;
/// The most that a CTA's threads hold together, which leaves each of 1,024 some registers to work in.
const MAX_UNROLLED_PER_CTA: usize = 40 << 10;
/// A register tile's loads are mostly the same ones, so it may have this many points.
const MAX_TILE_POINTS: usize = 320;
/// A longer program keeps a CTA busy by itself.
const MAX_REPEATED_INSTRUCTIONS: usize = 48;
/// Below this many points a launch takes longer than the work, however that is dealt.
const MIN_TILED_POINTS: usize = 1 << 11;

pub fn configs(generator: &Generator, fused: &Fused) -> Vec<Config> {
    let Fused { rows, columns, program } = fused;
    let accesses = program.loads().chain(program.stores()).collect_vec();
    let narrowest = accesses.iter().map(|(buffer, _)| generator.buffers[buffer.0].dtype.size()).min();
    let widest = (16 / narrowest.unwrap_or(4)).clamp(2, 8);
    let shape = Shape { rows: *rows, columns: *columns, widest, sm_count: generator.machine.sm_count };

    // The large tensors decide. A gamma or a row's statistics are small, and stay in L1 however they are read.
    let moving = accesses.iter().filter(|(_, address)| address.uses(COLUMN) && address.uses(ROW));
    let size = |(buffer, _): &(BufferId, _)| generator.buffers[buffer.0].elements;
    let largest = moving.clone().map(size).max().unwrap_or(0);
    let large = moving.filter(|access| 16 * size(access) > largest).collect_vec();
    let are_contiguous = |id: usize| large.iter().all(|(_, address)| first_step(address, id) == 1);

    let configs = if *columns == 1 {
        let widths =
            periods(program).into_iter().filter(|period| (9..=32).contains(period) && period % 4 == 0);
        // A thread that takes a whole short period, such as a pixel's channels, needs no division within it.
        let widths = widths.min().filter(|period| rows % period == 0).into_iter();
        let wide = vector_width(*rows, widest);
        let narrow =
            (rows * columns >= MIN_TILED_POINTS && !gains_from_vectors(generator, fused, shape)).then_some(1);
        let configs = widths.chain([wide]).chain(narrow).map(|width| shape.config(Along::Rows, width, 1));
        let with_repeats = |config: Config| {
            let is_short = fused.program.instructions.len() <= MAX_REPEATED_INSTRUCTIONS;
            let applies = config.width <= 2 && is_short && rows / config.width > 2 * shape.enough_threads();
            applies.then_some(Config { repeats: 8 / config.width, ..config }).into_iter().chain([config])
        };
        configs.flat_map(with_repeats).collect()
    } else if *columns >= 8 && are_contiguous(COLUMN) {
        shape.row_reductions()
    } else if are_contiguous(ROW) || *columns <= 256 {
        shape.column_reductions()
    } else {
        [shape.row_reductions(), shape.column_reductions()].concat()
    };
    let configs = register_tiles(generator, fused, shape).into_iter().chain(configs).collect_vec();
    let may_be_large = |config: &&Config| {
        config.width == 1 && config.repeats == 1 && config.tile.is_none_or(|tile| !tile.is_blocked)
    };
    let shares_lines = *columns == 1 && gathers_elements(program) && *rows > 4 * shape.enough_threads();
    let large = configs
        .iter()
        .filter(may_be_large)
        .filter(|_| shares_lines)
        .map(|&config| Config { has_large_ctas: true, ..config });
    large.chain(configs.iter().copied()).collect()
}

#[derive(Clone, Copy)]
struct Shape {
    rows: usize,
    columns: usize,
    /// The elements of the widest vector that is worth having.
    widest: usize,
    sm_count: usize,
}

impl Shape {
    fn config(self, along: Along, width: usize, threads_per_row: usize) -> Config {
        let config = Config { along, width, threads_per_row, ..PLAIN };
        let limit = MAX_UNROLLED.min(MAX_UNROLLED_PER_CTA / config.threads());
        Config { is_unrolled: config.iterations(self.columns) * width <= limit, ..config }
    }

    fn enough_threads(self) -> usize {
        self.sm_count * 1024
    }

    fn row_reductions(self) -> Vec<Config> {
        let width = vector_width(self.columns, self.widest);
        let vectors = (self.columns / width).next_power_of_two();
        let iterations: &[usize] =
            if self.rows * vectors > self.enough_threads() { &[4, 2, 1] } else { &[1, 2] };
        let threads = iterations.iter().map(|iterations| (vectors / iterations).clamp(1, 1024));
        // A very long row also suits several CTAs an SM.
        let threads = threads.chain((vectors > 1024).then_some(256));
        threads.map(|threads| self.config(Along::Columns, width, threads)).collect()
    }

    fn column_reductions(self) -> Vec<Config> {
        let width = vector_width(self.rows, self.widest);
        let wanted =
            (self.enough_threads() / (self.rows / width)).min(self.columns / 4).max(1).next_power_of_two();
        let threads = wanted.min(64);
        let mut configs = vec![
            self.config(Along::Rows, width, threads),
            self.config(Along::Rows, width.div_ceil(2), threads),
        ];
        configs.extend((self.columns <= 256).then(|| self.config(Along::Rows, width, 1)));
        configs.extend((threads >= 16).then(|| self.config(Along::Rows, width, threads / 2)));
        configs.extend((wanted > 64).then(|| self.config(Along::Rows, width.div_ceil(4), 128)));
        configs
    }
}

/// Whether vectors save a good part of the statements. Where loads are gathered or resampled they do not, and only
/// spread a warp's loads over more cache lines.
fn gains_from_vectors(generator: &Generator, fused: &Fused, shape: Shape) -> bool {
    let cost = |width| {
        statements_per_row(
            generator,
            fused,
            Config { is_unrolled: true, ..shape.config(Along::Rows, width, 1) },
        )
    };
    !gathers_elements(&fused.program) && cost(vector_width(shape.rows, shape.widest)) < 0.6 * cost(1)
}

/// Whether neighbouring rows have subscripts of their own, unlike those of an embedding.
fn gathers_elements(program: &Program) -> bool {
    let moves =
        |register: Register| program[register].action.index().is_some_and(|at| first_step(at, ROW) != 0);
    program.iter().any(|(_, step)| matches!(step.action, Action::Subscript(_, subscript) if moves(subscript)))
}

/// The register tiles that save the most statements, if any saves a good part of them.
///
/// That covers a transpose, whose loads are vectors along the tile's second axis; a broadcast, whose loads are the
/// same along it; and a window, whose loads overlap.
fn register_tiles(generator: &Generator, fused: &Fused, shape: Shape) -> Vec<Config> {
    const WORTHWHILE: f64 = 0.8;
    const MAX_PERIODS: usize = 6;
    let Shape { rows, columns, widest, .. } = shape;
    if generator.is_generic
        || rows * columns < MIN_TILED_POINTS
        || 4 * columns > MAX_TILE_POINTS
        || fused.program.instructions.len() > 160
    {
        return Vec::new();
    }
    let widest = if columns > 1 || gains_from_vectors(generator, fused, shape) { widest } else { 1 };
    let strides = periods(&fused.program).into_iter().take(MAX_PERIODS);
    let tiled = iproduct!(strides, [8, 4, 2]).filter(|(stride, height)| rows % (stride * height) == 0);
    let tiled = tiled.filter_map(|(stride, height)| {
        let mut widths = [8, 4, 2, 1].into_iter().filter(|&width| width <= vector_width(stride, widest));
        let width = widths.find(|width| width * height * columns <= MAX_TILE_POINTS)?;
        let tile = Some(RegisterTile { height, stride, is_blocked: false });
        Some(Config { along: Along::Rows, width, tile, is_unrolled: true, ..PLAIN })
    });
    let untiled = Config { is_unrolled: true, ..shape.config(Along::Rows, vector_width(rows, widest), 1) };
    let bar = WORTHWHILE * statements_per_row(generator, fused, untiled);
    let costed = tiled.map(|config| (config, statements_per_row(generator, fused, config)));
    let best = costed.filter(|(_, cost)| *cost < bar).sorted_by(|a, b| a.1.total_cmp(&b.1)).take(2);
    let with_blocks = |(config, _): (Config, f64)| {
        let tile = config.tile.filter(|tile| tile.stride > 8 * config.width);
        let blocked =
            tile.map(|tile| Config { tile: Some(RegisterTile { is_blocked: true, ..tile }), ..config });
        blocked.into_iter().chain([config])
    };
    best.flat_map(with_blocks).collect()
}

/// How far an address moves with the first step of the variable `id`.
fn first_step(address: &Index, id: usize) -> i64 {
    address.substitute(&|var| i64::from(var.id == id).into()).offset()
        - address.substitute(&|_| 0.into()).offset()
}

/// The numbers of rows after which a digit of the program's addresses turns over, the least first.
fn periods(program: &Program) -> Vec<usize> {
    let mut pending =
        program.instructions.iter().filter_map(|instruction| instruction.action.index()).collect_vec();
    let mut periods = Vec::new();
    while let Some(index) = pending.pop() {
        for (atom, _) in index.terms() {
            let (Atom::Div(inner, size) | Atom::Mod(inner, size) | Atom::Clamp(inner, size)) = atom else {
                continue;
            };
            let unit = match inner.terms() {
                [(Atom::Div(row, unit), 1)] if row.stride(ROW) == Some(1) => Some(*unit),
                _ => (inner.stride(ROW) == Some(1)).then_some(1),
            };
            periods.extend(unit.map(|unit| (unit * size) as usize));
            pending.push(inner);
        }
    }
    periods.into_iter().sorted().dedup().collect()
}
