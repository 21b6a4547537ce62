//! Recurrent layers, and the one definition of what their cells compute.

use crate::{Node, ScalarOp, Value};

/// A recurrent layer over `T` steps, `B` sequences and `D` directions, with `H` hidden units.
///
/// The result is `[T + states, B, D, H]`: the output of each step, and then the states at the end. After a
/// sequence's length its output is zero, and its states stay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Recurrence {
    /// What one step computes.
    pub cell: Cell,
    /// The directions from this one on go from the last step to the first.
    pub first_reversed: usize,
}

/// The inputs of an [`crate::Op::Recurrent`].
#[derive(Clone, Copy, Debug)]
pub struct RecurrentInputs {
    /// `[T, B, D, gates * H]`: what each step's input adds to the gates.
    pub x: Value,
    /// `[D, gates * H, H]`, which multiply the hidden state.
    pub weights: Value,
    /// `[D, gates * H]`, added to that product.
    pub bias: Value,
    /// `[states, B, D, H]`. The first is the hidden state.
    pub initial: Value,
    /// `[B]`, as `I32`.
    pub lengths: Value,
}

/// The sizes of an [`crate::Op::Recurrent`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the names are the documentation")]
pub struct RecurrentSizes {
    pub steps: usize,
    pub sequences: usize,
    pub directions: usize,
    pub hidden: usize,
}

/// The cells that cuDNN has too. Gates are in ONNX's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cell {
    /// One gate, through tanh.
    Rnn,
    /// The update gate, the reset gate and the candidate. The reset applies after the matmul.
    Gru,
    /// The input, output and forget gates, and the candidate.
    Lstm,
}

impl Recurrence {
    /// `H` is a multiple of this, so that rows of any float type are aligned.
    pub const HIDDEN_UNIT: usize = 8;

    /// The sizes of a node with this operation.
    pub fn sizes(self, node: &Node) -> RecurrentSizes {
        let [rows, sequences, directions, hidden] = std::array::from_fn(|axis| node.shape[axis]);
        RecurrentSizes { steps: rows - self.cell.states(), sequences, directions, hidden }
    }

    /// The position in its sequence of what `direction` reads at its step `step` of `steps`.
    pub fn time(self, direction: usize, step: usize, steps: usize) -> usize {
        if direction < self.first_reversed { step } else { steps - 1 - step }
    }
}

impl RecurrentInputs {
    /// Those of a recurrent node.
    pub fn of(node: &Node) -> Self {
        let [x, weights, bias, initial, lengths] = std::array::from_fn(|input| node.inputs[input]);
        Self { x, weights, bias, initial, lengths }
    }
}

impl Cell {
    /// How many sums each hidden unit has.
    pub fn gates(self) -> usize {
        match self {
            Self::Rnn => 1,
            Self::Gru => 3,
            Self::Lstm => 4,
        }
    }

    /// How many numbers each hidden unit keeps.
    pub fn states(self) -> usize {
        if self == Self::Lstm { 2 } else { 1 }
    }

    /// The states after a step, from each gate's part of the input and of the recurrence, and the states before.
    ///
    /// `apply` does the arithmetic, on numbers, vectors, nodes or text alike.
    pub fn step<T: Clone>(
        self,
        x: &[T],
        recurred: &[T],
        states: &[T],
        apply: &impl Fn(ScalarOp, &[T]) -> T,
    ) -> Vec<T> {
        use ScalarOp::{Add, Mul, Sigmoid, Sub, Tanh};
        let gate = |op, gate: usize| apply(op, &[apply(Add, &[x[gate].clone(), recurred[gate].clone()])]);
        match self {
            Self::Rnn => vec![gate(Tanh, 0)],
            Self::Gru => {
                let recalled = apply(Mul, &[gate(Sigmoid, 1), recurred[2].clone()]);
                let candidate = apply(Tanh, &[apply(Add, &[x[2].clone(), recalled])]);
                let change = apply(Sub, &[states[0].clone(), candidate.clone()]);
                vec![apply(Add, &[candidate, apply(Mul, &[gate(Sigmoid, 0), change])])]
            }
            Self::Lstm => {
                let kept = apply(Mul, &[gate(Sigmoid, 2), states[1].clone()]);
                let memory = apply(Add, &[kept, apply(Mul, &[gate(Sigmoid, 0), gate(Tanh, 3)])]);
                vec![apply(Mul, &[gate(Sigmoid, 1), apply(Tanh, std::slice::from_ref(&memory))]), memory]
            }
        }
    }
}
