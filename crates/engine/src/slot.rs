//! A context's memory for one specialization, and the course of a run whose sizes the data decides.
//!
//! Most such runs are one launch, whose counts say how much of each output is live. The host steps in where a size
//! outgrows its capacity, where an assumption breaks, and at a tail. What it compiles for that is kept.

use crate::backend::{Arena, Session};
use crate::engine::{CACHED_SHAPES, Shared};
use crate::padding::resized;
use crate::specialization::Specialization;
use crate::{Request, Shapes, Timing, summary};
use anyhow::{Context as _, Result};
use itertools::{Itertools, izip};
use std::cell::OnceCell;
use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;
use truexec_error::{ErrorKind, OrKind};
use truexec_import::{BrokenAssumption, Resolved};
use truexec_plan::{Buffer, BufferId, Place, Port};
use truexec_summary::PlanSummary;
use truexec_tensor::{DType, Tensor};

pub struct Slot {
    pub specialization: Arc<Specialization>,
    pub session: Box<dyn Session>,
    /// The present inputs as they were given, without the extents and the seed.
    inputs: Vec<Tensor>,
    /// What their shapes decide.
    pub resolved: Resolved,
    pub ports: Ports,
    /// What is executed for the present inputs, if a run decides that. It is worked out when it is asked for.
    live_summary: OnceCell<PlanSummary>,
    /// The outputs of the last run, if the host saw it through.
    settled: Option<Vec<Tensor>>,
    /// Where runs have gone on, the latest first: in the same model without assumptions, or in what resumes the tail.
    followers: Vec<Slot>,
    /// If the last run resumed the tail: the kernels of all segments.
    resumed: Option<PlanSummary>,
}

/// The model's inputs and outputs at the present shapes. A size that the data decides is at its bound.
pub struct Ports {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

impl Ports {
    pub fn shapes(&self) -> Shapes {
        self.inputs.iter().map(|port| (&port.name, port.shape.clone())).collect()
    }
}

impl Slot {
    /// Without an `arena`, it takes memory of its own.
    pub fn new(specialization: Arc<Specialization>, arena: Option<Arc<dyn Arena>>) -> Result<Self> {
        let Specialization { compiled, shapes, outputs, .. } = &*specialization;
        let executable = compiled.executable.clone();
        let inputs = compiled.plan.inputs.iter().filter(|port| shapes.0.contains_key(&port.name));
        Ok(Self {
            session: match arena {
                Some(arena) => executable.session_in(arena)?,
                None => executable.session()?,
            },
            resolved: Resolved::default(),
            ports: Ports { inputs: inputs.cloned().collect(), outputs: outputs.clone() },
            live_summary: OnceCell::new(),
            specialization,
            inputs: Vec::new(),
            settled: None,
            followers: Vec::new(),
            resumed: None,
        })
    }

    /// Takes the shapes of the model's inputs. They may be smaller than the plan's on its live axes.
    pub fn set_shapes(&mut self, shapes: &Shapes) -> Result<()> {
        let Specialization { live, compiled, recipe, outputs, .. } = &*self.specialization;
        (self.inputs, self.live_summary) = Default::default();
        if live.symbols.is_empty() {
            return Ok(());
        }
        self.resolved = live.resolve(&shapes.0)?;
        self.ports.inputs.iter_mut().for_each(|port| port.shape.clone_from(&shapes.0[&port.name]));
        for (port, bound, shape) in izip!(&mut self.ports.outputs, outputs, &self.resolved.outputs) {
            port.shape.clone_from(shape.as_ref().unwrap_or(&bound.shape));
        }
        if recipe.bucket.is_some() {
            let inputs = self.ports.inputs.iter().map(|port| port.shape.clone()).collect_vec();
            let outputs = izip!(&self.resolved.outputs, &compiled.plan.outputs);
            let outputs = outputs.map(|(shape, port)| shape.as_ref().unwrap_or(&port.shape).clone());
            self.session.set_live_shapes(&inputs, &outputs.collect_vec());
        }
        Ok(())
    }

    /// Takes the model's inputs, in order, and their shapes.
    pub fn set_inputs(&mut self, inputs: Vec<Tensor>) -> Result<()> {
        let ports = &self.specialization.compiled.plan.inputs;
        self.set_shapes(&izip!(ports, &inputs).map(|(port, input)| (&port.name, input.shape())).collect())?;
        self.inputs = inputs;
        self.session.set_inputs(&self.plan_inputs()?)
    }

    /// The plan's inputs for the present ones, with a new seed. A bucket takes them dense, as they are.
    pub fn plan_inputs(&self) -> Result<Vec<Tensor>> {
        let Specialization { live, compiled, recipe, .. } = &*self.specialization;
        let given = izip!(&self.inputs, &compiled.plan.inputs).map(|(input, port)| {
            if recipe.bucket.is_some() { Ok(input.clone()) } else { resized(input, &port.shape) }
        });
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
        self.resumed.as_ref().unwrap_or_else(|| self.own_summary())
    }

    fn own_summary(&self) -> &PlanSummary {
        let Specialization { recipe, packing, summary, .. } = &*self.specialization;
        let is_live = recipe.bucket.is_some() || packing.is_some();
        let live = || summary::of_request(&self.specialization, &self.ports, &self.resolved, &self.inputs);
        if is_live { self.live_summary.get_or_init(live) } else { summary }
    }

    /// [`Slot::summary`], with the FLOPs that the host did in the last run.
    pub fn executed(&mut self) -> Result<PlanSummary> {
        let (mut summary, specialization) = (self.own_summary().clone(), self.specialization.clone());
        crate::summary::update_tactics(&mut summary, &specialization.compiled);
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

    /// See [`crate::Context::tune`].
    pub fn tune(&self, engine: &Shared) -> Result<bool> {
        let was_generic = self.specialization.compiled.executable.tune(&*engine.device.progress)?;
        self.followers.iter().try_fold(was_generic, |any, follower| Ok(follower.tune(engine)? || any))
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
        let (inputs, shapes) = (std::mem::take(&mut self.inputs), self.ports.shapes());
        *self = Self::new(self.specialization.with_more_room(engine, broken)?, None)?;
        if inputs.is_empty() { self.set_shapes(&shapes) } else { self.set_inputs(inputs) }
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
        let follower = known.map_or_else(
            || Self::new(specialization, None),
            |position| Ok(self.followers.remove(position)),
        )?;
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
