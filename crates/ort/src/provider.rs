//! A session's provider: claims what truexec can build, says what it cannot, and compiles the partitions.

use crate::NAME;
use crate::api::*;
use crate::ep_context::{ContextOptions, holds_engine};
use crate::factory::get_name;
use crate::fused::{Fused, Stage};
use crate::graph::{self, Reading, Weights};
use crate::partition::{Refusals, partition, refuse_blocked};
use crate::recipe::{Recipe, gives_sizes};
use anyhow::{Context, Result, bail};
use itertools::{Itertools, izip};
use std::path::PathBuf;
use truexec_engine::{Device, DeviceChoice, ErrorKind, ValueInfo};
use truexec_onnx::Node;
use truexec_serve::{Settings, slice_from_c};

/// How many nodes a warning names before it only counts them.
const MAX_NAMED: usize = 16;

#[repr(C)]
pub struct Provider {
    base: OrtEp,
    log: Log,
    settings: Settings,
    device: Device,
    contexts: ContextOptions,
    /// What the latest look at the main graph found. The runtime may look several times before it compiles.
    claim: Claim,
}

#[derive(Default)]
struct Claim {
    inputs: Vec<ValueInfo>,
    /// Whether one engine has all nodes.
    is_whole: bool,
    /// What the user has not been told yet.
    warning: Option<String>,
}

impl Provider {
    pub fn new(entries: &[(String, String)], log: Log) -> Result<Self> {
        let settings = settings(entries)?;
        settings.options.check()?;
        let device = settings.open_device()?;
        device.why_no_gpu().into_iter().for_each(|why| log.warn(&format!("truexec runs on the CPU: {why}")));
        let base = OrtEp {
            version: VERSION,
            get_name,
            get_capability,
            compile,
            release_node_compute_infos,
            rest: [0; _],
        };
        Ok(Self {
            base,
            log,
            settings,
            device,
            contexts: ContextOptions::new(entries),
            claim: Claim::default(),
        })
    }

    /// The groups of nodes that each become one.
    unsafe fn claim(&mut self, source: *const OrtGraph) -> Result<Vec<Vec<*const OrtNode>>> {
        // SAFETY: the caller vouches for the graph, and the model does not leave this function.
        let Reading { model, nodes, faults } = unsafe { graph::read(source, Weights::Borrowed) }?;
        let model = model.with_functions(&self.settings.options.functions)?;
        // SAFETY: the nodes are the graph's.
        let owners: Vec<_> = nodes.iter().map(|&node| unsafe { text(node, Node_GetEpName) }).try_collect()?;
        let is_taken = |position: usize| !owners[position].is_empty();
        let is_cached = |position: usize| holds_engine(&model.graph.nodes[position]);
        // Neither kind of node can join a new engine, and neither is worth a warning.
        let set_aside =
            (0..nodes.len()).filter(|&position| is_taken(position) || is_cached(position)).collect_vec();

        let mut refusals = faults;
        refusals.extend(set_aside.iter().map(|&position| (position, String::new())));
        refuse_blocked(&model, &self.settings.options.engine, &mut refusals);
        let mut groups = partition(&model.graph, &mut refusals);
        let is_whole = refusals.is_empty();
        for position in set_aside {
            refusals.remove(&position);
            groups.extend((!is_taken(position)).then(|| vec![position]));
        }
        let warning =
            (!refusals.is_empty()).then(|| self.describe(&model.graph.nodes, &refusals, groups.len()));
        self.claim = Claim { inputs: model.graph.inputs, is_whole, warning };
        if groups.is_empty() {
            self.warn();
        }
        Ok(groups
            .into_iter()
            .map(|group| group.into_iter().map(|position| nodes[position]).collect())
            .collect())
    }

    fn describe(&self, nodes: &[Node], refusals: &Refusals, engines: usize) -> String {
        let (left, all) = (refusals.len(), nodes.len());
        let mut lines = vec![format!(
            "truexec leaves {left} of {all} nodes to the runtime. Engines for the rest: {engines}"
        )];
        let named = refusals.iter().take(MAX_NAMED);
        lines.extend(named.map(|(&position, why)| format!("node `{}`: {why}", nodes[position].label())));
        lines.extend(
            (left > MAX_NAMED)
                .then(|| format!("and {} more; `truexec inspect` lists them", left - MAX_NAMED)),
        );
        if gives_sizes(&self.settings.options) && !self.contexts.is_enabled {
            lines.push(
                "the shapes in the options are not used: each engine is built for the first that reach it"
                    .into(),
            );
        }
        lines.join("\n  ")
    }

    fn warn(&mut self) {
        self.claim.warning.take().into_iter().for_each(|warning| self.log.warn(&warning));
    }

    /// The node that runs a partition, and if the session asks for it, its `EPContext` node.
    unsafe fn compile(
        &self,
        source: *const OrtGraph,
        fused: *const OrtNode,
    ) -> Result<(Fused, Option<*mut OrtNode>)> {
        // SAFETY: the caller vouches for both.
        let (Reading { mut model, faults, .. }, fused, path) = unsafe {
            (
                graph::read(source, Weights::Copied)?,
                graph::wiring(fused)?,
                PathBuf::from(text(source, Graph_GetModelPath)?),
            )
        };
        if let Some(fault) = faults.into_values().next() {
            bail!(fault);
        }
        model.graph.value_info.clear();
        let engine = match &model.graph.nodes[..] {
            [node] if holds_engine(node) => {
                let engine = self.contexts.load(node, &path, &self.device)?;
                engine.notes().iter().for_each(|note| self.log.warn(&note.to_string()));
                engine
            }
            _ => {
                let (all, options) = (&self.claim.inputs, self.settings.options.clone());
                let recipe = match self.claim.is_whole {
                    true => Recipe::of_whole(model, all, &self.device, options),
                    false => Recipe::of_part(model, all, &self.device, options, self.contexts.is_enabled)?,
                };
                if recipe.waits_for_inputs() && !self.contexts.is_enabled {
                    return Ok((Fused::new(fused, Stage::Waiting(Box::new(recipe)), self.log), None));
                }
                recipe.build(Vec::new(), self.log)?
            }
        };
        let saved =
            self.contexts.is_enabled.then(|| self.contexts.save(&engine, &fused, &path)).transpose()?;
        Ok((Fused::new(fused, engine.into(), self.log), saved))
    }
}

/// The provider's options among a session's `entries`. `device_id` is also how the runtime names a chosen GPU.
fn settings(entries: &[(String, String)]) -> Result<Settings> {
    let (prefix, mut settings, mut gpu) =
        (format!("ep.{}.", NAME.to_string_lossy().to_lowercase()), Settings::default(), None);
    for (name, value) in entries.iter().filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?, value))) {
        if name == "device_id" {
            let malformed =
                || ErrorKind::BadOption.error(format!("device_id must be a GPU's number, and is `{value}`"));
            gpu = Some(DeviceChoice::Cuda(value.parse().ok().with_context(malformed)?));
        } else {
            settings.set(name, value)?;
        }
    }
    settings.device = settings.device.or(gpu);
    Ok(settings)
}

unsafe extern "C" fn get_capability(
    this: *mut OrtEp,
    graph: *const OrtGraph,
    support: *mut OrtGraphSupport,
) -> Status {
    // SAFETY: `this` is a provider, and the graph is lent for the call.
    report(|| unsafe {
        // A branch or a loop's body is taken with its node, or not at all.
        if !query(|parent| Graph_GetParentNode(graph, parent))?.is_null() {
            return Ok(());
        }
        let options = OrtNodeFusionOptions { version: VERSION, drops_constant_initializers: true };
        let groups = (*this.cast::<Provider>()).claim(graph)?;
        groups.iter().try_for_each(|nodes| {
            check(EpGraphSupportInfo_AddNodesToFuse(support, nodes.as_ptr(), nodes.len(), &options))
        })
    })
}

unsafe extern "C" fn compile(
    this: *mut OrtEp,
    graphs: *const *const OrtGraph,
    fused_nodes: *const *const OrtNode,
    count: usize,
    compute_infos: *mut *mut OrtNodeComputeInfo,
    context_nodes: *mut *mut OrtNode,
) -> Status {
    // SAFETY: `this` is a provider, and each array has `count` elements.
    report(|| unsafe {
        let provider = &mut *this.cast::<Provider>();
        provider.warn();
        let partitions =
            izip!(slice_from_c(graphs, count, "the graphs")?, slice_from_c(fused_nodes, count, "the nodes")?);
        let compiled: Vec<_> =
            partitions.map(|(&graph, &fused)| provider.compile(graph, fused)).try_collect()?;
        for (position, (fused, saved)) in compiled.into_iter().enumerate() {
            *compute_infos.add(position) = Box::into_raw(Box::new(fused)).cast();
            saved.into_iter().for_each(|saved| *context_nodes.add(position) = saved);
        }
        Ok(())
    })
}

unsafe extern "C" fn release_node_compute_infos(
    _: *mut OrtEp,
    infos: *const *mut OrtNodeComputeInfo,
    count: usize,
) {
    // SAFETY: they came from `compile`.
    (0..count).for_each(|position| unsafe { release((*infos.add(position)).cast::<Fused>()) });
}
