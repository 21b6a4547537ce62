//! Recognizes a layer norm or an RMS norm over the last axis, however an exporter spelled it.

use crate::rewrite::{is_per_column, uncast, viewed_in_order};
use truexec_ir::{Graph, Op, ReduceOp, ScalarOp, Value};

/// The parts of `(x - mean) * factor * gamma + beta`.
pub struct Norm {
    pub x: Value,
    pub centering: Option<Centering>,
    /// One number for each row, such as its reciprocal standard deviation.
    pub factor: Value,
    /// Whether the row is multiplied or divided by the factor.
    pub factor_op: ScalarOp,
    pub gamma: Option<Value>,
    pub beta: Option<Value>,
    /// The norm's result.
    pub end: Value,
}

#[derive(Clone, Copy)]
pub struct Centering {
    /// One number for each row.
    pub mean: Value,
    /// The rows less their means.
    pub deviations: Value,
}

impl Norm {
    /// The norm whose result `operand` is, or a reshape of that which keeps the rows.
    pub fn ending_at(graph: &Graph, operand: Value) -> Option<Self> {
        let is_reshape = matches!(&graph[operand].op, Op::View { .. })
            && graph[graph[operand].inputs[0]].shape.last() == graph[operand].shape.last();
        let end = if is_reshape { viewed_in_order(graph, operand, &graph[operand].shape)? } else { operand };
        let peel = |value: Value, op| {
            let value = uncast(graph, value);
            with_vector(graph, value, op).map_or((value, None), |(rest, vector)| (rest, Some(vector)))
        };
        let (rest, beta) = peel(end, ScalarOp::Add);
        let (rest, gamma) = peel(rest, ScalarOp::Mul);
        let scaled = &graph[uncast(graph, rest)];
        let (op, x, factor) = match (&scaled.op, &scaled.inputs[..]) {
            (Op::Map(ScalarOp::Mul), &[a, b]) if per_row(graph, a).is_some() => (ScalarOp::Mul, b, a),
            (&Op::Map(op @ (ScalarOp::Mul | ScalarOp::Div)), &[a, b]) => (op, a, b),
            _ => return None,
        };
        let (x, centering) = less_its_mean(graph, x).map_or((x, None), |(x, centering)| (x, Some(centering)));
        Some(Self {
            x: uncast(graph, x),
            centering,
            factor: per_row(graph, factor)?,
            factor_op: op,
            gamma,
            beta,
            end,
        })
    }
}

/// The two operands of `op`, if the second is a constant that is the same in every row.
pub fn with_vector(graph: &Graph, value: Value, op: ScalarOp) -> Option<(Value, Value)> {
    let &[a, b] = &graph[value].inputs[..] else { return None };
    [(a, b), (b, a)]
        .into_iter()
        .find(|&(_, vector)| graph[value].op == Op::Map(op) && is_per_column(graph, vector))
}

/// What `value` is the centered rows of.
fn less_its_mean(graph: &Graph, value: Value) -> Option<(Value, Centering)> {
    let (Op::Map(ScalarOp::Sub), &[x, mean]) = (&graph[value].op, &graph[value].inputs[..]) else {
        return None;
    };
    let centering = Centering { mean: per_row(graph, mean)?, deviations: value };
    let (mean, count) = (&graph[centering.mean], *graph[x].shape.last()? as f64);
    let number = graph.uniform_value(*mean.inputs.get(1)?)?.to_f64();
    let divisor = match mean.op {
        Op::Map(ScalarOp::Div) => number,
        Op::Map(ScalarOp::Mul) => 1.0 / number,
        _ => return None,
    };
    let row_sum = &graph[per_row(graph, mean.inputs[0])?];
    (row_sum.op == Op::Reduce(ReduceOp::Sum) && row_sum.inputs == [x] && (divisor / count - 1.0).abs() < 1e-6)
        .then_some((x, centering))
}

/// The tensor of one number for each row that `value` repeats along its last axis.
fn per_row(graph: &Graph, value: Value) -> Option<Value> {
    viewed_in_order(graph, value, graph[value].shape.split_last()?.1)
}
