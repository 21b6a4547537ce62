//! Recurrent layers: each cell, in both directions, with ragged lengths, and too large for one cluster.

use crate::{Case, Sketch, rounded_tolerance};
use anyhow::Result;
use truexec_ir::{Cell, Recurrence, RecurrentInputs, Value};
use truexec_plan::Precision;
use truexec_tensor::DType;

#[derive(Clone, Copy)]
struct Layer {
    cell: Cell,
    steps: usize,
    sequences: usize,
    directions: usize,
    hidden: usize,
}

const LAYERS: &[(&str, Layer)] = &[
    ("lstm", Layer { cell: Cell::Lstm, steps: 9, sequences: 11, directions: 2, hidden: 64 }),
    ("lstm_streamed", Layer { cell: Cell::Lstm, steps: 4, sequences: 1, directions: 1, hidden: 248 }),
    ("gru_padded", Layer { cell: Cell::Gru, steps: 6, sequences: 3, directions: 2, hidden: 37 }),
    ("rnn", Layer { cell: Cell::Rnn, steps: 7, sequences: 8, directions: 1, hidden: 24 }),
    ("rnn_unrolled", Layer { cell: Cell::Rnn, steps: 3, sequences: 2, directions: 2, hidden: 648 }),
    ("lstm_one_step", Layer { cell: Cell::Lstm, steps: 1, sequences: 2, directions: 1, hidden: 16 }),
];

pub fn cases() -> Vec<Case> {
    let precisions = [Precision::Fp32, Precision::Tf32, Precision::Fp16, Precision::Bf16];
    let case = |(&(name, layer), precision): (&(&str, Layer), Precision)| {
        Case::new(&format!("recurrent/{name}"), precision, rounded_tolerance(precision), move |sketch| {
            layer.draw(sketch)
        })
    };
    itertools::iproduct!(LAYERS, precisions).map(case).collect()
}

impl Layer {
    fn draw(self, sketch: &mut Sketch) -> Result<Vec<Value>> {
        let Self { cell, steps, sequences, directions, hidden } = self;
        let width = cell.gates() * hidden;
        let inputs = RecurrentInputs {
            x: sketch.floats(&[steps, sequences, directions, width]),
            weights: sketch.weights(&[directions, width, hidden], (3.0 / hidden as f64).sqrt()),
            bias: sketch.weights(&[directions, width], 0.5),
            initial: sketch.floats(&[cell.states(), sequences, directions, hidden]),
            lengths: sketch.integers(DType::I64, &[sequences], (steps / 2) as i64..steps as i64 + 2),
        };
        let result = sketch.recurrent(Recurrence { cell, first_reversed: 1 }, inputs)?;
        Ok(vec![sketch.slice(result, 0, 0, steps, 1)?, sketch.slice(result, 0, steps, cell.states(), 1)?])
    }
}
