//! Chooses each kernel's tactic by timing the promising ones, on the activations of a real run.

use crate::cache::{Key, key};
use crate::check::{Reference, comparison_source};
use crate::finalists::{Timed, finalists};
use crate::kernel::{Kernel, Placement};
use crate::library::{Library, Module};
use crate::timer::Timer;
use crate::workspace::Addresses;
use anyhow::{Context, Result, bail};
use itertools::Itertools;
use rayon::prelude::*;
use std::collections::HashMap;
use std::sync::Arc;
use truexec_backend::{OnProgress, Progress};
use truexec_codegen::{Field, Generator, Machine, Tactic};
use truexec_cuda::Stream;
use truexec_plan::{Plan, Work};

const KIND: &str = "tactics";
const CANDIDATES: usize = 18;
const ROUNDS: usize = 3;

/// The kernels that differ only in their addresses and scales, and so share a tactic.
pub struct Problem {
    pub key: Key,
    /// The first such kernel.
    position: usize,
    /// What is still to be timed; or, once there is a choice, nothing.
    candidates: Vec<Tactic>,
    pub choice: Option<Tactic>,
    /// If it was tuned in this build: the right tactics that came close, the best first.
    pub finalists: Vec<Timed<Tactic>>,
}

pub struct Tuner<'a> {
    plan: &'a Plan,
    machine: Machine,
    pub library: &'a Library<'a>,
    pub problems: Vec<Problem>,
    /// For each kernel, its problem.
    pub problem_of: Vec<usize>,
    /// Keeps what has been compiled loaded.
    modules: Vec<Arc<Module>>,
    pub notes: Vec<String>,
}

impl<'a> Tuner<'a> {
    /// Groups the kernels into problems, and looks up earlier choices.
    pub fn new(plan: &'a Plan, machine: Machine, library: &'a Library) -> Self {
        let mut tuner = Self {
            plan,
            machine,
            library,
            problems: vec![],
            problem_of: vec![],
            modules: vec![],
            notes: vec![],
        };
        let keys: Vec<_> = plan.kernels.par_iter().map(|kernel| tuner.key(kernel)).collect();
        let firsts = (0..keys.len()).unique_by(|&position| keys[position]).collect_vec();
        tuner.problems = firsts.par_iter().map(|&position| tuner.problem(position, keys[position])).collect();
        let numbers: HashMap<_, _> = tuner.problems.iter().map(|problem| problem.key).zip(0..).collect();
        tuner.problem_of = keys.iter().map(|key| numbers[key]).collect();
        tuner
    }

    /// Whether any choice must still be made by timing.
    pub fn has_work(&self) -> bool {
        self.problems.iter().any(|problem| problem.choice.is_none())
    }

    /// Settles every problem without timing, on a good tactic that is compiled already, or else soon will be.
    pub fn guess(&mut self) {
        let (generator, library, plan) = (self.generator(), self.library, self.plan);
        let guess = |problem: &mut Problem| {
            let (kernel, candidates) =
                (&plan.kernels[problem.position], std::mem::take(&mut problem.candidates));
            let compiled =
                |&tactic: &Tactic| Some((tactic, library.find(&generator.launch(kernel, tactic).source)?));
            let (tactic, module) = candidates.iter().find_map(compiled).unzip();
            let quickest = candidates.into_iter().min_by_key(|tactic| tactic.is_slow_to_compile());
            problem.choice = problem.choice.or(tactic).or(quickest);
            module
        };
        self.modules = self.problems.par_iter_mut().filter_map(guess).collect();
    }

    /// Compiles, in parallel, all that tuning and running will need.
    pub fn compile(&mut self, progress: OnProgress) -> Result<()> {
        let generator = self.generator();
        let sources_of = |problem: &Problem| {
            let kernel = &self.plan.kernels[problem.position];
            let checked = problem.choice.is_none().then(|| kernel.writes()).into_iter().flatten();
            let tactics = problem.candidates.iter().copied().chain([problem.choice.unwrap_or(Tactic::Plain)]);
            let sources = tactics.map(|tactic| generator.launch(kernel, tactic).source);
            sources.chain(checked.map(|id| comparison_source(self.plan[id].dtype))).collect_vec()
        };
        let sources: Vec<_> = self.problems.par_iter().flat_map_iter(sources_of).collect();
        self.modules = self.library.get_all(&sources, progress)?;
        Ok(())
    }

    /// Runs the plan once, and tunes each open problem when its turn comes.
    pub fn tune(&mut self, stream: &Stream, addresses: &Addresses, progress: OnProgress) -> Result<()> {
        let device = self.library.device;
        let last = self
            .problems
            .iter()
            .rfind(|problem| problem.choice.is_none())
            .map_or(0, |last| last.position + 1);
        for position in 0..last {
            progress(Progress::new("Tuning", position, last));
            let number = self.problem_of[position];
            if self.problems[number].choice.is_none() {
                let kernel = &self.plan.kernels[position];
                let place = || format!("in the {} of {}", kernel.work, kernel.origins.join(", "));
                let finalists = self.finalists(number, stream, addresses).with_context(place)?;
                self.problems[number].choice =
                    Some(finalists.first().map_or(Tactic::Plain, |best| best.candidate));
                self.problems[number].finalists = finalists;
            }
            let bound = self.chosen(position)?.bind(&device.gpu, addresses, Placement::default())?;
            // SAFETY: the addresses are borrowed until the stream is idle.
            unsafe { bound.launch(stream, false) }?;
        }
        stream.synchronize()
    }

    /// Puts the choices that this build made into the cache.
    pub fn remember(&self) {
        for problem in self.problems.iter().filter(|problem| !problem.finalists.is_empty()) {
            let name = problem.choice.unwrap_or(Tactic::Plain).to_string();
            self.library.device.cache.put(KIND, &problem.key, name.as_bytes());
        }
    }

    /// The kernel at `position` with its problem's tactic.
    pub fn chosen(&self, position: usize) -> Result<Kernel> {
        self.kernel(position, self.problems[self.problem_of[position]].choice.unwrap_or(Tactic::Plain))
    }

    fn finalists(
        &mut self,
        number: usize,
        stream: &Stream,
        addresses: &Addresses,
    ) -> Result<Vec<Timed<Tactic>>> {
        let (device, candidates) =
            (self.library.device, std::mem::take(&mut self.problems[number].candidates));
        let (position, settings) = (self.problems[number].position, device.settings);
        let kernels: Vec<_> = candidates.iter().map(|&tactic| self.kernel(position, tactic)).try_collect()?;
        let bound: Vec<_> = kernels
            .iter()
            .map(|kernel| kernel.bind(&device.gpu, addresses, Placement::default()))
            .try_collect()?;
        let reference = Reference::new(
            self.library,
            stream,
            addresses,
            position,
            &self.kernel(position, Tactic::Plain)?,
        )?;
        for kernel in kernels.iter().filter(|_| settings.checks_all) {
            if let Some(fault) =
                reference.fault_of(kernel).with_context(|| format!("with `{}`", kernel.tactic))?
            {
                bail!("the tactic `{}` is wrong: {fault}", kernel.tactic);
            }
        }
        let rounds = if settings.checks_all { 1 } else { ROUNDS };
        // SAFETY: the addresses are borrowed.
        let times = unsafe { Timer::new(&device.gpu, stream)?.kernels(&bound.iter().collect_vec(), rounds) }?;
        let work = &self.plan.kernels[position].work;
        for (kernel, time) in kernels.iter().zip(&times).filter(|_| settings.logs) {
            eprintln!("tuning\t{position}\t{work}\t{}\t{:.2} us", kernel.tactic, time * 1e3);
        }
        let timed = kernels.iter().zip(times).map(|(candidate, ms)| Timed { candidate, ms });
        let finalists = finalists(timed, |kernel| {
            let fault = reference.fault_of(kernel)?;
            let note = |fault| format!("the {work} does not use the tactic `{}`: {fault}", kernel.tactic);
            self.notes.extend(fault.as_ref().map(note));
            Ok(fault.is_none())
        })?;
        Ok(finalists.iter().map(|timed| Timed { candidate: timed.candidate.tactic, ms: timed.ms }).collect())
    }

    fn generator(&self) -> Generator<'a> {
        Generator::new(self.plan, self.machine)
    }

    /// The kernel at `position` with any tactic.
    pub fn kernel(&self, position: usize, tactic: Tactic) -> Result<Kernel> {
        let launch = self.generator().launch(&self.plan.kernels[position], tactic);
        let module = self.library.get(&launch.source)?;
        Kernel::new(&self.library.device.gpu, self.machine, tactic, launch, module)
    }

    /// The plain kernel's text and sizes say all that matters about a problem.
    fn key(&self, kernel: &truexec_plan::Kernel) -> Key {
        let plain = self.generator().launch(kernel, Tactic::Plain);
        let is_size = |field: &&Field| matches!(field, Field::Int(_) | Field::Long(_) | Field::Divisor(_));
        let sizes = plain.fields.iter().filter(is_size).collect_vec();
        let constants = kernel.work.operands().iter().map(|&id| self.plan[id].is_constant()).collect_vec();
        let facts = format!("{:?} {:?} {sizes:?} {constants:?}", self.machine, plain.grid);
        key(&[env!("CARGO_PKG_VERSION"), &self.library.device.gpu.properties().name, &facts, &plain.source])
    }

    fn problem(&self, position: usize, key: Key) -> Problem {
        let (device, tactics) = (self.library.device, self.generator().tactics(&self.plan.kernels[position]));
        let earlier = self.library.choice(KIND, &key);
        let is_earlier = |tactic: &Tactic| earlier == Some(tactic.to_string());
        let is_trivial = !device.settings.checks_all && is_one_launch(&self.plan.kernels[position].work);
        let lone_plain = (is_trivial || tactics == [Tactic::Plain]).then_some(Tactic::Plain);
        let choice = tactics.iter().copied().chain([Tactic::Plain]).find(is_earlier).or(lone_plain);
        let count = if choice.is_some() { 0 } else { device.settings.candidates.unwrap_or(CANDIDATES) };
        let candidates = match device.settings.checks_all {
            true => fastrand::Rng::with_seed(key[0].into()).choose_multiple(tactics, count),
            false => tactics.into_iter().take(count).collect(),
        };
        Problem { key, position, candidates, choice, finalists: Vec::new() }
    }
}

/// Whether the work is so little that any tactic takes just the time of a launch.
fn is_one_launch(work: &Work) -> bool {
    matches!(work, Work::Fused(fused) if fused.columns <= 16 && fused.rows * fused.columns <= 4096)
}
