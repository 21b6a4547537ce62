//! Evaluates a graph with live axes as badly as they allow: all that lies beyond an extent is NaN, or a wild index.

use anyhow::Result;
use itertools::{Itertools, izip};
use std::collections::BTreeMap;
use truexec_import::Imported;
use truexec_ir::{Index, Op};
use truexec_tensor::{Scalar, Tensor};

/// The corner of `tensor` that `shape` covers, and rubbish where `shape` reaches beyond it.
fn resized(tensor: &Tensor, shape: &[usize]) -> Tensor {
    Tensor::from_fn(tensor.dtype(), shape, |position| {
        let at = Index::from(position as i64).unflatten(shape);
        match izip!(&at, tensor.shape()).all(|(index, &size)| index.is_within(size)) {
            true => tensor.get(Index::flatten(&at, tensor.shape()).offset() as usize),
            false if tensor.dtype().is_float() => f64::NAN.into(),
            false => Scalar::Int(1 << 30),
        }
    })
}

/// The model's outputs for `inputs` of these `shapes`. Each node is spoiled wherever a back end may skip it.
pub fn evaluate_live(
    imported: &Imported,
    shapes: &BTreeMap<String, Vec<usize>>,
    inputs: &[Tensor],
) -> Result<Vec<Tensor>> {
    let Imported { graph, live, .. } = imported;
    let (resolved, axes) = (live.resolve(shapes)?, graph.live_axes());
    let given = izip!(inputs, &graph.inputs).map(|(input, (_, value))| resized(input, &graph[*value].shape));
    let (given, mut results) =
        (given.chain(live.extra_inputs(&resolved)).collect_vec(), Vec::<Tensor>::new());
    for (node, axes) in izip!(&graph.nodes, &axes) {
        if let Op::Input(position) = node.op {
            results.push(given[position].clone());
            continue;
        }
        let whole = truexec_ir::evaluate_node(
            node,
            &node.inputs.iter().map(|input| &results[input.0]).collect_vec(),
        )?;
        let mut shape = node.shape.clone();
        axes.iter().for_each(|live| shape[live.axis] = results[live.extent.0].get(0).to_int() as usize);
        results.push(resized(&resized(&whole, &shape), &node.shape));
    }
    let mut outputs = graph.outputs.iter().map(|(_, value)| &results[value.0]).collect_vec();
    let shapes = live.output_shapes(&resolved, outputs.pop_if(|_| live.has_counts))?;
    let cut = |(position, output, shape): (usize, &Tensor, Vec<usize>)| match live.is_counted(position) {
        true => Tensor::from_fn(output.dtype(), shape, |element| output.get(element)),
        false => resized(output, &shape),
    };
    Ok(izip!(0.., outputs, shapes).map(cut).collect())
}
