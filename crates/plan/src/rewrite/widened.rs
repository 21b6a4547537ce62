//! Finds the FP32 GEMMs of a 16-bit model that lose nothing on 16-bit tensor cores.
//!
//! One FP32 mask makes PyTorch's exporter promote all that follows it, and save the next layer's weights widened.

use super::Pass;
use crate::precision::widened_from;
use anyhow::Result;
use truexec_ir::{Graph, Op, Value};
use truexec_tensor::{DType, bf16, f16};

/// Spells such weights as a cast from 16 bits, so that their elements are looked at only once.
pub fn mark_weights(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    let (old, node) = (pass.old, &pass.old[value]);
    let (Op::MatMul | Op::Conv { .. }, &[x, weights]) = (&node.op, &node.inputs[..]) else {
        return Ok(None);
    };
    let Some(narrow) = widened_from(old, x).filter(|&narrow| is_exact_in(old, weights, narrow)) else {
        return Ok(None);
    };
    let inputs = pass.inputs(value)?;
    let rounded = pass.builder.cast(inputs[1], narrow)?;
    let widened = pass.builder.cast(rounded, DType::F32)?;
    pass.builder.copy(node, &[inputs[0], widened]).map(Some)
}

fn is_exact_in(graph: &Graph, weights: Value, dtype: DType) -> bool {
    let node = &graph[weights];
    match &node.op {
        Op::Const(constant) => constant.tensor.values::<f32>().is_ok_and(|numbers| match dtype {
            DType::F16 => numbers.iter().all(|&number| f16::from_f32(number).to_f32() == number),
            _ => numbers.iter().all(|&number| bf16::from_f32(number).to_f32() == number),
        }),
        Op::View { fill: None, .. } | Op::Concat(_) => {
            node.inputs.iter().all(|&part| is_exact_in(graph, part, dtype))
        }
        _ => widened_from(graph, weights) == Some(dtype),
    }
}
