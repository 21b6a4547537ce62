//! Follows a model's shape arithmetic element by element, so that no operator needs a rule for it.
//!
//! `Shape` gives an ordinary tensor that is computed when the model runs. Whoever needs its elements as sizes traces
//! them back through the graph, to constants, to live extents, or to what cannot be looked into and becomes an atom.

use super::polynomial::Interval;
use super::size::Size;
use crate::expr::Expr;
use crate::known::{Deferred, Need};
use crate::session::{Item, Session};
use anyhow::{Result, ensure};
use itertools::Itertools;
use truexec_ir::{Index, Node, Op, ReduceOp, ScalarOp, Value, resolve_subscript};
use truexec_tensor::{DType, Scalar};

/// Shapes, pads and the like have no more elements than this.
const MAX_TRACED_ELEMENTS: usize = 64;
/// Bounds the stack. What lies further back is an atom.
const MAX_DEPTH: usize = 48;
/// `F32` holds every whole number up to here.
const EXACT_IN_FLOAT: i64 = 1 << 24;

impl<'a> Expr<'a> {
    /// The elements of a shape or the like, which may be live.
    pub fn to_sizes(self) -> Result<Vec<Size<'a>>> {
        match self.ints() {
            Err(error) if error.is::<Deferred>() => self.traced(),
            known => Ok(known?.into_iter().map(Size::Fixed).collect()),
        }
    }

    pub fn to_size(self) -> Result<Size<'a>> {
        Ok(self.only()?.to_sizes()?[0])
    }

    /// The elements, if they are seen to be whole numbers. No input is bound for that.
    pub fn traced(self) -> Result<Vec<Size<'a>>> {
        let (session, count) = (self.session(), self.elements());
        ensure!(count <= MAX_TRACED_ELEMENTS && !session.live.borrow().waits_for_data, Deferred);
        let elements = (0..count).map(|position| session.element(self.value(), position, 0));
        Ok(elements.collect::<Option<_>>().ok_or(Deferred)?)
    }

    /// A vector of `sizes`, as `Shape` gives it.
    pub fn of_sizes(session: &'a Session<'a>, sizes: &[Size<'a>]) -> Result<Self> {
        let vector = Self::stack(&sizes.iter().map(|size| size.scalar(session)).collect_vec(), 0)?;
        session.live.borrow_mut().shape_arithmetic.insert(vector.value());
        Ok(vector)
    }
}

impl<'a> Session<'a> {
    /// Whether `item` is computed from live sizes and constants alone.
    pub fn is_shape_arithmetic(&self, item: &Item) -> bool {
        item.tensor().is_some_and(|value| self.live.borrow().shape_arithmetic.contains(&value))
    }

    /// Simplifies what a node makes of shapes: a fixed size is a constant again, and a live one needs no vector.
    pub fn fold_shape_arithmetic(&'a self, inputs: &[Item], outputs: &mut [Item]) -> Result<()> {
        let is_constant = |item: &Item| {
            item.tensor().map_or(matches!(item, Item::Absent), |value| {
                self.builder.borrow().graph()[value].is_constant
            })
        };
        if inputs.iter().all(is_constant)
            || !inputs.iter().all(|item| is_constant(item) || self.is_shape_arithmetic(item))
        {
            return Ok(());
        }
        for output in outputs.iter_mut().filter(|output| !is_constant(output)) {
            let Item::Tensor(value) = output else { continue };
            let computed = Expr::new(self, *value);
            if let Ok(sizes) = computed.traced()
                && (sizes.len() == 1 || !sizes.iter().any(|size| size.is_live()))
            {
                *value =
                    Expr::of_sizes(self, &sizes)?.reshape(&computed.shape())?.cast(computed.dtype()).value();
            }
            self.live.borrow_mut().shape_arithmetic.insert(*value);
        }
        Ok(())
    }

    /// Views compose, so what is made of an `atom` that is a view reads its source. That is traced back to the atom.
    pub(super) fn remember_source(&self, atom: Value) {
        let builder = self.builder.borrow();
        if let Node { op: Op::View { coordinates, .. }, inputs, .. } = &builder.graph()[atom] {
            let position = Index::flatten(coordinates, builder.shape(inputs[0])).offset() as usize;
            self.live.borrow_mut().traced.entry((inputs[0], position)).or_insert(Some(atom));
        }
    }

    /// The element of `value` at a row-major position, unless it is a float that may have a fraction.
    fn element(&'a self, value: Value, position: usize, depth: usize) -> Option<Size<'a>> {
        let node = self.builder.borrow().graph()[value].clone();
        if node.is_constant && node.elements() <= MAX_TRACED_ELEMENTS {
            return whole(self.known(value, Need::Setting).ok()?.get(position));
        }
        if self.live.borrow().forms.contains_key(&value) {
            return Some(Size::Live(self, value));
        }
        let remembered = self.live.borrow().traced.get(&(value, position)).copied();
        if let Some(scalar) = remembered {
            return self.element(scalar?, 0, depth);
        }
        let derived = (depth < MAX_DEPTH).then(|| self.derived(&node, position, depth + 1)).flatten();
        let size = derived.filter(|size| holds(node.dtype, size.range())).or_else(|| {
            let scalar = Expr::new(self, value).flattened().and_then(|all| all.at(0, position)).ok()?;
            let range = if node.dtype == DType::Bool { Interval::FLAG } else { Interval::ANY };
            (!node.dtype.is_float()).then(|| Size::atom(scalar, range))
        });
        let scalar = size.map(|size| size.scalar(self).value());
        self.live.borrow_mut().traced.insert((value, position), scalar);
        size
    }

    fn derived(&'a self, node: &Node, position: usize, depth: usize) -> Option<Size<'a>> {
        let shape_of = |input: usize| self.builder.borrow().shape(node.inputs[input]).to_vec();
        let operand = |input: usize, position| self.element(node.inputs[input], position, depth);
        let read = |input: usize, at: &[Index]| {
            let shape = shape_of(input);
            at.iter().zip(&shape).all(|(index, &size)| index.is_within(size)).then_some(())?;
            operand(input, Index::flatten(at, &shape).offset() as usize)
        };
        let mut at = Index::from(position as i64).unflatten(&node.shape);
        let moved =
            |coordinates: &[Index], at: &[Index]| coordinates.iter().map(|index| index.at(at)).collect_vec();
        match &node.op {
            Op::View { coordinates, .. } => read(0, &moved(coordinates, &at)),
            Op::Gather { coordinates, sizes } => {
                for (k, &size) in sizes.iter().enumerate() {
                    let subscript = operand(1 + k, position)?.fixed()?;
                    at.push((resolve_subscript(subscript.into(), size).ok()? as i64).into());
                }
                read(0, &moved(coordinates, &at))
            }
            Op::Concat(axis) => (0..node.inputs.len()).find_map(|part| {
                let found = read(part, &at);
                at[*axis] = at[*axis].clone() + -(shape_of(part)[*axis] as i64);
                found
            }),
            Op::Reduce(op) => {
                let run: usize = shape_of(0)[node.shape.len()..].iter().product();
                (run <= MAX_TRACED_ELEMENTS).then_some(())?;
                let elements: Vec<_> =
                    (0..run).map(|k| operand(0, position * run + k)).collect::<Option<_>>()?;
                elements.into_iter().reduce(match op {
                    ReduceOp::Sum => std::ops::Add::add,
                    ReduceOp::Product => std::ops::Mul::mul,
                    ReduceOp::Min => Size::min,
                    ReduceOp::Max => Size::max,
                })
            }
            Op::Map(op) => self.rounded_quotient(node, position, depth).or_else(|| {
                let operands = (0..node.inputs.len()).map(|input| operand(input, position));
                applied(*op, node.dtype, &operands.collect::<Option<Vec<_>>>()?)
            }),
            _ => None,
        }
    }

    /// Exporters divide sizes as floats, and then round.
    fn rounded_quotient(&'a self, node: &Node, position: usize, depth: usize) -> Option<Size<'a>> {
        let division = self.builder.borrow().graph()[node.inputs[0]].clone();
        (division.op == Op::Map(ScalarOp::Div) && division.dtype.is_float()).then_some(())?;
        let [dividend, divisor] = [0, 1].map(|input| self.element(division.inputs[input], position, depth));
        let dividend = dividend.filter(|size| size.range().min >= 0)?;
        let divisor = usize::try_from(divisor?.fixed()?).ok().filter(|&divisor| divisor > 0)?;
        match node.op {
            Op::Map(ScalarOp::Ceil) => Some(dividend.div_ceil(divisor)),
            Op::Map(ScalarOp::Floor) => Some(dividend / divisor),
            Op::Map(ScalarOp::Cast) if node.dtype.is_integer() => Some(dividend / divisor),
            _ => None,
        }
    }
}

fn applied<'a>(op: ScalarOp, dtype: DType, operands: &[Size<'a>]) -> Option<Size<'a>> {
    use ScalarOp::*;
    let (is_flag, one) = (dtype == DType::Bool, Size::Fixed(1));
    Some(match (op, operands) {
        (Cast, &[x]) if is_flag && x.range() != Interval::FLAG => one - x.equals(0),
        (Cast | Floor | Ceil | Round, &[x]) => x,
        (Neg, &[x]) => Size::Fixed(0) - x,
        (Not, &[x]) if is_flag => one - x,
        (Add, &[a, b]) => a + b,
        (Sub, &[a, b]) => a - b,
        (Mul, &[a, b]) => a * b,
        (Div, &[a, b]) if dtype.is_integer() => a / b,
        (Rem, &[a, Size::Fixed(b @ 1..)]) if a.range().min >= 0 => {
            (a - a / Size::Fixed(b) * Size::Fixed(b)).max(0).min(Size::Fixed(b - 1))
        }
        (Min, &[a, b]) => a.min(b),
        (Max, &[a, b]) => a.max(b),
        (And, &[a, b]) if is_flag => a.min(b),
        (Or, &[a, b]) if is_flag => a.max(b),
        (Xor, &[a, b]) if is_flag => one - a.equals(b),
        (Equal, &[a, b]) => a.equals(b),
        (Less, &[a, b]) => a.lt(b),
        (LessEqual, &[a, b]) => one - b.lt(a),
        (Select, &[condition, a, b]) => a.when(condition, b),
        _ => return None,
    })
}

fn whole<'a>(number: Scalar) -> Option<Size<'a>> {
    let is_whole = !matches!(number, Scalar::Float(number) if number.fract() != 0.0);
    number.to_int().try_into().ok().filter(|_| is_whole).map(Size::Fixed)
}

/// Whether `dtype` holds every integer of `range` exactly.
fn holds(dtype: DType, range: Interval) -> bool {
    [range.min, range.max].into_iter().all(|end| match dtype {
        DType::F32 | DType::F64 => end.unsigned_abs() <= EXACT_IN_FLOAT as u64,
        _ if dtype.is_float() => false,
        _ => Scalar::from(end).cast(dtype).to_int() == end.into(),
    })
}
