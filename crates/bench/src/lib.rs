//! Checks and measures engines: one under a load, two in turns, or a model over a grid of settings.
//!
//! Only requests that really ran are counted, and each one's times are kept. The results are the plain
//! data of [`truexec_report`], which explains and renders them.
//!
//! ```
//! use truexec_bench::{Bench, Inputs, Length, Options};
//! use truexec_engine::{BuildOptions, DType, Device, Engine};
//! use truexec_onnx::{Graph, Model, Node, ValueInfo};
//!
//! let graph = Graph::default()
//!     .with_input(ValueInfo::new("x", DType::F32, [8, 64]))
//!     .with_node(Node::new("Relu", ["x"], ["y"]))
//!     .with_output(ValueInfo::untyped("y"));
//! let engine = Engine::build(Model::new(graph, 17), &Device::cpu(), &BuildOptions::default())?;
//!
//! let mut options = Options::default();
//! options.length = Length::Iterations(50);
//! let report = Bench::new(&engine, &Inputs::default())?.run(&options)?;
//! assert_eq!((report.iterations, report.batch), (Some(50), Some(8)));
//! # anyhow::Ok(())
//! ```

mod bench;
mod best;
mod culprit;
mod facts;
mod generation;
mod inputs;
mod interleave;

mod options;
mod phase;
mod probe;
mod profile;
mod schedule;
mod stream;
mod sweep;
mod telemetry;
mod traffic;
mod verify;

pub use bench::Bench;
#[doc(hidden)]
pub use bench::non_finite_values;
pub use best::{Budget, Choice, choose_precision};
pub use culprit::Culprit;
pub use generation::{Generated, generate};
pub use inputs::Inputs;
pub use interleave::interleave;
pub use options::{Interrupt, Length, Options};
pub use sweep::{Grid, sweep, sweep_adapted};
pub use truexec_build::{Candidate, ChannelDeviation, Deviation, Gates, Overflow, Untuned, find_overflows};
pub use verify::{Verification, Verifier, usual_error, verify};
