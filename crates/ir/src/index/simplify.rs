//! Division, remainder and clamping, simplified with the help of ranges.
//!
//! These rules are why a chain of reshapes and transposes ends as a plain strided address.

use super::{Atom, Index};

impl Index {
    /// The quotient, rounded down.
    pub fn floor_div(&self, divisor: usize) -> Self {
        let divisor = divisor.max(1) as i64;
        let (quotient, rest) = self.split(divisor);
        if rest.range().1 < divisor {
            return quotient;
        }
        if let Some((unit, high, _)) = rest.split_at_factor_of(divisor) {
            return quotient + high.floor_div((divisor / unit) as usize);
        }
        quotient
            + match (&rest.terms[..], rest.offset) {
                ([(Atom::Div(inner, first), 1)], offset) => {
                    (inner.clone() + offset * first).floor_div((first * divisor) as usize)
                }
                ([(Atom::Mod(inner, size), 1)], 0) if size % divisor == 0 => {
                    inner.floor_div(divisor as usize).modulo((size / divisor) as usize)
                }
                _ => Atom::Div(rest, divisor).into(),
            }
    }

    /// The remainder of [`Index::floor_div`], which is never negative.
    pub fn modulo(&self, divisor: usize) -> Self {
        let divisor = divisor.max(1) as i64;
        let (_, rest) = self.split(divisor);
        if rest.range().1 < divisor {
            return rest;
        }
        if let Some((unit, high, low)) = rest.split_at_factor_of(divisor) {
            return high.modulo((divisor / unit) as usize) * unit + low;
        }
        match (&rest.terms[..], rest.offset) {
            ([(Atom::Mod(inner, size), 1)], offset) if size % divisor == 0 => {
                (inner.clone() + offset).modulo(divisor as usize)
            }
            _ => Atom::Mod(rest, divisor).into(),
        }
    }

    /// The nearest value in `0..size`.
    pub fn clamped(&self, size: usize) -> Self {
        let ((min, max), last) = (self.range(), size as i64 - 1);
        if self.is_within(size) {
            self.clone()
        } else if max <= 0 || last <= 0 {
            Self::default()
        } else if min >= last {
            last.into()
        } else {
            Atom::Clamp(self.clone(), size as i64).into()
        }
    }

    /// Writes this as `quotient * divisor + rest`, where the least value of `rest` is in `0..divisor`.
    fn split(&self, divisor: i64) -> (Self, Self) {
        let (whole, terms): (Vec<_>, _) =
            self.terms.iter().cloned().partition(|(_, factor)| factor % divisor == 0);
        let rest = Self { terms, offset: self.offset };
        let carried = rest.range().0.div_euclid(divisor);
        let whole = whole.into_iter().map(|(atom, factor)| (atom, factor / divisor)).collect();
        (Self { terms: whole, offset: carried }, rest + -carried * divisor)
    }

    /// Writes this as `high * unit + low`, for the greatest proper factor `unit` of `divisor` that `low` stays under.
    fn split_at_factor_of(&self, divisor: i64) -> Option<(i64, Self, Self)> {
        let units = self.terms.iter().map(|&(_, factor)| greatest_common_divisor(factor.abs(), divisor));
        let splits = units.filter(|&unit| unit > 1).filter_map(|unit| {
            let (high, low) = self.split(unit);
            (low.range().1 < unit).then_some((unit, high, low))
        });
        splits.max_by_key(|&(unit, ..)| unit)
    }

    /// Joins digits that were taken apart: `x / 8 * 8 + x % 8` is `x`.
    pub(super) fn recombined(mut self) -> Self {
        while let Some(shorter) = self.join_digits().filter(|joined| joined.complexity() < self.complexity())
        {
            self = shorter;
        }
        self
    }

    fn join_digits(&self) -> Option<Self> {
        self.terms.iter().find_map(|(atom, factor)| {
            let Atom::Mod(whole, base) = atom else { return None };
            let (low, high) = (Self::from(atom.clone()), whole.floor_div(*base as usize));
            let replace = |high: Self, joined: Self| {
                let digits = (high * *base + low.clone()) * *factor;
                let is_present = digits.terms.iter().all(|term| self.terms.contains(term));
                is_present.then(|| self.clone() - digits + joined * *factor)
            };
            replace(high.clone(), whole.clone()).or_else(|| {
                self.terms.iter().find_map(|(other, _)| match other {
                    Atom::Mod(_, size) if other != atom => {
                        replace(high.modulo(*size as usize), whole.modulo(base.checked_mul(*size)? as usize))
                    }
                    _ => None,
                })
            })
        })
    }

    /// The number of divisions, remainders and clamps.
    fn complexity(&self) -> usize {
        let of_atom = |(atom, _): &(Atom, i64)| match atom {
            Atom::Var(_) => 0,
            Atom::Div(inner, _) | Atom::Mod(inner, _) | Atom::Clamp(inner, _) => 1 + inner.complexity(),
        };
        self.terms.iter().map(of_atom).sum()
    }
}

fn greatest_common_divisor(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use itertools::Itertools;

    const EXTENTS: [usize; 3] = [4, 6, 5];

    /// A random expression, with its value at every point computed without simplification.
    fn random(rng: &mut fastrand::Rng, points: &[Vec<i64>], depth: usize) -> (Index, Vec<i64>) {
        if depth == 0 {
            let id = rng.usize(..EXTENTS.len());
            return (Index::var(id, EXTENTS[id]), points.iter().map(|point| point[id]).collect());
        }
        let (index, values) = random(rng, points, depth - 1);
        let each = |apply: &dyn Fn(i64) -> i64| values.iter().map(|&value| apply(value)).collect();
        let number = [1, 2, 3, 4, 5, 6, 8, 12, 24][rng.usize(..9)];
        match rng.usize(..8) {
            0 | 1 => (index.floor_div(number as usize), each(&|value| value.div_euclid(number))),
            2 | 3 => (index.modulo(number as usize), each(&|value| value.rem_euclid(number))),
            4 => ((index + -2).clamped(number as usize), each(&|value| (value - 2).clamp(0, number - 1))),
            5 => (index * -1 + number, each(&|value| number - value)),
            _ => {
                let other_depth = rng.usize(..depth);
                let (other, others) = random(rng, points, other_depth);
                let sums = values.iter().zip(others).map(|(value, other)| value * number + other);
                (Index::dot(&[index, other], &[number as usize, 1]), sums.collect())
            }
        }
    }

    #[test]
    fn simplified_expressions_agree_with_brute_force() {
        let points = EXTENTS.iter().map(|&extent| 0..extent as i64).multi_cartesian_product().collect_vec();
        for seed in 0..4000 {
            let (index, values) = random(&mut fastrand::Rng::with_seed(seed), &points, 6);
            let (min, max) = index.range();
            for (point, value) in points.iter().zip(values) {
                assert_eq!(index.evaluate(point), value, "seed {seed}: {index} at {point:?}");
                assert!((min..=max).contains(&value), "seed {seed}: {index} leaves its range");
            }
        }
    }

    #[test]
    fn a_position_survives_any_shape() {
        let position = Index::var(0, 720);
        for shape in [&[2, 3, 4, 5, 6][..], &[720], &[1, 45, 1, 16], &[8, 9, 10]] {
            assert_eq!(Index::flatten(&position.unflatten(shape), shape), position, "{shape:?}");
        }
    }

    #[test]
    fn splitting_heads_needs_no_division() {
        let flat = Index::flatten(&Index::axes(&[2, 7, 12, 64]), &[2, 7, 12, 64]);
        assert_eq!(flat.unflatten(&[2, 7, 768]).iter().join(", "), "i0, i1, i2*64 + i3");
    }
}
