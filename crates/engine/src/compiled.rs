//! One graph of concrete shapes, planned and built on a device.

use crate::backend::{Backend, Cpu, Effort, Executable, Job};
use crate::{BuildOptions, Device, KernelCheck, Request};
use anyhow::{Result, ensure};
use bytes::Bytes;
use std::sync::{Arc, Mutex, PoisonError};
use truexec_error::{Error, ErrorKind, OrKind};
use truexec_ir::Graph;
use truexec_plan::{Buffer, Place, Plan, Port};
use truexec_tensor::Tensor;

/// A graph that is ready to run. The back ends' test suite makes these of graphs that have no ONNX model.
#[derive(Clone)]
pub struct Compiled {
    /// What runs.
    pub plan: Arc<Plan>,
    pub(crate) executable: Arc<dyn Executable>,
}

/// What earlier builds of the same engine left.
#[derive(Default)]
pub struct History<'a> {
    /// What the executable for these shapes saved.
    pub saved: Option<Bytes>,
    /// Whether the weights are on the device already, for other shapes.
    pub shares_weights: bool,
    pub effort: Effort,
    /// See [`Job::samples`].
    pub samples: Option<&'a (dyn Fn() -> Vec<Plan> + Sync)>,
    /// See [`Job::turn`].
    pub turn: Option<&'a Mutex<()>>,
}

impl Compiled {
    /// Plans `graph` and builds it.
    pub fn new(graph: &Graph, device: &Device, options: &BuildOptions) -> Result<Self> {
        Self::with_history(graph, device, options, History::default())
    }

    pub(crate) fn with_history(
        graph: &Graph,
        device: &Device,
        options: &BuildOptions,
        history: History,
    ) -> Result<Self> {
        let History { saved, shares_weights, effort, samples, turn } = history;
        device.announce("Planning");
        let plan = Arc::new(plan(graph, options, device.backend.architecture())?);
        check_memory(&plan, device, options.memory_limit, shares_weights)?;
        let job = Job {
            plan: plan.clone(),
            architecture: options.architecture,
            saved: saved.as_deref(),
            examples: &options.inputs.iter().cloned().collect(),
            effort,
            samples: samples.unwrap_or(&Vec::new),
            turn: turn.map(|turn| turn.lock().unwrap_or_else(PoisonError::into_inner)),
            progress: &*device.progress,
        };
        Ok(Self { executable: device.backend.build(job)?, plan })
    }

    /// One inference in a context of its own, on inputs in the plan's order.
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut session = self.executable.clone().session()?;
        session.set_inputs(inputs)?;
        session.submit(Request::default())?;
        session.collect()?;
        session.outputs()
    }

    /// See [`crate::Context::check_kernels`].
    pub fn check_kernels(&self, inputs: &[Tensor]) -> Result<Vec<KernelCheck>> {
        crate::check::check_kernels(self, inputs)
    }
}

/// `gpu` is the compute capability of the device, if that is a GPU.
pub fn plan(graph: &Graph, options: &BuildOptions, gpu: Option<u32>) -> Result<Plan> {
    let mut options = options.for_planner(graph);
    options.architecture = options.architecture.or(gpu);
    truexec_plan::compile(graph, &options).or_kind(ErrorKind::UnsupportedModel)
}

fn weight_bytes(plan: &Plan) -> u64 {
    plan.weights().into_iter().map(|id| plan[id].bytes() as u64).sum()
}

/// The memory that one context takes.
fn context_bytes(plan: &Plan) -> u64 {
    let ports = plan.inputs.iter().chain(&plan.outputs).chain(&plan.states);
    (plan.arena_bytes + ports.map(Port::bytes).sum::<usize>()) as u64
}

const REMEDY: &str = "use a smaller batch, smaller shapes or a narrower precision";

/// The device memory that an engine takes with one context.
#[derive(Clone, Copy)]
pub struct Footprint {
    pub weight_bytes: u64,
    pub context_bytes: u64,
}

impl Footprint {
    pub fn of(plan: &Plan) -> Self {
        Self { weight_bytes: weight_bytes(plan), context_bytes: context_bytes(plan) }
    }

    fn total(self) -> u64 {
        self.weight_bytes.saturating_add(self.context_bytes)
    }

    pub fn check_limit(self, limit: u64) -> Result<()> {
        ensure!(self.total() <= limit, self.exceeds(format!("the limit is {limit}; raise it, or {REMEDY}")));
        Ok(())
    }

    fn exceeds(self, bound: String) -> Error {
        let (total, Self { weight_bytes, context_bytes }) = (self.total(), self);
        ErrorKind::OutOfMemory.error(format!(
            "the engine needs {total} bytes: {weight_bytes} for weights and {context_bytes} for one inference, and {bound}"
        ))
    }
}

/// Refuses a plan that cannot fit, before any of its memory is taken.
fn check_memory(plan: &Plan, device: &Device, limit: Option<u64>, shares_weights: bool) -> Result<()> {
    let footprint = Footprint::of(plan);
    limit.map_or(Ok(()), |limit| footprint.check_limit(limit))?;
    if let Some(free) = device.backend.free_bytes() {
        let wanted = if shares_weights { footprint.context_bytes } else { footprint.total() };
        ensure!(wanted <= free, footprint.exceeds(format!("{device} has {free} free; {REMEDY}")));
    }
    let largest =
        plan.buffers.iter().filter(|buffer| matches!(buffer.place, Place::Prepared)).map(Buffer::bytes).max();
    if let Some((largest, free)) = largest.zip(Cpu::default().free_bytes()) {
        ensure!(
            largest as u64 <= free,
            ErrorKind::OutOfMemory.error(format!(
                "a constant of the model takes {largest} bytes, and the host has {free} free"
            ))
        );
    }
    Ok(())
}
