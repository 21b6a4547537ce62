//! From an ONNX model to an engine, as every front end builds one.
//!
//! [`build`] takes a model, a device and one [`Options`] value. It keeps FP16 from overflowing, calibrates
//! for 8 bits, or searches for the best precision, and then calls [`Engine::build`](truexec_engine::Engine::build).
//! The command, trtexec's mode and Python differ only in how they fill in the options and word the notes.
//!
//! ```
//! use truexec_build::{Calib, Options, build};
//! use truexec_engine::{DType, Device, Model, Tensor, ValueInfo};
//! use truexec_onnx::{Graph, Node};
//!
//! // `build_file` reads a file instead.
//! let graph = Graph::default()
//!     .with_input(ValueInfo::new("x", DType::F32, [1, 16]))
//!     .with_initializer("w", Tensor::new([16, 16], vec![0.5f32; 256])?)
//!     .with_node(Node::new("MatMul", ["x", "w"], ["y"]))
//!     .with_output(ValueInfo::untyped("y"));
//! let mut options = Options::default();
//! options.set("precision", "int8")?;
//! options.calib = Some(Calib::Arrays(vec![("x".into(), Tensor::new([4, 16], vec![1f32; 64])?)]));
//!
//! let built = build(Model::new(graph, 17), &Device::cpu(), &options)?;
//! assert!(built.notes[0].to_string().starts_with("quantized 1 of 1"));
//! # anyhow::Ok(())
//! ```

mod agreement;
mod best;
mod build;
mod calib;
mod data;
mod detections;
mod deviation;
mod gates;
mod io_types;
mod options;
mod overflow;
mod packing;
mod prompts;
mod scales;
mod sources;
mod text_options;
mod untuned;

pub use agreement::{Accuracy, Spread, WorstSample};
pub use best::{Candidate, Search};
pub use build::{Built, build, build_file};
pub use calib::{Calib, Feeds};
pub use detections::Matches;
pub use deviation::{ChannelDeviation, Deviation};
pub use gates::Gates;
pub use io_types::IoTypes;
pub use options::{Options, PrecisionChoice};
pub use overflow::{Overflow, find_overflows};
pub use untuned::Untuned;
#[doc(hidden)]
pub use {
    agreement::Agreement,
    best::{Mix, best_mix, search},
    build::{Prepared, prepare},
    data::{data_reader, read_data, read_inputs, sized_inputs, take_extent},
    packing::{PackedModel, pack_weights},
    prompts::Prompts,
    scales::{Calibrated, calibrate, coverage, format_of},
    sources::Sources,
    text_options::{parse_assignment, parse_bytes, parse_positive, parse_share},
};
