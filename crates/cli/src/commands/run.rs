//! `truexec run`: one inference, from files to a file.

use crate::Status;
use crate::console::{WrongUsage, note, print};
use crate::open::{ModelArgs, Opened};
use crate::results::check_output;
use anyhow::{Result, bail, ensure};
use clap::Args;
use std::path::{Path, PathBuf};
use truexec_report::printable;
use truexec_tensor::{Tensor, write_npy, write_npz};

const INVENTS_NONE: &str = "`truexec bench` can invent inputs";

#[derive(Args)]
pub struct Arguments {
    /// An ONNX file or an engine
    model: PathBuf,
    /// An .npz file, a folder of NAME.npy files, a lone file for a lone input, or name:FILE,...
    #[arg(long, value_name = "DATA")]
    inputs: Option<String>,
    /// The .npz file to write, with an array named after each output; or an .npy file for a lone output
    #[arg(long, value_name = "OUT.npz")]
    outputs: Option<PathBuf>,
    #[command(flatten)]
    build: ModelArgs,
}

pub fn run(arguments: &Arguments) -> Result<Status> {
    if let Some(path) = &arguments.outputs {
        check_output(path, &arguments.build.sources(&[&arguments.model], &[&arguments.inputs]))?;
    }
    let build = ModelArgs { needs_all_inputs: Some(INVENTS_NONE), ..arguments.build.clone() };
    let Opened { engine, inputs, .. } = build.open(&arguments.model, arguments.inputs.as_deref())?;
    // An engine may lack some: those that were bound when it was built.
    let lacks_inputs = arguments.inputs.is_none() && !engine.inputs().is_empty();
    ensure!(!lacks_inputs, WrongUsage(format!("give the model's inputs with --inputs; {INVENTS_NONE}")));
    super::build::note_missing_scales(engine.summary());
    let outputs = engine.context()?.run(&inputs)?;
    if let Some(path) = &arguments.outputs {
        save(path, &outputs)?;
    }
    outputs.iter().try_for_each(|(name, tensor)| print(format!("{}: {tensor:?}", printable(name))))?;
    let faults = truexec_bench::non_finite_values(&outputs);
    if !faults.is_empty() {
        note(format!("{faults}; `truexec verify` finds where they arise"));
    }
    Ok(Status::Done)
}

fn save(path: &Path, outputs: &[(String, Tensor)]) -> Result<()> {
    match (path.extension().is_some_and(|end| end.eq_ignore_ascii_case("npy")), outputs) {
        (false, _) => write_npz(path, outputs.iter().map(|(name, tensor)| (name.as_str(), tensor))),
        (true, [(_, tensor)]) => write_npy(path, tensor),
        (true, _) => bail!(WrongUsage(format!(
            "an .npy file holds one array, and the model has {} outputs; name an .npz file",
            outputs.len()
        ))),
    }
}
