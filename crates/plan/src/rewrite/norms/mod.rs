//! Moves a norm behind the matmul that follows it, so that its kernel writes only each row's statistics.
//!
//! `((x - mean) * factor * gain + shift) W` is `(x V) * factor + shift W`, where `V` is `gain W` less its
//! mean along the summed axis. Whatever else reads the norm computes it from `x` and the statistics.
//!
//! Only FP16 is folded. BF16 has no bits to spare for rounding the weights twice, and the search for overflows
//! relies on its plans to show which tensors a matmul reads.

mod pattern;

use super::{Pass, has_weights};
use crate::precision::{gemm_precision, storage_types};
use crate::sites::Sites;
use crate::{Options, Precision};
use anyhow::Result;
use itertools::Itertools;
use pattern::{Centering, Norm, with_vector};
use std::cell::OnceCell;
use truexec_ir::{Builder, Op, ReduceOp, ScalarOp, Value};
use truexec_tensor::DType;

/// Less than what neighbours in FP16 differ by, as a share of their size.
const FINEST_STEP: f64 = 1e-4;

pub struct Folder<'a> {
    options: &'a Options,
    /// Where the graph's nodes would be computed, and in what type stored, without any folding.
    unfolded: OnceCell<(Sites, Vec<DType>)>,
}

impl<'a> Folder<'a> {
    pub fn new(options: &'a Options) -> Self {
        Self { options, unfolded: OnceCell::new() }
    }

    pub fn fold(&self, pass: &mut Pass, value: Value) -> Result<Option<Value>> {
        let (old, node) = (pass.old, &pass.old[value]);
        let Some(norm) = self.foldable(pass, value) else { return Ok(None) };
        let biased =
            pass.only_user(value).and_then(|user| Some((user, with_vector(old, user, ScalarOp::Add)?.1)));
        let [gain, shift, bias] = [norm.gain, norm.shift, biased.map(|(_, bias)| bias)].map(|vector| {
            vector
                .map(|vector| pass.first_row(vector).and_then(|row| pass.builder.cast(row, DType::F32)))
                .transpose()
        });
        let (gain, shift, bias) = (gain?, shift?, bias?);
        // The gain's size goes to the rows' factor, so that the weights stay in FP16's range.
        let size = gain.map_or(Ok(1.0), |gain| greatest_size(&mut pass.builder, gain))?;
        let gain = gain.map(|gain| pass.builder.map_scalar(ScalarOp::Div, gain, size)).transpose()?;
        let parts: Vec<_> =
            weight_parts(pass, value).into_iter().map(|part| pass.copy(part)).try_collect()?;
        let (x, factor) = (pass.copy(norm.x)?, row_factor(pass, &norm, size)?);

        pass.stand_for(&[value]);
        let (builder, mut weights, mut offsets) = (&mut pass.builder, Vec::new(), Vec::new());
        for part in parts {
            // Starting from rounded weights lets an engine file hold them so.
            let rounded = builder.cast(part, DType::F16)?;
            let wide = builder.cast(rounded, DType::F32)?;
            let folded = fold_into(builder, wide, gain, norm.centering.is_some())?;
            weights.push(builder.cast(folded, node.dtype)?);
            offsets.extend(shift.map(|shift| dot(builder, wide, shift)).transpose()?);
        }
        let (weights, x) = (builder.concat(&weights, 0)?, builder.reshape(x, &old[node.inputs[0]].shape)?);
        let product = builder.matmul_transposed(x, weights)?;
        // The bias joins the offsets, so that the epilogue is no longer than it was.
        let offset = match (shift.map(|_| builder.concat(&offsets, 0)).transpose()?, bias) {
            (Some(offset), Some(bias)) => builder.map(ScalarOp::Add, &[offset, bias])?,
            (offset, bias) => offset.or(bias).unwrap_or_else(|| builder.scalar(DType::F32, 0.0)),
        };

        pass.stand_for(&[value, norm.end].into_iter().chain(biased.map(|(user, _)| user)).collect_vec());
        let builder = &mut pass.builder;
        let factor = builder.reshape(factor, &[&node.shape[..node.shape.len() - 1], &[1]].concat())?;
        let sums = builder.cast(product, DType::F32)?;
        let scaled = builder.map(ScalarOp::Mul, &[sums, factor])?;
        let result = builder.map(ScalarOp::Add, &[scaled, offset])?;
        let result = builder.cast(result, node.dtype)?;
        if let Some((user, _)) = biased {
            pass.copies[user.0] = Some(result);
        }
        Ok(Some(result))
    }

    /// The norm before an FP16 matmul, if the rows are stored in that type anyway, and their statistics wide.
    fn foldable(&self, pass: &Pass, value: Value) -> Option<Norm> {
        let (old, node) = (pass.old, &pass.old[value]);
        (has_weights(old, value) && gemm_precision(old, value, self.options)? == Precision::Fp16)
            .then_some(())?;
        let norm = Norm::ending_at(old, node.inputs[0])?;
        let (sites, storage) =
            self.unfolded.get_or_init(|| (Sites::find(old), storage_types(old, self.options)));
        let (producer, own) = (sites.get(norm.x)?.anchor, sites.get(norm.factor.1)?.anchor);
        // Weights that serve elsewhere too, such as an embedding's, would be held twice.
        let sources = |part: Value| std::iter::successors(Some(part), |&at| old[at].inputs.first().copied());
        let is_foldable = producer < own
            && matches!(old[own].op, Op::Reduce(_))
            && old[norm.x].dtype == node.dtype
            && [storage[norm.x.0], storage[norm.factor.1.0]] == [DType::F16, DType::F32]
            && self.options.pin(&old[norm.end]).is_none()
            && weight_parts(pass, value).into_iter().flat_map(sources).all(|at| pass.only_user(at).is_some());
        is_foldable.then_some(norm)
    }
}

/// The weights of a matmul, or of each sibling that was merged into it.
fn weight_parts(pass: &Pass, matmul: Value) -> Vec<Value> {
    let weights = pass.old[matmul].inputs[1];
    if pass.old[weights].op == Op::Concat(0) { pass.old[weights].inputs.clone() } else { vec![weights] }
}

/// The greatest magnitude in a constant, or one if nothing can be divided by that.
fn greatest_size(builder: &mut Builder, constant: Value) -> Result<f64> {
    let tensor = builder.evaluate(constant)?;
    let sizes = tensor.iter().flat_map(|tensor| tensor.scalars()).map(|number| number.to_f64().abs() as f32);
    Ok(sizes.reduce(f32::max).filter(|size| size.is_normal()).map_or(1.0, f64::from))
}

/// What each row's sums are multiplied by, if the weights lack a factor of `size`.
fn row_factor(pass: &mut Pass, norm: &Norm, size: f64) -> Result<Value> {
    let (op, given) = norm.factor;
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
    let step = builder.map_scalar(ScalarOp::Mul, mean, FINEST_STEP)?;
    let least = builder.map(ScalarOp::Mul, &[step, step])?;
    let sizes = [builder.reshape(spread, shape)?, builder.reshape(least, shape)?];
    let (is_flat, zero) = (builder.map(ScalarOp::Less, &sizes)?, builder.scalar(DType::F32, 0.0));
    builder.map(ScalarOp::Select, &[is_flat, zero, factor])
}

/// `weights` times the gain, and so centered that a row's mean drops out of the product.
fn fold_into(builder: &mut Builder, weights: Value, gain: Option<Value>, centers: bool) -> Result<Value> {
    let scaled = gain.map_or(Ok(weights), |gain| builder.map(ScalarOp::Mul, &[weights, gain]))?;
    if !centers {
        return Ok(scaled);
    }
    let total = builder.reduce(ReduceOp::Sum, scaled, &[1], true)?;
    let mean = builder.map_scalar(ScalarOp::Div, total, builder.shape(weights)[1] as f64)?;
    builder.map(ScalarOp::Sub, &[scaled, mean])
}

fn dot(builder: &mut Builder, matrix: Value, vector: Value) -> Result<Value> {
    let terms = builder.map(ScalarOp::Mul, &[matrix, vector])?;
    builder.reduce(ReduceOp::Sum, terms, &[1], false)
}
