//! Tensors in the caller's own GPU memory, and their check against a plan's inputs and outputs.

use anyhow::{Context, Result, bail, ensure};
use truexec_plan::Port;
use truexec_tensor::{DType, Dims};

/// A dense, row-major tensor in the caller's memory on the engine's GPU.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DeviceTensor<'a> {
    /// The model's name for it.
    pub name: &'a str,
    /// The type of its elements.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: &'a [usize],
    /// Its device address.
    pub address: u64,
}

impl<'a> DeviceTensor<'a> {
    /// Describes the tensor at `address`.
    pub fn new(name: &'a str, dtype: DType, shape: &'a [usize], address: u64) -> Self {
        Self { name, dtype, shape, address }
    }
}

/// An output that [`Context::enqueue`](crate::Context::enqueue) needs memory for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutputLayout {
    /// The model's name for it.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// Whether the data decides the sizes, and these are only their bounds.
    pub is_upper_bound: bool,
}

impl OutputLayout {
    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }
}

/// The address of each of `ports` among `tensors`, which must be just those.
pub fn addresses(ports: &[Port], tensors: &[DeviceTensor], role: &str) -> Result<Vec<u64>> {
    if let Some(stray) = tensors.iter().find(|tensor| ports.iter().all(|port| port.name != tensor.name)) {
        bail!("the model has no {role} `{}`", stray.name);
    }
    ensure!(tensors.len() <= ports.len(), "an {role} is given twice");
    let address = |Port { name, dtype, shape }: &Port| {
        let tensor = tensors.iter().find(|tensor| tensor.name == name);
        let tensor = tensor.with_context(|| format!("no memory was given for the {role} `{name}`"))?;
        ensure!(
            (tensor.dtype, tensor.shape) == (*dtype, shape),
            "the {role} `{name}` must be {dtype} {}, but it is {} {}",
            Dims(shape),
            tensor.dtype,
            Dims(tensor.shape)
        );
        ensure!(tensor.address != 0 || shape.contains(&0), "the {role} `{name}` has a null address");
        Ok(tensor.address)
    };
    ports.iter().map(address).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tensors_must_be_just_the_ports() {
        let ports = ["a", "b"].map(|name| Port { name: name.into(), dtype: DType::F32, shape: vec![2] });
        let [a, b] = [("a", 16), ("b", 32)].map(|(name, at)| DeviceTensor::new(name, DType::F32, &[2], at));
        assert_eq!(addresses(&ports, &[b, a], "input").unwrap(), [16, 32]);
        for (tensors, phrase) in [
            (vec![a], "no memory was given for the input `b`"),
            (vec![a, b, a], "given twice"),
            (vec![a, DeviceTensor { name: "c", ..b }], "no input `c`"),
            (vec![a, DeviceTensor { shape: &[3], ..b }], "must be float32 2, but it is float32 3"),
            (vec![a, DeviceTensor { address: 0, ..b }], "null address"),
        ] {
            let message = addresses(&ports, &tensors, "input").unwrap_err().to_string();
            assert!(message.contains(phrase), "{message}");
        }
    }
}
