//! The tensor maps through which TMA loads a GEMM's operands, and which GEMMs it can serve.

use super::Config;
use crate::gemm::{element_bytes, groups_are_aligned, is_3d, packed};
use crate::{Generator, Im2colAxis, MapAxis, TensorMap};
use truexec_plan::{COLUMN_GROUP, Gemm, Matrix, Precision, Window};

/// The bytes of a map's element. TF32 is mapped as such, so that TMA rounds it; all else as bytes.
pub fn unit(gemm: &Gemm) -> usize {
    if gemm.precision == Precision::Tf32 { 4 } else { 1 }
}

/// The bytes of K in one stage, or `None` if TMA cannot load this GEMM.
pub fn tile_k_bytes(generator: &Generator, gemm: &Gemm) -> Option<usize> {
    if gemm.packed.is_some() {
        return Some(packed::TILE_K_BYTES);
    }
    let Gemm { b, window, batches, .. } = gemm;
    let tap_bytes = gemm.channels * element_bytes(gemm);
    let batches_are_aligned = *batches == 1
        || groups_are_aligned(gemm)
            && b.batch_stride.is_multiple_of(COLUMN_GROUP * gemm.taps() * b.row_stride);
    // The map and the instruction have fewer bits for each axis if there are three.
    let window_fits = window.as_ref().is_none_or(|window| {
        let limit = if is_3d(window) { 16 } else { 128 };
        let is_encodable = |axis: &Im2colAxis| {
            axis.lower_corner >= -limit && (-limit..limit).contains(&axis.upper_corner) && axis.stride <= 8
        };
        let mut reaches = window.taps.iter().zip(window.axes).map(|(taps, axis)| (taps - 1) * axis.dilation);
        reaches.all(|reach| reach < 2 * limit as usize) && im2col_axes(window).iter().all(is_encodable)
    });
    // A K tile that runs past a pixel's channels must read zeros there, and multiply them by finite weights.
    let may_overrun = window.is_none() || *batches == 1 && generator.buffers[b.buffer.0].is_constant();
    let swizzles = [128, 64, 32].into_iter().filter(|bytes| may_overrun || tap_bytes.is_multiple_of(*bytes));
    // Each K tile also costs a round of mbarriers.
    let best = swizzles.min_by_key(|bytes| tap_bytes.div_ceil(*bytes) * (bytes + 32));
    best.filter(|_| batches_are_aligned && window_fits)
}

/// The width, the height, and any depth.
fn im2col_axes(window: &Window) -> Vec<Im2colAxis> {
    (usize::from(!is_3d(window))..3)
        .rev()
        .map(|axis| {
            let (stride, lower) = (window.axes[axis].stride as i64, -(window.axes[axis].padding[0] as i64));
            let last_corner = lower + (window.output[axis] as i64 - 1) * stride;
            let upper = last_corner - (window.input[axis] as i64 - 1);
            let [lower_corner, upper_corner, stride] =
                [lower, upper, stride].map(|value| value.clamp(i32::MIN.into(), i32::MAX.into()) as i32);
            Im2colAxis { lower_corner, upper_corner, stride }
        })
        .collect()
}

fn tiled(gemm: &Gemm, matrix: Matrix, axes: Vec<MapAxis>) -> TensorMap {
    let offset = (matrix.offset * element_bytes(gemm)) as i64;
    TensorMap { buffer: matrix.buffer, offset, is_tf32: unit(gemm) > 1, axes, im2col: Vec::new() }
}

/// The innermost axis, of this many of the operand's elements.
fn k_axis(gemm: &Gemm, config: Config, elements: usize) -> MapAxis {
    let unit = unit(gemm);
    MapAxis {
        size: elements * element_bytes(gemm) / unit,
        stride: unit,
        box_size: config.tile_k_bytes / unit,
    }
}

pub fn of_a(gemm: &Gemm, config: Config) -> TensorMap {
    let (a, row_bytes) = (gemm.a, gemm.a.row_stride * element_bytes(gemm));
    let Some(window) = &gemm.window else {
        let axes = vec![
            k_axis(gemm, config, gemm.channels),
            MapAxis { size: gemm.m, stride: row_bytes, box_size: config.tile_m },
            MapAxis {
                size: gemm.batches,
                stride: (a.batch_stride * element_bytes(gemm)).max(16),
                box_size: 1,
            },
        ];
        return tiled(gemm, a, axes);
    };
    let [depth, height, width] = window.input;
    let halo = config.patch.map(|patch| patch.with_halo(window));
    let (line, plane) = (width * row_bytes, height * width * row_bytes);
    let mut axes = vec![
        k_axis(gemm, config, (gemm.batches - 1) * a.batch_stride + gemm.channels),
        MapAxis { size: width, stride: row_bytes, box_size: halo.map_or(config.tile_m, |halo| halo.width) },
        MapAxis { size: height, stride: line, box_size: halo.map_or(1, |halo| halo.height) },
    ];
    axes.extend((halo.is_some() || is_3d(window)).then_some(MapAxis {
        size: depth,
        stride: plane,
        box_size: 1,
    }));
    axes.push(MapAxis { size: gemm.pixels() / (depth * height * width), stride: depth * plane, box_size: 1 });
    let im2col = if halo.is_some() { Vec::new() } else { im2col_axes(window) };
    TensorMap { im2col, ..tiled(gemm, a, axes) }
}

/// The groups of columns from one batch's B to the next.
pub fn column_groups_per_batch(gemm: &Gemm) -> usize {
    gemm.b.batch_stride / (COLUMN_GROUP * gemm.taps() * gemm.b.row_stride)
}

/// The three middle axes permute each group of columns so that a thread's accumulators are a vector: they are
/// the digits of a place in the accumulator fragment. See `permuted_column` in `epilogue.cu`.
pub fn of_b(gemm: &Gemm, config: Config) -> TensorMap {
    let column_bytes = gemm.taps() * gemm.b.row_stride * element_bytes(gemm);
    let digit =
        |size: usize, columns: usize| MapAxis { size, stride: columns * column_bytes, box_size: size };
    let [in_pair, thread_of_quad, pair] = [1, 8, 2];
    let axes = vec![
        k_axis(gemm, config, (gemm.taps() - 1) * gemm.b.row_stride + gemm.channels),
        digit(2, in_pair),
        digit(4, thread_of_quad),
        digit(4, pair),
        MapAxis {
            size: (gemm.batches - 1) * column_groups_per_batch(gemm) + gemm.n.div_ceil(COLUMN_GROUP),
            stride: COLUMN_GROUP * column_bytes,
            box_size: config.tile_n / config.multicast / COLUMN_GROUP,
        },
    ];
    tiled(gemm, gemm.b, axes)
}
