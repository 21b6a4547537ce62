//! An engine with its inputs: checked once, and then measured under any load.
//!
//! It uses nothing but the engine's public API, so an application can get the same numbers.

use std::time::{Duration, Instant};
use truexec_error::{ErrorKind, Opt};

use anyhow::{Context as _, Result, bail, ensure};
use truexec_engine::{Context, Engine, Shapes};
use truexec_report::{Arrivals, Check, DeviceKind, Load, Report, Sample, Stop};
use truexec_stats::{Progress, StoppingRule, warm_up_length};
use truexec_tensor::Tensor;

use crate::facts::{Positions, note_compilation, tensor_core_note};
use crate::inputs::{Completed, Inputs, shapes_of};
use crate::options::{Length, Options};
use crate::phase::{self, Phase, elapsed_ms};
use crate::probe::cpu_probe_ms;
use crate::telemetry::Sensors;
use crate::traffic::Traffic;

/// A GPU's clocks take this long to follow a load, up or down.
const MIN_GPU_WARM_UP_SECONDS: f64 = 0.3;
const MAX_WARM_UP: Duration = Duration::from_secs(1);
/// The median of a mixture never settles, so its default lengths are fixed.
const MIXED_LENGTH: Duration = Duration::from_secs(3);
const MIXED_WARM_UP: Duration = Duration::from_millis(300);

/// An engine that is ready to be measured.
pub struct Bench {
    pub(crate) engine: Engine,
    inputs: Vec<(String, Tensor)>,
    pub(crate) contexts: Vec<Context>,
    outputs: Vec<(String, Tensor)>,
    /// What every report of it starts from.
    pub(crate) facts: Report,
    /// What requests take in place of `inputs`.
    pub(crate) traffic: Option<Traffic>,
}

impl Bench {
    /// Runs one inference and checks its outputs. A failed check is among the [facts](Self::facts).
    pub fn new(engine: &Engine, inputs: &Inputs) -> Result<Self> {
        let Completed { tensors, origins, notes } = inputs.complete(engine)?;
        let (began, compiled) = (Instant::now(), engine.compilations());
        let mut context = engine.context()?;
        let outputs = context.run(&tensors).map_err(|error| match ErrorKind::of(&error) {
            ErrorKind::BadInput if inputs.given.len() < tensors.len() => {
                let unfit = ErrorKind::BadInput
                    .error(format!("the model does not take the generated inputs: {error:#}"));
                unfit.remedy("give real ones with {}", [Opt::Inputs]).into()
            }
            _ => error,
        })?;

        let mut facts = Report::default();
        let first_ms = *facts.cold_start.first_inference_ms.insert(elapsed_ms(began));
        note_compilation(&mut facts, engine.compilations() > compiled, first_ms);
        facts.producer = format!("truexec {}", env!("CARGO_PKG_VERSION"));
        (facts.inputs, facts.notes, facts.checks) = (origins, notes, vec![check_finite(&outputs, &context)]);
        // A shape that comes again and again is tuned before long, so that is the state to measure.
        match context.tune() {
            Ok(false) => {}
            Ok(true) => facts.notes.push("These shapes were not prepared: the first inference ran generic kernels, and they were tuned before the timing.".into()),
            Err(error) => facts.notes.push(format!("These shapes run generic kernels, since they cannot be tuned: {error:#}")),
        }
        let (given, plan) = (shapes_of(&tensors), facts.plan.insert(context.executed()?));
        let run: Shapes = plan.inputs.iter().map(|input| (&input.name, input.shape.clone())).collect();
        if run != given {
            plan.batch = engine.batch_of(&given);
            facts.notes.push(format!("{given} was padded to {run}; only the samples that were given count"));
        }
        let mut positions = Positions::default();
        positions.add(&tensors, plan, plan.batch);
        facts.padding = positions.padding();
        facts.notes.extend(tensor_core_note(plan));
        facts.analyze();
        Ok(Self {
            engine: engine.clone(),
            inputs: tensors,
            contexts: vec![context],
            outputs,
            facts,
            traffic: None,
        })
    }

    /// The same bench, on a context of its own.
    pub(crate) fn with_new_context(&self) -> Result<Self> {
        let Self { engine, inputs, outputs, facts, .. } = self;
        let (inputs, outputs, facts) = (inputs.clone(), outputs.clone(), facts.clone());
        Ok(Self {
            engine: engine.clone(),
            inputs,
            contexts: vec![engine.context()?],
            outputs,
            facts,
            traffic: None,
        })
    }

    /// Its engine.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// What is known before any timing: the plan, the inputs' origins and the checks.
    pub fn facts(&self) -> &Report {
        &self.facts
    }

    /// The same, for adding what only the caller knows, such as the model's name. Every later report has it.
    pub fn facts_mut(&mut self) -> &mut Report {
        &mut self.facts
    }

    /// The inputs of every request.
    pub fn inputs(&self) -> &[(String, Tensor)] {
        &self.inputs
    }

    /// The outputs of the first inference.
    pub fn outputs(&self) -> &[(String, Tensor)] {
        &self.outputs
    }

    /// Warms up, measures and analyses.
    pub fn run(&mut self, options: &Options) -> Result<Report> {
        let mut report = self.prepare(options)?;
        let (load, mut recompiled) = (report.load, 0);
        let probe_before = (report.device.kind == DeviceKind::Cpu).then(cpu_probe_ms);
        let ((warm_up, (phase, stop)), telemetry) = Sensors::open(&report.device).watch(|| {
            let warm_up = self.warm_up(&load, options)?;
            let compiled = self.engine.compilations();
            let measured = self.measure(&load, options)?;
            recompiled = self.engine.compilations() - compiled;
            Ok((measured.0.began, (warm_up, measured)))
        })?;
        report.cpu_probe_ms = probe_before.map(|before| [before, cpu_probe_ms()]);
        ensure!(!phase.samples.is_empty(), "interrupted during the warm-up, before anything was timed");

        if recompiled > 0 {
            report.compilations.get_or_insert_default().while_timed = recompiled;
        }
        report.warm_up_ms = warm_up.samples.iter().map(|sample| sample.compute_ms).collect();
        report.wall_seconds = Some(wall_seconds(&phase.samples, load.arrivals));
        (report.samples, report.stop, report.telemetry) =
            (phase.samples.into_iter().collect(), Some(stop), telemetry);
        self.conclude(report, options)
    }

    /// Makes a context for each stream, and starts a report.
    pub(crate) fn prepare(&mut self, options: &Options) -> Result<Report> {
        let mut report = self.facts.clone();
        report.load = options.load_on(report.device.kind)?;
        // A context takes new inputs only while it is idle.
        if self.traffic.is_some() && report.load.arrivals == Arrivals::Pipelined {
            report.load.arrivals = Arrivals::Serial;
        }
        if options.load.cold_cache && !report.load.cold_cache {
            report.notes.push("The CPU's caches are not cleared; a cold cache needs a GPU.".into());
        }
        self.contexts.truncate(report.load.streams);
        let (streams, each) = (report.load.streams, self.contexts[0].summary().arena_bytes);
        let needed = ((streams - self.contexts.len()) as u64).saturating_mul(each);
        if let Some(free) = self.engine.device().free_bytes().filter(|&free| needed > free) {
            bail!(ErrorKind::OutOfMemory.error(format!(
                "{streams} streams need {needed} more bytes, and {free} are free; use fewer"
            )));
        }
        while self.contexts.len() < report.load.streams {
            let another =
                || self.engine.context().and_then(|mut context| context.run(&self.inputs).map(|_| context));
            let context =
                another().with_context(|| format!("cannot set up stream {}", self.contexts.len() + 1))?;
            self.contexts.push(context);
        }
        Ok(report)
    }

    fn phase(
        &mut self,
        load: &Load,
        length: Length,
        options: &Options,
        is_enough: impl FnMut(&[f64], f64) -> bool,
    ) -> Result<Phase> {
        phase::run(&mut self.contexts, self.traffic.as_ref(), (load, length), options, is_enough)
    }

    pub(crate) fn warm_up(&mut self, load: &Load, options: &Options) -> Result<Phase> {
        let min_seconds =
            if self.facts.device.kind == DeviceKind::Cpu { 0.0 } else { MIN_GPU_WARM_UP_SECONDS };
        let length = match options.warm_up.unwrap_or(if self.facts.mix.is_empty() {
            MAX_WARM_UP
        } else {
            MIXED_WARM_UP
        }) {
            Duration::ZERO => Length::Iterations(0),
            time => Length::AtLeast(time, load.streams),
        };
        let phase = self.phase(load, length, options, |times, seconds| {
            options.warm_up.is_none() && seconds >= min_seconds && warm_up_length(times).is_some()
        });
        self.traffic.iter().for_each(Traffic::rewind);
        phase
    }

    /// Runs for a set length.
    pub(crate) fn burst(&mut self, load: &Load, length: Length, options: &Options) -> Result<Phase> {
        self.phase(load, length, options, |_, _| false)
    }

    fn measure(&mut self, load: &Load, options: &Options) -> Result<(Phase, Stop)> {
        let mut progress = Progress::Continue;
        let length = match (options.length, &self.traffic) {
            (Length::Settled, Some(traffic)) if !self.facts.mix.is_empty() => {
                Length::AtLeast(MIXED_LENGTH, traffic.len())
            }
            (length, _) => length,
        };
        let phase = self.phase(load, length, options, |times, seconds| {
            if length == Length::Settled {
                progress = StoppingRule::default().judge(times, seconds);
            }
            progress != Progress::Continue
        })?;
        let stop = match (options.length, progress) {
            (_, Progress::Settled) => Stop::Settled,
            (_, Progress::Unsettled) => Stop::Unsettled,
            _ if options.interrupt.is_raised() => Stop::Interrupted,
            (Length::Iterations(_), _) => Stop::Iterations,
            _ => Stop::Duration,
        };
        Ok((phase, stop))
    }

    /// Adds a profile, and analyses.
    pub(crate) fn conclude(&mut self, mut report: Report, options: &Options) -> Result<Report> {
        if !options.interrupt.is_raised() {
            self.add_profile(&mut report, options.profile)?;
        }
        report.analyze();
        Ok(report)
    }
}

/// From the start to the last result. Where requests arrive at a rate, the last one's turn counts in full,
/// or three requests a second apart would come to 1.5 a second.
pub(crate) fn wall_seconds(samples: &[Sample], arrivals: Arrivals) -> f64 {
    let first_ms = samples.first().map_or(0.0, |sample| sample.start_ms);
    let seconds = (samples.iter().map(|sample| sample.end_ms).fold(first_ms, f64::max) - first_ms) / 1e3;
    match arrivals {
        Arrivals::Paced { per_second } => seconds.max(samples.len() as f64 / per_second),
        _ => seconds,
    }
}

/// How many values of each of `outputs` are NaN or infinite, in words. Empty if none is.
pub fn non_finite_values(outputs: &[(String, Tensor)]) -> String {
    let faults =
        outputs.iter().filter(|(_, tensor)| tensor.dtype().is_float()).filter_map(|(name, tensor)| {
            let count = tensor.scalars().filter(|value| !value.to_f64().is_finite()).count();
            (count > 0)
                .then(|| format!("{count} of the {} values of `{name}` are NaN or infinite", tensor.len()))
        });
    faults.collect::<Vec<_>>().join("; ")
}

pub(crate) fn check_finite(outputs: &[(String, Tensor)], context: &Context) -> Check {
    let mut detail = non_finite_values(outputs);
    if detail.is_empty() {
        return Check::new("finite", true, "the outputs are finite");
    }
    if let Some(first) = context.check_kernels().into_iter().flatten().find(|kernel| kernel.not_finite > 0) {
        detail += &format!(
            "; such values first appear in the {} result of {}",
            first.dtype,
            first.nodes.join(", ")
        );
    }
    Check::new("finite", false, detail)
}
