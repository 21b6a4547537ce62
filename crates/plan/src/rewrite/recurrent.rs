//! Unrolls the recurrent layers whose weights are too large for a persistent kernel.
//!
//! That kernel keeps a sequence within one cluster of CTAs, and within one CTA on a GPU without clusters. What
//! does not fit there comes from L2 at each step, and soon takes longer than two launches that use the whole GPU.

use super::Pass;
use anyhow::Result;
use truexec_ir::{Op, RecurrentInputs, Value};

/// The weights of one direction, for each CTA that shares them.
const MAX_BYTES_PER_CTA: usize = 512 << 10;
const MAX_CLUSTER: usize = 8;
/// Two hidden states of several sequences must fit static shared memory.
const MAX_HIDDEN: usize = 640;

pub fn unroll_large(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    let (old, node) = (pass.old, &pass.old[value]);
    let Op::Recurrent(recurrence) = node.op else { return Ok(None) };
    let hidden = recurrence.sizes(node).hidden;
    let ctas = if pass.options.architecture.is_some_and(|gpu| gpu < 90) { 1 } else { MAX_CLUSTER };
    let fits = pass.precisions().gemm(value).is_some_and(|precision| {
        let bytes = recurrence.cell.gates() * hidden * hidden * precision.operand_type().size();
        hidden <= MAX_HIDDEN && bytes <= ctas * MAX_BYTES_PER_CTA
    });
    // One step of a streaming model is better spread over the GPU.
    if fits && recurrence.sizes(node).steps > 1 {
        return Ok(None);
    }
    let mut copy = old[value].clone();
    copy.inputs = pass.inputs(value)?;
    pass.builder.unrolled(recurrence, RecurrentInputs::of(&copy)).map(Some)
}
