//! `truexec compare`: two saved runs, or two models measured in turns, with a verdict for CI.

use super::explain;
use crate::Status;
use crate::console::{WrongUsage, note};
use crate::measure::{RunArgs, catch_ctrl_c};
use crate::open::ModelArgs;
use crate::results::ResultArgs;
use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use itertools::Itertools;
use std::io::Read;
use std::path::{Path, PathBuf};
use truexec_bench::{Bench, interleave};
use truexec_build::PrecisionChoice;
use truexec_engine::EngineFile;
use truexec_report::{Comparison, Report, Saved, Verdict};

#[derive(Args)]
pub struct Arguments {
    /// A report, a trtexec log (LOG#2 is its second run), an --exportTimes file, an ONNX file or an engine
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
    Saved(Box<Report>),
    Model(Box<Bench>),
}

pub fn run(arguments: &Arguments) -> Result<Status> {
    arguments
        .results
        .check(&[], &arguments.build.sources(&[&arguments.base, &arguments.new], &[&arguments.run.inputs]))?;
    let mut new_build = arguments.build.clone();
    new_build.precision = arguments.new_precision.or(new_build.precision);
    let base = open(&arguments.base, &arguments.build, &arguments.run)?;
    let new = open(&arguments.new, &new_build, &arguments.run)?;
    let (options, threshold) = (arguments.run.options(), arguments.threshold);

    for (path, side) in [(&arguments.base, &base), (&arguments.new, &new)] {
        if let Side::Model(bench) = side
            && let Some(failed) = bench.facts().checks.iter().find(|check| !check.passed)
        {
            note(format!("{} fails its check, so nothing was timed: {}", path.display(), failed.detail));
            return Ok(Status::CheckFailed);
        }
    }
    catch_ctrl_c(&options.interrupt)?;
    let comparison = match (base, new) {
        (Side::Model(mut base), Side::Model(mut new)) => {
            interleave(&mut base, &mut new, &options, threshold)?
        }
        (Side::Saved(base), Side::Model(mut new)) => {
            Comparison::of_runs(&base, &new.run(&options)?, threshold)?
        }
        (Side::Model(mut base), Side::Saved(new)) => {
            Comparison::of_runs(&base.run(&options)?, &new, threshold)?
        }
        (Side::Saved(base), Side::Saved(new)) => {
            if arguments.run != RunArgs::default() || new_build.precision.is_some() {
                note("both runs are saved, so the options for building and measuring have no effect");
            }
            Comparison::of_runs(&base, &new, threshold)?
        }
    };
    arguments.results.deliver(&comparison, &[])?;
    Ok(match comparison.verdict {
        Verdict::Faster | Verdict::Same => Status::Done,
        Verdict::Slower => Status::CheckFailed,
        Verdict::Inconclusive => Status::Inconclusive,
    })
}

fn open(path: &Path, build: &ModelArgs, run: &RunArgs) -> Result<Side> {
    Ok(match is_model(path) {
        true => Side::Model(run.open(path, build)?.into()),
        false => Side::Saved(saved_run(path)?.into()),
    })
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
    ensure!(!file.is_dir(), "{name} is a folder; name one file, or give the folder to `truexec explain`");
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
