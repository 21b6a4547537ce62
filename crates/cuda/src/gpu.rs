//! Finds the GPUs, and holds the primary context of one.

use crate::driver::{DRIVER, Driver, Handle, check, query};
use crate::{Version, driver_version};
use anyhow::{Context, Result, ensure};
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
        let malformed =
            || ErrorKind::BadOption.error(format!("`{text}` is no architecture; write it like sm_80"));
        number.map(Self).with_context(malformed)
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
    /// The number of SMs (streaming multiprocessors).
    pub multiprocessors: usize,
    /// The max shared memory of one CTA.
    pub shared_bytes: usize,
    /// The size of the L2 cache.
    pub cache_bytes: usize,
    /// The size of its memory.
    pub memory_bytes: usize,
    /// Whether that memory is the host's, as on Jetson and DGX Spark.
    pub is_integrated: bool,
    /// Its UUID, or that of its MIG instance, without a prefix.
    pub uuid: String,
}

/// Describes every visible GPU, without making a context on any.
pub fn gpus() -> Result<Vec<Properties>> {
    (0..count()?).map(|ordinal| describe(ordinal, device(ordinal)?)).collect()
}

fn count() -> Result<usize> {
    driver_version()?;
    // SAFETY: the driver is initialized, and writes one integer.
    Ok(query("counting the GPUs", |count| unsafe { DRIVER.cuDeviceGetCount(count) })? as usize)
}

fn device(ordinal: usize) -> Result<sys::CUdevice> {
    let count = count()?;
    let absent = || format!("there is no GPU {ordinal}: {count} are visible, counted from 0");
    ensure!(ordinal < count, ErrorKind::DeviceUnavailable.error(absent()));
    // SAFETY: as in `count`.
    query("finding the GPU", |device| unsafe { DRIVER.cuDeviceGet(device, ordinal as i32) })
}

fn describe(ordinal: usize, device: sys::CUdevice) -> Result<Properties> {
    const DOING: &str = "describing the GPU";
    let number = |attribute| {
        // SAFETY: the device exists, and the driver writes one integer.
        query(DOING, |value| unsafe { DRIVER.cuDeviceGetAttribute(value, attribute, device) })
            .map(|value| value as usize)
    };
    let text = |read: unsafe fn(&Driver, *mut c_char, i32, sys::CUdevice) -> CUresult| {
        let mut bytes = [0u8; 256];
        // SAFETY: the driver writes at most the length given, which leaves a zero at the end.
        check(DOING, unsafe { read(&DRIVER, bytes.as_mut_ptr().cast(), 255, device) })?;
        anyhow::Ok(CStr::from_bytes_until_nul(&bytes)?.to_string_lossy().into_owned())
    };
    let major = number(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = number(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok(Properties {
        ordinal,
        name: text(Driver::cuDeviceGetName)?,
        bus_id: text(Driver::cuDeviceGetPCIBusId)?,
        architecture: Architecture((10 * major + minor) as u32),
        driver: driver_version()?,
        multiprocessors: number(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        shared_bytes: number(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        cache_bytes: number(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
        // SAFETY: the device exists, and the driver writes one size.
        memory_bytes: query(DOING, |bytes| unsafe { DRIVER.cuDeviceTotalMem_v2(bytes, device) })?,
        is_integrated: number(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
        uuid: uuid(device)?,
    })
}

fn uuid(device: sys::CUdevice) -> Result<String> {
    // SAFETY: the device exists, and the driver writes 16 bytes.
    let bytes = query::<[u8; 16]>("describing the GPU", |uuid| unsafe {
        DRIVER.cuDeviceGetUuid_v2(uuid.cast(), device)
    })?;
    let digits = format!("{:032x}", u128::from_be_bytes(bytes));
    Ok([0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]).join("-"))
}

/// What Linux could give to a new allocation, by dropping its page cache and swapping if it must.
fn available_bytes(meminfo: &str) -> usize {
    let counted = meminfo
        .lines()
        .filter_map(|line| line.strip_prefix("MemAvailable:").or(line.strip_prefix("SwapFree:")));
    counted.filter_map(|amount| amount.trim_end_matches("kB").trim().parse::<usize>().ok()).sum::<usize>()
        * 1024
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
            query("opening the GPU", |context| unsafe { DRIVER.cuDevicePrimaryCtxRetain(context, device) })?;
        Ok(Self(Arc::new(Retained { device, context: Handle(context), properties })))
    }

    /// What the GPU is.
    pub fn properties(&self) -> &Properties {
        &self.0.properties
    }

    /// The memory that can still be allocated.
    pub fn free_bytes(&self) -> Result<usize> {
        // SAFETY: the driver writes two sizes.
        let free =
            self.query("reading the free memory", |free| unsafe { DRIVER.cuMemGetInfo_v2(free, &mut 0) })?;
        if !self.properties().is_integrated {
            return Ok(free);
        }
        // The driver counts the page cache as taken, though an allocation would evict it.
        Ok(free.max(available_bytes(&std::fs::read_to_string("/proc/meminfo").unwrap_or_default())))
    }

    /// Makes a driver call in this GPU's context, and gives the thread its own context back.
    pub(crate) fn call(&self, doing: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        // SAFETY: `self` keeps the context alive.
        check(doing, unsafe { DRIVER.cuCtxPushCurrent_v2(self.0.context.0) })?;
        let status = call();
        // SAFETY: this pops what was pushed above.
        unsafe { DRIVER.cuCtxPopCurrent_v2(&mut std::ptr::null_mut()) };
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
        unsafe { DRIVER.cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_page_cache_and_swap_are_available() {
        let meminfo = "MemFree:   10 kB\nMemAvailable:   900 kB\nCached:   890 kB\nSwapFree:   100 kB\n";
        assert_eq!(available_bytes(meminfo), 1000 * 1024);
    }
}
