//! The memory that all sessions of one execution context share, since only one of them runs at a time.

use anyhow::Result;
use std::any::Any;
use std::sync::Arc;
use truexec_plan::{ALIGNMENT, Plan};

/// A device's own kind of it.
pub trait Arena: Any + Send + Sync {}

impl dyn Arena {
    /// The device's own type behind `self`.
    pub fn of_device<T: Arena>(self: Arc<Self>) -> Result<Arc<T>> {
        let any: Arc<dyn Any + Send + Sync> = self;
        any.downcast().map_err(|_| anyhow::anyhow!("the arena is that of another kind of device"))
    }
}

/// How much of it a plan takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ArenaSize {
    /// The inputs and outputs, which a GPU also stages in the host's memory.
    pub port_bytes: usize,
    /// Those, and the intermediate tensors.
    pub bytes: usize,
}

impl ArenaSize {
    /// What `plan` takes.
    pub fn of(plan: &Plan) -> Self {
        let ports = plan.inputs.iter().chain(&plan.outputs);
        let port_bytes = ports.map(|port| port.bytes().next_multiple_of(ALIGNMENT)).sum();
        Self { port_bytes, bytes: port_bytes + plan.arena_bytes }
    }

    /// The least size that holds both.
    #[must_use]
    pub fn max(self, other: Self) -> Self {
        Self { port_bytes: self.port_bytes.max(other.port_bytes), bytes: self.bytes.max(other.bytes) }
    }

    /// Whether a plan that takes `other` fits.
    pub fn holds(self, other: Self) -> bool {
        self.max(other) == self
    }
}
