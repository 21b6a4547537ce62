//! Finds the fastest precision whose outputs stay within a budget.
//!
//! Errors are measured on samples that the calibration has not seen, by the engines that would run.
//! Where 8 bits miss the budget, the most sensitive layers stay in float, and no more of them than needed.

use crate::{Bench, Deviation, Inputs, Length, Options, Untuned, find_overflows};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::Serialize;
use std::time::Duration;
use truexec_engine::{BuildOptions, Device, Engine, Model, Precision, Tensor};
use truexec_quant::{Calibration, Feed, Format, Runner, Samples};
use truexec_report::DeviceKind;

/// One inference in this many is held out.
const HELD_OUT_EVERY: usize = 4;
/// The held-out inferences are run many times over, and stay in memory.
const MOST_HELD_OUT: usize = 32;
/// The inferences on which each layer's sensitivity is measured.
const RANKING_FEEDS: usize = 4;
const TIMING: Length = Length::AtLeast(Duration::from_millis(300), 2);

/// What the search may accept.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Budget {
    /// The samples, as [`Samples::open`] takes them.
    pub samples: String,
    /// The relative error that each output may have beside FP32.
    pub max_error: f64,
    /// How layers are quantized. Both formats are tried, whichever this names.
    pub quantization: truexec_quant::Options,
}

impl Budget {
    /// A budget with the usual quantization.
    pub fn new(samples: impl Into<String>, max_error: f64) -> Self {
        Self { samples: samples.into(), max_error, quantization: Default::default() }
    }
}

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

/// The outcome of [`choose_precision`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Choice {
    /// All that was timed.
    pub candidates: Vec<Candidate>,
    /// The position among them of the fastest that is within the budget.
    pub chosen: usize,
    /// Its engine.
    pub engine: Engine,
    /// The number of inferences that the errors were measured on.
    pub held_out: usize,
    /// What the user should be told, such as why a precision was not tried.
    pub notes: Vec<String>,
}

struct Search<'a> {
    model: &'a Model,
    device: &'a Device,
    options: BuildOptions,
    budget: &'a Budget,
    /// The held-out inferences, with their outputs in FP32.
    tests: Vec<(Feed, Vec<Tensor>)>,
    candidates: Vec<Candidate>,
    best: Option<(usize, Engine)>,
    notes: Vec<String>,
    progress: &'a dyn Fn(&str),
}

/// Tries FP16, INT8 and FP8, and FP32 where it could win. `options` give the shapes that are timed, and
/// `progress` is told of each step.
pub fn choose_precision(
    model: &Model,
    device: &Device,
    options: &BuildOptions,
    budget: &Budget,
    progress: &dyn Fn(&str),
) -> Result<Choice> {
    ensure!(
        !model.is_quantized(),
        "the model is quantized already, so its error cannot be measured; give the float model"
    );
    let mut search = Search {
        model,
        device,
        options: options.clone(),
        budget,
        tests: Vec::new(),
        candidates: Vec::new(),
        best: None,
        notes: Vec::new(),
        progress,
    };
    search.hold_out()?;
    progress("Looking for values beyond FP16");
    let overflows = find_overflows(model, device, options, Samples::open(model, &budget.samples)?)?;
    for overflow in overflows {
        overflow.pin(&mut search.options);
        search.notes.push(format!("{overflow}, so it is kept wide"));
    }
    search.consider(model.clone(), Precision::Fp16, &[])?;

    progress("Calibrating");
    let calibration = Calibration::measure(model, search.feeds(false)?, &Untuned::new(device));
    match &calibration {
        Err(error) => search.notes.push(format!("8 bits are left out: {error:#}")),
        Ok(calibration) => {
            calibration.check_patterns(&budget.quantization)?;
            for (format, precision) in [(Format::Int8, Precision::Int8), (Format::Fp8, Precision::Fp8)] {
                if let Err(error) = search.quantized(calibration, format, precision) {
                    search.notes.push(format!("{precision} is left out: {error:#}"));
                }
            }
        }
    }
    // On a GPU, FP32 has no tensor cores, and is never the faster.
    if search.best.is_none() || device.summary().kind == DeviceKind::Cpu {
        search.options = options.clone();
        search.consider(model.clone(), Precision::Fp32, &[])?;
    }
    let (chosen, engine) = search.best.context(
        "not even FP32 is within the budget: the model's outputs are not finite, or its pins are too narrow",
    )?;
    Ok(Choice {
        candidates: search.candidates,
        chosen,
        engine,
        held_out: search.tests.len(),
        notes: search.notes,
    })
}

impl Search<'_> {
    /// The held-out inferences, or the others.
    fn feeds(&self, held_out: bool) -> Result<impl Iterator<Item = Result<Feed>> + use<>> {
        let is_held_out =
            |number: usize| number % HELD_OUT_EVERY == 1 && number / HELD_OUT_EVERY < MOST_HELD_OUT;
        let feeds = Samples::open(self.model, &self.budget.samples)?.enumerate();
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
            let outputs = session(&feed)?;
            self.tests.push((feed, outputs));
        }
        ensure!(
            !self.tests.is_empty(),
            "the samples fill only one inference, which leaves none to measure the error on; give more"
        );
        Ok(())
    }

    fn quantized(&mut self, calibration: &Calibration, format: Format, precision: Precision) -> Result<()> {
        let mut options = self.budget.quantization.clone();
        options.format = format;
        options.exclude.extend(calibration.layers_matching(self.options.pins.keys()));
        if self.consider(calibration.quantize(&options)?.model, precision, &[])? {
            return Ok(());
        }
        // Where INT8 has been searched, a second search is worth its time only if it could win.
        let is_slower = |(best, _): &(usize, Engine)| {
            self.candidates.last().is_some_and(|own| own.median_ms >= self.candidates[*best].median_ms)
        };
        if format != Format::Int8 && self.best.as_ref().is_some_and(is_slower) {
            self.notes.push(format!(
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
            if self.error(model.clone(), precision)? <= self.budget.max_error {
                (passing, found) = (count, Some(model));
            } else {
                failing = count;
            }
        }
        let Some(model) = found else {
            self.notes.push(format!("{precision} misses the budget even in its least sensitive layer alone"));
            return Ok(());
        };
        self.consider(model, precision, &layers[..passing]).map(drop)
    }

    fn options(&self, precision: Precision) -> BuildOptions {
        let mut options = self.options.clone();
        options.precision = Some(precision);
        options
    }

    fn error(&self, model: Model, precision: Precision) -> Result<f64> {
        let runner = Untuned::like(self.device, &self.options(precision));
        let mut session = runner.load(model)?;
        let mut squares = vec![0.0; self.model.graph.outputs.len()];
        for (feed, references) in &self.tests {
            for (square, output, reference) in itertools::izip!(&mut squares, session(feed)?, references) {
                let deviation = Deviation::of("", &output, reference)?;
                *square +=
                    if deviation.is_broken() { f64::INFINITY } else { deviation.relative_error.powi(2) };
            }
        }
        Ok((squares.into_iter().fold(0.0, f64::max) / self.tests.len() as f64).sqrt())
    }

    /// Measures a candidate, and returns whether it is within the budget.
    fn consider(&mut self, model: Model, precision: Precision, float_layers: &[String]) -> Result<bool> {
        (self.progress)(&format!("Measuring {precision}"));
        let error = self.error(model.clone(), precision)?;
        let engine = Engine::build(model, self.device, &self.options(precision))?;
        let inputs = Inputs { given: self.options.inputs.clone(), ..Inputs::default() };
        let mut timing = Options { length: TIMING, ..Options::default() };
        timing.load.transfers = truexec_report::Transfers::None;
        // The CPU has no clocks to raise, and has just run the first inference.
        timing.warm_up = (self.device.summary().kind == DeviceKind::Cpu).then_some(Duration::ZERO);
        let median_ms =
            Bench::new(&engine, &inputs)?.run(&timing)?.median_ms().context("nothing was timed")?;
        let is_within = error <= self.budget.max_error;
        if is_within
            && self.best.as_ref().is_none_or(|(best, _)| median_ms < self.candidates[*best].median_ms)
        {
            self.best = Some((self.candidates.len(), engine));
        }
        self.candidates.push(Candidate { precision, float_layers: float_layers.into(), error, median_ms });
        Ok(is_within)
    }
}
