//! The native half of the Python package. `truexec/__init__.py` is its public face.
//!
//! Every call that may take long releases the interpreter's lock.

mod context;
mod dlpack;
mod engine;
mod errors;
mod options;
mod quantize;
mod state;

use errors::{Error, OrRaise};
use pyo3::prelude::*;
use std::ffi::OsString;
use std::sync::OnceLock;
// This makes the module's file an execution provider for ONNX Runtime too.
use truexec_ort as _;

/// Runs `job` without the interpreter's lock.
fn without_lock<T: Send>(py: Python, job: impl FnOnce() -> anyhow::Result<T> + Send) -> PyResult<T> {
    // A fork has none of its parent's threads, and would wait for them forever. CUDA does not survive one either.
    static FIRST_USER: OnceLock<u32> = OnceLock::new();
    if *FIRST_USER.get_or_init(std::process::id) != std::process::id() {
        return Err(Error::new_err(
            "truexec cannot run in a fork of a process that has used it; start workers with \
             multiprocessing.get_context(\"spawn\"), or fork before the first call",
        ));
    }
    py.detach(job).or_raise()
}

/// Runs the `truexec` command, and returns its exit status.
#[pyfunction]
fn main(py: Python, words: Vec<OsString>) -> u8 {
    py.detach(|| truexec_cli::main(words))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    errors::add_to(module)?;
    module.add_class::<engine::Engine>()?;
    module.add_class::<context::Context>()?;
    module.add_class::<state::StatefulContext>()?;
    module.add_class::<state::Decoder>()?;
    module.add_class::<state::Tokenizer>()?;
    module.add_class::<dlpack::Borrowed>()?;
    module.add_function(wrap_pyfunction!(engine::build, module)?)?;
    module.add_function(wrap_pyfunction!(engine::load, module)?)?;
    module.add_function(wrap_pyfunction!(quantize::quantize, module)?)?;
    module.add_function(wrap_pyfunction!(main, module)?)
}
