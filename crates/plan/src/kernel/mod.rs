//! The kinds of kernel, each in a file of its own.
//!
//! A kind is plain hashable data. It lists its buffers and programs once, in [`parts!`], and says what it costs
//! by implementing [`Problem`]. The planner, the arena, the CUDA graph and the reports need nothing else of it.

mod attention;
mod depthwise;
mod fused;
mod gemm;
mod gemv;
mod packed;
mod recurrent;
mod rows;
mod selection;
mod stem;

pub use attention::{Attention, Heads, KvParts, Varlen};
pub use depthwise::Depthwise;
pub use fused::Fused;
pub use gemm::{COLUMN_GROUP, Gemm, Matrix, Window};
pub use gemv::{Gemv, Side, Twin};
pub use packed::Packed;
pub use recurrent::Recurrent;
pub use rows::{Order, Rows, Scan, Scatter, Sort};
pub use selection::{Nms, NonZero};
pub use stem::Stem;

use crate::{Action, Buffer, BufferId, Domain, Live, Precision, Program};
use itertools::Itertools;
use std::fmt;
use std::sync::Arc;
use truexec_ir::Index;

/// One launch.
#[derive(Clone, Debug)]
pub struct Kernel {
    /// What it computes.
    pub work: Work,
    /// How much of that it computes, if a run decides.
    pub live: Option<Live>,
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

/// What a kind of kernel computes, and what that costs. It displays as its sizes.
pub trait Problem: fmt::Display {
    /// A word for reports.
    fn kind(&self) -> &'static str;

    /// The points that its epilogue runs at.
    fn domain(&self) -> Domain;

    /// The type of its MMA's operands, if it has one.
    fn precision(&self) -> Option<Precision> {
        None
    }

    /// Whether its kernels take a [`Live`] extent.
    fn can_skip(&self) -> bool {
        false
    }

    /// The bytes that it must read of its operands, if that is not all of their buffers.
    fn operand_bytes(&self) -> Option<usize> {
        None
    }
}

/// A kernel's buffers and programs, borrowed to be read or to be changed.
struct Parts<B, P> {
    /// What the template reads by itself.
    operands: Vec<B>,
    /// What the template writes by itself.
    results: Vec<B>,
    /// The last one is the epilogue, which makes all other stores.
    programs: Vec<P>,
}

/// Names the fields of a kind of kernel that are its [`Parts`].
macro_rules! parts {
    ($kind:ty {
        operands: [$($($operand:ident).+),*],
        results: [$($optional:ident?.$result:ident)?],
        programs: [$($program:ident),*] $(,)?
    }) => {
        impl $kind {
            pub(super) fn parts(&self) -> super::Parts<$crate::BufferId, &$crate::Program> {
                let operands = vec![$(self.$($operand).+),*];
                let results = None$(.or(self.$optional.map(|held| held.$result)))?.into_iter().collect();
                super::Parts { operands, results, programs: vec![$(&self.$program),*] }
            }

            pub(super) fn parts_mut(&mut self) -> super::Parts<&mut $crate::BufferId, &mut $crate::Program> {
                let operands = vec![$(&mut self.$($operand).+),*];
                let results = None$(.or(self.$optional.as_mut().map(|held| &mut held.$result)))?.into_iter().collect();
                super::Parts { operands, results, programs: vec![$(&mut self.$program),*] }
            }
        }
    };
}
use parts;

/// Declares [`Work`] with a variant for each kind, and the only matches over all of them that the planner has.
macro_rules! kinds {
    ($($kind:ident),+) => {
        /// What a kernel computes.
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs, reason = "each variant is documented by the type that it holds")]
        pub enum Work {
            $($kind($kind)),+
        }

        impl Work {
            /// The description that every kind has.
            pub fn problem(&self) -> &dyn Problem {
                match self { $(Self::$kind(work) => work),+ }
            }

            fn parts(&self) -> Parts<BufferId, &Program> {
                match self { $(Self::$kind(work) => work.parts()),+ }
            }

            fn parts_mut(&mut self) -> Parts<&mut BufferId, &mut Program> {
                match self { $(Self::$kind(work) => work.parts_mut()),+ }
            }
        }
    };
}

kinds!(Fused, Gemm, Gemv, Stem, Depthwise, Attention, Recurrent, Scan, Sort, Scatter, NonZero, Nms);

impl Work {
    /// The buffers that are read other than by a program.
    pub fn operands(&self) -> Vec<BufferId> {
        self.parts().operands
    }

    /// Every program.
    pub fn programs(&self) -> impl Iterator<Item = &Program> {
        self.parts().programs.into_iter()
    }

    /// The program that makes the stores.
    pub fn epilogue(&self) -> Option<&Program> {
        self.parts().programs.pop()
    }

    pub(crate) fn epilogue_mut(&mut self) -> Option<&mut Program> {
        self.parts_mut().programs.pop()
    }

    /// The same work on the buffers that `rename` gives.
    pub fn with_buffers(&self, rename: &mut impl FnMut(BufferId) -> BufferId) -> Self {
        let mut work = self.clone();
        let Parts { operands, results, programs } = work.parts_mut();
        let instructions = programs.into_iter().flat_map(|program| &mut program.instructions);
        let accessed = instructions.filter_map(|instruction| match &mut instruction.action {
            Action::Load(buffer, _) | Action::Store(buffer, ..) => Some(buffer),
            _ => None,
        });
        operands.into_iter().chain(accessed).chain(results).for_each(|buffer| *buffer = rename(*buffer));
        work
    }

    /// The least traffic that it needs: each element that it reads or writes, once.
    pub(crate) fn bytes(&self, buffers: &[Buffer]) -> u64 {
        let (Parts { operands, results, programs }, problem) = (self.parts(), self.problem());
        let whole = |ids: &[BufferId]| ids.iter().map(|id| buffers[id.0].bytes()).sum::<usize>();
        let touched = |(id, address): (BufferId, &Index)| {
            let reach = address.vars().iter().fold(1usize, |count, var| count.saturating_mul(var.extent));
            reach.min(buffers[id.0].elements).min(problem.domain().points()) * buffers[id.0].dtype.size()
        };
        let accesses = programs.iter().flat_map(|program| program.loads().chain(program.stores()));
        let direct = problem.operand_bytes().unwrap_or_else(|| whole(&operands)) + whole(&results);
        (direct + accesses.map(touched).sum::<usize>()) as u64
    }
}

impl Kernel {
    /// The buffers that it reads, once each.
    pub fn reads(&self) -> Vec<BufferId> {
        let Parts { operands, programs, .. } = self.work.parts();
        let loaded = programs.into_iter().flat_map(Program::loads).map(|(buffer, _)| buffer);
        operands.into_iter().chain(loaded).chain(self.sizes()).unique().collect()
    }

    /// The buffers that tell it how much work there is. On a GPU it reads them before it waits for the kernel before.
    pub fn sizes(&self) -> impl Iterator<Item = BufferId> + use<> {
        let packed = if let Work::Attention(attention) = &self.work { attention.varlen } else { None };
        self.live.map(|live| live.buffer).into_iter().chain(packed.map(|packed| packed.table))
    }

    /// The buffers that it writes to, once each.
    pub fn writes(&self) -> Vec<BufferId> {
        let Parts { results, programs, .. } = self.work.parts();
        let stored = programs.into_iter().flat_map(Program::stores).map(|(buffer, _)| buffer);
        results.into_iter().chain(stored).unique().collect()
    }
}

impl fmt::Display for Work {
    /// One line: the kind and the sizes.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.problem().kind(), self.problem())
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Parts { operands, results, programs } = self.work.parts();
        write!(formatter, "{}", self.work)?;
        for (verb, buffers) in [("reads", operands), ("writes", results)] {
            if !buffers.is_empty() {
                write!(formatter, ", {verb} {}", buffers.iter().join(" "))?;
            }
        }
        self.live.iter().try_for_each(|live| write!(formatter, ", {live}"))?;
        match self.origins.is_empty() {
            true => writeln!(formatter)?,
            false => {
                writeln!(formatter, "  # {}", self.origins.iter().map(|name| name.escape_debug()).join(" "))?
            }
        }
        programs.into_iter().try_for_each(|program| write!(formatter, "{program}"))
    }
}
