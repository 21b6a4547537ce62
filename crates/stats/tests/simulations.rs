//! Seeded simulations: the intervals and verdicts keep their promises under each kind of noise.

use std::f64::consts::TAU;

use fastrand::Rng;
use truexec_stats::{Progress, Ratio, Series, StoppingRule, Verdict};

const RUNS: u64 = 200;

#[derive(Clone, Copy, Debug)]
enum Noise {
    Independent,
    /// AR(1) with rho 0.9.
    Correlated,
    /// Cauchy, which has no variance at all.
    HeavyTailed,
}

const NOISES: [Noise; 3] = [Noise::Independent, Noise::Correlated, Noise::HeavyTailed];

fn normal(random: &mut Rng) -> f64 {
    (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (TAU * random.f64()).cos()
}

/// Times whose true median is `median`, with a spread of 3%.
fn times(noise: Noise, median: f64, count: usize, random: &mut Rng) -> Vec<f64> {
    let mut state = normal(random);
    let mut next = || match noise {
        Noise::Independent => normal(random),
        Noise::Correlated => {
            state = 0.9 * state + (1.0f64 - 0.81).sqrt() * normal(random);
            state
        }
        Noise::HeavyTailed => (normal(random) / normal(random)).max(-10.0),
    };
    (0..count).map(|_| median * (1.0 + 0.03 * next())).collect()
}

/// The share of seeded runs for which `holds` is true.
fn share(holds: impl Fn(&mut Rng) -> bool) -> f64 {
    (0..RUNS).filter(|&seed| holds(&mut Rng::with_seed(seed))).count() as f64 / RUNS as f64
}

fn covers(values: &[f64], fraction: f64, truth: f64) -> bool {
    Series::new(values).unwrap().interval(fraction).unwrap().contains(truth)
}

fn verdict(noise: Noise, slowdown: f64, threshold: f64, random: &mut Rng) -> Verdict {
    let [base, new] = [1.0, slowdown].map(|median| {
        let values = times(noise, median, 1000, random);
        let series = Series::new(&values).unwrap();
        (series.median(), series.median_interval())
    });
    Ratio::of_medians(base, new).verdict(threshold)
}

#[test]
fn the_interval_covers_the_true_median() {
    for noise in NOISES {
        for count in [200, 1000] {
            let coverage = share(|random| covers(&times(noise, 1.0, count, random), 0.5, 1.0));
            assert!(coverage >= 0.9, "{noise:?}, {count} samples: {coverage}");
        }
    }
}

#[test]
fn the_interval_covers_the_true_p90() {
    for noise in [Noise::Independent, Noise::Correlated] {
        let coverage = share(|random| covers(&times(noise, 1.0, 1000, random), 0.9, 1.0 + 0.03 * 1.281_552));
        assert!(coverage >= 0.9, "{noise:?}: {coverage}");
    }
}

#[test]
fn stopping_on_a_tight_interval_does_not_spoil_it() {
    for noise in NOISES {
        let coverage = share(|random| {
            let values = times(noise, 1.0, 2400, random);
            let stops = |&count: &usize| {
                StoppingRule::default().judge(&values[..count], count as f64 / 240.0) != Progress::Continue
            };
            covers(&values[..(300..=2400).step_by(100).find(stops).unwrap()], 0.5, 1.0)
        });
        assert!(coverage >= 0.9, "{noise:?}: {coverage}");
    }
}

#[test]
fn equal_runs_raise_few_alarms_even_with_no_threshold() {
    for noise in NOISES {
        let alarms =
            share(|random| matches!(verdict(noise, 1.0, 0.0, random), Verdict::Faster | Verdict::Slower));
        assert!(alarms <= 0.05, "{noise:?}: {alarms}");
    }
}

#[test]
fn a_five_percent_slowdown_is_found() {
    for noise in NOISES {
        let found = share(|random| verdict(noise, 1.05, 0.02, random) == Verdict::Slower);
        assert!(found >= 0.95, "{noise:?}: {found}");
    }
}

#[test]
fn plain_noise_has_no_modes_and_seldom_drifts() {
    for noise in NOISES {
        let shaped = share(|random| {
            let values = times(noise, 1.0, 600, random);
            let series = Series::new(&values).unwrap();
            series.modes().is_some() || series.drift().is_some()
        });
        assert!(shaped <= 0.05, "{noise:?}: {shaped}");
    }
}
