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
    /// The outputs.
    pub output_bytes: usize,
    /// Those and the inputs, which a GPU also stages in the host's memory.
    pub port_bytes: usize,
    /// Those, and the intermediate tensors.
    pub bytes: usize,
}

impl ArenaSize {
    /// What `plan` takes.
    pub fn of(plan: &Plan) -> Self {
        let [input_bytes, output_bytes]: [usize; 2] = [&plan.inputs, &plan.outputs]
            .map(|ports| ports.iter().map(|port| port.bytes().next_multiple_of(ALIGNMENT)).sum());
        let port_bytes = input_bytes + output_bytes;
        Self { output_bytes, port_bytes, bytes: port_bytes + plan.arena_bytes }
    }

    /// The least size that holds both.
    #[must_use]
    pub fn max(self, other: Self) -> Self {
        Self {
            output_bytes: self.output_bytes.max(other.output_bytes),
            port_bytes: self.port_bytes.max(other.port_bytes),
            bytes: self.bytes.max(other.bytes),
        }
    }

    /// Whether a plan that takes `other` fits. The host's memory for outputs grows by itself.
    pub fn holds(self, other: Self) -> bool {
        self.port_bytes >= other.port_bytes && self.bytes >= other.bytes
    }
}
