//! `truexec rebatch`: a model at another batch size.

use crate::Status;
use crate::console::{WrongUsage, note, print, show_progress};
use crate::open::ShapeArgs;
use crate::results::check_targets;
use anyhow::{Context, Result, ensure};
use clap::Args;
use std::path::{Path, PathBuf};
use truexec_engine::{EngineFile, Progress};
use truexec_model::{Batch, RebatchOptions, rebatch};
use truexec_onnx::Model;
use truexec_report::printable;

#[derive(Args)]
pub struct Arguments {
    /// The ONNX file
    #[arg(value_name = "ONNX")]
    model: PathBuf,
    /// Where the new model is written
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// The new batch size, or `dynamic`
    #[arg(long, value_name = "N|dynamic")]
    batch: Batch,
    /// An input's batch axis if it is not the first, or `none` for an input that all samples share
    #[arg(long = "axis", value_name = "INPUT=AXIS", value_parser = batch_axis)]
    axes: Vec<(String, Option<usize>)>,
    #[command(flatten)]
    sizes: ShapeArgs,
}

fn batch_axis(text: &str) -> Result<(String, Option<usize>)> {
    let (name, axis) = text.rsplit_once('=').context("write it like hidden=1")?;
    Ok((name.into(), (axis != "none").then(|| axis.parse()).transpose()?))
}

/// Loads the ONNX file at `path`, once it is clear that the result can be written to `output`.
pub fn load_for_rewriting(path: &Path, output: &Path) -> Result<Model> {
    ensure!(!EngineFile::is_engine(path), "{} is an engine; give its ONNX file", path.display());
    ensure!(
        output != Path::new("-"),
        WrongUsage("a model cannot go to standard output; give -o a file".into())
    );
    check_targets([output], &[path])?;
    let model = Model::load(path)?;
    model.notes.iter().for_each(note);
    Ok(model)
}

pub fn run(arguments: &Arguments) -> Result<Status> {
    let model = load_for_rewriting(&arguments.model, &arguments.output)?;
    let mut options = RebatchOptions::default();
    options.shapes = arguments.sizes.options().input_shapes(&model)?.0.0;
    options.axes = arguments.axes.iter().cloned().collect();
    show_progress(Progress::new("Proving", 0, 0));
    let result = rebatch(&model, arguments.batch, &options);
    let result = result.with_context(|| format!("cannot rebatch {}", arguments.model.display()))?;
    result.model.save(&arguments.output)?;

    let (output, from, to, proof) =
        (arguments.output.display(), result.original_batch, arguments.batch, result.proof);
    let edited = match result.edits.len() {
        0 => "no node had to change".into(),
        1 => "1 node changed".into(),
        count => format!("{count} nodes changed"),
    };
    let mut lines = vec![format!("Wrote {output}: batch {from} -> {to}; {edited}")];
    lines.extend(result.edits.iter().map(|edit| printable(&format!("  {}: {}", edit.node, edit.change))));
    lines.push(format!(
        "Proved on distinct samples: a batch of {} gives what the original gives at {from}, to within {:.0e}.",
        proof.batch,
        proof.error.max(f32::EPSILON.into())
    ));
    if to != Batch::Dynamic && to != Batch::Fixed(proof.batch) {
        lines.push(format!("A batch of {to} would take long on the CPU, so only its shapes were checked."));
    }
    print(lines.join("\n"))?;
    Ok(Status::Done)
}
