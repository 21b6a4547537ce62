//! From the parser's messages to this crate's types.
//!
//! Each function takes the fields that it understands out of its message and keeps the rest as an [`Opaque`].

use crate::model::Files;
use crate::tensors::{Storage, Stored, dtype_from_code, type_code_name};
use crate::{Attribute, Dim, Function, Graph, Model, Node, Opaque, ValueInfo, order};
use anyhow::{Context, Result, ensure};
use onnx_protobuf::attribute_proto::AttributeType;
use onnx_protobuf::tensor_shape_proto::{Dimension, dimension};
use onnx_protobuf::{
    AttributeProto, FunctionProto, GraphProto, Message, ModelProto, NodeProto, OperatorSetIdProto,
    ValueInfoProto, type_proto,
};
use std::collections::BTreeMap;
use std::mem::take;

const NEWEST_IR_VERSION: i64 = 14;

pub fn model(mut proto: ModelProto, storage: &mut Storage) -> Result<Model> {
    let graph_proto = proto.graph.take().context("the file is not an ONNX model: it has no graph")?;
    let mut opsets = opsets(take(&mut proto.opset_import));
    if opsets.is_empty() {
        // The operator sets follow the graph, so they are what a cut at the graph's end loses.
        ensure!(proto.ir_version < 3, "the model names no operator set; download or export it again");
        opsets.insert(String::new(), 1);
    }
    let listed_inputs = graph_proto.input.len();
    let graph = graph(graph_proto, storage)?;
    let mut notes = Vec::new();
    if let weights @ 1.. = listed_inputs - graph.inputs.len() {
        notes.push(format!("{weights} of the listed inputs have initializers and are treated as constants"));
    }
    if proto.ir_version > NEWEST_IR_VERSION {
        notes.push(format!(
            "the file has IR version {}; anything added after version {NEWEST_IR_VERSION} is ignored",
            proto.ir_version
        ));
    }
    let functions = take(&mut proto.functions).into_iter().map(|proto| function(proto, storage));
    Ok(Model {
        functions: functions.collect::<Result<_>>()?,
        ir_version: take(&mut proto.ir_version),
        producer_name: take(&mut proto.producer_name),
        producer_version: take(&mut proto.producer_version),
        metadata: take(&mut proto.metadata_props).into_iter().map(|entry| (entry.key, entry.value)).collect(),
        files: Files(take(&mut storage.sidecars.sources)),
        rest: Opaque::keep(&proto)?,
        opsets,
        graph,
        notes,
    })
}

fn opsets(protos: Vec<OperatorSetIdProto>) -> BTreeMap<String, i64> {
    let mut opsets = BTreeMap::new();
    for proto in protos {
        // The standard says that the highest version counts where a domain is listed twice.
        let version = opsets.entry(domain(proto.domain)).or_insert(proto.version);
        *version = proto.version.max(*version);
    }
    opsets
}

fn domain(name: String) -> String {
    if name == "ai.onnx" { String::new() } else { name }
}

fn function(mut proto: FunctionProto, storage: &mut Storage) -> Result<Function> {
    let mut attributes: BTreeMap<_, _> =
        take(&mut proto.attribute).into_iter().map(|name| (name, None)).collect();
    for mut default in take(&mut proto.attribute_proto) {
        attributes.insert(take(&mut default.name), Some(attribute(&mut default, storage)?));
    }
    Ok(Function {
        nodes: nodes(take(&mut proto.node), storage).with_context(|| format!("function `{}`", proto.name))?,
        name: take(&mut proto.name),
        domain: domain(take(&mut proto.domain)),
        overload: take(&mut proto.overload),
        inputs: take(&mut proto.input),
        outputs: take(&mut proto.output),
        opsets: opsets(take(&mut proto.opset_import)),
        rest: Opaque::keep(&proto)?,
        attributes,
    })
}

fn graph(mut proto: GraphProto, storage: &mut Storage) -> Result<Graph> {
    let value_infos =
        |protos: &mut Vec<_>| take(protos).into_iter().map(value_info).collect::<Result<Vec<_>>>();
    let mut graph = Graph {
        name: take(&mut proto.name),
        nodes: nodes(take(&mut proto.node), storage)?,
        outputs: value_infos(&mut proto.output)?,
        value_info: value_infos(&mut proto.value_info)?,
        ..Graph::default()
    };
    if graph.name == crate::encode::UNNAMED_GRAPH {
        graph.name.clear();
    }
    for mut initializer in take(&mut proto.initializer) {
        let name = take(&mut initializer.name);
        match storage.take_tensor(&mut initializer).with_context(|| format!("initializer `{name}`"))? {
            Stored::Native(tensor) => drop(graph.initializers.insert(name.clone(), tensor)),
            Stored::Foreign(tensor) => drop(graph.foreign_initializers.insert(name.clone(), tensor)),
        }
        if initializer.compute_size() > 0 {
            initializer.name = name;
            proto.initializer.push(initializer);
        }
    }
    for sparse in take(&mut proto.sparse_initializer) {
        let name = sparse.values.name.clone();
        let dense = storage.densify(sparse).with_context(|| format!("sparse initializer `{name}`"))?;
        graph.initializers.insert(name, dense);
    }
    proto.input.retain(|input| !graph.has_initializer(&input.name));
    graph.inputs = value_infos(&mut proto.input)?;
    graph.rest = Opaque::keep(&proto)?;
    Ok(graph)
}

fn nodes(protos: Vec<NodeProto>, storage: &mut Storage) -> Result<Vec<Node>> {
    let mut nodes = protos.into_iter().map(|proto| node(proto, storage)).collect::<Result<_>>()?;
    order::sort(&mut nodes)?;
    Ok(nodes)
}

fn node(mut proto: NodeProto, storage: &mut Storage) -> Result<Node> {
    let mut node = Node::new(take(&mut proto.op_type), take(&mut proto.input), take(&mut proto.output))
        .named(take(&mut proto.name))
        .in_domain(domain(take(&mut proto.domain)));
    node.overload = take(&mut proto.overload);
    for mut rest in take(&mut proto.attribute) {
        let mut name = take(&mut rest.name);
        let value = attribute(&mut rest, storage)
            .with_context(|| format!("attribute `{name}` of node `{}`", node.label()))?;
        if node.is("Constant") && name == "sparse_value" {
            name = "value".into();
        }
        if rest.compute_size() > 0 {
            proto.attribute.push(AttributeProto { name: name.clone(), ..rest });
        }
        node.attributes.insert(name, value);
    }
    node.rest = Opaque::keep(&proto)?;
    Ok(node)
}

fn attribute(proto: &mut AttributeProto, storage: &mut Storage) -> Result<Attribute> {
    if !proto.ref_attr_name.is_empty() {
        return Ok(Attribute::Reference(take(&mut proto.ref_attr_name), Opaque::keep(&take(proto))?));
    }
    let is_text = |bytes: &Vec<u8>| str::from_utf8(bytes).is_ok();
    let value = match attribute_type(proto) {
        AttributeType::INT => Attribute::Int(take(&mut proto.i)),
        AttributeType::FLOAT => Attribute::Float(take(&mut proto.f)),
        AttributeType::INTS => Attribute::Ints(take(&mut proto.ints)),
        AttributeType::FLOATS => Attribute::Floats(take(&mut proto.floats)),
        AttributeType::STRING if is_text(&proto.s) => {
            Attribute::String(String::from_utf8(take(&mut proto.s))?)
        }
        AttributeType::STRINGS if proto.strings.iter().all(is_text) => Attribute::Strings(
            take(&mut proto.strings).into_iter().map(String::from_utf8).collect::<Result<_, _>>()?,
        ),
        AttributeType::TENSOR => match storage.take_tensor(&mut proto.t.take().unwrap_or_default())? {
            Stored::Native(tensor) => Attribute::Tensor(tensor),
            Stored::Foreign(tensor) => Attribute::ForeignTensor(tensor),
        },
        AttributeType::SPARSE_TENSOR => {
            storage.densify(proto.sparse_tensor.take().unwrap_or_default())?.into()
        }
        AttributeType::GRAPH => graph(proto.g.take().unwrap_or_default(), storage)?.into(),
        _ => Attribute::Other(Opaque::keep(&take(proto))?),
    };
    proto.type_ = AttributeType::UNDEFINED.into();
    Ok(value)
}

/// The declared type. The oldest files declare none, so there the field that is set decides.
fn attribute_type(proto: &AttributeProto) -> AttributeType {
    match proto.type_.enum_value() {
        Ok(AttributeType::UNDEFINED) if proto.f != 0.0 => AttributeType::FLOAT,
        Ok(AttributeType::UNDEFINED) if !proto.s.is_empty() => AttributeType::STRING,
        Ok(AttributeType::UNDEFINED) if !proto.ints.is_empty() => AttributeType::INTS,
        Ok(AttributeType::UNDEFINED) if !proto.floats.is_empty() => AttributeType::FLOATS,
        Ok(AttributeType::UNDEFINED) if proto.t.is_some() => AttributeType::TENSOR,
        Ok(AttributeType::UNDEFINED) if proto.g.is_some() => AttributeType::GRAPH,
        Ok(AttributeType::UNDEFINED) => AttributeType::INT,
        declared => declared.unwrap_or(AttributeType::UNDEFINED),
    }
}

fn value_info(mut proto: ValueInfoProto) -> Result<ValueInfo> {
    let mut info = ValueInfo::untyped(take(&mut proto.name));
    if let Some(declared) = proto.type_.as_mut() {
        if let Some(type_proto::Value::TensorType(tensor)) = &mut declared.value {
            info.dtype = dtype_from_code(tensor.elem_type.into());
            info.shape = tensor.shape.take().map(|shape| shape.dim.into_iter().map(dim).collect());
            if info.dtype.is_some() {
                tensor.elem_type = 0;
            }
            if tensor.compute_size() == 0 {
                declared.value = None;
            }
        }
        if declared.compute_size() == 0 {
            proto.type_.clear();
        }
    }
    info.rest = Opaque::keep(&proto)?;
    Ok(info)
}

fn dim(proto: Dimension) -> Dim {
    match proto.value {
        Some(dimension::Value::DimValue(size)) => size.try_into().map_or(Dim::Unknown, Dim::Fixed),
        Some(dimension::Value::DimParam(name)) if !matches!(&*name, "" | "?" | "-1" | "None") => {
            Dim::Named(name)
        }
        _ => Dim::Unknown,
    }
}

/// The name of a declared type that [`value_info`] left uninterpreted.
pub fn foreign_type_name(rest: &Opaque) -> &'static str {
    match &rest.restore::<ValueInfoProto>().unwrap_or_default().type_.value {
        Some(type_proto::Value::TensorType(tensor)) => type_code_name(tensor.elem_type.into()),
        Some(type_proto::Value::SequenceType(_)) => "sequence",
        Some(type_proto::Value::MapType(_)) => "map",
        Some(type_proto::Value::OptionalType(_)) => "optional",
        Some(_) => "sparse tensor",
        None => type_code_name(0),
    }
}
