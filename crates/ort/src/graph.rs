//! Reads the runtime's graph into a model. The runtime has no serializer that C can call.
//!
//! Each function relies on its pointer being one that the runtime has lent for the present call.

use crate::api::*;
use crate::memory::Value;
use anyhow::{Context, Result, bail};
use itertools::izip;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr::{null, null_mut};
use truexec_onnx::{
    Attribute, Bytes, Dim, ForeignTensor, Graph, Model, Node, Tensor, ValueInfo, dtype_from_code,
};
use truexec_serve::slice_from_c;

const TYPE_STRING: i64 = 8;

/// Whether a model outlives the call that lent its graph.
#[derive(Clone, Copy, PartialEq)]
pub enum Weights {
    /// It does not, and points into the runtime's memory.
    Borrowed,
    Copied,
}

/// A graph of the runtime's, as a model whose `value_info` has every tensor that its nodes produce.
pub struct Reading {
    pub model: Model,
    /// The runtime's node for each of the model's.
    pub nodes: Vec<*const OrtNode>,
    /// Why a node could not be read whole, by its position.
    pub faults: BTreeMap<usize, String>,
}

pub unsafe fn read(source: *const OrtGraph, weights: Weights) -> Result<Reading> {
    let mut faults = BTreeMap::new();
    // SAFETY: see the top of the file.
    unsafe {
        let mut model = Model::new(read_graph(source, weights, &mut faults)?, 0);
        let count = query(|count| Graph_GetNumOperatorSets(source, count))?;
        let (mut domains, mut versions) = (vec![null(); count], vec![0; count]);
        check(Graph_GetOperatorSets(source, domains.as_mut_ptr(), versions.as_mut_ptr(), count))?;
        model.opsets = izip!(domains, versions).map(|(domain, version)| (owned(domain), version)).collect();
        model.set_opset(model.opset());
        Ok(Reading { model, nodes: list(source, Graph_GetNumNodes, Graph_GetNodes)?, faults })
    }
}

unsafe fn read_graph(
    source: *const OrtGraph,
    weights: Weights,
    faults: &mut BTreeMap<usize, String>,
) -> Result<Graph> {
    let mut graph = Graph::default();
    // SAFETY: see the top of the file.
    unsafe {
        for input in list(source, Graph_GetNumInputs, Graph_GetInputs)? {
            if !query(|is_constant| ValueInfo_IsConstantInitializer(input, is_constant))? {
                graph.inputs.push(value_info(input)?);
            }
        }
        for (position, source) in list(source, Graph_GetNumNodes, Graph_GetNodes)?.into_iter().enumerate() {
            let mut node = wiring(source)?;
            if let Err(error) = read_contents(source, &mut node, &mut graph, weights) {
                faults.insert(position, format!("{error:#}"));
            }
            graph.nodes.push(node);
            for output in list(source, Node_GetNumOutputs, Node_GetOutputs)?
                .into_iter()
                .filter(|output| !output.is_null())
            {
                graph.value_info.push(value_info(output)?);
            }
        }
        for output in list(source, Graph_GetNumOutputs, Graph_GetOutputs)? {
            graph.outputs.push(value_info(output)?);
            add_if_constant(output, &mut graph, weights)?;
        }
    }
    Ok(graph)
}

/// The node without its attributes.
pub unsafe fn wiring(source: *const OrtNode) -> Result<Node> {
    // SAFETY: see the top of the file. An omitted input or output is null.
    unsafe {
        let name = |value: *const OrtValueInfo| {
            if value.is_null() { Ok(String::new()) } else { text(value, GetValueInfoName) }
        };
        let names = |values: Vec<_>| values.into_iter().map(name).collect::<Result<Vec<_>>>();
        let inputs = names(list(source, Node_GetNumInputs, Node_GetInputs)?)?;
        let outputs = names(list(source, Node_GetNumOutputs, Node_GetOutputs)?)?;
        let node = Node::new(text(source, Node_GetOperatorType)?, inputs, outputs);
        Ok(node.named(text(source, Node_GetName)?).in_domain(text(source, Node_GetDomain)?))
    }
}

/// Gives `node` its attributes, and `graph` the weights that it reads.
unsafe fn read_contents(
    source: *const OrtNode,
    node: &mut Node,
    graph: &mut Graph,
    weights: Weights,
) -> Result<()> {
    // SAFETY: see the top of the file.
    unsafe {
        // Subgraphs come first, so that what they take from outside is known even if the rest fails.
        let count = query(|count| Node_GetNumSubgraphs(source, count))?;
        let (mut subgraphs, mut names, mut faults) =
            (vec![null(); count], vec![null(); count], BTreeMap::new());
        if count > 0 {
            check(Node_GetSubgraphs(source, subgraphs.as_mut_ptr(), count, names.as_mut_ptr()))?;
        }
        for (subgraph, name) in izip!(subgraphs, names) {
            node.attributes.insert(owned(name), read_graph(subgraph, weights, &mut faults)?.into());
        }
        if let Some((_, fault)) = faults.pop_first() {
            bail!(fault);
        }
        let inputs = list(source, Node_GetNumInputs, Node_GetInputs)?;
        let implicit = list(source, Node_GetNumImplicitInputs, Node_GetImplicitInputs)?;
        for input in inputs.into_iter().chain(implicit).filter(|input| !input.is_null()) {
            add_if_constant(input, graph, weights)?;
        }
        for source in list(source, Node_GetNumAttributes, Node_GetAttributes)? {
            let name = text(source, OpAttr_GetName)?;
            let value =
                read_attribute(source).with_context(|| format!("cannot read the attribute `{name}`"))?;
            node.attributes.extend(value.map(|value| (name, value)));
        }
    }
    Ok(())
}

unsafe fn add_if_constant(source: *const OrtValueInfo, graph: &mut Graph, weights: Weights) -> Result<()> {
    // SAFETY: see the top of the file.
    unsafe {
        let name = text(source, GetValueInfoName)?;
        let is_own_constant = query(|is_constant| ValueInfo_IsConstantInitializer(source, is_constant))?
            && !query(|is_outer| ValueInfo_IsFromOuterScope(source, is_outer))?;
        if is_own_constant && !graph.has_initializer(&name) {
            match read_tensor(query(|value| ValueInfo_GetInitializerValue(source, value))?, weights)? {
                Attribute::ForeignTensor(tensor) => drop(graph.foreign_initializers.insert(name, tensor)),
                Attribute::Tensor(tensor) => drop(graph.initializers.insert(name, tensor)),
                _ => unreachable!("a tensor was read"),
            }
        }
    }
    Ok(())
}

unsafe fn read_tensor(source: *const OrtValue, weights: Weights) -> Result<Attribute> {
    // SAFETY: see the top of the file. Initializers are on the host, and a borrowed model is dropped in time.
    unsafe {
        if query(|code| GetTensorElementTypeAndShapeDataReference(source, code, &mut null(), &mut 0))? as i64
            == TYPE_STRING
        {
            bail!("tensors of strings are not supported");
        }
        let Value { type_code, shape, buffer } = Value::new(source)?;
        let bytes = slice_from_c(buffer.address as *const u8, buffer.bytes, "a weight")?;
        let bytes = if weights == Weights::Copied {
            Bytes::copy_from_slice(bytes)
        } else {
            Bytes::from_static(bytes)
        };
        Ok(match dtype_from_code(type_code) {
            Some(dtype) => Attribute::Tensor(Tensor::from_bytes(dtype, shape, bytes)?),
            None => Attribute::ForeignTensor(ForeignTensor::new(type_code, shape, bytes)),
        })
    }
}

/// `None` for a subgraph.
unsafe fn read_attribute(source: *const OrtOpAttr) -> Result<Option<Attribute>> {
    let lossy = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    // SAFETY: see the top of the file. The value of a tensor is ours.
    unsafe {
        let kind = query(|kind| OpAttr_GetType(source, kind))?;
        Ok(Some(match kind {
            attribute::INT => elements::<i64>(source, kind)?[0].into(),
            attribute::INTS => elements::<i64>(source, kind)?.into(),
            attribute::FLOAT => elements::<f32>(source, kind)?[0].into(),
            attribute::FLOATS => elements::<f32>(source, kind)?.into(),
            // An engine within an EPContext node is no text, so it is kept as bytes.
            attribute::STRING => match String::from_utf8(elements(source, kind)?) {
                Ok(text) => text.into(),
                Err(binary) => Tensor::new([binary.as_bytes().len()], binary.into_bytes())?.into(),
            },
            attribute::STRINGS => {
                let texts = elements::<u8>(source, kind)?;
                texts
                    .split_inclusive(|&byte| byte == 0)
                    .map(|text| lossy(&text[..text.len() - 1]))
                    .collect::<Vec<_>>()
                    .into()
            }
            attribute::TENSOR => {
                let value = query(|value| OpAttr_GetTensorAttributeAsOrtValue(source, value))?;
                let tensor = read_tensor(value, Weights::Copied);
                ReleaseValue(value);
                tensor?
            }
            attribute::GRAPH => return Ok(None),
            _ => bail!("its kind is not supported"),
        }))
    }
}

unsafe fn elements<T: Clone + Default>(source: *const OrtOpAttr, kind: c_int) -> Result<Vec<T>> {
    let mut bytes = 0;
    // SAFETY: see the top of the file. Given no room, the call fails and says how much it needs.
    unsafe {
        let counted = check(ReadOpAttr(source, kind, null_mut(), 0, &mut bytes));
        if bytes == 0 {
            return counted.map(|()| Vec::new());
        }
        let mut elements = vec![T::default(); bytes.div_ceil(size_of::<T>())];
        check(ReadOpAttr(source, kind, elements.as_mut_ptr().cast(), bytes, &mut bytes)).map(|()| elements)
    }
}

/// It has a type only if it is a tensor of one that engines take.
unsafe fn value_info(source: *const OrtValueInfo) -> Result<ValueInfo> {
    // SAFETY: see the top of the file.
    unsafe {
        let mut value = ValueInfo::untyped(text(source, GetValueInfoName)?);
        let info = query(|info| GetValueInfoTypeInfo(source, info)).unwrap_or(null());
        if info.is_null() || query(|kind| GetOnnxTypeFromTypeInfo(info, kind))? != TYPE_TENSOR {
            return Ok(value);
        }
        let tensor = query(|tensor| CastTypeInfoToTensorInfo(info, tensor))?;
        value.dtype = dtype_from_code(query(|code| GetTensorElementType(tensor, code))?.into());
        if TensorTypeAndShape_HasShape(tensor) {
            let names = list(tensor, GetDimensionsCount, GetSymbolicDimensions)?;
            let mut sizes = vec![0; names.len()];
            check(GetDimensions(tensor, sizes.as_mut_ptr(), sizes.len()))?;
            let dim = |(size, name): (i64, _)| match (size.try_into(), owned(name)) {
                (Ok(size), _) => Dim::Fixed(size),
                (_, name) if name.is_empty() || name == "?" => Dim::Unknown,
                (_, name) => Dim::Named(name),
            };
            value.shape = Some(izip!(sizes, names).map(dim).collect());
        }
        Ok(value)
    }
}
