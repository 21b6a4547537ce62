//! One kernel of a plan, ready to run.

use crate::interpreter::{Routine, Sweep};
use crate::memory::Memory;
use crate::panels::{Packing, Panels};
use crate::{
    attention, attention_step, depthwise, gemm, gemm_packed, gemv, recurrent, rows, selection, stem,
};
use anyhow::{Context, Result};
use std::sync::Arc;
use truexec_plan::{BufferId, Domain, Kernel, Live, Plan, Work};

/// Runs the part of a kernel's domain that it is given.
type Function = dyn Fn(Domain, &Memory) -> Result<()> + Send + Sync;

pub struct Runnable {
    /// The buffers that [`Runnable::run`] must be given.
    pub buffers: Vec<BufferId>,
    function: Box<Function>,
    domain: Domain,
    live: Option<Live>,
    /// The model's nodes, for a message.
    nodes: String,
}

impl Runnable {
    /// `panels` stand for a GEMM's B, if that is constant and was packed beforehand.
    pub fn new(plan: &Plan, kernel: &Kernel, panels: Option<Arc<Panels>>) -> Self {
        let buffers = buffers(kernel, panels.is_some());
        let (domain, live) = (kernel.work.problem().domain(), kernel.live);
        Self { buffers, function: function(plan, kernel, panels), domain, live, nodes: named(kernel) }
    }

    pub fn run(&self, memory: &Memory) -> Result<()> {
        let extent = |live: Live| i64::from_ne_bytes(memory[&live.buffer].get(live.address));
        let domain = self.live.map_or(self.domain, |live| live.cut(self.domain, extent(live)));
        if domain.points() == 0 {
            return Ok(());
        }
        (self.function)(domain, memory).with_context(|| format!("in node {}", self.nodes))
    }
}

/// Compiles the programs of `kernel`, and binds them to the function that runs its kind.
fn function(plan: &Plan, kernel: &Kernel, panels: Option<Arc<Panels>>) -> Box<Function> {
    match kernel.work.clone() {
        Work::Fused(fused) => {
            let sweep = Sweep::new(&fused, kernel.live.map_or(fused.rows, |live| live.scale));
            Box::new(move |domain, memory| sweep.run(domain.rows, memory))
        }
        Work::Gemm(work) if work.packed.is_some() => {
            let epilogue = Routine::epilogue(&work.epilogue);
            Box::new(move |domain, memory| gemm_packed::run(&work, domain.rows, &epilogue, memory))
        }
        Work::Gemm(work) => {
            let epilogue = Routine::epilogue(&work.epilogue);
            Box::new(move |domain, memory| match &panels {
                Some(panels) => gemm::run(&work, domain, panels, &epilogue, memory),
                None => gemm::run(
                    &work,
                    domain,
                    &Packing::of(&work).pack(memory[&work.b.buffer])?,
                    &epilogue,
                    memory,
                ),
            })
        }
        Work::Stem(work) => {
            let steps = stem::Steps::new(plan, work);
            Box::new(move |domain, memory| steps.run(domain, memory))
        }
        Work::Gemv(work) => {
            let routines = gemv::Routines::of(&work);
            Box::new(move |_, memory| gemv::run(&work, &routines, memory))
        }
        Work::Attention(work) if work.is_step => {
            let routines = attention_step::Routines::of(&work);
            Box::new(move |_, memory| attention_step::run(&work, &routines, memory))
        }
        Work::Depthwise(work) => {
            let epilogue = Routine::epilogue(&work.epilogue);
            Box::new(move |domain, memory| depthwise::run(&work, domain.rows, &epilogue, memory))
        }
        Work::Attention(work) => {
            let (score, epilogue) = (Routine::score(&work.score), Routine::epilogue(&work.epilogue));
            Box::new(move |domain, memory| attention::run(&work, domain, &score, &epilogue, memory))
        }
        Work::Recurrent(work) => {
            let (x_type, epilogue) = (plan[work.x].dtype, Routine::epilogue(&work.epilogue));
            Box::new(move |_, memory| recurrent::run(&work, x_type, &epilogue, memory))
        }
        Work::Scan(work) => {
            let types = rows::Types::of(plan, &work.rows);
            Box::new(move |_, memory| rows::scan(&work, types, memory))
        }
        Work::Sort(work) => {
            let types = rows::Types::of(plan, &work.rows);
            Box::new(move |_, memory| rows::sort(&work, types, memory))
        }
        Work::NonZero(work) => Box::new(move |_, memory| selection::non_zero(&work, memory)),
        Work::Nms(work) => Box::new(move |_, memory| selection::nms(&work, memory)),
        Work::Scatter(work) => {
            let types = rows::Types::of(plan, &work.rows);
            let given = rows::UpdateTypes {
                subscripts: plan[work.subscripts].dtype,
                updates: plan[work.updates].dtype,
            };
            Box::new(move |_, memory| rows::scatter(&work, types, given, memory))
        }
    }
}

/// The buffers that `kernel` needs as they are. A GEMM that `has_panels` may do without its B.
pub fn buffers(kernel: &Kernel, has_panels: bool) -> Vec<BufferId> {
    let mut buffers = [kernel.reads(), kernel.writes()].concat();
    if let Work::Gemm(gemm) = &kernel.work {
        let mut others = gemm.epilogue.loads().map(|(buffer, _)| buffer).chain([gemm.a.buffer]);
        if has_panels && others.all(|other| other != gemm.b.buffer) {
            buffers.retain(|&buffer| buffer != gemm.b.buffer);
        }
    }
    buffers
}

fn named(kernel: &Kernel) -> String {
    const SHOWN: usize = 6;
    let more = if kernel.origins.len() > SHOWN { ", ..." } else { "" };
    kernel.origins[..kernel.origins.len().min(SHOWN)].join(", ") + more
}
