//! Split-KV across kernels, as in Flash-Decoding, for attention with too few queries to fill a GPU.
//!
//! Hopper's kernel splits the keys within a cluster. Elsewhere each part of the keys is attended to by itself, and a
//! reduction weighs the parts and takes over the epilogue.

use crate::passes::scratch;
use crate::{
    Action, Attention, Buffer, COLUMN, Fused, KvParts, Options, Problem, Program, ROW, Register, Work,
};
use truexec_ir::{Index, ReduceOp, ScalarOp};
use truexec_tensor::{DType, Scalar};

const ENOUGH_CTAS: usize = 256;
const TILE_Q: usize = 64;
/// Every KV tile divides this.
const KEY_UNIT: usize = 64;
/// Fewer keys take less time than another launch.
const MIN_PART: usize = 256;
const MIN_PARTS: usize = 4;

pub fn passes(whole: &Attention, options: &Options, buffers: &mut Vec<Buffer>) -> Option<Vec<Work>> {
    let has_clusters = options.architecture == Some(90) && whole.precision.operand_type().size() == 2;
    // A decoder's cache is mostly empty, and parts of its capacity would know nothing of the key ranges.
    if whole.is_step {
        return None;
    }
    let wanted = ENOUGH_CTAS / (whole.batches * whole.q_len.div_ceil(TILE_Q));
    let length = whole.kv_len.div_ceil(wanted.max(1)).max(MIN_PART).next_multiple_of(KEY_UNIT);
    let parts = whole.kv_len.div_ceil(length);
    (!has_clusters && whole.varlen.is_none() && parts >= MIN_PARTS).then_some(())?;

    let (domain, queries) = (whole.domain(), whole.batches * whole.q_len);
    let (outputs, log_means) = (
        scratch(buffers, DType::F32, parts * domain.points()),
        scratch(buffers, DType::F32, parts * queries),
    );
    let mut partial = Attention {
        kv_parts: Some(KvParts { length, log_means }),
        zero_if_masked: true,
        key_ranges: Program::default(),
        unmasked_score: Program::default(),
        epilogue: Program::default(),
        ..whole.clone()
    };
    let address = Index::dot(&partial.domain().variables(), &[whole.q_len * whole.v_dim, whole.v_dim, 1]);
    let output = partial.epilogue.push(Action::Accumulator, DType::F32);
    partial.epilogue.push(Action::Store(outputs, address, output), DType::F32);

    let (element, part) = (Index::var(ROW, domain.points()), Index::var(COLUMN, parts));
    let mut program = Program::default();
    let apply = |program: &mut Program, op, operands: &[Register]| {
        program.push(Action::Apply(op, operands.into()), DType::F32)
    };
    let number =
        |program: &mut Program, number: f64| program.push(Action::Literal(Scalar::Float(number)), DType::F32);
    let log_mean = program.push(
        Action::Load(log_means, part.clone() * queries as i64 + element.floor_div(whole.v_dim)),
        DType::F32,
    );
    let max = program.push(Action::Reduce(ReduceOp::Max, log_mean), DType::F32);
    let shifted = apply(&mut program, ScalarOp::Sub, &[log_mean, max]);
    let mean = apply(&mut program, ScalarOp::Exp, &[shifted]);
    let is_whole = program.push(Action::Within(part.clone(), parts - 1), DType::Bool);
    let lengths = [length, whole.kv_len - (parts - 1) * length].map(|keys| number(&mut program, keys as f64));
    let keys = apply(&mut program, ScalarOp::Select, &[is_whole, lengths[0], lengths[1]]);
    let weight = apply(&mut program, ScalarOp::Mul, &[mean, keys]);
    let output =
        program.push(Action::Load(outputs, part * domain.points() as i64 + element.clone()), DType::F32);
    let weighted = apply(&mut program, ScalarOp::Mul, &[output, weight]);
    let sums = [weighted, weight].map(|terms| program.push(Action::Reduce(ReduceOp::Sum, terms), DType::F32));
    let mut result = apply(&mut program, ScalarOp::Div, &sums);
    if whole.zero_if_masked {
        let (is_masked, zero) = (
            program.push(Action::Apply(ScalarOp::IsNan, vec![sums[1]]), DType::Bool),
            number(&mut program, 0.0),
        );
        result = apply(&mut program, ScalarOp::Select, &[is_masked, zero, result]);
    }

    let point = element.unflatten(&[domain.batches, domain.rows, domain.columns]);
    let epilogue = whole
        .epilogue
        .substitute(&|var| point.get(var.id).cloned().unwrap_or(Index::var(var.id, var.extent)));
    let mut registers = Vec::<Register>::new();
    for (_, instruction) in epilogue.iter() {
        registers.push(match instruction.action.map(|register| registers[register.0], Index::clone) {
            Action::Accumulator => result,
            // A fused kernel's vectors are not an epilogue's.
            Action::Guard(_) => return None,
            action => program.push(action, instruction.dtype),
        });
    }
    Some(vec![
        Work::Attention(partial),
        Work::Fused(Fused { rows: domain.points(), columns: parts, program }),
    ])
}
