//! Writes a program out as straight-line C++, at several points of its domain at once.
//!
//! Equal expressions are named once, so whatever the points share is computed once. Where their
//! addresses are neighbours and aligned, they are loaded or stored as one vector.

use crate::Field;
use crate::gates::self_gated;
use crate::scalar::{held_type, literal, operation, storage_type};
use crate::source::Source;
use itertools::Itertools;
use std::collections::HashMap;
use std::hash::Hash;
use truexec_ir::{Atom, Index, ScalarOp};
use truexec_plan::{Action, BufferId, COLUMN, Program, Register, register_type};
use truexec_tensor::DType;

/// The widest access, in bytes.
const VECTOR_BYTES: usize = 16;

/// A greater offset or factor may follow from a size, and is a parameter of a generic kernel.
const MAX_STRUCTURAL: i64 = 8;

/// A batch, a row and a column.
pub type Point = [Index; 3];

/// Points that are evaluated together, the lanes of a vector, and what is known at each so far.
pub struct Frame {
    points: Vec<Point>,
    values: HashMap<Register, Vec<String>>,
    subscripts: HashMap<usize, Vec<Index>>,
}

/// Neighbouring elements in a variable, as they were loaded.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Pack {
    pub name: String,
    pub kind: String,
    pub bytes: usize,
}

/// Where the element of one lane is.
#[derive(Clone)]
pub struct Loaded {
    pub pack: Pack,
    pub element: usize,
}

/// One load or store instruction.
struct Access {
    pointer: String,
    /// For each element of the vector, the lanes that have its address.
    lanes: Vec<Vec<usize>>,
}

/// The statements of one function.
pub struct Body<'a, 'source> {
    source: &'a mut Source<'source>,
    program: &'a Program,
    /// Whether the strides of rows and batches are parameters.
    lifts_strides: bool,
    text: String,
    scopes: Vec<HashMap<String, String>>,
    names: usize,
    variables: Vec<String>,
}

impl Frame {
    pub fn new(points: Vec<Point>) -> Self {
        Self { points, values: HashMap::new(), subscripts: HashMap::new() }
    }

    /// Says what `register` is, at one lane for all or at each.
    pub fn set(&mut self, register: Register, values: impl IntoIterator<Item = String>) {
        let values = values.into_iter().collect_vec();
        self.values.insert(register, values.into_iter().cycle().take(self.points.len()).collect());
    }

    /// Says where `register` is at each lane.
    pub fn set_loaded(&mut self, register: Register, lanes: &[Loaded]) {
        self.set(register, lanes.iter().map(|lane| format!("get({}, {})", lane.pack.name, lane.element)));
    }

    fn at_each_lane(&self, index: &Index) -> Vec<Index> {
        let at = |(lane, point): (usize, &Point)| {
            index.substitute(&|var| {
                point.get(var.id).unwrap_or_else(|| &self.subscripts[&var.id][lane]).clone()
            })
        };
        self.points.iter().enumerate().map(at).collect()
    }
}

/// Whether `register` is a load that needs nothing but the point.
pub fn is_direct_load(program: &Program, register: Register) -> bool {
    matches!(&program[register].action, Action::Load(_, address) if address.vars().iter().all(|var| var.id <= COLUMN))
}

/// The type that counts to `extent`.
pub fn counter_type(extent: usize) -> &'static str {
    if extent < 1 << 30 { "int" } else { "i64" }
}

impl<'a, 'source> Body<'a, 'source> {
    pub fn new(source: &'a mut Source<'source>, program: &'a Program, lifts_strides: bool) -> Self {
        let (text, scopes) = (String::new(), vec![HashMap::new()]);
        Self { source, program, lifts_strides, text, scopes, names: 0, variables: Vec::new() }
    }

    pub fn line(&mut self, statement: impl AsRef<str>) {
        self.text += &format!("{:1$}{2}\n", "", 2 * self.scopes.len(), statement.as_ref());
    }

    /// Writes a block, whose names end with it.
    pub fn block(&mut self, head: impl AsRef<str>, contents: impl FnOnce(&mut Self)) {
        self.line(format!("{} {{", head.as_ref()));
        self.scopes.push(HashMap::new());
        contents(self);
        self.scopes.pop();
        self.line("}");
    }

    /// The name of a constant with the value of `expression`.
    pub fn name(&mut self, kind: &str, expression: impl AsRef<str>) -> String {
        let key = format!("{kind} {}", expression.as_ref());
        if let Some(name) = self.scopes.iter().find_map(|scope| scope.get(&key)) {
            return name.clone();
        }
        let name = format!("v{}", self.names);
        self.names += 1;
        self.line(format!("const {kind} {name} = {};", expression.as_ref()));
        self.scopes.last_mut().expect("there is an outermost scope").insert(key, name.clone());
        name
    }

    /// The C++ variable `name`, with values in `0..extent`, for use in points.
    pub fn variable(&mut self, name: &str, extent: usize) -> Index {
        let id = self.variables.iter().position(|known| known == name).unwrap_or_else(|| {
            self.variables.push(name.into());
            self.variables.len() - 1
        });
        Index::var(id, extent)
    }

    /// A rough count of the instructions so far. An access takes the time of several.
    pub fn cost(&self) -> usize {
        const ACCESS_COST: usize = 8;
        let accesses = self.text.matches("load<").count() + self.text.matches("store(").count();
        self.text.lines().count() + ACCESS_COST * accesses
    }

    /// Appends the function to the source.
    pub fn finish(self, head: &str) {
        self.source.append(format!("{head} {{\n{}}}", self.text));
    }

    /// The name of `register` at each lane. A reduction or an accumulator must have been set in the frame.
    pub fn evaluate(&mut self, frame: &mut Frame, register: Register) -> Vec<String> {
        if let Some(known) = frame.values.get(&register) {
            return known.clone();
        }
        let (program, dtype) = (self.program, self.program[register].dtype);
        self.evaluate_subscripts(frame, register);
        let expressions = match &program[register].action {
            Action::Literal(value) => vec![self.literal(register, *value, dtype)],
            Action::Position(index) => {
                frame.at_each_lane(index).iter().map(|index| self.index(index)).collect()
            }
            Action::Within(index, size) => {
                let unsigned = if is_long(index) { "u64" } else { "u32" };
                let size = self.size(register, *size);
                let within = |index| format!("({unsigned})({}) < ({unsigned}){size}", self.index(index));
                frame.at_each_lane(index).iter().map(within).collect()
            }
            Action::Load(..) => {
                let lanes = self.load(frame, register);
                frame.set_loaded(register, &lanes);
                frame.values[&register].clone()
            }
            Action::Apply(op, operands) => self.apply(frame, *op, operands, dtype),
            Action::Subscript(var, operand) => {
                self.source.parameters.report_faults();
                let extent = self.size(register, var.extent);
                let resolve = |value| format!("resolved({value}, {extent}, p.fault, p.number)");
                let values = self.evaluate(frame, *operand).into_iter().map(resolve);
                let names = values.map(|value| self.name(counter_type(var.extent), value)).collect_vec();
                frame
                    .subscripts
                    .insert(var.id, names.iter().map(|name| self.variable(name, var.extent)).collect());
                names
            }
            action @ (Action::Accumulator
            | Action::Twin
            | Action::Reduce(..)
            | Action::Guard(_)
            | Action::Store(..)) => {
                unreachable!("{action:?} is the caller's to handle")
            }
        };
        let names =
            expressions.iter().map(|expression| self.name(held_type(dtype), expression)).collect_vec();
        frame.set(register, names);
        frame.values[&register].clone()
    }

    /// Issues the loads of `register`, and leaves the elements packed.
    pub fn load(&mut self, frame: &Frame, register: Register) -> Vec<Loaded> {
        let instruction = &self.program[register];
        let Action::Load(buffer, address) = &instruction.action else { unreachable!("it is a load") };
        let mut lanes = Vec::new();
        for Access { pointer, lanes: users } in self.accesses(frame, *buffer, address, false) {
            let kind = format!("Pack<{}, {}>", storage_type(instruction.dtype), users.len());
            let name = self.name(&kind, format!("load<{}>({pointer})", users.len()));
            let pack = Pack { name, kind, bytes: users.len() * instruction.dtype.size() };
            for (element, users) in users.into_iter().enumerate() {
                lanes.extend(users.into_iter().map(|lane| (lane, Loaded { pack: pack.clone(), element })));
            }
        }
        lanes.into_iter().sorted_by_cached_key(|(lane, _)| *lane).map(|(_, loaded)| loaded).collect()
    }

    /// Evaluates what `register` stores, and returns the statements that store it if `condition` holds.
    ///
    /// The caller writes them after all loads, which the compiler could not move above a store.
    pub fn prepare_store(&mut self, frame: &mut Frame, register: Register, condition: &str) -> Vec<String> {
        let program = self.program;
        let Action::Store(buffer, address, value) = &program[register].action else {
            unreachable!("it is a store")
        };
        let (guard, value) = program.unguarded(*value);
        let condition = guard
            .map_or(condition.into(), |guard| format!("{condition} & {}", self.evaluate(frame, guard)[0]));
        // Storing floats as bytes rounds, saturates and packs them in one go.
        let value = match (&program[value].action, program[register].dtype) {
            (Action::Apply(ScalarOp::Quantize, from), DType::I8) if program[from[0]].dtype != DType::F64 => {
                from[0]
            }
            _ => value,
        };
        self.evaluate_subscripts(frame, register);
        let values = self.evaluate(frame, value);
        let store = |Access { pointer, lanes }| {
            format!(
                "store({pointer}, {{{}}}, {condition});",
                lanes.iter().map(|lanes| &values[lanes[0]]).join(", ")
            )
        };
        self.accesses(frame, *buffer, address, true).into_iter().map(store).collect()
    }

    fn evaluate_subscripts(&mut self, frame: &mut Frame, register: Register) {
        let operands = self.program[register].action.operands().len();
        for subscript in self.program.dependencies(register).into_iter().skip(operands) {
            self.evaluate(frame, subscript);
        }
    }

    /// A number that follows from the input's sizes: in a generic kernel a parameter, one for each `role`.
    pub fn size(&mut self, role: impl Hash, value: usize) -> String {
        match self.source.generator.is_generic {
            true => self.source.parameters.size(role, value as i64),
            false => value.to_string(),
        }
    }

    /// The same for an offset or a factor, of which the small ones are the same at any size.
    fn step(&mut self, role: impl Hash, value: i64, suffix: &str) -> String {
        match self.source.generator.is_generic && value.abs() > MAX_STRUCTURAL {
            true if suffix.is_empty() => self.source.parameters.size(role, value),
            true => format!("(i64){}", self.source.parameters.size(role, value)),
            false => format!("{value}{suffix}"),
        }
    }

    fn literal(&mut self, register: Register, value: truexec_tensor::Scalar, dtype: DType) -> String {
        let number = value.to_f64();
        let is_structural = !number.is_finite() || [0.0, 0.5, 1.0].contains(&number.abs());
        match register_type(dtype) {
            DType::F32 if !is_structural => self.source.parameters.lifted(Field::Float(number as f32)),
            DType::I32 | DType::I64 if self.source.generator.is_generic => {
                format!(
                    "({}){}",
                    held_type(dtype),
                    self.source.parameters.size(register, value.to_int() as i64)
                )
            }
            _ => literal(value, dtype),
        }
    }

    fn apply(&mut self, frame: &mut Frame, op: ScalarOp, operands: &[Register], dtype: DType) -> Vec<String> {
        let is_exact = op == ScalarOp::Div && self.source.generator.divides_exactly;
        let (program, is_approximate) = (self.program, self.source.generator.is_approximate && !is_exact);
        if let (ScalarOp::Mul, &[a, b], DType::F32, true) = (op, operands, dtype, is_approximate)
            && let Some((function, x)) = self_gated(program, a, b).or_else(|| self_gated(program, b, a))
        {
            return self.evaluate(frame, x).iter().map(|x| format!("{function}({x})")).collect();
        }
        let values = operands.iter().map(|&operand| self.evaluate(frame, operand)).collect_vec();
        let from = program[operands[operands.len() - 1]].dtype;
        let at = |lane: usize| {
            let operands = values.iter().map(|lanes| lanes[lane].as_str()).collect_vec();
            operation(op, &operands, from, dtype, is_approximate)
        };
        (0..frame.points.len()).map(at).collect()
    }

    /// The fewest vector accesses that reach `address` at all lanes, in whatever order the lanes have them.
    fn accesses(
        &mut self,
        frame: &Frame,
        buffer: BufferId,
        address: &Index,
        is_written: bool,
    ) -> Vec<Access> {
        let addresses = frame.at_each_lane(address);
        let lanes_at = addresses.iter().cloned().zip(0..).into_group_map();
        let vectors = |width: usize| {
            let firsts =
                addresses.iter().map(|at| at.clone() + -at.offset().rem_euclid(width as i64)).unique();
            let vector = |first: Index| {
                let lanes =
                    (0..width as i64).map(|element| lanes_at.get(&(first.clone() + element)).cloned());
                let lanes = lanes.collect::<Option<Vec<_>>>()?;
                first.is_multiple_of(width).then_some((first, lanes))
            };
            firsts.map(vector).collect::<Option<Vec<_>>>()
        };
        let widest = VECTOR_BYTES / self.source.generator.buffers[buffer.0].dtype.size();
        let mut widths = [16, 8, 4, 2, 1].into_iter().filter(|&width| width <= widest);
        let base = self.source.parameters.pointer(buffer, address.offset(), is_written);
        let base = self.source.parameters.lifted(base);
        let access = |(first, lanes): (Index, _)| {
            // The constant stays outside the sum, where it becomes part of the instruction.
            let varying = self.index(&(first.clone() + -first.offset()));
            let offset = self.step(address, first.offset() - address.offset(), "");
            Access { pointer: format!("{base} + {varying} + {offset}"), lanes }
        };
        widths.find_map(vectors).into_iter().flatten().map(access).collect()
    }

    /// The name of a constant with the value of `index`, whose variables are this body's.
    pub fn index(&mut self, index: &Index) -> String {
        let (kind, suffix) = if is_long(index) { ("i64", "ll") } else { ("int", "") };
        let mut terms = Vec::new();
        for (atom, factor) in index.terms() {
            let is_stride = matches!(atom, Atom::Var(var) if self.variables[var.id] != "access");
            let factor = match (self.lifts_strides && is_stride && *factor != 1, is_long(index)) {
                (true, false) => self.source.parameters.lifted(Field::Int(*factor as i32)),
                (true, true) => self.source.parameters.lifted(Field::Long(*factor)),
                (false, _) => self.step(atom, *factor, suffix),
            };
            terms.push(format!("{} * {factor}", self.atom(atom)));
        }
        if index.offset() != 0 || terms.is_empty() {
            terms.push(self.step(index.terms(), index.offset(), suffix));
        }
        self.name(kind, terms.join(" + "))
    }

    fn atom(&mut self, atom: &Atom) -> String {
        let (inner, size) = match atom {
            Atom::Var(var) => return self.variables[var.id].clone(),
            Atom::Div(inner, size) | Atom::Mod(inner, size) | Atom::Clamp(inner, size) => (inner, size),
        };
        let (kind, unsigned) = if is_long(inner) { ("i64", "u64") } else { ("int", "u32") };
        let number = self.index(inner);
        let divisor = match self.source.generator.is_generic && !is_long(inner) {
            true => self.source.parameters.divisor(inner, *size as u32),
            false => self.size(inner, *size as usize),
        };
        let expression = match atom {
            Atom::Clamp(..) => format!("clamped<{kind}>({number}, {divisor})"),
            Atom::Div(..) => format!("({unsigned}){number} / {divisor}"),
            _ => format!("({unsigned}){number} % {divisor}"),
        };
        self.name(kind, expression)
    }
}

/// Whether 32 bits may not hold every partial sum.
fn is_long(index: &Index) -> bool {
    let (min, max) = index.range();
    min.abs().max(max.abs()).max(index.offset().abs()) >= 1 << 30
}
