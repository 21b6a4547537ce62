//! One specialization, ready to run in a context's arena.

use crate::Shapes;
use crate::backend::{Arena, MAX_KEPT_COUNTS, Session};
use crate::engine::Shared;
use crate::specialization::Specialization;
use crate::summary::{self, Ports};
use crate::tensors::{live_outputs, resized};
use anyhow::{Result, bail};
use itertools::{Itertools, izip};
use std::cell::OnceCell;
use std::sync::Arc;
use truexec_error::ErrorKind;
use truexec_import::{BrokenAssumption, Resolved};
use truexec_summary::PlanSummary;
use truexec_tensor::{DType, Tensor};

pub struct Slot {
    pub specialization: Arc<Specialization>,
    pub session: Box<dyn Session>,
    /// The present inputs as they were given, without the extents and the seed.
    pub inputs: Vec<Tensor>,
    /// What their shapes decide.
    resolved: Resolved,
    pub ports: Ports,
    /// What is executed for the present inputs, if a run decides that. It is worked out when it is asked for.
    live_summary: OnceCell<PlanSummary>,
    /// What is to take its place, once a size has outgrown its capacity.
    pub grown: Option<Arc<Specialization>>,
    /// The inferences on the caller's stream that nobody has waited for.
    enqueued: usize,
    /// Those of the last inference there that has ended.
    counts: Option<Tensor>,
}

impl Slot {
    /// Without an `arena`, it takes memory of its own.
    pub fn new(specialization: Arc<Specialization>, arena: Option<Arc<dyn Arena>>) -> Result<Self> {
        let Specialization { compiled, shapes, outputs, .. } = &*specialization;
        let inputs = compiled.plan.inputs.iter().filter(|port| shapes.0.contains_key(&port.name));
        Ok(Self {
            session: compiled.executable.clone().session_in(compiled.executable.state()?, arena)?,
            resolved: Resolved::default(),
            ports: Ports { inputs: inputs.cloned().collect(), outputs: outputs.clone() },
            live_summary: OnceCell::new(),
            specialization,
            inputs: Vec::new(),
            grown: None,
            enqueued: 0,
            counts: None,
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

    /// The outputs of the plan's last run, without the counts. The model's own are cut to their live sizes.
    pub fn outputs(&mut self) -> Result<Vec<Tensor>> {
        live_outputs(&self.specialization.live, &self.resolved, self.session.outputs()?, 0..)
    }

    /// What the plan executes for the present inputs.
    pub fn summary(&self) -> &PlanSummary {
        let Specialization { recipe, packing, summary, .. } = &*self.specialization;
        let is_live = recipe.bucket.is_some() || packing.is_some();
        let live = || summary::of_request(&self.specialization, &self.ports, &self.resolved, &self.inputs);
        if is_live { self.live_summary.get_or_init(live) } else { summary }
    }

    /// Queues an inference at the present shapes on the caller's stream and memory.
    ///
    /// # Safety
    /// As for [`Session::enqueue`].
    pub unsafe fn enqueue(&mut self, stream: usize, inputs: &[u64], outputs: &[u64]) -> Result<()> {
        let small = self.specialization.live.extra_inputs(&self.resolved);
        // SAFETY: the caller gives the same promise.
        unsafe { self.session.enqueue(stream, inputs, &small, outputs) }?;
        self.enqueued += 1;
        Ok(())
    }

    /// Whether one more inference would push out counts that are still to be checked.
    pub fn must_synchronize(&self) -> bool {
        self.enqueued >= MAX_KEPT_COUNTS && self.specialization.live.checks_counts()
    }

    /// Waits for what was queued, and fails if any of it met an index out of range, or is void.
    pub fn synchronize(&mut self, engine: &Shared) -> Result<()> {
        if std::mem::take(&mut self.enqueued) == 0 {
            return Ok(());
        }
        let (waited, mut checked) = (self.session.synchronize(), Ok(()));
        for bytes in self.session.take_counts() {
            let counts = Tensor::from_bytes(DType::I64, [bytes.len() / DType::I64.size()], bytes)?;
            checked = checked.and(self.specialization.live.check_counts(self.counts.insert(counts)));
        }
        // A broken assumption can put an index out of range.
        let Err(error) = checked else { return waited };
        let broken: BrokenAssumption = error.downcast()?;
        if broken.needed.is_none() {
            bail!(ErrorKind::BadInput.error(format!("{broken}; run this request on host tensors")));
        }
        self.grown = Some(self.specialization.with_more_room(engine, &broken)?);
        let remedy = "the context now has more, so prepare and enqueue the request again";
        bail!(ErrorKind::CapacityExceeded.error(format!("{broken}; {remedy}")))
    }

    /// The shapes of the model's outputs in the last inference on the caller's stream, which has ended.
    pub fn enqueued_shapes(&self) -> Result<Vec<Vec<usize>>> {
        self.specialization.live.output_shapes(&self.resolved, self.counts.as_ref())
    }
}
