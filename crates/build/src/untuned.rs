//! Engines for a handful of inferences, as calibration and checks need them: quick to build, not to run.

use anyhow::Result;
use std::collections::VecDeque;
use truexec_engine::{BuildOptions, Context, Device, Engine, Model, Shapes, Tensor};
use truexec_quant::{Feed, Runner, Session};

/// How many input shapes a session keeps an engine for.
const KEPT_ENGINES: usize = 2;

/// Runs models on a device without tuning their kernels, at whatever shapes their inputs have.
#[derive(Clone, Debug)]
pub struct Untuned {
    device: Device,
    options: BuildOptions,
}

impl Untuned {
    /// Runs models in their own types.
    pub fn new(device: &Device) -> Self {
        Self::like(device, &BuildOptions::default())
    }

    /// Runs models in the precisions of `options`.
    pub fn like(device: &Device, options: &BuildOptions) -> Self {
        let mut untuned = BuildOptions::default();
        (untuned.precision, untuned.pins) = (options.precision, options.pins.clone());
        (untuned.architecture, untuned.skips_tuning) = (options.architecture, true);
        Self { device: device.clone().with_progress(|_| ()), options: untuned }
    }

    pub(crate) fn contexts(&self, model: Model) -> Contexts<'_> {
        Contexts { runner: self, model, recent: VecDeque::new() }
    }
}

/// One model's execution contexts for the input shapes that it has lately run.
pub(crate) struct Contexts<'a> {
    runner: &'a Untuned,
    model: Model,
    recent: VecDeque<(Shapes, Context)>,
}

impl Contexts<'_> {
    pub(crate) fn for_feed(&mut self, feed: &Feed) -> Result<&mut Context> {
        let shapes: Shapes = feed.iter().map(|(name, tensor)| (name, tensor.shape())).collect();
        let known = self.recent.iter().position(|(known, _)| *known == shapes);
        let entry = match known.and_then(|position| self.recent.remove(position)) {
            Some(entry) => entry,
            None => {
                // The other engines live on meanwhile, so that the new one shares their weights.
                let mut options = self.runner.options.clone();
                options.inputs = feed.clone();
                (shapes, Engine::build(self.model.clone(), &self.runner.device, &options)?.context()?)
            }
        };
        self.recent.push_front(entry);
        self.recent.truncate(KEPT_ENGINES);
        Ok(&mut self.recent[0].1)
    }
}

impl Runner for Untuned {
    fn load(&self, model: Model) -> Result<Session<'_>> {
        let mut contexts = self.contexts(model);
        Ok(Box::new(move |feed| -> Result<Vec<Tensor>> {
            Ok(contexts.for_feed(feed)?.run(feed)?.into_iter().map(|(_, tensor)| tensor).collect())
        }))
    }
}
