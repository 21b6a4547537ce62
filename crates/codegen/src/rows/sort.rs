//! One pass of a sort or a top-k. The planner has cut the rows into parts that one CTA can hold, or into merges.

use super::{MAX_THREADS, WARP, add_buffer, common_width, start, threads_for};
use crate::scalar::storage_type;
use crate::source::Source;
use crate::{Generator, Grid, Launch, Tactic};
use itertools::Itertools;
use std::fmt;
use truexec_plan::{Order, Sort};
use truexec_tensor::{DType, Scalar};

/// The registers that a thread may fill with entries.
const MAX_ENTRY_REGISTERS: usize = 64;
/// The registers that it needs beside them.
const OTHER_REGISTERS: usize = 32;
const REGISTERS_PER_SM: usize = 1 << 16;

/// An algorithm, and the threads that work on one part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    algorithm: Algorithm,
    group: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Algorithm {
    /// Sorts the whole part.
    Bitonic,
    /// Keeps the least few in registers.
    Few,
    /// Finds a bound by radix select, and sorts what lies below it.
    Select,
}

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.algorithm {
            Algorithm::Bitonic => "bitonic sort",
            Algorithm::Few => "bitonic top-k",
            Algorithm::Select => "radix select",
        };
        write!(formatter, "{name} by {} threads", self.group)
    }
}

/// A pass, and the sizes that follow from it.
struct Pass<'a> {
    sort: &'a Sort,
    keys: DType,
    ranks: DType,
    /// The parts of all rows.
    parts: usize,
    /// The length of a part, as a power of two.
    padded: usize,
}

impl<'a> Pass<'a> {
    fn new(generator: &Generator, sort: &'a Sort) -> Self {
        let (keys, parts) = (generator.buffers[sort.rows.input.0].dtype, sort.rows.count * sort.part_count());
        Self { sort, keys, ranks: sort.order.rank_type(keys), parts, padded: sort.part.next_power_of_two() }
    }

    /// The registers of an entry.
    fn registers(&self) -> usize {
        self.ranks.size() / 4 + 1
    }

    /// The entries that a thread holds.
    fn items(&self, Config { algorithm, group }: Config) -> usize {
        match algorithm {
            Algorithm::Bitonic => self.padded / group,
            Algorithm::Few => self.sort.kept.next_power_of_two().max(4),
            Algorithm::Select => self.padded.div_ceil(group),
        }
    }

    /// The entries that are sorted after a selection. Some room to spare lets it stop a byte or two earlier.
    fn capacity(&self) -> usize {
        (self.sort.kept * 5 / 4).next_power_of_two().max(2 * WARP)
    }

    fn is_possible(&self, config: Config) -> bool {
        let (items, max_sorted) = (self.items(config), Sort::max_sorted(self.ranks));
        // A network holds two entries for each of its own while it exchanges them.
        let (is_suited, copies) = match config.algorithm {
            Algorithm::Bitonic => (self.padded <= max_sorted && (1..=16).contains(&items), 2),
            Algorithm::Few => (config.group <= WARP && items <= 16 && items < self.padded, 2),
            Algorithm::Select => {
                let capacity = self.capacity();
                let sorted = 2 * self.registers() * capacity / config.group;
                let is_shorter = self.padded > capacity && capacity <= max_sorted;
                (is_shorter && config.group >= WARP && items > 1 && sorted <= MAX_ENTRY_REGISTERS / 2, 1)
            }
        };
        let registers = copies * items * self.registers();
        is_suited
            && registers <= MAX_ENTRY_REGISTERS
            && (registers + OTHER_REGISTERS) * config.group <= REGISTERS_PER_SM
    }

    /// Roughly the cycles: the longer of one thread's path, and of all instructions over the GPU's lanes.
    fn estimate(&self, config: Config, sm_count: usize) -> usize {
        let (items, group, exchange) = (self.items(config), config.group, 3 * self.registers());
        let stages = |entries: usize| (entries.ilog2() * (entries.ilog2() + 1) / 2) as usize;
        let (instructions, waits) = match config.algorithm {
            Algorithm::Bitonic => {
                let (all, crossing) = (stages(self.padded), stages(group));
                (items * exchange * (all + crossing) / 2, crossing + 2 * stages(group.div_ceil(WARP)))
            }
            Algorithm::Few => {
                let (rounds, merges) = (self.padded.div_ceil(group * items), group.ilog2() as usize);
                let merge = items.ilog2() as usize + 2;
                let steps = rounds * (stages(items) + merge + 4) + merges * merge;
                (items * exchange * steps / 2, 10 * rounds + merges)
            }
            Algorithm::Select => {
                let (capacity, stages) = (self.capacity(), stages(self.capacity()));
                ((items * 15 + 100) * self.registers() + capacity * exchange * stages / group, 20 + stages)
            }
        };
        let threads_per_sm = (self.parts * group).div_ceil(sm_count).max(group);
        (instructions * threads_per_sm / 64).max(2 * instructions) + 30 * waits
    }
}

pub fn tactics(generator: &Generator, sort: &Sort) -> Vec<Tactic> {
    const MAX_PER_ALGORITHM: usize = 3;
    if sort.run.is_some() {
        return Vec::new();
    }
    let pass = Pass::new(generator, sort);
    let estimate = |config: &Config| pass.estimate(*config, generator.machine.sm_count);
    let best_of = |algorithm| {
        let configs = (0..=MAX_THREADS.ilog2()).map(|power| Config { algorithm, group: 1 << power });
        configs
            .filter(|&config| pass.is_possible(config))
            .sorted_by_cached_key(estimate)
            .take(MAX_PER_ALGORITHM)
    };
    let configs = [Algorithm::Bitonic, Algorithm::Few, Algorithm::Select].into_iter().flat_map(best_of);
    let configs = configs.sorted_by_cached_key(estimate).collect_vec();
    let is_close = |config: &&Config| estimate(config) <= 3 * estimate(&configs[0]);
    configs.iter().filter(is_close).copied().map(Tactic::Sort).collect()
}

pub fn launch(generator: &Generator, sort: &Sort, tactic: Tactic) -> Launch {
    let pass = Pass::new(generator, sort);
    let (source, grid) = match (tactic, sort.run) {
        (Tactic::Sort(config), _) => network(generator, &pass, config),
        (_, Some(run)) => merge(generator, &pass, run),
        (_, None) => plain(generator, &pass),
    };
    source.finish(grid)
}

fn network<'a>(generator: &'a Generator, pass: &Pass, config: Config) -> (Source<'a>, Grid) {
    let (items, group) = (pass.items(config), config.group);
    let (threads, sorted_items, template) = match config.algorithm {
        Algorithm::Bitonic => (threads_for(group), items, include_str!("../cuda/rows/sort_bitonic.cu")),
        Algorithm::Few => (threads_for(group), items, include_str!("../cuda/rows/sort_few.cu")),
        Algorithm::Select => {
            let sorting = (pass.capacity() / 4).clamp(WARP, group);
            (group, pass.capacity() / sorting, include_str!("../cuda/rows/sort_select.cu"))
        }
    };
    let mut source = start_pass(generator, pass, items, sorted_items);
    source.constants([("THREADS", threads), ("ITEMS", items)]);
    if config.algorithm == Algorithm::Select {
        let registers = items.max(2 * sorted_items) * pass.registers() + OTHER_REGISTERS;
        // Turing has room for no more threads than one CTA may have.
        let ctas = (REGISTERS_PER_SM / registers).min(MAX_THREADS) / threads;
        let (capacity, ctas) = (pass.capacity(), ctas.clamp(1, 16));
        source.constants([("CTAS_PER_SM", ctas), ("CAPACITY", capacity), ("GROUP", capacity / sorted_items)]);
        source.append(include_str!("../cuda/rows/histogram.cu"));
    } else {
        source.constants([("GROUP", group)]);
    }
    source.append(include_str!("../cuda/rows/bitonic.cu"));
    source.append(template);
    (source, Grid::new(pass.parts.div_ceil(threads / group), threads))
}

fn merge<'a>(generator: &'a Generator, pass: &Pass, run: usize) -> (Source<'a>, Grid) {
    const THREADS: usize = 256;
    let (mut source, ctas) = (start_pass(generator, pass, 1, 1), pass.sort.part.div_ceil(THREADS));
    source.parameters.ints([("run", run), ("first_step", 1 << run.ilog2()), ("ctas_per_part", ctas)]);
    source.constants([("THREADS", THREADS), ("RUNS", pass.sort.part.div_ceil(run))]);
    source.append(include_str!("../cuda/rows/sort_merge.cu"));
    (source, Grid::new(pass.parts * ctas, THREADS))
}

fn plain<'a>(generator: &'a Generator, pass: &Pass) -> (Source<'a>, Grid) {
    let (mut source, threads) = (start_pass(generator, pass, 1, 1), pass.padded.clamp(WARP, 256));
    source.constants([("THREADS", threads), ("CAPACITY", pass.padded)]);
    source.append(include_str!("../cuda/rows/sort_plain.cu"));
    (source, Grid::new(pass.parts, threads))
}

/// Defines entries, of which a thread loads `loaded` and stores `stored` together.
fn start_pass<'a>(generator: &'a Generator, pass: &Pass, loaded: usize, stored: usize) -> Source<'a> {
    let (&Pass { sort, keys, ranks, .. }, length) = (pass, pass.sort.rows.length);
    let mut source = start(generator, &sort.rows);
    add_buffer(&mut source, "positions", sort.positions, false);
    add_buffer(&mut source, "ranks", sort.ranks, true);
    source.parameters.ints([
        ("length", length),
        ("part", sort.part),
        ("parts", sort.part_count()),
        ("kept", sort.kept),
        ("output_length", sort.output_length()),
    ]);
    if let Order::Subscripts(size) = sort.order {
        source.parameters.longs([("size", size)]);
        source.parameters.report_faults();
    }
    let mut infinity = [0; 8];
    if keys.is_float() {
        Scalar::Float(f64::INFINITY).write(keys, &mut infinity[..keys.size()]);
    }
    source.alias("Bits", format!("u{}", 8 * keys.size()));
    source.alias("Rank", storage_type(ranks));
    source.append(format!("constexpr Bits INFINITY_BITS = {:#x};", u64::from_le_bytes(infinity)));
    source.flag("IS_FLOAT", keys.is_float());
    source.flag("IS_SIGNED_INTEGER", keys.integer_range().is_some_and(|(min, _)| min < 0));
    source.flag("IS_DESCENDING", sort.order == Order::Descending);
    source.flag("IS_SUBSCRIPT", matches!(sort.order, Order::Subscripts(_)));
    source.flag("HAS_POSITIONS", sort.positions.is_some());
    source.flag("WRITES_RANKS", sort.ranks.is_some());
    source.constants([
        ("LOADED", common_width(loaded.min(16 / keys.size()), [length, sort.part])),
        ("STORED", common_width(stored, [sort.kept, sort.output_length()])),
    ]);
    source.append(include_str!("../cuda/rows/entries.cu"));
    source
}
