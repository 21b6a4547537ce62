//! Compares each kernel on the device with the same kernel on the CPU, on the device's own inputs.
//!
//! In a deep network one flipped rounding grows until it hides a real fault. Here no error carries
//! over from one kernel to the next.

use crate::compiled::Compiled;
use anyhow::Result;
use itertools::Itertools;
use std::sync::Arc;
use truexec_cpu::{Context, Executable, Shared, cast};
use truexec_plan::{BufferId, Place};
use truexec_tensor::{DType, Difference, Tensor};

/// How far what one kernel wrote to one buffer is from what the CPU writes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelCheck {
    /// The kernel's position in the plan's summary, which also has its precision and its tactic.
    pub kernel: usize,
    /// The ONNX nodes whose work it does.
    pub nodes: Vec<String>,
    /// The type that it stored. A unit in its last place is to be expected.
    pub dtype: DType,
    /// The norm of the differences over the norm of the CPU's results. It is infinite if only one
    /// of the two results for an element is finite.
    pub relative_error: f64,
    /// The largest difference in one element.
    pub largest_difference: f64,
    /// The elements that were compared: those that either side changed.
    pub elements: usize,
    /// Those that differ at all.
    pub differing: usize,
    /// Those that are infinite or NaN on the device.
    pub not_finite: usize,
    /// Those that are the largest number of an 8-bit type on the device, as clipped values are.
    pub saturated: usize,
    /// The largest magnitude in the whole buffer on the device.
    pub greatest: f64,
}

pub fn check_kernels(compiled: &Compiled, inputs: &[Tensor]) -> Result<Vec<KernelCheck>> {
    let plan = &compiled.plan;
    let mut reference = Context::new(Arc::new(Executable::new(plan.clone(), &Shared::default())?))?;
    let mut device = compiled.executable.clone().session()?;
    reference.set_inputs(inputs)?;
    device.set_inputs(inputs)?;
    let mut checks = Vec::new();
    for (position, kernel) in plan.kernels.iter().enumerate() {
        let is_written = |&id: &BufferId| matches!(plan[id].place, Place::Arena(_) | Place::Output(_));
        for id in kernel.reads().into_iter().chain(kernel.writes()).filter(is_written).unique() {
            let given = device.read_buffer(id)?;
            reference.with_buffer(id, |bytes| bytes.copy_from_slice(&given))?;
        }
        let earlier: Vec<_> = kernel
            .writes()
            .into_iter()
            .map(|id| reference.with_buffer(id, |bytes| (id, bytes.to_vec())))
            .try_collect()?;
        device.run_kernel(position)?;
        reference.run(position..position + 1)?;
        for (id, before) in earlier {
            let tensor = |bytes| Tensor::from_bytes(plan[id].dtype, [plan[id].elements], bytes);
            let (got, wanted) = (
                tensor(device.read_buffer(id)?)?,
                tensor(reference.with_buffer(id, |bytes| bytes.to_vec())?)?,
            );
            let nodes = kernel.origins.iter().map(|origin| origin.to_string()).collect();
            checks.push(KernelCheck { kernel: position, nodes, ..compare(&before, &got, &wanted)? });
        }
    }
    Ok(checks)
}

fn compare(before: &[u8], got: &Tensor, wanted: &Tensor) -> Result<KernelCheck> {
    let dtype = got.dtype();
    let mut check = KernelCheck {
        kernel: 0,
        nodes: Vec::new(),
        dtype,
        relative_error: 0.0,
        largest_difference: 0.0,
        elements: 0,
        differing: 0,
        not_finite: 0,
        saturated: 0,
        greatest: 0.0,
    };
    let [earlier, ours, theirs] =
        [before, got.bytes(), wanted.bytes()].map(|bytes| bytes.chunks_exact(dtype.size()));
    let changed = itertools::izip!(earlier, ours, theirs).map(|(before, a, b)| a != before || b != before);
    let (got, wanted) = (cast(got, DType::F64)?, cast(wanted, DType::F64)?);
    let (got, wanted) = (got.values::<f64>()?, wanted.values::<f64>()?);
    check.greatest = got.iter().map(|value| value.abs()).fold(0.0, f64::max);
    // The lowest number tells nothing: with a zero point it stands for zero.
    let end = match dtype {
        DType::I8 => Some(127.0),
        DType::F8E4M3 => Some(448.0),
        _ => None,
    };
    let mut sums = Difference::default();
    for (_, &got, &wanted) in itertools::izip!(changed, &*got, &*wanted).filter(|(changed, ..)| *changed) {
        let difference = sums.add(got, wanted);
        check.elements += 1;
        check.differing += usize::from(difference > 0.0);
        check.not_finite += usize::from(!got.is_finite());
        check.saturated += usize::from(Some(got) == end);
        check.largest_difference = check.largest_difference.max(difference);
    }
    check.relative_error = sums.relative_error();
    Ok(check)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{BuildOptions, Device, Engine};
    use truexec_onnx::{Graph, Model, Node, ValueInfo};

    /// Three matmuls in a row, of which the second has its weights multiplied by `scale`.
    fn chain(scale: f64) -> Result<Engine> {
        let mut graph = Graph::default().with_input(ValueInfo::new("t0", DType::F32, [4, 16]));
        for (layer, (name, scale)) in
            [("first", 1.0), ("second", scale), ("third", 1.0)].into_iter().enumerate()
        {
            let weights =
                Tensor::from_fn(DType::F32, [16, 16], |at| (scale * ((at * at + layer) as f64).sin()).into());
            let node = Node::new("MatMul", [format!("t{layer}"), name.into()], [format!("t{}", layer + 1)]);
            graph = graph.with_initializer(name, weights).with_node(node.named(name));
        }
        let model = Model::new(graph.with_output(ValueInfo::untyped("t3")), 17);
        Engine::build(model, &Device::cpu(), &BuildOptions::default())
    }

    #[test]
    fn a_wrong_kernel_stands_out_from_those_that_read_its_results() -> Result<()> {
        let (sound, other) = (chain(1.0)?, chain(1.25)?);
        let inputs = [sound.generate_inputs(0).remove(0).tensor];
        // A device whose second kernel does not do what the plan says.
        let faulty = Compiled {
            plan: sound.0.prepared[0].compiled.plan.clone(),
            executable: other.0.prepared[0].compiled.executable.clone(),
        };
        assert_ne!(faulty.run(&inputs)?, sound.0.prepared[0].compiled.run(&inputs)?);
        let found = faulty
            .check_kernels(&inputs)?
            .into_iter()
            .map(|check| format!("{} {}: {:.4}", check.kernel, check.nodes.join(" "), check.relative_error));
        assert_eq!(found.collect_vec(), ["0 first: 0.0000", "1 second: 0.2500", "2 third: 0.0000"]);
        Ok(())
    }

    #[test]
    fn only_what_a_kernel_wrote_is_compared() -> Result<()> {
        let tensor = |values: [f32; 3]| Tensor::new([3], values.to_vec());
        let before = tensor([1e30, 0.0, 0.0])?;
        let check = compare(before.bytes(), &tensor([1e30, 3.0, 5.0])?, &tensor([1e30, 3.0, 4.0])?)?;
        assert_eq!((check.elements, check.differing, check.relative_error), (2, 1, 0.2));
        let check = compare(before.bytes(), &tensor([1e30, 3.0, f32::NAN])?, &tensor([1e30, 3.0, 4.0])?)?;
        assert_eq!((check.not_finite, check.relative_error), (1, f64::INFINITY));
        Ok(())
    }
}
