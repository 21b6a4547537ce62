//! Rounds a matrix to 4-bit codes, in blocks along the summed axis that each have a scale and a zero point.
//!
//! A block's range is the one whose error is least, with each weight's error counted by how large its input usually is.

use itertools::{Itertools, izip};
use rayon::prelude::*;
use truexec_tensor::{DType, Scalar};

const MAX_CODE: f32 = 15.0;
/// The shares of a block's range that are tried. Clipping its extremes leaves finer steps for the rest.
const CLIPPINGS: [f32; 7] = [1.0, 0.96, 0.92, 0.88, 0.84, 0.78, 0.7];
/// The powers of an input's size that are tried as its weights' factor.
const STRENGTHS: [f32; 6] = [0.0, 0.15, 0.3, 0.45, 0.6, 0.8];
/// The columns that a strength is tried on.
const TRIED_COLUMNS: usize = 96;
/// Keeps the activations, which are divided by the factor, well within FP16's range.
const MAX_FACTOR: f32 = 16.0;

/// Weights with a row for each column of the result.
pub struct Matrix {
    pub values: Vec<f32>,
    /// The length of a row.
    pub k: usize,
}

/// A rounded [`Matrix`], in its order.
#[derive(Default)]
pub struct Rounded {
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
    pub zeros: Vec<u8>,
}

/// The numbers that a block's codes stand for.
#[derive(Clone, Copy)]
struct Grid {
    scale: f32,
    zero: f32,
}

impl Grid {
    fn code(self, weight: f32) -> f32 {
        // Adding and taking away 2^23 rounds without a call, so that the loops around this are vectorized.
        (weight / self.scale + self.zero).clamp(0.0, MAX_CODE) + 8_388_608.0 - 8_388_608.0
    }

    fn error(self, block: &[f32], importance: &[f32]) -> f32 {
        let miss = |weight: f32| (self.code(weight) - self.zero) * self.scale - weight;
        izip!(block, importance).map(|(&weight, importance)| importance * miss(weight).powi(2)).sum()
    }

    /// The scale that suits the present codes best, by least squares.
    fn refitted(self, block: &[f32], importance: &[f32]) -> Self {
        let (mut along, mut squares) = (0.0, 0.0);
        for (&weight, importance) in izip!(block, importance) {
            let steps = self.code(weight) - self.zero;
            (along, squares) = (along + importance * steps * weight, squares + importance * steps * steps);
        }
        Self { scale: Some(along / squares).filter(|scale| scale.is_normal()).unwrap_or(self.scale), ..self }
    }

    /// With a share of one, what rounding to nearest takes: the range of `block`, and zero.
    fn spanning(block: &[f32], share: f32) -> Self {
        let (low, high) = block.iter().fold((0f32, 0f32), |(low, high), &x| (low.min(x), high.max(x)));
        let whole = Some((high - low) / MAX_CODE).filter(|scale| scale.is_normal()).unwrap_or(1.0);
        Self { scale: share * whole, zero: (-low / whole).round_ties_even() }
    }

    fn best(block: &[f32], importance: &[f32]) -> Self {
        let tried = CLIPPINGS.map(|share| Self::spanning(block, share).refitted(block, importance));
        let errors = tried.map(|grid| grid.error(block, importance));
        tried[errors.iter().position_min_by(|a, b| a.total_cmp(b)).unwrap_or(0)]
    }
}

impl Matrix {
    /// `importance` is the mean square of each input. The scales are exact in `dtype`.
    pub fn round(&self, block: usize, importance: &[f32], dtype: DType) -> Rounded {
        let round_row = |row: &[f32]| {
            let mut rounded = Rounded::default();
            for (weights, importance) in row.chunks(block).zip(importance.chunks(block)) {
                let best = Grid::best(weights, importance);
                let stored = Scalar::Float(best.scale.into()).cast(dtype).to_f64() as f32;
                // Weights that are too small for any scale of the type become zeros.
                let grid = Grid { scale: if stored == 0.0 { 1.0 } else { stored }, ..best };
                rounded.codes.extend(weights.iter().map(|&weight| grid.code(weight) as u8));
                rounded.scales.push(grid.scale);
                rounded.zeros.push(grid.zero as u8);
            }
            rounded
        };
        let mut all = Rounded::default();
        for row in self.values.par_chunks(self.k).map(round_row).collect::<Vec<_>>() {
            all.codes.extend(row.codes);
            all.scales.extend(row.scales);
            all.zeros.extend(row.zeros);
        }
        all
    }

    /// Multiplies the weights of each input by its factor.
    pub fn scale(&mut self, factors: &[f32]) {
        izip!(&mut self.values, factors.iter().cycle()).for_each(|(weight, factor)| *weight *= factor);
    }

    /// The error of some columns, as that of all, if the inputs are divided by `factors` and the weights multiplied.
    fn error_with(&self, block: usize, importance: &[f32], factors: &[f32]) -> f32 {
        let (importance, step) =
            (divided(importance, factors), (self.values.len() / self.k / TRIED_COLUMNS).max(1));
        let of_row = |row: &[f32]| {
            let scaled = izip!(row, factors).map(|(weight, factor)| weight * factor).collect_vec();
            let blocks = scaled.chunks(block).zip(importance.chunks(block));
            blocks
                .map(|(block, importance)| Grid::best(block, importance).error(block, importance))
                .sum::<f32>()
        };
        step as f32 * self.values.chunks(self.k).step_by(step).map(of_row).sum::<f32>()
    }
}

/// The mean squares of inputs that are divided by `factors`.
pub fn divided(importance: &[f32], factors: &[f32]) -> Vec<f32> {
    izip!(importance, factors).map(|(importance, factor)| importance / (factor * factor)).collect()
}

/// Activation-aware factors, as in AWQ, for `matrices` that share their input: the weights of a large input grow, and
/// so are rounded more finely. There are none if no factors lower the error.
pub fn factors(matrices: &[&Matrix], block: usize, importance: &[f32]) -> Option<Vec<f32>> {
    let sizes = importance.iter().map(|square| square.sqrt().max(1e-6)).collect_vec();
    let typical = (sizes.iter().map(|size| size.ln()).sum::<f32>() / sizes.len() as f32).exp();
    let factor =
        |size: f32, strength: f32| (size / typical).powf(strength).clamp(1.0 / MAX_FACTOR, MAX_FACTOR);
    let tried = STRENGTHS.map(|strength| sizes.iter().map(|&size| factor(size, strength)).collect_vec());
    let error = |factors: &Vec<f32>| {
        matrices.iter().map(|matrix| matrix.error_with(block, importance, factors)).sum()
    };
    let errors: Vec<f32> = tried.par_iter().map(error).collect();
    let best = errors.iter().position_min_by(|a, b| a.total_cmp(b)).filter(|&best| best > 0)?;
    tried.into_iter().nth(best)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_error_is_below_that_of_rounding_to_nearest() {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..100 {
            let block = (0..32).map(|_| (random.f32() - 0.5) * random.f32()).collect_vec();
            let importance = (0..32).map(|_| random.f32().powi(4)).collect_vec();
            let [best, nearest] = [Grid::best(&block, &importance), Grid::spanning(&block, 1.0)];
            assert!(best.error(&block, &importance) <= nearest.error(&block, &importance));
        }
    }

    #[test]
    fn a_block_of_zeros_stays_zero() {
        let rounded = Matrix { values: vec![0.0; 32], k: 32 }.round(32, &[1.0; 32], DType::F16);
        assert_eq!((rounded.codes, rounded.zeros, rounded.scales), (vec![0; 32], vec![0], vec![1.0]));
    }
}
