//! `truexec build`: an ONNX file becomes an engine's file.

use crate::Status;
use crate::console::{note, print, print_lines};
use crate::open::{ModelArgs, Opened};
use crate::results::check_output;
use crate::search;
use anyhow::{Result, ensure};
use clap::Args;
use indicatif::DecimalBytes;
use std::path::PathBuf;
use std::time::Instant;
use truexec_engine::{EngineFile, PlanSummary, Shapes};

#[derive(Args)]
pub struct Arguments {
    /// The ONNX file
    #[arg(value_name = "ONNX")]
    model: PathBuf,
    /// Where the engine is written
    #[arg(short, long, value_name = "ENGINE")]
    output: PathBuf,
    #[command(flatten)]
    build: ModelArgs,
    /// Example inputs. They settle shapes, and one whose values decide a shape is bound
    #[arg(long, value_name = "DATA")]
    inputs: Option<String>,
    /// The min shapes that the engine accepts
    #[arg(long, value_name = "SHAPES")]
    min_shapes: Option<Shapes>,
    /// The max shapes that the engine accepts
    #[arg(long, value_name = "SHAPES")]
    max_shapes: Option<Shapes>,
    /// Give these shapes of the range a plan of their own. It may be repeated
    #[arg(long, value_name = "SHAPES")]
    prepare: Vec<Shapes>,
    /// Pad other shapes up to a prepared one, and do not compile for them. The graph must show that this changes no output
    #[arg(long)]
    pad: bool,
    /// Print the plan's buffers and programs
    #[arg(long, hide = true)]
    dump_plan: bool,
}

pub fn run(arguments: &Arguments) -> Result<Status> {
    let (Arguments { model, output, .. }, started) = (arguments, Instant::now());
    ensure!(!EngineFile::is_engine(model), "{} is an engine already; give its ONNX file", model.display());
    check_output(output, &arguments.build.sources(&[model], &[&arguments.inputs]))?;

    let mut options = arguments.build.options()?;
    options.engine.min_shapes = arguments.min_shapes.clone().unwrap_or_default();
    options.engine.max_shapes = arguments.max_shapes.clone().unwrap_or_default();
    options.engine.prepared_shapes = arguments.prepare.clone();
    options.engine.pad_to_prepared = arguments.pad;
    let Opened { engine, search, .. } = arguments.build.build(model, arguments.inputs.as_deref(), options)?;
    search.iter().map(search::table).try_for_each(print)?;
    engine.save(output)?;
    if arguments.dump_plan {
        print_lines(engine.dump_plan().lines())?;
    }

    let (summary, (min, max)) = (engine.summary(), engine.shape_range());
    note_missing_scales(summary);
    let shares: Vec<_> = summary
        .flops_share()
        .iter()
        .map(|(precision, share)| format!(", {:.0}% {precision}", share * 100.0))
        .collect();
    let (size, seconds) = (DecimalBytes(output.metadata()?.len()), started.elapsed().as_secs_f64());
    let (weights, context) = (DecimalBytes(summary.weight_bytes), DecimalBytes(summary.arena_bytes));
    let shapes = if min == max { format!("{min:#}") } else { format!("{min:#} to {max:#}") };
    print_lines([
        format!("Built {} ({size}) in {seconds:.1} s for {}", output.display(), engine.device()),
        format!("  shapes   {shapes}"),
        format!("  kernels  {}{}", summary.kernels.len(), shares.concat()),
        format!("  memory   {weights} of weights, and {context} for each context"),
    ])?;
    Ok(Status::Done)
}

pub fn note_missing_scales(summary: &PlanSummary) {
    let requested = summary.requested.filter(|precision| precision.is_quantized());
    if let Some(precision) = requested.filter(|precision| !summary.flops_share().contains_key(precision)) {
        let reason = summary
            .arithmetic_kernels()
            .find_map(|kernel| Some((&kernel.name, kernel.wider_because.as_ref()?)));
        let example =
            reason.map_or(String::new(), |(kernel, reason)| format!(" (kernel {kernel}: {reason})"));
        note(format!(
            "nothing runs in {precision}{example}; `truexec quantize` on the float model writes Q/DQ nodes that do"
        ));
    }
}
