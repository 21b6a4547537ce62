//! The part of a model that cannot be imported until the host has seen the results of the part before it.
//!
//! It can be run on the host, which imports it anew each time, or be resumed: imported once more, now with those
//! results as inputs, for the device.

mod host_loop;

pub use host_loop::HostLoop;

use crate::expr::Expr;
use crate::known::{Need, copy_nodes, cut};
use crate::live::{Interval, Size};
use crate::session::{Item, Scope, Session, Step};
use crate::support::Functions;
use crate::survey::conclude;
use crate::{Bindings, Evaluator, Facts, Imported};
use anyhow::{Context, Result, ensure};
use itertools::{Itertools, izip};
use std::collections::{BTreeMap, HashMap};
use truexec_ir::{Constant, Graph, LiveAxis, Op, Value};
use truexec_onnx::Node;
use truexec_tensor::{DType, Tensor};

/// Computes a model's outputs from those of the graph that was imported with it, its head.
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

/// One walk over the steps of a tail.
struct Replay<'a> {
    session: &'a Session<'a>,
    /// What stands in the session for each value of the head.
    renamed: HashMap<Value, Value>,
    /// The outputs of each step so far.
    results: Vec<Vec<Item>>,
    /// Whether the head's live axes stay live. Otherwise their extents are read.
    keeps_live_axes: bool,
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

    /// Whether any of its nodes may multiply matrices, which is what makes it worth resuming.
    pub fn has_gemms(&self) -> bool {
        self.steps.iter().any(|step| self.may_multiply(&step.node))
    }

    fn may_multiply(&self, node: &Node) -> bool {
        const NAMES: [&str; 8] = ["Attention", "Conv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"];
        NAMES.iter().any(|name| node.op_type.contains(name))
            || self.functions.get(node).is_some()
            || node.subgraphs().flat_map(|graph| &graph.nodes).any(|inner| self.may_multiply(inner))
    }

    /// Its first node alone, whose outputs are that node's.
    pub fn first(&self) -> Self {
        let named = self.steps.iter().take(1).flat_map(|step| &step.node.outputs).enumerate();
        let named = named.filter(|(_, name)| !name.is_empty());
        let outputs = named.map(|(output, name)| (name.clone(), Item::Later { step: 0, output })).collect();
        Self { steps: self.steps.iter().take(1).cloned().collect(), outputs, ..self.clone() }
    }

    /// Computes all of the model's outputs.
    pub fn run(&self, head_outputs: &[Tensor], evaluator: Evaluator) -> Result<Vec<Tensor>> {
        self.run_in(&Session::new(self.functions.clone(), evaluator), head_outputs)
    }

    /// The tensors that its nodes make of this data. None counts as constant.
    pub fn tensors(&self, head_outputs: &[Tensor], evaluator: Evaluator) -> Result<BTreeMap<String, Facts>> {
        let session = &Session::new(self.functions.clone(), evaluator);
        let mut replay = self.start_run(session, head_outputs)?;
        replay.finish(self)?;
        let named =
            izip!(&self.steps, &replay.results).flat_map(|(step, items)| izip!(&step.node.outputs, items));
        let facts =
            |item: &Item| Some(Facts { is_constant: false, value: None, ..session.facts(item.tensor()?) });
        Ok(named.filter_map(|(name, item)| Some((name.clone(), facts(item)?))).collect())
    }

    /// The operations of its matmuls and convolutions on this data, which takes a run.
    pub fn flops(&self, head_outputs: &[Tensor], evaluator: Evaluator) -> Result<u64> {
        let session = Session::new(self.functions.clone(), evaluator);
        self.run_in(&session, head_outputs)?;
        let builder = session.builder.borrow();
        let graph = builder.graph();
        Ok(graph.values().filter(|&value| !graph[value].is_constant).map(|value| graph.flops(value)).sum())
    }

    /// The name that [`Tail::resume`] gives the input at `position`.
    pub fn input_name(position: usize) -> String {
        format!("handed over {position}")
    }

    /// Imports it for inputs of these `types`: the head's outputs, and then those of [`Tail::first`] if that has run.
    pub fn resume(&self, types: &[DType], bindings: &Bindings, evaluator: Evaluator) -> Result<Imported> {
        let session = &Session::new(self.functions.clone(), evaluator);
        let names = (0..types.len()).map(Self::input_name).collect_vec();
        let mut inputs = HashMap::new();
        for (name, &dtype) in izip!(&names, types) {
            inputs.insert(name.clone(), Item::Tensor(session.bind_input(name, dtype, None, bindings)?));
        }
        session.start_live(bindings, &mut inputs)?;
        let mut given = names.iter().map(|name| inputs[name].clone());
        let handed =
            given.by_ref().take(self.bridge.inputs.len()).filter_map(|item| item.tensor()).collect_vec();
        let mut replay = self.start(session, &handed)?;
        if given.len() > 0 {
            let result = |name: &String| {
                if name.is_empty() { Item::Absent } else { given.next().unwrap_or(Item::Absent) }
            };
            replay.results.push(self.steps[0].node.outputs.iter().map(result).collect());
            replay.keeps_live_axes = true;
        }
        conclude(session, &inputs, replay.finish(self)?)
    }

    fn run_in(&self, session: &Session, head_outputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let outputs = self.start_run(session, head_outputs)?.finish(self)?;
        let values = outputs.iter().map(|(name, item)| Ok(session.output(name, item)?.value()));
        session.all_known(&values.collect::<Result<Vec<_>>>()?, Need::Data)
    }

    fn start_run<'a>(&self, session: &'a Session<'a>, head_outputs: &[Tensor]) -> Result<Replay<'a>> {
        let (mut builder, mut knowledge) = (session.builder.borrow_mut(), session.knowledge.borrow_mut());
        knowledge.is_running = true;
        let mut handed = Vec::new();
        for (position, tensor) in head_outputs.iter().enumerate() {
            handed.push(builder.input(&Self::input_name(position), tensor.dtype(), tensor.shape()));
            knowledge.computed.insert(handed[position], tensor.clone());
        }
        drop((builder, knowledge));
        self.start(session, &handed)
    }

    /// Puts the bridge into `session`, where `handed` are the head's outputs.
    fn start<'a>(&self, session: &'a Session<'a>, handed: &[Value]) -> Result<Replay<'a>> {
        let (bridge, mut builder) = (&self.bridge, session.builder.borrow_mut());
        let taken = bridge.inputs.iter().map(|(_, value)| (bridge[*value].dtype, &bridge[*value].shape[..]));
        let given = handed.iter().map(|&value| (builder.dtype(value), builder.shape(value)));
        ensure!(taken.eq(given), "the tail was not given the outputs of its own graph");
        let mut copies = izip!(&bridge.inputs, handed).map(|((_, own), &value)| (*own, value)).collect();
        let constants = bridge.values().filter(|&value| bridge[value].is_constant);
        copy_nodes(bridge, constants, &mut builder, &mut copies)?;
        let renamed =
            izip!(&self.sources, &bridge.outputs).map(|(&source, (_, own))| (source, copies[own])).collect();
        Ok(Replay { session, renamed, results: Vec::new(), keeps_live_axes: false })
    }
}

impl<'a> Replay<'a> {
    /// Imports the steps that have no results yet, and returns the model's outputs.
    fn finish(&mut self, tail: &Tail) -> Result<Vec<(String, Item)>> {
        for Step { node, label, opsets, reads } in &tail.steps[self.results.len()..] {
            let mut scope = Scope::root(opsets.clone());
            scope.items.extend(self.all_resolved(reads)?);
            let outputs = self.session.run_node(node, label, &scope);
            self.results.push(outputs.with_context(|| format!("node `{label}` ({}) failed", node.op_type))?);
        }
        self.all_resolved(&tail.outputs)
    }

    fn all_resolved(&self, named: &[(String, Item)]) -> Result<Vec<(String, Item)>> {
        named.iter().map(|(name, item)| Ok((name.clone(), self.resolved(item)?))).collect()
    }

    /// What stands in the session for `item` of the head.
    fn resolved(&self, item: &Item) -> Result<Item> {
        let renamed = |value: &Value| Expr::new(self.session, self.renamed[value]);
        let sized = |x: Expr<'a>, LiveAxis { axis, extent }: &LiveAxis| {
            let room = Interval { min: 0, max: x.bounds()[*axis] as i64 };
            match self.keeps_live_axes {
                true => x.with_size(*axis, Size::atom(renamed(extent), room)),
                false => x.slice(*axis, 0, crate::call::size(renamed(extent).int()?)?),
            }
        };
        let resolved = match item {
            Item::Tensor(value) => renamed(value).into(),
            Item::Live(value, axes) => axes.iter().try_fold(renamed(value), sized)?.into(),
            Item::Narrow(value, narrow) => Item::Narrow(self.renamed[value], *narrow),
            Item::Sequence(items) => {
                Item::Sequence(items.iter().map(|item| self.resolved(item)).try_collect()?)
            }
            Item::Later { step, output } => self.results[*step].get(*output).cloned().unwrap_or(Item::Absent),
            other => other.clone(),
        };
        Ok(resolved)
    }
}
