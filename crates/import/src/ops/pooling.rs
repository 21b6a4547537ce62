//! Pools: each is a reduction of a padded view.

use super::indexing::scatter;
use super::window::{self, Placements, span};
use super::{Operator, many, one, wide};
use crate::call::{Call, missing, size, sizes};
use crate::expr::Expr;
use anyhow::{Context, Result, ensure};
use itertools::{Itertools, izip};
use truexec_ir::ReduceOp::{Max, Min, Sum};

pub const OPERATORS: &[Operator] = &[
    wide("AveragePool", |op| average(op, op.input(0)?)).batched(&[0]),
    wide("GlobalAveragePool", |op| op.input(0)?.mean(&spatial_axes(op.input(0)?))),
    wide("GlobalLpPool", |op| norm(op, op.input(0)?, |powers| powers.sum(&spatial_axes(powers)))),
    one("GlobalMaxPool", |op| op.input(0)?.reduce(Max, &spatial_axes(op.input(0)?))),
    wide("LpPool", lp_pool).batched(&[0]),
    many("MaxPool", max_pool).batched(&[0]),
    one("MaxUnpool", max_unpool),
];

pub fn spatial_axes(x: Expr) -> Vec<usize> {
    (2..x.rank()).collect()
}

fn kernel_shape(op: Call) -> Result<Vec<usize>> {
    sizes(&op.ints("kernel_shape").with_context(|| missing("kernel_shape"))?)
}

fn placements(op: Call, x: Expr) -> Result<Placements> {
    let (taps, overhangs) = (kernel_shape(op)?, op.flag("ceil_mode", false));
    let window = window::over(op, x, &taps)?;
    Placements::new(window, &if overhangs { x.shape() } else { x.bounds() }[2..], &taps, overhangs)
}

pub fn average<'a>(op: Call<'a>, x: Expr<'a>) -> Result<Expr<'a>> {
    let (pool, counts_padding) = (placements(op, x)?, op.flag("count_include_pad", false));
    let mut divisor = x.number(1);
    for (k, axis) in pool.window.iter().enumerate() {
        let [before, after] = axis.padding;
        // Padding that is not counted makes the divisor depend on where the axis ends.
        let is_counted = counts_padding || axis.padding == [0, 0];
        let end = before + if is_counted { x.bounds()[2 + k] } else { x.length(2 + k)? };
        let counted = if counts_padding { 0..end + after } else { before..end };
        let taps_before = |edge: usize, place: usize| {
            edge.saturating_sub(place * axis.stride).div_ceil(axis.dilation).min(pool.taps[k])
        };
        let count = |place| (taps_before(counted.end, place) - taps_before(counted.start, place)) as i64;
        let is_uniform =
            [0, pool.counts[k].saturating_sub(1)].iter().all(|&place| count(place) == pool.taps[k] as i64);
        ensure!(
            is_uniform || !counts_padding || axis.dilation == 1,
            "ONNX and ONNX Runtime disagree on count_include_pad where a dilated window overhangs; pad the input so that none does"
        );
        divisor = divisor
            * op.table(x.dtype(), &[if is_uniform { 1 } else { pool.counts[k] }], count)?
                .along(2 + k, x.rank())?;
    }
    Ok(pool.patches(x, 0)?.reduce_away(Sum, &pool.tap_axes())? / divisor)
}

/// The p-norm of the elements that `total` sums.
pub fn norm<'a>(
    op: Call<'a>,
    x: Expr<'a>,
    total: impl FnOnce(Expr<'a>) -> Result<Expr<'a>>,
) -> Result<Expr<'a>> {
    let p = op.float("p").unwrap_or(2.0);
    Ok(if p == 2.0 { total(x * x)?.sqrt() } else { total(x.abs().pow(p))?.pow(1.0 / p) })
}

fn lp_pool(op: Call) -> Result<Expr> {
    let x = op.input(0)?;
    let pool = placements(op, x)?;
    norm(op, x, |powers| pool.patches(powers, 0)?.reduce_away(Sum, &pool.tap_axes()))
}

/// Over more taps than this, the maximum is taken one axis at a time.
const LARGE_WINDOW: usize = 49;

fn max_pool(op: Call) -> Result<Vec<Expr>> {
    let (x, is_column_major) = (op.input(0)?, op.flag("storage_order", false));
    let pool = placements(op, x)?;
    if !op.wants(1) && pool.taps.iter().product::<usize>() > LARGE_WINDOW {
        let along = |x, axis| {
            let line = pool.along(axis, &Expr::shape(x)[2..]);
            line.patches(x, Max.identity(x.dtype()))?.reduce_away(Max, &line.tap_axes())
        };
        return Ok(vec![(0..pool.taps.len()).try_fold(x, along)?]);
    }
    let (patches, taps) = (pool.patches(x, Max.identity(x.dtype()))?, pool.tap_axes());
    let max = patches.reduce_away(Max, &taps)?;
    if !op.wants(1) {
        return Ok(vec![max]);
    }
    let (shape, numbers) = (x.shape(), op.iota(x.elements())?);
    let is_max = patches.equals(patches.reduce(Max, &taps)?);
    let is_max = if x.dtype().is_float() { is_max | patches.is_nan() } else { is_max };
    let last = x.elements().saturating_sub(1) as f64;
    let first = pool.patches(numbers.reshape(&shape)?, last)?.when(is_max, last).reduce_away(Min, &taps)?;
    if !is_column_major {
        return Ok(vec![max, first]);
    }
    let order = [0, 1].into_iter().chain((2..shape.len()).rev()).collect_vec();
    let renumbered =
        numbers.reshape(&order.iter().map(|&axis| shape[axis]).collect_vec())?.transpose(&order)?;
    Ok(vec![max, renumbered.flattened()?.take(0, first)?])
}

fn max_unpool(op: Call) -> Result<Expr> {
    let ([x, indices], taps) = (op.inputs()?, kernel_shape(op)?);
    let mut shape = x.shape();
    ensure!(shape.len() == taps.len() + 2, "its kernel_shape does not fit its input");
    for (length, axis, taps) in izip!(&mut shape[2..], window::explicit(op, &taps)?, taps) {
        let full = (size(*length as i64)? as i64 - 1) * axis.stride as i64 + span(axis, taps) as i64;
        *length = size(full - (axis.padding[0] + axis.padding[1]) as i64)?;
    }
    let shape = op.optional(2)?.map_or(Ok(shape), |stated| sizes(&stated.ints()?))?;
    scatter(op, op.full(x.dtype(), &shape, 0)?.flattened()?, &[indices], x, None)?.reshape(&shape)
}
