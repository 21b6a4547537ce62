//! What must hold of every tactic of every case, as far as its text shows.

use anyhow::{Result, ensure};
use itertools::Itertools;
use libtest_mimic::Trial;
use std::collections::HashSet;
use truexec_codegen::{Generator, Machine, Tactic};
use truexec_plan::Kernel;

/// So few that the cases give a persistent CTA several tiles, as `TRUEXEC_TUNING=sms=3` has it on a GPU.
const FEW_SMS: usize = 3;

pub fn trials() -> Vec<Trial> {
    let expectations = [
        (Machine::new(80, 108), &["mma", "flash mma", "row reduce"][..]),
        (Machine::new(90, 132), &["split-K", "multicast", "CTAs/SM", "halo", "split-KV", "cluster 8"]),
        (Machine::new(90, FEW_SMS), &["ping-pong", "ping-pong, multicast", "simt"]),
    ];
    let trial = |(machine, features): (Machine, &'static [&str])| {
        let name = format!("tactics/sm_{}/{}_sms", machine.architecture, machine.sm_count);
        crate::trial(name, None, move || check(machine, features))
    };
    expectations.map(trial).into()
}

/// `features` are parts of tactics' names that some case must be offered, or no test on a GPU could reach them.
fn check(machine: Machine, features: &[&str]) -> Result<()> {
    let (prelude, mut seen) = (truexec_codegen::prelude(), HashSet::new());
    for case in truexec_tests::cases() {
        let plan = case.plan(&case.graph()?.0)?;
        let generator = Generator::new(&plan, machine);
        for kernel @ Kernel { work, .. } in &plan.kernels {
            let tactics = generator.tactics(kernel).into_iter().chain([Tactic::Plain]).unique().collect_vec();
            // Engine files and the cache know a tactic by its name alone.
            let twins = tactics.iter().map(Tactic::to_string).duplicates().collect_vec();
            ensure!(twins.is_empty(), "the {work} of {} has several tactics named {twins:?}", case.name);
            for tactic in tactics
                .into_iter()
                .filter(|tactic| seen.insert(format!("{}: {tactic}", work.problem().kind())))
            {
                let source = &generator.launch(kernel, tactic).source[prelude.len()..];
                for call in ["pdl_trigger();", "pdl_wait();"] {
                    ensure!(source.contains(call), "the {work} as `{tactic}` never calls {call}");
                }
            }
        }
    }
    for feature in features {
        ensure!(
            seen.iter().any(|name| name.contains(feature)),
            "no case is offered a tactic with `{feature}`"
        );
    }
    Ok(())
}
