//! Files of ONNX functions, which define a model's custom operators.

use crate::{Function, Graph, Model, Node};
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use std::path::Path;
use truexec_error::{ErrorKind, OrKind};

/// The tags of a `FunctionProto`'s name, and of a `ModelProto`'s graph and functions.
const FUNCTION_NAME: u8 = 0x0a;
const MODEL_GRAPH: u8 = 0x3a;
const MODEL_FUNCTION: [u8; 2] = [0xca, 0x01];

impl Function {
    /// The domain that onnxscript gives a function unless it is told another. It stands for any.
    #[doc(hidden)]
    pub const ANY_DOMAIN: &'static str = "this";
}

impl Model {
    /// The model with the functions of `files`, which replace its own of the same domain and name.
    ///
    /// A file is what onnxscript writes: a `FunctionProto`, or a model. Of a model its functions are taken,
    /// and its graph is a function of the graph's name.
    pub fn with_functions(mut self, files: impl IntoIterator<Item: AsRef<Path>>) -> Result<Self> {
        for path in files {
            let path = path.as_ref();
            let read = read(path).with_context(|| format!("cannot load the functions of {}", path.display()));
            for function in read.or_kind(ErrorKind::BadModel)? {
                let key = |one: &Function| (one.domain.clone(), one.name.clone(), one.overload.clone());
                self.functions.retain(|own| key(own) != key(&function));
                self.functions.push(function);
            }
        }
        Ok(self)
    }
}

fn read(path: &Path) -> Result<Vec<Function>> {
    let bytes = std::fs::read(path)?;
    let is_function = bytes.first() == Some(&FUNCTION_NAME);
    let Model { mut functions, graph, opsets, .. } =
        Model::from_bytes(if is_function { in_empty_model(&bytes) } else { bytes.into() })?;
    if !graph.nodes.is_empty() {
        functions.push(Function { opsets, ..as_function(graph) });
    }
    ensure!(
        !functions.is_empty(),
        "it has none; save `to_function_proto()` or `to_model_proto()` of onnxscript"
    );
    Ok(functions)
}

/// A `ModelProto` that holds only this `FunctionProto`, so that it is read as any model's function is.
fn in_empty_model(function: &[u8]) -> Bytes {
    let mut model = [&[MODEL_GRAPH, 0][..], &MODEL_FUNCTION].concat();
    let mut length = function.len();
    while length >= 0x80 {
        model.push(length as u8 | 0x80);
        length >>= 7;
    }
    [&model[..], &[length as u8], function].concat().into()
}

fn as_function(graph: Graph) -> Function {
    let native = graph.initializers.into_iter().map(|(name, tensor)| Node::constant(name, tensor));
    let foreign = graph.foreign_initializers.into_iter().map(|(name, tensor)| {
        Node::new("Constant", [""; 0], [name]).with("value", crate::Attribute::ForeignTensor(tensor))
    });
    Function {
        name: graph.name,
        domain: Function::ANY_DOMAIN.into(),
        inputs: graph.inputs.into_iter().map(|input| input.name).collect(),
        outputs: graph.outputs.into_iter().map(|output| output.name).collect(),
        nodes: native.chain(foreign).chain(graph.nodes).collect(),
        ..Function::default()
    }
}
