//! Runs an address backwards: from the place that is touched to the loop variables that touch it.

use super::{Atom, Index, Var};
use itertools::Itertools;

/// `var / divisor % size`, which an address holds `stride` times.
struct Digit {
    var: Var,
    divisor: usize,
    size: usize,
    stride: usize,
}

impl Digit {
    fn parse(atom: &Atom, factor: i64) -> Option<Self> {
        fn lone(index: &Index) -> Option<&Atom> {
            if let ([(atom, 1)], 0) = (index.terms(), index.offset()) { Some(atom) } else { None }
        }
        let quotient = |atom: &Atom| match atom {
            Atom::Var(var) => Some((*var, 1)),
            Atom::Div(inner, divisor) => match lone(inner)? {
                Atom::Var(var) => Some((*var, *divisor as usize)),
                _ => None,
            },
            _ => None,
        };
        let ((var, divisor), size) = match atom {
            Atom::Mod(inner, size) => (quotient(lone(inner)?)?, Some(*size as usize)),
            _ => (quotient(atom)?, None),
        };
        let size = size.unwrap_or(var.extent / divisor);
        Some(Self { var, divisor, size, stride: factor.try_into().ok()? })
    }
}

impl Index {
    /// The point of the domain `extents` at which this expression equals `value`.
    ///
    /// It is `None` unless the expression is seen to differ at every point of the domain.
    /// `value` must be one that the expression takes.
    pub fn solve(&self, extents: &[usize], value: &Self) -> Option<Vec<Self>> {
        let digits: Option<Vec<_>> =
            self.terms.iter().map(|(atom, factor)| Digit::parse(atom, *factor)).collect();
        let digits = digits?.into_iter().sorted_by_key(|digit| digit.stride).collect_vec();
        let are_apart = digits.iter().tuple_windows().all(|(low, high)| low.stride * low.size <= high.stride);
        let are_all_in_domain = digits.iter().all(|digit| digit.var.id < extents.len());
        let tile_their_vars = extents.iter().enumerate().all(|(id, &extent)| {
            let mut own =
                digits.iter().filter(|digit| digit.var.id == id).sorted_by_key(|digit| digit.divisor);
            own.try_fold(1, |covered, digit| (digit.divisor == covered).then_some(covered * digit.size))
                == Some(extent)
        });
        if !(are_apart && are_all_in_domain && tile_their_vars) {
            return None;
        }
        let (mut point, mut rest) = (vec![Self::default(); extents.len()], value.clone() + -self.offset);
        for digit in digits.iter().rev() {
            let part = rest.floor_div(digit.stride).modulo(digit.size) * digit.divisor as i64;
            point[digit.var.id] = (point[digit.var.id].clone() + part).recombined();
            rest = rest.modulo(digit.stride);
        }
        Some(point)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_permuted_and_padded_address_is_inverted() {
        let [row, column] = [Index::var(0, 5), Index::var(1, 12)];
        let address = Index::dot(&[column.floor_div(4), row, column.modulo(4)], &[40, 8, 1]) + 3;
        let point = address.solve(&[5, 12], &Index::var(0, 200)).unwrap();
        for (row, column) in (0..5).cartesian_product(0..12) {
            let place = [address.evaluate(&[row, column])];
            assert_eq!([point[0].evaluate(&place), point[1].evaluate(&place)], [row, column]);
        }
    }

    #[test]
    fn an_address_that_repeats_is_not() {
        let [row, column] = [Index::var(0, 5), Index::var(1, 12)];
        for address in [column.clone(), row.clone() + column.clone(), row * 6 + column.floor_div(2)] {
            assert_eq!(address.solve(&[5, 12], &Index::var(0, 60)), None, "{address}");
        }
    }
}
