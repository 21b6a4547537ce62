//! Writes Q/DQ nodes into a model. Every name that it had keeps its node or its tensor.

use crate::Format;
use crate::network::{Bias, Gemm, Network};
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
    /// `taken` holds the names that the graphs around it use.
    pub fn new(network: &'a Network, format: Format, mut taken: HashSet<String>) -> Self {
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
        member.gemms.iter().for_each(|gemm| nodes[gemm.node].inputs[0] = copy.into());
        for (readers, replacement) in [(&member.movers, copy), (&member.others, restored)] {
            for &reader in readers {
                let inputs = nodes[reader].inputs.iter_mut();
                inputs.filter(|input| *input == member.name).for_each(|input| *input = replacement.into());
            }
        }
    }

    /// Gives a GEMM its 8-bit weights.
    pub fn weights(&mut self, gemm: &Gemm, rounded: Rounded, is_smoothed: bool) -> Result<()> {
        self.model.graph.nodes[gemm.node].inputs[1] = self.dequantized(gemm, rounded, is_smoothed)?;
        Ok(())
    }

    /// The tensor that holds a GEMM's rounded weights.
    pub fn dequantized(&mut self, gemm: &Gemm, rounded: Rounded, is_smoothed: bool) -> Result<String> {
        let (name, dtype) = (&self.network.node(gemm.node).inputs[1], gemm.weights.tensor.dtype());
        let axis = gemm.weights.output_axis();
        let key = (name.clone(), axis);
        let dequantized = match self.shared_weights.get(&key).filter(|_| !is_smoothed) {
            Some(shared) => shared.clone(),
            None => {
                let data = self.initializer(&format!("{name}_quantized"), gemm.weights.as_read(&rounded)?);
                let [scale, zero] = self.parameters(name, &[rounded.scales.len()], rounded.scales, dtype)?;
                let node =
                    Node::new("DequantizeLinear", [data, scale, zero], [format!("{name}_dequantized")]);
                self.add(node.with("axis", axis as i64))
            }
        };
        if !is_smoothed {
            self.shared_weights.insert(key, dequantized.clone());
        }
        Ok(dequantized)
    }

    /// Takes `shift` from a GEMM's bias.
    pub fn correct_bias(&mut self, gemm: &Gemm, shift: &[f32]) -> Result<()> {
        let Bias { node, position, values } = self.network.bias(gemm).context("the layer has no bias")?;
        let given = self.network.node(node).input(position).map(String::from);
        let name = given.unwrap_or_else(|| format!("{}_bias", self.network.labels[node]));
        let (bias, dtype) = (values.cast(DType::F32), gemm.weights.tensor.dtype());
        let corrected = bias.values::<f32>()?.iter().zip(shift).map(|(bias, shift)| bias - shift).collect();
        let corrected = self.floats(&format!("{name}_corrected"), bias.shape(), corrected, dtype)?;
        let inputs = &mut self.model.graph.nodes[node].inputs;
        inputs.resize(inputs.len().max(position + 1), String::new());
        inputs[position] = corrected;
        Ok(())
    }

    /// The graph, which is yet to be sorted, and the names that are taken now.
    pub fn finish(self) -> (Graph, HashSet<String>) {
        (self.model.graph, self.taken)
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
        fresh(&mut self.taken, wanted)
    }
}

/// `wanted`, or that with a number if it is `taken`, as it then is.
pub fn fresh(taken: &mut HashSet<String>, wanted: &str) -> String {
    let (mut name, mut number) = (wanted.to_owned(), 1);
    while !taken.insert(name.clone()) {
        number += 1;
        name = format!("{wanted}_{number}");
    }
    name
}
