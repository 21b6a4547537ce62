//! Counts the weights that a model holds packed in blocks.

use itertools::Itertools;
use serde::Serialize;
use std::collections::BTreeMap;
use truexec_import::nested_nodes;
use truexec_onnx::{Graph, NarrowType, Node};

/// The weights that are packed in one way.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct PackedWeights {
    /// The bits of a code.
    pub bits: usize,
    /// The codes that share a scale.
    pub block_size: usize,
    /// The matrices and tables.
    pub tensors: usize,
    /// The weights that they stand for.
    pub weights: u64,
    /// The elements of the initializers that hold their codes, scales and zero points.
    #[serde(skip)]
    pub(crate) elements: u64,
}

/// One entry for each width and size of block.
pub fn packed_weights(graph: &Graph) -> Vec<PackedWeights> {
    let nodes = nested_nodes(&graph.nodes);
    let found = nodes.iter().filter_map(|(_, node)| of_node(graph, node)).unique_by(|(codes, _)| *codes);
    let mut kinds = BTreeMap::new();
    for (_, own) in found {
        let none = PackedWeights { bits: own.bits, block_size: own.block_size, ..PackedWeights::default() };
        let all = kinds.entry((own.bits, own.block_size)).or_insert(none);
        all.tensors += 1;
        all.weights = all.weights.saturating_add(own.weights);
        all.elements = all.elements.saturating_add(own.elements);
    }
    kinds.into_values().collect()
}

/// The name of the codes that `node` unpacks, and what they are.
fn of_node<'a>(graph: &Graph, node: &'a Node) -> Option<(&'a str, PackedWeights)> {
    // The positions of the codes, the scales and the zero points.
    let (positions, default_block) = match &*node.op_type {
        "MatMulNBits" => ([1, 2, 3], 0),
        "GatherBlockQuantized" => ([0, 2, 3], 128),
        "DequantizeLinear" => ([0, 1, 2], 0),
        _ => return None,
    };
    let elements = |name: &str| {
        let foreign = || graph.foreign_initializers.get(name).map(|tensor| &tensor.shape[..]);
        let shape = graph.initializers.get(name).map(|tensor| tensor.shape()).or_else(foreign)?;
        Some(shape.iter().fold(1u64, |count, &size| count.saturating_mul(size as u64)))
    };
    let codes = node.input(positions[0])?;
    let block_size =
        usize::try_from(node.int("block_size").unwrap_or(default_block)).ok().filter(|&size| size > 0)?;
    let narrow =
        graph.foreign_initializers.get(codes).and_then(|tensor| NarrowType::from_code(tensor.type_code));
    let (bits, per_element) = match narrow {
        Some(narrow) => (narrow.values().len().ilog2() as usize, 1),
        None if node.is("DequantizeLinear") => (8 * graph.initializers.get(codes)?.dtype().size(), 1),
        None => usize::try_from(node.int("bits").unwrap_or(4))
            .ok()
            .and_then(|bits| Some((bits, 8usize.checked_div(bits)?)))?,
    };
    // The last block of a MatMulNBits may be padded.
    let stated = node.int("K").zip(node.int("N")).map(|(k, n)| k.saturating_mul(n).unsigned_abs());
    let weights = stated.unwrap_or(elements(codes)?.saturating_mul(per_element as u64));
    let elements = positions.iter().filter_map(|&position| elements(node.input(position)?)).sum();
    Some((codes, PackedWeights { bits, block_size, tensors: 1, weights, elements }))
}
