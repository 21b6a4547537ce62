//! What an engine executes, as plain data: its device, its kernels and the precision of each.
//!
//! The engine fills these in; a saved report carries them, so that two plans can be compared on a
//! machine that has neither the model nor a GPU. Every field has a default, so older reports load.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{DeviceSummary, Precision};

/// What sort of work a kernel does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum KernelKind {
    /// A GEMM with its epilogue.
    MatMul,
    /// A convolution with its epilogue.
    Conv,
    /// Fused attention.
    Attention,
    /// Fused element-wise work, data movement and reductions.
    #[default]
    Fused,
    /// Nothing but a change of type or layout.
    Convert,
    /// Anything else: scans, sorts, scatters, and operators that run on the host.
    #[serde(other)]
    Other,
}

impl KernelKind {
    /// The name used in JSON and tables.
    pub fn name(self) -> &'static str {
        match self {
            Self::MatMul => "matmul",
            Self::Conv => "conv",
            Self::Attention => "attention",
            Self::Fused => "fused",
            Self::Convert => "convert",
            Self::Other => "other",
        }
    }

    /// Whether the kernel is made of GEMMs, which is the work that a precision applies to.
    pub fn is_heavy(self) -> bool {
        matches!(self, Self::MatMul | Self::Conv | Self::Attention)
    }
}

/// One kernel of a plan.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct KernelSummary {
    /// A name that is unique within the plan.
    pub name: String,
    /// The sort of work.
    pub kind: KernelKind,
    /// The ONNX nodes whose work it does.
    pub nodes: Vec<String>,
    /// The precision executed.
    pub precision: Precision,
    /// Why it runs wider than requested, if it does: `no Q/DQ on its inputs`.
    pub wider_because: Option<String>,
    /// Operations per inference; a multiply-add counts as two.
    pub flops: u64,
    /// Bytes read and written per inference, weights included.
    pub bytes: u64,
    /// The implementation chosen, such as a tile shape.
    pub tactic: String,
    /// The segment that holds it. Segments after the first have data-dependent shapes.
    pub segment: usize,
}

impl KernelSummary {
    /// A kernel whose other fields are yet to be set.
    pub fn new(name: impl Into<String>, kind: KernelKind, precision: Precision) -> Self {
        Self { name: name.into(), kind, precision, ..Self::default() }
    }

    /// Whether it stands for nodes that the host interprets, since their shapes depend on the data.
    #[doc(hidden)]
    pub fn is_host_segment(&self) -> bool {
        self.tactic == "host"
    }

    /// Whether it does any of the work that a precision applies to.
    #[doc(hidden)]
    pub fn has_gemms(&self) -> bool {
        self.kind.is_heavy() || self.is_host_segment() && self.flops > 0
    }

    /// How a sentence refers to it: by its ONNX nodes, which the user knows, if it has any.
    #[doc(hidden)]
    pub fn label(&self) -> String {
        match self.nodes.as_slice() {
            [] => self.name.clone(),
            [only] => only.clone(),
            [first, rest @ ..] => format!("{first} (+{})", rest.len()),
        }
    }
}

/// An input or output of a plan.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TensorSummary {
    /// The name in the ONNX graph.
    pub name: String,
    /// The element type.
    pub dtype: String,
    /// The sizes that the plan was compiled for.
    pub shape: Vec<usize>,
}

impl TensorSummary {
    /// Describes one input or output.
    pub fn new(name: impl Into<String>, dtype: impl ToString, shape: impl Into<Vec<usize>>) -> Self {
        Self { name: name.into(), dtype: dtype.to_string(), shape: shape.into() }
    }
}

/// The masked tokens that cost nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SkippedPadding {
    /// Those after a sample's last token. The model reads one before its first, as a classifier does.
    Right,
    /// Those before its first token too.
    BothSides,
}

/// Everything that an engine executes for one set of input shapes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PlanSummary {
    /// Where it runs.
    pub device: DeviceSummary,
    /// The precision asked for; `None` is the file's own types.
    pub requested: Option<Precision>,
    /// The inputs, in the model's order.
    pub inputs: Vec<TensorSummary>,
    /// The shapes that they are computed at, if a bucket of the range may be longer than they are.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub padded_inputs: Vec<TensorSummary>,
    /// Which padding is skipped, if any is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skipped_padding: Option<SkippedPadding>,
    /// The outputs whose shapes are known before a run.
    pub outputs: Vec<TensorSummary>,
    /// Samples in one inference. Zero in a plan from trtexec's files, whose batch is the report's.
    pub batch: usize,
    /// The kernels, in launch order.
    pub kernels: Vec<KernelSummary>,
    /// ONNX nodes that no kernel runs, because they became constants or views.
    pub folded_nodes: Vec<String>,
    /// Bytes of weights, at their executed width.
    pub weight_bytes: u64,
    /// Bytes of working memory that one execution context needs.
    pub arena_bytes: u64,
    /// What a reader should know, such as that stale parts of an engine file were rebuilt.
    pub notes: Vec<String>,
    /// The 8-bit scales were invented and not calibrated: the timings hold, the outputs do not.
    pub synthetic_scales: bool,
}

impl PlanSummary {
    /// Whether an engine wrote it. One pieced together from trtexec's files has no batch, FLOPs or bytes.
    #[doc(hidden)]
    pub fn is_complete(&self) -> bool {
        self.batch > 0 || self.flops() > 0
    }

    /// Operations per inference.
    pub fn flops(&self) -> u64 {
        self.kernels.iter().fold(0, |total, kernel| total.saturating_add(kernel.flops))
    }

    /// The kernels that a requested precision applies to: the GEMMs, or all the kernels of a
    /// plan that has none. Element-wise arithmetic is FP32 in every mode, so it says nothing.
    pub fn arithmetic_kernels(&self) -> impl Iterator<Item = &KernelSummary> {
        let has_gemms = self.kernels.iter().any(KernelSummary::has_gemms);
        self.kernels.iter().filter(move |kernel| kernel.has_gemms() || !has_gemms)
    }

    /// The share of the [arithmetic kernels'](Self::arithmetic_kernels) FLOPs in each executed precision.
    pub fn flops_share(&self) -> BTreeMap<Precision, f64> {
        shares(self.arithmetic_kernels().map(|kernel| (kernel.precision, kernel.flops as f64)))
    }
}

/// Sums the amounts of each precision and divides by the total. Precisions with no amount are left out.
pub fn shares(amounts: impl Iterator<Item = (Precision, f64)>) -> BTreeMap<Precision, f64> {
    let mut sums = BTreeMap::new();
    for (precision, amount) in amounts.filter(|&(_, amount)| amount > 0.0) {
        *sums.entry(precision).or_insert(0.0) += amount;
    }
    let total: f64 = sums.values().sum();
    sums.values_mut().for_each(|sum| *sum /= total);
    sums
}
