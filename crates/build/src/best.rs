//! Finds the fastest precision whose outputs stay within a budget.
//!
//! Errors are measured on samples that the calibration has not seen, by the engines that would run.
//! Where 8 bits miss the budget, the most sensitive layers stay in float, and no more of them than needed.

use crate::build::settle_from_samples;
use crate::overflow::pin_overflows;
use crate::scales::excluding_pinned;
use crate::{Agreement, Built, Calib, Options, Untuned};
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde::Serialize;
use std::time::{Duration, Instant};
use truexec_engine::{
    BuildOptions, Device, DeviceKind, Engine, Model, Precision, Request, Tensor, Transfers,
};
use truexec_error::{ErrorKind, Message, Opt};
use truexec_quant::{Batch, Calibration, Feed, Format, Quantized, Runner};

/// One inference in this many is held out.
const HELD_OUT_EVERY: usize = 4;
/// The held-out inferences are run many times over, and stay in memory.
const MAX_HELD_OUT: usize = 32;
/// A share of right answers takes more samples to measure than an error does.
const MAX_HELD_OUT_FOR_GATES: usize = 256;
/// The inferences on which each layer's sensitivity is measured.
const RANKING_FEEDS: usize = 4;
/// How long each candidate is timed, and on a GPU warmed up before that, since its clocks follow a load.
const TIMING: Duration = Duration::from_millis(300);

const EIGHT_BITS: [(Format, Precision); 2] = [(Format::Int8, Precision::Int8), (Format::Fp8, Precision::Fp8)];

/// A way to build the model, with its error and its speed.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Candidate {
    /// What the engine is asked for.
    pub precision: Precision,
    /// The layers that stay in float for the sake of the budget, the most sensitive first.
    pub float_layers: Vec<String>,
    /// The worst output's relative error on the held-out samples. Lost channels or NaN make it infinite.
    pub error: f64,
    /// The top-1 agreement on them, if there are gates.
    pub top1_agreement: Option<f64>,
    /// How far the accuracy on their labels falls, if there are any.
    pub accuracy_drop: Option<f64>,
    /// Whether it meets the budget and the gates.
    pub is_within_budget: bool,
    /// The median compute time.
    pub median_ms: f64,
}

/// What the search for the best precision tried.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Search {
    /// All that was timed. The first is FP16.
    pub candidates: Vec<Candidate>,
    /// The position among them of the fastest that is within the budget.
    pub chosen: usize,
    /// The budget, which is infinite if there are only gates.
    pub max_error: f64,
    /// The number of inferences that the errors were measured on.
    pub held_out: usize,
}

struct Searcher<'a> {
    model: &'a Model,
    device: &'a Device,
    options: &'a Options,
    samples: &'a Calib,
    max_error: f64,
    /// Those of `options`, with the pins that keep FP16 from overflowing.
    pinned: BuildOptions,
    held_out: Vec<HeldOut>,
    candidates: Vec<Candidate>,
    best: Option<Best>,
    notes: Vec<Message>,
    progress: &'a dyn Fn(&str),
}

/// A quantized model that meets a budget.
pub struct Mix {
    /// The model, and what became of its layers.
    pub quantized: Quantized,
    /// What was measured of it. It is not timed.
    pub candidate: Candidate,
    /// The number of inferences that this was measured on.
    pub held_out: usize,
}

struct HeldOut {
    batch: Batch,
    fp32_outputs: Feed,
}

struct Best {
    position: usize,
    median_ms: f64,
    engine: Engine,
}

/// Tries FP16, INT8 and FP8, and FP32 where it could win. `progress` is told of each step.
pub fn search(model: &Model, device: &Device, options: &Options, progress: &dyn Fn(&str)) -> Result<Built> {
    let mut searcher = Searcher::start(model, device, options, progress)?;
    searcher.consider(model.clone(), searcher.judge(model.clone(), Precision::Fp16, &[])?)?;
    searcher.eight_bits()?;
    // On a GPU, FP32 has no tensor cores, and is never the faster.
    if searcher.best.is_none() || device.summary().kind == DeviceKind::Cpu {
        searcher.pinned = options.engine.clone();
        searcher.consider(model.clone(), searcher.judge(model.clone(), Precision::Fp32, &[])?)?;
    }
    let Searcher { best, candidates, held_out, notes, max_error, .. } = searcher;
    let Best { position: chosen, engine, .. } = best.with_context(|| {
        ErrorKind::BadOption.error(
        "not even FP32 is within the budget: the model's outputs are not finite, or its pins are too narrow",
    )
    })?;
    Ok(Built {
        engine,
        notes,
        search: Some(Search { candidates, chosen, max_error, held_out: held_out.len() }),
    })
}

/// The model with as many layers in 8 bits as the budget allows, or `None` if it allows none.
///
/// A file may run on any device, so nothing is timed, and FP8, which fewer GPUs have, is the second choice.
pub fn best_mix(
    model: &Model,
    device: &Device,
    options: &Options,
    notes: &mut Vec<Message>,
) -> Result<Option<Mix>> {
    let (mut options, progress) = (options.clone(), |stage: &str| device.announce(stage));
    settle_from_samples(model, &mut options)?;
    let mut searcher = Searcher::start(model, device, &options, &progress)?;
    let (calibration, mut best) = (searcher.calibrate()?, None);
    for (format, precision) in EIGHT_BITS {
        let whole = searcher.mix(&calibration, format, precision, &[])?;
        best = if whole.candidate.is_within_budget {
            Some(whole)
        } else {
            searcher.spare_layers(&calibration, format, precision)?
        };
        if best.is_some() {
            break;
        }
    }
    notes.append(&mut searcher.notes);
    Ok(best)
}

pub fn lacks_budget() -> truexec_error::Error {
    let lacking = ErrorKind::BadOption.error("the search for the best precision needs samples and a budget");
    lacking.remedy("give {} and {}", [Opt::Calib.into(), Opt::MaxError.set_to(0.02)])
}

/// The median compute time of `engine`, on `given` inputs and generated ones for the rest.
fn median_ms(engine: &Engine, given: &Feed) -> Result<f64> {
    let shapes = given.iter().map(|(name, tensor)| (name, tensor.shape())).collect();
    let generated =
        engine.generate_inputs_for(&shapes, 0)?.into_iter().map(|input| (input.name, input.tensor));
    let inputs = given.iter().cloned().chain(generated).unique_by(|(name, _)| name.clone()).collect_vec();
    let (mut context, mut request) = (engine.context()?, Request::default());
    request.transfers = Transfers::None;
    context.run(&inputs)?;
    let mut time = || {
        let (began, mut times) = (Instant::now(), Vec::new());
        while times.len() < 2 || began.elapsed() < TIMING {
            context.submit(request)?;
            times.push(context.collect()?.compute_ms);
        }
        truexec_stats::median(times).context("nothing was timed")
    };
    if engine.summary().device.kind != DeviceKind::Cpu {
        time()?;
    }
    time()
}

impl<'a> Searcher<'a> {
    fn start(
        model: &'a Model,
        device: &'a Device,
        options: &'a Options,
        progress: &'a dyn Fn(&str),
    ) -> Result<Self> {
        let budget = options.max_error.or(options.gates.are_set().then_some(f64::INFINITY));
        let (samples, max_error) = options.samples().zip(budget).with_context(lacks_budget)?;
        ensure!(
            !model.is_quantized(),
            ErrorKind::UnsupportedModel.error(
                "the model is quantized already, so its error cannot be measured; give the float model"
            )
        );
        options.engine.settle_shapes(model)?;
        let mut searcher = Searcher {
            model,
            device,
            options,
            samples,
            max_error,
            pinned: options.engine.clone(),
            held_out: Vec::new(),
            candidates: Vec::new(),
            best: None,
            notes: Vec::new(),
            progress,
        };
        // For its notes, which no candidate then repeats.
        options.io_types.apply(model.clone(), &mut searcher.notes)?;
        searcher.hold_out()?;
        pin_overflows(model, device, &mut searcher.pinned, samples.pass(model)?, &mut searcher.notes)?;
        Ok(searcher)
    }

    fn is_held_out(&self, number: usize) -> bool {
        let max = if self.options.gates.are_set() { MAX_HELD_OUT_FOR_GATES } else { MAX_HELD_OUT };
        number % HELD_OUT_EVERY == 1 && number / HELD_OUT_EVERY < max
    }

    /// The inferences that are not held out.
    fn calibration_feeds(&self) -> Result<impl Iterator<Item = Result<Feed>>> {
        let feeds = self.samples.pass(self.model)?.enumerate();
        Ok(feeds.filter(|(number, feed)| feed.is_err() || !self.is_held_out(*number)).map(|(_, feed)| feed))
    }

    fn named(&self, outputs: Vec<Tensor>) -> Feed {
        self.model.graph.outputs.iter().map(|output| output.name.clone()).zip(outputs).collect()
    }

    fn hold_out(&mut self) -> Result<()> {
        (self.progress)("Running the held-out samples in fp32");
        let mut exact = BuildOptions::default();
        exact.precision = Some(Precision::Fp32);
        let runner = Untuned::like(self.device, &exact);
        let (mut session, mut pass, mut count) =
            (runner.load(self.model.clone())?, self.samples.pass(self.model)?, 0);
        for (number, batch) in std::iter::from_fn(|| pass.next_batch().transpose()).enumerate() {
            let batch = batch?;
            count += batch.samples.len();
            if self.is_held_out(number) {
                self.held_out.push(HeldOut { fp32_outputs: self.named(session(&batch.feed)?), batch });
            }
        }
        if let Some(labels) = self.options.gates.labels.as_ref().filter(|labels| labels.len() != count) {
            bail!(
                ErrorKind::BadInput
                    .error(format!("there are {} labels for {count} calibration samples", labels.len()))
            );
        }
        ensure!(
            !self.held_out.is_empty(),
            ErrorKind::BadInput.error(
                "the samples fill only one inference, which leaves none to measure the error on; give more"
            )
        );
        Ok(())
    }

    fn calibrate(&self) -> Result<Calibration> {
        (self.progress)("Calibrating");
        Calibration::measure(self.model, self.calibration_feeds()?, &Untuned::new(self.device))
    }

    fn eight_bits(&mut self) -> Result<()> {
        let calibration = match self.calibrate() {
            Ok(calibration) => calibration,
            Err(error) => {
                self.note(format!("8 bits are left out: {error:#}"));
                return Ok(());
            }
        };
        calibration.check_patterns(&self.options.quantization)?;
        for (format, precision) in EIGHT_BITS {
            if let Err(error) = self.quantized(&calibration, format, precision) {
                self.note(format!("{precision} is left out: {error:#}"));
            }
        }
        Ok(())
    }

    fn note(&mut self, text: String) {
        self.notes.push(text.into());
    }

    fn quantized(&mut self, calibration: &Calibration, format: Format, precision: Precision) -> Result<()> {
        let whole = self.mix(calibration, format, precision, &[])?;
        let is_within = whole.candidate.is_within_budget;
        self.consider(whole.quantized.model, whole.candidate)?;
        if is_within {
            return Ok(());
        }
        // Where INT8 has been searched, a second search is worth its time only if it could win.
        let is_slower =
            |best: &Best| self.candidates.last().is_some_and(|own| own.median_ms >= best.median_ms);
        if format != Format::Int8 && self.best.as_ref().is_some_and(is_slower) {
            self.note(format!(
                "{precision} is not the fastest even in all layers, so none were tried in float"
            ));
            return Ok(());
        }
        let found = self.spare_layers(calibration, format, precision)?;
        found.map_or(Ok(()), |mix| self.consider(mix.quantized.model, mix.candidate))
    }

    /// The model in 8 bits but for `float_layers`.
    fn mix(
        &self,
        calibration: &Calibration,
        format: Format,
        precision: Precision,
        float_layers: &[String],
    ) -> Result<Mix> {
        let mut options = excluding_pinned(&self.options.quantization, format, calibration, &self.pinned);
        options.exclude.extend_from_slice(float_layers);
        let quantized = calibration.quantize(&options)?;
        let candidate = self.judge(quantized.model.clone(), precision, float_layers)?;
        Ok(Mix { quantized, candidate, held_out: self.held_out.len() })
    }

    /// Finds how few of the most sensitive layers must stay in float.
    fn spare_layers(
        &mut self,
        calibration: &Calibration,
        format: Format,
        precision: Precision,
    ) -> Result<Option<Mix>> {
        (self.progress)(&format!("Ranking the layers in {precision}"));
        let options = excluding_pinned(&self.options.quantization, format, calibration, &self.pinned);
        let feeds: Vec<_> = self.calibration_feeds()?.take(RANKING_FEEDS).try_collect()?;
        let ranked = calibration.sensitivities(&options, &feeds, &Untuned::new(self.device))?;
        let layers = ranked.into_iter().map(|(name, _)| name).collect_vec();

        // Bisects between a count of float layers that fails and one that passes, which at first is all of them.
        let (mut failing, mut passing, mut found) = (0, layers.len(), None);
        while passing - failing > 1 {
            let count = failing.midpoint(passing);
            let mix = self.mix(calibration, format, precision, &layers[..count])?;
            if mix.candidate.is_within_budget {
                (passing, found) = (count, Some(mix));
            } else {
                failing = count;
            }
        }
        if found.is_none() {
            self.note(format!("{precision} misses the budget even in its least sensitive layer alone"));
        }
        Ok(found)
    }

    fn options_for(&self, precision: Precision) -> BuildOptions {
        let mut options = self.pinned.clone();
        options.precision = Some(precision);
        options
    }

    /// Runs a candidate on the held-out samples.
    fn judge(&self, model: Model, precision: Precision, float_layers: &[String]) -> Result<Candidate> {
        (self.progress)(&format!("Trying {precision} with {} layers in float", float_layers.len()));
        let (runner, gates) = (Untuned::like(self.device, &self.options_for(precision)), &self.options.gates);
        let (mut session, mut agreement) = (runner.load(model)?, Agreement::new(gates));
        for HeldOut { batch, fp32_outputs } in &self.held_out {
            agreement.add(batch, &self.named(session(&batch.feed)?), std::slice::from_ref(fp32_outputs))?;
        }
        let error = agreement.typical_error();
        Ok(Candidate {
            precision,
            float_layers: float_layers.into(),
            error,
            top1_agreement: agreement.top1_agreement().filter(|_| gates.are_set()),
            accuracy_drop: agreement.accuracy().map(|accuracy| accuracy.drop),
            is_within_budget: agreement.gate_faults()?.is_empty()
                && error.is_finite()
                && error <= self.max_error,
            median_ms: 0.0,
        })
    }

    /// Builds and times a candidate.
    fn consider(&mut self, model: Model, candidate: Candidate) -> Result<()> {
        (self.progress)(&format!("Measuring {}", candidate.precision));
        let model = self.options.io_types.apply(model, &mut Vec::new())?;
        let engine = Engine::build(model, self.device, &self.options_for(candidate.precision))?;
        let median_ms = median_ms(&engine, &self.pinned.inputs)?;
        if candidate.is_within_budget && self.best.as_ref().is_none_or(|best| median_ms < best.median_ms) {
            self.best = Some(Best { position: self.candidates.len(), median_ms, engine });
        }
        self.candidates.push(Candidate { median_ms, ..candidate });
        Ok(())
    }
}
