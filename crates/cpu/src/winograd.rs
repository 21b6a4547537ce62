//! 3x3 convolutions by Winograd's F(2x2, 3x3), which takes 16 multiplications for every 36.
//!
//! The image is cut into squares of 2x2 results. The 4x4 pixels under a square and the filter are each
//! transformed into 16 points, each point is a GEMM over the channels, and the 16 products are
//! transformed back. Larger squares would save more, but their transforms lose digits.

use crate::interpreter::{Routine, Tile, even_share, nth_run};
use crate::memory::Memory;
use crate::microkernel::{Packed, ROW_UNIT};
use crate::operand::{Operand, with_scratch};
use crate::panels::Panels;
use anyhow::Result;
use bytemuck::cast_slice_mut;
use rayon::prelude::*;
use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};
use std::ops::Range;
use truexec_plan::{Domain, Gemm, Precision, Window};

const POINTS: usize = 16;
/// The longest vector of any processor, and a cache line.
const LANES: usize = 16;
/// With this many squares at a time, their points stay in the second-level cache.
const JOB_SQUARES: usize = 6 * ROW_UNIT;

/// Whether `gemm` is a convolution that gains.
///
/// Narrower precisions keep to the plain sums, as a GPU's are. With fewer pixels than channels, reading
/// the larger filters would cost more than is saved.
pub fn suits(gemm: &Gemm) -> bool {
    let &Gemm { precision, m: rows, n: columns, channels, window, .. } = gemm;
    let is_dense = |window: Window| {
        window.taps == [1, 3, 3]
            && window.input[0] == window.output[0]
            && window.axes.iter().all(|axis| axis.stride == 1 && axis.dilation == 1)
    };
    precision == Precision::Fp32
        && window.is_some_and(is_dense)
        && [channels, columns].iter().all(|&size| size >= 2 * LANES && size.is_multiple_of(LANES))
        && rows >= channels.max(columns) / 2
}

/// Transforms `filters`, which are 9 taps of `channels` for each column, into a matrix for each point.
pub fn pack(filters: &[f32], channels: usize) -> Result<Vec<Packed>> {
    const FACTORS: [[f32; 3]; 4] = [[1.0, 0.0, 0.0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0.0, 0.0, 1.0]];
    let columns = filters.len() / (9 * channels);
    let pack_point = |point: usize| {
        let mut matrix = vec![0.0; columns * channels];
        for (accumulators, filter) in
            matrix.chunks_exact_mut(channels).zip(filters.chunks_exact(9 * channels))
        {
            for (tap, weights) in filter.chunks_exact(channels).enumerate() {
                let factor = FACTORS[point / 4][tap / 3] * FACTORS[point % 4][tap % 3];
                if factor != 0.0 {
                    accumulators.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += factor * weight);
                }
            }
        }
        Packed::new(&matrix, [channels, columns], [1, channels])
    };
    (0..POINTS).map(pack_point).collect()
}

/// Neighbouring squares along a line of one image.
struct Strip {
    image: usize,
    /// The first of its two lines of results.
    y: usize,
    squares: Range<usize>,
    /// The squares of the job before it.
    skipped: usize,
}

pub fn run(
    gemm: &Gemm,
    live: Domain,
    window: &Window,
    panels: &Panels,
    epilogue: &Routine,
    memory: &Memory,
) -> Result<()> {
    let (Domain { batches, rows, .. }, channels, [_, height, width]) = (live, gemm.channels, window.output);
    let squares = rows.div_ceil(height * width) * height.div_ceil(2) * width.div_ceil(2);
    let each = even_share(squares, JOB_SQUARES, ROW_UNIT);
    let (jobs, widest) = (squares.div_ceil(each), panels.widest());

    (0..batches * jobs).into_par_iter().with_max_len(1).try_for_each(|job| {
        let (batch, own) = (job / jobs, nth_run(squares, each, job % jobs));
        let (strips, count) = (strips(window, own.clone()), own.len());
        // The padding keeps the points of a square out of each other's cache sets.
        let pitch = |size: usize| count * size + LANES;
        let pixels = (4 * (2 * count + 2) * channels).max(4 * count * widest);
        let lengths = [pixels, POINTS * pitch(channels), POINTS * pitch(widest)];
        with_scratch(lengths, |[pixels, points, accumulators]| {
            for strip in &strips {
                let lines = &mut pixels[..4 * (2 * strip.squares.len() + 2) * channels];
                read_lines(gemm, window, batch, strip, memory, lines);
                Forward { lines, points, skipped: strip.skipped, channels }.dispatch();
            }
            panels.of_batch(batch).try_for_each(|(columns, matrices)| {
                let size = columns.len();
                let accumulators = &mut accumulators[..POINTS * pitch(size)];
                for (point, matrix) in matrices.iter().enumerate() {
                    let target = &mut accumulators[point * pitch(size)..][..count * size];
                    matrix.multiply(&points[point * pitch(channels)..], channels, target);
                }
                strips.iter().try_for_each(|strip| {
                    let (first, length) = (2 * strip.squares.start, 2 * strip.squares.len());
                    let lines = &mut pixels[..2 * length * size];
                    Backward { accumulators, lines, skipped: strip.skipped, columns: size }.dispatch();
                    (strip.y..height).zip(lines.chunks_exact_mut(length * size)).try_for_each(|(y, line)| {
                        let (start, inside) =
                            ((strip.image * height + y) * width + first, length.min(width - first));
                        let tile = Tile { batch, rows: start..start + inside, columns: columns.clone() };
                        epilogue.run_on_accumulators(
                            &tile,
                            cast_slice_mut(&mut line[..inside * size]),
                            memory,
                        )
                    })
                })
            })
        })
    })
}

/// Cuts a run of squares where lines end.
fn strips(window: &Window, squares: Range<usize>) -> Vec<Strip> {
    let [_, down, across] = window.output.map(|size| size.div_ceil(2));
    let strip = |line: usize| {
        let (start, end) = (squares.start.max(line * across), squares.end.min((line + 1) * across));
        Strip {
            image: line / down,
            y: line % down * 2,
            squares: start - line * across..end - line * across,
            skipped: start - squares.start,
        }
    };
    (squares.start / across..squares.end.div_ceil(across)).map(strip).collect()
}

/// Fills `lines` with the four lines of pixels under `strip`, and with zeros outside the image.
fn read_lines(gemm: &Gemm, window: &Window, batch: usize, strip: &Strip, memory: &Memory, lines: &mut [f32]) {
    let (&Gemm { a, channels, precision, .. }, [_, height, width]) = (gemm, window.input);
    let [_, top, left] = window.axes.map(|axis| axis.padding[0]);
    let (first, length) = (2 * strip.squares.start, lines.len() / 4 / channels);
    let inside = left.clamp(first, first + length)..(left + width).clamp(first, first + length);
    for (y, line) in (strip.y..).zip(lines.chunks_exact_mut(length * channels)) {
        let Some(y) = y.checked_sub(top).filter(|&y| y < height && !inside.is_empty()) else {
            line.fill(0.0);
            continue;
        };
        let (before, rest) = line.split_at_mut((inside.start - first) * channels);
        let (cells, after) = rest.split_at_mut(inside.len() * channels);
        let pixel = (strip.image * height + y) * width + inside.start - left;
        let start = a.offset + batch * a.batch_stride + pixel * a.row_stride;
        Operand { span: memory[&a.buffer], precision }.read_rows(start, a.row_stride, channels, cells);
        before.fill(0.0);
        after.fill(0.0);
    }
}

/// Turns four lines of pixels into the points of the squares that follow the `skipped` ones.
struct Forward<'a> {
    lines: &'a [f32],
    points: &'a mut [f32],
    skipped: usize,
    channels: usize,
}

/// Turns the accumulators of the squares that follow the `skipped` ones into two lines of results.
struct Backward<'a> {
    accumulators: &'a [f32],
    lines: &'a mut [f32],
    skipped: usize,
    columns: usize,
}

impl SimdOp for Forward<'_> {
    type Output = ();

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "with plain indices the values stay in registers")]
    fn eval<I: Isa>(self, isa: I) {
        let (ops, Self { lines, points, skipped, channels }) = (isa.f32(), self);
        let (line_pitch, point_pitch) = (lines.len() / 4, points.len() / POINTS);
        macro_rules! transformed {
            ($values:expr) => {{
                let [a, b, c, d] = $values;
                [ops.sub(a, c), ops.add(b, c), ops.sub(c, b), ops.sub(b, d)]
            }};
        }
        for square in 0..line_pitch / channels / 2 - 1 {
            for channel in (0..channels).step_by(ops.len()) {
                let mut cells = [[ops.zero(); 4]; 4];
                for y in 0..4 {
                    for x in 0..4 {
                        cells[y][x] =
                            ops.load(&lines[y * line_pitch + (2 * square + x) * channels + channel..]);
                    }
                    cells[y] = transformed!(cells[y]);
                }
                for x in 0..4 {
                    let column = transformed!([cells[0][x], cells[1][x], cells[2][x], cells[3][x]]);
                    for y in 0..4 {
                        let at = (4 * y + x) * point_pitch + (skipped + square) * channels + channel;
                        ops.store(column[y], &mut points[at..]);
                    }
                }
            }
        }
    }
}

impl SimdOp for Backward<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (ops, Self { accumulators, lines, skipped, columns }) = (isa.f32(), self);
        let (line_pitch, point_pitch) = (lines.len() / 2, accumulators.len() / POINTS);
        macro_rules! transformed {
            ($values:expr) => {{
                let [a, b, c, d] = $values;
                [ops.add(ops.add(a, b), c), ops.sub(ops.sub(b, c), d)]
            }};
        }
        for square in 0..line_pitch / columns / 2 {
            for column in (0..columns).step_by(ops.len()) {
                let mut halves = [[ops.zero(); 2]; 4];
                for y in 0..4 {
                    let mut cells = [ops.zero(); 4];
                    for x in 0..4 {
                        cells[x] = ops.load(
                            &accumulators
                                [(4 * y + x) * point_pitch + (skipped + square) * columns + column..],
                        );
                    }
                    halves[y] = transformed!(cells);
                }
                for x in 0..2 {
                    let results = transformed!([halves[0][x], halves[1][x], halves[2][x], halves[3][x]]);
                    for y in 0..2 {
                        ops.store(
                            results[y],
                            &mut lines[y * line_pitch + (2 * square + x) * columns + column..],
                        );
                    }
                }
            }
        }
    }
}
