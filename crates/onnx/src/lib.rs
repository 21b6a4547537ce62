//! Reads, edits and writes ONNX files.
//!
//! A [`Model`] is plain data. Loading maps the file and copies no weights; saving keeps the fields that
//! this crate does not interpret.
//!
//! ```
//! use truexec_onnx::{Dim, Graph, Model, Node, ValueInfo};
//! use truexec_tensor::{DType, Tensor};
//!
//! let graph = Graph::default()
//!     .with_input(ValueInfo::new("x", DType::F32, [Dim::from("batch"), Dim::from(2)]))
//!     .with_initializer("bias", Tensor::new([2], vec![10.0f32, 20.0])?)
//!     .with_node(Node::new("Add", ["x", "bias"], ["sum"]))
//!     .with_node(Node::new("Softmax", ["sum"], ["y"]).with("axis", 1))
//!     .with_output(ValueInfo::untyped("y"));
//! let model = Model::new(graph, 17);
//! assert_eq!(Model::from_bytes(model.to_bytes()?)?, model);
//! # anyhow::Ok(())
//! ```

mod decode;
mod encode;
mod external;
mod file;
mod functions;
mod graph;
mod identify;
mod model;
mod narrow;
mod node;
mod order;
mod tensors;
mod wire;

pub use file::{tensor_from_bytes, tensor_to_bytes};
pub use graph::{Dim, Graph, ValueInfo};
#[doc(hidden)]
pub use identify::is_tensorrt_plan;
pub use model::{Function, Model};
#[doc(hidden)]
pub use narrow::NarrowType;
pub use node::{Attribute, Node};
pub use tensors::{ForeignTensor, dtype_from_code, dtype_to_code, type_code_name};
pub use truexec_tensor::{Bytes, DType, Tensor};
pub use wire::Opaque;
