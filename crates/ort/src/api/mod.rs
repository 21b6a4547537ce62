//! The part of ONNX Runtime's C API 24 that is used. Nothing is linked: the functions arrive in tables.

mod functions;
mod interfaces;

pub use functions::*;
pub use interfaces::*;
pub use truexec_serve::release;

use anyhow::{Result, bail};
use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};
use truexec_engine::ErrorKind;
use truexec_serve::{c_string, catching_panics, slice_from_c, text_from_c};

/// The first that lets a provider name its own devices.
pub const VERSION: u32 = 24;
pub const VENDOR_NVIDIA: u32 = 0x10de;
/// Both a type of hardware and a type of memory's device.
pub const DEVICE_CPU: c_int = 0;
pub const DEVICE_GPU: c_int = 1;
pub const MEMORY_DEFAULT: c_int = 0;
pub const TYPE_TENSOR: c_int = 1;

macro_rules! opaque {
    ($($name:ident),*) => {
        $(#[repr(C)] pub struct $name([u8; 0]);)*
    };
}

opaque!(
    OrtEpDevice,
    OrtGraph,
    OrtGraphSupport,
    OrtHardwareDevice,
    OrtKernelContext,
    OrtKeyValuePairs,
    OrtLogger
);
opaque!(OrtMemoryDevice, OrtMemoryInfo, OrtNode, OrtOpAttr, OrtSessionOptions, OrtStatus, OrtTensorInfo);
opaque!(OrtTypeInfo, OrtValue, OrtValueInfo);

/// Null, or an error that the receiver owns.
pub type Status = *mut OrtStatus;

pub mod attribute {
    use std::ffi::c_int;

    pub const INT: c_int = 1;
    pub const INTS: c_int = 2;
    pub const FLOAT: c_int = 3;
    pub const FLOATS: c_int = 4;
    pub const STRING: c_int = 5;
    pub const STRINGS: c_int = 6;
    pub const GRAPH: c_int = 7;
    pub const TENSOR: c_int = 8;
}

/// Takes over what a function of the runtime returned.
pub unsafe fn check(status: Status) -> Result<()> {
    if status.is_null() {
        return Ok(());
    }
    // SAFETY: the status is ours, and its message lives as long as it does.
    unsafe {
        let message = CStr::from_ptr(GetErrorMessage(status)).to_string_lossy().into_owned();
        ReleaseStatus(status);
        bail!(message)
    }
}

/// The value that a function of the runtime writes.
pub unsafe fn query<T>(call: impl FnOnce(*mut T) -> Status) -> Result<T> {
    let mut value = MaybeUninit::zeroed();
    // SAFETY: the call returns a status, and has written the value if that is null.
    unsafe { check(call(value.as_mut_ptr())).map(|()| value.assume_init()) }
}

/// The text that `get` gives for `owner`. Null is empty.
pub unsafe fn text<T>(
    owner: *const T,
    get: unsafe fn(*const T, *mut *const c_char) -> Status,
) -> Result<String> {
    // SAFETY: the text lives as long as its owner.
    unsafe { query(|text| get(owner, text)).map(|text| owned(text)) }
}

/// A copy of `text`. Null is empty.
pub unsafe fn owned(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// One of the lists of `owner`, for each of which the runtime has a function that counts and one that fills.
pub unsafe fn list<T, Item>(
    owner: *const T,
    count: unsafe fn(*const T, *mut usize) -> Status,
    fill: unsafe fn(*const T, *mut *const Item, usize) -> Status,
) -> Result<Vec<*const Item>> {
    // SAFETY: the array has the length that was counted.
    unsafe {
        let mut items = vec![null(); query(|length| count(owner, length))?];
        if !items.is_empty() {
            check(fill(owner, items.as_mut_ptr(), items.len()))?;
        }
        Ok(items)
    }
}

/// The entries of a session's configuration.
pub unsafe fn config_entries(options: *const OrtSessionOptions) -> Result<Vec<(String, String)>> {
    let (mut keys, mut values, mut count) = (null(), null(), 0);
    // SAFETY: the pairs are ours, and hold the strings until they are released.
    unsafe {
        let pairs = query(|pairs| GetSessionOptionsConfigEntries(options, pairs))?;
        GetKeyValuePairs(pairs, &mut keys, &mut values, &mut count);
        let entries =
            slice_from_c(keys, count, "the keys")?.iter().zip(slice_from_c(values, count, "the values")?);
        let entries =
            entries.map(|(&key, &value)| Ok((owned(key), text_from_c(value, "an option")?.into()))).collect();
        ReleaseKeyValuePairs(pairs);
        entries
    }
}

/// Runs the body of a function that the runtime calls.
pub fn report(body: impl FnOnce() -> Result<()>) -> Status {
    let Err(error) = catching_panics(body) else { return null_mut() };
    // Never ORT_EP_FAIL, at which Python moves the session to the CPU and goes on.
    let (fail, invalid_argument) = (1, 2);
    let is_callers = matches!(ErrorKind::of(&error), ErrorKind::BadInput | ErrorKind::BadOption);
    // SAFETY: the message is copied.
    unsafe {
        CreateStatus(
            if is_callers { invalid_argument } else { fail },
            c_string(format!("{error:#}")).as_ptr(),
        )
    }
}

/// A session's log.
#[derive(Clone, Copy)]
pub struct Log(pub *const OrtLogger);

impl Log {
    pub fn info(self, message: &str) {
        self.write(1, message)
    }

    pub fn warn(self, message: &str) {
        self.write(2, message)
    }

    fn write(self, level: c_int, message: &str) {
        let (message, file) = (c_string(message), c"truexec".as_ptr());
        // SAFETY: the logger outlives the session's providers. If logging fails, there is nowhere to say so.
        _ = unsafe { check(Logger_LogMessage(self.0, level, message.as_ptr(), file, 0, c"".as_ptr())) };
    }
}
