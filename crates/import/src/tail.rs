//! The part of a model whose shapes depend on its data. It is imported anew at each run.

use crate::Evaluator;
use crate::call::size;
use crate::expr::Expr;
use crate::known::{Need, copy_nodes, cut};
use crate::session::{Item, Scope, Session, Step};
use crate::support::Functions;
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use std::collections::HashMap;
use truexec_ir::{Constant, Graph, LiveAxis, Op, Value};
use truexec_tensor::Tensor;

/// Computes a model's outputs on the CPU, from the outputs of the graph that was imported with it.
#[derive(Clone, Debug)]
pub struct Tail {
    /// From the head's outputs to all that the steps read, so that constants need not pass through the head.
    bridge: Graph,
    /// The head's value for each output of the bridge.
    sources: Vec<Value>,
    steps: Vec<Step>,
    outputs: Vec<(String, Item)>,
    functions: Functions,
}

impl Tail {
    /// The tail of the steps that `session` put off, and the values of `head` that it takes.
    pub(crate) fn new(
        head: &Graph,
        session: &Session,
        outputs: Vec<(String, Item)>,
    ) -> Result<(Self, Vec<Value>)> {
        let (steps, functions) = (session.steps.take(), session.functions.clone());
        let read = steps.iter().flat_map(|step| &step.reads).chain(&outputs);
        let sources = read.flat_map(|(_, item)| item.values()).unique().collect_vec();
        let (bridge, taken) = cut(head, &sources, |value| !head[value].is_constant)?;
        Ok((Self { bridge, sources, steps, outputs, functions }, taken))
    }

    /// The label and the operator of each of its nodes. The first is one that needs run-time values.
    pub fn nodes(&self) -> impl Iterator<Item = (&str, &str)> {
        self.steps.iter().map(|step| (&*step.label, step.node.op_type.as_str()))
    }

    /// The names of the model's outputs, in the order that [`Tail::run`] returns them.
    pub fn output_names(&self) -> impl Iterator<Item = &str> {
        self.outputs.iter().map(|(name, _)| name.as_str())
    }

    pub(crate) fn weight_names(&self) -> impl Iterator<Item = String> {
        self.bridge.nodes.iter().filter_map(|node| match &node.op {
            Op::Const(Constant { name, .. }) => name.as_deref().map(String::from),
            _ => None,
        })
    }

    /// Computes all of the model's outputs.
    pub fn run(&self, head_outputs: &[Tensor], evaluator: Evaluator) -> Result<Vec<Tensor>> {
        self.run_in(&Session::new(self.functions.clone(), evaluator), head_outputs)
    }

    /// The operations of its matmuls and convolutions on this data, which takes a run.
    pub fn flops(&self, head_outputs: &[Tensor], evaluator: Evaluator) -> Result<u64> {
        let session = Session::new(self.functions.clone(), evaluator);
        self.run_in(&session, head_outputs)?;
        let builder = session.builder.borrow();
        let graph = builder.graph();
        Ok(graph.values().filter(|&value| !graph[value].is_constant).map(|value| graph.flops(value)).sum())
    }

    fn run_in(&self, session: &Session, head_outputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let renamed = self.start(session, head_outputs)?;
        let mut results = Vec::new();
        for Step { node, label, opsets, reads } in &self.steps {
            let mut scope = Scope::root(opsets.clone());
            for (name, item) in reads {
                scope.items.insert(name.clone(), resolve(session, item, &renamed, &results)?);
            }
            let outputs = session.run_node(node, label, &scope);
            results.push(outputs.with_context(|| format!("node `{label}` ({}) failed", node.op_type))?);
        }
        let output = |(name, item): &(String, Item)| {
            Ok(session.output(name, &resolve(session, item, &renamed, &results)?)?.value())
        };
        session.all_known(&self.outputs.iter().map(output).collect::<Result<Vec<_>>>()?, Need::Data)
    }

    /// Puts the bridge into `session`, and returns what stands there for each value of the head.
    fn start(&self, session: &Session, head_outputs: &[Tensor]) -> Result<HashMap<Value, Value>> {
        let (mut builder, mut knowledge) = (session.builder.borrow_mut(), session.knowledge.borrow_mut());
        let (bridge, mut copies) = (&self.bridge, HashMap::new());
        let taken = bridge.inputs.iter().map(|(_, value)| (bridge[*value].dtype, &bridge[*value].shape[..]));
        let given = head_outputs.iter().map(|tensor| (tensor.dtype(), tensor.shape()));
        ensure!(taken.eq(given), "the tail was not given the outputs of its own graph");
        knowledge.is_running = true;
        for ((name, value), tensor) in bridge.inputs.iter().zip(head_outputs) {
            let input = builder.input(name, tensor.dtype(), tensor.shape());
            copies.insert(*value, input);
            knowledge.computed.insert(input, tensor.clone());
        }
        let constants = bridge.values().filter(|&value| bridge[value].is_constant);
        copy_nodes(bridge, constants, &mut builder, &mut copies)?;
        Ok(self.sources.iter().copied().zip(bridge.outputs.iter().map(|(_, value)| copies[value])).collect())
    }
}

/// What stands in a running `session` for `item` of the head, which is cut down to its live size.
fn resolve(
    session: &Session,
    item: &Item,
    renamed: &HashMap<Value, Value>,
    results: &[Vec<Item>],
) -> Result<Item> {
    Ok(match item {
        Item::Tensor(value) => Item::Tensor(renamed[value]),
        Item::Live(value, axes) => {
            let cut = |x, live: &LiveAxis| {
                Expr::slice(x, live.axis, 0, size(Expr::new(session, renamed[&live.extent]).int()?)?)
            };
            axes.iter().try_fold(Expr::new(session, renamed[value]), cut)?.into()
        }
        Item::Narrow(value, narrow) => Item::Narrow(renamed[value], *narrow),
        Item::Sequence(items) => {
            Item::Sequence(items.iter().map(|item| resolve(session, item, renamed, results)).try_collect()?)
        }
        Item::Later { step, output } => results[*step].get(*output).cloned().unwrap_or(Item::Absent),
        other => other.clone(),
    })
}
