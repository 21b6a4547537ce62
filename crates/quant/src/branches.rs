//! The branches of `If` nodes. Each is calibrated as a model of its own, whose inputs are the tensors that it
//! reads from outside, on the samples that take it.

use crate::network::{Network, is_gemm};
use crate::{Calibration, Feed, Layer, Runner, Session, Thinned};
use anyhow::Result;
use itertools::Itertools;
use truexec_import::nested_nodes;
use truexec_model::InputShapes;
use truexec_onnx::{Attribute, Graph, Model, ValueInfo};

const ATTRIBUTES: [&str; 2] = ["else_branch", "then_branch"];

/// A branch that has convolutions or matmuls.
pub struct Branch {
    /// The position of its `If`.
    pub node: usize,
    pub attribute: &'static str,
    /// The `If`'s label and a slash, with which the labels of its nodes start.
    pub prefix: String,
    /// Its graph, with what it reads from outside as inputs and initializers.
    pub model: Model,
    /// What is known of it, or why it stays in float.
    pub calibration: Result<Calibration, &'static str>,
}

impl Branch {
    /// The branches of `network`, none of them calibrated yet.
    pub fn all_of(network: &Network) -> Vec<Self> {
        let graph = &network.model.graph;
        let ifs = graph
            .live_nodes()
            .into_iter()
            .zip(&graph.nodes)
            .positions(|(is_live, node)| is_live && node.is("If"));
        ifs.cartesian_product(ATTRIBUTES)
            .filter_map(|(node, attribute)| Self::new(network, node, attribute))
            .collect()
    }

    fn new(network: &Network, node: usize, attribute: &'static str) -> Option<Self> {
        let Attribute::Graph(graph) = network.node(node).attributes.get(attribute)? else { return None };
        nested_nodes(&graph.nodes).iter().find(|(_, node)| is_gemm(node))?;
        let mut model = network.model.clone();
        model.graph = (**graph).clone();
        for name in graph.outer_names() {
            let facts = network.facts(name);
            match facts.filter(|facts| facts.is_constant).and_then(|facts| facts.value.clone()) {
                Some(value) => _ = model.graph.initializers.insert(name.into(), value),
                None => {
                    let mut input = ValueInfo::untyped(name);
                    input.dtype = facts.map(|facts| facts.dtype);
                    model.graph.inputs.push(input);
                }
            }
        }
        let prefix = format!("{}/", network.labels[node]);
        let branch = Self { node, attribute, prefix, model, calibration: Err("no sample takes its branch") };
        Some(match branch.shapes(network) {
            Some(_) => branch,
            None => {
                Self { calibration: Err("its branch follows a shape that depends on the data"), ..branch }
            }
        })
    }

    /// The shapes of its inputs, if they are known before a run.
    pub fn shapes(&self, network: &Network) -> Option<InputShapes> {
        self.inputs().map(|name| Some((name.clone(), network.facts(name)?.shape.clone()))).collect()
    }

    fn inputs(&self) -> impl Iterator<Item = &String> {
        self.model.graph.inputs.iter().map(|input| &input.name)
    }

    /// Makes `own`, a rewriting of its model, the branch in `outer`.
    pub fn put_back(&self, mut own: Graph, outer: &mut Graph) {
        let attributes = &mut outer.nodes[self.node].attributes;
        if let Some(Attribute::Graph(graph)) = attributes.get_mut(self.attribute) {
            own.initializers.retain(|name, _| !graph.outer_names().contains(name.as_str()));
            own.inputs.clear();
            **graph = own;
        }
    }

    /// Its layers, if it stays in float.
    pub fn float_layers(&self) -> Vec<Layer> {
        let (Err(reason), graph) = (&self.calibration, &self.model.graph) else { return Vec::new() };
        let layers = nested_nodes(&graph.nodes).into_iter().filter(|(_, node)| is_gemm(node));
        let layers = layers.filter_map(|(label, node)| {
            let (name, weights) =
                (format!("{}{label}", self.prefix), graph.initializers.get(node.input(1)?)?.len());
            Some(Layer { name, weights, float_because: Some(reason), ..Layer::default() })
        });
        layers.collect()
    }
}

/// Keeps what each branch is given, while the samples pass.
pub struct Recorder<'a> {
    network: &'a Network,
    branches: &'a [Branch],
    watched: Vec<String>,
    session: Option<Session<'a>>,
    taken: Vec<Thinned>,
}

impl<'a> Recorder<'a> {
    pub fn new(network: &'a Network, branches: &'a [Branch], runner: &'a dyn Runner) -> Result<Self> {
        let known = branches.iter().filter(|branch| branch.shapes(network).is_some());
        let reads = known.flat_map(|branch| branch.inputs().chain(network.node(branch.node).inputs.first()));
        let (watched, mut probe) = (reads.unique().cloned().collect_vec(), network.model.clone());
        probe.graph.outputs = watched.iter().map(ValueInfo::untyped).collect();
        let session = (!watched.is_empty()).then(|| runner.load(probe)).transpose()?;
        Ok(Self {
            network,
            branches,
            watched,
            session,
            taken: branches.iter().map(|_| Thinned::default()).collect(),
        })
    }

    /// The inputs of each branch.
    pub fn into_taken(self) -> Vec<Thinned> {
        self.taken
    }

    pub fn record(&mut self, feed: &Feed) -> Result<()> {
        let Some(session) = &mut self.session else { return Ok(()) };
        let tensors = session(feed)?;
        let value =
            |name: &String| tensors.get(self.watched.iter().position(|known| known == name)?).cloned();
        for (branch, taken) in self.branches.iter().zip(&mut self.taken) {
            let condition = self
                .network
                .node(branch.node)
                .inputs
                .first()
                .and_then(value)
                .and_then(|tensor| tensor.scalars().next());
            let is_taken = condition.is_some_and(|condition| {
                ATTRIBUTES[usize::from(condition.to_f64() != 0.0)] == branch.attribute
            });
            let inputs =
                branch.inputs().map(|name| Some((name.clone(), value(name)?))).collect::<Option<Feed>>();
            inputs.filter(|_| is_taken).into_iter().for_each(|inputs| taken.push(inputs));
        }
        Ok(())
    }
}
