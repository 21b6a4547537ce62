//! Invents inputs that a model accepts: ids within the table that they index, masks of ones, and
//! random numbers, never zeros, since data changes a GPU's power draw and so its speed.

use truexec_ir::{Graph, Op, ScalarOp, Value};
use truexec_plan::Port;
use truexec_tensor::{DType, Scalar, Tensor};

/// An invented input.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GeneratedInput {
    /// The input's name.
    pub name: String,
    /// Its elements.
    pub tensor: Tensor,
    /// Them in words: `ones`, or `random ids below 30522, seed 0`.
    pub description: String,
}

/// For each input whose elements pick from a table, the number of things that they may pick from.
pub fn index_limits(graph: &Graph) -> Vec<Option<i128>> {
    let mut limits: Vec<Option<i128>> = vec![None; graph.nodes.len()];
    for value in graph.values().rev() {
        let (node, own) = (&graph[value], limits[value.0]);
        let uniform = |input: &Value| Some(graph.uniform_value(*input)?.to_int());
        let mut restrict = |input: Value, limit: i128| {
            limits[input.0] = Some(limits[input.0].map_or(limit, |known| known.min(limit)));
        };
        match (&node.op, own) {
            (Op::Gather { sizes, .. }, _) => {
                node.inputs[1..].iter().zip(sizes).for_each(|(&input, &size)| restrict(input, size as i128));
                own.into_iter().for_each(|limit| restrict(node.inputs[0], limit));
            }
            (Op::Scatter(_), _) => restrict(node.inputs[1], node.shape[0] as i128),
            (Op::Map(ScalarOp::Add), Some(limit)) => {
                let offset: i128 = node.inputs.iter().filter_map(uniform).sum();
                node.inputs.iter().for_each(|&input| restrict(input, limit - offset.max(0)));
            }
            (Op::Map(ScalarOp::Select), Some(limit)) => {
                node.inputs[1..].iter().for_each(|&input| restrict(input, limit))
            }
            (
                Op::View { .. } | Op::Concat(_) | Op::Map(ScalarOp::Cast | ScalarOp::Sub | ScalarOp::Max),
                Some(limit),
            ) => {
                node.inputs.iter().for_each(|&input| restrict(input, limit));
            }
            _ => {}
        }
    }
    graph
        .inputs
        .iter()
        .map(|(_, value)| limits[value.0].filter(|_| graph[*value].dtype.is_integer()))
        .collect()
}

pub fn is_mask(name: &str) -> bool {
    name.to_lowercase().contains("mask")
}

/// Each input has its own sequence, so that leaving one out does not change the others.
pub fn generate(port: &Port, limit: Option<i128>, seed: u64) -> GeneratedInput {
    let mut rng = fastrand::Rng::with_seed(
        port.name.bytes().fold(seed, |hash, byte| hash.wrapping_mul(257) ^ u64::from(byte)),
    );
    let filled =
        |element: &mut dyn FnMut() -> Scalar| Tensor::from_fn(port.dtype, &port.shape[..], |_| element());
    let is_mask = is_mask(&port.name);
    let (tensor, description) = match (port.dtype.integer_range(), limit) {
        (Some((_, greatest)), Some(limit)) if !is_mask => {
            let limit = limit.clamp(1, greatest + 1);
            (
                filled(&mut || Scalar::Int(rng.i128(0..limit))),
                format!("random ids below {limit}, seed {seed}"),
            )
        }
        (Some((least, greatest)), None) if !is_mask && port.dtype.size() == 1 => {
            (filled(&mut || Scalar::Int(rng.i128(least..=greatest))), format!("random bytes, seed {seed}"))
        }
        (None, _) if !is_mask && port.dtype != DType::Bool => {
            (filled(&mut || Scalar::Float(rng.f64())), format!("uniform in [0, 1), seed {seed}"))
        }
        _ => (filled(&mut || Scalar::Int(1)), "ones".into()),
    };
    GeneratedInput { name: port.name.clone(), tensor, description }
}
