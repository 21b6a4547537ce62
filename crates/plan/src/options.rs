//! What a plan is asked to be.

use truexec_ir::Node;
use truexec_tensor::DType;

/// The type that enters the multipliers of a matmul, a convolution or attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs, reason = "the names are the documentation")]
pub enum Precision {
    Fp32,
    Tf32,
    Fp16,
    Bf16,
    Int8,
    /// E4M3.
    Fp8,
}

impl Precision {
    /// The type in which operands are stored.
    pub fn operand_type(self) -> DType {
        match self {
            Self::Fp32 | Self::Tf32 => DType::F32,
            Self::Fp16 => DType::F16,
            Self::Bf16 => DType::Bf16,
            Self::Int8 => DType::I8,
            Self::Fp8 => DType::F8E4M3,
        }
    }

    /// The name that the command line uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fp32 => "fp32",
            Self::Tf32 => "tf32",
            Self::Fp16 => "fp16",
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
            Self::Fp8 => "fp8",
        }
    }
}

/// The choices that shape a plan.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// `None` keeps the graph's own types. With `Int8` or `Fp8`, what is not quantized runs in `Fp16`.
    pub precision: Option<Precision>,
    /// Nodes of the model, by exact name, that must run in another float precision than the rest.
    pub pins: std::collections::HashMap<String, Precision>,
}

impl Options {
    /// The precision that `node` is pinned to. If its origins disagree, the widest.
    pub(crate) fn pin(&self, node: &Node) -> Option<Precision> {
        node.origins.iter().filter_map(|origin| self.pins.get(&**origin).copied()).min()
    }

    /// The precision of `node` as long as it works on floats of `dtype`.
    pub(crate) fn float_precision(&self, node: &Node, dtype: DType) -> Precision {
        match (self.pin(node).or(self.precision), dtype) {
            (Some(Precision::Int8 | Precision::Fp8), _) | (None, DType::F16) => Precision::Fp16,
            (Some(precision), _) => precision,
            (None, DType::Bf16) => Precision::Bf16,
            (None, _) => Precision::Fp32,
        }
    }

    /// Whether the request already accepts the error of 16-bit floats.
    pub(crate) fn is_narrow(&self) -> bool {
        self.precision.is_some_and(|precision| precision.operand_type() != DType::F32)
    }
}
