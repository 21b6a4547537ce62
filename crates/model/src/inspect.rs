//! Describes a model without reading its weights. A model that cannot be built is still described.

use crate::hazards::{Hazard, fp16_hazards};
use crate::packed::{PackedWeights, packed_weights};
use crate::shapes::{InputShapes, settled_shapes, with_doubled};
use anyhow::Result;
use itertools::Itertools;
use serde::Serialize;
use std::collections::{BTreeMap, HashMap, HashSet};
use truexec_import::{Bindings, Imported, labels, nested_nodes, qualified_name, survey};
use truexec_ir::{Graph, Op, ScalarOp, Value};
use truexec_onnx::{Dim, Model, Node, ValueInfo, type_code_name};
use truexec_tensor::{DType, Tensor};

/// What a model is, and what stands between it and an engine.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The tool that wrote it, with its version.
    pub producer: String,
    /// The version of the file format.
    pub ir_version: i64,
    /// The operator set's version for each domain. The standard domain is `ai.onnx`.
    pub opsets: BTreeMap<String, i64>,
    /// The model's keys and values.
    pub metadata: BTreeMap<String, String>,
    /// What the caller supplies.
    pub inputs: Vec<Port>,
    /// What the caller gets.
    pub outputs: Vec<Port>,
    /// The operators of the main graph and its subgraphs, the costliest and then the commonest first.
    pub operators: Vec<OperatorUse>,
    /// The main graph's nodes, in order.
    pub nodes: Vec<NodeSummary>,
    /// The elements of all initializers and large constants.
    pub parameters: u64,
    /// Their bytes, by element type.
    pub weight_bytes: BTreeMap<String, u64>,
    /// The operations of one inference's matmuls and convolutions, at two for a multiply and add.
    /// `None` if sizes are open or a node is blocked; then the hazards and the coverage are not known either.
    /// Where the data chooses a branch, the costlier counts. What has shapes that depend on the data is left out.
    pub flops: Option<u64>,
    /// How much of that is quantized.
    pub quantization: Quantization,
    /// What a plain conversion to FP16 would break.
    pub fp16_hazards: Vec<Hazard>,
    /// Every node that keeps it from being built. With open sizes, only unsupported operators are found.
    pub blockers: Vec<Blocker>,
    /// The nodes that run on the CPU, since their shapes depend on data.
    pub cpu_segment: Vec<String>,
    /// The tensors at which a cut leaves out the blockers and the CPU segment.
    pub cut_at: Vec<String>,
    /// What else a reader should know.
    pub notes: Vec<String>,
}

/// A named tensor.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Port {
    /// Its name.
    pub name: String,
    /// The type of its elements.
    pub dtype: String,
    /// Its sizes as the file declares them: numbers, names or `?`.
    pub declared: Option<Vec<String>>,
    /// Its sizes at the shapes that the model was inspected for.
    pub shape: Option<Vec<usize>>,
}

/// One node of the main graph.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct NodeSummary {
    /// Its label.
    pub name: String,
    /// Its operator.
    pub operator: String,
    /// The tensors that it gives.
    pub outputs: Vec<Port>,
}

/// The nodes of one operator.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct OperatorUse {
    /// The operator, after its domain if that is not the standard one.
    pub name: String,
    /// How many nodes use it.
    pub count: usize,
    /// Their share of [`Inspection::flops`].
    pub flops: u64,
}

/// How much of a model is quantized.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Quantization {
    /// The nodes that quantize a tensor.
    pub quantize_nodes: usize,
    /// The nodes that dequantize one.
    pub dequantize_nodes: usize,
    /// The share of the FLOPs whose operands both come from 8-bit tensors.
    pub flops_share: Option<f64>,
    /// In a model that is quantized at all, the matmuls and convolutions that are not.
    pub float_nodes: Vec<String>,
    /// The weights that are packed in blocks, and meet activations in float.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub packed: Vec<PackedWeights>,
}

/// A node that keeps a model from being built.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Blocker {
    /// Its label.
    pub node: String,
    /// Its operator.
    pub operator: String,
    /// What is wrong.
    pub reason: String,
}

/// Describes `model`. What depends on sizes is there if `shapes` and the model settle those of all inputs.
pub fn inspect(model: &Model, shapes: &InputShapes) -> Result<Inspection> {
    inspect_narrowed(model, shapes, BTreeMap::new())
}

/// Like [`inspect`], for the model of an engine, which stores the weights of `weight_types` in narrower types than those.
#[doc(hidden)]
pub fn inspect_narrowed(
    model: &Model,
    shapes: &InputShapes,
    weight_types: BTreeMap<String, DType>,
) -> Result<Inspection> {
    let (graph, mut notes, shapes) = (&model.graph, model.notes.clone(), settled_shapes(model, shapes));
    let (bindings, mut blockers) =
        (shapes.map(|shapes| Bindings { shapes, weight_types, ..Bindings::default() }), Vec::new());
    let (imported, found) =
        match bindings.as_ref().map(|bindings| survey(model, bindings, &truexec_cpu::evaluate)) {
            Some(Ok((imported, found))) => (Some(imported), found),
            failed => {
                let reason = failed.and_then(Result::err).map(|error| format!("{error:#}"));
                blockers.extend(reason.map(|reason| Blocker {
                    node: graph.name.clone(),
                    operator: "graph".into(),
                    reason,
                }));
                (None, truexec_import::unsupported(model))
            }
        };
    blockers.extend(found.into_iter().map(|found| Blocker {
        reason: found.fault.unwrap_or("the operator is not supported".into()),
        node: found.node,
        operator: found.operator,
    }));
    let whole = imported.as_ref().filter(|_| blockers.is_empty());
    notes.extend(imported.iter().flat_map(|imported| &imported.notes).cloned());
    if model.metadata.contains_key(Model::SYNTHETIC_SCALES) {
        notes.push("the 8-bit scales are made up, so the model is good for timing only".into());
    }
    let (gemms, uncounted) = whole
        .zip(bindings.as_ref())
        .map(|(imported, bindings)| work(model, imported, bindings))
        .unwrap_or_default();
    if uncounted > 0 {
        notes.push(format!(
        "the work leaves out {uncounted} of the matmuls and convolutions, whose shapes depend on the data; `truexec bench` counts them"
    ));
    }
    notes.extend(whole.and(bindings).and_then(|bindings| false_batch(model, bindings)));
    notes.extend(whole.iter().flat_map(|imported| &imported.unbound_inputs).map(|name| {
        format!("the values of `{name}` decide a shape or a branch; given to the build as example inputs they are bound, and less runs on the CPU")
    }));

    let port = |info: &ValueInfo| port(info, imported.as_ref());
    let summarize = |(node, name): (&Node, String)| {
        let outputs = node.outputs.iter().filter(|name| !name.is_empty());
        let outputs = outputs.map(|name| port(&ValueInfo::untyped(name))).collect();
        NodeSummary { name, operator: qualified_name(node), outputs }
    };

    let Weights { parameters, bytes_by_type: weight_bytes } = weights(model);
    let tail = whole.and_then(|imported| imported.tail.as_ref());
    let is_cut_short = tail.is_some() || !blockers.is_empty();
    Ok(Inspection {
        producer: format!("{} {}", model.producer_name, model.producer_version).trim().into(),
        ir_version: model.ir_version,
        opsets: model
            .opsets
            .iter()
            .map(|(domain, &version)| {
                (if domain.is_empty() { "ai.onnx".into() } else { domain.clone() }, version)
            })
            .collect(),
        metadata: model.metadata.clone(),
        inputs: graph.inputs.iter().map(port).collect(),
        outputs: graph.outputs.iter().map(port).collect(),
        operators: operators(&graph.nodes, &gemms),
        nodes: graph.nodes.iter().zip(labels(&graph.nodes)).map(summarize).collect(),
        parameters,
        weight_bytes,
        flops: whole.map(|_| total(&gemms)),
        quantization: quantization(graph, &gemms),
        fp16_hazards: whole.map_or_else(Vec::new, |imported| fp16_hazards(&imported.graph)),
        cpu_segment: tail.iter().flat_map(|tail| tail.nodes()).map(|(label, _)| label.into()).collect(),
        cut_at: imported
            .as_ref()
            .filter(|_| is_cut_short)
            .map_or_else(Vec::new, |imported| imported.frontier(graph)),
        blockers,
        notes,
    })
}

/// A note if the model declares a free batch, but fails at a batch other than that of `bindings`.
fn false_batch(model: &Model, bindings: Bindings) -> Option<String> {
    let batch = model
        .graph
        .inputs
        .iter()
        .find_map(|input| input.shape.as_ref()?.first().filter(|dim| dim.size().is_none()))?;
    let (shapes, size) = with_doubled(&model.graph, &bindings.shapes, batch);
    let blocker =
        survey(model, &Bindings { shapes, ..bindings }, &truexec_cpu::evaluate).ok()?.1.into_iter().next()?;
    Some(format!(
        "the first axis is declared free, but at {size} the model fails in {blocker}; `truexec rebatch` to a dynamic batch may mend it"
    ))
}

fn port(info: &ValueInfo, imported: Option<&Imported>) -> Port {
    let facts = imported.and_then(|imported| imported.tensors.get(&info.name));
    let live = imported.and_then(|imported| imported.live_tensors.get(&info.name));
    Port {
        name: info.name.clone(),
        dtype: facts.or(live).map_or(info.type_name(), |facts| facts.dtype.name()).into(),
        declared: info.shape.as_ref().map(|dims| dims.iter().map(Dim::to_string).collect()),
        shape: facts.map(|facts| facts.shape.clone()),
    }
}

#[derive(Default)]
struct Weights {
    parameters: u64,
    bytes_by_type: BTreeMap<String, u64>,
}

impl Weights {
    fn add(&mut self, type_name: &str, shape: &[usize], bytes: usize) {
        let elements = shape.iter().fold(1u64, |count, &size| count.saturating_mul(size as u64));
        self.parameters = self.parameters.saturating_add(elements);
        *self.bytes_by_type.entry(type_name.into()).or_default() += bytes as u64;
    }
}

fn weights(model: &Model) -> Weights {
    let (mut weights, mut graphs) = (Weights::default(), vec![&model.graph]);
    while let Some(graph) = graphs.pop() {
        graphs.extend(graph.nodes.iter().flat_map(Node::subgraphs));
        let constants = graph.nodes.iter().filter_map(Node::constant_value);
        let large = constants.filter(|tensor| tensor.bytes().len() >= Model::MIN_WEIGHT_BYTES);
        for tensor in graph.initializers.values().cloned().chain(large) {
            weights.add(tensor.dtype().name(), tensor.shape(), tensor.bytes().len());
        }
        for tensor in graph.foreign_initializers.values() {
            weights.add(type_code_name(tensor.type_code), &tensor.shape, tensor.bytes.len());
        }
    }
    // Codes count as the weights that they stand for, and their scales as none.
    for packed in packed_weights(&model.graph) {
        weights.parameters =
            weights.parameters.saturating_sub(packed.elements).saturating_add(packed.weights);
    }
    weights
}

/// A matmul or convolution that runs with each inference.
struct Gemm {
    origin: String,
    flops: u64,
    is_quantized: bool,
    has_float_weights: bool,
}

fn gemms(graph: &Graph) -> Vec<Gemm> {
    let is_eight_bit = |operand: &Value| {
        let dequantizes = |at: &Value| {
            matches!(graph[*at].op, Op::View { .. } | Op::Map(ScalarOp::Mul | ScalarOp::Sub | ScalarOp::Cast))
        };
        // From the first node that is no part of that dequantization on, it is arithmetic of the model's own.
        let sources =
            std::iter::successors(Some(*operand), |at| dequantizes(at).then(|| graph[*at].inputs[0]));
        sources.take(6).any(|at| graph[at].dtype.size() == 1 && graph[at].dtype != DType::Bool)
    };
    let gemm = |value: Value| Gemm {
        origin: graph[value].origins.first().map_or_else(String::new, |origin| origin.to_string()),
        flops: graph.flops(value),
        is_quantized: graph[value].inputs.iter().all(is_eight_bit),
        has_float_weights: graph[value].inputs.iter().any(|input| {
            graph[*input].is_constant
                && !is_eight_bit(input)
                && !matches!(graph[*input].op, Op::Dequantize(_))
        }),
    };
    graph.values().filter(|&value| !graph[value].is_constant && graph.flops(value) > 0).map(gemm).collect()
}

/// The GEMMs of one inference along the costliest branches, and how many nodes of that kind cannot be counted.
fn work(model: &Model, imported: &Imported, bindings: &Bindings) -> (Vec<Gemm>, usize) {
    let (mut model, mut imported, mut tried) = (model.clone(), imported.clone(), HashSet::new());
    loop {
        let put_off: HashSet<_> =
            imported.tail.iter().flat_map(|tail| tail.nodes()).map(|(label, _)| label.to_owned()).collect();
        let mut nodes = labels(&model.graph.nodes).into_iter().zip(&model.graph.nodes);
        let Some(open) =
            nodes.position(|(label, node)| node.is("If") && put_off.contains(&label) && tried.insert(label))
        else {
            let is_left = |label: &str| {
                put_off.contains(label)
                    || label.match_indices('/').any(|(end, _)| put_off.contains(&label[..end]))
            };
            let is_gemm = |node: &Node| {
                ["Conv", "ConvTranspose", "Gemm", "MatMul"].iter().any(|operator| node.is(operator))
            };
            let uncounted = nested_nodes(&model.graph.nodes)
                .iter()
                .filter(|(label, node)| is_gemm(node) && is_left(label))
                .count();
            return (gemms(&imported.graph), uncounted);
        };
        let decided = |condition: bool| {
            let (mut decided, name) = (model.clone(), format!("truexec: {condition}"));
            *decided.graph.nodes[open].inputs.first_mut()? = name.clone();
            decided.graph.initializers.insert(name, Tensor::scalar(DType::Bool, condition));
            let imported = truexec_import::import(&decided, bindings, &truexec_cpu::evaluate).ok()?;
            Some((decided, imported))
        };
        if let Some(costlier) =
            [false, true].into_iter().filter_map(decided).max_by_key(|(_, own)| total(&gemms(&own.graph)))
        {
            (model, imported) = costlier;
        }
    }
}

fn total<'a>(gemms: impl IntoIterator<Item = &'a Gemm>) -> u64 {
    gemms.into_iter().fold(0, |total, gemm| total.saturating_add(gemm.flops))
}

fn operators(nodes: &[Node], gemms: &[Gemm]) -> Vec<OperatorUse> {
    let all =
        nested_nodes(nodes).into_iter().map(|(label, node)| (label, qualified_name(node))).collect_vec();
    let by_label: HashMap<_, _> = all.iter().map(|(label, name)| (label.as_str(), name)).collect();
    // What lies within a function counts for its call.
    let operator = |origin: &str| {
        let mut outwards =
            std::iter::once(origin).chain(origin.rmatch_indices('/').map(|(end, _)| &origin[..end]));
        outwards.find_map(|label| by_label.get(label).copied())
    };
    let work = gemms.iter().into_group_map_by(|gemm| operator(&gemm.origin));
    let uses = all.iter().map(|(_, name)| name).counts().into_iter().map(|(name, count)| OperatorUse {
        name: name.clone(),
        count,
        flops: total(work.get(&Some(name)).into_iter().flatten().copied()),
    });
    uses.sorted_by(|a, b| (b.flops, b.count, &a.name).cmp(&(a.flops, a.count, &b.name))).collect()
}

fn quantization(graph: &truexec_onnx::Graph, gemms: &[Gemm]) -> Quantization {
    let (nodes, packed) = (&graph.nodes, packed_weights(graph));
    let count = |endings: [&str; 2]| {
        nested_nodes(nodes)
            .iter()
            .filter(|(_, node)| endings.iter().any(|ending| node.op_type.ends_with(ending)))
            .count()
    };
    let (quantized, floats): (Vec<_>, Vec<_>) = gemms.iter().partition(|gemm| gemm.is_quantized);
    let (quantize_nodes, dequantize_nodes) =
        (count(["QuantizeLinear", "Quantize"]), count(["DequantizeLinear", "Dequantize"]));
    let has_any = quantize_nodes + dequantize_nodes + quantized.len() > 0;
    // Where only weights are quantized, attention's matmuls have none to be left in float.
    let is_listed = |gemm: &&&Gemm| if packed.is_empty() { has_any } else { gemm.has_float_weights };
    Quantization {
        quantize_nodes,
        dequantize_nodes,
        flops_share: (!gemms.is_empty()).then(|| total(quantized) as f64 / total(gemms) as f64),
        float_nodes: floats.iter().filter(is_listed).map(|gemm| gemm.origin.clone()).unique().collect(),
        packed,
    }
}
