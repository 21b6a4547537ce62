//! Internal to truexec: turns a plan's kernels into CUDA text. It needs no GPU and no CUDA library.
//!
//! [`Generator::tactics`] lists the ways to run a kernel, and [`Generator::launch`] spells one out. A
//! kernel's text is hand-written templates from `cuda/`, after definitions generated from its programs.
//! Addresses, scales and a heavy kernel's sizes are parameters, so that layers share their text.

mod attention;
mod body;
mod epilogue;
mod fused;
mod gates;
mod launch;
mod parameters;
mod product;
mod scalar;
mod sequential;
mod source;
mod tactic;
mod warpgroup;

pub use launch::{Grid, KERNEL_NAME, Launch};
pub use parameters::{Field, MapAxis, MapWindow, TensorMap};
pub use scalar::storage_type;
pub use tactic::Tactic;

use truexec_plan::{Buffer, Plan, Work};

/// What code is generated for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Machine {
    /// The compute capability whose instructions may be used: 90 for Hopper.
    pub architecture: u32,
    /// The number of multiprocessors.
    pub multiprocessors: usize,
    /// The most shared memory that a block may have.
    pub shared_bytes: usize,
}

impl Machine {
    /// A GPU of this architecture, with the shared memory that all of its kind have.
    pub fn new(architecture: u32, multiprocessors: usize) -> Self {
        let kibibytes = match architecture {
            ..80 => 64,
            80 | 87 => 163,
            90..120 => 227,
            _ => 99,
        };
        Self { architecture, multiprocessors, shared_bytes: kibibytes << 10 }
    }

    /// Only Hopper has `wgmma`; its successors do not.
    fn has_warpgroups(self) -> bool {
        self.architecture == 90
    }

    /// The shared memory of each of `blocks` blocks on one multiprocessor. The driver keeps 1 KiB for each.
    fn shared_bytes_each(self, blocks: usize) -> usize {
        (self.shared_bytes + 1024) / blocks - 1024
    }
}

/// Generates the kernels of one plan.
#[derive(Clone, Copy, Debug)]
pub struct Generator<'a> {
    buffers: &'a [Buffer],
    is_approximate: bool,
    divides_exactly: bool,
    machine: Machine,
}

impl<'a> Generator<'a> {
    /// A generator for the kernels of `plan`.
    pub fn new(plan: &'a Plan, machine: Machine) -> Self {
        Self {
            buffers: &plan.buffers,
            is_approximate: plan.is_approximate,
            divides_exactly: plan.divides_exactly,
            machine,
        }
    }

    /// The tactics that can run `work`, the most promising first. There is at least one.
    ///
    /// [`Tactic::Plain`] can run anything, and is listed only if nothing else can.
    pub fn tactics(&self, work: &Work) -> Vec<Tactic> {
        let tactics = match work {
            Work::Fused(fused) => fused::tactics(self, fused),
            Work::Product(product) => product::tactics(self, product),
            Work::Attention(attention) => attention::tactics(self.machine, attention),
            Work::Scan(..) | Work::Sort(..) | Work::Scatter(_) => Vec::new(),
        };
        if tactics.is_empty() { vec![Tactic::Plain] } else { tactics }
    }

    /// The text, parameters and threads of `work`. `tactic` is plain, or one of [`Generator::tactics`].
    pub fn launch(&self, work: &Work, tactic: Tactic) -> Launch {
        match work {
            Work::Fused(fused) => fused::launch(self, fused, tactic),
            Work::Product(product) => product::launch(self, product, tactic),
            Work::Attention(attention) => attention::launch(self, attention, tactic),
            Work::Scan(op, rows) => sequential::scan(self, *op, rows),
            Work::Sort(descending, rows) => sequential::sort(self, *descending, rows),
            Work::Scatter(scatter) => sequential::scatter(self, scatter),
        }
    }
}

/// The text that every kernel starts with, for kernels written by hand elsewhere.
pub fn prelude() -> String {
    source::PRELUDE.concat()
}
