//! A whole model: its graph, the operator sets that give the nodes their meaning, and its metadata.

use crate::{Attribute, Graph, Node, Opaque};
use std::collections::BTreeMap;
use truexec_tensor::SourceFile;

/// An ONNX model.
///
/// In a loaded model the nodes are in topological order, no initializer is listed as an input, and the
/// default domain is spelled as the empty string.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Model {
    /// The version of the file format.
    pub ir_version: i64,
    /// The operator set's version for each domain.
    pub opsets: BTreeMap<String, i64>,
    /// The tool that wrote the model.
    pub producer_name: String,
    /// That tool's version.
    pub producer_version: String,
    /// Keys and values for downstream code, such as class names.
    pub metadata: BTreeMap<String, String>,
    /// What the model computes.
    pub graph: Graph,
    /// Operators that the model defines for itself.
    pub functions: Vec<Function>,
    /// What loading found unusual and coped with, a sentence each. Notes are not saved.
    pub notes: Vec<String>,
    pub(crate) files: Files,
    pub(crate) rest: Opaque,
}

/// Where a model was loaded from, which has no bearing on whether it equals another.
#[derive(Clone, Debug, Default)]
pub struct Files(pub Vec<SourceFile>);

impl PartialEq for Files {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Model {
    /// The key of [`Model::metadata`] that marks a model whose 8-bit scales are made up.
    pub const SYNTHETIC_SCALES: &str = "truexec.synthetic_scales";

    /// A model of `graph` at a version of the default operator set.
    pub fn new(graph: Graph, opset: i64) -> Self {
        let mut model = Self {
            ir_version: 0,
            opsets: BTreeMap::new(),
            producer_name: "truexec".into(),
            producer_version: env!("CARGO_PKG_VERSION").into(),
            metadata: BTreeMap::new(),
            graph,
            functions: Vec::new(),
            notes: Vec::new(),
            files: Files::default(),
            rest: Opaque::default(),
        };
        model.set_opset(opset);
        model
    }

    /// The version of the default operator set, or zero if the model imports only other domains.
    pub fn opset(&self) -> i64 {
        self.opsets.get("").copied().unwrap_or(0)
    }

    /// Whether it has Q/DQ nodes or other quantized operators.
    pub fn is_quantized(&self) -> bool {
        fn any_of(nodes: &[Node]) -> bool {
            const MARKS: [&str; 8] =
                ["uantize", "QLinear", "Integer", "QGemm", "QAttention", "NBits", "Bnb4", "QDQ"];
            let is_marked = |node: &Node| {
                (["", "com.microsoft", "trt"].contains(&&*node.domain) || node.is_tensorrt_operator())
                    && MARKS.iter().any(|mark| node.op_type.contains(mark))
            };
            nodes.iter().any(|node| is_marked(node) || node.subgraphs().any(|graph| any_of(&graph.nodes)))
        }
        any_of(&self.graph.nodes) || self.functions.iter().any(|function| any_of(&function.nodes))
    }

    /// Declares a version of the default operator set, and raises the IR version to one that has it.
    /// The nodes are not converted.
    pub fn set_opset(&mut self, opset: i64) {
        let needed = match opset {
            ..=9 => 4,
            10 => 5,
            11 => 6,
            12..=14 => 7,
            15..=18 => 8,
            19..=20 => 9,
            21..=22 => 10,
            23 => 11,
            24 => 12,
            _ => 13,
        };
        self.ir_version = self.ir_version.max(needed);
        self.opsets.insert(String::new(), opset);
    }

    /// The model's own definition of the operator that `node` calls.
    pub fn function(&self, node: &Node) -> Option<&Function> {
        self.functions.iter().find(|function| {
            (&function.name, &function.domain, &function.overload)
                == (&node.op_type, &node.domain, &node.overload)
        })
    }
}

/// An operator defined by a list of nodes.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Function {
    /// The `op_type` of the nodes that call it.
    pub name: String,
    /// The domain of the nodes that call it.
    pub domain: String,
    /// Tells apart functions of one name and domain.
    pub overload: String,
    /// The names that the body gives to the caller's inputs.
    pub inputs: Vec<String>,
    /// The body's tensors that become the caller's outputs.
    pub outputs: Vec<String>,
    /// The attributes that it takes, each with its default if it has one.
    pub attributes: BTreeMap<String, Option<Attribute>>,
    /// The body.
    pub nodes: Vec<Node>,
    /// The operator sets of the body.
    pub opsets: BTreeMap<String, i64>,
    pub(crate) rest: Opaque,
}
