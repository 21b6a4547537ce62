//! A context whose runs go on from each other.

use super::StateOptions;
use super::pairs::Kind;
use super::roles::Role;
use super::runner::Runners;
use super::wiring::{LENGTH, Run, Stateful, Wired};
use crate::backend::Effort;
use crate::compiled::History;
use crate::specialization::Values;
use crate::tensors::{live_outputs, resized};
use crate::{Engine, Shapes};
use anyhow::{Context, Result, ensure};
use itertools::{Itertools, izip};
use std::fmt;
use truexec_error::{ErrorKind, OrKind};
use truexec_plan::Port;
use truexec_tensor::{DType, Dims, Tensor};

/// The positions that a cache has room for, if neither the model nor the options say.
const DEFAULT_CAPACITY: usize = 2048;

/// A context whose runs go on from each other: some outputs stay on the device, and are inputs of the next run.
///
/// A state of a fixed shape starts as zeros. A cache starts empty, and one plan serves all of its lengths.
pub struct StatefulContext {
    model: Stateful,
    capacity: usize,
    /// The engine's plans keep the weights on the device.
    _engine: Engine,
    /// What the first run laid out.
    memory: Option<Memory>,
    /// The positions that the caches hold, or `None` before the first run.
    length: Option<usize>,
    /// Whether a run has failed that may have changed the states.
    needs_reset: bool,
}

struct Memory {
    states: Vec<Port>,
    plans: Runners<(Run, Wired)>,
}

impl Engine {
    /// A new execution context that keeps state between its runs.
    pub fn stateful_context(&self, options: &StateOptions) -> Result<StatefulContext> {
        let model = Stateful::new(self.0.source.clone(), self.0.device.clone(), &options.pairs)?;
        let capacity = model.capacity(options.capacity)?.unwrap_or(DEFAULT_CAPACITY);
        Ok(StatefulContext {
            model,
            capacity,
            _engine: self.clone(),
            memory: None,
            length: None,
            needs_reset: false,
        })
    }
}

impl StatefulContext {
    /// One inference. Neither `inputs` nor the outputs have the states. The first use of new shapes compiles for them.
    ///
    /// If it fails on the device, as at an index out of range, a recurrent state is lost until [`Self::reset`].
    pub fn run(&mut self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<Vec<(String, Tensor)>> {
        ensure!(
            !self.needs_reset,
            ErrorKind::BadCall.error("a run failed, and may have changed the state; reset the context first")
        );
        let (mut values, length) = (self.model.checked(inputs).or_kind(ErrorKind::BadInput)?, self.cached());
        if let Some(flag) = self.model.input(Role::UsesCache) {
            values.insert(flag.info.name.clone(), flag.filled(1, 1, |_, _| 0));
        }
        self.model.check_complete(&values)?;
        let run = self.run_of(&values).or_kind(ErrorKind::BadInput)?;
        self.model.source.check_files()?;
        self.compile_for(&run)?;
        let Self { model, memory, .. } = self;
        let selected =
            memory.as_mut().map(|memory| memory.plans.select(|(own, _)| *own == run)).transpose()?;
        let ((_, wired), runner) = selected.flatten().expect("the plan was made");
        let resolved = model.resolve(wired, &run, length)?;
        values.insert(LENGTH.into(), Tensor::scalar(DType::I64, length as i64));

        // What a failed run leaves in a cache lies beyond its length.
        self.needs_reset = model.pairs.iter().any(|pair| pair.kind == Kind::Recurrent);
        let outputs = live_outputs(&wired.live, &resolved, runner.run(&values)?, model.shown_outputs());
        let outputs = outputs.map_err(Stateful::explain_void_run)?;
        (self.length, self.needs_reset) = (Some(length + run.new_tokens), false);
        Ok(izip!(&runner.compiled.plan.outputs, outputs)
            .map(|(port, tensor)| (port.name.clone(), tensor))
            .collect())
    }

    /// Empties the caches and zeroes the other states, as before the first run. The batch may then change.
    pub fn reset(&mut self) -> Result<()> {
        (self.length, self.needs_reset) = (None, false);
        self.memory.iter().try_for_each(|memory| memory.plans.state.clear())
    }

    /// The positions that the caches hold. It stays zero if they are static, and the inputs say where to write.
    pub fn cached(&self) -> usize {
        self.length.unwrap_or(0)
    }

    /// Each input that is state, with the output that feeds it.
    pub fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.model.pairs.iter().map(|pair| (&*pair.input.name, &*pair.output))
    }

    /// A copy of what the input `name` holds for the next run.
    pub fn state(&self, name: &str) -> Result<Tensor> {
        let position = self.model.pairs.iter().position(|pair| pair.input.name == name);
        let position =
            position.with_context(|| ErrorKind::BadInput.error(format!("`{name}` is no state")))?;
        let memory = self.memory.as_ref().filter(|_| self.length.is_some());
        let (memory, (_, compiled)) =
            memory
                .and_then(|memory| Some((memory, memory.plans.iter().next()?)))
                .with_context(|| ErrorKind::BadCall.error("the states have no shapes before a first run"))?;
        let stored = &compiled.plan.states[position];
        let (whole, mut shape) = (memory.plans.state.read(position)?, stored.shape.clone());
        if let Kind::Cache(axis) = self.model.pairs[position].kind {
            shape[axis] = self.cached();
        }
        let own = resized(&Tensor::from_bytes(stored.dtype, stored.shape.clone(), whole)?, &shape)?;
        truexec_cpu::cast(&own, memory.states[position].dtype)
    }

    /// What a plan must be made for to take `values`.
    fn run_of(&self, values: &Values) -> Result<Run> {
        let (model, length, capacity) = (&self.model, self.cached(), self.capacity);
        let mut shapes: Shapes =
            values.iter().map(|(name, tensor)| (name, tensor.shape().to_vec())).collect();
        // Without tokens, embeddings or features have the sequence.
        let sequences =
            model.input(Role::Tokens).into_iter().chain(&model.inputs).filter(|input| !input.grows());
        let mut lengths = sequences.filter_map(|input| shapes.0[&input.info.name].get(1).copied());
        let new_tokens = if model.has_cache() {
            lengths.next().context("no input has a sequence to be cached")?
        } else {
            0
        };
        let total = length + new_tokens;
        model.check_room(total, capacity, "the cached and the new tokens")?;
        for mask in model.inputs.iter().filter(|input| input.grows() && model.has_cache()) {
            let name = &mask.info.name;
            let shape = shapes.0.get_mut(name).expect("all inputs are given");
            ensure!(
                matches!(shape[..], [_, width] if width == total),
                "`{name}` must cover the {length} cached and the {new_tokens} new tokens, but it is {}",
                Dims(shape)
            );
            shape[1] = if length == 0 { total } else { capacity };
        }
        let starts_empty =
            model.pairs.iter().any(|pair| matches!(pair.kind, Kind::Cache(_) | Kind::Encoder(_)));
        Ok(Run { shapes, new_tokens, capacity, is_first: self.length.is_none() || !starts_empty })
    }

    /// Makes the plan for `run`, unless there is one.
    fn compile_for(&mut self, run: &Run) -> Result<()> {
        let known =
            self.memory.iter().flat_map(|memory| memory.plans.iter()).map(|((own, _), _)| own).collect_vec();
        if known.contains(&run) {
            return Ok(());
        }
        let states = self.memory.as_ref().map_or(&[][..], |memory| &memory.states);
        let wired = self
            .model
            .wire(run, states)
            .with_context(|| format!("cannot build the model for {:#}", run.shapes))?;
        let fits = wired.states == states;
        ensure!(
            fits || self.length.is_none(),
            ErrorKind::BadInput
                .error("these inputs need states of other shapes than the last; reset the context first")
        );
        // Prompts come in all lengths, and each runs once. Only the first is worth the wait for the tuner.
        let is_another_prompt = run.new_tokens > 1 && known.iter().any(|own| own.new_tokens > 1);
        let effort = if is_another_prompt { Effort::Untuned } else { Effort::Tuned };
        let history = History { shares_weights: true, effort, ..History::default() };
        let compiled = self.model.compile(&wired.graph, &[], history)?;
        let memory = match self.memory.take().filter(|_| fits) {
            Some(memory) => memory,
            None => {
                Memory { states: wired.states.clone(), plans: Runners::new(compiled.executable.state()?) }
            }
        };
        self.memory.insert(memory).plans.add(&self.model.device, (run.clone(), wired), compiled)
    }
}

impl fmt::Debug for StatefulContext {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "StatefulContext with {} states on {}", self.model.pairs.len(), self.model.device)
    }
}
