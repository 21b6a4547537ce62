//! Looks at an inference one kernel at a time.

use super::Context;
use crate::timer::Timer;
use anyhow::{Result, bail};
use itertools::Itertools;
use truexec_plan::{BufferId, Place};

impl Context {
    /// Runs one inference, and returns the milliseconds that each kernel takes when it follows itself.
    pub fn profile(&mut self) -> Result<Vec<f64>> {
        self.use_first_slot()?;
        let timer = Timer::new(&self.executable.device.gpu, &self.streams[1])?;
        // SAFETY: `self` owns the memory. No kernel reads what it writes, so repeating one changes nothing.
        let times = self.slots[0].kernels.iter().map(|kernel| unsafe { timer.kernels(&[kernel], 1) });
        let times = times.flatten_ok().try_collect()?;
        self.workspace.take_fault(&self.executable.plan).map(|()| times)
    }

    /// Runs one kernel to its end, on the buffers as they are.
    pub fn run_kernel(&mut self, position: usize) -> Result<()> {
        self.use_first_slot()?;
        // SAFETY: `self` owns the memory, and waits.
        unsafe { self.slots[0].kernels[position].launch(&self.streams[1], false) }?;
        self.streams[1].synchronize()?;
        self.workspace.take_fault(&self.executable.plan)
    }

    /// The contents of an output or of a buffer in the arena.
    pub fn read_buffer(&self, id: BufferId) -> Result<Vec<u8>> {
        let buffer = &self.executable.plan[id];
        let (block, start) = match buffer.place {
            Place::Arena(offset) => (&self.workspace.intermediate(offset), 0),
            Place::Output(position) => {
                (&self.slots[self.latest_slot].block, self.ports.outputs[position].start)
            }
            _ => bail!("{id} is not written by an inference"),
        };
        block.read(&self.streams[1], start..start + buffer.bytes())
    }
}
