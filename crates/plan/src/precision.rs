//! Narrow storage, wide arithmetic: precision decides only what is stored and what enters the tensor cores.

use crate::{Options, Precision, register_type};
use truexec_ir::{Graph, Op, ReduceOp, ScalarOp, Value};
use truexec_tensor::DType;

/// Half of FP16's greatest value: a constant beyond it is a mask, or will overflow with little help.
const LARGE: f64 = 32752.0;
/// A sum of more elements than this is a statistic, not a pooled or filtered activation.
const LONGEST_WINDOW: usize = 64;

/// The operands' type in the MMA of a matmul, convolution or attention, or `None` if no GEMM takes its type.
pub fn gemm_precision(graph: &Graph, value: Value, options: &Options) -> Option<Precision> {
    let node = &graph[value];
    match graph[node.inputs[1]].dtype {
        DType::I8 => Some(Precision::Int8),
        DType::F8E4M3 => Some(Precision::Fp8),
        // What runs once, on the CPU, gains nothing from being narrow.
        DType::F32 | DType::F16 | DType::Bf16 if node.is_constant => Some(Precision::Fp32),
        dtype @ (DType::F32 | DType::F16 | DType::Bf16) => Some(options.float_precision(node, dtype)),
        _ => None,
    }
}

/// Why a kernel that does the arithmetic of `value` in `executed` is not what was requested.
pub fn fallback(
    graph: &Graph,
    value: Value,
    executed: Option<Precision>,
    options: &Options,
) -> Option<String> {
    let node = &graph[value];
    let requested = options.precision.filter(|&requested| Some(requested) != executed)?;
    let is_dequantized = |operand: &Value| {
        let first_inputs = std::iter::successors(Some(*operand), |&at| graph[at].inputs.first().copied());
        let on_the_way = |at: &Value| matches!(graph[*at].op, Op::View { .. } | Op::Map(_) | Op::Const(_));
        first_inputs.take(6).take_while(on_the_way).any(|at| graph[at].dtype.size() == 1)
    };
    Some(match (&node.op, executed) {
        (_, None) => format!("the model computes it in {}", node.dtype),
        (_, Some(executed @ (Precision::Int8 | Precision::Fp8))) => {
            return (requested > executed).then(|| format!("the model computes it in {}", executed.name()));
        }
        (_, Some(executed)) if options.pin(node).is_some() => format!("it is pinned to {}", executed.name()),
        (Op::Reduce(_), _) => {
            "a depthwise convolution is bound by memory and does not use tensor cores".into()
        }
        (Op::Attention { .. }, _) => "attention runs on 16-bit tensor cores".into(),
        _ if node.inputs.iter().all(is_dequantized) => format!(
            "its Q/DQ is emulated: {} kernels need that type on both inputs, zero points of 0, and scales \
             that are the same along the summed axes",
            requested.name()
        ),
        _ => "no Q/DQ on its inputs".into(),
    })
}

/// The type in which each node is stored, if it is.
///
/// Only activations are narrowed. Masks, statistics, shape arithmetic and whatever may leave the range
/// of a 16-bit float stay `F32`.
pub fn storage_types(graph: &Graph, options: &Options) -> Vec<DType> {
    let mut is_activation = feeds_a_gemm(graph);
    let mut may_be_huge = vec![false; graph.nodes.len()];
    let mut types = Vec::with_capacity(graph.nodes.len());
    for (value, node) in graph.values().zip(&graph.nodes) {
        let any_input = |flags: &[bool]| node.inputs.iter().any(|input| flags[input.0]);
        is_activation[value.0] |= match node.op {
            Op::MatMul | Op::Conv { .. } | Op::Attention { .. } => true,
            Op::Reduce(ReduceOp::Sum | ReduceOp::Product) => {
                graph[node.inputs[0]].elements() / node.elements() <= LONGEST_WINDOW
                    && any_input(&is_activation)
            }
            _ => any_input(&is_activation),
        };
        may_be_huge[value.0] = match &node.op {
            Op::Const(constant) if node.dtype.is_float() && node.elements() <= 16 => {
                constant.tensor.scalars().any(|number| number.to_f64().abs() > LARGE)
            }
            Op::Map(ScalarOp::Exp | ScalarOp::Pow | ScalarOp::Sinh | ScalarOp::Cosh) => true,
            Op::Map(ScalarOp::Mul) if node.inputs[0] == node.inputs[1] => true,
            Op::Map(ScalarOp::Div | ScalarOp::Sqrt | ScalarOp::Log | ScalarOp::Sigmoid | ScalarOp::Tanh)
            | Op::MatMul
            | Op::Conv { .. }
            | Op::Attention { .. } => false,
            _ => node.dtype.is_float() && node.dtype.size() > 1 && any_input(&may_be_huge),
        };
        types.push(match node.dtype {
            DType::F32 | DType::F16 | DType::Bf16
                if is_activation[value.0] && !may_be_huge[value.0] && !node.is_constant =>
            {
                options.float_precision(node, node.dtype).operand_type()
            }
            dtype if dtype.size() == 1 => dtype,
            dtype => register_type(dtype),
        });
    }
    types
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

/// Whether a quotient is cut to a whole number or tested for equality. There an ulp matters: 41 times the
/// reciprocal of 41 is just under one.
pub fn needs_exact_division(graph: &Graph) -> bool {
    use ScalarOp::*;
    let mut is_quotient = vec![false; graph.nodes.len()];
    for (value, node) in graph.values().zip(&graph.nodes).filter(|(_, node)| !node.is_constant) {
        let reads_one = node.inputs.iter().any(|input| is_quotient[input.0]);
        is_quotient[value.0] = match node.op {
            Op::Map(Floor | Ceil | Rem | Equal) if reads_one => return true,
            Op::Map(Cast) if reads_one && node.dtype.is_integer() => return true,
            Op::Map(Quantize) => false,
            Op::Map(Div) => node.dtype.is_float(),
            Op::Map(_) | Op::View { .. } | Op::Concat(_) | Op::Gather { .. } => {
                reads_one && node.dtype.is_float()
            }
            _ => false,
        };
    }
    false
}
