//! The fused operators that ONNX Runtime's optimizer writes. They are taken apart, and fused again by the planner.

use super::activation::{gelu, tanh_gelu};
use super::convolution::{conv, convolve, with_bias};
use super::matrix::{gemm, scaled};
use super::normalization::{affine, inverse_root_mean_square, standardize};
use super::{Operator, many, one, wide};
use crate::call::Call;
use crate::expr::Expr;
use anyhow::{Result, ensure};
use itertools::Itertools;
use truexec_ir::ReduceOp;
use truexec_tensor::DType;

pub const OPERATORS: &[Operator] = &[
    wide("com.microsoft.BiasGelu", |op| Ok(gelu(op.input(0)? + op.input(1)?))),
    many("com.microsoft.EmbedLayerNormalization", |op| {
        embed_layer_norm(op, op.optional(8)?, |k| op.input(k))
    }),
    wide("com.microsoft.FastGelu", |op| Ok(tanh_gelu(op.input(0)?.plus(op.optional(1)?)))),
    one("com.microsoft.FusedConv", |op| activated(op, conv(op)?.plus(op.optional(3)?))),
    one("com.microsoft.FusedGemm", |op| activated(op, gemm(op)?)),
    one("com.microsoft.FusedMatMul", fused_matmul),
    one("com.microsoft.FusedMatMulActivation", |op| activated(op, fused_matmul(op)?)),
    wide("com.microsoft.Gelu", |op| Ok(gelu(op.input(0)?))),
    one("com.microsoft.GemmFastGelu", matmul_gelu),
    one("com.microsoft.NhwcFusedConv", channels_last_conv),
    wide("com.microsoft.QuickGelu", |op| {
        Ok(op.input(0)? * (op.input(0)? * op.float("alpha").unwrap_or(1.702)).sigmoid())
    }),
    many("com.microsoft.SkipLayerNormalization", skip_layer_norm),
    many("com.microsoft.SkipSimplifiedLayerNormalization", skip_rms_norm),
    one("com.microsoft.TransposeMatMul", fused_matmul),
    one("MemcpyFromHost", |op| op.input(0)),
    one("MemcpyToHost", |op| op.input(0)),
];

/// An activation that can be fused into a convolution or a GEMM.
struct Activation {
    name: &'static str,
    operator: &'static str,
    /// The operator's attributes, in the order of `activation_params`.
    parameters: &'static [&'static str],
}

const fn standard(name: &'static str, parameters: &'static [&'static str]) -> Activation {
    Activation { name, operator: name, parameters }
}

const ACTIVATIONS: &[Activation] = &[
    standard("Identity", &[]),
    standard("Celu", &["alpha"]),
    standard("Clip", &["min", "max"]),
    standard("Elu", &["alpha"]),
    standard("Erf", &[]),
    standard("Gelu", &[]),
    standard("HardSigmoid", &["alpha", "beta"]),
    standard("HardSwish", &[]),
    standard("LeakyRelu", &["alpha"]),
    standard("Mish", &[]),
    standard("ParametricSoftplus", &["alpha", "beta"]),
    standard("Relu", &[]),
    standard("ScaledTanh", &["alpha", "beta"]),
    standard("Selu", &["alpha", "gamma"]),
    standard("Sigmoid", &[]),
    standard("Softmax", &[]),
    standard("Softplus", &[]),
    standard("Softsign", &[]),
    standard("Swish", &["alpha"]),
    standard("Tanh", &[]),
    standard("ThresholdedRelu", &["alpha"]),
    Activation { name: "FastGelu", operator: "com.microsoft.FastGelu", parameters: &[] },
    Activation { name: "QuickGelu", operator: "com.microsoft.QuickGelu", parameters: &["alpha"] },
    Activation { name: "Silu", operator: "Swish", parameters: &[] },
];

/// A convolution lists its activation's parameters, and a GEMM names each.
fn activated<'a>(op: Call<'a>, x: Expr<'a>) -> Result<Expr<'a>> {
    let chosen = op.choice("activation", &ACTIVATIONS.iter().map(|known| known.name).collect_vec())?;
    let activation = ACTIVATIONS.iter().find(|known| known.name == chosen).expect("it was chosen from these");
    let listed = op.floats("activation_params").unwrap_or_default();
    ensure!(
        listed.len() <= activation.parameters.len(),
        "{chosen} takes {} activation_params, but there are {}",
        activation.parameters.len(),
        listed.len()
    );
    let mut node = op.delegate(activation.operator);
    for (name, value) in activation.parameters.iter().zip(listed) {
        node = node.with(name, value as f32);
    }
    for own in ["activation_alpha", "activation_beta", "activation_gamma", "activation_axis"] {
        let name = own.trim_start_matches("activation_");
        if activation.parameters.contains(&name) || (chosen, name) == ("Softmax", "axis") {
            node = node.passing(own, name);
        } else {
            // ONNX Runtime has no use for a parameter that the activation lacks.
            op.ignore(&[own]);
        }
    }
    node.apply([x])
}

fn channels_last_conv(op: Call) -> Result<Expr> {
    let x = op.input(0)?;
    let last = x.sizes_of_at_least(3)?.len() - 1;
    let sums = with_bias(convolve(op, x.move_axis(last, 1)?, op.input(1)?)?, op.optional(2)?)?;
    activated(op, sums.move_axis(1, last)?.plus(op.optional(3)?))
}

fn fused_matmul(op: Call) -> Result<Expr> {
    let operand = |position, transposes_batch, transposes| {
        let x = op.input(position)?;
        let rows = x.rank().saturating_sub(2);
        let x = if op.flag(transposes_batch, false) { x.move_axis(0, rows)? } else { x };
        if op.flag(transposes, false) && x.rank() > 1 { x.move_axis(rows, rows + 1) } else { Ok(x) }
    };
    let product = operand(0, "transBatchA", "transA")?.matmul(operand(1, "transBatchB", "transB")?)?;
    Ok(scaled(product, op.float("alpha").unwrap_or(1.0)))
}

fn matmul_gelu(op: Call) -> Result<Expr> {
    let sum = op.input(0)?.matmul(op.input(1)?)?.plus(op.optional(2)?);
    Ok(tanh_gelu(sum.widened()).cast(sum.dtype()))
}

fn epsilon(op: Call) -> f64 {
    op.float("epsilon").unwrap_or(1e-12)
}

fn last_axis(x: Expr) -> Result<[usize; 1]> {
    Ok([x.sizes_of_at_least(1)?.len() - 1])
}

fn skip_layer_norm(op: Call) -> Result<Vec<Expr>> {
    let sum = (op.input(0)? + op.input(1)?).plus(op.optional(4)?);
    let norm = standardize(sum, &last_axis(sum)?, epsilon(op))?;
    Ok(vec![
        affine(norm.values, op.input(2)?, op.optional(3)?)?.cast(sum.dtype()),
        norm.mean,
        norm.inverse_deviation,
        sum,
    ])
}

fn skip_rms_norm(op: Call) -> Result<Vec<Expr>> {
    let sum = (op.input(0)? + op.input(1)?).plus(op.optional(3)?);
    let factor = inverse_root_mean_square(sum.widened(), &last_axis(sum)?, epsilon(op))?;
    Ok(vec![affine(sum.widened() * factor, op.input(2)?, None)?.cast(sum.dtype()), factor * 0.0, factor, sum])
}

/// The tables of words, positions and segments, the scale and the bias are inputs 2 to 6, which `weight` reads.
pub fn embed_layer_norm<'a>(
    op: Call<'a>,
    positions: Option<Expr<'a>>,
    weight: impl Fn(usize) -> Result<Expr<'a>>,
) -> Result<Vec<Expr<'a>>> {
    // It says only whether the second output is used.
    op.ignore(&["mask_index_type"]);
    let ids = op.input(0)?;
    let [batch, length] = ids.sizes_of()?;
    let positions =
        positions.map_or_else(|| weight(3)?.slice(0, 0, length), |given| weight(3)?.take(0, given))?;
    let segments = op.optional(1)?.map(|ids| weight(4)?.take(0, ids)).transpose()?;
    let sum = (weight(2)?.take(0, ids)? + positions).plus(segments);
    let result = affine(standardize(sum, &[2], epsilon(op))?.values, weight(5)?, Some(weight(6)?))?;
    let mask = op
        .optional(7)?
        .map_or(op.full(DType::I32, &[batch, 1.into()], 0)?, |mask| mask.equals(1.0).cast(DType::I32));
    Ok(vec![result.cast(sum.dtype()), mask.reduce_away(ReduceOp::Sum, &[1])?, sum])
}
