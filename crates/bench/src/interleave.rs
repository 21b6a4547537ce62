//! Two engines measured in turns, so that whatever slows the machine slows both.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use truexec_report::{Comparison, Report, Stop, Verdict};
use truexec_stats::{Ratio, median};

use crate::bench::{Bench, wall_seconds};
use crate::options::{Length, Options};
use crate::phase::elapsed_ms;
use crate::telemetry::Sensors;

/// Short enough that clocks and temperature hardly change within a round.
const TURN: Duration = Duration::from_millis(20);
/// The requests of a data set differ, so a turn is a count of them, and both sides get the same ones.
const REPLAYED_IN_A_TURN: usize = 5;
const MIN_ROUNDS: usize = 16;
/// With fewer, the ratio has no interval at all.
const MIN_ROUNDS_WHEN_SLOW: usize = 6;
const MAX_MS: f64 = 10_000.0;

/// Compares two engines over rounds in which each has a short turn. A change below `threshold`, such as
/// 0.02, does not count.
///
/// By default it runs until the verdict is clear, or for about ten seconds. [`Length::Iterations`] counts
/// rounds here.
pub fn interleave(
    base: &mut Bench,
    new: &mut Bench,
    options: &Options,
    threshold: f64,
) -> Result<Comparison> {
    let mut sides = [(base.prepare(options)?, base), (new.prepare(options)?, new)];
    let (rounds, telemetry) = Sensors::open(&sides[1].0.device).watch(|| {
        sides.iter_mut().try_for_each(|(report, bench)| bench.warm_up(&report.load, options).map(drop))?;
        let (began, mut rounds) = (Instant::now(), Vec::new());
        while !is_enough(&rounds, elapsed_ms(began), options.length, threshold) {
            // Taking turns to go first cancels any advantage of the place.
            let mut medians = [None; 2];
            for side in if rounds.len() % 2 == 0 { [0, 1] } else { [1, 0] } {
                let (report, bench) = &mut sides[side];
                medians[side] = take_turn(bench, report, began, options)?;
            }
            let [Some(base_ms), Some(new_ms)] = medians else { break };
            rounds.push((base_ms, new_ms));
        }
        Ok((began, rounds))
    })?;
    ensure!(!rounds.is_empty(), "interrupted before both had a turn");

    let [base, new] = sides.map(|(mut report, bench)| {
        report.telemetry.clone_from(&telemetry);
        report.stop = options.interrupt.is_raised().then_some(Stop::Interrupted);
        bench.conclude(report, options)
    });
    Comparison::of_rounds(&base?, &new?, &rounds, threshold)
}

fn is_enough(rounds: &[(f64, f64)], elapsed_ms: f64, length: Length, threshold: f64) -> bool {
    match length {
        Length::Iterations(count) => rounds.len() >= count,
        Length::AtLeast(time, count) => {
            rounds.len() >= count.max(1) && elapsed_ms >= 1e3 * time.as_secs_f64()
        }
        Length::Settled if elapsed_ms >= MAX_MS => rounds.len() >= MIN_ROUNDS_WHEN_SLOW,
        // Every look at the verdict is another chance to be fooled, so they are few.
        Length::Settled => {
            let is_clear = |ratio: Ratio| ratio.verdict(threshold) != Verdict::Inconclusive;
            rounds.len() >= MIN_ROUNDS
                && rounds.len().is_power_of_two()
                && Ratio::of_pairs(rounds).is_some_and(is_clear)
        }
    }
}

/// Adds one turn's samples to `report`, and returns their median compute time.
fn take_turn(
    bench: &mut Bench,
    report: &mut Report,
    began: Instant,
    options: &Options,
) -> Result<Option<f64>> {
    let length = match bench.traffic {
        Some(_) => Length::Iterations(REPLAYED_IN_A_TURN.max(report.load.streams)),
        None => Length::AtLeast(TURN, report.load.streams),
    };
    let turn = bench.burst(&report.load, length, options)?;
    *report.wall_seconds.get_or_insert(0.0) += wall_seconds(&turn.samples, report.load.arrivals);
    let offset_ms = 1e3 * (turn.began - began).as_secs_f64();
    for mut sample in turn.samples.iter().copied() {
        (sample.start_ms, sample.end_ms) = (sample.start_ms + offset_ms, sample.end_ms + offset_ms);
        report.samples.push(sample);
    }
    Ok(median(turn.samples.iter().map(|sample| sample.compute_ms)))
}
