//! Which plans a run went through, and what the host did between them: all that a report needs of it.

use super::slot::Slot;
use crate::specialization::Specialization;
use crate::summary::update_tactics;
use anyhow::Result;
use std::cell::OnceCell;
use std::collections::HashSet;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use truexec_import::Tail;
use truexec_summary::{KernelSummary, PlanSummary};
use truexec_tensor::Tensor;

#[derive(Default)]
pub struct Trace {
    /// In the order of their first runs.
    stages: Vec<Stage>,
    summary: OnceCell<PlanSummary>,
}

/// One plan's part in a run.
pub struct Stage {
    specialization: Arc<Specialization>,
    /// Those of its last launch.
    inputs: Vec<Tensor>,
    /// A loop's body has many.
    launches: u64,
    /// What the host took after all of them.
    pub host_ms: f64,
    pub host_work: Option<HostWork>,
}

/// Nodes that the host ran, and on what.
pub struct HostWork {
    pub nodes: Arc<Tail>,
    pub inputs: Vec<Tensor>,
}

impl Trace {
    /// Notes a launch of `slot`, and returns the position of its stage.
    pub fn visit(&mut self, slot: &Slot) -> usize {
        let is_own = |stage: &Stage| Arc::ptr_eq(&stage.specialization, &slot.specialization);
        let position = self.stages.iter().position(is_own).unwrap_or_else(|| {
            let specialization = slot.specialization.clone();
            self.stages.push(Stage {
                specialization,
                inputs: Vec::new(),
                launches: 0,
                host_ms: 0.0,
                host_work: None,
            });
            self.stages.len() - 1
        });
        self.stages[position].inputs.clone_from(&slot.inputs);
        self.stages[position].launches += 1;
        position
    }

    /// The kernels of all stages, of which the first is that of `head`.
    pub fn summary<'a>(&'a self, head: &'a Slot) -> &'a PlanSummary {
        match &self.stages[..] {
            [] | [_] => head.summary(),
            [_, later @ ..] => self.summary.get_or_init(|| {
                joined(
                    head.summary().clone(),
                    later.iter().map(|stage| stage.repeated(stage.specialization.summary.clone())),
                )
            }),
        }
    }

    /// The same with the tactics as they now are, and with the FLOPs of the host, which takes a run.
    pub fn executed(&self, head: &Slot) -> Result<PlanSummary> {
        let Some((first, later)) = self.stages.split_first() else {
            let mut summary = head.summary().clone();
            update_tactics(&mut summary, &head.specialization.compiled);
            return Ok(summary);
        };
        let later = later.iter().map(|stage| stage.executed(stage.specialization.summary.clone()));
        Ok(joined(first.executed(head.summary().clone())?, later.collect::<Result<Vec<_>>>()?))
    }

    /// The milliseconds of each kernel of [`Trace::summary`], over all of its launches.
    pub fn profile(&self, head: &mut Slot) -> Result<Vec<f64>> {
        let mut times = head.session.profile()?;
        for (position, stage) in self.stages.iter().enumerate() {
            if position > 0 {
                let mut slot = Slot::new(stage.specialization.clone(), None)?;
                slot.set_inputs(stage.inputs.clone())?;
                times.extend(slot.session.profile()?.into_iter().map(|ms| ms * stage.launches as f64));
            }
            times.extend(stage.specialization.tail.as_ref().map(|_| stage.host_ms));
        }
        Ok(times)
    }
}

impl Index<usize> for Trace {
    type Output = Stage;

    fn index(&self, position: usize) -> &Stage {
        &self.stages[position]
    }
}

impl IndexMut<usize> for Trace {
    fn index_mut(&mut self, position: usize) -> &mut Stage {
        &mut self.stages[position]
    }
}

impl Stage {
    fn executed(&self, mut summary: PlanSummary) -> Result<PlanSummary> {
        update_tactics(&mut summary, &self.specialization.compiled);
        if let Some((HostWork { nodes, inputs }, kernel)) =
            self.host_work.as_ref().zip(summary.kernels.last_mut())
        {
            kernel.flops = nodes.flops(inputs, &truexec_cpu::evaluate)?;
            kernel.wider_because = (kernel.flops > 0)
                .then(|| "its shapes depend on the data, so it runs in the CPU segment".into());
        }
        Ok(self.repeated(summary))
    }

    fn repeated(&self, mut summary: PlanSummary) -> PlanSummary {
        for kernel in &mut summary.kernels {
            (kernel.flops, kernel.bytes) = (kernel.flops * self.launches, kernel.bytes * self.launches);
        }
        summary
    }
}

/// `head`, followed by the kernels of the `later` plans. A CPU segment keeps only the nodes that none of those runs.
fn joined(mut head: PlanSummary, later: impl IntoIterator<Item = PlanSummary>) -> PlanSummary {
    for (summary, first_segment) in later.into_iter().zip((2..).step_by(2)) {
        let moved: HashSet<_> = summary.kernels.iter().flat_map(|kernel| kernel.nodes.clone()).collect();
        for host in head.kernels.iter_mut().filter(|kernel| kernel.is_host_segment()) {
            host.nodes.retain(|node| !moved.contains(node));
        }
        let placed = |mut kernel: KernelSummary| {
            kernel.segment += first_segment;
            kernel
        };
        head.kernels.extend(summary.kernels.into_iter().map(placed));
    }
    head
}
