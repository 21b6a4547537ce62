//! The runtime's tensors, and GPU memory for a runtime that has no CUDA of its own.

use crate::api::*;
use anyhow::{Context, Result};
use std::collections::{BTreeMap, HashMap};
use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::{Mutex, PoisonError};
use truexec_cuda::{Address, DeviceBuffer, Gpu, Stream};
use truexec_serve::{Buffer, catching_panics, shape_from_c, slice_from_c};

/// A tensor that the runtime owns.
pub struct Value {
    /// ONNX's number for its type.
    pub type_code: i64,
    pub shape: Vec<usize>,
    pub buffer: Buffer,
}

impl Value {
    pub unsafe fn new(value: *const OrtValue) -> Result<Self> {
        let (mut shape, mut rank) = (null(), 0);
        // SAFETY: the caller vouches for the value, which holds its shape.
        unsafe {
            let code =
                query(|code| GetTensorElementTypeAndShapeDataReference(value, code, &mut shape, &mut rank))?;
            let shape = shape_from_c("a tensor", slice_from_c(shape, rank, "a shape")?)?;
            Ok(Self { type_code: code.into(), shape, buffer: buffer_of(value)? })
        }
    }
}

pub unsafe fn buffer_of(value: *const OrtValue) -> Result<Buffer> {
    // SAFETY: the caller vouches for the value.
    unsafe {
        Ok(Buffer {
            address: query(|data| GetTensorData(value, data))? as Address,
            bytes: query(|bytes| GetTensorSizeInBytes(value, bytes))?,
            gpu: gpu_of(Value_GetMemoryDevice(value)),
        })
    }
}

/// The CUDA ordinal, if this is the memory of one of NVIDIA's GPUs.
unsafe fn gpu_of(device: *const OrtMemoryDevice) -> Option<usize> {
    // SAFETY: the caller vouches for the device.
    unsafe {
        let is_cuda = MemoryDevice_GetDeviceType(device) == DEVICE_GPU
            && MemoryDevice_GetVendorId(device) == VENDOR_NVIDIA;
        (is_cuda && MemoryDevice_GetMemoryType(device) == MEMORY_DEFAULT)
            .then(|| MemoryDevice_GetDeviceId(device) as usize)
    }
}

/// A GPU is opened at its first use, since its context takes memory, and then stays open.
fn gpu(ordinal: usize) -> Result<Gpu> {
    static OPEN: Mutex<BTreeMap<usize, Gpu>> = Mutex::new(BTreeMap::new());
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    let gpu = open.get(&ordinal).cloned().map_or_else(|| Gpu::open(ordinal), Ok)?;
    Ok(open.entry(ordinal).or_insert(gpu).clone())
}

/// Keeps what is freed for the next run, since the driver's own allocator waits for the GPU.
#[repr(C)]
pub struct Allocator {
    base: OrtAllocator,
    ordinal: usize,
    info: *const OrtMemoryInfo,
    buffers: Mutex<Buffers>,
}

#[derive(Default)]
struct Buffers {
    lent: HashMap<Address, DeviceBuffer>,
    /// By size.
    spare: HashMap<usize, Vec<DeviceBuffer>>,
}

impl Allocator {
    pub fn new(ordinal: usize, info: *const OrtMemoryInfo) -> Self {
        let base = OrtAllocator { version: VERSION, alloc, free, info: get_info, rest: [0; _] };
        Self { base, ordinal, info, buffers: Mutex::default() }
    }

    fn lend(&self, bytes: usize) -> Result<Address> {
        let (bytes, mut buffers) =
            (size_class(bytes)?, self.buffers.lock().unwrap_or_else(PoisonError::into_inner));
        let new = || DeviceBuffer::new(&gpu(self.ordinal)?, bytes);
        let buffer = buffers.spare.get_mut(&bytes).and_then(Vec::pop).map_or_else(new, Ok).or_else(|_| {
            buffers.spare.clear();
            new()
        })?;
        Ok(buffers.lent.entry(buffer.address()).or_insert(buffer).address())
    }

    fn take_back(&self, address: Address) {
        let mut buffers = self.buffers.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(buffer) = buffers.lent.remove(&address) {
            buffers.spare.entry(buffer.bytes()).or_default().push(buffer);
        }
    }
}

/// Powers of two, so that shapes which differ a little share buffers, and the spare ones stay few.
fn size_class(bytes: usize) -> Result<usize> {
    bytes.checked_next_power_of_two().context("the tensor is too large")
}

unsafe extern "C" fn alloc(this: *mut OrtAllocator, bytes: usize) -> *mut c_void {
    // SAFETY: `this` is an allocator. Null is the only way to say that it failed.
    catching_panics(|| unsafe { &*this.cast::<Allocator>() }.lend(bytes))
        .map_or(null_mut(), |address| address as _)
}

unsafe extern "C" fn free(this: *mut OrtAllocator, address: *mut c_void) {
    // SAFETY: `this` is an allocator.
    unsafe { &*this.cast::<Allocator>() }.take_back(address as Address)
}

unsafe extern "C" fn get_info(this: *const OrtAllocator) -> *const OrtMemoryInfo {
    // SAFETY: `this` is an allocator.
    unsafe { &*this.cast::<Allocator>() }.info
}

/// Copies to, from and between GPUs, as `cudaMemcpy` does: on the default stream, and to the end.
pub fn data_transfer() -> OrtDataTransferImpl {
    OrtDataTransferImpl { version: VERSION, release: release_transfer, can_copy, copy_tensors }
}

unsafe extern "C" fn release_transfer(this: *mut OrtDataTransferImpl) {
    // SAFETY: the factory boxed it.
    unsafe { release(this) }
}

unsafe extern "C" fn can_copy(
    _: *const OrtDataTransferImpl,
    from: *const OrtMemoryDevice,
    to: *const OrtMemoryDevice,
) -> bool {
    // SAFETY: the runtime gives two devices.
    unsafe {
        let is_reachable =
            |device| gpu_of(device).is_some() || MemoryDevice_GetDeviceType(device) == DEVICE_CPU;
        gpu_of(from).or(gpu_of(to)).is_some() && is_reachable(from) && is_reachable(to)
    }
}

unsafe extern "C" fn copy_tensors(
    _: *mut OrtDataTransferImpl,
    sources: *const *const OrtValue,
    targets: *const *mut OrtValue,
    _streams: *mut c_void,
    count: usize,
) -> Status {
    // SAFETY: the runtime gives that many pairs of tensors of equal size, and each copy is waited for.
    report(|| unsafe {
        for (&from, &to) in slice_from_c(sources, count, "the sources")?.iter().zip(slice_from_c(
            targets,
            count,
            "the targets",
        )?) {
            let (from, to) = (buffer_of(from)?, buffer_of(to)?);
            let stream = Stream::from_raw(
                &gpu(to.gpu.or(from.gpu).context("neither tensor is on a GPU")?)?,
                null_mut(),
            );
            stream.copy(to.address, from.address, from.bytes)?;
            stream.synchronize()?;
        }
        Ok(())
    })
}
