//! Writes Q/DQ nodes into a model. Every name that it had keeps its node or its tensor.

use crate::Format;
use crate::network::{Network, Product};
use crate::placement::{Group, Member};
use crate::scales::Scales;
use crate::weights::{Rounded, scale_for};
use anyhow::{Context, Result};
use std::collections::{HashMap, HashSet};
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
            let facts = self.network.facts(member.name).context("a quantized tensor has no facts")?;
            let (name, dtype) = (member.name, facts.dtype);
            let trailing = if group.is_image { facts.shape.len() - 2 } else { 0 };
            let factors = scales.strength.map(|_| member.select(&scales.factors));
            let multiply = |emitter: &mut Self, tensor: &str, role: &str, factors: Vec<f32>| {
                let shape = [vec![factors.len()], vec![1; trailing]].concat();
                let factors = emitter.floats(&format!("{name}_{role}_factors"), &shape, factors, dtype)?;
                anyhow::Ok(emitter.add(Node::new("Mul", [tensor, &factors], [format!("{name}_{role}")])))
            };
            let smoothed = match factors.as_ref().filter(|_| member.is_source) {
                Some(factors) => {
                    multiply(self, name, "smoothed", factors.iter().map(|factor| 1.0 / factor).collect())?
                }
                None => name.to_owned(),
            };
            let [scale, zero] =
                self.parameters(name, &[], vec![scale_for(scales.range, self.format, dtype)], dtype)?;
            let quantized = self.add(Node::new(
                "QuantizeLinear",
                [&smoothed, &scale, &zero],
                [format!("{name}_quantized")],
            ));
            let copy = self.add(Node::new(
                "DequantizeLinear",
                [quantized, scale, zero],
                [format!("{name}_dequantized")],
            ));
            let restored = match factors {
                Some(factors) => multiply(self, &copy, "restored", factors)?,
                None => copy.clone(),
            };
            self.redirect(member, &copy, &restored);
        }
        Ok(())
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
    pub fn weights(&mut self, product: &Product, rounded: Rounded, is_smoothed: bool) -> Result<bool> {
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
        self.model.graph.nodes[product.node].inputs[1] = dequantized;
        rounded.shift.map_or(Ok(false), |shift| self.correct_bias(product, &shift))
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
