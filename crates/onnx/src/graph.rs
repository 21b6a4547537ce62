//! Graphs, and the declared types of their tensors.

use crate::{ForeignTensor, Node, Opaque, order};
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use truexec_tensor::{DType, Tensor};

/// Nodes joined by the names of their tensors.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Graph {
    /// The exporter's name for the graph.
    pub name: String,
    /// The tensors that the caller supplies.
    pub inputs: Vec<ValueInfo>,
    /// The tensors that the caller gets.
    pub outputs: Vec<ValueInfo>,
    /// The computation.
    pub nodes: Vec<Node>,
    /// Weights and other constants. Sparse ones are made dense on loading.
    pub initializers: BTreeMap<String, Tensor>,
    /// Initializers of element types that a [`Tensor`] cannot hold.
    pub foreign_initializers: BTreeMap<String, ForeignTensor>,
    /// What the exporter claims about inner tensors. It is often stale.
    pub value_info: Vec<ValueInfo>,
    pub(crate) rest: Opaque,
}

impl Graph {
    /// Appends an input.
    pub fn with_input(mut self, input: ValueInfo) -> Self {
        self.inputs.push(input);
        self
    }

    /// Appends an output.
    pub fn with_output(mut self, output: ValueInfo) -> Self {
        self.outputs.push(output);
        self
    }

    /// Appends a node.
    pub fn with_node(mut self, node: Node) -> Self {
        self.nodes.push(node);
        self
    }

    /// Sets an initializer.
    pub fn with_initializer(mut self, name: impl Into<String>, value: Tensor) -> Self {
        self.initializers.insert(name.into(), value);
        self
    }

    /// Whether `name` is an initializer of any element type.
    pub fn has_initializer(&self, name: &str) -> bool {
        self.initializers.contains_key(name) || self.foreign_initializers.contains_key(name)
    }

    /// The names of the inputs, the initializers and the nodes' outputs.
    pub fn defined_names(&self) -> impl Iterator<Item = &str> {
        let inputs = self.inputs.iter().map(|input| &input.name);
        let constants = self.initializers.keys().chain(self.foreign_initializers.keys());
        let computed = self.nodes.iter().flat_map(|node| &node.outputs);
        inputs.chain(constants).chain(computed).map(String::as_str).filter(|name| !name.is_empty())
    }

    /// The tensors that this graph uses and does not define. A subgraph takes them from the graphs around it.
    pub fn outer_names(&self) -> BTreeSet<&str> {
        let defined: HashSet<_> = self.defined_names().collect();
        let outputs = self.outputs.iter().map(|output| output.name.as_str());
        self.nodes
            .iter()
            .flat_map(Node::reads)
            .chain(outputs)
            .filter(|name| !defined.contains(name))
            .collect()
    }

    /// Puts each node after the nodes that it reads from. Nodes already in order keep their places.
    ///
    /// Fails, leaving the graph as it was, on a cycle or a tensor that two nodes produce.
    pub fn sort(&mut self) -> Result<()> {
        order::sort(&mut self.nodes)
    }

    /// For each node, whether an output depends on it. The nodes must be sorted.
    pub fn live_nodes(&self) -> Vec<bool> {
        let mut needed: HashSet<_> = self.outputs.iter().map(|output| output.name.as_str()).collect();
        let mut live = vec![false; self.nodes.len()];
        for (node, live) in self.nodes.iter().zip(&mut live).rev() {
            *live = node.outputs.iter().any(|output| needed.contains(output.as_str()));
            if *live {
                needed.extend(node.reads());
            }
        }
        live
    }

    /// Drops the nodes, initializers and annotations that no output depends on. Inputs stay.
    /// The nodes must be sorted.
    pub fn remove_unused(&mut self) {
        let mut live = self.live_nodes().into_iter();
        self.nodes.retain(|_| live.next() == Some(true));
        let outputs = self.outputs.iter().map(|output| output.name.as_str());
        let used: HashSet<_> = self.nodes.iter().flat_map(Node::reads).chain(outputs).collect();
        self.initializers.retain(|name, _| used.contains(name.as_str()));
        self.foreign_initializers.retain(|name, _| used.contains(name.as_str()));
        self.value_info.retain(|info| used.contains(info.name.as_str()));
    }

    /// Turns the `Constant` nodes of at least `least_bytes` into initializers.
    pub(crate) fn hoist_constants(&mut self, least_bytes: usize) {
        self.nodes.retain(|node| match (node.constant_value(), &node.outputs[..]) {
            (Some(value), [name]) if value.bytes().len() >= least_bytes => {
                self.initializers.insert(name.clone(), value);
                false
            }
            _ => true,
        });
    }
}

/// A tensor's name and what the file declares about it.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ValueInfo {
    /// The tensor's name.
    pub name: String,
    /// `None` if the type is undeclared or is no [`DType`]; [`ValueInfo::type_name`] says which.
    pub dtype: Option<DType>,
    /// `None` if even the rank is unknown. A scalar has no dimensions.
    pub shape: Option<Vec<Dim>>,
    pub(crate) rest: Opaque,
}

impl ValueInfo {
    /// The axis whose name is `batch` or `batch_size` in any spelling, if there is one.
    #[doc(hidden)]
    pub fn batch_axis(&self) -> Option<usize> {
        let letters = |name: &str| name.to_lowercase().replace(['_', '-', ' '], "");
        let is_batch =
            |dim: &Dim| matches!(dim, Dim::Named(name) if ["batch", "batchsize"].contains(&&*letters(name)));
        self.shape.iter().flatten().position(is_batch)
    }

    /// A tensor of known type and rank.
    pub fn new(
        name: impl Into<String>,
        dtype: DType,
        shape: impl IntoIterator<Item = impl Into<Dim>>,
    ) -> Self {
        let shape = shape.into_iter().map(Into::into).collect();
        Self { dtype: Some(dtype), shape: Some(shape), ..Self::untyped(name) }
    }

    /// A tensor about which nothing is declared.
    pub fn untyped(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// The shape, if every size in it is fixed.
    pub fn fixed_shape(&self) -> Option<Vec<usize>> {
        self.shape.as_ref()?.iter().map(Dim::size).collect()
    }

    /// The declared type in a word, such as `float32`, `string`, `sequence` or `undeclared`.
    pub fn type_name(&self) -> &'static str {
        self.dtype.map_or_else(|| crate::decode::foreign_type_name(&self.rest), DType::name)
    }
}

/// The declared size of one axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Dim {
    /// A number.
    Fixed(usize),
    /// A symbol such as `batch`, or an expression such as `past + 1`.
    Named(String),
    /// Unset, negative or `?`.
    Unknown,
}

impl Dim {
    /// The size, if it is fixed.
    pub fn size(&self) -> Option<usize> {
        if let Self::Fixed(size) = self { Some(*size) } else { None }
    }
}

impl From<usize> for Dim {
    fn from(size: usize) -> Self {
        Self::Fixed(size)
    }
}

impl From<&str> for Dim {
    fn from(name: &str) -> Self {
        Self::Named(name.into())
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => size.fmt(formatter),
            Self::Named(name) => formatter.pad(name),
            Self::Unknown => formatter.pad("?"),
        }
    }
}
