//! The caller's tensors.

use crate::pointers::read_structs;
use anyhow::{Context, Result, ensure};
use std::ffi::{c_char, c_void};
use truexec_engine::{DType, DeviceTensor, ErrorKind};
use truexec_onnx::dtype_from_code;
use truexec_serve::{shape_from_c, slice_from_c, text_from_c};

/// The type of a tensor's elements. The numbers are ONNX's.
#[repr(C)]
#[allow(dead_code, reason = "only the header uses it")]
pub enum Dtype {
    Unknown = 0,
    Float32 = 1,
    Uint8 = 2,
    Int8 = 3,
    Uint16 = 4,
    Int16 = 5,
    Int32 = 6,
    Int64 = 7,
    Bool = 9,
    Float16 = 10,
    Float64 = 11,
    Uint32 = 12,
    Uint64 = 13,
    Bfloat16 = 16,
    Float8E4m3fn = 17,
    Float8E5m2 = 19,
}

/// A dense, row-major tensor.
#[repr(C)]
pub struct Tensor {
    /// `sizeof(truexec_tensor)`.
    pub struct_size: usize,
    /// The model's name for it.
    pub name: *const c_char,
    /// A `truexec_dtype`.
    pub dtype: i32,
    /// The number of its axes.
    pub rank: i32,
    /// The size of each axis.
    pub shape: *const i64,
    /// Its elements: on the GPU for `truexec_context_enqueue`, and otherwise on the host.
    pub data: *mut c_void,
    /// The size of `data`, which must be what the type and the shape take.
    pub bytes: usize,
}

/// A [`Tensor`] whose fields agree with each other.
pub struct Checked<'a> {
    name: &'a str,
    dtype: DType,
    shape: Vec<usize>,
    data: *mut c_void,
    bytes: usize,
}

impl<'a> Checked<'a> {
    /// The caller's array, which its parameter calls `name`.
    pub unsafe fn all(tensors: *const Tensor, count: usize, name: &str) -> Result<Vec<Self>> {
        // SAFETY: the header asks for valid pointers.
        unsafe { read_structs(tensors, count, name)?.into_iter().map(|tensor| Self::new(tensor)).collect() }
    }

    unsafe fn new(tensor: &'a Tensor) -> Result<Self> {
        let &Tensor { dtype, rank, data, bytes, .. } = tensor;
        // SAFETY: as above.
        let name = unsafe { text_from_c(tensor.name, "a tensor's name") }?;
        let refusal = |why: String| ErrorKind::BadInput.error(format!("`{name}` {why}"));
        let dtype = dtype_from_code(dtype.into())
            .with_context(|| refusal(format!("has the unknown type {dtype}")))?;
        let rank = rank.try_into().ok().with_context(|| refusal(format!("has the rank {rank}")))?;
        // SAFETY: as above.
        let shape = shape_from_c(name, unsafe { slice_from_c(tensor.shape, rank, "a tensor's shape") }?)?;
        ensure!(
            shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size)) == Some(bytes),
            refusal(format!("has {bytes} bytes, which is not {dtype} {shape:?}"))
        );
        Ok(Self { name, dtype, shape, data, bytes })
    }

    /// A copy, since a context keeps its inputs.
    pub unsafe fn on_host(self) -> Result<(&'a str, truexec_engine::Tensor)> {
        let Self { name, dtype, shape, data, bytes } = self;
        // SAFETY: as above.
        let bytes = unsafe { slice_from_c(data.cast::<u8>(), bytes, &format!("the data of `{name}`")) }?;
        Ok((name, truexec_engine::Tensor::from_bytes(dtype, shape, bytes.to_vec())?))
    }

    pub fn on_device(&self) -> DeviceTensor<'_> {
        DeviceTensor::new(self.name, self.dtype, &self.shape, self.data as u64)
    }
}
