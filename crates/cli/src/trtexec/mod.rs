//! trtexec's own flags and output, as a thin translation onto the libraries.
//!
//! Each flag is honoured, or accepted with a note, or refused with the reason; none is dropped in silence.
//! As with trtexec, the exit status is 0 or 1.

mod accuracy;
mod engine;
mod exports;
mod flags;
mod line;
mod log;
mod manual;
mod precision;
mod shapes;
mod spelling;
mod summary;
mod values;

use crate::{console, measure, results};
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use line::Line;
use log::{general, info, warn};
use spelling::TrtexecFlags;
use std::path::{Path, PathBuf};
use std::time::Duration;
use truexec_bench::{Inputs, Length, Options};
use truexec_build::Sources;
use truexec_engine::{Device, Transfers};
use truexec_error::spell;
use truexec_report::Arrivals;

/// The whole command, if it is in trtexec's dialect: under trtexec's name, or with a flag for its first word.
pub fn command(words: &[std::ffi::OsString]) -> Option<Vec<String>> {
    let words = words.iter().map(|word| word.to_string_lossy().into_owned()).collect_vec();
    let is_named_so = Path::new(words.first()?).file_stem().is_some_and(|name| name == "trtexec");
    let is_flag = |word: &String| word.starts_with("--") && !["--help", "--version"].contains(&word.as_str());
    (is_named_so || words.get(1).is_some_and(is_flag)).then_some(words)
}

pub fn main(words: &[String]) -> u8 {
    let (command, arguments) = (words.join(" "), &words[1..]);
    let outcome = match Line::parse(arguments) {
        Ok(line) if arguments.is_empty() || line.has("help") => console::print(manual::help()),
        parsed => {
            let outcome = log::banner("RUNNING", &command).and_then(|()| run(&parsed?));
            outcome.as_ref().err().into_iter().for_each(|error| log::error(spell(error, &TrtexecFlags)));
            log::banner(if outcome.is_ok() { "PASSED" } else { "FAILED" }, &command).and(outcome)
        }
    };
    u8::from(outcome.is_err())
}

fn run(line: &Line) -> Result<()> {
    let path = line.path("loadEngine").or(line.path("onnx"));
    let path = path.context("Give the model with --onnx=FILE, or an engine with --loadEngine=FILE.")?;
    let targets = exports::FILES.iter().filter_map(|flag| line.path(flag)).collect_vec();
    ensure!(
        targets.iter().all(|target| target != "-"),
        "standard output holds the log, so `-` cannot be written to; name a file"
    );
    let sources = ["onnx", "functions", "loadEngine", "calib", "loadInputs", "loadRefOutputs"]
        .map(|flag| line.path(flag));
    results::check_targets(targets.iter().map(PathBuf::as_path), &Sources::new(sources.iter().flatten()))?;
    accuracy::check_flags(line)?;
    announce(line, &path)?;

    let device = engine::device(line)?;
    let options = options(line, &device)?;
    summary::device(&device)?;
    let engine::Ready { opened, shapes } = engine::open(line, &path, &device)?;
    let engine = opened.engine.clone();
    summary::plan(engine.summary())?;
    exports::of_engine(line, &engine)?;
    if let Some(flag) = ["skipInference", "buildOnly"].into_iter().find(|flag| line.has(flag)) {
        let unwritten = exports::FILES
            .into_iter()
            .filter(|file| line.has(file) && !["saveEngine", "exportLayerInfo"].contains(file));
        unwritten.for_each(|file| warn(format!("--{file} has no effect here: --{flag} runs no inference.")));
        return info(format!("Skipped inference phase since --{flag} is added."));
    }

    let mut inputs = Inputs::default();
    if let Some(batch) = line.number("batch").filter(|_| line.has("loadEngine") && shapes.0.is_empty()) {
        inputs.dims.insert("batch".into(), batch);
    }
    inputs.shapes = shapes;
    let mut bench = measure::prepare(&path, opened, inputs)?;
    if let Some((asked, real)) =
        line.number::<usize>("batch").zip(bench.facts().batch).filter(|(asked, real)| asked != real)
    {
        bail!(
            "--batch={asked} cannot be run: the shapes have a batch of {real}. Leave --batch out, or change the shapes."
        );
    }
    summary::bindings(bench.facts())?;
    for failed in bench.facts().checks.iter().filter(|check| !check.passed) {
        warn(format!("The outputs are not fit for use: {}.", failed.detail));
    }
    let is_accurate = accuracy::passes(line, &engine, &bench)?;

    summary::load(&options.load)?;
    info("Starting inference")?;
    std::thread::sleep(milliseconds(line, "sleepTime", 0.0));
    measure::catch_ctrl_c(&options.interrupt)?;
    let report = bench.run(&options)?;
    summary::performance(line, &report, 1e3 * options.warm_up.unwrap_or_default().as_secs_f64())?;
    exports::of_run(line, &bench, &report).and(summary::findings(&report))?;
    ensure!(is_accurate, "The outputs differ from the references.");
    Ok(())
}

/// Says how the command was understood.
fn announce(line: &Line, path: &Path) -> Result<()> {
    info("This is truexec, taking trtexec's flags. It is not TensorRT, and runs its own engine.")?;
    info(match line.sign_of_11() {
        Some(flag) => {
            format!("Defaults: those of trtexec 11, because of --{flag} (a CUDA graph, no data transfers)")
        }
        None => "Defaults: those of trtexec 10.x (no CUDA graph, with data transfers)".into(),
    })?;
    let role = if line.has("loadEngine") { "Load engine" } else { "Model" };
    info(format!("=== Model Options ===\n{role}: {}", path.display()))?;
    let workspace = line.text("workspace").map(|size| format!("workspace:{size}"));
    if let Some(pools) = line.text("memPoolSize").or(workspace.as_deref()) {
        let pools =
            values::pools(pools)?.into_iter().map(|(pool, size)| format!("{pool}: {} MiB", general(size)));
        info(format!("Memory Pools: {}", pools.format(", ")))?;
    }
    line.without_effect().into_iter().for_each(warn);
    Ok(())
}

fn milliseconds(line: &Line, flag: &str, default: f64) -> Duration {
    Duration::from_secs_f64(line.number(flag).unwrap_or(default) / 1e3)
}

fn options(line: &Line, device: &Device) -> Result<Options> {
    let (mut options, is_eleven) = (Options::default(), line.sign_of_11().is_some());
    let load = &mut options.load;
    load.streams = line.number("infStreams").or(line.number("streams")).unwrap_or(1);
    load.cuda_graph = if is_eleven { !line.has("noCudaGraph") } else { line.has("useCudaGraph") };
    let copies = if is_eleven { line.has("includeDataTransfers") } else { !line.has("noDataTransfers") };
    load.transfers = if copies { Transfers::Pinned } else { Transfers::None };
    load.arrivals = if line.has("exposeDMA") { Arrivals::Serial } else { Arrivals::Pipelined };
    load.idle_ms = line.number("idleTime").unwrap_or(0.0);

    let duration =
        Duration::try_from_secs_f64(line.number("duration").unwrap_or(3.0)).unwrap_or(Duration::MAX);
    options.length = Length::AtLeast(duration, line.number("iterations").unwrap_or(10) * load.streams);
    options.warm_up = Some(milliseconds(line, "warmUp", 200.0));
    options.profile = line.has("dumpProfile") || line.has("exportProfile");
    options.load = options.load_on(device.summary().kind)?;
    Ok(options)
}
