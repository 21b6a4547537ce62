//! The one arena in which the plans of a context take turns.

use crate::Device;
use crate::backend::{Arena, ArenaSize};
use anyhow::Result;
use std::sync::Arc;
use truexec_plan::Plan;

/// An arena that gives way to a larger one when a plan does not fit.
#[derive(Default)]
pub struct GrowingArena {
    arena: Option<Arc<dyn Arena>>,
    size: ArenaSize,
}

impl GrowingArena {
    /// One of `size` on `device`, in the caller's memory if there is an `address`.
    ///
    /// # Safety
    /// That must be `size.bytes` of the device's, and outlive the arena.
    pub unsafe fn new(device: &Device, size: ArenaSize, address: Option<u64>) -> Result<Self> {
        // SAFETY: the caller gives the same promise.
        Ok(Self { arena: Some(unsafe { device.backend.arena(size, address) }?), size })
    }

    /// `None` until it has had to hold a plan.
    pub fn present(&self) -> Option<Arc<dyn Arena>> {
        self.arena.clone()
    }

    pub fn holds(&self, plan: &Plan) -> bool {
        self.arena.is_some() && self.size.holds(ArenaSize::of(plan))
    }

    /// Grows to hold `plan`. The old arena is freed with the last of its sessions.
    pub fn make_room(&mut self, device: &Device, plan: &Plan) -> Result<()> {
        if !self.holds(plan) {
            self.arena = None;
            // SAFETY: no memory is given.
            *self = unsafe { Self::new(device, self.size.max(ArenaSize::of(plan)), None) }?;
        }
        Ok(())
    }
}
