//! Generic kernels, which take an input's sizes as parameters, so that a new shape compiles nothing.
//!
//! Their text still differs with what no parameter can say, such as the width of a vector or whether a window
//! reaches the padding. So a build compiles them for a sample of its range's shapes.

use crate::cache::Key;
use crate::kernel::Kernel;
use crate::library::{Library, Module};
use anyhow::Result;
use itertools::Itertools;
use rayon::prelude::*;
use std::collections::HashSet;
use std::sync::Arc;
use truexec_backend::OnProgress;
use truexec_codegen::{Generator, Machine, Tactic};
use truexec_plan::{Plan, Work};

/// A sampled kernel is served well enough by any of its first so many tactics.
const GOOD_TACTICS: usize = 6;

/// Compiles what gives every kernel of `plans` a good tactic.
pub fn compile(
    plans: &[Plan],
    machine: Machine,
    library: &Library,
    progress: OnProgress,
) -> Result<Vec<Arc<Module>>> {
    let (mut known, mut sources) = (HashSet::<Key>::new(), Vec::new());
    for plan in plans {
        let generator = Generator::new(plan, machine).generic();
        let choices = |kernel: &truexec_plan::Kernel| {
            let source = |tactic| generator.launch(kernel, tactic).source;
            let good = generator.tactics(kernel).into_iter().take(GOOD_TACTICS).map(source).collect_vec();
            // A plain kernel has no vectors, and so the same text at the most sizes.
            let last_resort = matches!(kernel.work, Work::Fused(_)).then(|| vec![source(Tactic::Plain)]);
            [good].into_iter().chain(last_resort)
        };
        for mut any_of in plan.kernels.par_iter().flat_map_iter(choices).collect::<Vec<_>>() {
            if any_of.iter().all(|source| !known.contains(&library.key_of(source))) {
                known.insert(library.key_of(&any_of[0]));
                sources.push(any_of.swap_remove(0));
            }
        }
    }
    library.get_all(&sources, progress)
}

/// Each of a plan's kernels with the best tactic that is loaded, or else with one that compiles quickly.
pub fn kernels(plan: &Plan, machine: Machine, library: &Library) -> Result<Vec<Kernel>> {
    let generator = Generator::new(plan, machine).generic();
    let choose = |kernel: &truexec_plan::Kernel| {
        let tactics = generator.tactics(kernel);
        let launch = |tactic| (tactic, generator.launch(kernel, tactic));
        let mut all = tactics.iter().copied().chain([Tactic::Plain]).map(launch);
        let loaded = all.find_map(|(tactic, launch)| Some((tactic, library.loaded(&launch.source)?, launch)));
        let (tactic, module, launch) = match loaded {
            Some(loaded) => loaded,
            None => {
                let good = tactics.into_iter().take(GOOD_TACTICS);
                let (tactic, launch) =
                    launch(good.min_by_key(|tactic| tactic.is_slow_to_compile()).unwrap_or(Tactic::Plain));
                (tactic, library.get(&launch.source)?, launch)
            }
        };
        Kernel::new(&library.device.gpu, machine, tactic, launch, module)
    };
    plan.kernels.par_iter().map(choose).collect()
}
