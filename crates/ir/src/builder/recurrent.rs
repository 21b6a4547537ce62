//! Recurrent layers: as one node, or step by step.

use super::Builder;
use crate::{Index, Op, Recurrence, RecurrentInputs, ScalarOp, Value};
use anyhow::{Result, bail, ensure};
use itertools::{Itertools, izip};
use std::cell::RefCell;
use truexec_tensor::{DType, Dims};

impl Builder {
    /// A [`Recurrence`] of any hidden size. Added units have no weights, and stay zero in every cell.
    pub fn recurrent(&mut self, recurrence: Recurrence, inputs: RecurrentInputs) -> Result<Value> {
        let RecurrentInputs { x, weights, bias, initial, lengths } = inputs;
        let (dtype, gates) = (self.common_dtype(&[x, weights, bias, initial])?, recurrence.cell.gates());
        let (&[steps, sequences, directions, _], &[.., hidden]) = (self.shape(x), self.shape(weights)) else {
            bail!("the gates' inputs {} must have four axes", Dims(self.shape(x)));
        };
        let states = recurrence.cell.states();
        for (value, wanted) in [
            (x, &[steps, sequences, directions, gates * hidden][..]),
            (weights, &[directions, gates * hidden, hidden]),
            (bias, &[directions, gates * hidden]),
            (initial, &[states, sequences, directions, hidden]),
            (lengths, &[sequences]),
        ] {
            let found = self.shape(value);
            ensure!(found == wanted, "an operand of {} must be {}", Dims(found), Dims(wanted));
        }
        let padded = hidden.next_multiple_of(Recurrence::HIDDEN_UNIT);
        let mut pad = |value: Value, axis: usize| self.with_padded_units(value, axis, hidden, padded);
        let weights = pad(weights, 2)?;
        let [x, weights, bias, initial] = [pad(x, 3)?, pad(weights, 1)?, pad(bias, 1)?, pad(initial, 3)?];
        let operands = [x, weights, bias, initial, self.cast(lengths, DType::I32)?];
        let shape = [steps + states, sequences, directions, padded];
        let result = self.push(Op::Recurrent(recurrence), &operands, dtype, &shape)?;
        self.slice(result, 3, 0, hidden, 1)
    }

    /// What [`Builder::recurrent`] gives, from a matmul and elementwise nodes for each step of each direction.
    pub fn unrolled(&mut self, recurrence: Recurrence, inputs: RecurrentInputs) -> Result<Value> {
        let directions: Vec<_> = (0..self.shape(inputs.x)[2])
            .map(|direction| self.unrolled_direction(recurrence, inputs, direction))
            .try_collect()?;
        self.concat(&directions, 2)
    }

    fn unrolled_direction(
        &mut self,
        recurrence: Recurrence,
        inputs: RecurrentInputs,
        direction: usize,
    ) -> Result<Value> {
        let (cell, [steps, sequences]) = (recurrence.cell, [0, 1].map(|axis| self.shape(inputs.x)[axis]));
        let hidden = self.shape(inputs.weights)[2];
        let [x, weights, bias, initial] =
            [(inputs.x, 2), (inputs.weights, 0), (inputs.bias, 0), (inputs.initial, 2)]
                .map(|(value, axis)| self.slice(value, axis, direction, 1, 1));
        let (x, weights, bias) = (x?, weights?, bias?);
        let (lengths, zero) =
            (self.reshape(inputs.lengths, &[sequences, 1, 1])?, self.scalar(self.dtype(x), 0));
        let (mut states, mut outputs) = (self.chunks(initial?, 0, 1)?, vec![zero; steps]);
        for time in (0..steps).map(|step| recurrence.time(direction, step, steps)) {
            let product = self.matmul_transposed(states[0], weights)?;
            let (own, recurred) = (self.slice(x, 0, time, 1, 1)?, self.map(ScalarOp::Add, &[product, bias])?);
            let (own, recurred) = (self.chunks(own, 3, hidden)?, self.chunks(recurred, 3, hidden)?);
            let builder = RefCell::new(&mut *self);
            let apply = |op, operands: &[Value]| {
                builder.borrow_mut().map(op, operands).expect("all are floats of one shape")
            };
            let next = cell.step(&own, &recurred, &states, &apply);
            let has_ended = self.map_scalar(ScalarOp::LessEqual, lengths, time as i64)?;
            outputs[time] = self.map(ScalarOp::Select, &[has_ended, zero, next[0]])?;
            let kept =
                izip!(states, next).map(|(old, new)| self.map(ScalarOp::Select, &[has_ended, old, new]));
            states = kept.try_collect()?;
        }
        self.concat(&[outputs, states].concat(), 0)
    }

    fn chunks(&mut self, x: Value, axis: usize, size: usize) -> Result<Vec<Value>> {
        (0..self.shape(x)[axis]).step_by(size).map(|start| self.slice(x, axis, start, size, 1)).collect()
    }

    /// Pads each run of `units` along `axis` to `padded`, with zeros.
    fn with_padded_units(&mut self, x: Value, axis: usize, units: usize, padded: usize) -> Result<Value> {
        if units == padded {
            return Ok(x);
        }
        let mut shape = self.shape(x).to_vec();
        let size = shape[axis];
        shape[axis] = size / units * padded;
        let mut at = Index::axes(&shape);
        let (run, unit) = (at[axis].floor_div(padded), at[axis].modulo(padded));
        // An added unit is sent beyond the axis.
        at[axis] = run * units as i64 + unit.floor_div(units) * size as i64 + unit;
        self.padded_view(x, &shape, at, 0)
    }
}
