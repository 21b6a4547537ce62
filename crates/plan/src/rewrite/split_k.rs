//! Split-K across kernels, for a matmul whose few tiles would leave most of a GPU idle through a long K.
//!
//! The parts of K become the batches of one GEMM, and a reduction adds them up and takes over the epilogue.

use super::Pass;
use crate::Precision;
use crate::sites::domain;
use anyhow::Result;
use truexec_ir::{Index, Op, ReduceOp, Value};

const ENOUGH_CTAS: usize = 128;
/// The CTAs of a cluster that split K within a `wgmma` kernel, which needs no second one.
const MAX_CLUSTER: usize = 8;
/// A CTA that goes through less of K than this is done before another launch would be.
const MIN_SPLIT_BYTES: usize = 4 << 10;
const MIN_PART_BYTES: usize = 512;
/// A longer sum would count as a statistic, and so not be stored as the matmul's result is.
const MAX_PARTS: usize = 64;

pub fn split(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    let (old, node) = (pass.old, &pass.old[value]);
    if node.op != Op::MatMul || node.is_constant || pass.feeds_attention(value) || pass.keeps_weights(value) {
        return Ok(None);
    }
    let Some(precision) = pass.precisions().gemm(value) else { return Ok(None) };
    let (tiles, k) = (domain(old, value), old[node.inputs[0]].shape[node.shape.len() - 1]);
    let bytes = k * precision.operand_type().size();
    // The CPU has no launches to save, and takes the plan of the GPU that splits the least.
    let has_clusters = pass.options.architecture.is_none_or(|gpu| gpu == 90 && precision != Precision::Fp32);
    let cluster = if has_clusters { MAX_CLUSTER } else { 1 };
    let ctas = tiles.batches * tiles.rows.div_ceil(64) * tiles.columns.div_ceil(32);
    if 3 * ctas * cluster > ENOUGH_CTAS || bytes / cluster < MIN_SPLIT_BYTES {
        return Ok(None);
    }
    let wanted = (2 * ENOUGH_CTAS / ctas).min(bytes / MIN_PART_BYTES).min(MAX_PARTS);
    let is_aligned = |parts: &usize| k.is_multiple_of(16 * parts);
    let parts = (wanted / 2..=wanted).rfind(is_aligned).unwrap_or(wanted);
    let length = k.div_ceil(parts).next_multiple_of(16);

    let (operands, builder) = (pass.inputs(value)?, &mut pass.builder);
    let mut cut = |operand: Value, rows: usize| {
        let matrices = builder.reshape(operand, &[tiles.batches, rows, k])?;
        let shape = [tiles.batches, parts, rows, length];
        let [batch, part, row, within] = Index::axes(&shape).try_into().expect("there are four axes");
        builder.padded_view(matrices, &shape, vec![batch, row, part * length as i64 + within], 0)
    };
    let (a, b) = (cut(operands[0], tiles.rows)?, cut(operands[1], tiles.columns)?);
    let partial = builder.matmul_transposed(a, b)?;
    let sums = builder.reduce(ReduceOp::Sum, partial, &[1], false)?;
    builder.reshape(sums, &node.shape).map(Some)
}
