//! Functions of `f32` without branches or calls, so that a loop over them is vectorized.
//!
//! Each is within a few units in the last place, and passes NaN through. They use FMAs, which are instructions only
//! where the processor's features are known, as within [`map_in_place`].

use rten_simd::{Isa, SimdOp};

/// Adding this leaves a small float's nearest integer, ties to even, in the low bits of the sum.
pub const ROUNDER: f32 = 12_582_912.0;

/// Sums the even and the odd powers apart, which halves the chain of instructions that wait for each other.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sums = [0.0; 2];
    for k in (1..N).rev() {
        sums[k % 2] =
            if k + 2 < N { f32::mul_add(sums[k % 2], x * x, coefficients[k]) } else { coefficients[k] };
    }
    coefficients[0] + sums[1].mul_add(x, sums[0] * (x * x))
}

/// `exp(x)` as a number near one, and the power of two that it is multiplied by.
#[inline(always)]
fn exp_in_parts(x: f32) -> (f32, i32) {
    // ln 2 in two parts, the first of which has few enough bits to be multiplied exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const MINIMAX: [f32; 6] = [1.0, 0.999_999_7, 0.499_991_5, 0.166_676_37, 0.041_897_975, 0.008_290_307];
    let shifted = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let (whole, exponent) = (shifted - ROUNDER, shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32);
    (polynomial(whole.mul_add(-LN_2[1], whole.mul_add(-LN_2[0], x)), MINIMAX), exponent)
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) << 23) as u32)
}

#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let (near_one, exponent) = exp_in_parts(x.clamp(-104.0, 89.0));
    // Two factors reach the subnormal numbers and infinity, which one cannot. Masked scores take the
    // zero, which is faster than underflowing to it.
    let last = if x <= -104.0 { 0.0 } else { power_of_two(exponent.wrapping_sub(exponent >> 1)) };
    near_one * power_of_two(exponent >> 1) * last
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    // At 89 the power is infinite, and so the result is zero.
    let (near_one, exponent) = exp_in_parts((-x).clamp(-87.0, 89.0));
    1.0 / near_one.mul_add(power_of_two(exponent), 1.0)
}

/// `2 atanh(x)`, by its series, for an `x` of at most 1/4.
#[inline(always)]
fn twice_small_atanh(x: f32) -> f32 {
    x * polynomial(x * x, [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0, 2.0 / 11.0])
}

#[inline(always)]
pub fn log(x: f32) -> f32 {
    let (normal, bias) = if x < f32::MIN_POSITIVE { (x * power_of_two(24), 24) } else { (x, 0) };
    // The mantissa lies between the roots of 1/2 and 2.
    let exponent = (normal.to_bits().wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits()) as i32) >> 23;
    let mantissa = f32::from_bits(normal.to_bits().wrapping_sub((exponent << 23) as u32));
    let of_mantissa = twice_small_atanh((mantissa - 1.0) / (mantissa + 1.0));
    let special = if x == 0.0 { f32::NEG_INFINITY } else { x };
    let finite = ((exponent - bias) as f32).mul_add(std::f32::consts::LN_2, of_mantissa);
    let of_positive = if x > 0.0 && x < f32::INFINITY { finite } else { special };
    if x < 0.0 { f32::NAN } else { of_positive }
}

#[inline(always)]
pub fn atanh(x: f32) -> f32 {
    0.5 * if x.abs() < 0.25 { twice_small_atanh(x) } else { log((1.0 + x) / (1.0 - x)) }
}

/// Up to here, three parts of π reduce an angle exactly enough.
pub const MAX_ANGLE: f32 = 1e5;

/// The sine of `x` plus `half_turns` times π, which is 0 or 0.5.
#[inline(always)]
pub fn sine(x: f32, half_turns: f32) -> f32 {
    const PI: [f32; 3] = [std::f32::consts::PI, -8.742_278e-8, -3.430_249e-15];
    const TAYLOR: [f32; 7] = [
        1.0,
        -1.0 / 6.0,
        1.0 / 120.0,
        -1.0 / 5040.0,
        1.0 / 362_880.0,
        -1.0 / 39_916_800.0,
        1.0 / 6_227_020_800.0,
    ];
    let shifted = x.mul_add(std::f32::consts::FRAC_1_PI, half_turns) + ROUNDER;
    let turns = shifted - ROUNDER - half_turns;
    let angle = turns.mul_add(-PI[2], turns.mul_add(-PI[1], turns.mul_add(-PI[0], x)));
    // Each odd multiple of π turns the sign.
    f32::from_bits((angle * polynomial(angle * angle, TAYLOR)).to_bits() ^ (shifted.to_bits() << 31))
}

/// Applies `function` to each of `values`, with the processor's widest instructions.
pub fn map_in_place(values: &mut [f32], function: impl Fn(f32) -> f32) {
    struct Map<'a, F>(&'a mut [f32], F);

    impl<F: Fn(f32) -> f32> SimdOp for Map<'_, F> {
        type Output = ();

        #[inline(always)]
        fn eval<I: Isa>(self, _: I) {
            for value in self.0 {
                *value = self.1(*value);
            }
        }
    }

    Map(values, function).dispatch();
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    const TAYLOR: [f32; 6] = [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0, -1382.0 / 155_925.0];
    let far = (1.0 - 2.0 / (exp(2.0 * x.abs()) + 1.0)).copysign(x);
    if x.abs() < 0.375 { x * polynomial(x * x, TAYLOR) } else { far }
}

/// The Taylor series near zero, and formula 7.1.26 of Abramowitz and Stegun elsewhere.
#[inline(always)]
pub fn erf(x: f32) -> f32 {
    const TAYLOR: [f32; 7] = [1.0, -1.0 / 3.0, 0.1, -1.0 / 42.0, 1.0 / 216.0, -1.0 / 1320.0, 1.0 / 9360.0];
    const TAIL: [f32; 5] = [0.254_829_6, -0.284_496_72, 1.421_413_8, -1.453_152_1, 1.061_405_4];
    let size = x.abs().clamp(0.0, 5.0);
    let t = 1.0 / (1.0 + 0.327_591_1 * size);
    let far = (1.0 - t * polynomial(t, TAIL) * exp(-size * size)).copysign(x);
    if size < 0.625 { x * std::f32::consts::FRAC_2_SQRT_PI * polynomial(x * x, TAYLOR) } else { far }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(ours: fn(f32) -> f32, exact: fn(f64) -> f64) {
        let sweep = (-110_000..110_000).map(|step| step as f32 / 1000.0);
        for x in sweep.chain([1e-42, 1e-20, -1e30, f32::MAX, f32::INFINITY, f32::NEG_INFINITY]) {
            let (got, wanted) = (ours(x), exact(x.into()) as f32);
            let allowed = 5.0 * f32::EPSILON * wanted.abs() + f32::MIN_POSITIVE;
            let is_same = got == wanted || got.is_nan() && wanted.is_nan();
            assert!(is_same || (got - wanted).abs() <= allowed, "at {x}: {got}, not {wanted}");
        }
        assert!(ours(f32::NAN).is_nan());
    }

    #[test]
    fn functions_are_within_a_few_units_in_the_last_place() {
        check(exp, f64::exp);
        check(tanh, f64::tanh);
        check(erf, libm::erf);
        check(log, f64::ln);
        check(atanh, libm::atanh);
        check(sigmoid, |x| 1.0 / (1.0 + (-x).exp()));
    }

    #[test]
    fn so_are_the_sine_and_the_cosine_up_to_the_max_angle() {
        for x in (-100_000..=100_000).flat_map(|step| [1e-3, 0.999_37].map(|unit| step as f32 * unit)) {
            for (got, wanted) in [(sine(x, 0.0), f64::from(x).sin()), (sine(x, 0.5), f64::from(x).cos())] {
                assert!(
                    (f64::from(got) - wanted).abs() <= 4e-7 * wanted.abs(),
                    "at {x}: {got}, not {wanted}"
                );
            }
        }
    }
}
