//! The caller's device tensors for a model with a CPU segment, which are copied to the host and back.
//!
//! Only a run shows the sizes of such a model's outputs. Their bounds start empty, and grow like a capacity.

use crate::{DeviceTensor, OutputLayout, ValueInfo};
use anyhow::{Result, bail};
use itertools::{Itertools, izip};
use truexec_cuda::{DeviceBuffer, Gpu, Stream};
use truexec_error::ErrorKind;
use truexec_plan::Port;
use truexec_tensor::{DType, Dims, Tensor};

pub struct Staging {
    /// What the caller's outputs must be.
    pub bounds: Vec<Port>,
    /// What they will be once the caller has been told that an inference outgrew them.
    grown: Option<Vec<Port>>,
    /// The outputs of the last inference.
    pub written: Vec<OutputLayout>,
}

impl Staging {
    pub fn new(outputs: &[ValueInfo]) -> Self {
        let bound = |output: &ValueInfo| Port {
            name: output.name.clone(),
            dtype: output.dtype.unwrap_or(DType::F32),
            shape: (output.shape.as_ref())
                .map_or(vec![0], |dims| dims.iter().map(|dim| dim.size().unwrap_or(0)).collect()),
        };
        Self { bounds: outputs.iter().map(bound).collect(), grown: None, written: Vec::new() }
    }

    /// Copies each output that fits to its address among `targets`, and waits.
    ///
    /// # Safety
    /// Those must be memory of `gpu`, as large as the bounds.
    pub unsafe fn write(
        &mut self,
        gpu: &Gpu,
        stream: &Stream,
        outputs: &[(String, Tensor)],
        targets: &[u64],
    ) -> Result<()> {
        self.written.clear();
        for (position, ((name, tensor), &target, bound)) in izip!(outputs, targets, &self.bounds).enumerate()
        {
            if holding(bound, tensor) == *bound {
                // SAFETY: the caller vouches for the memory, which the tensor fits.
                let memory = unsafe { DeviceBuffer::from_raw(gpu, target, tensor.bytes().len()) };
                stream.write(&memory, 0, tensor.bytes())?;
            } else {
                let grown = &mut self.grown.get_or_insert_with(|| self.bounds.clone())[position];
                *grown = holding(grown, tensor);
            }
            let (name, dtype, shape) = (name.clone(), tensor.dtype(), tensor.shape().into());
            self.written.push(OutputLayout { name, dtype, shape, is_upper_bound: false });
        }
        Ok(())
    }

    /// Fails if an output has outgrown its bound since the last call, and then raises the bounds.
    pub fn check(&mut self) -> Result<()> {
        let Some(grown) = self.grown.take() else { return Ok(()) };
        let old = std::mem::replace(&mut self.bounds, grown);
        let raised = self.bounds.iter().filter(|bound| !old.contains(bound));
        let needs =
            raised.map(|bound| format!("`{}` needs room for {}", bound.name, Dims(&bound.shape))).join(", ");
        let remedy = "the context now has more, so prepare and enqueue the request again";
        bail!(ErrorKind::CapacityExceeded.error(format!("{needs}; {remedy}")))
    }
}

/// Copies `input` to the host, after all that `stream` has queued.
///
/// # Safety
/// It must be memory of `gpu`, and as large as it is described.
pub unsafe fn read(gpu: &Gpu, stream: &Stream, input: &DeviceTensor) -> Result<Tensor> {
    let bytes = input.shape.iter().product::<usize>() * input.dtype.size();
    // SAFETY: the caller gives the same promise.
    let memory = unsafe { DeviceBuffer::from_raw(gpu, input.address, bytes) };
    Tensor::from_bytes(input.dtype, input.shape, stream.read(&memory, 0, bytes)?)
}

/// `bound`, raised where `tensor` exceeds it.
fn holding(bound: &Port, tensor: &Tensor) -> Port {
    let size = |(axis, &size): (usize, &usize)| {
        let old = bound.shape.get(axis).copied().unwrap_or(0);
        if size <= old { old } else { size.next_power_of_two() }
    };
    Port {
        name: bound.name.clone(),
        dtype: tensor.dtype(),
        shape: tensor.shape().iter().enumerate().map(size).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_rises_only_where_it_is_exceeded() {
        let bound = Port { name: "y".into(), dtype: DType::F32, shape: vec![4, 6] };
        for (shape, wanted) in
            [(&[0, 6][..], &[4, 6][..]), (&[5, 2], &[8, 6]), (&[3], &[4]), (&[1, 1, 3], &[4, 6, 4])]
        {
            let raised = holding(&bound, &Tensor::from_fn(DType::I64, shape, |_| 0.into()));
            assert_eq!((raised.dtype, &raised.shape[..]), (DType::I64, wanted));
        }
    }
}
