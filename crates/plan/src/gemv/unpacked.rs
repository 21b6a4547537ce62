//! Packed weights that meet many rows are unpacked into the arena, some columns at a time, for a GEMM.

use super::activations;
use crate::passes::scratch;
use crate::{Action, Buffer, BufferId, COLUMN, COLUMN_GROUP, Fused, Gemm, Gemv, Kernel, Matrix, Packed};
use crate::{Program, ROW, Work, register_type};
use std::ops::Range;
use truexec_ir::{Index, ScalarOp};
use truexec_tensor::{DType, Scalar};

/// With more rows, unpacking the weights once costs less than unpacking them for every eight.
const MAX_PACKED_ROWS: usize = 32;
/// The weights that are unpacked at a time: few enough to stay in L2, and to add little to the memory.
const MAX_UNPACKED: usize = 1 << 24;

/// The kernels that do the work of `kernel`.
pub fn unpack_for_many_rows(kernel: Kernel, buffers: &mut Vec<Buffer>) -> Vec<Kernel> {
    let Work::Gemv(gemv @ Gemv { packed: Some(packed), m, n, k, .. }) = &kernel.work else {
        return vec![kernel];
    };
    let dtype = gemv.precision.operand_type();
    if *m <= MAX_PACKED_ROWS && k * dtype.size() <= Gemv::MAX_ROW_BYTES {
        return vec![kernel];
    }
    let width = n.div_ceil((n * k).div_ceil(MAX_UNPACKED)).next_multiple_of(4 * COLUMN_GROUP);
    let mut kernels = Vec::new();
    for columns in (0..*n).step_by(width).map(|first| first..(first + width).min(*n)) {
        let dense = scratch(buffers, dtype, columns.len().next_multiple_of(COLUMN_GROUP) * k);
        let unpacking = Work::Fused(unpacking(gemv, *packed, &columns, dense));
        let (bytes, origins) = (unpacking.bytes(buffers), kernel.origins.clone());
        kernels.push(Kernel {
            work: unpacking,
            live: None,
            bytes,
            origins,
            flops: 0,
            precision: None,
            fallback: None,
        });
        let (work, flops) = (Work::Gemm(gemm(gemv, &columns, dense)), 2 * m * columns.len() * k);
        kernels.push(Kernel { bytes: work.bytes(buffers), work, flops: flops as u64, ..kernel.clone() });
    }
    kernels
}

fn unpacking(gemv: &Gemv, packed: Packed, columns: &Range<usize>, dense: BufferId) -> Fused {
    use ScalarOp::{And, Cast, Mul, ShiftRight, Sub};
    let (Packed { blocks, scales, zeros }, dtype) = (packed, gemv.precision.operand_type());
    let (rows, held, mut program) = (columns.len() * gemv.k, register_type(dtype), Program::default());
    let element = Index::var(ROW, rows);
    let group = |size: usize| element.floor_div(size) + (columns.start * gemv.k / size) as i64;

    let byte = program.push(Action::Load(gemv.weights.buffer, group(blocks.per_byte())), DType::U8);
    let mut code = program.push(Action::Apply(Cast, vec![byte]), DType::I32);
    if blocks.per_byte() > 1 {
        let shift = element.modulo(blocks.per_byte()) * blocks.bits as i64;
        let shift = program.push(Action::Position(shift), DType::I64);
        let shift = program.push(Action::Apply(Cast, vec![shift]), DType::I32);
        let shifted = program.push(Action::Apply(ShiftRight, vec![code, shift]), DType::I32);
        let mask = program.push(Action::Literal(Scalar::Int((1 << blocks.bits) - 1)), DType::I32);
        code = program.push(Action::Apply(And, vec![shifted, mask]), DType::I32);
    }
    let code = program.push(Action::Apply(Cast, vec![code]), held);
    let zero = match zeros {
        Some(zeros) => program.push(Action::Load(zeros, group(blocks.size)), dtype),
        None => program.push(Action::Literal(Scalar::Float(blocks.middle().into())), held),
    };
    let steps = program.push(Action::Apply(Sub, vec![code, zero]), held);
    let scale = program.push(Action::Load(scales, group(blocks.size)), dtype);
    let weight = program.push(Action::Apply(Mul, vec![steps, scale]), held);
    program.push(Action::Store(dense, element, weight), dtype);
    Fused { rows, columns: 1, program }
}

fn gemm(gemv: &Gemv, columns: &Range<usize>, dense: BufferId) -> Gemm {
    let (&Gemv { precision, m, k, .. }, (buffer, address)) = (gemv, activations(gemv));
    let row_stride = address.stride(ROW).filter(|&stride| stride > 0).map_or(k, |stride| stride as usize);
    let epilogue = gemv.epilogue.substitute(&|var| match var.id {
        COLUMN => Index::var(COLUMN, columns.len()) + columns.start as i64,
        id => Index::var(id, var.extent),
    });
    let a = Matrix { buffer, offset: address.offset() as usize, batch_stride: 0, row_stride };
    let b = Matrix { buffer: dense, offset: 0, batch_stride: 0, row_stride: k };
    Gemm { precision, batches: 1, m, n: columns.len(), channels: k, window: None, a, b, epilogue }
}
