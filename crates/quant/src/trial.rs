//! Measures what scales do to the readers of a group, by running each in float and in 8 bits on its excerpt.

use crate::excerpt::{Excerpt, Window};
use crate::measurements::Measurements;
use crate::network::{Gemm, Network};
use crate::placement::{Group, Member};
use crate::scales::Scales;
use crate::weights::{Matrix, Rounded, Weights, scale_for};
use crate::{Format, Options};
use anyhow::Result;
use itertools::{Itertools, izip};
use truexec_tensor::DType;

/// A layer is judged on about this many of its outputs.
const OUTPUTS: usize = 32;

/// A reader's input.
struct Input<'a> {
    member: &'a Member<'a>,
    excerpt: &'a Excerpt,
    taps: usize,
    dtype: DType,
    format: Format,
}

impl Input<'_> {
    /// For each value of a patch, what it is divided by.
    fn factors(&self, scales: &Scales) -> Vec<f32> {
        let factors = self.member.select(&scales.factors).into_iter();
        factors.flat_map(|factor| std::iter::repeat_n(factor, self.taps)).collect()
    }

    /// The patches after smoothing, Q and DQ.
    fn rounded(&self, scales: &Scales) -> Vec<f32> {
        let (format, scale) = (self.format, scale_for(scales.range, self.format, self.dtype));
        let steps_per_unit = self.factors(scales).iter().map(|factor| 1.0 / (factor * scale)).collect_vec();
        let mut patches = self.excerpt.patches.clone();
        for patch in patches.chunks_exact_mut(steps_per_unit.len()) {
            izip!(patch, &steps_per_unit)
                .for_each(|(value, steps)| *value = format.round(*value * steps) * scale);
        }
        patches
    }
}

/// A GEMM, with a few of its outputs in float.
pub struct Trial<'a> {
    input: Input<'a>,
    /// The mean patch, if the GEMM has a bias to correct.
    mean: Option<Vec<f32>>,
    weights: Weights,
    exact: Vec<f32>,
}

impl Trial<'_> {
    /// What rounding adds to each of the GEMM's outputs on average, if it has a bias to take that from.
    pub fn shift(&self, matrix: &Matrix, rounded: &Rounded, scales: &Scales) -> Result<Option<Vec<f32>>> {
        let Some(mean) = &self.mean else { return Ok(None) };
        let smoothed = izip!(mean, self.input.factors(scales)).map(|(mean, factor)| mean / factor);
        let pairs = izip!(matrix.apply_rounded(rounded, &smoothed.collect_vec())?, matrix.apply(mean));
        Ok(Some(pairs.map(|(narrow, exact)| narrow - exact).collect()))
    }

    /// The least error, and whether it takes a corrected bias.
    fn run(&self, scales: &Scales) -> Result<(f64, bool)> {
        let matrix = self.weights.matrix()?;
        let rounded = matrix.round(&self.input.member.select(&scales.factors), self.input.format)?;
        let narrow = matrix.apply_rounded(&rounded, &self.input.rounded(scales))?;
        let error = |shift: Vec<f32>| {
            let corrected = izip!(&narrow, shift.iter().cycle()).map(|(value, shift)| value - shift);
            error_over_variance(corrected, &self.exact, shift.len())
        };
        let plain = error(vec![0.0; self.weights.outputs()]);
        let corrected = self.shift(&matrix, &rounded, scales)?.map(error).filter(|&error| error < plain);
        Ok((corrected.unwrap_or(plain), corrected.is_some()))
    }
}

/// What the trials of some scales showed.
pub struct Outcome {
    /// The sum of the readers' squared errors, each over the variance of its outputs.
    pub error: f64,
    /// For each GEMM, whether a corrected bias lowered its error.
    pub corrections: Vec<bool>,
}

/// All that read a group.
pub struct Trials<'a> {
    /// In the order of [`Group::gemms`].
    pub gemms: Vec<Trial<'a>>,
    /// The members that other nodes read, such as a residual sum.
    others: Vec<Input<'a>>,
}

impl<'a> Trials<'a> {
    pub fn new(
        network: &Network,
        measurements: &'a Measurements,
        group: &'a Group,
        options: &Options,
    ) -> Result<Self> {
        let input = |member, window, taps| Input {
            member,
            excerpt: measurements.excerpt(group, member, window),
            taps,
            dtype: network.facts(member.name).map_or(DType::F32, |facts| facts.dtype),
            format: options.format,
        };
        let trial = |(gemm, member): (&Gemm, &'a Member)| {
            let input = input(member, Window::of(network, gemm), gemm.weights.taps());
            let mean = (options.corrects_bias && network.bias(gemm).is_some())
                .then(|| input.excerpt.mean_patch(&measurements.means(group, member)));
            let weights = gemm.weights.thinned(OUTPUTS)?;
            let exact = weights.matrix()?.apply(&input.excerpt.patches);
            anyhow::Ok(Trial { input, mean, weights, exact })
        };
        let others = group.members.iter().filter(|member| !member.others.is_empty());
        Ok(Self {
            gemms: group.gemms().map(trial).try_collect()?,
            others: others.map(|member| input(member, Window::default(), 1)).collect(),
        })
    }

    pub fn run(&self, scales: &Scales) -> Result<Outcome> {
        let of_other = |input: &Input| {
            let factors = input.factors(scales);
            let restored =
                izip!(input.rounded(scales), factors.iter().cycle()).map(|(value, factor)| value * factor);
            error_over_variance(restored, &input.excerpt.patches, factors.len())
        };
        let (errors, corrections): (Vec<_>, _) =
            self.gemms.iter().map(|trial| trial.run(scales)).collect::<Result<_>>()?;
        Ok(Outcome { error: errors.into_iter().chain(self.others.iter().map(of_other)).sum(), corrections })
    }
}

/// The squared error of `values` over the variance of `exact`, whose rows have `width` channels.
fn error_over_variance(values: impl Iterator<Item = f32>, exact: &[f32], width: usize) -> f64 {
    let (mut error, mut squares, mut sums) = (0.0, 0.0, vec![0.0; width]);
    for (value, &exact, channel) in izip!(values, exact, (0..width).cycle()) {
        error += f64::from(value - exact).powi(2);
        squares += f64::from(exact).powi(2);
        sums[channel] += f64::from(exact);
    }
    let of_means = sums.iter().map(|sum| sum * sum).sum::<f64>() / (exact.len() / width) as f64;
    error / (squares - of_means).max(1e-6 * squares).max(1e-60)
}
