//! Moves a norm behind the matmul that follows it, so that its kernel writes only each row's statistics.
//!
//! `((x - mean) * factor * gamma + beta) W` is `(x V) * factor + beta W`, where `V` is `gamma W` less its
//! mean along the summed axis. Whatever else reads the norm computes it from `x` and the statistics.
//!
//! Only FP16 is folded. BF16 has no bits to spare for rounding the weights twice, and the search for overflows
//! relies on its plans to show which tensors a matmul reads.

mod pattern;

use super::{Pass, has_weights};
use crate::Precision;
use crate::sites::Sites;
use crate::storage::Storage;
use anyhow::Result;
use itertools::Itertools;
use pattern::{Centering, Norm, with_vector};
use std::cell::OnceCell;
use truexec_ir::{Builder, Op, ReduceOp, ScalarOp, Value};
use truexec_tensor::DType;

/// Less than what neighbours in FP16 differ by, as a share of their size.
const MIN_STEP: f64 = 1e-4;

#[derive(Default)]
pub struct Folder {
    unfolded: OnceCell<Unfolded>,
}

/// Where the graph's nodes would be computed, and in what type stored, without any folding.
struct Unfolded {
    sites: Sites,
    storage: Storage,
}

impl Folder {
    pub fn fold(&self, pass: &mut Pass, value: Value) -> Result<Option<Value>> {
        let (old, node) = (pass.old, &pass.old[value]);
        let may_fold = has_weights(old, value) && !pass.keeps_weights(value);
        let Some(norm) = may_fold.then(|| Norm::ending_at(old, node.inputs[0])).flatten() else {
            return Ok(None);
        };
        let unfolded = self.unfolded.get_or_init(|| Unfolded {
            sites: Sites::find(old),
            storage: Storage::choose(pass.precisions()),
        });
        // Any other factor of a row, such as a mask or a gate, is not a statistic.
        let statistics = unfolded.sites.get(norm.factor).map(|site| site.anchor);
        let Some(statistics) = statistics.filter(|&anchor| matches!(old[anchor].op, Op::Reduce(_))) else {
            return Ok(None);
        };
        if let Some(reason) = unfolded.obstacle(pass, &norm, statistics, value) {
            pass.near_miss("a norm is not folded", norm.end, reason);
            return Ok(None);
        }
        let biased =
            pass.only_user(value).and_then(|user| Some((user, with_vector(old, user, ScalarOp::Add)?.1)));
        let [gamma, beta, bias] = [norm.gamma, norm.beta, biased.map(|(_, bias)| bias)].map(|vector| {
            let row =
                vector.map(|vector| pass.vector_along(vector, old[vector].shape.len() - 1)).transpose()?;
            row.map(|row| pass.builder.cast(row, DType::F32)).transpose()
        });
        let (gamma, beta, bias) = (gamma?, beta?, bias?);
        // Gamma's size goes to the rows' factor, so that the weights stay in FP16's range.
        let size = gamma.map_or(Ok(1.0), |gamma| max_magnitude(&mut pass.builder, gamma))?;
        let gamma = gamma.map(|gamma| pass.builder.map_scalar(ScalarOp::Div, gamma, size)).transpose()?;
        let parts: Vec<_> =
            weight_parts(pass, value).into_iter().map(|part| pass.copy(part)).try_collect()?;
        let (x, factor) = (pass.copy(norm.x)?, row_factor(pass, &norm, size)?);

        pass.stand_for(&[value]);
        let (builder, mut weights, mut offsets) = (&mut pass.builder, Vec::new(), Vec::new());
        for part in parts {
            // Starting from rounded weights lets an engine file hold them so.
            let rounded = builder.cast(part, DType::F16)?;
            let wide = builder.cast(rounded, DType::F32)?;
            let folded = fold_into(builder, wide, gamma, norm.centering.is_some())?;
            weights.push(builder.cast(folded, node.dtype)?);
            offsets.extend(beta.map(|beta| dot(builder, wide, beta)).transpose()?);
        }
        let (weights, x) = (builder.concat(&weights, 0)?, builder.reshape(x, &old[node.inputs[0]].shape)?);
        let gemm = builder.matmul_transposed(x, weights)?;
        // The bias joins the offsets, so that the epilogue is no longer than it was.
        let offset = match (beta.map(|_| builder.concat(&offsets, 0)).transpose()?, bias) {
            (Some(offset), Some(bias)) => builder.map(ScalarOp::Add, &[offset, bias])?,
            (offset, bias) => offset.or(bias).unwrap_or_else(|| builder.scalar(DType::F32, 0.0)),
        };

        pass.stand_for(&[value, norm.end].into_iter().chain(biased.map(|(user, _)| user)).collect_vec());
        let builder = &mut pass.builder;
        let factor = builder.reshape(factor, &[&node.shape[..node.shape.len() - 1], &[1]].concat())?;
        let accumulator = builder.cast(gemm, DType::F32)?;
        let scaled = builder.map(ScalarOp::Mul, &[accumulator, factor])?;
        let result = builder.map(ScalarOp::Add, &[scaled, offset])?;
        let result = builder.cast(result, node.dtype)?;
        if let Some((user, _)) = biased {
            pass.copies[user.0] = Some(result);
        }
        Ok(Some(result))
    }
}

impl Unfolded {
    /// Why `norm`, whose kernel `statistics` anchors, cannot be folded into `matmul`. The rows must be stored in
    /// FP16 anyway, and their statistics in FP32.
    fn obstacle(&self, pass: &Pass, norm: &Norm, statistics: Value, matmul: Value) -> Option<String> {
        let (old, stored) = (pass.old, &self.storage.types);
        // The rest of what a slice is taken from is not held twice.
        let source = |&at: &Value| {
            old[at].inputs.first().copied().filter(|&input| old[input].elements() <= old[at].elements())
        };
        let sources = |part: Value| std::iter::successors(Some(part), source);
        let precision = pass.precisions().gemm(matmul);
        Some(if precision != Some(Precision::Fp16) {
            let precision = precision.map_or(old[matmul].dtype.name(), Precision::name);
            format!("{} runs in {precision}, and only fp16 weights take a norm", pass.name(matmul))
        } else if pass.options.pin(&old[norm.end]).is_some() {
            "it is pinned".into()
        } else if self.sites.get(norm.x).is_none_or(|site| site.anchor >= statistics) {
            format!("no earlier kernel stores its input, from {}", pass.name(norm.x))
        } else if old[norm.x].dtype != old[matmul].dtype {
            format!(
                "its input is {}, and {} takes {}",
                old[norm.x].dtype,
                pass.name(matmul),
                old[matmul].dtype
            )
        } else if stored[norm.x.0] != DType::F16 {
            format!("its input, from {}, is stored in {}", pass.name(norm.x), stored[norm.x.0])
        } else if stored[norm.factor.0] != DType::F32 {
            format!("its rows have only {} channels", old[norm.x].shape[old[norm.x].shape.len() - 1])
        } else if weight_parts(pass, matmul)
            .into_iter()
            .flat_map(sources)
            .any(|at| pass.only_user(at).is_none())
        {
            format!("the weights of {} serve elsewhere too, and would be held twice", pass.name(matmul))
        } else {
            return None;
        })
    }
}

/// The weights of a matmul, or of each sibling that was merged into it.
fn weight_parts(pass: &Pass, matmul: Value) -> Vec<Value> {
    let weights = pass.old[matmul].inputs[1];
    if pass.old[weights].op == Op::Concat(0) { pass.old[weights].inputs.clone() } else { vec![weights] }
}

/// The max magnitude in a constant, or one if nothing can be divided by that.
fn max_magnitude(builder: &mut Builder, constant: Value) -> Result<f64> {
    let tensor = builder.evaluate(constant)?;
    let sizes = tensor.iter().flat_map(|tensor| tensor.scalars()).map(|number| number.to_f64().abs() as f32);
    Ok(sizes.reduce(f32::max).filter(|size| size.is_normal()).map_or(1.0, f64::from))
}

/// What each row's accumulators are multiplied by, if the weights lack a factor of `size`.
fn row_factor(pass: &mut Pass, norm: &Norm, size: f64) -> Result<Value> {
    let (op, given) = (norm.factor_op, norm.factor);
    let wide = |pass: &mut Pass, part| pass.copy(part).and_then(|copy| pass.builder.cast(copy, DType::F32));
    pass.stand_for(&[given]);
    let operands = [pass.builder.scalar(DType::F32, size), wide(pass, given)?];
    let factor = pass.builder.map(op, &operands)?;
    let Some(Centering { mean, deviations }) = norm.centering else { return Ok(factor) };

    // Rounded weights leave a trace of the mean. In a row of equal values a huge factor would blow it up.
    let (mean, deviations) = (wide(pass, mean)?, wide(pass, deviations)?);
    let (shape, builder) = (&pass.old[given].shape, &mut pass.builder);
    let squares = builder.map(ScalarOp::Mul, &[deviations, deviations])?;
    let spread = builder.reduce(ReduceOp::Sum, squares, &[builder.shape(squares).len() - 1], false)?;
    let step = builder.map_scalar(ScalarOp::Mul, mean, MIN_STEP)?;
    let min_spread = builder.map(ScalarOp::Mul, &[step, step])?;
    let sizes = [builder.reshape(spread, shape)?, builder.reshape(min_spread, shape)?];
    let (is_flat, zero) = (builder.map(ScalarOp::Less, &sizes)?, builder.scalar(DType::F32, 0.0));
    builder.map(ScalarOp::Select, &[is_flat, zero, factor])
}

/// `weights` times gamma, and so centered that a row's mean drops out of the GEMM.
fn fold_into(builder: &mut Builder, weights: Value, gamma: Option<Value>, centers: bool) -> Result<Value> {
    let scaled = gamma.map_or(Ok(weights), |gamma| builder.map(ScalarOp::Mul, &[weights, gamma]))?;
    if !centers {
        return Ok(scaled);
    }
    let sum = builder.reduce(ReduceOp::Sum, scaled, &[1], true)?;
    let mean = builder.map_scalar(ScalarOp::Div, sum, builder.shape(weights)[1] as f64)?;
    builder.map(ScalarOp::Sub, &[scaled, mean])
}

fn dot(builder: &mut Builder, matrix: Value, vector: Value) -> Result<Value> {
    let terms = builder.map(ScalarOp::Mul, &[matrix, vector])?;
    builder.reduce(ReduceOp::Sum, terms, &[1], false)
}
