//! The walk over a model's nodes. Each is imported, inlined, or put off until the model runs.

use crate::call::{Call, Usage};
use crate::expr::Expr;
use crate::known::{Deferred, Knowledge};
use crate::limits::{MAX_AXES, MAX_COUNTED_ELEMENTS, MAX_NESTING, MAX_NODES};
use crate::live::Ledger;
use crate::support::{Functions, labels};
use crate::{Evaluator, ops};
use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use truexec_ir::{Builder, LiveAxis, Value};
use truexec_onnx::{Attribute, ForeignTensor, Function, Graph, NarrowType, Node};

/// What a name in the model stands for. Sequences and optionals exist only here.
#[derive(Clone, Debug)]
pub enum Item {
    Tensor(Value),
    /// A tensor with live axes.
    Live(Value, Vec<LiveAxis>),
    /// A constant of a narrow type, which the tensor holds in a wider one.
    Narrow(Value, NarrowType),
    Sequence(Vec<Item>),
    /// An omitted input, or an optional that holds nothing.
    Absent,
    /// A tensor whose elements have this `TensorProto.DataType`, which nothing can compute with.
    Foreign(i64),
    /// An output of a [`Step`].
    Later {
        step: usize,
        output: usize,
    },
}

impl Item {
    /// Its value, if it is a tensor of a fixed shape.
    pub fn tensor(&self) -> Option<Value> {
        if let Self::Tensor(value) | Self::Narrow(value, _) = self { Some(*value) } else { None }
    }

    /// Every value that it is made of, live extents too.
    pub fn values(&self) -> Vec<Value> {
        match self {
            Self::Live(value, axes) => axes.iter().map(|live| live.extent).chain([*value]).collect(),
            Self::Sequence(items) => items.iter().flat_map(Self::values).collect(),
            _ => self.tensor().into_iter().collect(),
        }
    }
}

/// The version of each domain's operator set.
pub type Opsets = Arc<BTreeMap<String, i64>>;

/// A node that was put off, with everything that it reads.
#[derive(Clone, Debug)]
pub struct Step {
    pub node: Node,
    pub label: Arc<str>,
    pub opsets: Opsets,
    pub reads: Vec<(String, Item)>,
}

/// The names of one graph or function body.
pub struct Scope<'a> {
    pub items: HashMap<String, Item>,
    pub opsets: Opsets,
    outer: Option<&'a Scope<'a>>,
    depth: usize,
}

impl Scope<'_> {
    pub fn root(opsets: Opsets) -> Self {
        Self { items: HashMap::new(), opsets, outer: None, depth: 0 }
    }

    pub fn get(&self, name: &str) -> Result<Item> {
        if name.is_empty() {
            return Ok(Item::Absent);
        }
        let mut scopes = std::iter::successors(Some(self), |scope| scope.outer);
        let found = scopes.find_map(|scope| scope.items.get(name));
        found.cloned().with_context(|| format!("no node, input or initializer gives the tensor `{name}`"))
    }

    pub fn bind<'n>(&mut self, names: impl IntoIterator<Item = &'n String>, items: Vec<Item>) {
        let items = items.into_iter().chain(std::iter::repeat(Item::Absent));
        self.items.extend(names.into_iter().cloned().zip(items));
    }

    fn inner(&self) -> Result<Scope<'_>> {
        ensure!(self.depth < MAX_NESTING, "functions and subgraphs are nested over {MAX_NESTING} deep");
        Ok(Scope { outer: Some(self), depth: self.depth + 1, ..Scope::root(self.opsets.clone()) })
    }
}

/// The state of one import, or of one run of a tail.
pub struct Session<'a> {
    pub builder: RefCell<Builder>,
    pub knowledge: RefCell<Knowledge>,
    pub live: RefCell<Ledger>,
    /// The node that is being imported.
    pub label: RefCell<Arc<str>>,
    pub evaluator: Evaluator<'a>,
    pub steps: RefCell<Vec<Step>>,
    pub notes: RefCell<Vec<String>>,
    pub functions: Functions,
    failure: RefCell<Option<anyhow::Error>>,
    node_count: Cell<usize>,
}

impl<'a> Session<'a> {
    pub fn new(functions: Functions, evaluator: Evaluator<'a>) -> Self {
        Self {
            builder: RefCell::default(),
            knowledge: RefCell::default(),
            live: RefCell::default(),
            label: RefCell::default(),
            evaluator,
            steps: RefCell::default(),
            notes: RefCell::default(),
            functions,
            failure: RefCell::default(),
            node_count: Cell::new(0),
        }
    }

    /// `item`, if it is a tensor that is there before the model runs.
    pub fn expr(&self, item: &Item) -> Option<Expr<'_>> {
        match item {
            Item::Live(value, axes) => Some(Expr::new(self, *value).with_live(axes.iter().copied())),
            _ => item.tensor().map(|value| Expr::new(self, value)),
        }
    }

    /// Makes the current node fail when its function returns. The first failure is the one reported.
    pub fn fail(&self, error: anyhow::Error) {
        self.failure.borrow_mut().get_or_insert(error);
    }

    /// The outputs of `node`, which are [`Item::Later`] if it needs a value that only a run gives.
    pub fn run_node(&self, node: &Node, label: &Arc<str>, scope: &Scope) -> Result<Vec<Item>> {
        self.count_node()?;
        let (step, assumed) = (self.steps.borrow().len(), self.live.borrow().assumptions.len());
        // Sizes that do not fit at their bounds may fit in a run, and else the run has the better message.
        let is_live = |item: Item| matches!(item, Item::Live(..)) || self.is_shape_arithmetic(&item);
        match self.call(node, label, scope) {
            Err(error)
                if error.is::<Deferred>() || node.reads().any(|name| scope.get(name).is_ok_and(is_live)) =>
            {
                self.live.borrow_mut().assumptions.truncate(assumed);
                let read = |name: &str| anyhow::Ok((name.to_owned(), scope.get(name)?));
                let reads = node.reads().map(read).try_collect()?;
                let mut steps = self.steps.borrow_mut();
                // What its body put off is done again with it.
                steps.truncate(step);
                steps.push(Step {
                    node: node.clone(),
                    label: label.clone(),
                    opsets: scope.opsets.clone(),
                    reads,
                });
                Ok((0..node.outputs.len()).map(|output| Item::Later { step, output }).collect())
            }
            outputs => outputs,
        }
    }

    fn count_node(&self) -> Result<()> {
        // One node of a model becomes a few of the graph, but a recurrent layer becomes thousands.
        const TYPICAL_EXPANSION: usize = 4;
        self.node_count.set(self.node_count.get() + 1);
        let count = self.node_count.get().max(self.builder.borrow().graph().nodes.len() / TYPICAL_EXPANSION);
        ensure!(
            count <= MAX_NODES,
            "the model has over {MAX_NODES} nodes once its functions and loops are written out"
        );
        Ok(())
    }

    /// The outputs of a branch or a loop's body, which sees the names of `outer`.
    pub fn run_graph(
        &self,
        graph: &Graph,
        inputs: Vec<Item>,
        owner: &Arc<str>,
        outer: &Scope,
    ) -> Result<Vec<Item>> {
        let (taken, given) = (graph.inputs.len(), inputs.len());
        ensure!(taken == given, "its body takes {taken} inputs, but there are {given}");
        let mut scope = outer.inner()?;
        for (name, tensor) in &graph.initializers {
            scope
                .items
                .insert(name.clone(), Item::Tensor(self.builder.borrow_mut().constant(tensor.clone())));
        }
        self.bind_foreign_initializers(graph, &mut scope);
        scope.bind(graph.inputs.iter().map(|input| &input.name), inputs);
        self.run_body(&graph.nodes, owner, &mut scope)?;
        graph.outputs.iter().map(|output| scope.get(&output.name)).collect()
    }

    pub fn bind_foreign_initializers(&self, graph: &Graph, scope: &mut Scope) {
        for (name, tensor) in &graph.foreign_initializers {
            scope.items.insert(name.clone(), self.foreign_constant(tensor));
        }
    }

    pub fn foreign_constant(&self, packed: &ForeignTensor) -> Item {
        match packed.unpack() {
            Some((tensor, narrow)) => Item::Narrow(self.builder.borrow_mut().constant(tensor), narrow),
            None => Item::Foreign(packed.type_code),
        }
    }

    fn run_body(&self, nodes: &[Node], owner: &Arc<str>, scope: &mut Scope) -> Result<()> {
        if let Some(failure) = self.failure.take() {
            return Err(failure);
        }
        // A body without nodes takes time too.
        self.count_node()?;
        for (node, own_label) in nodes.iter().zip(labels(nodes)) {
            let outputs = self.run_node(node, &format!("{owner}/{own_label}").into(), scope);
            scope.bind(&node.outputs, outputs.with_context(|| format!("in its node `{own_label}`"))?);
        }
        self.stand_for(owner);
        Ok(())
    }

    /// Names the model's node that what is made from now on belongs to.
    fn stand_for(&self, label: &Arc<str>) {
        self.builder.borrow_mut().set_origins([label.clone()]);
        self.label.replace(label.clone());
    }

    fn call(&self, node: &Node, label: &Arc<str>, scope: &Scope) -> Result<Vec<Item>> {
        let inputs: Vec<_> = node.inputs.iter().map(|name| scope.get(name)).try_collect()?;
        if let Some(function) = self.functions.get(node) {
            return self.inline(function, node, inputs, label, scope);
        }
        let operator = ops::find(node).context("the operator is not supported")?;
        self.stand_for(label);
        inputs.iter().try_for_each(|input| self.check_rank(input, "its input"))?;
        let usage = Usage::default();
        let call = Call { session: self, node, label, scope, inputs: &inputs, usage: &usage, widens: false };
        self.live.borrow_mut().built_whole.clear();
        let outputs = operator.import(call);
        let mut outputs = self.failure.take().map_or(outputs, Err)?;
        call.check_all_was_read()?;
        if let Some(extra) = node.outputs.iter().skip(outputs.len()).find(|name| !name.is_empty()) {
            return Err(anyhow!("its output `{extra}` is not supported"));
        }
        outputs.iter().try_for_each(|output| self.check_rank(output, "its result"))?;
        let is_fixed = |item: &Item| matches!(item, Item::Tensor(_) | Item::Narrow(..) | Item::Absent);
        if node.subgraphs().next().is_none() && inputs.iter().chain(&outputs).all(is_fixed) {
            self.live.borrow_mut().note_whole_uses();
        }
        self.fold_shape_arithmetic(&inputs, &mut outputs)?;
        for output in &mut outputs {
            if let Some(live) = self.expr(output).filter(|output| output.is_live()) {
                *output = live.merged_last()?.into();
            }
            self.note_result(output)?;
        }
        Ok(outputs)
    }

    /// A tensor of a fixed shape is all in use. One that counts make live must be worth its memory at their bounds.
    pub fn note_result(&self, item: &Item) -> Result<()> {
        let mut ledger = self.live.borrow_mut();
        match item {
            Item::Tensor(value) => ledger.note_use(*value, &[]),
            Item::Live(value, _) if ledger.symbols.is_empty() => {
                ensure!(self.builder.borrow().graph()[*value].elements() <= MAX_COUNTED_ELEMENTS, Deferred)
            }
            _ => {}
        }
        Ok(())
    }

    fn check_rank(&self, item: &Item, role: &str) -> Result<()> {
        let rank = self.expr(item).map_or(0, Expr::rank);
        ensure!(rank <= MAX_AXES, "{role} has {rank} axes, and the limit is {MAX_AXES}");
        Ok(())
    }

    fn inline(
        &self,
        function: &Function,
        caller: &Node,
        inputs: Vec<Item>,
        label: &Arc<str>,
        outer: &Scope,
    ) -> Result<Vec<Item>> {
        let (taken, given) = (function.inputs.len(), inputs.len());
        ensure!(given <= taken, "the function takes {taken} inputs, but it is given {given}");
        let mut opsets = (*outer.opsets).clone();
        opsets.extend(function.opsets.clone());
        let mut scope = Scope { outer: None, opsets: opsets.into(), ..outer.inner()? };
        scope.bind(&function.inputs, inputs);
        let mut body = function.nodes.clone();
        let argument =
            |name: &str| caller.attributes.get(name).or(function.attributes.get(name)?.as_ref()).cloned();
        body.iter_mut().for_each(|node| resolve_references(node, &argument));
        self.run_body(&body, label, &mut scope)?;
        function.outputs.iter().map(|name| scope.get(name)).collect()
    }
}

/// Replaces each reference to a caller's attribute by its value, or drops it if there is none.
pub fn resolve_references(node: &mut Node, argument: &dyn Fn(&str) -> Option<Attribute>) {
    for inner in node.subgraphs_mut().flat_map(|graph| &mut graph.nodes) {
        resolve_references(inner, argument);
    }
    node.attributes.retain(|_, attribute| match attribute {
        Attribute::Reference(name, _) => argument(name).map(|value| *attribute = value).is_some(),
        _ => true,
    });
}
