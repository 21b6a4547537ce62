//! The functions of Triton's backend API 1.19 that are used, looked up in the server that loaded the library.
//!
//! They are not linked to, since the same library is the C API of programs that have no Triton.

use anyhow::{Result, bail};
use libloading::os::unix::Library;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::LazyLock;
use truexec_engine::{DType, ErrorKind};
use truexec_serve::{c_string, catching_panics};

macro_rules! opaque {
    ($($name:ident),*) => {
        $(#[repr(C)] pub struct $name([u8; 0]);)*
    };
}

opaque!(Backend, Error, Input, Instance, Message, Model, Output, Request, Response);

/// Null, or an error that the receiver owns.
pub type Status = *mut Error;

pub const MEMORY_CPU: c_int = 0;
pub const MEMORY_CPU_PINNED: c_int = 1;
pub const MEMORY_GPU: c_int = 2;
pub const KIND_CPU: c_int = 1;
pub const KIND_GPU: c_int = 2;
pub const RELEASE_ALL: u32 = 1;
pub const RESPONSE_FINAL: u32 = 1;
/// The version of the configuration's JSON.
pub const CONFIG_VERSION: u32 = 1;

#[derive(Clone, Copy)]
#[repr(C)]
pub enum Level {
    Info = 0,
    Warning = 1,
    Error = 2,
}

/// The server's library. A program that embeds Triton may have kept its symbols local, and a wheel renames it.
static SERVER: LazyLock<Library> = LazyLock::new(|| {
    // SAFETY: nothing is loaded, so no code runs.
    unsafe { Library::open(Some("libtritonserver.so"), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }
        .unwrap_or_else(|_| Library::this())
});

/// Defines a function for each of the server's. One that is missing panics, which the entry points catch.
macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        $(#[allow(non_snake_case, clippy::too_many_arguments)]
        pub unsafe fn $name($($argument: $type),*) $(-> $result)? {
            static FUNCTION: LazyLock<unsafe extern "C" fn($($type),*) $(-> $result)?> = LazyLock::new(|| {
                // SAFETY: the type is that of Triton's header.
                *unsafe { SERVER.get(stringify!($name)) }.expect(concat!("Triton lacks ", stringify!($name)))
            });
            // SAFETY: the caller keeps to the function's contract.
            unsafe { FUNCTION($($argument),*) }
        })*
    };
}

functions! {
    TRITONSERVER_ErrorNew(code: c_int, message: *const c_char) -> Status;
    TRITONSERVER_ErrorCode(error: Status) -> c_int;
    TRITONSERVER_ErrorMessage(error: Status) -> *const c_char;
    TRITONSERVER_ErrorDelete(error: Status);
    TRITONSERVER_LogMessage(level: Level, file: *const c_char, line: c_int, message: *const c_char) -> Status;
    TRITONSERVER_MessageNewFromSerializedJson(message: *mut *mut Message, json: *const u8, bytes: usize) -> Status;
    TRITONSERVER_MessageSerializeToJson(message: *mut Message, json: *mut *const u8, bytes: *mut usize) -> Status;
    TRITONSERVER_MessageDelete(message: *mut Message) -> Status;

    TRITONBACKEND_BackendConfig(backend: *mut Backend, config: *mut *mut Message) -> Status;

    TRITONBACKEND_ModelBackend(model: *mut Model, backend: *mut *mut Backend) -> Status;
    TRITONBACKEND_ModelVersion(model: *mut Model, version: *mut u64) -> Status;
    TRITONBACKEND_ModelRepository(model: *mut Model, kind: *mut c_int, folder: *mut *const c_char) -> Status;
    TRITONBACKEND_ModelConfig(model: *mut Model, version: u32, config: *mut *mut Message) -> Status;
    TRITONBACKEND_ModelAutoCompleteConfig(model: *mut Model, completes: *mut bool) -> Status;
    TRITONBACKEND_ModelSetConfig(model: *mut Model, version: u32, config: *mut Message) -> Status;
    TRITONBACKEND_ModelState(model: *mut Model, state: *mut *mut c_void) -> Status;
    TRITONBACKEND_ModelSetState(model: *mut Model, state: *mut c_void) -> Status;

    TRITONBACKEND_ModelInstanceModel(instance: *mut Instance, model: *mut *mut Model) -> Status;
    TRITONBACKEND_ModelInstanceKind(instance: *mut Instance, kind: *mut c_int) -> Status;
    TRITONBACKEND_ModelInstanceDeviceId(instance: *mut Instance, device: *mut i32) -> Status;
    TRITONBACKEND_ModelInstanceState(instance: *mut Instance, state: *mut *mut c_void) -> Status;
    TRITONBACKEND_ModelInstanceSetState(instance: *mut Instance, state: *mut c_void) -> Status;
    TRITONBACKEND_ModelInstanceReportStatistics(
        instance: *mut Instance, request: *mut Request, has_succeeded: bool, start_ns: u64, compute_ns: u64,
        outputs_ns: u64, end_ns: u64
    ) -> Status;
    TRITONBACKEND_ModelInstanceReportBatchStatistics(
        instance: *mut Instance, samples: u64, start_ns: u64, compute_ns: u64, outputs_ns: u64, end_ns: u64
    ) -> Status;

    TRITONBACKEND_RequestInputCount(request: *mut Request, count: *mut u32) -> Status;
    TRITONBACKEND_RequestInputByIndex(request: *mut Request, index: u32, input: *mut *mut Input) -> Status;
    TRITONBACKEND_RequestOutputCount(request: *mut Request, count: *mut u32) -> Status;
    TRITONBACKEND_RequestOutputName(request: *mut Request, index: u32, name: *mut *const c_char) -> Status;
    TRITONBACKEND_RequestRelease(request: *mut Request, flags: u32) -> Status;
    TRITONBACKEND_InputProperties(
        input: *mut Input, name: *mut *const c_char, dtype: *mut c_int, shape: *mut *const i64, rank: *mut u32,
        bytes: *mut u64, pieces: *mut u32
    ) -> Status;
    TRITONBACKEND_InputBuffer(
        input: *mut Input, index: u32, start: *mut *mut c_void, bytes: *mut u64, memory: *mut c_int, device: *mut i64
    ) -> Status;

    TRITONBACKEND_ResponseNew(response: *mut *mut Response, request: *mut Request) -> Status;
    TRITONBACKEND_ResponseOutput(
        response: *mut Response, output: *mut *mut Output, name: *const c_char, dtype: c_int, shape: *const i64,
        rank: u32
    ) -> Status;
    TRITONBACKEND_OutputBuffer(
        output: *mut Output, start: *mut *mut c_void, bytes: u64, memory: *mut c_int, device: *mut i64
    ) -> Status;
    TRITONBACKEND_ResponseSend(response: *mut Response, flags: u32, error: Status) -> Status;
}

const INTERNAL: c_int = 1;
const INVALID_ARGUMENT: c_int = 3;
const UNAVAILABLE: c_int = 4;
const UNSUPPORTED: c_int = 5;

/// Takes over what a function of the server returned.
pub unsafe fn check(status: Status) -> Result<()> {
    if status.is_null() {
        return Ok(());
    }
    // SAFETY: the error is ours, and its message lives as long as it does.
    unsafe {
        let kind = if TRITONSERVER_ErrorCode(status) == INVALID_ARGUMENT {
            ErrorKind::BadInput
        } else {
            ErrorKind::Other
        };
        let message = CStr::from_ptr(TRITONSERVER_ErrorMessage(status)).to_string_lossy().into_owned();
        TRITONSERVER_ErrorDelete(status);
        bail!(kind.error(message))
    }
}

/// The value that a function of the server writes.
pub unsafe fn query<T>(call: impl FnOnce(*mut T) -> Status) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    // SAFETY: the call returns a status, and has written the value if that is null.
    unsafe { check(call(value.as_mut_ptr())).map(|()| value.assume_init()) }
}

/// Runs the body of an entry point.
pub fn report(body: impl FnOnce() -> Result<()>) -> Status {
    let Err(error) = catching_panics(body) else { return std::ptr::null_mut() };
    let code = match ErrorKind::of(&error) {
        ErrorKind::BadInput | ErrorKind::BadOption => INVALID_ARGUMENT,
        ErrorKind::UnsupportedModel => UNSUPPORTED,
        ErrorKind::OutOfMemory | ErrorKind::DeviceUnavailable | ErrorKind::DeviceLost => UNAVAILABLE,
        _ => INTERNAL,
    };
    // SAFETY: the message is copied.
    unsafe { TRITONSERVER_ErrorNew(code, c_string(format!("{error:#}")).as_ptr()) }
}

pub fn log(level: Level, message: &str) {
    // SAFETY: the strings are only read. If logging fails, there is nowhere to say so.
    _ = unsafe { check(TRITONSERVER_LogMessage(level, c"truexec".as_ptr(), 0, c_string(message).as_ptr())) };
}

/// One of Triton's element types.
pub struct Type {
    pub dtype: DType,
    pub code: c_int,
    /// As a configuration spells it.
    pub name: &'static str,
}

pub const TYPES: [Type; 13] = [
    Type { dtype: DType::Bool, code: 1, name: "TYPE_BOOL" },
    Type { dtype: DType::U8, code: 2, name: "TYPE_UINT8" },
    Type { dtype: DType::U16, code: 3, name: "TYPE_UINT16" },
    Type { dtype: DType::U32, code: 4, name: "TYPE_UINT32" },
    Type { dtype: DType::U64, code: 5, name: "TYPE_UINT64" },
    Type { dtype: DType::I8, code: 6, name: "TYPE_INT8" },
    Type { dtype: DType::I16, code: 7, name: "TYPE_INT16" },
    Type { dtype: DType::I32, code: 8, name: "TYPE_INT32" },
    Type { dtype: DType::I64, code: 9, name: "TYPE_INT64" },
    Type { dtype: DType::F16, code: 10, name: "TYPE_FP16" },
    Type { dtype: DType::F32, code: 11, name: "TYPE_FP32" },
    Type { dtype: DType::F64, code: 12, name: "TYPE_FP64" },
    Type { dtype: DType::Bf16, code: 14, name: "TYPE_BF16" },
];

impl Type {
    /// That of the tensor `name`.
    pub fn of(name: &str, dtype: DType) -> Result<&'static Self> {
        match TYPES.iter().find(|known| known.dtype == dtype) {
            Some(known) => Ok(known),
            None => bail!(
                ErrorKind::UnsupportedModel
                    .error(format!("`{name}` is {dtype}, which Triton lacks; cast it in the model"))
            ),
        }
    }
}
