//! A context's memory for one specialization, and the course of a run whose sizes the data decides.
//!
//! Most such runs are one launch, whose counts say how much of each output is live. The host steps in where a size
//! outgrows its capacity, where an assumption breaks, and at a tail. What it compiles for that is kept.

use crate::backend::Session;
use crate::engine::{CACHED_SHAPES, Shared};
use crate::padding::resized;
use crate::specialization::Specialization;
use crate::{Request, Timing};
use anyhow::{Context as _, Result};
use itertools::izip;
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Instant;
use truexec_error::{ErrorKind, OrKind};
use truexec_import::{BrokenAssumption, Resolved};
use truexec_plan::{Buffer, BufferId, Place};
use truexec_summary::PlanSummary;
use truexec_tensor::{DType, Tensor};

pub struct Slot {
    pub specialization: Arc<Specialization>,
    pub session: Box<dyn Session>,
    /// The present inputs as they were given, without the extents and the seed.
    inputs: Vec<Tensor>,
    /// What their shapes decide.
    pub resolved: Resolved,
    /// The outputs of the last run, if the host saw it through.
    settled: Option<Vec<Tensor>>,
    /// Where runs have gone on, the latest first: in the same model without assumptions, or in what resumes the tail.
    followers: Vec<Slot>,
    /// If the last run resumed the tail: the kernels of all segments.
    resumed: Option<PlanSummary>,
}

impl Slot {
    pub fn new(specialization: Arc<Specialization>) -> Result<Self> {
        Ok(Self {
            session: specialization.compiled.executable.clone().session()?,
            resolved: Resolved::default(),
            specialization,
            inputs: Vec::new(),
            settled: None,
            followers: Vec::new(),
            resumed: None,
        })
    }

    /// Takes the model's inputs, in order. They may be smaller than the plan's on its live axes.
    pub fn set_inputs(&mut self, inputs: Vec<Tensor>) -> Result<()> {
        let Specialization { live, compiled, .. } = &*self.specialization;
        if !live.symbols.is_empty() {
            let shapes = izip!(&compiled.plan.inputs, &inputs)
                .map(|(port, input)| (port.name.clone(), input.shape().into()));
            self.resolved = live.resolve(&shapes.collect::<BTreeMap<_, _>>())?;
        }
        self.inputs = inputs;
        self.session.set_inputs(&self.plan_inputs()?)
    }

    /// The plan's inputs for the present ones, with a new seed.
    pub fn plan_inputs(&self) -> Result<Vec<Tensor>> {
        let Specialization { live, compiled, .. } = &*self.specialization;
        let given =
            izip!(&self.inputs, &compiled.plan.inputs).map(|(input, port)| resized(input, &port.shape));
        given.chain(live.extra_inputs(&self.resolved).into_iter().map(Ok)).collect()
    }

    /// Starts a run. One that needs the host is finished at once, and returns its timing.
    pub fn submit(&mut self, engine: &Shared, request: Request) -> Result<Option<Timing>> {
        let Specialization { live, tail, .. } = &*self.specialization;
        self.settled = None;
        if tail.is_none() && !live.has_seed && !live.checks_counts() {
            return self.session.submit(request).map(|()| None);
        }
        if live.has_seed {
            self.session.set_inputs(&self.plan_inputs()?)?;
        }
        self.settle(engine, request).map(Some)
    }

    /// The model's outputs of the last run, at their live sizes.
    pub fn outputs(&mut self) -> Result<Vec<Tensor>> {
        self.settled.clone().map_or_else(|| self.live_outputs(), Ok)
    }

    /// The shapes of the model's outputs in the last inference on the caller's memory, which has ended.
    pub fn enqueued_shapes(&mut self) -> Result<Vec<Vec<usize>>> {
        let Specialization { live, compiled, .. } = &*self.specialization;
        let last = compiled.plan.outputs.len() - 1;
        let is_counts = |buffer: &Buffer| matches!(buffer.place, Place::Output(position) if position == last);
        let buffer = compiled.plan.buffers.iter().position(is_counts).filter(|_| live.has_counts);
        let bytes = buffer.map(|id| self.session.read_buffer(BufferId(id))).transpose()?;
        let counts =
            bytes.map(|bytes| Tensor::from_bytes(DType::I64, [bytes.len() / DType::I64.size()], bytes));
        live.output_shapes(&self.resolved, counts.transpose()?.as_ref())
    }

    /// What the last run executed.
    pub fn summary(&self) -> &PlanSummary {
        self.resumed.as_ref().unwrap_or(&self.specialization.summary)
    }

    /// [`Slot::summary`], with the FLOPs that the host did in the last run.
    pub fn executed(&mut self) -> Result<PlanSummary> {
        let (mut summary, specialization) =
            (self.specialization.summary.clone(), self.specialization.clone());
        if let Some((tail, kernel)) = specialization.tail.as_deref().zip(summary.kernels.last_mut()) {
            let on_host = if self.resumed.is_some() { specialization.host_node() } else { Some(tail) };
            let handed = self.live_outputs()?;
            kernel.flops = on_host.map_or(Ok(0), |nodes| nodes.flops(&handed, &truexec_cpu::evaluate))?;
            kernel.wider_because = (kernel.flops > 0)
                .then(|| "its shapes depend on the data, so it runs in the CPU segment".into());
        }
        match self.resumed.is_some() {
            true => Ok(joined(summary, &self.followers[0].executed()?)),
            false => Ok(summary),
        }
    }

    /// Runs once, and returns the milliseconds of each kernel of [`Slot::summary`].
    pub fn profile(&mut self, engine: &Shared) -> Result<Vec<f64>> {
        if self.specialization.live.checks_counts() {
            self.settle(engine, Request::default())?;
        }
        let mut times = self.session.profile()?;
        if self.specialization.tail.is_some() {
            let (started, handed) = (Instant::now(), self.live_outputs()?);
            let resumed_ms = self.finish_tail(engine, handed, Request::default())?;
            times.push((1e3 * started.elapsed().as_secs_f64() - resumed_ms).max(0.0));
        }
        if self.resumed.is_some() {
            times.extend(self.followers[0].profile(engine)?);
        }
        Ok(times)
    }

    /// Moves to the specialization that has the room which `broken` asks for.
    pub fn grow(&mut self, engine: &Shared, broken: &BrokenAssumption) -> Result<()> {
        let inputs = std::mem::take(&mut self.inputs);
        *self = Self::new(self.specialization.with_more_room(engine, broken)?)?;
        if inputs.is_empty() { Ok(()) } else { self.set_inputs(inputs) }
    }

    /// Runs to the end, again with more room for as long as that is needed.
    fn settle(&mut self, engine: &Shared, request: Request) -> Result<Timing> {
        self.session.submit(request)?;
        let (ran, started) = (self.session.collect(), Instant::now());
        let outputs = self.live_outputs();
        let broken = outputs.as_ref().err().and_then(|error| error.downcast_ref::<BrokenAssumption>());
        // A broken assumption can put an index out of range, and that can end a run before it has its counts.
        let is_void = broken.is_some() || ran.is_err() && self.specialization.live.checks_counts();
        let mut timing = match (broken, ran) {
            (Some(broken @ BrokenAssumption { needed: Some(_), .. }), _) => {
                self.grow(engine, broken)?;
                return self.settle(engine, request);
            }
            (_, ran) if is_void => {
                let exact = self.specialization.without_assumptions(engine, &self.inputs)?;
                self.follow(exact, engine, self.inputs.clone(), request)?;
                self.resumed = None;
                ran.unwrap_or_default()
            }
            (_, ran) if self.specialization.tail.is_none() => {
                self.settled = Some(outputs?);
                return ran;
            }
            (_, ran) => {
                let timing = ran?;
                self.finish_tail(engine, outputs?, request)?;
                timing
            }
        };
        timing.compute_ms += 1e3 * started.elapsed().as_secs_f64();
        Ok(timing)
    }

    /// Computes the model's outputs from those that the head `handed` over. Returns the milliseconds of a resumed plan.
    fn finish_tail(&mut self, engine: &Shared, handed: Vec<Tensor>, request: Request) -> Result<f64> {
        let specialization = self.specialization.clone();
        let tail = specialization.tail.as_ref().context("there is no tail")?;
        let Some(sequel) = specialization.sequel(engine, &handed)? else {
            self.settled = Some(tail.run(&handed, &truexec_cpu::evaluate).or_kind(ErrorKind::BadInput)?);
            self.resumed = None;
            return Ok(0.0);
        };
        let is_as_before = self
            .followers
            .first()
            .is_some_and(|last| Arc::ptr_eq(&last.specialization, &sequel.specialization));
        let timing = self.follow(sequel.specialization, engine, sequel.inputs, request)?;
        if !is_as_before || self.resumed.is_none() {
            self.resumed = Some(joined(specialization.summary.clone(), self.followers[0].summary()));
        }
        Ok(timing.compute_ms)
    }

    /// Has `specialization` compute the model's outputs from `inputs`.
    fn follow(
        &mut self,
        specialization: Arc<Specialization>,
        engine: &Shared,
        inputs: Vec<Tensor>,
        request: Request,
    ) -> Result<Timing> {
        let known = self.followers.iter().position(|slot| slot.specialization.grew_from(&specialization));
        let follower = known
            .map_or_else(|| Self::new(specialization), |position| Ok(self.followers.remove(position)))?;
        self.followers.truncate(CACHED_SHAPES - 1);
        self.followers.insert(0, follower);
        let follower = &mut self.followers[0];
        follower.set_inputs(inputs)?;
        let timing = follower.settle(engine, request)?;
        self.settled = follower.settled.take();
        Ok(timing)
    }

    /// The plan's outputs without the counts. The model's own are cut to their live sizes.
    fn live_outputs(&mut self) -> Result<Vec<Tensor>> {
        let (live, mut outputs) = (&self.specialization.live, self.session.outputs()?);
        let counts = outputs.pop_if(|_| live.has_counts);
        let shapes = live.output_shapes(&self.resolved, counts.as_ref())?;
        for (position, output, shape) in izip!(0.., &mut outputs, shapes) {
            *output = match live.is_counted(position) {
                false => resized(output, &shape)?,
                true => {
                    let bytes = shape.iter().product::<usize>() * output.dtype().size();
                    let live = output.bytes().get(..bytes).context("a count exceeds its bound")?;
                    Tensor::from_bytes(output.dtype(), shape, live.to_vec())?
                }
            };
        }
        Ok(outputs)
    }
}

/// The summary of a head and its CPU segment, followed by the kernels of `sequel`.
fn joined(mut summary: PlanSummary, sequel: &PlanSummary) -> PlanSummary {
    let moved = sequel.kernels.iter().flat_map(|kernel| &kernel.nodes).collect::<HashSet<_>>();
    summary.kernels.last_mut().into_iter().for_each(|host| host.nodes.retain(|node| !moved.contains(node)));
    let mut kernels = sequel.kernels.clone();
    kernels.iter_mut().for_each(|kernel| kernel.segment += 2);
    summary.kernels.extend(kernels);
    summary
}
