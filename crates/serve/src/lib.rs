//! Internal to truexec: what the C API, Python, the Triton backend and the ONNX Runtime provider share.
//!
//! [`Settings`] are options given as text, and [`Opened`] is the engine that they lead to. A server shares one
//! [`Service`] among its threads, each of which answers [`Request`]s with a [`Runner`].

mod batching;
mod boundary;
mod memory;
mod opened;
mod ports;
mod runner;
mod service;
mod settings;

pub use boundary::{c_string, catching_panics, release, shape_from_c, shape_to_c, slice_from_c, text_from_c};
pub use memory::{Buffer, Copier};
pub use opened::Opened;
pub use ports::Port;
pub use runner::{Answer, Execution, Input, Request, Runner, Times};
pub use service::Service;
pub use settings::Settings;
