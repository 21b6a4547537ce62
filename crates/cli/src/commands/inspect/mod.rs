//! `truexec inspect`: what a model or an engine is, without a GPU and without reading weights.

mod page;

pub use page::describe_port;

use crate::Status;
use crate::console::{note, print};
use crate::flags::Flags;
use crate::open::{FunctionArgs, ShapeArgs};
use crate::results::{check_targets, is_standard_output, write};
use anyhow::Result;
use clap::Args;
use page::Page;
use serde_json::json;
use std::path::{Path, PathBuf};
use truexec_build::Sources;
use truexec_engine::{BuildOptions, EngineFile, Shapes};
use truexec_model::{InputShapes, Inspection, inspect, inspect_narrowed};
use truexec_onnx::Model;
use truexec_report::to_json;

#[derive(Args)]
pub struct Arguments {
    /// An ONNX file or an engine
    model: PathBuf,
    #[command(flatten)]
    sizes: ShapeArgs,
    #[command(flatten)]
    functions: FunctionArgs,
    /// Also list every node with the tensors that it gives, or every kernel of an engine
    #[arg(long)]
    nodes: bool,
    /// Write it all as JSON; - is standard output
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<Status> {
    let path = &arguments.model;
    check_targets(arguments.json.as_deref(), &Sources::new([path]).and(&arguments.functions.files))?;
    let engine = EngineFile::is_engine(path).then(|| EngineFile::open(path)).transpose()?;
    let inspection = match &engine {
        Some(engine) => {
            arguments.functions.note_unused(path);
            inspect_narrowed(&engine.model()?, &engine.options()?.shapes.0, engine.narrowed_weights()?)?
        }
        None => inspect_file(&arguments.functions.load(path)?, &arguments.sizes)?,
    };
    if let Some(target) = &arguments.json {
        let mut document = json!({"schema": 1, "file": path.to_string_lossy(), "model": inspection});
        if let Some(engine) = &engine {
            let (origin, options, coverage) = (engine.origin(), engine.options()?, engine.coverage());
            document["engine"] = json!({
                "release": origin.release,
                "source": origin.source.as_deref().map(Path::to_string_lossy),
                "source_hash": origin.source_hash,
                "min_shapes": options.min_shapes.0,
                "max_shapes": options.max_shapes.0,
                "prepared_shapes": prepared_shapes(&options).map(|shapes| &shapes.0).collect::<Vec<_>>(),
                "buckets": coverage.as_ref().map(|coverage| &coverage.buckets),
                "compiling": coverage.as_ref().and_then(|coverage| coverage.compiling.as_ref()),
                "pins": options.pins,
                "plan": engine.summary(),
            });
        }
        write(target, &to_json(&document)?)?;
    }
    if !arguments.json.as_deref().is_some_and(is_standard_output) {
        let mut page = Page::default();
        match &engine {
            Some(engine) => page.engine(path, engine, &inspection, arguments.nodes)?,
            None => page.model(path, &inspection, arguments.nodes),
        }
        print(page.text())?;
    }
    inspection.notes.iter().for_each(note);
    Ok(Status::Done)
}

fn inspect_file(model: &Model, sizes: &ShapeArgs) -> Result<Inspection> {
    let (shapes, notes) = match sizes.settle_if_possible(model)? {
        Ok(settled) => (settled.shapes.0.clone(), settled.notes().map(|note| note.spell(&Flags)).collect()),
        Err(open) => (
            InputShapes::new(),
            vec![format!("FLOPs, hazards and faulty nodes are not known, because {open}")],
        ),
    };
    let mut inspection = inspect(model, &shapes)?;
    inspection.notes.extend(notes);
    Ok(inspection)
}

/// Those that an engine has plans of their own for, the opt shapes first.
fn prepared_shapes(options: &BuildOptions) -> impl Iterator<Item = &Shapes> {
    std::iter::once(&options.shapes).chain(&options.prepared_shapes)
}
