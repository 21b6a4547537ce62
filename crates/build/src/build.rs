//! The steps of a build, in order: read the example inputs, settle the sizes, pin what would overflow FP16,
//! calibrate and quantize, cast the inputs and outputs, and compile.
//!
//! For INT8 or FP8 that is `build`, `compile`, `prepare` and `quantize`, which has `truexec-quant` write Q/DQ
//! nodes. The engine sees only that ONNX model: the planner's `rewrite/scales.rs` turns the nodes into 8-bit GEMMs.

use crate::overflow::pin_overflows;
use crate::scales::{Calibrated, calibrate, coverage, excluding_pinned, format_of, lacks_scales};
use crate::{Calib, Gates, Options, Search, best, read_inputs};
use anyhow::{Result, ensure};
use std::path::Path;
use truexec_engine::{BuildOptions, DType, Device, DeviceKind, Dim, Engine, Model, Precision, Tensor};
use truexec_error::{Message, Opt};
use truexec_quant::{Feed, Format};

/// An engine, and how it came to be as it is.
#[derive(Debug)]
#[non_exhaustive]
pub struct Built {
    /// The engine.
    pub engine: Engine,
    /// What the user should be told: the pins and scales that were added, and then the engine's own notes.
    pub notes: Vec<Message>,
    /// What was tried, if the precision was searched for.
    pub search: Option<Search>,
}

/// A model that has the scales which its precision needs, with the options that compile it.
pub struct Prepared {
    /// The model.
    pub model: Model,
    /// Those that were given, with the pins that keep it from overflowing.
    pub engine: BuildOptions,
}

/// Like [`build`], for an ONNX file, which the engine then records as its source.
pub fn build_file(path: impl AsRef<Path>, device: &Device, options: &Options) -> Result<Built> {
    let mut options = options.clone();
    options.engine.source = Some(std::path::absolute(&path)?);
    build(Model::load(path)?, device, &options)
}

/// Builds the engine that `options` ask for.
///
/// In FP16 and the 8-bit precisions, nodes whose results FP16 cannot hold are pinned to TF32. They are found
/// on the samples of [`Options::calib`], and on the example inputs if those give outputs that are not finite.
pub fn build(model: Model, device: &Device, options: &Options) -> Result<Built> {
    options.check()?;
    let model = model.with_functions(&options.functions)?;
    let (mut options, mut notes) = (options.clone(), Vec::new());
    if let Some(files) = options.input_files.take() {
        let with_io_types = options.io_types.apply(model.clone(), &mut Vec::new())?;
        notes.extend(read_inputs(&files, &with_io_types, &mut options.engine)?.into_iter().map(Message::new));
    }
    settle_from_samples(&model, &mut options)?;
    if options.searches_precision {
        let mut built = best::search(&model, device, &options, &|stage| device.announce(stage))?;
        built.notes = [&notes, &built.notes, built.engine.notes()].concat();
        return Ok(built);
    }
    if options.max_error.is_some() || options.gates != Gates::default() {
        let unused = Message::new("the error budget has no effect");
        notes.push(unused.remedy(
            "{} and the gates are for {}, and for `truexec verify`",
            [Opt::MaxError.into(), Opt::Precision.set_to("best")],
        ));
    }
    if options.defaults_to_tf32 && has_tf32(device) && !model.is_quantized() && is_fp32(&model) {
        options.engine.precision.get_or_insert(Precision::Tf32);
    }
    let engine = compile(model, device, &options, &mut notes)?;
    notes.extend_from_slice(engine.notes());
    Ok(Built { engine, notes, search: None })
}

/// Takes the sizes that `options` leave open from the first calibration sample.
pub(crate) fn settle_from_samples(model: &Model, options: &mut Options) -> Result<()> {
    if let Some(calib) = options.calib.as_ref().filter(|_| options.engine.settle_shapes(model).is_err())
        && let Some(sample) = calib.first_feed(model)?
    {
        take_free_sizes(model, &sample, &mut options.engine);
    }
    Ok(())
}

/// Of the GPUs that can be opened, only Turing has no TF32 tensor cores.
fn has_tf32(device: &Device) -> bool {
    let summary = device.summary();
    summary.kind == DeviceKind::Cuda && summary.architecture.as_deref() != Some("sm_75")
}

fn compile(float: Model, device: &Device, options: &Options, notes: &mut Vec<Message>) -> Result<Engine> {
    let Prepared { model, engine: mut settled } = prepare(&float, device, options, notes)?;
    let model = options.io_types.apply(model, notes)?;
    let engine = Engine::build(model.clone(), device, &settled)?;
    // Looking costs another build, so mere inputs prompt it only when they have gone wrong.
    if stores_fp16(&settled) && goes_wrong(&engine, &settled.inputs)? {
        let (float, inputs) = (options.io_types.apply(float, &mut Vec::new())?, settled.inputs.clone());
        if pin_overflows(&float, device, &mut settled, [Ok(inputs)], notes)? {
            drop(engine);
            return Engine::build(model, device, &settled);
        }
    }
    Ok(engine)
}

/// Makes `model` fit for the precision of `options`, and adds to `notes` what that took.
pub fn prepare(
    model: &Model,
    device: &Device,
    options: &Options,
    notes: &mut Vec<Message>,
) -> Result<Prepared> {
    let mut engine = options.engine.clone();
    let samples = options.samples().filter(|_| stores_fp16(&engine));
    if let Some(samples) = samples {
        pin_overflows(model, device, &mut engine, samples.pass(model)?, notes)?;
    }
    let Some(format) = engine.precision.and_then(format_of).filter(|_| !model.is_quantized()) else {
        if options.asks_for_scales() && model.is_quantized() {
            notes.push("the model is quantized already, and keeps its own scales".into());
        } else if options.asks_for_scales() && samples.is_none() {
            let eight_bits = ["int8", "fp8"].map(|name| Opt::Precision.set_to(name));
            notes.push(Message::new("nothing is quantized").remedy("that takes {} or {}", eight_bits));
        }
        return Ok(Prepared { model: model.clone(), engine });
    };
    let may_fall_back =
        engine.allows_missing_scales && matches!(options.calib, None | Some(Calib::Synthetic));
    let model = match quantize(model, device, options, &engine, format, notes) {
        Err(error) if may_fall_back => {
            notes.push(format!("nothing runs in 8 bits, and FP16 is used: {error:#}").into());
            model.clone()
        }
        quantized => quantized?,
    };
    Ok(Prepared { model, engine })
}

fn quantize(
    model: &Model,
    device: &Device,
    options: &Options,
    pinned: &BuildOptions,
    format: Format,
    notes: &mut Vec<Message>,
) -> Result<Model> {
    ensure!(options.calib.is_some(), lacks_scales(format));
    let Calibrated { calibration, origin, notes: of_samples } = calibrate(model, device, options)?;
    let quantized =
        calibration.quantize(&excluding_pinned(&options.quantization, format, &calibration, pinned))?;
    let done = format!("quantized {}, from {origin}", coverage(&quantized));
    notes.extend(of_samples.into_iter().chain([done]).chain(quantized.notes).map(Message::new));
    Ok(quantized.model)
}

fn stores_fp16(options: &BuildOptions) -> bool {
    matches!(options.precision, Some(Precision::Fp16 | Precision::Int8 | Precision::Fp8))
}

/// Whether `inputs` are all of the engine's, and give an output that is not finite.
fn goes_wrong(engine: &Engine, inputs: &Feed) -> Result<bool> {
    if inputs.is_empty() || inputs.len() != engine.inputs().len() {
        return Ok(false);
    }
    // Examples need not be fit to run: they may be there only for their shapes.
    Ok(engine
        .context()?
        .run(inputs)
        .is_ok_and(|outputs| !outputs.iter().all(|(_, output)| is_finite(output))))
}

fn is_finite(tensor: &Tensor) -> bool {
    match tensor.values::<f32>() {
        Ok(values) => values.iter().all(|value| value.is_finite()),
        Err(_) => tensor.dtype() == DType::Bool || tensor.scalars().all(|value| value.to_f64().is_finite()),
    }
}

/// Gives the sizes that `options` leave open those of a sample.
fn take_free_sizes(model: &Model, sample: &Feed, options: &mut BuildOptions) {
    if !options.shapes.0.is_empty() || !options.inputs.is_empty() {
        return;
    }
    for input in &model.graph.inputs {
        let Some((_, tensor)) = sample.iter().find(|(name, _)| *name == input.name) else { continue };
        let (mut shape, batch_axis) = (tensor.shape().to_vec(), input.batch_axis().unwrap_or(0));
        for (axis, (size, dim)) in shape.iter_mut().zip(input.shape.iter().flatten()).enumerate() {
            let named = if let Dim::Named(name) = dim { options.dims.get(name) } else { None };
            let batch = options.dims.get("batch").filter(|_| axis == batch_axis && dim.size().is_none());
            *size = named.or(batch).copied().unwrap_or(*size);
        }
        options.shapes.0.insert(input.name.clone(), shape);
    }
}

/// Whether the model leaves the choice of a narrower type to us.
fn is_fp32(model: &Model) -> bool {
    let weights = model.graph.initializers.values().map(|weight| weight.dtype());
    let inputs = model.graph.inputs.iter().filter_map(|input| input.dtype);
    let casts = model
        .graph
        .nodes
        .iter()
        .filter(|node| node.is("Cast"))
        .filter_map(|node| truexec_onnx::dtype_from_code(node.int("to")?));
    !weights.chain(inputs).chain(casts).any(|dtype| matches!(dtype, DType::F16 | DType::Bf16))
}
