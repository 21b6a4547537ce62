//! From a float model to an engine in the precision asked for: quantized on the way, kept from overflowing,
//! or the best within a budget.

use crate::console::{self, WrongUsage, note};
use crate::open::ModelArgs;
use crate::scales::{ScaleArgs, coverage, format_of};
use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use std::str::FromStr;
use truexec_bench::{Budget, Candidate, Choice, choose_precision, find_overflows};
use truexec_engine::{BuildOptions, DType, Device, Engine, Model, Precision, Progress, Tensor};
use truexec_onnx::Dim;
use truexec_quant::{Feed, Format, Samples};

/// The value of `--precision`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Asked {
    Fixed(Precision),
    Best,
}

impl Asked {
    pub fn fixed(self) -> Option<Precision> {
        if let Self::Fixed(precision) = self { Some(precision) } else { None }
    }
}

impl FromStr for Asked {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.eq_ignore_ascii_case("best") {
            return Ok(Self::Best);
        }
        text.parse().map(Self::Fixed).map_err(|error| anyhow::anyhow!("{error}, or best"))
    }
}

/// Builds `model` as `arguments` ask. `show` is given the table of `--precision best`.
pub fn build(
    model: Model,
    device: &Device,
    arguments: &ModelArgs,
    options: &mut BuildOptions,
    show: impl FnOnce(String) -> Result<()>,
) -> Result<Engine> {
    if options.input_shapes(&model).is_err()
        && let Some(sample) = arguments.scales.first_sample(&model)?
    {
        take_free_sizes(&model, &sample, options);
    }
    if arguments.precision == Some(Asked::Best) {
        return best(&model, device, arguments, options, show);
    }
    if arguments.max_error.is_some() {
        note(
            "--max-error has no effect without --precision best; `truexec verify` checks a precision against it",
        );
    }
    let adapted = adapt(&model, device, &arguments.scales, options)?;
    let engine = Engine::build(adapted.clone(), device, options)?;
    // Looking costs another build, so mere inputs prompt it only when they have gone wrong.
    let has_inputs = !options.inputs.is_empty() && options.inputs.len() == model.graph.inputs.len();
    if has_inputs
        && stores_fp16(options)
        && engine
            .context()?
            .run(&options.inputs)
            .is_ok_and(|outputs| !outputs.iter().all(|(_, output)| is_finite(output)))
        && keep_wide(&model, device, options, [Ok(options.inputs.clone())])?
    {
        return Engine::build(adapted, device, options);
    }
    Ok(engine)
}

/// The model that gives the precision of `options`, to which pins are added where FP16 would overflow.
pub fn adapt(
    model: &Model,
    device: &Device,
    scales: &ScaleArgs,
    options: &mut BuildOptions,
) -> Result<Model> {
    if let Some(source) = scales.data().filter(|_| stores_fp16(options)) {
        keep_wide(model, device, options, Samples::open(model, source)?)?;
    }
    let Some(format) = options.precision.and_then(format_of).filter(|_| !model.is_quantized()) else {
        if scales.is_given() && model.is_quantized() {
            note("the model is quantized already, and keeps its own scales");
        } else if scales.is_given() && !(stores_fp16(options) && scales.data().is_some()) {
            note("nothing is quantized without --precision int8, fp8 or best");
        }
        return Ok(model.clone());
    };
    ensure!(
        scales.calib.is_some() || scales.synthetic_scales,
        "{format} needs scales, and the model has no Q/DQ nodes. Add --calib DATA with a few dozen preprocessed \
         samples, or --synthetic-scales for timing only. To keep the result:\n\
         truexec quantize MODEL -o quantized.onnx --precision {format} --calib DATA"
    );
    let (calibration, origin) = scales.calibrate(model, device, options)?;
    let quantized = scales.quantize(&calibration, format, options)?;
    note(format!("quantized {}, from {origin}", coverage(&quantized)));
    quantized.notes.iter().for_each(note);
    Ok(quantized.model)
}

fn stores_fp16(options: &BuildOptions) -> bool {
    matches!(options.precision, Some(Precision::Fp16 | Precision::Int8 | Precision::Fp8))
}

fn is_finite(tensor: &Tensor) -> bool {
    match tensor.values::<f32>() {
        Ok(values) => values.iter().all(|value| value.is_finite()),
        Err(_) => tensor.dtype() == DType::Bool || tensor.scalars().all(|value| value.to_f64().is_finite()),
    }
}

/// Pins what would overflow on `feeds`, and returns whether that added any pins.
fn keep_wide(
    model: &Model,
    device: &Device,
    options: &mut BuildOptions,
    feeds: impl IntoIterator<Item = Result<Feed>>,
) -> Result<bool> {
    console::show_progress(Progress::new("Looking for values beyond FP16", 0, 0));
    let earlier = options.pins.len();
    for overflow in find_overflows(model, device, options, feeds)? {
        let pins = options.pins.len();
        overflow.pin(options);
        note(if options.pins.len() > pins {
            format!("{overflow}, so it is kept wide")
        } else {
            overflow.to_string()
        });
    }
    Ok(options.pins.len() > earlier)
}

/// Gives the sizes that `options` leave open those of a sample.
fn take_free_sizes(model: &Model, sample: &Feed, options: &mut BuildOptions) {
    if !options.shapes.0.is_empty() || !options.inputs.is_empty() {
        return;
    }
    for (input, (_, tensor)) in model.graph.inputs.iter().zip(sample) {
        let mut shape = tensor.shape().to_vec();
        for (axis, (size, dim)) in shape.iter_mut().zip(input.shape.iter().flatten()).enumerate() {
            let named = if let Dim::Named(name) = dim { options.dims.get(name) } else { None };
            let batch = options.dims.get("batch").filter(|_| axis == 0 && dim.size().is_none());
            *size = named.or(batch).copied().unwrap_or(*size);
        }
        options.shapes.0.insert(input.name.clone(), shape);
    }
}

fn best(
    model: &Model,
    device: &Device,
    arguments: &ModelArgs,
    options: &BuildOptions,
    show: impl FnOnce(String) -> Result<()>,
) -> Result<Engine> {
    let Some((samples, max_error)) = arguments.scales.data().zip(arguments.max_error) else {
        bail!(WrongUsage(
            "--precision best needs samples and a budget, as in --calib DATA --max-error 0.02".into()
        ));
    };
    options.input_shapes(model)?;
    let mut budget = Budget::new(samples, max_error);
    budget.quantization = arguments.scales.options(Format::Int8);
    let progress = |stage: &str| console::show_progress(Progress::new(stage, 0, 0));
    let choice = choose_precision(model, device, options, &budget, &progress)?;
    choice.notes.iter().for_each(note);
    show(table(&choice, max_error))?;
    Ok(choice.engine)
}

fn table(choice: &Choice, max_error: f64) -> String {
    let fp16_ms = choice.candidates[0].median_ms;
    let row =
        |(position, Candidate { precision, float_layers, error, median_ms, .. }): (usize, &Candidate)| {
            let verdict = match position == choice.chosen {
                true => "  chosen",
                false if *error > max_error => "  over the budget",
                false => "",
            };
            let (name, speed) = (precision.name(), fp16_ms / median_ms);
            format!(
                "  {name:<9}  {:>13}  {error:>8.5}  {median_ms:>9.3}  {speed:>11.2}x{verdict}",
                float_layers.len()
            )
        };
    let mut lines = vec![
        format!(
            "Speed against error, for a budget of {max_error} (held-out inferences: {})",
            choice.held_out
        ),
        "  precision  kept in float     error  median ms  against fp16".into(),
    ];
    lines.extend(choice.candidates.iter().enumerate().map(row));
    for candidate in choice.candidates.iter().filter(|candidate| !candidate.float_layers.is_empty()) {
        let names = candidate.float_layers.iter().map(|name| truexec_report::printable(name)).join(", ");
        lines.push(format!("  {} keeps in float, the most sensitive first: {names}", candidate.precision));
    }
    lines.join("\n")
}
