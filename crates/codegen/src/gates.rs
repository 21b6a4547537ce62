//! Recognizes the activations that multiply a value by a function of itself. Whole, they take fewer instructions.

use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};
use truexec_ir::ScalarOp;
use truexec_plan::{Action, Program, Register};

/// The function of `arithmetic.cu` that gives `x * gate`, and `x`.
pub fn self_gated(program: &Program, x: Register, gate: Register) -> Option<(&'static str, Register)> {
    if program[gate].action == Action::Apply(ScalarOp::Sigmoid, vec![x]) {
        return Some(("fast_silu", x));
    }
    let erf = with_number(program, gate, ScalarOp::Add, 1.0)?;
    let Action::Apply(ScalarOp::Erf, argument) = &program[erf].action else { return None };
    let scaled = with_number(program, argument[0], ScalarOp::Mul, FRAC_1_SQRT_2)
        .or_else(|| with_number(program, argument[0], ScalarOp::Div, SQRT_2))?;
    (scaled == x).then_some(("fast_twice_gelu", x))
}

/// The first operand of `register`, if that applies `op` to it and `number`.
fn with_number(program: &Program, register: Register, op: ScalarOp, number: f64) -> Option<Register> {
    let Action::Apply(found, operands) = &program[register].action else { return None };
    let Action::Literal(literal) = program[*operands.get(1)?].action else { return None };
    (*found == op && (literal.to_f64() - number).abs() < 1e-6).then_some(operands[0])
}
