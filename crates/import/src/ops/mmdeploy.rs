//! The plugins that OpenMMLab's MMDeploy exports for TensorRT. Most are standard operators under other names.

use super::tensorrt_nms::mmdeploy_nms;
use super::{Operator, many, one, wide};
use crate::call::{Call, missing, size, sizes};
use crate::delegate::Delegate;
use crate::expr::Expr;
use anyhow::{Context, Result, ensure};
use itertools::izip;
use truexec_ir::ReduceOp;
use truexec_tensor::{DType, Dims};

pub const OPERATORS: &[Operator] = &[
    wide("MultiscaleDeformableAttnPlugin_TRT", |op| {
        op.ignore(&["plugin_version", "plugin_namespace"]);
        deformable_attention(op)
    })
    .note("TensorRT's name for the same attention; the levels' shapes are constants in both"),
    one("mmdeploy.GatherTopk", gather_top_k),
    one("mmdeploy.MMCVDeformConv2d", deformable_conv),
    one("mmdeploy.MMCVModulatedDeformConv2d", modulated_deformable_conv),
    wide("mmdeploy.MMCVMultiScaleDeformableAttention", |op| {
        let heads = deformable_attention(op)?;
        let [batch, queries, count, width] = heads.dims()?;
        heads.reshape(&[batch, queries, count * width])
    }),
    one("mmdeploy.MMCVRoiAlign", roi_align).note("with `mode` avg"),
    one("mmdeploy.ScatterND", |op| op.delegate("ScatterND").apply(op.inputs::<3>()?)),
    many("mmdeploy.TRTBatchedNMS", mmdeploy_nms),
    one("mmdeploy.TRTInstanceNormalization", |op| {
        op.delegate("InstanceNormalization").passing("epsilon", "epsilon").apply(op.inputs::<3>()?)
    }),
    one("mmdeploy.grid_sampler", grid_sampler),
];

/// The one of `names` that the attribute `name` gives the position of.
fn numbered(op: Call, name: &'static str, names: [&'static str; 3]) -> Result<&'static str> {
    let number = op.int(name).unwrap_or(0);
    let found = usize::try_from(number).ok().and_then(|number| names.get(number));
    found
        .copied()
        .with_context(|| format!("{name} {number} is not supported; 0 to 2 are {}", names.join(", ")))
}

fn grid_sampler(op: Call) -> Result<Expr> {
    op.delegate("GridSample")
        .with("mode", numbered(op, "interpolation_mode", ["linear", "nearest", "cubic"])?)
        .with("padding_mode", numbered(op, "padding_mode", ["zeros", "border", "reflection"])?)
        .passing("align_corners", "align_corners")
        .apply(op.inputs::<2>()?)
}

/// The indices have the leading axes of the data, and choose on the last of those.
fn gather_top_k(op: Call) -> Result<Expr> {
    let [data, indices] = op.inputs()?;
    let batch_rank = indices.sizes_of_at_least(1)?.len() - 1;
    op.delegate("GatherND")
        .with("batch_dims", batch_rank as i64)
        .apply([data, indices.unsqueeze(batch_rank + 1)?])
}

fn standard_deformable_conv(op: Call) -> Delegate {
    op.delegate("DeformConv")
        .with("pads", op.ints("padding").unwrap_or_default().repeat(2))
        .passing("stride", "strides")
        .passing("dilation", "dilations")
        .passing("groups", "group")
        .passing("deform_groups", "offset_group")
}

fn deformable_conv(op: Call) -> Result<Expr> {
    // MMCV has no bias here, and `im2col_step` only bounds its scratch memory.
    op.ignore(&["im2col_step"]);
    ensure!(!op.flag("bias", false), "the attribute `bias` is not supported");
    let [x, offsets, weights] = op.inputs()?;
    standard_deformable_conv(op).apply([x, weights, offsets])
}

fn modulated_deformable_conv(op: Call) -> Result<Expr> {
    let [x, offsets, mask, weights] = op.inputs()?.map(Some);
    standard_deformable_conv(op).apply([x, weights, offsets, op.optional(4)?, mask])
}

/// Each region starts with the number of its image.
fn roi_align(op: Call) -> Result<Expr> {
    // ONNX takes the maximum before it interpolates, and MMCV afterwards.
    op.choice("mode", &["avg"])?;
    let [image, regions] = op.inputs()?;
    let rule = if op.int("aligned").with_context(|| missing("aligned"))? == 0 {
        "output_half_pixel"
    } else {
        "half_pixel"
    };
    let node = op.delegate("RoiAlign").with("coordinate_transformation_mode", rule);
    ["output_height", "output_width", "sampling_ratio", "spatial_scale"]
        .into_iter()
        .fold(node, |node, name| node.passing(name, name))
        .apply([image, regions.slice(1, 1, 4)?, regions.at(1, 0)?.cast(DType::I64)])
}

/// Deformable DETR's attention: a weighted sum of samples from each level, as `[batch, queries, heads, width]`.
fn deformable_attention(op: Call) -> Result<Expr> {
    op.ignore(&["im2col_step"]);
    let [values, shapes, starts, places, weights] = op.inputs()?;
    let ([batch, _, heads, width], [_, queries, _, levels, points]) = (values.dims()?, weights.dims()?);
    let (shapes, starts) = (sizes(&shapes.ints()?)?, sizes(&starts.ints()?)?);
    ensure!(
        places.shape() == [batch, queries, heads, levels, points, 2]
            && (shapes.len(), starts.len()) == (2 * levels, levels),
        "its levels and sampling locations do not fit the weights {}",
        Dims(&weights.shape())
    );
    let mut total = op.full(values.dtype(), &[batch, heads, width, queries], 0)?;
    for (level, (shape, start)) in izip!(shapes.chunks(2), starts).enumerate() {
        let pixels = values.slice(1, start, size((shape[0] * shape[1]) as i64)?)?.move_axis(1, 3)?;
        let image = pixels.reshape(&[batch * heads, width, shape[0], shape[1]])?;
        let grid = places.at(3, level)?.move_axis(2, 1)?.reshape(&[batch * heads, queries, points, 2])?;
        let samples = op.delegate("GridSample").apply([image, grid * 2.0 - 1.0])?;
        let weighted = samples.reshape(&[batch, heads, width, queries, points])?
            * weights.at(3, level)?.move_axis(2, 1)?.unsqueeze(2)?;
        total = total + weighted.reduce_away(ReduceOp::Sum, &[4])?;
    }
    total.move_axis(3, 1)
}
