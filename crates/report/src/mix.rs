//! A run whose requests take several shapes in rotation, and the figures of each shape.

use serde::{Deserialize, Serialize};

use crate::samples::{Samples, Summary};

/// One place in the rotation.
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
}

/// Gives each place the figures of its own requests.
pub(crate) fn analyze(mix: &mut [MixedShape], samples: &Samples) {
    let places = mix.len();
    for (place, shape) in mix.iter_mut().enumerate() {
        let own = |column: &[f64]| column.iter().skip(place).step_by(places).copied().collect::<Vec<_>>();
        let compute_ms = own(&samples.compute_ms);
        (shape.iterations, shape.compute_ms) = (compute_ms.len(), Summary::of(&compute_ms));
        shape.latency_ms = Summary::of(&own(&samples.latency_ms));
    }
}
