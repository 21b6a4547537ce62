//! The shapes of a model's inputs, and what follows from them.

use anyhow::Result;
use std::collections::BTreeMap;
use truexec_import::{Bindings, Imported};
use truexec_onnx::{Dim, Graph, Model};

/// The shapes of inputs, by name. An input whose shape the model fixes may be left out.
pub type InputShapes = BTreeMap<String, Vec<usize>>;

/// As much of `model` as can be imported at `shapes`, and what stands in the way of the rest.
pub fn survey(model: &Model, shapes: &InputShapes) -> Result<(Imported, Vec<truexec_import::Blocker>)> {
    let bindings = Bindings { shapes: shapes.clone(), ..Bindings::default() };
    truexec_import::survey(model, &bindings, &truexec_cpu::evaluate)
}

/// The shape of each input, if `given` and the model settle them all.
pub fn settled_shapes(model: &Model, given: &InputShapes) -> Option<InputShapes> {
    let inputs = model.graph.inputs.iter();
    inputs
        .map(|input| Some((input.name.clone(), given.get(&input.name).cloned().or(input.fixed_shape())?)))
        .collect()
}

/// `shapes` with the free dimension `dim` twice as large, and its size then.
pub fn with_doubled(graph: &Graph, shapes: &InputShapes, dim: &Dim) -> (InputShapes, usize) {
    let (mut shapes, mut doubled) = (shapes.clone(), 0);
    for input in &graph.inputs {
        let sizes = shapes.get_mut(&input.name).into_iter().flatten();
        for (size, _) in sizes.zip(input.shape.iter().flatten()).filter(|(_, own)| *own == dim) {
            doubled = size.saturating_mul(2).max(1);
            *size = doubled;
        }
    }
    (shapes, doubled)
}
