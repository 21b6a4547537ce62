//! Looks between the kernels of a plan for the largest values that it stores in 16 bits.
//!
//! The plan is the one that runs, so looking changes no fusion and no precision.

use crate::compiled::Compiled;
use anyhow::Result;
use itertools::Itertools;
use std::collections::HashSet;
use truexec_plan::{BufferId, Kernel, Place};
use truexec_tensor::{DType, Tensor};

/// The largest of the 16-bit floats in one buffer, once one kernel has written to it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Magnitude {
    /// The ONNX nodes whose work the kernel does.
    pub nodes: Vec<String>,
    /// Those of the matmuls, convolutions and attentions that read the buffer.
    pub readers: Vec<String>,
    /// The largest magnitude, which may be infinite.
    pub max: f64,
}

pub fn magnitudes(compiled: &Compiled, inputs: &[Tensor]) -> Result<Vec<Magnitude>> {
    let (plan, mut session) = (&compiled.plan, compiled.executable.clone().session()?);
    let nodes = |kernel: &Kernel| kernel.origins.iter().map(|origin| origin.to_string()).collect_vec();
    let is_narrow = |&id: &BufferId| {
        matches!(plan[id].dtype, DType::F16 | DType::Bf16) && matches!(plan[id].place, Place::Arena(_))
    };
    let gemms = plan.kernels.iter().filter(|kernel| kernel.flops > 0);
    let readers =
        gemms.flat_map(|gemm| gemm.reads().into_iter().unique().map(move |id| (id, gemm))).into_group_map();
    session.set_inputs(inputs)?;
    let (mut found, mut begun) = (Vec::new(), HashSet::new());
    for (position, kernel) in plan.kernels.iter().enumerate() {
        let written = kernel.writes().into_iter().filter(is_narrow).unique().collect_vec();
        // Padding, and the parts that later kernels write, would hold what another tensor left there.
        written.iter().filter(|&&id| begun.insert(id)).try_for_each(|&id| session.zero_buffer(id))?;
        session.run_kernel(position)?;
        for id in written {
            let stored = Tensor::from_bytes(plan[id].dtype, [plan[id].elements], session.read_buffer(id)?)?;
            let values = truexec_cpu::cast(&stored, DType::F32)?;
            let max = values.values::<f32>()?.iter().fold(0f32, |max, value| max.max(value.abs())).into();
            found.push(Magnitude {
                nodes: nodes(kernel),
                readers: readers.get(&id).into_iter().flatten().copied().flat_map(nodes).collect(),
                max,
            });
        }
    }
    Ok(found)
}
