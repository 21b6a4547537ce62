//! Internal to truexec: compiles, tunes and runs a plan on a GPU.
//!
//! A [`Device`] builds an [`Executable`]: the plan's weights, a tactic for each kernel, and the streams
//! that the kernels are spread over. Each of its sessions has the memory to run it, as one CUDA graph.

mod arena;
mod background;
mod branches;
mod build;
mod cache;
mod chain;
mod check;
mod context;
mod device;
mod executable;
mod finalists;
mod generic;
mod kernel;
mod library;
mod region;
mod roofline;
mod saved;
mod settings;
mod staging;
mod state;
mod timer;
mod tune;
mod weights;
mod workspace;

pub use arena::Arena;
pub use device::Device;
pub use executable::Executable;
pub use roofline::{bandwidth, gemm_rate};
