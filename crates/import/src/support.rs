//! What can be said of a model's nodes without any shape: their labels, and which are not supported.

use crate::ops;
use itertools::Itertools;
use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;
use truexec_onnx::{Function, Model, Node};

/// A name for each of `nodes` that no other has: [`Node::label`], with `#2` and so on where that repeats.
///
/// These are the origins of the imported nodes. One within a function or a subgraph is `outer/inner`.
pub fn labels(nodes: &[Node]) -> Vec<String> {
    let mut labels = nodes.iter().map(Node::label).collect_vec();
    let mut taken: HashSet<_> = labels.iter().cloned().collect();
    let mut counts: HashMap<String, usize> = HashMap::new();
    for label in &mut labels {
        let (plain, count) = (label.clone(), counts.entry(label.clone()).or_default());
        *count += 1;
        while *count > 1 {
            *label = format!("{plain}#{count}");
            if taken.insert(label.clone()) {
                break;
            }
            *count += 1;
        }
    }
    labels
}

/// `nodes` and those of their subgraphs, each after its label. Two branches may have the same labels.
pub fn nested_nodes(nodes: &[Node]) -> Vec<(String, &Node)> {
    let mut all = Vec::new();
    for (label, node) in labels(nodes).into_iter().zip(nodes) {
        all.push((label.clone(), node));
        let inner = node.subgraphs().flat_map(|graph| nested_nodes(&graph.nodes));
        all.extend(inner.map(|(own, node)| (format!("{label}/{own}"), node)));
    }
    all
}

/// A node that keeps a model from being imported.
#[derive(Clone, Debug, PartialEq)]
pub struct Blocker {
    /// The label of the main graph's node that is or holds it.
    pub node: String,
    /// Its operator, after its domain if that is not the standard one.
    pub operator: String,
    /// What is wrong with it, or `None` if its operator is not supported at all.
    pub fault: Option<String>,
}

impl fmt::Display for Blocker {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fault = self.fault.as_deref().unwrap_or("the operator is not supported");
        write!(formatter, "node `{}` ({}): {fault}", self.node, self.operator)
    }
}

/// Every node that an output depends on and whose operator is not supported.
pub fn unsupported(model: &Model) -> Vec<Blocker> {
    let functions = Functions::of(model);
    let nodes = model.graph.nodes.iter().zip(labels(&model.graph.nodes)).zip(model.graph.live_nodes());
    let live = nodes.filter_map(|(labelled, is_live)| is_live.then_some(labelled));
    live.flat_map(|(node, label)| functions.unsupported_in(node, &label)).collect()
}

/// A node's operator, after its domain if that is not the standard one.
pub fn qualified_name(node: &Node) -> String {
    if node.domain.is_empty() { node.op_type.clone() } else { format!("{}.{}", node.domain, node.op_type) }
}

/// A model's own operators, by name.
#[derive(Clone, Debug)]
pub struct Functions(Arc<HashMap<String, Vec<Function>>>);

impl Functions {
    pub fn of(model: &Model) -> Self {
        Self(Arc::new(model.functions.iter().cloned().into_group_map_by(|function| function.name.clone())))
    }

    /// The function that `node` calls, if it calls no operator of the table.
    ///
    /// A function replaces a vendor's operator of its own domain, but no standard one. Domains need not match
    /// where one side names none, as a TensorRT plugin's node does not, and only one function fits.
    pub fn get(&self, node: &Node) -> Option<&Function> {
        let named =
            || self.0.get(&node.op_type).into_iter().flatten().filter(|one| one.overload == node.overload);
        let exact = named().rfind(|function| function.domain == node.domain);
        if ops::find(node).is_some() {
            return exact.filter(|_| !node.domain.is_empty());
        }
        let fits = |function: &&Function| node.domain.is_empty() || function.domain == Function::ANY_DOMAIN;
        exact.or_else(|| named().filter(fits).exactly_one().ok())
    }

    /// `nodes`, those of their subgraphs, and those of each function that any of them calls, once.
    pub fn reachable<'a>(&'a self, nodes: &'a [Node]) -> impl Iterator<Item = &'a Node> {
        let (mut pending, mut seen) = (nodes.iter().collect_vec(), HashSet::new());
        std::iter::from_fn(move || {
            let node = pending.pop()?;
            pending.extend(node.subgraphs().flat_map(|graph| &graph.nodes));
            if seen.insert((&node.domain, &node.op_type, &node.overload)) {
                pending.extend(self.get(node).into_iter().flat_map(|function| &function.nodes));
            }
            Some(node)
        })
    }

    /// The unsupported operators of `node`, of its subgraphs and of the functions that those call.
    pub fn unsupported_in(&self, node: &Node, label: &str) -> Vec<Blocker> {
        let operators = self
            .reachable(std::slice::from_ref(node))
            .unique_by(|node| (&node.domain, &node.op_type, &node.overload));
        let missing = operators.filter(|node| self.get(node).is_none() && ops::find(node).is_none());
        missing
            .map(|node| Blocker { node: label.into(), operator: qualified_name(node), fault: None })
            .collect()
    }
}
