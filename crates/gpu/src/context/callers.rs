//! Inferences on a stream and in memory that the caller owns.

use super::Context;
use anyhow::Result;
use std::ops::Range;
use truexec_backend::MAX_KEPT_COUNTS;
use truexec_cuda::{Address, Gpu, PinnedBuffer, Stream};
use truexec_tensor::Tensor;

/// How many sets of a caller's addresses keep a graph of their own.
const REMEMBERED_CALLS: usize = 16;
/// Kernels access memory in vectors of up to this many bytes.
const VECTOR_BYTES: Address = 16;

/// The counts of the latest inferences. They leave the arena at once, since the next user of that may be another context.
pub(super) struct Counts {
    /// Where they lie among the ports.
    port: Range<usize>,
    ring: PinnedBuffer,
    queued: usize,
}

impl Counts {
    pub fn new(gpu: &Gpu, port: Range<usize>) -> Result<Self> {
        Ok(Self { ring: PinnedBuffer::new(gpu, MAX_KEPT_COUNTS * port.len())?, port, queued: 0 })
    }

    pub fn take(&mut self) -> Vec<Vec<u8>> {
        let queued = std::mem::take(&mut self.queued);
        let read = |number| self.ring.as_slice()[self.offset(number)..][..self.port.len()].to_vec();
        (queued.saturating_sub(MAX_KEPT_COUNTS)..queued).map(read).collect()
    }

    fn offset(&self, number: usize) -> usize {
        number % MAX_KEPT_COUNTS * self.port.len()
    }
}

impl Context {
    /// Queues an inference on the caller's stream and device memory: the inputs, and then the outputs.
    ///
    /// Addresses that come back get a graph that works on them in place. Others are copied, and so are live
    /// shapes: a kernel may read a tile beyond their end. The last inputs are written from `small`.
    ///
    /// # Safety
    /// The stream and the memory must be this GPU's, of the plan's sizes, and valid until the inference is done.
    pub(super) unsafe fn enqueue_for_caller(
        &mut self,
        stream: usize,
        addresses: &[Address],
        small: &[Tensor],
    ) -> Result<()> {
        self.catch_up()?;
        let known = self.calls.iter().position(|(known, _)| known == addresses);
        let graph = match known.and_then(|position| self.calls.remove(position)) {
            Some((_, None))
                if !self.has_live_shapes && addresses.iter().all(|address| address % VECTOR_BYTES == 0) =>
            {
                Some(self.bind(addresses)?.1)
            }
            known => known.and_then(|(_, graph)| graph),
        };
        self.calls.truncate(REMEMBERED_CALLS - 1);
        self.calls.push_front((addresses.to_vec(), graph));

        let (slot, (sources, targets)) = (&self.slots[0], addresses.split_at(self.ports.inputs.len()));
        let own = |range: &Range<usize>| slot.block.address() + range.start as Address;
        // SAFETY: the caller vouches for what is theirs, and dropping `self` waits for `call_done`.
        unsafe {
            let stream = Stream::from_raw(&self.executable.uploaded.device.gpu, stream as *mut _);
            // The call before may have been on another stream, and shares the arena.
            stream.wait(&self.arena.call_done)?;
            // The driver stages pageable memory before the call returns.
            for (tensor, &to) in small.iter().rev().zip(sources.iter().rev()) {
                stream.copy(to, tensor.bytes().as_ptr() as Address, tensor.bytes().len())?;
            }
            let copy = |to: Address, from: Address, bytes| {
                if to == from { Ok(()) } else { stream.copy(to, from, bytes) }
            };
            if let Some(graph) = &self.calls[0].1 {
                stream.replay(graph)?;
            } else {
                let (inputs, outputs) = (self.ports.inputs.iter(), self.ports.outputs.iter());
                inputs.zip(sources).try_for_each(|(range, &from)| copy(own(range), from, range.len()))?;
                stream.replay(&slot.graph)?;
                outputs.zip(targets).try_for_each(|(range, &to)| copy(to, own(range), range.len()))?;
            }
            if let Some(counts) = &mut self.counts {
                let to = counts.ring.address() + counts.offset(counts.queued) as Address;
                stream.copy(to, own(&counts.port), counts.port.len())?;
                counts.queued += 1;
            }
            stream.record(&self.arena.call_done)
        }
    }
}
