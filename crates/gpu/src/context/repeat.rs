//! Inferences that follow each other without the host between them, as the steps of a decoder do.
//!
//! The next one is queued while one runs, and the kernels write their few outputs straight to pinned memory.

use super::Context;
use anyhow::Result;
use std::ops::{ControlFlow, Range};
use truexec_cuda::{Address, Event, Graph, PinnedBuffer};
use truexec_plan::Port;
use truexec_tensor::Tensor;

/// One of the two inferences in flight.
pub(super) struct Queued {
    graph: Graph,
    /// Laid out like the block of ports, of which it holds the outputs.
    outputs: PinnedBuffer,
    done: Event,
}

impl Context {
    pub(super) fn repeat_queued(
        &mut self,
        count: usize,
        each: &mut dyn FnMut(Vec<Tensor>) -> ControlFlow<()>,
    ) -> Result<()> {
        self.use_first_slot()?;
        while self.repeats.len() < 2 {
            self.repeats.push(self.queued()?);
        }
        let outcome = self.keep_two_queued(count, each);
        self.streams.compute.synchronize()?;
        // Nobody asked for an inference that was queued ahead.
        _ = self.workspace.take_fault(&self.executable.uploaded.plan);
        outcome
    }

    fn keep_two_queued(
        &mut self,
        count: usize,
        each: &mut dyn FnMut(Vec<Tensor>) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut queued = 0;
        for step in 0..count {
            while queued < count.min(step + 2) {
                let own = &self.repeats[queued % 2];
                // SAFETY: the graph is bound to memory that `self` owns, and dropping `self` waits for the stream.
                unsafe { self.streams.compute.replay(&own.graph) }?;
                self.streams.compute.record(&own.done)?;
                queued += 1;
            }
            let outputs = self.outputs_of(&self.repeats[step % 2])?;
            self.workspace.take_fault(&self.executable.uploaded.plan)?;
            if each(outputs).is_break() {
                break;
            }
        }
        Ok(())
    }

    fn queued(&self) -> Result<Queued> {
        let gpu = &self.executable.uploaded.device.gpu;
        let outputs = PinnedBuffer::new(gpu, self.ports.bytes)?;
        let mut addresses = self.ports.addresses(&self.slots[0].block);
        addresses.truncate(self.ports.inputs.len());
        addresses.extend(self.ports.outputs.iter().map(|range| outputs.address() + range.start as Address));
        Ok(Queued { graph: self.bind(&addresses)?.1, outputs, done: Event::new(gpu)? })
    }

    fn outputs_of(&self, own: &Queued) -> Result<Vec<Tensor>> {
        own.done.synchronize()?;
        let output = |(port, range): (&Port, &Range<usize>)| {
            Tensor::from_bytes(port.dtype, port.shape.clone(), own.outputs.as_slice()[range.clone()].to_vec())
        };
        self.executable.uploaded.plan.outputs.iter().zip(&self.ports.outputs).map(output).collect()
    }
}
