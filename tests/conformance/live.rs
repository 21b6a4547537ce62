//! Each case again with each of its sizes live, below a larger bound. It is refused, or its outputs stay as they are.
//! So no operator takes a bound for a size.

use anyhow::{Context, Result};
use itertools::{Itertools, izip};
use std::collections::BTreeMap;
use std::path::Path;
use truexec_engine::{Model, Tensor};
use truexec_import::{Bindings, BrokenAssumption, import};
use truexec_ir::evaluate;
use truexec_tensor::read_npz;
use truexec_tests::evaluate_live;

/// Larger cases are too slow for the naive evaluator.
const MAX_ELEMENTS: usize = 1000;
/// Even, so that pairs and halves still fit.
const ROOM: usize = 4;
/// Many sizes are tied to a weight or an attribute. Fewer comparisons than this mean that live axes are broken.
pub const MIN_COMPARED_SHARE: f64 = 0.5;

/// For each size of the case's inputs, whether the outputs were compared.
pub fn check(case: &Path) -> Result<Vec<bool>> {
    let (model, given) = (Model::load(case.join("model.onnx"))?, read_npz(case.join("inputs.npz"))?);
    let values: BTreeMap<_, _> = given.into_iter().collect();
    let inputs: Option<Vec<_>> =
        model.graph.inputs.iter().map(|input| values.get(&input.name).cloned()).collect();
    let Some(inputs) = inputs.filter(|inputs| inputs.iter().all(|input| input.len() <= MAX_ELEMENTS)) else {
        return Ok(Vec::new());
    };
    let shapes: BTreeMap<_, _> =
        values.iter().map(|(name, tensor)| (name.clone(), tensor.shape().to_vec())).collect();
    let exact = Bindings { shapes: shapes.clone(), values, ..Bindings::default() };
    let Ok(settings) = import(&model, &exact, &evaluate).map(|imported| imported.bound_inputs) else {
        return Ok(Vec::new());
    };
    let data = shapes.iter().filter(|(name, _)| !settings.contains(*name));
    let axes =
        data.flat_map(|(name, shape)| izip!(shape, 0..).map(move |(&size, axis)| (size, (name, axis))));

    let compared = |(size, axes): (usize, Vec<(&String, usize)>)| {
        let mut bindings = exact.clone();
        for (name, axis) in axes {
            bindings.shapes.entry(name.clone()).and_modify(|shape| shape[axis] += ROOM);
            bindings = bindings.with_live_axis(name, axis, "size", 0);
        }
        let Ok(imported) = import(&model, &bindings, &evaluate) else { return Ok(false) };
        match evaluate_live(&imported, &shapes, &inputs) {
            Err(error) if error.is::<BrokenAssumption>() => Ok(false),
            _ if imported.live.has_seed => Ok(false),
            outputs => {
                let names = model.graph.outputs.iter().map(|output| output.name.clone());
                let outputs: Vec<(String, Tensor)> = names.zip(outputs?).collect();
                let verdict = crate::compare(&outputs, &read_npz(case.join("outputs.npz"))?);
                verdict.map(|()| true).with_context(|| format!("with a live size of {size}"))
            }
        }
    };
    axes.into_group_map().into_iter().sorted().map(compared).collect()
}
