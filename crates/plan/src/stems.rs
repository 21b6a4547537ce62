//! Which convolutions run as a [`Stem`](crate::Stem), and where they read their input.

use crate::layout::ROW_ALIGNMENT;
use crate::precision::Precisions;
use crate::sites::Site;
use crate::{COLUMN_GROUP, Domain, Precision};
use truexec_ir::{Graph, Op, Value};

/// All weights stay in shared memory.
const MAX_WEIGHT_BYTES: usize = 40 << 10;
/// A thread holds the input pixels of its outputs in registers.
const MAX_PIXELS_PER_OUTPUT: usize = 16;

/// Any other convolution of few channels is unfolded. That costs little where windows hardly overlap, as a ViT's.
pub fn is_stem(precisions: &Precisions, value: Value) -> bool {
    let (graph, node) = (precisions.graph, &precisions.graph[value]);
    let Op::Conv { groups: 1, window } = &node.op else { return false };
    // A GPU's kernel needs tensor cores.
    let has_kernel =
        |&precision: &Precision| precision != Precision::Fp32 || precisions.options.architecture.is_none();
    let Some(precision) = precisions.gemm(value).filter(has_kernel).filter(|_| !node.is_constant) else {
        return false;
    };
    let filter = &graph[node.inputs[1]];
    let (channels, taps) = (filter.shape[1], filter.shape[2..].iter().product::<usize>());
    // Where a GPU has no FP8 `mma.sync`, the kernel widens FP8 to FP16.
    let size = if precision == Precision::Fp8 { 2 } else { precision.operand_type().size() };
    let pixel_bytes = (channels * size).next_power_of_two().max(4);
    channels * size < ROW_ALIGNMENT
        && taps > 1
        && window.len() <= 3
        && window.iter().all(|axis| axis.dilation == 1)
        && window.iter().fold(1usize, |all, axis| all.saturating_mul(axis.stride)) <= MAX_PIXELS_PER_OUTPUT
        && filter.is_constant
        && filter.shape[0].next_multiple_of(COLUMN_GROUP) * taps * pixel_bytes <= MAX_WEIGHT_BYTES
}

/// The input of `stem`, and where its kernel evaluates that.
pub fn pixel_site(graph: &Graph, stem: Value) -> (Value, Site) {
    let input = graph[stem].inputs[0];
    let shape = &graph[input].shape;
    let [image, pixel, channel] =
        Domain { batches: shape[0], rows: shape[2..].iter().product(), columns: shape[1] }.variables();
    (input, Site::new(stem, [vec![image, channel], pixel.unflatten(&shape[2..])].concat()))
}
