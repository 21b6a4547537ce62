//! Adds nodes to a model under names that nothing in it has.

use std::collections::HashSet;
use truexec_onnx::{Graph, Model, Node};
use truexec_tensor::{DType, Tensor};

/// The nodes that an edit has made and not yet placed.
pub struct Editor {
    taken: HashSet<String>,
    pub nodes: Vec<Node>,
}

impl Editor {
    pub fn new(model: &Model) -> Self {
        let mut editor = Self { taken: HashSet::new(), nodes: Vec::new() };
        editor.reserve(&model.graph);
        for function in &model.functions {
            let body = function.nodes.iter().cloned().fold(Graph::default(), Graph::with_node);
            editor.reserve(&body);
            editor.taken.extend(function.inputs.iter().cloned());
        }
        editor
    }

    fn reserve(&mut self, graph: &Graph) {
        self.taken.extend(graph.defined_names().map(String::from));
        graph.nodes.iter().flat_map(Node::subgraphs).for_each(|inner| self.reserve(inner));
    }

    /// Adds `node` with one new output, and returns that.
    pub fn add(&mut self, mut node: Node) -> String {
        let mut number = self.taken.len();
        while !self.taken.insert(format!("{}_{number}", node.op_type)) {
            number += 1;
        }
        let output = format!("{}_{number}", node.op_type);
        node.outputs = vec![output.clone()];
        self.nodes.push(node);
        output
    }

    pub fn apply<const N: usize>(&mut self, op_type: &str, inputs: [&str; N]) -> String {
        self.add(node(op_type, inputs))
    }

    pub fn constant(&mut self, value: Tensor) -> String {
        self.add(Node::constant("", value))
    }

    pub fn ints(&mut self, values: &[i64]) -> String {
        self.constant(Tensor::from_fn(DType::I64, [values.len()], |position| values[position].into()))
    }
}

/// A node whose output [`Editor::add`] will name.
pub fn node<const N: usize>(op_type: &str, inputs: [&str; N]) -> Node {
    Node::new(op_type, inputs, [""])
}

/// Sets the input at `position`. Those before it that the node lacks are omitted ones.
pub fn set_input(node: &mut Node, position: usize, name: String) {
    node.inputs.resize(node.inputs.len().max(position + 1), String::new());
    node.inputs[position] = name;
}
