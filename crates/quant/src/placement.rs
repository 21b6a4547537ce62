//! Decides which activations are held in 8 bits, and which of them share a scale.
//!
//! A matmul's input is quantized for the matmuls alone, so a transformer's residual stream stays in float.
//! Between convolutions an activation is stored once: all its readers take the 8-bit copy, residual skips
//! too, and it keeps its scale through the nodes that only move values, which then work on bytes.

use crate::network::{Gemm, Network};
use itertools::Itertools;
use std::collections::{BTreeMap, BTreeSet};
use truexec_onnx::Node;

/// Activations with one scale.
pub struct Group<'a> {
    /// Whether channels are on axis 1, as convolutions have them, and not on the last.
    pub is_image: bool,
    /// Each comes after those that it is made of.
    pub members: Vec<Member<'a>>,
    /// The channels of all sources, numbered in the order of the members.
    pub channels: usize,
}

/// A quantized activation.
pub struct Member<'a> {
    pub name: &'a str,
    /// Whether it is computed in float. Otherwise it holds other members' values, moved.
    pub is_source: bool,
    /// The group's number for each of its channels.
    pub channels: Vec<usize>,
    /// For each channel, the tensor and the channel that hold its values before any concatenation or split.
    pub origins: Vec<(&'a str, usize)>,
    /// The quantized GEMMs that read it.
    pub gemms: Vec<&'a Gemm>,
    /// The nodes that move its values into other members.
    pub movers: Vec<usize>,
    /// The other nodes that read the 8-bit copy.
    pub others: Vec<usize>,
}

impl Group<'_> {
    pub fn sources(&self) -> impl Iterator<Item = &Member<'_>> {
        self.members.iter().filter(|member| member.is_source)
    }

    /// Each quantized GEMM, with the member that it reads.
    pub fn gemms(&self) -> impl Iterator<Item = (&Gemm, &Member<'_>)> {
        self.members.iter().flat_map(|member| member.gemms.iter().map(move |&gemm| (gemm, member)))
    }
}

impl Member<'_> {
    /// The elements for its channels of a list that has one for each of the group's.
    pub fn select<T: Copy>(&self, of_group: &[T]) -> Vec<T> {
        self.channels.iter().map(|&channel| of_group[channel]).collect()
    }
}

/// The groups that quantizing the `chosen` GEMMs takes. Fewer GEMMs never need another source.
pub fn place<'a>(network: &'a Network, chosen: &[&'a Gemm]) -> Vec<Group<'a>> {
    let input = |gemm: &&'a Gemm| network.node(gemm.node).inputs[0].as_str();
    let (convolutions, matmuls): (Vec<_>, Vec<_>) =
        chosen.iter().copied().partition(|gemm| gemm.is_convolution);
    let mut groups = image_groups(network, &convolutions, &leads_to(network, chosen));
    for name in matmuls.iter().map(input).unique() {
        let gemms = matmuls.iter().copied().filter(|gemm| input(gemm) == name).collect_vec();
        let channels = gemms[0].weights.inputs();
        let (origins, (movers, others)) = (own_channels(name, channels), Default::default());
        let member = Member {
            name,
            is_source: true,
            channels: (0..channels).collect(),
            origins,
            gemms,
            movers,
            others,
        };
        groups.push(Group { is_image: false, members: vec![member], channels });
    }
    groups
}

fn image_groups<'a>(network: &'a Network, convolutions: &[&'a Gemm], feeds_gemm: &[bool]) -> Vec<Group<'a>> {
    let nodes = &network.model.graph.nodes;
    let mut wanted: BTreeSet<_> =
        convolutions.iter().map(|gemm| nodes[gemm.node].inputs[0].as_str()).collect();
    wanted.extend(skips(network, convolutions, feeds_gemm));
    let mut movers = BTreeSet::new();
    for (position, node) in nodes.iter().enumerate().rev() {
        let moved = moved_inputs(network, node);
        if !moved.is_empty() && node.outputs.iter().any(|output| wanted.contains(output.as_str())) {
            wanted.extend(moved.iter().chain(&node.outputs).map(String::as_str));
            movers.insert(position);
        }
    }

    let is_gemm = |node: usize| network.gemms.iter().any(|gemm| gemm.node == node);
    let member = |name: &'a str| {
        let is_source = network.maker(name).is_none_or(|maker| !movers.contains(&maker));
        let gemms =
            convolutions.iter().copied().filter(|gemm| nodes[gemm.node].inputs[0] == name).collect_vec();
        let readers = network.readers(name).iter().copied().unique();
        let (moving, mut others): (Vec<_>, Vec<_>) = readers.partition(|reader| movers.contains(reader));
        others.retain(|&reader| {
            // What only leads to the outputs, such as a detector's decoding, keeps all its precision.
            let prefers_float =
                !feeds_gemm[reader] || is_gemm(reader) || nodes[reader].subgraphs().next().is_some();
            let reads_values = !nodes[reader].is("Shape") && !nodes[reader].is("Size");
            reads_values && !(is_source && prefers_float) && gemms.iter().all(|gemm| gemm.node != reader)
        });
        Member { name, is_source, channels: Vec::new(), origins: Vec::new(), gemms, movers: moving, others }
    };
    let group = |names: Vec<&'a str>| {
        let members = names.into_iter().sorted_by_key(|name| network.maker(name)).map(member).collect();
        number_channels(network, members)
    };
    connected(network, &wanted, &movers).into_iter().map(group).collect()
}

/// The sets of `names` that `movers` join.
fn connected<'a>(
    network: &'a Network,
    names: &BTreeSet<&'a str>,
    movers: &BTreeSet<usize>,
) -> Vec<Vec<&'a str>> {
    let mut sets = names.iter().map(|&name| vec![name]).collect_vec();
    for node in movers.iter().map(|&mover| network.node(mover)) {
        let touches = |set: &mut Vec<&str>| {
            moved_inputs(network, node).iter().chain(&node.outputs).any(|name| set.contains(&name.as_str()))
        };
        let joined = sets.extract_if(.., touches).concat();
        sets.push(joined);
    }
    sets
}

fn own_channels(name: &str, width: usize) -> Vec<(&str, usize)> {
    (0..width).map(|channel| (name, channel)).collect()
}

fn number_channels<'a>(network: &Network, mut members: Vec<Member<'a>>) -> Group<'a> {
    let width = |name: &str| network.facts(name).map_or(0, |facts| facts.shape[1]);
    let (mut count, mut numbered) = (0, BTreeMap::<&str, &Member>::new());
    for member in &mut members {
        let (name, own) = (member.name, width(member.name));
        member.origins = own_channels(name, own);
        if let Some(mover) = network.maker(name).filter(|_| !member.is_source).map(|at| network.node(at)) {
            let before =
                mover.outputs.iter().take_while(|output| *output != name).map(|output| width(output));
            let moved = moved_inputs(network, mover).iter().map(|input| numbered[input.as_str()]);
            let channels =
                moved.flat_map(|input| input.channels.iter().copied().zip(input.origins.iter().copied()));
            let origins;
            (member.channels, origins) = channels.skip(before.sum()).take(own).unzip();
            if ["Concat", "Split", "Identity"].contains(&mover.op_type.as_str()) {
                member.origins = origins;
            }
        } else {
            member.channels = (count..count + own).collect();
            count += own;
        }
        numbered.insert(name, member);
    }
    Group { is_image: true, members, channels: count }
}

/// The inputs whose values `node` hands on unchanged, each channel whole. None if it does anything else.
fn moved_inputs<'a>(network: &Network, node: &'a Node) -> &'a [String] {
    let shape =
        |name: &String| network.activation(name).map(|facts| &facts.shape).filter(|shape| shape.len() > 2);
    let (Some(input), Some(output)) =
        (node.inputs.first().and_then(shape), node.outputs.first().and_then(shape))
    else {
        return &[];
    };
    let is_along_channels = node.int("axis").is_some_and(|axis| axis.rem_euclid(input.len() as i64) == 1);
    let count = match node.op_type.as_str() {
        _ if !node.domain.is_empty() => 0,
        "Concat" if is_along_channels => node.inputs.len(),
        "Split" if is_along_channels => 1,
        "Identity" | "MaxPool" => usize::from(node.outputs.len() == 1),
        "Resize" | "Upsample" => usize::from(
            node.string("mode").is_none_or(|mode| mode == "nearest")
                && node.string("coordinate_transformation_mode") != Some("tf_crop_and_resize")
                && input[1] == output[1],
        ),
        _ => 0,
    };
    let moved = &node.inputs[..count];
    let is_free = moved.iter().chain(&node.outputs).all(|name| shape(name).is_some())
        && !node.outputs.iter().any(|output| network.is_exposed(output));
    if is_free { moved } else { &[] }
}

/// For each node, whether one of `gemms` depends on its values.
fn leads_to(network: &Network, gemms: &[&Gemm]) -> Vec<bool> {
    let mut leads = vec![false; network.labels.len()];
    gemms.iter().for_each(|gemm| leads[gemm.node] = true);
    for position in (0..leads.len()).rev() {
        let floats =
            network.node(position).outputs.iter().filter(|output| network.activation(output).is_some());
        leads[position] |= floats.flat_map(|output| network.readers(output)).any(|&reader| leads[reader]);
    }
    leads
}

/// The operand that each residual sum has to load: the sum itself is done by the convolution that runs last.
fn skips<'a>(network: &'a Network, convolutions: &[&Gemm], feeds_gemm: &[bool]) -> Vec<&'a str> {
    let (mut skips, mut last_gemm) = (Vec::new(), Vec::<Option<usize>>::new());
    for (position, node) in network.model.graph.nodes.iter().enumerate() {
        let last_before = |name: &str| {
            last_gemm.get(network.maker(name).filter(|_| network.activation(name).is_some())?).copied()?
        };
        if let ([a, b], true) = (&node.inputs[..], node.is("Add") && feeds_gemm[position]) {
            let (skip, branch) = if last_before(a) < last_before(b) { (a, b) } else { (b, a) };
            let shapes =
                network.activation(skip).zip(network.activation(branch)).map(|(a, b)| (&a.shape, &b.shape));
            let is_like_result = |gemm: &&Gemm| {
                let result = network.facts(&network.node(gemm.node).outputs[0]);
                Some(gemm.node) == last_before(branch)
                    && shapes.zip(result).is_some_and(|((a, b), result)| a == b && *a == result.shape)
            };
            if last_before(skip) != last_before(branch) && convolutions.iter().any(is_like_result) {
                skips.push(skip.as_str());
            }
        }
        let is_heavy = ["Conv", "ConvTranspose", "Gemm", "MatMul"].iter().any(|operator| node.is(operator));
        last_gemm.push(if is_heavy { Some(position) } else { node.reads().filter_map(last_before).max() });
    }
    skips
}
