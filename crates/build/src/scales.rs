//! Gives a float model its 8-bit scales, for `quantize` and on the way to an engine.

use crate::{Calib, Options, Untuned};
use anyhow::{Result, bail};
use truexec_engine::{BuildOptions, Device, Model, Precision};
use truexec_error::{Error, ErrorKind, Mention, Opt, Tool};
use truexec_quant::{Cache, Calibration, Format, Quantized};

/// A calibration, and where it came from.
pub struct Calibrated {
    /// The ranges, from which quantized models are made.
    pub calibration: Calibration,
    /// What the ranges were learned from, in words.
    pub origin: String,
    /// What the user should be told about that.
    pub notes: Vec<String>,
}

/// The 8-bit type of a precision that has one.
pub fn format_of(precision: Precision) -> Option<Format> {
    match precision {
        Precision::Int8 => Some(Format::Int8),
        Precision::Fp8 => Some(Format::Fp8),
        _ => None,
    }
}

/// Learns the ranges of `model`. Without samples, the options' shapes settle its free sizes.
pub fn calibrate(model: &Model, device: &Device, options: &Options) -> Result<Calibrated> {
    let shapes = || anyhow::Ok(options.engine.settle_shapes(model)?.shapes.0);
    let unmeasured = |calibration, origin| Ok(Calibrated { calibration, origin, notes: Vec::new() });
    let Some(calib) = &options.calib else {
        let no_data =
            ErrorKind::BadOption.error("8 bits need scales, and there is no data to measure them on");
        bail!(no_data.remedy(
            "add {} with a few dozen preprocessed samples, or {} for timing only",
            [Opt::Calib, Opt::SyntheticScales]
        ));
    };
    match (calib, calib.cache()) {
        (Calib::Synthetic, _) => unmeasured(
            Calibration::synthetic(model, &shapes()?)?,
            "made-up scales, good for timing only".into(),
        ),
        (_, Some(path)) => unmeasured(
            Calibration::from_cache(model, &shapes()?, &Cache::load(path)?)?,
            format!("the calibration cache {path}"),
        ),
        (_, None) => {
            let mut pass = calib.pass(model)?;
            let feeds = (1..).zip(pass.by_ref()).map(|(number, feed)| {
                device.announce(&format!("Calibrating, inference {number}"));
                feed
            });
            let calibration = Calibration::measure(model, feeds, &Untuned::new(device))?;
            Ok(Calibrated { calibration, origin: pass.describe(), notes: pass.notes() })
        }
    }
}

/// The quantizer's options: `base` in `format`, without the layers that `engine` pins to a float precision.
pub fn excluding_pinned(
    base: &truexec_quant::Options,
    format: Format,
    calibration: &Calibration,
    engine: &BuildOptions,
) -> truexec_quant::Options {
    let mut options = base.clone();
    options.format = format;
    options.exclude.extend(calibration.layers_matching(engine.pins.keys()));
    options
}

/// Why a float model cannot be built in `format` as it is.
pub fn lacks_scales(format: Format) -> Error {
    ErrorKind::BadOption.error(format!("{format} needs scales, and the model has no Q/DQ nodes")).remedy(
        "add {} with a few dozen preprocessed samples, or {} for timing only. To keep the result, use {}",
        [
            Opt::Calib.into(),
            Opt::SyntheticScales.into(),
            Mention::Tool(Tool::Quantize { precision: format.to_string() }),
        ],
    )
}

/// How much of the model is quantized.
pub fn coverage(quantized: &Quantized) -> String {
    let narrow = || quantized.layers.iter().filter(|layer| layer.float_because.is_none());
    let all: usize = quantized.layers.iter().map(|layer| layer.weights).sum();
    let share = narrow().map(|layer| layer.weights).sum::<usize>() as f64 / all as f64;
    format!(
        "{} of {} convolutions and matmuls, with {:.1}% of their weights",
        narrow().count(),
        quantized.layers.len(),
        100.0 * share
    )
}
