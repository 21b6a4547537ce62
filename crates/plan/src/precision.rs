//! What enters the tensor cores. Everything else in a kernel is computed in FP32.

use crate::positions::{Positions, Source};
use crate::{Options, Precision};
use truexec_ir::{Graph, Node, Op, ReduceOp, ScalarOp, Value};
use truexec_tensor::DType;

/// The precisions that the options give the nodes of one graph.
pub struct Precisions<'a> {
    pub graph: &'a Graph,
    pub options: &'a Options,
    pub positions: Positions,
}

impl<'a> Precisions<'a> {
    pub fn new(graph: &'a Graph, options: &'a Options) -> Self {
        Self { graph, options, positions: Positions::find(graph) }
    }

    /// The operands' type in the MMA of a matmul, convolution or attention, or `None` if no GEMM takes its type.
    pub fn gemm(&self, value: Value) -> Option<Precision> {
        let node = &self.graph[value];
        match self.graph[node.inputs[1]].dtype {
            DType::I8 => Some(Precision::Int8),
            DType::F8E4M3 => Some(Precision::Fp8),
            // What runs once, on the CPU, gains nothing from being narrow.
            DType::F32 | DType::F16 | DType::Bf16 if node.is_constant || self.is_kept_exact(value) => {
                Some(Precision::Fp32)
            }
            dtype @ (DType::F32 | DType::F16 | DType::Bf16) => {
                Some(self.options.float_precision(node, self.narrow_operands(node).unwrap_or(dtype)))
            }
            _ => None,
        }
    }

    /// Why a kernel that does the arithmetic of `value` in `executed` is not what was requested. Without a request,
    /// only a pin can make it wider than the file says.
    pub fn fallback(&self, value: Value, executed: Option<Precision>) -> Option<String> {
        let (graph, options, node) = (self.graph, self.options, &self.graph[value]);
        let pinned = |precision: Precision| format!("it is pinned to {}", precision.name());
        if options.precision.is_none() {
            return options.pin(node).filter(|pin| pin.operand_type().size() > node.dtype.size()).map(pinned);
        }
        let requested = options.precision.filter(|&requested| Some(requested) != executed)?;
        let is_dequantized = |operand: &Value| {
            let first_inputs = std::iter::successors(Some(*operand), |&at| graph[at].inputs.first().copied());
            let on_the_way =
                |at: &Value| matches!(graph[*at].op, Op::View { .. } | Op::Map(_) | Op::Const(_));
            first_inputs.take(6).take_while(on_the_way).any(|at| graph[at].dtype.size() == 1)
        };
        Some(match (&node.op, executed) {
            (_, None) => format!("the model computes it in {}", node.dtype),
            (_, Some(executed @ (Precision::Int8 | Precision::Fp8))) => {
                return (requested > executed)
                    .then(|| format!("the model computes it in {}", executed.name()));
            }
            (_, Some(executed)) if options.pin(node).is_some() => pinned(executed),
            _ if self.is_kept_exact(value) => {
                format!("it works on positions or coordinates, which {} would round", requested.name())
            }
            (Op::Reduce(_), _) => "it is too narrow for tensor cores, and is bound by memory".into(),
            _ if graph.is_depthwise(value) => {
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

    /// Whether a quotient is cut to a whole number, tested for equality, or is a position that is compared. There
    /// an ulp matters: 41 times the reciprocal of 41 is just under one.
    pub fn needs_exact_division(&self) -> bool {
        use ScalarOp::*;
        let graph = self.graph;
        let mut is_quotient = vec![false; graph.nodes.len()];
        for (value, node) in graph.values().zip(&graph.nodes).filter(|(_, node)| !node.is_constant) {
            let mut quotients = node.inputs.iter().filter(|input| is_quotient[input.0]).peekable();
            let reads_one = quotients.peek().is_some();
            let is_of_integers = quotients.any(|&input| self.positions.source(input) == Source::Integers);
            is_quotient[value.0] = match node.op {
                Op::Map(Floor | Ceil | Rem | Equal) if reads_one => return true,
                Op::Map(Round | Less | LessEqual) if is_of_integers => return true,
                Op::Map(Cast) if reads_one && node.dtype.is_integer() => return true,
                Op::Map(Quantize) => false,
                Op::Map(Div) => node.dtype.is_float(),
                Op::Map(_)
                | Op::View { .. }
                | Op::Concat(_)
                | Op::Gather { .. }
                | Op::Reduce(ReduceOp::Min | ReduceOp::Max) => reads_one && node.dtype.is_float(),
                _ => false,
            };
        }
        false
    }

    /// The type that a layer's input and weights were both widened from. Its products are exact, and summed in FP32.
    fn narrow_operands(&self, node: &Node) -> Option<DType> {
        let &[x, weights] = &node.inputs[..] else { return None };
        let of_weights = widened_from(self.graph, weights).filter(|_| self.graph[weights].is_constant);
        widened_from(self.graph, x).filter(|&narrow| Some(narrow) == of_weights)
    }

    /// A pin is the last word, here too.
    fn is_kept_exact(&self, value: Value) -> bool {
        self.positions.is_exact_gemm(self.graph, value) && self.options.pin(&self.graph[value]).is_none()
    }
}

/// The 16-bit floats that `operand` is a cast of, or a view of such a cast. An FP32 mask in a 16-bit model makes
/// PyTorch's exporter promote all that follows it, though the model itself ran in 16 bits.
pub fn before_widening(graph: &Graph, operand: Value) -> Option<Value> {
    let is_view = matches!(graph[operand].op, Op::View { fill: None, .. });
    let narrow = uncast(graph, if is_view { graph[operand].inputs[0] } else { operand });
    (graph[narrow].dtype.size() == 2 && graph[operand].dtype == DType::F32).then_some(narrow)
}

/// Their type.
pub fn widened_from(graph: &Graph, operand: Value) -> Option<DType> {
    before_widening(graph, operand).map(|narrow| graph[narrow].dtype)
}

/// What `value` is a cast of, from one float of at least 16 bits to another. Any other cast changes the numbers.
pub fn uncast(graph: &Graph, value: Value) -> Value {
    let is_wide_float = |value: Value| graph[value].dtype.is_float() && graph[value].dtype.size() > 1;
    match (&graph[value].op, &graph[value].inputs[..]) {
        (Op::Map(ScalarOp::Cast), &[source]) if is_wide_float(value) && is_wide_float(source) => source,
        _ => value,
    }
}
