//! Plans that are ready to run on one state.

use crate::Device;
use crate::Request;
use crate::arena::GrowingArena;
use crate::backend::{Arena, Session, State};
use crate::compiled::Compiled;
use crate::recent::Recent;
use crate::specialization::Values;
use crate::tensors::resized;
use anyhow::Result;
use itertools::Itertools;
use std::sync::Arc;
use truexec_tensor::Tensor;

/// One such plan.
pub struct Runner {
    pub compiled: Compiled,
    pub session: Box<dyn Session>,
}

impl Runner {
    /// Without an `arena`, it takes memory of its own.
    pub fn new(compiled: Compiled, state: Arc<dyn State>, arena: Option<Arc<dyn Arena>>) -> Result<Self> {
        Ok(Self { session: compiled.executable.clone().session_in(state, arena)?, compiled })
    }

    /// Takes the plan's inputs from `values`, which may be smaller than them.
    pub fn set_inputs(&mut self, values: &Values) -> Result<()> {
        let ports = self.compiled.plan.inputs.iter();
        let inputs: Vec<_> = ports.map(|port| resized(&values[&port.name], &port.shape)).try_collect()?;
        self.session.set_inputs(&inputs)
    }

    pub fn run(&mut self, values: &Values) -> Result<Vec<Tensor>> {
        self.set_inputs(values)?;
        self.session.submit(Request::default())?;
        self.session.collect()?;
        self.session.outputs()
    }
}

/// The recent plans for several shapes, which take turns in one arena. Each comes with what it was `For`.
pub struct Runners<For> {
    pub state: Arc<dyn State>,
    arena: GrowingArena,
    plans: Recent<Entry<For>>,
}

struct Entry<For> {
    made_for: For,
    compiled: Compiled,
    /// Made when it is needed, and dropped when the arena grows.
    runner: Option<Runner>,
}

impl<For> Runners<For> {
    pub fn new(state: Arc<dyn State>) -> Self {
        Self { state, arena: GrowingArena::default(), plans: Recent::default() }
    }

    pub fn add(&mut self, device: &Device, made_for: For, compiled: Compiled) -> Result<()> {
        if !self.arena.holds(&compiled.plan) {
            self.plans.iter_mut().for_each(|entry| entry.runner = None);
            self.arena.make_room(device, &compiled.plan)?;
        }
        self.plans.add(Entry { made_for, compiled, runner: None });
        Ok(())
    }

    /// The plan that `is_wanted`, if there is one.
    pub fn select(&mut self, is_wanted: impl Fn(&For) -> bool) -> Result<Option<(&For, &mut Runner)>> {
        let Some(Entry { made_for, compiled, runner }) =
            self.plans.select(|entry| is_wanted(&entry.made_for))
        else {
            return Ok(None);
        };
        let new = || Runner::new(compiled.clone(), self.state.clone(), self.arena.present());
        let ready = runner.take().map_or_else(new, Ok)?;
        Ok(Some((made_for, runner.insert(ready))))
    }

    /// The most recently used comes first.
    pub fn iter(&self) -> impl Iterator<Item = (&For, &Compiled)> {
        self.plans.iter().map(|entry| (&entry.made_for, &entry.compiled))
    }
}
