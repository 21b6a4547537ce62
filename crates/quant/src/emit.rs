//! Writes Q/DQ nodes into a model. Every name that it had keeps its node or its tensor.

use crate::Format;
use crate::network::{Network, Product};
use crate::placement::{Group, Member};
use crate::scales::Scales;
use crate::weights::{Rounded, scale_for};
use anyhow::{Context, Result};
use std::collections::{HashMap, HashSet};
use truexec_import::Facts;
use truexec_onnx::{Graph, Model, Node};
use truexec_tensor::{DType, Tensor};

/// A model that is being given Q/DQ nodes. New nodes are appended, so the others keep their positions.
pub struct Emitter<'a> {
    network: &'a Network,
    format: Format,
    pub model: Model,
    taken: HashSet<String>,
    /// The dequantized form of each weight that was not smoothed, which other nodes may share.
    shared_weights: HashMap<(String, usize), String>,
}

fn reserve(graph: &Graph, taken: &mut HashSet<String>) {
    taken.extend(graph.defined_names().map(String::from));
    taken.extend(graph.nodes.iter().map(|node| node.name.clone()));
    graph.nodes.iter().flat_map(Node::subgraphs).for_each(|inner| reserve(inner, taken));
}

impl<'a> Emitter<'a> {
    pub fn new(network: &'a Network, format: Format) -> Self {
        let mut taken = HashSet::new();
        reserve(&network.model.graph, &mut taken);
        Self { network, format, model: network.model.clone(), taken, shared_weights: HashMap::new() }
    }

    /// Quantizes the members of a group, and has their readers take the result.
    pub fn activations(&mut self, group: &Group, scales: &Scales) -> Result<()> {
        for member in &group.members {
            let copy = self.round_trip(group, member, scales, member.is_source)?;
            let restored = match scales.strength {
                Some(_) => self.multiply(group, member, &copy, "restored", member.select(&scales.factors))?,
                None => copy.clone(),
            };
            self.redirect(member, &copy, &restored);
        }
        Ok(())
    }

    /// A member after Q and DQ, still smoothed. One that is made of smoothed members needs no smoothing.
    pub fn round_trip(
        &mut self,
        group: &Group,
        member: &Member,
        scales: &Scales,
        needs_smoothing: bool,
    ) -> Result<String> {
        let (name, dtype) = (member.name, self.facts(member)?.dtype);
        let mut smoothed = name.to_owned();
        if needs_smoothing && scales.strength.is_some() {
            let inverses = member.select(&scales.factors).iter().map(|factor| 1.0 / factor).collect();
            smoothed = self.multiply(group, member, name, "smoothed", inverses)?;
        }
        let [scale, zero] =
            self.parameters(name, &[], vec![scale_for(scales.range, self.format, dtype)], dtype)?;
        let quantized =
            self.add(Node::new("QuantizeLinear", [&smoothed, &scale, &zero], [format!("{name}_quantized")]));
        Ok(self.add(Node::new("DequantizeLinear", [quantized, scale, zero], [format!("{name}_dequantized")])))
    }

    /// Multiplies each channel of `tensor`, which is a form of `member`, by its factor.
    fn multiply(
        &mut self,
        group: &Group,
        member: &Member,
        tensor: &str,
        role: &str,
        factors: Vec<f32>,
    ) -> Result<String> {
        let (facts, name) = (self.facts(member)?, format!("{}_{role}", member.name));
        let mut shape = vec![1; if group.is_image { facts.shape.len() - 1 } else { 1 }];
        shape[0] = factors.len();
        let factors = self.floats(&format!("{name}_factors"), &shape, factors, facts.dtype)?;
        Ok(self.add(Node::new("Mul", [tensor, &factors], [name])))
    }

    fn facts(&self, member: &Member) -> Result<&'a Facts> {
        self.network.facts(member.name).with_context(|| format!("the type of `{}` is not known", member.name))
    }

    fn redirect(&mut self, member: &Member, copy: &str, restored: &str) {
        let nodes = &mut self.model.graph.nodes;
        member.products.iter().for_each(|product| nodes[product.node].inputs[0] = copy.into());
        for (readers, replacement) in [(&member.movers, copy), (&member.others, restored)] {
            for &reader in readers {
                let inputs = nodes[reader].inputs.iter_mut();
                inputs.filter(|input| *input == member.name).for_each(|input| *input = replacement.into());
            }
        }
    }

    /// Gives a product its 8-bit weights. Returns whether a bias now makes up for their shift.
    pub fn weights(&mut self, product: &Product, mut rounded: Rounded, is_smoothed: bool) -> Result<bool> {
        let shift = rounded.shift.take();
        self.model.graph.nodes[product.node].inputs[1] = self.dequantized(product, rounded, is_smoothed)?;
        shift.map_or(Ok(false), |shift| self.correct_bias(product, &shift))
    }

    /// The tensor that holds a product's rounded weights.
    pub fn dequantized(&mut self, product: &Product, rounded: Rounded, is_smoothed: bool) -> Result<String> {
        let (name, dtype) = (&self.network.node(product.node).inputs[1], product.weights.tensor.dtype());
        let key = (name.clone(), rounded.axis);
        let dequantized = match self.shared_weights.get(&key).filter(|_| !is_smoothed) {
            Some(shared) => shared.clone(),
            None => {
                let data = self.initializer(&format!("{name}_quantized"), rounded.data);
                let [scale, zero] = self.parameters(name, &[rounded.scales.len()], rounded.scales, dtype)?;
                let node =
                    Node::new("DequantizeLinear", [data, scale, zero], [format!("{name}_dequantized")]);
                self.add(node.with("axis", rounded.axis as i64))
            }
        };
        if !is_smoothed {
            self.shared_weights.insert(key, dequantized.clone());
        }
        Ok(dequantized)
    }

    fn correct_bias(&mut self, product: &Product, shift: &[f32]) -> Result<bool> {
        let Some((node, position)) = bias_slot(self.network, product) else { return Ok(false) };
        let dtype = product.weights.tensor.dtype();
        let (name, bias) = match self.network.node(node).input(position) {
            Some(name) => (name.to_owned(), self.network.constant(name)),
            None => (
                format!("{}_bias", self.network.labels[node]),
                Tensor::new([shift.len()], vec![0f32; shift.len()]).ok(),
            ),
        };
        let is_per_output =
            |bias: &Tensor| bias.len() == shift.len() && bias.shape().last() == Some(&shift.len());
        let Some(bias) = bias.filter(is_per_output).map(|bias| bias.cast(DType::F32)) else {
            return Ok(false);
        };
        let corrected = bias.values::<f32>()?.iter().zip(shift).map(|(bias, shift)| bias - shift).collect();
        let corrected = self.floats(&format!("{name}_corrected"), bias.shape(), corrected, dtype)?;
        let inputs = &mut self.model.graph.nodes[node].inputs;
        inputs.resize(inputs.len().max(position + 1), String::new());
        inputs[position] = corrected;
        Ok(true)
    }

    /// The finished model, at an opset that has its Q/DQ nodes.
    pub fn finish(self) -> Result<Model> {
        let mut model = self.model;
        model.graph.sort()?;
        model.graph.remove_unused();
        let is_all_f32 =
            self.network.products.iter().all(|product| product.weights.tensor.dtype() == DType::F32);
        let opset = if self.format == Format::Int8 && is_all_f32 { 13 } else { 19 };
        truexec_model::raise_opset(&mut model, opset, &self.network.shapes)?;
        Ok(model)
    }

    fn parameters(
        &mut self,
        name: &str,
        shape: &[usize],
        scales: Vec<f32>,
        dtype: DType,
    ) -> Result<[String; 2]> {
        let zeros = Tensor::from_bytes(self.format.dtype(), shape, vec![0; scales.len()])?;
        Ok([
            self.floats(&format!("{name}_scale"), shape, scales, dtype)?,
            self.initializer(&format!("{name}_zero_point"), zeros),
        ])
    }

    fn floats(&mut self, name: &str, shape: &[usize], values: Vec<f32>, dtype: DType) -> Result<String> {
        Ok(self.initializer(name, Tensor::new(shape, values)?.cast(dtype)))
    }

    pub fn initializer(&mut self, name: &str, value: Tensor) -> String {
        let name = self.fresh(name);
        self.model.graph.initializers.insert(name.clone(), value);
        name
    }

    /// Appends `node` under a name like that of its output, which is made unique and returned.
    pub fn add(&mut self, mut node: Node) -> String {
        let output = self.fresh(&node.outputs[0]);
        (node.name, node.outputs) = (output.clone(), vec![output.clone()]);
        self.model.graph.nodes.push(node);
        output
    }

    pub fn fresh(&mut self, wanted: &str) -> String {
        let (mut name, mut number) = (wanted.to_owned(), 1);
        while !self.taken.insert(name.clone()) {
            number += 1;
            name = format!("{wanted}_{number}");
        }
        name
    }
}

/// The node that adds a product's bias, and the position of the input that is or could be that bias.
fn bias_slot(network: &Network, product: &Product) -> Option<(usize, usize)> {
    let node = network.node(product.node);
    let is_one = |factor| node.float(factor).is_none_or(|factor| factor == 1.0);
    match (node.op_type.as_str(), network.readers(&node.outputs[0])) {
        ("Conv" | "Gemm", _) if is_one("alpha") && is_one("beta") => Some((product.node, 2)),
        ("MatMul", &[sum]) if network.node(sum).is("Add") && !network.is_exposed(&node.outputs[0]) => {
            Some((sum, usize::from(network.node(sum).inputs[0] == node.outputs[0])))
        }
        _ => None,
    }
}
