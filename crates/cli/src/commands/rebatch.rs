//! `truexec rebatch`: a model at another batch size.

use crate::Status;
use crate::console::{print, show_progress};
use crate::open::ShapeArgs;
use crate::rewriting::RewriteArgs;
use anyhow::{Context, Result};
use clap::Args;
use truexec_engine::Progress;
use truexec_model::{Batch, RebatchOptions, rebatch};
use truexec_report::printable;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    files: RewriteArgs,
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

pub fn run(arguments: &Arguments) -> Result<Status> {
    let model = arguments.files.load()?;
    let mut options = RebatchOptions::default();
    options.shapes = arguments.sizes.options()?.input_shapes(&model)?.0.0;
    options.axes = arguments.axes.iter().cloned().collect();
    show_progress(Progress::new("Proving", 0, 0));
    let result = rebatch(&model, arguments.batch, &options);
    let result = result.with_context(|| format!("cannot rebatch {}", arguments.files.model.display()))?;
    result.model.save(&arguments.files.output)?;

    let (output, from, to, proof) =
        (arguments.files.output.display(), result.original_batch, arguments.batch, result.proof);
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
