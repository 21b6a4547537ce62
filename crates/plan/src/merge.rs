//! Merges neighbouring elementwise kernels that are so small that their launches take the time.
//!
//! The schedule gives each stored node a kernel. Where several follow each other, such as the coordinates and weights
//! of a GridSample, one kernel computes them all, and hands values on in registers.

use crate::{Action, Buffer, COLUMN, Fused, Kernel, Options, Program, ROW, Register, Work, register_type};
use itertools::Itertools;
use std::collections::HashMap;
use truexec_ir::{Index, ScalarOp, Var};

/// A larger kernel is better off with a tactic of its own.
const MAX_ROWS: usize = 1 << 19;
/// In a step of a decoder every launch counts, so up to here a smaller kernel is repeated to fit a larger one.
const MAX_REPEATED_ROWS: usize = 1 << 15;
/// Bounds the compiler's time.
const MAX_INSTRUCTIONS: usize = 256;

pub fn merge_small(kernels: Vec<Kernel>, buffers: &[Buffer], options: &Options) -> Vec<Kernel> {
    let mut result: Vec<Kernel> = vec![];
    for kernel in kernels {
        if let Some(last) = result.last_mut()
            && let Some(work) = merged(&last.work, &kernel.work, options.is_decoder)
        {
            last.origins = last.origins.iter().chain(&kernel.origins).unique().cloned().collect();
            last.live.take_if(|live| Some(*live) != kernel.live);
            last.bytes = work.bytes(buffers);
            last.work = work;
        } else {
            result.push(kernel);
        }
    }
    result
}

fn merged(first: &Work, second: &Work, may_repeat: bool) -> Option<Work> {
    let (Work::Fused(first), Work::Fused(second)) = (first, second) else { return None };
    let is_small = |fused: &Fused| fused.rows <= MAX_ROWS && !fused.program.has_reduction();
    let length = first.program.instructions.len() + second.program.instructions.len();
    let rows = first.rows.max(second.rows);
    let fits = first.rows == second.rows || may_repeat && rows <= MAX_REPEATED_ROWS;
    (fits && is_small(first) && is_small(second) && length <= MAX_INSTRUCTIONS).then_some(())?;
    let program = appended(&repeated(first, rows), &repeated(second, rows))?;
    Some(Work::Fused(Fused { rows, program, ..*first }))
}

/// The program of `fused`, for at least as many `rows`. The further ones store the same values once more.
fn repeated(fused: &Fused, rows: usize) -> Program {
    fused.program.substitute(&|var| match var.id {
        ROW => Index::var(ROW, rows).modulo(var.extent),
        id => Index::var(id, var.extent),
    })
}

/// Both programs as one, unless the second loads what the first stores at another point, or overwrites a state
/// that the first loads.
pub fn appended(first: &Program, second: &Program) -> Option<Program> {
    if second.stores().any(|(written, _)| first.loads().any(|(read, _)| read == written)) {
        return None;
    }
    let stores = first.instructions.iter().filter_map(|instruction| match &instruction.action {
        Action::Store(buffer, address, value) => Some(((*buffer, address), *value)),
        _ => None,
    });
    let stored: HashMap<_, _> = stores.collect();
    let second = renumbered(second, max_subscript(first));
    let (mut program, mut registers) = (first.clone(), Vec::<Register>::new());
    for (_, instruction) in second.iter() {
        let dtype = instruction.dtype;
        let register = match instruction.action.map(|register| registers[register.0], Index::clone) {
            Action::Load(buffer, address) if stored.keys().any(|(written, _)| *written == buffer) => {
                let value =
                    *stored.get(&(buffer, &address)).filter(|&&value| first.unguarded(value).0.is_none())?;
                let is_rounded = dtype != register_type(dtype) && program[value].dtype != dtype;
                if is_rounded {
                    program.push(Action::Apply(ScalarOp::Cast, vec![value]), dtype)
                } else {
                    value
                }
            }
            action => program.push(action, dtype),
        };
        registers.push(register);
    }
    Some(program)
}

/// `program` with `taken` added to the ids of its subscripts, since each program numbers those by itself.
pub fn renumbered(program: &Program, taken: usize) -> Program {
    let id = |var: Var| if var.id > COLUMN { var.id + taken } else { var.id };
    let mut program = program.substitute(&|var| Index::var(id(var), var.extent));
    for instruction in &mut program.instructions {
        if let Action::Subscript(var, _) = &mut instruction.action {
            var.id = id(*var);
        }
    }
    program
}

pub fn max_subscript(program: &Program) -> usize {
    let ids = program.instructions.iter().filter_map(|instruction| match instruction.action {
        Action::Subscript(var, _) => Some(var.id),
        _ => None,
    });
    ids.max().unwrap_or(0)
}
