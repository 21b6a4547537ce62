//! The native half of the Python package. `truexec/__init__.py` is its public face.
//!
//! Every call that may take long releases the interpreter's lock.

mod context;
mod dlpack;
mod engine;
mod quantize;

use pyo3::exceptions::{PyException, PyFileNotFoundError};
use pyo3::prelude::*;
use std::ffi::OsString;
use std::io::ErrorKind;

pyo3::create_exception!(
    truexec,
    Error,
    PyException,
    "A model, an engine or an input was refused, or a run failed."
);

/// Gives a library's error to Python.
trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for anyhow::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        let is_missing = |error: &anyhow::Error| {
            error.downcast_ref::<std::io::Error>().is_some_and(|cause| cause.kind() == ErrorKind::NotFound)
        };
        self.map_err(|error| match error.downcast::<PyErr>() {
            Ok(raised) => raised,
            Err(error) if is_missing(&error) => PyFileNotFoundError::new_err(format!("{error:#}")),
            Err(error) => Error::new_err(format!("{error:#}")),
        })
    }
}

/// Runs the `truexec` command, and returns its exit status.
#[pyfunction]
fn main(py: Python, words: Vec<OsString>) -> u8 {
    py.detach(|| truexec_cli::main(words))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("Error", module.py().get_type::<Error>())?;
    module.add_class::<engine::Engine>()?;
    module.add_class::<context::Context>()?;
    module.add_class::<dlpack::Borrowed>()?;
    module.add_function(wrap_pyfunction!(engine::build, module)?)?;
    module.add_function(wrap_pyfunction!(engine::load, module)?)?;
    module.add_function(wrap_pyfunction!(quantize::quantize, module)?)?;
    module.add_function(wrap_pyfunction!(main, module)?)
}
