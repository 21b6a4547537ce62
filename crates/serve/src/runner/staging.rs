//! A runner's own memory on the engine's GPU, for tensors that cannot be used where they lie.

use crate::{Buffer, Copier};
use anyhow::Result;
use std::collections::HashMap;
use truexec_cuda::{DeviceBuffer, Gpu};

/// A buffer for each input and each output. They only grow, so that CUDA graphs can keep their addresses.
pub struct Staging {
    gpu: Gpu,
    inputs: HashMap<String, DeviceBuffer>,
    outputs: HashMap<String, DeviceBuffer>,
}

impl Staging {
    pub fn new(ordinal: usize) -> Result<Self> {
        Ok(Self { gpu: Gpu::open(ordinal)?, inputs: HashMap::new(), outputs: HashMap::new() })
    }

    pub fn ordinal(&self) -> usize {
        self.gpu.properties().ordinal
    }

    /// Memory for an input, which `copier` sets to zeros if `is_padded`.
    pub fn input(
        &mut self,
        name: &str,
        bytes: usize,
        is_padded: bool,
        copier: &mut Copier,
    ) -> Result<Buffer> {
        let buffer = reserve(&self.gpu, &mut self.inputs, name, bytes)?;
        if is_padded {
            copier.stream(self.ordinal())?.fill(&self.inputs[name], 0, bytes, 0)?;
        }
        Ok(buffer)
    }

    pub fn output(&mut self, name: &str, bytes: usize) -> Result<Buffer> {
        reserve(&self.gpu, &mut self.outputs, name, bytes)
    }
}

fn reserve(
    gpu: &Gpu,
    buffers: &mut HashMap<String, DeviceBuffer>,
    name: &str,
    bytes: usize,
) -> Result<Buffer> {
    if buffers.get(name).is_none_or(|buffer| buffer.bytes() < bytes) {
        buffers.remove(name);
        buffers.insert(name.into(), DeviceBuffer::new(gpu, bytes)?);
    }
    Ok(Buffer { address: buffers[name].address(), bytes, gpu: Some(gpu.properties().ordinal) })
}
