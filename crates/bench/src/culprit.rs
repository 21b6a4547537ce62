//! Finds the first kernel that goes wrong.
//!
//! The search looks between the kernels of the failing plan itself, so it cannot make the fault go away.

use serde::Serialize;
use truexec_engine::{DType, KernelCheck, PlanSummary};

/// A calibrated range clips far less than this share of a tensor.
const MAX_SATURATED: f64 = 0.05;
/// An INT8 tensor whose values all lie below this is left with two bits.
const MIN_STEPS: f64 = 4.0;

/// A kernel that goes wrong on inputs that were still right.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Culprit {
    /// Its name in the plan.
    pub kernel: String,
    /// How it is carried out.
    pub tactic: String,
    /// The ONNX nodes whose work it does.
    pub nodes: Vec<String>,
    /// What it does wrong, and the remedy.
    pub fault: String,
}

/// The first kernel that is surely wrong, or else the first that is suspect.
pub(crate) fn culprit(plan: &PlanSummary, checks: &[KernelCheck], shows_non_finite: bool) -> Option<Culprit> {
    let first = |fault: fn(&KernelCheck) -> Option<String>| {
        checks.iter().find_map(|check| Some((check, fault(check)?)))
    };
    // A mask holds infinities in FP32 on purpose, so these are suspect only if they reach an output.
    let (check, fault) = first(fault)
        .or_else(|| first(non_finite).filter(|_| shows_non_finite))
        .or_else(|| first(unfit_scale))?;
    let kernel = &plan.kernels[check.kernel];
    Some(Culprit {
        kernel: kernel.name.clone(),
        tactic: kernel.tactic.clone(),
        nodes: check.nodes.clone(),
        fault,
    })
}

fn non_finite(check: &KernelCheck) -> Option<String> {
    (check.not_finite > 0).then(|| format!(
        "{} of its results are NaN or infinite, as they are on the CPU; look at these nodes' inputs and types",
        check.not_finite
    ))
}

fn unfit_scale(check: &KernelCheck) -> Option<String> {
    let KernelCheck { dtype, saturated, greatest, .. } = check;
    let symptom = if *saturated > 1 && *saturated as f64 > MAX_SATURATED * check.elements as f64 {
        format!("{saturated} of its results are clipped at the end of {dtype}, so their scale is too small")
    } else if *dtype == DType::I8 && *greatest < MIN_STEPS {
        format!("its {dtype} results reach only {greatest}, so their scale is too large")
    } else {
        return None;
    };
    Some(format!("{symptom}; calibrate on samples like these inputs"))
}

fn fault(check: &KernelCheck) -> Option<String> {
    // Accumulation runs in another order, which now and then tips a rounding of the stored type.
    let allowed = match check.dtype {
        DType::F32 | DType::F16 => 5e-3,
        DType::Bf16 => 1e-2,
        _ => 5e-2,
    };
    if check.not_finite > 0 && check.dtype == DType::F16 {
        return Some(format!(
            "{} of its results do not fit in float16; build with calibration data, which pins such tensors to tf32, or pin these nodes to fp32",
            check.not_finite
        ));
    }
    (check.relative_error > allowed).then(|| format!(
        "on the same inputs, its {} results differ from the CPU's by {:.1e}; that is a bug in truexec, which pinning these nodes to fp32 may avoid",
        check.dtype, check.relative_error
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use anyhow::Result;
    use truexec_engine::{BuildOptions, Device, Engine, Model, Tensor};
    use truexec_onnx::{Graph, Node, ValueInfo};

    #[test]
    fn the_first_kernel_that_differs_by_more_than_rounding_is_named() -> Result<()> {
        let weights = Tensor::from_fn(DType::F32, [16, 16], |at| (at as f64).sin().into());
        let graph = Graph::default()
            .with_input(ValueInfo::new("x", DType::F32, [16, 16]))
            .with_initializer("w", weights.clone())
            .with_node(Node::new("MatMul", ["x", "w"], ["a"]).named("first"))
            .with_node(Node::new("MatMul", ["a", "w"], ["b"]).named("second"))
            .with_node(Node::new("Relu", ["b"], ["c"]).named("fused"))
            .with_node(Node::new("MatMul", ["c", "w"], ["y"]).named("third"))
            .with_output(ValueInfo::untyped("y"));
        let engine = Engine::build(Model::new(graph, 17), &Device::cpu(), &BuildOptions::default())?;
        let mut context = engine.context()?;
        context.set_inputs(&[("x", weights)])?;
        let (plan, mut checks) = (context.summary(), context.check_kernels()?);
        assert_eq!(culprit(plan, &checks, false), None);

        // The CPU never differs from itself, so these stand for what a GPU's kernels gave.
        checks.iter_mut().zip([1e-4, 0.25, 0.5]).for_each(|(check, error)| check.relative_error = error);
        let found = culprit(plan, &checks, false).expect("two kernels are wrong");
        assert_eq!((&found.kernel, found.nodes.join(" ")), (&plan.kernels[1].name, "second fused".into()));
        assert!(found.fault.contains("differ from the CPU's by 2.5e-1"), "{}", found.fault);
        Ok(())
    }
}
