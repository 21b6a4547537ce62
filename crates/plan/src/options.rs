//! What a plan is asked to be.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use truexec_ir::Node;
use truexec_tensor::{DType, Precision};

/// The choices that shape a plan.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// `None` keeps the graph's own types. With `Int8` or `Fp8`, what is not quantized runs in `Fp16`.
    pub precision: Option<Precision>,
    /// Nodes of the model, by exact name, that must run in another float precision than the rest.
    pub pins: HashMap<String, Precision>,
    /// The compute capability of the GPU that the plan should suit. Any device runs any plan, if not as fast.
    pub architecture: Option<u32>,
    /// Whether inputs and outputs with live axes are dense at their live sizes, from the start of their buffers.
    pub has_dense_ports: bool,
    /// Asks for a batch of sequences to be run as one axis of tokens.
    pub packing: Option<Packing>,
    /// The inputs that stay on the device from one run to the next, with the type that each is stored in. An output
    /// of the same name is its next value.
    pub states: HashMap<String, DType>,
    /// Whether the graph is a step of a decoder or its prompt. Few rows then take GEMVs, and no rewrite changes the
    /// weights in a way that depends on the rows, so that all of a decoder's plans share one copy of them.
    pub is_decoder: bool,
}

/// Which tokens are packed.
#[derive(Clone, Debug)]
pub struct Packing {
    /// An input whose first two axes are the batch and the sequence.
    pub input: usize,
    /// The most tokens that a request has, masked ones included.
    pub tokens: usize,
    /// With it, `input` is a mask, and the padding that it marks is left out too.
    pub padding: Option<IgnoredPadding>,
}

/// What has been proved of a model: no output depends on a token after the last that the mask leaves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IgnoredPadding {
    /// Whether the same holds for the tokens before the first.
    pub on_the_left: bool,
    /// The nodes whose results may hold anything at those tokens, as the inputs may, even if they follow from the mask.
    pub nodes: BTreeSet<Arc<str>>,
    /// For each output, whether it starts with the batch and the sequence. It is then zero where the mask is.
    pub has_tokens: Vec<bool>,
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
