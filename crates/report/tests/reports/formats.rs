//! Every format shows the same run, and none lets a name from a model be anything but text.

use expect_test::expect;
use serde_json::Value;
use truexec_report::Precision::Fp16;
use truexec_report::{Render, Report, Roofline, to_json};

use crate::simulated::{changed, read, run, steady, with_plan};

fn profiled() -> Report {
    let kernels = [("narrow/up", Fp16, 50, 0.2), ("narrow/down", Fp16, 50, 0.2), ("wide/up", Fp16, 200, 0.7)];
    let mut roofline = Roofline::default();
    (roofline.bytes_per_second, roofline.flops_per_second) = (4e12, [(Fp16, 700e12)].into());
    changed(with_plan(steady(1.0), Some(Fp16), &kernels), |report| {
        report.profile.as_mut().unwrap().roofline = Some(roofline);
    })
}

#[test]
fn the_summary_leads_with_the_answer() {
    expect![[r#"
        model.onnx on Test GPU, fp16, batch 1

          0.9999 ms of compute per inference (median; 95% interval 0.9995 to 1.000)
          1,000 samples/s (1,000 batches/s of 1)

        No findings.

          0.9950 ▃█▇█▅▆▅▆▆▇▆▇▄▆▇▆█▇█▇▄▅▅▅▅▆█▅▆▆▄▅▇▇▆▆█▆▆▅▆▇▅▄█▇▆▆ 1.005 ms

          ms         median      min      p90      p99      max
          latency      1.03     1.03     1.03     1.03     1.03
          enqueue   0.00800  0.00800  0.00800  0.00800  0.00800
          copy in    0.0200   0.0200   0.0200   0.0200   0.0200
          compute     1.000    0.995     1.00     1.00     1.00
          copy out   0.0100   0.0100   0.0100   0.0100   0.0100

          Load        pipelined, with pinned copies, CUDA graph; 1,000 iterations in 1.000 s
          Work        300 GFLOP in 3 kernels, 300 TFLOP/s; 100% fp16 by FLOPs; 100% fp16 by time
          GPU         1980 MHz, 300 W, 300 mJ per sample

        Kernels

          time        µs  TFLOP/s  GB/s  of roofline  kernel       tactic   ONNX nodes
           64%       700      286  71.4     41% math  fp16 matmul  128x128  wide/up
           36%  2 x  200      250   250     36% math  fp16 matmul  128x128  narrow/up

        Timed one by one, the kernels add up to 1.10 ms. A real inference takes 0.100 ms less, with nothing
        between its kernels. The roofline was measured on this device: 4.00 TB/s, 700 TFLOP/s in fp16.
    "#]]
    .assert_eq(&profiled().text());
}

#[test]
fn json_reads_back_to_the_same_bits_however_it_was_saved() {
    let report = profiled();
    let json = to_json(&report).unwrap();
    let windows = format!("\u{feff}{}", json.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let pasted = format!("```json\n// before the upgrade\n{json}```\n");
    for bytes in [json.into_bytes(), pasted.into_bytes(), windows.into_bytes(), utf16] {
        assert_eq!(read(bytes).unwrap(), std::slice::from_ref(&report));
    }
}

#[test]
fn what_is_no_report_is_refused_with_the_reason() {
    let cases = [
        ("", "it is empty"),
        (r#"{"schema": 1, "compute_ms": {"#, "it is cut short"),
        (r#"{"name": "x"}"#, "JSON, but no report"),
        (r#"{"schema": 2}"#, "upgrade truexec"),
        (
            r#"{"schema": 1, "compute_ms": null, "samples": {"compute_ms": [1], "start_ms": [0, 1]}}"#,
            "has 2 values",
        ),
    ];
    for (text, reason) in cases {
        let error = read(text).unwrap_err();
        assert!(error.contains(reason), "{text}: {error}");
    }
}

#[test]
fn names_stay_text() {
    let name = "=cmd(),\"<script>alert(1)</script>\u{1b}[2J\n";
    let report =
        changed(with_plan(steady(1.0), None, &[(name, Fp16, 1, 1.0)]), |report| report.model = name.into());
    assert!(!report.text().contains('\u{1b}') && report.text().contains(r"</script>\u{1b}[2J\n"));
    assert!(!report.html().contains("<script") && report.html().contains("&lt;script&gt;"));
    expect![[r#"
        kernel,kind,precision,tactic,ms,flops,bytes,roofline_share,nodes
        matmul0,matmul,fp16,128x128,1,1000000000,50000000,,"'=cmd(),""<script>alert(1)</script>\u{1b}[2J\n"
    "#]]
    .assert_eq(&report.profile_csv());
}

#[test]
fn csv_holds_every_sample_exactly() {
    let report = run(100, 1.0, |position, sample| sample.stream = position % 2);
    let csv = report.csv();
    let streams: Vec<_> = csv.lines().take(4).filter_map(|row| row.rsplit(',').next()).collect();
    assert_eq!(streams, ["stream", "0", "1", "0"]);
    let column = csv.lines().next().unwrap().split(',').position(|name| name == "compute_ms").unwrap();
    let times: Vec<f64> =
        csv.lines().skip(1).map(|row| row.split(',').nth(column).unwrap().parse().unwrap()).collect();
    assert_eq!(times, report.samples.compute_ms);
}

#[test]
fn a_page_does_not_grow_with_the_run() {
    let mut report = run(60_000, 0.1, |position, sample| sample.compute_ms += f64::from(position == 777));
    report.telemetry = None;
    assert!(report.html().len() < 60_000, "{}", report.html().len());
}

#[test]
fn a_trace_has_every_request_and_kernel_and_no_spans_that_overlap() {
    let text = profiled().trace();
    let trace: Value = serde_json::from_str(&text).unwrap();
    assert!(text.starts_with(r#"{"traceEvents":["#) && trace["schema"] == 1);
    let spans: Vec<_> =
        trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X").collect();
    assert_eq!(spans.len(), 4 * 1000 + 3);
    let first = spans.iter().find(|span| span["name"] == "copy in").unwrap();
    assert_eq!(first["dur"], 20.0, "the format counts in microseconds");
    let mut ends = std::collections::HashMap::new();
    for span in spans {
        let [start, length] = ["ts", "dur"].map(|key| span[key].as_f64().unwrap());
        assert!(ends.insert(&span["tid"], start + length).is_none_or(|end| end <= start), "{span}");
    }
}
