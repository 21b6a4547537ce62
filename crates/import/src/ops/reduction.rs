//! Reductions, running totals and losses.

use super::activation::log_softmax;
use super::{Operator, many, one, wide};
use crate::call::{Call, axes, axis};
use crate::expr::Expr;
use anyhow::{Result, ensure};
use itertools::Itertools;
use truexec_ir::ReduceOp::{self, Max, Min, Product, Sum};
use truexec_tensor::DType;

pub const OPERATORS: &[Operator] = &[
    one("ArgMax", |op| arg_extreme(op, Max)),
    one("ArgMin", |op| arg_extreme(op, Min)),
    one("CumProd", |op| cumulative(op, Product)),
    one("CumSum", |op| cumulative(op, Sum)),
    wide("LogCumSumExp", log_cumulative_sum_exp),
    wide("NegativeLogLikelihoodLoss", |op| likelihood_loss(op, op.input(0)?)),
    wide("ReduceL1", |op| reduce(op, |x, axes| x.abs().sum(axes))),
    wide("ReduceL2", |op| reduce(op, |x, axes| Ok((x * x).sum(axes)?.as_float().sqrt()))),
    wide("ReduceLogSum", |op| reduce(op, |x, axes| Ok(x.sum(axes)?.as_float().log()))),
    wide("ReduceLogSumExp", |op| reduce(op, log_sum_exp)),
    one("ReduceMax", |op| reduce(op, |x, axes| x.reduce(Max, axes))),
    wide("ReduceMean", |op| reduce(op, |x, axes| x.mean(axes))),
    one("ReduceMin", |op| reduce(op, |x, axes| x.reduce(Min, axes))),
    one("ReduceProd", |op| reduce(op, |x, axes| x.reduce(Product, axes))),
    one("ReduceSum", |op| reduce(op, |x, axes| x.sum(axes))),
    wide("ReduceSumSquare", |op| reduce(op, |x, axes| (x * x).sum(axes))),
    many("SoftmaxCrossEntropyLoss", cross_entropy_loss),
];

fn reduce<'a>(op: Call<'a>, formula: fn(Expr<'a>, &[usize]) -> Result<Expr<'a>>) -> Result<Expr<'a>> {
    let (x, none_means_none) = (op.input(0)?, op.flag("noop_with_empty_axes", false));
    let given = op.ints_or_input("axes", 1)?.unwrap_or_default();
    let axes =
        if given.is_empty() && !none_means_none { (0..x.rank()).collect() } else { axes(&given, x.rank())? };
    let reduced = formula(x, &axes)?;
    if op.flag("keepdims", true) { Ok(reduced) } else { reduced.without_axes(&axes) }
}

/// `x` where it is finite, else zero: what may be subtracted before `exp` without making a NaN.
fn finite_or_zero(x: Expr) -> Expr {
    x.when(x.abs().lt(f64::INFINITY), 0.0)
}

fn log_sum_exp<'a>(x: Expr<'a>, axes: &[usize]) -> Result<Expr<'a>> {
    let x = x.as_float();
    let max = finite_or_zero(x.reduce(Max, axes)?);
    Ok((x - max).exp().sum(axes)?.log() + max)
}

fn arg_extreme(op: Call, extreme: ReduceOp) -> Result<Expr> {
    let x = op.input(0)?;
    let axis = op.axis(0, x.rank())?;
    ensure!(x.bounds()[axis] > 0, "axis {axis} is empty");
    x.size(axis)?.equals(0).assume_false()?;
    let position = extreme_position(op, x, axis, extreme, op.flag("select_last_index", false))?;
    if op.flag("keepdims", true) { Ok(position) } else { position.without_axes(&[axis]) }
}

/// Where on `axis` the greatest or least element first or last occurs. A NaN beats every number.
pub fn extreme_position<'a>(
    op: Call<'a>,
    x: Expr<'a>,
    axis: usize,
    extreme: ReduceOp,
    last: bool,
) -> Result<Expr<'a>> {
    let is_extreme = x.equals(x.reduce(extreme, &[axis])?);
    let is_extreme = if x.dtype().is_float() { is_extreme | x.is_nan() } else { is_extreme };
    let (pick, otherwise) = if last { (Max, 0) } else { (Min, x.bounds()[axis].saturating_sub(1)) };
    op.positions(&x.sizes(), axis)?.when(is_extreme, otherwise as f64).reduce(pick, &[axis])
}

fn cumulative(op: Call, combine: ReduceOp) -> Result<Expr> {
    let mut x = op.input(0)?;
    let (axis, backwards) = (axis(op.input(1)?.int()?, x.rank())?, op.flag("reverse", false));
    if backwards {
        x = x.reversed(axis)?;
    }
    if op.flag("exclusive", false) {
        let shifted =
            x.at_bound()
                .remap(axis, x.bounds()[axis], combine.identity(x.dtype()), |position| position + -1)?;
        x = shifted.with_sizes(&x.sizes())?;
    }
    let totals = x.scan(combine, axis)?;
    if backwards { totals.reversed(axis) } else { Ok(totals) }
}

/// Doubles the reach at each step, since one shift for a whole row would lose its small beginnings.
fn log_cumulative_sum_exp(op: Call) -> Result<Expr> {
    let mut totals = op.input(0)?;
    let axis = op.axis(0, totals.rank())?;
    let size = totals.shape()[axis];
    for reach in std::iter::successors(Some(1), |reach| Some(2 * reach)).take_while(|&reach| reach < size) {
        let earlier = totals.remap(axis, size, f64::NEG_INFINITY, |position| position + -(reach as i64))?;
        let max = finite_or_zero(totals.max(earlier));
        totals = ((totals - max).exp() + (earlier - max).exp()).log() + max;
    }
    Ok(totals)
}

fn likelihood_loss<'a>(op: Call<'a>, log_probabilities: Expr<'a>) -> Result<Expr<'a>> {
    let targets = op.input(1)?.cast(DType::I64);
    let is_counted = match op.int("ignore_index") {
        Some(ignored) => !targets.equals(targets.number(ignored)),
        None => op.full(DType::Bool, &targets.shape(), true)?,
    };
    let classes = targets.when(is_counted, 0.0);
    let chosen = log_probabilities.take_along(1, classes.unsqueeze(1)?)?.at(1, 0)?;
    let weights =
        op.optional(2)?.map_or(Ok(chosen.number(1)), |weights| weights.widened().take(0, classes))?;
    let losses = (-chosen * weights).when(is_counted, 0.0);
    let total = |x: Expr<'a>| x.reduce_away(Sum, &(0..x.rank()).collect_vec());
    match op.choice("reduction", &["mean", "sum", "none"])? {
        "mean" => Ok(total(losses)? / total(weights.broadcast(&losses.shape())?.when(is_counted, 0.0))?),
        "sum" => total(losses),
        _ => Ok(losses),
    }
}

fn cross_entropy_loss(op: Call) -> Result<Vec<Expr>> {
    let scores = op.input(0)?;
    let log_probabilities = log_softmax(scores.widened(), &[1])?;
    let outputs = [likelihood_loss(op, log_probabilities)?, log_probabilities];
    Ok(outputs.map(|output| output.cast(scores.dtype())).into())
}
