//! Integer expressions over loop variables: the one way that views and addresses are written.
//!
//! Every variable knows its extent, so every expression knows its range. An expression is always
//! in normal form, and the dividend of a `Div` or `Mod` is never negative.

mod invert;
mod simplify;

use std::fmt;
use std::ops::{Add, Mul, Sub};

/// A variable that takes the values `0..extent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Var {
    /// Tells the variable from others; in a view, it is the number of an axis.
    pub id: usize,
    /// How many values it takes.
    pub extent: usize,
}

/// What a term of an [`Index`] multiplies.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Atom {
    /// A variable of extent two or more.
    Var(Var),
    /// A quotient, rounded down.
    Div(Index, i64),
    /// A remainder.
    Mod(Index, i64),
    /// The nearest value in `0..size`.
    Clamp(Index, i64),
}

/// A constant plus a sum of multiples of atoms.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Index {
    terms: Vec<(Atom, i64)>,
    offset: i64,
}

/// The distance between neighbours along each axis of a dense row-major array.
pub fn row_major_strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

impl Index {
    /// The variable `id`, which is zero if it has only one value.
    pub fn var(id: usize, extent: usize) -> Self {
        if extent <= 1 { Self::default() } else { Atom::Var(Var { id, extent }).into() }
    }

    /// One variable for each axis of `shape`.
    pub fn axes(shape: &[usize]) -> Vec<Self> {
        shape.iter().enumerate().map(|(axis, &extent)| Self::var(axis, extent)).collect()
    }

    /// The sum of each coordinate times its stride.
    pub fn dot(coordinates: &[Self], strides: &[usize]) -> Self {
        let products = coordinates.iter().zip(strides).map(|(index, &stride)| index.clone() * stride as i64);
        products.fold(Self::default(), Add::add).recombined()
    }

    /// The row-major position of `coordinates` in `shape`.
    pub fn flatten(coordinates: &[Self], shape: &[usize]) -> Self {
        Self::dot(coordinates, &row_major_strides(shape))
    }

    /// The coordinates of this row-major position in `shape`.
    pub fn unflatten(&self, shape: &[usize]) -> Vec<Self> {
        let strides = row_major_strides(shape);
        strides.iter().zip(shape).map(|(&stride, &size)| self.floor_div(stride).modulo(size)).collect()
    }

    /// The atoms and their factors, none of them zero.
    pub fn terms(&self) -> &[(Atom, i64)] {
        &self.terms
    }

    /// The constant term.
    pub fn offset(&self) -> i64 {
        self.offset
    }

    /// The value, if it is the same everywhere.
    pub fn as_constant(&self) -> Option<i64> {
        self.terms.is_empty().then_some(self.offset)
    }

    /// Bounds on the least and the greatest value.
    pub fn range(&self) -> (i64, i64) {
        self.terms.iter().fold((self.offset, self.offset), |(min, max), (atom, factor)| {
            let (low, high) = atom.range();
            let (a, b) = (low * factor, high * factor);
            (min + a.min(b), max + a.max(b))
        })
    }

    /// Whether the value is known to lie in `0..size`.
    pub fn is_within(&self, size: usize) -> bool {
        let (min, max) = self.range();
        min >= 0 && max < size as i64
    }

    /// The variables that occur, in order and once each.
    pub fn vars(&self) -> Vec<Var> {
        let of_atom = |(atom, _): &(Atom, i64)| match atom {
            Atom::Var(var) => vec![*var],
            Atom::Div(inner, _) | Atom::Mod(inner, _) | Atom::Clamp(inner, _) => inner.vars(),
        };
        let mut vars: Vec<_> = self.terms.iter().flat_map(of_atom).collect();
        vars.sort_unstable();
        vars.dedup();
        vars
    }

    /// Whether the variable `id` occurs.
    pub fn uses(&self, id: usize) -> bool {
        self.terms.iter().any(|(atom, _)| atom.uses(id))
    }

    /// How much the value grows with each step of the variable `id`, if that is always the same.
    pub fn stride(&self, id: usize) -> Option<i64> {
        let mut using = self.terms.iter().filter(|(atom, _)| atom.uses(id));
        match (using.next(), using.next()) {
            (None, _) => Some(0),
            (Some((Atom::Var(_), factor)), None) => Some(*factor),
            _ => None,
        }
    }

    /// Whether it is too long to be composed further. Each reshape that does not simplify multiplies its length.
    pub fn is_tangled(&self) -> bool {
        const MAX_ATOMS: usize = 40;
        self.atoms() > MAX_ATOMS
    }

    fn atoms(&self) -> usize {
        let count = |(atom, _): &(Atom, i64)| match atom {
            Atom::Var(_) => 1,
            Atom::Div(inner, _) | Atom::Mod(inner, _) | Atom::Clamp(inner, _) => 1 + inner.atoms(),
        };
        self.terms.iter().map(count).sum()
    }

    /// Whether the value is known to be a multiple of `divisor`.
    pub fn is_multiple_of(&self, divisor: usize) -> bool {
        let divisor = divisor as i64;
        self.offset % divisor == 0 && self.terms.iter().all(|(_, factor)| factor % divisor == 0)
    }

    /// Puts `replacement(var)` in the place of each variable.
    pub fn substitute(&self, replacement: &impl Fn(Var) -> Self) -> Self {
        let replaced = self.terms.iter().map(|(atom, factor)| {
            let value = match atom {
                Atom::Var(var) => replacement(*var),
                Atom::Div(inner, divisor) => inner.substitute(replacement).floor_div(*divisor as usize),
                Atom::Mod(inner, divisor) => inner.substitute(replacement).modulo(*divisor as usize),
                Atom::Clamp(inner, size) => inner.substitute(replacement).clamped(*size as usize),
            };
            value * *factor
        });
        replaced.fold(Self::from(self.offset), Add::add).recombined()
    }

    /// Puts `coordinates[id]` in the place of the variable `id`.
    pub fn at(&self, coordinates: &[Self]) -> Self {
        self.substitute(&|var| coordinates[var.id].clone())
    }

    /// The value where the variable `id` is `values[id]`.
    pub fn evaluate(&self, values: &[i64]) -> i64 {
        let value = |atom: &Atom| match atom {
            Atom::Var(var) => values[var.id],
            Atom::Div(inner, divisor) => inner.evaluate(values) / divisor,
            Atom::Mod(inner, divisor) => inner.evaluate(values) % divisor,
            Atom::Clamp(inner, size) => inner.evaluate(values).clamp(0, size - 1),
        };
        self.terms.iter().map(|(atom, factor)| value(atom) * factor).sum::<i64>() + self.offset
    }
}

impl Atom {
    fn range(&self) -> (i64, i64) {
        match self {
            Self::Var(var) => (0, var.extent as i64 - 1),
            Self::Div(inner, divisor) => {
                let (min, max) = inner.range();
                (min / divisor, max / divisor)
            }
            Self::Mod(_, size) | Self::Clamp(_, size) => (0, size - 1),
        }
    }

    fn uses(&self, id: usize) -> bool {
        match self {
            Self::Var(var) => var.id == id,
            Self::Div(inner, _) | Self::Mod(inner, _) | Self::Clamp(inner, _) => inner.uses(id),
        }
    }
}

impl From<i64> for Index {
    fn from(offset: i64) -> Self {
        Self { terms: Vec::new(), offset }
    }
}

impl From<Atom> for Index {
    fn from(atom: Atom) -> Self {
        Self { terms: vec![(atom, 1)], offset: 0 }
    }
}

impl Add for Index {
    type Output = Self;

    fn add(mut self, other: Self) -> Self {
        for (atom, factor) in other.terms {
            match self.terms.binary_search_by(|(known, _)| known.cmp(&atom)) {
                Ok(position) => self.terms[position].1 += factor,
                Err(position) => self.terms.insert(position, (atom, factor)),
            }
        }
        self.terms.retain(|&(_, factor)| factor != 0);
        self + other.offset
    }
}

impl Add<i64> for Index {
    type Output = Self;

    fn add(self, offset: i64) -> Self {
        Self { offset: self.offset + offset, ..self }
    }
}

impl Sub for Index {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.add(other * -1)
    }
}

impl Mul<i64> for Index {
    type Output = Self;

    fn mul(self, by: i64) -> Self {
        let terms = self.terms.into_iter().filter(|_| by != 0).map(|(atom, factor)| (atom, factor * by));
        Self { terms: terms.collect(), offset: self.offset * by }
    }
}

impl fmt::Display for Index {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let grouped = |inner: &Self| match (&inner.terms[..], inner.offset) {
            ([(_, 1)], 0) => inner.to_string(),
            _ => format!("({inner})"),
        };
        let term = |(atom, factor): &(Atom, i64)| {
            let text = match atom {
                Atom::Var(var) => format!("i{}", var.id),
                Atom::Div(inner, divisor) => format!("{}/{divisor}", grouped(inner)),
                Atom::Mod(inner, divisor) => format!("{}%{divisor}", grouped(inner)),
                Atom::Clamp(inner, size) => format!("clamp({inner}, {size})"),
            };
            if *factor == 1 { text } else { format!("{text}*{factor}") }
        };
        let mut parts: Vec<_> = self.terms.iter().map(term).collect();
        if self.offset != 0 || parts.is_empty() {
            parts.push(self.offset.to_string());
        }
        formatter.write_str(&parts.join(" + ").replace("+ -", "- "))
    }
}
