//! How the copy engine sees a product's operands, and which products it can serve.

use super::GroupTile;
use crate::product::{element_bytes, groups_are_aligned, is_deep};
use crate::{Generator, MapWindow, TensorMap};
use truexec_plan::{COLUMN_GROUP, Matrix, Precision, Product, Window};

/// The bytes of what a map's innermost axis counts.
pub fn depth_unit(product: &Product) -> usize {
    if product.precision == Precision::Tf32 { 4 } else { 1 }
}

/// The bytes of a row in one stage, or `None` if the copy engine cannot fetch this product.
pub fn step(generator: &Generator, product: &Product) -> Option<usize> {
    let Product { b, window, domain: [batches, ..], .. } = product;
    let bytes = element_bytes(product);
    let depth = product.channels * bytes;
    let batches_are_aligned = *batches == 1
        || groups_are_aligned(product)
            && b.batch_stride.is_multiple_of(COLUMN_GROUP * product.taps() * b.row_stride);
    let is_reachable =
        |[lower, upper, stride]: MapWindow| lower >= -128 && (-128..128).contains(&upper) && stride <= 8;
    let window_fits = window.as_ref().is_none_or(|window| {
        let spans = [1, 2].map(|axis| (window.taps[axis] - 1) * window.axes[axis].dilation);
        !is_deep(window)
            && spans.iter().all(|&span| span < 256)
            && windows(window).into_iter().all(is_reachable)
    });
    // A step that runs past a pixel's channels must read zeros there, and multiply them by finite weights.
    let may_overrun = window.is_none() || *batches == 1 && generator.buffers[b.buffer.0].is_constant();
    let steps = [128, 64, 32].into_iter().filter(|step| may_overrun || depth.is_multiple_of(*step));
    // Each step also costs a round of barriers.
    let step = steps.min_by_key(|step| depth.div_ceil(*step) * (step + 32));
    step.filter(|_| batches_are_aligned && window_fits)
}

fn windows(window: &Window) -> [MapWindow; 2] {
    [2, 1].map(|axis| {
        let (stride, lower) = (window.axes[axis].stride as i64, -(window.axes[axis].padding[0] as i64));
        let last_corner = lower + (window.output[axis] as i64 - 1) * stride;
        let upper = last_corner - (window.input[axis] as i64 - 1);
        [lower, upper, stride].map(|value| value.clamp(i32::MIN.into(), i32::MAX.into()) as i32)
    })
}

fn map(product: &Product, matrix: Matrix, axes: Vec<[usize; 3]>) -> TensorMap {
    let offset = matrix.offset * element_bytes(product);
    TensorMap { buffer: matrix.buffer, offset, is_tf32: depth_unit(product) > 1, axes, windows: None }
}

pub fn activations(product: &Product, tile: GroupTile) -> TensorMap {
    let (a, [batches, rows, _], bytes, unit) =
        (product.a, product.domain, element_bytes(product), depth_unit(product));
    let (pixel, depth) =
        (a.row_stride * bytes, |channels: usize| [channels * bytes / unit, unit, tile.step / unit]);
    let Some(window) = &product.window else {
        let batch = [batches, (a.batch_stride * bytes).max(16), 1];
        return map(product, a, vec![depth(product.channels), [rows, pixel, tile.rows()], batch]);
    };
    let [_, height, width] = window.input;
    let axes = vec![
        depth((batches - 1) * a.batch_stride + product.channels),
        [width, pixel, tile.rows()],
        [height, width * pixel, 1],
        [product.pixels() / height / width, height * width * pixel, 1],
    ];
    TensorMap { windows: Some(windows(window)), ..map(product, a, axes) }
}

/// The groups of columns from one batch's weights to the next.
pub fn groups_in_batch(product: &Product) -> usize {
    product.b.batch_stride / (COLUMN_GROUP * product.taps() * product.b.row_stride)
}

/// The distance between a thread's columns. Odd rows take no vector stores, so there neighbouring
/// threads get neighbouring columns, and their stores merge.
pub fn spacing(product: &Product) -> usize {
    if product.domain[2] % 2 == 1 { 4 } else { 1 }
}

/// The three middle axes reorder each group of columns so that a thread's sums are a run; see `runs.cu`.
pub fn weights(product: &Product, tile: GroupTile) -> TensorMap {
    let (b, [batches, _, columns], bytes, unit) =
        (product.b, product.domain, element_bytes(product), depth_unit(product));
    let depth = ((product.taps() - 1) * b.row_stride + product.channels) * bytes;
    let column = product.taps() * b.row_stride * bytes;
    let groups = (batches - 1) * groups_in_batch(product) + columns.div_ceil(COLUMN_GROUP);
    let [in_pair, in_quad, in_run] = if spacing(product) > 1 { [4, 1, 8] } else { [1, 8, 2] };
    let axes = vec![
        [depth / unit, unit, tile.step / unit],
        [2, in_pair * column, 2],
        [4, in_quad * column, 4],
        [4, in_run * column, 4],
        [groups, COLUMN_GROUP * column, tile.columns / tile.sharers / COLUMN_GROUP],
    ];
    map(product, b, axes)
}
