//! Writes the program of one kernel.

use crate::crops::Guard;
use crate::layout::{Layout, Location};
use crate::schedule::Schedule;
use crate::sites::{Site, Sites};
use crate::{Action, COLUMN, Instruction, Program, Register, register_type};
use itertools::Itertools;
use std::collections::{BTreeSet, HashMap};
use truexec_ir::{Index, Op, ScalarOp, Value, Var};
use truexec_tensor::DType;

pub struct Emitter<'a> {
    layout: &'a Layout<'a>,
    sites: &'a Sites,
    schedule: &'a Schedule,
    program: Program,
    registers: HashMap<(Value, Site), Register>,
    known: HashMap<Instruction, Register>,
    subscripts: usize,
    /// The nodes that the program computes.
    pub computed: BTreeSet<Value>,
}

impl<'a> Emitter<'a> {
    pub fn new(layout: &'a Layout, sites: &'a Sites, schedule: &'a Schedule) -> Self {
        let (program, registers, known, computed) = Default::default();
        Self { layout, sites, schedule, program, registers, known, subscripts: 0, computed }
    }

    /// Takes the instructions so far that lead to a store or to `result`.
    pub fn take_program(&mut self, result: Option<Register>) -> Program {
        let mut program = std::mem::take(&mut self.program);
        program.retain(|register, instruction| {
            Some(register) == result || matches!(instruction.action, Action::Store(..))
        });
        self.registers.clear();
        self.known.clear();
        program
    }

    pub fn store(&mut self, mut register: Register, location: &Location, site: &Site) {
        let dtype = self.layout.buffer(location).dtype;
        // A store rounds to a narrow float by itself.
        if let Instruction {
            action: Action::Apply(ScalarOp::Cast | ScalarOp::Quantize, operands),
            dtype: rounded,
        } = &self.program[register]
            && *rounded == dtype
            && dtype.is_float()
            && register_type(self.program[operands[0]].dtype) == register_type(dtype)
        {
            register = operands[0];
        }
        if let Some(exists) = self.all_within(site.guards.iter().cloned()) {
            register = self.push(Action::Guard([exists, register]), self.program[register].dtype);
        }
        self.push(Action::Store(location.buffer, location.address.at(&site.coordinates), register), dtype);
    }

    /// Loads `value` or computes it, whichever the schedule chose.
    pub fn read(&mut self, value: Value, site: &Site) -> Register {
        let is_here = self.sites.get(value) == Some(site);
        let is_number = self.layout.graph.uniform_value(value).is_some();
        match &self.schedule.homes[value.0] {
            Some(home) if !is_here && !is_number => self.load(home, &site.coordinates),
            _ => self.compute(value, site),
        }
    }

    pub fn compute(&mut self, value: Value, site: &Site) -> Register {
        if let Some(&register) = self.registers.get(&(value, site.clone())) {
            return register;
        }
        let (graph, at) = (self.layout.graph, &site.coordinates);
        let (node, dtype) = (&graph[value], register_type(graph[value].dtype));
        let reads = self.sites.reads(graph, value, site);
        let operands = reads.iter().map(|(input, site)| self.read(*input, site)).collect_vec();
        let register = match (&node.op, &self.layout.given[value.0]) {
            (Op::Const(constant), _) if node.elements() == 1 => {
                self.push(Action::Literal(constant.tensor.get(0)), dtype)
            }
            (_, Some(given)) => self.load(given, at),
            (Op::Iota, _) => self.push(Action::Position(at[0].clone()), dtype),
            (&Op::Map(op @ (ScalarOp::Cast | ScalarOp::Quantize)), _) => {
                self.convert(op, operands[0], node.dtype)
            }
            (&Op::Map(op), _) => self.push(Action::Apply(op, operands), dtype),
            (Op::View { fill: None, .. }, _) => operands[0],
            (Op::View { coordinates, fill: Some(fill) }, _) => {
                let checks = coordinates.iter().map(|index| index.at(at)).zip(&graph[node.inputs[0]].shape);
                let checks = checks.filter(|(index, size)| !index.is_within(**size));
                self.all_within(checks.map(|(index, &size)| Guard { index, size })).map_or(
                    operands[0],
                    |is_inside| {
                        let fill = self.push(Action::Literal(*fill), dtype);
                        self.push(Action::Apply(ScalarOp::Select, vec![is_inside, operands[0], fill]), dtype)
                    },
                )
            }
            (Op::Gather { coordinates, sizes }, _) => {
                let subscripts =
                    operands.iter().zip(sizes).map(|(&operand, &size)| self.subscript(operand, size));
                let point = at.iter().cloned().chain(subscripts).collect_vec();
                let table = self.schedule.homes[node.inputs[0].0].as_ref().expect("a table has a home");
                self.load(table, &coordinates.iter().map(|index| index.at(&point)).collect_vec())
            }
            (&Op::Reduce(op), _) => self.push(Action::Reduce(op, operands[0]), dtype),
            _ => self.push(Action::Accumulator, dtype),
        };
        let rounding = self.schedule.roundings[value.0];
        let register = rounding.map_or(register, |dtype| self.convert(ScalarOp::Cast, register, dtype));
        self.computed.insert(value);
        self.registers.insert((value, site.clone()), register);
        register
    }

    /// Reads the updates of `value` at `site`, and moves that on along `axis` to where they go.
    pub fn update(&mut self, value: Value, axis: usize, site: &mut Site) -> Register {
        let (graph, node) = (self.layout.graph, &self.layout.graph[value]);
        let [start, update] = [1, 2].map(|input| self.read(node.inputs[input], site));
        let start = self.subscript(start, node.shape[axis] - graph[node.inputs[2]].shape[axis] + 1);
        site.coordinates[axis] = site.coordinates[axis].clone() + start;
        self.computed.insert(value);
        update
    }

    /// Whether all of `guards` hold, if there are any.
    fn all_within(&mut self, guards: impl Iterator<Item = Guard>) -> Option<Register> {
        let checks = guards.map(|Guard { index, size }| self.push(Action::Within(index, size), DType::Bool));
        let checks = checks.collect_vec().into_iter();
        checks.reduce(|all, next| self.push(Action::Apply(ScalarOp::And, vec![all, next]), DType::Bool))
    }

    fn convert(&mut self, op: ScalarOp, operand: Register, dtype: DType) -> Register {
        let held = self.program[operand].dtype;
        let is_exact = held == dtype || dtype == DType::F32 && register_type(held) == dtype;
        if is_exact { operand } else { self.push(Action::Apply(op, vec![operand]), dtype) }
    }

    fn subscript(&mut self, operand: Register, size: usize) -> Index {
        self.subscripts += 1;
        let var = Var { id: COLUMN + self.subscripts, extent: size };
        self.push(Action::Subscript(var, operand), DType::I64);
        Index::var(var.id, size)
    }

    pub fn load(&mut self, location: &Location, coordinates: &[Index]) -> Register {
        self.push(
            Action::Load(location.buffer, location.address.at(coordinates)),
            self.layout.buffer(location).dtype,
        )
    }

    fn push(&mut self, action: Action, dtype: DType) -> Register {
        let instruction = Instruction { action: action.clone(), dtype };
        *self.known.entry(instruction).or_insert_with(|| self.program.push(action, dtype))
    }
}
