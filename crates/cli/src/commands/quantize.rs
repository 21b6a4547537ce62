//! `truexec quantize`: a float model becomes a standard Q/DQ model.

use crate::Status;
use crate::console::{MAX_NAMED, WrongUsage, note, print_lines};
use crate::open::{DeviceArgs, ShapeArgs};
use crate::results::{check_output, check_targets, sources};
use crate::rewriting::RewriteArgs;
use crate::scales::ScaleArgs;
use anyhow::{Context, Result};
use clap::Args;
use itertools::Itertools;
use std::path::PathBuf;
use truexec_build::{Calibrated, Options, Sources, calibrate, coverage, format_of};
use truexec_engine::Precision;
use truexec_quant::Layer;
use truexec_report::some_of;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    files: RewriteArgs,
    /// int8 or fp8
    #[arg(long, default_value = "int8")]
    precision: Precision,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    sizes: ShapeArgs,
    #[command(flatten)]
    scales: ScaleArgs,
    /// Also write the ranges as TensorRT's calibration cache
    #[arg(long, value_name = "FILE", requires = "calib")]
    save_cache: Option<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<Status> {
    let format = format_of(arguments.precision).with_context(|| {
        WrongUsage(format!(
            "quantize writes int8 or fp8; {0} needs only `truexec build --precision {0}`",
            arguments.precision
        ))
    })?;
    let model = arguments.files.load()?;
    let targets = [&arguments.files.output].into_iter().chain(&arguments.save_cache);
    check_targets(
        targets.map(PathBuf::as_path),
        &sources(&[&arguments.files.model], &[&arguments.scales.calib]).and(&arguments.files.functions.files),
    )?;
    arguments.save_cache.iter().try_for_each(|path| check_output(path, &Sources::default()))?;
    let mut asked = Options::default();
    (asked.engine, asked.quantization.format) = (arguments.sizes.options()?, format);
    arguments.scales.set_in(&mut asked);
    asked.check().map_err(WrongUsage::of)?;
    let Calibrated { calibration, origin, notes } = calibrate(&model, &arguments.device.open()?, &asked)?;
    notes.iter().for_each(note);
    let options = asked.quantization;
    let quantized = calibration.quantize(&options)?;
    quantized.notes.iter().for_each(note);
    quantized.model.save(&arguments.files.output)?;
    if let Some(path) = &arguments.save_cache {
        calibration.cache(&options)?.save(path)?;
    }

    let mut lines = vec![
        format!(
            "Wrote {} in {format}, at opset {}",
            arguments.files.output.display(),
            quantized.model.opset()
        ),
        format!("  scales     from {origin}"),
        format!("  quantized  {}", coverage(&quantized)),
    ];
    if calibration.is_measured() {
        lines.push(format!(
            "  method     {} ranges{}",
            options.effective_calibrator(),
            refinements(&quantized.layers)
        ));
    }
    lines.extend(left_in_float(&quantized.layers));
    print_lines(lines)?;
    Ok(Status::Done)
}

fn refinements(layers: &[Layer]) -> String {
    let smoothed = layers.iter().filter(|layer| layer.smoothing.is_some()).count();
    let corrected = layers.iter().filter(|layer| layer.corrected_bias).count();
    format!("; layers smoothed: {smoothed}; biases corrected: {corrected}")
}

fn left_in_float(layers: &[Layer]) -> impl Iterator<Item = String> {
    layers.iter().filter_map(|layer| layer.float_because).unique().map(|reason| {
        let names = layers
            .iter()
            .filter(|layer| layer.float_because == Some(reason))
            .map(|layer| format!("`{}`", layer.name));
        format!("  in float   {}: {reason}", some_of(names, MAX_NAMED))
    })
}
