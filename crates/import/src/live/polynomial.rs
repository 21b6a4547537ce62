//! Polynomials over run-time integers, in a normal form: sizes that are equal for all values are spelled alike.

use itertools::{Itertools, iproduct};
use std::collections::BTreeMap;
use std::ops::{Add, Mul};
use truexec_ir::Value;

/// The least and the greatest value of an integer. An end of `i64` means that it is not known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interval {
    pub min: i64,
    pub max: i64,
}

impl Interval {
    pub const ANY: Self = Self { min: i64::MIN, max: i64::MAX };
    pub const FLAG: Self = Self { min: 0, max: 1 };

    pub fn point(value: i64) -> Self {
        Self { min: value, max: value }
    }

    /// The least interval that holds both.
    pub fn hull(self, other: Self) -> Self {
        Self { min: self.min.min(other.min), max: self.max.max(other.max) }
    }

    /// The range of a function that is monotonic in each argument.
    pub fn through(self, other: Self, function: fn(i64, i64) -> i64) -> Self {
        let corners = iproduct!([self.min, self.max], [other.min, other.max]);
        let first = Self::point(function(self.min, other.min));
        corners.fold(first, |all, (a, b)| all.hull(Self::point(function(a, b))))
    }
}

/// The coefficient of each product of atoms. An atom is a scalar of the graph that is not looked into.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Polynomial(BTreeMap<Vec<Value>, i64>);

impl Polynomial {
    pub fn constant(value: i64) -> Self {
        Self::of_terms([(Vec::new(), value)])
    }

    pub fn atom(value: Value) -> Self {
        Self::of_terms([(vec![value], 1)])
    }

    fn of_terms(terms: impl IntoIterator<Item = (Vec<Value>, i64)>) -> Self {
        let mut sums = BTreeMap::<_, i64>::new();
        for (mut atoms, coefficient) in terms {
            atoms.sort_unstable();
            let sum = sums.entry(atoms).or_default();
            *sum = sum.saturating_add(coefficient);
        }
        sums.retain(|_, sum| *sum != 0);
        Self(sums)
    }

    pub fn terms(&self) -> impl Iterator<Item = (&[Value], i64)> {
        self.0.iter().map(|(atoms, &coefficient)| (&atoms[..], coefficient))
    }

    /// The quotient, if `divisor` is one term that divides each of this one's.
    pub fn exact_quotient(&self, divisor: &Self) -> Option<Self> {
        let (factors, by) = divisor.terms().exactly_one().ok()?;
        let divided = |(atoms, coefficient): (&[Value], i64)| {
            let mut rest = atoms.to_vec();
            for factor in factors {
                rest.remove(rest.iter().position(|atom| atom == factor)?);
            }
            (coefficient.checked_rem(by)? == 0).then(|| (rest, coefficient / by))
        };
        self.terms().map(divided).collect::<Option<Vec<_>>>().map(Self::of_terms)
    }

    /// Bounds on its value. Each atom is counted from its own minimum, which shows that `n * n - n` is never negative.
    pub fn range(&self, range_of: impl Fn(Value) -> Interval) -> Interval {
        let origin = |atom: Value| range_of(atom).min.max(0);
        let moved = |term: Self, &atom: &Value| term * (Self::atom(atom) + Self::constant(origin(atom)));
        let terms =
            self.terms().map(|(atoms, coefficient)| atoms.iter().fold(Self::constant(coefficient), moved));
        let scaled = |range: Interval, &atom: &Value| {
            let own = range_of(atom).through(Interval::point(origin(atom)), i64::saturating_sub);
            range.through(own, i64::saturating_mul)
        };
        let whole = terms.fold(Self::default(), Add::add);
        let ranges =
            whole.terms().map(|(atoms, coefficient)| atoms.iter().fold(Interval::point(coefficient), scaled));
        ranges.fold(Interval::point(0), |sum, range| sum.through(range, i64::saturating_add))
    }
}

impl Add for Polynomial {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::of_terms(self.0.into_iter().chain(other.0))
    }
}

impl Mul for Polynomial {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        let pairs = iproduct!(&self.0, &other.0);
        Self::of_terms(
            pairs.map(|((left, a), (right, b))| ([&left[..], right].concat(), a.saturating_mul(*b))),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_polynomials_are_spelled_alike_and_have_tight_ranges() {
        let (n, number) = (|| Polynomial::atom(Value(0)), Polynomial::constant);
        let product = n() * (n() + number(-1));
        assert_eq!(product, n() * n() + n() * number(-1));
        assert_eq!(product.range(|_| Interval { min: 1, max: 10 }), Interval { min: 0, max: 90 });
        assert_eq!(product.exact_quotient(&n()), Some(n() + number(-1)));
        assert_eq!(product.exact_quotient(&number(2)), None);
    }
}
