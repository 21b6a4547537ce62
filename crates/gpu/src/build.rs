//! Chooses a plan's kernels, and the streams that they are spread over.

use crate::branches::Branches;
use crate::cache::{Key, key};
use crate::kernel::{Bound, Kernel};
use crate::library::Library;
use crate::saved::Saved;
use crate::timer::Timer;
use crate::tune::Tuner;
use crate::weights::Weights;
use crate::workspace::{Addresses, Examples, Ports, Workspace, invent_inputs};
use crate::{Device, chain, generic};
use anyhow::Result;
use rayon::prelude::*;
use std::sync::{Arc, MutexGuard};
use truexec_backend::OnProgress;
use truexec_codegen::Machine;
use truexec_cuda::{Address, Stream, Target};
use truexec_plan::Plan;

const LAYOUTS: &str = "branches";

/// A plan with its weights on a GPU.
pub struct Uploaded {
    pub device: Arc<Device>,
    pub machine: Machine,
    pub target: Target,
    pub examples: Examples,
    pub weights: Weights,
    /// Dropped after the weights, which its tensors name.
    pub plan: Arc<Plan>,
}

/// One way to run a plan.
pub struct Kernels {
    pub list: Vec<Kernel>,
    pub branches: Branches,
    pub choices: Vec<(Key, String)>,
    pub notes: Vec<String>,
    /// Whether it was made from an engine file that has other kernels than these.
    pub is_stale: bool,
}

/// What becomes of the tactics that are neither in the engine file nor in the cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Timing {
    /// They are guessed.
    None,
    /// They are timed, and go into the cache.
    Kept,
    /// They are timed beside requests, which is too rough for the cache.
    Disturbed,
}

impl Uploaded {
    pub fn generic(&self, library: &Library) -> Result<Kernels> {
        Ok(Kernels::serial(generic::kernels(&self.plan, self.machine, library)?))
    }

    /// Kernels for these sizes alone. The `turn` is given up once they are compiled, since tuning leaves the cores idle.
    pub fn specialized(
        &self,
        library: &Library,
        timing: Timing,
        turn: Option<MutexGuard<()>>,
        progress: OnProgress,
    ) -> Result<Kernels> {
        let Self { device, plan, .. } = self;
        let mut tuner = Tuner::new(plan, self.machine, library);
        let stale = library.saved.map_or(0, |saved| {
            tuner.problems.iter().filter(|problem| saved.choice(&problem.key).is_none()).count()
        });
        if let Some(saved) = library.saved.filter(|_| stale > 0) {
            tuner.notes.push(stale_note(saved, device, stale, tuner.problems.len()));
        }
        if timing == Timing::None {
            tuner.guess();
        }
        tuner.compile(progress)?;
        drop(turn);
        if tuner.has_work() {
            let (_quiet, trial) = (device.quiet(), Trial::new(self)?);
            let addresses = self.addresses(&trial.workspace, &trial.ports);
            tuner.tune(&trial.stream, &addresses, progress)?;
            chain::refine(&mut tuner, &trial.stream, &addresses, progress)?;
        }
        if timing == Timing::Kept {
            tuner.remember();
        }
        let list = (0..plan.kernels.len()).into_par_iter().map(|position| tuner.chosen(position));
        let choices =
            tuner.problems.iter().filter_map(|problem| Some((problem.key, problem.choice?.to_string())));
        let (serial, choices) = (Kernels::serial(list.collect::<Result<_>>()?), choices.collect());
        let mut kernels = Kernels { choices, notes: tuner.notes, is_stale: stale > 0, ..serial };
        self.choose_branches(&mut kernels, library, timing)?;
        Ok(kernels)
    }

    /// Binds every kernel to a workspace, and to the addresses of the inputs and then the outputs.
    pub fn bind(&self, kernels: &Kernels, workspace: &Workspace, ports: &[Address]) -> Result<Vec<Bound>> {
        let addresses = self.addresses(workspace, ports);
        let bind = |(position, kernel): (usize, &Kernel)| {
            kernel.bind_in_chain(&self.device.gpu, &addresses, position)
        };
        kernels.list.iter().enumerate().map(bind).collect()
    }

    fn addresses<'a>(&'a self, workspace: &'a Workspace, ports: &'a [Address]) -> Addresses<'a> {
        Addresses { plan: &self.plan, weights: &self.weights, workspace, ports }
    }

    /// Branches fill the GPU better, but a kernel that joins two cannot start early. Only timing can tell.
    fn choose_branches(&self, kernels: &mut Kernels, library: &Library, timing: Timing) -> Result<()> {
        let parallel = Branches::parallel(&self.plan);
        if parallel.streams() == 1 {
            return Ok(());
        }
        let key = key(&[&format!("{:?} {parallel:?}", kernels.choices)]);
        let choice = match library.choice(LAYOUTS, &key) {
            Some(choice) => choice,
            None if timing == Timing::None => return Ok(()),
            None => {
                let choice = if self.gains_from(kernels, &parallel)? { "parallel" } else { "serial" };
                if timing == Timing::Kept {
                    self.device.cache.put(LAYOUTS, &key, choice.as_bytes());
                }
                choice.to_owned()
            }
        };
        if choice == "parallel" {
            kernels.branches = parallel;
        }
        kernels.choices.push((key, choice));
        Ok(())
    }

    fn gains_from(&self, kernels: &Kernels, parallel: &Branches) -> Result<bool> {
        let (device, gpu) = (&self.device, &self.device.gpu);
        let (_quiet, trial) = (device.quiet(), Trial::new(self)?);
        let bound = self.bind(kernels, &trial.workspace, &trial.ports)?;
        let graphs = [kernels.branches.graph(gpu, &bound)?, parallel.graph(gpu, &bound)?];
        // SAFETY: the trial owns the memory, and `kernels` are borrowed.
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

impl Kernels {
    fn serial(list: Vec<Kernel>) -> Self {
        Self {
            branches: Branches::serial(list.len()),
            list,
            choices: Vec::new(),
            notes: Vec::new(),
            is_stale: false,
        }
    }
}

/// Memory with invented inputs, to time kernels in.
pub struct Trial {
    pub stream: Stream,
    pub workspace: Workspace,
    pub ports: Vec<Address>,
}

impl Trial {
    pub fn new(Uploaded { device, plan, examples, .. }: &Uploaded) -> Result<Self> {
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
