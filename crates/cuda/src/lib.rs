//! The CUDA driver, NVRTC and NVML, loaded at run time.
//!
//! Nothing here panics when a library is missing: the error says what to install. Every handle frees
//! what it owns and keeps its [`Gpu`] alive. No call changes the thread's current CUDA context or a
//! setting of the GPU.
//!
//! ```
//! match truexec_cuda::gpus() {
//!     Ok(gpus) => gpus.iter().for_each(|gpu| println!("{} ({})", gpu.name, gpu.architecture)),
//!     Err(error) => println!("{error:#}"),
//! }
//! ```

mod driver;
mod function;
mod gpu;
mod graph;
mod memory;
mod monitor;
mod nvrtc;
mod stream;
mod symbols;
mod tensor_map;

pub use driver::{Version, driver_version};
pub use function::{Arguments, Function, Geometry};
pub use gpu::{Architecture, Gpu, Properties, gpus};
pub use graph::{Graph, GraphBuilder};
pub use memory::{Address, DeviceBuffer, PinnedBuffer};
pub use monitor::{Monitor, Process, Reading};
pub use nvrtc::{Compiled, Nvrtc, Target};
pub use stream::{Event, Stream};
#[doc(hidden)]
pub use tensor_map::{MapAxis, MapElement, MapWindow, TensorMap};
