//! `truexec compare`: two saved runs, or two models measured in turns, with a verdict for CI.

use super::explain;
use crate::Status;
use crate::console::{WrongUsage, note};
use crate::gates::{GateArgs, error_of_rounded_weights};
use crate::measure::{Ready, RunArgs, catch_ctrl_c};
use crate::open::ModelArgs;
use crate::results::ResultArgs;
use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use itertools::Itertools;
use std::io::Read;
use std::path::{Path, PathBuf};
use truexec_bench::{interleave, usual_error};
use truexec_build::Agreement;
use truexec_build::PrecisionChoice;
use truexec_engine::{EngineFile, Tensor, ValueInfo};
use truexec_quant::{Batch, Feed};
use truexec_report::{Comparison, OutputComparison, Report, Saved, Verdict};

#[derive(Args)]
pub struct Arguments {
    /// An ONNX file, an engine, a report, a trtexec log (LOG#2 is its second run) or an --exportTimes file; or repeated runs, as A,B,C or a folder
    base: PathBuf,
    /// The same, for the run that is judged
    new: PathBuf,
    /// The smallest change that counts, in percent
    #[arg(long, value_name = "PERCENT", default_value = "2", value_parser = fraction)]
    threshold: f64,
    #[command(flatten)]
    build: ModelArgs,
    /// Build NEW in this precision, and BASE in that of --precision
    #[arg(long, value_name = "PRECISION")]
    new_precision: Option<PrecisionChoice>,
    #[command(flatten)]
    run: RunArgs,
    #[command(flatten)]
    results: ResultArgs,
}

fn fraction(percent: &str) -> Result<f64> {
    let percent = percent.trim_end_matches('%').parse().ok().filter(|percent| (0.0..1e3).contains(percent));
    percent.map(|percent: f64| percent / 1e2).context("give a percentage, such as 2")
}

enum Side {
    Saved(Vec<Report>),
    Model(Box<Ready>),
}

pub fn run(arguments: &Arguments) -> Result<Status> {
    let files = [&arguments.base, &arguments.new].into_iter().flat_map(|side| files_of(side)).collect_vec();
    let mut files = files.iter().map(PathBuf::as_path).collect_vec();
    files.extend(explain::runs_in_the_way(&files, &arguments.results));
    arguments.results.check(&[], &arguments.build.sources(&files, &[&arguments.run.inputs]))?;
    let mut new_build = arguments.build.clone();
    new_build.precision = arguments.new_precision.or(new_build.precision);
    let base = open(&arguments.base, &arguments.build.leaving_gates(), &arguments.run)?;
    let new = open(&arguments.new, &new_build.leaving_gates(), &arguments.run)?;
    let (options, threshold) = (arguments.run.options(), arguments.threshold);

    for (path, side) in [(&arguments.base, &base), (&arguments.new, &new)] {
        if let Side::Model(model) = side
            && let Some(failed) = model.bench.facts().checks.iter().find(|check| !check.passed)
        {
            note(format!("{} fails its check, so nothing was timed: {}", path.display(), failed.detail));
            return Ok(Status::CheckFailed);
        }
    }
    let searches = [arguments.build.precision, new_build.precision].contains(&Some(PrecisionChoice::Best));
    let gates = &arguments.build.gates;
    let outputs = match (&base, &new) {
        (Side::Model(base), Side::Model(new)) => Some(compare_outputs(base, new, gates)),
        _ if gates.are_given() && !searches => {
            bail!(WrongUsage(
                "a saved run holds no outputs for the gates to judge; give the two models".into()
            ))
        }
        _ => None,
    };
    let outputs = match outputs {
        Some(Err(error)) if gates.are_given() => return Err(error.context("cannot compare the outputs")),
        outputs => outputs,
    };
    catch_ctrl_c(&options.interrupt)?;
    let mut comparison = match (base, new) {
        (Side::Model(mut base), Side::Model(mut new)) => {
            interleave(&mut base.bench, &mut new.bench, &options, threshold)?
        }
        (Side::Saved(base), Side::Model(mut new)) => {
            Comparison::of_repeated_runs(&base, &[new.bench.run(&options)?], threshold)?
        }
        (Side::Model(mut base), Side::Saved(new)) => {
            Comparison::of_repeated_runs(&[base.bench.run(&options)?], &new, threshold)?
        }
        (Side::Saved(base), Side::Saved(new)) => {
            if arguments.run != RunArgs::default() || new_build.precision.is_some() {
                note("both runs are saved, so the options for building and measuring have no effect");
            }
            Comparison::of_repeated_runs(&base, &new, threshold)?
        }
    };
    let fails_gates = matches!(outputs, Some(Ok(Outputs { fails_gates: true, .. })));
    match outputs {
        Some(Ok(outputs)) => comparison.set_outputs(outputs.comparison),
        Some(Err(error)) => comparison.warnings.push(format!("The outputs were not compared: {error:#}.")),
        None => {}
    }
    arguments.results.deliver(&comparison, &[])?;
    Ok(match comparison.verdict {
        _ if fails_gates => Status::CheckFailed,
        Verdict::Faster | Verdict::Same => Status::Done,
        Verdict::Slower => Status::CheckFailed,
        Verdict::Inconclusive => Status::Inconclusive,
    })
}

fn open(path: &Path, build: &ModelArgs, run: &RunArgs) -> Result<Side> {
    Ok(match is_model(path) {
        true => Side::Model(run.open(path, build)?.into()),
        false if path.is_dir() => Side::Saved(explain::read(&[path])?.runs),
        false => Side::Saved(files_of(path).iter().map(|file| saved_run(file)).try_collect()?),
    })
}

/// The files of `A,B,C`, or the one that `side` names.
fn files_of(side: &Path) -> Vec<PathBuf> {
    match side.to_str().filter(|_| !side.exists()) {
        Some(list) => list.split(',').map(PathBuf::from).collect(),
        None => vec![side.into()],
    }
}

/// A pipe is never looked into, since what was read would be gone.
fn is_model(path: &Path) -> bool {
    let mut start = Vec::new();
    let mut read_start = || std::fs::File::open(path).and_then(|file| file.take(64).read_to_end(&mut start));
    path.is_file() && read_start().is_ok() && (EngineFile::is_engine(path) || !Saved::recognizes(&start))
}

fn saved_run(path: &Path) -> Result<Report> {
    let numbered = path.to_str().filter(|_| !path.exists()).and_then(|text| text.rsplit_once('#'));
    let numbered = numbered.and_then(|(file, number)| Some((Path::new(file), number.parse::<usize>().ok()?)));
    let (file, name) = (numbered.map_or(path, |(file, _)| file), path.display());
    ensure!(!file.is_dir(), "{name} is a folder; name it alone, or name its files");
    let mut runs = explain::read(&[file])?.runs;
    let run_number = |run: &Report| run.source_run.unwrap_or(1);
    let numbers = || runs.iter().map(run_number).join(", ");
    let position = match (runs.len(), numbered) {
        (0, _) => bail!("{name} is a sweep; compare two reports of `truexec bench`"),
        (1, None) => 0,
        (_, None) => bail!(WrongUsage(format!(
            "{name} holds several runs; choose one as '{name}#N', with N among {}",
            numbers()
        ))),
        (_, Some((_, number))) => (runs.iter().position(|run| run_number(run) == number))
            .with_context(|| format!("there is no {name}; the runs with times are {}", numbers()))?,
    };
    Ok(runs.swap_remove(position))
}

struct Outputs {
    comparison: OutputComparison,
    /// Whether a limit that the user gave is missed.
    fails_gates: bool,
}

/// Runs both models on the base's inputs.
fn compare_outputs(base: &Ready, new: &Ready, gates: &GateArgs) -> Result<Outputs> {
    let (ours, theirs) = (new.bench.engine(), base.bench.engine());
    let (mut own, mut reference, mut agreement) =
        (ours.context()?, theirs.context()?, Agreement::new(&gates.gates()?));
    let mut add = |batch: Batch| {
        let outputs = own
            .run(&matched(&batch.feed, ours.inputs())?)
            .context("the new model does not take the base's inputs")?;
        let references = renamed(reference.run(&batch.feed)?, ours.outputs());
        agreement.add(&batch, &outputs, &[references]).map(drop)
    };
    match &base.data {
        Some(data) => data.for_each(theirs, add)?,
        None => add(Batch::whole(base.bench.inputs().into()))?,
    }
    agreement.check_complete()?;
    let mut comparison = OutputComparison::default();
    let usual = error_of_rounded_weights([ours.graph(), theirs.graph()])
        .unwrap_or_else(|| usual_error(ours.summary()).max(usual_error(theirs.summary())));
    comparison.max_error = gates.max_error.unwrap_or(usual);
    comparison.relative_error =
        agreement.outputs().iter().map(|output| output.relative_error).fold(0.0, f64::max);
    (comparison.samples, comparison.top1_agreement) = (agreement.samples(), agreement.top1_agreement());
    let (of_errors, of_gates) = (agreement.error_faults(comparison.max_error), agreement.gate_faults()?);
    let fails_gates = !of_gates.is_empty() || gates.max_error.is_some() && !of_errors.is_empty();
    let poor_top1 = if gates.min_top1.is_none() { agreement.poor_top1() } else { Vec::new() };
    comparison.faults = [of_errors, of_gates, poor_top1].concat();
    Ok(Outputs { comparison, fails_gates })
}

/// Two exports of one network may name their tensors differently. Where no name is shared, the order pairs them.
fn renamed(tensors: Feed, declared: &[ValueInfo]) -> Feed {
    let is_shared = tensors.iter().any(|(name, _)| declared.iter().any(|own| own.name == *name));
    match is_shared || tensors.len() != declared.len() {
        true => tensors,
        false => declared.iter().zip(tensors).map(|(own, (_, tensor))| (own.name.clone(), tensor)).collect(),
    }
}

/// Those of `feed` that are among `inputs`, in their types.
fn matched(feed: &Feed, inputs: &[ValueInfo]) -> Result<Feed> {
    let convert = |(name, tensor): (String, Tensor)| {
        let dtype = inputs.iter().find(|input| input.name == name)?.dtype?;
        Some(tensor.convert(dtype).map(|tensor| (name, tensor)))
    };
    renamed(feed.clone(), inputs).into_iter().filter_map(convert).collect()
}
