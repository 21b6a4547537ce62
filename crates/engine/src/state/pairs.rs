//! Finds which outputs of a model feed which of its inputs, by the graph's structure and by names.

use anyhow::{Context, Result, ensure};
use std::collections::{BTreeMap, HashMap};
use truexec_error::{ErrorKind, OrKind};
use truexec_import::nested_nodes;
use truexec_onnx::{Dim, Graph, Node, ValueInfo};

/// An input that takes what an output gave in the run before.
#[derive(Clone, Debug)]
pub struct Pair {
    pub input: ValueInfo,
    pub output: String,
    pub kind: Kind,
    /// Whether the output has zeros beyond each sample's length, as GroupQueryAttention's has. No run reads them.
    pub clears_the_rest: bool,
}

/// How a state changes from run to run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// It keeps its shape, and starts as zeros.
    Recurrent,
    /// It starts empty, and grows along this axis.
    Cache(usize),
    /// A cache that has all its room along this axis from the start. The model is told where to write.
    StaticCache(usize),
    /// An encoder's keys or values, which the first run computes. It is given none along this axis.
    Encoder(usize),
}

impl Kind {
    /// Whether each token takes a position of it.
    pub fn has_positions(self) -> bool {
        matches!(self, Self::Cache(_) | Self::StaticCache(_))
    }
}

/// For each operator that extends a cache, the positions of the inputs that are one and of their outputs.
const EXTENDERS: [(&str, &[[usize; 2]]); 5] = [
    ("Concat", &[[0, 0]]),
    ("TensorScatter", &[[0, 0]]),
    ("Attention", &[[4, 1], [5, 2]]),
    ("GroupQueryAttention", &[[3, 1], [4, 2]]),
    ("MultiHeadAttention", &[[6, 1], [7, 2]]),
];

/// What an output's name has in the place of a part of its input's.
const RENAMINGS: [[&str; 2]; 6] = [
    ["past_key_values", "present"],
    ["past", "present"],
    ["_in", "_out"],
    ["in_", "out_"],
    ["input", "output"],
    ["cache", "next_cache"],
];
/// What it may add to all of that name.
const AFFIXES: [[&str; 2]; 7] =
    [["new_", ""], ["next_", ""], ["updated_", ""], ["", "_out"], ["", "_new"], ["", "_next"], ["", "N"]];

/// The pairs of `graph` in the order of its inputs: those `given` as input and output, or else all that can be found.
pub fn find(graph: &Graph, given: &BTreeMap<String, String>) -> Result<Vec<Pair>> {
    let outputs: HashMap<_, _> = graph.outputs.iter().map(|output| (&*output.name, output)).collect();
    for (input, output) in given {
        crate::shapes::find(&graph.inputs, input).or_kind(ErrorKind::BadOption)?;
        let lacking = format!("the model has no output `{output}` to feed back to `{input}`");
        ensure!(outputs.contains_key(&**output), ErrorKind::BadOption.error(lacking));
    }
    let extended: HashMap<_, _> =
        nested_nodes(&graph.nodes).into_iter().flat_map(|(_, node)| extends(node)).collect();
    let pair = |input: &ValueInfo| {
        let extender = extended.get(&*input.name).filter(|extension| extension.is_of(input, &outputs));
        let output = match given.is_empty() {
            true => {
                extender.map(|extension| extension.result.to_owned()).or_else(|| namesake(input, &outputs))
            }
            false => given.get(&input.name).cloned(),
        }?;
        let node = extender.map(|extension| extension.node);
        let input = node.and_then(|node| with_head_size(input, node, graph)).unwrap_or_else(|| input.clone());
        let clears_the_rest = node.is_some_and(|node| node.op_type == "GroupQueryAttention");
        let kind = kind(&input, outputs[&*output], node);
        Some(kind.map(|kind| Pair { input, output, kind, clears_the_rest }))
    };
    graph.inputs.iter().filter_map(pair).collect::<Result<_>>().or_kind(ErrorKind::UnsupportedModel)
}

/// Whether `graph` takes a cache of keys and values.
pub fn has_cache(graph: &Graph) -> bool {
    find(graph, &BTreeMap::new()).is_ok_and(|pairs| pairs.iter().any(|pair| pair.kind != Kind::Recurrent))
}

/// A node that gives one of its inputs back with more in it.
struct Extension<'a> {
    node: &'a Node,
    result: &'a str,
}

impl Extension<'_> {
    /// Any model may join an input to something else. Keys and values have heads, and grow along an open axis.
    fn is_of(&self, input: &ValueInfo, outputs: &HashMap<&str, &ValueInfo>) -> bool {
        let dims = input.shape.as_deref().unwrap_or_default();
        let grows =
            |axis: i64| dims.len() >= 4 && dims[axis.rem_euclid(dims.len() as i64) as usize].size().is_none();
        outputs.contains_key(self.result)
            && (!self.node.is("Concat") || self.node.int("axis").is_some_and(grows))
    }
}

fn extends(node: &Node) -> impl Iterator<Item = (&str, Extension<'_>)> {
    let positions =
        EXTENDERS.iter().filter(|(op_type, _)| node.op_type == *op_type).flat_map(|(_, pairs)| *pairs);
    positions.filter_map(move |&[input, output]| {
        Some((node.input(input)?, Extension { node, result: node.outputs.get(output)? }))
    })
}

/// The output that is named after `input`. A plain `input` and `output` are no pair.
fn namesake(input: &ValueInfo, outputs: &HashMap<&str, &ValueInfo>) -> Option<String> {
    let name = &input.name;
    let is_of_state = |part: &str| part != "input" || name.contains("state") || name.contains("cache");
    let renamings = RENAMINGS.iter().filter(|[part, _]| name.contains(part) && is_of_state(part));
    let renamed = renamings.map(|[part, other]| name.replacen(part, other, 1));
    let mut names = renamed.chain(AFFIXES.iter().map(|[prefix, suffix]| format!("{prefix}{name}{suffix}")));
    names.find(|name| {
        outputs.get(&**name).is_some_and(|output| output.dtype.is_none() || output.dtype == input.dtype)
    })
}

/// onnxruntime-genai leaves the size of a cache's heads open, but declares the width of its attention's result.
fn with_head_size(cache: &ValueInfo, attention: &Node, graph: &Graph) -> Option<ValueInfo> {
    let mut cache = cache.clone();
    let size = cache.shape.as_mut()?.get_mut(3).filter(|dim| dim.size().is_none())?;
    let result = graph.value_info.iter().find(|info| attention.outputs.first() == Some(&info.name))?;
    let (width, heads) = (result.shape.as_ref()?.last()?.size()?, attention.int("num_heads")?);
    *size = Dim::Fixed(width.checked_div(heads.try_into().ok()?)?);
    Some(cache)
}

fn kind(input: &ValueInfo, output: &ValueInfo, extender: Option<&Node>) -> Result<Kind> {
    let name = &input.name;
    let dims = input.shape.as_deref().with_context(|| format!("the state `{name}` has no declared shape"))?;
    if let Some(node) = extender.filter(|node| node.is("TensorScatter")) {
        return Ok(Kind::StaticCache(
            node.int("axis").unwrap_or(-2).rem_euclid(dims.len().max(1) as i64) as usize
        ));
    }
    let is_open = |&axis: &usize| dims[axis].size().is_none() && Some(axis) != input.batch_axis();
    let is_extended = |&axis: &usize| match extender {
        Some(node) => axis as i64 == node.int("axis").unwrap_or(2).rem_euclid(dims.len() as i64),
        None => true,
    };
    let Some(axis) = (1..dims.len()).filter(is_extended).rfind(is_open) else {
        let is_shared = extender.is_some_and(|node| node.op_type == "GroupQueryAttention");
        return Ok(if is_shared { Kind::StaticCache(2) } else { Kind::Recurrent });
    };
    let changes = matches!((&dims[axis], output.shape.as_ref().and_then(|dims| dims.get(axis))),
        (Dim::Named(before), Some(Dim::Named(after))) if before != after);
    Ok(match name.contains("past") || extender.is_some() {
        true if name.contains("encoder") || name.contains("cross") => Kind::Encoder(axis),
        is_cache if is_cache || changes => Kind::Cache(axis),
        _ => Kind::Recurrent,
    })
}
