//! How the engine of one partition is built from a session's options, which speak of the whole model.

use crate::api::Log;
use anyhow::{Result, ensure};
use truexec_build::{Calib, Options, build};
use truexec_engine::{Device, Engine, ErrorKind, Model, Shapes, Tensor, ValueInfo};
use truexec_import::{matches_pattern, nested_nodes};

pub struct Recipe {
    model: Model,
    device: Device,
    options: Options,
}

impl Recipe {
    /// For the only partition. The runtime has dropped those of the model's inputs `all` that it does not read.
    pub fn of_whole(model: Model, all: &[ValueInfo], device: &Device, mut options: Options) -> Self {
        for shapes in shape_options(&mut options) {
            shapes.0.retain(|name, _| has(&model.graph.inputs, name) || !has(all, name));
        }
        let names = |inputs: &[ValueInfo], name: &str| {
            inputs.iter().flat_map(|input| input.shape.iter().flatten()).any(|dim| *dim == name.into())
        };
        options.engine.dims.retain(|name, _| names(&model.graph.inputs, name) || !names(all, name));
        Self { model, device: device.clone(), options }
    }

    /// For one among several, or beside the runtime's nodes. It takes any shapes.
    ///
    /// The sizes that were given reach it only if it `cannot_wait` for a run, through the runtime's inference.
    pub fn of_part(
        mut model: Model,
        all: &[ValueInfo],
        device: &Device,
        mut options: Options,
        cannot_wait: bool,
    ) -> Result<Self> {
        let has_samples = options.calib.as_ref().is_some_and(Calib::has_samples);
        for (name, is_given) in [("skip_padding", options.engine.skips_padding), ("calib", has_samples)] {
            let why =
                format!("{name} needs the whole model in one engine, and some nodes are left to the runtime");
            ensure!(!is_given, ErrorKind::BadOption.error(why));
        }
        let inferred = cannot_wait.then(|| inferred_shapes(&model, all, &options)).transpose()?;
        shape_options(&mut options).for_each(|shapes| shapes.0.clear());
        options.engine.shapes = inferred.unwrap_or_default();
        (options.input_files, options.engine.pad_to_prepared) = (None, false);
        options.engine.dims.clear();
        options.engine.prepared_shapes.clear();
        let labels: Vec<_> = nested_nodes(&model.graph.nodes).into_iter().map(|(label, _)| label).collect();
        options.engine.pins.retain(|pattern, _| labels.iter().any(|label| matches_pattern(pattern, label)));
        // A file's claims about inner tensors are often those of the shapes that it was exported at.
        if all.iter().any(|input| input.fixed_shape().is_none()) {
            let inner = model.graph.inputs.iter_mut().filter(|input| !has(all, &input.name));
            inner.for_each(|input| input.shape = None);
        }
        Ok(Self { model, device: device.clone(), options })
    }

    /// Whether it is better built for the first inputs that come than for a guess.
    pub fn waits_for_inputs(&self) -> bool {
        let has_free_sizes = self.model.graph.inputs.iter().any(|input| input.fixed_shape().is_none());
        has_free_sizes && !gives_sizes(&self.options) && self.options.calib.is_none()
    }

    /// Without a range among the options, the engine takes any shapes.
    pub fn build(&self, examples: Vec<(String, Tensor)>, log: Log) -> Result<Engine> {
        let mut options = self.options.clone();
        options.engine.inputs = examples;
        let mut built = build(self.model.clone(), &self.device, &options)?;
        if built.engine.needs_host_tensors() && !options.engine.inputs.is_empty() {
            // The first run's values may have been bound. An engine that takes them as data compiles for no others.
            let examples = std::mem::take(&mut options.engine.inputs);
            options.engine.shapes = examples.iter().map(|(name, tensor)| (name, tensor.shape())).collect();
            let unbound = build(self.model.clone(), &self.device, &options).ok();
            built = unbound.filter(|unbound| !unbound.engine.needs_host_tensors()).unwrap_or(built);
        }
        built.notes.iter().for_each(|note| log.warn(&note.to_string()));
        let mut engine = built.engine;
        log.info(&format!("built an {engine:?}"));
        if options.engine.min_shapes.0.is_empty() && options.engine.max_shapes.0.is_empty() {
            engine.accept_any_shapes()?;
        }
        Ok(engine)
    }
}

fn has(inputs: &[ValueInfo], name: &str) -> bool {
    inputs.iter().any(|input| input.name == name)
}

/// The shapes of the inputs of `part`, which share named sizes with `all` those of the whole model.
fn inferred_shapes(part: &Model, all: &[ValueInfo], options: &Options) -> Result<Shapes> {
    let mut both = part.clone();
    both.graph.inputs.extend(all.iter().filter(|input| !has(&part.graph.inputs, &input.name)).cloned());
    let mut options = options.clone();
    // A wildcard stands for the model's inputs, and not for the tensors between its parts.
    for shapes in shape_options(&mut options) {
        *shapes = shapes.named(all)?;
    }
    let (mut shapes, _) = options.engine.input_shapes(&both)?;
    shapes.0.retain(|name, _| has(&part.graph.inputs, name));
    Ok(shapes)
}

pub fn gives_sizes(options: &Options) -> bool {
    let engine = &options.engine;
    let has_shapes =
        [&engine.shapes, &engine.min_shapes, &engine.max_shapes].iter().any(|shapes| !shapes.0.is_empty());
    has_shapes || !engine.dims.is_empty() || options.input_files.is_some()
}

fn shape_options(options: &mut Options) -> impl Iterator<Item = &mut Shapes> {
    let engine = &mut options.engine;
    [&mut engine.shapes, &mut engine.min_shapes, &mut engine.max_shapes]
        .into_iter()
        .chain(&mut engine.prepared_shapes)
}
