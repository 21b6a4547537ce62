//! The complementary error function, to its type's relative precision. `1 - erf(x)` has no digits left from 4 on.

use crate::expr::Expr;
use itertools::Itertools;
use std::f64::consts::PI;
use truexec_tensor::DType;

/// From about here on, `erfc` is below the smallest normal `F64`.
const MAX_ARGUMENT: f64 = 26.5;
/// `t = 2 / (2 + |x|)` runs from this to one.
const MIN_T: f64 = 2.0 / (2.0 + MAX_ARGUMENT);

/// `exp(-x²) t s(t)`, where `s` is smooth and near one, so that a short Chebyshev series gives it.
pub fn erfc(x: Expr) -> Expr {
    let coefficients = chebyshev_coefficients(if x.dtype() == DType::F64 { 24 } else { 11 });
    let t = 2.0 / (x.abs().min(MAX_ARGUMENT) + 2.0);
    let twice_u = (t - (1.0 + MIN_T) / 2.0) * (4.0 / (1.0 - MIN_T));
    // Clenshaw's recurrence.
    let (mut next, mut after_next) = (x.number(0), x.number(0));
    for &coefficient in coefficients[1..].iter().rev() {
        (next, after_next) = (twice_u * next - after_next + coefficient, next);
    }
    let tail = (twice_u * 0.5 * next - after_next + coefficients[0] / 2.0) * t * (-x * x).exp();
    (2.0 - tail).when(x.lt(0.0), tail)
}

/// The coefficients that interpolate `s` at `count` Chebyshev nodes.
fn chebyshev_coefficients(count: usize) -> Vec<f64> {
    let angles = (0..count).map(|node| PI * (node as f64 + 0.5) / count as f64).collect_vec();
    let smooth = |angle: f64| {
        let t = (1.0 + MIN_T + angle.cos() * (1.0 - MIN_T)) / 2.0;
        let x = 2.0 / t - 2.0;
        libm::erfc(x) * (x * x).exp() / t
    };
    let coefficient = |degree: usize| {
        let terms = angles.iter().map(|&angle| smooth(angle) * (degree as f64 * angle).cos());
        2.0 / count as f64 * terms.sum::<f64>()
    };
    (0..count).map(coefficient).collect()
}
