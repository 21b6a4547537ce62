//! Each cause that is put into a run is the one that its findings name, and a healthy run has none.

use expect_test::expect;
use truexec_report::{Arrivals, Code, Precision, Process, Report, Sample, Samples, Telemetry};

use crate::simulated::{changed, codes, run, steady, told, with_clock, with_plan};

fn with_telemetry(report: Report, change: impl FnOnce(&mut Telemetry)) -> Report {
    changed(report, |report| change(report.telemetry.as_mut().unwrap()))
}

fn every_sixth_is_slow() -> Report {
    run(600, 33.0, |position, sample| sample.compute_ms += if position % 6 == 0 { 8.0 } else { 0.0 })
}

#[test]
fn healthy_runs_have_no_findings() {
    for step in 1..=40 {
        let report = steady(0.05 * f64::from(step * step));
        assert_eq!(told(&report.findings), "");
    }
}

#[test]
fn throughput_and_energy_count_the_samples_that_ran() {
    let report = changed(steady(2.0), |report| report.batch = Some(8));
    assert!((report.samples_per_second.unwrap() * report.wall_seconds.unwrap() - 8000.0).abs() < 1e-6);
    assert!((report.joules_per_sample.unwrap() - 300.0 * 0.002 / 8.0).abs() < 1e-4);
}

#[test]
fn two_spikes_in_a_thousand_are_called_out_and_leave_the_p99_alone() {
    let times = (0..1000).map(|position| if position == 123 || position == 801 { 70.0 } else { 2.0 });
    let report = changed(Report::default(), |report| report.samples = Samples::of_compute(times));
    let compute = report.compute_ms.as_ref().unwrap();
    assert_eq!((compute.median, compute.p99, compute.max), (2.0, Some(2.0), Some(70.0)));
    expect![[r#"
        outliers: 2 of 1,000 iterations took about 70.0 ms instead of 2.00 ms; cause unknown.
          The slowest took 70.0 ms. No period shows; counting from 0, they are 123, 801. Other work on the CPU could not be seen.
    "#]].assert_eq(&told(&report.findings));
}

#[test]
fn fifty_samples_support_no_p99() {
    let report = run(50, 2.0, |_, _| {});
    assert_eq!((report.compute_ms.unwrap().p99, codes(&report.findings)), (None, vec![Code::TooFewSamples]));
}

#[test]
fn a_periodic_delay_is_laid_on_another_process_only_if_one_shows() {
    expect![[r#"
        bimodal: 17% of the iterations take 41.0 ms instead of 33.0 ms; cause unknown.
          They recur every 206 ms (6.0 iterations). Neither host, copies nor clock account for it, and no other process showed.
    "#]].assert_eq(&told(&every_sixth_is_slow().findings));

    let mut display = Process::default();
    (display.pid, display.name, display.graphics) = (Some(812), Some("Xorg".into()), true);
    let listed = with_telemetry(every_sixth_is_slow(), |telemetry| telemetry.other_processes.push(display));
    expect![[r#"
        bimodal: 17% of the iterations take 41.0 ms instead of 33.0 ms; the likely cause is another process.
          They recur every 206 ms (6.0 iterations). Neither host, copies nor clock account for it; the driver listed Xorg (pid 812).
        gpu-shared: Another process was on the GPU. Whenever it has work, the two take turns.
          Seen: the driver listed Xorg (pid 812).
    "#]].assert_eq(&told(&listed.findings));

    let hidden = with_telemetry(every_sixth_is_slow(), |telemetry| telemetry.idle_utilization = Some(0.12));
    expect![[r#"
        bimodal: 17% of the iterations take 41.0 ms instead of 33.0 ms; the likely cause is another process.
          They recur every 206 ms (6.0 iterations). Neither host, copies nor clock account for it; the GPU was busy 12% of the time while we left it idle.
        gpu-shared: Another process was on the GPU. Whenever it has work, the two take turns.
          Seen: the GPU was busy 12% of the time while we left it idle.
    "#]].assert_eq(&told(&hidden.findings));
}

#[test]
fn slow_iterations_are_laid_on_what_was_slow_in_them() {
    let cause = |delay: fn(&mut Sample)| {
        let report = run(1000, 2.0, |position, sample| {
            if position % 50 == 7 {
                delay(sample);
            }
        });
        assert_eq!(codes(&report.findings), [Code::Outliers]);
        report.findings[0].message.split("; ").last().unwrap().to_owned()
    };
    assert_eq!(cause(|sample| (sample.enqueue_ms, sample.compute_ms) = (3.0, 5.0)), "the cause is the host.");
    assert_eq!(cause(|sample| sample.latency_ms = 3.0), "the cause is the host.");
    assert_eq!(cause(|sample| sample.copy_in_ms = 3.0), "the cause is the copies.");
    assert_eq!(cause(|sample| sample.compute_ms = 5.0), "cause unknown.");
}

#[test]
fn a_falling_clock_explains_a_drift() {
    let clock = |position: usize| 1980.0 - 0.4 * position as f64;
    let report = run(1000, 1.0, |position, sample| sample.compute_ms *= 1980.0 / clock(position));
    let report = with_telemetry(with_clock(report, clock), |telemetry| {
        telemetry.readings[200..]
            .iter_mut()
            .for_each(|reading| reading.throttle_reasons.push("power cap".into()));
    });
    expect![[r#"
        drift: The run ended 20% slower than it began; the cause is the GPU's clock.
          Its first fifth took 1.02 ms, its last 1.22 ms. They ran at 1620 MHz against the usual 1940.
        throttled: The GPU lowered its clock: power cap.
          In 80% of the readings it ran at about 1740 of 1980 MHz.
    "#]]
    .assert_eq(&told(&report.findings));
}

#[test]
fn sparse_requests_blame_the_clock_only_if_it_fell() {
    let paced = || changed(steady(3.0), |report| report.load.arrivals = Arrivals::Paced { per_second: 1.0 });
    assert_eq!(codes(&paced().findings), []);
    expect![[r#"
        throttled: The GPU lowered its clock, as it does when it idles between requests.
          Its median clock was 345 of 1980 MHz.
    "#]]
    .assert_eq(&told(&with_clock(paced(), |_| 345.0).findings));
}

#[test]
fn a_growing_queue_is_saturation() {
    let report = run(1000, 2.0, |position, sample| sample.queue_ms = position as f64);
    let report = changed(report, |report| report.load.arrivals = Arrivals::Paced { per_second: 1000.0 });
    assert_eq!(codes(&report.findings), [Code::Saturated]);
}

#[test]
fn the_host_or_the_copies_can_set_the_pace() {
    assert_eq!(codes(&run(1000, 0.05, |_, sample| sample.enqueue_ms = 0.06).findings), [Code::EnqueueBound]);
    assert_eq!(codes(&run(1000, 0.2, |_, sample| sample.copy_in_ms = 5.0).findings), [Code::TransferBound]);
}

#[test]
fn work_that_ran_wider_than_asked_is_named_with_its_reason() {
    let kernels = [("first", Precision::Int8, 1, 0.1), ("second", Precision::Fp16, 1, 0.2)];
    let report = changed(with_plan(steady(0.3), Some(Precision::Int8), &kernels), |report| {
        report.plan.as_mut().unwrap().kernels[1].wider_because = Some("no Q/DQ on its inputs".into());
    });
    expect![[r#"
        precision-fallback: 50% of the FLOPs ran wider than the int8 asked for.
          By FLOPs: 50% fp16, 50% int8. By time: 67% fp16, 33% int8. In fp16 (no Q/DQ on its inputs): second.
    "#]]
    .assert_eq(&told(&report.findings));

    let no_scales = with_plan(steady(0.3), Some(Precision::Int8), &kernels[1..]);
    assert_eq!(codes(&no_scales.findings), [Code::Int8WithoutQdq, Code::PrecisionFallback]);
}

#[test]
fn a_16_bit_model_that_its_exporter_promoted_is_told_from_an_fp32_one() {
    let kernels = [("first", Precision::Fp16, 1, 0.1), ("second", Precision::Fp32, 3, 0.2)];
    expect![[r#"
        precision-fallback: 75% of the FLOPs ran in fp32, without tensor cores, though the model is partly fp16.
          The file's own types say so, first at second. After an FP32 mask, PyTorch's exporter promotes all that follows.
    "#]].assert_eq(&told(&with_plan(steady(0.3), None, &kernels).findings));
    let mut pinned = with_plan(steady(0.3), None, &kernels);
    pinned.plan.as_mut().unwrap().kernels[1].wider_because = Some("it is pinned to fp32".into());
    pinned.analyze();
    assert_eq!(codes(&pinned.findings), []);
    for alike in kernels.chunks(1) {
        assert_eq!(codes(&with_plan(steady(alike[0].3), None, alike).findings), []);
    }
}
