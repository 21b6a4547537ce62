//! A run whose requests take several shapes: the figures of each shape, and what their variety costs.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::samples::{Samples, Summary};
use truexec_summary::PlanSummary;

/// One place in the rotation of a mix, or one shape of a data set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MixedShape {
    /// The shapes of all inputs, such as `ids:1x128,mask:1x128`.
    pub shapes: String,
    /// Samples in one inference.
    pub batch: usize,
    /// The first inference at these shapes, with any compiling. No other figure includes it.
    /// `None` if they came earlier in the rotation.
    pub first_use_ms: Option<f64>,
    /// Its timed requests.
    pub iterations: usize,
    /// Their compute time.
    pub compute_ms: Option<Summary>,
    /// Their latency, with the change from the shape before.
    pub latency_ms: Option<Summary>,
    /// What these shapes execute, if they are the ones that the run's profile is of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan: Option<PlanSummary>,
}

/// The requests that waited for their shapes to be compiled.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Compilations {
    /// Those that were the first of their shapes, and are in no other figure.
    pub first_uses: usize,
    /// The time of the slowest of them.
    pub longest_ms: f64,
    /// Those among the timed requests.
    pub while_timed: usize,
}

/// The shares of the computed positions, such as tokens, that hold no data.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Padding {
    /// Those that the inputs' own mask leaves out.
    pub masked_share: f64,
    /// Those that the engine added, to reach a prepared shape.
    pub padded_share: f64,
}

/// Gives each place the figures of its own requests.
pub(crate) fn analyze(mix: &mut [MixedShape], samples: &Samples) {
    let places = mix.len().max(1);
    // Older reports have no such column, and took the places in turn.
    let by_place =
        (0..samples.len()).into_group_map_by(|&at| samples.place.get(at).copied().unwrap_or(at % places));
    for (place, shape) in mix.iter_mut().enumerate() {
        let positions = by_place.get(&place).map_or(&[][..], Vec::as_slice);
        let own = |column: &[f64]| positions.iter().filter_map(|&at| column.get(at).copied()).collect_vec();
        let compute_ms = own(&samples.compute_ms);
        (shape.iterations, shape.compute_ms) = (compute_ms.len(), Summary::of(&compute_ms));
        shape.latency_ms = Summary::of(&own(&samples.latency_ms));
    }
}
