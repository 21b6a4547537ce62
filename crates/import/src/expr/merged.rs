//! Moves work on merged rows, as a `Gemm` on `[batch * sequence, width]`, back onto the axes that they came from.
//!
//! Merging into a live axis moves the elements, and so does splitting again. Exporters do both around every linear
//! layer. If what lies between treats each row by itself, it is redone on the unmerged tensor, and nothing moves.

use super::Expr;
use crate::live::Size;
use anyhow::Result;
use itertools::Itertools;
use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use truexec_ir::{Builder, Index, LiveAxis, Mask, Op, Value};

/// What the first axis of a tensor was merged from.
#[derive(Clone)]
pub struct Unmerged {
    node: Value,
    leading: Leading,
}

/// Axes that were merged into one.
#[derive(Clone, PartialEq)]
struct Leading {
    bounds: Vec<usize>,
    live: Vec<LiveAxis>,
    /// The product of their sizes.
    extent: Value,
}

impl<'a> Expr<'a> {
    /// Notes that its first axis is the first axes of `source`, which have these `sizes`.
    pub(super) fn note_merged(self, source: Self, sizes: &[Size<'a>]) {
        let leading = self.leading(sizes);
        self.session.live.borrow_mut().unmerged.insert(self.node, Unmerged { node: source.node, leading });
    }

    /// It with its first axis split into `sizes`, at their bounds, if that takes no move.
    pub(super) fn unmerged_into(self, sizes: &[Size<'a>]) -> Result<Option<Self>> {
        let leading = self.leading(sizes);
        let found = self.unmerged(leading.extent)?.filter(|found| found.leading == leading);
        Ok(found.map(|found| Self::new(self.session, found.node)))
    }

    /// The same tensor, merged last of all if it can be. So no work is done both ways, whoever reads it.
    pub fn merged_last(self) -> Result<Self> {
        let sizes = self.sizes();
        let Some(&Size::Live(_, extent)) = sizes.first() else { return Ok(self) };
        let Some(Unmerged { node, leading }) = self.unmerged(extent)? else { return Ok(self) };
        let mut split = Self::new(self.session, node).with_live(leading.live).sizes();
        split.splice(leading.bounds.len().., sizes[1..].iter().copied());
        Self::new(self.session, node).with_sizes(&split)?.reshape(&sizes)
    }

    fn leading(self, sizes: &[Size<'a>]) -> Leading {
        let extent = |size: Size<'a>| size.scalar(self.session).node;
        let live = sizes.iter().positions(|size| size.is_live());
        Leading {
            bounds: sizes.iter().map(|size| size.bound()).collect(),
            live: live.map(|axis| LiveAxis { axis, extent: extent(sizes[axis]) }).collect(),
            extent: extent(sizes.iter().copied().product()),
        }
    }

    /// Redoes the nodes that lead here from merged tensors, if they all work row by row up to `extent`.
    fn unmerged(self, extent: Value) -> Result<Option<Unmerged>> {
        let (ledger, builder) = (self.session.live.borrow(), &mut *self.session.builder.borrow_mut());
        if ledger.unmerged.values().all(|known| known.leading.extent != extent) {
            return Ok(None);
        }
        let (mut pending, mut between, mut done) = (vec![self.node], BTreeSet::new(), HashMap::new());
        let mut leading = None;
        while let Some(value) = pending.pop() {
            if let Some(known) = ledger.unmerged.get(&value) {
                if *leading.get_or_insert(&known.leading) != &known.leading {
                    return Ok(None);
                }
                done.insert(value, known.node);
            } else if between.insert(value) {
                let Some(rows) = rows_read(builder, value, extent) else { return Ok(None) };
                pending.extend(&builder.graph()[value].inputs[rows]);
            }
        }
        let Some(leading) = leading.filter(|leading| leading.extent == extent).cloned() else {
            return Ok(None);
        };
        for value in between {
            done.insert(value, leading.redo(builder, value, &done)?);
        }
        builder.set_origins([self.session.label.borrow().clone()]);
        Ok(Some(Unmerged { node: done[&self.node], leading }))
    }
}

/// The mask that `value` is, if it is one of rows.
fn row_mask(builder: &Builder, value: Value) -> Option<Mask> {
    builder.graph().as_mask(value).filter(|mask| mask.live.axis == 0)
}

/// The inputs of which each row of `value` reads the same row, if it reads all of the others alike.
fn rows_read(builder: &Builder, value: Value, extent: Value) -> Option<Range<usize>> {
    let (graph, node) = (builder.graph(), &builder.graph()[value]);
    let (inputs, &rows) = (&node.inputs[..], node.shape.first()?);
    let ignores_row = |coordinates: &[Index]| coordinates.iter().all(|index| !index.uses(0));
    let read = match &node.op {
        _ if row_mask(builder, value).is_some_and(|mask| mask.live.extent == extent) => 1..2,
        Op::View { coordinates, .. } | Op::Gather { coordinates, .. } if ignores_row(coordinates) => {
            1..inputs.len()
        }
        Op::View { coordinates, .. }
            if coordinates[0] == Index::var(0, rows) && ignores_row(&coordinates[1..]) =>
        {
            0..1
        }
        Op::MatMul if graph[inputs[1]].shape.len() == 2 => 0..1,
        Op::Map(_) | Op::Reduce(_) | Op::Concat(1..) => 0..inputs.len(),
        _ => return None,
    };
    inputs[read.clone()].iter().all(|&input| graph[input].shape[0] == rows).then_some(read)
}

impl Leading {
    /// `value` with these axes for its first. The inputs that [`rows_read`] names are `done`.
    fn redo(&self, builder: &mut Builder, value: Value, done: &HashMap<Value, Value>) -> Result<Value> {
        let (mut node, added) = (builder.graph()[value].clone(), self.bounds.len() - 1);
        builder.set_origins(node.origins.iter().cloned());
        if let Some(Mask { source, fill, .. }) = row_mask(builder, value) {
            return self.live.iter().try_fold(done[&source], |x, &live| builder.mask(x, live, fill));
        }
        let rows = rows_read(builder, value, self.extent).unwrap_or_default();
        node.inputs[rows.clone()].iter_mut().for_each(|input| *input = done[input]);
        node.shape.splice(..1, self.bounds.iter().copied());
        match &mut node.op {
            Op::View { coordinates, .. } | Op::Gather { coordinates, .. } => {
                for index in coordinates.iter_mut() {
                    *index = index.substitute(&|var| Index::var(var.id + added, var.extent));
                }
                if rows.contains(&0) {
                    coordinates.splice(..1, Index::axes(&self.bounds));
                }
            }
            Op::Concat(axis) => *axis += added,
            _ => {}
        }
        builder.copy(&node, &node.inputs)
    }
}
