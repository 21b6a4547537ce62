//! Errors, which are returned by pointer so that no thread's state holds them.

use std::ffi::{CString, c_char};
use std::ptr::null_mut;
use truexec_engine::ErrorKind as Kind;
use truexec_serve::{c_string, catching_panics, release};

/// Why a call failed.
pub struct Error {
    kind: ErrorKind,
    message: CString,
}

/// What went wrong, as far as a caller can act on it. Later releases may add kinds.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum ErrorKind {
    /// There is no error.
    None = 0,
    /// None of the others.
    Other = 1,
    /// An option is malformed, is missing, or does not fit the model.
    BadOption = 2,
    /// A tensor has the wrong name, type, shape, size or values. The context is still good.
    BadInput = 3,
    /// A model's or an engine's file is damaged or of another format, or was rewritten in use.
    BadModel = 4,
    /// The model has operators, types or shapes that cannot be built.
    UnsupportedModel = 5,
    /// The device's memory, the host's, or the limit that was set is too small.
    OutOfMemory = 6,
    /// There is no such GPU, or its driver or NVRTC is missing or too old.
    DeviceUnavailable = 7,
    /// The GPU failed in use. The process must be restarted.
    DeviceLost = 8,
    /// A file could not be read or written.
    Io = 9,
    /// A pointer is null, an index or a `struct_size` is wrong, or calls came in the wrong order.
    BadCall = 10,
    /// A size that the data decides has outgrown the caller's memory. Prepare again, for larger outputs.
    CapacityExceeded = 11,
}

/// Runs the body of a function that can fail.
pub fn report(body: impl FnOnce() -> anyhow::Result<()>) -> *mut Error {
    let Err(error) = catching_panics(body) else { return null_mut() };
    let kind = match Kind::of(&error) {
        Kind::BadOption => ErrorKind::BadOption,
        Kind::BadInput => ErrorKind::BadInput,
        Kind::BadModel => ErrorKind::BadModel,
        Kind::UnsupportedModel => ErrorKind::UnsupportedModel,
        Kind::OutOfMemory => ErrorKind::OutOfMemory,
        Kind::DeviceUnavailable => ErrorKind::DeviceUnavailable,
        Kind::DeviceLost => ErrorKind::DeviceLost,
        Kind::Io => ErrorKind::Io,
        Kind::BadCall => ErrorKind::BadCall,
        Kind::CapacityExceeded => ErrorKind::CapacityExceeded,
        _ => ErrorKind::Other,
    };
    Box::into_raw(Box::new(Error { kind, message: c_string(format!("{error:#}")) }))
}

/// The kind of `error`, which may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_error_get_kind(error: *const Error) -> ErrorKind {
    // SAFETY: it is null, or came from `report`.
    unsafe { error.as_ref() }.map_or(ErrorKind::None, |error| error.kind)
}

/// The cause and the remedy, until `error` is freed. It is empty for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_error_get_message(error: *const Error) -> *const c_char {
    // SAFETY: as above.
    unsafe { error.as_ref() }.map_or(c"", |error| &error.message).as_ptr()
}

/// Frees `error`, which may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn truexec_error_free(error: *mut Error) {
    // SAFETY: as above.
    unsafe { release(error) }
}
