//! An NVIDIA GPU as a back end.

use super::{Arena, ArenaSize, Backend, Executable, Job};
use anyhow::Result;
use std::path::Path;
use std::sync::Arc;
use truexec_cuda::{DeviceBuffer, Gpu};
use truexec_summary::{DeviceKind, DeviceSummary, Precision, Roofline};

pub struct Cuda(Arc<truexec_gpu::Device>);

impl Cuda {
    pub fn open(ordinal: usize, cache: Option<&Path>) -> Result<Self> {
        truexec_gpu::Device::open(ordinal, cache).map(Self)
    }
}

impl Backend for Cuda {
    fn summary(&self) -> DeviceSummary {
        let gpu = self.0.gpu.properties();
        let mut summary = DeviceSummary::new(DeviceKind::Cuda, &gpu.name);
        summary.index = Some(gpu.ordinal);
        summary.architecture = Some(gpu.architecture.to_string());
        summary.driver = Some(gpu.driver.to_string());
        summary
    }

    fn gpu(&self) -> Option<&Gpu> {
        Some(&self.0.gpu)
    }

    fn architecture(&self) -> Option<u32> {
        Some(self.0.gpu.properties().architecture.0)
    }

    fn roofline(&self, precisions: &[Precision]) -> Result<Option<Roofline>> {
        let mut roofline = Roofline::default();
        roofline.bytes_per_second = truexec_gpu::bandwidth(&self.0)?;
        for &precision in precisions {
            roofline.flops_per_second.insert(precision, truexec_gpu::gemm_rate(&self.0, precision)?);
        }
        Ok(Some(roofline))
    }

    fn free_bytes(&self) -> Option<u64> {
        self.0.gpu.free_bytes().ok().map(|bytes| bytes as u64)
    }

    unsafe fn arena(&self, size: ArenaSize, address: Option<u64>) -> Result<Arc<dyn Arena>> {
        let gpu = &self.0.gpu;
        // SAFETY: the caller gives the same promise.
        let callers = address.map(|address| unsafe { DeviceBuffer::from_raw(gpu, address, size.bytes) });
        let memory = callers.map_or_else(|| DeviceBuffer::new(gpu, size.bytes), Ok)?;
        Ok(Arc::new(truexec_gpu::Arena::new(gpu, size, Some(memory))?))
    }

    fn build(&self, job: Job) -> Result<Arc<dyn Executable>> {
        Ok(Arc::new(truexec_gpu::Executable::build(&self.0, job)?))
    }
}
