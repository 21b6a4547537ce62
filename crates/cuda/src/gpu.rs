//! Finds the GPUs, and holds the primary context of one.

use crate::driver::{Handle, check, query};
use crate::{Version, driver_version};
use anyhow::{Result, ensure};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use std::ffi::{CStr, c_char};
use std::fmt;
use std::sync::Arc;
use truexec_error::ErrorKind;

/// A compute capability without its dot: 90 is Hopper.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Architecture(pub u32);

impl std::str::FromStr for Architecture {
    type Err = anyhow::Error;

    /// Takes `sm_90`, `sm_90a`, `90` or `9.0`.
    fn from_str(text: &str) -> Result<Self> {
        let digits = text.trim_start_matches("sm_").trim_end_matches('a').replace('.', "");
        let number = digits.parse().ok().filter(|number| (50..1000).contains(number));
        number.map(Self).ok_or_else(|| {
            ErrorKind::BadOption.error(format!("`{text}` is no architecture; write it like sm_80")).into()
        })
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "sm_{}", self.0)
    }
}

/// What a GPU is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Properties {
    /// Its number among the visible GPUs.
    pub ordinal: usize,
    /// The product name.
    pub name: String,
    /// Its place on the bus, by which NVML finds it whatever `CUDA_VISIBLE_DEVICES` says.
    pub bus_id: String,
    /// The compute capability.
    pub architecture: Architecture,
    /// The CUDA release that its driver supports.
    pub driver: Version,
    /// The number of streaming multiprocessors.
    pub multiprocessors: usize,
    /// The most shared memory that one block may have.
    pub shared_bytes: usize,
    /// The size of the L2 cache.
    pub cache_bytes: usize,
    /// The size of its memory.
    pub memory_bytes: usize,
}

/// Describes every visible GPU, without making a context on any.
pub fn gpus() -> Result<Vec<Properties>> {
    (0..count()?).map(|ordinal| describe(ordinal, device(ordinal)?)).collect()
}

fn count() -> Result<usize> {
    driver_version()?;
    // SAFETY: the driver is initialized, and writes one integer.
    Ok(query("counting the GPUs", |count| unsafe { sys::cuDeviceGetCount(count) })? as usize)
}

fn device(ordinal: usize) -> Result<sys::CUdevice> {
    let count = count()?;
    ensure!(
        ordinal < count,
        ErrorKind::DeviceUnavailable
            .error(format!("there is no GPU {ordinal}: {count} are visible, counted from 0"))
    );
    // SAFETY: as in `count`.
    query("finding the GPU", |device| unsafe { sys::cuDeviceGet(device, ordinal as i32) })
}

fn describe(ordinal: usize, device: sys::CUdevice) -> Result<Properties> {
    const DOING: &str = "describing the GPU";
    let number = |attribute| {
        // SAFETY: the device exists, and the driver writes one integer.
        query(DOING, |value| unsafe { sys::cuDeviceGetAttribute(value, attribute, device) })
            .map(|value| value as usize)
    };
    let text = |read: unsafe fn(*mut c_char, i32, sys::CUdevice) -> CUresult| {
        let mut bytes = [0u8; 256];
        // SAFETY: the driver writes at most the length given, which leaves a zero at the end.
        check(DOING, unsafe { read(bytes.as_mut_ptr().cast(), 255, device) })?;
        anyhow::Ok(CStr::from_bytes_until_nul(&bytes)?.to_string_lossy().into_owned())
    };
    let major = number(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = number(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok(Properties {
        ordinal,
        name: text(sys::cuDeviceGetName)?,
        bus_id: text(sys::cuDeviceGetPCIBusId)?,
        architecture: Architecture((10 * major + minor) as u32),
        driver: driver_version()?,
        multiprocessors: number(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        shared_bytes: number(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        cache_bytes: number(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
        // SAFETY: the device exists, and the driver writes one size.
        memory_bytes: query(DOING, |bytes| unsafe { sys::cuDeviceTotalMem_v2(bytes, device) })?,
    })
}

/// A GPU's primary context, which PyTorch and the CUDA runtime also use. Clones share it.
#[derive(Clone, Debug)]
pub struct Gpu(Arc<Retained>);

#[derive(Debug)]
struct Retained {
    device: sys::CUdevice,
    context: Handle<sys::CUctx_st>,
    properties: Properties,
}

impl Gpu {
    /// Opens the GPU with this number.
    pub fn open(ordinal: usize) -> Result<Self> {
        let device = device(ordinal)?;
        let properties = describe(ordinal, device)?;
        // SAFETY: the device exists; `Retained` releases the context.
        let context =
            query("opening the GPU", |context| unsafe { sys::cuDevicePrimaryCtxRetain(context, device) })?;
        Ok(Self(Arc::new(Retained { device, context: Handle(context), properties })))
    }

    /// What the GPU is.
    pub fn properties(&self) -> &Properties {
        &self.0.properties
    }

    /// The memory that no process has taken.
    pub fn free_bytes(&self) -> Result<usize> {
        // SAFETY: the driver writes two sizes.
        self.query("reading the free memory", |free| unsafe { sys::cuMemGetInfo_v2(free, &mut 0) })
    }

    /// Makes a driver call in this GPU's context, and gives the thread its own context back.
    pub(crate) fn call(&self, doing: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        // SAFETY: `self` keeps the context alive.
        check(doing, unsafe { sys::cuCtxPushCurrent_v2(self.0.context.0) })?;
        let status = call();
        // SAFETY: this pops what was pushed above.
        unsafe { sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()) };
        check(doing, status)
    }

    /// Like [`Gpu::call`], for a call that writes one value.
    pub(crate) fn query<T: Default>(&self, doing: &str, call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
        let mut value = T::default();
        self.call(doing, || call(&mut value)).map(|()| value)
    }

    /// Frees something. That fails only in a broken context, which some other call has reported.
    pub(crate) fn release(&self, call: impl FnOnce() -> CUresult) {
        _ = self.call("freeing", call);
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        // SAFETY: this pairs with the retain in `open`, and everything made in the context held a `Gpu`.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}
