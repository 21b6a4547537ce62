//! All that a front end can ask of a build.

use crate::best::lacks_budget;
use crate::{Calib, Gates, IoTypes};
use anyhow::{Result, bail, ensure};
use std::path::PathBuf;
use std::str::FromStr;
use truexec_engine::{BuildOptions, Precision};
use truexec_error::{ErrorKind, Opt, Tool};
use truexec_quant::Smoothing;

/// The choices of a build. Set the fields, or give [`Options::set`] the text of the command's options.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The precision, shapes, pins and example inputs. With `allows_missing_scales`, a model that
    /// [`Calib::Synthetic`] cannot quantize runs in FP16, with a note.
    pub engine: BuildOptions,
    /// Whether to take the fastest precision within `max_error`, whatever `engine` names.
    pub searches_precision: bool,
    /// The relative error beside FP32 that the search allows each output.
    pub max_error: Option<f64>,
    /// What else the search demands. The labels are those of the samples of `calib`.
    pub gates: Gates,
    /// What 8-bit scales are taken from. Samples also show which tensors FP16 cannot hold.
    pub calib: Option<Calib>,
    /// How layers are quantized. Its format follows from the precision.
    pub quantization: truexec_quant::Options,
    /// Files of example inputs, as `--inputs` names them. They are added to those of `engine`.
    pub input_files: Option<String>,
    /// Files of ONNX functions that define the model's custom operators. The engine keeps them.
    pub functions: Vec<PathBuf>,
    /// Other types for the engine's inputs and outputs than the model's.
    pub io_types: IoTypes,
    /// Whether an FP32 model runs in TF32, on a GPU that has it, if no precision is named, as with trtexec.
    pub defaults_to_tf32: bool,
}

/// A precision, or `best`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PrecisionChoice {
    /// This one.
    Fixed(Precision),
    /// The fastest within [`Options::max_error`].
    Best,
}

impl FromStr for PrecisionChoice {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.eq_ignore_ascii_case("best") {
            return Ok(Self::Best);
        }
        if text.eq_ignore_ascii_case("int4") {
            let quantize = Tool::Quantize { precision: "int4".into() };
            bail!(
                ErrorKind::BadOption
                    .error("4-bit weights are a model's own")
                    .remedy("make them with {}", [quantize])
            );
        }
        text.parse()
            .map(Self::Fixed)
            .map_err(|error| ErrorKind::BadOption.error(format!("{error}, or best")).into())
    }
}

impl Options {
    /// Sets the engine's precision, or asks for the search.
    pub fn set_precision(&mut self, choice: PrecisionChoice) {
        (self.engine.precision, self.searches_precision) = match choice {
            PrecisionChoice::Fixed(precision) => (Some(precision), false),
            PrecisionChoice::Best => (None, true),
        };
    }

    /// Fails if they contradict each other, whatever the model. A build checks this first.
    pub fn check(&self) -> Result<()> {
        ensure!(
            !self.searches_precision
                || self.samples().is_some() && (self.max_error.is_some() || self.gates.are_set()),
            lacks_budget()
        );
        ensure!(
            self.gates.max_drop.is_none() || self.gates.labels.is_some(),
            ErrorKind::BadOption.error("a drop in accuracy cannot be measured without labels")
        );
        let truexec_quant::Options { calibrator, smoothing, .. } = self.quantization;
        let needs_samples = calibrator.is_some() || matches!(smoothing, Smoothing::Strength(_));
        ensure!(
            !needs_samples || self.calib.as_ref().and_then(Calib::cache).is_none(),
            ErrorKind::BadOption
                .error("a calibration cache holds only scales")
                .remedy("{} and {} need samples", [Opt::Calibrator, Opt::Smoothing])
        );
        Ok(())
    }

    /// Whether any option for calibration was given.
    #[doc(hidden)]
    pub fn asks_for_scales(&self) -> bool {
        self.calib.is_some() || !self.quantization.include.is_empty() || !self.quantization.exclude.is_empty()
    }

    /// `calib`, if it holds samples.
    pub(crate) fn samples(&self) -> Option<&Calib> {
        self.calib.as_ref().filter(|calib| calib.has_samples())
    }
}
