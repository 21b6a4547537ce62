//! A whole recurrent layer as one persistent kernel.

use super::{Problem, parts};
use crate::{BufferId, Domain, Precision, Program};
use std::fmt;
use truexec_ir::{Recurrence, RecurrentSizes};

/// Gives its epilogue the result of a [`Recurrence`]: a batch for each direction, and a row for each sequence at
/// each step and then in each state. Its buffers are dense, as [`truexec_ir::RecurrentInputs`] describes them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Recurrent {
    /// The type in which the weights multiply the hidden state. The states themselves stay FP32.
    pub precision: Precision,
    /// The cell and the directions.
    pub recurrence: Recurrence,
    /// The sizes.
    pub sizes: RecurrentSizes,
    /// What the inputs add to the gates, in any float type.
    pub x: BufferId,
    /// The recurrent weights, in [`Precision::operand_type`].
    pub weights: BufferId,
    /// Their bias, in `F32`.
    pub bias: BufferId,
    /// The first states, in `F32`.
    pub initial: BufferId,
    /// The length of each sequence, in `I32`.
    pub lengths: BufferId,
    /// Turns outputs and states into stores.
    pub epilogue: Program,
}

parts!(Recurrent { operands: [x, weights, bias, initial, lengths], results: [], programs: [epilogue] });

impl Problem for Recurrent {
    fn kind(&self) -> &'static str {
        "recurrent"
    }

    fn domain(&self) -> Domain {
        let RecurrentSizes { steps, sequences, directions, hidden } = self.sizes;
        Domain {
            batches: directions,
            rows: (steps + self.recurrence.cell.states()) * sequences,
            columns: hidden,
        }
    }

    fn precision(&self) -> Option<Precision> {
        Some(self.precision)
    }
}

impl fmt::Display for Recurrent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let RecurrentSizes { steps, sequences, directions, hidden } = self.sizes;
        let cell = format!("{:?}", self.recurrence.cell).to_uppercase();
        write!(formatter, "{directions} x {cell} T={steps} B={sequences} H={hidden}")
    }
}
