//! A fixed number of the patches that a layer multiplies, drawn evenly from all the samples.
//!
//! A patch is what one position of the output is computed from: a row for a matmul, and for a
//! convolution each channel's taps, with zeros where they fall into the padding.

use crate::network::{Gemm, Network};
use itertools::{Itertools, izip};

const PATCHES: usize = 128;

/// How a layer's taps lie on its input. Without axes, a patch is the channels of one position.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Window(Vec<Axis>);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Axis {
    taps: i64,
    stride: i64,
    dilation: i64,
    pads: [i64; 2],
    is_transposed: bool,
}

impl Window {
    pub fn of(network: &Network, gemm: &Gemm) -> Self {
        let (node, kernel) = (network.node(gemm.node), &gemm.weights.tensor.shape()[2..]);
        let axis = |(position, &taps): (usize, &usize)| {
            let listed = |name, at: usize| node.ints(name).and_then(|values| values.get(at).copied());
            let [input, output] = [&node.inputs[0], &node.outputs[0]]
                .map(|name| network.facts(name).map_or(1, |facts| facts.shape[2 + position] as i64));
            let mut axis = Axis {
                taps: taps as i64,
                stride: listed("strides", position).unwrap_or(1),
                dilation: listed("dilations", position).unwrap_or(1),
                pads: [0; 2],
                is_transposed: node.is("ConvTranspose"),
            };
            // The shapes tell the padding that `auto_pad`, `output_shape` and `output_padding` leave unsaid.
            let total = if axis.is_transposed {
                axis.reach(input) - output
            } else {
                (axis.reach(output) - input).max(0)
            };
            let odd_one = if node.string("auto_pad") == Some("SAME_LOWER") { total % 2 } else { 0 };
            let before = listed("pads", position).unwrap_or(total / 2 + odd_one);
            let after = listed("pads", kernel.len() + position).filter(|_| !axis.is_transposed);
            axis.pads = [before, after.unwrap_or(total - before)];
            axis
        };
        Self(kernel.iter().enumerate().map(axis).collect())
    }

    fn taps(&self) -> usize {
        self.0.iter().map(|axis| axis.taps as usize).product()
    }

    /// Where in a plane of `sizes` each tap of a random output lies, unless it is in the padding.
    fn draw(&self, sizes: &[usize], random: &mut fastrand::Rng) -> Vec<Option<usize>> {
        if self.0.is_empty() {
            return vec![Some(random.usize(..sizes.iter().product::<usize>()))];
        }
        self.0.iter().zip(sizes).fold(vec![Some(0)], |outer, (axis, &size)| {
            let inner = axis.draw(size as i64, random);
            outer
                .into_iter()
                .cartesian_product(inner)
                .map(|(outer, inner)| Some(outer? * size + inner?))
                .collect()
        })
    }
}

impl Axis {
    /// The length that `count` windows cover.
    fn reach(&self, count: i64) -> i64 {
        (count - 1) * self.stride + (self.taps - 1) * self.dilation + 1
    }

    fn draw(&self, size: i64, random: &mut fastrand::Rng) -> Vec<Option<usize>> {
        let Self { taps, stride, dilation, pads: [before, after], is_transposed } = *self;
        let outputs = if is_transposed {
            self.reach(size) - before - after
        } else {
            (size + before + after - self.reach(1)) / stride + 1
        };
        let output = random.i64(0..outputs.max(1));
        let input = |tap: i64| match output + before - tap * dilation {
            spread if is_transposed => (spread % stride == 0).then_some(spread / stride),
            _ => Some(output * stride + tap * dilation - before),
        };
        (0..taps).map(|tap| input(tap).filter(|at| (0..size).contains(at)).map(|at| at as usize)).collect()
    }
}

/// One channel of an activation: a plane for each sample, or a single value for each row.
pub struct Planes<'a> {
    /// The tensor's values from the channel's first on.
    pub values: &'a [f32],
    /// From one plane to the next.
    pub stride: usize,
}

pub struct Excerpt {
    /// The patches, one after the other.
    pub patches: Vec<f32>,
    /// The positions that they were drawn from.
    positions: usize,
    draws: usize,
    /// For each tap, the draws in which it was not in the padding.
    hits: Vec<usize>,
    random: fastrand::Rng,
}

impl Excerpt {
    pub fn new(window: &Window, channels: usize) -> Self {
        let (patches, hits) = (vec![0.0; PATCHES * channels * window.taps()], vec![0; window.taps()]);
        Self { patches, positions: 0, draws: 0, hits, random: fastrand::Rng::with_seed(0) }
    }

    /// Lets `count` planes of `sizes` replace their fair share of the patches.
    pub fn observe(&mut self, window: &Window, channels: &[Planes], count: usize, sizes: &[usize]) {
        let positions = count * sizes.iter().product::<usize>();
        self.positions += positions;
        for patch in self.patches.chunks_exact_mut(channels.len() * window.taps()) {
            if self.random.usize(..self.positions.max(1)) >= positions {
                continue;
            }
            let (plane, taps) = (self.random.usize(..count), window.draw(sizes, &mut self.random));
            for (values, channel) in patch.chunks_exact_mut(taps.len()).zip(channels) {
                let plane = &channel.values[plane * channel.stride..];
                izip!(values, &taps).for_each(|(value, tap)| *value = tap.map_or(0.0, |at| plane[at]));
            }
            self.draws += 1;
            izip!(&mut self.hits, &taps).for_each(|(hits, tap)| *hits += usize::from(tap.is_some()));
        }
    }

    /// The mean patch, if the channels have these means. A tap counts as often as it is not in the padding.
    pub fn mean_patch(&self, means: &[f32]) -> Vec<f32> {
        let shares = self.hits.iter().map(|&hits| hits as f32 / self.draws.max(1) as f32);
        means.iter().cartesian_product(shares).map(|(mean, share)| mean * share).collect()
    }
}
