//! One plan, built for one GPU.

use crate::branches::Branches;
use crate::cache::{Key, key};
use crate::context::Context;
use crate::kernel::{Bound, Kernel};
use crate::library::Library;
use crate::saved::{Entry, Saved};
use crate::timer::Timer;
use crate::tune::Tuner;
use crate::weights::{self, Weights};
use crate::workspace::{Addresses, Examples, Ports, Workspace, invent_inputs};
use crate::{Arena, Device, chain};
use anyhow::Result;
use itertools::Itertools;
use prost::Message;
use rayon::prelude::*;
use std::sync::Arc;
use truexec_backend::{ArenaSize, Job, Progress, Session, State};
use truexec_codegen::Machine;
use truexec_cuda::{Address, Stream};
use truexec_plan::{Plan, Precision};

const LAYOUTS: &str = "branches";

/// A plan's weights and kernels on a GPU. Any number of contexts can run it at once.
pub struct Executable {
    pub(crate) device: Arc<Device>,
    pub(crate) kernels: Vec<Kernel>,
    pub(crate) branches: Branches,
    weights: Weights,
    /// Dropped after the weights, which its tensors name.
    pub(crate) plan: Arc<Plan>,
    choices: Vec<(Key, String)>,
    notes: Vec<String>,
}

impl Executable {
    /// Uploads the weights, and compiles and tunes what neither `job.saved` nor the cache has.
    pub fn build(device: &Arc<Device>, job: Job) -> Result<Self> {
        let Job { plan, examples, progress, .. } = job;
        let (machine, target) = device.target(job.architecture)?;
        let sm_count = machine.sm_count.min(device.settings.max_sms.unwrap_or(usize::MAX));
        let machine = Machine { sm_count, ..machine };
        let saved = job.saved.and_then(|bytes| Saved::decode(bytes).ok()).unwrap_or_default();
        let library = Library { device, target, saved: &saved };
        progress(Progress::new("Preparing weights", 0, 0));
        let weights = weights::upload(device, &plan)?;

        let mut tuner = Tuner::new(&plan, machine, &library);
        let stale = tuner.problems.iter().filter(|problem| saved.choice(&problem.key).is_none()).count();
        if job.saved.is_some() && stale > 0 {
            tuner.notes.push(stale_note(&saved, device, stale, tuner.problems.len()));
        }
        if job.is_urgent {
            tuner.guess();
        }
        tuner.compile(progress)?;
        if tuner.has_work() {
            let trial = Trial::new(device, &plan, examples)?;
            let addresses = Addresses {
                plan: &plan,
                weights: &weights,
                workspace: &trial.workspace,
                ports: &trial.ports,
            };
            tuner.tune(&trial.stream, &addresses, progress)?;
            chain::refine(&mut tuner, &trial.stream, &addresses, progress)?;
            tuner.remember();
        }
        let kernels = (0..plan.kernels.len()).into_par_iter().map(|position| tuner.chosen(position));
        let kernels: Vec<_> = kernels.collect::<Result<_>>()?;
        for (position, kernel) in kernels.iter().enumerate().filter(|_| device.settings.logs) {
            let (work, tiles) = (&plan.kernels[position].work, kernel.tiles_per_cta());
            eprintln!("chosen\t{position}\t{work}\t{}\t{tiles} tiles/CTA", kernel.tactic);
        }
        let choices =
            tuner.problems.iter().filter_map(|problem| Some((problem.key, problem.choice?.to_string())));
        let (choices, notes, branches) =
            (choices.collect(), tuner.notes, Branches::serial(plan.kernels.len()));

        let mut executable =
            Self { device: device.clone(), kernels, branches, weights, plan, choices, notes };
        executable.choose_branches(&library, examples, job.is_urgent)?;
        executable.notes.extend(device.cache.take_trouble());
        executable.notes.extend(device.ptx_note.get().cloned());
        Ok(executable)
    }

    /// Binds every kernel to a workspace, and to the addresses of the inputs and then the outputs.
    pub(crate) fn bind(&self, workspace: &Workspace, ports: &[Address]) -> Result<Vec<Bound>> {
        let addresses = Addresses { plan: &self.plan, weights: &self.weights, workspace, ports };
        let bind = |(position, kernel): (usize, &Kernel)| {
            kernel.bind_in_chain(&self.device.gpu, &addresses, position)
        };
        self.kernels.iter().enumerate().map(bind).collect()
    }

    /// Branches fill the GPU better, but a kernel that joins two cannot start early. Only timing can tell.
    fn choose_branches(&mut self, library: &Library, examples: &Examples, is_urgent: bool) -> Result<()> {
        let parallel = Branches::parallel(&self.plan);
        if parallel.streams() == 1 {
            return Ok(());
        }
        let key = key(&[&format!("{:?} {parallel:?}", self.choices)]);
        let choice = match library.choice(LAYOUTS, &key) {
            Some(choice) => choice,
            None if is_urgent => return Ok(()),
            None => {
                let choice = if self.gains_from(&parallel, examples)? { "parallel" } else { "serial" };
                self.device.cache.put(LAYOUTS, &key, choice.as_bytes());
                choice.to_owned()
            }
        };
        if choice == "parallel" {
            self.branches = parallel;
        }
        self.choices.push((key, choice));
        Ok(())
    }

    fn gains_from(&self, parallel: &Branches, examples: &Examples) -> Result<bool> {
        let (device, gpu) = (&self.device, &self.device.gpu);
        let (trial, _quiet) = (Trial::new(device, &self.plan, examples)?, device.quiet());
        let bound = self.bind(&trial.workspace, &trial.ports)?;
        let graphs = [self.branches.graph(gpu, &bound)?, parallel.graph(gpu, &bound)?];
        // SAFETY: the trial owns the memory, and `self` the kernels.
        let times = unsafe { Timer::new(gpu, &trial.stream)?.graphs(&graphs, 5) }?;
        if device.settings.logs {
            eprintln!(
                "branches\t1 stream {:.4} ms\t{} streams {:.4} ms",
                times[0],
                parallel.streams(),
                times[1]
            );
        }
        Ok(times[1] < times[0] || device.settings.checks_all)
    }
}

impl truexec_backend::Executable for Executable {
    fn tactic(&self, position: usize) -> String {
        self.kernels[position].tactic.to_string()
    }

    fn executed_precision(&self, position: usize) -> Option<Precision> {
        let planned = self.plan.kernels[position].precision?;
        // The GPU's own architecture decides, even where its driver compiles an older one's PTX.
        let gpu = self.device.gpu.properties();
        Some(
            Machine::new(gpu.architecture.0, gpu.multiprocessors)
                .executed(self.kernels[position].tactic, planned),
        )
    }

    fn notes(&self) -> Vec<String> {
        self.notes.clone()
    }

    fn save(&self) -> Vec<u8> {
        let modules = self.kernels.iter().map(|kernel| &kernel.module).unique_by(|module| module.key);
        let saved = Saved {
            gpu: self.device.gpu.properties().name.clone(),
            choices: self.choices.iter().map(|(key, choice)| Entry::new(key, choice.as_bytes())).collect(),
            images: modules.map(|module| Entry::new(&module.key, &module.image)).collect(),
        };
        saved.encode_to_vec()
    }

    fn state(&self) -> Result<Arc<dyn State>> {
        Ok(Arc::new(crate::state::State::new(&self.device.gpu, &self.plan)?))
    }

    fn session_on(self: Arc<Self>, state: Arc<dyn State>) -> Result<Box<dyn Session>> {
        let arena = Arena::new(&self.device.gpu, ArenaSize::of(&self.plan), None)?;
        Ok(Box::new(Context::new(self, state.of_device()?, Arc::new(arena))?))
    }

    fn session_in(self: Arc<Self>, arena: Arc<dyn truexec_backend::Arena>) -> Result<Box<dyn Session>> {
        let state = self.state()?.of_device()?;
        Ok(Box::new(Context::new(self, state, arena.of_device()?)?))
    }
}

/// Memory with invented inputs, to time kernels in.
pub(crate) struct Trial {
    pub stream: Stream,
    pub workspace: Workspace,
    pub ports: Vec<Address>,
}

impl Trial {
    pub fn new(device: &Device, plan: &Plan, examples: &Examples) -> Result<Self> {
        let (stream, workspace) = (Stream::new(&device.gpu)?, Workspace::new(&device.gpu, plan)?);
        invent_inputs(&stream, plan, examples, &workspace.ports)?;
        Ok(Self { stream, ports: Ports::of(plan).addresses(&workspace.ports), workspace })
    }
}

fn stale_note(saved: &Saved, device: &Device, stale: usize, all: usize) -> String {
    let cause = match saved.gpu.as_str() {
        "" => "was not built on a GPU".to_owned(),
        gpu if gpu != device.gpu.properties().name => format!("was tuned on another GPU ({gpu})"),
        _ => "was built by another release".to_owned(),
    };
    format!(
        "the engine {cause}, so {stale} of its {all} distinct kernels were made anew; build it again to keep them"
    )
}
