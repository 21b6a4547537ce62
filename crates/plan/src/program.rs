//! The straight-line scalar program that fused kernels and epilogues are written in.
//!
//! A program runs at every point of a domain of batches, rows and columns.

use crate::BufferId;
use itertools::Itertools;
use std::fmt;
use truexec_ir::{Index, ReduceOp, ScalarOp, Var};
use truexec_tensor::{DType, Scalar};

/// The id of the variable that counts a domain's batches.
pub const BATCH: usize = 0;
/// The id of the variable that counts a domain's rows.
pub const ROW: usize = 1;
/// The id of the variable that counts a domain's columns. Greater ids are subscripts.
pub const COLUMN: usize = 2;

/// The extents of the variables [`BATCH`], [`ROW`] and [`COLUMN`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the names are the documentation")]
pub struct Domain {
    pub batches: usize,
    pub rows: usize,
    pub columns: usize,
}

impl Domain {
    /// A domain of one batch.
    pub fn matrix(rows: usize, columns: usize) -> Self {
        Self { batches: 1, rows, columns }
    }

    /// The number of points.
    pub fn points(self) -> usize {
        self.batches * self.rows * self.columns
    }

    /// The variables, each at its id.
    pub fn variables(self) -> [Index; 3] {
        [Index::var(BATCH, self.batches), Index::var(ROW, self.rows), Index::var(COLUMN, self.columns)]
    }
}

/// The result of the instruction at this position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Register(pub usize);

/// One step of a program.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Instruction {
    /// What is done.
    pub action: Action,
    /// The type of the result, or of the buffer for a load or a store.
    ///
    /// A register holds any float narrower than `F32` as an `F32`. Only `Cast`, `Quantize` and
    /// `Store` round to such a type; no other action has one.
    pub dtype: DType,
}

/// What an instruction does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// A constant.
    Literal(Scalar),
    /// The value of an index expression, as `I64`.
    Position(Index),
    /// Whether the expression lies in `0..size`.
    Within(Index, usize),
    /// What the kernel's mainloop computed at this point: `F32`, or `I32` in an integer GEMM.
    Accumulator,
    /// The accumulator of a GEMV's [twin](crate::Twin).
    Twin,
    /// An element of a buffer. The address is always in bounds.
    Load(BufferId, Index),
    /// An operation on earlier results.
    Apply(ScalarOp, Vec<Register>),
    /// Gives a variable the value of an `I64` register, counted from the end if negative.
    ///
    /// A value out of range makes the run fail; until it does, the variable is zero.
    Subscript(Var, Register),
    /// Combines a register over all columns of the row.
    Reduce(ReduceOp, Register),
    /// The second register, for a store that is skipped where the first is false. That is so for eight columns at a
    /// time.
    Guard([Register; 2]),
    /// Writes a register, rounded to the buffer's type. No two points that give different values
    /// write one address, and a kernel never loads what it stores.
    Store(BufferId, Index, Register),
}

/// Instructions, each after those that it reads.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Program {
    /// The instructions in order.
    pub instructions: Vec<Instruction>,
}

/// The type in which a register holds elements of `dtype`.
pub fn register_type(dtype: DType) -> DType {
    if dtype.is_float() && dtype != DType::F64 { DType::F32 } else { dtype }
}

impl Action {
    /// The registers that are read directly, without the subscripts in an index.
    pub fn operands(&self) -> &[Register] {
        match self {
            Self::Apply(_, operands) => operands,
            Self::Guard(operands) => operands,
            Self::Subscript(_, operand) | Self::Reduce(_, operand) | Self::Store(.., operand) => {
                std::slice::from_ref(operand)
            }
            _ => &[],
        }
    }

    /// The index expression, if there is one.
    pub fn index(&self) -> Option<&Index> {
        match self {
            Self::Position(index)
            | Self::Within(index, _)
            | Self::Load(_, index)
            | Self::Store(_, index, _) => Some(index),
            _ => None,
        }
    }

    /// The same action on other registers and another index.
    pub(crate) fn map(
        &self,
        register: impl Fn(Register) -> Register,
        index: impl Fn(&Index) -> Index,
    ) -> Self {
        match self {
            Self::Literal(_) | Self::Accumulator | Self::Twin => self.clone(),
            Self::Position(at) => Self::Position(index(at)),
            Self::Within(at, size) => Self::Within(index(at), *size),
            Self::Load(buffer, at) => Self::Load(*buffer, index(at)),
            Self::Apply(op, operands) => Self::Apply(*op, operands.iter().copied().map(register).collect()),
            Self::Subscript(var, operand) => Self::Subscript(*var, register(*operand)),
            Self::Reduce(op, operand) => Self::Reduce(*op, register(*operand)),
            Self::Guard(operands) => Self::Guard(operands.map(register)),
            Self::Store(buffer, at, operand) => Self::Store(*buffer, index(at), register(*operand)),
        }
    }
}

impl Program {
    /// Every instruction with its register.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (Register, &Instruction)> {
        self.instructions.iter().enumerate().map(|(position, instruction)| (Register(position), instruction))
    }

    /// The instructions that `register` needs first: its operands, and the subscripts in its index.
    pub fn dependencies(&self, register: Register) -> Vec<Register> {
        let action = &self[register].action;
        let subscripts = action.index().into_iter().flat_map(Index::vars).filter(|var| var.id > COLUMN);
        let definitions = subscripts.filter_map(|var| {
            let defines = |earlier: &Instruction| matches!(earlier.action, Action::Subscript(defined, _) if defined.id == var.id);
            self.instructions[..register.0].iter().rposition(defines).map(Register)
        });
        action.operands().iter().copied().chain(definitions).collect()
    }

    /// For each register, whether it changes with the domain's variable `id`.
    pub fn varying(&self, id: usize) -> Vec<bool> {
        let mut varies = Vec::with_capacity(self.instructions.len());
        for (register, instruction) in self.iter() {
            varies.push(match &instruction.action {
                Action::Accumulator | Action::Twin => true,
                Action::Reduce(..) if id == COLUMN => false,
                action => {
                    action.index().is_some_and(|index| index.uses(id))
                        || self.dependencies(register).iter().any(|needed| varies[needed.0])
                }
            });
        }
        varies
    }

    /// The last register, which is the result of a program that stores nothing.
    pub fn result(&self) -> Register {
        Register(self.instructions.len() - 1)
    }

    /// The condition under which a store of `register` happens, if it has one, and the value that is stored.
    pub fn unguarded(&self, register: Register) -> (Option<Register>, Register) {
        match self[register].action {
            Action::Guard([condition, value]) => (Some(condition), value),
            _ => (None, register),
        }
    }

    /// Each load's buffer and address.
    pub fn loads(&self) -> impl Iterator<Item = (BufferId, &Index)> {
        self.instructions.iter().filter_map(|instruction| match &instruction.action {
            Action::Load(buffer, address) => Some((*buffer, address)),
            _ => None,
        })
    }

    /// Each store's buffer and address.
    pub fn stores(&self) -> impl Iterator<Item = (BufferId, &Index)> {
        self.instructions.iter().filter_map(|instruction| match &instruction.action {
            Action::Store(buffer, address, _) => Some((*buffer, address)),
            _ => None,
        })
    }

    /// Whether any instruction combines the columns.
    pub fn has_reduction(&self) -> bool {
        self.instructions.iter().any(|instruction| matches!(instruction.action, Action::Reduce(..)))
    }

    /// The same program with `replacement(var)` in the place of each variable.
    pub fn substitute(&self, replacement: &impl Fn(Var) -> Index) -> Self {
        let replaced = |Instruction { action, dtype }: &Instruction| Instruction {
            action: action.map(|register| register, |index| index.substitute(replacement)),
            dtype: *dtype,
        };
        Self { instructions: self.instructions.iter().map(replaced).collect() }
    }

    pub(crate) fn push(&mut self, action: Action, dtype: DType) -> Register {
        self.instructions.push(Instruction { action, dtype });
        Register(self.instructions.len() - 1)
    }

    /// Keeps the instructions that `is_wanted` picks, and those that they need.
    pub(crate) fn retain(&mut self, is_wanted: impl Fn(Register, &Instruction) -> bool) {
        let mut is_live =
            self.iter().map(|(register, instruction)| is_wanted(register, instruction)).collect_vec();
        for (register, _) in self.iter().rev() {
            if is_live[register.0] {
                self.dependencies(register).iter().for_each(|needed| is_live[needed.0] = true);
            }
        }
        let (mut kept, mut renamed) = (Self::default(), vec![Register(0); is_live.len()]);
        for (register, instruction) in self.iter().filter(|(register, _)| is_live[register.0]) {
            renamed[register.0] =
                kept.push(instruction.action.map(|old| renamed[old.0], Index::clone), instruction.dtype);
        }
        *self = kept;
    }
}

impl std::ops::Index<Register> for Program {
    type Output = Instruction;

    fn index(&self, register: Register) -> &Instruction {
        &self.instructions[register.0]
    }
}

impl fmt::Display for Register {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "r{}", self.0)
    }
}

impl fmt::Display for Program {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().try_for_each(|(register, Instruction { action, dtype })| {
            let value = match action {
                Action::Literal(value) => value.to_string(),
                Action::Position(index) => index.to_string(),
                Action::Within(index, size) => format!("0 <= {index} < {size}"),
                Action::Accumulator => "accumulator".into(),
                Action::Twin => "twin".into(),
                Action::Load(buffer, address) => format!("{buffer}[{address}]"),
                Action::Apply(op, operands) => format!("{op:?}({})", operands.iter().join(", ")),
                Action::Reduce(op, operand) => format!("{op:?} of {operand}"),
                Action::Guard([condition, operand]) => format!("{operand} if {condition}"),
                Action::Subscript(var, operand) => return writeln!(formatter, "  i{} = {operand}", var.id),
                Action::Store(buffer, address, operand) => {
                    return writeln!(formatter, "  {buffer}[{address}] = {operand}");
                }
            };
            writeln!(formatter, "  {register}: {dtype} = {value}")
        })
    }
}
