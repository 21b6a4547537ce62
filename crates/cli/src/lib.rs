//! Internal to truexec: the command. It parses arguments and prints; the libraries do the work.

mod commands;
mod console;
mod data;
mod flags;
mod gates;
mod measure;
mod open;
mod results;
mod rewriting;
mod scales;
mod search;
mod trtexec;

use anyhow::Result;
use clap::Parser;
use clap::error::{ContextKind, ContextValue};
use std::ffi::OsString;
use truexec_build::PrecisionChoice;

/// Inspects, builds, checks and measures inference engines for ONNX models.
#[derive(Parser)]
#[command(name = "truexec", version)]
#[command(
    after_help = "trtexec's flags work too: truexec --onnx=FILE --fp16. `truexec --onnx=FILE --help` lists them."
)]
enum Command {
    /// Describe a model or an engine, and list all that would keep it from being built
    Inspect(commands::inspect::Arguments),
    /// Change a model's batch size, and prove the result
    Rebatch(commands::rebatch::Arguments),
    /// Cut a model at named tensors
    Extract(commands::extract::Arguments),
    /// Calibrate a model, and write it with Q/DQ nodes for INT8 or FP8
    Quantize(commands::quantize::Arguments),
    /// Build and tune an engine
    Build(commands::build::Arguments),
    /// Run one inference, and save its outputs
    Run(commands::run::Arguments),
    /// Continue prompts with a decoder, and measure its tokens a second
    Generate(commands::generate::Arguments),
    /// Compare the outputs with FP32 on the CPU or with your own, and find where they go wrong
    Verify(commands::verify::Arguments),
    /// Check and measure a model or an engine, and explain the result
    Bench(commands::bench::Arguments),
    /// Measure a model over batch sizes, shapes, precisions and streams
    Sweep(commands::sweep::Arguments),
    /// Say whether a run or a model is slower than another, and why
    Compare(commands::compare::Arguments),
    /// Explain saved reports, and trtexec's logs and exports
    Explain(commands::explain::Arguments),
    /// List the GPUs and libraries found, and how to get what is missing
    Doctor(commands::doctor::Arguments),
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    #[command(hide = true)]
    ManPages { folder: std::path::PathBuf },
}

/// How a command that met no error ended. An error is status 1, and wrong usage 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Status {
    Done = 0,
    /// Outputs were wrong, or the new run was slower.
    CheckFailed = 3,
    Inconclusive = 4,
}

fn run(command: Command) -> Result<Status> {
    match command {
        Command::Completions { shell } => commands::shell::completions(shell),
        Command::ManPages { folder } => commands::shell::man_pages(&folder),
        Command::Inspect(arguments) => commands::inspect::run(&arguments),
        Command::Rebatch(arguments) => commands::rebatch::run(&arguments),
        Command::Extract(arguments) => commands::extract::run(&arguments),
        Command::Quantize(arguments) => commands::quantize::run(&arguments),
        Command::Build(arguments) => commands::build::run(&arguments),
        Command::Doctor(arguments) => commands::doctor::run(&arguments),
        Command::Run(arguments) => commands::run::run(&arguments),
        Command::Generate(arguments) => commands::generate::run(&arguments),
        Command::Verify(arguments) => commands::verify::run(&arguments),
        Command::Bench(arguments) => commands::bench::run(&arguments),
        Command::Sweep(arguments) => commands::sweep::run(&arguments),
        Command::Compare(arguments) => commands::compare::run(&arguments),
        Command::Explain(arguments) => commands::explain::run(&arguments),
    }
}

/// Those who come from trtexec write `--fp16`.
fn with_precision_tip(mut error: clap::Error) -> clap::Error {
    let flag = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    if let Some(name) = flag.strip_prefix("--").filter(|name| name.parse::<PrecisionChoice>().is_ok()) {
        let tip = format!("write '--precision {name}'");
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

/// Runs the command line `words`, the program's name first, and returns the exit status.
pub fn main(words: Vec<OsString>) -> u8 {
    if let Some(words) = trtexec::command(&words) {
        return trtexec::main(&words);
    }
    let outcome =
        run(Command::try_parse_from(words).unwrap_or_else(|error| with_precision_tip(error).exit()));
    console::clear_progress();
    outcome.map_or_else(|error| console::report(&error), |status| status as u8)
}
