//! Tensors under construction, with which an operator reads like its formula.
//!
//! Arithmetic returns no `Result`: a mismatch fails the node being imported, and the expression goes on
//! with its left operand. A number takes the type of the tensor that it meets.

mod join;
mod live;
mod merged;
mod pick;
mod reshape;
mod structure;

pub use merged::Unmerged;

use crate::known::{Deferred, Need};
use crate::live::Size;
use crate::session::{Item, Session};
use anyhow::{Result, ensure};
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};
use truexec_ir::{Builder, Op, ScalarOp, Value};
use truexec_tensor::{DType, Dims, Scalar, Tensor};

#[derive(Clone, Copy)]
pub struct Expr<'a> {
    session: &'a Session<'a>,
    /// All that it takes in memory, whatever is live.
    node: Value,
    /// Where the session has its live axes, if it has any.
    live: Option<usize>,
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

impl<'a> Operand<'a> for Size<'a> {
    fn beside(self, other: Expr<'a>) -> Expr<'a> {
        self.scalar(other.session).cast(other.dtype())
    }
}

impl<'a> Expr<'a> {
    pub fn new(session: &'a Session<'a>, node: Value) -> Self {
        Self { session, node, live: None }
    }

    pub fn session(self) -> &'a Session<'a> {
        self.session
    }

    /// Its node, for a reader that takes all of it to be in use. A live tensor puts the model's node off.
    pub fn value(self) -> Value {
        if self.is_live() {
            self.session.fail(Deferred.into());
        }
        self.node
    }

    /// Whether it is independent of the inputs.
    pub fn is_constant(self) -> bool {
        !self.is_live() && self.session.builder.borrow().graph()[self.node].is_constant
    }

    /// Whether elements that differ only in their coordinate on `axis` may differ.
    pub fn varies_along(self, axis: usize) -> bool {
        self.session.builder.borrow().varies_along(self.node, axis)
    }

    pub fn dtype(self) -> DType {
        self.session.builder.borrow().dtype(self.node)
    }

    /// The shape, which must not be live; see [`Expr::sizes`].
    pub fn shape(self) -> Vec<usize> {
        self.session.builder.borrow().shape(self.value()).to_vec()
    }

    pub fn rank(self) -> usize {
        self.bounds().len()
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
        let node = make(&mut self.session.builder.borrow_mut())?;
        self.session.live.borrow_mut().built_whole.insert(node);
        Ok(Self::new(self.session, node))
    }

    /// The elementwise function that `make` builds of `operands`, once their live axes agree.
    fn map<const N: usize>(
        self,
        operands: [Self; N],
        make: impl FnOnce(&mut Builder, &[Value]) -> Result<Value>,
    ) -> Self {
        let mapped = || {
            if !operands.iter().any(|operand| operand.is_live()) {
                return self.build(|builder| make(builder, &operands.map(Self::value)));
            }
            let sizes = Self::common_sizes(&operands.map(Self::sizes))?;
            let fitted = operands.iter().map(|operand| Ok(operand.fitted_to(&sizes)?.node));
            let fitted = fitted.collect::<Result<Vec<_>>>()?;
            self.build(|builder| make(builder, &fitted))?.with_sizes(&sizes)
        };
        mapped().unwrap_or_else(|error| {
            self.session.fail(error);
            self
        })
    }
}

/// Values that are needed while importing. Where only a run can give one, the node is put off.
impl Expr<'_> {
    /// The elements of a shape, an axis or the like.
    pub fn setting(self) -> Result<Tensor> {
        ensure!(!self.is_live(), Deferred);
        self.session.known(self.node, Need::Setting)
    }

    /// The elements of a tensor that decides the size of a result.
    pub fn data(self) -> Result<Tensor> {
        ensure!(!self.is_live(), Deferred);
        self.session.known(self.node, Need::Data)
    }

    /// The elements, if they are stored and few enough to look through.
    pub fn stored(self) -> Option<Tensor> {
        const FEW: usize = 1 << 16;
        match &self.session.builder.borrow().graph()[self.node].op {
            Op::Const(constant) if constant.tensor.len() <= FEW && !self.is_live() => {
                Some(constant.tensor.clone())
            }
            _ => None,
        }
    }

    /// Whether every element is seen to be zero.
    pub fn is_zero(self) -> bool {
        let uniform = self.session.builder.borrow().graph().uniform_value(self.node);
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
        self.reshape(&[0; 0])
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
        self.map([self], |builder, operands| builder.map(op, operands))
    }

    pub fn combine(self, op: ScalarOp, other: impl Operand<'a>) -> Self {
        self.map([self, other.beside(self)], |builder, operands| builder.map(op, operands))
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
        self.map([condition, self, otherwise.beside(self)], |builder, operands| {
            builder.map(ScalarOp::Select, operands)
        })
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
        self.map([self], |builder, operands| builder.cast(operands[0], dtype))
    }

    pub fn quantize(self, dtype: DType) -> Self {
        self.map([self], |builder, operands| builder.quantize(operands[0], dtype))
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
        if expr.is_live() { Self::Live(expr.node, expr.live_axes()) } else { Self::Tensor(expr.node) }
    }
}
