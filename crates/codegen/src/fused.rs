//! Elementwise and reducing kernels, which are generated whole.
//!
//! A group of threads takes a row, or a few neighbouring rows. A short row stays in registers from one
//! reduction to the next; a long one is read again for each.

use crate::body::{Body, Frame, counter_type, is_direct_load};
use crate::epilogue::vector_width;
use crate::scalar::{held_type, literal, operation};
use crate::source::Source;
use crate::{Field, Generator, Grid, Launch, Tactic};
use itertools::Itertools;
use std::fmt;
use truexec_ir::{Atom, Index, ReduceOp};
use truexec_plan::{Action, COLUMN, Fused, Program, ROW, Register};

/// The most points that one thread holds at once.
const MAX_UNROLLED: usize = 96;
/// Up to this many points, a thread issues all its loads before it uses any.
const MAX_PRELOADED: usize = 32;

/// How a domain is dealt to threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    /// Whether a thread's lanes, and neighbouring threads, take neighbouring rows and not columns.
    is_across: bool,
    lanes: usize,
    /// The threads that share a row's columns.
    group: usize,
    is_unrolled: bool,
}

const PLAIN: Config = Config { is_across: true, lanes: 1, group: 1, is_unrolled: false };

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { lanes, group, .. } = self;
        match (self.is_across, group) {
            (true, 1) => write!(formatter, "thread per row, v{lanes}"),
            (true, _) => write!(formatter, "column reduce v{lanes} t{group}"),
            (false, _) => write!(formatter, "row reduce v{lanes} t{group}"),
        }
    }
}

impl Config {
    /// The lanes along rows and along columns.
    fn shape(self) -> [usize; 2] {
        if self.is_across { [self.lanes, 1] } else { [1, self.lanes] }
    }

    fn threads(self) -> usize {
        if self.is_across && self.group > 1 { 256 } else { self.group.max(128) }
    }

    fn turns(self, columns: usize) -> usize {
        (columns / self.shape()[1]).div_ceil(self.group)
    }
}

pub fn tactics(generator: &Generator, fused: &Fused) -> Vec<Tactic> {
    let Fused { rows, columns, program } = fused;
    let accesses = program.loads().chain(program.stores()).collect_vec();
    let narrowest = accesses.iter().map(|(buffer, _)| generator.buffers[buffer.0].dtype.size()).min();
    let widest = (16 / narrowest.unwrap_or(4)).clamp(2, 8);
    let config = |is_across, lanes, group| {
        let config = Config { is_across, lanes, group, is_unrolled: false };
        Config { is_unrolled: config.turns(*columns) * lanes <= MAX_UNROLLED, ..config }
    };
    let enough_threads = generator.machine.sm_count * 1024;
    let moves_along = |(_, address): &&(_, &Index)| address.uses(COLUMN) && address.uses(ROW);
    let is_contiguous = |(_, address): &(_, &Index)| {
        address.substitute(&|var| i64::from(var.id == COLUMN).into()).offset()
            == address.substitute(&|_| 0.into()).offset() + 1
    };
    let is_along = *columns >= 8 && accesses.iter().filter(moves_along).all(is_contiguous);

    let configs = if *columns == 1 {
        let lanes = periods(program).filter(|period| rows % period == 0).chain([vector_width(*rows, widest)]);
        lanes.map(|lanes| config(true, lanes, 1)).collect_vec()
    } else if is_along {
        let lanes = vector_width(*columns, widest);
        let whole = (columns / lanes).next_power_of_two();
        let turns: &[usize] = if rows * whole > enough_threads { &[4, 2, 1] } else { &[1, 2] };
        turns.iter().map(|turns| config(false, lanes, (whole / turns).clamp(1, 1024))).collect()
    } else {
        let lanes = vector_width(*rows, widest);
        let wanted = (enough_threads / (rows / lanes)).min(columns / 4).clamp(1, 64).next_power_of_two();
        let alone = (*columns <= 256).then(|| config(true, lanes, 1));
        [config(true, lanes, wanted), config(true, lanes.div_ceil(2), wanted)]
            .into_iter()
            .chain(alone)
            .collect()
    };
    configs.into_iter().unique().map(Tactic::Fused).collect()
}

/// Short periods of the rows, such as a pixel's channels. A thread that takes a whole one needs no division within it.
fn periods(program: &Program) -> impl Iterator<Item = usize> {
    let indices = program.instructions.iter().filter_map(|instruction| instruction.action.index());
    let mut pending = indices.collect_vec();
    let mut periods = Vec::new();
    while let Some(index) = pending.pop() {
        for (atom, _) in index.terms() {
            let (Atom::Div(inner, size) | Atom::Mod(inner, size) | Atom::Clamp(inner, size)) = atom else {
                continue;
            };
            if inner.stride(ROW) == Some(1) && (9..=32).contains(size) && size % 4 == 0 {
                periods.push(*size as usize);
            }
            pending.push(inner);
        }
    }
    periods.into_iter().min().into_iter()
}

pub fn launch(generator: &Generator, fused: &Fused, tactic: Tactic) -> Launch {
    let config = if let Tactic::Fused(config) = tactic { config } else { PLAIN };
    let (threads, row_runs) = (config.threads(), fused.rows / config.shape()[0]);
    let rows_per_cta = threads / config.group;
    let ctas = row_runs.div_ceil(rows_per_cta);
    let mut source = Source::new(generator);
    source.parameters.add("backwards", Field::Backwards);
    source.constants([("THREADS", threads)]);
    source.append(include_str!("cuda/block_reduce.cu"));

    let mut body = Body::new(&mut source, &fused.program, false);
    let (member, local, stride) = match config.is_across {
        true => (format!("/ {rows_per_cta}"), format!("% {rows_per_cta}"), rows_per_cta),
        false => (format!("% {}", config.group), format!("/ {}", config.group), 1),
    };
    let counter = counter_type(row_runs);
    body.line("pdl_trigger();");
    body.line(format!("const u32 cta = serpentine(blockIdx.x, {ctas}, p.backwards);"));
    body.line(format!("const int member = threadIdx.x {member};"));
    body.line(format!("const {counter} wanted = ({counter})cta * {rows_per_cta} + threadIdx.x {local};"));
    body.line(format!("const {counter} row = minimum<{counter}>(wanted, {});", row_runs - 1));
    let row = body.variable("row", row_runs);
    let mut writer = Writer { generator, fused, config, stride, row, totals: Vec::new(), kept: Vec::new() };
    writer.start(&mut body);
    for reductions in passes(&fused.program) {
        writer.reduce(&mut body, &reductions);
    }
    writer.store(&mut body);
    body.finish("KERNEL(THREADS, 1)");
    source.finish(Grid::new(ctas, threads))
}

/// The reductions, grouped so that each group needs only the results of earlier ones.
fn passes(program: &Program) -> Vec<Vec<(Register, ReduceOp, Register)>> {
    let (mut depths, mut passes) = (Vec::<usize>::new(), Vec::<Vec<_>>::new());
    for (register, instruction) in program.iter() {
        let depth = program.dependencies(register).iter().map(|needed| depths[needed.0]).max().unwrap_or(0);
        let Action::Reduce(op, operand) = instruction.action else {
            depths.push(depth);
            continue;
        };
        passes.resize(passes.len().max(depth + 1), Vec::new());
        passes[depth].push((register, op, operand));
        depths.push(depth + 1);
    }
    passes
}

/// A frame of columns, and the condition under which they exist.
type Turn = (Frame, Option<String>);

struct Writer<'a> {
    generator: &'a Generator<'a>,
    fused: &'a Fused,
    config: Config,
    /// The distance between the threads of a group.
    stride: usize,
    row: Index,
    totals: Vec<(Register, Vec<String>)>,
    /// Every turn of an unrolled row.
    kept: Vec<Turn>,
}

impl Writer<'_> {
    fn frame(&self, column_run: &Index) -> Frame {
        let [down, across] = self.config.shape().map(|lanes| lanes as i64);
        let point = |(y, x)| [Index::default(), self.row.clone() * down + y, column_run.clone() * across + x];
        let mut frame = Frame::new((0..down).cartesian_product(0..across).map(point).collect());
        self.totals.iter().for_each(|(register, values)| frame.set(*register, values.clone()));
        frame
    }

    fn column_runs(&self) -> usize {
        self.fused.columns / self.config.shape()[1]
    }

    /// Sets up an unrolled row, and waits for the kernel before. Constants are loaded ahead of that.
    fn start(&mut self, body: &mut Body) {
        let (runs, group, program) = (self.column_runs(), self.config.group, &self.fused.program);
        for first in (0..runs).step_by(group).filter(|_| self.config.is_unrolled) {
            let (run, condition) = if first + group <= runs {
                (body.variable("member", group) + first as i64, None)
            } else {
                let name = body.name("int", format!("imin(member + {first}, {})", runs - 1));
                (body.variable(&name, runs), Some(format!("member < {}", runs - first)))
            };
            self.kept.push((self.frame(&run), condition));
        }
        let preloads = self.kept.len() * self.config.lanes <= MAX_PRELOADED;
        for are_constant in [true, false] {
            for (register, instruction) in
                program.iter().filter(|(register, _)| is_direct_load(program, *register))
            {
                let is_due = matches!(instruction.action, Action::Load(buffer, _)
                    if self.generator.buffers[buffer.0].is_constant() == are_constant);
                self.kept
                    .iter()
                    .filter(|_| preloads && is_due)
                    .for_each(|(frame, _)| _ = body.load(frame, register));
            }
            if are_constant {
                body.line("pdl_wait();");
            }
        }
    }

    fn each_turn(&mut self, body: &mut Body, mut visit: impl FnMut(&mut Body, &mut Turn)) {
        if self.config.is_unrolled {
            return self.kept.iter_mut().for_each(|turn| visit(body, turn));
        }
        let (runs, group) = (self.column_runs(), self.config.group);
        let run = body.variable("column", runs);
        let head =
            format!("for ({} column = member; column < {runs}; column += {group})", counter_type(runs));
        body.block(head, |body| visit(body, &mut (self.frame(&run), None)));
    }

    fn reduce(&mut self, body: &mut Body, reductions: &[(Register, ReduceOp, Register)]) {
        let (program, [down, _]) = (&self.fused.program, self.config.shape());
        let step = |register: Register, op: ReduceOp, x: &str, y: &str| {
            operation(op.step(), &[x, y], program[register].dtype, program[register].dtype, false)
        };
        let total = |register: Register, lane: usize| format!("total{}[{}]", register.0, lane % down);
        for &(register, op, _) in reductions {
            let dtype = program[register].dtype;
            let identities = vec![literal(op.identity(dtype), dtype); down].join(", ");
            body.line(format!("{} total{}[] = {{{identities}}};", held_type(dtype), register.0));
        }
        self.each_turn(body, |body, (frame, condition)| {
            let guard = condition.as_ref().map_or(String::new(), |condition| format!("if ({condition}) "));
            for &(register, op, operand) in reductions {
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
        for &(register, op, _) in reductions {
            let (kind, group, stride) = (held_type(program[register].dtype), self.config.group, self.stride);
            let step =
                format!("[]({kind} x, {kind} y) -> {kind} {{ return {}; }}", step(register, op, "x", "y"));
            if group > 1 {
                body.line(format!("all_reduce<{group}, {stride}>(total{}, {step});", register.0));
            }
            let values = (0..down).map(|lane| total(register, lane)).collect_vec();
            self.kept.iter_mut().for_each(|(frame, _)| frame.set(register, values.clone()));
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
            self.each_turn(body, |body, (frame, condition)| {
                write(body, frame, &per_column, condition.as_deref().unwrap_or("true"));
            });
        }
        if !per_row.is_empty() {
            let mut fresh = self.frame(&Index::default());
            let kept = self.kept.first_mut().filter(|_| self.fused.columns == 1).map(|(frame, _)| frame);
            write(body, kept.unwrap_or(&mut fresh), &per_row, "member == 0");
        }
    }
}
