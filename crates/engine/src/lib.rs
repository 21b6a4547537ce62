//! Builds, stores and runs inference engines.
//!
//! An [`Engine`] is an ONNX model compiled for a [`Device`]. It can be shared between threads, and
//! each thread runs it in a [`Context`] of its own. [`Engine::build`] compiles a model as it is; the crate
//! `truexec-build` also calibrates it and keeps it from overflowing FP16.
//!
//! ```
//! use truexec_engine::{BuildOptions, DType, Device, DeviceChoice, Engine, Model, Tensor, ValueInfo};
//! use truexec_onnx::{Graph, Node};
//!
//! // `Model::load` reads a file instead.
//! let graph = Graph::default()
//!     .with_input(ValueInfo::new("x", DType::F32, ["length"]))
//!     .with_node(Node::new("Relu", ["x"], ["y"]))
//!     .with_output(ValueInfo::untyped("y"));
//! let mut options = BuildOptions::default();
//! options.shapes = "x:2".parse()?;
//! let engine = Engine::build(Model::new(graph, 17), &Device::open(DeviceChoice::Auto)?, &options)?;
//!
//! let outputs = engine.context()?.run(&[("x", Tensor::new([2], vec![-1f32, 2.0])?)])?;
//! assert_eq!(outputs[0].1.values::<f32>()?[..], [0.0, 2.0]);
//! # anyhow::Ok(())
//! ```

mod arena;
mod backend;
mod buckets;
mod check;
mod compiled;
mod context;
mod decoder;
mod device;
mod device_tensor;
mod engine;
mod file;
mod generated_inputs;
mod host_memory;
mod magnitudes;
mod options;
mod padding;
mod range;
mod recent;
mod samples;
mod serving;
mod shapes;
mod skipping;
mod source;
mod specialization;
mod state;
mod summary;
mod tensors;
mod variants;

pub use check::KernelCheck;
#[doc(hidden)]
pub use compiled::Compiled;
pub use context::Context;
pub use decoder::{CacheSize, Decoder, GenerateOptions, Generation};
pub use device::{Device, DeviceChoice, cache_folder};
pub use device_tensor::{DeviceTensor, OutputLayout};
pub use engine::Engine;
#[doc(hidden)]
pub use file::StoredCoverage;
pub use file::{EngineFile, Origin};
pub use generated_inputs::GeneratedInput;
#[doc(hidden)]
pub use magnitudes::Magnitude;
pub use options::BuildOptions;
#[doc(hidden)]
pub use shapes::Settled;
pub use shapes::Shapes;
pub use state::{StateOptions, StatefulContext};
pub use truexec_backend::{Progress, Request, Timing};
pub use truexec_error::{ErrorKind, Message};
pub use truexec_onnx::{Dim, Model, ValueInfo};
pub use truexec_summary::{
    DeviceKind, DeviceSummary, KernelKind, KernelSummary, PlanSummary, Precision, Roofline, SkippedPadding,
    TensorSummary, Transfers,
};
pub use truexec_tensor::{DType, Tensor};
