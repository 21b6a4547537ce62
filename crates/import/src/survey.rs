//! Imports a whole model. A node that fails stops only what follows from it, so all faults are found at once.

use crate::session::Item;
use crate::support::{labels, qualified_name};
use crate::{Bindings, Blocker, Evaluator, Imported, Tail, Walk};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use std::collections::HashSet;
use truexec_error::{ErrorKind, Mention, Opt, Tool};
use truexec_ir::Value;
use truexec_onnx::{Graph, Model, ValueInfo};

/// How many nodes or tensors a message names before it only counts them.
const MAX_NAMED: usize = 8;

/// Imports `model` for the shapes and values of `bindings`. The error names every node that stands in the way.
pub fn import(model: &Model, bindings: &Bindings, evaluator: Evaluator) -> Result<Imported> {
    let (imported, blockers) = survey(model, bindings, evaluator)?;
    ensure!(blockers.is_empty(), describe(&model.graph, &imported, &blockers));
    Ok(imported)
}

/// Like [`import`], but returns the nodes that fail beside what could be imported, which then cannot run.
pub fn survey(model: &Model, bindings: &Bindings, evaluator: Evaluator) -> Result<(Imported, Vec<Blocker>)> {
    let (graph, mut walk, mut blockers) =
        (&model.graph, Walk::start(model, bindings, evaluator)?, Vec::new());
    let nodes = graph.nodes.iter().zip(labels(&graph.nodes)).zip(graph.live_nodes());
    for (node, label) in nodes.filter_map(|(labelled, is_live)| is_live.then_some(labelled)) {
        let mut found = walk.session.functions.unsupported_in(node, &label);
        if found.is_empty()
            && let Err(error) = walk.step(node, &label)
        {
            found.push(Blocker {
                node: label,
                operator: qualified_name(node),
                fault: Some(format!("{error:#}")),
            });
        }
        if !found.is_empty() {
            walk.scope
                .bind(&node.outputs, vec![Item::Later { step: usize::MAX, output: 0 }; node.outputs.len()]);
        }
        blockers.extend(found);
    }
    Ok((finish(&walk, graph)?, blockers))
}

fn finish(walk: &Walk, graph: &Graph) -> Result<Imported> {
    let Walk { session, scope, .. } = walk;
    let tensors = scope.items.keys().filter_map(|name| Some((name.clone(), walk.facts(name)?))).collect();
    let (builder, knowledge) = (session.builder.take(), session.knowledge.take());
    ensure!(!graph.outputs.is_empty(), "the model has no outputs");
    let named = |output: &ValueInfo| anyhow::Ok((output.name.clone(), scope.get(&output.name)?));
    let outputs: Vec<_> = graph.outputs.iter().map(named).try_collect()?;
    let (head_outputs, tail): (Vec<_>, _) =
        if outputs.iter().any(|(_, item)| matches!(item, Item::Later { .. })) {
            let (tail, taken) = Tail::new(builder.graph(), session, outputs)?;
            let named = scope.items.iter().filter_map(|(name, item)| Some((item.tensor()?, name)));
            let names = named.into_grouping_map().min();
            let name = |value: Value| names.get(&value).map_or(value.to_string(), |&name| name.clone());
            (taken.into_iter().map(|value| (name(value), value)).collect(), Some(tail))
        } else {
            let value = |(name, item): (String, Item)| item.into_output(&name).map(|value| (name, value));
            (outputs.into_iter().map(value).try_collect()?, None)
        };
    let mut exact_weights = knowledge.read_weights;
    exact_weights.extend(tail.iter().flat_map(Tail::weight_names));
    Ok(Imported {
        graph: builder.finish(head_outputs),
        tail,
        bound_inputs: knowledge.bound_inputs,
        unbound_inputs: knowledge.unbound_inputs,
        exact_weights,
        tensors,
        notes: session.notes.take().into_iter().unique().collect(),
    })
}

impl Item {
    pub(crate) fn into_output(self, name: &str) -> Result<Value> {
        let kind = self.kind();
        self.tensor().with_context(|| {
            format!("the output `{name}` is {kind}, and only tensors of numbers are supported")
        })
    }
}

impl Imported {
    /// The last computed tensors of `graph` that were imported: where to cut off what failed or was put off.
    pub fn frontier(&self, graph: &Graph) -> Vec<String> {
        let is_done = |name: &str| self.tensors.contains_key(name);
        let live = || {
            graph.nodes.iter().zip(graph.live_nodes()).filter_map(|(node, is_live)| is_live.then_some(node))
        };
        let (done, stopped): (Vec<_>, Vec<_>) =
            live().partition(|node| node.outputs.iter().any(|name| is_done(name)));
        let computed: HashSet<_> = done.iter().flat_map(|node| &node.outputs).map(String::as_str).collect();
        let wanted = stopped
            .iter()
            .flat_map(|node| node.reads())
            .chain(graph.outputs.iter().map(|output| &*output.name));
        let is_cut = |name: &&str| {
            computed.contains(name) && self.tensors.get(*name).is_some_and(|facts| !facts.is_constant)
        };
        wanted.filter(is_cut).unique().map(String::from).collect()
    }
}

fn describe(graph: &Graph, imported: &Imported, blockers: &[Blocker]) -> anyhow::Error {
    let (unsupported, faulty): (Vec<_>, Vec<_>) =
        blockers.iter().partition(|blocker| blocker.fault.is_none());
    let mut lines = faulty.iter().take(MAX_NAMED).map(|blocker| blocker.to_string()).collect_vec();
    if faulty.len() > MAX_NAMED {
        lines.push(format!("{} more nodes fail; `truexec inspect` lists them", faulty.len() - MAX_NAMED));
    }
    let groups = unsupported.iter().into_group_map_by(|blocker| &blocker.operator);
    for (operator, group) in groups.into_iter().sorted_by_key(|(operator, _)| *operator) {
        let others = if group.len() > 1 { format!(" and {} more", group.len() - 1) } else { String::new() };
        lines.push(format!("the operator {operator} is not supported (node `{}`{others})", group[0].node));
    }
    let frontier = imported.frontier(graph);
    if unsupported.iter().any(|blocker| blocker.operator.starts_with("com.microsoft.nchwc.")) {
        lines.push("ONNX Runtime laid this model out for one processor; use the original, or save it with ORT_ENABLE_EXTENDED".into());
    } else if !unsupported.is_empty() {
        let error = ErrorKind::UnsupportedModel.error(lines.join("\n"));
        let error = match frontier.len() {
            1..=MAX_NAMED => error.remedy(
                "define them as ONNX functions with {}, export the model without them, or keep the part before them: {}",
                [Mention::from(Opt::Functions), Tool::Extract { to: frontier }.into()],
            ),
            _ => error.remedy(
                "define them as ONNX functions with {}, export the model without them, or cut them off with `truexec extract`",
                [Opt::Functions],
            ),
        };
        return error.into();
    }
    // Whether the model or its shapes are at fault, only the caller can tell.
    anyhow::anyhow!(lines.join("\n"))
}
