//! Chooses a group's range and smoothing, by the error that they cause in the outputs of its readers.
//!
//! The error is first worked out from the statistics of all samples, with rounding taken as independent
//! noise. Smoothing that looks worthwhile by that is kept only if a trial on real inputs bears it out.

use crate::calibrator::squared_error;
use crate::network::Network;
use crate::placement::{Group, Member};
use crate::statistics::{Channel, Histogram};
use crate::trial::{Outcome, Trials};
use crate::weights::{Matrix, greater, representable};
use crate::{Calibrator, Format, Options, Smoothing};
use anyhow::Result;
use itertools::{Itertools, izip};
use truexec_tensor::DType;

const STRENGTHS: [f32; 5] = [0.5, 0.6, 0.7, 0.8, 0.9];
/// Smoothing costs a multiplication at run time, so it must cut the squared error to this share.
const WORTHWHILE: f64 = 0.7;
/// It must also save this much of a reader's variance, which is what rounding costs a well-behaved layer.
const MIN_SAVING: f64 = 3e-4;
/// A channel that the samples left almost idle may wake up, so none counts as less than this share of the median.
const QUIETEST: f32 = 0.25;

/// How a group's activations become 8-bit numbers.
pub struct Scales {
    /// The magnitude, after smoothing, that becomes the largest 8-bit number.
    pub range: f32,
    /// What each channel is divided by, and the weights that read it are multiplied by.
    pub factors: Vec<f32>,
    /// The strength of the smoothing, unless all factors are one.
    pub strength: Option<f32>,
}

impl Scales {
    pub fn plain(range: f32, channels: usize) -> Self {
        Self { range, factors: vec![1.0; channels], strength: None }
    }
}

/// A quantized GEMM that reads the group.
struct Reader<'a> {
    member: &'a Member<'a>,
    matrix: Matrix<'a>,
    taps: usize,
    /// The sum of the variances of its outputs, against which its error is measured.
    signal: f64,
}

struct Chooser<'a> {
    options: &'a Options,
    channels: &'a [&'a Channel],
    readers: Vec<Reader<'a>>,
    /// What of each channel's mean square a rounded weight turns into an error.
    powers: Vec<f64>,
    /// The error that a unit of noise in each channel causes.
    importance: Vec<f64>,
}

/// The scales to use, and how they did in the trials.
pub fn choose(
    network: &Network,
    group: &Group,
    channels: &[&Channel],
    trials: &Trials,
    options: &Options,
) -> Result<(Scales, Outcome)> {
    let chooser = Chooser::new(group, channels, options)?;
    let dtype = network.facts(group.members[0].name).map_or(DType::F32, |facts| facts.dtype);
    let smoothed = |maxima: &_, strength| chooser.judge(factors(maxima, strength, dtype), Some(strength));
    let tried = |scales| trials.run(&scales).map(|outcome| (scales, outcome));
    if let Smoothing::Strength(strength) = options.smoothing {
        return tried(smoothed(&chooser.maxima(group), strength).0);
    }
    let (plain, estimate) = chooser.judge(vec![1.0; group.channels], None);
    let plain = tried(plain)?;
    // Weights that several nodes share would have to be stored again for each.
    let shares_weights =
        group.gemms().any(|(gemm, _)| network.readers(&network.node(gemm.node).inputs[1]).len() > 1);
    if options.smoothing == Smoothing::Off || options.format != Format::Int8 || shares_weights {
        return Ok(plain);
    }
    let maxima = chooser.maxima(group);
    let worthwhile = (WORTHWHILE * estimate).min(estimate - MIN_SAVING * chooser.readers.len().max(1) as f64);
    let candidates = STRENGTHS.into_iter().map(|strength| smoothed(&maxima, strength));
    for (scales, _) in
        candidates.filter(|(_, error)| *error < worthwhile).sorted_by(|a, b| a.1.total_cmp(&b.1))
    {
        let candidate = tried(scales)?;
        if candidate.1.error < plain.1.error {
            return Ok(candidate);
        }
    }
    Ok(plain)
}

/// SmoothQuant's factors, from each channel's largest activation and weight, with a median of one.
fn factors((activations, weights): &(Vec<f32>, Vec<f32>), strength: f32, dtype: DType) -> Vec<f32> {
    let factor = |(activation, weight): (&f32, &f32)| activation.powf(strength) / weight.powf(1.0 - strength);
    let factors = activations.iter().zip(weights).map(factor).collect_vec();
    let usual = median(&factors);
    // The model holds the inverse, so that is what must be exact.
    factors.iter().map(|factor| 1.0 / representable((usual / factor).clamp(1e-4, 1e4), dtype)).collect()
}

/// The median of the positive values, or one if there are none.
fn median(values: &[f32]) -> f32 {
    let sorted = values.iter().copied().filter(|&value| value > 0.0).sorted_by(f32::total_cmp).collect_vec();
    sorted.get(sorted.len() / 2).copied().unwrap_or(1.0)
}

impl<'a> Chooser<'a> {
    fn new(group: &'a Group, channels: &'a [&'a Channel], options: &'a Options) -> Result<Self> {
        let variance = |channel: &&Channel| {
            (channel.mean_square() - channel.mean().powi(2)).max(1e-6 * channel.mean_square())
        };
        let variances = channels.iter().map(variance).collect_vec();
        let mut importance = vec![0.0; channels.len()];
        let mut read = |member: &Member, energies: &[f32]| {
            let pairs = || member.channels.iter().copied().zip(energies.iter().copied().map(f64::from));
            let signal = pairs().map(|(channel, energy)| variances[channel] * energy).sum::<f64>().max(1e-60);
            pairs().for_each(|(channel, energy)| importance[channel] += energy / signal);
            signal
        };
        let mut readers = Vec::new();
        for (gemm, member) in group.gemms() {
            let matrix = gemm.weights.matrix()?;
            let signal = read(member, &matrix.input_energies());
            readers.push(Reader { member, matrix, taps: gemm.weights.taps(), signal });
        }
        for member in group.members.iter().filter(|member| !member.others.is_empty()) {
            read(member, &vec![1.0; member.channels.len()]);
        }
        let powers = if options.corrects_bias {
            variances
        } else {
            channels.iter().map(|channel| channel.mean_square()).collect()
        };
        Ok(Self { options, channels, readers, powers, importance })
    }

    /// Each channel's largest activation and weight.
    fn maxima(&self, group: &Group) -> (Vec<f32>, Vec<f32>) {
        let mut weights = vec![0.0; self.channels.len()];
        for reader in &self.readers {
            for (&channel, weight) in reader.member.channels.iter().zip(reader.matrix.input_maxima()) {
                weights[channel] = greater(weights[channel], weight);
            }
        }
        let floored = |values: Vec<f32>| {
            let of_source = |source: &Member| {
                let own = source.select(&values);
                let floor = QUIETEST * median(&own);
                own.into_iter().map(move |value| value.max(floor))
            };
            group.sources().flat_map(of_source).collect()
        };
        (floored(self.channels.iter().map(|channel| channel.amax).collect()), floored(weights))
    }

    /// The scales that go with `factors`, and the squared error of the readers over their variance.
    fn judge(&self, factors: Vec<f32>, strength: Option<f32>) -> (Scales, f64) {
        let (format, calibrator) = (self.options.format, self.options.effective_calibrator());
        let squared = |factor: &f32| f64::from(*factor).powi(2);
        let weights =
            self.importance.iter().zip(&factors).map(|(importance, factor)| importance * squared(factor));
        let weighted = Histogram::new(self.channels, &factors, &weights.collect_vec());
        let range = match calibrator {
            Calibrator::Mse | Calibrator::Max => calibrator.range(&weighted, format),
            _ => {
                calibrator.range(&Histogram::new(self.channels, &factors, &vec![1.0; factors.len()]), format)
            }
        };
        let of_weights = |Reader { member, matrix, taps, signal }: &Reader| {
            let factors = member.select(&factors);
            let power =
                izip!(member.select(&self.powers), &factors).map(|(power, factor)| power / squared(factor));
            let noise =
                matrix.output_maxima(&factors).into_iter().map(|range| format.noise(range / 4.0, range));
            power.sum::<f64>() * *taps as f64 * noise.sum::<f64>() / signal
        };
        let error =
            squared_error(&weighted, range, format) + self.readers.iter().map(of_weights).sum::<f64>();
        (Scales { range, factors, strength }, error)
    }
}
