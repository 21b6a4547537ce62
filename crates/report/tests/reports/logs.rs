//! trtexec's logs and exports. The logs here are written to its layouts, with figures of our own.

use expect_test::expect;
use serde_json::json;
use truexec_report::{
    Arrivals, Code, Comparison, Explanation, Precision, Render, Report, Saved, Transfers, Verdict,
};

use crate::simulated::{codes, read, told};

/// A log in the layout of 8.0 and later. `build` is what the builder printed.
struct Log {
    version: u32,
    flags: &'static str,
    build: &'static [&'static str],
    batch: usize,
    compute_ms: f64,
    enqueue_ms: f64,
    copy_in_ms: f64,
    /// What `--batch` multiplies the counts by.
    factor: usize,
}

const HEALTHY: Log = Log {
    version: 100_300,
    flags: "--onnx=models/net.onnx --fp16",
    build: &[],
    batch: 1,
    compute_ms: 1.5,
    enqueue_ms: 0.3,
    copy_in_ms: 0.1,
    factor: 1,
};

impl Log {
    fn text(&self) -> String {
        let &Self { compute_ms, enqueue_ms, copy_in_ms, batch, factor, .. } = self;
        let figures = |ms: f64| {
            let [min, max, p90, p95, p99] =
                [0.99, 1.04, 1.01, 1.02, 1.03].map(|scale| format!("{:.5}", scale * ms));
            format!(
                "min = {min} ms, max = {max} ms, mean = {ms} ms, median = {ms} ms, percentile(90%) = {p90} ms, \
                 percentile(95%) = {p95} ms, percentile(99%) = {p99} ms"
            )
        };
        let each_ms = compute_ms.max(enqueue_ms).max(copy_in_ms);
        let mut lines = vec!["[I] === Model Options ===".to_owned(), "[I] MaxAuxStreams: 7".into()];
        lines.push("[I] Selected Device: Some GPU".into());
        lines.extend(self.build.iter().map(|line| line.to_string()));
        lines.push(format!("[I] Input binding for input:0 with dimensions {batch}x3x224x224 is created."));
        lines.push(format!("[I] Timing trace has {} queries over {:.4} s", 1000 * factor, each_ms));
        lines.extend((0..100).map(|group| {
            let ms = compute_ms * (0.998 + 0.001 * f64::from(group * 7 % 5));
            format!("[I] Average on 10 runs - GPU latency: {ms:.5} ms - Host latency: 2 ms (enqueue {enqueue_ms} ms)")
        }));
        lines.extend([
            "[I] === Performance summary ===".into(),
            format!("[I] Throughput: {:.3} qps", 1e3 * factor as f64 / each_ms),
            format!("[I] Latency: {}", figures(compute_ms + copy_in_ms)),
            format!("[I] End-to-End Host Latency: {}", figures(2.0 * compute_ms)),
            format!("[I] Enqueue Time: {}", figures(enqueue_ms)),
            format!("[I] H2D Latency: {}", figures(copy_in_ms)),
            format!("[I] GPU Compute Time: {}", figures(compute_ms)),
            format!("[I] D2H Latency: {}", figures(0.01)),
            format!("[I] Total Host Walltime: {each_ms:.4} s"),
            format!("[I] Total GPU Compute Time: {compute_ms} s"),
            "[V] Throughput: what the queries and the wall time come to.".into(),
            "[V] GPU Compute Time: how long the kernels take.".into(),
        ]);
        let banner = format!("TensorRT.trtexec [TensorRT v{}] # trtexec {}", self.version, self.flags);
        let body: String = lines.iter().map(|line| format!("[03/14/2025-09:26:53] {line}\n")).collect();
        format!("&&&& RUNNING {banner}\n{body}&&&& PASSED {banner}\n")
    }

    fn run(&self) -> Report {
        only(self.text())
    }
}

fn only(text: impl AsRef<[u8]>) -> Report {
    let [run] = read(text).unwrap().try_into().unwrap();
    run
}

fn each_line(text: &str, change: impl Fn(&str) -> String) -> String {
    text.lines().map(|line| change(line) + "\n").collect()
}

#[test]
fn a_healthy_log_gives_its_figures_and_no_findings() {
    expect![[r#"
        net.onnx on Some GPU, fp16, batch 1

          1.500 ms of compute per inference (median)
          667 samples/s (667 batches/s of 1)

        No findings.

          ms        median      min     p90     p99     max
          latency     1.60     1.58    1.62    1.65    1.66
          enqueue    0.300    0.297   0.303   0.309   0.312
          copy in    0.100   0.0990   0.101   0.103   0.104
          compute     1.50     1.49    1.51    1.54    1.56
          copy out  0.0100  0.00990  0.0101  0.0103  0.0104

          Load        pipelined, with pinned copies; 1,000 iterations in 1.50 s
    "#]]
    .assert_eq(&HEALTHY.run().text());
}

#[test]
fn a_log_reads_the_same_however_it_was_saved() {
    let clean = HEALTHY.text();
    let unstamped = |line: &str| line.replace("[03/14/2025-09:26:53] ", "");
    let wrapped = |line: &str| match line.contains("percentile") {
        true => line.as_bytes().chunks(80).map(String::from_utf8_lossy).collect::<Vec<_>>().join("\n"),
        false => line.into(),
    };
    let utf16 =
        |text: String, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<_>>();
    let forms: [(&str, Vec<u8>); 16] = [
        ("CRLF", clean.replace('\n', "\r\n").into()),
        ("CR", clean.replace('\n', "\r").into()),
        ("byte-order mark", format!("\u{feff}{clean}").into()),
        ("UTF-16", utf16(format!("\u{feff}{clean}"), u16::to_le_bytes)),
        ("UTF-16, unmarked", utf16(clean.clone(), u16::to_be_bytes)),
        ("colours", clean.replace("[I]", "\x1b[32m[I]\x1b[0m").replace(" ms", "\x1b[1;37m ms").into()),
        (
            "CI prefix",
            each_line(&clean, |line| format!("bench\tRun\t2025-03-14T09:26:53.1234567Z {line}")).into(),
        ),
        ("quoted", each_line(&clean, |line| format!("> {line}")).into()),
        ("no time stamps", each_line(&clean, unstamped).into()),
        ("no prefixes", each_line(&clean, |line| unstamped(line).replace("[I] ", "")).into()),
        ("lost bracket", each_line(&clean, |line| line.trim_start_matches('[').into()).into()),
        ("web page", clean.replace("--", "–").replace(' ', "\u{a0}").replace('&', "&amp;").into()),
        ("lost line breaks", clean.replace("\n[", "[").into()),
        ("wrapped", each_line(&clean, wrapped).into()),
        (
            "amid prose",
            format!("My log, with Latency: high\n```\n{clean}```\nBatch: should I raise it?").into(),
        ),
        ("huge line", clean.replacen('\n', &format!("\n{}\n", "0.25 ".repeat(300_000)), 1).into()),
    ];
    for (name, bytes) in forms {
        assert_eq!(read(bytes), Ok(vec![HEALTHY.run()]), "{name}");
    }
}

#[test]
fn a_multiplied_throughput_is_called_out_and_its_twin_is_not() {
    let twin = Log { version: 8201, flags: "--loadEngine=net.trt --batch=1", compute_ms: 6.418, ..HEALTHY };
    let inflated = Log { flags: "--loadEngine=net.trt --batch=1000", factor: 1000, ..twin };
    assert_eq!(codes(&twin.run().findings), []);
    expect![[r#"
        impossible-throughput: The throughput claimed is 1,000 times what the compute time allows.
          At 6.42 ms each, at most 156 batches/s can run, not 155,812.
    "#]]
    .assert_eq(&told(&inflated.run().findings));
    assert_eq!(inflated.run().samples_per_second.map(f64::round), Some(156.0));

    let summary =
        each_line(inflated.text().split("summary").nth(1).unwrap(), |line| line.replace("PASSED", ""));
    assert_eq!(codes(&only(summary.replace("trtexec", "")).findings), [Code::ImpossibleThroughput]);

    let implicit = Log { flags: "--deploy=net.prototxt --batch=8", factor: 8, ..twin }.run();
    assert_eq!(
        (codes(&implicit.findings), implicit.samples_per_second.map(f64::round)),
        (vec![], Some(1246.0))
    );
}

#[test]
fn each_trap_of_a_single_log_has_its_finding() {
    const INVENTED: &str =
        "[W] [TRT] Calibrator is not being used. Users must provide dynamic range for all tensors.";
    const EXPLICIT: &str = "[W] [TRT] Calibrator won't be used in explicit precision mode.";
    const NO_FP16: &str = "[W] [TRT] Half2 support requested on hardware without native FP16 support.";
    const LAYERS: &[&str] = &[
        "Layer(CaskConvolution): a + relu, Tactic: 0x1, x[Half(1,3,8,8)] -> y[Half(1,8,8,8)]",
        "Layer(Reformat): copy, Tactic: 0x0, y (Half[1,8,8,8]) -> z (Float[1,8,8,8])",
        "Layer(CaskConvolution): b, Tactic: 0x2, z (Float[1,8,8,8]) -> out (Float[1,8,8,8])",
    ];
    let int8 = "--onnx=net.onnx --int8 --fp16";
    let cases = [
        (Log { enqueue_ms: 1.6, ..HEALTHY }, vec![Code::EnqueueBound]),
        (Log { copy_in_ms: 4.0, ..HEALTHY }, vec![Code::TransferBound]),
        (Log { flags: int8, build: &[INVENTED], ..HEALTHY }, vec![Code::Int8WithoutQdq]),
        (Log { flags: int8, build: &[EXPLICIT], ..HEALTHY }, vec![]),
        (Log { build: &[NO_FP16], ..HEALTHY }, vec![Code::PrecisionFallback]),
        (Log { build: LAYERS, ..HEALTHY }, vec![Code::PrecisionFallback]),
    ];
    for (log, expected) in cases {
        assert_eq!(codes(&log.run().findings), expected, "{:?}", log.build);
    }
}

#[test]
fn the_old_layout_is_read_and_its_zero_throughput_is_not_believed() {
    let run = only(
        "trtexec --onnx=net.onnx \\\n  --shapes=image:4x3x480x640\n\
         [I] Host Latency\n[I] min: 33.4 ms (end to end 33.5 ms)\n[I] median: 33.9 ms (end to end 34 ms)\n\
         [I] throughput: 0 qps\n[I] walltime: 10.2 s\n[I] Enqueue Time\n[I] median: 2.5 ms\n\
         [I] GPU Compute\n[I] min: 32.9 ms\n[I] max: 41.3 ms\n[I] mean: 33.5 ms\n[I] median: 33.1 ms\n\
         [I] percentile: 41 ms at 99%\n[I] total compute time: 10.05 s\n",
    );
    expect![[r#"
        net.onnx, batch 4

          33.10 ms of compute per inference (median)
          118 samples/s (29.4 batches/s of 4)

        ! outliers: Some iterations took up to 41.3 ms instead of 33.1 ms; cause unknown.
          The p99 is 41.0 ms. A summary shows neither when they came, nor the clocks, nor other processes.
          > Explain the run's --exportTimes file to see their period, or measure with `truexec bench`.

          ms       median   min   p99   max
          latency    33.9  33.4
          enqueue    2.50
          compute    33.1  32.9  41.0  41.3

          Load        pipelined, with pinned copies; 300 iterations in 10.2 s
    "#]]
    .assert_eq(&run.text());
}

#[test]
fn an_upgrade_that_lost_fp16_is_named() {
    let new = Log { version: 110_100, flags: "--onnx=models/net.onnx", compute_ms: 4.1, ..HEALTHY }.run();
    assert!(new.load.cuda_graph && new.load.transfers == Transfers::None);
    let comparison = Comparison::of_runs(&HEALTHY.run(), &new, 0.02).unwrap();
    assert_eq!(comparison.verdict, Verdict::Slower);
    expect![[r#"
        precision-fallback: The new run has likely lost fp16: the base asked for it, and the new one did not.
          The new run takes 2.73 times as long, with the file's own types.
    "#]]
    .assert_eq(&told(&comparison.findings));
    assert!(comparison.warnings[0].contains("TensorRT 10.3.0 against TensorRT 11.1.0"));
}

#[test]
fn several_runs_in_a_file_form_a_series_with_or_without_their_banners() {
    let series = [(4, 1.41), (8, 2.27), (16, 3.84), (32, 7.11), (64, 13.40)];
    let text: String = series.map(|(batch, compute_ms)| Log { batch, compute_ms, ..HEALTHY }.text()).concat();
    let bare = text.lines().filter(|line| !line.starts_with("&&&&")).collect::<Vec<_>>().join("\n");
    for text in [text, bare] {
        let explanation = Explanation::of(read(text).unwrap());
        assert_eq!((explanation.runs.len(), codes(&explanation.findings)), (5, vec![Code::Saturated]));
    }
}

#[test]
fn a_log_without_times_gives_the_reason() {
    let clean = HEALTHY.text();
    let summary = &clean[clean.find("=== Performance").unwrap()..];
    let cases = [
        (&clean[..300], "ends before the performance summary"),
        (&summary[..summary.find("median = 1.5 ms").unwrap() + 10], "missing or cut short"),
        (
            "[E] Unknown option: --fp16\n&&&& FAILED TensorRT.trtexec # trtexec --fp16",
            "`Unknown option: --fp16`",
        ),
        ("&&&& PASSED TensorRT.trtexec # trtexec --onnx=m.onnx --skipInference", "only built an engine"),
        ("PK\x03\x04", "it is compressed"),
        ("Batch: 3 eggs\nThroughput: good", "nothing in it is trtexec's output"),
        ("\x08\x08\x12\x07pytorch", "it is not text"),
        (r#"{"Layers": ["a", "b"]}"#, "--profilingVerbosity=detailed"),
    ];
    for (text, reason) in cases {
        let error = read(text).unwrap_err();
        assert!(error.contains(reason), "{error}");
    }
    let cut_in_trace = only(&clean[..clean.len() / 2]);
    assert_eq!((cut_in_trace.median_ms(), cut_in_trace.notes.len()), (Some(1.5), 1));
}

#[test]
fn both_layouts_of_the_profile_are_read() {
    let new = "[I]    Time(ms)  Avg.(ms)  Median(ms)  Time(%)   Layer\n[I] 120.00 1.2100 1.2000 80.0   conv + relu\n";
    let old =
        "[I]       Layer   Time (ms)   Avg. Time (ms)   Time %\n[I] conv + relu  120.00  1.2000  80.0\n";
    for table in [new, old] {
        let profile = only(format!("[I] === Profile (100 iterations ) ===\n{table}")).profile.unwrap();
        assert_eq!((profile.kernels[0].name.as_str(), profile.total_ms), ("conv + relu", 1.2));
    }
}

#[test]
fn exported_times_show_the_period_of_the_jitter() {
    let mut now = 200.0;
    let queries = (0..600).map(|position| {
        let (start, ms) = (now, if position % 6 == 0 { 41.0 } else { 33.0 } + 0.01 * f64::from(position % 5));
        now += ms;
        json!({"startEnqMs": start, "endEnqMs": start + 1.0, "startH2dMs": start, "endD2hMs": now,
               "h2dMs": 0.2, "computeMs": ms, "d2hMs": 0.1})
    });
    expect![[r#"
        bimodal: 17% of the iterations take 41.0 ms instead of 33.0 ms; cause unknown.
          They recur every 206 ms (6.0 iterations). Not seen: clocks, other processes.
    "#]]
    .assert_eq(&told(&only(json!(queries.collect::<Vec<_>>()).to_string()).findings));
}

#[test]
fn exports_join_the_log_before_them() {
    let layer = |name: &str, format: &str| json!({"Name": name, "LayerType": "CaskConvolution", "Inputs": [{"Format/Datatype": format}]});
    let layers =
        json!({"Layers": [layer("a", "Channel major FP16 format"), layer("b", "Row major linear FP32")]});
    let profile = json!([{"count": 9}, {"name": "b", "averageMs": 1.2}, {"name": "a", "averageMs": 0.4}]);
    let mut saved = Saved::default();
    for text in [HEALTHY.text(), profile.to_string(), layers.to_string()] {
        saved.add("file", text.as_bytes()).unwrap();
    }
    let [run] = saved.runs.try_into().unwrap();
    assert_eq!(run.precision.requested, Some(Precision::Fp16));
    expect![[r#"
        precision-fallback: 50% of the layers ran wider than the fp16 asked for.
          By layers: 50% fp32, 50% fp16. By time: 75% fp32, 25% fp16. In fp32 (no reason recorded): b.
    "#]]
    .assert_eq(&told(&run.findings));
}

fn layers(datatype: &str) -> String {
    json!({"Layers": [{"Name": "a", "LayerType": "CaskConvolution", "Inputs": [{"Format/Datatype": datatype}]}]}).to_string()
}

/// As trtexec writes them, with six digits.
fn times(compute_ms: f64, enqueue_ms: f64, from_ms: f64) -> String {
    let rounded = |ms: f64| format!("{ms:.5e}").parse::<f64>().unwrap();
    let record = |position: u32| {
        let at = from_ms + f64::from(position) * compute_ms * 1.07;
        json!({"startEnqMs": rounded(at), "endEnqMs": rounded(at + enqueue_ms), "startH2dMs": rounded(at),
               "endD2hMs": rounded(at + compute_ms), "h2dMs": 0, "computeMs": compute_ms, "d2hMs": 0})
    };
    json!((0..1000).map(record).collect::<Vec<_>>()).to_string()
}

/// Each run's median and the precision of its layers, from `files` named one by one, or from their folders.
fn joined(files: &[(&str, String)], by_folder: bool) -> String {
    let root = tempfile::tempdir().unwrap();
    let paths: Vec<_> = files.iter().map(|(name, _)| root.path().join(name)).collect();
    for (path, (_, text)) in paths.iter().zip(files) {
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let mut named: Vec<_> =
        paths.iter().map(|path| if by_folder { path.parent().unwrap() } else { path }).collect();
    named.dedup();
    let describe = |run: &Report| {
        let precision = run.precision.layers_share.keys().map(ToString::to_string).collect::<String>();
        format!("{}:{precision}", run.median_ms().map_or("-".into(), |ms| ms.to_string()))
    };
    Saved::read(named).unwrap().runs.iter().map(describe).collect::<Vec<_>>().join(" ")
}

#[test]
fn exports_stay_with_their_own_run() {
    let log = |flags, compute_ms| Log { flags, compute_ms, ..HEALTHY }.text();
    let timed = |ms| times(ms, 0.1, 200.0);
    let (half, float) = (|| layers("Half"), || layers("Float"));
    let cases = [
        (
            vec![
                ("a/n.graph.json", half()),
                ("a/n.timing.json", timed(1.0)),
                ("b/n.graph.json", float()),
                ("b/n.timing.json", timed(2.0)),
            ],
            "1:fp16 2:fp32",
        ),
        (
            vec![
                ("a.json", half()),
                ("b.log", log("--exportLayerInfo=x/a.json", 1.0)),
                ("c.json", timed(1.0)),
            ],
            "1:fp16",
        ),
        (
            vec![("fp16.log", log("--fp16", 1.0)), ("fp32.layers.json", float()), ("fp32.log", log("", 2.0))],
            "1: 2:fp32",
        ),
        (
            vec![
                ("a.log", log("", 1.0)),
                ("b.log", log("", 2.0)),
                ("t.json", timed(1.0)),
                ("u.json", timed(3.0)),
            ],
            "1: 2: 3:",
        ),
    ];
    for (files, expected) in cases {
        assert_eq!([joined(&files, true), joined(&files, false)], [expected; 2]);
    }
    // Only the order of a command line says whose these layers are.
    let files = [("a.log", log("", 1.0)), ("b.log", log("", 2.0)), ("c.json", half())];
    assert_eq!([joined(&files, true), joined(&files, false)], ["1: 2: -:fp16", "1: 2:fp16"]);
}

#[test]
fn rounded_stamps_neither_replace_the_logs_figures_nor_stand_in_for_them() {
    let (log, export) =
        (Log { compute_ms: 0.04, enqueue_ms: 0.039, copy_in_ms: 0.01, ..HEALTHY }, times(0.04, 0.039, 1e4));
    let mut saved = Saved::default();
    saved.add("a.log", log.text().as_bytes()).and_then(|()| saved.add("t.json", export.as_bytes())).unwrap();
    let [run] = saved.runs.try_into().unwrap();
    assert_eq!(
        (&run.enqueue_ms, run.batches_per_second),
        (&log.run().enqueue_ms, log.run().batches_per_second)
    );
    assert_eq!((run.samples.len(), codes(&run.findings)), (1000, vec![Code::EnqueueBound]));

    assert_eq!(only(export).enqueue_ms, None);
    assert!((only(times(0.5, 0.3, 200.0)).enqueue_ms.unwrap().median - 0.3).abs() < 0.002);
    let bare = only(r#"[{"computeMs": 2}]"#);
    assert_eq!((bare.enqueue_ms, bare.latency_ms, bare.batches_per_second), (None, None, None));
}

#[test]
fn eight_bits_that_are_slower_are_explained() {
    let run = |flags, compute_ms| Log { flags, compute_ms, ..HEALTHY }.run();
    let (half, eight) = (run("--loadEngine=a.trt --fp16", 2.9), run("--loadEngine=b.trt --int8", 5.6));
    let found = |base, new| Comparison::of_runs(base, new, 0.02).unwrap().findings;
    expect![[r#"
        precision-fallback: The --int8 run takes 1.93 times as long as that with fp16, so much of it likely does not run in int8.
          It takes 5.60 ms against 2.90 ms. --int8 only permits 8 bits, and a layer with no scales or no such kernel runs wider and, without --fp16, in FP32. The engine was loaded, so the flag had no effect, and only hints at its build.
    "#]].assert_eq(&told(&found(&half, &eight)));
    assert_eq!(found(&eight, &half), found(&half, &eight));
    let (faster, larger) = (
        run("--loadEngine=b.trt --int8", 1.6),
        Log { flags: "--int8", batch: 4, compute_ms: 5.6, ..HEALTHY }.run(),
    );
    assert_eq!((found(&half, &faster), found(&half, &larger)), (vec![], vec![]));

    let three = Explanation::of(vec![
        run("--onnx=m.onnx", 6.0),
        run("--onnx=m.onnx --fp16", 2.9),
        run("--onnx=m.onnx --int8", 5.6),
    ]);
    assert!(matches!(&three.findings[..], [only] if only.message.starts_with("Run 3")));
}

#[test]
fn only_runs_of_one_model_form_a_series() {
    let is_series = |flags: [&'static str; 2]| {
        let run = |flags, batch, compute_ms| Log { flags, batch, compute_ms, ..HEALTHY }.run();
        Explanation::of(vec![run(flags[0], 1, 2.0), run(flags[1], 8, 9.0)]).sweep.is_some()
    };
    assert!(is_series(["--onnx=resnet50_b1.onnx", "--onnx=resnet50_b8.onnx"]));
    assert!(!is_series(["--onnx=resnet18.onnx", "--onnx=resnet50.onnx"]));
    assert!(!is_series(["--onnx=bert/model.onnx", "--onnx=gpt/model.onnx"]));
    assert!(!is_series(["--deploy=small.prototxt --batch=1", "--deploy=large.prototxt --batch=8"]));
}

#[test]
fn two_distant_batches_leave_the_knee_to_the_fit() {
    let runs = [1, 64].map(|batch| Log { batch, compute_ms: 1.2 + 0.75 * batch as f64, ..HEALTHY }.run());
    let message = &Explanation::of(runs.into()).findings[0].message;
    assert!(message.contains("at batch 64, and by the fit from about 12,"), "{message}");
}

#[test]
fn the_setup_is_the_logs() {
    const DUMPED: &[&str] = &[
        "[I] Layers:\nName: Half, LayerType: CaskConvolution, Inputs: [ { Name: Int8, Format/Datatype: Float }], Outputs: []",
    ];
    assert_eq!(codes(&Log { build: DUMPED, ..HEALTHY }.run().findings), [Code::PrecisionFallback]);

    let dla =
        Log { build: &["[I] DLACore: 1(With GPU fallback)", "[I] [TRT] [GpuLayer] SOFTMAX: a"], ..HEALTHY }
            .run();
    assert_eq!(dla.device.name, "DLA 1 of Some GPU");
    assert!(dla.notes[0].contains("left 1 of its layers to the GPU"));
    assert_eq!(Log { build: &["[I] DLACore: "], ..HEALTHY }.run(), HEALTHY.run());

    let paced = Log { flags: "--fp16 --stronglyTyped --exposeDMA --idleTime=5", ..HEALTHY }.run();
    assert_eq!(
        (paced.precision.requested, paced.load.arrivals, paced.load.idle_ms),
        (None, Arrivals::Serial, 5.0)
    );

    let built = only(
        "[W] [TRT] Calibrator is not being used.\n&&&& PASSED TensorRT.trtexec # trtexec --int8 --fp16 --buildOnly",
    );
    assert_eq!(built.notes, ["The run only built an engine, so it has no times."]);
}

#[test]
fn a_long_profile_is_cut_in_the_terminal_and_whole_on_the_page() {
    let rows = (0..600).map(|layer| json!({"name": format!("layer{layer}"), "averageMs": 0.25}));
    let run = only(json!(rows.collect::<Vec<_>>()).to_string());
    assert!(run.text().lines().count() < 40 && run.text().contains("575 kernels"));
    let page = run.html();
    assert!((0..600).all(|layer| page.contains(&format!(">layer{layer}<"))));
}
