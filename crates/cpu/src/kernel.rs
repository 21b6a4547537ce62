//! One kernel of a plan, ready to run.

use crate::interpreter::{Routine, Sweep};
use crate::memory::Memory;
use crate::panels::{Packing, Panels};
use crate::{attention, attention_step, depthwise, gemm, gemv, recurrent, rows, stem};
use anyhow::{Context, Result};
use std::sync::Arc;
use truexec_plan::{BufferId, Kernel, Plan, Work};

type Function = dyn Fn(&Memory) -> Result<()> + Send + Sync;

pub struct Runnable {
    /// The buffers that [`Runnable::run`] must be given.
    pub buffers: Vec<BufferId>,
    function: Box<Function>,
    /// The model's nodes, for a message.
    nodes: String,
}

impl Runnable {
    /// `panels` stand for a GEMM's B, if that is constant and was packed beforehand.
    pub fn new(plan: &Plan, kernel: &Kernel, panels: Option<Arc<Panels>>) -> Self {
        let buffers = buffers(kernel, panels.is_some());
        Self { buffers, function: function(plan, kernel.work.clone(), panels), nodes: named(kernel) }
    }

    pub fn run(&self, memory: &Memory) -> Result<()> {
        (self.function)(memory).with_context(|| format!("in node {}", self.nodes))
    }
}

/// Compiles the programs of `work`, and binds them to the function that runs its kind.
fn function(plan: &Plan, work: Work, panels: Option<Arc<Panels>>) -> Box<Function> {
    match work {
        Work::Fused(fused) => {
            let sweep = Sweep::new(&fused);
            Box::new(move |memory| sweep.run(memory))
        }
        Work::Gemm(work) => {
            let epilogue = Routine::epilogue(&work.epilogue);
            Box::new(move |memory| match &panels {
                Some(panels) => gemm::run(&work, panels, &epilogue, memory),
                None => {
                    gemm::run(&work, &Packing::of(&work).pack(memory[&work.b.buffer])?, &epilogue, memory)
                }
            })
        }
        Work::Stem(work) => {
            let steps = stem::Steps::new(plan, &work);
            Box::new(move |memory| steps.run(memory))
        }
        Work::Gemv(work) => {
            let (prologue, epilogue) = (Routine::prologue(&work.prologue), Routine::epilogue(&work.epilogue));
            Box::new(move |memory| gemv::run(&work, &prologue, &epilogue, memory))
        }
        Work::Attention(work) if work.is_step => {
            let routines = attention_step::Routines::of(&work);
            Box::new(move |memory| attention_step::run(&work, &routines, memory))
        }
        Work::Depthwise(work) => {
            let epilogue = Routine::epilogue(&work.epilogue);
            Box::new(move |memory| depthwise::run(&work, &epilogue, memory))
        }
        Work::Attention(work) => {
            let (score, epilogue) = (Routine::score(&work.score), Routine::epilogue(&work.epilogue));
            Box::new(move |memory| attention::run(&work, &score, &epilogue, memory))
        }
        Work::Recurrent(work) => {
            let (x_type, epilogue) = (plan[work.x].dtype, Routine::epilogue(&work.epilogue));
            Box::new(move |memory| recurrent::run(&work, x_type, &epilogue, memory))
        }
        Work::Scan(work) => {
            let types = rows::Types::of(plan, &work.rows);
            Box::new(move |memory| rows::scan(&work, types, memory))
        }
        Work::Sort(work) => {
            let types = rows::Types::of(plan, &work.rows);
            Box::new(move |memory| rows::sort(&work, types, memory))
        }
        Work::Scatter(work) => {
            let types = rows::Types::of(plan, &work.rows);
            let given = rows::UpdateTypes {
                subscripts: plan[work.subscripts].dtype,
                updates: plan[work.updates].dtype,
            };
            Box::new(move |memory| rows::scatter(&work, types, given, memory))
        }
    }
}

/// The buffers that `kernel` needs as they are. A GEMM whose B `is_packed` may do without that one.
pub fn buffers(kernel: &Kernel, is_packed: bool) -> Vec<BufferId> {
    let mut buffers = [kernel.reads(), kernel.writes()].concat();
    if let Work::Gemm(gemm) = &kernel.work {
        let mut others = gemm.epilogue.loads().map(|(buffer, _)| buffer).chain([gemm.a.buffer]);
        if is_packed && others.all(|other| other != gemm.b.buffer) {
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
