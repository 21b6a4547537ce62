//! A model at one set of input shapes: a compiled graph, and the CPU segment that follows it, if any.

use crate::buckets::Bucket;
use crate::compiled::{Compiled, Footprint, History};
use crate::generated_inputs::{IntegerUse, integer_uses};
use crate::options::enclosing_labels;
use crate::source::Source;
use crate::variants::Variants;
use crate::{BuildOptions, Device, Shapes, shapes, skipping, summary};
use anyhow::{Context, Result};
use itertools::{Itertools, izip};
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use truexec_error::{ErrorKind, Message, Opt, OrKind};
use truexec_import::{Bindings, Imported, InputAxis, Liveness, Tail, labels};
use truexec_plan::{NearMiss, Packing, Port};
use truexec_summary::{KernelKind, KernelSummary, PlanSummary, Precision, SkippedPadding};
use truexec_tensor::{DType, Tensor};

/// Tensors by name.
pub type Values = BTreeMap<String, Tensor>;

pub struct Specialization {
    pub shapes: Shapes,
    /// The inputs whose values decided a shape or a branch.
    pub bound: Values,
    pub compiled: Compiled,
    /// The model's outputs at their bounds, unless a tail computes them.
    pub outputs: Vec<Port>,
    /// The sizes that only a run knows.
    pub live: Liveness,
    pub packing: Option<Packing>,
    pub batch_axis: Option<InputAxis>,
    pub tail: Option<Arc<Tail>>,
    pub recipe: Recipe,
    pub variants: Variants,
    /// The weights that must not be stored narrower, whatever the plan says.
    pub exact_weights: BTreeSet<String>,
    /// One for each input.
    pub integer_uses: Vec<IntegerUse>,
    /// The summary's notes, as a front end can spell them.
    pub notes: Vec<Message>,
    pub summary: PlanSummary,
}

/// What a specialization is imported from.
#[derive(Clone)]
pub struct Recipe {
    pub bindings: Bindings,
    /// If it is not the whole model.
    pub resumes: Option<Resumption>,
    /// If it serves a part of the range, up to the shapes of `bindings`.
    pub bucket: Option<Bucket>,
}

/// A tail on the device.
#[derive(Clone)]
pub struct Resumption {
    pub tail: Arc<Tail>,
    /// Those of its inputs.
    pub types: Vec<DType>,
}

impl Recipe {
    /// The whole model, just as `bindings` have it.
    pub fn exact(bindings: Bindings) -> Self {
        Self { bindings, resumes: None, bucket: None }
    }
}

impl Specialization {
    pub fn from_recipe(
        source: &Source,
        device: &Device,
        mut recipe: Recipe,
        history: History,
    ) -> Result<Self> {
        device.announce("Importing");
        let shapes = Shapes(recipe.bindings.shapes.clone());
        let imported = source.import_recipe(&recipe).with_context(|| match shapes.0.is_empty() {
            true => "cannot build the model".into(),
            false => format!("cannot build the model for {shapes:#}"),
        });
        // A model that was built for other shapes before is not to blame.
        let imported = imported.or_kind(if history.shares_weights {
            ErrorKind::BadInput
        } else {
            ErrorKind::UnsupportedModel
        })?;
        let options = planning_options(source, &recipe, &imported)?;
        let compiled = Compiled::with_history(&imported.graph, device, &options, history)?;
        let notes = notes(source, &imported, &compiled);
        let mut summary = summarize(source, device, &imported, &compiled);
        let padding = options.packing.as_ref().and_then(|packing| packing.padding.as_ref());
        summary.skipped_padding = padding.map(|padding| match padding.on_the_left {
            true => SkippedPadding::BothSides,
            false => SkippedPadding::Right,
        });
        summary.notes = notes.iter().map(Message::to_string).collect();
        let values = &mut recipe.bindings.values;
        values.retain(|name, _| imported.bound_inputs.contains(name));
        // They are compared at each inference, whatever has become of a file that they were mapped from.
        for tensor in values.values_mut() {
            *tensor = Tensor::from_bytes(tensor.dtype(), tensor.shape(), tensor.bytes().to_vec())?;
        }
        let Imported { graph, live, tail, exact_weights, .. } = imported;
        Ok(Self {
            batch_axis: shapes::batch_axis(&source.model.graph.inputs, &shapes),
            shapes,
            bound: values.clone(),
            outputs: izip!(&compiled.plan.outputs, live.output_bounds())
                .map(|(port, shape)| Port { shape, ..port.clone() })
                .collect(),
            compiled,
            live,
            packing: options.packing,
            tail: tail.map(Arc::new),
            recipe,
            variants: Variants::default(),
            exact_weights,
            integer_uses: integer_uses(&graph),
            notes,
            summary,
        })
    }

    /// Whether the data decides any shape.
    pub fn depends_on_data(&self) -> bool {
        self.tail.is_some() || self.live.has_counts
    }

    /// Whether it has a CPU segment or a bound input, and so works on host tensors.
    pub fn needs_host_tensors(&self) -> bool {
        self.tail.is_some() || !self.bound.is_empty()
    }

    /// Whether each run is the same launch, with nothing for the host to do before it or to check after it.
    pub fn is_one_launch(&self) -> bool {
        self.tail.is_none() && !self.live.has_seed && !self.live.checks_counts()
    }

    /// Whether it is for just these shapes.
    pub fn serves(&self, shapes: &Shapes, values: &Values) -> bool {
        self.recipe.bucket.is_none() && self.shapes == *shapes && self.agrees_with(values)
    }

    /// Whether it is a bucket that takes these shapes, which are within the range.
    pub fn holds(&self, shapes: &Shapes, values: &Values, source: &Source) -> bool {
        self.recipe.bucket.as_ref().is_some_and(|bucket| bucket.holds(&self.shapes, shapes, source))
            && self.agrees_with(values)
            && self.live.resolve(&shapes.0).is_ok()
    }

    fn agrees_with(&self, values: &Values) -> bool {
        self.bound.iter().all(|(name, bound)| values.get(name) == Some(bound))
    }
}

/// The engine's options, with how this one graph is packed, and with the inputs that it is tuned on.
fn planning_options(source: &Source, recipe: &Recipe, imported: &Imported) -> Result<BuildOptions> {
    let (mut options, graph) = (source.options.clone(), &imported.graph);
    if let Some(bucket) = &recipe.bucket {
        (options.packing, options.has_dense_ports) = (bucket.packing.clone(), true);
        options.inputs.push(bucket.typical_extents(&imported.live)?);
    } else if options.skips_padding {
        options.packing = skipping::packing(source, &recipe.bindings, imported)?;
    }
    if let Some(packing) = options.packing.as_ref().filter(|packing| packing.padding.is_some()) {
        let (name, mask) = graph.inputs[packing.input].clone();
        let shapes = recipe.bucket.as_ref().map_or(&recipe.bindings.shapes, |bucket| &bucket.typical.0);
        let port = Port { shape: shapes[&name].clone(), name, dtype: graph[mask].dtype };
        options.inputs.push((port.name.clone(), skipping::typical_mask(&port)));
    }
    Ok(options)
}

fn summarize(source: &Source, device: &Device, imported: &Imported, compiled: &Compiled) -> PlanSummary {
    let (plan, mut summary) = (&compiled.plan, PlanSummary::default());
    (summary.device, summary.requested) = (device.summary(), source.options.precision);
    summary.synthetic_scales = source.model.metadata.contains_key(truexec_onnx::Model::SYNTHETIC_SCALES);
    summary.inputs = summary::tensors(&plan.inputs);
    summary.inputs.retain(|input| ![Liveness::EXTENTS, Liveness::SEED].contains(&&*input.name));
    summary.outputs = summary::tensors(&plan.outputs);
    izip!(&mut summary.outputs, imported.live.output_bounds())
        .for_each(|(output, bounds)| output.shape = bounds);
    let declared: HashSet<_> = source.model.graph.outputs.iter().map(|output| &output.name).collect();
    summary.outputs.retain(|output| declared.contains(&output.name));
    let shapes = plan.inputs.iter().map(|input| (&input.name, input.shape.clone())).collect();
    summary.batch = shapes::batch(&source.model.graph.inputs, &shapes);
    Footprint { weight_bytes: summary.weight_bytes, context_bytes: summary.arena_bytes } =
        Footprint::of(plan);
    summary.kernels = summary::kernels(compiled);
    if let Some(tail) = &imported.tail {
        let (_, operator) = tail.nodes().next().unwrap_or_default();
        let name = format!("{}: CPU segment from {operator}", summary.kernels.len());
        let mut kernel = KernelSummary::new(name, KernelKind::Other, Precision::Fp32);
        kernel.nodes = tail.nodes().map(|(label, _)| label.to_owned()).collect();
        (kernel.tactic, kernel.segment) = ("host".into(), 1);
        summary.kernels.push(kernel);
    }
    let run = summary.kernels.iter().flat_map(|kernel| &kernel.nodes);
    let run: HashSet<_> = run.flat_map(|name| enclosing_labels(name)).collect();
    let mut folded = labels(&source.model.graph.nodes);
    folded.retain(|label| !run.contains(label.as_str()));
    summary.folded_nodes = folded;
    summary
}

fn notes(source: &Source, imported: &Imported, compiled: &Compiled) -> Vec<Message> {
    let mut notes = source.notes.clone();
    notes.extend(imported.notes.iter().cloned().chain(compiled.executable.notes()).map(Message::new));
    if source.model.metadata.contains_key(truexec_onnx::Model::SYNTHETIC_SCALES) {
        notes.push("the 8-bit scales are made up, so the engine is good for timing only".into());
    }
    if let Some(tail) = &imported.tail {
        let ((first, operator), count) = (tail.nodes().next().unwrap_or_default(), tail.nodes().count());
        let then = match tail.has_gemms() {
            true => format!(
                "a CPU segment decides them, and the {count} nodes from there on are compiled at the first run"
            ),
            false => format!("{count} of the nodes run in a CPU segment"),
        };
        notes.push(Message::new(format!(
            "shapes depend on the data from node `{first}` ({operator}) on, so {then}"
        )));
    }
    notes.extend(imported.live.capacities().unique().map(|(node, capacity)| {
        Message::new(format!(
            "the data decides a size at node `{node}`, which has room for {capacity}, and the first run that needs more compiles again"
        )).remedy("a large example in {} makes more room from the start", [Opt::Inputs])
    }));
    let padded = compiled.plan.near_misses.iter().filter(|miss| miss.outcome == NearMiss::NOT_PACKED);
    notes.extend(padded.map(|miss| Message::new(format!("not all padding is skipped: {miss}"))));
    if !imported.unbound_inputs.is_empty() {
        let names = imported.unbound_inputs.iter().map(|name| format!("`{name}`")).join(", ");
        let unbound = Message::new(format!("the values of {names} decide a shape or a branch"));
        notes.push(unbound.remedy("giving them with {} would shorten the CPU segment", [Opt::Inputs]));
    }
    notes
}
