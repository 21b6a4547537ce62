//! The host's processor as a back end. A request runs to its end when it is submitted.

use super::{Arena, ArenaSize, Backend, Executable, Job, Session, State};
use crate::{Progress, Request, Timing};
use anyhow::{Context as _, Result, ensure};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};
use truexec_error::ErrorKind;
use truexec_plan::{BufferId, Plan};
use truexec_summary::{DeviceKind, DeviceSummary, Precision, Roofline};
use truexec_tensor::Tensor;

#[derive(Default)]
pub struct Cpu(truexec_cpu::Shared);

struct CpuExecutable {
    plan: Arc<Plan>,
    kernels: Arc<truexec_cpu::Executable>,
}

struct CpuState {
    memory: Arc<truexec_cpu::State>,
    count: usize,
}

struct CpuArena(Arc<truexec_cpu::Arena>);

impl Arena for CpuArena {}

struct CpuSession {
    output_shapes: Vec<Vec<usize>>,
    context: truexec_cpu::Context,
    kernels: usize,
    finished: VecDeque<Result<Duration>>,
}

/// The value of the first `key: value` line of one of Linux's status files.
fn system_fact(file: &str, key: &str) -> Option<String> {
    let text = std::fs::read_to_string(file).ok()?;
    let mut facts = text.lines().filter_map(|line| line.split_once(':'));
    facts.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim().into())
}

fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

impl Backend for Cpu {
    fn summary(&self) -> DeviceSummary {
        let model = system_fact("/proc/cpuinfo", "model name").unwrap_or(std::env::consts::ARCH.into());
        DeviceSummary::new(DeviceKind::Cpu, format!("{model}, {} threads", rayon::current_num_threads()))
    }

    fn roofline(&self, _: &[Precision]) -> Result<Option<Roofline>> {
        Ok(None)
    }

    fn free_bytes(&self) -> Option<u64> {
        crate::host_memory::free_bytes()
    }

    unsafe fn arena(&self, size: ArenaSize, address: Option<u64>) -> Result<Arc<dyn Arena>> {
        let refusal =
            "device memory needs an engine on a GPU, and this one runs on the CPU; let it take its own";
        ensure!(address.is_none(), ErrorKind::BadInput.error(refusal));
        Ok(Arc::new(CpuArena(Arc::new(truexec_cpu::Arena::new(size.bytes)?))))
    }

    fn build(&self, job: Job) -> Result<Arc<dyn Executable>> {
        (job.progress)(Progress::new("Preparing weights", 0, 0));
        let kernels = Arc::new(truexec_cpu::Executable::new(job.plan.clone(), &self.0)?);
        Ok(Arc::new(CpuExecutable { plan: job.plan, kernels }))
    }
}

impl Executable for CpuExecutable {
    fn tactic(&self, kernel: usize) -> String {
        let has_gemm = self.plan.kernels[kernel].work.problem().precision().is_some();
        if has_gemm { "packed GEMM" } else { "blocked loops" }.into()
    }

    fn state(&self) -> Result<Arc<dyn State>> {
        let memory = Arc::new(truexec_cpu::State::new(&self.plan)?);
        Ok(Arc::new(CpuState { memory, count: self.plan.states.len() }))
    }

    fn session_in(
        self: Arc<Self>,
        state: Arc<dyn State>,
        arena: Option<Arc<dyn Arena>>,
    ) -> Result<Box<dyn Session>> {
        let arena = match arena {
            Some(shared) => shared.of_device::<CpuArena>()?.0.clone(),
            None => Arc::new(truexec_cpu::Arena::new(self.plan.arena_bytes)?),
        };
        let state = state.of_device::<CpuState>()?.memory.clone();
        let (context, kernels) =
            (truexec_cpu::Context::on(self.kernels.clone(), state, arena)?, self.plan.kernels.len());
        Ok(Box::new(CpuSession { output_shapes: Vec::new(), context, kernels, finished: VecDeque::new() }))
    }
}

impl State for CpuState {
    fn clear(&self) -> Result<()> {
        (0..self.count).for_each(|position| self.memory.with_bytes(position, |bytes| bytes.fill(0)));
        Ok(())
    }

    fn read(&self, position: usize) -> Result<Vec<u8>> {
        Ok(self.memory.with_bytes(position, |bytes| bytes.to_vec()))
    }

    fn write(&self, position: usize, bytes: &[u8]) -> Result<()> {
        self.memory.with_bytes(position, |own| own.copy_from_slice(bytes));
        Ok(())
    }
}

impl Session for CpuSession {
    fn set_live_shapes(&mut self, _: &[Vec<usize>], outputs: &[Vec<usize>]) {
        self.output_shapes = outputs.into();
    }

    fn set_inputs(&mut self, inputs: &[Tensor]) -> Result<()> {
        self.context.set_inputs(inputs)
    }

    fn submit(&mut self, _: Request) -> Result<()> {
        let started = Instant::now();
        self.finished.push_back(self.context.run(0..self.kernels).map(|_| started.elapsed()));
        Ok(())
    }

    fn collect(&mut self) -> Result<Timing> {
        let elapsed = self.finished.pop_front().context("no request is in flight")??;
        let mut timing = Timing::default();
        timing.compute_ms = milliseconds(elapsed);
        Ok(timing)
    }

    fn outputs(&mut self) -> Result<Vec<Tensor>> {
        self.context.live_outputs(&self.output_shapes)
    }

    fn profile(&mut self) -> Result<Vec<f64>> {
        Ok(self.context.run(0..self.kernels)?.into_iter().map(milliseconds).collect())
    }

    fn run_kernel(&mut self, kernel: usize) -> Result<()> {
        self.context.run(kernel..kernel + 1).map(drop)
    }

    fn zero_buffer(&mut self, id: BufferId) -> Result<()> {
        self.context.with_buffer(id, |bytes| bytes.fill(0))
    }

    fn read_buffer(&mut self, id: BufferId) -> Result<Vec<u8>> {
        self.context.with_buffer(id, |bytes| bytes.to_vec())
    }
}
