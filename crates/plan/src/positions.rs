//! Follows positions, indices and counts through the graph.
//!
//! An activation can bear a relative error. A position cannot: FP16 holds whole numbers up to 2,048 and BF16 up
//! to 256, and the sine of an angle or the pixel at a coordinate depends on the absolute error.

use truexec_ir::{Graph, Node, Op, ReduceOp, ScalarOp, Value};
use truexec_tensor::{DType, Tensor};

/// A GEMM with no more K or N than this transforms coordinates, and gains nothing from tensor cores.
const MAX_COORDINATES: usize = 4;

/// What a value is computed from. A mixture is the last of its parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Constants,
    /// Integer inputs, truth values and indices.
    Integers,
    /// Inputs of floats or of narrow integers, such as pixels, and embeddings.
    Data,
    /// The results of GEMMs.
    Activations,
}

/// Whether a value is a linear function of positions, plus anything else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Held {
    Nothing,
    /// Numbers that the model makes whole: a range, a grid, anchors, a floor.
    Whole,
    /// Positions that come with a request, or that are computed from it.
    Given,
}

/// The use of a value that its absolute error matters most to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Purpose {
    Other,
    Angle,
    Subscript,
}

/// What is known of each node of a graph.
pub struct Positions {
    sources: Vec<Source>,
    held: Vec<Held>,
    purposes: Vec<Purpose>,
}

impl Positions {
    pub fn find(graph: &Graph) -> Self {
        let mut found = Self { sources: Vec::new(), held: Vec::new(), purposes: purposes(graph) };
        for value in graph.values() {
            let (source, held) = (found.source_of(graph, value), found.held_by(graph, value));
            found.sources.push(source);
            found.held.push(if held == Held::Whole && source == Source::Integers {
                Held::Given
            } else {
                held
            });
        }
        found
    }

    pub fn source(&self, value: Value) -> Source {
        self.sources[value.0]
    }

    /// Whether `value` must not be stored in 16 bits. The sine of a plain activation, as in Snake, can bear it.
    pub fn needs_fp32(&self, value: Value) -> bool {
        self.held[value.0] != Held::Nothing
            || match self.purposes[value.0] {
                Purpose::Other => false,
                Purpose::Angle => self.source(value) < Source::Activations,
                Purpose::Subscript => true,
            }
    }

    /// Whether the operands of this matmul or convolution must not be rounded, not even to TF32.
    pub fn is_exact_gemm(&self, graph: &Graph, gemm: Value) -> bool {
        let node = &graph[gemm];
        let has_purpose = self.purposes[gemm.0] != Purpose::Other;
        let has_positions = |&operand: &Value| match self.held[operand.0] {
            Held::Nothing => false,
            Held::Given if self.source(operand) < Source::Activations => true,
            // Elsewhere they are features among others, or weights that happen to be whole numbers.
            Held::Given | Held::Whole => has_purpose || is_thin_matmul(node) || is_short_gemm(graph, gemm),
        };
        // As when a one-hot row picks an index from a small table.
        let picks_a_subscript = self.purposes[gemm.0] == Purpose::Subscript
            && node.inputs.iter().all(|&operand| self.source(operand) <= Source::Integers);
        matches!(node.op, Op::MatMul | Op::Conv { .. })
            && (picks_a_subscript
                || has_purpose && is_short_gemm(graph, gemm)
                || node.inputs.iter().any(has_positions))
    }

    fn source_of(&self, graph: &Graph, value: Value) -> Source {
        let node = &graph[value];
        let mixed = carried(node).iter().map(|input| self.source(*input)).max().unwrap_or(Source::Constants);
        match node.op {
            _ if node.is_constant => Source::Constants,
            _ if node.dtype == DType::Bool => Source::Integers,
            Op::Input(_) | Op::Sort { .. } | Op::NonZero | Op::Nms(_) | Op::Map(ScalarOp::Cast)
                if is_index(graph, node) =>
            {
                Source::Integers
            }
            Op::Input(_) => Source::Data,
            Op::Gather { .. }
                if mixed == Source::Constants && self.held_by(graph, value) == Held::Nothing =>
            {
                Source::Data
            }
            Op::MatMul | Op::Conv { .. }
                if self.purposes[value.0] != Purpose::Other && is_short_gemm(graph, value) =>
            {
                mixed
            }
            Op::MatMul | Op::Conv { .. } | Op::Attention { .. } | Op::Recurrent(_) => Source::Activations,
            _ => mixed.max(Source::Integers),
        }
    }

    fn held_by(&self, graph: &Graph, value: Value) -> Held {
        use ScalarOp::*;
        let node = &graph[value];
        let inputs = carried(node);
        let inherited = inputs.iter().map(|input| self.held[input.0]).max().unwrap_or(Held::Nothing);
        let is_factor = |input: &&Value| self.source(**input) <= Source::Integers;
        let factors = inputs.iter().filter(is_factor).count();
        match &node.op {
            _ if node.dtype.size() == 1 => Held::Nothing,
            Op::Iota => Held::Whole,
            Op::Const(constant) if is_grid(&constant.tensor) => Held::Whole,
            Op::Input(_) | Op::Sort { .. } | Op::NonZero | Op::Nms(_) | Op::Map(Cast) | Op::Gather { .. }
                if !node.is_constant && is_index(graph, node) =>
            {
                Held::Given
            }
            Op::Map(Floor | Ceil | Round) => inherited.max(Held::Whole),
            // A count of truth values, as in the cumulative sum of a mask.
            Op::Reduce(ReduceOp::Sum) | Op::Scan(ReduceOp::Sum) if !node.is_constant && factors == 1 => {
                Held::Given
            }
            // Data times a position or a mask is data still.
            Op::Map(Mul | Div) => {
                let scaled = |own: usize| is_factor(&&inputs[1 - own]).then_some(self.held[inputs[own].0]);
                scaled(0).max(scaled(1)).unwrap_or(Held::Nothing)
            }
            Op::MatMul | Op::Conv { .. } if is_short_gemm(graph, value) || is_thin_matmul(node) => inherited,
            _ if is_linear(&node.op) => inherited,
            _ => Held::Nothing,
        }
    }
}

/// For each input of `graph`, whether it becomes the angle of a sine or a cosine, and no subscript.
pub fn angle_inputs(graph: &Graph) -> Vec<bool> {
    let purposes = purposes(graph);
    graph.inputs.iter().map(|(_, value)| purposes[value.0] == Purpose::Angle).collect()
}

/// Walks back from the sines and the subscripts.
fn purposes(graph: &Graph) -> Vec<Purpose> {
    let mut purposes = vec![Purpose::Other; graph.nodes.len()];
    for value in graph.values().rev() {
        let (node, own) = (&graph[value], purposes[value.0]);
        let mut raise = |inputs: &[Value], purpose: Purpose| {
            inputs.iter().for_each(|input| purposes[input.0] = purposes[input.0].max(purpose));
        };
        match node.op {
            Op::Map(ScalarOp::Sin | ScalarOp::Cos | ScalarOp::Tan) => raise(&node.inputs, Purpose::Angle),
            Op::Gather { .. } => raise(&node.inputs[1..], Purpose::Subscript),
            Op::Scatter(_) | Op::Update(_) => raise(&node.inputs[1..2], Purpose::Subscript),
            _ => {}
        }
        if is_linear(&node.op) || is_short_gemm(graph, value) {
            raise(carried(node), own);
        }
    }
    purposes
}

/// The inputs whose numbers go into the result, without conditions and subscripts.
pub fn carried(node: &Node) -> &[Value] {
    match node.op {
        Op::Map(ScalarOp::Select) => &node.inputs[1..],
        Op::Gather { .. } => &node.inputs[..1],
        _ => &node.inputs,
    }
}

/// Whether `op` is linear in each input, at least piece by piece.
pub fn is_linear(op: &Op) -> bool {
    use ScalarOp::*;
    let Op::Map(op) = op else {
        return matches!(
            op,
            Op::View { .. } | Op::Concat(_) | Op::Gather { .. } | Op::Reduce(_) | Op::Scan(_)
        );
    };
    matches!(op, Cast | Neg | Abs | Floor | Ceil | Round | Add | Sub | Mul | Div | Rem | Min | Max | Select)
}

fn is_short_gemm(graph: &Graph, value: Value) -> bool {
    let node = &graph[value];
    matches!(node.op, Op::MatMul | Op::Conv { .. })
        && graph.flops(value) <= (2 * node.elements() * MAX_COORDINATES) as u64
}

fn is_thin_matmul(node: &Node) -> bool {
    node.op == Op::MatMul && node.shape[node.shape.len() - 1] <= MAX_COORDINATES
}

/// Whether `node` has wide integers that are not just widened 8-bit or 16-bit data.
fn is_index(graph: &Graph, node: &Node) -> bool {
    let is_widened = node.op == Op::Map(ScalarOp::Cast) && !graph[node.inputs[0]].dtype.is_float();
    let is_picked = matches!(node.op, Op::Gather { .. }) && !graph[node.inputs[0]].is_constant;
    node.dtype.is_integer() && node.dtype.size() >= 4 && !is_widened && !is_picked
}

/// Whether an exporter folded a range or a grid into these floats: corners or centers of more than a few cells.
fn is_grid(tensor: &Tensor) -> bool {
    const MIN_CELLS: usize = 32;
    /// Prime, so that the samples of a grid do not all fall into one column.
    const SAMPLES: usize = 509;
    let count = tensor.len().min(SAMPLES);
    let samples = || (0..count).map(|sample| tensor.get(sample * tensor.len() / count).to_f64());
    tensor.dtype().is_float()
        && count >= MIN_CELLS
        && samples().all(|number| (2.0 * number).fract() == 0.0)
        && samples().any(|number| number.abs() >= (MIN_CELLS / 2) as f64)
}
