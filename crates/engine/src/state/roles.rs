//! What a decoder's other inputs are for, by their names and by the nodes that read them.

use super::pairs::Pair;
use truexec_import::nested_nodes;
use truexec_onnx::{Graph, ValueInfo};
use truexec_tensor::{DType, Tensor};

/// An input that is no state.
#[derive(Clone, Debug)]
pub struct Input {
    pub info: ValueInfo,
    pub role: Role,
}

/// What an input holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// The ids of the new tokens.
    Tokens,
    /// For each cached and new token, whether it counts.
    Mask,
    /// The positions of the new tokens.
    Positions,
    /// The number of cached tokens.
    Start,
    /// That of the cached and the new ones.
    Total,
    /// One less: the position of the last token.
    Last,
    /// Whether there is a cache yet, which picks a branch of a merged decoder.
    UsesCache,
    /// Anything else, such as an encoder's result.
    Given,
}

const BY_NAME: [(Role, &[&str]); 7] = [
    (Role::Tokens, &["decoder_input_ids", "input_ids", "tokens"]),
    (Role::Mask, &["decoder_attention_mask", "attention_mask"]),
    (Role::Positions, &["position_ids", "cache_position", "input_pos"]),
    (Role::Start, &["past_sequence_length", "past_seq_len", "write_indices"]),
    (Role::Total, &["total_sequence_length", "total_seq_len", "nonpad_kv_seqlen"]),
    (Role::Last, &["seqlens_k"]),
    (Role::UsesCache, &["use_cache_branch"]),
];

/// An operator, the position of an input, and what that holds.
const BY_READER: [(&str, usize, Role); 4] = [
    ("TensorScatter", 2, Role::Start),
    ("Attention", 6, Role::Total),
    ("GroupQueryAttention", 5, Role::Last),
    ("GroupQueryAttention", 6, Role::Total),
];

/// The inputs of `graph` that are in none of the `pairs`.
pub fn find(graph: &Graph, pairs: &[Pair]) -> Vec<Input> {
    let nodes = nested_nodes(&graph.nodes);
    // Beside these, the plain names are the encoder's.
    let is_shadowed = |name: &str| graph.inputs.iter().any(|input| input.name == format!("decoder_{name}"));
    let role = |name: &str| {
        let named = BY_NAME.iter().find(|(_, names)| names.contains(&name) && !is_shadowed(name));
        let is_read = |&&(op_type, position, _): &&(&str, usize, Role)| {
            nodes.iter().any(|(_, node)| node.op_type == op_type && node.input(position) == Some(name))
        };
        let read = || BY_READER.iter().find(is_read).map(|&(.., role)| role);
        named.map(|&(role, _)| role).or_else(read).unwrap_or(Role::Given)
    };
    let others = graph.inputs.iter().filter(|input| pairs.iter().all(|pair| pair.input.name != input.name));
    others.map(|info| Input { info: info.clone(), role: role(&info.name) }).collect()
}

impl Input {
    /// The number of axes. Without a declared shape, it has samples and tokens.
    pub fn rank(&self) -> usize {
        self.info.shape.as_ref().map_or(2, Vec::len)
    }

    /// The size that the model fixes for `axis`, if it does.
    pub fn fixed(&self, axis: usize) -> Option<usize> {
        self.info.shape.as_ref()?.get(axis)?.size()
    }

    /// A tensor for this input, with a `number` for each of some samples and tokens, as far as it has such axes.
    pub fn filled(&self, batch: usize, width: usize, number: impl Fn(usize, usize) -> i64) -> Tensor {
        let dtype = self.info.dtype.unwrap_or(DType::I64);
        let (shape, columns) = match (self.rank(), self.role) {
            (0, _) => (vec![], 1),
            (1, Role::Positions) => (vec![width], width),
            (1, _) => (vec![self.fixed(0).unwrap_or(batch)], 1),
            _ => (vec![batch, width], width),
        };
        Tensor::from_fn(dtype, shape, |position| number(position / columns, position % columns).into())
    }

    /// Whether it is a mask that grows with the cache.
    pub fn grows(&self) -> bool {
        self.role == Role::Mask && self.fixed(1).is_none()
    }
}
