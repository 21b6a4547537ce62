//! The type in which each node is stored, if it is.
//!
//! Only activations and embedding tables are narrowed. Masks, statistics, positions, values that are compared,
//! and whatever may leave the range of a 16-bit float stay `F32`.

use crate::positions::{Source, carried, is_linear};
use crate::precision::Precisions;
use crate::register_type;
use truexec_ir::{Graph, Node, Op, ReduceOp, ScalarOp, Value};
use truexec_tensor::DType;

/// Half of FP16's max: a constant beyond it is a mask, or will overflow with little help.
const MAX_CONSTANT: f64 = 32752.0;
/// A larger term in a softmax's scores, such as ALiBi's or a mask of -10,000, leaves the others too few bits.
const MAX_SCORE_BIAS: f64 = 32.0;
/// A reduction of more elements than this is a statistic, not a pooled or filtered activation.
const MAX_WINDOW: usize = 64;
/// A lookup table of at least this many elements is a weight, and is stored as narrow as the others.
const MIN_TABLE_ELEMENTS: usize = 1 << 16;
/// Shorter rows are boxes or points, not embeddings.
const MIN_TABLE_WIDTH: usize = 8;

pub struct Storage {
    pub types: Vec<DType>,
    /// Whether a difference in a node's last bit could change a comparison, an order or a whole number.
    pub is_compared: Vec<bool>,
}

impl Storage {
    pub fn choose(precisions: &Precisions) -> Self {
        let Precisions { graph, options, positions } = precisions;
        let (is_activation, is_compared) = (activations(graph), compared(graph));
        let feeds_a_softmax = feeds_a_softmax(graph);
        let may_be_huge = huge(precisions, &is_activation, &feeds_a_softmax);
        let mut is_table = vec![false; graph.nodes.len()];
        let mut must_be_exact = vec![false; graph.nodes.len()];
        for node in &graph.nodes {
            if let Op::Gather { .. } = node.op {
                is_table[node.inputs[0].0] = true;
            }
            let exact =
                extreme_subtracted(graph, node).into_iter().flatten().chain(partial_sums(graph, node));
            exact.for_each(|part| must_be_exact[part.0] = true);
        }
        let choose = |value: Value| {
            let node = &graph[value];
            let is_embedding = is_table[value.0]
                && node.dtype == DType::F32
                && node.elements() >= MIN_TABLE_ELEMENTS
                && node.shape[node.shape.len() - 1] >= MIN_TABLE_WIDTH
                && !feeds_a_softmax[value.0];
            // Other readers take an input as it is, so a view of one is not rounded either.
            let views_an_input = matches!(node.op, Op::View { fill: None, .. })
                && matches!(graph[node.inputs[0]].op, Op::Input(_));
            let may_narrow =
                if node.is_constant { is_embedding } else { is_activation[value.0] && !views_an_input };
            let is_wide = may_be_huge[value.0]
                || is_compared[value.0]
                || must_be_exact[value.0]
                || positions.needs_fp32(value);
            match node.dtype {
                DType::F32 | DType::F16 | DType::Bf16 if may_narrow && !is_wide => {
                    options.float_precision(node, node.dtype).operand_type()
                }
                dtype if dtype.size() == 1 => dtype,
                dtype => register_type(dtype),
            }
        };
        Self { types: graph.values().map(choose).collect(), is_compared }
    }
}

/// Whether each node is an operand of a GEMM or of attention, directly or through views and concatenations.
pub fn feeds_a_gemm(graph: &Graph) -> Vec<bool> {
    let mut feeds = vec![false; graph.nodes.len()];
    for value in graph.values().rev() {
        let node = &graph[value];
        let operands = match node.op {
            Op::MatMul | Op::Conv { .. } => &node.inputs[..],
            Op::Attention { .. } => &node.inputs[1..2],
            Op::View { .. } | Op::Concat(_) if feeds[value.0] => &node.inputs[..],
            _ => &[],
        };
        operands.iter().for_each(|operand| feeds[operand.0] = !graph[*operand].is_constant);
    }
    feeds
}

/// The operands and results of GEMMs, and what follows from them short of a statistic.
fn activations(graph: &Graph) -> Vec<bool> {
    let mut is_activation = feeds_a_gemm(graph);
    for (value, node) in graph.values().zip(&graph.nodes) {
        let reads_one = node.inputs.iter().any(|input| is_activation[input.0]);
        is_activation[value.0] |= match node.op {
            Op::MatMul | Op::Conv { .. } | Op::Attention { .. } | Op::Recurrent(_) => true,
            Op::Reduce(ReduceOp::Sum | ReduceOp::Product) => reads_one && is_window(graph, node),
            _ => reads_one,
        };
    }
    is_activation
}

fn is_window(graph: &Graph, reduction: &Node) -> bool {
    graph[reduction.inputs[0]].elements() / reduction.elements() <= MAX_WINDOW
}

/// What is compared, sorted, scanned, scattered or cut to a whole number, with all that it is a copy of, and all their copies.
///
/// A copy that was rounded would no longer equal its source. Scans and scatters read `F32` in any case.
fn compared(graph: &Graph) -> Vec<bool> {
    use ScalarOp::*;
    let mut is_compared = vec![false; graph.nodes.len()];
    for value in graph.values().rev() {
        let node = &graph[value];
        let is_zero =
            |input: &Value| graph.uniform_value(*input).is_some_and(|number| number.to_f64() == 0.0);
        let marks = match node.op {
            // Rounding keeps a sign, so the likes of LeakyReLU stay narrow.
            Op::Map(Less | LessEqual) => !node.inputs.iter().any(is_zero),
            Op::Map(Equal | Floor | Ceil | Round | Rem)
            | Op::Sort { .. }
            | Op::Scan(_)
            | Op::Scatter(_)
            | Op::Nms(_) => true,
            Op::Map(Cast) if !node.dtype.is_float() => true,
            Op::Map(Cast | Neg | Abs | Min | Max | Select)
            | Op::Reduce(ReduceOp::Min | ReduceOp::Max)
            | Op::View { .. }
            | Op::Concat(_)
            | Op::Gather { .. } => is_compared[value.0],
            _ => false,
        };
        for input in carried(node).iter().filter(|&&input| marks && graph[input].dtype.is_float()) {
            is_compared[input.0] = true;
        }
    }
    for (value, node) in graph.values().zip(&graph.nodes) {
        let is_copy = matches!(node.op, Op::View { .. } | Op::Concat(_) | Op::Gather { .. } | Op::Map(Cast));
        is_compared[value.0] |=
            is_copy && node.dtype.is_float() && carried(node).iter().any(|input| is_compared[input.0]);
    }
    is_compared
}

/// If `node` is `x - max(x)` or the like, the reduction and the views on either side. They must copy exactly.
fn extreme_subtracted(graph: &Graph, node: &Node) -> Option<Vec<Value>> {
    let is_view = |value: &Value| matches!(graph[*value].op, Op::View { .. });
    let source = |value: Value| if is_view(&value) { graph[value].inputs[0] } else { value };
    (node.op == Op::Map(ScalarOp::Sub)).then_some(())?;
    let is_extreme = |value: &Value| matches!(graph[*value].op, Op::Reduce(ReduceOp::Min | ReduceOp::Max));
    let extreme = node.inputs.iter().map(|&input| source(input)).find(is_extreme)?;
    let views = node.inputs.iter().chain(&graph[extreme].inputs).copied().filter(is_view);
    Some(views.chain([extreme]).collect())
}

/// The matmul whose results `node` adds up, as in split-K. They may be far larger than their sum.
fn partial_sums(graph: &Graph, node: &Node) -> Option<Value> {
    (node.op == Op::Reduce(ReduceOp::Sum) && is_window(graph, node)).then_some(())?;
    let terms = &graph[node.inputs[0]];
    matches!(terms.op, Op::View { .. })
        .then(|| terms.inputs[0])
        .filter(|&source| graph[source].op == Op::MatMul)
}

/// The terms of what a softmax or a long max reads: the places where a model puts masks.
fn feeds_a_softmax(graph: &Graph) -> Vec<bool> {
    let mut feeds = vec![false; graph.nodes.len()];
    for value in graph.values().rev() {
        let node = &graph[value];
        let marks = match node.op {
            Op::Map(ScalarOp::Sub) if extreme_subtracted(graph, node).is_some() => true,
            Op::Reduce(op) => op == ReduceOp::Max && (feeds[value.0] || !is_window(graph, node)),
            // A norm or a gate ends the search, which would otherwise follow the residuals through a whole model.
            Op::Map(ScalarOp::Mul | ScalarOp::Div) => {
                feeds[value.0] && node.inputs.iter().any(|&input| graph[input].is_constant)
            }
            _ => feeds[value.0] && node.dtype.is_float() && is_linear(&node.op),
        };
        carried(node).iter().for_each(|input| feeds[input.0] |= marks);
    }
    feeds
}

/// Masks, powers, and what is computed from them before something brings it back into range.
fn huge(precisions: &Precisions, is_activation: &[bool], feeds_a_softmax: &[bool]) -> Vec<bool> {
    use ScalarOp::*;
    let graph = precisions.graph;
    let is_elementwise = read_elementwise(graph);
    let mut is_huge = vec![false; graph.nodes.len()];
    for (value, node) in graph.values().zip(&graph.nodes) {
        // Nothing bounds what a request brings.
        let is_given = |&input: &Value| {
            matches!(precisions.positions.source(input), Source::Integers | Source::Data)
                && graph[input].dtype.is_float()
        };
        let adds_a_mask =
            feeds_a_softmax[value.0] && is_activation[value.0] && node.inputs.iter().any(is_given);
        is_huge[value.0] = match &node.op {
            _ if !node.dtype.is_float() || node.dtype.size() == 1 => false,
            Op::Const(constant) if is_elementwise[value.0] => {
                let limit = if feeds_a_softmax[value.0] { MAX_SCORE_BIAS } else { MAX_CONSTANT };
                constant.tensor.scalars().any(|number| number.to_f64().abs() > limit)
            }
            Op::Map(Add | Sub | Min | Select) if adds_a_mask => true,
            Op::Map(Exp | Pow | Sinh | Cosh) => true,
            Op::Map(Mul) if node.inputs[0] == node.inputs[1] => true,
            Op::Map(Div) => graph[node.inputs[1]].is_constant && is_huge[node.inputs[0].0],
            Op::Map(Sqrt | Log | Sigmoid | Tanh) => false,
            Op::MatMul | Op::Conv { .. } | Op::Attention { .. } | Op::Recurrent(_) => false,
            _ => node.inputs.iter().any(|input| is_huge[input.0]),
        };
    }
    is_huge
}

/// The constants that a kernel's program reads. The others are weights and tables, too large to be searched.
fn read_elementwise(graph: &Graph) -> Vec<bool> {
    let is_small = |value: Value| graph[value].elements() < MIN_TABLE_ELEMENTS;
    let mut is_read = vec![false; graph.nodes.len()];
    for value in graph.values().rev() {
        let node = &graph[value];
        let marks = match node.op {
            Op::MatMul | Op::Conv { .. } | Op::Recurrent(_) => false,
            Op::Gather { .. } => is_read[value.0] && is_small(node.inputs[0]),
            // Such as the bias that a folded norm makes of a layer's weights.
            Op::Reduce(_) if node.is_constant => is_read[value.0] && is_small(node.inputs[0]),
            _ => is_read[value.0] || !node.is_constant,
        };
        node.inputs.iter().for_each(|input| is_read[input.0] |= marks);
    }
    is_read
}
