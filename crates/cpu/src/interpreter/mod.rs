//! Runs scalar programs on blocks of points, so that the cost of dispatch is shared by many lanes.
//!
//! A block is some rows of some columns of one batch. A value that is the same along the rows or the
//! columns of a block is computed only along the other, and a row's loads are plain copies where
//! the address is linear. A fused kernel's domain is recut to make them so.

mod access;
mod apply;
mod lower;
mod step;

use crate::memory::{Block, Memory, Span};
use anyhow::Result;
use itertools::Itertools;
use lower::lower;
use rayon::prelude::*;
use std::cell::Cell;
use std::ops::Range;
use step::{Axes, Frame, Step};
use truexec_ir::{Atom, Index, Var};
use truexec_plan::{BATCH, COLUMN, Fused, Program, ROW};

pub use apply::{combine, reduce_run};

/// The points of a block: its few live values then fit in the first-level cache.
const LANES: usize = 2048;
/// The rows of a block that is read or written across them: a cache line of `f32`.
const TRANSPOSED_ROWS: usize = 16;
/// The columns of a block whose rows are combined as they are loaded, and so take no room in the cache.
const POOLED_COLUMNS: usize = 256;
/// Work of about this many cycles is worth waking another thread for.
const JOB_CYCLES: usize = 40_000;

thread_local!(static SLOTS: Cell<Vec<Block>> = const { Cell::new(Vec::new()) });

/// A program, ready to run on blocks.
pub struct Routine {
    steps: Vec<Step>,
    slots: usize,
    /// Whether an access is contiguous from row to row, and not along a row.
    transposes: bool,
}

/// A part of a domain.
#[derive(Clone)]
pub struct Tile {
    pub batch: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Routine {
    /// A program that stores what it makes of a GEMM's or attention's accumulators.
    pub fn epilogue(program: &Program) -> Self {
        lower(program, Axes::NONE, false)
    }

    /// A program whose last register replaces the accumulators.
    pub fn score(program: &Program) -> Self {
        lower(program, Axes::NONE, true)
    }

    /// The same for a program that may reduce its rows, which a tile must then have whole.
    pub fn prologue(program: &Program) -> Self {
        lower(program, Axes::COLUMNS, true)
    }

    /// Runs at every point of `tile`. `accumulators` holds its rows one after the other, four bytes a point.
    pub fn run_on_accumulators(&self, tile: &Tile, accumulators: &mut [u8], memory: &Memory) -> Result<()> {
        let (width, height) = (tile.columns.len(), (LANES / tile.columns.len()).max(1));
        self.with_slots(height * width, |slots| {
            runs(tile.rows.clone(), height).zip(accumulators.chunks_mut(4 * height * width)).try_for_each(
                |(rows, accumulators)| {
                    let (follows, accumulators) =
                        (rows.start > tile.rows.start, Span::writable(accumulators));
                    Frame { tile: Tile { rows, ..tile.clone() }, accumulators, slots, memory, follows }
                        .run(&self.steps)
                },
            )
        })
    }

    /// Whether any value changes along both axes.
    fn holds_blocks(&self) -> bool {
        self.steps.iter().any(|step| step.result.axes == Axes::BOTH)
    }

    fn with_slots(&self, lanes: usize, run: impl FnOnce(&mut [Block]) -> Result<()>) -> Result<()> {
        let mut slots = SLOTS.take();
        slots.resize_with(slots.len().max(self.slots), Block::default);
        slots[..self.slots].iter_mut().try_for_each(|slot| slot.reserve(lanes * size_of::<i64>()))?;
        let outcome = run(&mut slots);
        // What an unusually long row took is given back.
        if lanes <= 64 * LANES {
            SLOTS.set(slots);
        }
        outcome
    }
}

/// A fused kernel, cut into blocks.
pub struct Sweep {
    routine: Routine,
    domain: [usize; 3],
    block: [usize; 2],
    /// The axis of `domain` that counts the kernel's rows, or runs of them.
    outer: usize,
    rows: usize,
}

impl Sweep {
    /// Takes the cut of the kernel's domain that is estimated to be the fastest. Rows will be run in whole `unit`s.
    pub fn new(fused: &Fused, unit: usize) -> Self {
        let &Fused { rows, columns, ref program } = fused;
        let cut = |domain: [usize; 3], outer, reduced, row: Index, column: Index| {
            let replacement = |var: Var| match var.id {
                ROW => row.clone(),
                COLUMN => column.clone(),
                id => Index::var(id, var.extent),
            };
            Self::with_blocks(
                lower(&program.substitute(&replacement), reduced, false),
                domain,
                outer,
                rows,
                reduced,
            )
        };
        let is_elementwise = columns == 1 && !program.has_reduction();
        let in_runs_of = |run: usize| {
            let row = |outer| Index::var(outer, rows / run) * run as i64 + Index::var(COLUMN, run);
            let outer = |of_runs| if run == rows { COLUMN } else { of_runs };
            match is_elementwise {
                true => cut([1, rows / run, run], outer(ROW), Axes::NONE, row(ROW), Index::default()),
                false => cut(
                    [rows / run, columns, run],
                    outer(BATCH),
                    Axes::ROWS,
                    row(BATCH),
                    Index::var(ROW, columns),
                ),
            }
        };
        let along_columns = (!is_elementwise).then(|| {
            Self::with_blocks(
                lower(program, Axes::COLUMNS, false),
                [1, rows, columns],
                ROW,
                rows,
                Axes::COLUMNS,
            )
        });
        let cuts = along_columns.into_iter().chain(run_lengths(fused, unit).into_iter().map(in_runs_of));
        cuts.min_by_key(|sweep| {
            sweep.block_cycles().saturating_mul(sweep.grid(sweep.domain).iter().product())
        })
        .expect("there is a cut")
    }

    /// A block spans the whole of the `reduced` axis.
    fn with_blocks(
        routine: Routine,
        domain: [usize; 3],
        outer: usize,
        all_rows: usize,
        reduced: Axes,
    ) -> Self {
        let [_, rows, columns] = domain;
        let width = match reduced {
            Axes::COLUMNS => columns,
            Axes::ROWS if routine.holds_blocks() => even_share(columns, (LANES / rows).max(32), 8),
            Axes::ROWS => even_share(columns, POOLED_COLUMNS, 8),
            _ if routine.transposes => even_share(columns, LANES / rows.min(TRANSPOSED_ROWS), 8),
            _ => even_share(columns, LANES, 8),
        };
        let height = if reduced == Axes::ROWS { rows } else { (LANES / width).clamp(1, rows) };
        Self { routine, domain, block: [height, width], outer, rows: all_rows }
    }

    /// The blocks along each axis of `domain`.
    fn grid(&self, [batches, rows, columns]: [usize; 3]) -> [usize; 3] {
        [batches, rows.div_ceil(self.block[0]), columns.div_ceil(self.block[1])]
    }

    fn block_cycles(&self) -> usize {
        self.routine.steps.iter().map(|step| step.cycles(self.block)).sum::<usize>() + 1
    }

    /// Runs the kernel's first `rows`.
    pub fn run(&self, rows: usize, memory: &Memory) -> Result<()> {
        let mut domain = self.domain;
        domain[self.outer] = rows / (self.rows / domain[self.outer]);
        let ([batches, down, across], [height, width]) = (self.grid(domain), self.block);
        let (blocks, per_job) = (batches * down * across, JOB_CYCLES.div_ceil(self.block_cycles()));
        (0..blocks.div_ceil(per_job)).into_par_iter().try_for_each(|job| {
            self.routine.with_slots(height * width, |slots| {
                nth_run(blocks, per_job, job).try_for_each(|block| {
                    let tile = Tile {
                        batch: block / across / down,
                        rows: nth_run(domain[ROW], height, block / across % down),
                        columns: nth_run(domain[COLUMN], width, block % across),
                    };
                    let follows = across == 1 && tile.rows.start > 0 && block > job * per_job;
                    Frame { tile, accumulators: Span::readable(&[]), slots, memory, follows }
                        .run(&self.routine.steps)
                })
            })
        })
    }
}

/// The lengths of runs of rows along which some address may be linear.
fn run_lengths(fused: &Fused, unit: usize) -> Vec<usize> {
    const MAX_TRIED: usize = 4;
    fn collect(index: &Index, lengths: &mut Vec<usize>) {
        for (atom, _) in index.terms() {
            match atom {
                Atom::Var(_) => {}
                Atom::Clamp(inner, _) => collect(inner, lengths),
                Atom::Div(inner, size) | Atom::Mod(inner, size) => {
                    lengths.extend(inner.uses(ROW).then_some(*size as usize));
                    collect(inner, lengths);
                }
            }
        }
    }
    let mut lengths = Vec::new();
    fused
        .program
        .iter()
        .filter_map(|(_, step)| step.action.index())
        .for_each(|index| collect(index, &mut lengths));
    let dividing = lengths.into_iter().filter(|&length| length < fused.rows && unit.is_multiple_of(length));
    dividing.sorted().dedup().take(MAX_TRIED).chain([fused.rows]).collect()
}

/// The size of the fewest equal parts of `total` that are about `most` at most, as a multiple of `unit`.
pub fn even_share(total: usize, most: usize, unit: usize) -> usize {
    total.div_ceil(total.div_ceil(most)).next_multiple_of(unit).min(total)
}

/// `0..total` in `parts` runs that start at multiples of `unit`, and whose lengths differ by one of those at most.
#[derive(Clone, Copy)]
pub struct EvenRuns {
    total: usize,
    unit: usize,
    pub parts: usize,
}

impl EvenRuns {
    /// Runs of about `most` at most. If each gives `jobs_each` jobs, the threads get equal numbers of those.
    pub fn new(total: usize, most: usize, unit: usize, jobs_each: usize) -> Self {
        let (fewest, threads) = (total.div_ceil(most), rayon::current_num_threads());
        let shared = (fewest..=total.div_ceil(unit).min(2 * fewest))
            .find(|parts| (parts * jobs_each).is_multiple_of(threads));
        Self { total, unit, parts: shared.unwrap_or(fewest) }
    }

    pub fn nth(self, position: usize) -> Range<usize> {
        let start = |position: usize| {
            self.total.min(self.total.div_ceil(self.unit) * position / self.parts * self.unit)
        };
        start(position)..start(position + 1)
    }

    pub fn longest(self) -> usize {
        self.total.min(self.total.div_ceil(self.unit).div_ceil(self.parts) * self.unit)
    }
}

/// The run at `position` when `0..total` is cut into runs of `length`.
pub fn nth_run(total: usize, length: usize, position: usize) -> Range<usize> {
    position * length..total.min((position + 1) * length)
}

/// Cuts `range` into runs of `length`.
pub fn runs(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(length).map(move |start| start..range.end.min(start + length))
}
