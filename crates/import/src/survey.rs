//! Imports a whole model. A node that fails stops only what follows from it, so all faults are found at once.

use crate::demand::nms_rows_read;
use crate::expr::Expr;
use crate::live::Concluded;
use crate::session::{Item, Session, Step};
use crate::support::{labels, qualified_name};
use crate::{Bindings, Blocker, Evaluator, Imported, Liveness, NoRule, Tail, Walk};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use std::collections::{HashMap, HashSet};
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
    walk.session.live.get_mut().nms_rows_read = nms_rows_read(graph);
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
    ensure!(!graph.outputs.is_empty(), "the model has no outputs");
    let named = |output: &ValueInfo| anyhow::Ok((output.name.clone(), walk.scope.get(&output.name)?));
    conclude(&walk.session, &walk.scope.items, graph.outputs.iter().map(named).try_collect()?)
}

/// What `session` has made of `outputs`. `items` are the tensors that have names.
pub(crate) fn conclude(
    session: &Session,
    items: &HashMap<String, Item>,
    outputs: Vec<(String, Item)>,
) -> Result<Imported> {
    let facts = |value_of: fn(&Item) -> Option<Value>| {
        items.iter().filter_map(|(name, item)| Some((name.clone(), session.facts(value_of(item)?)))).collect()
    };
    let (tensors, live_tensors) = (
        facts(Item::tensor),
        facts(|item| if let Item::Live(value, _) = item { Some(*value) } else { None }),
    );
    if let Some(Step { label, node, .. }) = session.steps.borrow().first() {
        ensure!(
            session.live.borrow().symbols.is_empty(),
            NoRule { node: label.to_string(), operator: qualified_name(node) }
        );
    }
    let has_tail = outputs.iter().any(|(_, item)| matches!(item, Item::Later { .. }));
    let results = outputs.iter().filter(|_| !has_tail).map(|(name, item)| session.output(name, item));
    let Concluded { liveness, outputs: values, axes, counts } =
        Liveness::conclude(session, &results.collect::<Result<Vec<_>>>()?)?;
    let (mut builder, mut knowledge) = (session.builder.take(), session.knowledge.take());
    outputs.iter().zip(axes).for_each(|((name, _), axes)| builder.declare_live_port(name, axes));
    let (mut head_outputs, tail): (Vec<_>, _) = if has_tail {
        let (tail, taken) = Tail::new(builder.graph(), session, outputs)?;
        let names =
            items.iter().filter_map(|(name, item)| Some((item.tensor()?, name))).into_grouping_map().min();
        let name = |value: Value| names.get(&value).map_or(value.to_string(), |&name| name.clone());
        (taken.into_iter().map(|value| (name(value), value)).collect(), Some(tail))
    } else {
        knowledge.unbound_inputs.clear();
        (outputs.into_iter().map(|(name, _)| name).zip(values).collect(), None)
    };
    head_outputs.extend(counts.map(|counts| (Liveness::COUNTS.into(), counts)));
    let mut exact_weights = knowledge.read_weights;
    exact_weights.extend(tail.iter().flat_map(Tail::weight_names));
    Ok(Imported {
        graph: builder.finish(head_outputs),
        live: liveness,
        tail,
        bound_inputs: knowledge.bound_inputs,
        unbound_inputs: knowledge.unbound_inputs,
        exact_weights,
        tensors,
        live_tensors,
        notes: session.notes.take().into_iter().unique().collect(),
    })
}

impl Session<'_> {
    /// `item`, which is the model's output `name`.
    pub(crate) fn output(&self, name: &str, item: &Item) -> Result<Expr<'_>> {
        self.expr(item).with_context(|| {
            format!("the output `{name}` is {}, and only tensors of numbers are supported", item.kind())
        })
    }
}

impl Imported {
    /// The last computed tensors of `graph` that were imported: where to cut off what failed or was put off.
    pub fn frontier(&self, graph: &Graph) -> Vec<String> {
        let is_done = |name: &str| self.tensors.contains_key(name) || self.live_tensors.contains_key(name);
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
            computed.contains(name)
                && is_done(name)
                && !self.tensors.get(*name).is_some_and(|facts| facts.is_constant)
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
