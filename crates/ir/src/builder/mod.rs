//! Makes graphs, checking types and shapes and simplifying on the way.
//!
//! Equal nodes are made once, views of views are composed, empty tensors become constants, and
//! small constants are folded. Large constants stay as nodes: whoever needs one evaluates it.

mod elementwise;
mod matmuls;
mod packed;
mod recurrent;
mod structure;
mod views;

pub use elementwise::broadcast_shapes;

use crate::{Constant, Graph, Node, Op, ScalarOp, Value, evaluate_node};
use anyhow::{Context, Result, ensure};
use hashbrown::{DefaultHashBuilder, HashTable};
use itertools::Itertools;
use std::collections::{BTreeSet, HashMap};
use std::hash::BuildHasher;
use std::sync::Arc;
use truexec_tensor::{DType, Dims, Scalar, Tensor};

/// Constants of up to this many elements are folded at once: shapes, scalars and the like.
const FOLDED_ELEMENTS: usize = 16;
/// Keeps every product of a size, a stride and an element width far inside 64 bits.
const MAX_ELEMENTS: usize = 1 << 40;

/// A graph under construction.
#[derive(Debug, Default)]
pub struct Builder {
    graph: Graph,
    /// Every node with its hash. Copies of the nodes as keys would scatter a large graph all over the heap.
    known: HashTable<(u64, Value)>,
    hasher: DefaultHashBuilder,
    evaluated: HashMap<Value, Tensor>,
    origins: Vec<Arc<str>>,
}

impl Builder {
    /// Names the model's nodes that the nodes made from now on stand for.
    pub fn set_origins(&mut self, origins: impl IntoIterator<Item = Arc<str>>) {
        self.origins.clear();
        self.origins.extend(origins);
        if self.origins.len() > 1 {
            self.origins = self.origins.drain(..).unique().collect();
        }
    }

    /// The nodes made so far, used or not.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    pub(crate) fn graph_mut(&mut self) -> &mut Graph {
        &mut self.graph
    }

    /// The shape of `value`.
    pub fn shape(&self, value: Value) -> &[usize] {
        &self.graph[value].shape
    }

    /// The element type of `value`.
    pub fn dtype(&self, value: Value) -> DType {
        self.graph[value].dtype
    }

    /// Adds the graph's next input.
    pub fn input(&mut self, name: &str, dtype: DType, shape: &[usize]) -> Value {
        let value = self.intern(Op::Input(self.graph.inputs.len()), &[], dtype, shape);
        self.graph.inputs.push((name.into(), value));
        value
    }

    /// A constant without a name.
    pub fn constant(&mut self, tensor: Tensor) -> Value {
        self.stored(Constant { name: None, tensor })
    }

    /// A constant that the model stores under `name`, by which a plan says that it may be stored narrower.
    pub fn weight(&mut self, name: &str, tensor: Tensor) -> Value {
        self.stored(Constant { name: Some(name.into()), tensor })
    }

    /// A constant of rank zero.
    pub fn scalar(&mut self, dtype: DType, value: impl Into<Scalar>) -> Value {
        self.constant(Tensor::scalar(dtype, value))
    }

    /// A constant with one value everywhere, which takes no memory.
    pub fn full(&mut self, dtype: DType, shape: &[usize], value: impl Into<Scalar>) -> Result<Value> {
        let scalar = self.scalar(dtype, value);
        self.broadcast(scalar, shape)
    }

    /// `0..count` as `I64`.
    pub fn iota(&mut self, count: usize) -> Result<Value> {
        self.push(Op::Iota, &[], DType::I64, &[count])
    }

    /// The elements of `value`, or `None` if they depend on an input. Slow for large tensors.
    pub fn evaluate(&mut self, value: Value) -> Result<Option<Tensor>> {
        if !self.graph[value].is_constant {
            return Ok(None);
        }
        let (mut missing, mut pending) = (BTreeSet::new(), vec![value]);
        while let Some(next) = pending.pop() {
            if !self.evaluated.contains_key(&next) && missing.insert(next) {
                pending.extend(&self.graph[next].inputs);
            }
        }
        for next in missing {
            let operands = self.graph[next].inputs.iter().map(|input| &self.evaluated[input]).collect_vec();
            let tensor = evaluate_node(&self.graph[next], &operands)?;
            self.evaluated.insert(next, tensor);
        }
        Ok(Some(self.evaluated[&value].clone()))
    }

    /// Makes a node like `node`, of another graph, on `inputs` of the same shapes as its own.
    pub fn copy(&mut self, node: &Node, inputs: &[Value]) -> Result<Value> {
        match &node.op {
            Op::Input(_) => anyhow::bail!("an input cannot be copied without its name"),
            Op::Const(constant) => Ok(self.stored(constant.clone())),
            Op::Map(op) => self.map_to(*op, inputs, node.dtype),
            Op::View { coordinates, fill } => {
                self.view_or(inputs[0], &node.shape, coordinates.clone(), *fill)
            }
            op => self.push(op.clone(), inputs, node.dtype, &node.shape),
        }
    }

    /// The graph of `outputs`, without the nodes that they do not need.
    pub fn finish(self, outputs: impl IntoIterator<Item = (String, Value)>) -> Graph {
        let mut graph = Graph { outputs: outputs.into_iter().collect(), ..self.graph };
        let mut is_needed = vec![false; graph.nodes.len()];
        let mut pending = graph.inputs.iter().chain(&graph.outputs).map(|(_, value)| *value).collect_vec();
        pending.extend(graph.live_ports.values().flatten().map(|live| live.extent));
        while let Some(value) = pending.pop() {
            if !std::mem::replace(&mut is_needed[value.0], true) {
                pending.extend(&graph[value].inputs);
                pending.extend(graph.live.get(&value).into_iter().flatten().map(|live| live.extent));
            }
        }
        let needed_before = |count: &mut usize, &needed: &bool| {
            Some(Value(std::mem::replace(count, *count + usize::from(needed))))
        };
        let renamed = is_needed.iter().scan(0, needed_before).collect_vec();
        let live = std::mem::take(&mut graph.live).into_iter().filter(|(value, _)| is_needed[value.0]);
        graph.live = live.map(|(value, axes)| (renamed[value.0], axes)).collect();
        graph
            .live
            .values_mut()
            .chain(graph.live_ports.values_mut())
            .flatten()
            .for_each(|live| live.extent = renamed[live.extent.0]);
        let mut is_needed = is_needed.into_iter();
        graph.nodes.retain(|_| is_needed.next() == Some(true));
        let reads = graph.nodes.iter_mut().flat_map(|node| &mut node.inputs);
        let named = graph.inputs.iter_mut().chain(&mut graph.outputs).map(|(_, value)| value);
        reads.chain(named).for_each(|value| *value = renamed[value.0]);
        graph
    }

    fn stored(&mut self, constant: Constant) -> Value {
        let (dtype, shape) = (constant.tensor.dtype(), constant.tensor.shape().to_vec());
        self.intern(Op::Const(constant), &[], dtype, &shape)
    }

    fn push(&mut self, op: Op, inputs: &[Value], dtype: DType, shape: &[usize]) -> Result<Value> {
        check_size(shape)?;
        if shape.contains(&0) {
            return Ok(self.constant(Tensor::from_bytes(dtype, shape, Vec::new())?));
        }
        let value = self.intern(op, inputs, dtype, shape);
        let folded = if self.is_worth_folding(value) { self.evaluate(value)? } else { None };
        Ok(folded.map_or(value, |tensor| self.constant(tensor)))
    }

    fn is_worth_folding(&self, value: Value) -> bool {
        let node = &self.graph[value];
        let is_small = |node: &Node| node.is_constant && node.elements() <= FOLDED_ELEMENTS;
        let keeps_its_form = match &node.op {
            // A broadcast shows along which axes a value is the same.
            Op::View { fill: None, .. } => node.elements() > self.graph[node.inputs[0]].elements(),
            // A dequantized weight shows that 8-bit data is there to be used.
            Op::Map(ScalarOp::Cast) => {
                node.elements() > 1 && node.dtype.is_float() && self.dtype(node.inputs[0]).size() == 1
            }
            _ => false,
        };
        let is_at_hand = |&input: &Value| {
            let input = &self.graph[input];
            let source = if let Op::View { .. } = input.op { &self.graph[input.inputs[0]] } else { input };
            is_small(input) && matches!(source.op, Op::Const(_))
        };
        is_small(node) && !keeps_its_form && node.inputs.iter().all(is_at_hand)
    }

    fn intern(&mut self, op: Op, inputs: &[Value], dtype: DType, shape: &[usize]) -> Value {
        let hash = self.hasher.hash_one((&op, inputs, dtype, shape));
        let is_equal = |&(other, value): &(u64, Value)| {
            let node = &self.graph[value];
            other == hash
                && (&node.op, &node.inputs[..], node.dtype, &node.shape[..]) == (&op, inputs, dtype, shape)
        };
        if let Some(&(_, value)) = self.known.find(hash, is_equal) {
            return value;
        }
        let value = Value(self.graph.nodes.len());
        let is_constant =
            !matches!(op, Op::Input(_)) && inputs.iter().all(|&input| self.graph[input].is_constant);
        let origins = if inputs.is_empty() { Vec::new() } else { self.origins.clone() };
        self.graph.nodes.push(Node {
            op,
            inputs: inputs.to_vec(),
            dtype,
            shape: shape.to_vec(),
            is_constant,
            origins,
        });
        self.known.insert_unique(hash, (hash, value), |&(hash, _)| hash);
        value
    }

    fn check_axis(&self, value: Value, axis: usize) -> Result<()> {
        let shape = self.shape(value);
        ensure!(axis < shape.len(), "there is no axis {axis} in the shape {}", Dims(shape));
        Ok(())
    }

    fn common_dtype(&self, values: &[Value]) -> Result<DType> {
        let dtypes = || values.iter().map(|&value| self.dtype(value));
        let listed = || dtypes().unique().join(" and ");
        dtypes()
            .all_equal_value()
            .ok()
            .with_context(|| format!("the operands must have one type, but they are {}", listed()))
    }
}

fn check_size(shape: &[usize]) -> Result<()> {
    let elements = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
    ensure!(
        elements.is_some_and(|count| count <= MAX_ELEMENTS),
        "the shape {} has over 2^40 elements",
        Dims(shape)
    );
    Ok(())
}
