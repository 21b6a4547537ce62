//! The operations on single elements, with the meaning that every back end must reproduce.

use truexec_tensor::{DType, Scalar};

/// An operation on elements. The operands have one type, but for the condition of `Select`.
///
/// Integers wrap. Floats follow IEEE 754, and NaN passes through `Min` and `Max`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "most are the functions of their names")]
pub enum ScalarOp {
    /// Converts to the result's type, as [`Scalar::cast`] does.
    Cast,
    /// Like `Cast` from a float, but an integer result is rounded to nearest even.
    Quantize,
    Neg,
    Abs,
    /// Logical on `Bool` and bitwise on integers, like `And`, `Or` and `Xor`.
    Not,
    IsNan,
    Floor,
    Ceil,
    /// To nearest even.
    Round,
    Sqrt,
    Exp,
    Log,
    Erf,
    Sigmoid,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Asinh,
    Acosh,
    Atanh,
    Add,
    Sub,
    Mul,
    /// Integers truncate, and give zero when divided by zero.
    Div,
    /// Has the sign of the dividend, as in C. An integer divisor of zero gives zero.
    Rem,
    /// A negative integer exponent truncates like `Div`.
    Pow,
    Min,
    Max,
    And,
    Or,
    Xor,
    /// An amount outside the type's width shifts every bit out, as does `ShiftRight`.
    ShiftLeft,
    /// Arithmetic on signed types.
    ShiftRight,
    Equal,
    Less,
    LessEqual,
    /// The second operand where the first is true, else the third.
    Select,
}

/// A way to combine any number of elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the names are the documentation")]
pub enum ReduceOp {
    Sum,
    Product,
    Min,
    Max,
}

impl ScalarOp {
    /// The number of operands.
    pub fn arity(self) -> usize {
        use ScalarOp::*;
        match self {
            Select => 3,
            Add | Sub | Mul | Div | Rem | Pow | Min | Max | And | Or | Xor => 2,
            ShiftLeft | ShiftRight | Equal | Less | LessEqual => 2,
            _ => 1,
        }
    }

    /// Whether the result is a `Bool`, whatever the operands are.
    pub fn is_test(self) -> bool {
        matches!(self, Self::IsNan | Self::Equal | Self::Less | Self::LessEqual)
    }

    /// Whether the operation is defined on operands of `dtype`.
    pub fn accepts(self, dtype: DType) -> bool {
        use ScalarOp::*;
        match self {
            Cast | Select | Equal | Less | LessEqual | Min | Max => true,
            Neg | Abs | Add | Sub | Mul | Div | Rem | Pow => dtype != DType::Bool,
            Not | And | Or | Xor => !dtype.is_float(),
            ShiftLeft | ShiftRight => dtype.is_integer(),
            _ => dtype.is_float(),
        }
    }

    /// The exact result for `operands` that the operation accepts, rounded to `result`.
    pub fn apply(self, operands: &[Scalar], result: DType) -> Scalar {
        let (first, last) = (operands[0], operands[operands.len() - 1]);
        let value = match (self, first) {
            (Self::Quantize, _) if result.is_integer() => Scalar::Float(first.to_f64().round_ties_even()),
            (Self::Cast | Self::Quantize, _) => first,
            (Self::Select, _) => operands[if first.to_bool() { 1 } else { 2 }],
            (Self::Not, Scalar::Bool(value)) => Scalar::Bool(!value),
            (_, Scalar::Float(x)) => Scalar::Float(self.on_floats(x, last.to_f64())),
            _ => Scalar::Int(self.on_integers(first.to_int(), last.to_int(), 8 * result.size() as i128)),
        };
        value.cast(result)
    }

    fn on_floats(self, x: f64, y: f64) -> f64 {
        match self {
            Self::Neg => -x,
            Self::Abs => x.abs(),
            Self::IsNan => x.is_nan().into(),
            Self::Floor => x.floor(),
            Self::Ceil => x.ceil(),
            Self::Round => x.round_ties_even(),
            Self::Sqrt => x.sqrt(),
            Self::Exp => x.exp(),
            Self::Log => x.ln(),
            Self::Erf => libm::erf(x),
            Self::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Self::Sin => x.sin(),
            Self::Cos => x.cos(),
            Self::Tan => x.tan(),
            Self::Asin => x.asin(),
            Self::Acos => x.acos(),
            Self::Atan => x.atan(),
            Self::Sinh => x.sinh(),
            Self::Cosh => x.cosh(),
            Self::Tanh => x.tanh(),
            Self::Asinh => x.asinh(),
            Self::Acosh => x.acosh(),
            Self::Atanh => x.atanh(),
            Self::Add => x + y,
            Self::Sub => x - y,
            Self::Mul => x * y,
            Self::Div => x / y,
            Self::Rem => x % y,
            Self::Pow => x.powf(y),
            Self::Min | Self::Max if x.is_nan() || y.is_nan() => f64::NAN,
            Self::Min => x.min(y),
            Self::Max => x.max(y),
            Self::Equal => (x == y).into(),
            Self::Less => (x < y).into(),
            Self::LessEqual => (x <= y).into(),
            _ => unreachable!("{self:?} does not accept floats"),
        }
    }

    fn on_integers(self, x: i128, y: i128, bits: i128) -> i128 {
        let shift = if (0..bits).contains(&y) { y } else { bits };
        match self {
            Self::Neg => -x,
            Self::Abs => x.abs(),
            Self::Not => !x,
            Self::Add => x + y,
            Self::Sub => x - y,
            Self::Mul => x.wrapping_mul(y),
            Self::Div => x.checked_div(y).unwrap_or(0),
            Self::Rem => x.checked_rem(y).unwrap_or(0),
            Self::Pow if x.abs() == 1 => {
                if y % 2 == 0 {
                    1
                } else {
                    x
                }
            }
            Self::Pow if y < 0 => 0,
            Self::Pow => x.wrapping_pow(y.try_into().unwrap_or(u32::MAX)),
            Self::Min => x.min(y),
            Self::Max => x.max(y),
            Self::And => x & y,
            Self::Or => x | y,
            Self::Xor => x ^ y,
            Self::ShiftLeft => x << shift,
            Self::ShiftRight => x >> shift,
            Self::Equal => (x == y).into(),
            Self::Less => (x < y).into(),
            Self::LessEqual => (x <= y).into(),
            _ => unreachable!("{self:?} does not accept integers"),
        }
    }
}

impl ReduceOp {
    /// The operation that combines two elements.
    pub fn step(self) -> ScalarOp {
        match self {
            Self::Sum => ScalarOp::Add,
            Self::Product => ScalarOp::Mul,
            Self::Min => ScalarOp::Min,
            Self::Max => ScalarOp::Max,
        }
    }

    /// The result for no elements.
    pub fn identity(self, dtype: DType) -> Scalar {
        let value = match self {
            Self::Sum => 0.0,
            Self::Product => 1.0,
            Self::Max if dtype == DType::Bool => 0.0,
            Self::Min => f64::INFINITY,
            Self::Max => f64::NEG_INFINITY,
        };
        Scalar::Float(value).cast(dtype)
    }
}
