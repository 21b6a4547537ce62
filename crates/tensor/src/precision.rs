//! The precisions that an engine can be asked for.

use crate::DType;
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;
use truexec_error::ErrorKind;

/// The number format that enters a kernel's arithmetic. Ordered from widest to narrowest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// IEEE single precision.
    #[default]
    Fp32,
    /// FP32 storage, with a 10-bit mantissa in the tensor cores.
    Tf32,
    /// IEEE half precision.
    Fp16,
    /// Brain floating point.
    Bf16,
    /// 8-bit integers with scales.
    Int8,
    /// 8-bit floating point, E4M3, with scales.
    Fp8,
}

impl Precision {
    /// Every precision, from widest to narrowest.
    pub const ALL: &[Self] = &[Self::Fp32, Self::Tf32, Self::Fp16, Self::Bf16, Self::Int8, Self::Fp8];

    /// The name used on the command line and in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fp32 => "fp32",
            Self::Tf32 => "tf32",
            Self::Fp16 => "fp16",
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
            Self::Fp8 => "fp8",
        }
    }

    /// The bits of an operand that take part in a multiplication.
    pub fn bits(self) -> u32 {
        match self {
            Self::Fp32 => 32,
            Self::Tf32 => 19,
            Self::Fp16 | Self::Bf16 => 16,
            Self::Int8 | Self::Fp8 => 8,
        }
    }

    /// The type in which a GEMM's operands are stored.
    pub fn operand_type(self) -> DType {
        match self {
            Self::Fp32 | Self::Tf32 => DType::F32,
            Self::Fp16 => DType::F16,
            Self::Bf16 => DType::Bf16,
            Self::Int8 => DType::I8,
            Self::Fp8 => DType::F8E4M3,
        }
    }

    /// Whether a model needs Q/DQ scales to run in this precision.
    pub fn is_quantized(self) -> bool {
        self.bits() == 8
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Precision {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = Self::ALL.iter().copied().find(|precision| precision.name().eq_ignore_ascii_case(text));
        let names = || Self::ALL.iter().map(|precision| precision.name()).collect::<Vec<_>>().join(", ");
        known.with_context(|| {
            ErrorKind::BadOption.error(format!("unknown precision `{text}`; choose from {}", names()))
        })
    }
}
