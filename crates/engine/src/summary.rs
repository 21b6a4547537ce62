//! Describes a plan as plain data, for reports.

use crate::Shapes;
use crate::compiled::Compiled;
use crate::specialization::Specialization;
use itertools::{Itertools, izip};
use truexec_import::Resolved;
use truexec_ir::ScalarOp;
use truexec_plan::{Action, Kernel, Packing, Place, Port, Work};
use truexec_summary::{KernelKind, KernelSummary, PlanSummary, TensorSummary};
use truexec_tensor::Tensor;

/// The model's inputs and outputs at a request's shapes. A size that the data decides is at its bound.
pub struct Ports {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

impl Ports {
    fn shapes(&self) -> Shapes {
        self.inputs.iter().map(|port| (&port.name, port.shape.clone())).collect()
    }
}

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

/// What a plan with live sizes executes for one request. `inputs` are its tensors, if the host has them.
pub fn of_request(
    specialization: &Specialization,
    ports: &Ports,
    resolved: &Resolved,
    inputs: &[Tensor],
) -> PlanSummary {
    let Specialization { compiled: Compiled { plan, .. }, packing, .. } = specialization;
    let mut summary = specialization.summary.clone();
    let bounds = std::mem::replace(&mut summary.inputs, tensors(&ports.inputs));
    summary.outputs = tensors(&ports.outputs);
    summary.batch = specialization.batch_axis.as_ref().map_or(1, |at| ports.shapes().0[&at.input][at.axis]);
    let lengths = packing.as_ref().map(|packing| sequence_lengths(packing, ports, inputs));
    let tokens = packing
        .as_ref()
        .zip(lengths.as_ref())
        .map(|(packing, lengths)| lengths.iter().sum::<f64>() / packing.tokens as f64);
    for (kernel, described) in izip!(&plan.kernels, &mut summary.kernels) {
        let given = kernel.live.and_then(|live| {
            let extent = resolved
                .extents
                .get(live.address)
                .filter(|_| matches!(plan[live.buffer].place, Place::Input(_)))?;
            Some(*extent as f64 / live.bound(kernel.work.problem().domain()) as f64)
        });
        let Some(share) = given.or(tokens.filter(|_| kernel.sizes().count() > 0)) else { continue };
        let flops_share = match (&kernel.work, &lengths) {
            (Work::Attention(attention), Some(lengths)) if let Some(varlen) = attention.varlen => {
                lengths.iter().map(|length| length * length).sum::<f64>()
                    / (varlen.tokens * attention.kv_len) as f64
            }
            _ => share,
        };
        let weights = kernel.work.operands().into_iter().filter(|&id| plan[id].is_constant());
        let weights = weights.map(|id| plan[id].bytes() as u64).sum::<u64>().min(kernel.bytes);
        described.flops = (kernel.flops as f64 * flops_share).round() as u64;
        described.bytes = weights + ((kernel.bytes - weights) as f64 * share).round() as u64;
    }
    // Only the outermost live axis is skipped, unless the tokens are packed.
    for (bound, own) in izip!(&bounds, &summary.inputs).filter(|_| packing.is_none()) {
        let inner = bound.shape.iter().position(|&size| size > 1).map_or(0, |outermost| outermost + 1);
        let shape = own.shape[..inner].iter().chain(&bound.shape[inner..]).copied().collect_vec();
        summary.padded_inputs.push(TensorSummary::new(&own.name, &own.dtype, shape));
    }
    summary
}

/// How many tokens each sample has. Where padding is skipped, those that the mask leaves stand for that.
fn sequence_lengths(packing: &Packing, ports: &Ports, inputs: &[Tensor]) -> Vec<f64> {
    let shape = &ports.inputs[packing.input].shape;
    match inputs.get(packing.input).filter(|mask| packing.padding.is_some() && !mask.is_empty()) {
        Some(mask) => {
            let is_kept = mask.scalars().map(|flag| flag.to_f64() != 0.0).collect_vec();
            is_kept
                .chunks(shape[1])
                .map(|row| row.iter().filter(|&&is_kept| is_kept).count() as f64)
                .collect()
        }
        None => vec![shape[1] as f64; shape[0]],
    }
}

/// Tuned kernels may have taken the place of generic ones since `summary` was made.
pub fn update_tactics(summary: &mut PlanSummary, compiled: &Compiled) {
    summary.kernels.iter_mut().zip(kernels(compiled)).for_each(|(kernel, now)| kernel.tactic = now.tactic);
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
