//! The options that give a float model its 8-bit scales, for `quantize` and for the commands that build.

use crate::console::{self, WrongUsage, note};
use anyhow::{Result, bail};
use clap::Args;
use itertools::Itertools;
use truexec_bench::Untuned;
use truexec_engine::{BuildOptions, Device, Model, Precision, Progress};
use truexec_quant::{Cache, Calibration, Calibrator, Feed, Format, Options, Quantized, Samples, Smoothing};

const HEADING: &str = "Calibration";

#[derive(Args, Clone, Debug, Default)]
pub struct ScaleArgs {
    /// Preprocessed samples, whose first axis counts them, or TensorRT's calibration cache
    #[arg(long, value_name = "DATA", help_heading = HEADING)]
    pub calib: Option<String>,
    /// Make the 8-bit scales up. The outputs are wrong, and the result is marked as good for timing only
    #[arg(long, conflicts_with = "calib", help_heading = HEADING)]
    pub synthetic_scales: bool,
    /// mse, max, entropy, percentile or percentile:99.99 [default: mse for int8, max for fp8]
    #[arg(long, requires = "calib", help_heading = HEADING)]
    pub calibrator: Option<Calibrator>,
    /// Even out the channels of activations: search, off, or a strength from 0 to 1 [default: search]
    #[arg(long, requires = "calib", help_heading = HEADING)]
    pub smoothing: Option<Smoothing>,
    /// Leave biases as they are
    #[arg(long, requires = "calib", help_heading = HEADING)]
    pub no_bias_correction: bool,
    /// Quantize only these convolutions and matmuls. `*` stands for any text. It may be repeated
    #[arg(long, value_name = "NODE", help_heading = HEADING)]
    pub include: Vec<String>,
    /// Leave these convolutions and matmuls in float
    #[arg(long, value_name = "NODE", help_heading = HEADING)]
    pub exclude: Vec<String>,
}

pub fn format_of(precision: Precision) -> Option<Format> {
    match precision {
        Precision::Int8 => Some(Format::Int8),
        Precision::Fp8 => Some(Format::Fp8),
        _ => None,
    }
}

impl ScaleArgs {
    pub fn is_given(&self) -> bool {
        self.calib.is_some() || self.synthetic_scales || !self.include.is_empty() || !self.exclude.is_empty()
    }

    /// What `--calib` names, unless that is a calibration cache.
    pub fn data(&self) -> Option<&str> {
        self.calib.as_deref().filter(|source| !Cache::is_cache(source))
    }

    pub fn first_sample(&self, model: &Model) -> Result<Option<Feed>> {
        self.data().map_or(Ok(None), |source| Samples::open(model, source)?.next().transpose())
    }

    pub fn options(&self, format: Format) -> Options {
        let mut options = Options::new(format);
        (options.calibrator, options.corrects_bias) = (self.calibrator, !self.no_bias_correction);
        options.smoothing = self.smoothing.unwrap_or(options.smoothing);
        (options.include, options.exclude) = (self.include.clone(), self.exclude.clone());
        options
    }

    /// A pin is obeyed, so a layer that `build` pins gets no Q/DQ.
    pub fn quantize(
        &self,
        calibration: &Calibration,
        format: Format,
        build: &BuildOptions,
    ) -> Result<Quantized> {
        let mut options = self.options(format);
        options.exclude.extend(calibration.layers_matching(build.pins.keys()));
        calibration.quantize(&options)
    }

    /// Learns the ranges of `model`, and says in a line or more from what. `build` settles free sizes
    /// where there are no samples.
    pub fn calibrate(
        &self,
        model: &Model,
        device: &Device,
        build: &BuildOptions,
    ) -> Result<(Calibration, String)> {
        let shapes = || anyhow::Ok(build.input_shapes(model)?.0.0);
        match &self.calib {
            None if self.synthetic_scales => Ok((
                Calibration::synthetic(model, &shapes()?)?,
                "made-up scales, good for timing only".into(),
            )),
            None => bail!(
                "8 bits need scales, and there is no data to measure them on; add --calib DATA with a few \
                 dozen preprocessed samples, or --synthetic-scales for timing only"
            ),
            Some(path) if Cache::is_cache(path) => {
                if self.calibrator.is_some()
                    || self.smoothing.is_some_and(|smoothing| smoothing != Smoothing::Off)
                {
                    bail!(WrongUsage("--calibrator and --smoothing need samples, and a calibration cache holds only scales".into()));
                }
                let calibration = Calibration::from_cache(model, &shapes()?, &Cache::load(path)?)?;
                Ok((calibration, format!("the calibration cache {path}")))
            }
            Some(source) => {
                let mut samples = Samples::open(model, source)?;
                let feeds = samples.by_ref().enumerate().map(|(done, feed)| {
                    console::show_progress(Progress::new(
                        &format!("Calibrating, inference {}", done + 1),
                        0,
                        0,
                    ));
                    feed
                });
                let calibration = Calibration::measure(model, feeds, &Untuned::new(device))?;
                samples.notes().iter().for_each(note);
                Ok((calibration, describe(&samples)))
            }
        }
    }
}

fn describe(samples: &Samples) -> String {
    let ranges = samples
        .ranges()
        .iter()
        .map(|range| format!("`{}` from {} to {}", range.name, range.least as f32, range.greatest as f32));
    format!(
        "{} sample{}, with {}",
        samples.read(),
        if samples.read() == 1 { "" } else { "s" },
        ranges.format(", ")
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
