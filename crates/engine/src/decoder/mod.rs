//! Greedy decoding: one pass over the prompts, and then one plan for every step, on a cache that stays on the device.

mod graphs;
mod plans;
mod prompt;
mod sequences;

use crate::compiled::Footprint;
use crate::source::Source;
use crate::state::roles::{Input, Role};
use crate::state::wiring::{Stateful, Wired};
use crate::{BuildOptions, Device, Engine, EngineFile, Model, StateOptions, ValueInfo, summary};
use anyhow::{Context, Result, bail, ensure};
use itertools::{Itertools, izip};
use plans::{OnlyLastLogits, Plans};
use prompt::{Feeds, Prompts};
use sequences::Sequences;
use std::fmt;
use std::ops::ControlFlow;
use std::time::Duration;
use truexec_error::{ErrorKind, Message, OrKind};
use truexec_summary::PlanSummary;
use truexec_tensor::{DType, Tensor};

/// Caches have room for this many positions or for a greater power of two, so that generations share their plans.
const MIN_CAPACITY: usize = 256;
/// Transformers' inputs for how many of the last positions get logits. Zero means all.
const LOGITS_TO_KEEP: [&str; 2] = ["logits_to_keep", "num_logits_to_keep"];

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
    plans: Option<Plans>,
    /// Whether prompts are padded to share plans, until the model has shown that it cannot take that.
    pads_prompts: bool,
    /// Whether the model had an input of [`LOGITS_TO_KEEP`], which is now a constant.
    takes_logits_to_keep: bool,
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

    fn of(mut source: Source, device: &Device, state: &StateOptions) -> Result<Self> {
        // The plans pick each sample's last position themselves.
        let graph = &mut source.model.graph;
        let takes_logits_to_keep = graph.inputs.iter().any(|input| LOGITS_TO_KEEP.contains(&&*input.name));
        for input in graph.inputs.extract_if(.., |input| LOGITS_TO_KEEP.contains(&&*input.name)) {
            let shape = vec![1; input.shape.map_or(0, |dims| dims.len())];
            graph
                .initializers
                .insert(input.name, Tensor::from_fn(input.dtype.unwrap_or(DType::I64), shape, |_| 0.into()));
        }
        let model = Stateful::new(source, device.clone(), &state.pairs)?;
        ensure!(
            model.input(Role::Tokens).is_some(),
            ErrorKind::UnsupportedModel.error("the model has no input `input_ids` to take tokens")
        );
        let is_unfed =
            |input: &&Input| input.role == Role::Given && input.info.name.starts_with("past_key_values");
        if let Some(Input { info, .. }) = model.inputs.iter().find(is_unfed) {
            bail!(ErrorKind::UnsupportedModel.error(format!(
                "no output gives the cache `{}`; take the merged decoder, which Optimum saves as \
                 decoder_model_merged.onnx",
                info.name
            )));
        }
        Ok(Self {
            capacity: model.capacity(state.capacity)?,
            model,
            engine: None,
            plans: None,
            pads_prompts: true,
            takes_logits_to_keep,
        })
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.model.device
    }

    /// Each input that is state, with the output that feeds it.
    pub fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.model.pairs.iter().map(|pair| (&*pair.input.name, &*pair.output))
    }

    /// The inputs that a generation takes: the ids, the mask of their padding if the model has one, and then
    /// whatever is no cache, mask or position. The mask may be left out.
    pub fn inputs(&self) -> Vec<&ValueInfo> {
        self.inputs_with(&[Role::Tokens, Role::Mask, Role::Given])
    }

    /// The same without the mask.
    #[doc(hidden)]
    pub fn required_inputs(&self) -> Vec<&ValueInfo> {
        self.inputs_with(&[Role::Tokens, Role::Given])
    }

    fn inputs_with(&self, roles: &[Role]) -> Vec<&ValueInfo> {
        let with = |&role: &Role| self.model.inputs.iter().filter(move |input| input.role == role);
        roles.iter().flat_map(with).map(|input| &input.info).collect()
    }

    /// All of the model's own inputs for a pass over these prompts, with empty caches, as an [`Engine`] takes them.
    #[doc(hidden)]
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
        let graph = &model.source.model.graph;
        let kept = LOGITS_TO_KEEP
            .iter()
            .filter_map(|&name| Some((name.into(), graph.initializers.get(name)?.clone())));
        Ok(graph.inputs.iter().map(input).chain(kept.filter(|_| self.takes_logits_to_keep)).collect())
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
        on_token: impl FnMut(&[i64]) -> ControlFlow<()>,
    ) -> Result<Generation> {
        let Feeds { length, width, prompt: first_inputs, step: step_inputs, .. } =
            self.begin(inputs, options)?;
        let Plans { step, prompts, wired, .. } = self.plans.as_mut().expect("the plans were made");
        let mut sequences = Sequences::new(&options.stop, on_token);
        prompts.state.clear()?;
        step.set_inputs(&step_inputs)?;
        let (prompt, runner) = prompts.select(|prompt| prompt.width == width)?.expect("the plans were made");
        let first = runner.run(&first_inputs);
        let first = first.context("in the prompt, which may have a wrong id or be too long for the model")?;
        if sequences.extend(&first, &prompt.live).is_continue() {
            let outcome = step
                .session
                .repeat(options.tokens - 1, &mut |outputs| sequences.extend(&outputs, &wired.live));
            outcome.with_context(|| {
                format!(
                    "after {} new tokens, which may be all that the model has positions for",
                    sequences.steps()
                )
            })?;
        }
        sequences.finish(length)
    }

    /// What a step executes, once there has been one.
    pub fn summary(&self) -> Option<PlanSummary> {
        let (Plans { step, run, prompts, .. }, mut summary) = (self.plans.as_ref()?, PlanSummary::default());
        let (plan, source) = (&step.compiled.plan, &self.model.source);
        (summary.device, summary.requested) = (self.model.device.summary(), source.options.precision);
        (summary.outputs, summary.kernels) =
            (summary::tensors(&plan.outputs[..1]), summary::kernels(&step.compiled));
        let given = plan.inputs.iter().filter(|port| run.shapes.0.contains_key(&port.name)).cloned();
        (summary.inputs, summary.batch) = (summary::tensors(&given.collect_vec()), plan.outputs[0].shape[0]);
        Footprint { weight_bytes: summary.weight_bytes, context_bytes: summary.arena_bytes } =
            Footprint::of(plan);
        summary.arena_bytes +=
            prompts.iter().map(|(_, prompt)| prompt.plan.arena_bytes as u64).max().unwrap_or(0);
        summary.notes = self.notes().iter().map(Message::to_string).collect();
        Some(summary)
    }

    /// The bytes of the caches and other states, and the positions that they have room for.
    pub fn cache(&self) -> Option<CacheSize> {
        let Plans { step, run, .. } = self.plans.as_ref()?;
        let sizes = step.compiled.plan.states.iter().map(|port| port.bytes() as u64);
        let of_positions =
            izip!(sizes.clone(), &self.model.pairs).filter(|(_, pair)| pair.kind.has_positions());
        let bytes_per_position = of_positions.map(|(bytes, _)| bytes).sum::<u64>() / run.capacity as u64;
        Some(CacheSize { capacity: run.capacity, bytes: sizes.sum(), bytes_per_position })
    }

    /// What the user should know of the model and of the plans so far.
    pub fn notes(&self) -> Vec<Message> {
        let of_plans = self.plans.iter().flat_map(|plans| {
            plans.compiled().flat_map(|compiled| compiled.executable.notes()).chain(plans.wired.notes.clone())
        });
        self.model.source.notes.iter().cloned().chain(of_plans.unique().map(Message::new)).collect()
    }

    /// The milliseconds of each kernel of [`Decoder::summary`] by itself, on the cache as the last generation left it.
    pub fn profile(&mut self) -> Result<Vec<f64>> {
        let Plans { step, prompts, .. } =
            self.plans.as_mut().with_context(|| ErrorKind::BadCall.error("nothing has been generated"))?;
        // The last step once more, since there may be no room for another.
        let counter = step.compiled.plan.states.len() - 1;
        let steps = i64::from_le_bytes(prompts.state.read(counter)?.as_slice().try_into()?);
        prompts.state.write(counter, &(steps - 1).max(0).to_le_bytes())?;
        step.session.profile()
    }

    /// The step's plan as text, for those who work on the compiler.
    #[doc(hidden)]
    pub fn dump_plan(&self) -> String {
        self.plans.as_ref().map_or(String::new(), |plans| plans.step.compiled.plan.to_string())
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
        let present = self.plans.as_ref().map(|plans| plans.run.capacity).filter(|&room| room >= needed);
        let fresh = needed.checked_next_power_of_two().unwrap_or(needed).max(MIN_CAPACITY);
        let capacity = self.capacity.or(present).unwrap_or(fresh);
        let what = format!("a prompt of {} tokens and {} new ones", prompts.length, options.tokens);
        model.check_room(needed, capacity, &what)?;
        model.source.check_files()?;

        let width = if self.pads_prompts { prompts.padded_length() } else { prompts.length };
        let mut chosen = prompts.feeds(width.min(capacity.max(prompts.length)), capacity);
        model.check_complete(&chosen.step)?;
        let mut provide =
            |feeds: &_| Plans::provide(&mut self.plans, model, feeds, capacity, self.engine.is_some());
        if let Err(error) = provide(&chosen) {
            // Padding may also be more than the model has positions for.
            self.pads_prompts &= !error.is::<OnlyLastLogits>();
            let is_padded = chosen.width > prompts.length;
            chosen = prompts.feeds(prompts.length, capacity);
            let retried = if is_padded { provide(&chosen) } else { Err(error) };
            retried.or_kind(ErrorKind::BadInput)?;
        }
        let Plans { wired, run, .. } = self.plans.as_ref().expect("the plans were made");
        check_positions(model, wired, needed).with_context(|| format!("{what} are too many"))?;
        if options.tokens > 1 {
            model.resolve(wired, run, needed - 1).with_context(|| format!("cannot take {what}"))?;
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
    /// The part of those that each position takes. An encoder's keys and values, and recurrent states, are besides.
    pub bytes_per_position: u64,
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
