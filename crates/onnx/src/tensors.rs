//! ONNX's element types, and tensors in each of the forms in which a file may store them.

use crate::Opaque;
use crate::external::Sidecars;
use crate::wire::Payloads;
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use onnx_protobuf::{SparseTensorProto, TensorProto, tensor_proto::DataLocation};
use std::mem::take;
use truexec_tensor::{DType, Dims, Tensor};

/// A sparse tensor of a few bytes can claim any size.
const MAX_DENSE_BYTES: usize = 1 << 30;

const CODES: [(i64, DType); 15] = [
    (1, DType::F32),
    (2, DType::U8),
    (3, DType::I8),
    (4, DType::U16),
    (5, DType::I16),
    (6, DType::I32),
    (7, DType::I64),
    (9, DType::Bool),
    (10, DType::F16),
    (11, DType::F64),
    (12, DType::U32),
    (13, DType::U64),
    (16, DType::Bf16),
    (17, DType::F8E4M3),
    (19, DType::F8E5M2),
];

/// The element type that a `TensorProto.DataType` stands for, as in the `to` of a `Cast`.
pub fn dtype_from_code(code: i64) -> Option<DType> {
    CODES.iter().find(|entry| entry.0 == code).map(|entry| entry.1)
}

/// The `TensorProto.DataType` of an element type.
pub fn dtype_to_code(dtype: DType) -> i64 {
    CODES.iter().find(|entry| entry.1 == dtype).map_or(0, |entry| entry.0)
}

/// The name of any `TensorProto.DataType`.
pub fn type_code_name(code: i64) -> &'static str {
    match code {
        0 => "undeclared",
        8 => "string",
        14 => "complex64",
        15 => "complex128",
        18 => "float8_e4m3fnuz",
        20 => "float8_e5m2fnuz",
        21 => "uint4",
        22 => "int4",
        23 => "float4_e2m1",
        24 => "float8_e8m0",
        25 => "uint2",
        26 => "int2",
        _ => dtype_from_code(code).map_or("an unknown type", DType::name),
    }
}

/// A tensor of an element type that has no [`DType`], such as strings or 4-bit integers.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ForeignTensor {
    /// Its `TensorProto.DataType`.
    pub type_code: i64,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// The packed elements of a type of at most eight bits, or whatever raw data the file had.
    pub bytes: Bytes,
    pub(crate) rest: Opaque,
}

impl ForeignTensor {
    /// A tensor of the packed elements `bytes`.
    #[doc(hidden)]
    pub fn new(type_code: i64, shape: Vec<usize>, bytes: Bytes) -> Self {
        Self { type_code, shape, bytes, rest: Opaque::default() }
    }
}

/// A stored tensor of any element type.
pub enum Stored {
    Native(Tensor),
    Foreign(ForeignTensor),
}

/// Where the tensors of a parsed message have their data.
pub struct Storage {
    pub payloads: Payloads,
    pub sidecars: Sidecars,
}

impl Storage {
    /// Takes the type, shape and data out of `proto`.
    pub fn take_tensor(&mut self, proto: &mut TensorProto) -> Result<Stored> {
        let shape = sizes(&take(&mut proto.dims))?;
        let type_code = take(&mut proto.data_type).into();
        let dtype = dtype_from_code(type_code);
        let raw = self.payloads.redeem(proto).filter(|raw| !raw.is_empty());
        let entries = take(&mut proto.external_data);
        let bytes = if take(&mut proto.data_location) == DataLocation::EXTERNAL.into() && raw.is_none() {
            let needed = dtype.and_then(|dtype| element_count(&shape)?.checked_mul(dtype.size()));
            self.sidecars.read(&entries, needed)?
        } else {
            let typed = take_typed_data(proto, dtype, type_code);
            raw.unwrap_or(typed.into())
        };
        Ok(match dtype {
            Some(dtype) => Stored::Native(Tensor::from_bytes(dtype, shape, bytes)?),
            None => {
                Stored::Foreign(ForeignTensor { type_code, shape, bytes, rest: Opaque::keep(&take(proto))? })
            }
        })
    }

    pub fn take_native_tensor(&mut self, proto: &mut TensorProto) -> Result<Tensor> {
        match self.take_tensor(proto)? {
            Stored::Native(tensor) => Ok(tensor),
            Stored::Foreign(tensor) => {
                bail!("{} elements are not supported", type_code_name(tensor.type_code))
            }
        }
    }

    pub fn densify(&mut self, mut proto: SparseTensorProto) -> Result<Tensor> {
        let shape = sizes(&proto.dims)?;
        let values = self.take_native_tensor(proto.values.mut_or_insert_default())?;
        let indices = self.take_native_tensor(proto.indices.mut_or_insert_default())?;
        let size = values.dtype().size();
        let Some(count) = element_count(&shape).filter(|&count| count <= MAX_DENSE_BYTES / size) else {
            bail!("a sparse tensor of shape {} takes more than 1 GiB once it is dense", Dims(&shape));
        };
        // An index is a row-major position, or a row with a coordinate for each axis.
        let extents = if indices.shape().len() == 2 { &shape[..] } else { &[count] };
        ensure!(indices.len() == values.len() * extents.len(), "its indices and values differ in number");
        let mut coordinates = indices.scalars().map(|index| usize::try_from(index.to_int()).ok());
        let mut dense = vec![0; count * size];
        for value in values.bytes().chunks_exact(size) {
            let position = extents.iter().try_fold(0usize, |position, &extent| {
                position
                    .checked_mul(extent)?
                    .checked_add(coordinates.next()?.filter(|&index| index < extent)?)
            });
            dense[position.context("one of its indices is out of range")? * size..][..size]
                .copy_from_slice(value);
        }
        Tensor::from_bytes(values.dtype(), shape, dense)
    }
}

/// The data of a typed field as raw bytes. Narrow types keep their bit patterns in wide integers.
fn take_typed_data(proto: &mut TensorProto, dtype: Option<DType>, type_code: i64) -> Vec<u8> {
    let narrowed = |values: Vec<i32>, size| {
        values.into_iter().flat_map(|value| value.to_le_bytes().into_iter().take(size)).collect()
    };
    match dtype {
        Some(DType::F32) => take(&mut proto.float_data).into_iter().flat_map(f32::to_le_bytes).collect(),
        Some(DType::F64) => take(&mut proto.double_data).into_iter().flat_map(f64::to_le_bytes).collect(),
        Some(DType::I64) => take(&mut proto.int64_data).into_iter().flat_map(i64::to_le_bytes).collect(),
        Some(DType::U64) => take(&mut proto.uint64_data).into_iter().flat_map(u64::to_le_bytes).collect(),
        Some(DType::U32) => {
            narrowed(take(&mut proto.uint64_data).into_iter().map(|value| value as i32).collect(), 4)
        }
        Some(dtype) => narrowed(take(&mut proto.int32_data), dtype.size()),
        None if (18..=26).contains(&type_code) => narrowed(take(&mut proto.int32_data), 1),
        None => Vec::new(),
    }
}

fn sizes(dims: &[i64]) -> Result<Vec<usize>> {
    dims.iter()
        .map(|&size| size.try_into().ok().with_context(|| format!("it has an axis of size {size}")))
        .collect()
}

pub fn element_count(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size))
}
