//! The one definition of a relative error: the norm of the differences over the norm of the reference.

/// Sums of squares over pairs of a value and its reference. Collect pairs into one, or [add](Self::add) them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Difference {
    /// The sum of the squared differences.
    pub error_squares: f64,
    /// The sum of the squares of the finite references.
    pub reference_squares: f64,
}

impl Difference {
    /// Counts a pair, and returns its absolute error. That is zero for equal infinities and for two NaNs,
    /// and infinite for any other pair that is not finite.
    #[inline]
    pub fn add(&mut self, value: f64, reference: f64) -> f64 {
        let error = match (value - reference).abs() {
            _ if value == reference || value.is_nan() && reference.is_nan() => 0.0,
            error if error.is_nan() => f64::INFINITY,
            error => error,
        };
        self.error_squares += error * error;
        self.reference_squares += if reference.is_finite() { reference * reference } else { 0.0 };
        error
    }

    /// Zero if all pairs agree, and otherwise infinite beside a reference of zeros.
    pub fn relative_error(&self) -> f64 {
        if self.error_squares == 0.0 { 0.0 } else { (self.error_squares / self.reference_squares).sqrt() }
    }
}

impl FromIterator<(f64, f64)> for Difference {
    fn from_iter<Pairs: IntoIterator<Item = (f64, f64)>>(pairs: Pairs) -> Self {
        let mut sums = Self::default();
        pairs.into_iter().for_each(|(value, reference)| _ = sums.add(value, reference));
        sums
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_disagreement_that_is_not_finite_makes_the_error_infinite() {
        const INF: f64 = f64::INFINITY;
        for (pairs, wanted) in [
            (&[(3.0, 3.0), (5.0, 4.0)][..], 0.2),
            (&[(5.0, 4.0), (-INF, -INF), (f64::NAN, f64::NAN)], 0.25),
            (&[(0.0, 0.0)], 0.0),
            (&[(1.0, 0.0)], INF),
            (&[(f64::NAN, 1.0)], INF),
            (&[(1.0, 1.0), (1.0, INF)], INF),
        ] {
            assert_eq!(pairs.iter().copied().collect::<Difference>().relative_error(), wanted, "{pairs:?}");
        }
    }
}
