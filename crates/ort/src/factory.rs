//! Offers the runtime each GPU that CUDA sees, or else the CPU, and makes providers and allocators for them.
//!
//! The runtime's own list of GPUs ignores `CUDA_VISIBLE_DEVICES` and has another order, so it is not used.

use crate::NAME;
use crate::api::*;
use crate::memory::{Allocator, data_transfer};
use crate::provider::Provider;
use anyhow::{Result, ensure};
use std::ffi::c_char;
use std::ptr::{null, null_mut};
use truexec_serve::{c_string, slice_from_c};

#[repr(C)]
pub struct Factory {
    base: OrtEpFactory,
    /// By CUDA's ordinals. The runtime points into them.
    gpus: Vec<OfferedGpu>,
}

struct OfferedGpu {
    hardware: *mut OrtHardwareDevice,
    memory: *mut OrtMemoryInfo,
}

impl Factory {
    pub fn new() -> Self {
        let base = OrtEpFactory {
            version: VERSION,
            get_name,
            get_vendor,
            get_supported_devices,
            create_ep,
            release_ep,
            get_vendor_id,
            get_version,
            validate_compatibility: [0],
            create_allocator,
            release_allocator,
            create_data_transfer,
            is_stream_aware,
            rest: [0; _],
        };
        Self { base, gpus: Vec::new() }
    }

    unsafe fn offer_gpu(&mut self, ordinal: usize) -> Result<*mut OrtEpDevice> {
        // With any other alignment, the runtime takes a bound CUDA pointer for another device's, and copies it.
        let (alignment, is_arena, mut options) = (0, 0, null_mut());
        // SAFETY: the device copies the options, and keeps pointers to the rest, which `self` owns.
        unsafe {
            let hardware = query(|hardware| {
                CreateHardwareDevice(
                    DEVICE_GPU,
                    VENDOR_NVIDIA,
                    ordinal as u32,
                    c"NVIDIA".as_ptr(),
                    null(),
                    hardware,
                )
            })?;
            let memory = query(|memory| {
                let name = c"Cuda".as_ptr();
                CreateMemoryInfo_V2(
                    name,
                    DEVICE_GPU,
                    VENDOR_NVIDIA,
                    ordinal as i32,
                    MEMORY_DEFAULT,
                    alignment,
                    is_arena,
                    memory,
                )
            })?;
            self.gpus.push(OfferedGpu { hardware, memory });
            CreateKeyValuePairs(&mut options);
            AddKeyValuePair(options, c"device_id".as_ptr(), c_string(ordinal.to_string()).as_ptr());
            let device =
                query(|device| CreateEpDevice((&raw mut *self).cast(), hardware, null(), options, device));
            ReleaseKeyValuePairs(options);
            device.and_then(|device| check(EpDevice_AddAllocatorInfo(device, memory)).map(|()| device))
        }
    }
}

impl Drop for OfferedGpu {
    fn drop(&mut self) {
        // SAFETY: both are ours, and the runtime has dropped its devices.
        unsafe {
            ReleaseMemoryInfo(self.memory);
            ReleaseHardwareDevice(self.hardware);
        }
    }
}

pub extern "C" fn get_name<T>(_: *const T) -> *const c_char {
    NAME.as_ptr()
}

extern "C" fn get_vendor(_: *const OrtEpFactory) -> *const c_char {
    c"truexec".as_ptr()
}

/// It has no PCI vendor's number.
extern "C" fn get_vendor_id(_: *const OrtEpFactory) -> u32 {
    0
}

extern "C" fn get_version(_: *const OrtEpFactory) -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Each run has ended on the GPU when it returns.
extern "C" fn is_stream_aware(_: *const OrtEpFactory) -> bool {
    false
}

unsafe extern "C" fn get_supported_devices(
    this: *mut OrtEpFactory,
    hardware: *const *const OrtHardwareDevice,
    hardware_count: usize,
    devices: *mut *mut OrtEpDevice,
    room: usize,
    count: *mut usize,
) -> Status {
    // SAFETY: `this` is a factory, and the arrays have these lengths.
    report(|| unsafe {
        // Why there is none is said when a session takes the CPU.
        let gpus = truexec_cuda::gpus().map_or(0, |gpus| gpus.len());
        let mut offered = Vec::new();
        for ordinal in 0..gpus.min(room) {
            offered.push((*this.cast::<Factory>()).offer_gpu(ordinal)?);
        }
        let mut known = slice_from_c(hardware, hardware_count, "the devices")?.iter();
        if let Some(&cpu) =
            known.find(|&&device| HardwareDevice_Type(device) == DEVICE_CPU).filter(|_| gpus == 0)
        {
            offered.push(query(|device| CreateEpDevice(this, cpu, null(), null(), device))?);
        }
        devices.copy_from(offered.as_ptr(), offered.len());
        *count = offered.len();
        Ok(())
    })
}

unsafe extern "C" fn create_ep(
    _: *mut OrtEpFactory,
    _: *const *const OrtHardwareDevice,
    _: *const *const OrtKeyValuePairs,
    device_count: usize,
    options: *const OrtSessionOptions,
    logger: *const OrtLogger,
    provider: *mut *mut OrtEp,
) -> Status {
    // SAFETY: the options are live during the call, and the logger for as long as the provider.
    report(|| unsafe {
        ensure!(device_count == 1, "a session of truexec runs on one device, and {device_count} were given");
        *provider = Box::into_raw(Box::new(Provider::new(&config_entries(options)?, Log(logger))?)).cast();
        Ok(())
    })
}

unsafe extern "C" fn release_ep(_: *mut OrtEpFactory, provider: *mut OrtEp) {
    // SAFETY: it came from `create_ep`.
    unsafe { release(provider.cast::<Provider>()) }
}

unsafe extern "C" fn create_allocator(
    this: *mut OrtEpFactory,
    memory: *const OrtMemoryInfo,
    _: *const OrtKeyValuePairs,
    allocator: *mut *mut OrtAllocator,
) -> Status {
    // SAFETY: `memory` is null, which stands for the host, or is like one that was offered.
    report(|| unsafe {
        *allocator = null_mut();
        if !memory.is_null() {
            let ordinal = query(|ordinal| MemoryInfoGetId(memory, ordinal))? as usize;
            let factory = &*this.cast::<Factory>();
            *allocator =
                Box::into_raw(Box::new(Allocator::new(ordinal, factory.gpus[ordinal].memory))).cast();
        }
        Ok(())
    })
}

unsafe extern "C" fn release_allocator(_: *mut OrtEpFactory, allocator: *mut OrtAllocator) {
    // SAFETY: it came from `create_allocator`.
    unsafe { release(allocator.cast::<Allocator>()) }
}

unsafe extern "C" fn create_data_transfer(
    this: *mut OrtEpFactory,
    transfer: *mut *mut OrtDataTransferImpl,
) -> Status {
    // SAFETY: `this` is a factory, and the runtime releases what it is given.
    report(|| unsafe {
        let factory = &*this.cast::<Factory>();
        *transfer =
            if factory.gpus.is_empty() { null_mut() } else { Box::into_raw(Box::new(data_transfer())) };
        Ok(())
    })
}
