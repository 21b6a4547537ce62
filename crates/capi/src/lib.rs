//! `libtruexec.so`: the C API. It also exports the entry points of the Triton backend and of the ONNX Runtime
//! provider, so that one library serves all three.
//!
//! The comments on public items are those of the header. No panic crosses the boundary, and every pointer and
//! size is checked as far as that can be done.

#![allow(clippy::missing_safety_doc, reason = "all have the contract at the top of the header")]

mod context;
mod engine;
mod error;
mod pointers;
mod tensor;

use std::ffi::c_char;
use {truexec_ort as _, truexec_triton as _};

/// The library's release, such as `0.1.0`.
#[unsafe(no_mangle)]
pub extern "C" fn truexec_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
