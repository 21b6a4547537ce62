//! Raises a library's error as the exception of its kind, with keyword arguments in its remedy.

use pyo3::exceptions::{PyException, PyFileNotFoundError};
use pyo3::prelude::*;
use std::io;
use truexec_error::{ErrorKind, Neutral, Opt, Spelling, Tool, spell};

pyo3::create_exception!(
    truexec,
    Error,
    PyException,
    "A model, an engine or an input was refused, or a run failed."
);

/// Declares a subclass of [`Error`] for each kind.
macro_rules! exceptions {
    ($($kind:ident => $class:ident, $doc:literal;)*) => {
        $(pyo3::create_exception!(truexec, $class, Error, $doc);)*

        pub fn add_to(module: &Bound<PyModule>) -> PyResult<()> {
            $(module.add(stringify!($class), module.py().get_type::<$class>())?;)*
            module.add("Error", module.py().get_type::<Error>())
        }

        fn exception(kind: ErrorKind, message: String) -> PyErr {
            match kind {
                $(ErrorKind::$kind => $class::new_err(message),)*
                _ => Error::new_err(message),
            }
        }
    };
}

exceptions! {
    BadOption => OptionError, "An option is malformed, is missing, or does not fit the model.";
    BadInput => InputError, "Input data has the wrong name, type, shape or values.";
    BadModel => ModelFileError, "A model's or an engine's file is damaged, or of another format.";
    UnsupportedModel => UnsupportedModelError, "The model has operators, types or shapes that cannot be built.";
    OutOfMemory => OutOfMemoryError, "The device's memory, the host's, or the limit that was set is too small.";
    DeviceUnavailable => DeviceUnavailableError, "There is no such GPU, or its driver or NVRTC is missing or too old.";
    DeviceLost => DeviceLostError, "The GPU failed while in use. The process must be restarted.";
    CapacityExceeded => CapacityError, "A size that the data decides has outgrown a binding's outputs.";
    Io => FileError, "A file could not be read or written.";
}

/// Options as the keyword arguments of `truexec.build`.
pub struct Keywords;

impl Spelling for Keywords {
    fn option(&self, option: Opt, value: Option<&str>) -> String {
        match (option, value) {
            (Opt::Calib, _) => "calibration=...".into(),
            (Opt::SyntheticScales | Opt::Pad | Opt::SkipPadding, _) => format!("{}=True", option.name()),
            (Opt::Dims, Some(sizes)) => {
                let pairs = sizes.split(',').filter_map(|pair| pair.rsplit_once('='));
                let entries: Vec<_> = pairs.map(|(name, size)| format!("{name:?}: {size}")).collect();
                format!("dims={{{}}}", entries.join(", "))
            }
            (Opt::MaxError, Some(number)) => format!("max_error={number}"),
            (_, Some(value)) => format!("{}={value:?}", option.name()),
            (_, None) => format!("{}=...", option.name()),
        }
    }

    fn tool(&self, tool: &Tool) -> String {
        match tool {
            Tool::Quantize { precision } => format!("truexec.quantize(..., precision={precision:?})"),
            other => Neutral.tool(other),
        }
    }
}

/// Gives a library's error to Python.
pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for anyhow::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| {
            // What the caller's own iterator or signal handler raised goes back as it is.
            let error = match error.downcast::<PyErr>() {
                Ok(raised) => return raised,
                Err(error) => error,
            };
            let message = spell(&error, &Keywords);
            match error.downcast_ref::<io::Error>().map(io::Error::kind) {
                Some(io::ErrorKind::NotFound) => PyFileNotFoundError::new_err(message),
                _ => exception(ErrorKind::of(&error), message),
            }
        })
    }
}
