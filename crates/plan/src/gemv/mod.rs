//! What becomes of a GEMV once the kernels are known. With few rows every launch counts, so it takes over its
//! neighbours: the kernel that makes its activations, a `twin` that shares them, and the `sequels` that read its
//! result.

mod sequels;
mod twins;

use crate::{Action, BufferId, COLUMN, Fused, Gemv, Kernel, Matrix, Program, ROW, Work};
use itertools::Itertools;
use truexec_ir::{Index, ScalarOp};
use truexec_tensor::DType;

/// Dense weights take a GEMV for this many rows, which are one MMA's.
pub const MAX_DENSE_ROWS: usize = 8;
/// Packed ones do for more, though it unpacks them anew for every eight. On an H200 the mixed-input GEMM takes 0.7 to
/// 1.25 of its time at about this many, by the weights' shape.
pub const MAX_PACKED_ROWS: usize = 32;
/// A CTA runs the prologue for one row after the other.
const MAX_PROLOGUE_ROWS: usize = 4;
const MAX_PROLOGUE_INSTRUCTIONS: usize = 64;
/// A row that is reduced stays in a CTA's registers.
const MAX_REDUCED_COLUMNS: usize = 1 << 13;

/// The prologue that loads the activations from `a`.
pub fn loading(a: Matrix, m: usize, k: usize, dtype: DType) -> Program {
    let address = Index::var(ROW, m) * a.row_stride as i64 + Index::var(COLUMN, k) + a.offset as i64;
    let mut program = Program::default();
    program.push(Action::Load(a.buffer, address), dtype);
    program
}

/// `kernels`, with the neighbours of each GEMV of few rows in it. What it no longer reads is still stored.
pub fn fuse(mut kernels: Vec<Kernel>) -> Vec<Kernel> {
    fuse_prologues(&mut kernels);
    let (mut fused, mut rest) = (Vec::new(), kernels.into_iter().peekable());
    while let Some(mut kernel) = rest.next() {
        if let Work::Gemv(gemv @ Gemv { m: ..=MAX_DENSE_ROWS, .. }) = &mut kernel.work {
            let (mut sequels, mut taken) = (sequels::Sequels::of(gemv), Vec::new());
            if let Some(both) = rest.peek().and_then(|next| twins::joined(gemv, &next.work)) {
                *gemv = both;
                taken.extend(rest.next());
            } else {
                taken.extend(rest.peeking_take_while(|next| sequels.add(next)));
                *gemv = sequels.finish();
            }
            for other in taken {
                kernel.origins = kernel.origins.iter().chain(&other.origins).unique().cloned().collect();
                kernel.flops += other.flops;
            }
        }
        fused.push(kernel);
    }
    fused
}

/// Has each GEMV of few rows compute its activations itself, if one small kernel does now, such as a norm.
fn fuse_prologues(kernels: &mut [Kernel]) {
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
