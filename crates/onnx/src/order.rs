//! A stable topological sort that needs no recursion, however long the graph.

use crate::Node;
use anyhow::{Result, bail};
use std::collections::HashMap;

#[derive(Clone, Copy, PartialEq)]
enum Visit {
    Waiting,
    Open,
    Placed,
}

/// Moves each node that comes too late to just before its first reader.
pub fn sort(nodes: &mut Vec<Node>) -> Result<()> {
    let mut sources = sources(nodes)?;
    let mut visits = vec![Visit::Waiting; nodes.len()];
    let mut order = Vec::with_capacity(nodes.len());
    for root in 0..nodes.len() {
        let mut path = Vec::from_iter((visits[root] == Visit::Waiting).then_some(root));
        while let Some(&node) = path.last() {
            visits[node] = Visit::Open;
            match sources[node].next().map(|source| (source, visits[source])) {
                Some((source, Visit::Waiting)) => path.push(source),
                Some((source, Visit::Open)) => {
                    bail!("the graph has a cycle: node `{}` depends on its own output", nodes[source].label())
                }
                Some((_, Visit::Placed)) => {}
                None => {
                    visits[node] = Visit::Placed;
                    order.extend(path.pop());
                }
            }
        }
    }
    *nodes = order.into_iter().map(|position| std::mem::take(&mut nodes[position])).collect();
    Ok(())
}

/// For each node, the positions of the nodes that it reads from.
fn sources(nodes: &[Node]) -> Result<Vec<std::vec::IntoIter<usize>>> {
    let mut producers = HashMap::new();
    for (position, node) in nodes.iter().enumerate() {
        for output in node.outputs.iter().filter(|output| !output.is_empty()) {
            if let Some(first) = producers.insert(output.as_str(), position) {
                let (first, second) = (nodes[first].label(), node.label());
                bail!("the tensor `{output}` is produced twice, by nodes `{first}` and `{second}`");
            }
        }
    }
    let of_node = |node: &Node| Vec::from_iter(node.reads().filter_map(|name| producers.get(name).copied()));
    Ok(nodes.iter().map(|node| of_node(node).into_iter()).collect())
}
