//! Moves a norm behind the matmul that follows it, so that its kernel writes only each row's statistics.
//!
//! `((x - mean) * factor * gain + shift) W` is `(x V) * factor + shift W`, where `V` is `gain W` less its
//! mean along the summed axis. Whatever else reads the norm computes it from `x` and the statistics.

use super::Pass;
use crate::precision::{LONGEST_WINDOW, product_precision, storage_types};
use crate::sites::Sites;
use crate::{Options, Precision};
use anyhow::Result;
use itertools::Itertools;
use std::ops::RangeInclusive;
use truexec_ir::{Builder, Graph, Index, Op, ReduceOp, ScalarOp, Value};
use truexec_tensor::DType;

/// A greatest gain beyond this might take the weights out of FP16's range.
const MODERATE_GAINS: RangeInclusive<f64> = 0.03..=64.0;

/// How a graph would be planned without the folding.
pub struct Folder<'a> {
    graph: &'a Graph,
    options: &'a Options,
    sites: Sites,
    storage: Vec<DType>,
}

/// The parts of a layer norm or an RMS norm over the last axis.
struct Norm {
    x: Value,
    is_centered: bool,
    /// One number for each row, and whether the row is multiplied or divided by it.
    factor: (ScalarOp, Value),
    gain: Option<Value>,
    shift: Option<Value>,
    /// The norm's result.
    end: Value,
}

impl<'a> Folder<'a> {
    pub fn new(graph: &'a Graph, options: &'a Options) -> Self {
        Self { graph, options, sites: Sites::find(graph), storage: storage_types(graph, options) }
    }

    pub fn fold(&self, pass: &mut Pass, value: Value) -> Result<Option<Value>> {
        let (graph, node) = (self.graph, &self.graph[value]);
        let Some((norm, operand_type)) = self.foldable(value) else { return Ok(None) };
        let parts = match &graph[node.inputs[1]] {
            weights if weights.op == Op::Concat(0) => weights.inputs.clone(),
            _ => vec![node.inputs[1]],
        };
        // Weights that serve elsewhere too, such as an embedding's, would be held twice.
        let sources =
            |&part: &Value| std::iter::successors(Some(part), |&at| graph[at].inputs.first().copied());
        if parts.iter().flat_map(sources).any(|source| pass.only_user(source).is_none()) {
            return Ok(None);
        }
        let [gain, shift] = [norm.gain, norm.shift].map(|vector| vector.map(|vector| wide_row(pass, vector)));
        let (gain, shift) = (gain.transpose()?, shift.transpose()?);
        if let Some(gains) = gain.map(|gain| pass.builder.evaluate(gain)).transpose()?.flatten()
            && !MODERATE_GAINS.contains(&gains.scalars().map(|gain| gain.to_f64().abs()).fold(0.0, f64::max))
        {
            return Ok(None);
        }

        let parts: Vec<_> = parts.into_iter().map(|part| pass.copy(part)).try_collect()?;
        let (x, factor) = (pass.copy(norm.x)?, pass.copy(norm.factor.1)?);
        let biased =
            pass.only_user(value).and_then(|user| Some((user, with_vector(graph, user, ScalarOp::Add)?.1)));
        let bias = biased.map(|(_, bias)| wide_row(pass, bias)).transpose()?;
        pass.stand_for(&[value]);
        let (builder, mut weights, mut offsets) = (&mut pass.builder, Vec::new(), Vec::new());
        for part in parts {
            // An engine file holds the weights rounded, and must give the same results.
            let rounded = builder.cast(part, operand_type)?;
            let wide = builder.cast(rounded, DType::F32)?;
            let folded = fold_into(builder, wide, gain, norm.is_centered)?;
            weights.push(builder.cast(folded, node.dtype)?);
            offsets.extend(shift.map(|shift| dot(builder, wide, shift)).transpose()?);
        }
        let (weights, x) = (builder.concat(&weights, 0)?, builder.reshape(x, &graph[node.inputs[0]].shape)?);
        let product = builder.matmul_transposed(x, weights)?;
        let offset = shift.map(|_| builder.concat(&offsets, 0)).transpose()?;

        pass.stand_for(&[value, norm.end].into_iter().chain(biased.map(|(user, _)| user)).collect_vec());
        let builder = &mut pass.builder;
        let factor = builder.reshape(factor, &[&node.shape[..node.shape.len() - 1], &[1]].concat())?;
        let operands = [builder.cast(product, DType::F32)?, builder.cast(factor, DType::F32)?];
        let scaled = builder.map(norm.factor.0, &operands)?;
        // The bias joins the offset, so that the epilogue is no longer than it was.
        let offset = match (offset, bias) {
            (Some(offset), Some(bias)) => builder.map(ScalarOp::Add, &[offset, bias])?,
            _ => offset.or(bias).unwrap_or(builder.scalar(DType::F32, 0.0)),
        };
        let result = builder.map(ScalarOp::Add, &[scaled, offset])?;
        let result = builder.cast(result, node.dtype)?;
        if let Some((user, _)) = biased {
            pass.copies[user.0] = Some(result);
        }
        Ok(Some(result))
    }

    /// The norm before a 16-bit matmul, if what it normalizes is stored in that type anyway.
    fn foldable(&self, value: Value) -> Option<(Norm, DType)> {
        let (graph, node) = (self.graph, &self.graph[value]);
        (node.op == Op::MatMul && !node.is_constant).then_some(())?;
        let (weights, precision) = (&graph[node.inputs[1]], product_precision(graph, value, self.options)?);
        let norm = Norm::ending_at(graph, node.inputs[0])?;
        let [producer, own] =
            [norm.x, norm.factor.1].map(|part| self.sites.get(part).map(|site| site.anchor));
        let is_foldable = matches!(precision, Precision::Fp16 | Precision::Bf16)
            && weights.is_constant
            // The statistics of a shorter row would be stored narrow.
            && matches!(weights.shape[..], [_, channels] if channels > LONGEST_WINDOW)
            && self.options.pin(&graph[norm.end]).is_none()
            && (graph[norm.x].dtype, self.storage[norm.x.0]) == (node.dtype, precision.operand_type())
            && matches!(graph[own?].op, Op::Reduce(_))
            && producer? != own?;
        is_foldable.then_some((norm, precision.operand_type()))
    }
}

impl Norm {
    fn ending_at(graph: &Graph, operand: Value) -> Option<Self> {
        let is_reshape = matches!(&graph[operand].op, Op::View { .. })
            && graph[graph[operand].inputs[0]].shape.last() == graph[operand].shape.last();
        let end = if is_reshape { viewed_in_order(graph, operand, &graph[operand].shape)? } else { operand };
        let peel = |value: Value, op| {
            let value = uncast(graph, value);
            with_vector(graph, value, op).map_or((value, None), |(rest, vector)| (rest, Some(vector)))
        };
        let (rest, shift) = peel(end, ScalarOp::Add);
        let (rest, gain) = peel(rest, ScalarOp::Mul);
        let scaled = &graph[uncast(graph, rest)];
        let (op, x, factor) = match (&scaled.op, &scaled.inputs[..]) {
            (Op::Map(ScalarOp::Mul), &[a, b]) if per_row(graph, a).is_some() => (ScalarOp::Mul, b, a),
            (&Op::Map(op @ (ScalarOp::Mul | ScalarOp::Div)), &[a, b]) => (op, a, b),
            _ => return None,
        };
        let centered = less_its_mean(graph, x);
        let (x, factor) = (uncast(graph, centered.unwrap_or(x)), (op, per_row(graph, factor)?));
        Some(Self { x, is_centered: centered.is_some(), factor, gain, shift, end })
    }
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

fn wide_row(pass: &mut Pass, repeated: Value) -> Result<Value> {
    let row = pass.first_row(repeated)?;
    pass.builder.cast(row, DType::F32)
}

/// The two operands of `op`, if the second is a constant that is the same in every row.
fn with_vector(graph: &Graph, value: Value, op: ScalarOp) -> Option<(Value, Value)> {
    let &[a, b] = &graph[value].inputs[..] else { return None };
    let is_vector = |&(_, operand): &(Value, Value)| super::is_per_column(graph, operand);
    [(a, b), (b, a)].into_iter().find(is_vector).filter(|_| graph[value].op == Op::Map(op))
}

/// What `value` is the centered rows of.
fn less_its_mean(graph: &Graph, value: Value) -> Option<Value> {
    let (Op::Map(ScalarOp::Sub), &[x, mean]) = (&graph[value].op, &graph[value].inputs[..]) else {
        return None;
    };
    let (mean, count) = (&graph[per_row(graph, mean)?], *graph[x].shape.last()? as f64);
    let number = graph.uniform_value(*mean.inputs.get(1)?)?.to_f64();
    let divisor = match mean.op {
        Op::Map(ScalarOp::Div) => number,
        Op::Map(ScalarOp::Mul) => 1.0 / number,
        _ => return None,
    };
    let total = &graph[per_row(graph, mean.inputs[0])?];
    (total.op == Op::Reduce(ReduceOp::Sum) && total.inputs == [x] && (divisor / count - 1.0).abs() < 1e-6)
        .then_some(x)
}

/// The tensor of one number for each row that `value` repeats along its last axis.
fn per_row(graph: &Graph, value: Value) -> Option<Value> {
    viewed_in_order(graph, value, graph[value].shape.split_last()?.1)
}

/// What `value` views, if its leading axes, of these sizes, count through all of that in order.
fn viewed_in_order(graph: &Graph, value: Value, sizes: &[usize]) -> Option<Value> {
    let Op::View { coordinates, fill: None } = &graph[value].op else { return None };
    let source = graph[value].inputs[0];
    let is_in_order =
        Index::flatten(coordinates, &graph[source].shape) == Index::flatten(&Index::axes(sizes), sizes);
    (is_in_order && graph[source].elements() == sizes.iter().product()).then_some(source)
}

/// What `value` is a cast of, from one float of at least 16 bits to another.
fn uncast(graph: &Graph, value: Value) -> Value {
    let is_wide_float = |value: Value| graph[value].dtype.is_float() && graph[value].dtype.size() > 1;
    match (&graph[value].op, &graph[value].inputs[..]) {
        (Op::Map(ScalarOp::Cast), &[source]) if is_wide_float(value) && is_wide_float(source) => source,
        _ => value,
    }
}
