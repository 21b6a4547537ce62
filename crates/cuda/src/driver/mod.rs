//! Loads the driver once, and turns its status codes into errors that name a remedy.

mod functions;

use anyhow::{Result, bail, ensure};
use cudarc::driver::sys::CUresult;
pub(crate) use functions::Driver;
use libloading::Library;
use std::ffi::CStr;
use std::fmt;
use std::sync::LazyLock;
use truexec_error::ErrorKind;

/// The first release with tensor maps, clusters and `cuLaunchKernelEx`.
const MIN_VERSION: Version = Version(12, 0);
/// Every driver installs this name. `libcuda.so` is for linking, and may be the toolkit's stub.
const LIBRARY_NAME: &str = "libcuda.so.1";

// SAFETY: loading the driver's library runs only its own initializers.
static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| unsafe { Library::new(LIBRARY_NAME) }.ok());

/// The installed driver's functions.
pub(crate) static DRIVER: LazyLock<Driver> =
    LazyLock::new(|| LIBRARY.as_ref().map(Driver::of).unwrap_or_default());

/// A CUDA release: its major and its minor number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version(pub u32, pub u32);

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.0, self.1)
    }
}

/// The newest CUDA release that the installed driver supports. Fails if no usable driver is installed.
pub fn driver_version() -> Result<Version> {
    static LOADED: LazyLock<Result<Version, String>> =
        LazyLock::new(|| load().map_err(|error| format!("{error:#}")));
    LOADED.clone().map_err(|message| ErrorKind::DeviceUnavailable.error(message).into())
}

fn load() -> Result<Version> {
    ensure!(
        LIBRARY.is_some(),
        "no NVIDIA driver was found ({LIBRARY_NAME}); install one for CUDA {MIN_VERSION} or later, or start \
         the container with --gpus all"
    );
    let version = query("reading the driver's version", |version| {
        // SAFETY: the driver writes one integer.
        unsafe { DRIVER.cuDriverGetVersion(version) }
    })?;
    let version = accepted(version)?;
    // SAFETY: it may be called any number of times, from any thread.
    match unsafe { DRIVER.cuInit(0) } {
        CUresult::CUDA_ERROR_NO_DEVICE => {
            bail!("the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
        }
        status => check("starting the NVIDIA driver", status).map(|()| version),
    }
}

fn accepted(number: i32) -> Result<Version> {
    let version = Version(number as u32 / 1000, number as u32 % 1000 / 10);
    ensure!(
        version >= MIN_VERSION,
        "the NVIDIA driver supports CUDA {version}, but {MIN_VERSION} is needed; install driver 525 or \
         later (JetPack 6 on a Jetson)"
    );
    Ok(version)
}

/// Turns the status of a call that was `doing` something into a result.
pub(crate) fn check(doing: &str, status: CUresult) -> Result<()> {
    let remedy = match status {
        CUresult::CUDA_SUCCESS => return Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => "; use a smaller batch, or free the GPU of other processes",
        CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION | CUresult::CUDA_ERROR_INVALID_IMAGE => {
            "; NVRTC may be newer than the driver, so update the driver or install an older NVRTC"
        }
        CUresult::CUDA_ERROR_STUB_LIBRARY => {
            "; libcuda.so.1 is the toolkit's stub, so take its folder out of LD_LIBRARY_PATH"
        }
        _ => "",
    };
    let mut text = std::ptr::null();
    // SAFETY: the driver leaves `text` null or points it at a static string.
    let text = unsafe {
        DRIVER.cuGetErrorString(status, &mut text);
        text.as_ref().map_or("unknown error".into(), |text| CStr::from_ptr(text).to_string_lossy())
    };
    bail!(kind(status).error(format!("{doing} failed: {text} ({status:?}){remedy}")))
}

fn kind(status: CUresult) -> ErrorKind {
    use CUresult::*;
    match status {
        CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
        CUDA_ERROR_NO_DEVICE
        | CUDA_ERROR_INVALID_DEVICE
        | CUDA_ERROR_DEVICE_UNAVAILABLE
        | CUDA_ERROR_SYSTEM_NOT_READY
        | CUDA_ERROR_SYSTEM_DRIVER_MISMATCH
        | CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER
        | CUDA_ERROR_UNSUPPORTED_PTX_VERSION
        | CUDA_ERROR_NO_BINARY_FOR_GPU => ErrorKind::DeviceUnavailable,
        // After any of these, every later call in the context fails too.
        CUDA_ERROR_ILLEGAL_ADDRESS
        | CUDA_ERROR_MISALIGNED_ADDRESS
        | CUDA_ERROR_INVALID_ADDRESS_SPACE
        | CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUDA_ERROR_INVALID_PC
        | CUDA_ERROR_HARDWARE_STACK_ERROR
        | CUDA_ERROR_ASSERT
        | CUDA_ERROR_LAUNCH_FAILED
        | CUDA_ERROR_LAUNCH_TIMEOUT
        | CUDA_ERROR_ECC_UNCORRECTABLE
        | CUDA_ERROR_NVLINK_UNCORRECTABLE
        | CUDA_ERROR_CONTEXT_IS_DESTROYED
        | CUDA_ERROR_DEINITIALIZED
        | CUDA_ERROR_UNKNOWN => ErrorKind::DeviceLost,
        _ => ErrorKind::Other,
    }
}

/// The value that a driver call writes through its first argument.
pub(crate) fn query<T: Default>(doing: &str, call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut value = T::default();
    check(doing, call(&mut value)).map(|()| value)
}

/// One of the driver's opaque objects.
#[derive(Debug)]
pub(crate) struct Handle<T>(pub *mut T);

// SAFETY: the driver's objects belong to no thread, and it locks them itself.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_driver_is_told_the_version_needed() {
        let message = accepted(11040).unwrap_err().to_string();
        assert!(message.contains("supports CUDA 11.4, but 12.0 is needed"), "{message}");
        assert_eq!(accepted(12000).unwrap(), Version(12, 0));
    }
}
