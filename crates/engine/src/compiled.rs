//! One graph of concrete shapes, planned and built on a device.

use crate::backend::{Backend, Cpu, Executable, Job};
use crate::{BuildOptions, Device, KernelCheck, Progress, Request};
use anyhow::{Result, ensure};
use bytes::Bytes;
use std::sync::Arc;
use truexec_ir::Graph;
use truexec_plan::{Buffer, Place, Plan, Port};
use truexec_tensor::Tensor;

/// A graph that is ready to run. The back ends' test suite makes these of graphs that have no ONNX model.
pub struct Compiled {
    /// What runs.
    pub plan: Arc<Plan>,
    pub(crate) executable: Arc<dyn Executable>,
    /// For each input that indexes a table, the table's size.
    pub(crate) index_limits: Vec<Option<i128>>,
}

/// What earlier builds of the same engine left.
#[derive(Default)]
pub struct History {
    /// What the executable for these shapes saved.
    pub saved: Option<Bytes>,
    /// Whether the weights are on the device already, for other shapes.
    pub shares_weights: bool,
    /// Whether a request waits for the build.
    pub is_urgent: bool,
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
        let History { saved, shares_weights, is_urgent } = history;
        (device.progress)(Progress::new("Planning", 0, 0));
        let plan = Arc::new(truexec_plan::compile(graph, &options.for_planner(graph))?);
        check_memory(&plan, device, options.memory_limit, shares_weights)?;
        let job = Job {
            plan: plan.clone(),
            architecture: options.architecture,
            saved,
            is_urgent,
            progress: &*device.progress,
        };
        Ok(Self { executable: device.backend.build(job)?, plan, index_limits: graph.index_limits() })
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

pub fn weight_bytes(plan: &Plan) -> u64 {
    plan.weights().into_iter().map(|id| plan[id].bytes() as u64).sum()
}

/// The memory that one context takes.
pub fn context_bytes(plan: &Plan) -> u64 {
    (plan.arena_bytes + plan.inputs.iter().chain(&plan.outputs).map(Port::bytes).sum::<usize>()) as u64
}

const REMEDY: &str = "use a smaller batch, smaller shapes or a narrower precision";

fn needs(plan: &Plan) -> String {
    let (weights, working) = (weight_bytes(plan), context_bytes(plan));
    format!(
        "the engine needs {} bytes: {weights} for weights and {working} for one inference",
        weights + working
    )
}

pub fn check_limit(plan: &Plan, limit: u64) -> Result<()> {
    let fits = weight_bytes(plan) + context_bytes(plan) <= limit;
    ensure!(fits, "{}, and the limit is {limit}; raise it, or {REMEDY}", needs(plan));
    Ok(())
}

/// Refuses a plan that cannot fit, before any of its memory is taken.
fn check_memory(plan: &Plan, device: &Device, limit: Option<u64>, shares_weights: bool) -> Result<()> {
    limit.map_or(Ok(()), |limit| check_limit(plan, limit))?;
    if let Some(free) = device.backend.free_bytes() {
        let wanted = context_bytes(plan) + if shares_weights { 0 } else { weight_bytes(plan) };
        ensure!(wanted <= free, "{}, and {device} has {free} free; {REMEDY}", needs(plan));
    }
    let largest =
        plan.buffers.iter().filter(|buffer| matches!(buffer.place, Place::Prepared)).map(Buffer::bytes).max();
    if let Some((largest, free)) = largest.zip(Cpu::default().free_bytes()) {
        ensure!(
            largest as u64 <= free,
            "a constant of the model takes {largest} bytes, and the host has {free} free"
        );
    }
    Ok(())
}
