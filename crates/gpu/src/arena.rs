//! The memory that the sessions of one execution context share.

use crate::region::Block;
use crate::staging::OutputMemory;
use anyhow::Result;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use truexec_backend::ArenaSize;
use truexec_cuda::{DeviceBuffer, Event, Gpu, PinnedBuffer};

/// Room for whichever of several plans runs.
pub struct Arena {
    gpu: Gpu,
    /// A plan's ports, and then its intermediate tensors. Without it, the one plan lays out its own more tightly.
    pub(crate) memory: Option<Arc<DeviceBuffer>>,
    /// Laid out like the ports.
    pinned: Mutex<PinnedBuffer>,
    output_memory: Mutex<OutputMemory>,
    /// Taken when two requests with copies are first in flight together.
    second_ports: Mutex<Option<Block>>,
    /// After the latest inference on a caller's stream.
    pub(crate) call_done: Event,
}

impl Arena {
    /// One in `memory`, which has the bytes of `size`.
    pub fn new(gpu: &Gpu, size: ArenaSize, memory: Option<DeviceBuffer>) -> Result<Self> {
        // With one plan, the first request faults in all that is needed. With several, each larger shape would stall.
        let output_memory = OutputMemory::faulted_in(if memory.is_some() { size.output_bytes } else { 0 });
        Ok(Self {
            gpu: gpu.clone(),
            memory: memory.map(Arc::new),
            pinned: Mutex::new(PinnedBuffer::new(gpu, size.port_bytes)?),
            output_memory: Mutex::new(output_memory),
            second_ports: Mutex::default(),
            call_done: Event::new(gpu)?,
        })
    }

    pub(crate) fn pinned(&self) -> MutexGuard<'_, PinnedBuffer> {
        self.pinned.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn output_memory(&self) -> MutexGuard<'_, OutputMemory> {
        self.output_memory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn second_ports(&self) -> Result<Block> {
        let mut ports = self.second_ports.lock().unwrap_or_else(PoisonError::into_inner);
        let block = ports.take().map_or_else(|| Block::new(&self.gpu, self.pinned().as_slice().len()), Ok)?;
        Ok(ports.insert(block).clone())
    }
}

impl truexec_backend::Arena for Arena {}
