//! The precision flags. trtexec's only permit a type; here the narrowest one given is what runs.

use super::line::Line;
use super::log::{info, warn};
use super::values;
use crate::scales::{ScaleArgs, coverage, format_of};
use anyhow::{Context, Result, ensure};
use truexec_engine::{BuildOptions, DType, Device, Model, Precision};
use truexec_quant::Format;

/// The flags that ask for each precision, the narrowest first.
const FLAGS: [(&str, Precision); 5] = [
    ("fp8", Precision::Fp8),
    ("int8", Precision::Int8),
    ("best", Precision::Int8),
    ("fp16", Precision::Fp16),
    ("bf16", Precision::Bf16),
];

/// Sets the precision and the pins, and gives the model the scales that 8 bits need.
pub fn apply(line: &Line, device: &Device, model: &mut Model, options: &mut BuildOptions) -> Result<()> {
    ensure!(!(line.has("fp8") && line.has("int8")), "--fp8 and --int8 contradict each other; leave one out");
    let mut asked = FLAGS.into_iter().find(|(flag, _)| line.has(flag));
    if let Some((flag, _)) = asked.take_if(|_| line.has("stronglyTyped")) {
        ensure!(!line.has("best"), "--best and --stronglyTyped contradict each other; leave one out");
        warn(format!("--{flag} has no effect here: --stronglyTyped keeps the model's own types."));
    }
    let has_scales = model.is_quantized();
    let takes_tf32 = !line.has("noTF32") && device.summary().index.is_some() && !has_scales && is_fp32(model);
    options.precision = asked.map(|(_, precision)| precision).or(takes_tf32.then_some(Precision::Tf32));
    info(format!(
        "Precision: {}",
        options.precision.map_or("the model's own types".into(), |precision| precision.name().to_uppercase())
    ))?;

    for (node, name) in line.text("layerPrecisions").map(values::pairs).transpose()?.unwrap_or_default() {
        match name {
            "int32" | "int64" | "bool" => warn(format!(
                "Pinning `{node}` to {name} has no effect here: integers keep the model's types."
            )),
            _ => _ = options.pins.insert(node.into(), name.parse()?),
        }
    }
    match options.precision.and_then(format_of).filter(|_| !has_scales) {
        Some(format) => match with_scales(line, device, model, options, format) {
            Ok(quantized) => *model = quantized,
            Err(error) if !line.has("calib") => {
                options.allows_missing_scales = true;
                warn(format!("Nothing runs in 8 bits, and FP16 is used: {error:#}"))
            }
            Err(error) => return Err(error),
        },
        None if line.has("calib") => {
            warn("--calib has no effect here: it is for --int8, on a model without Q/DQ nodes.")
        }
        None => {}
    }
    Ok(())
}

/// People use `--int8` alone for timing, so with no `--calib` the scales are invented, and the model marked.
fn with_scales(
    line: &Line,
    device: &Device,
    model: &Model,
    options: &BuildOptions,
    format: Format,
) -> Result<Model> {
    let calib = line.path("calib").map(|path| path.display().to_string());
    let scales = ScaleArgs { synthetic_scales: calib.is_none(), calib, ..ScaleArgs::default() };
    let (calibration, source) =
        scales.calibrate(model, device, options).context("cannot get the 8-bit scales")?;
    let quantized = scales.quantize(&calibration, format, options)?;
    quantized.notes.iter().for_each(warn);
    info(format!("Quantized {}, from {source}", coverage(&quantized)))?;
    Ok(quantized.model)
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
