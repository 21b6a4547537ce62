//! The search for the best precision by itself. [`truexec_build::build`] runs the same one.

use anyhow::{Context, Result};
use truexec_build::{Built, Calib, Candidate, Options, Search};
use truexec_engine::{BuildOptions, Device, Engine, Model};

/// What the search may accept.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Budget {
    /// The samples, as [`truexec_quant::Samples::open`] takes them.
    pub samples: String,
    /// The relative error that each output may have beside FP32.
    pub max_error: f64,
    /// How layers are quantized. Both formats are tried, whichever this names.
    pub quantization: truexec_quant::Options,
}

impl Budget {
    /// A budget with the default quantization.
    pub fn new(samples: impl Into<String>, max_error: f64) -> Self {
        Self { samples: samples.into(), max_error, quantization: Default::default() }
    }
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

/// Tries FP16, INT8 and FP8, and FP32 where it could win. `options` give the shapes that are timed, and
/// `progress` is told of each step.
pub fn choose_precision(
    model: &Model,
    device: &Device,
    options: &BuildOptions,
    budget: &Budget,
    progress: &dyn Fn(&str),
) -> Result<Choice> {
    let mut all = Options::default();
    (all.engine, all.quantization) = (options.clone(), budget.quantization.clone());
    (all.calib, all.max_error) = (Some(Calib::Files(budget.samples.clone())), Some(budget.max_error));
    let Built { engine, notes, search, .. } = truexec_build::search(model, device, &all, progress)?;
    let Search { candidates, chosen, held_out, .. } = search.context("nothing was tried")?;
    Ok(Choice {
        candidates,
        chosen,
        engine,
        held_out,
        notes: notes.iter().map(ToString::to_string).collect(),
    })
}
