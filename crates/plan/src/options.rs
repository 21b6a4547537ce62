//! What a plan is asked to be.

use truexec_ir::Node;
use truexec_tensor::{DType, Precision};

/// The choices that shape a plan.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// `None` keeps the graph's own types. With `Int8` or `Fp8`, what is not quantized runs in `Fp16`.
    pub precision: Option<Precision>,
    /// Nodes of the model, by exact name, that must run in another float precision than the rest.
    pub pins: std::collections::HashMap<String, Precision>,
    /// The compute capability of the GPU that the plan should suit. Any device runs any plan, if not as fast.
    pub architecture: Option<u32>,
    /// The inputs that stay on the device from one run to the next, with the type that each is stored in. An output
    /// of the same name is its next value.
    pub states: std::collections::HashMap<String, DType>,
    /// Whether the graph is a step of a decoder or its prompt. Few rows then take GEMVs, and no rewrite changes the
    /// weights in a way that depends on the rows, so that all of a decoder's plans share one copy of them.
    pub is_decoder: bool,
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
