//! Finds the fastest precision whose outputs stay within a budget.
//!
//! Errors are measured on samples that the calibration has not seen, by the engines that would run.
//! Where 8 bits miss the budget, the most sensitive layers stay in float, and no more of them than needed.

use crate::overflow::pin_overflows;
use crate::scales::excluding_pinned;
use crate::{Built, Calib, Deviation, Options, Untuned};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::Serialize;
use std::time::{Duration, Instant};
use truexec_engine::{
    BuildOptions, Device, DeviceKind, Engine, Model, Precision, Request, Tensor, Transfers,
};
use truexec_error::{ErrorKind, Message, Opt};
use truexec_quant::{Calibration, Feed, Format, Runner};

/// One inference in this many is held out.
const HELD_OUT_EVERY: usize = 4;
/// The held-out inferences are run many times over, and stay in memory.
const MAX_HELD_OUT: usize = 32;
/// The inferences on which each layer's sensitivity is measured.
const RANKING_FEEDS: usize = 4;
/// How long each candidate is timed, and on a GPU warmed up before that, since its clocks follow a load.
const TIMING: Duration = Duration::from_millis(300);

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
    /// The budget.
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

struct HeldOut {
    feed: Feed,
    fp32_outputs: Vec<Tensor>,
}

struct Best {
    position: usize,
    median_ms: f64,
    engine: Engine,
}

/// Tries FP16, INT8 and FP8, and FP32 where it could win. `progress` is told of each step.
pub fn search(model: &Model, device: &Device, options: &Options, progress: &dyn Fn(&str)) -> Result<Built> {
    let (samples, max_error) = options.samples().zip(options.max_error).with_context(lacks_budget)?;
    ensure!(
        !model.is_quantized(),
        ErrorKind::UnsupportedModel
            .error("the model is quantized already, so its error cannot be measured; give the float model")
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
    searcher.consider(model.clone(), Precision::Fp16, &[])?;
    searcher.eight_bits()?;
    // On a GPU, FP32 has no tensor cores, and is never the faster.
    if searcher.best.is_none() || device.summary().kind == DeviceKind::Cpu {
        searcher.pinned = options.engine.clone();
        searcher.consider(model.clone(), Precision::Fp32, &[])?;
    }
    let Searcher { best, candidates, held_out, notes, .. } = searcher;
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

impl Searcher<'_> {
    /// The held-out inferences, or the others.
    fn feeds(&self, held_out: bool) -> Result<impl Iterator<Item = Result<Feed>> + use<>> {
        let is_held_out =
            |number: usize| number % HELD_OUT_EVERY == 1 && number / HELD_OUT_EVERY < MAX_HELD_OUT;
        let feeds = self.samples.pass(self.model)?.enumerate();
        Ok(feeds
            .filter(move |(number, feed)| feed.is_err() || is_held_out(*number) == held_out)
            .map(|(_, feed)| feed))
    }

    fn hold_out(&mut self) -> Result<()> {
        (self.progress)("Running the held-out samples in fp32");
        let mut exact = BuildOptions::default();
        exact.precision = Some(Precision::Fp32);
        let runner = Untuned::like(self.device, &exact);
        let mut session = runner.load(self.model.clone())?;
        for feed in self.feeds(true)? {
            let feed = feed?;
            self.held_out.push(HeldOut { fp32_outputs: session(&feed)?, feed });
        }
        ensure!(
            !self.held_out.is_empty(),
            ErrorKind::BadInput.error(
                "the samples fill only one inference, which leaves none to measure the error on; give more"
            )
        );
        Ok(())
    }

    fn eight_bits(&mut self) -> Result<()> {
        (self.progress)("Calibrating");
        let calibration =
            match Calibration::measure(self.model, self.feeds(false)?, &Untuned::new(self.device)) {
                Ok(calibration) => calibration,
                Err(error) => {
                    self.note(format!("8 bits are left out: {error:#}"));
                    return Ok(());
                }
            };
        calibration.check_patterns(&self.options.quantization)?;
        for (format, precision) in [(Format::Int8, Precision::Int8), (Format::Fp8, Precision::Fp8)] {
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
        let options = excluding_pinned(&self.options.quantization, format, calibration, &self.pinned);
        if self.consider(calibration.quantize(&options)?.model, precision, &[])? {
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
        (self.progress)(&format!("Ranking the layers in {precision}"));
        let feeds: Vec<_> = self.feeds(false)?.take(RANKING_FEEDS).try_collect()?;
        let ranked = calibration.sensitivities(&options, &feeds, &Untuned::new(self.device))?;
        let layers = ranked.into_iter().map(|(name, _)| name).collect_vec();

        // Bisects between a count of float layers that fails and one that passes, which at first is all of them.
        let (mut failing, mut passing, mut found) = (0, layers.len(), None);
        while passing - failing > 1 {
            let count = failing.midpoint(passing);
            (self.progress)(&format!("Trying {precision} with {count} layers in float"));
            let mut sparing = options.clone();
            sparing.exclude.extend_from_slice(&layers[..count]);
            let model = calibration.quantize(&sparing)?.model;
            if self.error(model.clone(), precision)? <= self.max_error {
                (passing, found) = (count, Some(model));
            } else {
                failing = count;
            }
        }
        let Some(model) = found else {
            self.note(format!("{precision} misses the budget even in its least sensitive layer alone"));
            return Ok(());
        };
        self.consider(model, precision, &layers[..passing]).map(drop)
    }

    fn options_for(&self, precision: Precision) -> BuildOptions {
        let mut options = self.pinned.clone();
        options.precision = Some(precision);
        options
    }

    fn error(&self, model: Model, precision: Precision) -> Result<f64> {
        let runner = Untuned::like(self.device, &self.options_for(precision));
        let mut session = runner.load(model)?;
        let mut squares = vec![0.0; self.model.graph.outputs.len()];
        for HeldOut { feed, fp32_outputs } in &self.held_out {
            for (square, output, reference) in itertools::izip!(&mut squares, session(feed)?, fp32_outputs) {
                let deviation = Deviation::of("", &output, reference)?;
                *square +=
                    if deviation.is_broken() { f64::INFINITY } else { deviation.relative_error.powi(2) };
            }
        }
        Ok((squares.into_iter().fold(0.0, f64::max) / self.held_out.len() as f64).sqrt())
    }

    /// Measures a candidate, and returns whether it is within the budget.
    fn consider(&mut self, model: Model, precision: Precision, float_layers: &[String]) -> Result<bool> {
        (self.progress)(&format!("Measuring {precision}"));
        let error = self.error(model.clone(), precision)?;
        let model = self.options.io_types.apply(model, &mut Vec::new())?;
        let engine = Engine::build(model, self.device, &self.options_for(precision))?;
        let median_ms = median_ms(&engine, &self.pinned.inputs)?;
        let is_within = error <= self.max_error;
        if is_within && self.best.as_ref().is_none_or(|best| median_ms < best.median_ms) {
            self.best = Some(Best { position: self.candidates.len(), median_ms, engine });
        }
        self.candidates.push(Candidate { precision, float_layers: float_layers.into(), error, median_ms });
        Ok(is_within)
    }
}
