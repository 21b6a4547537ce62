//! Interval arithmetic that also follows additive masks and NaN.
//!
//! Overflow is assumed away: what is computed from finite numbers without dividing by zero is finite.

use itertools::iproduct;
use truexec_ir::{ReduceOp, ScalarOp};
use truexec_tensor::{DType, Scalar};

/// Stands for the size of a number of which nothing is known but that it is finite.
const UNBOUNDED: f64 = 1e300;
/// A score that a mask has lowered by this much has no weight in a softmax, and is not the row max.
pub const MIN_MASK_PENALTY: f64 = 1000.0;
/// The lower bound of an exponential. Comparisons take it for zero, as underflow would.
const TINY: f64 = 1e-200;

/// What is known of a number.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    pub min: f64,
    pub max: f64,
    /// The number apart from the activations that were added to it, at the highest. A mask shows here.
    pub level: f64,
    pub may_be_nan: bool,
}

impl Bounds {
    const FINITE: Self = Self { min: -UNBOUNDED, max: UNBOUNDED, level: 0.0, may_be_nan: false };
    const ANYTHING: Self = Self { min: f64::NEG_INFINITY, max: f64::INFINITY, level: 0.0, may_be_nan: true };

    pub fn exactly(value: f64) -> Self {
        if value.is_nan() { Self::ANYTHING } else { Self::between(value, value) }
    }

    pub fn between(min: f64, max: f64) -> Self {
        Self { min, max, level: 0f64.max(min).min(max), may_be_nan: false }
    }

    /// Any finite element of `dtype`.
    pub fn of_type(dtype: DType) -> Self {
        match dtype.integer_range() {
            _ if dtype == DType::Bool => Self::truth(None),
            Some((min, max)) => Self::between(min as f64, max as f64),
            None => Self::FINITE,
        }
    }

    fn truth(known: Option<bool>) -> Self {
        known.map_or(Self::between(0.0, 1.0), |known| Self::exactly(u8::from(known).into()))
    }

    /// The one value that it has unless it is NaN.
    pub fn value(self) -> Option<f64> {
        (self.min == self.max).then_some(self.min)
    }

    /// What holds for either of the two.
    pub fn join(self, other: Self) -> Self {
        Self {
            min: self.min.min(other.min),
            max: self.max.max(other.max),
            level: self.level.max(other.level),
            may_be_nan: self.may_be_nan || other.may_be_nan,
        }
    }

    /// Given that it is neither NaN nor infinite.
    pub fn finite(self) -> Self {
        let clamped = |end: f64| end.clamp(-UNBOUNDED, UNBOUNDED);
        Self { min: clamped(self.min), max: clamped(self.max), level: self.level, may_be_nan: false }
    }

    pub fn is_finite(self) -> bool {
        self.min.is_finite() && self.max.is_finite() && !self.may_be_nan
    }

    fn may_be_zero(self) -> bool {
        self.min <= 0.0 && self.max >= 0.0
    }

    fn at_level(self, level: f64) -> Self {
        if level.is_nan() { self } else { Self { level, ..self } }
    }

    /// Of `op` on operands of type `from`, as `dtype`.
    pub fn map(op: ScalarOp, operands: &[Self], from: DType, dtype: DType) -> Self {
        use ScalarOp::*;
        let (a, b) = (operands[0], operands[operands.len() - 1]);
        let exact =
            |operand: &Self| Some(Scalar::Float(operand.value().filter(|_| !operand.may_be_nan)?).cast(from));
        if let Some(values) = operands.iter().map(exact).collect::<Option<Vec<_>>>().filter(|_| op != Select)
        {
            return Self::exactly(op.apply(&values, dtype).to_f64());
        }
        let may_be_nan = a.may_be_nan || b.may_be_nan;
        let result = match op {
            Select => {
                return a
                    .value()
                    .map_or(operands[1].join(b), |holds| operands[if holds == 0.0 { 2 } else { 1 }]);
            }
            Less | LessEqual | Equal => {
                return Self::truth(a.compare(op, b).filter(|holds| !(*holds && may_be_nan)));
            }
            IsNan => return Self::truth((!may_be_nan).then_some(false)),
            Cast if dtype == DType::Bool => {
                Self::truth(a.compare(Equal, Self::exactly(0.0)).map(|is_zero| !is_zero))
            }
            Cast | Quantize if dtype.is_float() && dtype.size() > 1 => a,
            Cast | Quantize if dtype.is_integer() => Self::between(a.min.floor(), a.max.ceil()),
            Not if dtype == DType::Bool => Self::between(1.0 - a.max, 1.0 - a.min),
            And if dtype == DType::Bool => a.at_corners(b, f64::min),
            Or if dtype == DType::Bool => a.at_corners(b, f64::max),
            Neg => Self::between(-a.max, -a.min),
            Abs => Self::between(a.min.max(-a.max).max(0.0), a.max.max(-a.min)),
            Floor | Ceil | Round => Self::between(a.min.floor(), a.max.ceil()),
            Add => a.at_corners(b, |x, y| x + y).at_level(a.level + b.level),
            // What is taken away counts as large only if it always is.
            Sub => a.at_corners(b, |x, y| x - y).at_level(a.level - b.level.min(b.min.max(0.0))),
            Mul => a.times(b),
            Min => a.at_corners(b, f64::min).at_level(a.level.min(b.level)),
            Max => a.at_corners(b, f64::max).at_level(a.level.max(b.level)),
            _ if dtype.is_float() => a.float_function(op, b),
            _ => Self::of_type(dtype),
        };
        let whole = Self::of_type(dtype);
        match dtype.is_float() {
            true => Self { may_be_nan: result.may_be_nan || may_be_nan, ..result },
            false if result.min >= whole.min && result.max <= whole.max => {
                Self { may_be_nan: false, ..result }
            }
            false => whole,
        }
    }

    fn compare(self, op: ScalarOp, other: Self) -> Option<bool> {
        let is_below = |low: Self, high: Self| high.min - low.max > TINY.powf(0.25);
        match op {
            _ if is_below(other, self) => Some(false),
            _ if is_below(self, other) => Some(op != ScalarOp::Equal),
            ScalarOp::Less if self.min >= other.max => Some(false),
            ScalarOp::LessEqual if self.max <= other.min => Some(true),
            _ => None,
        }
    }

    /// Of a `function` that has its extremes where both operands have theirs.
    fn at_corners(self, other: Self, function: fn(f64, f64) -> f64) -> Self {
        let corners = iproduct!([self.min, self.max], [other.min, other.max]).map(|(x, y)| function(x, y));
        let (min, max) = (corners.clone().fold(f64::NAN, f64::min), corners.clone().fold(f64::NAN, f64::max));
        let result = if min.is_nan() { Self::ANYTHING } else { Self::between(min, max) };
        let result = if self.is_finite() && other.is_finite() { result.finite() } else { result };
        Self { may_be_nan: corners.into_iter().any(f64::is_nan), ..result }
    }

    fn times(self, other: Self) -> Self {
        let scaled = |x: Self, factor: Self| Some(x.level * factor.value().filter(|&factor| factor > 0.0)?);
        let spoils = |x: Self, y: Self| x.may_be_zero() && !y.is_finite();
        let product = self.at_corners(other, |x, y| if x == 0.0 || y == 0.0 { 0.0 } else { x * y });
        let level = scaled(self, other).or(scaled(other, self)).unwrap_or(product.level);
        Self { may_be_nan: spoils(self, other) || spoils(other, self), ..product.at_level(level) }
    }

    /// This over a divisor that is known not to be zero, and of which nothing else need be.
    pub fn over_nonzero(self) -> Self {
        Self { may_be_nan: self.may_be_nan, ..self.times(Self::FINITE) }
    }

    fn float_function(self, op: ScalarOp, other: Self) -> Self {
        use ScalarOp::*;
        let is_whole_power = other.value().is_some_and(|power| power > 0.0 && power.fract() == 0.0);
        match op {
            Div if other.may_be_zero() => Self::ANYTHING,
            Div => self.times(Self::between(1.0 / other.max, 1.0 / other.min)),
            Exp if self.level <= -MIN_MASK_PENALTY => Self::exactly(0.0),
            Exp if self.max == f64::INFINITY => Self::between(TINY, self.max),
            Exp => Self::between(self.min.exp().max(TINY), self.max.exp().max(2.0 * TINY)).finite(),
            Sqrt if self.min >= 0.0 => Self::between(self.min.sqrt(), self.max.sqrt()),
            Sigmoid => Self::between(0.0, 1.0),
            Tanh | Erf => Self::between(-1.0, 1.0),
            Cast | Quantize | Atan => Self::FINITE,
            _ if !self.is_finite() || !other.is_finite() => Self::ANYTHING,
            Pow if self.min > 0.0 => Self::between(TINY, UNBOUNDED),
            Pow if self.min == 0.0 && other.min > 0.0 => Self::between(0.0, UNBOUNDED),
            Pow if is_whole_power => Self::FINITE,
            Log if self.min > 0.0 => Self::FINITE,
            Rem if !other.may_be_zero() => Self::FINITE,
            Asin | Acos | Atanh if self.min > -1.0 && self.max < 1.0 => Self::FINITE,
            Sin | Cos | Tan | Sinh | Cosh | Asinh => Self::FINITE,
            _ => Self::ANYTHING,
        }
    }

    /// Of `count` such numbers, combined.
    pub fn repeated(self, op: ReduceOp, count: usize, dtype: DType) -> Self {
        match op {
            ReduceOp::Min | ReduceOp::Max => self,
            ReduceOp::Sum => {
                let total = self.times(Self::exactly(count as f64));
                let may_be_nan =
                    self.may_be_nan || self.min == f64::NEG_INFINITY && self.max == f64::INFINITY;
                // Adding nothing checks that an integer does not wrap.
                Self::map(
                    ScalarOp::Add,
                    &[Self { may_be_nan, ..Self::between(total.min, total.max) }, Self::exactly(0.0)],
                    dtype,
                    dtype,
                )
            }
            ReduceOp::Product if self.value() == Some(1.0) => self,
            ReduceOp::Product if self.is_finite() => Self::of_type(dtype),
            ReduceOp::Product => Self::ANYTHING,
        }
    }
}
