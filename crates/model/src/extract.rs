//! Cuts a model at named tensors. The part keeps the model's metadata and free dimensions.

use crate::shapes::{InputShapes, settled_shapes, survey, with_doubled};
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use std::collections::{BTreeMap, HashSet};
use truexec_import::Facts;
use truexec_onnx::{Dim, Graph, Model, ValueInfo};

/// The part of `model` that computes the tensors `to` from the tensors `from`.
///
/// An empty `to` stands for the model's outputs. Inputs of the model stay where the part still needs
/// them. `shapes` serve to learn the types and shapes at the cuts; without them, the file's own
/// annotations must tell.
pub fn extract(model: &Model, from: &[String], to: &[String], shapes: &InputShapes) -> Result<Model> {
    let graph = &model.graph;
    from.iter().chain(to).try_for_each(|name| check_name(graph, name))?;
    let cuts = Cuts::new(model, shapes)?;
    let mut part = model.clone();
    if !to.is_empty() {
        part.graph.outputs = to.iter().unique().map(|name| cuts.declaration(name)).collect();
    }

    // A node whose output is now given may still be needed for its other outputs.
    let mut editor = crate::edit::Editor::new(model);
    for output in
        part.graph.nodes.iter_mut().flat_map(|node| &mut node.outputs).filter(|name| from.contains(name))
    {
        *output = editor.apply("Unused", []);
    }
    part.graph.initializers.retain(|name, _| !from.contains(name));
    part.graph.inputs.clear();
    part.graph.remove_unused();

    let needed: HashSet<_> = part.graph.outer_names().into_iter().map(String::from).collect();
    for name in from.iter().unique() {
        ensure!(needed.contains(name), "none of the part's outputs depends on `{name}`");
        let input = cuts.declaration(name);
        ensure!(
            input.dtype.is_some(),
            "the type of `{name}` is not known; give the sizes of the model's inputs, or cut elsewhere"
        );
        part.graph.inputs.push(input);
    }
    let kept =
        graph.inputs.iter().filter(|input| needed.contains(&input.name) && !from.contains(&input.name));
    part.graph.inputs.extend(kept.cloned());
    part.graph.value_info.retain(|info| !from.contains(&info.name) && !to.contains(&info.name));
    part.set_opset(model.opset().max(1));
    Ok(part)
}

fn check_name(graph: &Graph, name: &str) -> Result<()> {
    if graph.defined_names().any(|defined| defined == name) {
        return Ok(());
    }
    if let Some(node) = graph.nodes.iter().find(|node| node.name == name) {
        bail!(
            "`{name}` is a node, and a cut is at a tensor; that node gives `{}`",
            node.outputs.join("`, `")
        );
    }
    let similar = graph
        .defined_names()
        .filter(|defined| defined.to_lowercase().contains(&name.to_lowercase()))
        .take(5)
        .join("`, `");
    let hint = if similar.is_empty() {
        "`truexec inspect` can list them, with each node".into()
    } else {
        format!("it has `{similar}`")
    };
    bail!("the model has no tensor `{name}`; {hint}")
}

type Tensors = BTreeMap<String, Facts>;

/// What can be declared of a model's tensors.
struct Cuts<'a> {
    graph: &'a Graph,
    tensors: Tensors,
    /// For each free dimension, its size when doubled, and the tensors then.
    probes: Vec<(Dim, usize, Tensors)>,
}

impl<'a> Cuts<'a> {
    fn new(model: &'a Model, shapes: &InputShapes) -> Result<Self> {
        let graph = &model.graph;
        let Some(shapes) = settled_shapes(model, shapes) else {
            return Ok(Self { graph, tensors: Tensors::new(), probes: Vec::new() });
        };
        let free = graph
            .inputs
            .iter()
            .flat_map(|input| input.shape.iter().flatten())
            .filter(|dim| dim.size().is_none());
        let probe = |dim: &Dim| {
            let (doubled, size) = with_doubled(graph, &shapes, dim);
            anyhow::Ok((dim.clone(), size, survey(model, &doubled)?.0.tensors))
        };
        let tensors = survey(model, &shapes).context("cannot work out the shapes at the cuts")?.0.tensors;
        Ok(Self { graph, tensors, probes: free.unique().map(probe).try_collect()? })
    }

    fn declaration(&self, name: &str) -> ValueInfo {
        let declared = |infos: &'a [ValueInfo]| infos.iter().find(|info| info.name == name).cloned();
        let inferred = self.tensors.get(name).map(|facts| {
            ValueInfo::new(
                name,
                facts.dtype,
                facts.shape.iter().enumerate().map(|(axis, &size)| self.dim(name, axis, size)),
            )
        });
        let annotated = declared(&self.graph.outputs).or(declared(&self.graph.value_info));
        declared(&self.graph.inputs).or(inferred).or(annotated).unwrap_or(ValueInfo::untyped(name))
    }

    /// A size is fixed if no probe moves it, and has a free dimension's name if it moves just as that does.
    fn dim(&self, name: &str, axis: usize, size: usize) -> Dim {
        let probed = |tensors: &Tensors| tensors.get(name).and_then(|facts| facts.shape.get(axis)).copied();
        match self.probes.iter().filter(|(_, _, tensors)| probed(tensors) != Some(size)).collect_vec()[..] {
            [] => Dim::Fixed(size),
            [(dim, doubled, tensors)] if probed(tensors) == Some(*doubled) && 2 * size == *doubled => {
                dim.clone()
            }
            _ => Dim::Unknown,
        }
    }
}
