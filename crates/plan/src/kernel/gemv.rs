//! Matmuls of a few rows, whose time is that of reading the weights once.

use super::{Matrix, Packed, Parts, Problem};
use crate::{BufferId, Domain, Precision, Program};
use std::fmt;

/// Gives its epilogue, at each row and column, the sum over `k` of `prologue(row, k) * weights[column, k]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Gemv {
    /// The type that both factors are rounded to. `Tf32` rounds nothing here.
    pub precision: Precision,
    /// The rows of the result.
    pub m: usize,
    /// The columns of the result.
    pub n: usize,
    /// The length of each dot product, a multiple of 8.
    pub k: usize,
    /// A row for each column of the result.
    pub weights: Matrix,
    /// What turns codes into weights, if they are packed.
    pub packed: Option<Packed>,
    /// A second dot product at each point, which the epilogue gets as [`crate::Action::Twin`].
    pub twin: Option<Twin>,
    /// Runs at each row and position along K, which it may reduce over, as a norm does. Its last register is the
    /// activation there. Every CTA computes all of them, which takes less time than a launch.
    pub prologue: Program,
    /// Turns the accumulator into stores.
    pub epilogue: Program,
}

/// The weights of a GEMV's second dot product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Twin {
    /// Those of another matmul, laid out and packed alike.
    Other(Side),
    /// The GEMV's own have `2 * n` rows, and alternate between this many first ones and as many twins.
    Partner(usize),
}

/// The weights of one of a GEMV's dot products.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Side {
    /// As [`Gemv::weights`].
    pub weights: Matrix,
    /// As [`Gemv::packed`].
    pub packed: Option<Packed>,
}

impl Gemv {
    /// A row of activations must fit the shared memory of any GPU.
    pub const MAX_ROW_BYTES: usize = 58 << 10;

    /// The points that [`Gemv::prologue`] runs at.
    pub fn prologue_domain(&self) -> Domain {
        Domain::matrix(self.m, self.k)
    }

    /// The bytes of one column's weights, without their scales.
    pub fn column_bytes(&self) -> usize {
        self.k * self.weight_bits() / 8
    }

    /// The bits of a weight or of its code.
    pub fn weight_bits(&self) -> usize {
        self.packed.map_or(8 * self.precision.operand_type().size(), |packed| packed.blocks.bits)
    }

    /// The weights of the first dot product, and of any twin.
    pub fn sides(&self) -> impl Iterator<Item = Side> + Clone {
        let own = Side { weights: self.weights, packed: self.packed };
        let twin = self.twin.map(|twin| if let Twin::Other(other) = twin { other } else { own });
        [own].into_iter().chain(twin)
    }

    /// The row of its weights that a column has on one of the [sides](Gemv::sides).
    pub fn weight_row(&self, column: usize, side: usize) -> usize {
        match self.twin {
            Some(Twin::Partner(distance)) => column + (column / distance + side) * distance,
            _ => column,
        }
    }

    pub(super) fn parts(&self) -> Parts<BufferId, &Program> {
        let (mut weights, mut packed, mut twin) = (self.weights, self.packed, self.twin);
        let operands =
            operands(&mut weights, &mut packed, &mut twin).into_iter().map(|buffer| *buffer).collect();
        Parts { operands, results: Vec::new(), programs: vec![&self.prologue, &self.epilogue] }
    }

    pub(super) fn parts_mut(&mut self) -> Parts<&mut BufferId, &mut Program> {
        let operands = operands(&mut self.weights, &mut self.packed, &mut self.twin);
        Parts { operands, results: Vec::new(), programs: vec![&mut self.prologue, &mut self.epilogue] }
    }
}

fn operands<'a>(
    weights: &'a mut Matrix,
    packed: &'a mut Option<Packed>,
    twin: &'a mut Option<Twin>,
) -> Vec<&'a mut BufferId> {
    let mut sides = vec![(weights, packed)];
    if let Some(Twin::Other(Side { weights, packed })) = twin {
        sides.push((weights, packed));
    }
    let buffers = sides.into_iter().flat_map(|(weights, packed)| {
        [&mut weights.buffer].into_iter().chain(packed.iter_mut().flat_map(Packed::buffers_mut))
    });
    buffers.collect()
}

impl Problem for Gemv {
    fn kind(&self) -> &'static str {
        "gemv"
    }

    fn domain(&self) -> Domain {
        Domain::matrix(self.m, self.n)
    }

    fn precision(&self) -> Option<Precision> {
        Some(self.precision)
    }
}

impl fmt::Display for Gemv {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let twice = if self.twin.is_some() { "2x" } else { "" };
        write!(formatter, "M={} N={twice}{} K={}", self.m, self.n, self.k)?;
        self.packed.iter().try_for_each(|packed| write!(formatter, " {packed}"))
    }
}
