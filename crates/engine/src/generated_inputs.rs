//! Invents inputs that a model accepts: ids within the table that they index, large positions, masks of
//! ones, and random numbers, never zeros, since data changes a GPU's power draw and so its speed.

use truexec_import::is_mask;
use truexec_ir::Graph;
use truexec_plan::{Port, angle_inputs};
use truexec_tensor::{DType, Scalar, Tensor};

/// Positions that no table bounds go up to here. From 2,049 on FP16 cannot hold them, so a check shows a
/// model that rounds them.
const MAX_POSITION: i128 = 8191;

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

/// What a model does with an input, as far as that decides which integers suit it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IntegerUse {
    /// They index a table of this size.
    Index(i128),
    /// They become the angles of a rotary or sinusoidal embedding.
    Position,
    Unknown,
}

/// The use of each of the inputs of `graph`.
pub fn integer_uses(graph: &Graph) -> Vec<IntegerUse> {
    let uses =
        graph.index_limits().into_iter().zip(angle_inputs(graph)).map(|(limit, is_angle)| match limit {
            Some(limit) => IntegerUse::Index(limit),
            None if is_angle => IntegerUse::Position,
            None => IntegerUse::Unknown,
        });
    uses.collect()
}

/// Each input has its own sequence, so that leaving one out does not change the others.
pub fn generate(port: &Port, integer_use: IntegerUse, seed: u64) -> GeneratedInput {
    let mut rng = fastrand::Rng::with_seed(
        port.name.bytes().fold(seed, |hash, byte| hash.wrapping_mul(257) ^ u64::from(byte)),
    );
    let filled =
        |element: &mut dyn FnMut() -> Scalar| Tensor::from_fn(port.dtype, &port.shape[..], |_| element());
    let is_mask = is_mask(&port.name);
    let (tensor, description) = match (port.dtype.integer_range(), integer_use) {
        (Some((_, max)), IntegerUse::Index(limit)) if !is_mask => {
            let limit = limit.clamp(1, max + 1);
            (
                filled(&mut || Scalar::Int(rng.i128(0..limit))),
                format!("random ids below {limit}, seed {seed}"),
            )
        }
        (Some((min, max)), _) if !is_mask && port.dtype.size() == 1 => {
            (filled(&mut || Scalar::Int(rng.i128(min..=max))), format!("random bytes, seed {seed}"))
        }
        (Some(_), IntegerUse::Position) if !is_mask => {
            let length = port.shape.last().map_or(1, |&length| length as i128);
            let first = (MAX_POSITION + 1 - length).max(0);
            let position = |at: usize| Scalar::Int(first + at as i128 % length);
            (Tensor::from_fn(port.dtype, &port.shape[..], position), format!("positions from {first} on"))
        }
        (None, _) if !is_mask && port.dtype != DType::Bool => {
            (filled(&mut || Scalar::Float(rng.f64())), format!("uniform in [0, 1), seed {seed}"))
        }
        _ => (filled(&mut || Scalar::Int(1)), "ones".into()),
    };
    GeneratedInput { name: port.name.clone(), tensor, description }
}
