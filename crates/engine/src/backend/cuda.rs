//! An NVIDIA GPU as a back end.

use super::{Backend, Executable, Job, Session};
use crate::{Progress, Request, Timing};
use anyhow::Result;
use std::path::Path;
use std::sync::Arc;
use truexec_gpu::{Context, Copies};
use truexec_plan::BufferId;
use truexec_summary::{DeviceKind, DeviceSummary, Precision, Roofline, Transfers};
use truexec_tensor::Tensor;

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

    fn build(&self, job: Job) -> Result<Arc<dyn Executable>> {
        let job = truexec_gpu::Job {
            plan: job.plan,
            architecture: job.architecture,
            saved: job.saved.as_deref(),
            is_urgent: job.is_urgent,
            progress: &|stage, done, total| (job.progress)(Progress::new(stage, done, total)),
        };
        Ok(Arc::new(truexec_gpu::Executable::build(&self.0, job)?))
    }
}

impl Executable for truexec_gpu::Executable {
    fn tactic(&self, kernel: usize) -> String {
        self.tactic(kernel)
    }

    fn executed_precision(&self, kernel: usize) -> Option<Precision> {
        self.executed_precision(kernel)
    }

    fn notes(&self) -> Vec<String> {
        self.notes().to_vec()
    }

    fn save(&self) -> Result<Vec<u8>> {
        Ok(self.save())
    }

    fn session(self: Arc<Self>) -> Result<Box<dyn Session>> {
        Ok(Box::new(Context::new(self)?))
    }
}

impl Session for Context {
    fn set_inputs(&mut self, inputs: &[Tensor]) -> Result<()> {
        self.set_inputs(inputs)
    }

    fn submit(&mut self, request: Request) -> Result<()> {
        let copies = match request.transfers {
            Transfers::None => Copies::None,
            Transfers::Pageable => Copies::Pageable,
            _ => Copies::Pinned,
        };
        self.submit(truexec_gpu::Request {
            copies,
            as_graph: request.cuda_graph,
            cold_cache: request.cold_cache,
        })
    }

    fn collect(&mut self) -> Result<Timing> {
        let truexec_gpu::Timing { enqueue, copy_in, compute, copy_out } = self.collect()?;
        Ok(Timing { enqueue_ms: enqueue, copy_in_ms: copy_in, compute_ms: compute, copy_out_ms: copy_out })
    }

    fn outputs(&mut self) -> Result<Vec<Tensor>> {
        Context::outputs(self)
    }

    fn profile(&mut self) -> Result<Vec<f64>> {
        self.profile()
    }

    fn run_kernel(&mut self, kernel: usize) -> Result<()> {
        self.run_kernel(kernel)
    }

    fn read_buffer(&mut self, id: BufferId) -> Result<Vec<u8>> {
        Context::read_buffer(self, id)
    }

    unsafe fn enqueue(&mut self, stream: usize, inputs: &[u64], outputs: &[u64]) -> Result<()> {
        // SAFETY: the caller gives the same promise.
        unsafe { self.enqueue(stream, &[inputs, outputs].concat()) }
    }

    fn synchronize(&mut self) -> Result<()> {
        self.synchronize()
    }
}
