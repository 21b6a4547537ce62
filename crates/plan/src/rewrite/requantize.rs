//! Keeps 8-bit data in 8 bits where it is dequantized, only moved, and quantized again with the same scale.
//!
//! Max pooling and upsampling then read and write bytes, and the parts of a concatenation are written in place.

use super::Pass;
use anyhow::Result;
use truexec_ir::{Op, ReduceOp, ScalarOp, Value};
use truexec_tensor::{DType, Scalar};

/// Bounds the search through a chain of nodes that move data.
const MAX_DEPTH: usize = 16;

pub fn cancel(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    let (old, node) = (pass.old, &pass.old[value]);
    if node.op != Op::Map(ScalarOp::Quantize) || node.is_constant || node.dtype.size() != 1 {
        return Ok(None);
    }
    let steps = &old[node.inputs[0]];
    let scale = (steps.op == Op::Map(ScalarOp::Div)).then(|| old.uniform_value(steps.inputs[1])).flatten();
    let Some(scale) = scale.map(Scalar::to_f64).filter(|&scale| scale > 0.0) else { return Ok(None) };
    let source = pass.copy(steps.inputs[0])?;
    bytes_of(pass, source, Encoding { dtype: node.dtype, scale }, MAX_DEPTH)
}

#[derive(Clone, Copy)]
struct Encoding {
    dtype: DType,
    scale: f64,
}

/// What quantizing `value` gives, if all of its elements were dequantized from the same encoding.
fn bytes_of(pass: &mut Pass, value: Value, encoding: Encoding, depth: usize) -> Result<Option<Value>> {
    let ((op, inputs), graph) = (pass.parts(value), pass.builder.graph());
    let node = graph[value].clone();
    let operands = match &op {
        Op::Map(ScalarOp::Mul) => {
            let widened = &graph[inputs[0]];
            let is_dequantized = widened.op == Op::Map(ScalarOp::Cast)
                && node.dtype.is_float()
                && graph[widened.inputs[0]].dtype == encoding.dtype
                && graph.uniform_value(inputs[1]).map(Scalar::to_f64) == Some(encoding.scale);
            return Ok(is_dequantized.then(|| widened.inputs[0]));
        }
        _ if depth == 0 => return Ok(None),
        Op::Map(ScalarOp::Cast) if node.dtype == DType::F32 => &inputs[..],
        Op::Concat(_) | Op::Reduce(ReduceOp::Max) | Op::View { .. } => &inputs[..],
        _ => return Ok(None),
    };
    let mut parts = Vec::new();
    for &operand in operands {
        let Some(part) = bytes_of(pass, operand, encoding, depth - 1)? else { return Ok(None) };
        parts.push(part);
    }
    let builder = &mut pass.builder;
    builder.set_origins(node.origins.iter().cloned());
    Ok(Some(match op {
        Op::Concat(axis) => builder.concat(&parts, axis)?,
        Op::View { coordinates, fill: None } => builder.view(parts[0], &node.shape, coordinates)?,
        Op::View { coordinates, fill: Some(fill) } => {
            let steps = builder.scalar(DType::F32, fill.to_f64() / encoding.scale);
            let fill = builder.quantize(steps, encoding.dtype)?;
            let Some(fill) = builder.graph().uniform_value(fill) else { return Ok(None) };
            builder.padded_view(parts[0], &node.shape, coordinates, fill)?
        }
        Op::Reduce(_) => {
            let steps = builder.cast(parts[0], DType::F32)?;
            let max = builder.copy(&node, &[steps])?;
            builder.quantize(max, encoding.dtype)?
        }
        _ => parts[0],
    }))
}
