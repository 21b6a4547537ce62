//! Elementwise and reducing kernels, which are generated whole.
//!
//! A thread takes a vector of neighbouring rows or columns, or a register tile of such vectors, and several threads
//! may share a row's columns. A short row stays in registers from one reduction to the next; a long one is read
//! again for each.

mod heuristic;

use crate::body::{Body, Frame, counter_type, is_direct_load};
use crate::epilogue::vector_width;
use crate::scalar::{held_type, literal, operation};
use crate::source::Source;
use crate::{Field, Generator, Grid, Launch, Tactic};
use itertools::{Itertools, iproduct};
use std::fmt;
use truexec_ir::{Index, ReduceOp};
use truexec_plan::{Action, COLUMN, Fused, Problem, Program, Register};

/// Up to this many points, a thread issues all its loads before it uses any.
const MAX_PRELOADED: usize = 32;

/// The axis along which a thread's vector lies, and neighbouring threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Along {
    Rows,
    Columns,
}

/// Several vectors of rows for one thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct RegisterTile {
    /// The number of vectors.
    height: usize,
    /// The rows from one to the next.
    stride: usize,
    /// Whether a warp takes a block of tiles and not a line, so that a transpose coalesces on both sides.
    is_blocked: bool,
}

/// How a domain is dealt to threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    along: Along,
    /// The elements of a thread's vector.
    width: usize,
    threads_per_row: usize,
    tile: Option<RegisterTile>,
    is_unrolled: bool,
    /// How many narrow vectors a thread takes, a CTA's worth apart. With one, launching the CTAs takes the time.
    repeats: usize,
    /// Whether a CTA is as large as can be, so that its gathers find each other's cache lines in L1.
    has_large_ctas: bool,
}

const PLAIN: Config = Config {
    along: Along::Rows,
    width: 1,
    threads_per_row: 1,
    tile: None,
    is_unrolled: false,
    repeats: 1,
    has_large_ctas: false,
};

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { width, threads_per_row, .. } = self;
        match (self.along, self.tile) {
            (_, Some(RegisterTile { height, stride, is_blocked })) => {
                let order = if is_blocked { ", blocked" } else { "" };
                write!(formatter, "register tile {height}xv{width}, stride {stride}{order}")
            }
            (Along::Rows, _) if *threads_per_row == 1 => write!(formatter, "vectorized v{width}"),
            (Along::Rows, _) => write!(formatter, "column reduce v{width} t{threads_per_row}"),
            (Along::Columns, _) => write!(formatter, "row reduce v{width} t{threads_per_row}"),
        }?;
        let features = [
            (self.repeats > 1, format!("unrolled {}", self.repeats)),
            (self.has_large_ctas, format!("{} threads", self.threads())),
        ];
        crate::tactic::write_features(formatter, &features)
    }
}

impl Config {
    fn rows_per_thread(self) -> usize {
        if self.along == Along::Rows { self.width * self.tile.map_or(1, |tile| tile.height) } else { 1 }
    }

    fn columns_per_vector(self) -> usize {
        if self.along == Along::Columns { self.width } else { 1 }
    }

    fn threads(self) -> usize {
        if self.has_large_ctas {
            1024
        } else if self.along == Along::Rows && self.threads_per_row > 1 {
            256
        } else {
            self.threads_per_row.max(128)
        }
    }

    /// How many vectors of a row one thread takes.
    fn iterations(self, columns: usize) -> usize {
        (columns / self.columns_per_vector()).div_ceil(self.threads_per_row)
    }

    /// The nearest configuration in which no thread has rows on both sides of a multiple of `unit`.
    fn within(self, unit: usize) -> Option<Self> {
        match (self.along, self.tile) {
            (_, Some(tile)) => unit.is_multiple_of(tile.stride * tile.height).then_some(self),
            (Along::Rows, _) if !unit.is_multiple_of(self.width) => {
                Some(Self { width: vector_width(unit, vector_width(self.width, 8)), ..self })
            }
            _ => Some(self),
        }
    }

    /// The rows of the thread whose number among those with different rows is the C++ variable `row`. Threads take
    /// each `unit` of rows before the next.
    fn rows(self, body: &mut Body, rows: usize, unit: usize) -> Vec<Index> {
        let count = rows / self.rows_per_thread();
        let Some(RegisterTile { height, stride, is_blocked }) = self.tile else {
            // A repeat beyond the last row does that row again, which stores the same.
            let counter = counter_type(count);
            let vector = |repeat: usize| {
                let name = body.name(
                    counter,
                    format!("minimum<{counter}>(row + {}, groups - 1)", repeat * self.threads()),
                );
                body.variable(if repeat == 0 { "row" } else { &name }, count) * self.rows_per_thread() as i64
            };
            let firsts = (0..self.repeats).map(vector).collect_vec();
            return iproduct!(firsts, 0..self.rows_per_thread())
                .map(|(first, row)| first + row as i64)
                .collect();
        };
        let (across, down) = (stride / self.width, rows / stride / height);
        let block_x = if is_blocked { vector_width(across, 8) } else { across };
        let block_y =
            if is_blocked { vector_width(unit / stride / height, self.threads() / block_x) } else { 1 };
        let digits =
            body.variable("row", count).unflatten(&[down / block_y, across / block_x, block_y, block_x]);
        let mut coordinate = |high: &Index, low: &Index, block: usize, extent: usize| {
            let name = body.index(&(high.clone() * block as i64 + low.clone()));
            body.variable(&name, extent)
        };
        let y = coordinate(&digits[0], &digits[2], block_y, down);
        let x = coordinate(&digits[1], &digits[3], block_x, across);
        let first = Index::dot(&[y, x], &[height * stride, self.width]);
        iproduct!(0..height, 0..self.width).map(|(y, x)| first.clone() + (y * stride + x) as i64).collect()
    }
}

/// The most promising first.
pub fn tactics(generator: &Generator, fused: &Fused) -> Vec<Tactic> {
    let configs = heuristic::configs(generator, fused).into_iter();
    let configs = configs.filter_map(|config| config.within(unit(generator, fused)));
    // A generic kernel unrolls no more than a window, whose size is the model's own.
    let is_looped = generator.is_generic && fused.columns > MAX_PRELOADED;
    configs
        .map(|config| Config { is_unrolled: config.is_unrolled && !is_looped, ..config })
        .unique()
        .map(Tactic::Fused)
        .collect()
}

/// The rows that are live or skipped together.
fn unit(generator: &Generator, fused: &Fused) -> usize {
    generator.live.map_or(fused.rows, |live| live.scale)
}

pub fn launch(generator: &Generator, fused: &Fused, tactic: Tactic) -> Launch {
    let config = if let Tactic::Fused(config) = tactic { config } else { PLAIN };
    let mut source = Source::new(generator);
    source.parameters.add("backwards", Field::Backwards);
    source.constants([("THREADS", config.threads())]);
    if generator.live.is_some() {
        source.define_live(fused.domain());
    }
    source.append(include_str!("../cuda/block_reduce.cu"));
    let mut body = Body::new(&mut source, &fused.program, false);
    let grid = write(&mut body, generator, fused, config);
    body.finish("KERNEL(THREADS, 1)");
    source.finish(grid)
}

/// An estimate of what a configuration of one thread a row costs.
fn statements_per_row(generator: &Generator, fused: &Fused, config: Config) -> f64 {
    let mut source = Source::new(generator);
    let mut body = Body::new(&mut source, &fused.program, false);
    write(&mut body, generator, fused, config);
    body.cost() as f64 / config.rows_per_thread() as f64
}

/// Writes the kernel's statements, and returns the threads that they are for.
fn write(body: &mut Body, generator: &Generator, fused: &Fused, config: Config) -> Grid {
    let (threads, threads_per_row) = (config.threads(), config.threads_per_row);
    let (row_groups, groups_per_cta) = (fused.rows / config.rows_per_thread(), threads / threads_per_row);
    let per_cta = groups_per_cta * config.repeats;
    let (ctas, counter) = (row_groups.div_ceil(per_cta), counter_type(row_groups));
    let (member, local, member_stride) = match config.along {
        Along::Rows => (format!("/ {groups_per_cta}"), format!("% {groups_per_cta}"), groups_per_cta),
        Along::Columns => (format!("% {threads_per_row}"), format!("/ {threads_per_row}"), 1),
    };
    body.line("pdl_trigger();");
    let live_groups = generator.live.map(|_| format!("live_rows(p) / {}", config.rows_per_thread()));
    let groups = live_groups.unwrap_or_else(|| body.size("groups", row_groups));
    body.line(format!("const {counter} groups = {groups};"));
    body.line(format!("const u32 ctas = (groups + {}) / {per_cta};", per_cta - 1));
    if generator.live.is_some() {
        body.line("if (blockIdx.x >= ctas) return skip_cta();");
    }
    body.line("const u32 cta = serpentine(blockIdx.x, ctas, p.backwards);");
    body.line(format!("const int member = threadIdx.x {member};"));
    body.line(format!("const {counter} wanted = ({counter})cta * {per_cta} + threadIdx.x {local};"));
    body.line(format!("const {counter} row = minimum<{counter}>(wanted, groups - 1);"));
    let rows = config.rows(body, fused.rows, unit(generator, fused));
    let mut writer =
        Writer { generator, fused, config, member_stride, rows, totals: Vec::new(), unrolled: Vec::new() };
    writer.start(body);
    for reductions in passes(&fused.program) {
        writer.reduce(body, &reductions);
    }
    writer.store(body);
    Grid::new(ctas, threads)
}

#[derive(Clone, Copy)]
struct Reduction {
    register: Register,
    op: ReduceOp,
    operand: Register,
}

/// The reductions, grouped so that each group needs only the results of earlier ones.
fn passes(program: &Program) -> Vec<Vec<Reduction>> {
    let (mut depths, mut passes) = (Vec::<usize>::new(), Vec::<Vec<_>>::new());
    for (register, instruction) in program.iter() {
        let depth = program.dependencies(register).iter().map(|needed| depths[needed.0]).max().unwrap_or(0);
        let Action::Reduce(op, operand) = instruction.action else {
            depths.push(depth);
            continue;
        };
        passes.resize(passes.len().max(depth + 1), Vec::new());
        passes[depth].push(Reduction { register, op, operand });
        depths.push(depth + 1);
    }
    passes
}

/// One vector of columns of a thread's rows.
struct Iteration {
    frame: Frame,
    /// Under which the columns exist, if they may not.
    condition: Option<String>,
}

struct Writer<'a> {
    generator: &'a Generator<'a>,
    fused: &'a Fused,
    config: Config,
    /// The distance between the threads that share a row.
    member_stride: usize,
    rows: Vec<Index>,
    totals: Vec<(Register, Vec<String>)>,
    /// Every iteration of an unrolled row.
    unrolled: Vec<Iteration>,
}

impl Writer<'_> {
    fn frame(&self, vector: &Index) -> Frame {
        let width = self.config.columns_per_vector() as i64;
        let point = |(row, x): (&Index, i64)| [Index::default(), row.clone(), vector.clone() * width + x];
        let mut frame = Frame::new(iproduct!(&self.rows, 0..width).map(point).collect());
        self.totals.iter().for_each(|(register, values)| frame.set(*register, values.clone()));
        frame
    }

    fn vectors_per_row(&self) -> usize {
        self.fused.columns / self.config.columns_per_vector()
    }

    /// Sets up an unrolled row, and waits for the kernel before. Constants are loaded ahead of that.
    fn start(&mut self, body: &mut Body) {
        let (vectors, threads, program) =
            (self.vectors_per_row(), self.config.threads_per_row, &self.fused.program);
        for first in (0..vectors).step_by(threads).filter(|_| self.config.is_unrolled) {
            let (vector, condition) = if first + threads <= vectors {
                (body.variable("member", threads) + first as i64, None)
            } else {
                let name = body.name("int", format!("imin(member + {first}, {})", vectors - 1));
                (body.variable(&name, vectors), Some(format!("member < {}", vectors - first)))
            };
            self.unrolled.push(Iteration { frame: self.frame(&vector), condition });
        }
        let preloads =
            self.unrolled.len() * self.rows.len() * self.config.columns_per_vector() <= MAX_PRELOADED;
        for are_constant in [true, false] {
            for (register, instruction) in
                program.iter().filter(|(register, _)| is_direct_load(program, *register))
            {
                let is_due = matches!(instruction.action, Action::Load(buffer, _)
                    if self.generator.buffers[buffer.0].is_constant() == are_constant);
                self.unrolled
                    .iter()
                    .filter(|_| preloads && is_due)
                    .for_each(|Iteration { frame, .. }| _ = body.load(frame, register));
            }
            if are_constant {
                body.line("pdl_wait();");
            }
        }
    }

    fn each_iteration(&mut self, body: &mut Body, mut visit: impl FnMut(&mut Body, &mut Iteration)) {
        if self.config.is_unrolled {
            return self.unrolled.iter_mut().for_each(|iteration| visit(body, iteration));
        }
        let (vectors, threads) = (self.vectors_per_row(), self.config.threads_per_row);
        let vector = body.variable("column", vectors);
        let (counter, end) = (counter_type(vectors), body.size("vectors", vectors));
        let head = format!("for ({counter} column = member; column < {end}; column += {threads})");
        body.line("#pragma unroll 4");
        body.block(head, |body| visit(body, &mut Iteration { frame: self.frame(&vector), condition: None }));
    }

    fn reduce(&mut self, body: &mut Body, reductions: &[Reduction]) {
        let (program, down) = (&self.fused.program, self.rows.len());
        let step = |register: Register, op: ReduceOp, x: &str, y: &str| {
            operation(op.step(), &[x, y], program[register].dtype, program[register].dtype, false)
        };
        let total = |register: Register, lane: usize| format!("total{}[{}]", register.0, lane % down);
        for &Reduction { register, op, .. } in reductions {
            let dtype = program[register].dtype;
            let identities = vec![literal(op.identity(dtype), dtype); down].join(", ");
            body.line(format!("{} total{}[] = {{{identities}}};", held_type(dtype), register.0));
        }
        self.each_iteration(body, |body, Iteration { frame, condition }| {
            let guard = condition.as_ref().map_or(String::new(), |condition| format!("if ({condition}) "));
            for &Reduction { register, op, operand } in reductions {
                let (kind, mut values) = (held_type(program[register].dtype), body.evaluate(frame, operand));
                // A tree has a shorter chain of dependent instructions than a running total.
                while values.len() > down {
                    values = values
                        .iter()
                        .tuples()
                        .map(|(x, y)| body.name(kind, step(register, op, x, y)))
                        .collect();
                }
                for (lane, value) in values.iter().enumerate() {
                    let total = total(register, lane);
                    body.line(format!("{guard}{total} = {};", step(register, op, &total, value)));
                }
            }
        });
        for &Reduction { register, op, .. } in reductions {
            let (kind, threads, stride) =
                (held_type(program[register].dtype), self.config.threads_per_row, self.member_stride);
            let step =
                format!("[]({kind} x, {kind} y) -> {kind} {{ return {}; }}", step(register, op, "x", "y"));
            if threads > 1 {
                body.line(format!("all_reduce<{threads}, {stride}>(total{}, {step});", register.0));
            }
            let values = (0..down).map(|lane| total(register, lane)).collect_vec();
            self.unrolled.iter_mut().for_each(|Iteration { frame, .. }| frame.set(register, values.clone()));
            self.totals.push((register, values));
        }
    }

    fn store(&mut self, body: &mut Body) {
        let program = &self.fused.program;
        let stores =
            program.iter().filter(|(_, instruction)| matches!(instruction.action, Action::Store(..)));
        let (per_column, per_row): (Vec<_>, Vec<_>) =
            stores.map(|(register, _)| register).partition(|&register| {
                program[register].action.index().is_some_and(|address| address.uses(COLUMN))
            });
        let write = |body: &mut Body, frame: &mut Frame, registers: &[Register], condition: &str| {
            let condition = body.name("bool", format!("wanted == row && {condition}"));
            let stores =
                registers.iter().flat_map(|&register| body.prepare_store(frame, register, &condition));
            stores.collect_vec().iter().for_each(|store| body.line(store));
        };
        if !per_column.is_empty() {
            self.each_iteration(body, |body, Iteration { frame, condition }| {
                write(body, frame, &per_column, condition.as_deref().unwrap_or("true"));
            });
        }
        if !per_row.is_empty() {
            let mut fresh = self.frame(&Index::default());
            let unrolled = self
                .unrolled
                .first_mut()
                .filter(|_| self.fused.columns == 1)
                .map(|Iteration { frame, .. }| frame);
            write(body, unrolled.unwrap_or(&mut fresh), &per_row, "member == 0");
        }
    }
}
