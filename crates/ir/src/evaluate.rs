//! The naive evaluator: the definition of every operation, and the reference for every back end.
//!
//! It computes one element at a time in the widest types, and rounds each node's result once.

use crate::{
    Blocks, Graph, Index, Node, Op, Recurrence, RecurrentSizes, ReduceOp, ScalarOp, Sequences, WindowAxis,
    selection,
};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use std::cmp::Ordering;
use truexec_error::ErrorKind;
use truexec_tensor::{DType, Dims, Scalar, Tensor};

/// Computes the graph's outputs.
pub fn evaluate(graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    ensure!(
        inputs.len() == graph.inputs.len(),
        "expected {} inputs, got {}",
        graph.inputs.len(),
        inputs.len()
    );
    let mut results: Vec<Tensor> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let result = if let Op::Input(position) = node.op {
            let (name, given) = (&graph.inputs[position].0, &inputs[position]);
            let fits = (given.dtype(), given.shape()) == (node.dtype, &node.shape[..]);
            ensure!(fits, "input {name} must be {} {}, but it is {given:?}", node.dtype, Dims(&node.shape));
            given.clone()
        } else {
            let operands = node.inputs.iter().map(|input| &results[input.0]).collect_vec();
            evaluate_node(node, &operands).with_context(|| format!("in node {}", node.origins.join(", ")))?
        };
        results.push(result);
    }
    Ok(graph.outputs.iter().map(|(_, value)| results[value.0].clone()).collect())
}

/// Computes one node other than an `Input` from its operands.
pub fn evaluate_node(node: &Node, operands: &[&Tensor]) -> Result<Tensor> {
    let each = |element: &dyn Fn(usize) -> Scalar| Tensor::from_fn(node.dtype, node.shape.clone(), element);
    Ok(match &node.op {
        Op::Input(_) => anyhow::bail!("an input has no value until the graph runs"),
        Op::Const(constant) => constant.tensor.clone(),
        Op::Iota => each(&|position| Scalar::Int(position as i128)),
        Op::Map(op) => each(&|position| {
            let arguments: [_; 3] =
                std::array::from_fn(|k| operands[k.min(operands.len() - 1)].get(position));
            op.apply(&arguments[..operands.len()], node.dtype)
        }),
        Op::View { coordinates, fill } => each(&|position| {
            let element = read(operands[0], coordinates, &point(position, &node.shape));
            element.or(*fill).expect("a view without a fill stays in bounds")
        }),
        Op::Concat(axis) => concat(node, operands, *axis)?,
        Op::Gather { coordinates, sizes } => gather(node, operands, coordinates, sizes)?,
        Op::Reduce(op) => {
            let run = operands[0].len() / node.elements();
            each(&|position| combine(*op, node.dtype, (0..run).map(|k| operands[0].get(position * run + k))))
        }
        Op::Scan(op) => scan(node, operands[0], *op),
        Op::Sort { descending } => sort(node, operands[0], *descending)?,
        Op::Scatter(op) => scatter(node, operands, *op)?,
        Op::Update(axis) => update(node, operands, *axis)?,
        Op::Dequantize(blocks) => each(&|position| dequantized_element(operands, *blocks, position)),
        Op::NonZero => selection::non_zero(node, operands[0])?,
        Op::Nms(nms) => selection::nms(node, *nms, operands)?,
        Op::MatMul => each(&|position| matmul_element(node, operands, position)),
        Op::Conv { groups, window } => {
            let filter = &operands[1].shape()[1..];
            let taps = (0..filter.iter().product()).map(|position| point(position, filter)).collect_vec();
            each(&|position| conv_element(node, operands, *groups, window, &taps, position))
        }
        Op::Attention { zero_if_masked } => {
            each(&|position| attention_element(node, operands, *zero_if_masked, position))
        }
        Op::Recurrent(recurrence) => recurrent(node, operands, *recurrence),
    })
}

/// The position that `subscript` chooses among `size` things.
pub fn resolve_subscript(subscript: i128, size: usize) -> Result<usize> {
    let size = size as i128;
    ensure!(
        (-size..size).contains(&subscript),
        ErrorKind::BadInput
            .error(format!("the index {subscript} is out of range for an axis of size {size}"))
    );
    Ok(subscript.rem_euclid(size) as usize)
}

fn point(mut position: usize, shape: &[usize]) -> Vec<i64> {
    let mut point = vec![0; shape.len()];
    for (coordinate, &size) in point.iter_mut().zip(shape).rev() {
        (*coordinate, position) = ((position % size) as i64, position / size);
    }
    point
}

fn element_at(tensor: &Tensor, coordinates: impl IntoIterator<Item = i64>) -> Option<Scalar> {
    let step = |position: usize, (coordinate, &size): (i64, &usize)| {
        (0..size as i64).contains(&coordinate).then(|| position * size + coordinate as usize)
    };
    Some(tensor.get(coordinates.into_iter().zip(tensor.shape()).try_fold(0, step)?))
}

fn read(tensor: &Tensor, coordinates: &[Index], point: &[i64]) -> Option<Scalar> {
    element_at(tensor, coordinates.iter().map(|index| index.evaluate(point)))
}

/// Floats accumulate in `F64`; integers wrap alike at any width.
fn accumulator(dtype: DType) -> DType {
    if dtype.is_float() { DType::F64 } else { dtype }
}

fn combine(op: ReduceOp, dtype: DType, elements: impl Iterator<Item = Scalar>) -> Scalar {
    let wide = accumulator(dtype);
    elements.fold(op.identity(wide), |total, element| op.step().apply(&[total, element], wide))
}

fn dot(dtype: DType, pairs: impl Iterator<Item = [Scalar; 2]>) -> Scalar {
    if dtype.is_float() {
        return Scalar::Float(pairs.map(|[a, b]| a.to_f64() * b.to_f64()).sum());
    }
    combine(ReduceOp::Sum, dtype, pairs.map(|pair| ScalarOp::Mul.apply(&pair, dtype)))
}

fn last_size(shape: &[usize]) -> usize {
    shape.last().copied().unwrap_or(1)
}

fn concat(node: &Node, parts: &[&Tensor], axis: usize) -> Result<Tensor> {
    let rows: usize = node.shape[..axis].iter().product();
    let mut bytes = Vec::new();
    for (row, part) in (0..rows).cartesian_product(parts) {
        let length = part.bytes().len() / rows;
        bytes.extend_from_slice(&part.bytes()[row * length..][..length]);
    }
    Tensor::from_bytes(node.dtype, node.shape.clone(), bytes)
}

fn gather(node: &Node, operands: &[&Tensor], coordinates: &[Index], sizes: &[usize]) -> Result<Tensor> {
    let element = |position| {
        let mut point = point(position, &node.shape);
        for (subscripts, &size) in operands[1..].iter().zip(sizes) {
            point.push(resolve_subscript(subscripts.get(position).to_int(), size)? as i64);
        }
        read(operands[0], coordinates, &point).context("a gather reads out of bounds")
    };
    let elements: Vec<_> = (0..node.elements()).map(element).try_collect()?;
    Ok(Tensor::from_fn(node.dtype, node.shape.clone(), |position| elements[position]))
}

fn scan(node: &Node, input: &Tensor, op: ReduceOp) -> Tensor {
    let mut total = op.identity(node.dtype);
    Tensor::from_fn(node.dtype, node.shape.clone(), |position| {
        let (starts_row, element) = (position % last_size(&node.shape) == 0, input.get(position));
        total =
            if starts_row { element } else { op.step().apply(&[total, element], accumulator(node.dtype)) };
        total
    })
}

fn sort(node: &Node, input: &Tensor, descending: bool) -> Result<Tensor> {
    let compare = |a: Scalar, b: Scalar| match (a, b) {
        (Scalar::Float(a), Scalar::Float(b)) => a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan())),
        _ => a.to_int().cmp(&b.to_int()),
    };
    let length = last_size(input.shape());
    let orders = (0..input.len()).step_by(length).flat_map(|start| {
        let sorted = (0..length as i64).sorted_by(|&a, &b| {
            let order: Ordering = compare(input.get(start + a as usize), input.get(start + b as usize));
            if descending { order.reverse() } else { order }
        });
        sorted.take(last_size(&node.shape))
    });
    Tensor::new(node.shape.clone(), orders.collect())
}

fn scatter(node: &Node, operands: &[&Tensor], op: Option<ReduceOp>) -> Result<Tensor> {
    let (mut elements, width) = (operands[0].scalars().collect_vec(), node.shape[1]);
    for (number, subscript) in operands[1].scalars().enumerate() {
        let row = resolve_subscript(subscript.to_int(), node.shape[0])?;
        for (column, cell) in elements[row * width..][..width].iter_mut().enumerate() {
            let update = operands[2].get(number * width + column);
            *cell = op.map_or(update, |op| op.step().apply(&[*cell, update], node.dtype));
        }
    }
    Ok(Tensor::from_fn(node.dtype, node.shape.clone(), |position| elements[position]))
}

fn update(node: &Node, operands: &[&Tensor], axis: usize) -> Result<Tensor> {
    let (mut elements, updates) = (operands[0].scalars().collect_vec(), operands[2]);
    let starts = node.shape[axis] - updates.shape()[axis] + 1;
    for (position, update) in updates.scalars().enumerate() {
        let mut at = point(position, updates.shape());
        at[axis] += resolve_subscript(operands[1].get(position).to_int(), starts)? as i64;
        elements[at.iter().zip(&node.shape).fold(0, |outer, (&at, size)| outer * size + at as usize)] =
            update;
    }
    Ok(Tensor::from_fn(node.dtype, node.shape.clone(), |position| elements[position]))
}

fn dequantized_element(operands: &[&Tensor], blocks: Blocks, position: usize) -> Scalar {
    let (byte, block) = (operands[0].get(position / blocks.per_byte()).to_int(), position / blocks.size);
    let code = (byte >> (position % blocks.per_byte() * blocks.bits)) % (1 << blocks.bits);
    let zero = operands.get(2).map_or(blocks.middle().into(), |zeros| zeros.get(block).to_f64());
    Scalar::Float((code as f64 - zero) * operands[1].get(block).to_f64())
}

fn matmul_element(node: &Node, operands: &[&Tensor], position: usize) -> Scalar {
    let (a, b, rank) = (operands[0], operands[1], node.shape.len());
    let (rows, columns, depth) = (node.shape[rank - 2], node.shape[rank - 1], last_size(a.shape()));
    let (row, column) = (position / columns, position % columns);
    let batch = if b.shape().len() == 2 { 0 } else { row / rows };
    dot(
        node.dtype,
        (0..depth).map(|k| [a.get(row * depth + k), b.get((batch * columns + column) * depth + k)]),
    )
}

/// `taps` are the coordinates of each element of one filter, its channel first.
fn conv_element(
    node: &Node,
    operands: &[&Tensor],
    groups: usize,
    window: &[WindowAxis],
    taps: &[Vec<i64>],
    position: usize,
) -> Scalar {
    let (image, weights, at) = (operands[0], operands[1], point(position, &node.shape));
    let output = at[1] as usize;
    let first_channel = (output / (node.shape[1] / groups) * weights.shape()[1]) as i64;
    let pair = |(k, tap): (usize, &Vec<i64>)| {
        let spatial = window.iter().zip(at[2..].iter().zip(&tap[1..])).map(|(axis, (place, tap))| {
            place * axis.stride as i64 + tap * axis.dilation as i64 - axis.padding[0] as i64
        });
        let pixel = element_at(image, [at[0], first_channel + tap[0]].into_iter().chain(spatial))?;
        Some([pixel, weights.get(output * taps.len() + k)])
    };
    dot(node.dtype, taps.iter().enumerate().filter_map(pair))
}

fn recurrent(node: &Node, operands: &[&Tensor], recurrence: Recurrence) -> Tensor {
    let RecurrentSizes { steps, sequences, directions, hidden } = recurrence.sizes(node);
    let ([x, weights, bias, initial, lengths], cell) =
        (std::array::from_fn(|k| operands[k]), recurrence.cell);
    let apply = |op: ScalarOp, operands: &[Scalar]| op.apply(operands, DType::F64);
    let mut result = vec![Scalar::Float(0.0); node.elements()];
    for (sequence, direction) in (0..sequences).cartesian_product(0..directions) {
        let row = |index: usize| (index * sequences + sequence) * directions + direction;
        let first_states =
            |unit| (0..cell.states()).map(|k| initial.get(row(k) * hidden + unit)).collect_vec();
        let mut units = (0..hidden).map(first_states).collect_vec();
        let times = (0..steps).map(|step| recurrence.time(direction, step, steps));
        for time in times.filter(|&time| (time as i128) < lengths.get(sequence).to_int()) {
            let step = |unit: usize| {
                let gates = |row: usize| {
                    (0..cell.gates()).map(move |gate| (row * cell.gates() + gate) * hidden + unit)
                };
                let recurred = gates(direction).map(|gate| {
                    let pairs = (0..hidden).map(|k| [weights.get(gate * hidden + k), units[k][0]]);
                    apply(ScalarOp::Add, &[dot(DType::F64, pairs), bias.get(gate)])
                });
                let x = gates(row(time)).map(|gate| x.get(gate)).collect_vec();
                cell.step(&x, &recurred.collect_vec(), &units[unit], &apply)
            };
            units = (0..hidden).map(step).collect();
            (0..hidden).for_each(|unit| result[row(time) * hidden + unit] = units[unit][0]);
        }
        for (state, unit) in (0..cell.states()).cartesian_product(0..hidden) {
            result[row(steps + state) * hidden + unit] = units[unit][state];
        }
    }
    Tensor::from_fn(node.dtype, node.shape.clone(), |position| result[position])
}

/// A row of an attention's scores, and the keys that it sees.
struct Query {
    row: usize,
    own_keys: std::ops::Range<usize>,
}

/// The query behind a row of a packed result, unless that token belongs to no sequence.
fn packed_query(node: &Node, table: &Tensor, queries: usize, result_row: usize) -> Option<Query> {
    let (heads, head, token) = (node.shape[0], result_row / node.shape[1], result_row % node.shape[1]);
    (0..table.shape()[0]).find_map(|sample| {
        let [start, first, length] =
            [0, 1, 2].map(|column| table.get(sample * Sequences::COLUMNS + column).to_int() as usize);
        let position = first + token.checked_sub(start).filter(|&within| within < length)?;
        Some(Query { row: (sample * heads + head) * queries + position, own_keys: first..first + length })
    })
}

fn attention_element(node: &Node, operands: &[&Tensor], zero_if_masked: bool, position: usize) -> Scalar {
    let (scores, values) = (operands[0], operands[1]);
    let (&[queries, keys], width) = (scores.shape().last_chunk().expect("a matrix"), last_size(&node.shape));
    let (row, column) = (position / width, position % width);
    let packed = Sequences::of(node).map(|_| packed_query(node, operands[operands.len() - 1], queries, row));
    let Some(Query { row, own_keys }) = packed.unwrap_or(Some(Query { row, own_keys: 0..keys })) else {
        return Scalar::Float(f64::NAN);
    };
    let row_scores = own_keys.clone().map(|key| scores.get(row * keys + key).to_f64()).collect_vec();
    let peak = row_scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let weights = row_scores.iter().map(|score| (score - peak).exp()).collect_vec();
    let total: f64 = weights.iter().sum();
    let value = |key| values.get((row / queries * keys + key) * width + column).to_f64();
    let weighted: f64 = own_keys.zip(&weights).map(|(key, weight)| weight * value(key)).sum();
    Scalar::Float(if zero_if_masked && total.is_nan() { 0.0 } else { weighted / total })
}
