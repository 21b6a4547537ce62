//! The devices that engines run on.

mod cpu;
mod cuda;

pub use cpu::Cpu;
pub use cuda::Cuda;
pub use truexec_backend::{Arena, ArenaSize, Effort, Executable, Job, MAX_KEPT_COUNTS, Session, State};

use anyhow::Result;
use std::sync::Arc;
use truexec_cuda::Gpu;
use truexec_summary::{DeviceSummary, Precision, Roofline};

/// An open device.
pub trait Backend: Send + Sync {
    fn summary(&self) -> DeviceSummary;

    fn gpu(&self) -> Option<&Gpu> {
        None
    }

    /// A GPU's compute capability.
    fn architecture(&self) -> Option<u32> {
        None
    }

    fn roofline(&self, precisions: &[Precision]) -> Result<Option<Roofline>>;

    /// The memory that could still be taken, if that is known.
    fn free_bytes(&self) -> Option<u64>;

    /// Takes the memory that the sessions of a context share, or uses the caller's at `address`.
    ///
    /// # Safety
    /// That must be `size.bytes` of this device's, and outlive the arena.
    unsafe fn arena(&self, size: ArenaSize, address: Option<u64>) -> Result<Arc<dyn Arena>>;

    fn build(&self, job: Job) -> Result<Arc<dyn Executable>>;
}
