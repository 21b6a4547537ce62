//! Rewrites that make elementwise work cheaper, or bring it to the kernel that can absorb it.

use super::Pass;
use anyhow::Result;
use truexec_ir::{Builder, Node, Op, ScalarOp, Value};
use truexec_tensor::DType;

/// Bounds the descent through concatenations of concatenations, and with it the stack.
const MAX_PART_DEPTH: usize = 12;
/// A constant of more elements is not read to see how large they are.
const MAX_SEARCHED: usize = 1 << 16;

/// Replaces a division by a constant, which takes ten instructions, where an ulp does not matter.
pub fn multiply_by_reciprocal(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    let (old, node) = (pass.old, &pass.old[value]);
    let applies = node.op == Op::Map(ScalarOp::Div) && node.dtype == DType::F32 && pass.options.is_narrow();
    if !applies || node.is_constant || !old[node.inputs[1]].is_constant {
        return Ok(None);
    }
    let operands = pass.inputs(value)?;
    // The reciprocal of a subnormal number is infinite.
    if !all_sizes(&mut pass.builder, operands[1], |size| size == 0.0 || (1e-37..1e37).contains(&size))? {
        return Ok(None);
    }
    let one = pass.builder.scalar(node.dtype, 1.0);
    let reciprocal = pass.builder.map(ScalarOp::Div, &[one, operands[1]])?;
    pass.builder.map(ScalarOp::Mul, &[operands[0], reciprocal]).map(Some)
}

/// Multiplies once where a value is multiplied by two constants in turn, as by GELU's half or a smoothing
/// vector and then by the inverse of an 8-bit scale.
pub fn merge_factors(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    let (old, node) = (pass.old, &pass.old[value]);
    let scales = |node: &Node| {
        node.op == Op::Map(ScalarOp::Mul)
            && node.dtype == DType::F32
            && !node.is_constant
            && old[node.inputs[1]].is_constant
    };
    if !pass.options.is_narrow()
        || !scales(node)
        || !scales(&old[node.inputs[0]])
        || pass.only_user(node.inputs[0]).is_none()
        || pass.precisions().positions.needs_fp32(value)
    {
        return Ok(None);
    }
    let operands = pass.inputs(value)?;
    let ((op, inner), builder) = (pass.parts(operands[0]), &mut pass.builder);
    if op != Op::Map(ScalarOp::Mul) || !builder.graph()[inner[1]].is_constant {
        return Ok(None);
    }
    // Two vectors might span a whole matrix. A mask's lowest float would become infinite, and NaN times zero.
    let is_moderate = |size: f64| size == 0.0 || (1e-15..1e15).contains(&size);
    if [inner[1], operands[1]].iter().all(|&factor| builder.graph().uniform_value(factor).is_none())
        || !all_sizes(builder, inner[1], is_moderate)?
        || !all_sizes(builder, operands[1], is_moderate)?
    {
        return Ok(None);
    }
    pass.stand_for(&[node.inputs[0], value]);
    let factor = pass.builder.map(ScalarOp::Mul, &[inner[1], operands[1]])?;
    pass.builder.map(ScalarOp::Mul, &[inner[0], factor]).map(Some)
}

/// Whether every magnitude in a constant is known to pass `test`.
fn all_sizes(builder: &mut Builder, constant: Value, test: impl Fn(f64) -> bool) -> Result<bool> {
    let node = &builder.graph()[constant];
    let source = if let Op::View { fill: None, .. } = node.op { node.inputs[0] } else { constant };
    if builder.graph()[source].elements() > MAX_SEARCHED {
        return Ok(false);
    }
    Ok(builder
        .evaluate(source)?
        .is_some_and(|tensor| tensor.scalars().all(|number| test(number.to_f64().abs()))))
}

/// Gathers from a narrow input and widens what was picked, so that no wide copy of the whole is stored.
pub fn widen_after_gather(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    let (old, node) = (pass.old, &pass.old[value]);
    let Op::Gather { coordinates, sizes } = &node.op else { return Ok(None) };
    let table = &old[node.inputs[0]];
    let is_widened = table.op == Op::Map(ScalarOp::Cast)
        && matches!(old[table.inputs[0]].op, Op::Input(_))
        && old[table.inputs[0]].dtype.size() < table.dtype.size();
    if !is_widened {
        return Ok(None);
    }
    let (narrow, inputs) = (pass.copy(table.inputs[0])?, pass.inputs(value)?);
    let subscripts: Vec<_> = inputs[1..].iter().copied().zip(sizes.iter().copied()).collect();
    pass.stand_for(&[node.inputs[0], value]);
    let picked = pass.builder.gather(narrow, &node.shape, coordinates.clone(), &subscripts)?;
    pass.builder.cast(picked, node.dtype).map(Some)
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
    if is_concat && !widens { map_parts(pass, value, joined, MAX_PART_DEPTH).map(Some) } else { Ok(None) }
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
