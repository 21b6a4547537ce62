//! Depthwise convolutions, with a vector register of channels for each accumulator.

use crate::convert::convert;
use crate::im2col;
use crate::interpreter::{Routine, Tile, even_share, nth_run};
use crate::memory::Memory;
use crate::operand::with_scratch;
use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;
use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};
use truexec_plan::{Depthwise, Matrix, Problem};
use truexec_tensor::DType;

/// The accumulators of one job, which are still in the cache when its epilogue runs.
const JOB_ELEMENTS: usize = 1 << 14;

pub fn run(work: &Depthwise, epilogue: &Routine, memory: &Memory) -> Result<()> {
    let &Depthwise { image_type, images, channels, window, .. } = work;
    let is_integer = image_type.is_integer();
    let (pixels, taps) =
        (images * window.input.iter().product::<usize>(), window.taps.iter().product::<usize>());
    let image = Widened::new(work.image, image_type, [pixels, channels], memory);
    let filter =
        Widened::new(work.filter, if is_integer { DType::I32 } else { DType::F32 }, [taps, channels], memory);
    let (rows, zeros) = (work.domain().rows, vec![0.0; channels]);
    let filter: Vec<_> = (0..taps).map(|tap| filter.row(tap)).collect();
    let height = even_share(rows, JOB_ELEMENTS.div_ceil(channels), 1);
    (0..rows.div_ceil(height)).into_par_iter().try_for_each(|job| {
        let rows = nth_run(rows, height, job);
        let pixels = im2col::addresses(Some(&window), rows.clone(), |pixel| pixel);
        let inputs: Vec<_> =
            pixels.iter().map(|pixel| pixel.map_or(&zeros[..], |pixel| image.row(pixel))).collect();
        with_scratch([rows.len() * channels, 0, 0], |[accumulators, ..]| {
            if is_integer {
                convolve_integers(&inputs, &filter, cast_slice_mut(accumulators));
            } else {
                Convolve { inputs: &inputs, filter: &filter, accumulators }.dispatch();
            }
            let tile = Tile { batch: 0, rows, columns: 0..channels };
            epilogue.run_on_accumulators(&tile, cast_slice_mut(accumulators), memory)
        })
    })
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

    fn row(&self, row: usize) -> &[f32] {
        &self.elements[row * self.stride..][..self.columns]
    }
}

fn convolve_integers(inputs: &[&[f32]], filter: &[&[f32]], accumulators: &mut [i32]) {
    accumulators.fill(0);
    for (sums, inputs) in
        accumulators.chunks_exact_mut(filter[0].len()).zip(inputs.chunks_exact(filter.len()))
    {
        for (input, weights) in inputs.iter().zip(filter) {
            itertools::izip!(&mut *sums, *input, *weights)
                .for_each(|(sum, x, weight)| *sum = sum.wrapping_add((x * weight) as i32));
        }
    }
}

struct Convolve<'a> {
    /// For each output pixel and each of its taps, the channels there.
    inputs: &'a [&'a [f32]],
    /// For each tap, its weights.
    filter: &'a [&'a [f32]],
    accumulators: &'a mut [f32],
}

impl SimdOp for Convolve<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        /// Independent chains of FMAs, enough to hide their latency.
        const CHAINS: usize = 4;
        let (ops, Self { inputs, filter, accumulators }) = (isa.f32(), self);
        let (channels, width) = (filter[0].len(), ops.len());
        for (sums, inputs) in accumulators.chunks_exact_mut(channels).zip(inputs.chunks_exact(filter.len())) {
            let mut first = 0;
            while first + CHAINS * width <= channels {
                let mut vectors = [ops.zero(); CHAINS];
                for (input, weights) in inputs.iter().zip(filter) {
                    let (x, weights) = (
                        ops.load_many::<CHAINS>(&input[first..]),
                        ops.load_many::<CHAINS>(&weights[first..]),
                    );
                    for chain in 0..CHAINS {
                        vectors[chain] = ops.mul_add(x[chain], weights[chain], vectors[chain]);
                    }
                }
                for vector in vectors {
                    ops.store(vector, &mut sums[first..]);
                    first += width;
                }
            }
            while first + width <= channels {
                let mut vector = ops.zero();
                for (input, weights) in inputs.iter().zip(filter) {
                    vector = ops.mul_add(ops.load(&input[first..]), ops.load(&weights[first..]), vector);
                }
                ops.store(vector, &mut sums[first..]);
                first += width;
            }
            for channel in first..channels {
                sums[channel] =
                    inputs.iter().zip(filter).map(|(input, weights)| input[channel] * weights[channel]).sum();
            }
        }
    }
}
