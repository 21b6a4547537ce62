//! Elementwise work and reductions: a kernel that is nothing but its program.

use super::{Problem, parts};
use crate::{Domain, Program};
use std::fmt;

/// Runs a program at every row and column. Without a reduction there is one column.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fused {
    /// The extent of the variable [`crate::ROW`].
    pub rows: usize,
    /// The extent of the variable [`crate::COLUMN`].
    pub columns: usize,
    /// What happens at each point.
    pub program: Program,
}

parts!(Fused { operands: [], results: [], programs: [program] });

impl Problem for Fused {
    fn kind(&self) -> &'static str {
        if self.program.has_reduction() { "reduction" } else { "elementwise" }
    }

    fn can_skip(&self) -> bool {
        // Live rows are counted in 32 bits.
        self.rows < 1 << 30
    }

    fn domain(&self) -> Domain {
        Domain::matrix(self.rows, self.columns)
    }
}

impl fmt::Display for Fused {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.columns {
            1 => write!(formatter, "{}", self.rows),
            columns => write!(formatter, "{}x{columns}", self.rows),
        }
    }
}
