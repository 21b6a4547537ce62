//! `truexec bench`: builds if need be, checks, measures and explains.

use crate::Status;
use crate::console::note;
use crate::measure::{RunArgs, catch_ctrl_c};
use crate::open::ModelArgs;
use crate::results::ResultArgs;
use anyhow::{Result, ensure};
use clap::Args;
use std::path::PathBuf;
use truexec_engine::{EngineFile, Shapes};
use truexec_report::Stop;

#[derive(Args)]
pub struct Arguments {
    /// An ONNX file or an engine
    model: PathBuf,
    #[command(flatten)]
    build: ModelArgs,
    /// Let requests take these shapes of an engine's range in rotation. Give it once for each
    #[arg(long, value_name = "SHAPES", conflicts_with_all = ["inputs", "shapes", "dims", "rate", "idle", "streams", "profile"])]
    mix: Vec<Shapes>,
    /// Measure even if the outputs are NaN or infinite
    #[arg(long)]
    allow_non_finite: bool,
    #[command(flatten)]
    run: RunArgs,
    #[command(flatten)]
    results: ResultArgs,
    /// Write a trace that opens in Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Write the profile as a table, with a row for each kernel
    #[arg(long, value_name = "FILE", requires = "profile")]
    profile_csv: Option<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<Status> {
    let Arguments { model, results, trace, profile_csv, .. } = arguments;
    results.check(&[trace, profile_csv], &arguments.build.sources(&[model], &[&arguments.run.inputs]))?;
    ensure!(
        arguments.mix.is_empty() || EngineFile::is_engine(model),
        "--mix needs an engine for a range of shapes; make one with `truexec build --min-shapes ... --max-shapes ...`"
    );
    let mut bench = arguments.run.open(model, &arguments.build)?.bench;
    let options = arguments.run.options();

    let may_run = arguments.allow_non_finite || bench.facts().checks.iter().all(|check| check.passed);
    let report = if may_run {
        catch_ctrl_c(&options.interrupt)?;
        if arguments.mix.is_empty() {
            bench.run(&options)?
        } else {
            bench.run_mixed(&arguments.mix, &options)?
        }
    } else {
        note(
            "the outputs are not finite, so nothing was timed; `truexec verify` looks into it, and --allow-non-finite times it anyway",
        );
        bench.facts().clone()
    };
    results
        .deliver(&report, &[(trace, &|| Ok(report.trace())), (profile_csv, &|| Ok(report.profile_csv()))])?;
    Ok(match report.stop {
        _ if !arguments.allow_non_finite && report.checks.iter().any(|check| !check.passed) => {
            Status::CheckFailed
        }
        Some(Stop::Interrupted) => Status::Inconclusive,
        _ => Status::Done,
    })
}
