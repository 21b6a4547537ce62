//! Recurrent layers. Each job takes a few sequences of one direction through all of their steps.

use crate::convert::convert;
use crate::interpreter::{Routine, Tile, even_share, runs};
use crate::math::{map_in_place, sigmoid, tanh};
use crate::memory::Memory;
use crate::microkernel::{Packed, ROW_UNIT};
use crate::operand::Operand;
use anyhow::Result;
use bytemuck::{Pod, cast_slice_mut};
use itertools::{Itertools, izip};
use rayon::prelude::*;
use std::ops::Range;
use truexec_ir::{RecurrentSizes, ScalarOp};
use truexec_plan::{BufferId, Recurrent};
use truexec_tensor::DType;

struct Direction<'a> {
    work: &'a Recurrent,
    x_type: DType,
    number: usize,
    weights: Packed,
    epilogue: &'a Routine,
    memory: &'a Memory<'a>,
}

pub fn run(work: &Recurrent, x_type: DType, epilogue: &Routine, memory: &Memory) -> Result<()> {
    let RecurrentSizes { sequences, directions, hidden, .. } = work.sizes;
    let width = work.recurrence.cell.gates() * hidden;
    let jobs = rayon::current_num_threads().div_ceil(directions);
    let share = even_share(sequences, sequences.div_ceil(jobs).next_multiple_of(ROW_UNIT), ROW_UNIT);
    (0..directions).into_par_iter().try_for_each(|number| {
        let mut weights = vec![0.0; width * hidden];
        Operand { span: memory[&work.weights], precision: work.precision }
            .read(number * width * hidden, &mut weights);
        let weights = Packed::new(&weights, [hidden, width], [1, hidden])?;
        let direction = Direction { work, x_type, number, weights, epilogue, memory };
        runs(0..sequences, share).par_bridge().try_for_each(|sequences| direction.run(sequences))
    })
}

impl Direction<'_> {
    fn run(&self, own: Range<usize>) -> Result<()> {
        let (work, cell) = (self.work, self.work.recurrence.cell);
        let RecurrentSizes { steps, sequences, directions, hidden } = work.sizes;
        let (width, rows) = (cell.gates() * hidden, |index: usize| {
            own.start + index * sequences..own.end + index * sequences
        });
        // A gate or a state of all of the job's sequences, from a buffer with a row of `width` for each.
        let gather = |buffer, dtype, index: usize, width: usize, first: usize| {
            let starts = rows(index).map(|row| (row * directions + self.number) * width + first);
            starts.flat_map(|start| self.read(buffer, dtype, DType::F32, start, hidden)).collect::<Vec<f32>>()
        };
        let bias: Vec<f32> = self.read(work.bias, DType::F32, DType::F32, self.number * width, width);
        let lengths: Vec<i32> = self.read(work.lengths, DType::I32, DType::I32, own.start, own.len());
        let mut states =
            (0..cell.states()).map(|state| gather(work.initial, DType::F32, state, hidden, 0)).collect_vec();
        let mut products = vec![0.0; own.len() * width];
        for time in (0..steps).map(|step| work.recurrence.time(self.number, step, steps)) {
            self.weights.multiply(&self.as_operand(&states[0]), hidden, &mut products);
            let recurred = |first: usize| {
                let rows =
                    products.chunks_exact(width).map(|row| izip!(&row[first..][..hidden], &bias[first..]));
                rows.flatten().map(|(product, bias)| product + bias).collect_vec()
            };
            let firsts = (0..width).step_by(hidden);
            let x = firsts.clone().map(|first| gather(work.x, self.x_type, time, width, first)).collect_vec();
            let mut next = cell.step(&x, &firsts.map(recurred).collect_vec(), &states, &apply);
            let mut output = next[0].clone();
            for ended in lengths.iter().positions(|&length| i64::from(length) <= time as i64) {
                let units = ended * hidden..(ended + 1) * hidden;
                izip!(&mut next, &states)
                    .for_each(|(new, old)| new[units.clone()].copy_from_slice(&old[units.clone()]));
                output[units].fill(0.0);
            }
            states = next;
            self.store(rows(time), &mut output)?;
        }
        izip!(steps.., &mut states).try_for_each(|(index, state)| self.store(rows(index), state))
    }

    fn read<T: Pod>(&self, buffer: BufferId, from: DType, to: DType, start: usize, count: usize) -> Vec<T> {
        let mut elements = vec![T::zeroed(); count];
        let source = self.memory[&buffer].part(start * from.size(), count * from.size());
        convert(from, source.bytes(), to, cast_slice_mut(&mut elements));
        elements
    }

    /// The hidden state, rounded as a tensor core is given it.
    fn as_operand(&self, hidden: &[f32]) -> Vec<f32> {
        let (dtype, mut rounded, mut narrow) =
            (self.work.precision.operand_type(), hidden.to_vec(), hidden.to_vec());
        let narrow = &mut cast_slice_mut(&mut narrow)[..hidden.len() * dtype.size()];
        convert(DType::F32, bytemuck::cast_slice(hidden), dtype, narrow);
        convert(dtype, narrow, DType::F32, cast_slice_mut(&mut rounded));
        rounded
    }

    fn store(&self, rows: Range<usize>, values: &mut [f32]) -> Result<()> {
        let tile = Tile { batch: self.number, rows, columns: 0..self.work.sizes.hidden };
        self.epilogue.run_on_accumulators(&tile, cast_slice_mut(values), self.memory)
    }
}

/// The operations of the cells, on vectors.
#[expect(clippy::redundant_closure, reason = "only a closure can be forced into the loop")]
fn apply(op: ScalarOp, operands: &[Vec<f32>]) -> Vec<f32> {
    let mut result = operands[0].clone();
    let pairs = izip!(&mut result, &operands[operands.len() - 1]);
    match op {
        ScalarOp::Add => pairs.for_each(|(x, y)| *x += y),
        ScalarOp::Sub => pairs.for_each(|(x, y)| *x -= y),
        ScalarOp::Mul => pairs.for_each(|(x, y)| *x *= y),
        ScalarOp::Sigmoid => map_in_place(
            &mut result,
            #[inline(always)]
            |x| sigmoid(x),
        ),
        ScalarOp::Tanh => map_in_place(
            &mut result,
            #[inline(always)]
            |x| tanh(x),
        ),
        _ => unreachable!("no cell has {op:?}"),
    }
    result
}
