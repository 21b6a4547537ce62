//! The sizes beyond which a model is refused, on every device alike.

use crate::{Domain, Kernel, Work};
use anyhow::{Result, bail, ensure};
use truexec_ir::{Graph, Op};

/// Kernels count rows, columns, pixels and CTAs in 32 bits, and round them up to whole tiles.
const MAX_EXTENT: usize = (1 << 31) - (1 << 16);
/// No tactic gives a CTA fewer rows and columns of a GEMM, or fewer points of an elementwise kernel.
const MIN_TILE: usize = 16;
const MIN_CTA_POINTS: usize = 128;

/// Each part is written to each of its places, and a few nodes that double a tensor make any number of those.
pub fn check_concatenations(graph: &Graph) -> Result<()> {
    const MAX_PARTS: usize = 1 << 17;
    let mut parts = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let count =
            if let Op::Concat(_) = node.op { node.inputs.iter().map(|part| parts[part.0]).sum() } else { 1 };
        ensure!(
            count <= MAX_PARTS,
            "node `{}` joins {count} parts, and the limit is {MAX_PARTS}; repeat a tensor with Tile",
            node.origins.join(", ")
        );
        parts.push(count);
    }
    Ok(())
}

pub fn check_extents(kernel: &Kernel) -> Result<()> {
    let problem = kernel.work.problem();
    let Domain { batches, rows, columns } = problem.domain();
    let mut extents = match &kernel.work {
        Work::Fused(_) if columns == 1 => vec![("CTAs", rows.div_ceil(MIN_CTA_POINTS))],
        _ if problem.precision().is_none() => vec![("rows", batches * rows)],
        _ => {
            let tiles = batches * rows.div_ceil(MIN_TILE) * columns.div_ceil(MIN_TILE);
            vec![("rows", rows), ("columns", columns), ("tiles", tiles)]
        }
    };
    match &kernel.work {
        Work::Gemm(gemm) => {
            extents.extend([
                ("bytes along K", gemm.k() * gemm.precision.operand_type().size()),
                ("input pixels", gemm.pixels()),
            ]);
            let axes = gemm.window.iter().flat_map(|window| window.axes.iter().zip(window.input));
            extents.extend(axes.flat_map(|(axis, size)| {
                let padded = size.saturating_add(axis.padding[0]).saturating_add(axis.padding[1]);
                [
                    ("padded pixels along an axis", padded),
                    ("pixels in a step", axis.stride.max(axis.dilation)),
                ]
            }));
        }
        Work::Depthwise(work) => {
            extents.push(("input pixels", work.images * work.window.input.iter().product::<usize>()));
        }
        Work::Stem(stem) => extents.push(("input pixels", stem.images * stem.pixel_domain().rows)),
        Work::Attention(attention) => extents.push(("keys", attention.kv_len)),
        Work::Sort(_) => extents.push(("keys in a row", columns)),
        Work::Scatter(scatter) => extents.push(("updates", scatter.count)),
        _ => {}
    }
    let Some((what, count)) = extents.into_iter().find(|&(_, count)| count > MAX_EXTENT) else {
        return Ok(());
    };
    // Only a kernel that copies or converts a tensor does the work of no node.
    let owner = match kernel.origins.join(", ") {
        nodes if nodes.is_empty() => "that copies an input".into(),
        nodes => format!("of `{nodes}`"),
    };
    bail!(
        "the {} kernel {owner} has {count} {what}, and the limit is {MAX_EXTENT}; use a smaller batch or smaller shapes",
        problem.kind()
    )
}
