//! From this crate's types to the writer's messages: each function fills in what decoding took out.

use crate::tensors::dtype_to_code;
use crate::wire::{Kind, Payloads, Pieces};
use crate::{Attribute, Dim, ForeignTensor, Function, Graph, Model, Node, ValueInfo};
use anyhow::Result;
use bytes::Bytes;
use onnx_protobuf::attribute_proto::AttributeType;
use onnx_protobuf::tensor_proto::DataLocation;
use onnx_protobuf::tensor_shape_proto::{Dimension, dimension};
use onnx_protobuf::{
    AttributeProto, FunctionProto, GraphProto, Message, ModelProto, NodeProto, OperatorSetIdProto,
    StringStringEntryProto, TensorProto, TensorShapeProto, ValueInfoProto,
};
use std::collections::{BTreeMap, HashMap};
use std::mem::take;
use truexec_tensor::Tensor;

/// ONNX's checker insists that a graph has a name.
pub const UNNAMED_GRAPH: &str = "unnamed";
/// Smaller tensors stay in the model, where other tools' shape inference expects them.
const MIN_EXTERNAL_BYTES: usize = 1024;
/// Lets readers map each tensor by itself.
const EXTERNAL_ALIGNMENT: usize = 4096;

#[derive(Default)]
pub struct Encoder {
    payloads: Payloads,
    /// The name of the file for large tensors, if they are not to be inline.
    sidecar_name: Option<String>,
    pub sidecar: Pieces,
}

impl Encoder {
    pub fn with_sidecar(name: String) -> Self {
        Self { sidecar_name: Some(name), ..Self::default() }
    }

    pub fn encode_model(&mut self, model: &Model) -> Result<Pieces> {
        let proto = ModelProto {
            // Before version 4, every initializer had to be listed as an input.
            ir_version: model.ir_version.max(4),
            opset_import: opsets(&model.opsets),
            producer_name: model.producer_name.clone(),
            producer_version: model.producer_version.clone(),
            metadata_props: model.metadata.iter().map(|(key, value)| entry(key, value)).collect(),
            graph: Some(self.graph(&model.graph)?).into(),
            functions: model
                .functions
                .iter()
                .map(|function| self.function(function))
                .collect::<Result<_>>()?,
            ..model.rest.restore()?
        };
        self.payloads.write(&proto, Kind::Model)
    }

    pub fn encode_tensor(&mut self, name: &str, tensor: &Tensor) -> Result<Pieces> {
        let proto = self.tensor(tensor, TensorProto { name: name.into(), ..TensorProto::new() });
        self.payloads.write(&proto, Kind::Tensor)
    }

    fn function(&mut self, function: &Function) -> Result<FunctionProto> {
        let mut proto = FunctionProto {
            name: function.name.clone(),
            domain: function.domain.clone(),
            overload: function.overload.clone(),
            input: function.inputs.clone(),
            output: function.outputs.clone(),
            node: self.nodes(&function.nodes)?,
            opset_import: opsets(&function.opsets),
            ..function.rest.restore()?
        };
        for (name, default) in &function.attributes {
            match default {
                Some(value) => {
                    proto.attribute_proto.push(self.attribute(name, value, AttributeProto::new())?)
                }
                None => proto.attribute.push(name.clone()),
            }
        }
        Ok(proto)
    }

    fn graph(&mut self, graph: &Graph) -> Result<GraphProto> {
        let value_infos = |infos: &[ValueInfo]| infos.iter().map(value_info).collect::<Result<_>>();
        let mut proto = GraphProto {
            name: if graph.name.is_empty() { UNNAMED_GRAPH.into() } else { graph.name.clone() },
            node: self.nodes(&graph.nodes)?,
            input: value_infos(&graph.inputs)?,
            output: value_infos(&graph.outputs)?,
            value_info: value_infos(&graph.value_info)?,
            ..graph.rest.restore()?
        };
        let mut rests: HashMap<_, _> =
            take(&mut proto.initializer).into_iter().map(|rest| (rest.name.clone(), rest)).collect();
        for (name, tensor) in &graph.initializers {
            let rest = TensorProto { name: name.clone(), ..rests.remove(name).unwrap_or_default() };
            proto.initializer.push(self.tensor(tensor, rest));
        }
        for (name, tensor) in &graph.foreign_initializers {
            proto.initializer.push(TensorProto { name: name.clone(), ..self.foreign_tensor(tensor)? });
        }
        Ok(proto)
    }

    fn nodes(&mut self, nodes: &[Node]) -> Result<Vec<NodeProto>> {
        nodes.iter().map(|node| self.node(node)).collect()
    }

    fn node(&mut self, node: &Node) -> Result<NodeProto> {
        let mut proto = NodeProto {
            name: node.name.clone(),
            op_type: node.op_type.clone(),
            domain: node.domain.clone(),
            overload: node.overload.clone(),
            input: node.inputs.clone(),
            output: node.outputs.clone(),
            ..node.rest.restore()?
        };
        let rests = take(&mut proto.attribute);
        for (name, value) in &node.attributes {
            let rest = rests.iter().find(|rest| rest.name == *name).cloned().unwrap_or_default();
            proto.attribute.push(self.attribute(name, value, rest)?);
        }
        Ok(proto)
    }

    /// The writer omits zeros and empty strings, but ONNX's checker wants them, so those go in by number.
    fn attribute(
        &mut self,
        name: &str,
        value: &Attribute,
        mut proto: AttributeProto,
    ) -> Result<AttributeProto> {
        use AttributeType::*;
        let declared;
        match value {
            Attribute::Float(value) if *value == 0.0 => {
                proto.mut_unknown_fields().add_fixed32(2, value.to_bits());
                declared = FLOAT;
            }
            Attribute::Int(0) => {
                proto.mut_unknown_fields().add_varint(3, 0);
                declared = INT;
            }
            Attribute::String(text) if text.is_empty() => {
                proto.mut_unknown_fields().add_length_delimited(4, Vec::new());
                declared = STRING;
            }
            Attribute::Float(value) => (declared, proto.f) = (FLOAT, *value),
            Attribute::Int(value) => (declared, proto.i) = (INT, *value),
            Attribute::String(text) => (declared, proto.s) = (STRING, text.clone().into()),
            Attribute::Floats(values) => (declared, proto.floats) = (FLOATS, values.clone()),
            Attribute::Ints(values) => (declared, proto.ints) = (INTS, values.clone()),
            Attribute::Strings(texts) => {
                (declared, proto.strings) = (STRINGS, texts.iter().cloned().map(Into::into).collect());
            }
            Attribute::Tensor(tensor) => {
                (declared, proto.t) = (TENSOR, Some(self.tensor(tensor, TensorProto::new())).into());
            }
            Attribute::ForeignTensor(tensor) => {
                (declared, proto.t) = (TENSOR, Some(self.foreign_tensor(tensor)?).into())
            }
            Attribute::Graph(graph) => (declared, proto.g) = (GRAPH, Some(self.graph(graph)?).into()),
            Attribute::Reference(target, rest) => {
                return Ok(AttributeProto {
                    name: name.into(),
                    ref_attr_name: target.clone(),
                    ..rest.restore()?
                });
            }
            Attribute::Other(rest) => return Ok(AttributeProto { name: name.into(), ..rest.restore()? }),
        }
        Ok(AttributeProto { name: name.into(), type_: declared.into(), ..proto })
    }

    fn tensor(&mut self, tensor: &Tensor, rest: TensorProto) -> TensorProto {
        self.store(dtype_to_code(tensor.dtype()), tensor.shape(), tensor.bytes(), rest)
    }

    fn foreign_tensor(&mut self, tensor: &ForeignTensor) -> Result<TensorProto> {
        Ok(self.store(tensor.type_code, &tensor.shape, &tensor.bytes, tensor.rest.restore()?))
    }

    fn store(
        &mut self,
        type_code: i64,
        shape: &[usize],
        bytes: &Bytes,
        mut proto: TensorProto,
    ) -> TensorProto {
        proto.data_type = type_code as i32;
        proto.dims = shape.iter().map(|&size| size as i64).collect();
        match &self.sidecar_name {
            Some(name) if bytes.len() >= MIN_EXTERNAL_BYTES => {
                let offset = self.sidecar.len.next_multiple_of(EXTERNAL_ALIGNMENT);
                self.sidecar.push(vec![0; offset - self.sidecar.len].into());
                self.sidecar.push(bytes.clone());
                proto.data_location = DataLocation::EXTERNAL.into();
                proto.external_data =
                    vec![entry("location", name), entry("offset", offset), entry("length", bytes.len())];
            }
            _ if bytes.is_empty() => {}
            _ => self.payloads.deposit(&mut proto, bytes.clone()),
        }
        proto
    }
}

fn value_info(info: &ValueInfo) -> Result<ValueInfoProto> {
    let mut proto = ValueInfoProto { name: info.name.clone(), ..info.rest.restore()? };
    if let Some(dtype) = info.dtype {
        proto.type_.mut_or_insert_default().mut_tensor_type().elem_type = dtype_to_code(dtype) as i32;
    }
    if let Some(shape) = &info.shape {
        let shape = TensorShapeProto { dim: shape.iter().map(dim).collect(), ..TensorShapeProto::new() };
        proto.type_.mut_or_insert_default().mut_tensor_type().shape = Some(shape).into();
    }
    Ok(proto)
}

fn dim(dim: &Dim) -> Dimension {
    let value = match dim {
        Dim::Fixed(size) => Some(dimension::Value::DimValue(*size as i64)),
        Dim::Named(name) => Some(dimension::Value::DimParam(name.clone())),
        Dim::Unknown => None,
    };
    Dimension { value, ..Dimension::new() }
}

fn opsets(opsets: &BTreeMap<String, i64>) -> Vec<OperatorSetIdProto> {
    let opset = |(domain, &version): (&String, _)| OperatorSetIdProto {
        domain: domain.clone(),
        version,
        ..Default::default()
    };
    opsets.iter().map(opset).collect()
}

fn entry(key: &str, value: impl ToString) -> StringStringEntryProto {
    StringStringEntryProto { key: key.into(), value: value.to_string(), ..Default::default() }
}
