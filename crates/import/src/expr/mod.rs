//! Tensors under construction, with which an operator reads like its formula.
//!
//! Arithmetic returns no `Result`: a mismatch fails the node being imported, and the expression goes on
//! with its left operand. A number takes the type of the tensor that it meets.

mod structure;

use crate::known::Need;
use crate::session::{Item, Session};
use anyhow::{Result, ensure};
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};
use truexec_ir::{Builder, Op, ScalarOp, Value};
use truexec_tensor::{DType, Dims, Scalar, Tensor};

#[derive(Clone, Copy)]
pub struct Expr<'a> {
    session: &'a Session<'a>,
    pub value: Value,
}

/// A tensor or a number.
pub trait Operand<'a> {
    fn beside(self, other: Expr<'a>) -> Expr<'a>;
}

impl<'a> Operand<'a> for Expr<'a> {
    fn beside(self, _: Expr<'a>) -> Expr<'a> {
        self
    }
}

impl<'a> Operand<'a> for f64 {
    fn beside(self, other: Expr<'a>) -> Expr<'a> {
        other.number(self)
    }
}

impl<'a> Expr<'a> {
    pub fn new(session: &'a Session<'a>, value: Value) -> Self {
        Self { session, value }
    }

    pub fn dtype(self) -> DType {
        self.session.builder.borrow().dtype(self.value)
    }

    pub fn shape(self) -> Vec<usize> {
        self.session.builder.borrow().shape(self.value).to_vec()
    }

    pub fn rank(self) -> usize {
        self.shape().len()
    }

    pub fn elements(self) -> usize {
        self.shape().iter().product()
    }

    /// The shape, which must have `N` axes.
    pub fn dims<const N: usize>(self) -> Result<[usize; N]> {
        let shape = self.shape();
        ensure!(shape.len() == N, "a tensor of rank {N} is needed, but the shape is {}", Dims(&shape));
        Ok(std::array::from_fn(|axis| shape[axis]))
    }

    /// The shape, which must have at least `rank` axes.
    pub fn shape_of_at_least(self, rank: usize) -> Result<Vec<usize>> {
        let shape = self.shape();
        ensure!(
            shape.len() >= rank,
            "a tensor of rank {rank} or more is needed, but the shape is {}",
            Dims(&shape)
        );
        Ok(shape)
    }

    /// A constant of rank zero and of this tensor's type.
    pub fn number(self, value: impl Into<Scalar>) -> Self {
        let dtype = self.dtype();
        Self::new(self.session, self.session.builder.borrow_mut().scalar(dtype, value))
    }

    fn build(self, make: impl FnOnce(&mut Builder) -> Result<Value>) -> Result<Self> {
        Ok(Self::new(self.session, make(&mut self.session.builder.borrow_mut())?))
    }

    fn or_fail(self, make: impl FnOnce(&mut Builder) -> Result<Value>) -> Self {
        self.build(make).unwrap_or_else(|error| {
            self.session.fail(error);
            self
        })
    }
}

/// Values that are needed while importing. Where only a run can give one, the node is put off.
impl Expr<'_> {
    /// The elements of a shape, an axis or the like.
    pub fn setting(self) -> Result<Tensor> {
        self.session.known(self.value, Need::Setting)
    }

    /// The elements of a tensor that decides the size of a result.
    pub fn data(self) -> Result<Tensor> {
        self.session.known(self.value, Need::Data)
    }

    /// The elements, if they are stored and few enough to look through.
    pub fn stored(self) -> Option<Tensor> {
        const FEW: usize = 1 << 16;
        match &self.session.builder.borrow().graph()[self.value].op {
            Op::Const(constant) if constant.tensor.len() <= FEW => Some(constant.tensor.clone()),
            _ => None,
        }
    }

    /// Whether every element is seen to be zero.
    pub fn is_zero(self) -> bool {
        let uniform = self.session.builder.borrow().graph().uniform_value(self.value);
        uniform.is_some_and(|value| !value.to_bool())
            || self.stored().is_some_and(|tensor| !tensor.scalars().any(Scalar::to_bool))
    }

    pub fn ints(self) -> Result<Vec<i64>> {
        let clamped = |value: Scalar| value.to_int().clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        Ok(self.setting()?.scalars().map(clamped).collect())
    }

    pub fn floats(self) -> Result<Vec<f64>> {
        Ok(self.setting()?.scalars().map(Scalar::to_f64).collect())
    }

    pub fn int(self) -> Result<i64> {
        self.only()?;
        Ok(self.ints()?[0])
    }

    pub fn float(self) -> Result<f64> {
        self.only()?;
        Ok(self.floats()?[0])
    }

    /// The one element, as a tensor of rank zero.
    pub fn only(self) -> Result<Self> {
        ensure!(self.elements() == 1, "one number is needed, but the shape is {}", Dims(&self.shape()));
        self.reshape(&[])
    }
}

macro_rules! functions {
    (unary: $($unary:ident $of_one:ident),*; binary: $($binary:ident $of_two:ident),*) => {
        impl<'a> Expr<'a> {
            $(pub fn $unary(self) -> Self {
                self.apply(ScalarOp::$of_one)
            })*
            $(pub fn $binary(self, other: impl Operand<'a>) -> Self {
                self.combine(ScalarOp::$of_two, other)
            })*
        }
    };
}

functions! {
    unary: abs Abs, ceil Ceil, erf Erf, exp Exp, floor Floor, is_nan IsNan, log Log, round Round,
        sigmoid Sigmoid, sqrt Sqrt, tanh Tanh;
    binary: equals Equal, lt Less, le LessEqual, max Max, min Min, pow Pow, remainder Rem
}

impl<'a> Expr<'a> {
    pub fn apply(self, op: ScalarOp) -> Self {
        self.or_fail(|builder| builder.map(op, &[self.value]))
    }

    pub fn combine(self, op: ScalarOp, other: impl Operand<'a>) -> Self {
        let other = other.beside(self);
        self.or_fail(|builder| builder.map(op, &[self.value, other.value]))
    }

    pub fn gt(self, other: impl Operand<'a>) -> Self {
        other.beside(self).lt(self)
    }

    pub fn ge(self, other: impl Operand<'a>) -> Self {
        other.beside(self).le(self)
    }

    pub fn clamp(self, min: impl Operand<'a>, max: impl Operand<'a>) -> Self {
        self.max(min).min(max)
    }

    /// This where `condition` holds, and `otherwise` elsewhere.
    pub fn when(self, condition: Self, otherwise: impl Operand<'a>) -> Self {
        let otherwise = otherwise.beside(self);
        self.or_fail(|builder| builder.map(ScalarOp::Select, &[condition.value, self.value, otherwise.value]))
    }

    /// This, but `replacement` where `condition` holds.
    pub fn unless(self, condition: Self, replacement: impl Operand<'a>) -> Self {
        replacement.beside(self).when(condition, self)
    }

    /// The sum with a tensor that may be absent.
    pub fn plus(self, other: Option<Self>) -> Self {
        other.map_or(self, |other| self + other)
    }

    pub fn cast(self, dtype: DType) -> Self {
        self.or_fail(|builder| builder.cast(self.value, dtype))
    }

    pub fn quantize(self, dtype: DType) -> Self {
        self.or_fail(|builder| builder.quantize(self.value, dtype))
    }

    /// As `F32` if it is a narrower float, in which a formula's constants would be rounded.
    pub fn widened(self) -> Self {
        if self.dtype().is_float() { self.as_float() } else { self }
    }

    /// As `F32`, unless it is `F64`.
    pub fn as_float(self) -> Self {
        if self.dtype() == DType::F64 { self } else { self.cast(DType::F32) }
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident),*) => {$(
        impl<'a, Other: Operand<'a>> $trait<Other> for Expr<'a> {
            type Output = Self;

            fn $method(self, other: Other) -> Self {
                self.combine(ScalarOp::$op, other)
            }
        }

        impl<'a> $trait<Expr<'a>> for f64 {
            type Output = Expr<'a>;

            fn $method(self, other: Expr<'a>) -> Expr<'a> {
                self.beside(other).combine(ScalarOp::$op, other)
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, BitAnd bitand And, BitOr bitor Or);

impl Neg for Expr<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.apply(ScalarOp::Neg)
    }
}

impl Not for Expr<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.apply(ScalarOp::Not)
    }
}

impl From<Expr<'_>> for Item {
    fn from(expr: Expr) -> Self {
        Self::Tensor(expr.value)
    }
}
