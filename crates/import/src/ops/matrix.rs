//! Matmuls, and what is made of them.

use super::{Operator, one, wide};
use crate::call::{Call, missing};
use crate::expr::Expr;
use crate::live::Size;
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use std::collections::BTreeMap;
use truexec_ir::{Index, ReduceOp};
use truexec_tensor::{DType, Dims};

pub const OPERATORS: &[Operator] = &[
    wide("Det", determinant).note("of matrices up to 64 x 64"),
    one("Einsum", einsum),
    one("Gemm", gemm),
    one("GroupedMatMul", grouped_matmul),
    one("MatMul", |op| Ok(op.input(0)?.matmul(op.input(1)?)?.cast(op.input(0)?.dtype()))),
];

/// `x` times a factor that its own type might round or truncate.
pub fn scaled(x: Expr, factor: f64) -> Expr {
    let wide = if x.dtype().is_float() { x.widened() } else { x.cast(DType::F64) };
    if factor == 1.0 { x } else { (wide * factor).cast(x.dtype()) }
}

/// An input, with its last two axes swapped if the attribute `transposed` says so.
pub fn operand<'a>(op: Call<'a>, position: usize, transposed: &'static str) -> Result<Expr<'a>> {
    let x = op.input(position)?;
    if op.flag(transposed, false) && x.rank() > 1 { x.move_axis(x.rank() - 2, x.rank() - 1) } else { Ok(x) }
}

pub fn gemm(op: Call) -> Result<Expr> {
    op.ignore(&["broadcast"]);
    let product = operand(op, 0, "transA")?.matmul(operand(op, 1, "transB")?)?;
    let (alpha, beta) = (op.float("alpha").unwrap_or(1.0), op.float("beta").unwrap_or(1.0));
    let bias =
        op.optional(2)?.filter(|_| beta != 0.0).map(|bias| scaled(bias, beta).broadcast(&product.sizes()));
    Ok(scaled(product, alpha).plus(bias.transpose()?))
}

/// Each row meets the matrices that it chose, and no others.
fn grouped_matmul(op: Call) -> Result<Expr> {
    let [rows, weights, groups] = op.inputs()?;
    let weights = weights.transpose(if op.flag("transB", false) { &[0, 1, 2] } else { &[0, 2, 1] })?;
    let ([count, k], _) = (rows.dims()?, groups.dims::<2>()?);
    let products = rows.reshape(&[count, 1, 1, k])?.widened() * weights.take(0, groups)?.widened();
    let bias = op.optional(3)?.map(|bias| bias.widened().take(0, groups)).transpose()?;
    Ok(products.reduce_away(ReduceOp::Sum, &[3])?.plus(bias).cast(rows.dtype()))
}

/// Gaussian elimination with the greatest pivot, written out for each column.
fn determinant(op: Call) -> Result<Expr> {
    const MAX_ROWS: usize = 64;
    let mut rest = op.input(0)?;
    let shape = rest.shape_of_at_least(2)?;
    let (rows, columns) = (shape.len() - 2, shape.len() - 1);
    let is_suited = shape[rows] == shape[columns] && shape[rows] <= MAX_ROWS;
    ensure!(
        is_suited,
        "it needs square matrices of up to {MAX_ROWS} rows, but the shape is {}",
        Dims(&shape)
    );
    let mut product = op.full(rest.dtype(), &[&shape[..rows], &[1, 1]].concat(), 1)?;
    for size in (0..shape[rows]).rev() {
        let best = super::reduction::extreme_position(
            op,
            rest.slice(columns, 0, 1)?.abs(),
            rows,
            ReduceOp::Max,
            false,
        )?;
        let own = op.positions(&rest.shape(), rows)?;
        let swapped =
            rest.take_along(rows, own.unless(own.equals(best), 0.0).unless(own.equals(0.0), best))?;
        let (top, below) = (swapped.slice(rows, 0, 1)?, swapped.slice(rows, 1, size)?);
        let pivot = top.slice(columns, 0, 1)?;
        product = product * pivot.when(best.equals(0.0), -pivot);
        let factors = below.slice(columns, 0, 1)? / pivot.unless(pivot.equals(0.0), 1.0);
        rest = below.slice(columns, 1, size)? - factors * top.slice(columns, 1, size)?;
    }
    product.reshape(&shape[..rows])
}

/// A letter of an equation, or the axis of its ellipsis that lies this far from the last.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Label {
    Ellipsis(std::cmp::Reverse<usize>),
    Letter(char),
}

/// A tensor with a label for each axis.
#[derive(Clone)]
struct Labelled<'a> {
    tensor: Expr<'a>,
    labels: Vec<Label>,
}

/// The labels that `term` gives to its letters, and to an ellipsis of `hidden` axes.
fn parse_term(term: &str, hidden: usize) -> Result<Vec<Label>> {
    let (before, after, hidden) =
        term.split_once("...").map_or((term, "", 0), |(before, after)| (before, after, hidden));
    ensure!(
        before.chars().chain(after.chars()).all(char::is_alphabetic),
        "`{term}` is not a term of an equation"
    );
    let ellipsis = (0..hidden).rev().map(|place| Label::Ellipsis(std::cmp::Reverse(place)));
    Ok(before.chars().map(Label::Letter).chain(ellipsis).chain(after.chars().map(Label::Letter)).collect())
}

/// Multiplies the operands from left to right, each pair by one matmul.
fn einsum(op: Call) -> Result<Expr> {
    let equation: String =
        op.text("equation").with_context(|| missing("equation"))?.split_whitespace().collect();
    let (terms, result) =
        equation.split_once("->").map_or((&*equation, None), |(terms, result)| (terms, Some(result)));
    let inputs = op.all_inputs()?;
    ensure!(
        terms.split(',').count() == inputs.len(),
        "the equation {equation} does not fit {} inputs",
        inputs.len()
    );
    let (mut operands, mut sizes) = (Vec::new(), BTreeMap::new());
    for (term, mut input) in terms.split(',').zip(inputs.iter().copied()) {
        let labels = parse_term(term, input.rank().saturating_sub(term.replace("...", "").chars().count()))?;
        ensure!(
            labels.len() == input.rank(),
            "the term `{term}` does not fit the shape {}",
            Dims(&input.bounds())
        );
        for (axis, (&label, size)) in labels.iter().zip(input.sizes()).enumerate() {
            let known = sizes.entry(label).or_insert(size);
            if *known == 1 {
                *known = size;
            } else if size != 1 {
                input = input.fitted(axis, *known)?;
                ensure!(
                    input.size(axis)? == *known,
                    "in {equation}, one axis has sizes {known:?} and {size:?}"
                );
            }
        }
        operands.push(Labelled { tensor: input, labels });
    }
    let is_hidden = |label: &Label| matches!(label, Label::Ellipsis(_));
    let uses = operands.iter().flat_map(|operand| &operand.labels).counts();
    let output = match result {
        Some(term) => parse_term(term, sizes.keys().filter(|label| is_hidden(label)).count())?,
        None => sizes.keys().copied().filter(|label| is_hidden(label) || uses[label] == 1).collect(),
    };
    let is_valid = output.iter().all_unique() && output.iter().all(|label| sizes.contains_key(label));
    ensure!(is_valid, "the result of {equation} repeats a letter, or has one that no input has");

    let needed_after = |done: usize| {
        operands[done + 1..].iter().flat_map(|operand| &operand.labels).chain(&output).copied().collect_vec()
    };
    let mut product = operands[0].clone();
    for (position, next) in operands.iter().enumerate().skip(1) {
        product = product.contract(next, &needed_after(position), &sizes)?;
    }
    Ok(product.arranged(&output, &sizes)?.cast(inputs[0].dtype()))
}

impl<'a> Labelled<'a> {
    /// The tensor with the axes `wanted`. A repeated label takes a diagonal, and others are summed.
    fn arranged(&self, wanted: &[Label], sizes: &BTreeMap<Label, Size<'a>>) -> Result<Expr<'a>> {
        let all = wanted.iter().chain(&self.labels).unique().collect_vec();
        let spread = self.tensor.view(&all.iter().map(|label| sizes[label]).collect_vec(), |at| {
            let by_label: BTreeMap<_, _> = all.iter().copied().zip(at).collect();
            let coordinate =
                |(label, size)| if size == 1 { Index::default() } else { by_label[label].clone() };
            self.labels.iter().zip(self.tensor.sizes()).map(coordinate).collect()
        })?;
        spread.reduce_away(ReduceOp::Sum, &(wanted.len()..all.len()).collect_vec())
    }

    fn contract(&self, other: &Self, kept: &[Label], sizes: &BTreeMap<Label, Size<'a>>) -> Result<Self> {
        let (shared, rows): (Vec<Label>, Vec<_>) =
            self.labels.iter().unique().partition(|label| other.labels.contains(label));
        let (batch, summed): (Vec<_>, Vec<_>) = shared.into_iter().partition(|label| kept.contains(label));
        let rows = rows.into_iter().filter(|label| kept.contains(label)).collect_vec();
        let columns = other
            .labels
            .iter()
            .copied()
            .unique()
            .filter(|label| kept.contains(label) && !batch.contains(label))
            .collect_vec();
        let shape_of = |labels: &[Label]| labels.iter().map(|label| sizes[label]).collect_vec();
        let matrices = |operand: &Self, own: &[Label]| {
            let arranged = operand.arranged(&[&batch, own, &summed].concat(), sizes)?;
            arranged.reshape(
                &[
                    shape_of(&batch),
                    vec![shape_of(own).into_iter().product(), shape_of(&summed).into_iter().product()],
                ]
                .concat(),
            )
        };
        let (left, right) = (matrices(self, &rows)?, matrices(other, &columns)?);
        let product = if summed.is_empty() {
            left * right.move_axis(batch.len(), batch.len() + 1)?
        } else {
            left.matmul_transposed(right)?
        };
        let labels = [batch, rows, columns].concat();
        Ok(Self { tensor: product.cast(left.dtype()).reshape(&shape_of(&labels))?, labels })
    }
}
