//! The steps that a program is lowered to, and the loop that runs them on one block.

use super::Tile;
use super::access::{self, Address};
use super::apply::{Function, apply, pool, reduce};
use crate::convert::convert;
use crate::memory::{Block, Memory, Span};
use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use rten_simd::{Isa, SimdOp};
use std::ops::BitOr;
use truexec_ir::{ReduceOp, resolve_subscript};
use truexec_plan::{BATCH, BufferId, ROW};
use truexec_tensor::DType;

/// Along which of a block's axes a value changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axes {
    pub rows: bool,
    pub columns: bool,
}

impl Axes {
    pub const NONE: Self = Self { rows: false, columns: false };
    pub const ROWS: Self = Self { rows: true, columns: false };
    pub const COLUMNS: Self = Self { rows: false, columns: true };
    pub const BOTH: Self = Self { rows: true, columns: true };

    /// The rows and columns that a value takes in a block of this size.
    #[inline(always)]
    pub fn within(self, [height, width]: [usize; 2]) -> [usize; 2] {
        [if self.rows { height } else { 1 }, if self.columns { width } else { 1 }]
    }
}

impl BitOr for Axes {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self { rows: self.rows || other.rows, columns: self.columns || other.columns }
    }
}

/// The elements of one value in a block, dense and row-major.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lanes {
    pub slot: usize,
    pub dtype: DType,
    pub axes: Axes,
}

impl Lanes {
    #[inline(always)]
    fn bytes(self, block: [usize; 2]) -> usize {
        let [height, width] = self.axes.within(block);
        height * width * self.dtype.size()
    }

    #[inline(always)]
    fn elements<'a>(self, block: [usize; 2], lent: &Lent<'a>, slots: &'a [Block]) -> &'a [u8] {
        match lent.get(self.slot) {
            Some(&Some(in_place)) => in_place,
            _ => &slots[self.slot].as_ref()[..self.bytes(block)],
        }
    }
}

/// What a step does. Operands have the axes of the result unless it says otherwise.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// One element, given as its bytes.
    Literal([u8; 8]),
    /// The domain's variable of this id.
    Counter(usize),
    /// A constant plus multiples of the operands, which may lack either axis.
    Linear(Vec<i64>, i64),
    /// The quotient of an operand in `0..2^31`, as a product and a shift.
    SmallQuotient(u32, u32),
    /// The nearest value in `0..size`.
    Clamp(i64),
    /// Whether the operand lies in `0..size`.
    Within(usize),
    /// Checks the operand against this size, and counts it from the end if negative.
    Subscript(usize),
    /// Repeats the operand along the axes that it lacks.
    Spread,
    Convert,
    /// With a buffer, the result goes straight there, and a last operand has the start of each row.
    Apply(Function, Option<BufferId>),
    /// Combines an operand of both axes along the one that the result lacks.
    Reduce(ReduceOp),
    /// Loads rows of `F32` and combines them in one pass. The operands are their starts, and if they are padded, whether
    /// each exists and what stands for one that does not.
    Pool(ReduceOp, BufferId),
    ReadAccumulators,
    WriteAccumulators,
    /// The operands are those of the address.
    Load(BufferId, Address),
    /// The operands are those of the address, any condition, and then the value.
    Store(BufferId, Address),
}

impl Operation {
    /// Whether it has an effect beyond its result.
    pub fn writes(&self) -> bool {
        matches!(self, Self::Store(..) | Self::Apply(_, Some(_)) | Self::WriteAccumulators)
    }
}

pub struct Step {
    pub operation: Operation,
    pub operands: Vec<Lanes>,
    pub result: Lanes,
    /// Whether the result is the same for all rows, like a bias. It then has a slot to itself.
    pub is_invariant: bool,
}

impl Step {
    /// A rough cost in a block of this size, by which cuts of a domain are compared.
    pub fn cycles(&self, block: [usize; 2]) -> usize {
        let [height, width] =
            self.operands.iter().fold(self.result.axes, |all, one| all | one.axes).within(block);
        let (per_row, per_eight_lanes) = match &self.operation {
            Operation::Load(_, Address::Linear(1)) | Operation::Store(_, Address::Linear(1)) => (16, 2),
            Operation::Load(..) | Operation::Store(..) => (6, 16),
            Operation::Linear(factors, _) => (4 * factors.len(), 6 * factors.len()),
            Operation::SmallQuotient(..) | Operation::Clamp(_) | Operation::Subscript(_) => (0, 6),
            Operation::Reduce(_) if self.result.axes == Axes::ROWS => (30, 2),
            Operation::Spread | Operation::Reduce(_) | Operation::Pool(..) => (8, 1),
            _ => (0, 2),
        };
        30 + height * (per_row + width * per_eight_lanes / 8)
    }
}

/// One block while a routine runs on it.
pub struct Frame<'a> {
    pub tile: Tile,
    pub accumulators: Span<'a>,
    pub slots: &'a mut [Block],
    pub memory: &'a Memory<'a>,
    /// Whether the slots are as the block just above left them, so that invariant steps need not run.
    pub follows: bool,
}

/// For each of the first slots, the memory that stands for it. What is dense where it lies is not copied.
type Lent<'a> = [Option<&'a [u8]>; 16];

/// The steps of one block, compiled once for each instruction set that the processor may have.
struct Vectorized<'a>(Frame<'a>, &'a [Step]);

impl SimdOp for Vectorized<'_> {
    type Output = Result<()>;

    #[inline(always)]
    fn eval<I: Isa>(self, _: I) -> Result<()> {
        let (follows, mut lent) = (self.0.follows, Lent::default());
        for step in self.1.iter().filter(|step| !(follows && step.is_invariant)) {
            let mut result = std::mem::take(&mut self.0.slots[step.result.slot]);
            let outcome = self.0.take_step(step, &lent, &mut result);
            self.0.slots[step.result.slot] = result;
            let in_place = outcome?;
            lent.get_mut(step.result.slot).into_iter().for_each(|own| *own = in_place);
        }
        Ok(())
    }
}

impl<'a> Frame<'a> {
    pub fn run(self, steps: &'a [Step]) -> Result<()> {
        Vectorized(self, steps).dispatch()
    }

    /// Fills `result`, or returns the memory that stands for it.
    #[inline(always)]
    fn take_step(&self, step: &Step, lent: &Lent<'a>, result: &mut Block) -> Result<Option<&'a [u8]>> {
        let block = [self.tile.rows.len(), self.tile.columns.len()];
        let (Step { operands, result: lanes, .. }, slots) = (step, &*self.slots);
        let operand = |k: usize| operands[k].elements(block, lent, slots);
        let may_lend = !step.is_invariant && lanes.slot < lent.len();
        let integers = |k: usize| cast_slice::<_, i64>(operand(k));
        let (target, shape) = (result.first::<u8>(lanes.bytes(block)), lanes.axes.within(block));
        macro_rules! by_element_size {
            ($function:ident $arguments:tt) => {
                match lanes.dtype.size() {
                    1 => access::$function::<1> $arguments,
                    2 => access::$function::<2> $arguments,
                    4 => access::$function::<4> $arguments,
                    _ => access::$function::<8> $arguments,
                }
            };
        }
        match &step.operation {
            Operation::Literal(bytes) => target.copy_from_slice(&bytes[..lanes.dtype.size()]),
            &Operation::Counter(id) => {
                let start = match id {
                    BATCH => self.tile.batch,
                    ROW => self.tile.rows.start,
                    _ => self.tile.columns.start,
                };
                cast_slice_mut(target).iter_mut().zip(start as i64..).for_each(|(cell, count)| *cell = count);
            }
            Operation::Linear(factors, offset) => {
                let target = cast_slice_mut(target);
                target.fill(*offset);
                for (k, &factor) in factors.iter().enumerate() {
                    add_multiple(target, shape[1], integers(k), operands[k].axes, lanes.axes, factor);
                }
            }
            &Operation::SmallQuotient(factor, shift) => {
                map(target, integers(0), |x| ((u64::from(x as u32) * u64::from(factor)) >> shift) as i64);
            }
            &Operation::Clamp(size) => map(target, integers(0), |x| x.min(size - 1).max(0)),
            &Operation::Within(size) => map(target, integers(0), |x| u8::from((x as u64) < size as u64)),
            &Operation::Subscript(size) => {
                let size = size as i64;
                if let Some(&stray) = integers(0).iter().find(|x| !(-size..size).contains(x)) {
                    resolve_subscript(stray.into(), size as usize)?;
                }
                map(target, integers(0), |x| if x < 0 { x + size } else { x });
            }
            Operation::Spread => by_element_size!(spread(target, shape[1], operand(0), operands[0].axes)),
            Operation::Convert => convert(operands[0].dtype, operand(0), lanes.dtype, target),
            &Operation::Apply(function, into) => {
                let (last, points) = (operands.len() - 1 - usize::from(into.is_some()), shape[0] * shape[1]);
                let stored = into.map(|buffer| {
                    let starts = integers(last + 1);
                    (
                        self.memory[&buffer],
                        access::Rows { address: Address::Linear(1), starts, table: &[], shape },
                    )
                });
                let run = stored.as_ref().and_then(|(_, rows)| rows.contiguous_run()).unwrap_or(points);
                for row in 0..points / run {
                    let part = |k: usize| {
                        &operand(k)[row * run * operands[k].dtype.size()..][..run * operands[k].dtype.size()]
                    };
                    let (arguments, size) = ([part(0), part(last.min(1)), part(last)], lanes.dtype.size());
                    let target = match &stored {
                        Some((buffer, rows)) => {
                            buffer.part(rows.start(row) as usize * size, run * size).bytes_mut()
                        }
                        None => &mut *target,
                    };
                    apply(function, operands[last].dtype, arguments, lanes.dtype, target);
                }
            }
            &Operation::Reduce(op) => reduce(op, lanes.dtype, operand(0), lanes.axes, target),
            Operation::Pool(op, buffer) => {
                let (buffer, bytes, is_padded) = (self.memory[buffer], target.len(), operands.len() > 1);
                let fill = if is_padded { cast_slice(operand(2))[0] } else { 0.0 };
                let exists = if is_padded { operand(1) } else { &[] };
                let row = |(row, &start): (usize, &i64)| {
                    (exists.get(row) != Some(&0)).then(|| buffer.part(start as usize * 4, bytes).bytes())
                };
                pool(*op, integers(0).iter().enumerate().map(row), fill, cast_slice_mut(target));
            }
            Operation::ReadAccumulators if may_lend => return Ok(Some(self.accumulators.bytes())),
            Operation::ReadAccumulators => target.copy_from_slice(self.accumulators.bytes()),
            Operation::WriteAccumulators if std::ptr::eq(operand(0), self.accumulators.bytes()) => {}
            Operation::WriteAccumulators => self.accumulators.write(0, operand(0)),
            Operation::Load(buffer, address) | Operation::Store(buffer, address) => {
                let table = if *address == Address::Table { integers(1) } else { &[] };
                let rows = access::Rows { address: *address, starts: integers(0), table, shape };
                let (buffer, last) = (self.memory[buffer], operands.len() - 1);
                let condition = (last > 1 + usize::from(!table.is_empty())).then(|| operand(last - 1));
                match (&step.operation, condition.filter(|condition| condition.contains(&0))) {
                    (Operation::Load(..), _)
                        if may_lend && rows.contiguous_run() == Some(shape[0] * shape[1]) =>
                    {
                        let (size, bytes) = (lanes.dtype.size(), target.len());
                        let own = buffer.part(rows.start(0) as usize * size, bytes).bytes();
                        // A tensor in a mapped file may lie at any address.
                        if own.as_ptr().addr().is_multiple_of(size) {
                            return Ok(Some(own));
                        }
                        target.copy_from_slice(own);
                    }
                    (Operation::Load(..), _) => by_element_size!(load(&rows, buffer, target)),
                    (_, None) => by_element_size!(store(&rows, buffer, operand(last))),
                    (_, Some(condition)) => {
                        by_element_size!(store_where(&rows, buffer, operand(last), condition))
                    }
                }
            }
        }
        Ok(None)
    }
}

#[inline(always)]
fn map<T: bytemuck::Pod>(target: &mut [u8], source: &[i64], function: impl Fn(i64) -> T) {
    for (cell, &x) in cast_slice_mut(target).iter_mut().zip(source) {
        *cell = function(x);
    }
}

#[inline(always)]
fn add_multiple(target: &mut [i64], width: usize, term: &[i64], own: Axes, all: Axes, factor: i64) {
    let width = if own == all || own == Axes::NONE { target.len() } else { width };
    for (row, cells) in target.chunks_exact_mut(width).enumerate() {
        if own == Axes::NONE || own != all && own == Axes::ROWS {
            let addend = term[row] * factor;
            cells.iter_mut().for_each(|cell| *cell += addend);
        } else if factor == 1 {
            cells.iter_mut().zip(term).for_each(|(cell, x)| *cell += x);
        } else {
            cells.iter_mut().zip(term).for_each(|(cell, x)| *cell += x * factor);
        }
    }
}
