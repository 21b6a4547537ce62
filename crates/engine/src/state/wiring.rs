//! Imports a model so that its pairs of outputs and inputs become states.
//!
//! A cache's state has all the room that it will ever need. The model sees the start of it, as an axis whose live extent
//! is the cache's length, and its Concat becomes an update in place. So one plan serves every length.

use super::pairs::{self, Kind, Pair};
use super::roles::{self, Input, Role};
use crate::backend::Effort;
use crate::compiled::{Compiled, History};
use crate::source::Source;
use crate::specialization::{Recipe, Values};
use crate::{BuildOptions, Device, Shapes};
use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use std::collections::{BTreeMap, HashMap};
use truexec_error::{ErrorKind, Opt, OrKind};
use truexec_import::{BrokenAssumption, Imported, InputAxis, Liveness, Resolved};
use truexec_ir::{Builder, Graph, Index, Op, Value};
use truexec_onnx::Dim;
use truexec_plan::Port;
use truexec_tensor::{DType, Dims, Tensor};

/// The input that a wired graph gains: how many positions its caches hold before the run, as an `I64` of rank zero.
pub const LENGTH: &str = "cache length";

/// A model, with what is known of its inputs.
pub struct Stateful {
    pub source: Source,
    pub device: Device,
    pub pairs: Vec<Pair>,
    pub inputs: Vec<Input>,
}

/// What a plan is made for.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    /// Those of the inputs that are no states. After the first run, a mask that grows is as wide as the capacity.
    pub shapes: Shapes,
    /// The positions that it adds to each cache.
    pub new_tokens: usize,
    /// The positions that each cache has room for.
    pub capacity: usize,
    /// Whether the caches are empty.
    pub is_first: bool,
}

/// A graph whose states are inputs and outputs of one name.
pub struct Wired {
    pub graph: Graph,
    /// In the order of the pairs, with the model's types.
    pub states: Vec<Port>,
    pub live: Liveness,
    pub notes: Vec<String>,
}

impl Stateful {
    pub fn new(mut source: Source, device: Device, given: &BTreeMap<String, String>) -> Result<Self> {
        // A cache that keeps every position gives the same attention as one that evicts those outside the window.
        for node in &mut source.model.graph.nodes {
            node.attributes.remove("sliding_window_cache");
        }
        let pairs = pairs::find(&source.model.graph, given)?;
        ensure!(
            !pairs.is_empty(),
            ErrorKind::UnsupportedModel
                .error("no output of the model is known to feed back to an input, as `present` does to `past_key_values`")
                .remedy("export it with its cache, or name the pairs with {}", [Opt::State])
        );
        Ok(Self { inputs: roles::find(&source.model.graph, &pairs), source, device, pairs })
    }

    pub fn input(&self, role: Role) -> Option<&Input> {
        self.inputs.iter().find(|input| input.role == role)
    }

    pub fn has_cache(&self) -> bool {
        self.pairs.iter().any(|pair| matches!(pair.kind, Kind::Cache(_)))
    }

    /// The room of its caches, if the model fixes that.
    pub fn fixed_capacity(&self) -> Option<usize> {
        let of_pair = |pair: &Pair| match pair.kind {
            Kind::StaticCache(axis) => pair.input.shape.as_ref()?[axis].size(),
            _ => None,
        };
        self.pairs.iter().find_map(of_pair)
    }

    /// The run that takes `values`.
    pub fn run_of(&self, values: &Values, new_tokens: usize, capacity: usize, is_first: bool) -> Run {
        let shapes =
            self.inputs.iter().map(|input| (&input.info.name, values[&input.info.name].shape().to_vec()));
        Run { shapes: shapes.collect(), new_tokens, capacity, is_first }
    }

    /// The graph of `run`. Any run but the first needs the `states` that the first one's graph has.
    pub fn wire(&self, run: &Run, states: &[Port]) -> Result<Wired> {
        let imported = self.import(run, states).or_kind(ErrorKind::UnsupportedModel)?;
        let states = match run.is_first {
            true => self.pairs.iter().map(|pair| self.state(pair, run, &imported.graph)).try_collect()?,
            false => states.to_vec(),
        };
        let graph =
            Splice::new(self, run, &imported.graph, &states).finish().or_kind(ErrorKind::UnsupportedModel)?;
        Ok(Wired { graph, states, live: imported.live, notes: imported.notes })
    }

    /// The positions of the model's outputs that feed no state. A wired graph gives them in this order.
    pub fn shown_outputs(&self) -> impl Iterator<Item = usize> {
        let outputs = self.source.model.graph.outputs.iter();
        outputs.positions(|output| self.pairs.iter().all(|pair| pair.output != output.name))
    }

    /// A run that is void cannot be repeated in another way, as one without state would be.
    pub fn explain_void_run(error: anyhow::Error) -> anyhow::Error {
        let error = match error.downcast::<BrokenAssumption>() {
            Ok(broken) => ErrorKind::BadInput.error(broken.to_string()),
            Err(other) => return other,
        };
        error
            .remedy(
                "with state, that room is settled in the build: give a larger example in {}",
                [Opt::Inputs],
            )
            .into()
    }

    /// What the `length` of the caches decides in `run`.
    pub fn resolve(&self, wired: &Wired, run: &Run, length: usize) -> Result<Resolved> {
        if wired.live.symbols.is_empty() {
            return Ok(Resolved::default());
        }
        let mut shapes = self.shapes(run, &wired.states)?;
        for at in wired.live.symbols.iter().flat_map(|symbol| &symbol.axes) {
            shapes.entry(at.input.clone()).and_modify(|shape| shape[at.axis] = length + at.excess);
        }
        let too_long = || format!("the model cannot take {} positions", length + run.new_tokens);
        let resolved = wired.live.resolve(&shapes).with_context(too_long).or_kind(ErrorKind::BadInput)?;
        let named = self.source.model.graph.outputs.iter().zip(&resolved.outputs);
        let shapes: HashMap<_, _> =
            named.filter_map(|(output, shape)| Some((&output.name, shape.as_ref()?))).collect();
        for Pair { input, output, kind, .. } in &self.pairs {
            let Kind::Cache(axis) = *kind else { continue };
            ensure!(
                shapes.get(output).is_some_and(|shape| shape[axis] == length + run.new_tokens),
                ErrorKind::UnsupportedModel.error(format!(
                    "`{output}` is not `{}` with {} more positions, as a cache's would be",
                    input.name, run.new_tokens
                ))
            );
        }
        Ok(resolved)
    }

    /// Plans and builds `graph`, whose states are those of the pairs and the `further` ones.
    pub fn compile(&self, graph: &Graph, further: &[&str], history: History) -> Result<Compiled> {
        let options = &self.source.options;
        let stored = |(name, value): &(String, Value)| {
            let (pair, own) = (self.pairs.iter().find(|pair| pair.input.name == *name), graph[*value].dtype);
            // Attention reads a cache where it lies only if that has the type of its operands.
            let narrowed = options.precision.map(|precision| match precision.is_quantized() {
                true => DType::F16,
                false => precision.operand_type(),
            });
            let is_operand =
                pair.is_some_and(|pair| pair.kind != Kind::Recurrent) && own.is_float() && own.size() > 1;
            let dtype = narrowed.filter(|_| is_operand).unwrap_or(own);
            (pair.is_some() || further.contains(&&**name)).then(|| (name.clone(), dtype))
        };
        let is_decoder = self.pairs.iter().any(|pair| pair.kind != Kind::Recurrent) || !further.is_empty();
        let options = BuildOptions {
            states: graph.inputs.iter().filter_map(stored).collect(),
            is_decoder,
            ..options.clone()
        };
        let history = History {
            effort: if options.skips_tuning { Effort::Untuned } else { history.effort },
            ..history
        };
        Compiled::with_history(graph, &self.device, &options, history)
    }

    fn import(&self, run: &Run, states: &[Port]) -> Result<Imported> {
        self.device.announce("Importing");
        let flag = |input: &Input| {
            let shape = run.shapes.0[&input.info.name].clone();
            (input.info.name.clone(), Tensor::from_fn(DType::Bool, shape, |_| (!run.is_first).into()))
        };
        let values: Values = self.input(Role::UsesCache).map(flag).into_iter().collect();
        let mut bindings = self.source.bindings(&Shapes(self.shapes(run, states)?), &values);
        if !run.is_first && self.has_cache() {
            for pair in &self.pairs {
                let Kind::Cache(axis) = pair.kind else { continue };
                bindings = bindings.with_live_axis(&pair.input.name, axis, LENGTH, 1);
            }
            for mask in self.inputs.iter().filter(|input| input.grows()) {
                let width = InputAxis { input: mask.info.name.clone(), axis: 1, excess: run.new_tokens };
                bindings = bindings.with_live(width, LENGTH, 1);
            }
        }
        let imported = self.source.import_recipe(&Recipe::exact(bindings))?;
        if let Some((node, operator)) = imported.tail.iter().flat_map(|tail| tail.nodes()).next() {
            bail!(
                "node `{node}` ({operator}) needs values on the host, so the model's state cannot stay on the device"
            );
        }
        ensure!(
            !imported.live.has_seed,
            "a model that draws random numbers cannot keep its state on the device"
        );
        let mut counted = self
            .source
            .model
            .graph
            .outputs
            .iter()
            .enumerate()
            .filter(|(at, _)| imported.live.is_counted(*at));
        if let Some((_, output)) = counted.find(|(at, _)| !self.shown_outputs().contains(at)) {
            bail!("the data decides the shape of `{}`, so it cannot be state", output.name);
        }
        Ok(imported)
    }

    /// The shapes, or the bounds, of all inputs.
    pub fn shapes(&self, run: &Run, states: &[Port]) -> Result<BTreeMap<String, Vec<usize>>> {
        let mut shapes = run.shapes.0.clone();
        for (position, pair) in self.pairs.iter().enumerate() {
            let mut shape = match run.is_first {
                true => self.declared_shape(pair, run)?,
                false => states[position].shape.clone(),
            };
            match pair.kind {
                Kind::Cache(axis) | Kind::Encoder(axis) if run.is_first => shape[axis] = 0,
                Kind::Cache(axis) => shape[axis] -= run.new_tokens,
                _ => {}
            }
            shapes.insert(pair.input.name.clone(), shape);
        }
        Ok(shapes)
    }

    /// The shape of a state, whose open sizes are the capacity, those of other inputs, or else the batch.
    fn declared_shape(&self, pair: &Pair, run: &Run) -> Result<Vec<usize>> {
        let infos = self.inputs.iter().map(|input| input.info.clone()).collect_vec();
        let sized = infos.iter().flat_map(|info| info.shape.iter().flatten().zip(&run.shapes.0[&info.name]));
        let sized: HashMap<_, _> = sized.filter(|(dim, _)| matches!(dim, Dim::Named(_))).collect();
        let size = |(axis, dim): (usize, &Dim)| match (pair.kind, dim) {
            (_, &Dim::Fixed(size)) => Ok(size),
            (Kind::Cache(own) | Kind::StaticCache(own) | Kind::Encoder(own), _) if own == axis => {
                Ok(run.capacity)
            }
            _ if sized.contains_key(dim) => Ok(*sized[dim]),
            (_, Dim::Named(name)) if self.source.options.dims.contains_key(name) => {
                Ok(self.source.options.dims[name])
            }
            _ if axis <= 1 => Ok(crate::shapes::batch(&infos, &run.shapes)),
            _ if let Some(built_for) = self.source.range.max.0.get(&pair.input.name) => Ok(built_for[axis]),
            _ => Err(anyhow!(
                ErrorKind::BadOption
                    .error(format!("the size of axis {axis} of the state `{}` is open", pair.input.name))
                    .remedy("give it with {}", [Opt::Dims])
            )),
        };
        pair.input.shape.iter().flatten().enumerate().map(size).collect()
    }

    fn state(&self, pair: &Pair, run: &Run, first: &Graph) -> Result<Port> {
        let (name, present) = (pair.input.name.clone(), &first[named(&first.outputs, &pair.output)?]);
        let is_computed = matches!(pair.kind, Kind::Encoder(_));
        let shape = if is_computed { present.shape.clone() } else { self.declared_shape(pair, run)? };
        Ok(Port { dtype: first[named(&first.inputs, &name)?].dtype, name, shape })
    }
}

/// The input or output of this name.
pub fn named(ports: &[(String, Value)], name: &str) -> Result<Value> {
    let found = ports.iter().find(|(own, _)| own == name);
    found.map(|&(_, value)| value).with_context(|| format!("the model has no `{name}`"))
}

/// Copies `graph` into `builder`, and returns the copy of each value. `replace` must answer for every input.
pub fn copy_graph(
    builder: &mut Builder,
    graph: &Graph,
    mut replace: impl FnMut(&mut Builder, Value) -> Result<Option<Value>>,
) -> Result<Vec<Value>> {
    let mut copies = Vec::<Value>::with_capacity(graph.nodes.len());
    for (value, node) in graph.values().zip(&graph.nodes) {
        builder.set_origins(node.origins.iter().cloned());
        let inputs = node.inputs.iter().map(|input| copies[input.0]).collect_vec();
        copies.push(replace(builder, value)?.map_or_else(|| builder.copy(node, &inputs), Ok)?);
    }
    builder.set_origins([]);
    Ok(copies)
}

/// The imported graph on its way into one that has states.
struct Splice<'a> {
    model: &'a Stateful,
    run: &'a Run,
    old: &'a Graph,
    builder: Builder,
    /// The new graph's inputs.
    inputs: HashMap<&'a str, Value>,
}

impl<'a> Splice<'a> {
    fn new(model: &'a Stateful, run: &'a Run, old: &'a Graph, states: &'a [Port]) -> Self {
        let (mut builder, mut inputs) = (Builder::default(), HashMap::new());
        let is_fed = |name: &str| model.inputs.iter().any(|input| input.info.name == name);
        for (name, value) in old.inputs.iter().filter(|(name, _)| is_fed(name)) {
            inputs.insert(&**name, builder.input(name, old[*value].dtype, &old[*value].shape));
        }
        inputs.insert(LENGTH, builder.input(LENGTH, DType::I64, &[]));
        inputs.extend(
            states.iter().map(|port| (&*port.name, builder.input(&port.name, port.dtype, &port.shape))),
        );
        Self { model, run, old, builder, inputs }
    }

    fn finish(mut self) -> Result<Graph> {
        let mut builder = std::mem::take(&mut self.builder);
        let copies = copy_graph(&mut builder, self.old, |builder, value| self.replace(builder, value))?;
        let is_fed_back = |name: &str| self.model.pairs.iter().any(|pair| pair.output == name);
        let shown = self.old.outputs.iter().filter(|(name, _)| !is_fed_back(name));
        let mut outputs = shown.map(|(name, value)| (name.clone(), copies[value.0])).collect_vec();
        for Pair { input, output, kind, clears_the_rest } in &self.model.pairs {
            let (state, mut next) = (self.inputs[&*input.name], copies[named(&self.old.outputs, output)?.0]);
            let cannot = || format!("`{output}` cannot feed back to `{}`", input.name);
            match *kind {
                Kind::Encoder(_) if !self.run.is_first => continue,
                Kind::Cache(axis) if self.run.is_first => {
                    let start = builder.scalar(DType::I64, 0);
                    next = builder.update(state, axis, start, next).with_context(cannot)?;
                }
                _ if *clears_the_rest => {
                    let is_update = |&&kept: &&Value| matches!(builder.graph()[kept].op, Op::Update(_));
                    next = builder.graph()[next].inputs.iter().find(is_update).copied().unwrap_or(next);
                }
                _ => {}
            }
            let described = |value: Value| format!("{} {}", builder.dtype(value), Dims(builder.shape(value)));
            let (given, taken) = (described(next), described(state));
            ensure!(given == taken, "{}: it is {given}, and not {taken}", cannot());
            outputs.push((input.name.clone(), next));
        }
        Ok(builder.finish(outputs))
    }

    fn replace(&self, builder: &mut Builder, value: Value) -> Result<Option<Value>> {
        let node = &self.old[value];
        let input_name = |value: Value| match self.old[value].op {
            Op::Input(position) => Some(&*self.old.inputs[position].0),
            _ => None,
        };
        match (&node.op, input_name(value), node.inputs.first().and_then(|&source| input_name(source))) {
            (_, Some(Liveness::EXTENTS), _) => builder.reshape(self.inputs[LENGTH], &node.shape).map(Some),
            // A cache is the start of its state.
            (_, Some(name), _) => {
                builder.view(self.inputs[name], &node.shape, Index::axes(&node.shape)).map(Some)
            }
            // Given room for its new positions, it is all of that: what lies beyond its length is unspecified.
            (Op::View { coordinates, fill: Some(_) }, _, Some(name))
                if *coordinates == Index::axes(&node.shape) =>
            {
                let is_cache =
                    self.model.pairs.iter().any(|pair| pair.input.name == name) && !self.run.is_first;
                Ok(self
                    .inputs
                    .get(name)
                    .copied()
                    .filter(|&state| is_cache && builder.shape(state) == node.shape))
            }
            _ => Ok(None),
        }
    }
}
