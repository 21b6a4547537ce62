//! One kernel of a plan, ready to run.

use crate::interpreter::{Routine, Sweep};
use crate::memory::Memory;
use crate::panels::{Packing, Panels};
use crate::{attention, product, rows};
use anyhow::{Context, Result};
use std::sync::Arc;
use truexec_plan::{BufferId, Kernel, Plan, Work};

pub struct Runnable {
    /// The buffers that [`Runnable::run`] must be given.
    pub buffers: Vec<BufferId>,
    sweep: Option<Sweep>,
    score: Option<Routine>,
    epilogue: Option<Routine>,
    panels: Option<Arc<Panels>>,
}

impl Runnable {
    /// `panels` stand for a product's `b`, if that is constant and was packed beforehand.
    pub fn new(kernel: &Kernel, panels: Option<Arc<Panels>>) -> Self {
        let buffers = buffers(kernel, panels.is_some());
        let (mut sweep, mut score, mut epilogue) = (None, None, None);
        match &kernel.work {
            Work::Fused(fused) => sweep = Some(Sweep::new(fused)),
            Work::Product(product) => {
                epilogue = Some(Routine::epilogue(&product.epilogue));
            }
            Work::Attention(attention) => {
                score = Some(Routine::score(&attention.score));
                epilogue = Some(Routine::epilogue(&attention.epilogue));
            }
            Work::Scan(..) | Work::Sort(..) | Work::Scatter(_) => {}
        }
        Self { buffers, sweep, score, epilogue, panels }
    }

    /// Runs the `kernel` of `plan` that this was made from.
    pub fn run(&self, plan: &Plan, kernel: &Kernel, memory: &Memory) -> Result<()> {
        let outcome = match (&kernel.work, self) {
            (_, Self { sweep: Some(sweep), .. }) => sweep.run(memory),
            (Work::Product(work), Self { epilogue: Some(epilogue), panels: Some(panels), .. }) => {
                product::run(work, panels, epilogue, memory)
            }
            (Work::Product(work), Self { epilogue: Some(epilogue), .. }) => {
                product::run(work, &Packing::of(work).pack(memory[&work.b.buffer])?, epilogue, memory)
            }
            (Work::Attention(work), Self { score: Some(score), epilogue: Some(epilogue), .. }) => {
                attention::run(work, score, epilogue, memory)
            }
            (Work::Scan(op, work), _) => rows::scan(*op, work, plan[work.input].dtype, memory),
            (Work::Sort(descending, work), _) => {
                rows::sort(*descending, work, plan[work.input].dtype, memory)
            }
            (Work::Scatter(work), _) => rows::scatter(work, plan[work.updates].dtype, memory),
            _ => unreachable!("the kernel is the one that was prepared"),
        };
        outcome.with_context(|| format!("in node {}", named(kernel)))
    }
}

/// The buffers that `kernel` needs as they are. A product whose `b` `is_packed` may do without that one.
pub fn buffers(kernel: &Kernel, is_packed: bool) -> Vec<BufferId> {
    let mut buffers = [kernel.reads(), kernel.writes()].concat();
    if let Work::Product(product) = &kernel.work {
        let mut others = product.epilogue.loads().map(|(buffer, _)| buffer).chain([product.a.buffer]);
        if is_packed && others.all(|other| other != product.b.buffer) {
            buffers.retain(|&buffer| buffer != product.b.buffer);
        }
    }
    buffers
}

fn named(kernel: &Kernel) -> String {
    const SHOWN: usize = 6;
    let more = if kernel.origins.len() > SHOWN { ", ..." } else { "" };
    kernel.origins[..kernel.origins.len().min(SHOWN)].join(", ") + more
}
