//! `truexec extract`: the part of a model between named tensors.

use super::inspect::describe_port;
use crate::Status;
use crate::console::{note, print};
use crate::open::ShapeArgs;
use crate::rewriting::RewriteArgs;
use anyhow::Result;
use clap::{ArgGroup, Args};
use truexec_model::{InputShapes, extract, inspect};
use truexec_onnx::Graph;
use truexec_report::printable;

#[derive(Args)]
#[command(group(ArgGroup::new("cuts").args(["from", "to"]).required(true).multiple(true)))]
pub struct Arguments {
    #[command(flatten)]
    files: RewriteArgs,
    /// The tensors that become inputs. The model's own inputs stay where they are still needed
    #[arg(long, value_name = "A,B")]
    from: Vec<String>,
    /// The tensors that become outputs [default: the model's outputs]
    #[arg(long, value_name = "C,D")]
    to: Vec<String>,
    #[command(flatten)]
    sizes: ShapeArgs,
}

/// Splits each list at its commas, unless the whole of it is a tensor's name.
fn names(graph: &Graph, lists: &[String]) -> Vec<String> {
    let split = |list: &String| match graph.defined_names().any(|name| name == list) {
        true => vec![list.clone()],
        false => list.split(',').map(|name| name.trim().to_owned()).filter(|name| !name.is_empty()).collect(),
    };
    lists.iter().flat_map(split).collect()
}

pub fn run(arguments: &Arguments) -> Result<Status> {
    let model = arguments.files.load()?;
    let shapes = arguments.sizes.settle_if_possible(&model)?;
    let (from, to) = (names(&model.graph, &arguments.from), names(&model.graph, &arguments.to));
    let part = extract(
        &model,
        &from,
        &to,
        shapes.as_ref().map_or(&InputShapes::new(), |settled| &settled.shapes.0),
    )?;
    if let (Err(open), true) = (&shapes, part.graph.outputs.iter().any(|output| output.dtype.is_none())) {
        note(format!("the part does not declare the types of its outputs, because {open}"));
    }
    part.save(&arguments.files.output)?;

    let (kept, all) = (part.graph.nodes.len(), model.graph.nodes.len());
    let mut lines = vec![format!("Wrote {}, with {kept} of {all} nodes", arguments.files.output.display())];
    let inspection = inspect(&part, &InputShapes::new())?;
    for (side, ports) in [("input ", &inspection.inputs), ("output", &inspection.outputs)] {
        lines.extend(
            ports.iter().map(|port| printable(&format!("  {side}  {}  {}", port.name, describe_port(port)))),
        );
    }
    print(lines.join("\n"))?;
    Ok(Status::Done)
}
