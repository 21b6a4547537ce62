//! The seam between engines and the devices that run their plans.
//!
//! A [`Backend`] is an open device, an [`Executable`] one plan on it, and a [`Session`] the memory of
//! one execution context. Callers have checked names, types and shapes before anything here is called.

mod cpu;
mod cuda;

pub use cpu::Cpu;
pub use cuda::Cuda;

use crate::{Progress, Request, Timing};
use anyhow::{Result, bail};
use bytes::Bytes;
use std::sync::Arc;
use truexec_plan::{BufferId, Plan};
use truexec_summary::{DeviceSummary, Precision, Roofline};
use truexec_tensor::Tensor;

/// What an executable is built from. [`truexec_cpu::Weights`] gives the plan's weights, and keys to share them by.
pub struct Job<'a> {
    pub plan: Arc<Plan>,
    /// The compute capability, such as 80, whose instructions the kernels must keep to.
    pub architecture: Option<u32>,
    /// What [`Executable::save`] gave for these shapes, perhaps in another release or on another GPU.
    pub saved: Option<Bytes>,
    /// Whether a request waits for the build, which should then be quick before it is thorough.
    pub is_urgent: bool,
    pub progress: &'a (dyn Fn(Progress) + Send + Sync),
}

pub trait Backend: Send + Sync {
    fn summary(&self) -> DeviceSummary;

    fn roofline(&self, precisions: &[Precision]) -> Result<Option<Roofline>>;

    /// The memory that could still be taken, if that is known.
    fn free_bytes(&self) -> Option<u64>;

    fn build(&self, job: Job) -> Result<Arc<dyn Executable>>;
}

pub trait Executable: Send + Sync {
    /// The implementation of the plan's kernel at this position.
    fn tactic(&self, kernel: usize) -> String;

    /// The precision that the device's instructions multiply in here, if it may differ from the plan's.
    fn executed_precision(&self, _kernel: usize) -> Option<Precision> {
        None
    }

    /// What the user should know, such as that saved tactics were stale.
    fn notes(&self) -> Vec<String> {
        Vec::new()
    }

    /// What makes a later build quick.
    fn save(&self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn session(self: Arc<Self>) -> Result<Box<dyn Session>>;
}

pub trait Session: Send {
    /// Takes the plan's inputs, in order, and leaves them on the device. No request is in flight.
    fn set_inputs(&mut self, inputs: &[Tensor]) -> Result<()>;

    /// Starts an inference. At most one other is in flight.
    fn submit(&mut self, request: Request) -> Result<()>;

    /// Waits for the oldest request in flight, of which there is one.
    fn collect(&mut self) -> Result<Timing>;

    /// The outputs of the last request. None is in flight.
    fn outputs(&mut self) -> Result<Vec<Tensor>>;

    /// Runs one inference, and returns the milliseconds of each kernel.
    fn profile(&mut self) -> Result<Vec<f64>>;

    /// Runs one kernel to its end, on the buffers as they are.
    fn run_kernel(&mut self, kernel: usize) -> Result<()>;

    /// The contents of an output or of a buffer in the arena.
    fn read_buffer(&mut self, id: BufferId) -> Result<Vec<u8>>;

    /// Queues an inference on the caller's CUDA stream and device memory, given in the plan's order.
    ///
    /// # Safety
    /// As for [`crate::Context::enqueue`].
    unsafe fn enqueue(&mut self, _stream: usize, _inputs: &[u64], _outputs: &[u64]) -> Result<()> {
        bail!("device memory needs an engine on a GPU, and this one runs on the CPU; pass host tensors")
    }

    /// Waits for what `enqueue` queued, and fails if an index was out of range.
    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }
}
