//! The kernels whose results depend on an order within whole, dense rows: scans, sorts and scatters.

use super::{Parts, Problem};
use crate::{BufferId, Domain, Program};
use std::fmt;
use truexec_ir::ReduceOp;
use truexec_tensor::DType;

/// A dense matrix that fills one buffer, and the buffer that its result fills. Their floats may differ in width.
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
    /// The length of the parts that `totals` are of.
    pub part: usize,
    /// The total of each part of each row but its last. With them, the parts can be scanned side by side.
    pub totals: Option<BufferId>,
}

/// One pass of [`truexec_ir::Op::Sort`]: writes the positions of the first few keys of each part of each row.
///
/// A key's *rank* is an unsigned integer that is less if the key comes earlier, and equal for keys that tie. Each
/// pass but the first sorts the ranks that the one before it kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sort {
    /// How keys become ranks.
    pub order: Order,
    /// The keys, and the positions that are kept.
    pub rows: Rows,
    /// The length of the parts that are sorted apart. A row's last part may be shorter.
    pub part: usize,
    /// How many keys of a part are kept, if it has that many.
    pub kept: usize,
    /// If the pass merges: the length of the sorted runs that a part consists of.
    pub run: Option<usize>,
    /// The position that each key had at first, if an earlier pass has moved it.
    pub positions: Option<BufferId>,
    /// Where the kept ranks go, if a later kernel needs them.
    pub ranks: Option<BufferId>,
}

/// What a sort puts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Order {
    /// The least key.
    Ascending,
    /// The greatest key.
    Descending,
    /// The keys are subscripts among this many things. Each is checked, and its rank is the thing that it picks.
    Subscripts(usize),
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
    /// The row of each update.
    pub subscripts: BufferId,
    /// If `subscripts` are the ranks that a [`Sort`] wrote: the update that each belongs to.
    pub positions: Option<BufferId>,
    /// The dense rows of updates.
    pub updates: BufferId,
}

impl Sort {
    /// The most ranks of `dtype` that a CTA sorts, which it does in its shared memory.
    pub fn max_sorted(dtype: DType) -> usize {
        if dtype.size() < 8 { 4096 } else { 2048 }
    }

    /// The most ranks of `dtype` that a CTA selects from, which it does in its registers.
    pub fn max_searched(dtype: DType) -> usize {
        4 * Self::max_sorted(dtype)
    }

    /// The parts of one row.
    pub fn part_count(&self) -> usize {
        self.rows.length.div_ceil(self.part)
    }

    /// The length of a row of the results.
    pub fn output_length(&self) -> usize {
        self.rows.length / self.part * self.kept + self.kept.min(self.rows.length % self.part)
    }
}

impl Order {
    /// The type of the ranks of `keys`.
    pub fn rank_type(self, keys: DType) -> DType {
        match (self, keys.size()) {
            (Self::Subscripts(size), _) if size <= 1 << 16 => DType::U16,
            (Self::Subscripts(_), _) | (_, 4) => DType::U32,
            (_, 1) => DType::U8,
            (_, 2) => DType::U16,
            _ => DType::U64,
        }
    }
}

/// Each kind reads `rows.input` and writes `rows.output`, beside the buffers that are named here.
macro_rules! row_kind {
    ($kind:ty, $word:literal, reads [$($read:ident),*], may_read [$($optional:ident)?], may_write [$($written:ident)?]) => {
        impl $kind {
            pub(super) fn parts(&self) -> Parts<BufferId, &Program> {
                let operands = [self.rows.input $(, self.$read)*].into_iter()$(.chain(self.$optional))?.collect();
                let results = [self.rows.output].into_iter()$(.chain(self.$written))?.collect();
                Parts { operands, results, programs: Vec::new() }
            }

            pub(super) fn parts_mut(&mut self) -> Parts<&mut BufferId, &mut Program> {
                let operands = [&mut self.rows.input $(, &mut self.$read)*].into_iter()$(.chain(&mut self.$optional))?;
                let results = [&mut self.rows.output].into_iter()$(.chain(&mut self.$written))?.collect();
                Parts { operands: operands.collect(), results, programs: Vec::new() }
            }
        }

        impl Problem for $kind {
            fn kind(&self) -> &'static str {
                $word
            }

            fn domain(&self) -> Domain {
                Domain::matrix(self.rows.count, self.rows.length)
            }
        }
    };
}
pub(super) use row_kind;

row_kind!(Scan, "scan", reads [], may_read [totals], may_write []);
row_kind!(Sort, "sort", reads [], may_read [positions], may_write [ranks]);
row_kind!(Scatter, "scatter", reads [subscripts, updates], may_read [positions], may_write []);

impl fmt::Display for Rows {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}x{}", self.count, self.length)
    }
}

impl fmt::Display for Scan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rows.fmt(formatter)?;
        self.totals.map_or(Ok(()), |_| write!(formatter, " in parts of {}", self.part))
    }
}

impl fmt::Display for Sort {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rows.fmt(formatter)?;
        if self.part < self.rows.length {
            write!(formatter, " in parts of {}", self.part)?;
        }
        if self.kept < self.part {
            write!(formatter, ", top {}", self.kept)?;
        }
        self.run.map_or(Ok(()), |run| write!(formatter, ", merging runs of {run}"))
    }
}

impl fmt::Display for Scatter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}, {} updates", self.rows, self.count)
    }
}
