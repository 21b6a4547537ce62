//! A size, or any other integer of shape arithmetic, which may be known only when the model runs.
//!
//! Two sizes compare equal only if they are equal in every run. Where an operator needs more than that, it assumes it.

use super::polynomial::{Interval, Polynomial};
use crate::expr::Expr;
use crate::session::Session;
use anyhow::Result;
use std::fmt;
use std::iter::{Product, Sum};
use std::ops::{Add, Div, Mul, Sub};
use truexec_ir::{Value, WindowAxis};
use truexec_tensor::DType;

#[derive(Clone, Copy)]
pub enum Size<'a> {
    Fixed(i64),
    /// An `I64` of rank zero whose polynomial the session knows.
    Live(&'a Session<'a>, Value),
}

/// What the session knows of a live size.
#[derive(Clone)]
pub struct Form {
    polynomial: Polynomial,
    range: Interval,
}

impl<'a> Size<'a> {
    /// The integer `scalar`, of which only its range is known. An earlier range stays, since bounds were taken from it.
    pub fn atom(scalar: Expr<'a>, range: Interval) -> Self {
        if range.min == range.max {
            return Self::Fixed(range.min);
        }
        let (session, value) = (scalar.session(), scalar.cast(DType::I64).value());
        let form = Form { polynomial: Polynomial::atom(value), range };
        session.live.borrow_mut().forms.entry(value).or_insert(form);
        session.remember_source(value);
        Self::Live(session, value)
    }

    pub fn fixed(self) -> Option<i64> {
        if let Self::Fixed(value) = self { Some(value) } else { None }
    }

    pub fn is_live(self) -> bool {
        self.fixed().is_none()
    }

    pub fn range(self) -> Interval {
        match self {
            Self::Fixed(value) => Interval::point(value),
            Self::Live(session, value) => session.live.borrow().forms[&value].range,
        }
    }

    /// The positions that an axis of this size takes in memory.
    pub fn bound(self) -> usize {
        self.range().max.max(0) as usize
    }

    /// As an `I64` of rank zero.
    pub fn scalar(self, session: &'a Session<'a>) -> Expr<'a> {
        match self {
            Self::Fixed(value) => Expr::new(session, session.builder.borrow_mut().scalar(DType::I64, value)),
            Self::Live(_, value) => Expr::new(session, value),
        }
    }

    pub fn min(self, other: impl Into<Self>) -> Self {
        let other = other.into();
        self.lesser_first(other)
            .map_or_else(|| self.monotonic(other, i64::min, Expr::min), |[lesser, _]| lesser)
    }

    pub fn max(self, other: impl Into<Self>) -> Self {
        let other = other.into();
        self.lesser_first(other)
            .map_or_else(|| self.monotonic(other, i64::max, Expr::max), |[_, greater]| greater)
    }

    /// One if this is less than `other`, and else zero.
    pub fn lt(self, other: impl Into<Self>) -> Self {
        let other = other.into();
        match (self - other).range() {
            Interval { max: ..0, .. } => Self::Fixed(1),
            Interval { min: 0.., .. } => Self::Fixed(0),
            _ => self.opaque(other, Interval::FLAG, Expr::lt),
        }
    }

    /// One if this is `other`, and else zero.
    pub fn equals(self, other: impl Into<Self>) -> Self {
        let other = other.into();
        match (self - other).range() {
            Interval { min: 0, max: 0 } => Self::Fixed(1),
            Interval { max: ..0, .. } | Interval { min: 1.., .. } => Self::Fixed(0),
            _ => self.opaque(other, Interval::FLAG, Expr::equals),
        }
    }

    /// This unless `condition` is zero, and else `otherwise`.
    pub fn when(self, condition: Self, otherwise: Self) -> Self {
        match condition {
            Self::Fixed(0) => otherwise,
            Self::Live(session, _) if self != otherwise => {
                let holds = condition.scalar(session).cast(DType::Bool);
                let chosen = self.scalar(session).when(holds, otherwise.scalar(session));
                Self::atom(chosen, self.range().hull(otherwise.range()))
            }
            _ => self,
        }
    }

    /// The quotient of a size that is not negative, rounded up.
    pub fn div_ceil(self, divisor: usize) -> Self {
        (self + (divisor - 1)) / divisor
    }

    /// The number of places that a window of `taps` takes on an axis of this size, which it is assumed to fit.
    pub fn windows(self, axis: WindowAxis, taps: usize) -> Result<Self> {
        let slack = self + axis.padding[0] + axis.padding[1] - Self::from(taps - 1) * axis.dilation - 1;
        Ok(slack.as_extent()? / axis.stride + 1)
    }

    fn lesser_first(self, other: Self) -> Option<[Self; 2]> {
        let (own, others, difference) = (self.range(), other.range(), (self - other).range());
        if own.max <= others.min || difference.max <= 0 {
            return Some([self, other]);
        }
        (others.max <= own.min || difference.min >= 0).then_some([other, self])
    }

    fn monotonic(self, other: Self, on_numbers: fn(i64, i64) -> i64, make: Binary<'a>) -> Self {
        self.opaque(other, self.range().through(other.range(), on_numbers), make)
    }

    /// The atom that `make` computes. Of two fixed sizes, `range` has only the result.
    fn opaque(self, other: Self, range: Interval, make: Binary<'a>) -> Self {
        match self.session_with(other) {
            Some(session) => Self::atom(make(self.scalar(session), other.scalar(session)), range),
            None => Self::Fixed(range.min),
        }
    }

    pub(super) fn session_with(self, other: Self) -> Option<&'a Session<'a>> {
        let ((Self::Live(session, _), _) | (_, Self::Live(session, _))) = (self, other) else { return None };
        Some(session)
    }

    fn polynomial(self) -> Polynomial {
        match self {
            Self::Fixed(value) => Polynomial::constant(value),
            Self::Live(session, value) => session.live.borrow().forms[&value].polynomial.clone(),
        }
    }

    /// The one node that computes `polynomial`.
    fn of_polynomial(session: &'a Session<'a>, polynomial: Polynomial) -> Self {
        let range = polynomial.range(|atom| Self::Live(session, atom).range());
        if range.min == range.max {
            return Self::Fixed(range.min);
        }
        let number = |value| Self::Fixed(value).scalar(session);
        let term = |(atoms, coefficient): (&[Value], i64)| {
            atoms.iter().fold(number(coefficient), |term, &atom| term * Expr::new(session, atom))
        };
        let value = polynomial.terms().map(term).fold(number(0), Add::add).value();
        session.live.borrow_mut().forms.entry(value).or_insert(Form { polynomial, range });
        Self::Live(session, value)
    }

    fn combined(
        self,
        other: Self,
        on_numbers: fn(i64, i64) -> i64,
        on_polynomials: fn(Polynomial, Polynomial) -> Polynomial,
    ) -> Self {
        match self.session_with(other) {
            Some(session) => {
                Self::of_polynomial(session, on_polynomials(self.polynomial(), other.polynomial()))
            }
            None => Self::Fixed(on_numbers(self.range().min, other.range().min)),
        }
    }
}

type Binary<'a> = fn(Expr<'a>, Expr<'a>) -> Expr<'a>;

/// `given` as sizes.
pub fn to_sizes<'a>(given: &[impl Into<Size<'a>> + Copy]) -> Vec<Size<'a>> {
    given.iter().map(|&size| size.into()).collect()
}

pub fn bounds(sizes: &[Size]) -> Vec<usize> {
    sizes.iter().map(|size| size.bound()).collect()
}

impl<'a, Other: Into<Size<'a>>> Add<Other> for Size<'a> {
    type Output = Self;

    fn add(self, other: Other) -> Self {
        self.combined(other.into(), i64::saturating_add, Add::add)
    }
}

impl<'a, Other: Into<Size<'a>>> Sub<Other> for Size<'a> {
    type Output = Self;

    fn sub(self, other: Other) -> Self {
        self.combined(other.into(), i64::saturating_sub, |a, b| a + b * Polynomial::constant(-1))
    }
}

impl<'a, Other: Into<Size<'a>>> Mul<Other> for Size<'a> {
    type Output = Self;

    fn mul(self, other: Other) -> Self {
        self.combined(other.into(), i64::saturating_mul, Mul::mul)
    }
}

impl<'a, Other: Into<Size<'a>>> Div<Other> for Size<'a> {
    type Output = Self;

    /// It truncates, and a division by zero gives zero.
    fn div(self, other: Other) -> Self {
        let other = other.into();
        if let Some(session) = self.session_with(other)
            && let Some(quotient) = self.polynomial().exact_quotient(&other.polynomial())
        {
            return Self::of_polynomial(session, quotient);
        }
        let (own, divisor) = (self.range(), other.range());
        let range = match divisor {
            _ if divisor.min > 0 || !other.is_live() => {
                own.through(divisor, |a, b| a.checked_div(b).unwrap_or(0))
            }
            Interval { min: 0, .. } => own.hull(Interval::point(0)),
            _ => Interval::ANY,
        };
        self.opaque(other, range, Div::div)
    }
}

impl Sum for Size<'_> {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::Fixed(0), Add::add)
    }
}

impl Product for Size<'_> {
    fn product<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::Fixed(1), Mul::mul)
    }
}

impl From<usize> for Size<'_> {
    fn from(size: usize) -> Self {
        Self::Fixed(size.try_into().unwrap_or(i64::MAX))
    }
}

impl<'a, Other: Into<Size<'a>> + Copy> PartialEq<Other> for Size<'a> {
    fn eq(&self, other: &Other) -> bool {
        match (*self, (*other).into()) {
            (Self::Fixed(own), Self::Fixed(other)) => own == other,
            (Self::Live(_, own), Self::Live(_, other)) => own == other,
            _ => false,
        }
    }
}

impl fmt::Debug for Size<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", if self.is_live() { "up to " } else { "" }, self.range().max)
    }
}
