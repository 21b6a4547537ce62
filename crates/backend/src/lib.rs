//! Internal to truexec: the seam between engines and the devices that run their plans.
//!
//! A device builds a [`Job`] into an [`Executable`], which is one plan on that device. A [`Session`] is the memory
//! of one execution context. Callers have checked names, types and shapes before anything here is called.

mod arena;
mod job;
mod request;

pub use arena::{Arena, ArenaSize};
pub use job::{Effort, Job, OnProgress, Progress};
pub use request::{Request, Timing};

use anyhow::{Result, bail};
use std::any::Any;
use std::ops::ControlFlow;
use std::sync::Arc;
use truexec_error::ErrorKind;
use truexec_plan::{BufferId, Precision};
use truexec_tensor::Tensor;

/// See [`Session::take_counts`].
pub const MAX_KEPT_COUNTS: usize = 64;
/// Why the CPU refuses the caller's device tensors.
pub const NO_DEVICE_MEMORY: &str =
    "device memory needs an engine on a GPU, and this one runs on the CPU; pass host tensors";

/// A plan's weights and kernels on a device. Any number of sessions can run it at once.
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

    /// Has tuned kernels take the place of generic ones, in every session. Returns whether it ran generic ones.
    fn tune(&self, _progress: OnProgress) -> Result<bool> {
        Ok(false)
    }

    /// Whether its build waited for a compiler.
    fn has_compiled(&self) -> bool {
        true
    }

    /// What makes a later build quick.
    fn save(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Takes the memory for the plan's states, and fills it with zeros.
    fn state(&self) -> Result<Arc<dyn State>>;

    /// A session on a `state` of this device that is for the same states. Its `arena` is of this device too, and holds
    /// the plan's [`ArenaSize`]; without one, it takes memory of its own.
    fn session_in(
        self: Arc<Self>,
        state: Arc<dyn State>,
        arena: Option<Arc<dyn Arena>>,
    ) -> Result<Box<dyn Session>>;

    /// One with a state and an arena of its own.
    fn session(self: Arc<Self>) -> Result<Box<dyn Session>> {
        let state = self.state()?;
        self.session_in(state, None)
    }
}

/// The tensors that stay on the device from one run to the next. The sessions of several plans may share them, and
/// take turns. No request is in flight when a method is called.
pub trait State: Any + Send + Sync {
    /// Fills every state with zeros.
    fn clear(&self) -> Result<()>;

    /// The bytes of the state at `position`.
    fn read(&self, position: usize) -> Result<Vec<u8>>;

    /// Replaces them.
    fn write(&self, position: usize, bytes: &[u8]) -> Result<()>;
}

impl dyn State {
    /// The device's own type behind `self`.
    pub fn of_device<T: State>(self: Arc<Self>) -> Result<Arc<T>> {
        let any: Arc<dyn Any + Send + Sync> = self;
        any.downcast().map_err(|_| anyhow::anyhow!("the state is that of another kind of device"))
    }
}

/// The memory to run one request at a time, with the next one queued.
pub trait Session: Send {
    /// Says that from now on the first inputs and outputs are only this large, and dense from the start of their
    /// buffers. No more of them is copied. No request is in flight.
    fn set_live_shapes(&mut self, inputs: &[Vec<usize>], outputs: &[Vec<usize>]);

    /// Takes the plan's inputs, in order, for all requests that follow. None is in flight.
    fn set_inputs(&mut self, inputs: &[Tensor]) -> Result<()>;

    /// Starts an inference. At most one other is in flight.
    fn submit(&mut self, request: Request) -> Result<()>;

    /// Waits for the oldest request in flight, of which there is one.
    fn collect(&mut self) -> Result<Timing>;

    /// The outputs of the last request. None is in flight.
    fn outputs(&mut self) -> Result<Vec<Tensor>>;

    /// Runs up to `count` inferences on the present inputs, and shows `each` the outputs of one after the other.
    /// None is in flight. A device may have started one more when `each` breaks off.
    fn repeat(&mut self, count: usize, each: &mut dyn FnMut(Vec<Tensor>) -> ControlFlow<()>) -> Result<()> {
        for _ in 0..count {
            self.submit(Request::default())?;
            self.collect()?;
            if each(self.outputs()?).is_break() {
                break;
            }
        }
        Ok(())
    }

    /// Runs one inference, and returns the milliseconds of each kernel.
    fn profile(&mut self) -> Result<Vec<f64>>;

    /// Runs one kernel to its end, on the buffers as they are.
    fn run_kernel(&mut self, kernel: usize) -> Result<()>;

    /// The contents of an output or of a buffer in the arena.
    fn read_buffer(&mut self, id: BufferId) -> Result<Vec<u8>>;

    /// Fills a buffer in the arena with zeros.
    fn zero_buffer(&mut self, id: BufferId) -> Result<()>;

    /// Queues an inference on the caller's CUDA stream and device memory, given in the plan's order.
    ///
    /// The plan's last inputs are `small`, and come from the host. Its last output may be left out, for `take_counts`.
    ///
    /// # Safety
    /// The stream and the memory must be this GPU's, of the plan's sizes, and valid until the inference is done.
    unsafe fn enqueue(
        &mut self,
        _stream: usize,
        _inputs: &[u64],
        _small: &[Tensor],
        _outputs: &[u64],
    ) -> Result<()> {
        bail!(ErrorKind::BadInput.error(NO_DEVICE_MEMORY))
    }

    /// Waits for what `enqueue` queued, and fails if an index was out of range.
    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }

    /// After `synchronize`: the output that `enqueue` left out, of each inference since the last call, the oldest
    /// first. Only the latest [`MAX_KEPT_COUNTS`] are kept.
    fn take_counts(&mut self) -> Vec<Vec<u8>> {
        Vec::new()
    }
}
