//! Contexts that feed outputs back to inputs, in place on the device.

pub mod pairs;
pub mod roles;
pub mod wiring;

use crate::backend::{Session, State};
use crate::compiled::{Compiled, History};
use crate::engine::CACHED_SHAPES;
use crate::padding::resized;
use crate::specialization::Values;
use crate::{Engine, Request, Shapes};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use pairs::Kind;
use roles::Role;
use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::Arc;
use truexec_error::{ErrorKind, Opt, OrKind};
use truexec_onnx::{Dim, Graph, ValueInfo};
use truexec_plan::Port;
use truexec_tensor::{DType, Dims, Tensor};
use wiring::{LENGTH, Run, Stateful, Wired};

/// The positions that a cache has room for, if neither the model nor the options say.
const DEFAULT_CAPACITY: usize = 2048;

/// Which tensors stay on the device, and how far they may grow.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct StateOptions {
    /// For each input that is state, the output that feeds it. If there are none, they are found by the graph's
    /// structure and by names such as `past_key_values.0.key` and `present.0.key`, or `h_in` and `h_out`.
    pub pairs: BTreeMap<String, String>,
    /// The positions that a cache has room for.
    pub capacity: Option<usize>,
}

impl StateOptions {
    /// Takes the pairs from text such as `h=h_next,c=c_next`.
    pub fn set_pairs(&mut self, text: &str) -> Result<()> {
        let pair = |pair: &str| {
            let wrong = || ErrorKind::BadOption.error(format!("write `{pair}` as INPUT=OUTPUT"));
            pair.split_once('=').map(|(input, output)| (input.into(), output.into())).with_context(wrong)
        };
        self.pairs = text.split(',').map(pair).try_collect()?;
        Ok(())
    }
}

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
}

struct Memory {
    states: Vec<Port>,
    state: Arc<dyn State>,
    /// The most recently used comes first.
    slots: VecDeque<Slot>,
}

struct Slot {
    run: Run,
    wired: Wired,
    runner: Runner,
}

/// A plan, ready to run on a state.
pub(crate) struct Runner {
    pub compiled: Compiled,
    pub session: Box<dyn Session>,
}

impl Runner {
    pub fn new(compiled: Compiled, state: &Arc<dyn State>) -> Result<Self> {
        Ok(Self { session: compiled.executable.clone().session_on(state.clone())?, compiled })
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

impl Engine {
    /// A new execution context that keeps state between its runs.
    pub fn stateful_context(&self, options: &StateOptions) -> Result<StatefulContext> {
        let model = Stateful::new(self.0.source.clone(), self.0.device.clone(), &options.pairs)?;
        let capacity = model.capacity(options.capacity)?.unwrap_or(DEFAULT_CAPACITY);
        Ok(StatefulContext { model, capacity, _engine: self.clone(), memory: None, length: None })
    }
}

/// The shapes of a step after one token, if `graph` is a decoder that leaves sizes open besides the batch.
pub(crate) fn one_step(graph: &Graph) -> Option<Shapes> {
    let pairs = pairs::find(graph, &BTreeMap::new()).ok()?;
    let inputs = roles::find(graph, &pairs);
    let has_cache = pairs.iter().any(|pair| matches!(pair.kind, Kind::Cache(_)));
    (has_cache && inputs.iter().any(|input| input.role == Role::Tokens)).then_some(())?;
    let shape = |info: &ValueInfo| {
        let grows = inputs.iter().any(|input| input.grows() && input.info.name == info.name);
        let size = |(axis, dim): (usize, &Dim)| dim.size().unwrap_or(if grows && axis == 1 { 2 } else { 1 });
        Some((info.name.clone(), info.shape.as_ref()?.iter().enumerate().map(size).collect()))
    };
    let infos = inputs.iter().map(|input| &input.info).chain(pairs.iter().map(|pair| &pair.input));
    infos.map(shape).collect::<Option<_>>().map(Shapes)
}

impl Stateful {
    /// The room of the caches, if the model fixes it or it is `asked` for.
    pub fn capacity(&self, asked: Option<usize>) -> Result<Option<usize>> {
        let (fixed, wrong) = (self.fixed_capacity(), |why: String| ErrorKind::BadOption.error(why));
        ensure!(asked != Some(0), wrong("a cache needs room for at least one position".into()));
        if let Some((fixed, asked)) = fixed.zip(asked) {
            ensure!(
                asked == fixed,
                wrong(format!("the model fixes its cache at {fixed} positions, not {asked}"))
            );
        }
        Ok(fixed.or(asked))
    }

    /// Fails unless `needed` positions fit into `capacity`.
    pub fn check_room(&self, needed: usize, capacity: usize, what: &str) -> Result<()> {
        let is_bounded = self.pairs.iter().any(|pair| matches!(pair.kind, Kind::Cache(_) | Kind::Buffer(_)));
        let error = ErrorKind::BadInput
            .error(format!("{what} need {needed} positions, and the cache has {capacity}"));
        match self.fixed_capacity() {
            _ if needed <= capacity || !is_bounded => Ok(()),
            Some(_) => Err(anyhow::Error::from(error)
                .context("the model's cache is too short; export it with a longer one")),
            None => Err(error.remedy("raise {}", [Opt::Capacity]).into()),
        }
    }

    /// `inputs` by name, once they are known to be inputs of the model that are no states, and of its types.
    pub fn checked(&self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<Values> {
        let mut values = Values::new();
        for (name, tensor) in inputs {
            let wanted = crate::shapes::find(&self.source.model.graph.inputs, name.as_ref())?;
            let (name, dtype) = (&wanted.name, tensor.dtype());
            let is_state = self.pairs.iter().any(|pair| pair.input.name == *name);
            ensure!(!is_state, "the input `{name}` is state, which stays on the device; leave it out");
            let kind = wanted.type_name();
            ensure!(
                wanted.dtype == Some(dtype),
                "the input `{name}` must be {kind}, but it is {dtype}; convert it"
            );
            ensure!(
                values.insert(name.clone(), tensor.clone()).is_none(),
                "the input `{name}` is given twice"
            );
        }
        Ok(values)
    }

    /// Fails unless `values` has every input that is no state.
    pub fn check_complete(&self, values: &Values) -> Result<()> {
        let names = self.inputs.iter().map(|input| &input.info.name);
        let missing = names.filter(|name| !values.contains_key(*name)).join("`, `");
        ensure!(
            missing.is_empty(),
            ErrorKind::BadInput.error(format!("no data was given for the input `{missing}`"))
        );
        Ok(())
    }
}

impl StatefulContext {
    /// One inference. Neither `inputs` nor the outputs have the states. The first use of new shapes compiles for them.
    pub fn run(&mut self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<Vec<(String, Tensor)>> {
        let (mut values, length) = (self.model.checked(inputs).or_kind(ErrorKind::BadInput)?, self.cached());
        if let Some(flag) = self.model.input(Role::UsesCache) {
            values.insert(flag.info.name.clone(), flag.filled(1, 1, |_, _| 0));
        }
        self.model.check_complete(&values)?;
        let run = self.run_of(&values).or_kind(ErrorKind::BadInput)?;
        self.model.source.check_files()?;
        self.switch(&run)?;
        let Slot { wired, runner, .. } = &mut self.memory.as_mut().expect("a slot was chosen").slots[0];
        let shapes = self.model.output_shapes(wired, &run, length)?;
        values.insert(LENGTH.into(), Tensor::scalar(DType::I64, length as i64));
        let outputs = runner.run(&values)?;
        self.length = Some(length + run.growth);
        let cut = |(port, tensor): (&Port, Tensor)| {
            Ok((port.name.clone(), resized(&tensor, shapes.get(&port.name).unwrap_or(&port.shape))?))
        };
        runner.compiled.plan.outputs.iter().zip(outputs).map(cut).collect()
    }

    /// Empties the caches and zeroes the other states, as before the first run. The batch may then change.
    pub fn reset(&mut self) -> Result<()> {
        self.length = None;
        self.memory.iter().try_for_each(|memory| memory.state.clear())
    }

    /// The positions that the caches hold.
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
        let memory = memory
            .with_context(|| ErrorKind::BadCall.error("the states have no shapes before a first run"))?;
        let stored = &memory.slots[0].runner.compiled.plan.states[position];
        let (whole, mut shape) = (memory.state.read(position)?, stored.shape.clone());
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
        let growth = if model.has_cache() {
            lengths.next().context("no input has a sequence to be cached")?
        } else {
            0
        };
        model.check_room(length + growth, capacity, "the cached and the new tokens")?;
        for mask in model.inputs.iter().filter(|input| input.grows() && model.has_cache()) {
            let (name, total) = (&mask.info.name, length + growth);
            let shape = shapes.0.get_mut(name).expect("all inputs are given");
            ensure!(
                matches!(shape[..], [_, width] if width == total),
                "`{name}` must cover the {length} cached and the {growth} new tokens, but it is {}",
                Dims(shape)
            );
            shape[1] = if length == 0 { total } else { capacity };
        }
        let starts_empty =
            model.pairs.iter().any(|pair| matches!(pair.kind, Kind::Cache(_) | Kind::Encoder(_)));
        Ok(Run { shapes, growth, capacity, is_first: self.length.is_none() || !starts_empty })
    }

    /// Makes the slot for `run` the first.
    fn switch(&mut self, run: &Run) -> Result<()> {
        if let Some(Memory { slots, .. }) = &mut self.memory
            && let Some(position) = slots.iter().position(|slot| slot.run == *run)
        {
            slots.make_contiguous()[..=position].rotate_right(1);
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
        let history = History { shares_weights: true, ..History::default() };
        let compiled = self.model.compile(&wired.graph, &[], history)?;
        let mut memory = match self.memory.take().filter(|_| fits) {
            Some(memory) => memory,
            None => Memory {
                states: wired.states.clone(),
                state: compiled.executable.state()?,
                slots: VecDeque::new(),
            },
        };
        let runner = Runner::new(compiled, &memory.state);
        memory.slots.truncate(CACHED_SHAPES - 1);
        let memory = self.memory.insert(memory);
        memory.slots.push_front(Slot { run: run.clone(), wired, runner: runner? });
        Ok(())
    }
}

impl fmt::Debug for StatefulContext {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "StatefulContext with {} states on {}", self.model.pairs.len(), self.model.device)
    }
}
