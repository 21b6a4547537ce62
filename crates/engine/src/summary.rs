//! Describes a plan as plain data, for reports.

use crate::compiled::Compiled;
use truexec_ir::ScalarOp;
use truexec_plan::{Action, Kernel, Port, Work};
use truexec_summary::{KernelKind, KernelSummary, TensorSummary};

pub fn tensors(ports: &[Port]) -> Vec<TensorSummary> {
    ports.iter().map(|port| TensorSummary::new(&port.name, port.dtype, &port.shape[..])).collect()
}

pub fn kernels(compiled: &Compiled) -> Vec<KernelSummary> {
    let describe = |(position, kernel): (usize, &Kernel)| {
        let name = format!("{position}: {}", kernel.work);
        let mut summary = KernelSummary::new(name, kind(kernel), kernel.precision.unwrap_or_default());
        summary.nodes = kernel.origins.iter().map(|origin| origin.to_string()).collect();
        summary.wider_because = kernel.fallback.clone();
        (summary.flops, summary.bytes) = (kernel.flops, kernel.bytes);
        summary.tactic = compiled.executable.tactic(position);
        let executed = compiled.executable.executed_precision(position);
        if let Some(executed) = executed.filter(|&executed| executed != summary.precision) {
            let wanted = std::mem::replace(&mut summary.precision, executed);
            summary.wider_because = Some(format!("this GPU has no {wanted} tensor-core kernel for it"));
        }
        summary
    };
    compiled.plan.kernels.iter().enumerate().map(describe).collect()
}

fn kind(kernel: &Kernel) -> KernelKind {
    let only_moves = |action: &Action| match action {
        Action::Apply(op, _) => {
            matches!(op, ScalarOp::Cast | ScalarOp::Quantize | ScalarOp::Select | ScalarOp::And)
        }
        Action::Reduce(..) | Action::Subscript(..) | Action::Position(_) => false,
        _ => true,
    };
    match &kernel.work {
        Work::Gemm(gemm) if gemm.window.is_none() => KernelKind::MatMul,
        Work::Gemm(_) | Work::Stem(_) | Work::Depthwise(_) => KernelKind::Conv,
        Work::Attention(_) => KernelKind::Attention,
        Work::Gemv(_) | Work::Recurrent(_) => KernelKind::MatMul,
        // A convolution of very few channels, or a matmul of a type that tensor cores do not take.
        Work::Fused(_) if kernel.flops > 0 => KernelKind::Conv,
        Work::Fused(fused) if fused.program.iter().all(|(_, step)| only_moves(&step.action)) => {
            KernelKind::Convert
        }
        Work::Fused(_) => KernelKind::Fused,
        _ => KernelKind::Other,
    }
}
