//! Writes calls of a model's functions out as ordinary nodes, for tools that treat each call in its own way.

use crate::session::resolve_references;
use crate::support::{Functions, labels};
use std::collections::{BTreeMap, HashMap, HashSet};
use truexec_onnx::{Function, Graph, Model, Node};

/// `model` with the calls written out whose function has a `wanted` node. Each new node is named as the import
/// labels it: `call/node`. A function of another opset stays a call, since its nodes may mean something else.
pub fn inline_functions(model: &Model, wanted: &dyn Fn(&Node) -> bool) -> Model {
    let (mut inlined, functions) = (model.clone(), Functions::of(model));
    let mut inliner =
        Inliner { functions: &functions, wanted, opsets: &mut inlined.opsets, done: HashSet::new() };
    inliner.expand_all(&mut inlined.graph.nodes, &mut Vec::new());
    let done = inliner.done;
    let still_called =
        functions.reachable(&inlined.graph.nodes).map(|node| node.op_type.clone()).collect::<HashSet<_>>();
    inlined
        .functions
        .retain(|function| !done.contains(&function.name) || still_called.contains(&function.name));
    inlined
}

struct Inliner<'a> {
    functions: &'a Functions,
    wanted: &'a dyn Fn(&Node) -> bool,
    opsets: &'a mut BTreeMap<String, i64>,
    done: HashSet<String>,
}

impl<'a> Inliner<'a> {
    /// `callers` are the functions that `nodes` are within. One that calls itself is left to the import to refuse.
    fn expand_all(&mut self, nodes: &mut Vec<Node>, callers: &mut Vec<&'a Function>) {
        let labelled = labels(nodes).into_iter().zip(std::mem::take(nodes));
        for (label, mut node) in labelled {
            let Some(function) = self
                .functions
                .get(&node)
                .filter(|function| self.fits(function) && !callers.contains(function))
            else {
                node.subgraphs_mut().for_each(|graph| self.expand_all(&mut graph.nodes, callers));
                nodes.push(node);
                continue;
            };
            let mut body = body(function, &node, &label);
            self.opsets.extend(function.opsets.clone());
            self.done.insert(function.name.clone());
            callers.push(function);
            self.expand_all(&mut body, callers);
            callers.pop();
            nodes.append(&mut body);
        }
    }

    fn fits(&self, function: &Function) -> bool {
        let agrees =
            |(domain, version): (&String, &i64)| self.opsets.get(domain).is_none_or(|own| own == version);
        let is_computed = |name: &String| function.nodes.iter().any(|node| node.outputs.contains(name));
        function.opsets.iter().all(agrees)
            && function.outputs.iter().all(is_computed)
            && self.functions.reachable(&function.nodes).any(self.wanted)
    }
}

/// The nodes of `function`, with the tensors and the attributes of `call`.
fn body(function: &Function, call: &Node, label: &str) -> Vec<Node> {
    let inputs =
        function.inputs.iter().zip(call.inputs.iter().map(String::as_str).chain(std::iter::repeat("")));
    let outputs = function
        .outputs
        .iter()
        .zip(call.outputs.iter().map(String::as_str))
        .filter(|(_, name)| !name.is_empty());
    let bound: HashMap<&str, &str> =
        inputs.chain(outputs).map(|(own, given)| (own.as_str(), given)).chain([("", "")]).collect();
    // Node names may repeat from one graph to another, and tensor names may not.
    let scope = call.outputs.iter().find(|name| !name.is_empty()).map_or(label, String::as_str);
    let rename = |name: &mut String| {
        *name = bound
            .get(name.as_str())
            .map_or(format!("{scope}/{}/{name}", function.name), |&given| given.into())
    };
    let argument =
        |name: &str| call.attributes.get(name).or(function.attributes.get(name)?.as_ref()).cloned();
    let place = |(node, own_label): (&Node, String)| {
        let mut node = node.clone().named(format!("{label}/{own_label}"));
        rename_in_node(&mut node, &rename);
        resolve_references(&mut node, &argument);
        node
    };
    function.nodes.iter().zip(labels(&function.nodes)).map(place).collect()
}

fn rename_in_node(node: &mut Node, rename: &dyn Fn(&mut String)) {
    node.inputs.iter_mut().chain(&mut node.outputs).for_each(rename);
    node.subgraphs_mut().for_each(|graph| rename_in_graph(graph, rename));
}

fn rename_in_graph(graph: &mut Graph, rename: &dyn Fn(&mut String)) {
    fn keys<T>(map: &mut BTreeMap<String, T>, rename: &dyn Fn(&mut String)) {
        let renamed = |(mut name, value)| {
            rename(&mut name);
            (name, value)
        };
        *map = std::mem::take(map).into_iter().map(renamed).collect();
    }
    keys(&mut graph.initializers, rename);
    keys(&mut graph.foreign_initializers, rename);
    let declared = graph.inputs.iter_mut().chain(&mut graph.outputs).chain(&mut graph.value_info);
    declared.for_each(|tensor| rename(&mut tensor.name));
    graph.nodes.iter_mut().for_each(|node| rename_in_node(node, rename));
}
