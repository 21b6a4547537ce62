//! A run that the host sees through, because the data may decide what is to be launched next.
//!
//! Most such runs are one launch, whose counts show that all is well. The host steps in where a size outgrows its
//! capacity, where an assumption breaks, and at a tail. What it compiles for that is kept.

use super::segment::Segment;
use super::trace::{HostWork, Trace};
use crate::engine::Shared;
use crate::specialization::Specialization;
use crate::variants::{Placement, Resumable};
use crate::{Request, Timing};
use anyhow::Result;
use std::sync::Arc;
use std::time::Instant;
use truexec_cpu::evaluate;
use truexec_error::{ErrorKind, OrKind};
use truexec_import::{BrokenAssumption, Tail};
use truexec_tensor::Tensor;

/// What such a run gave.
pub struct Finished {
    pub outputs: Vec<Tensor>,
    /// The copies are those of the first plan. All else counts as compute.
    pub timing: Timing,
    pub trace: Trace,
}

struct Run<'a> {
    engine: &'a Shared,
    request: Request,
    trace: Trace,
    /// That of the first plan.
    timing: Option<Timing>,
    /// All that the device and the host have taken so far.
    elapsed_ms: f64,
}

/// Runs the present slot of `segment` on its inputs, and whatever follows, up to the model's outputs.
pub fn run(engine: &Shared, segment: &mut Segment, request: Request) -> Result<Finished> {
    let mut run = Run { engine, request, trace: Trace::default(), timing: None, elapsed_ms: 0.0 };
    let outputs = run.finish(segment)?;
    let mut timing = run.timing.unwrap_or_default();
    timing.compute_ms = run.elapsed_ms;
    Ok(Finished { outputs, timing, trace: run.trace })
}

impl Run<'_> {
    fn finish(&mut self, segment: &mut Segment) -> Result<Vec<Tensor>> {
        let slot = segment.present_mut();
        let (specialization, inputs) = (slot.specialization.clone(), slot.inputs.clone());
        if specialization.live.has_seed {
            slot.session.set_inputs(&slot.plan_inputs()?)?;
        }
        slot.session.submit(self.request)?;
        let (ran, started) = (slot.session.collect(), Instant::now());
        let outputs = slot.outputs();
        let broken = outputs.as_ref().err().and_then(|error| error.downcast_ref::<BrokenAssumption>());
        if let Some(broken) = broken.filter(|broken| broken.needed.is_some()) {
            segment.add(self.engine, specialization.with_more_room(self.engine, broken)?)?;
            segment.present_mut().set_inputs(inputs)?;
            return self.finish(segment);
        }
        // A broken assumption can put an index out of range, and that can end a run before it has its counts.
        let is_void = broken.is_some() || ran.is_err() && specialization.live.checks_counts();
        let timing = if is_void { ran.unwrap_or_default() } else { ran? };
        self.elapsed_ms += timing.compute_ms;
        self.timing.get_or_insert(timing);

        let (stage, before_ms) = (self.trace.visit(slot), self.elapsed_ms);
        let outputs = match &specialization.tail {
            _ if is_void => self.go_on(
                segment.next(),
                &specialization.without_assumptions(self.engine, &inputs)?,
                inputs,
            )?,
            None => return outputs,
            Some(tail) => self.finish_tail(segment.next(), &specialization, tail, outputs?, stage)?,
        };
        let host_ms = (1e3 * started.elapsed().as_secs_f64() - (self.elapsed_ms - before_ms)).max(0.0);
        self.trace[stage].host_ms += host_ms;
        self.elapsed_ms += host_ms;
        Ok(outputs)
    }

    /// The model's outputs, from those that the `head` of `tail` has `handed` over.
    fn finish_tail(
        &mut self,
        segment: &mut Segment,
        head: &Specialization,
        tail: &Arc<Tail>,
        handed: Vec<Tensor>,
        stage: usize,
    ) -> Result<Vec<Tensor>> {
        if let Some(placement) = head.placement(&handed)
            && let Some(results) = self.first_results(segment, placement, &handed, stage)?
            && let Some(outputs) = self.resume(segment, &placement.rest, [&handed[..], &results].concat())?
        {
            return Ok(outputs);
        }
        let outputs = tail.run(&handed, &evaluate).or_kind(ErrorKind::BadInput)?;
        self.trace[stage].host_work = Some(HostWork { nodes: tail.clone(), inputs: handed });
        Ok(outputs)
    }

    /// Those of the node that the host must run, if any. It is `None` if they are no tensors, or if the node fails.
    fn first_results(
        &mut self,
        segment: &mut Segment,
        placement: &Placement,
        handed: &[Tensor],
        stage: usize,
    ) -> Result<Option<Vec<Tensor>>> {
        let Some(node) = &placement.host_node else { return Ok(Some(Vec::new())) };
        if let Some((host_loop, body)) = &placement.host_loop {
            let iterate = |variables: Vec<_>| self.resume(segment, body, [handed, &variables].concat());
            if let Some(results) = host_loop.run(handed, &evaluate, iterate).or_kind(ErrorKind::BadInput)? {
                return Ok(Some(results));
            }
        }
        self.trace[stage].host_work = Some(HostWork { nodes: node.clone(), inputs: handed.into() });
        Ok(node.run(handed, &evaluate).ok())
    }

    fn resume(
        &mut self,
        segment: &mut Segment,
        nodes: &Resumable,
        inputs: Vec<Tensor>,
    ) -> Result<Option<Vec<Tensor>>> {
        nodes.plan_for(self.engine, &inputs)?.map(|plan| self.go_on(segment, &plan, inputs)).transpose()
    }

    fn go_on(
        &mut self,
        segment: &mut Segment,
        plan: &Arc<Specialization>,
        inputs: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        segment.switch_to(self.engine, plan)?;
        segment.present_mut().set_inputs(inputs)?;
        self.finish(segment)
    }
}
