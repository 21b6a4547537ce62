//! Comparisons give a verdict, say when it cannot be trusted, and name what changed.

use expect_test::expect;
use truexec_report::Precision::{Fp16, Fp32};
use truexec_report::{Comparison, DeviceKind, InputOrigin, Render, Report, Verdict};

use crate::simulated::{changed, run, steady, with_plan};

fn compare(base: &Report, new: &Report) -> Comparison {
    Comparison::of_runs(base, new, Comparison::DEFAULT_THRESHOLD).unwrap()
}

#[test]
fn verdicts() {
    let base = steady(1.0);
    let cases = [
        (steady(1.05), Verdict::Slower),
        (steady(0.95), Verdict::Faster),
        (steady(1.001), Verdict::Same),
        (base.clone(), Verdict::Same),
        (run(3, 1.5, |_, _| {}), Verdict::Inconclusive),
    ];
    for (new, verdict) in cases {
        assert_eq!(compare(&base, &new).verdict, verdict, "{:?}", new.median_ms());
    }
}

#[test]
fn a_silent_change_to_fp32_is_named_with_its_layers() {
    let base = with_plan(
        steady(1.5),
        None,
        &[("qkv", Fp16, 60, 0.5), ("up", Fp16, 90, 0.7), ("head", Fp16, 10, 0.3)],
    );
    let new = with_plan(
        steady(4.1),
        None,
        &[("qkv", Fp32, 60, 1.6), ("up", Fp32, 90, 2.2), ("head", Fp16, 10, 0.3)],
    );
    expect![[r#"
        model.onnx (new) against model.onnx (base)

          Slower: the new run takes 2.735 times the base's compute time (95% interval 2.692 to 2.775;
          changes under 2.0% do not count)

        ! precision-fallback: 94% of the FLOPs run in a wider precision than in the base.
          The FLOPs were 100% fp16, and are 94% fp32, 6.2% fp16. Wider now: up, qkv.
          > Both asked for the same, so the model's own types changed: check its export, or set --precision.

                batch  compute ms    p99  samples/s  batches/s  ran in
          base      1       1.500  1.507        667        667  100% fp16
          new       1       4.101  4.120        244        244  94% fp32, 6.2% fp16

        2 kernels changed:

          base µs  new µs  change        ONNX nodes
              700   2,200  fp16 to fp32  up
              500   1,600  fp16 to fp32  qkv
    "#]]
    .assert_eq(&compare(&base, &new).text());
}

#[test]
fn runs_on_different_data_are_not_comparable() {
    let on = |values: &str| changed(steady(1.0), |report| report.inputs.push(InputOrigin::new("x", values)));
    let warnings = compare(&on("given, all zeros"), &on("random, seed 0")).warnings;
    assert_eq!(warnings, ["The input values differ: given, all zeros against random, seed 0."]);
}

/// A run on a shared machine: its own level is off by up to 6%, and a share of its samples are disturbed.
fn noisy(ms: f64, seed: u64) -> Report {
    let mut random = fastrand::Rng::with_seed(seed);
    let (level, disturbed) = (ms * (0.94 + 0.12 * random.f64()), 0.2 + 0.2 * random.f64());
    let factors: Vec<_> =
        (0..400).map(|_| 1.0 + random.f64() * if random.f64() < disturbed { 3.0 } else { 0.02 }).collect();
    run(400, level, |position, sample| sample.compute_ms *= factors[position])
}

#[test]
fn the_noise_between_runs_is_no_verdict_and_a_real_change_is() {
    let runs: Vec<_> = (0..10).map(|seed| noisy(1.0, seed)).collect();
    let pairs =
        runs.iter().enumerate().flat_map(|(at, base)| runs[..at].iter().map(move |new| compare(base, new)));
    assert!(pairs.into_iter().all(|pair| pair.verdict == Verdict::Inconclusive));
    assert!(
        runs.iter().zip(10..).all(|(base, seed)| compare(base, &noisy(1.3, seed)).verdict == Verdict::Slower)
    );
}

#[test]
fn repeated_runs_tell_smaller_changes() {
    let side = |ms: f64, seeds: std::ops::Range<u64>| seeds.map(|seed| noisy(ms, seed)).collect::<Vec<_>>();
    let (base, new) = (side(1.0, 0..8), side(1.1, 8..16));
    let repeated = Comparison::of_repeated_runs(&base, &new, 0.02).unwrap();
    assert_eq!((repeated.verdict, repeated.base.runs), (Verdict::Slower, 8));
    assert_eq!(
        Comparison::of_repeated_runs(&base, &side(1.0, 8..16), 0.02).unwrap().verdict,
        Verdict::Inconclusive
    );

    let mixed = [steady(1.0), changed(steady(2.0), |report| report.batch = Some(2))];
    assert!(Comparison::of_repeated_runs(&mixed, &new, 0.02).unwrap_err().to_string().contains("no repeats"));
}

#[test]
fn a_cpu_that_was_slower_throughout_is_no_slower_model() {
    let on_cpu = |ms: f64, probe: [f64; 2], name: &str| {
        changed(steady(ms), |report| {
            (report.device.kind, report.device.name) = (DeviceKind::Cpu, name.into());
            report.cpu_probe_ms = Some(probe);
        })
    };
    let verdict = |ms, probe, name| compare(&on_cpu(1.0, [1.0; 2], "one"), &on_cpu(ms, probe, name)).verdict;
    assert_eq!(verdict(1.25, [1.3, 1.25], "one"), Verdict::Inconclusive);
    assert_eq!(verdict(0.8, [0.8, 0.8], "one"), Verdict::Inconclusive);
    assert_eq!(verdict(1.25, [1.0, 1.3], "one"), Verdict::Slower);
    assert_eq!(verdict(0.8, [1.25, 1.25], "one"), Verdict::Faster);
    assert_eq!(verdict(1.25, [1.25, 1.25], "another"), Verdict::Slower);
}

#[test]
fn two_steady_runs_on_a_cpu_may_still_be_some_percent_apart() {
    let on_cpu = |ms: f64| changed(steady(ms), |report| report.device.kind = DeviceKind::Cpu);
    let verdicts = [1.06, 1.12].map(|ms| compare(&on_cpu(1.0), &on_cpu(ms)).verdict);
    assert_eq!(verdicts, [Verdict::Inconclusive, Verdict::Slower]);
}
