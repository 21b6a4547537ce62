//! The kernels whose results depend on an order within whole, dense rows: scans, sorts and scatters.

use super::{Problem, parts};
use crate::{BufferId, Domain};
use std::fmt;
use truexec_ir::ReduceOp;

/// A dense matrix that fills one buffer, and the buffer that its result fills.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rows {
    /// The number of rows.
    pub count: usize,
    /// The elements of each.
    pub length: usize,
    /// What is read.
    pub input: BufferId,
    /// What is written.
    pub output: BufferId,
}

/// An inclusive prefix scan of each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scan {
    /// How two elements combine.
    pub op: ReduceOp,
    /// The data and the result.
    pub rows: Rows,
}

/// Writes the `I64` positions that sort each row. See [`truexec_ir::Op::Sort`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sort {
    /// Whether the greatest element comes first.
    pub descending: bool,
    /// The keys and the result.
    pub rows: Rows,
}

/// Copies rows, and then updates some of them in order. See [`truexec_ir::Op::Scatter`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scatter {
    /// How an update is combined with its row; `None` replaces it.
    pub op: Option<ReduceOp>,
    /// The data and the result.
    pub rows: Rows,
    /// The number of updates.
    pub count: usize,
    /// The `I64` row of each update.
    pub subscripts: BufferId,
    /// The dense rows of updates.
    pub updates: BufferId,
}

parts!(Scan { operands: [rows.input], results: [rows.output], programs: [] });
parts!(Sort { operands: [rows.input], results: [rows.output], programs: [] });
parts!(Scatter { operands: [rows.input, subscripts, updates], results: [rows.output], programs: [] });

macro_rules! row_problems {
    ($($kind:ty => $word:literal),+) => {$(
        impl Problem for $kind {
            fn kind(&self) -> &'static str {
                $word
            }

            fn domain(&self) -> Domain {
                Domain::matrix(self.rows.count, self.rows.length)
            }
        }

        impl fmt::Display for $kind {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(formatter, "{}x{}", self.rows.count, self.rows.length)
            }
        }
    )+};
}

row_problems!(Scan => "scan", Sort => "sort", Scatter => "scatter");
