//! The options that say what a model must achieve on its task.

use anyhow::Result;
use clap::Args;
use std::path::PathBuf;
use truexec_build::{Gates, parse_positive, parse_share};
use truexec_model::packed_weights;
use truexec_onnx::Graph;

const HEADING: &str = "Gates, for verify, compare and --precision best";
const USUAL_4_BIT_ERROR: f64 = 0.5;

#[derive(Args, Clone, Debug, Default)]
pub struct GateArgs {
    /// The relative error that the outputs may have, such as 0.02
    #[arg(long, value_name = "ERROR", value_parser = parse_positive, help_heading = HEADING)]
    pub max_error: Option<f64>,
    /// The least share of top-1 answers, or of detections, that must be the reference's, such as 0.99
    #[arg(long, value_name = "SHARE", value_parser = parse_share, help_heading = HEADING)]
    pub min_top1: Option<f64>,
    /// The class of each sample, in the order of the samples
    #[arg(long, value_name = "FILE.npy", help_heading = HEADING)]
    pub labels: Option<PathBuf>,
    /// How far the top-1 accuracy on --labels may fall below the reference's, such as 0.01
    #[arg(long, value_name = "SHARE", value_parser = parse_share, requires = "labels", help_heading = HEADING)]
    pub max_drop: Option<f64>,
}

impl GateArgs {
    pub fn gates(&self) -> Result<Gates> {
        let mut gates = Gates::default();
        (gates.min_top1, gates.max_drop) = (self.min_top1, self.max_drop);
        self.labels.iter().try_for_each(|file| gates.load_labels(file))?;
        Ok(gates)
    }

    pub fn are_given(&self) -> bool {
        self.max_error.is_some() || self.min_top1.is_some() || self.labels.is_some()
    }
}

/// The usual error between two models, if just one has 4-bit weights. Their rounding is no kernel's, so no plan shows it.
pub fn error_of_rounded_weights(models: [&Graph; 2]) -> Option<f64> {
    let [first, second] = models.map(|graph| packed_weights(graph).iter().any(|packed| packed.bits <= 4));
    (first != second).then_some(USUAL_4_BIT_ERROR)
}
