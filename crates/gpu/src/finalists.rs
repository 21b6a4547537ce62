//! The tuner's decisions, apart from the GPU that times for it.

use anyhow::Result;
use itertools::Itertools;

const MAX_FINALISTS: usize = 6;
/// A tactic this many times slower than the best when alone will not beat it among other kernels.
const CLOSE: f64 = 1.25;
/// What is this many times slower than the best is not timed again.
const HOPELESS: f64 = 1.3;

/// A candidate with the time that it took.
pub struct Timed<T> {
    pub candidate: T,
    pub ms: f64,
}

/// The sorted times of each of `count` candidates. They take turns, so that a change of clocks hits all alike.
pub fn race(
    count: usize,
    rounds: usize,
    mut time: impl FnMut(usize) -> Result<f64>,
) -> Result<Vec<Vec<f64>>> {
    let mut times = vec![Vec::new(); count];
    let min = |times: &[f64]| times.iter().copied().fold(f64::INFINITY, f64::min);
    for round in 0..rounds {
        // One slow sample may be chance.
        let bar = if round < 2 { f64::INFINITY } else { HOPELESS * min(&times.concat()) };
        for (candidate, times) in times.iter_mut().enumerate().filter(|(_, times)| min(times) <= bar) {
            times.push(time(candidate)?);
        }
    }
    times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
    Ok(times)
}

/// The right candidates that come close to the fastest right one, that one first. No others are checked.
pub fn finalists<T>(
    timed: impl IntoIterator<Item = Timed<T>>,
    mut is_right: impl FnMut(&T) -> Result<bool>,
) -> Result<Vec<Timed<T>>> {
    let mut finalists = Vec::<Timed<T>>::new();
    for next in timed.into_iter().sorted_by(|a, b| a.ms.total_cmp(&b.ms)) {
        if finalists.len() == MAX_FINALISTS || finalists.first().is_some_and(|best| next.ms > CLOSE * best.ms)
        {
            break;
        }
        if is_right(&next.candidate)? {
            finalists.push(next);
        }
    }
    Ok(finalists)
}

/// The winner of a [`race`] whose first candidate is the incumbent. A clock that a power limit moves about must
/// not decide, so most of a challenger's runs have to be faster than most of the incumbent's; of three, all.
pub fn winner(times: &[Vec<f64>]) -> usize {
    let ignored = |times: &[f64]| (times.len() - 1) * 2 / 5;
    let slow = times.iter().map(|times| times[times.len() - 1 - ignored(times)]).enumerate();
    let challengers = slow.filter(|&(_, time)| time < times[0][ignored(&times[0])]);
    challengers.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(winner, _)| winner)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A timer that gives each candidate's scripted times in order, and notes who was timed.
    fn scripted(script: &[&[f64]], rounds: usize) -> (Vec<Vec<f64>>, String) {
        let (mut times, mut order) = (script.iter().map(|times| times.iter()).collect_vec(), String::new());
        let timer = |candidate: usize| {
            order += &candidate.to_string();
            Ok(*times[candidate].next().expect("the candidate was timed too often"))
        };
        (race(script.len(), rounds, timer).unwrap(), order)
    }

    #[test]
    fn candidates_take_turns_and_the_hopeless_drop_out() {
        let (times, order) = scripted(&[&[1.0, 1.1, 0.9, 1.0], &[2.0, 1.4], &[5.0, 1.1, 1.2, 1.1]], 4);
        assert_eq!(order, "0120120202");
        assert_eq!(times[0], [0.9, 1.0, 1.0, 1.1]);
    }

    #[test]
    fn a_fast_wrong_tactic_neither_wins_nor_sets_the_bar() {
        let times = [("slow", 9.0), ("close", 2.4), ("wrong", 1.0), ("best", 2.0), ("far", 2.6)];
        let mut checked = Vec::new();
        let found = finalists(times.map(|(candidate, ms)| Timed { candidate, ms }), |&name| {
            checked.push(name);
            Ok(name != "wrong")
        });
        assert_eq!(found.unwrap().iter().map(|timed| timed.candidate).collect_vec(), ["best", "close"]);
        assert_eq!(checked, ["wrong", "best", "close"]);
    }

    #[test]
    fn there_are_few_finalists_and_none_if_all_are_wrong() {
        let equals = || (0..9).map(|candidate| Timed { candidate, ms: 1.0 });
        assert_eq!(finalists(equals(), |_| Ok(true)).unwrap().len(), MAX_FINALISTS);
        assert!(finalists(equals(), |_| Ok(false)).unwrap().is_empty());
    }

    #[test]
    fn a_rising_clock_does_not_unseat_the_incumbent() {
        let (drifting, _) = scripted(&[&[1.05, 1.03, 1.01], &[1.04, 1.02, 1.00]], 3);
        assert_eq!(winner(&drifting), 0);
        let (faster, _) = scripted(&[&[1.05, 1.03, 1.01], &[1.00, 0.99, 0.98], &[0.97, 0.96, 0.95]], 3);
        assert_eq!(winner(&faster), 2);
    }

    #[test]
    fn among_many_runs_one_outlier_decides_nothing() {
        let (times, _) =
            scripted(&[&[1.0, 1.0, 0.9, 1.0, 1.0, 1.0], &[0.98, 0.98, 0.98, 1.2, 0.98, 0.98]], 6);
        assert_eq!(winner(&times), 1);
    }
}
