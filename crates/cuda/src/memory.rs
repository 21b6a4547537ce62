//! Device memory, and host memory that the GPU can reach without the host's help.

use crate::Gpu;
use crate::driver::{DRIVER, Handle};
use anyhow::{Result, ensure};
use cudarc::driver::sys;

/// An address in a GPU's memory.
pub type Address = u64;

/// Memory on a GPU, aligned to 256 bytes. Dropping it waits for the GPU's work.
#[derive(Debug)]
pub struct DeviceBuffer {
    gpu: Gpu,
    address: Address,
    bytes: usize,
    is_owned: bool,
}

impl DeviceBuffer {
    /// Takes `bytes` of memory, with whatever they held.
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        let doing = format!("taking {} MiB of the GPU's memory", bytes.div_ceil(1 << 20));
        // SAFETY: the driver writes one address.
        let address = gpu.query(&doing, |address| unsafe { DRIVER.cuMemAlloc_v2(address, bytes.max(1)) })?;
        Ok(Self { gpu: gpu.clone(), address, bytes, is_owned: true })
    }

    /// Memory that someone else owns, and that dropping this leaves alone.
    ///
    /// # Safety
    /// It must be `bytes` of this GPU's, aligned to 256, and stay allocated for as long as this lives.
    pub unsafe fn from_raw(gpu: &Gpu, address: Address, bytes: usize) -> Self {
        Self { gpu: gpu.clone(), address, bytes, is_owned: false }
    }

    /// The address of the first byte.
    pub fn address(&self) -> Address {
        self.address
    }

    /// The size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn part(&self, offset: usize, bytes: usize) -> Result<Address> {
        let fits = offset.checked_add(bytes).is_some_and(|end| end <= self.bytes);
        ensure!(fits, "{bytes} bytes at {offset} lie outside a buffer of {}", self.bytes);
        Ok(self.address + offset as Address)
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: the address came from `cuMemAlloc`, and is freed once.
            self.gpu.release(|| unsafe { DRIVER.cuMemFree_v2(self.address) });
        }
    }
}

/// Page-locked host memory: copies to and from it overlap with kernels, and kernels can write to it.
#[derive(Debug)]
pub struct PinnedBuffer {
    gpu: Gpu,
    start: Handle<u8>,
    bytes: usize,
}

impl PinnedBuffer {
    /// Takes `bytes` of zeros.
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        let doing = format!("pinning {} MiB of the host's memory", bytes.div_ceil(1 << 20));
        // SAFETY: the driver writes one pointer.
        let start = gpu.query(&doing, |start| unsafe {
            DRIVER.cuMemHostAlloc(start, bytes.max(1), sys::CU_MEMHOSTALLOC_DEVICEMAP)
        })?;
        // SAFETY: the allocation has at least this size.
        unsafe { start.cast::<u8>().write_bytes(0, bytes) };
        Ok(Self { gpu: gpu.clone(), start: Handle(start.cast()), bytes })
    }

    /// The address by which the GPU knows it, which under unified addressing is the host's.
    pub fn address(&self) -> Address {
        self.start.0 as Address
    }

    /// The contents.
    pub fn as_slice(&self) -> &[u8] {
        // SAFETY: the bytes are initialized, and whoever enqueues a write to them promises not to read meanwhile.
        unsafe { std::slice::from_raw_parts(self.start.0, self.bytes) }
    }

    /// The contents, to be changed.
    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: as in `as_slice`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.0, self.bytes) }
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `cuMemHostAlloc`, and is freed once.
        self.gpu.release(|| unsafe { DRIVER.cuMemFreeHost(self.start.0.cast()) });
    }
}
