//! Splits a reduction that would leave most of a GPU idle into partial results and their combination.
//!
//! The parts follow the layout: where channels are innermost, each part is a run of one channel's pixels, so that
//! neighbouring threads read neighbouring channels. That is what makes GroupNorm and InstanceNorm fast in NHWC.

use super::Pass;
use crate::sites::Sites;
use anyhow::Result;
use std::cell::OnceCell;
use truexec_ir::{Atom, Builder, Graph, Index, Op, ReduceOp, ScalarOp, Value};

/// A contiguous row of up to this many elements takes one CTA no longer than two more launches would.
const MAX_WHOLE_ROW: usize = 1 << 15;
/// So many contiguous rows fill a GPU, at a CTA each.
const ENOUGH_ROWS: usize = 128;
/// The same two bounds where neighbouring rows are contiguous, and a CTA takes several.
const MAX_WHOLE_COLUMN: usize = 1 << 10;
const ENOUGH_COLUMNS: usize = 1 << 15;
/// A shorter part would be stored as narrow as a pooled activation is.
const MIN_PART: usize = 65;

#[derive(Default)]
pub struct Splitter(OnceCell<Sites>);

/// How each row is cut: into `channels` runs, and each of those into `parts` of `length` elements.
#[derive(Clone, Copy)]
struct Cut {
    channels: usize,
    parts: usize,
    /// The last part is padded if this does not divide a run.
    length: usize,
}

impl Splitter {
    pub fn split(&self, pass: &mut Pass, value: Value) -> Result<Option<Value>> {
        let (old, node) = (pass.old, &pass.old[value]);
        let Op::Reduce(op) = node.op else { return Ok(None) };
        let Some(cut) = self.cut(old, value).filter(|_| !node.is_constant) else { return Ok(None) };
        let is_even =
            node.elements() * cut.channels * cut.parts * cut.length == old[node.inputs[0]].elements();
        if let Some([x, mean]) = squared_deviations(old, value).filter(|_| is_even) {
            let (x, mean) = (pass.copy(x)?, pass.copy(mean)?);
            return variance_from_parts(&mut pass.builder, x, mean, &node.shape, cut).map(Some);
        }
        let (input, builder) = (pass.copy(node.inputs[0])?, &mut pass.builder);
        let parts = cut.apply(builder, input, &node.shape, op)?;
        let partial = cut.reduce(builder, op, parts, &node.shape)?;
        builder.reduce(op, partial, &[node.shape.len()], false).map(Some)
    }

    fn cut(&self, graph: &Graph, reduction: Value) -> Option<Cut> {
        let (node, input) = (&graph[reduction], graph[reduction].inputs[0]);
        let (rows, elements) = (node.elements(), graph[input].elements());
        let row = elements / rows;
        if row < MIN_PART || elements < MAX_WHOLE_ROW {
            return None;
        }
        let contiguous = self.0.get_or_init(|| Sites::find(graph)).contiguous[input.0].as_ref();
        let Some(channels) =
            contiguous.and_then(|index| channels_per_row(index, &graph[input].shape, node.shape.len()))
        else {
            let is_worthwhile = row > MAX_WHOLE_ROW && rows < ENOUGH_ROWS;
            return is_worthwhile.then(|| Cut::near(1, row, (elements / (4 * ENOUGH_ROWS)).max(2048), 8));
        };
        let run = row / channels;
        let is_worthwhile = channels > 1 || run > MAX_WHOLE_COLUMN && rows < ENOUGH_COLUMNS;
        (is_worthwhile && run >= MIN_PART)
            .then(|| Cut::near(channels, run, (elements / ENOUGH_COLUMNS).max(128), 1))
    }
}

/// How many channels each row holds, one after the other, if `channel` is the coordinate that is contiguous in
/// memory of a tensor of `shape`, whose first `kept` axes count rows.
fn channels_per_row(channel: &Index, shape: &[usize], kept: usize) -> Option<usize> {
    let row = shape[kept..].iter().product();
    let at = [vec![Index::default(); kept], Index::var(0, row).unflatten(&shape[kept..])].concat();
    match channel.at(&at).terms() {
        [] => channel.as_constant().is_none().then_some(1),
        [(Atom::Div(column, run), 1)] if *column == Index::var(0, row) && row % *run as usize == 0 => {
            Some(row / *run as usize)
        }
        _ => None,
    }
}

/// `x` and `mean`, if `reduction` sums `(x - mean)^2` and `mean` is the same along each row.
fn squared_deviations(graph: &Graph, reduction: Value) -> Option<[Value; 2]> {
    let (node, squares) = (&graph[reduction], &graph[graph[reduction].inputs[0]]);
    let is_square = squares.op == Op::Map(ScalarOp::Mul) && squares.inputs[0] == squares.inputs[1];
    (node.op == Op::Reduce(ReduceOp::Sum) && node.dtype.is_float() && is_square).then_some(())?;
    let deviations = &graph[squares.inputs[0]];
    let (Op::Map(ScalarOp::Sub), &[x, mean]) = (&deviations.op, &deviations.inputs[..]) else { return None };
    let Op::View { coordinates, fill: None } = &graph[mean].op else { return None };
    let is_per_row = coordinates.iter().flat_map(Index::vars).all(|var| var.id < node.shape.len());
    is_per_row.then_some([x, mean])
}

/// The sum of `(x - mean)^2` by Chan's formula, so that one pass over `x` gives both the mean and the variance.
/// Each part is shifted by its first element, which keeps its own sum of squares from cancelling.
fn variance_from_parts(
    builder: &mut Builder,
    x: Value,
    mean: Value,
    rows: &[usize],
    cut: Cut,
) -> Result<Value> {
    use ScalarOp::{Add, Div, Max, Mul, Sub};
    let length = cut.length as f64;
    let parts = cut.apply(builder, x, rows, ReduceOp::Sum)?;
    let first = builder.slice(parts, builder.shape(parts).len() - 1, 0, 1, 1)?;
    let shifted = builder.map(Sub, &[parts, first])?;
    let squares = builder.map(Mul, &[shifted, shifted])?;
    let [sum, shifted_sum, squares] =
        [parts, shifted, squares].map(|terms| cut.reduce(builder, ReduceOp::Sum, terms, rows));
    let (sum, shifted_sum, squares) = (sum?, shifted_sum?, squares?);

    let shifted_mean = builder.map_scalar(Div, shifted_sum, length)?;
    let excess = builder.map(Mul, &[shifted_sum, shifted_mean])?;
    let within = builder.map(Sub, &[squares, excess])?;
    let within = builder.map_scalar(Max, within, 0.0)?;

    let mut at = Index::axes(rows);
    at.resize(builder.shape(mean).len(), Index::default());
    let mean = builder.view(mean, &[rows, &[1]].concat(), at)?;
    let own_mean = builder.map_scalar(Div, sum, length)?;
    let distance = builder.map(Sub, &[own_mean, mean])?;
    let between = builder.map(Mul, &[distance, distance])?;
    let between = builder.map_scalar(Mul, between, length)?;
    let both = builder.map(Add, &[within, between])?;
    builder.reduce(ReduceOp::Sum, both, &[rows.len()], false)
}

impl Cut {
    /// Parts of about `wanted` elements that divide `run`, at best in multiples of `vector`; or else padded ones.
    fn near(channels: usize, run: usize, wanted: usize, vector: usize) -> Self {
        let distance = |length: &usize| {
            let narrowness = vector / vector.min(1 << length.trailing_zeros());
            (length.max(&wanted) * 64 / length.min(&wanted)) * narrowness
        };
        let divisors =
            ((wanted / 4).max(MIN_PART)..=(4 * wanted).min(run)).filter(|length| run.is_multiple_of(*length));
        let length = divisors.min_by_key(distance).unwrap_or(wanted.min(run));
        Self { channels, parts: run.div_ceil(length), length }
    }

    /// `x` as `[rows.., parts, length]`, with the channels merged into the last axis of `rows`, so that one axis
    /// is contiguous in memory.
    fn apply(self, builder: &mut Builder, x: Value, rows: &[usize], op: ReduceOp) -> Result<Value> {
        let (last, leading) = rows.split_last().unwrap_or((&1, &[]));
        let run = builder.graph()[x].elements() / rows.iter().product::<usize>() / self.channels;
        let runs = builder.reshape(x, &[leading, &[last * self.channels, run]].concat())?;
        let shape = [leading, &[last * self.channels, self.parts, self.length]].concat();
        let mut at = Index::axes(&shape);
        let within_run = at.split_off(shape.len() - 2);
        at.push(Index::dot(&within_run, &[self.length, 1]));
        builder.padded_view(runs, &shape, at, op.identity(builder.dtype(x)))
    }

    /// The partial results of what [`Cut::apply`] gave, along one more axis after `rows`.
    fn reduce(self, builder: &mut Builder, op: ReduceOp, parts: Value, rows: &[usize]) -> Result<Value> {
        let partial = builder.reduce(op, parts, &[builder.shape(parts).len() - 1], false)?;
        builder.reshape(partial, &[rows, &[self.channels * self.parts]].concat())
    }
}
