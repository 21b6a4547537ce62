//! What a quantized model is asked to be.

use crate::Calibrator;
use crate::weights::greater;
use anyhow::{Context, Result};
use std::fmt;
use std::str::FromStr;
use truexec_error::ErrorKind;
use truexec_tensor::DType;

/// The choices of a quantization. The default is INT8, with all that lowers the error.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The 8-bit type.
    pub format: Format,
    /// How a range follows from the values seen. `None` is `Mse` for INT8 and `Max` for FP8.
    pub calibrator: Option<Calibrator>,
    /// Whether the channels of an activation are evened out, at the expense of the weights that read it.
    pub smoothing: Smoothing,
    /// Whether biases make up for the mean error of rounding, in the layers where that lowers the error.
    pub corrects_bias: bool,
    /// If not empty, only these nodes are quantized, however small. In a name, `*` stands for any text.
    pub include: Vec<String>,
    /// Nodes that stay in float.
    pub exclude: Vec<String>,
}

impl Options {
    /// The defaults for `format`.
    pub fn new(format: Format) -> Self {
        let (include, exclude) = Default::default();
        Self { format, calibrator: None, smoothing: Smoothing::Search, corrects_bias: true, include, exclude }
    }

    /// The calibrator that is used. FP8 has steps to spare near zero, so it gains nothing from clipping.
    pub fn effective_calibrator(&self) -> Calibrator {
        self.calibrator.unwrap_or(if self.format == Format::Int8 { Calibrator::Mse } else { Calibrator::Max })
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new(Format::Int8)
    }
}

/// An 8-bit type. Both are symmetric, with one scale for an activation and one for each output of a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// Integers.
    Int8,
    /// E4M3 floats.
    Fp8,
}

impl Format {
    pub(crate) fn dtype(self) -> DType {
        if self == Self::Int8 { DType::I8 } else { DType::F8E4M3 }
    }

    /// What the end of a range becomes.
    pub(crate) fn max(self) -> f32 {
        if self == Self::Int8 { 127.0 } else { 448.0 }
    }

    /// The number of this type that is nearest to `value`. Ties go to the even one.
    #[inline(always)]
    pub(crate) fn round(self, value: f32) -> f32 {
        let value = value.clamp(-self.max(), self.max());
        let octave = f32::from_bits(value.to_bits() & f32::INFINITY.to_bits());
        let step = if self == Self::Int8 { 1.0 } else { greater(octave, 1.0 / 64.0) / 8.0 };
        // Beside this, `f32` has no digits below a step. Unlike `round_ties_even`, the sum is vectorized.
        let rounder = 12_582_912.0 * step;
        value + rounder - rounder
    }

    /// The mean square of the error in rounding numbers near `value`, within a range of `range`.
    pub(crate) fn noise(self, value: f32, range: f32) -> f64 {
        let unit = f64::from(range / self.max());
        let step = if self == Self::Int8 { unit } else { (f64::from(value) / 11.0).max(unit / 512.0) };
        (step * step / 12.0).min(f64::from(value).powi(2))
    }
}

impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(if *self == Self::Int8 { "int8" } else { "fp8" })
    }
}

/// How much of the difference between an activation's channels moves into the weights: SmoothQuant's α.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Smoothing {
    /// None of it.
    Off,
    /// For each activation the strength with the least error, or none unless a trial shows a gain.
    Search,
    /// This strength, between 0 and 1, everywhere.
    Strength(f32),
}

impl FromStr for Smoothing {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let strength = text.parse().ok().filter(|strength| (0.0..=1.0).contains(strength));
        match text.to_ascii_lowercase().as_str() {
            "off" => Ok(Self::Off),
            "search" => Ok(Self::Search),
            _ => strength
                .map(Self::Strength)
                .context(ErrorKind::BadOption.error("choose search, off, or a strength between 0 and 1")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::weights::representable;

    #[test]
    fn rounding_is_that_of_the_types() {
        for value in (-20_000..20_000).flat_map(|step| [step as f32 / 32.0, step as f32 / 4096.0]) {
            assert_eq!(Format::Int8.round(value), value.round_ties_even().clamp(-127.0, 127.0));
            assert_eq!(Format::Fp8.round(value), representable(value.clamp(-448.0, 448.0), DType::F8E4M3));
        }
    }
}
