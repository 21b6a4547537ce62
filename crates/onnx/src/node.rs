//! Nodes and their attributes.

use crate::{ForeignTensor, Graph, Opaque};
use std::collections::BTreeMap;
use truexec_tensor::Tensor;

/// One use of an operator. An omitted input or output is an empty name.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Node {
    /// The exporter's name for the node, which may be empty or repeated. See [`Node::label`].
    pub name: String,
    /// The operator, such as `Conv`.
    pub op_type: String,
    /// The operator's domain; empty for standard operators.
    pub domain: String,
    /// Chooses among the model's functions of one name.
    pub overload: String,
    /// The names of the tensors that it reads.
    pub inputs: Vec<String>,
    /// The names of the tensors that it produces.
    pub outputs: Vec<String>,
    /// The attributes by name.
    pub attributes: BTreeMap<String, Attribute>,
    pub(crate) rest: Opaque,
}

impl Node {
    /// An unnamed node of the default domain.
    pub fn new(
        op_type: impl Into<String>,
        inputs: impl IntoIterator<Item = impl Into<String>>,
        outputs: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self {
            op_type: op_type.into(),
            inputs: inputs.into_iter().map(Into::into).collect(),
            outputs: outputs.into_iter().map(Into::into).collect(),
            ..Self::default()
        }
    }

    /// A `Constant` node.
    pub fn constant(output: impl Into<String>, value: Tensor) -> Self {
        Self::new("Constant", [""; 0], [output]).with("value", value)
    }

    /// Sets an attribute.
    pub fn with(mut self, name: impl Into<String>, value: impl Into<Attribute>) -> Self {
        self.attributes.insert(name.into(), value.into());
        self
    }

    /// Sets the name.
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Sets the domain.
    pub fn in_domain(mut self, domain: impl Into<String>) -> Self {
        self.domain = domain.into();
        self
    }

    /// Whether this is the standard operator `op_type`.
    pub fn is(&self, op_type: &str) -> bool {
        self.domain.is_empty() && self.op_type == op_type
    }

    /// Whether it is one of TensorRT's own operators or plugins, which TensorRT finds in any domain.
    #[doc(hidden)]
    pub fn is_tensorrt_operator(&self) -> bool {
        self.op_type.starts_with("TRT_") || self.op_type.ends_with("_TRT")
    }

    /// What messages call the node: its name or, without one, `Operator:first_output`.
    pub fn label(&self) -> String {
        match self.outputs.iter().find(|output| !output.is_empty()) {
            _ if !self.name.is_empty() => self.name.clone(),
            Some(output) => format!("{}:{output}", self.op_type),
            None => self.op_type.clone(),
        }
    }

    /// The name of the input at `position`, unless it is omitted.
    pub fn input(&self, position: usize) -> Option<&str> {
        self.inputs.get(position).map(String::as_str).filter(|name| !name.is_empty())
    }

    /// An integer attribute.
    pub fn int(&self, name: &str) -> Option<i64> {
        if let Attribute::Int(value) = self.attributes.get(name)? { Some(*value) } else { None }
    }

    /// A floating-point attribute.
    pub fn float(&self, name: &str) -> Option<f32> {
        if let Attribute::Float(value) = self.attributes.get(name)? { Some(*value) } else { None }
    }

    /// A text attribute.
    pub fn string(&self, name: &str) -> Option<&str> {
        if let Attribute::String(value) = self.attributes.get(name)? { Some(value) } else { None }
    }

    /// An attribute that is a list of integers.
    pub fn ints(&self, name: &str) -> Option<&[i64]> {
        if let Attribute::Ints(values) = self.attributes.get(name)? { Some(values) } else { None }
    }

    /// The value of a `Constant` node, in whichever attribute it is written.
    pub fn constant_value(&self) -> Option<Tensor> {
        match self.attributes.values().next().filter(|_| self.is("Constant"))? {
            Attribute::Tensor(tensor) => Some(tensor.clone()),
            Attribute::Int(value) => Tensor::new([], vec![*value]).ok(),
            Attribute::Float(value) => Tensor::new([], vec![*value]).ok(),
            Attribute::Ints(values) => Tensor::new([values.len()], values.clone()).ok(),
            Attribute::Floats(values) => Tensor::new([values.len()], values.clone()).ok(),
            _ => None,
        }
    }

    /// The branches of an `If`, the body of a `Loop`, and the like.
    pub fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes.values().filter_map(|attribute| match attribute {
            Attribute::Graph(graph) => Some(&**graph),
            _ => None,
        })
    }

    /// [`Node::subgraphs`], for editing.
    pub fn subgraphs_mut(&mut self) -> impl Iterator<Item = &mut Graph> {
        self.attributes.values_mut().filter_map(|attribute| match attribute {
            Attribute::Graph(graph) => Some(&mut **graph),
            _ => None,
        })
    }

    /// Every tensor that the node needs: its inputs, and what its subgraphs take from outside.
    pub fn reads(&self) -> impl Iterator<Item = &str> {
        let inputs = self.inputs.iter().map(String::as_str).filter(|name| !name.is_empty());
        inputs.chain(self.subgraphs().flat_map(Graph::outer_names))
    }
}

/// The value of a node's attribute.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names are the documentation")]
pub enum Attribute {
    Int(i64),
    Float(f32),
    String(String),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Strings(Vec<String>),
    Tensor(Tensor),
    ForeignTensor(ForeignTensor),
    Graph(Box<Graph>),
    /// Inside a function: the caller's attribute of this name.
    Reference(String, Opaque),
    /// A kind that no tensor operator takes, such as a type or binary data.
    Other(Opaque),
}

macro_rules! attributes_from {
    ($($source:ty => $variant:ident),*) => {
        $(impl From<$source> for Attribute {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        })*
    };
}

attributes_from!(i64 => Int, f32 => Float, &str => String, String => String, Tensor => Tensor, Graph => Graph);
attributes_from!(Vec<i64> => Ints, &[i64] => Ints, Vec<f32> => Floats, Vec<String> => Strings);

impl<const N: usize> From<[i64; N]> for Attribute {
    fn from(values: [i64; N]) -> Self {
        Self::Ints(values.into())
    }
}
