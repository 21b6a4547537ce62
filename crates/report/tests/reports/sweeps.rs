//! A batch series says whether the device is full, and which setting is best.

use expect_test::expect;
use truexec_report::{Code, Explanation, Point, Precision, Render, Report, Setting, Summary, Sweep};

use crate::simulated::{changed, codes, run, steady};

fn sweep(times: &[(usize, f64)], latency_limit_ms: Option<f64>) -> Sweep {
    let setting = Setting::new(Some(Precision::Fp16), 1, "");
    let point = |&(batch, ms): &(usize, f64)| {
        Point::new(batch, setting.clone(), Ok(changed(steady(ms), |report| report.batch = Some(batch))))
    };
    let failed = Point::new(128, setting.clone(), Err("out of memory".into()));
    Sweep::new("model.onnx", times.iter().map(point).chain([failed]).collect(), latency_limit_ms)
}

#[test]
fn time_in_step_with_the_batch_is_a_full_device() {
    let sweep = sweep(&[(4, 1.41), (8, 2.27), (16, 3.84), (32, 7.11), (64, 13.40)], Some(5.0));
    let curve = &sweep.curves[0];
    assert!((curve.fixed_ms - 0.65).abs() < 0.02 && (curve.per_sample_ms - 0.2).abs() < 0.002, "{curve:?}");
    assert!((curve.last_gain - 0.06).abs() < 0.005, "{curve:?}");
    expect![[r#"
        Sweep of model.onnx on Test GPU

          4,167 samples/s is the best within 5.00 ms: batch 16, fp16, with a latency of 3.87 ms

        ! saturated: The device is full from batch 32 on (fp16): the time grows in step with the batch.
          A batch costs 0.656 ms plus 0.200 ms per sample. From batch 32 to 64 the time grows 1.88 times and
          the compute throughput rises 6.1%; doubling the batch again would gain about 3.1%.
          > A larger batch adds latency and little throughput; only less work helps, such as a narrower
            precision. Utilization readings say whether a kernel was running, not how full the device was.

          setting  batch  compute ms  latency ms  samples/s  batches/s
          fp16         4        1.41        1.44      2,837        709
          fp16         8        2.27        2.30      3,524        441
          fp16        16        3.84        3.87      4,167        260  best
          fp16        32        7.11        7.14      4,502        141  knee
          fp16        64        13.4        13.4      4,776       74.6
          fp16       128                                                out of memory
    "#]]
    .assert_eq(&sweep.text());
}

#[test]
fn time_that_hardly_grows_is_a_starved_device() {
    let sweep = sweep(&[(1, 0.40), (2, 0.41), (4, 0.45)], Some(0.1));
    assert_eq!((codes(&sweep.findings), sweep.curves[0].knee, sweep.best), (vec![Code::Starved], None, None));
}

#[test]
fn fewer_batches_a_second_can_be_more_samples() {
    let claimed = |batch: usize, batches_per_second: f64| {
        changed(Report::default(), |report| {
            (report.batch, report.batches_per_second) = (Some(batch), Some(batches_per_second));
            report.compute_ms = Some(Summary::of_median(1e3 / batches_per_second));
        })
    };
    let explanation = Explanation::of(vec![claimed(1, 1089.81), claimed(32, 149.114)]);
    let rates: Vec<_> = explanation.runs.iter().map(|run| run.samples_per_second.unwrap().round()).collect();
    assert_eq!(rates, [1090.0, 4772.0]);
    assert_eq!(explanation.sweep.unwrap().best, Some(1));
}

#[test]
fn a_limit_may_be_on_the_tail_and_each_shape_has_its_own_best() {
    let point = |shape: &str, batch: usize, ms: f64| {
        let stalls =
            run(1000, ms, |position, sample| sample.queue_ms = if position % 50 == 0 { ms } else { 0.0 });
        Point::new(
            batch,
            Setting::new(None, 1, shape),
            Ok(changed(stalls, |report| report.batch = Some(batch))),
        )
    };
    let points = vec![
        point("n=8", 1, 1.0),
        point("n=8", 4, 2.0),
        point("n=64", 1, 2.0),
        point("n=64", 4, 4.0),
        point("n=512", 1, 9.0),
    ];
    let by_median = Sweep::new("m", points, Some(5.0));
    assert_eq!(by_median.best_by_shape, [1, 3]);
    let by_tail = by_median.with_latency_percentile(Some(99.0));
    assert_eq!((by_tail.best, &by_tail.best_by_shape[..]), (Some(1), &[1, 2][..]));
    assert!(by_tail.text().contains("No setting ran within 5.00 ms at n=512"));
}
