//! Lowers a program to steps: index expressions become arithmetic, conversions and broadcasts become
//! explicit, and values that are never live together share a slot.

use super::Routine;
use super::access::{Address, MIN_COPIED_RUN};
use super::apply::{Function, PART};
use super::step::{Axes, Lanes, Operation, Step};
use itertools::Itertools;
use std::collections::HashMap;
use truexec_ir::{Atom, Index, ReduceOp, ScalarOp};
use truexec_plan::{Action, BATCH, COLUMN, Instruction, Program, ROW, register_type};
use truexec_tensor::{DType, Scalar};

/// Until slots are shared, a value's slot is the position of its step.
#[derive(Default)]
struct Lowering {
    steps: Vec<Step>,
    known: HashMap<(Operation, Vec<Lanes>, DType, Axes), Lanes>,
    subscripts: HashMap<usize, Lanes>,
    transposes: bool,
}

/// `reduced` is the axis that reductions combine. With `writes_accumulators`, the last register is the result.
pub fn lower(program: &Program, reduced: Axes, writes_accumulators: bool) -> Routine {
    let mut lowering = Lowering::default();
    let mut registers = Vec::with_capacity(program.instructions.len());
    let readers =
        program.instructions.iter().flat_map(|one| one.action.operands()).counts_by(|register| register.0);
    let mut vars = program.instructions.iter().filter_map(|one| one.action.index()).flat_map(Index::vars);
    let has_few_rows = vars.all(|var| var.id != ROW || var.extent <= PART);
    for instruction in &program.instructions {
        let mut operands =
            instruction.action.operands().iter().map(|register| registers[register.0]).collect_vec();
        if let Action::Store(.., value) = instruction.action {
            operands.extend(program.unguarded(value).0.map(|condition| registers[condition.0]));
        }
        let merged = match instruction.action {
            Action::Reduce(op, _) if reduced == Axes::ROWS && has_few_rows => lowering.pool(op, operands[0]),
            Action::Store(.., value) if readers[&value.0] == 1 => lowering.apply_into(instruction, &operands),
            _ => None,
        };
        registers.push(merged.unwrap_or_else(|| lowering.instruction(instruction, &operands, reduced)));
    }
    if let Some(&last) = registers.last().filter(|_| writes_accumulators) {
        let result = lowering.spread(last, Axes::BOTH);
        lowering.push(Operation::WriteAccumulators, &[result], DType::F32, Axes::NONE);
    }
    lowering.finish()
}

fn joined(operands: &[Lanes]) -> Axes {
    operands.iter().fold(Axes::NONE, |axes, operand| axes | operand.axes)
}

impl Lowering {
    fn instruction(&mut self, instruction: &Instruction, operands: &[Lanes], reduced: Axes) -> Lanes {
        let (dtype, held) = (instruction.dtype, register_type(instruction.dtype));
        match &instruction.action {
            Action::Literal(value) => self.literal(*value, held),
            Action::Position(index) => self.index(index),
            Action::Within(index, size) => {
                let index = self.index(index);
                self.push(Operation::Within(*size), &[index], DType::Bool, index.axes)
            }
            Action::Accumulator => self.push(Operation::ReadAccumulators, &[], dtype, Axes::BOTH),
            Action::Twin => unreachable!("a GEMV has its twins loaded"),
            Action::Load(buffer, index) => {
                let (address, parts, axes) = self.address(index);
                // A stored `Bool` may be any byte; a register holds zero or one.
                let stored = if dtype == DType::Bool { DType::U8 } else { dtype };
                let loaded = self.push(Operation::Load(*buffer, address), &parts, stored, axes);
                self.convert(loaded, held)
            }
            Action::Apply(op @ (ScalarOp::Cast | ScalarOp::Quantize), _)
                if *op == ScalarOp::Cast || !dtype.is_integer() =>
            {
                let rounded = self.convert(operands[0], dtype);
                self.convert(rounded, held)
            }
            Action::Apply(op, _) => self.apply(*op, operands, held),
            Action::Subscript(var, _) => {
                let checked =
                    self.push(Operation::Subscript(var.extent), operands, DType::I64, operands[0].axes);
                self.subscripts.insert(var.id, checked);
                checked
            }
            Action::Reduce(op, _) => {
                let block = self.spread(operands[0], Axes::BOTH);
                let kept = if reduced == Axes::ROWS { Axes::COLUMNS } else { Axes::ROWS };
                self.push(Operation::Reduce(*op), &[block], held, kept)
            }
            Action::Guard(_) => operands[1],
            Action::Store(buffer, index, _) => {
                let (address, mut parts, axes) = self.address(index);
                let (rounded, axes) = (self.convert(operands[0], dtype), axes | joined(operands));
                let condition = operands.get(1).copied();
                parts.extend(condition.into_iter().chain([rounded]).map(|lanes| self.spread(lanes, axes)));
                self.push(Operation::Store(*buffer, address), &parts, dtype, axes)
            }
        }
    }

    /// A reduction of rows as a part of their load, if they are contiguous, and each is whole or all padding.
    fn pool(&mut self, op: ReduceOp, value: Lanes) -> Option<Lanes> {
        let unspread = |lanes: Lanes| match &self.steps[lanes.slot] {
            Step { operation: Operation::Spread, operands, .. } => operands[0],
            _ => lanes,
        };
        let (loaded, padding) = match &self.steps[value.slot] {
            Step {
                operation: Operation::Apply(Function::Scalar(ScalarOp::Select), None), operands, ..
            } => (operands[1], vec![unspread(operands[0]), unspread(operands[2])]),
            _ => (value, Vec::new()),
        };
        let Step { operation: Operation::Load(buffer, Address::Linear(1)), operands, .. } =
            &self.steps[loaded.slot]
        else {
            return None;
        };
        let (operation, operands) = (Operation::Pool(op, *buffer), [&operands[..], &padding].concat());
        let has_whole_rows = operands
            .iter()
            .zip([Axes::ROWS, Axes::ROWS, Axes::NONE])
            .all(|(operand, axes)| operand.axes == axes);
        (has_whole_rows && (loaded.dtype, loaded.axes) == (DType::F32, Axes::BOTH))
            .then(|| self.push(operation, &operands, DType::F32, Axes::COLUMNS))
    }

    /// A store as a part of the step that computes its value, if it takes whole runs of that as they are.
    fn apply_into(&mut self, store: &Instruction, operands: &[Lanes]) -> Option<Lanes> {
        let (Action::Store(buffer, index, _), &[value]) = (&store.action, operands) else { return None };
        let Step { operation: Operation::Apply(function, None), operands, .. } = &self.steps[value.slot]
        else {
            return None;
        };
        let (function, operands) = (*function, operands.clone());
        let is_wide = index.vars().iter().any(|var| var.id == COLUMN && var.extent >= MIN_COPIED_RUN);
        let (address, starts, axes) = self.address(index);
        (address == Address::Linear(1) && is_wide && (axes, store.dtype) == (value.axes, value.dtype)).then(
            || {
                self.push(
                    Operation::Apply(function, Some(*buffer)),
                    &[operands, starts].concat(),
                    value.dtype,
                    axes,
                )
            },
        )
    }

    fn literal(&mut self, value: Scalar, dtype: DType) -> Lanes {
        let mut bytes = [0; 8];
        value.write(dtype, &mut bytes[..dtype.size()]);
        self.push(Operation::Literal(bytes), &[], dtype, Axes::NONE)
    }

    fn apply(&mut self, op: ScalarOp, operands: &[Lanes], dtype: DType) -> Lanes {
        let axes = joined(operands);
        let operands = operands.iter().map(|&operand| self.spread(operand, axes)).collect_vec();
        let is_sigmoid_of = |gate: Lanes, x: Lanes| {
            let Step { operation, operands, .. } = &self.steps[gate.slot];
            *operation == Operation::Apply(Function::Scalar(ScalarOp::Sigmoid), None) && *operands == [x]
        };
        let (function, operands) = match (op, dtype, &operands[..]) {
            (ScalarOp::Mul, DType::F32, &[x, gate] | &[gate, x]) if is_sigmoid_of(gate, x) => {
                (Function::Silu, vec![x])
            }
            _ => (Function::Scalar(op), operands),
        };
        self.push(Operation::Apply(function, None), &operands, dtype, axes)
    }

    fn spread(&mut self, value: Lanes, axes: Axes) -> Lanes {
        if value.axes == axes { value } else { self.push(Operation::Spread, &[value], value.dtype, axes) }
    }

    fn convert(&mut self, value: Lanes, dtype: DType) -> Lanes {
        let Step { operation, operands, .. } = &self.steps[value.slot];
        let is_widened = |source: &Lanes| source.dtype == dtype && value.dtype == register_type(dtype);
        match operands[..] {
            _ if value.dtype == dtype => value,
            [source] if *operation == Operation::Convert && is_widened(&source) => source,
            _ => self.push(Operation::Convert, &[value], dtype, value.axes),
        }
    }

    /// How an address goes on along a row, the operands of that, and the axes that it changes along.
    fn address(&mut self, index: &Index) -> (Address, Vec<Lanes>, Axes) {
        let terms = self.terms(index);
        let (along, mut start): (Vec<_>, Vec<_>) = terms.into_iter().partition(|(term, _)| term.axes.columns);
        let axes = along.iter().chain(&start).fold(Axes::NONE, |axes, (term, _)| axes | term.axes);
        let stride = match along[..] {
            [] => 0,
            [(term, stride)] if self.steps[term.slot].operation == Operation::Counter(COLUMN) => {
                let first_column = self.push(Operation::Counter(COLUMN), &[], DType::I64, Axes::NONE);
                start.push((first_column, stride));
                stride
            }
            _ => {
                let parts = vec![self.linear(&start, index.offset()), self.linear(&along, 0)];
                return (Address::Table, parts, axes);
            }
        };
        self.transposes |= stride.abs() > 1 && index.stride(ROW) == Some(1);
        (Address::Linear(stride), vec![self.linear(&start, index.offset())], axes)
    }

    fn index(&mut self, index: &Index) -> Lanes {
        let terms = self.terms(index);
        self.linear(&terms, index.offset())
    }

    fn terms(&mut self, index: &Index) -> Vec<(Lanes, i64)> {
        index.terms().iter().map(|(atom, factor)| (self.atom(atom), *factor)).collect()
    }

    fn linear(&mut self, terms: &[(Lanes, i64)], offset: i64) -> Lanes {
        if let (&[(only, 1)], 0) = (terms, offset) {
            return only;
        }
        let (operands, factors): (Vec<_>, _) = terms.iter().copied().unzip();
        self.push(Operation::Linear(factors, offset), &operands, DType::I64, joined(&operands))
    }

    fn atom(&mut self, atom: &Atom) -> Lanes {
        match atom {
            Atom::Var(var) => match var.id {
                BATCH => self.push(Operation::Counter(BATCH), &[], DType::I64, Axes::NONE),
                ROW => self.push(Operation::Counter(ROW), &[], DType::I64, Axes::ROWS),
                COLUMN => self.push(Operation::Counter(COLUMN), &[], DType::I64, Axes::COLUMNS),
                id => self.subscripts[&id],
            },
            Atom::Div(inner, divisor) => self.quotient(inner, *divisor),
            Atom::Mod(inner, divisor) => {
                let terms = [(self.index(inner), 1), (self.quotient(inner, *divisor), -divisor)];
                self.linear(&terms, 0)
            }
            Atom::Clamp(inner, size) => {
                let inner = self.index(inner);
                self.push(Operation::Clamp(*size), &[inner], DType::I64, inner.axes)
            }
        }
    }

    fn quotient(&mut self, inner: &Index, divisor: i64) -> Lanes {
        let dividend = self.index(inner);
        if !inner.is_within(1 << 31) {
            let divisor = self.literal(divisor.into(), DType::I64);
            return self.apply(ScalarOp::Div, &[dividend, divisor], DType::I64);
        }
        // The reciprocal, rounded up, has an error too small for any 31-bit dividend to show.
        let shift = 31 + (divisor as u64).next_power_of_two().ilog2();
        let factor = (1u64 << shift).div_ceil(divisor as u64) as u32;
        self.push(Operation::SmallQuotient(factor, shift), &[dividend], DType::I64, dividend.axes)
    }

    fn push(&mut self, operation: Operation, operands: &[Lanes], dtype: DType, axes: Axes) -> Lanes {
        *self.known.entry((operation.clone(), operands.to_vec(), dtype, axes)).or_insert_with(|| {
            let result = Lanes { slot: self.steps.len(), dtype, axes };
            let is_invariant = operands.iter().all(|operand| self.steps[operand.slot].is_invariant)
                && !matches!(operation, Operation::Counter(ROW) | Operation::ReadAccumulators)
                && !operation.writes();
            self.steps.push(Step { operation, operands: operands.to_vec(), result, is_invariant });
            result
        })
    }

    /// Drops the steps that lead to no effect, and gives each value a slot that is free at its time.
    fn finish(self) -> Routine {
        let mut last_uses = vec![None; self.steps.len()];
        for (position, step) in self.steps.iter().enumerate().rev() {
            if step.operation.writes() || matches!(step.operation, Operation::Subscript(_)) {
                last_uses[position].get_or_insert(position);
            }
            if last_uses[position].is_some() {
                step.operands.iter().for_each(|operand| _ = last_uses[operand.slot].get_or_insert(position));
            }
        }
        let is_invariant = self.steps.iter().map(|step| step.is_invariant).collect_vec();
        let mut routine = Routine { steps: Vec::new(), slots: 0, transposes: self.transposes };
        let (mut slots, mut free) = (vec![0; self.steps.len()], Vec::new());
        for (position, mut step) in
            self.steps.into_iter().enumerate().filter(|(at, _)| last_uses[*at].is_some())
        {
            let reused = if step.is_invariant { None } else { free.pop() };
            slots[position] = reused.unwrap_or(routine.slots);
            routine.slots = routine.slots.max(slots[position] + 1);
            let used = step
                .operands
                .iter()
                .map(|operand| operand.slot)
                .chain([position])
                .unique()
                .filter(|&value| !is_invariant[value]);
            free.extend(used.filter(|&value| last_uses[value] == Some(position)).map(|value| slots[value]));
            step.operands
                .iter_mut()
                .chain([&mut step.result])
                .for_each(|lanes| lanes.slot = slots[lanes.slot]);
            routine.steps.push(step);
        }
        routine
    }
}
