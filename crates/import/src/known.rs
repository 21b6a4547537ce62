//! Works out the values that an operator needs before it can be imported, such as a target shape.
//!
//! Nothing is computed twice that is small or costly, and every input that was read is recorded.

use crate::Liveness;
use crate::limits::{MAX_BOUND_ELEMENTS, MAX_FOLDED_ELEMENTS, MAX_TAIL_ELEMENTS};
use crate::session::Session;
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use std::collections::{BTreeSet, HashMap};
use std::fmt;
use truexec_ir::{Builder, Constant, Graph, Node, Op, Value, evaluate_node};
use truexec_tensor::{Dims, Tensor};

/// Up to this many element operations, the naive evaluator is done before a compiler has started.
const SMALL_WORK: u64 = 1 << 13;

/// The error of an operator that needs a value that only a run can give.
#[derive(Debug)]
pub struct Deferred;

impl fmt::Display for Deferred {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("it needs a value that is known only when the model runs")
    }
}

impl std::error::Error for Deferred {}

/// What a value is needed for.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// A shape, an axis or a condition, for which a small input may be bound.
    Setting,
    /// Data, which changes with each run.
    Data,
}

#[derive(Default)]
pub struct Knowledge {
    /// Whether a tail is running, so that every input has its value.
    pub is_running: bool,
    pub inputs: HashMap<Value, Tensor>,
    pub computed: HashMap<Value, Tensor>,
    pub bound_inputs: BTreeSet<String>,
    pub unbound_inputs: BTreeSet<String>,
    pub read_weights: BTreeSet<String>,
}

impl Session<'_> {
    /// The elements of `value`, or [`Deferred`].
    pub fn known(&self, value: Value, need: Need) -> Result<Tensor> {
        Ok(self.all_known(&[value], need)?.remove(0))
    }

    pub fn all_known(&self, values: &[Value], need: Need) -> Result<Vec<Tensor>> {
        let (builder, knowledge) = (self.builder.borrow(), &mut *self.knowledge.borrow_mut());
        let graph = builder.graph();
        if need == Need::Data
            && !knowledge.is_running
            && values.iter().any(|&value| !graph[value].is_constant)
        {
            return Err(Deferred.into());
        }
        let missing = ancestors(graph, values, |value| knowledge.computed.contains_key(&value));
        // An input that is bound for the sake of a count would have the model imported for each of its values.
        let is_made_by_a_run = |&value: &Value| match graph[value].op {
            Op::NonZero | Op::Nms(_) => !graph[value].is_constant && !knowledge.is_running,
            _ => input_name(graph, value)
                .is_some_and(|name| [Liveness::EXTENTS, Liveness::SEED].contains(&name)),
        };
        ensure!(!missing.iter().any(is_made_by_a_run), Deferred);
        knowledge.bind_inputs(graph, &missing, values)?;
        let limit = if knowledge.is_running { MAX_TAIL_ELEMENTS } else { MAX_FOLDED_ELEMENTS };
        let mut work = 0u64;
        for &value in &missing {
            match &graph[value].op {
                Op::Const(Constant { name, tensor }) => {
                    knowledge.read_weights.extend(name.as_deref().map(String::from));
                    knowledge.computed.insert(value, tensor.clone());
                }
                Op::Input(_) => {}
                _ => {
                    let shape = Dims(&graph[value].shape);
                    ensure!(
                        graph[value].elements() <= limit,
                        "it needs a tensor of {shape} worked out, and the limit is {limit} elements"
                    );
                    let read = graph[value].inputs.iter().map(|&input| graph[input].elements() as u64);
                    let is_sparse = matches!(graph[value].op, Op::View { .. } | Op::Gather { .. });
                    let touched = if is_sparse { 0 } else { read.sum() } + graph[value].elements() as u64;
                    work = work.saturating_add(touched.max(graph.flops(value)));
                }
            }
        }
        let missing =
            missing.into_iter().filter(|value| !knowledge.computed.contains_key(value)).collect_vec();
        if work <= SMALL_WORK {
            for value in missing {
                let operands =
                    graph[value].inputs.iter().map(|input| &knowledge.computed[input]).collect_vec();
                let tensor = evaluate_node(&graph[value], &operands);
                let tensor =
                    tensor.with_context(|| format!("in node `{}`", graph[value].origins.join(", ")))?;
                knowledge.computed.insert(value, tensor);
            }
        } else {
            let is_costly = |value: &Value| {
                matches!(
                    graph[*value].op,
                    Op::MatMul | Op::Conv { .. } | Op::Sort { .. } | Op::NonZero | Op::Nms(_)
                )
            };
            let kept =
                missing.into_iter().filter(|value| values.contains(value) || is_costly(value)).collect_vec();
            let is_given = |value: Value| {
                !matches!(graph[value].op, Op::Const(_)) && knowledge.computed.contains_key(&value)
            };
            let (part, given) = cut(graph, &kept, is_given)?;
            let inputs = given.iter().map(|value| knowledge.computed[value].clone()).collect_vec();
            knowledge.computed.extend(kept.into_iter().zip((self.evaluator)(&part, &inputs)?));
        }
        Ok(values.iter().map(|value| knowledge.computed[value].clone()).collect())
    }

    /// Whether `value` depends on more than sizes and the small inputs that could be bound.
    pub fn is_decided_by_data(&self, value: Value) -> bool {
        let builder = self.builder.borrow();
        let (graph, sources) = (builder.graph(), ancestors(builder.graph(), &[value], |_| false));
        let is_data = |source: Value| match input_name(graph, source) {
            None | Some(Liveness::EXTENTS) => false,
            Some(name) => {
                name == Liveness::SEED || !is_small(&graph[source]) || graph[source].dtype.is_float()
            }
        };
        sources.into_iter().any(is_data)
    }
}

/// Whether `value` depends on any input but the live extents.
pub fn reads_data(graph: &Graph, value: Value) -> bool {
    let mut inputs =
        ancestors(graph, &[value], |_| false).into_iter().filter_map(|source| input_name(graph, source));
    inputs.any(|name| name != Liveness::EXTENTS)
}

fn input_name(graph: &Graph, value: Value) -> Option<&str> {
    if let Op::Input(position) = graph[value].op { Some(&graph.inputs[position].0) } else { None }
}

/// Whether an input is as small as a shape.
fn is_small(input: &Node) -> bool {
    input.shape.len() <= 1 && input.elements() <= MAX_BOUND_ELEMENTS
}

impl Knowledge {
    /// Gives the inputs among `missing` their values, if all of them may be bound and have one.
    fn bind_inputs(&mut self, graph: &Graph, missing: &BTreeSet<Value>, wanted: &[Value]) -> Result<()> {
        let as_input = |&value: &Value| match graph[value].op {
            Op::Input(position) => Some(&graph.inputs[position]),
            _ => None,
        };
        let inputs = missing.iter().filter_map(as_input).collect_vec();
        // A float that only takes part in a decision is data, and would be another with each run.
        let is_setting = |value: Value| {
            is_small(&graph[value]) && (!graph[value].dtype.is_float() || wanted.contains(&value))
        };
        if !self.is_running && !inputs.iter().all(|(_, value)| is_setting(*value)) {
            return Err(Deferred.into());
        }
        let unbound = inputs.iter().filter(|(_, value)| !self.inputs.contains_key(value)).collect_vec();
        if !unbound.is_empty() {
            self.unbound_inputs.extend(unbound.iter().map(|(name, _)| name.clone()));
            return Err(Deferred.into());
        }
        for (name, value) in inputs {
            self.bound_inputs.insert(name.clone());
            self.computed.insert(*value, self.inputs[value].clone());
        }
        Ok(())
    }
}

/// `values` and all that they are computed from, short of the nodes that `is_given`.
fn ancestors(graph: &Graph, values: &[Value], is_given: impl Fn(Value) -> bool) -> BTreeSet<Value> {
    let (mut found, mut pending) = (BTreeSet::new(), values.to_vec());
    while let Some(value) = pending.pop() {
        if !is_given(value) && found.insert(value) {
            pending.extend(&graph[value].inputs);
        }
    }
    found
}

/// The graph that computes `outputs` from the nodes that are given, and those of them that it reads.
pub fn cut(
    graph: &Graph,
    outputs: &[Value],
    is_given: impl Fn(Value) -> bool,
) -> Result<(Graph, Vec<Value>)> {
    let inside = ancestors(graph, outputs, &is_given);
    let read = inside.iter().flat_map(|&value| &graph[value].inputs).chain(outputs);
    let given = read.copied().filter(|&value| is_given(value)).unique().collect_vec();
    let mut builder = Builder::default();
    let inputs = given
        .iter()
        .map(|&value| (value, builder.input(&value.to_string(), graph[value].dtype, &graph[value].shape)));
    let mut copies = inputs.collect();
    copy_nodes(graph, inside, &mut builder, &mut copies)?;
    Ok((builder.finish(outputs.iter().map(|value| (value.to_string(), copies[value]))), given))
}

/// Copies `values`, which are in order, into `builder`. `copies` has what they read, and gains them.
pub fn copy_nodes(
    graph: &Graph,
    values: impl IntoIterator<Item = Value>,
    builder: &mut Builder,
    copies: &mut HashMap<Value, Value>,
) -> Result<()> {
    for value in values {
        let inputs = graph[value].inputs.iter().map(|input| copies[input]).collect_vec();
        builder.set_origins(graph[value].origins.iter().cloned());
        copies.insert(value, builder.copy(&graph[value], &inputs)?);
    }
    Ok(())
}
