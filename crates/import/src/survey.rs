//! Imports a whole model. A node that fails stops only what follows from it, so all faults are found at once.

use crate::limits::MOST_AXES;
use crate::session::{Item, Scope, Session};
use crate::support::{Functions, labels, qualified_name};
use crate::{Bindings, Blocker, Evaluator, Facts, Imported, Tail, ops};
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use std::collections::{BTreeMap, HashSet};
use truexec_ir::{Op, Value};
use truexec_onnx::{Graph, Model, ValueInfo};
use truexec_tensor::{Dims, Tensor};

/// How many nodes or tensors a message names before it only counts them.
const MOST_NAMED: usize = 8;

/// Imports `model` for the shapes and values of `bindings`. The error names every node that stands in the way.
pub fn import(model: &Model, bindings: &Bindings, evaluator: Evaluator) -> Result<Imported> {
    let (imported, blockers) = survey(model, bindings, evaluator)?;
    ensure!(blockers.is_empty(), describe(&model.graph, &imported, &blockers));
    Ok(imported)
}

/// Like [`import`], but returns the nodes that fail beside what could be imported, which then cannot run.
pub fn survey(model: &Model, bindings: &Bindings, evaluator: Evaluator) -> Result<(Imported, Vec<Blocker>)> {
    let (graph, functions) = (&model.graph, Functions::of(model));
    let session = Session::new(&functions, evaluator);
    let mut scope = Scope::root(model.opsets.clone().into());
    if model.opset() > ops::NEWEST_OPSET {
        let (opset, newest) = (model.opset(), ops::NEWEST_OPSET);
        let note = format!(
            "the model has opset {opset}, and its operators are given their meaning in opset {newest}, the newest known; check its outputs"
        );
        session.notes.borrow_mut().push(note);
    }
    for input in &graph.inputs {
        let value =
            bind_input(&session, input, bindings).with_context(|| format!("input `{}`", input.name))?;
        scope.items.insert(input.name.clone(), Item::Tensor(value));
    }
    let weight = |name: &str, tensor: Tensor| {
        let mut builder = session.builder.borrow_mut();
        let dtype = bindings.weight_types.get(name).copied().unwrap_or(tensor.dtype());
        let stored = builder.weight(name, tensor);
        builder.cast(stored, dtype).map(Item::Tensor)
    };
    for (name, tensor) in &graph.initializers {
        scope.items.insert(name.clone(), weight(name, tensor.clone())?);
    }
    session.bind_foreign_initializers(graph, &mut scope);

    let mut blockers = Vec::new();
    let nodes = graph.nodes.iter().zip(labels(&graph.nodes)).zip(graph.live_nodes());
    for (node, label) in nodes.filter_map(|(labelled, is_live)| is_live.then_some(labelled)) {
        let mut found = functions.unsupported_in(node, &label);
        let outputs = match (node.constant_value(), &node.outputs[..]) {
            _ if !found.is_empty() => None,
            (Some(tensor), [name]) if tensor.bytes().len() >= Model::LEAST_WEIGHT_BYTES => {
                Some(vec![weight(name, tensor)?])
            }
            _ => match session.run_node(node, &label.as_str().into(), &scope) {
                Ok(outputs) => Some(outputs),
                Err(error) => {
                    found.push(Blocker {
                        node: label,
                        operator: qualified_name(node),
                        fault: Some(format!("{error:#}")),
                    });
                    None
                }
            },
        };
        let never = Item::Later { step: usize::MAX, output: 0 };
        scope.bind(&node.outputs, outputs.unwrap_or_else(|| vec![never; node.outputs.len()]));
        blockers.extend(found);
    }
    Ok((finish(session, graph, &scope, functions.clone())?, blockers))
}

fn bind_input(session: &Session, input: &ValueInfo, bindings: &Bindings) -> Result<Value> {
    let kind = input.type_name();
    let dtype = input
        .dtype
        .with_context(|| format!("its type is {kind}, and only tensors of numbers are supported"))?;
    let given = bindings.values.get(&input.name);
    let shape = bindings.shapes.get(&input.name).cloned().or(given.map(|tensor| tensor.shape().to_vec()));
    let shape = shape.or(input.fixed_shape()).context("its shape is not fixed, and none was given")?;
    ensure!(shape.len() <= MOST_AXES, "it has {} axes, and the limit is {MOST_AXES}", shape.len());
    let mut builder = session.builder.borrow_mut();
    // A broadcast takes no memory, and is refused if the shape is too large to address.
    builder.full(dtype, &shape, 0)?;
    let value = builder.input(&input.name, dtype, &shape);
    if let Some(tensor) = given.filter(|tensor| tensor.shape() == shape) {
        ensure!(tensor.dtype() == dtype, "it must be {dtype} {}, but it is {tensor:?}", Dims(&shape));
        session.knowledge.borrow_mut().inputs.insert(value, tensor.clone());
    } else if shape.contains(&0) {
        session.knowledge.borrow_mut().computed.insert(value, Tensor::from_bytes(dtype, shape, Vec::new())?);
    }
    Ok(value)
}

fn finish(session: Session, graph: &Graph, scope: &Scope, functions: Functions) -> Result<Imported> {
    let (builder, knowledge) = (session.builder.take(), session.knowledge.take());
    let facts = |value: Value| {
        let node = &builder.graph()[value];
        let stored = if let Op::Const(constant) = &node.op { Some(&constant.tensor) } else { None };
        let value = stored.or(knowledge.computed.get(&value)).cloned();
        Facts { dtype: node.dtype, shape: node.shape.clone(), is_constant: node.is_constant, value }
    };
    let tensors: BTreeMap<_, _> = (scope.items.iter())
        .filter_map(|(name, item)| match item {
            Item::Tensor(value) if !name.is_empty() => Some((name.clone(), facts(*value))),
            _ => None,
        })
        .collect();

    ensure!(!graph.outputs.is_empty(), "the model has no outputs");
    let named = |output: &ValueInfo| anyhow::Ok((output.name.clone(), scope.get(&output.name)?));
    let outputs: Vec<_> = graph.outputs.iter().map(named).try_collect()?;
    let (head_outputs, tail): (Vec<_>, _) =
        if outputs.iter().any(|(_, item)| matches!(item, Item::Later { .. })) {
            let (tail, taken) = Tail::new(builder.graph(), session.steps.take(), outputs, functions)?;
            let named = scope.items.iter().filter_map(|(name, item)| match item {
                Item::Tensor(value) => Some((*value, name)),
                _ => None,
            });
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
        match self {
            Self::Tensor(value) => Ok(value),
            other => {
                bail!("the output `{name}` is {}, and only tensors of numbers are supported", other.kind())
            }
        }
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

fn describe(graph: &Graph, imported: &Imported, blockers: &[Blocker]) -> String {
    let (unsupported, faulty): (Vec<_>, Vec<_>) =
        blockers.iter().partition(|blocker| blocker.fault.is_none());
    let mut lines = faulty.iter().take(MOST_NAMED).map(|blocker| blocker.to_string()).collect_vec();
    if faulty.len() > MOST_NAMED {
        lines.push(format!("{} more nodes fail; `truexec inspect` lists them", faulty.len() - MOST_NAMED));
    }
    let groups = unsupported.iter().into_group_map_by(|blocker| &blocker.operator);
    for (operator, group) in groups.into_iter().sorted_by_key(|(operator, _)| *operator) {
        let others = if group.len() > 1 { format!(" and {} more", group.len() - 1) } else { String::new() };
        lines.push(format!("the operator {operator} is not supported (node `{}`{others})", group[0].node));
    }
    let frontier = imported.frontier(graph);
    if !unsupported.is_empty() {
        lines.push(match frontier.len() {
            1..=MOST_NAMED => format!(
                "export the model without them, or keep the part before them: truexec extract MODEL -o part.onnx --to '{}'",
                frontier.join(",")
            ),
            _ => "export the model without them, or cut them off with `truexec extract`".into(),
        });
    }
    lines.join("\n")
}
