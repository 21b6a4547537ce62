//! Moves scales from the operands of a GEMM to its result.
//!
//! A GEMM of two dequantized tensors thereby becomes an 8-bit one, and the scale of attention's
//! queries and keys becomes part of its score.

use super::Pass;
use super::attention::MAX_SCORE_NODES;
use crate::Precision;
use anyhow::Result;
use std::ops::RangeInclusive;
use truexec_ir::{Index, Op, ReduceOp, ScalarOp, Value};
use truexec_tensor::DType;

/// One over the root of a head's 1 to 256 channels, with room for rounding. The queries and keys are then
/// stored as they are in a model that scales its scores.
const ATTENTION_SCALES: RangeInclusive<f64> = 0.06..=1.0;
/// What an operand with the exponent of an `F32` never needs in order to stay in range.
const MODERATE_SCALES: RangeInclusive<f64> = 1e-3..=1e3;
/// A longer sum of 8-bit integers may overflow its 32-bit accumulator.
const MAX_INT8_K: u64 = (1 << 17) - 1;

pub fn hoist(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    let node = &pass.old[value];
    if !matches!(node.op, Op::MatMul | Op::Conv { .. }) || !node.dtype.is_float() || node.is_constant {
        return Ok(None);
    }
    let operands = pass.inputs(value)?;
    if pass.options.pin(node).is_none()
        && let Some(result) = eight_bit(pass, value, &operands)?
    {
        return Ok(Some(result));
    }
    let has_weights = operands.iter().any(|&operand| pass.builder.graph()[operand].is_constant);
    let movable = match pass.precisions().gemm(value) {
        _ if node.op != Op::MatMul || has_weights => return Ok(None),
        // Any other scale may be what keeps an operand within FP16's range.
        Some(Precision::Fp16) if leads_to_softmax(pass, value) => ATTENTION_SCALES,
        Some(Precision::Fp16) => return Ok(None),
        _ => MODERATE_SCALES,
    };
    without_uniform_scales(pass, &operands, &movable)
}

/// Whether elementwise steps lead from `matmul` to the row max with which a softmax starts.
fn leads_to_softmax(pass: &Pass, matmul: Value) -> bool {
    let users = |value: Value| pass.users[value.0].iter().copied();
    let next =
        |&value: &Value| users(value).find(|&user| matches!(pass.old[user].op, Op::Map(_) | Op::View { .. }));
    let mut readers = std::iter::successors(Some(matmul), next).take(MAX_SCORE_NODES).flat_map(users);
    readers.any(|user| pass.old[user].op == Op::Reduce(ReduceOp::Max))
}

/// The one axis of an operand along which its scale may vary, and what that becomes in the result.
struct ScaleAxis {
    free: usize,
    target: usize,
}

fn eight_bit(pass: &mut Pass, value: Value, operands: &[Value]) -> Result<Option<Value>> {
    let node = &pass.old[value];
    let (Some(a), Some(b)) = (dequantized(pass, operands[0])?, dequantized(pass, operands[1])?) else {
        return Ok(None);
    };
    let types = [a.data, b.data].map(|data| pass.builder.dtype(data));
    let k = pass.old.flops(value) / 2 / node.elements() as u64;
    let is_wanted = (types[0] != DType::I8 || k <= MAX_INT8_K)
        && matches!(
            (types, pass.options.precision),
            ([DType::I8, DType::I8], None | Some(Precision::Int8))
                | ([DType::F8E4M3, DType::F8E4M3], None | Some(Precision::Fp8))
        );
    let last = node.shape.len() - 1;
    let axes = match node.op {
        Op::MatMul => [
            ScaleAxis { free: last - 1, target: last - 1 },
            ScaleAxis { free: pass.builder.shape(b.data).len() - 2, target: last },
        ],
        _ => [ScaleAxis { free: 0, target: 0 }, ScaleAxis { free: 0, target: 1 }],
    };
    let mut scales = Vec::new();
    for (scale, ScaleAxis { free, target }) in [a.scale, b.scale].into_iter().zip(axes) {
        let rank = pass.builder.shape(scale).len();
        if !is_wanted || (0..rank).any(|axis| axis != free && pass.builder.varies_along(scale, axis)) {
            return Ok(None);
        }
        let mut coordinates = vec![Index::default(); rank];
        coordinates[free] = Index::var(target, node.shape[target]);
        let spread = pass.builder.view(scale, &node.shape, coordinates)?;
        scales.push(pass.builder.cast(spread, DType::F32)?);
    }
    let gemm = match &node.op {
        Op::Conv { groups, window } => pass.builder.conv(a.data, b.data, *groups, window)?,
        _ => pass.builder.matmul_transposed(a.data, b.data)?,
    };
    let accumulator = pass.builder.cast(gemm, DType::F32)?;
    let scale = pass.builder.map(ScalarOp::Mul, &scales)?;
    let scaled = pass.builder.map(ScalarOp::Mul, &[accumulator, scale])?;
    pass.builder.cast(scaled, node.dtype).map(Some)
}

/// A tensor that is `data`, cast to a float, times `scale`.
struct Dequantized {
    data: Value,
    scale: Value,
}

fn dequantized(pass: &mut Pass, value: Value) -> Result<Option<Dequantized>> {
    // Exports of 16-bit models may dequantize to FP32, and cast that back.
    let value = match operands_of(pass, value, ScalarOp::Cast)?.as_deref() {
        Some(&[wide]) if pass.builder.dtype(wide) == DType::F32 && pass.builder.dtype(value).size() == 2 => {
            wide
        }
        _ => value,
    };
    let (widened, scale) = match operands_of(pass, value, ScalarOp::Mul)? {
        Some(factors) => (factors[0], factors[1]),
        None => {
            let (dtype, shape) = (pass.builder.dtype(value), pass.builder.shape(value).to_vec());
            (value, pass.builder.full(dtype, &shape, 1.0)?)
        }
    };
    Ok(operands_of(pass, widened, ScalarOp::Cast)?.map(|data| Dequantized { data: data[0], scale }))
}

fn without_uniform_scales(
    pass: &mut Pass,
    operands: &[Value],
    movable: &RangeInclusive<f64>,
) -> Result<Option<Value>> {
    let (mut plain, mut scale) = (operands.to_vec(), 1.0);
    for operand in &mut plain {
        if let Some(factors) = operands_of(pass, *operand, ScalarOp::Mul)?
            && let Some(factor) = pass.builder.graph().uniform_value(factors[1])
            && movable.contains(&factor.to_f64().abs())
            // A dequantized operand would be left as integers, too large for a narrow GEMM.
            && operands_of(pass, factors[0], ScalarOp::Cast)?.is_none()
        {
            (*operand, scale) = (factors[0], scale * factor.to_f64());
        }
    }
    if plain == operands || !movable.contains(&scale.abs()) {
        return Ok(None);
    }
    let gemm = pass.builder.matmul_transposed(plain[0], plain[1])?;
    pass.builder.map_scalar(ScalarOp::Mul, gemm, scale).map(Some)
}

/// The operands of `op`, in the shape of `value`, if that is `op`'s result or a view of it.
fn operands_of(pass: &mut Pass, value: Value, op: ScalarOp) -> Result<Option<Vec<Value>>> {
    let (outer, inputs) = pass.parts(value);
    let Op::View { coordinates, fill: None } = outer else {
        return Ok((outer == Op::Map(op)).then_some(inputs));
    };
    let ((inner, operands), shape) = (pass.parts(inputs[0]), pass.builder.shape(value).to_vec());
    let view = |operand| pass.builder.view(operand, &shape, coordinates.clone());
    (inner == Op::Map(op)).then(|| operands.into_iter().map(view).collect()).transpose()
}
