//! Streams, and the events that order and time them.

use crate::driver::{DRIVER, Handle};
use crate::{Address, DeviceBuffer, Gpu, Graph};
use anyhow::Result;
use cudarc::driver::sys;
use std::ffi::c_void;

/// A queue of work on a GPU.
#[derive(Debug)]
pub struct Stream {
    pub(crate) gpu: Gpu,
    pub(crate) handle: Handle<sys::CUstream_st>,
    is_owned: bool,
}

impl Stream {
    /// A stream that does not wait for the default one.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the driver writes one handle.
        let handle =
            gpu.query("making a stream", |stream| unsafe { DRIVER.cuStreamCreate(stream, flags) })?;
        Ok(Self { gpu: gpu.clone(), handle: Handle(handle), is_owned: true })
    }

    /// Borrows a `CUstream` or `cudaStream_t`. Null is the default stream.
    ///
    /// # Safety
    /// It must be a stream of this GPU's primary context, and outlive the result.
    pub unsafe fn from_raw(gpu: &Gpu, stream: *mut c_void) -> Self {
        Self { gpu: gpu.clone(), handle: Handle(stream.cast()), is_owned: false }
    }

    /// The `CUstream`.
    pub fn as_raw(&self) -> *mut c_void {
        self.handle.0.cast()
    }

    /// Waits until everything enqueued is done.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.gpu.call("running on the GPU", || unsafe { DRIVER.cuStreamSynchronize(self.handle.0) })
    }

    /// Has `event` mark this place in the stream.
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        self.gpu.call("recording an event", || unsafe { DRIVER.cuEventRecord(event.handle.0, self.handle.0) })
    }

    /// Has later work wait for the place that `event` marks now.
    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        self.gpu
            .call("joining streams", || unsafe { DRIVER.cuStreamWaitEvent(self.handle.0, event.handle.0, 0) })
    }

    /// Enqueues a copy between any two kinds of memory.
    ///
    /// # Safety
    /// Both ranges must stay valid until the copy is done, and the host must leave them alone until then.
    pub unsafe fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller vouches for the ranges.
        self.gpu.call("copying", || unsafe { DRIVER.cuMemcpyAsync(to, from, bytes, self.handle.0) })
    }

    /// Copies `bytes` to `offset` in `buffer`, and waits.
    pub fn write(&self, buffer: &DeviceBuffer, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the range is checked, and both are borrowed until the copy is done.
        unsafe { self.copy(buffer.part(offset, bytes.len())?, bytes.as_ptr() as Address, bytes.len()) }?;
        self.synchronize()
    }

    /// Waits, and copies `length` bytes from `offset` in `buffer`.
    pub fn read(&self, buffer: &DeviceBuffer, offset: usize, length: usize) -> Result<Vec<u8>> {
        let from = buffer.part(offset, length)?;
        let mut bytes = vec![0; length];
        // SAFETY: as in `write`.
        unsafe { self.copy(bytes.as_mut_ptr() as Address, from, length) }?;
        self.synchronize().map(|()| bytes)
    }

    /// Enqueues the setting of `length` bytes from `offset` on.
    pub fn fill(&self, buffer: &DeviceBuffer, offset: usize, length: usize, byte: u8) -> Result<()> {
        let to = buffer.part(offset, length)?;
        // SAFETY: the range is checked, and freeing the buffer waits for the stream.
        self.gpu.call("filling memory", || unsafe { DRIVER.cuMemsetD8Async(to, byte, length, self.handle.0) })
    }

    /// Sends `graph` to the GPU and waits, which its first run would otherwise have to.
    pub fn upload(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the handles are alive, and nothing runs.
        let upload = || unsafe { DRIVER.cuGraphUpload(graph.handle.0, self.handle.0) };
        self.gpu.call("uploading a CUDA graph", upload)?;
        self.synchronize()
    }

    /// Enqueues one run of `graph`.
    ///
    /// # Safety
    /// Its kernels must stay loaded, and the memory that they touch valid, until this run is done.
    pub unsafe fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the handles are alive, and the caller vouches for the memory.
        self.gpu
            .call("launching a CUDA graph", || unsafe { DRIVER.cuGraphLaunch(graph.handle.0, self.handle.0) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: the handle is ours; the driver lets its work finish first.
            self.gpu.release(|| unsafe { DRIVER.cuStreamDestroy_v2(self.handle.0) });
        }
    }
}

/// A place in a stream, with the time at which the GPU passed it.
#[derive(Debug)]
pub struct Event {
    gpu: Gpu,
    handle: Handle<sys::CUevent_st>,
}

impl Event {
    /// An event that marks nothing yet, so that waiting for it returns at once.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        // SAFETY: the driver writes one handle.
        let handle = gpu.query("making an event", |event| unsafe { DRIVER.cuEventCreate(event, 0) })?;
        Ok(Self { gpu: gpu.clone(), handle: Handle(handle) })
    }

    /// Waits until the GPU has passed it.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        self.gpu.call("running on the GPU", || unsafe { DRIVER.cuEventSynchronize(self.handle.0) })
    }

    /// The milliseconds from `start` to this event. The GPU must have passed both.
    pub fn since(&self, start: &Self) -> Result<f64> {
        // SAFETY: both events are alive, and the driver writes one number.
        let milliseconds = self.gpu.query("timing", |milliseconds| unsafe {
            DRIVER.cuEventElapsedTime_v2(milliseconds, start.handle.0, self.handle.0)
        })?;
        Ok(milliseconds.into())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        self.gpu.release(|| unsafe { DRIVER.cuEventDestroy_v2(self.handle.0) });
    }
}
