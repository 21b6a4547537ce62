//! A model at one set of input shapes: a compiled graph, and the CPU segment that follows it, if any.

use crate::compiled::{Compiled, History, context_bytes, weight_bytes};
use crate::source::Source;
use crate::{Device, Progress, Shapes, shapes, summary};
use anyhow::{Context, Result};
use itertools::Itertools;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use truexec_import::{Imported, Tail, import, labels};
use truexec_report::{KernelKind, KernelSummary, PlanSummary, Precision};
use truexec_tensor::Tensor;

/// Tensors by name.
pub type Values = BTreeMap<String, Tensor>;

pub struct Specialization {
    pub shapes: Shapes,
    /// The inputs whose values decided a shape or a branch.
    pub bound: Values,
    pub compiled: Compiled,
    pub tail: Option<Tail>,
    /// The weights that must not be stored narrower, whatever the plan says.
    pub exact_weights: BTreeSet<String>,
    pub summary: PlanSummary,
}

impl Specialization {
    pub fn build(
        source: &Source,
        device: &Device,
        shapes: Shapes,
        values: Values,
        history: History,
    ) -> Result<Self> {
        (device.progress)(Progress::new("Importing", 0, 0));
        source.check_files()?;
        let mut bindings = source.bindings(&shapes, values);
        let imported = import(&source.model, &bindings, &truexec_cpu::evaluate);
        let imported = imported.with_context(|| match shapes.0.is_empty() {
            true => "cannot build the model".into(),
            false => format!("cannot build the model for {shapes}"),
        })?;
        let compiled = Compiled::with_history(&imported.graph, device, &source.options, history)?;
        let summary = summarize(source, device, &imported, &compiled);
        bindings.values.retain(|name, _| imported.bound_inputs.contains(name));
        let Imported { tail, exact_weights, .. } = imported;
        Ok(Self { shapes, bound: bindings.values, compiled, tail, exact_weights, summary })
    }

    pub fn serves(&self, shapes: &Shapes, values: &Values) -> bool {
        self.shapes == *shapes && self.bound.iter().all(|(name, bound)| values.get(name) == Some(bound))
    }
}

fn summarize(source: &Source, device: &Device, imported: &Imported, compiled: &Compiled) -> PlanSummary {
    let (plan, mut summary) = (&compiled.plan, PlanSummary::default());
    (summary.device, summary.requested) = (device.summary(), source.options.precision);
    summary.synthetic_scales = source.model.metadata.contains_key(truexec_onnx::Model::SYNTHETIC_SCALES);
    summary.inputs = summary::tensors(&plan.inputs);
    summary.outputs = summary::tensors(&plan.outputs);
    let declared: HashSet<_> = source.model.graph.outputs.iter().map(|output| &output.name).collect();
    summary.outputs.retain(|output| declared.contains(&output.name));
    let shapes = plan.inputs.iter().map(|input| (&input.name, input.shape.clone())).collect();
    summary.batch = shapes::batch(&source.model.graph.inputs, &shapes);
    (summary.weight_bytes, summary.arena_bytes) = (weight_bytes(plan), context_bytes(plan));
    summary.kernels = summary::kernels(compiled);
    summary.notes = [&source.notes[..], &imported.notes, &compiled.executable.notes()].concat();
    if summary.synthetic_scales {
        summary.notes.push("the 8-bit scales are made up, so the engine is good for timing only".into());
    }
    if let Some(tail) = &imported.tail {
        let (first, operator) = tail.nodes().next().unwrap_or_default();
        let name = format!("{}: CPU segment from {operator}", summary.kernels.len());
        let mut kernel = KernelSummary::new(name, KernelKind::Other, Precision::Fp32);
        kernel.nodes = tail.nodes().map(|(label, _)| label.to_owned()).collect();
        (kernel.tactic, kernel.segment) = ("host".into(), 1);
        summary.notes.push(format!(
            "shapes depend on the data from node `{first}` ({operator}) on, so {} of the nodes run in a CPU segment",
            kernel.nodes.len()
        ));
        summary.kernels.push(kernel);
    }
    if !imported.unbound_inputs.is_empty() {
        let names = imported.unbound_inputs.iter().map(|name| format!("`{name}`")).join(", ");
        summary
            .notes
            .push(format!("giving the values of {names} with --inputs would shorten the CPU segment"));
    }
    // A node of a function or a subgraph is named after the node that holds it.
    let run = summary.kernels.iter().flat_map(|kernel| &kernel.nodes);
    let run: HashSet<_> = run
        .flat_map(|name| name.match_indices('/').map(|(end, _)| &name[..end]).chain([&name[..]]))
        .collect();
    let mut folded = labels(&source.model.graph.nodes);
    folded.retain(|label| !run.contains(label.as_str()));
    summary.folded_nodes = folded;
    summary
}
