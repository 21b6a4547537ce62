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
pub(super) struct Turn {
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
        while self.turns.len() < 2 {
            self.turns.push(self.turn()?);
        }
        let outcome = self.take_turns(count, each);
        self.streams.compute.synchronize()?;
        // Nobody asked for an inference that was queued ahead.
        _ = self.workspace.take_fault(&self.executable.uploaded.plan);
        outcome
    }

    fn take_turns(
        &mut self,
        count: usize,
        each: &mut dyn FnMut(Vec<Tensor>) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut queued = 0;
        for step in 0..count {
            while queued < count.min(step + 2) {
                let turn = &self.turns[queued % 2];
                // SAFETY: the graph is bound to memory that `self` owns, and dropping `self` waits for the stream.
                unsafe { self.streams.compute.replay(&turn.graph) }?;
                self.streams.compute.record(&turn.done)?;
                queued += 1;
            }
            let outputs = self.outputs_of(&self.turns[step % 2])?;
            self.workspace.take_fault(&self.executable.uploaded.plan)?;
            if each(outputs).is_break() {
                break;
            }
        }
        Ok(())
    }

    fn turn(&self) -> Result<Turn> {
        let gpu = &self.executable.uploaded.device.gpu;
        let outputs = PinnedBuffer::new(gpu, self.ports.bytes)?;
        let mut addresses = self.ports.addresses(&self.slots[0].block);
        addresses.truncate(self.ports.inputs.len());
        addresses.extend(self.ports.outputs.iter().map(|range| outputs.address() + range.start as Address));
        Ok(Turn { graph: self.bind(&addresses)?.1, outputs, done: Event::new(gpu)? })
    }

    fn outputs_of(&self, turn: &Turn) -> Result<Vec<Tensor>> {
        turn.done.synchronize()?;
        let output = |(port, range): (&Port, &Range<usize>)| {
            Tensor::from_bytes(
                port.dtype,
                port.shape.clone(),
                turn.outputs.as_slice()[range.clone()].to_vec(),
            )
        };
        self.executable.uploaded.plan.outputs.iter().zip(&self.ports.outputs).map(output).collect()
    }
}
