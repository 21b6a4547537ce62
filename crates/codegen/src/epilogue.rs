//! The functions through which a template runs its programs.
//!
//! Each program is split in two, so that a template can start the loads early and use them late.

use crate::body::{Body, Frame, Loaded, is_direct_load};
use crate::scalar::held_type;
use crate::source::Source;
use itertools::Itertools;
use truexec_ir::KeyRanges;
use truexec_plan::{Action, COLUMN, Domain, Program, ROW, Register};
use truexec_tensor::DType;

/// The columns that `epilogue.cu` hands over at a time.
pub const VEC: usize = 8;
/// Bounds the shared memory that the values of columns take.
const MAX_PER_COLUMN: usize = 4;
const POINT: &str = "const Params& p, int batch, int row, int access";

/// A program at `width` neighbouring columns.
#[derive(Clone, Copy)]
struct Access<'a> {
    program: &'a Program,
    domain: Domain,
    width: usize,
}

/// The 32-bit loads that depend on the column and not on the row, such as a bias.
pub fn per_column_loads(program: &Program) -> Vec<Register> {
    let is_wanted = |&register: &Register| {
        let instruction = &program[register];
        let is_per_column = instruction.action.index().is_some_and(|at| at.uses(COLUMN) && !at.uses(ROW));
        is_per_column
            && ["float", "i32"].contains(&held_type(instruction.dtype))
            && is_direct_load(program, register)
    };
    program.iter().map(|(register, _)| register).filter(is_wanted).take(MAX_PER_COLUMN).collect()
}

/// Defines what `epilogue.cu` needs, and includes it. The template supplies the `per_column` loads by `load_column`.
pub fn define(
    source: &mut Source,
    program: &Program,
    domain: Domain,
    accumulator: DType,
    per_column: &[Register],
) {
    define_up_to(VEC, source, program, domain, accumulator, per_column);
}

/// The same, for a template whose threads have vectors of only `width` columns.
pub fn define_up_to(
    width: usize,
    source: &mut Source,
    program: &Program,
    domain: Domain,
    accumulator: DType,
    per_column: &[Register],
) {
    let access = Access { program, domain, width: vector_width(domain.columns, width) };
    source.define_live(domain);
    source.parameters.ints([("columns", domain.columns)]);
    source.alias("Accumulator", held_type(accumulator));
    source.constants([("ACCESS", access.width), ("PER_COLUMN", per_column.len())]);
    source.flag("GATHERS", program.iter().any(|(_, step)| matches!(step.action, Action::Subscript(..))));
    source.append(format!("struct ColumnValues {{ u32 words[imax(PER_COLUMN, 1)][{VEC}]; }};"));

    let mut body = Body::new(source, program, true);
    let mut frame = Access { width: 1, ..access }.frame(&mut body);
    for (kind, &register) in per_column.iter().enumerate() {
        let value = body.evaluate(&mut frame, register).remove(0);
        let bits = if program[register].dtype.is_float() { "__float_as_uint" } else { "" };
        body.line(format!("words[{kind}] = {bits}({value});"));
    }
    body.finish("INLINE void load_column(u32* words, const Params& p, int batch, int access)");

    let loaded = access.define_loads(source, "Loads", "epilogue_load", per_column);
    let words = |varies: bool| {
        let along_row =
            |register: Register| program[register].action.index().is_some_and(|at| at.uses(COLUMN));
        let loads = loaded.iter().filter(|(register, _)| along_row(*register) == varies);
        let each = loads.flat_map(|(_, lanes)| lanes).map(|lane| &lane.pack).unique();
        each.map(|pack| pack.bytes.div_ceil(4)).sum::<usize>()
    };
    source.constants([("VECTOR_WORDS", words(true) * VEC / access.width), ("ROW_WORDS", words(false))]);
    let mut body = Body::new(source, program, true);
    let mut frame = access.frame_with(&mut body, &loaded);
    for (kind, &register) in per_column.iter().enumerate() {
        let read = if program[register].dtype.is_float() { "__uint_as_float" } else { "(i32)" };
        frame.set(
            register,
            (0..access.width).map(|lane| format!("{read}(per_column.words[{kind}][first + {lane}])")),
        );
    }
    let stores = program.iter().filter(|(_, instruction)| matches!(instruction.action, Action::Store(..)));
    let stores =
        stores.flat_map(|(register, _)| body.prepare_store(&mut frame, register, "is_inside")).collect_vec();
    stores.iter().for_each(|store| body.line(store));
    body.finish(&format!(
        "INLINE void epilogue_store({POINT}, bool is_inside, const Accumulator* acc, const Loads& loaded, \
         const ColumnValues& per_column, int first)"
    ));
    source.append(include_str!("cuda/epilogue.cu"));
}

/// Defines `name` and `name_load`, which turn attention's dot products into scores, up to `max_width` at a time.
pub fn define_score(source: &mut Source, name: &str, program: &Program, domain: Domain, max_width: usize) {
    define_function(source, name, program, domain, vector_width(domain.columns, max_width));
}

/// Defines `name`, which leaves the result of `program` at `width` columns in `acc`, and `name_load` for its loads.
pub fn define_function(source: &mut Source, name: &str, program: &Program, domain: Domain, width: usize) {
    let access = Access { program, domain, width };
    let loads = format!("{name}_loads");
    let loaded = access.define_loads(source, &loads, &format!("{name}_load"), &[]);
    let mut body = Body::new(source, program, true);
    let mut frame = access.frame_with(&mut body, &loaded);
    let results = body.evaluate(&mut frame, program.result());
    results.iter().enumerate().for_each(|(lane, result)| body.line(format!("acc[{lane}] = {result};")));
    body.finish(&format!("template <class T> INLINE void {name}({POINT}, T* acc, const {loads}& loaded)"));
}

/// Defines `key_bound`, which gives one of the bounds of a query's keys.
pub fn define_key_bound(source: &mut Source, program: &Program, scores: Domain) {
    let domain = Domain { columns: KeyRanges::BOUNDS, ..scores };
    let mut body = Body::new(source, program, true);
    let mut frame = Access { program, domain, width: 1 }.frame(&mut body);
    let bound = body.evaluate(&mut frame, program.result()).remove(0);
    body.line(format!("return {bound};"));
    body.finish(&format!("INLINE int key_bound({POINT})"));
}

/// The greatest power of two up to `max` that divides `extent`.
pub fn vector_width(extent: usize, max: usize) -> usize {
    max.min(1 << extent.trailing_zeros())
}

impl Access<'_> {
    fn frame(self, body: &mut Body) -> Frame {
        let Domain { batches, rows, columns } = self.domain;
        let (batch, row) = (body.variable("batch", batches), body.variable("row", rows));
        let first = body.variable("access", columns / self.width) * self.width as i64;
        Frame::new(
            (0..self.width).map(|lane| [batch.clone(), row.clone(), first.clone() + lane as i64]).collect(),
        )
    }

    /// A frame that takes its loads from `loaded` and its accumulator from `acc`.
    fn frame_with(self, body: &mut Body, loaded: &[(Register, Vec<Loaded>)]) -> Frame {
        let mut frame = self.frame(body);
        for (register, lanes) in loaded {
            let mut lanes = lanes.clone();
            lanes.iter_mut().for_each(|lane| lane.pack.name.insert_str(0, "loaded."));
            frame.set_loaded(*register, &lanes);
        }
        for (register, instruction) in self.program.iter() {
            let first = match instruction.action {
                Action::Accumulator => 0,
                Action::Twin => self.width,
                _ => continue,
            };
            frame.set(register, (first..first + self.width).map(|lane| format!("acc[{lane}]")));
        }
        frame
    }

    fn define_loads(
        self,
        source: &mut Source,
        kind: &str,
        name: &str,
        per_column: &[Register],
    ) -> Vec<(Register, Vec<Loaded>)> {
        let mut body = Body::new(source, self.program, true);
        let frame = self.frame(&mut body);
        let registers = self.program.iter().map(|(register, _)| register);
        let loads = registers
            .filter(|register| is_direct_load(self.program, *register) && !per_column.contains(register));
        let loaded = loads.map(|register| (register, body.load(&frame, register))).collect_vec();
        let packs = loaded.iter().flat_map(|(_, lanes)| lanes).map(|lane| &lane.pack).unique().collect_vec();
        body.line(format!("return {{{}}};", packs.iter().map(|pack| &pack.name).join(", ")));
        let members = packs.iter().map(|pack| format!(" {} {};", pack.kind, pack.name)).join("");
        body.finish(&format!("struct {kind} {{{members} }};\nINLINE {kind} {name}({POINT})"));
        loaded
    }
}
