//! What becomes of a GEMV once the kernels are known: with few rows it takes over the kernel that makes its
//! activations, and with many it is no GEMV at all.

use crate::passes::scratch;
use crate::{Action, Buffer, BufferId, COLUMN, COLUMN_GROUP, Fused, Gemm, Gemv, Kernel, Matrix, Packed};
use crate::{Program, ROW, Work, register_type};
use itertools::Itertools;
use std::ops::Range;
use truexec_ir::{Index, ScalarOp};
use truexec_tensor::{DType, Scalar};

/// Dense weights take a GEMV for this many rows, which are one MMA's.
pub const MAX_DENSE_ROWS: usize = 8;
/// With more rows, unpacking the weights once costs less than unpacking them for every eight.
const MAX_PACKED_ROWS: usize = 32;
/// A CTA runs the prologue for one row after the other.
const MAX_PROLOGUE_ROWS: usize = 4;
const MAX_PROLOGUE_INSTRUCTIONS: usize = 64;
/// A row that is reduced stays in a CTA's registers.
const MAX_REDUCED_COLUMNS: usize = 1 << 13;
/// The weights that are unpacked at a time: few enough to stay in L2, and to add little to the memory.
const MAX_UNPACKED: usize = 1 << 24;

/// The prologue that loads the activations from `a`.
pub fn loading(a: Matrix, m: usize, k: usize, dtype: DType) -> Program {
    let address = Index::var(ROW, m) * a.row_stride as i64 + Index::var(COLUMN, k) + a.offset as i64;
    let mut program = Program::default();
    program.push(Action::Load(a.buffer, address), dtype);
    program
}

/// Has each GEMV of few rows compute its activations itself, if one small kernel does now, such as a norm.
pub fn fuse_prologues(kernels: &mut [Kernel]) {
    let writers = kernels
        .iter()
        .enumerate()
        .flat_map(|(position, kernel)| kernel.writes().into_iter().map(move |buffer| (buffer, position)));
    let writers = writers.into_group_map();
    for position in 0..kernels.len() {
        let (earlier, [kernel, ..]) = kernels.split_at_mut(position) else { continue };
        if let Work::Gemv(gemv) = &mut kernel.work
            && gemv.m <= MAX_PROLOGUE_ROWS
            && let Some(&[writer]) = writers.get(&activations(gemv).0).map(Vec::as_slice)
            && let Some(Kernel { work: Work::Fused(fused), origins, flops: 0, .. }) = earlier.get(writer)
            && let Some(prologue) = as_prologue(fused, gemv)
        {
            gemv.prologue = prologue;
            kernel.origins = origins.iter().chain(&kernel.origins).unique().cloned().collect();
        }
    }
}

/// Where a GEMV loads its activations, as long as it does nothing else to get them.
fn activations(gemv: &Gemv) -> (BufferId, &Index) {
    gemv.prologue.loads().next().expect("a prologue starts as a load")
}

/// The part of `fused` that computes what `gemv` loads, if both have the same points.
fn as_prologue(fused: &Fused, gemv: &Gemv) -> Option<Program> {
    let [_, row, column] = gemv.prologue_domain().variables();
    let mut program = match [fused.rows, fused.columns] {
        sizes if sizes == [gemv.m, gemv.k] && gemv.k <= MAX_REDUCED_COLUMNS => fused.program.clone(),
        sizes if sizes == [gemv.m * gemv.k, 1] && !fused.program.has_reduction() => {
            let element = row * gemv.k as i64 + column;
            fused.program.substitute(&|var| match var.id {
                ROW => element.clone(),
                id => Index::var(id, var.extent),
            })
        }
        _ => return None,
    };
    let (value, dtype) = program.iter().find_map(|(_, instruction)| match &instruction.action {
        Action::Store(buffer, address, value) if (*buffer, address) == activations(gemv) => {
            Some((*value, instruction.dtype))
        }
        _ => None,
    })?;
    let rounded = program.push(Action::Apply(ScalarOp::Cast, vec![value]), dtype);
    program.retain(|register, _| register == rounded);
    (program.instructions.len() <= MAX_PROLOGUE_INSTRUCTIONS).then_some(program)
}

/// Packed weights that meet many rows are unpacked into the arena, some columns at a time, for a GEMM.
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
