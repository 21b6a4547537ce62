//! Rewrites that make elementwise work cheaper, or bring it to the kernel that can absorb it.

use super::Pass;
use crate::Options;
use anyhow::Result;
use truexec_ir::{Node, Op, ScalarOp, Value};
use truexec_tensor::DType;

/// Bounds the descent through concatenations of concatenations, and with it the stack.
const DEEPEST_PART: usize = 12;

/// Replaces a division by a constant, which takes ten instructions, where an ulp does not matter.
pub fn multiply_by_reciprocal(pass: &mut Pass, value: Value, options: &Options) -> Result<Option<Value>> {
    let (old, node) = (pass.old, &pass.old[value]);
    let applies = node.op == Op::Map(ScalarOp::Div) && node.dtype == DType::F32 && options.is_narrow();
    if !applies || node.is_constant || !old[node.inputs[1]].is_constant {
        return Ok(None);
    }
    let operands = pass.inputs(value)?;
    let one = pass.builder.scalar(node.dtype, 1.0);
    let reciprocal = pass.builder.map(ScalarOp::Div, &[one, operands[1]])?;
    pass.builder.map(ScalarOp::Mul, &[operands[0], reciprocal]).map(Some)
}

/// Multiplies once where a value is multiplied by two constants in turn, as by GELU's half or a smoothing
/// vector and then by the inverse of an 8-bit scale.
pub fn merge_factors(pass: &mut Pass, value: Value, options: &Options) -> Result<Option<Value>> {
    let (old, node) = (pass.old, &pass.old[value]);
    let scales = |node: &Node| {
        node.op == Op::Map(ScalarOp::Mul)
            && node.dtype == DType::F32
            && !node.is_constant
            && old[node.inputs[1]].is_constant
    };
    if !options.is_narrow()
        || !scales(node)
        || !scales(&old[node.inputs[0]])
        || pass.only_user(node.inputs[0]).is_none()
    {
        return Ok(None);
    }
    let operands = pass.inputs(value)?;
    let ((op, inner), graph) = (pass.parts(operands[0]), pass.builder.graph());
    // Two vectors might span a whole matrix, and two extreme numbers leave the range of a float.
    let is_moderate = |factor: Value| {
        graph.uniform_value(factor).is_some_and(|factor| (1e-8..1e8).contains(&factor.to_f64().abs()))
    };
    if op != Op::Map(ScalarOp::Mul)
        || !graph[inner[1]].is_constant
        || !is_moderate(inner[1]) && !is_moderate(operands[1])
    {
        return Ok(None);
    }
    pass.stand_for(&[node.inputs[0], value]);
    let factor = pass.builder.map(ScalarOp::Mul, &[inner[1], operands[1]])?;
    pass.builder.map(ScalarOp::Mul, &[inner[0], factor]).map(Some)
}

/// Applies the only use of a concatenation to its parts, whose own kernels then do the work.
pub fn map_before_concat(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    let (old, node) = (pass.old, &pass.old[value]);
    let is_unary = matches!(node.op, Op::Map(_))
        && node.inputs[1..].iter().all(|&input| old.uniform_value(input).is_some());
    if !is_unary || node.is_constant || pass.only_user(node.inputs[0]) != Some(value) {
        return Ok(None);
    }
    let joined = pass.copy(node.inputs[0])?;
    let widens = node.dtype.size() > old[node.inputs[0]].dtype.size();
    let is_concat = matches!(pass.parts(joined).0, Op::Concat(_));
    if is_concat && !widens { map_parts(pass, value, joined, DEEPEST_PART).map(Some) } else { Ok(None) }
}

fn map_parts(pass: &mut Pass, map: Value, part: Value, depth: usize) -> Result<Value> {
    let old = pass.old;
    let shape = pass.builder.shape(part).to_vec();
    match pass.parts(part) {
        (Op::Concat(axis), parts) if depth > 0 => {
            let parts: Vec<_> =
                parts.iter().map(|&part| map_parts(pass, map, part, depth - 1)).collect::<Result<_>>()?;
            pass.builder.concat(&parts, axis)
        }
        // Before an upsampling there is less to do.
        (Op::View { coordinates, fill: None }, source)
            if depth > 0 && pass.builder.graph()[source[0]].elements() <= shape.iter().product() =>
        {
            let mapped = map_parts(pass, map, source[0], depth - 1)?;
            pass.builder.view(mapped, &shape, coordinates)
        }
        _ => {
            let mut operands = vec![part];
            for &input in &old[map].inputs[1..] {
                let number = old.uniform_value(input).expect("the caller checked");
                operands.push(pass.builder.scalar(old[input].dtype, number));
            }
            pass.builder.copy(&old[map], &operands)
        }
    }
}
