//! One element of any type, and the conversions that define every cast in the project.

use crate::DType;
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use std::fmt;
use std::hash::{Hash, Hasher};

/// A value wide enough to hold an element of any type exactly.
///
/// Two floats are equal if their bits are, so that scalars can be keys.
#[derive(Clone, Copy, Debug)]
pub enum Scalar {
    /// An element of type `Bool`.
    Bool(bool),
    /// An element of an integer type.
    Int(i128),
    /// An element of a floating-point type.
    Float(f64),
}

impl Scalar {
    /// Whether the value is other than zero.
    pub fn to_bool(self) -> bool {
        self.to_f64() != 0.0
    }

    /// The value, truncated towards zero. NaN gives zero.
    pub fn to_int(self) -> i128 {
        match self {
            Self::Bool(value) => value.into(),
            Self::Int(value) => value,
            Self::Float(value) => value as i128,
        }
    }

    /// The nearest `f64`.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Bool(value) => u8::from(value).into(),
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// The value that an element of `dtype` holds after this one is stored in it.
    ///
    /// Floats round to nearest even, and the 8-bit ones saturate. A float becomes an integer by
    /// truncation and saturates; an integer that does not fit wraps.
    pub fn cast(self, dtype: DType) -> Self {
        let mut bytes = [0; 8];
        self.write(dtype, &mut bytes[..dtype.size()]);
        Self::read(dtype, &bytes[..dtype.size()])
    }

    /// Decodes one little-endian element, which must fill `bytes`.
    pub fn read(dtype: DType, bytes: &[u8]) -> Self {
        let bits = bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
        let unused = 64 - 8 * bytes.len();
        match dtype {
            DType::Bool => Self::Bool(bits != 0),
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => Self::Int(bits.into()),
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
                Self::Int(((bits << unused) as i64 >> unused).into())
            }
            DType::F8E4M3 => Self::Float(F8E4M3::from_bits(bits as u8).to_f64()),
            DType::F8E5M2 => Self::Float(f16::from_bits((bits as u16) << 8).to_f64()),
            DType::F16 => Self::Float(f16::from_bits(bits as u16).to_f64()),
            DType::Bf16 => Self::Float(bf16::from_bits(bits as u16).to_f64()),
            DType::F32 => Self::Float(f32::from_bits(bits as u32).into()),
            DType::F64 => Self::Float(f64::from_bits(bits)),
        }
    }

    /// Encodes one little-endian element, with the conversions of [`Scalar::cast`].
    pub fn write(self, dtype: DType, bytes: &mut [u8]) {
        let bits = match (dtype, dtype.integer_range(), self) {
            (_, Some((min, max)), Self::Float(_)) => self.to_int().clamp(min, max) as u64,
            (_, Some(_), _) => self.to_int() as u64,
            (DType::Bool, ..) => self.to_bool().into(),
            (DType::F8E4M3, ..) => F8E4M3::from_f64(self.to_f64().clamp(-448.0, 448.0)).to_bits().into(),
            (DType::F8E5M2, ..) => F8E5M2::from_f64(self.to_f64().clamp(-57344.0, 57344.0)).to_bits().into(),
            (DType::F16, ..) => f16::from_f64(self.to_f64()).to_bits().into(),
            (DType::Bf16, ..) => bf16::from_f64(self.to_f64()).to_bits().into(),
            (DType::F32, ..) => (self.to_f64() as f32).to_bits().into(),
            _ => self.to_f64().to_bits(),
        };
        bytes.copy_from_slice(&bits.to_le_bytes()[..bytes.len()]);
    }

    fn key(self) -> (u8, i128) {
        match self {
            Self::Bool(value) => (0, value.into()),
            Self::Int(value) => (1, value),
            Self::Float(value) => (2, value.to_bits().into()),
        }
    }
}

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Scalar {}

impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

impl From<bool> for Scalar {
    fn from(value: bool) -> Self {
        Self::Bool(value)
    }
}

impl From<i64> for Scalar {
    fn from(value: i64) -> Self {
        Self::Int(value.into())
    }
}

impl From<f64> for Scalar {
    fn from(value: f64) -> Self {
        Self::Float(value)
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Bool(value) => value.fmt(formatter),
            Self::Int(value) => value.fmt(formatter),
            Self::Float(value) if f64::from(value as f32) == value => write!(formatter, "{:?}", value as f32),
            Self::Float(value) => write!(formatter, "{value:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Scalar::*, *};

    #[test]
    fn casts_round_wrap_and_saturate() {
        let cases = [
            (Float(-7.9), DType::I32, Int(-7)),
            (Float(300.0), DType::I8, Int(127)),
            (Float(f64::NAN), DType::I64, Int(0)),
            (Int(300), DType::I8, Int(44)),
            (Int(-1), DType::U64, Int(u64::MAX.into())),
            (Float(2049.0), DType::F16, Float(2048.0)),
            (Float(1e5), DType::F16, Float(f64::INFINITY)),
            (Float(f64::INFINITY), DType::F8E4M3, Float(448.0)),
            (Float(17.0), DType::F8E4M3, Float(16.0)),
            (Float(-1e9), DType::F8E5M2, Float(-57344.0)),
            (Float(0.25), DType::Bool, Bool(true)),
        ];
        for (value, dtype, expected) in cases {
            assert_eq!(value.cast(dtype), expected, "{value} as {dtype}");
        }
    }
}
