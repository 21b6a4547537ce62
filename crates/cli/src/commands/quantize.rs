//! `truexec quantize`: a float model becomes a standard Q/DQ model.

use crate::Status;
use crate::console::{MAX_NAMED, WrongUsage, note, print_lines, relay};
use crate::data::DataArgs;
use crate::gates::GateArgs;
use crate::open::{DeviceArgs, ShapeArgs};
use crate::results::{check_output, check_targets, sources};
use crate::rewriting::RewriteArgs;
use crate::scales::ScaleArgs;
use crate::search;
use anyhow::{Context, Result, ensure};
use clap::Args;
use itertools::Itertools;
use std::path::PathBuf;
use std::str::FromStr;
use truexec_build::{
    Calibrated, Mix, Options, PackedModel, PrecisionChoice, Sources, best_mix, calibrate, coverage,
    format_of, pack_weights,
};
use truexec_engine::{Device, Model, Precision};
use truexec_quant::{Format, Layer};
use truexec_report::some_of;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    files: RewriteArgs,
    /// int8, fp8, int4: only weights, in blocks, or best: as many layers in 8 bits as the gates allow
    #[arg(long, default_value = "int8")]
    precision: Target,
    /// The weights that share a scale in int4 [default: 32]
    #[arg(long, value_name = "N")]
    block_size: Option<usize>,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    sizes: ShapeArgs,
    #[command(flatten)]
    scales: ScaleArgs,
    #[command(flatten)]
    data: DataArgs,
    #[command(flatten)]
    gates: GateArgs,
    /// Also write the ranges as TensorRT's calibration cache
    #[arg(long, value_name = "FILE", requires = "calib")]
    save_cache: Option<PathBuf>,
}

/// What is written.
#[derive(Clone, Copy, PartialEq)]
enum Target {
    /// Weights and activations in 8 bits.
    QDq(PrecisionChoice),
    Int4,
}

impl FromStr for Target {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.eq_ignore_ascii_case("int4") { Ok(Self::Int4) } else { text.parse().map(Self::QDq) }
    }
}

impl Arguments {
    fn options(&self) -> Result<Options> {
        let mut asked = Options::default();
        (asked.engine, asked.max_error, asked.gates) =
            (self.sizes.options()?, self.gates.max_error, self.gates.gates()?);
        self.scales.set_in(&mut asked);
        self.data.check_used(&[self.scales.calib.as_deref()])?;
        let is_int4 = self.precision == Target::Int4;
        ensure!(
            is_int4 || self.block_size.is_none(),
            WrongUsage("--block-size is for --precision int4".into())
        );
        ensure!(
            !is_int4 || self.save_cache.is_none(),
            WrongUsage("int4 has no ranges; leave --save-cache out".into())
        );
        if self.precision != Target::QDq(PrecisionChoice::Best) {
            if let Target::QDq(PrecisionChoice::Fixed(precision)) = self.precision {
                asked.quantization.format = format(precision)?;
            }
            let unused =
                "the gates are for --precision best; `truexec verify` applies them to a finished model";
            ensure!(!self.gates.are_given(), WrongUsage(unused.into()));
        } else {
            asked.searches_precision = true;
            ensure!(
                self.save_cache.is_none(),
                WrongUsage("a cache cannot hold a mix; leave --save-cache out".into())
            );
        }
        asked.check().map_err(WrongUsage::of)?;
        Ok(asked)
    }
}

fn format(precision: Precision) -> Result<Format> {
    format_of(precision).with_context(|| {
        WrongUsage(format!(
            "quantize writes int8 or fp8; {precision} needs only `truexec build --precision {precision}`"
        ))
    })
}

pub fn run(arguments: &Arguments) -> Result<Status> {
    let mut asked = arguments.options()?;
    let model = arguments.files.load()?;
    let targets = [&arguments.files.output].into_iter().chain(&arguments.save_cache);
    check_targets(
        targets.map(PathBuf::as_path),
        &sources(&[&arguments.files.model], &[&arguments.scales.calib])
            .and(&arguments.files.functions.files)
            .and(&arguments.data.files())
            .and(arguments.gates.labels.as_slice()),
    )?;
    arguments.save_cache.iter().try_for_each(|path| check_output(path, &Sources::default()))?;
    arguments.data.decode_calib(&mut asked)?;
    let device = arguments.device.open()?;
    if asked.searches_precision {
        return write_best(arguments, &model, &device, &asked);
    }
    if arguments.precision == Target::Int4 {
        return write_int4(arguments, &model, &device, &asked);
    }
    let Calibrated { calibration, origin, notes } = calibrate(&model, &device, &asked)?;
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
            "Wrote {} in {}, at opset {}",
            arguments.files.output.display(),
            options.format,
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

fn write_int4(arguments: &Arguments, model: &Model, device: &Device, asked: &Options) -> Result<Status> {
    let PackedModel { packed, origin, notes } = pack_weights(model, device, asked, arguments.block_size)?;
    notes.iter().for_each(note);
    let (output, layers) = (&arguments.files.output, &packed.layers);
    packed.model.save(output)?;
    let narrow = || layers.iter().filter(|layer| layer.float_because.is_none());
    let [own, all] =
        [narrow().map(|layer| layer.weights).sum::<usize>(), layers.iter().map(|layer| layer.weights).sum()];
    let rescaled = layers.iter().filter(|layer| layer.is_rescaled).count();
    let lines = [
        format!("Wrote {} in int4, at opset {}", output.display(), packed.model.opset()),
        match origin {
            Some(origin) => {
                format!("  scales     activation-aware, from {origin}; layers rescaled: {rescaled}")
            }
            None => "  scales     from the weights alone; --calib DATA lowers the error".into(),
        },
        format!(
            "  quantized  {} of {} matmuls, with {:.1}% of their weights",
            narrow().count(),
            layers.len(),
            100.0 * own as f64 / all as f64
        ),
    ];
    print_lines(
        lines.into_iter().chain(reasons(layers.iter().map(|layer| (&layer.name, layer.float_because)))),
    )?;
    Ok(Status::Done)
}

fn write_best(arguments: &Arguments, model: &Model, device: &Device, asked: &Options) -> Result<Status> {
    let (mut notes, output) = (Vec::new(), &arguments.files.output);
    let mix = best_mix(model, device, asked, &mut notes)?;
    notes.iter().for_each(relay);
    let Some(Mix { quantized, candidate, held_out }) = mix else {
        note("no mix with 8 bits meets the gates, so nothing was written; loosen them, or build in fp16");
        return Ok(Status::CheckFailed);
    };
    quantized.notes.iter().for_each(note);
    quantized.model.save(output)?;
    let lines = [
        format!(
            "Wrote {} in {}, at opset {}",
            output.display(),
            candidate.precision,
            quantized.model.opset()
        ),
        format!("  quantized  {}", coverage(&quantized)),
        format!(
            "  error      {:.5} on {held_out} held-out inferences{}",
            candidate.error,
            search::gates(&candidate)
        ),
    ];
    let (spared, others): (Vec<_>, Vec<_>) =
        quantized.layers.into_iter().partition(|layer| candidate.float_layers.contains(&layer.name));
    let names = candidate.float_layers.iter().map(|name| format!("`{name}`")).join(", ");
    let spared = (!spared.is_empty()).then(|| format!("  in float   {names}: the most sensitive"));
    print_lines(lines.into_iter().chain(spared).chain(left_in_float(&others)))?;
    Ok(Status::Done)
}

fn refinements(layers: &[Layer]) -> String {
    let smoothed = layers.iter().filter(|layer| layer.smoothing.is_some()).count();
    let corrected = layers.iter().filter(|layer| layer.corrected_bias).count();
    format!("; layers smoothed: {smoothed}; biases corrected: {corrected}")
}

fn left_in_float(layers: &[Layer]) -> Vec<String> {
    reasons(layers.iter().map(|layer| (&layer.name, layer.float_because)))
}

/// A line for each reason why some of the named layers stay in float.
fn reasons<'a>(layers: impl Iterator<Item = (&'a String, Option<&'static str>)> + Clone) -> Vec<String> {
    let line = |reason: &str| {
        let names =
            layers.clone().filter(|(_, own)| *own == Some(reason)).map(|(name, _)| format!("`{name}`"));
        format!("  in float   {}: {reason}", some_of(names, MAX_NAMED))
    };
    layers.clone().filter_map(|(_, reason)| reason).unique().map(line).collect()
}
