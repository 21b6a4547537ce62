//! The options that give a float model its 8-bit scales, for `quantize` and for the commands that build.

use clap::Args;
use truexec_build::{Calib, Options};
use truexec_quant::{Calibrator, Smoothing};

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

impl ScaleArgs {
    pub fn set_in(&self, options: &mut Options) {
        options.calib =
            self.calib.clone().map(Calib::Files).or(self.synthetic_scales.then_some(Calib::Synthetic));
        let quantization = &mut options.quantization;
        (quantization.calibrator, quantization.corrects_bias) = (self.calibrator, !self.no_bias_correction);
        quantization.smoothing = self.smoothing.unwrap_or(quantization.smoothing);
        (quantization.include, quantization.exclude) = (self.include.clone(), self.exclude.clone());
    }
}
