//! A request's tensors on their way into a plan, whose ports may be larger, and out of it.

use crate::{Shapes, shapes};
use anyhow::{Context, Result, ensure};
use itertools::{Itertools, izip};
use truexec_import::{Liveness, Resolved};
use truexec_ir::row_major_strides;
use truexec_onnx::ValueInfo;
use truexec_tensor::{DType, Tensor, quoted_names};

/// The shapes of the `given` inputs, once each is known to be `declared`, of its type, and given once.
pub fn checked_shapes<'a>(
    declared: &[ValueInfo],
    given: impl IntoIterator<Item = (&'a str, DType, &'a [usize])>,
) -> Result<Shapes> {
    let mut shapes = Shapes::default();
    for (name, dtype, shape) in given {
        ensure!(!name.is_empty(), "an input has no name");
        let wanted = shapes::find(declared, name)?;
        let kind = wanted.type_name();
        ensure!(
            wanted.dtype == Some(dtype),
            "the input `{name}` must be {kind}, but it is {dtype}; convert it"
        );
        ensure!(shapes.0.insert(name.into(), shape.into()).is_none(), "the input `{name}` is given twice");
    }
    Ok(shapes)
}

/// The name, the type and the shape of each of `inputs`.
pub fn described(inputs: &[(impl AsRef<str>, Tensor)]) -> impl Iterator<Item = (&str, DType, &[usize])> {
    inputs.iter().map(|(name, tensor)| (name.as_ref(), tensor.dtype(), tensor.shape()))
}

/// Fails unless each of the `wanted` inputs `is_given`.
pub fn check_complete<'a>(
    wanted: impl IntoIterator<Item = &'a ValueInfo>,
    is_given: impl Fn(&String) -> bool,
) -> Result<()> {
    let mut missing = wanted.into_iter().map(|input| &input.name).filter(|name| !is_given(name)).peekable();
    ensure!(missing.peek().is_none(), "no data was given for the input {}", quoted_names(missing));
    Ok(())
}

/// The corner of `tensor` that `shape` covers, and zeros where `shape` reaches beyond it.
pub fn resized(tensor: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let (from, size) = (tensor.shape(), tensor.dtype().size());
    ensure!(from.len() == shape.len(), "a tensor's rank changes with its size");
    let common = from.iter().zip(shape).map(|(old, new)| *old.min(new)).collect_vec();
    let Some((&run, outer)) = common.split_last().filter(|_| from != shape) else {
        return Ok(tensor.clone());
    };
    let mut bytes = vec![0; shape.iter().product::<usize>() * size];
    let strides = [from, shape].map(row_major_strides);
    for point in outer.iter().map(|&size| 0..size).multi_cartesian_product() {
        let [source, target] = strides
            .each_ref()
            .map(|strides| point.iter().zip(strides).map(|(at, by)| at * by).sum::<usize>());
        bytes[target * size..][..run * size].copy_from_slice(&tensor.bytes()[source * size..][..run * size]);
    }
    Tensor::from_bytes(tensor.dtype(), shape, bytes)
}

/// A plan's `outputs` without its counts, cut to their live sizes. `positions` are theirs among the model's outputs.
pub fn live_outputs(
    live: &Liveness,
    resolved: &Resolved,
    mut outputs: Vec<Tensor>,
    positions: impl IntoIterator<Item = usize>,
) -> Result<Vec<Tensor>> {
    let counts = outputs.pop_if(|_| live.has_counts);
    let shapes = live.output_shapes(resolved, counts.as_ref())?;
    for (position, output) in izip!(positions, &mut outputs) {
        // What a head hands to its tail stays at its bounds.
        let Some(shape) = shapes.get(position) else { break };
        *output = match live.is_counted(position) {
            false => resized(output, shape)?,
            true => {
                let bytes = shape.iter().product::<usize>() * output.dtype().size();
                let live = output.bytes().get(..bytes).context("a count exceeds its bound")?;
                Tensor::from_bytes(output.dtype(), &shape[..], live.to_vec())?
            }
        };
    }
    Ok(outputs)
}
