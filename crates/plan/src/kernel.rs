//! The kinds of kernel. A heavy one is a problem, which is plain hashable data, and an epilogue.

use crate::{BufferId, Precision, Program};
use itertools::Itertools;
use std::fmt;
use std::sync::Arc;
use truexec_ir::{Index, ReduceOp, WindowAxis};
use truexec_tensor::Dims;

/// One launch.
#[derive(Clone, Debug)]
pub struct Kernel {
    /// What it computes.
    pub work: Work,
    /// The names of the model's nodes that it runs.
    pub origins: Vec<Arc<str>>,
    /// The operations of its matmuls or convolution, as the model defines them.
    pub flops: u64,
    /// The least traffic that it needs: each element that it reads or writes, once.
    pub bytes: u64,
    /// The precision that `flops` run in; `None` for types without one, like `F64` or `I64`, and without `flops`.
    pub precision: Option<Precision>,
    /// Why that is wider than requested, if it is.
    pub fallback: Option<String>,
}

/// What a kernel computes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Work {
    /// Any mix of elementwise operations and reductions.
    Fused(Fused),
    /// A matmul or a convolution.
    Product(Product),
    /// Two matmuls around a softmax.
    Attention(Attention),
    /// Combines each element of a row with those before it.
    Scan(ReduceOp, Rows),
    /// Writes the `I64` positions that sort each row, greatest first if set. See [`truexec_ir::Op::Sort`].
    Sort(bool, Rows),
    /// See [`truexec_ir::Op::Scatter`].
    Scatter(Scatter),
}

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

/// Matrices whose rows are contiguous. Every offset and stride is a multiple of 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    /// The buffer, whose type is [`Precision::operand_type`].
    pub buffer: BufferId,
    /// The address of the first element.
    pub offset: usize,
    /// The distance from one matrix to the next. A grouped convolution's need not be aligned.
    pub batch_stride: usize,
    /// The distance from one row to the next.
    pub row_stride: usize,
}

/// Gives its epilogue, at each batch, row and column, the sum over taps and channels of
/// `a[batch, pixel(row, tap), channel] * b[batch, column * taps + tap, channel]`.
///
/// A convolution's rows are its output pixels, and its batches are its groups.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    /// What enters the multipliers. `Tf32` rounds each `F32` operand to 10 bits of mantissa.
    pub precision: Precision,
    /// The extents of batches, rows and columns.
    pub domain: [usize; 3],
    /// The elements that are summed at each tap.
    pub channels: usize,
    /// Which pixels each row reads. Without it there is one tap, and `pixel(row, tap)` is `row`.
    pub window: Option<Window>,
    /// The activations: a row for each pixel.
    pub a: Matrix,
    /// The weights. Without groups, memory goes on to a multiple of [`COLUMN_GROUP`] columns.
    pub b: Matrix,
    /// Turns the sum into stores.
    pub epilogue: Program,
}

/// Tensor-core kernels read the columns of `b` in whole groups of this many.
pub const COLUMN_GROUP: usize = 32;

/// The geometry of a convolution over depth, height and width. Pixels and taps count row-major.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// The size of an input image. Images follow each other without a gap.
    pub input: [usize; 3],
    /// The size of an output image.
    pub output: [usize; 3],
    /// The size of the filter.
    pub taps: [usize; 3],
    /// How the filter moves. A tap in the padding reads zero.
    pub axes: [WindowAxis; 3],
}

/// The matrices of every head. The one of `batch` starts at
/// `offset + batch / heads * batch_stride + batch % heads * head_stride`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    /// The first head of each sample.
    pub matrix: Matrix,
    /// The distance from one head to the next.
    pub head_stride: usize,
}

/// Gives its epilogue `softmax(score(queries * keys^T)) * values` at each batch, query and column.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    /// What enters the multipliers: `Fp32`, `Fp16` or `Bf16`.
    pub precision: Precision,
    /// The extents of batches (samples times heads), queries and the columns of `values`.
    pub domain: [usize; 3],
    /// The heads of one sample.
    pub heads: usize,
    /// The rows of `keys` and `values`.
    pub length: usize,
    /// The columns of `queries` and `keys`.
    pub channels: usize,
    /// Queries, keys and values.
    pub operands: [Heads; 3],
    /// Runs at each batch, query and key on the dot product. Its last register is the score.
    pub score: Program,
    /// Whether a row whose scores are all minus infinity gives zeros, not NaN.
    pub zero_if_masked: bool,
    /// Turns the result into stores.
    pub epilogue: Program,
}

/// Reads a dense matrix that fills one buffer, and writes another of the same shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rows {
    /// The rows and the length of each.
    pub shape: [usize; 2],
    /// What is read.
    pub input: BufferId,
    /// What is written.
    pub output: BufferId,
}

/// Copies rows, and then updates some of them in order.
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

impl Product {
    /// The number of places that the filter has.
    pub fn taps(&self) -> usize {
        self.window.map_or(1, |window| window.taps.iter().product())
    }

    /// The rows of `a`.
    pub fn pixels(&self) -> usize {
        let images = |window: &Window| self.domain[1] / window.output.iter().product::<usize>();
        self.window.map_or(self.domain[1], |window| images(&window) * window.input.iter().product::<usize>())
    }
}

impl Work {
    /// A word for reports.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Fused(fused) if fused.program.has_reduction() => "reduction",
            Self::Fused(_) => "elementwise",
            Self::Product(Product { window: Some(_), .. }) => "convolution",
            Self::Product(_) => "matmul",
            Self::Attention(_) => "attention",
            Self::Scan(..) => "scan",
            Self::Sort(..) => "sort",
            Self::Scatter(_) => "scatter",
        }
    }

    /// The program that makes the stores, with the extents of its domain.
    pub fn storing_program(&self) -> Option<(&Program, [usize; 3])> {
        match self {
            Self::Fused(Fused { rows, columns, program }) => Some((program, [1, *rows, *columns])),
            Self::Product(Product { epilogue, domain, .. })
            | Self::Attention(Attention { epilogue, domain, .. }) => Some((epilogue, *domain)),
            Self::Scan(..) | Self::Sort(..) | Self::Scatter(_) => None,
        }
    }

    pub(crate) fn storing_program_mut(&mut self) -> Option<&mut Program> {
        match self {
            Self::Fused(Fused { program, .. })
            | Self::Product(Product { epilogue: program, .. })
            | Self::Attention(Attention { epilogue: program, .. }) => Some(program),
            Self::Scan(..) | Self::Sort(..) | Self::Scatter(_) => None,
        }
    }

    /// Every program.
    pub fn programs(&self) -> impl Iterator<Item = &Program> {
        let score = if let Self::Attention(attention) = self { Some(&attention.score) } else { None };
        score.into_iter().chain(self.storing_program().map(|(program, _)| program))
    }

    /// The buffers that are read other than by a program.
    pub fn operands(&self) -> Vec<BufferId> {
        match self {
            Self::Fused(_) => Vec::new(),
            Self::Product(product) => vec![product.a.buffer, product.b.buffer],
            Self::Attention(attention) => {
                attention.operands.iter().map(|heads| heads.matrix.buffer).collect()
            }
            Self::Scan(_, rows) | Self::Sort(_, rows) => vec![rows.input],
            Self::Scatter(scatter) => vec![scatter.rows.input, scatter.subscripts, scatter.updates],
        }
    }

    /// The same work on the buffers that `rename` gives.
    pub fn with_buffers(&self, rename: &mut impl FnMut(BufferId) -> BufferId) -> Self {
        self.with_addresses(&mut |buffer| (rename(buffer), 0))
    }

    /// The same work with each buffer replaced by a part of another, given as that buffer and an offset.
    pub(crate) fn with_addresses(&self, locate: &mut impl FnMut(BufferId) -> (BufferId, usize)) -> Self {
        let mut work = self.clone();
        let (matrices, programs, whole): (Vec<&mut Matrix>, Vec<&mut Program>, Vec<&mut BufferId>) =
            match &mut work {
                Self::Fused(fused) => (vec![], vec![&mut fused.program], vec![]),
                Self::Product(Product { a, b, epilogue, .. }) => (vec![a, b], vec![epilogue], vec![]),
                Self::Attention(Attention { operands, score, epilogue, .. }) => (
                    operands.iter_mut().map(|heads| &mut heads.matrix).collect(),
                    vec![score, epilogue],
                    vec![],
                ),
                Self::Scan(_, rows) | Self::Sort(_, rows) => {
                    (vec![], vec![], vec![&mut rows.input, &mut rows.output])
                }
                Self::Scatter(Scatter { rows, subscripts, updates, .. }) => {
                    (vec![], vec![], vec![&mut rows.input, &mut rows.output, subscripts, updates])
                }
            };
        for matrix in matrices {
            let (buffer, offset) = locate(matrix.buffer);
            (matrix.buffer, matrix.offset) = (buffer, matrix.offset + offset);
        }
        for instruction in programs.into_iter().flat_map(|program| &mut program.instructions) {
            if let crate::Action::Load(buffer, address) | crate::Action::Store(buffer, address, _) =
                &mut instruction.action
            {
                let (located, offset) = locate(*buffer);
                (*buffer, *address) = (located, address.clone() + Index::from(offset as i64));
            }
        }
        whole.into_iter().for_each(|buffer| *buffer = locate(*buffer).0);
        work
    }
}

impl Kernel {
    /// The buffers that it reads, once each.
    pub fn reads(&self) -> Vec<BufferId> {
        let loaded = self.work.programs().flat_map(Program::loads).map(|(buffer, _)| buffer);
        self.work.operands().into_iter().chain(loaded).unique().collect()
    }

    /// The buffers that it writes to, once each.
    pub fn writes(&self) -> Vec<BufferId> {
        match &self.work {
            Work::Scan(_, rows) | Work::Sort(_, rows) | Work::Scatter(Scatter { rows, .. }) => {
                vec![rows.output]
            }
            work => work.programs().flat_map(Program::stores).map(|(buffer, _)| buffer).unique().collect(),
        }
    }
}

impl fmt::Display for Work {
    /// One line: the kind and the sizes.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let without_ones = |sizes: &[usize], kept: usize| {
            let leading = sizes[..sizes.len() - kept].iter().take_while(|&&size| size == 1).count();
            Dims(&sizes[leading..]).to_string()
        };
        write!(formatter, "{} ", self.kind())?;
        match self {
            Self::Fused(Fused { rows, columns: 1, .. }) => write!(formatter, "{rows}"),
            Self::Fused(Fused { rows, columns, .. }) => write!(formatter, "{rows}x{columns}"),
            Self::Product(Product { domain, channels, window: None, .. }) => {
                write!(formatter, "{} over {channels}", without_ones(domain, 2))
            }
            Self::Product(Product { domain, channels, window: Some(window), .. }) => {
                write!(
                    formatter,
                    "{} over {}x{channels}",
                    without_ones(domain, 2),
                    without_ones(&window.taps, 2)
                )
            }
            Self::Attention(Attention { domain, length, .. }) => {
                write!(formatter, "{} over {length}", Dims(domain))
            }
            Self::Scan(_, rows) | Self::Sort(_, rows) | Self::Scatter(Scatter { rows, .. }) => {
                write!(formatter, "{}", Dims(&rows.shape))
            }
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let operands = self.work.operands().iter().map(|buffer| format!(" {buffer}")).join("");
        writeln!(formatter, "{}{operands}", self.work)?;
        self.work.programs().try_for_each(|program| write!(formatter, "{program}"))
    }
}
