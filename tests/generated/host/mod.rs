//! Runs kernels' text on the host, against the naive evaluator. The headers here emulate what only a GPU has.

mod batch;
mod memory;

use itertools::Itertools;
use libtest_mimic::Trial;
use std::process::Command;
use truexec_codegen::{Generator, Launch, Machine, Tactic};
use truexec_plan::{Kernel, Plan};
use truexec_tests::Case;

/// So few that a persistent CTA has several tiles.
const SM_COUNT: usize = 2;
/// The cases of one run of the C++ compiler.
const BATCH: usize = 12;
/// One batch in this many is run. `TRUEXEC_TEST_ALL_KERNELS` asks for all.
const SAMPLED: usize = 3;
/// No scan, sort or scatter has more tactics.
const MAX_ROW_TACTICS: usize = 9;

/// Cases that run on emulated tensor cores.
struct Emulated {
    architecture: u32,
    /// How their names start.
    families: &'static [&'static str],
    /// One in this many is run, unless all are asked for.
    sampled: usize,
}

const EMULATED: [Emulated; 5] = [
    Emulated { architecture: 86, families: &["mixed/", "live/mixed/"], sampled: 2 },
    Emulated { architecture: 90, families: &["mixed/", "live/mixed/"], sampled: 1 },
    Emulated {
        architecture: 80,
        families: &["attention/", "step/", "packed/", "live/attention/", "live/queries/"],
        sampled: 1,
    },
    Emulated { architecture: 89, families: &["matmul/", "conv/", "gemv/"], sampled: 11 },
    Emulated { architecture: 90, families: &["matmul/", "conv/", "live/matmul/", "live/conv/"], sampled: 7 },
];

pub fn trials() -> Vec<Trial> {
    let missing = Command::new("c++").arg("--version").output().is_err().then_some("a C++ compiler");
    let runs_all = std::env::var_os("TRUEXEC_TEST_ALL_KERNELS").is_some();
    let (rows, cases): (Vec<_>, Vec<_>) = truexec_tests::cases().into_iter().partition(is_of_rows);
    let count = cases.len().div_ceil(BATCH);
    // Cases are dealt like cards, so that every batch has some of each kind.
    let batches = cases.into_iter().enumerate().into_group_map_by(|(number, _)| number % count);
    let batches = batches.into_iter().sorted_by_key(|(number, _)| *number);
    let batches = batches.step_by(if runs_all { 1 } else { SAMPLED }).map(|(number, cases)| {
        crate::trial(format!("host/{number:02}"), missing, move || {
            let picks = cases.iter().enumerate().map(|(position, (number, case))| (case, number + position));
            batch::run(picks, without_tensor_cores)
        })
    });
    let picks = if runs_all { 0..2 * MAX_ROW_TACTICS } else { 0..2 };
    let rows = rows.into_iter().map(|case| {
        let picks = picks.clone().filter(|&pick| pick == 0 || pick % 2 == 1);
        crate::trial(format!("host/{}", case.name), missing, move || {
            batch::run(picks.map(|pick| (&case, pick)), without_tensor_cores)
        })
    });
    let emulated = EMULATED.iter().flat_map(|emulated| emulated.trials(missing, runs_all));
    batches.chain(rows).chain(emulated).collect()
}

impl Emulated {
    fn trials(&self, missing: Option<&str>, runs_all: bool) -> Vec<Trial> {
        let &Self { architecture, families, sampled } = self;
        let is_member = |case: &Case| {
            families.iter().any(|family| case.name.starts_with(family)) && !case.name.ends_with("/fp32")
        };
        let cases =
            truexec_tests::cases().into_iter().filter(is_member).step_by(if runs_all { 1 } else { sampled });
        let trial = |(number, case): (usize, Case)| {
            crate::trial(format!("host/sm_{architecture}/{}", case.name), missing, move || {
                let (plan, machine) = (case.plan(&case.graph()?.0)?, Machine::new(architecture, SM_COUNT));
                let generator = Generator::new(&plan, machine);
                let tactics =
                    plan.kernels.iter().map(|kernel| emulated_launches(&generator, kernel).len()).max();
                let picks = (number..).take(tactics.filter(|_| runs_all).unwrap_or(1).max(1));
                batch::run(picks.map(|pick| (&case, pick)), |plan, pick| {
                    with_tensor_cores(plan, machine, pick)
                })
            })
        };
        cases.enumerate().map(trial).collect()
    }
}

/// One for each tactic on tensor cores that the headers can run.
fn emulated_launches(generator: &Generator, kernel: &Kernel) -> Vec<Launch> {
    let is_emulated =
        |tactic: &Tactic| tactic.uses_tensor_cores() && !matches!(tactic, Tactic::AttentionWgmma(_));
    let launches = generator
        .tactics(kernel)
        .into_iter()
        .filter(is_emulated)
        .map(|tactic| generator.launch(kernel, tactic));
    launches.filter(|launch| launch.grid.cluster == 1).collect()
}

/// A kernel that has no such tactic is plain.
fn with_tensor_cores(plan: &Plan, machine: Machine, number: usize) -> Vec<Launch> {
    let generator = Generator::new(plan, machine);
    let launch = |kernel| {
        let picked = emulated_launches(&generator, kernel).into_iter().cycle().nth(number);
        picked.unwrap_or_else(|| generator.launch(kernel, Tactic::Plain))
    };
    plan.kernels.iter().map(launch).collect()
}

/// These kernels use no tensor cores, so a host can check each of them: plain, and with the best tactic or with all.
fn is_of_rows(case: &Case) -> bool {
    ["scan/", "sort/", "scatter/", "selection/"].iter().any(|family| case.name.starts_with(family))
}

/// Every other case gets plain kernels, and the rest one of the other tactics that a host can run.
/// Those of every third case are generic.
fn without_tensor_cores(plan: &Plan, number: usize) -> Vec<Launch> {
    let generator = Generator::new(plan, Machine::new(75, SM_COUNT));
    let generator = if number.is_multiple_of(3) { generator.generic() } else { generator };
    let launch = |kernel: &Kernel| {
        let tactics =
            generator.tactics(kernel).into_iter().filter(|tactic| !tactic.uses_tensor_cores()).collect_vec();
        let tactic = tactics.iter().cycle().nth(number / 2).filter(|_| number % 2 == 1);
        generator.launch(kernel, tactic.copied().unwrap_or(Tactic::Plain))
    };
    plan.kernels.iter().map(launch).collect()
}
