//! Decides which nodes truexec takes, and puts them in as few engines as the others allow.

use itertools::{Itertools, izip};
use std::collections::{BTreeMap, HashMap, HashSet};
use truexec_engine::BuildOptions;
use truexec_import::{Bindings, Blocker, labels, survey, unsupported};
use truexec_onnx::{Graph, Model, Node};

/// Why nodes are left to the runtime, by their positions.
pub type Refusals = BTreeMap<usize, String>;

/// Adds the nodes that cannot be built. Attributes and types are judged only where `options` settle the shapes.
pub fn refuse_blocked(model: &Model, options: &BuildOptions, refusals: &mut Refusals) {
    // A survey cannot see beyond a node that fails, so what is left is surveyed again.
    loop {
        let (rest, known) = (without(model, refusals), refusals.len());
        let surveyed = options.input_shapes(&rest).and_then(|(shapes, _)| {
            let bindings = Bindings { shapes: shapes.0, ..Bindings::default() };
            Ok(survey(&rest, &bindings, &truexec_cpu::evaluate)?.1)
        });
        let kept = (0..).filter(|position| !refusals.contains_key(position));
        let positions: HashMap<_, _> = izip!(labels(&rest.graph.nodes), kept).collect();
        for Blocker { node, operator, fault } in surveyed.unwrap_or_else(|_| unsupported(&rest)) {
            refusals.insert(positions[&node], fault.unwrap_or(format!("{operator} is not supported")));
        }
        if refusals.len() == known {
            return;
        }
    }
}

/// `model` with the refused nodes cut out: what they read is an output, and what they give an input.
fn without(model: &Model, refusals: &Refusals) -> Model {
    let (graph, mut rest) = (&model.graph, model.clone());
    let refused = || refusals.keys().map(|&position| &graph.nodes[position]);
    let given: HashSet<_> = refused().flat_map(|node| &node.outputs).collect();
    let read: HashSet<_> = refused().flat_map(Node::reads).collect();
    let mut positions = 0..;
    rest.graph.nodes.retain(|_| positions.next().is_some_and(|position| !refusals.contains_key(&position)));
    rest.graph.outputs.retain(|output| !given.contains(&output.name));
    let needed: HashSet<_> = rest.graph.nodes.iter().flat_map(Node::reads).collect();
    for value in &graph.value_info {
        match given.contains(&value.name) {
            true if needed.contains(value.name.as_str()) => rest.graph.inputs.push(value.clone()),
            false if read.contains(value.name.as_str()) => rest.graph.outputs.push(value.clone()),
            _ => {}
        }
    }
    rest
}

/// The positions of the nodes of each engine. No path leaves one and comes back to it.
///
/// Nodes join `refusals` if an engine would have to take or give something that is no tensor of numbers.
pub fn partition(graph: &Graph, refusals: &mut Refusals) -> Vec<Vec<usize>> {
    loop {
        let stages = stages(graph, refusals);
        let unfit = unfit_at_borders(graph, &stages);
        if unfit.is_empty() {
            let groups =
                izip!(stages, 0..).filter_map(|(stage, position)| Some((stage?, position))).into_group_map();
            return groups.into_values().sorted().collect();
        }
        refusals.extend(unfit);
    }
}

/// For each node that is taken, how often the longest path to it passes from an engine through the runtime.
fn stages(graph: &Graph, refusals: &Refusals) -> Vec<Option<usize>> {
    #[derive(Clone, Copy, Default)]
    struct Earliest {
        /// The first stage that can read the tensor.
        stage: usize,
        is_from_engine: bool,
    }
    let mut tensors: HashMap<&str, Earliest> = HashMap::new();
    let stage = |(position, (node, is_live)): (usize, (&Node, bool))| {
        // An engine of nodes that nothing reads would have no outputs.
        let is_taken = !refusals.contains_key(&position) && (is_live || refusals.is_empty());
        let inputs = node.reads().filter_map(|name| tensors.get(name));
        let stage = inputs
            .map(|input| input.stage + usize::from(input.is_from_engine && !is_taken))
            .max()
            .unwrap_or(0);
        let outputs = graph.nodes[position].outputs.iter();
        tensors.extend(outputs.map(|name| (name.as_str(), Earliest { stage, is_from_engine: is_taken })));
        is_taken.then_some(stage)
    };
    izip!(&graph.nodes, graph.live_nodes()).enumerate().map(stage).collect()
}

fn unfit_at_borders(graph: &Graph, stages: &[Option<usize>]) -> Refusals {
    let untyped = graph.inputs.iter().chain(&graph.value_info).filter(|value| value.dtype.is_none());
    let unfit: HashSet<_> = untyped.map(|value| value.name.as_str()).collect();
    let outputs = graph
        .nodes
        .iter()
        .enumerate()
        .flat_map(|(position, node)| node.outputs.iter().map(move |name| (name.as_str(), position)));
    let producers: HashMap<_, _> = outputs.collect();
    let read = graph
        .nodes
        .iter()
        .enumerate()
        .flat_map(|(position, node)| node.reads().map(move |name| (name, Some(position))));
    let given = graph.outputs.iter().map(|output| (output.name.as_str(), None));

    let mut refusals = Refusals::new();
    for (name, reader) in read.chain(given).filter(|(name, _)| unfit.contains(name)) {
        let ends = [producers.get(name).copied(), reader];
        if !ends.iter().map(|&end| stages[end?]).all_equal() {
            let taken = ends.into_iter().flatten().filter(|&position| stages[position].is_some());
            refusals.extend(
                taken.map(|position| {
                    (position, format!("`{name}` is of a type that no engine takes or gives"))
                }),
            );
        }
    }
    refusals
}

#[cfg(test)]
mod tests {
    use super::*;
    use truexec_onnx::{DType, ValueInfo};

    /// Each node is `OUTPUT=INPUT,...`. `refused` and `untyped` are names of outputs.
    fn groups(nodes: &str, refused: &str, untyped: &str) -> Vec<String> {
        let mut graph = Graph::default().with_input(ValueInfo::new("x", DType::F32, [1]));
        for (output, inputs) in nodes.split(' ').filter_map(|node| node.split_once('=')) {
            graph.nodes.push(Node::new("Any", inputs.split(','), [output]));
            graph.value_info.extend(untyped.contains(output).then(|| ValueInfo::untyped(output)));
        }
        let name = |position: usize| graph.nodes[position].outputs[0].clone();
        let mut refusals = (0..graph.nodes.len())
            .filter(|&at| refused.contains(&name(at)))
            .map(|at| (at, String::new()))
            .collect();
        let groups = partition(&graph.clone().with_output(ValueInfo::untyped("y")), &mut refusals);
        groups.into_iter().map(|group| group.into_iter().map(name).join("")).collect()
    }

    #[test]
    fn engines_are_as_few_as_the_refused_nodes_allow() {
        assert_eq!(groups("a=x b=a dead=a y=b", "", ""), ["abdeady"]);
        assert_eq!(groups("a=x b=x y=a,b", "a", ""), ["by"]);
        assert_eq!(groups("a=x b=a c=a y=b,c", "b", ""), ["ac", "y"]);
        assert_eq!(groups("a=x b=a c=b y=c", "", "b"), ["abcy"]);
        assert_eq!(groups("a=x b=a c=b y=c", "c", "b"), ["a", "y"]);
    }
}
