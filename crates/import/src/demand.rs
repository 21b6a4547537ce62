//! How many of an NMS's results a model reads. PyTorch spells `nms(..)[:k]` as an NMS without a limit and a slice,
//! and a kernel that knows `k` can stop early.

use crate::labels;
use itertools::izip;
use std::collections::HashMap;
use truexec_onnx::{Graph, Node};
use truexec_tensor::Tensor;

const ALL: usize = usize::MAX;

/// The leading rows that are read of each NonMaxSuppression in `graph`, by label.
pub fn nms_rows_read(graph: &Graph) -> HashMap<String, usize> {
    let mut demand = Demand::default();
    if has_nms(graph) {
        demand.walk(graph, &[], "", &HashMap::new());
    }
    demand.of_nodes
}

fn has_nms(graph: &Graph) -> bool {
    graph.nodes.iter().any(|node| node.is("NonMaxSuppression") || node.subgraphs().any(has_nms))
}

/// The most leading rows that any reader needs. Namesakes in different branches share the greater demand.
#[derive(Default)]
struct Demand<'a> {
    of_tensors: HashMap<&'a str, usize>,
    of_nodes: HashMap<String, usize>,
}

/// The constants of one integer, by name.
type Numbers<'a> = HashMap<&'a str, i128>;

impl<'a> Demand<'a> {
    /// Goes backwards through `graph`, of whose first outputs `rows` are read.
    fn walk(&mut self, graph: &'a Graph, rows: &[usize], prefix: &str, outer: &Numbers<'a>) {
        let numbers = numbers(graph, outer);
        for (position, output) in graph.outputs.iter().enumerate() {
            self.raise(&output.name, rows.get(position).copied().unwrap_or(ALL));
        }
        for (node, label) in izip!(&graph.nodes, labels(&graph.nodes)).rev() {
            let read: Vec<_> = node
                .outputs
                .iter()
                .map(|name| self.of_tensors.get(&**name).copied().unwrap_or(ALL))
                .collect();
            let (label, first) = (format!("{prefix}{label}"), read.first().copied().unwrap_or(ALL));
            for inner in node.subgraphs() {
                self.walk(inner, if node.is("If") { &read } else { &[] }, &format!("{label}/"), &numbers);
            }
            for (position, input) in node.inputs.iter().enumerate() {
                self.raise(
                    input,
                    if position == 0 { rows_of_data(node, first, &numbers).unwrap_or(ALL) } else { ALL },
                );
            }
            if node.is("NonMaxSuppression") {
                self.of_nodes.entry(label).and_modify(|known| *known = first.max(*known)).or_insert(first);
            }
        }
    }

    fn raise(&mut self, name: &'a str, rows: usize) {
        self.of_tensors.entry(name).and_modify(|known| *known = rows.max(*known)).or_insert(rows);
    }
}

/// The leading rows of its first input that `node` needs for `rows` of its result, unless it may need all.
fn rows_of_data(node: &Node, rows: usize, numbers: &Numbers) -> Option<usize> {
    let number = |position, default| node.input(position).map_or(default, |name| numbers.get(name).copied());
    match node.op_type.as_str() {
        _ if !node.domain.is_empty() => None,
        "Cast" | "Identity" => Some(rows),
        "Gather" => (node.int("axis")? > 0).then_some(rows),
        "Squeeze" => {
            (number(1, node.ints("axes").and_then(|axes| axes.iter().min()).map(|&axis| axis.into()))? > 0)
                .then_some(rows)
        }
        "Slice" => {
            let is_prefix = [number(1, None)?, number(3, Some(0))?, number(4, Some(1))?] == [0, 0, 1];
            usize::try_from(number(2, None)?).ok().filter(|_| is_prefix).map(|end| end.min(rows))
        }
        _ => None,
    }
}

fn numbers<'a>(graph: &'a Graph, outer: &Numbers<'a>) -> Numbers<'a> {
    let only =
        |tensor: &Tensor| (tensor.len() == 1 && tensor.dtype().is_integer()).then(|| tensor.get(0).to_int());
    let mut numbers = outer.clone();
    let own = graph.inputs.iter().map(|input| &input.name).chain(graph.initializers.keys());
    own.chain(graph.nodes.iter().flat_map(|node| &node.outputs))
        .for_each(|shadowing| _ = numbers.remove(&**shadowing));
    numbers.extend(graph.initializers.iter().filter_map(|(name, tensor)| Some((&**name, only(tensor)?))));
    for node in &graph.nodes {
        let number = match node.is("Unsqueeze") || node.is("Identity") {
            true => node.input(0).and_then(|name| numbers.get(name).copied()),
            false => node.constant_value().as_ref().and_then(only),
        };
        numbers.extend(node.outputs.first().map(String::as_str).zip(number));
    }
    numbers
}
