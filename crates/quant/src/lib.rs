//! Calibrates an ONNX model, and writes it with standard Q/DQ nodes for INT8 or FP8.
//!
//! A [`Calibration`] learns the ranges of a model's tensors in one pass over the samples. Any number of
//! quantized models can then be made from it. Whoever runs the model does so as a [`Runner`].
//!
//! ```
//! use truexec_onnx::{Graph, Model, Node, ValueInfo};
//! use truexec_quant::{Calibration, Options};
//! use truexec_tensor::{DType, Tensor};
//!
//! let graph = Graph::default()
//!     .with_input(ValueInfo::new("x", DType::F32, [1, 16]))
//!     .with_initializer("w", Tensor::new([16, 16], vec![0.5f32; 256])?)
//!     .with_node(Node::new("MatMul", ["x", "w"], ["y"]))
//!     .with_output(ValueInfo::untyped("y"));
//! let cache = "TRT-8601-MinMaxCalibration\nx: 3c010204\n".parse()?;
//! let calibration = Calibration::from_cache(&Model::new(graph, 17), &Default::default(), &cache)?;
//! let quantized = calibration.quantize(&Options::default())?;
//! assert!(quantized.model.graph.nodes[0].is("QuantizeLinear"));
//! # anyhow::Ok(())
//! ```

// In order: `network` finds the GEMMs, and `measurements` runs the `samples` and keeps `statistics` and an `excerpt`.
// Then `placement` groups the activations that share a scale, `scales` chooses each group's with a `calibrator` and
// checks it in a `trial`, `weights` rounds the weights, and `emit` writes the nodes. `calibration` drives them all.
// `blocks` stands apart: it packs weights in 4 bits, and leaves the activations as they are.
mod blocks;
mod branches;
mod cache;
mod calibration;
mod calibrator;
mod data_set;
mod emit;
mod excerpt;
mod measurements;
mod network;
mod options;
mod placement;
mod samples;
mod scales;
mod sensitivity;
mod statistics;
mod trial;
mod weights;

pub use blocks::{BlockOptions, Importance, Packed, PackedLayer, pack};
pub use cache::Cache;
pub use calibration::{Calibration, Layer, Quantized};
pub use calibrator::Calibrator;
pub use data_set::DataSet;
#[doc(hidden)]
pub use data_set::{Batch, Extent, Part, SampleId, Thinned, in_order, slice_of};
pub use options::{Format, Options, Smoothing};
pub use samples::{InputRange, Samples};

use anyhow::Result;
use truexec_onnx::Model;
use truexec_tensor::Tensor;

/// The inputs of one inference, by name.
pub type Feed = Vec<(String, Tensor)>;

/// A model that is ready to run. It returns the outputs in the model's order.
pub type Session<'a> = Box<dyn FnMut(&Feed) -> Result<Vec<Tensor>> + 'a>;

/// Runs models in their own types.
pub trait Runner {
    /// Makes `model` ready. The shapes of its inputs may differ from one inference to the next.
    fn load(&self, model: Model) -> Result<Session<'_>>;
}
