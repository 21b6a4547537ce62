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

    /// An engine for inputs like those of `feed`.
    pub fn build(&self, model: Model, feed: &Feed) -> Result<Engine> {
        let mut options = self.options.clone();
        options.inputs = feed.clone();
        Engine::build(model, &self.device, &options)
    }
}

impl Runner for Untuned {
    fn load(&self, model: Model) -> Result<Session<'_>> {
        let mut contexts = VecDeque::<(Shapes, Context)>::new();
        Ok(Box::new(move |feed| -> Result<Vec<Tensor>> {
            let shapes =
                Shapes(feed.iter().map(|(name, tensor)| (name.clone(), tensor.shape().to_vec())).collect());
            let known =
                contexts.iter().position(|(known, _)| *known == shapes).and_then(|at| contexts.remove(at));
            // The other engines live on meanwhile, so that the new one shares their weights.
            let entry = known
                .map_or_else(|| anyhow::Ok((shapes, self.build(model.clone(), feed)?.context()?)), Ok)?;
            contexts.push_front(entry);
            contexts.truncate(KEPT_ENGINES);
            Ok(contexts[0].1.run(feed)?.into_iter().map(|(_, tensor)| tensor).collect())
        }))
    }
}
