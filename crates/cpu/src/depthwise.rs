//! Depthwise convolutions, with a vector register of channels for each accumulator.

use crate::convert::convert;
use crate::im2col::for_each_pixel;
use crate::interpreter::{EvenRuns, Routine, Tile, runs};
use crate::memory::Memory;
use crate::operand::with_scratch;
use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use itertools::{iproduct, izip};
use rayon::prelude::*;
use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};
use std::ops::{Range, RangeInclusive};
use truexec_plan::{Depthwise, Matrix, Window};
use truexec_tensor::DType;

/// The accumulators of one job, which are still in the cache when its epilogue runs.
const JOB_ELEMENTS: usize = 1 << 15;
/// A job goes through its pixels for this many channels at a time, whose taps and halo then stay in L1.
const CHANNEL_BLOCK: usize = 64;

pub fn run(work: &Depthwise, rows: usize, epilogue: &Routine, memory: &Memory) -> Result<()> {
    let &Depthwise { image_type, channels, window, .. } = work;
    let images = rows.div_ceil(window.output.iter().product());
    let is_integer = image_type.is_integer();
    let (pixels, taps) =
        (images * window.input.iter().product::<usize>(), window.taps.iter().product::<usize>());
    let image = Widened::new(work.image, image_type, [pixels, channels], memory);
    let filter =
        Widened::new(work.filter, if is_integer { DType::I32 } else { DType::F32 }, [taps, channels], memory);
    let jobs = EvenRuns::new(rows, JOB_ELEMENTS.div_ceil(channels), 1, 1);
    (0..jobs.parts).into_par_iter().try_for_each(|job| {
        let rows = jobs.nth(job);
        with_scratch([rows.len() * channels, 0, 0], |[accumulators, ..]| {
            let (mut rest, mut row, mut strips) = (&mut *accumulators, rows.start, Vec::new());
            while row < rows.end {
                let length = strip_length(&window, row, rows.end);
                let sums = rest.split_off_mut(..length * channels).expect("the strip ends with the job");
                let (mut inside, mut numbers) = (Vec::with_capacity(taps), 0..);
                for_each_pixel(Some(&window), row..row + 1, |pixel| {
                    let Some((number, pixel)) = numbers.next().zip(pixel) else { return };
                    let last = pixel + (length - 1) * window.axes[2].stride;
                    inside.push(Operands {
                        pixels: image.rows(pixel..=last),
                        weights: filter.rows(number..=number),
                    });
                });
                strips.push(Convolve {
                    taps: inside,
                    step: window.axes[2].stride * image.stride,
                    channels,
                    sums,
                });
                row += length;
            }
            match is_integer {
                true => strips.into_iter().for_each(Convolve::on_integers),
                false => Strips { strips, channels }.dispatch(),
            }
            let tile = Tile { batch: 0, rows, columns: 0..channels };
            epilogue.run_on_accumulators(&tile, cast_slice_mut(accumulators), memory)
        })
    })
}

/// How many output pixels from `row` on, and before `end`, are neighbours that have the same taps inside the image.
fn strip_length(window: &Window, row: usize, end: usize) -> usize {
    let (axis, x) = (window.axes[2], row % window.output[2]);
    let reach = (window.taps[2] - 1) * axis.dilation;
    let interior_end = (window.input[2] + axis.padding[0]).saturating_sub(reach).div_ceil(axis.stride);
    let is_interior = x * axis.stride >= axis.padding[0] && x < interior_end;
    if is_interior { (interior_end.min(window.output[2]) - x).min(end - row) } else { 1 }
}

/// A matrix as `f32`: where it lies if it is that already, or else a copy.
struct Widened<'a> {
    elements: std::borrow::Cow<'a, [f32]>,
    stride: usize,
    columns: usize,
}

impl<'a> Widened<'a> {
    fn new(matrix: Matrix, dtype: DType, [rows, columns]: [usize; 2], memory: &'a Memory) -> Self {
        let (stride, size) = (matrix.row_stride, dtype.size());
        let span = memory[&matrix.buffer].part(matrix.offset * size, ((rows - 1) * stride + columns) * size);
        if dtype == DType::F32 && span.is_aligned_for::<f32>() {
            return Self { elements: cast_slice(span.bytes()).into(), stride, columns };
        }
        let mut copy = vec![0f32; rows * columns];
        copy.par_chunks_exact_mut(columns).enumerate().with_min_len(JOB_ELEMENTS.div_ceil(columns)).for_each(
            |(row, target)| {
                convert(
                    dtype,
                    span.part(row * stride * size, columns * size).bytes(),
                    DType::F32,
                    cast_slice_mut(target),
                );
            },
        );
        Self { elements: copy.into(), stride: columns, columns }
    }

    fn rows(&self, rows: RangeInclusive<usize>) -> &[f32] {
        &self.elements[rows.start() * self.stride..rows.end() * self.stride + self.columns]
    }
}

/// What one tap multiplies along a strip.
struct Operands<'a> {
    /// From the first pixel's channels to the last's.
    pixels: &'a [f32],
    weights: &'a [f32],
}

struct Convolve<'a> {
    taps: Vec<Operands<'a>>,
    /// From one pixel that a tap reads to the next.
    step: usize,
    channels: usize,
    sums: &'a mut [f32],
}

impl Convolve<'_> {
    fn on_integers(self) {
        let sums: &mut [i32] = cast_slice_mut(self.sums);
        sums.fill(0);
        for (pixel, sums) in sums.chunks_exact_mut(self.channels).enumerate() {
            for Operands { pixels, weights } in &self.taps {
                izip!(&mut *sums, &pixels[pixel * self.step..], *weights)
                    .for_each(|(sum, x, weight)| *sum = sum.wrapping_add((x * weight) as i32));
            }
        }
    }

    /// `PIXELS` pixels from `pixel` on, at `VECTORS` vectors of channels from `first` on.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "with plain indices the accumulators stay in registers")]
    fn block<I: Isa, const PIXELS: usize, const VECTORS: usize>(
        &mut self,
        isa: I,
        pixel: usize,
        first: usize,
    ) {
        let (ops, lanes) = (isa.f32(), isa.f32().len());
        let mut sums = [[ops.zero(); VECTORS]; PIXELS];
        for Operands { pixels, weights } in &self.taps {
            let weights = ops.load_many::<VECTORS>(&weights[first..]);
            let pixels = &pixels[pixel * self.step + first..][..(PIXELS - 1) * self.step + VECTORS * lanes];
            for own in 0..PIXELS {
                for vector in 0..VECTORS {
                    // SAFETY: `pixels` was cut to end with the last vector of the last pixel.
                    let x = unsafe { ops.load_ptr(pixels.as_ptr().add(own * self.step + vector * lanes)) };
                    sums[own][vector] = ops.mul_add(x, weights[vector], sums[own][vector]);
                }
            }
        }
        for own in 0..PIXELS {
            for vector in 0..VECTORS {
                ops.store(
                    sums[own][vector],
                    &mut self.sums[(pixel + own) * self.channels + first + vector * lanes..],
                );
            }
        }
    }

    /// Some channels of `PIXELS` pixels.
    #[inline(always)]
    fn pixels<I: Isa, const PIXELS: usize, const VECTORS: usize>(
        &mut self,
        isa: I,
        pixel: usize,
        channels: Range<usize>,
    ) {
        let (lanes, mut first) = (isa.f32().len(), channels.start);
        while first + VECTORS * lanes <= channels.end {
            self.block::<I, PIXELS, VECTORS>(isa, pixel, first);
            first += VECTORS * lanes;
        }
        while first + lanes <= channels.end {
            self.block::<I, PIXELS, 1>(isa, pixel, first);
            first += lanes;
        }
        for (pixel, channel) in iproduct!(pixel..pixel + PIXELS, first..channels.end) {
            let terms =
                self.taps.iter().map(|tap| tap.pixels[pixel * self.step + channel] * tap.weights[channel]);
            self.sums[pixel * self.channels + channel] = terms.sum();
        }
    }
}

/// The strips of one job.
struct Strips<'a> {
    strips: Vec<Convolve<'a>>,
    channels: usize,
}

impl SimdOp for Strips<'_> {
    type Output = ();

    /// Several pixels share each load of the weights, and give enough independent FMAs to hide their latency.
    #[inline(always)]
    fn eval<I: Isa>(mut self, isa: I) {
        const PIXELS: usize = 4;
        for block in runs(0..self.channels, CHANNEL_BLOCK) {
            for strip in &mut self.strips {
                let length = strip.sums.len() / self.channels;
                for pixel in (0..length / PIXELS).map(|block| block * PIXELS) {
                    strip.pixels::<I, PIXELS, 2>(isa, pixel, block.clone());
                }
                match length % PIXELS {
                    3 => strip.pixels::<I, 3, 4>(isa, length - 3, block.clone()),
                    2 => strip.pixels::<I, 2, 4>(isa, length - 2, block.clone()),
                    1 => strip.pixels::<I, 1, 4>(isa, length - 1, block.clone()),
                    _ => {}
                }
            }
        }
    }
}
