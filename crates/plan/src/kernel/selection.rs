//! The kernels that select a number of things that only the data tells.

use super::{Parts, Problem};
use crate::{BufferId, Domain, Program, Rows};
use std::fmt;

/// Lists the true elements of one row of bytes. See [`truexec_ir::Op::NonZero`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NonZero {
    /// The flags, and their `I32` positions with the count.
    pub rows: Rows,
}

/// Non-maximum suppression in each row. See [`truexec_ir::Op::Nms`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Nms {
    /// How boxes are measured, and how many take part.
    pub rule: truexec_ir::Nms,
    /// The `F32` scores, and the `I32` positions of each row's survivors with their count.
    pub rows: Rows,
    /// The most survivors of a row.
    pub max_kept: usize,
    /// The corners of all boxes, as dense `F32`.
    pub boxes: BufferId,
    /// The sets of boxes that the rows share.
    pub groups: usize,
    /// The boxes of one set.
    pub group_length: usize,
    /// One `F32`: the IoU above which a box suppresses another.
    pub threshold: BufferId,
}

super::rows::row_kind!(NonZero, "nonzero", reads [], may_read [], may_write []);
super::rows::row_kind!(Nms, "nms", reads [boxes, threshold], may_read [], may_write []);

impl fmt::Display for NonZero {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rows.length.fmt(formatter)
    }
}

impl fmt::Display for Nms {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}, keeping up to {}", self.rows, self.max_kept)
    }
}
