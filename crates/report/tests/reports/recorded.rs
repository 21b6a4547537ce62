//! Runs recorded on a real GPU, whose causes are known because they were arranged.

use expect_test::expect;
use truexec_report::{Code, Explanation, Saved, Verdict};

use crate::simulated::{codes, told};

fn explain(names: &[&str]) -> Explanation {
    let paths = names.iter().map(|name| format!("{}/tests/recorded/{name}.json", env!("CARGO_MANIFEST_DIR")));
    Explanation::of_saved(Saved::read(paths).unwrap())
}

#[test]
fn an_export_that_lost_fp16() {
    let comparison = explain(&["upgrade-before", "upgrade-after"]).comparison.unwrap();
    assert_eq!(
        (comparison.verdict, codes(&comparison.findings)),
        (Verdict::Slower, vec![Code::PrecisionFallback])
    );
    assert!(comparison.changes[0].precision.is_some() && comparison.changes[0].nodes[0].ends_with("MatMul"));
}

#[test]
fn a_larger_batch_is_fewer_batches_and_more_samples() {
    let sweep = explain(&["batch"]).sweep.unwrap();
    let rates: Vec<_> = sweep.points.iter().map(|point| point.samples_per_second.unwrap().round()).collect();
    assert_eq!(rates, [6617.0, 39310.0]);
    // The gain of five doublings together must not be taken for that of the last.
    assert!(sweep.curves[0].last_gain > 4.0 && sweep.curves[0].next_gain < 0.1);
}

#[test]
fn a_neighbour_that_draws_sixty_times_a_second() {
    expect![[r#"
        bimodal: 5.6% of the iterations take 2.04 ms instead of 0.884 ms; the likely cause is another process.
          They recur every 16.7 ms (17.5 iterations). Neither host, copies nor clock account for it; the driver listed python3 (pid 1667), and the GPU was busy 4.0% of the time while we left it idle.
        gpu-shared: Another process was on the GPU. Whenever it has work, the two take turns.
          Seen: the driver listed python3 (pid 1667), and the GPU was busy 4.0% of the time while we left it idle.
    "#]].assert_eq(&told(&explain(&["display-shared"]).findings));
    assert_eq!(codes(&explain(&["display-alone"]).findings), []);
}

#[test]
fn a_full_gpu_at_its_power_cap() {
    expect![[r#"
        saturated: The device is full from batch 8 on (fp16): the time grows in step with the batch.
          A batch costs 0.331 ms plus 0.283 ms per sample. From batch 8 to 16 the time grows 1.87 times and the compute throughput rises 6.7%; doubling the batch again would gain about 3.5%.
        throttled: At batch 16 (fp16): The GPU lowered its clock: power cap.
          In 100% of the readings it ran at about 1770 of 1980 MHz, at 57 °C.
    "#]].assert_eq(&told(&explain(&["saturation"]).findings));
}

#[test]
fn what_sets_the_pace() {
    assert_eq!(codes(&explain(&["launches"]).findings), [Code::EnqueueBound, Code::Outliers]);
    assert_eq!(codes(&explain(&["overloaded"]).findings), [Code::Saturated]);
    // Its copies are slow, but at 30 requests a second nothing waits for them.
    assert_eq!(codes(&explain(&["paced"]).findings), [Code::TooFewSamples]);
}
