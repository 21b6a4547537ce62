//! A float model with what is known about its tensors, and the GEMMs in it that 8 bits could serve.

use crate::weights::Weights;
use anyhow::{Result, ensure};
use std::collections::{BTreeMap, HashMap};
use truexec_error::{ErrorKind, OrKind};
use truexec_import::{Bindings, Facts, Resolved, import, labels};
use truexec_model::InputShapes;
use truexec_onnx::{Model, Node};
use truexec_plan::MIN_GROUP_CHANNELS;
use truexec_tensor::{DType, Tensor};

/// A matmul with fewer inputs or outputs than this does not fill one tensor-core instruction.
const MIN_FEATURES: usize = 16;

pub struct Network {
    pub model: Model,
    pub shapes: InputShapes,
    pub labels: Vec<String>,
    /// The convolutions and the matmuls with weights, in the model's order.
    pub gemms: Vec<Gemm>,
    /// Those that cannot be quantized, each with the reason.
    pub unfit: Vec<(usize, &'static str)>,
    tensors: BTreeMap<String, Facts>,
    makers: HashMap<String, usize>,
    readers: HashMap<String, Vec<usize>>,
}

/// A matmul or a convolution, which is an implicit GEMM, of its first input with constant weights.
pub struct Gemm {
    pub node: usize,
    pub weights: Weights,
    pub is_convolution: bool,
    /// Why 8 bits would not make it faster, if they would not.
    pub too_small: Option<&'static str>,
}

/// The constant that is added to each of a GEMM's outputs.
pub struct Bias {
    /// The node that adds it.
    pub node: usize,
    /// The input of that node that is the bias, or that could be one.
    pub position: usize,
    pub values: Tensor,
}

pub fn is_gemm(node: &Node) -> bool {
    ["Conv", "ConvTranspose", "Gemm", "MatMul"].iter().any(|operator| node.is(operator))
}

/// The model's tensors. A live one has its bounds, and one behind a CPU segment its shape in the sample of `bindings`.
fn all_tensors(model: &Model, bindings: &Bindings) -> Result<BTreeMap<String, Facts>> {
    let imported = import(model, bindings, &truexec_cpu::evaluate).or_kind(ErrorKind::UnsupportedModel)?;
    let mut tensors = BTreeMap::new();
    if let Some((tail, inputs)) =
        imported.tail.as_ref().filter(|tail| tail.has_gemms()).zip(imported.inputs_from(bindings))
    {
        let mut handed = truexec_cpu::evaluate(&imported.graph, &inputs)?;
        let counts = handed.pop_if(|_| imported.live.has_counts);
        if imported.live.output_shapes(&Resolved::default(), counts.as_ref()).is_err() {
            return all_tensors(model, &Bindings { waits_for_data: true, ..bindings.clone() });
        }
        tensors = tail.tensors(&handed, &truexec_cpu::evaluate)?;
    }
    tensors.extend(imported.tensors.into_iter().chain(imported.live_tensors));
    Ok(tensors)
}

impl Network {
    /// `prefix` is what the labels of a branch start with.
    pub fn new(model: &Model, bindings: &Bindings, prefix: &str) -> Result<Self> {
        let graph = &model.graph;
        ensure!(
            !model.is_quantized(),
            ErrorKind::UnsupportedModel
                .error("the model is quantized already; build it as it is, or start from the float model")
        );
        let tensors = all_tensors(model, bindings)?;
        let input_shape = |name: &String| Some((name.clone(), tensors.get(name)?.shape.clone()));
        let mut network = Self {
            model: model.clone(),
            shapes: graph.inputs.iter().filter_map(|input| input_shape(&input.name)).collect(),
            labels: labels(&graph.nodes).into_iter().map(|label| format!("{prefix}{label}")).collect(),
            gemms: Vec::new(),
            unfit: Vec::new(),
            tensors,
            makers: HashMap::new(),
            readers: HashMap::new(),
        };
        let live: Vec<_> =
            (0..).zip(&graph.nodes).zip(graph.live_nodes()).filter(|(_, is_live)| *is_live).collect();
        for &((position, node), _) in &live {
            network.makers.extend(node.outputs.iter().map(|name| (name.clone(), position)));
            node.reads().for_each(|name| network.readers.entry(name.into()).or_default().push(position));
        }
        for ((position, _), _) in live {
            match network.gemm(position) {
                Some(Ok(gemm)) => network.gemms.push(gemm),
                Some(Err(reason)) => network.unfit.push((position, reason)),
                None => {}
            }
        }
        Ok(network)
    }

    pub fn node(&self, position: usize) -> &Node {
        &self.model.graph.nodes[position]
    }

    pub fn facts(&self, name: &str) -> Option<&Facts> {
        self.tensors.get(name)
    }

    /// The facts of a float tensor that depends on the model's inputs.
    pub fn activation(&self, name: &str) -> Option<&Facts> {
        let is_float = |dtype| matches!(dtype, DType::F32 | DType::F16 | DType::Bf16);
        self.facts(name)
            .filter(|facts| !facts.is_constant && is_float(facts.dtype) && !facts.shape.contains(&0))
    }

    pub fn maker(&self, name: &str) -> Option<usize> {
        self.makers.get(name).copied()
    }

    pub fn readers(&self, name: &str) -> &[usize] {
        self.readers.get(name).map_or(&[], Vec::as_slice)
    }

    /// Whether the caller or a subgraph sees the tensor, whose values must then stay as they are.
    pub fn is_exposed(&self, name: &str) -> bool {
        self.model.graph.outputs.iter().any(|output| output.name == name)
            || self.readers(name).iter().any(|&reader| self.node(reader).subgraphs().next().is_some())
    }

    /// A GEMM's bias, if it has one that can be changed. A node that could take one has zeros.
    pub fn bias(&self, gemm: &Gemm) -> Option<Bias> {
        let (own, outputs) = (self.node(gemm.node), gemm.weights.outputs());
        let is_one = |factor| own.float(factor).is_none_or(|factor| factor == 1.0);
        let (node, position) = match (own.op_type.as_str(), self.readers(&own.outputs[0])) {
            ("Conv" | "ConvTranspose" | "Gemm", _) if is_one("alpha") && is_one("beta") => (gemm.node, 2),
            ("MatMul", &[sum]) if self.node(sum).is("Add") && !self.is_exposed(&own.outputs[0]) => {
                (sum, usize::from(self.node(sum).inputs[0] == own.outputs[0]))
            }
            _ => return None,
        };
        let values = match self.node(node).input(position) {
            Some(name) => self.stored(name).filter(|(_, is_transposed)| !is_transposed)?.0,
            None => Tensor::new([outputs], vec![0f32; outputs]).ok()?,
        };
        let is_per_output = values.len() == outputs && values.shape().last() == Some(&outputs);
        is_per_output.then_some(Bias { node, position, values })
    }

    /// The stored tensor that `name` is, and whether it is the transpose of that matrix.
    fn stored(&self, name: &str) -> Option<(Tensor, bool)> {
        let Some(maker) = self.maker(name).map(|position| self.node(position)) else {
            return Some((self.model.graph.initializers.get(name)?.clone(), false));
        };
        if maker.is("Constant") {
            return Some((maker.constant_value()?, false));
        }
        ["Identity", "Cast", "Transpose"].iter().find(|operator| maker.is(operator))?;
        let (tensor, is_transposed) = self.stored(maker.input(0)?)?;
        if maker.is("Transpose") {
            let swaps = maker.ints("perm").is_none_or(|order| order == [1, 0]);
            return (swaps && tensor.shape().len() == 2).then_some((tensor, !is_transposed));
        }
        let dtype = self.facts(name)?.dtype;
        let tensor = if dtype == tensor.dtype() { tensor } else { truexec_cpu::cast(&tensor, dtype).ok()? };
        Some((tensor, is_transposed))
    }

    fn gemm(&self, position: usize) -> Option<Result<Gemm, &'static str>> {
        let node = self.node(position);
        let is_convolution = node.is("Conv") || node.is("ConvTranspose");
        is_gemm(node).then_some(())?;
        let (input, weights) = (node.input(0)?, node.input(1)?);
        let is_constant = |name| self.facts(name).is_some_and(|facts| facts.is_constant);
        match (is_constant(input), is_constant(weights)) {
            (true, true) => return None,
            (false, false) if !is_convolution => return None,
            (true, false) => return Some(Err("its weights are its first input")),
            _ => {}
        }
        Some(self.weighted(position, is_convolution))
    }

    fn weighted(&self, position: usize, is_convolution: bool) -> Result<Gemm, &'static str> {
        let node = self.node(position);
        self.facts(&node.outputs[0]).ok_or("it follows a shape that depends on the data")?;
        self.activation(&node.inputs[0]).ok_or("its input is no tensor of 16-bit or 32-bit floats")?;
        let (tensor, is_transposed) = self.stored(&node.inputs[1]).ok_or("its weights are computed")?;
        let groups = node.int("group").map_or(1, |groups| groups as usize);
        match node.op_type.as_str() {
            _ if tensor.is_empty() => return Err("its weights are empty"),
            "ConvTranspose" if groups > 1 => return Err("it is transposed and has groups"),
            "Gemm" if node.int("transA") == Some(1) => return Err("its input is transposed"),
            "MatMul" if tensor.shape().len() != 2 => return Err("its weights are not a matrix"),
            _ => {}
        }
        let outputs_first = node.is("Conv") || node.int("transB") == Some(1);
        let weights = Weights::new(tensor, outputs_first != is_transposed, is_transposed, groups);
        let too_small = if is_convolution {
            (groups > 1 && weights.inputs() / groups < MIN_GROUP_CHANNELS)
                .then_some("a depthwise convolution does not use tensor cores")
        } else {
            (weights.inputs().min(weights.outputs()) < MIN_FEATURES)
                .then_some("it has fewer than 16 inputs or outputs")
        };
        Ok(Gemm { node: position, weights, is_convolution, too_small })
    }
}
