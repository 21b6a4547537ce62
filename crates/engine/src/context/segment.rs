//! The plans that a context has ready, all in one arena. Those that run after the host has stepped in have the next.

use super::slot::Slot;
use crate::arena::GrowingArena;
use crate::engine::Shared;
use crate::recent::CACHED_SHAPES;
use crate::specialization::Specialization;
use anyhow::Result;
use itertools::Itertools;
use std::collections::VecDeque;
use std::sync::Arc;

#[derive(Default)]
pub struct Segment {
    arena: GrowingArena,
    /// The first is for the present inputs.
    slots: VecDeque<Slot>,
    next: Option<Box<Segment>>,
    /// The first failure on the caller's stream that was seen before the caller waited.
    unreported: Option<anyhow::Error>,
}

impl Segment {
    /// Whatever is ready gets its slot now, so that no request waits for a CUDA graph to be made.
    pub fn of_ready(engine: &Shared, arena: GrowingArena) -> Result<Self> {
        let slots = engine.ready().map(|ready| Slot::new(ready.clone(), arena.present())).try_collect()?;
        Ok(Self { arena, slots, ..Self::default() })
    }

    pub fn present(&self) -> &Slot {
        &self.slots[0]
    }

    pub fn present_mut(&mut self) -> &mut Slot {
        &mut self.slots[0]
    }

    pub fn next(&mut self) -> &mut Self {
        self.next.get_or_insert_default()
    }

    /// Makes the first slot that `serves` the present one, or else a new one for what `find` gives.
    pub fn switch(
        &mut self,
        engine: &Shared,
        serves: impl Fn(&Specialization) -> bool,
        find: impl FnOnce() -> Result<Arc<Specialization>>,
    ) -> Result<()> {
        let Some(position) = self.slots.iter().position(|slot| serves(&slot.specialization)) else {
            return self.add(engine, find()?);
        };
        self.slots.make_contiguous()[..=position].rotate_right(1);
        self.present().grown.clone().map_or(Ok(()), |grown| self.add(engine, grown))
    }

    /// The same for `wanted`, or for what that has grown into.
    pub fn switch_to(&mut self, engine: &Shared, wanted: &Arc<Specialization>) -> Result<()> {
        self.switch(engine, |own| own.grew_from(wanted), || Ok(wanted.clone()))
    }

    /// Makes a new slot the present one. It takes the place of those that it grew from, and of all if the arena grows.
    pub fn add(&mut self, engine: &Shared, specialization: Arc<Specialization>) -> Result<()> {
        let keeps_arena = self.arena.holds(&specialization.compiled.plan);
        self.arena.make_room(&engine.device, &specialization.compiled.plan)?;
        let (new, mut cached) = (Slot::new(specialization.clone(), self.arena.present())?, 1);
        for mut slot in std::mem::replace(&mut self.slots, VecDeque::from([new])) {
            let is_ready = engine.ready().any(|ready| slot.specialization.grew_from(ready));
            cached += usize::from(!is_ready);
            if keeps_arena
                && !specialization.grew_from(&slot.specialization)
                && (is_ready || cached <= CACHED_SHAPES)
            {
                self.slots.push_back(slot);
            } else {
                self.unreported = self.unreported.take().or(slot.synchronize(engine).err());
            }
        }
        Ok(())
    }

    /// Queues an inference of the present slot on the caller's stream and memory.
    ///
    /// # Safety
    /// As for [`Slot::enqueue`].
    pub unsafe fn enqueue(
        &mut self,
        engine: &Shared,
        stream: usize,
        inputs: &[u64],
        outputs: &[u64],
    ) -> Result<()> {
        let slot = &mut self.slots[0];
        if slot.must_synchronize() {
            self.unreported = self.unreported.take().or(slot.synchronize(engine).err());
        }
        // SAFETY: the caller gives the same promise.
        unsafe { slot.enqueue(stream, inputs, outputs) }
    }

    /// Waits for all that was queued, and gives the first failure.
    pub fn synchronize(&mut self, engine: &Shared) -> Result<()> {
        let earlier = self.unreported.take().map_or(Ok(()), Err);
        self.slots.iter_mut().map(|slot| slot.synchronize(engine)).fold(earlier, Result::and)
    }

    /// See [`crate::Context::tune`].
    pub fn tune(&self, engine: &Shared) -> Result<bool> {
        let later = std::iter::successors(self.next.as_deref(), |segment| segment.next.as_deref());
        let mut slots = [self.present()].into_iter().chain(later.flat_map(|segment| &segment.slots));
        slots.try_fold(false, |any, slot| {
            Ok(slot.specialization.compiled.executable.tune(&*engine.device.progress)? || any)
        })
    }
}
