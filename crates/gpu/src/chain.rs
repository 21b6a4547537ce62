//! Decides among close tactics by timing the whole plan.
//!
//! A kernel that follows itself does not show how it shares the SMs with its real neighbours,
//! what it finds in L2, or what its power draw does to the clock.

use crate::branches::Branches;
use crate::finalists::winner;
use crate::kernel::Bound;
use crate::timer::Timer;
use crate::tune::Tuner;
use crate::workspace::Addresses;
use anyhow::Result;
use itertools::Itertools;
use std::time::{Duration, Instant};
use truexec_backend::{OnProgress, Progress};
use truexec_codegen::Tactic;
use truexec_cuda::Stream;

const BUDGET: Duration = Duration::from_secs(3);
/// A short plan is run more often, since a microsecond of noise is as much as its tactics differ by.
const MS_PER_TACTIC: f64 = 8.0;

/// Tries each problem's finalists in turn, the problems that take the most time first, until the budget is spent.
pub fn refine(tuner: &mut Tuner, stream: &Stream, addresses: &Addresses, progress: OnProgress) -> Result<()> {
    let (device, counts) = (tuner.library.device, tuner.problem_of.iter().copied().counts());
    let total_ms = |number: &usize| tuner.problems[*number].finalists[0].ms * counts[number] as f64;
    let open = tuner.problems.iter().positions(|problem| problem.finalists.len() > 1);
    let open = open.sorted_by(|a, b| total_ms(b).total_cmp(&total_ms(a))).collect_vec();
    if open.is_empty() || tuner.problem_of.len() < 3 {
        return Ok(());
    }
    let (gpu, serial) = (&device.gpu, Branches::serial(tuner.problem_of.len()));
    let bind = |position| tuner.chosen(position)?.bind_in_chain(gpu, addresses, position);
    let mut chain: Vec<_> = (0..tuner.problem_of.len()).map(bind).try_collect()?;
    let plan_ms: f64 = open.iter().map(total_ms).sum();
    let rounds = (MS_PER_TACTIC / plan_ms).clamp(3.0, 15.0) as usize;
    let (timer, started) = (Timer::new(gpu, stream)?, Instant::now());
    for (done, &number) in open.iter().enumerate().take_while(|_| started.elapsed() < BUDGET) {
        progress(Progress::new("Tuning the chain", done, open.len()));
        let tactics =
            tuner.problems[number].finalists.iter().map(|finalist| finalist.candidate).collect_vec();
        let mut chains = vec![chain];
        for &tactic in &tactics[1..] {
            chains.push(with_tactic(tuner, addresses, &chains[0], number, tactic)?);
        }
        let graphs: Vec<_> = chains.iter().map(|chain| serial.graph(gpu, chain)).try_collect()?;
        // SAFETY: the addresses are borrowed, and the chains keep their kernels loaded.
        let times = unsafe { timer.samples(&graphs, rounds) }?;
        let best = winner(&times);
        for (tactic, times) in tactics.iter().zip(&times).filter(|_| device.settings.logs) {
            eprintln!("chain\t{number}\t{tactic}\t{times:.4?} ms");
        }
        tuner.problems[number].choice = Some(tactics[best]);
        chain = chains.swap_remove(best);
    }
    Ok(())
}

fn with_tactic(
    tuner: &Tuner,
    addresses: &Addresses,
    chain: &[Bound],
    problem: usize,
    tactic: Tactic,
) -> Result<Vec<Bound>> {
    let (gpu, mut chain) = (&tuner.library.device.gpu, chain.to_vec());
    for position in tuner.problem_of.iter().positions(|&problem_of| problem_of == problem) {
        chain[position] = tuner.kernel(position, tactic)?.bind_in_chain(gpu, addresses, position)?;
    }
    Ok(chain)
}
