//! Live axes: an axis keeps its static bound, and a scalar says how much of it a run uses.
//!
//! The elements beyond a live extent are unspecified, and may be stale NaNs. No live element of an output depends on
//! them, because whatever reads across a live axis reads a [`Mask`] of it. So a live axis is a licence to skip work,
//! and a back end that ignores it is right too.

use crate::{Builder, Graph, Index, Op, ScalarOp, Sequences, Value};
use anyhow::Result;
use itertools::Itertools;
use std::collections::HashMap;
use truexec_tensor::{DType, Scalar};

/// An axis of which only the first few positions are in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LiveAxis {
    /// Which axis.
    pub axis: usize,
    /// How many positions: an `I64` of rank zero.
    pub extent: Value,
}

/// A tensor whose elements beyond a live extent are replaced by a number. All of that axis is then in use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mask {
    /// The tensor.
    pub source: Value,
    /// Where it ends.
    pub live: LiveAxis,
    /// What follows it.
    pub fill: Scalar,
}

impl Builder {
    /// Says that no output needs the elements of `value` beyond these extents.
    ///
    /// A constant has no work to skip, and a kernel cannot wait for an extent that comes after it. Both stay whole.
    pub fn declare_live(&mut self, value: Value, mut axes: Vec<LiveAxis>) {
        let graph = self.graph_mut();
        let is_input = matches!(graph[value].op, Op::Input(_));
        axes.retain(|live| is_input || live.extent < value);
        if !axes.is_empty() && !graph[value].is_constant {
            graph.live.insert(value, axes);
        }
    }

    /// Gives the input or output `name` these live axes; see [`Graph::live_ports`].
    pub fn declare_live_port(&mut self, name: &str, axes: Vec<LiveAxis>) {
        if !axes.is_empty() {
            self.graph_mut().live_ports.insert(name.into(), axes);
        }
    }

    /// Declares what `old` does, for the copies of its nodes. A copy of several gets what they agree on.
    pub fn inherit_live(&mut self, old: &Graph, copy_of: impl Fn(Value) -> Option<Value>) {
        let copied = |live: &LiveAxis| Some(LiveAxis { extent: copy_of(live.extent)?, ..*live });
        for (name, axes) in &old.live_ports {
            self.declare_live_port(name, axes.iter().filter_map(copied).collect());
        }
        if old.live.is_empty() {
            return;
        }
        let mut agreed = HashMap::new();
        for (value, copy) in old.values().filter_map(|value| Some((value, copy_of(value)?))) {
            let own = old.live.get(&value).into_iter().flatten().filter_map(copied).collect_vec();
            agreed.entry(copy).or_insert_with(|| own.clone()).retain(|live| own.contains(live));
        }
        agreed.into_iter().for_each(|(copy, axes)| self.declare_live(copy, axes));
    }

    /// `x` up to the extent of `live`, and `fill` from there on; see [`Mask`].
    pub fn mask(&mut self, x: Value, live: LiveAxis, fill: impl Into<Scalar>) -> Result<Value> {
        let shape = self.shape(x).to_vec();
        let positions = self.iota(shape[live.axis])?;
        let compared = [self.cast(positions, DType::I32)?, self.cast(live.extent, DType::I32)?];
        let is_live = self.map(ScalarOp::Less, &compared)?;
        let is_live = self.view(is_live, &shape, vec![Index::var(live.axis, shape[live.axis])])?;
        let fill = self.scalar(self.dtype(x), fill);
        self.map(ScalarOp::Select, &[is_live, x, fill])
    }
}

impl Graph {
    /// What `value` masks, if [`Builder::mask`] made it.
    pub fn as_mask(&self, value: Value) -> Option<Mask> {
        let &[condition, source, fill] = self.operands(value, ScalarOp::Select)? else { return None };
        let (is_live, axis) = match &self[condition].op {
            Op::View { coordinates, fill: None } => (
                self[condition].inputs[0],
                self.followed_axis(condition, coordinates.iter().exactly_one().ok()?)?,
            ),
            _ => (condition, 0),
        };
        let &[positions, limit] = self.operands(is_live, ScalarOp::Less)? else { return None };
        let limit = matches!(self[limit].op, Op::View { fill: None, .. }).then(|| self[limit].inputs[0])?;
        let &[extent] = self.operands(limit, ScalarOp::Cast)? else { return None };
        let counts_up = match (&self[positions].op, self.operands(positions, ScalarOp::Cast)) {
            (Op::Const(stored), _) => stored.tensor.scalars().zip(0..).all(|(own, k)| own.to_int() == k),
            (_, source) => source.is_some_and(|source| self[source[0]].op == Op::Iota),
        };
        let is_extent = self[extent].shape.is_empty() && self[extent].dtype == DType::I64;
        (counts_up && is_extent && self[positions].shape.len() == 1).then_some(())?;
        Some(Mask { source, live: LiveAxis { axis, extent }, fill: self.uniform_value(fill)? })
    }

    /// The live axes of the input or output `name`.
    pub fn port_axes(&self, name: &str) -> &[LiveAxis] {
        self.live_ports.get(name).map_or(&[], Vec::as_slice)
    }

    /// The live axes of each value, in order: those that are declared, and those that follow from its inputs'.
    pub fn live_axes(&self) -> Vec<Vec<LiveAxis>> {
        let mut all = vec![Vec::new(); self.nodes.len()];
        if self.live.is_empty() {
            return all;
        }
        for value in self.values() {
            let declared = self.live.get(&value).into_iter().flatten().copied();
            let axes = declared.chain(self.inferred(value, &all)).unique_by(|live| live.axis);
            all[value.0] = axes.sorted().collect();
        }
        all
    }

    /// What is computed from an unspecified element is unspecified too.
    fn inferred(&self, value: Value, known: &[Vec<LiveAxis>]) -> Vec<LiveAxis> {
        let (node, rank) = (&self[value], self[value].shape.len());
        let of = |position: usize| known[node.inputs[position].0].iter().copied();
        let leading = |position, count: usize| of(position).filter(move |live| live.axis < count);
        let shared = |first, second| of(first).filter(move |live| of(second).contains(live));
        if let Some(mask) = self.as_mask(value) {
            return of(1).filter(|live| live.axis != mask.live.axis).collect();
        }
        match &node.op {
            // These three may ignore an operand.
            Op::Map(ScalarOp::Select) => of(0).chain(shared(1, 2)).collect(),
            Op::Map(ScalarOp::And | ScalarOp::Or) => shared(0, 1).collect(),
            Op::Map(_) => (0..node.inputs.len()).flat_map(of).collect(),
            Op::Concat(axis) => {
                let is_in_all = |live: &LiveAxis| (1..node.inputs.len()).all(|part| of(part).contains(live));
                of(0).filter(|live| live.axis != *axis).filter(is_in_all).collect()
            }
            Op::View { coordinates, .. } | Op::Gather { coordinates, .. } => {
                let followed = |live: LiveAxis| {
                    Some(LiveAxis { axis: self.followed_axis(value, &coordinates[live.axis])?, ..live })
                };
                of(0).filter_map(followed).collect()
            }
            Op::Reduce(_) | Op::Scan(_) => leading(0, rank).collect(),
            Op::Attention { .. } if Sequences::of(node).is_some() => Vec::new(),
            Op::Sort { .. } | Op::Attention { .. } => leading(0, rank - 1).collect(),
            Op::MatMul => {
                let rows = self[node.inputs[1]].shape.len() - 2;
                let columns =
                    of(1).filter(|live| live.axis == rows).map(|live| LiveAxis { axis: rank - 1, ..live });
                leading(0, rank - 1).chain(leading(1, rows)).chain(columns).collect()
            }
            Op::Conv { .. } => leading(0, 1).collect(),
            _ => Vec::new(),
        }
    }

    /// The axis of `view` whose own position `coordinate` is.
    fn followed_axis(&self, view: Value, coordinate: &Index) -> Option<usize> {
        let shape = &self[view].shape;
        (0..shape.len()).find(|&axis| shape[axis] > 1 && *coordinate == Index::var(axis, shape[axis]))
    }

    fn operands(&self, value: Value, op: ScalarOp) -> Option<&[Value]> {
        (self[value].op == Op::Map(op)).then_some(&self[value].inputs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ReduceOp;

    #[test]
    fn a_mask_ends_one_live_axis_and_the_other_goes_on() -> Result<()> {
        for length in [5, 40] {
            let mut builder = Builder::default();
            let x = builder.input("x", DType::F32, &[3, length]);
            let [rows, columns] = ["rows", "columns"].map(|name| builder.input(name, DType::I64, &[]));
            let live = |axis, extent| LiveAxis { axis, extent };
            builder.declare_live(x, vec![live(0, rows), live(1, columns)]);
            let turned = builder.transpose(x, &[1, 0])?;
            let masked = builder.mask(turned, live(0, columns), 0.0)?;
            let total = builder.reduce(ReduceOp::Sum, masked, &[0], false)?;

            let (graph, axes) = (builder.graph(), builder.graph().live_axes());
            assert_eq!(
                graph.as_mask(masked),
                Some(Mask { source: turned, live: live(0, columns), fill: 0.0.into() })
            );
            assert_eq!(axes[turned.0], [live(0, columns), live(1, rows)]);
            assert_eq!(axes[masked.0], [live(1, rows)]);
            assert_eq!(axes[total.0], [live(0, rows)]);
        }
        Ok(())
    }
}
