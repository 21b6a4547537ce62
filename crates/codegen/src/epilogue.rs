//! The functions through which a heavy kernel's template runs its programs.
//!
//! Each program is split in two, so that a template can start the loads early and use them late.

use crate::body::{Body, Frame, Loaded, is_direct_load};
use crate::scalar::held_type;
use crate::source::Source;
use itertools::Itertools;
use truexec_plan::{Action, COLUMN, Program, ROW, Register};
use truexec_tensor::DType;

/// The columns that `runs.cu` hands over at a time.
const RUN: usize = 8;
/// Bounds the shared memory that the values of columns take.
const MOST_STAGED: usize = 4;
const POINT: &str = "const Params& p, int batch, int row, int run";

/// A program at `lanes` neighbouring columns.
#[derive(Clone, Copy)]
struct Runs<'a> {
    program: &'a Program,
    domain: [usize; 3],
    lanes: usize,
}

/// The 32-bit loads that depend on the column and not on the row, such as a bias.
pub fn staged_loads(program: &Program) -> Vec<Register> {
    let is_staged = |&register: &Register| {
        let instruction = &program[register];
        let is_per_column = instruction.action.index().is_some_and(|at| at.uses(COLUMN) && !at.uses(ROW));
        is_direct_load(program, register)
            && is_per_column
            && ["float", "i32"].contains(&held_type(instruction.dtype))
    };
    program.iter().map(|(register, _)| register).filter(is_staged).take(MOST_STAGED).collect()
}

/// Defines what `runs.cu` needs, and includes it. The template supplies the `staged` loads by `stage`.
pub fn define(source: &mut Source, program: &Program, domain: [usize; 3], sum: DType, staged: &[Register]) {
    let runs = Runs { program, domain, lanes: greatest_lanes(domain[COLUMN], RUN) };
    source.parameters.ints([("rows", domain[ROW]), ("columns", domain[COLUMN])]);
    source.alias("Sum", held_type(sum));
    source.constants([("LANES", runs.lanes), ("STAGED", staged.len())]);
    source.flag("GATHERS", program.iter().any(|(_, step)| matches!(step.action, Action::Subscript(..))));
    source.append(format!("struct Staged {{ u32 words[most(STAGED, 1)][{RUN}]; }};"));

    let mut body = Body::new(source, program, true);
    let mut frame = Runs { lanes: 1, ..runs }.frame(&mut body);
    for (kind, &register) in staged.iter().enumerate() {
        let value = body.evaluate(&mut frame, register).remove(0);
        let bits = if program[register].dtype.is_float() { "__float_as_uint" } else { "" };
        body.line(format!("words[{kind}] = {bits}({value});"));
    }
    body.finish("INLINE void stage(u32* words, const Params& p, int batch, int run)");

    let fetched = runs.define_fetch(source, "Fetched", "fetch", staged);
    let words = |varies: bool| {
        let along_row =
            |register: Register| program[register].action.index().is_some_and(|at| at.uses(COLUMN));
        let loads = fetched.iter().filter(|(register, _)| along_row(*register) == varies);
        let each = loads.flat_map(|(register, packs)| {
            packs.iter().unique().map(|pack| (pack.lanes * program[*register].dtype.size()).div_ceil(4))
        });
        each.sum::<usize>()
    };
    source.constants([("RUN_WORDS", words(true) * RUN / runs.lanes), ("ROW_WORDS", words(false))]);
    let mut body = Body::new(source, program, true);
    let mut frame = runs.frame_with(&mut body, &fetched);
    for (kind, &register) in staged.iter().enumerate() {
        let read = if program[register].dtype.is_float() { "__uint_as_float" } else { "(i32)" };
        frame.set(
            register,
            (0..runs.lanes).map(|lane| format!("{read}(staged.words[{kind}][first + {lane}])")),
        );
    }
    let stores = program.iter().filter(|(_, instruction)| matches!(instruction.action, Action::Store(..)));
    let stores =
        stores.flat_map(|(register, _)| body.prepare_store(&mut frame, register, "is_inside")).collect_vec();
    stores.iter().for_each(|store| body.line(store));
    body.finish(&format!(
        "INLINE void finish({POINT}, bool is_inside, const Sum* sums, const Fetched& fetched, \
         const Staged& staged, int first)"
    ));
    source.append(include_str!("cuda/runs.cu"));
}

/// Defines the functions that turn attention's dot products into scores, up to `most_lanes` at a time.
pub fn define_score(source: &mut Source, program: &Program, domain: [usize; 3], most_lanes: usize) {
    let runs = Runs { program, domain, lanes: greatest_lanes(domain[COLUMN], most_lanes) };
    source.constants([("SCORE_LANES", runs.lanes)]);
    let fetched = runs.define_fetch(source, "ScoreFetched", "score_fetch", &[]);
    let mut body = Body::new(source, program, true);
    let mut frame = runs.frame_with(&mut body, &fetched);
    let scores = body.evaluate(&mut frame, Register(program.instructions.len() - 1));
    scores.iter().enumerate().for_each(|(lane, score)| body.line(format!("sums[{lane}] = {score};")));
    body.finish(&format!("INLINE void score({POINT}, float* sums, const ScoreFetched& fetched)"));
}

/// The greatest power of two up to `most` that divides `extent`.
pub fn greatest_lanes(extent: usize, most: usize) -> usize {
    most.min(1 << extent.trailing_zeros())
}

impl Runs<'_> {
    fn frame(self, body: &mut Body) -> Frame {
        let [batches, rows, columns] = self.domain;
        let (batch, row) = (body.variable("batch", batches), body.variable("row", rows));
        let first = body.variable("run", columns / self.lanes) * self.lanes as i64;
        Frame::new(
            (0..self.lanes).map(|lane| [batch.clone(), row.clone(), first.clone() + lane as i64]).collect(),
        )
    }

    /// A frame that takes its loads from `fetched` and its accumulator from `sums`.
    fn frame_with(self, body: &mut Body, fetched: &[(Register, Vec<Loaded>)]) -> Frame {
        let mut frame = self.frame(body);
        for (register, packs) in fetched {
            let member = |pack: &Loaded| Loaded { name: format!("fetched.{}", pack.name), ..pack.clone() };
            frame.set_loaded(*register, &packs.iter().map(member).collect_vec());
        }
        for (register, _) in self.program.iter().filter(|(_, found)| found.action == Action::Accumulator) {
            frame.set(register, (0..self.lanes).map(|lane| format!("sums[{lane}]")));
        }
        frame
    }

    fn define_fetch(
        self,
        source: &mut Source,
        kind: &str,
        name: &str,
        staged: &[Register],
    ) -> Vec<(Register, Vec<Loaded>)> {
        let mut body = Body::new(source, self.program, true);
        let frame = self.frame(&mut body);
        let registers = self.program.iter().map(|(register, _)| register);
        let loads = registers
            .filter(|register| is_direct_load(self.program, *register) && !staged.contains(register));
        let fetched = loads.map(|register| (register, body.load(&frame, register))).collect_vec();
        let packs = fetched.iter().flat_map(|(_, packs)| packs).unique().collect_vec();
        body.line(format!("return {{{}}};", packs.iter().map(|pack| &pack.name).join(", ")));
        let members = packs.iter().map(|pack| format!(" {} {};", pack.kind, pack.name)).join("");
        body.finish(&format!("struct {kind} {{{members} }};\nINLINE {kind} {name}({POINT})"));
        fetched
    }
}
