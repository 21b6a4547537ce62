//! Describes scans, sorts, scatters and selections. They run no program, so they take their rows from where those lie, and
//! write straight to an output, whenever that is exact.

use crate::layout::{Arrangement, Layout, Location};
use crate::{BufferId, Nms, NonZero, Order, Place, Rows, Scan, Scatter, Sort, Work, register_type};
use truexec_ir::{Graph, Index, Op, ScalarOp, Value};
use truexec_tensor::DType;

/// The work of `anchor` in one pass, if it is such a node.
pub fn problem(layout: &mut Layout, anchor: Value) -> Option<Work> {
    let node = &layout.graph[anchor];
    Some(match node.op {
        Op::Scan(op) => {
            let rows = rows(layout, anchor);
            Work::Scan(Scan { op, rows, part: rows.length, totals: None })
        }
        Op::Sort { descending } => {
            let rows = rows(layout, anchor);
            let order = if descending { Order::Descending } else { Order::Ascending };
            let kept = node.elements() / rows.count;
            Work::Sort(Sort { order, rows, part: rows.length, kept, run: None, positions: None, ranks: None })
        }
        Op::Scatter(op) => Work::Scatter(Scatter {
            op,
            rows: rows(layout, anchor),
            count: layout.graph[node.inputs[1]].elements(),
            subscripts: operand(layout, node.inputs[1]),
            positions: None,
            updates: operand(layout, node.inputs[2]),
        }),
        Op::NonZero => Work::NonZero(NonZero { rows: rows(layout, anchor) }),
        Op::Nms(rule) => {
            let [scores, boxes, threshold] =
                [0, 1, 2].map(|input| layout.whole(node.inputs[input], DType::F32));
            let (scored, boxed) = (&layout.graph[node.inputs[0]].shape, &layout.graph[node.inputs[1]].shape);
            let rows =
                Rows { count: scored[0], length: scored[1], input: scores, output: result(layout, anchor) };
            let (max_kept, groups, group_length) = (node.shape[1] - 1, boxed[0], boxed[1]);
            Work::Nms(Nms { rule, rows, max_kept, boxes, groups, group_length, threshold })
        }
        _ => return None,
    })
}

/// The result counts as given: no program stores it, and any other location is a copy.
fn result(layout: &mut Layout, anchor: Value) -> BufferId {
    let node = &layout.graph[anchor];
    let output = take_output(layout, anchor).unwrap_or_else(|| {
        let place = if node.is_constant { Place::Prepared } else { Place::Arena(0) };
        layout.locate(anchor, register_type(node.dtype), Arrangement::row_major(&node.shape), place).buffer
    });
    give(layout, anchor, output);
    output
}

fn rows(layout: &mut Layout, anchor: Value) -> Rows {
    let (graph, node, output) = (layout.graph, &layout.graph[anchor], result(layout, anchor));
    let input = &graph[node.inputs[0]];
    let length = input.shape.last().copied().unwrap_or(1);
    Rows { count: input.elements() / length, length, input: operand(layout, node.inputs[0]), output }
}

/// The buffer of an output that is `anchor` under any shape. Nothing else writes it from now on.
fn take_output(layout: &mut Layout, anchor: Value) -> Option<BufferId> {
    let graph = layout.graph;
    (!graph[anchor].is_constant).then_some(())?;
    let is_result = |value: Value| value == anchor || reshaped(graph, value) == Some(anchor);
    let (position, &(_, value)) =
        graph.outputs.iter().enumerate().find(|(_, (_, value))| is_result(*value))?;
    let is_output = |at: &Location| matches!(layout.buffer(at).place, Place::Output(own) if own == position);
    let store = layout.stores[value.0].iter().position(is_output)?;
    Some(layout.stores[value.0].remove(store).buffer)
}

/// A buffer that holds exactly `value`, dense and row-major.
fn operand(layout: &mut Layout, value: Value) -> BufferId {
    let graph = layout.graph;
    let mut sources =
        std::iter::successors(Some(value), |&value| reshaped(graph, value).or(widened(graph, value)));
    let given = sources.find_map(|source| layout.given[source.0].as_ref());
    if let Some(buffer) = given.filter(|at| !is_fp8(layout.buffer(at).dtype)).map(|at| at.buffer) {
        give(layout, value, buffer);
        return buffer;
    }
    layout.whole(value, exact_type(graph, value))
}

/// Has all readers of `value` load it from `buffer`, which it fills.
fn give(layout: &mut Layout, value: Value, buffer: BufferId) {
    let shape = &layout.graph[value].shape;
    layout.given[value.0] = Some(Location { buffer, address: Index::flatten(&Index::axes(shape), shape) });
}

/// The narrowest type that holds `value`. Arithmetic on 16-bit floats is done in FP32, and is not rounded.
fn exact_type(graph: &Graph, value: Value) -> DType {
    let node = &graph[value];
    match node.op {
        Op::View { .. } if node.dtype.size() == 2 => exact_type(graph, node.inputs[0]),
        Op::Input(_) | Op::Map(ScalarOp::Cast) if node.dtype.size() == 2 => node.dtype,
        _ => register_type(node.dtype),
    }
}

fn is_fp8(dtype: DType) -> bool {
    dtype.is_float() && dtype.size() == 1
}

/// What `value` is a reshape of.
fn reshaped(graph: &Graph, value: Value) -> Option<Value> {
    crate::rewrite::viewed_in_order(graph, value, &graph[value].shape)
}

/// The narrower floats that `value` is a cast of.
fn widened(graph: &Graph, value: Value) -> Option<Value> {
    let node = &graph[value];
    let is_widened = node.op == Op::Map(ScalarOp::Cast) && node.dtype == DType::F32;
    is_widened
        .then(|| node.inputs[0])
        .filter(|&source| matches!(graph[source].dtype, DType::F16 | DType::Bf16))
}
