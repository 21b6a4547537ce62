//! The complementary error function, to its type's relative precision. `1 - erf(x)` has no digits left from 4 on.

use crate::expr::Expr;
use itertools::{Itertools, izip};
use std::f64::consts::PI;
use truexec_tensor::DType;

/// From about here on, `erfc` is below the smallest normal `F64`.
const MAX_ARGUMENT: f64 = 26.5;
/// Up to there, `t = 2 / (2 + |x|)` lies between this and one. `u` is `t` stretched to run from -1 to 1.
const MIN_T: f64 = 2.0 / (2.0 + MAX_ARGUMENT);

/// `exp(-x²) t s(u)`, where `s` is so smooth that a short polynomial gives it.
pub fn erfc(x: Expr) -> Expr {
    let coefficients = interpolating_polynomial(if x.dtype() == DType::F64 { 24 } else { 10 });
    let shifted = x.abs() + 2.0;
    let u = 4.0 / (1.0 - MIN_T) / shifted - (1.0 + MIN_T) / (1.0 - MIN_T);
    let (&highest, lower) = coefficients.split_last().expect("there are coefficients");
    let smooth = lower.iter().rfold(x.number(highest), |sum, &coefficient| sum * u + coefficient);
    // `erfc(-x) = 2 - erfc(x)`. The polynomial is read once, so that all of this stays in one kernel.
    let by_sign = |negative: f64, positive: f64| x.number(negative).when(x.lt(0.0), positive);
    smooth * (-(x * x)).exp() * (by_sign(-2.0, 2.0) / shifted) + by_sign(2.0, 0.0)
}

/// The coefficients, from the constant up, that interpolate `s` at `count` Chebyshev nodes.
fn interpolating_polynomial(count: usize) -> Vec<f64> {
    let angles = (0..count).map(|node| PI * (node as f64 + 0.5) / count as f64).collect_vec();
    let smooth = |angle: f64| {
        let t = (1.0 + MIN_T + angle.cos() * (1.0 - MIN_T)) / 2.0;
        let x = 2.0 / t - 2.0;
        libm::erfc(x) * (x * x).exp() / t
    };
    let monomial = |power: usize| (0..=count).map(|k| f64::from(u8::from(k == power))).collect_vec();
    // `T(n + 1) = 2 u T(n) - T(n - 1)`, which holds from the start since `T(-1) = T(1) = u`.
    let (mut previous, mut chebyshev, mut sum) = (monomial(1), monomial(0), vec![0.0; count]);
    for degree in 0..count {
        let projection: f64 = angles.iter().map(|&angle| smooth(angle) * (degree as f64 * angle).cos()).sum();
        let weight = projection / count as f64 * if degree == 0 { 1.0 } else { 2.0 };
        izip!(&mut sum, &chebyshev).for_each(|(sum, term)| *sum += weight * term);
        let next = izip!([0.0].iter().chain(&chebyshev), &previous)
            .map(|(own, before)| 2.0 * own - before)
            .collect();
        previous = std::mem::replace(&mut chebyshev, next);
    }
    sum
}
