//! Moves the elementwise kernels that follow a GEMV into its epilogue, if each reads a run of its columns: the
//! rotation of the queries and the keys, and the stores into the cache.
//!
//! A rotation reads each column together with a partner. The GEMV then computes the two as twins.

use crate::merge::{max_subscript, renumbered};
use crate::{Action, BufferId, COLUMN, Fused, Gemv, Kernel, Program, ROW, Register, Twin, Work};
use itertools::Itertools;
use std::ops::Range;
use truexec_ir::{Index, ScalarOp};
use truexec_tensor::DType;

/// Bounds the compiler's time. Each sequel is written out for both twins.
const MAX_INSTRUCTIONS: usize = 256;

/// The sequels of one GEMV so far.
pub struct Sequels {
    gemv: Gemv,
    /// Where it stores its result, if that is one dense matrix.
    result: Option<BufferId>,
    sequels: Vec<Sequel>,
    /// From a column to its partner, in the first half of each run of twice this many.
    distance: Option<usize>,
}

/// A kernel with a point for each row and each of some columns of the result.
struct Sequel {
    program: Program,
    columns: Range<usize>,
    /// The loads that are of a point's partner. Any other of the result is of the point itself.
    partners: Vec<Register>,
}

impl Sequels {
    pub fn of(gemv: &Gemv) -> Self {
        let dense = Index::var(ROW, gemv.m) * gemv.n as i64 + Index::var(COLUMN, gemv.n);
        let is_guarded = gemv.epilogue.iter().any(|(_, step)| matches!(step.action, Action::Guard(_)));
        let store = gemv.epilogue.stores().exactly_one().ok().filter(|(_, at)| **at == dense && !is_guarded);
        Self {
            gemv: gemv.clone(),
            result: store.map(|(buffer, _)| buffer),
            sequels: Vec::new(),
            distance: None,
        }
    }

    /// Takes `kernel`, which is the next, if it is a sequel.
    pub fn add(&mut self, kernel: &Kernel) -> bool {
        let Work::Fused(fused) = &kernel.work else { return false };
        let programs = || self.sequels.iter().map(|sequel| &sequel.program);
        let length: usize = programs().chain([&fused.program]).map(|own| own.instructions.len()).sum();
        let written = programs().flat_map(Program::stores).map(|(buffer, _)| buffer).collect_vec();
        let earlier = programs().chain([&self.gemv.prologue, &self.gemv.epilogue]);
        let read = earlier.flat_map(Program::loads).map(|(buffer, _)| buffer).collect_vec();
        let is_free = kernel.live.is_none()
            && length <= MAX_INSTRUCTIONS
            && !kernel.reads().iter().any(|buffer| written.contains(buffer))
            && !kernel.writes().iter().any(|&buffer| read.contains(&buffer) || Some(buffer) == self.result);
        let Some((sequel, distance)) = is_free.then(|| self.as_sequel(fused)).flatten() else { return false };
        let runs = self.sequels.iter().chain([&sequel]).flat_map(|own| [own.columns.start, own.columns.end]);
        let fits =
            distance.is_none_or(|half| runs.chain([self.gemv.n]).all(|end| end.is_multiple_of(2 * half)));
        if fits {
            self.sequels.push(sequel);
            self.distance = distance;
        }
        fits
    }

    /// `fused` as a sequel, and the distance of partners with it.
    fn as_sequel(&self, fused: &Fused) -> Option<(Sequel, Option<usize>)> {
        let (&Gemv { m, n, .. }, program) = (&self.gemv, &fused.program);
        let loads = program.iter().filter_map(|(register, step)| match &step.action {
            Action::Load(buffer, address) if Some(*buffer) == self.result => Some((register, address)),
            _ => None,
        });
        let (loads, width) = (loads.collect_vec(), fused.rows / m);
        let is_plain = |(_, address): &(_, &Index)| address.vars().iter().all(|var| var.id == ROW);
        let is_guarded = program.iter().any(|(_, step)| matches!(step.action, Action::Guard(_)));
        let is_elementwise = fused.columns == 1 && !program.has_reduction() && !is_guarded;
        (is_elementwise && width * m == fused.rows && width <= n && loads.iter().all(is_plain))
            .then_some(())?;
        let at = |address: &Index, point: usize| address.evaluate(&[0, point as i64]) as usize;
        let first =
            loads.iter().map(|(_, address)| at(address, 0)).min().filter(|first| first + width <= n)?;

        // Addresses are spelled in many ways, and there are few enough points to compare them all.
        let reads = |address: &Index, column: &dyn Fn(usize) -> usize| {
            (0..fused.rows)
                .all(|point| at(address, point) == point / width * n + first + column(point % width))
        };
        let (mut partners, mut distance) = (Vec::new(), self.distance);
        for &(register, address) in loads.iter().filter(|(_, address)| !reads(address, &|own| own)) {
            let half = *distance.get_or_insert((at(address, 0) - first).max(1));
            reads(address, &|own| if own / half % 2 == 0 { own + half } else { own - half }).then_some(())?;
            partners.push(register);
        }
        Some((Sequel { program: program.clone(), columns: first..first + width, partners }, distance))
    }

    /// The GEMV with all of them in its epilogue.
    pub fn finish(self) -> Gemv {
        let Some(result) = self.result.filter(|_| !self.sequels.is_empty()) else { return self.gemv };
        let sides = if self.distance.is_some() { 2 } else { 1 };
        let (n, row) = (self.gemv.n / sides, Index::var(ROW, self.gemv.m));
        let column_of = |pair: &Index, side: usize| match self.distance {
            Some(half) => pair.floor_div(half) * (2 * half) as i64 + pair.modulo(half) + (side * half) as i64,
            None => pair.clone(),
        };
        let mut epilogue = Program::default();
        let own = |side: usize| {
            let point = [Index::default(), row.clone(), column_of(&Index::var(COLUMN, n), side)];
            let mut stored = None;
            extend(&mut epilogue, &self.gemv.epilogue, &point, |program, _, action, dtype| match action {
                Action::Accumulator if side > 0 => program.push(Action::Twin, dtype),
                Action::Store(.., value) => {
                    stored = Some(program.push(Action::Apply(ScalarOp::Cast, vec![value]), dtype));
                    program.push(action, dtype)
                }
                _ => program.push(action, dtype),
            });
            stored
        };
        let results = (0..sides).flat_map(own).collect_vec();

        for (Sequel { program, columns, partners }, side) in self.sequels.iter().cartesian_product(0..sides) {
            let (pair, pairs) =
                (Index::var(COLUMN, n) + -((columns.start / sides) as i64), columns.len() / sides);
            let is_own = epilogue.push(Action::Within(pair.clone(), pairs), DType::Bool);
            let element = row.clone() * columns.len() as i64 + column_of(&pair.clamped(pairs), side);
            let point = [Index::default(), element, Index::default()];
            extend(&mut epilogue, program, &point, |program, old, action, dtype| match action {
                Action::Load(buffer, _) if buffer == result => {
                    results[side ^ usize::from(partners.contains(&old))]
                }
                Action::Store(buffer, address, value) => {
                    let guarded = program.push(Action::Guard([is_own, value]), program[value].dtype);
                    program.push(Action::Store(buffer, address, guarded), dtype)
                }
                _ => program.push(action, dtype),
            });
        }
        Gemv { n, twin: self.distance.map(Twin::Partner), epilogue, ..self.gemv }
    }
}

/// Appends `part` at `point` to `whole`. `push` is given each instruction's old register, and returns its new one.
fn extend(
    whole: &mut Program,
    part: &Program,
    point: &[Index; 3],
    mut push: impl FnMut(&mut Program, Register, Action, DType) -> Register,
) {
    let part = renumbered(part, max_subscript(whole));
    let part = part.substitute(&|var| point.get(var.id).cloned().unwrap_or(Index::var(var.id, var.extent)));
    let mut registers = Vec::<Register>::new();
    for (old, instruction) in part.iter() {
        let action = instruction.action.map(|register| registers[register.0], Index::clone);
        registers.push(push(whole, old, action, instruction.dtype));
    }
}
