//! Internal to truexec: turns a plan's kernels into CUDA text. It needs no GPU and no CUDA library.
//!
//! [`Generator::tactics`] lists the ways to run a kernel, and [`Generator::launch`] spells one out. A
//! kernel's text is hand-written templates from `cuda/`, after definitions generated from its programs.
//! Addresses, scales and a GEMM's sizes are parameters, so that layers share their text.

mod attention;
mod body;
mod depthwise;
mod epilogue;
mod fused;
mod gates;
mod gemm;
mod gemv;
mod launch;
mod parameters;
mod recurrent;
mod rows;
mod scalar;
mod source;
mod stem;
mod tactic;
mod wgmma;

pub use launch::{Grid, KERNEL_NAME, Launch};
pub use parameters::{Divisor, Field, Im2colAxis, MapAxis, TensorMap};
pub use scalar::storage_type;
pub use tactic::Tactic;

use truexec_plan::{Buffer, Kernel, Live, Plan, Precision, Work};

/// What code is generated for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Machine {
    /// The compute capability whose instructions may be used: 90 for Hopper.
    pub architecture: u32,
    /// The number of SMs.
    pub sm_count: usize,
    /// The most shared memory that a CTA may have.
    pub shared_bytes: usize,
}

impl Machine {
    /// A GPU of this architecture, with the shared memory that all of its kind have.
    pub fn new(architecture: u32, sm_count: usize) -> Self {
        let kibibytes = match architecture {
            ..80 => 64,
            80 | 87 => 163,
            90..120 => 227,
            _ => 99,
        };
        Self { architecture, sm_count, shared_bytes: kibibytes << 10 }
    }

    /// Only Hopper has `wgmma`; its successors do not.
    fn has_wgmma(self) -> bool {
        self.architecture == 90
    }

    /// Whether `mma.sync` multiplies in `precision` on tensor cores. Data-centre Blackwell takes its FP8 form,
    /// but converts the operands and multiplies in FP16; see [`Machine::executed`].
    fn has_mma(self, precision: Precision) -> bool {
        match precision {
            Precision::Fp16 | Precision::Int8 => self.architecture >= 75,
            Precision::Tf32 | Precision::Bf16 => self.architecture >= 80,
            Precision::Fp8 => self.architecture >= 89,
            _ => false,
        }
    }

    fn has_16_bit_mma(self, precision: Precision) -> bool {
        self.has_mma(precision) && precision.operand_type().size() == 2
    }

    fn has_fp8_mma_sync(self) -> bool {
        self.architecture == 89 || self.architecture >= 120
    }

    /// The precision of the instructions that multiply, when `tactic` runs a kernel planned in `planned`.
    pub fn executed(self, tactic: Tactic, planned: Precision) -> Precision {
        match (tactic, planned) {
            (Tactic::GemmMma(_) | Tactic::Stem(_), Precision::Fp8) if !self.has_fp8_mma_sync() => {
                Precision::Fp16
            }
            // It is bound by memory, and reads its operands as narrow as planned.
            (Tactic::AttentionDecode(_), _) => planned,
            _ if tactic.uses_tensor_cores() => planned,
            _ => Precision::Fp32,
        }
    }

    /// The shared memory of each of `ctas` CTAs on one SM. The driver keeps 1 KiB for each.
    fn shared_bytes_per_cta(self, ctas: usize) -> usize {
        (self.shared_bytes + 1024) / ctas - 1024
    }
}

/// Generates the kernels of one plan.
#[derive(Clone, Copy, Debug)]
pub struct Generator<'a> {
    buffers: &'a [Buffer],
    is_approximate: bool,
    divides_exactly: bool,
    machine: Machine,
    is_generic: bool,
    /// That of the kernel at hand.
    live: Option<Live>,
}

impl<'a> Generator<'a> {
    /// A generator for the kernels of `plan`.
    pub fn new(plan: &'a Plan, machine: Machine) -> Self {
        Self {
            buffers: &plan.buffers,
            is_approximate: plan.is_approximate,
            divides_exactly: plan.divides_exactly,
            machine,
            is_generic: false,
            live: None,
        }
    }

    /// A generator whose text takes the input's sizes as parameters, and so serves other shapes too.
    pub fn generic(self) -> Self {
        Self { is_generic: true, ..self }
    }

    /// The tactics that can run `kernel`, the most promising first. There is at least one.
    ///
    /// [`Tactic::Plain`] can run anything, and is listed only if nothing else can.
    pub fn tactics(&self, kernel: &Kernel) -> Vec<Tactic> {
        let generator = &Self { live: kernel.live, ..*self };
        let tactics = match &kernel.work {
            Work::Fused(fused) => fused::tactics(generator, fused),
            Work::Gemm(gemm) => gemm::tactics(generator, gemm),
            Work::Stem(work) => stem::tactics(self.machine, work),
            Work::Gemv(gemv) => gemv::tactics(self.machine, gemv),
            Work::Depthwise(work) => depthwise::tactics(self.machine, work),
            Work::Attention(attention) => attention::tactics(self.machine, attention),
            Work::Recurrent(work) => recurrent::tactics(self.machine, work),
            Work::Scan(scan) => rows::scan::tactics(self.machine, scan),
            Work::Sort(sort) => rows::sort::tactics(generator, sort),
            Work::Scatter(scatter) => rows::scatter::tactics(generator, scatter),
            Work::NonZero(work) => rows::selection::non_zero_tactics(self.machine, work),
            Work::Nms(work) => rows::selection::nms_tactics(self.machine, work),
        };
        if tactics.is_empty() { vec![Tactic::Plain] } else { tactics }
    }

    /// The text, parameters and threads of `kernel`. `tactic` is plain, or one of [`Generator::tactics`].
    pub fn launch(&self, kernel: &Kernel, tactic: Tactic) -> Launch {
        let generator = &Self { live: kernel.live, ..*self };
        match &kernel.work {
            Work::Fused(fused) => fused::launch(generator, fused, tactic),
            Work::Gemm(gemm) => gemm::launch(generator, gemm, tactic),
            Work::Stem(work) => stem::launch(generator, work, tactic),
            Work::Gemv(gemv) => gemv::launch(generator, gemv, tactic),
            Work::Depthwise(work) => depthwise::launch(generator, work, tactic),
            Work::Attention(attention) => attention::launch(generator, attention, tactic),
            Work::Recurrent(work) => recurrent::launch(generator, work, tactic),
            Work::Scan(scan) => rows::scan::launch(generator, scan, tactic),
            Work::Sort(sort) => rows::sort::launch(generator, sort, tactic),
            Work::Scatter(scatter) => rows::scatter::launch(generator, scatter, tactic),
            Work::NonZero(work) => rows::selection::non_zero_launch(generator, work, tactic),
            Work::Nms(work) => rows::selection::nms_launch(generator, work, tactic),
        }
    }
}

/// The text that every kernel starts with, for kernels written by hand elsewhere.
pub fn prelude() -> String {
    source::PRELUDE.concat()
}
