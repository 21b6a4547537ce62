//! The graph: nodes in topological order, each with one result of a concrete shape.

use crate::{Index, LiveAxis, Nms, Recurrence, ReduceOp, ScalarOp};
use itertools::Itertools;
use std::collections::BTreeMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use truexec_tensor::{DType, Dims, Scalar, Tensor};

/// A node's result, named by the node's position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub usize);

/// What a node computes from its inputs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// The graph's input at this position.
    Input(usize),
    /// Stored elements.
    Const(Constant),
    /// `0, 1, 2, ...` as `I64`.
    Iota,
    /// Applies an operation at each position of inputs that all have the result's shape.
    Map(ScalarOp),
    /// Reads the input at coordinates computed from the result's.
    View {
        /// One for each axis of the input.
        coordinates: Vec<Index>,
        /// The result where a coordinate is out of bounds. Without it, none is.
        fill: Option<Scalar>,
    },
    /// Joins the inputs along this axis.
    Concat(usize),
    /// A view of the first input whose coordinates also depend on the others, the subscripts.
    ///
    /// Subscripts have the result's shape. A negative one counts from the end, and one that is out
    /// of range is an error at run time.
    Gather {
        /// One for each axis of the first input. Subscript `k` is the variable `rank + k`.
        coordinates: Vec<Index>,
        /// The number of things that each subscript chooses among.
        sizes: Vec<usize>,
    },
    /// Combines the elements of the input's last axes, those that the result lacks.
    Reduce(ReduceOp),
    /// Combines each element with all before it on the last axis.
    Scan(ReduceOp),
    /// The first of the `I64` positions that sort the last axis, as many as the result has room for.
    ///
    /// Ties keep their order, and NaN is greatest.
    Sort {
        /// Whether the greatest element comes first.
        descending: bool,
    },
    /// Copies `data[rows, width]`, then for each `i` in order replaces row `subscripts[i]` by
    /// `updates[i]` or combines the two. Subscripts are checked like those of `Gather`.
    Scatter(Option<ReduceOp>),
    /// Copies `data`, then puts `updates` in the place of a run of its positions on this axis, as a cache's new keys.
    ///
    /// The inputs are `data`, `starts` and `updates`. The last two have one shape, and `starts` is the same along the
    /// axis. A start that leaves no room for the run is an error at run time.
    Update(usize),
    /// `(code - zero point) * scale` for packed `U8` codes, with a scale for each block of the last axis.
    ///
    /// The inputs are the codes, the scales, and any zero points, which are floats like the scales.
    Dequantize(Blocks),
    /// The `I32` positions at which a `Bool` vector is true, then zeros up to its length, and last their count.
    NonZero,
    /// Greedy non-maximum suppression in each row of `scores[rows, candidates]`, where NaN is no candidate.
    ///
    /// The other inputs are `boxes[groups, count, 4]`, each its least and then its greatest corner, and the IoU above
    /// which one suppresses another. All are `F32`. Rows share groups in equal runs, and so do candidates boxes. A row of
    /// the `I32` result has the positions that survive, best first and ties in order, then zeros, and last their count.
    Nms(Nms),
    /// `a[.., M, K]` times the transpose of `b[.., N, K]`. `b` has the batch axes of `a`, or none.
    MatMul,
    /// Convolves `x[N, C, spatial..]` with `w[O, C / groups, taps..]`, padding with zeros.
    Conv {
        /// Into how many independent parts the channels fall.
        groups: usize,
        /// One for each spatial axis.
        window: Vec<WindowAxis>,
    },
    /// `softmax(scores[.., S, T])` times `values[.., T, D]`.
    ///
    /// The third input is the `MatMul` that the scores are an elementwise function of. Neither it nor
    /// the scores have another use, so a back end need not store them. [`KeyRanges`] may follow, and then
    /// [`Sequences`].
    Attention {
        /// Whether a row whose scores are all minus infinity gives zeros, not NaN.
        zero_if_masked: bool,
    },
    /// A recurrent layer, whose inputs are [`crate::RecurrentInputs`].
    Recurrent(Recurrence),
}

/// How weights are packed: as unsigned codes, from the low bits of a byte up, in blocks that share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blocks {
    /// The bits of a code: 4 or 8.
    pub bits: usize,
    /// The codes of a block.
    pub size: usize,
}

impl Blocks {
    /// The codes of a byte.
    pub fn per_byte(self) -> usize {
        8 / self.bits
    }

    /// The zero point of a block that has none of its own.
    pub fn middle(self) -> f32 {
        (1 << (self.bits - 1)) as f32
    }
}

/// Two more inputs of an [`Op::Attention`], which change no result but let a kernel skip masked keys.
#[derive(Clone, Copy, Debug)]
pub struct KeyRanges {
    /// The scores before their masks.
    pub unmasked: Value,
    /// For each query, as `I32`: the first and the end of the keys outside which all weights are zero, and then of
    /// some keys whose scores are the unmasked ones.
    pub bounds: Value,
}

impl KeyRanges {
    /// The size of the last axis of `bounds`.
    pub const BOUNDS: usize = 4;

    /// Those of an attention, if it has any.
    pub fn of(attention: &Node) -> Option<Self> {
        let [_, _, _, unmasked, bounds, ..] = attention.inputs[..] else { return None };
        Some(Self { unmasked, bounds })
    }
}

/// The last input of an [`Op::Attention`] over packed tokens, which the field calls varlen.
///
/// The scores are `[samples, heads, S, S]` as ever, but each sample uses only one run of its positions, as queries and
/// as keys. The result is `[heads, tokens, D]`, with those runs one after the other.
#[derive(Clone, Copy, Debug)]
pub struct Sequences {
    /// For each sample, as `I32`: its first token, that token's position, its number of tokens, and a zero.
    pub table: Value,
}

impl Sequences {
    /// The size of the last axis of `table`.
    pub const COLUMNS: usize = 4;
    /// What divides the position of each first token, so that a kernel can load a mask for pairs of keys.
    pub const ALIGNMENT: usize = 2;

    /// Those of an attention, if it is packed.
    pub fn of(attention: &Node) -> Option<Self> {
        let ([_, _, _, table] | [_, _, _, _, _, table]) = attention.inputs[..] else { return None };
        Some(Self { table })
    }
}

/// How a window moves along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WindowAxis {
    /// The step from one result to the next.
    pub stride: usize,
    /// The step from one tap to the next.
    pub dilation: usize,
    /// The padding before and after the data.
    pub padding: [usize; 2],
}

impl WindowAxis {
    /// A window that takes every position and no padding.
    pub const DENSE: Self = Self { stride: 1, dilation: 1, padding: [0, 0] };

    /// The number of places that a window of `taps` takes on `size` elements, if it fits at all.
    pub fn positions(self, size: usize, taps: usize) -> Option<usize> {
        let span = taps.checked_sub(1)?.checked_mul(self.dilation)?.checked_add(1)?;
        let padded = size.checked_add(self.padding[0])?.checked_add(self.padding[1])?;
        Some(padded.checked_sub(span)?.checked_div(self.stride)? + 1)
    }

    /// The coordinate that `tap` reads for the result at `position`. It may lie in the padding.
    pub fn coordinate(self, position: Index, tap: Index) -> Index {
        position * self.stride as i64 + tap * self.dilation as i64 + -(self.padding[0] as i64)
    }
}

/// Stored elements. Large ones are compared by address, so that nothing reads a weight to build a graph.
#[derive(Clone, Debug)]
pub struct Constant {
    /// The model's name for a weight.
    pub name: Option<Arc<str>>,
    /// The elements.
    pub tensor: Tensor,
}

impl Constant {
    fn identity(&self) -> Result<&[u8], *const u8> {
        const COMPARED_BYTES: usize = 512;
        let bytes = self.tensor.bytes();
        if bytes.len() <= COMPARED_BYTES { Ok(bytes) } else { Err(bytes.as_ptr()) }
    }
}

impl PartialEq for Constant {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && self.identity() == other.identity()
    }
}

impl Eq for Constant {}

impl Hash for Constant {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.name, self.identity()).hash(state);
    }
}

/// One operation and the type of its result.
#[derive(Clone, Debug)]
pub struct Node {
    /// What is computed.
    pub op: Op,
    /// Results of earlier nodes.
    pub inputs: Vec<Value>,
    /// The result's element type.
    pub dtype: DType,
    /// The result's shape.
    pub shape: Vec<usize>,
    /// Whether the result is independent of the graph's inputs.
    pub is_constant: bool,
    /// The names of the model's nodes that this one stands for.
    pub origins: Vec<Arc<str>>,
}

impl Node {
    /// The number of elements in the result.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }
}

/// A computation from named inputs to named outputs.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    /// Every node comes after its inputs.
    pub nodes: Vec<Node>,
    /// The `Input` nodes, in the order that tensors are supplied. Unused ones stay.
    pub inputs: Vec<(String, Value)>,
    /// The results, in the order that they are returned.
    pub outputs: Vec<(String, Value)>,
    /// The live axes that were declared. [`Graph::live_axes`] adds those that follow from them.
    pub live: BTreeMap<Value, Vec<LiveAxis>>,
    /// The live axes of the inputs and outputs, by name. They give a request's shapes, and so are never left out.
    pub live_ports: BTreeMap<String, Vec<LiveAxis>>,
}

impl Graph {
    /// Every value, in topological order.
    pub fn values(&self) -> impl DoubleEndedIterator<Item = Value> + use<> {
        (0..self.nodes.len()).map(Value)
    }

    /// For each value, the nodes that read it, once for each time that they do.
    pub fn users(&self) -> Vec<Vec<Value>> {
        let mut users = vec![Vec::new(); self.nodes.len()];
        for value in self.values() {
            self[value].inputs.iter().for_each(|input| users[input.0].push(value));
        }
        users
    }

    /// The one value that all elements have, if that can be seen without evaluating anything.
    pub fn uniform_value(&self, value: Value) -> Option<Scalar> {
        // Views of one element always compose, so there is at most one.
        let is_view = matches!(self[value].op, Op::View { fill: None, .. });
        match &self[if is_view { self[value].inputs[0] } else { value }].op {
            Op::Const(Constant { tensor, .. }) if tensor.len() == 1 => Some(tensor.get(0)),
            _ => None,
        }
    }

    /// Whether `value` convolves each of several channels by itself, into one channel.
    pub fn is_depthwise(&self, value: Value) -> bool {
        let node = &self[value];
        matches!(node.op, Op::Conv { groups, .. } if groups > 1 && [self[node.inputs[0]].shape[1], node.shape[1]] == [groups; 2])
    }

    /// The operations of the nodes that multiply matrices, at two for a multiply and add. Others count none.
    pub fn flops(&self, value: Value) -> u64 {
        let node = &self[value];
        let k: usize = match node.op {
            Op::Recurrent(_) => return (2 * self[node.inputs[0]].elements() * node.shape[3]) as u64,
            Op::MatMul | Op::Attention { .. } => self[node.inputs[0]].shape.last().copied().unwrap_or(1),
            Op::Conv { .. } => self[node.inputs[1]].shape[1..].iter().product(),
            _ => 0,
        };
        (2 * node.elements() as u64).saturating_mul(k as u64)
    }
}

impl std::ops::Index<Value> for Graph {
    type Output = Node;

    fn index(&self, value: Value) -> &Node {
        &self.nodes[value.0]
    }
}

impl fmt::Display for Value {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "%{}", self.0)
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (value, node) in self.values().zip(&self.nodes) {
            let op = match &node.op {
                Op::Const(Constant { name: Some(name), .. }) => format!("Const {name}"),
                Op::Const(Constant { tensor, .. }) => format!("Const {tensor:?}"),
                Op::Map(op) => format!("{op:?}"),
                Op::View { coordinates, fill: None } => format!("View [{}]", coordinates.iter().join(", ")),
                Op::View { coordinates, fill: Some(fill) } => {
                    format!("View [{}] or {fill}", coordinates.iter().join(", "))
                }
                Op::Gather { coordinates, .. } => format!("Gather [{}]", coordinates.iter().join(", ")),
                other => format!("{other:?}"),
            };
            let inputs = node.inputs.iter().map(|input| format!(" {input}")).join("");
            let live = self.live.get(&value).into_iter().flatten();
            let live = live.map(|live| format!(", axis {} to {}", live.axis, live.extent)).join("");
            writeln!(formatter, "{value}: {} {} = {op}{inputs}{live}", node.dtype, Dims(&node.shape))?;
        }
        self.outputs.iter().try_for_each(|(name, value)| writeln!(formatter, "{name} = {value}"))
    }
}
