//! Inspects and rewrites ONNX models. Nothing here needs a GPU.
//!
//! | function | does |
//! |---|---|
//! | [`inspect`] | describes a model, and finds all that would keep it from being built |
//! | [`rebatch`] | changes the batch size, and proves the result |
//! | [`extract`] | cuts a model at named tensors |
//! | [`raise_opset`] | respells a model for a newer operator set |
//!
//! Each works shapes out afresh from those of the inputs, since the annotations in files are often stale.
//!
//! ```
//! use truexec_model::{Batch, InputShapes, RebatchOptions, inspect, rebatch};
//! use truexec_onnx::{Graph, Model, Node, ValueInfo};
//! use truexec_tensor::{DType, Tensor};
//!
//! let graph = Graph::default()
//!     .with_input(ValueInfo::new("x", DType::F32, [1, 2, 3]))
//!     .with_initializer("target", Tensor::new([2], vec![1i64, -1])?)
//!     .with_node(Node::new("Reshape", ["x", "target"], ["y"]))
//!     .with_output(ValueInfo::untyped("y"));
//! let rebatched = rebatch(&Model::new(graph, 17), Batch::Fixed(4), &RebatchOptions::default())?;
//! assert_eq!(inspect(&rebatched.model, &InputShapes::new())?.outputs[0].shape, Some(vec![4, 6]));
//! # anyhow::Ok(())
//! ```

mod edit;
mod extract;
mod hazards;
mod inspect;
mod opset;
mod rebatch;

pub use extract::extract;
pub use hazards::{Hazard, HazardKind};
pub use inspect::{Blocker, Inspection, OperatorUse, Port, Quantization, inspect, inspect_narrowed};
pub use opset::raise_opset;
pub use rebatch::{Batch, Edit, Proof, RebatchOptions, Rebatched, rebatch};

use anyhow::Result;
use std::collections::BTreeMap;
use truexec_import::{Bindings, Imported};
use truexec_onnx::Model;

/// The shapes of inputs, by name. An input whose shape the model fixes may be left out.
pub type InputShapes = BTreeMap<String, Vec<usize>>;

/// As much of `model` as can be imported at `shapes`, and what stands in the way of the rest.
fn survey(model: &Model, shapes: &InputShapes) -> Result<(Imported, Vec<truexec_import::Blocker>)> {
    let bindings = Bindings { shapes: shapes.clone(), ..Bindings::default() };
    truexec_import::survey(model, &bindings, &truexec_cpu::evaluate)
}

/// The shape of each input, if `given` and the model settle them all.
fn settled_shapes(model: &Model, given: &InputShapes) -> Option<InputShapes> {
    let inputs = model.graph.inputs.iter();
    inputs
        .map(|input| Some((input.name.clone(), given.get(&input.name).cloned().or(input.fixed_shape())?)))
        .collect()
}
