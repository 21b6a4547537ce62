//! Borrows the memory of another library's tensor through DLPack.
//!
//! The capsule is kept and never consumed, so its producer frees the tensor when the last borrower is gone.

use crate::OrRaise;
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use std::sync::Arc;
use truexec_engine::DeviceTensor;
use truexec_tensor::{DType, Tensor};

/// `DLTensor`, with which the `DLManagedTensor` in a capsule named `dltensor` starts.
#[repr(C)]
struct DlTensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    axes: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// A dense tensor that stays alive as long as this does.
#[pyclass(frozen, from_py_object)]
#[derive(Clone)]
pub struct Borrowed {
    name: String,
    dtype: DType,
    shape: Vec<usize>,
    address: usize,
    /// The ordinal of its GPU, or `None` on the host.
    gpu: Option<usize>,
    capsule: Arc<Py<PyCapsule>>,
}

#[pymethods]
impl Borrowed {
    #[new]
    fn new(name: String, capsule: Bound<PyCapsule>) -> PyResult<Self> {
        let pointer = capsule.pointer_checked(Some(c"dltensor"))?;
        // SAFETY: by the protocol, a capsule of this name holds such a tensor for as long as it lives.
        let tensor = unsafe { pointer.cast::<DlTensor>().as_ref() };
        let context = format!("cannot use the tensor `{name}`");
        Self::describe(name, tensor, capsule.clone().unbind()).context(context).or_raise()
    }
}

impl Borrowed {
    fn describe(name: String, tensor: &DlTensor, capsule: Py<PyCapsule>) -> Result<Self> {
        let per_axis = |numbers: *const i64| match tensor.axes {
            // SAFETY: the protocol gives a number for each axis, or a null pointer.
            axes if axes > 0 && !numbers.is_null() => unsafe {
                std::slice::from_raw_parts(numbers, axes as usize)
            },
            _ => &[],
        };
        let (sizes, strides) = (per_axis(tensor.shape), per_axis(tensor.strides));
        let dense = sizes
            .iter()
            .zip(strides)
            .try_rfold(1, |run, (&size, &stride)| (size == 1 || stride == run).then_some(run * size));
        ensure!(dense.is_some() || sizes.contains(&0), "it is not contiguous; call .contiguous() on it");
        let gpu = match tensor.device_type {
            // Ordinary and page-locked host memory.
            1 | 3 => None,
            // Device memory and managed memory.
            2 | 13 => Some(tensor.device_id as usize),
            other => bail!("it is on a device of DLPack's type {other}, which is neither the host nor CUDA"),
        };
        Ok(Self {
            name,
            dtype: element_type(tensor)?,
            shape: sizes.iter().map(|&size| size as usize).collect(),
            address: tensor.data.expose_provenance() + tensor.byte_offset as usize,
            gpu,
            capsule: Arc::new(capsule),
        })
    }

    pub fn on_host(&self) -> Result<(String, Tensor)> {
        // An engine may keep a small input whose values decide a shape, and the caller may change the original.
        const COPIED_BYTES: usize = 4096;
        ensure!(
            self.gpu.is_none(),
            "`{}` is on a GPU; give all inputs on the host, or all on the GPU",
            self.name
        );
        let length = self.shape.iter().product::<usize>() * self.dtype.size();
        let memory = HostMemory { address: self.address, length, _capsule: self.capsule.clone() };
        let bytes = match length {
            0 => Bytes::new(),
            1..=COPIED_BYTES => Bytes::copy_from_slice(memory.as_ref()),
            _ => Bytes::from_owner(memory),
        };
        Ok((self.name.clone(), Tensor::from_bytes(self.dtype, &self.shape[..], bytes)?))
    }

    /// Its description for an engine on the GPU `wanted`.
    pub fn on_gpu(&self, wanted: Option<usize>) -> Result<DeviceTensor<'_>> {
        let [found, wanted] = [self.gpu, wanted];
        let place = |gpu: Option<usize>| gpu.map_or("the CPU".into(), |ordinal| format!("cuda:{ordinal}"));
        ensure!(
            found == wanted,
            "`{}` is on {}, and the engine on {}; move it",
            self.name,
            place(found),
            place(wanted)
        );
        ensure!(wanted.is_some(), "only an engine on a GPU can be bound to tensors; use run()");
        Ok(DeviceTensor::new(&self.name, self.dtype, &self.shape, self.address as u64))
    }
}

fn element_type(tensor: &DlTensor) -> Result<DType> {
    use DType::*;
    let of_width =
        |types: &[DType]| types.iter().copied().find(|dtype| 8 * dtype.size() == usize::from(tensor.bits));
    let dtype = match tensor.type_code {
        0 => of_width(&[I8, I16, I32, I64]),
        1 => of_width(&[U8, U16, U32, U64]),
        2 => of_width(&[F16, F32, F64]),
        4 => of_width(&[Bf16]),
        6 => of_width(&[Bool]),
        10 => of_width(&[F8E4M3]),
        12 => of_width(&[F8E5M2]),
        _ => None,
    };
    dtype.filter(|_| tensor.lanes == 1).context("its element type is not supported")
}

struct HostMemory {
    address: usize,
    length: usize,
    _capsule: Arc<Py<PyCapsule>>,
}

impl AsRef<[u8]> for HostMemory {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the capsule keeps these bytes alive, and they are not empty. As with any library that
        // borrows arrays, the caller must not write to one while a call reads it.
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.address), self.length) }
    }
}
