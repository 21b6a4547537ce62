//! Invents inputs that a model accepts: ids within the table that they index, masks of ones, and
//! random numbers, never zeros, since data changes a GPU's power draw and so its speed.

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
