//! The element types that have no [`DType`], but whose every value a wider type holds exactly.

use crate::ForeignTensor;
use crate::tensors::element_count;
use truexec_tensor::{DType, Scalar, Tensor};

/// A type of quantized weights or of their scales, which is computed with in a wider one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are ONNX's names")]
pub enum NarrowType {
    Uint4,
    Int4,
    Float4E2M1,
    Float8E8M0,
    Uint2,
    Int2,
}

impl NarrowType {
    /// The type that a `TensorProto.DataType` stands for, if it is one of these.
    pub fn from_code(code: i64) -> Option<Self> {
        Some(match code {
            21 => Self::Uint4,
            22 => Self::Int4,
            23 => Self::Float4E2M1,
            24 => Self::Float8E8M0,
            25 => Self::Uint2,
            26 => Self::Int2,
            _ => return None,
        })
    }

    /// The type that holds its elements.
    pub fn held_as(self) -> DType {
        match self {
            Self::Uint4 | Self::Uint2 => DType::U8,
            Self::Int4 | Self::Int2 => DType::I8,
            Self::Float4E2M1 => DType::F8E4M3,
            Self::Float8E8M0 => DType::F32,
        }
    }

    fn bits(self) -> usize {
        match self {
            Self::Uint2 | Self::Int2 => 2,
            Self::Uint4 | Self::Int4 | Self::Float4E2M1 => 4,
            Self::Float8E8M0 => 8,
        }
    }

    /// The number that each bit pattern stands for.
    pub fn values(self) -> Vec<f64> {
        const E2M1: [f64; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
        let count = 1 << self.bits();
        let value = |code: i32| match self {
            Self::Int4 | Self::Int2 if code >= count / 2 => (code - count).into(),
            Self::Uint4 | Self::Int4 | Self::Uint2 | Self::Int2 => code.into(),
            Self::Float4E2M1 => E2M1[code as usize % 8] * if code < 8 { 1.0 } else { -1.0 },
            Self::Float8E8M0 if code == 255 => f64::NAN,
            Self::Float8E8M0 => 2f64.powi(code - 127),
        };
        (0..count).map(value).collect()
    }
}

impl ForeignTensor {
    /// The elements in the type that they are [held as](NarrowType::held_as), if they have a narrow one.
    #[doc(hidden)]
    pub fn unpack(&self) -> Option<(Tensor, NarrowType)> {
        let narrow = NarrowType::from_code(self.type_code)?;
        let (bits, values) = (narrow.bits(), narrow.values());
        let per_byte = 8 / bits;
        let (dtype, count) = (narrow.held_as(), element_count(&self.shape)?);
        (count.div_ceil(per_byte) == self.bytes.len()).then_some(())?;
        // The elements of every byte, so that a billion weights take a second.
        let table = Tensor::from_fn(dtype, [256, per_byte], |position| {
            Scalar::from(values[((position / per_byte) >> (position % per_byte * bits)) % values.len()])
        });
        let mut bytes = match per_byte * dtype.size() {
            2 => looked_up::<2>(table.bytes(), &self.bytes),
            _ => looked_up::<4>(table.bytes(), &self.bytes),
        };
        bytes.truncate(count * dtype.size());
        Some((Tensor::from_bytes(dtype, self.shape.clone(), bytes).ok()?, narrow))
    }
}

/// Replaces each of `bytes` by its row of `table`, whose rows have `N` bytes.
fn looked_up<const N: usize>(table: &[u8], bytes: &[u8]) -> Vec<u8> {
    let rows = table.as_chunks::<N>().0;
    bytes.iter().map(|&byte| rows[usize::from(byte)]).collect::<Vec<_>>().into_flattened()
}
