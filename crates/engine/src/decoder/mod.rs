//! Greedy decoding: one pass over the prompts, and then one plan for every step, on a cache that stays on the device.

mod graphs;
mod prompt;

use crate::backend::Effort;
use crate::backend::State;
use crate::compiled::{Compiled, Footprint, History};
use crate::engine::CACHED_SHAPES;
use crate::source::Source;
use crate::specialization::Values;
use crate::state::Runner;
use crate::state::roles::Role;
use crate::state::wiring::{Run, Stateful, Wired};
use crate::{BuildOptions, Device, Engine, EngineFile, Model, StateOptions, ValueInfo, summary};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use prompt::Prompts;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};
use truexec_error::{ErrorKind, Message, Opt, OrKind};
use truexec_summary::PlanSummary;
use truexec_tensor::{DType, Tensor};

/// Caches have room for this many positions or for a greater power of two, so that generations share their plans.
const MIN_CAPACITY: usize = 256;

/// How long a generation goes on.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The new tokens of each sequence.
    pub tokens: usize,
    /// A sequence ends with any of these ids, and repeats it until all have ended.
    pub stop: Vec<i64>,
}

impl GenerateOptions {
    /// Options for exactly this many new `tokens`.
    pub fn new(tokens: usize) -> Self {
        Self { tokens, stop: Vec::new() }
    }
}

/// What a generation gave, and how long it took.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Generation {
    /// The new tokens: `I64`, batch x steps.
    pub tokens: Tensor,
    /// The tokens of the longest prompt.
    pub prompt_tokens: usize,
    /// The wall time up to the first token, without any compilation.
    pub first_token: Duration,
    /// That from each token to the next.
    pub token_times: Vec<Duration>,
}

/// A model with a cache of keys and values, ready to continue prompts. Each thread needs its own.
///
/// It compiles for a batch size, a capacity and a prompt's length when they first come, and keeps the plans.
pub struct Decoder {
    model: Stateful,
    capacity: Option<usize>,
    /// An engine's plans keep the weights on the device.
    engine: Option<Engine>,
    loaded: Option<Loaded>,
}

/// The plans for one batch size and capacity, and their state.
struct Loaded {
    run: Run,
    wired: Wired,
    step: Runner,
    /// By the tokens that each takes.
    prompts: BTreeMap<usize, Runner>,
    state: Arc<dyn State>,
}

impl Engine {
    /// A decoder of this engine's model, which shares its weights.
    pub fn decoder(&self, state: &StateOptions) -> Result<Decoder> {
        let decoder = Decoder::of(self.0.source.clone(), &self.0.device, state)?;
        Ok(Decoder { engine: Some(self.clone()), ..decoder })
    }
}

impl Decoder {
    /// A decoder that runs `model` in the precision of `options`. Their shapes do not matter.
    pub fn new(model: Model, device: &Device, options: &BuildOptions, state: &StateOptions) -> Result<Self> {
        options.check_scales(&model)?;
        options.check_pins(&model).or_kind(ErrorKind::BadOption)?;
        Self::of(Source::of(model, options), device, state)
    }

    /// A decoder of the model in an engine's file, without the plans that the engine was built with.
    pub fn from_file(file: &EngineFile, device: &Device, state: &StateOptions) -> Result<Self> {
        file.verify()?;
        Self::of(file.source().or_kind(ErrorKind::BadModel)?, device, state)
    }

    fn of(source: Source, device: &Device, state: &StateOptions) -> Result<Self> {
        let model = Stateful::new(source, device.clone(), &state.pairs)?;
        ensure!(
            model.input(Role::Tokens).is_some(),
            ErrorKind::UnsupportedModel.error("the model has no input `input_ids` to take tokens")
        );
        Ok(Self { capacity: model.capacity(state.capacity)?, model, engine: None, loaded: None })
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.model.device
    }

    /// The inputs that a generation takes: the ids, the mask of their padding if the model has one, and then
    /// whatever is no cache, mask or position. The mask may be left out.
    pub fn inputs(&self) -> Vec<&ValueInfo> {
        self.inputs_with(&[Role::Tokens, Role::Mask, Role::Given])
    }

    /// The same without the mask.
    pub fn required_inputs(&self) -> Vec<&ValueInfo> {
        self.inputs_with(&[Role::Tokens, Role::Given])
    }

    fn inputs_with(&self, roles: &[Role]) -> Vec<&ValueInfo> {
        let with = |&role: &Role| self.model.inputs.iter().filter(move |input| input.role == role);
        roles.iter().flat_map(with).map(|input| &input.info).collect()
    }

    /// All of the model's own inputs for a pass over these prompts, with empty caches, as an [`Engine`] takes them.
    pub fn first_inputs(&self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<Vec<(String, Tensor)>> {
        let model = &self.model;
        let prompts = model
            .checked(inputs)
            .and_then(|values| Prompts::new(model, values))
            .or_kind(ErrorKind::BadInput)?;
        let capacity = self.capacity.unwrap_or(prompts.length);
        let values = prompts.first_inputs(prompts.length, capacity);
        model.check_complete(&values)?;
        let shapes = model.shapes(&model.run_of(&values, prompts.length, capacity, true), &[])?;
        let input = |info: &ValueInfo| {
            let empty = || {
                Tensor::from_fn(info.dtype.unwrap_or(DType::F32), shapes[&info.name].clone(), |_| 0.into())
            };
            (info.name.clone(), values.get(&info.name).cloned().unwrap_or_else(empty))
        };
        Ok(model.source.model.graph.inputs.iter().map(input).collect())
    }

    /// The inputs for `prompts` of any lengths. A model may need [others](Decoder::inputs) besides.
    pub fn inputs_for(&self, prompts: &[impl AsRef<[i64]>]) -> Result<Vec<(String, Tensor)>> {
        let lengths = || prompts.iter().map(|ids| ids.as_ref().len());
        let (batch, width) = (prompts.len(), lengths().max().unwrap_or(0));
        ensure!(lengths().min() > Some(0), ErrorKind::BadInput.error("a prompt needs at least one token"));
        ensure!(
            lengths().all_equal() || self.model.input(Role::Mask).is_some(),
            ErrorKind::BadInput
                .error("prompts of different lengths need a model with a mask; give one at a time")
        );
        let input = |role: Role| {
            let number = |sample: usize, at: usize| match (prompts[sample].as_ref().get(at), role) {
                (Some(&id), Role::Tokens) => id,
                (id, _) => id.is_some().into(),
            };
            self.model.input(role).map(|input| (input.info.name.clone(), input.filled(batch, width, number)))
        };
        Ok([Role::Tokens, Role::Mask].into_iter().filter_map(input).collect())
    }

    /// Compiles what [`Decoder::generate`] needs for these arguments.
    pub fn prepare(&mut self, inputs: &[(impl AsRef<str>, Tensor)], options: &GenerateOptions) -> Result<()> {
        self.begin(inputs, options).map(drop)
    }

    /// Continues the prompts in `inputs`. `on_token` is shown each sample's next token as it comes, and may end it.
    pub fn generate(
        &mut self,
        inputs: &[(impl AsRef<str>, Tensor)],
        options: &GenerateOptions,
        mut on_token: impl FnMut(&[i64]) -> ControlFlow<()>,
    ) -> Result<Generation> {
        let Feeds { length, width, prompt, step } = self.begin(inputs, options)?;
        let loaded = self.loaded.as_mut().expect("the plans were made");
        let (mut steps, mut times, started) = (Vec::<Vec<i64>>::new(), Vec::new(), Instant::now());
        let mut take = |outputs: Vec<Tensor>| {
            times.push(started.elapsed());
            let has_ended = |id: &&i64| options.stop.contains(id);
            let next = |(sample, id): (usize, truexec_tensor::Scalar)| {
                steps.last().map(|ids| &ids[sample]).filter(has_ended).copied().unwrap_or(id.to_int() as i64)
            };
            let ids = outputs[0].scalars().enumerate().map(next).collect_vec();
            let goes_on = !ids.contains(&graphs::NOT_FINITE)
                && on_token(&ids).is_continue()
                && !ids.iter().all(|id| has_ended(&id));
            steps.push(ids);
            if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        loaded.state.clear()?;
        loaded.step.set_inputs(&step)?;
        let first = loaded.prompts.get_mut(&width).expect("the plans were made").run(&prompt);
        if take(first.context("in the prompt, which may have a wrong id or be too long for the model")?)
            .is_continue()
        {
            let outcome = loaded.step.session.repeat(options.tokens - 1, &mut take);
            outcome.with_context(|| {
                format!("after {} new tokens, which may be all that the model has positions for", steps.len())
            })?;
        }
        let (batch, count) = (steps[0].len(), steps.len());
        ensure!(
            !steps[count - 1].contains(&graphs::NOT_FINITE),
            ErrorKind::UnsupportedModel
                .error(format!("the logits of new token {count} are not finite"))
                .remedy("if FP16 overflows, use {} or {}", [Opt::Precision.set_to("bf16"), Opt::Pins.into()])
        );
        let tokens = (0..batch).flat_map(|sample| steps.iter().map(move |ids| ids[sample])).collect();
        let token_times = times.iter().tuple_windows().map(|(earlier, later)| *later - *earlier).collect();
        Ok(Generation {
            tokens: Tensor::new([batch, count], tokens)?,
            prompt_tokens: length,
            first_token: times[0],
            token_times,
        })
    }

    /// What a step executes, once there has been one.
    pub fn summary(&self) -> Option<PlanSummary> {
        let (Loaded { step, run, prompts, .. }, mut summary) =
            (self.loaded.as_ref()?, PlanSummary::default());
        let (plan, source) = (&step.compiled.plan, &self.model.source);
        (summary.device, summary.requested) = (self.model.device.summary(), source.options.precision);
        (summary.outputs, summary.kernels) =
            (summary::tensors(&plan.outputs), summary::kernels(&step.compiled));
        let given = plan.inputs.iter().filter(|port| run.shapes.0.contains_key(&port.name)).cloned();
        (summary.inputs, summary.batch) = (summary::tensors(&given.collect_vec()), plan.outputs[0].shape[0]);
        Footprint { weight_bytes: summary.weight_bytes, context_bytes: summary.arena_bytes } =
            Footprint::of(plan);
        summary.arena_bytes +=
            prompts.values().map(|prompt| prompt.compiled.plan.arena_bytes as u64).sum::<u64>();
        summary.notes = self.notes().iter().map(Message::to_string).collect();
        Some(summary)
    }

    /// The bytes of the caches and other states, and the positions that they have room for.
    pub fn cache(&self) -> Option<CacheSize> {
        let Loaded { step, run, .. } = self.loaded.as_ref()?;
        let bytes = step.compiled.plan.states.iter().map(|port| port.bytes() as u64).sum();
        Some(CacheSize { capacity: run.capacity, bytes })
    }

    /// What the user should know of the model and of the plans so far.
    pub fn notes(&self) -> Vec<Message> {
        let of_plans = self.loaded.iter().flat_map(|loaded| {
            let runners = loaded.prompts.values().chain([&loaded.step]);
            runners.flat_map(|runner| runner.compiled.executable.notes()).chain(loaded.wired.notes.clone())
        });
        self.model.source.notes.iter().cloned().chain(of_plans.unique().map(Message::new)).collect()
    }

    /// The milliseconds of each kernel of [`Decoder::summary`] by itself, on the cache as the last generation left it.
    pub fn profile(&mut self) -> Result<Vec<f64>> {
        let loaded =
            self.loaded.as_mut().with_context(|| ErrorKind::BadCall.error("nothing has been generated"))?;
        // The last step once more, since there may be no room for another.
        let counter = loaded.step.compiled.plan.states.len() - 1;
        let steps = i64::from_le_bytes(loaded.state.read(counter)?.as_slice().try_into()?);
        loaded.state.write(counter, &(steps - 1).max(0).to_le_bytes())?;
        loaded.step.session.profile()
    }

    /// The step's plan as text, for those who work on the compiler.
    #[doc(hidden)]
    pub fn dump_plan(&self) -> String {
        self.loaded.as_ref().map_or(String::new(), |loaded| loaded.step.compiled.plan.to_string())
    }

    /// Checks a request, and has its plans ready.
    fn begin(&mut self, inputs: &[(impl AsRef<str>, Tensor)], options: &GenerateOptions) -> Result<Feeds> {
        let model = &self.model;
        ensure!(options.tokens > 0, ErrorKind::BadOption.error("a generation needs at least one token"));
        let prompts = model
            .checked(inputs)
            .and_then(|values| Prompts::new(model, values))
            .or_kind(ErrorKind::BadInput)?;
        // The last token is never fed.
        let needed = prompts.length.saturating_add(options.tokens - 1);
        let present = self.loaded.as_ref().map(|loaded| loaded.run.capacity).filter(|&room| room >= needed);
        let fresh = needed.checked_next_power_of_two().unwrap_or(needed).max(MIN_CAPACITY);
        let capacity = self.capacity.or(present).unwrap_or(fresh);
        let what = format!("a prompt of {} tokens and {} new ones", prompts.length, options.tokens);
        model.check_room(needed, capacity, &what)?;
        model.source.check_files()?;

        let feeds = |width| Feeds {
            length: prompts.length,
            width,
            prompt: prompts.first_inputs(width, capacity),
            step: prompts.step_inputs(capacity),
        };
        let mut chosen = feeds(prompts.padded_length().min(capacity.max(prompts.length)));
        model.check_complete(&chosen.step)?;
        let has_weights = self.engine.is_some();
        if let Err(error) = load(model, &mut self.loaded, &chosen, capacity, has_weights) {
            // Padding may be more than the model has positions for.
            ensure!(chosen.width > prompts.length, error);
            chosen = feeds(prompts.length);
            load(model, &mut self.loaded, &chosen, capacity, has_weights)?;
        }
        let Loaded { wired, run, .. } = self.loaded.as_ref().expect("the plans were made");
        check_positions(model, wired, needed).with_context(|| format!("{what} are too many"))?;
        if options.tokens > 1 {
            model.output_shapes(wired, run, needed - 1).with_context(|| format!("cannot take {what}"))?;
        }
        Ok(chosen)
    }
}

/// The memory of a decoder's states.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CacheSize {
    /// The positions that there is room for.
    pub capacity: usize,
    /// The bytes of all of them.
    pub bytes: u64,
}

/// The inputs of one generation's plans.
struct Feeds {
    /// The tokens of the longest prompt.
    length: usize,
    /// Those of the first pass, padding included.
    width: usize,
    prompt: Values,
    step: Values,
}

/// Makes the plans that `feeds` need, unless `loaded` has them.
fn load(
    model: &Stateful,
    loaded: &mut Option<Loaded>,
    feeds: &Feeds,
    capacity: usize,
    has_weights: bool,
) -> Result<()> {
    let first = model.run_of(&feeds.prompt, feeds.width, capacity, true);
    let step = model.run_of(&feeds.step, 1, capacity, false);
    let has_step = loaded.as_ref().is_some_and(|loaded| loaded.run == step);
    if has_step && loaded.as_ref().is_some_and(|loaded| loaded.prompts.contains_key(&feeds.width)) {
        return Ok(());
    }
    let compile = |wired: &Wired, is_step: bool, history: History| -> Result<Compiled> {
        let graph = graphs::choosing(model, &wired.graph, is_step).or_kind(ErrorKind::UnsupportedModel)?;
        model.compile(&graph, &graphs::STATES, history)
    };
    let prompt =
        model.wire(&first, &[]).with_context(|| format!("cannot build the model for {:#}", first.shapes))?;
    if !has_step {
        let wired = model
            .wire(&step, &prompt.states)
            .context("cannot build one step for every length of the cache")?;
        let compiled = compile(
            &wired,
            true,
            History { shares_weights: has_weights || loaded.is_some(), ..History::default() },
        )?;
        let state = compiled.executable.state()?;
        let runner = Runner::new(compiled, &state)?;
        *loaded = Some(Loaded { run: step, wired, step: runner, prompts: BTreeMap::new(), state });
    }
    let Loaded { prompts, state, .. } = loaded.as_mut().expect("there is a step");
    // A later length is compiled while a request waits.
    let effort = if has_step { Effort::Untuned } else { Effort::Tuned };
    let compiled = compile(&prompt, false, History { shares_weights: true, effort, ..History::default() })?;
    if prompts.len() == CACHED_SHAPES {
        prompts.pop_last();
    }
    prompts.insert(feeds.width, Runner::new(compiled, state)?);
    Ok(())
}

/// Fails if the positions pick from a table that has fewer than `needed` rows.
fn check_positions(model: &Stateful, wired: &Wired, needed: usize) -> Result<()> {
    let Some(positions) = model.input(Role::Positions) else { return Ok(()) };
    let mut limits = wired.graph.inputs.iter().zip(wired.graph.index_limits());
    let limit = limits.find(|((name, _), _)| *name == positions.info.name).and_then(|(_, limit)| limit);
    match limit.filter(|&limit| limit < needed as i128) {
        Some(limit) => Err(ErrorKind::BadInput.error(format!("the model has {limit} positions")).into()),
        None => Ok(()),
    }
}

impl fmt::Debug for Decoder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Decoder with {} states on {}", self.model.pairs.len(), self.model.device)
    }
}
