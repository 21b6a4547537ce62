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
mod packed;
#[doc(hidden)]
pub mod padding;
mod rebatch;
mod shapes;

pub use extract::extract;
pub use hazards::{Hazard, HazardKind};
pub use inspect::{
    Blocker, Inspection, NodeSummary, OperatorUse, Port, Quantization, inspect, inspect_narrowed,
};
pub use opset::raise_opset;
pub use packed::PackedWeights;
#[doc(hidden)]
pub use packed::packed_weights;
pub use rebatch::{Batch, Edit, Proof, RebatchOptions, Rebatched, rebatch};
pub use shapes::InputShapes;
