//! The structs of functions that a provider fills in. Each is the first field of the object that implements it.

use super::*;
use std::ffi::c_void;

/// Optional functions that are left null.
pub type Absent<const COUNT: usize> = [usize; COUNT];

#[repr(C)]
pub struct OrtEpFactory {
    pub version: u32,
    pub get_name: extern "C" fn(*const Self) -> *const c_char,
    pub get_vendor: extern "C" fn(*const Self) -> *const c_char,
    pub get_supported_devices: unsafe extern "C" fn(
        *mut Self,
        *const *const OrtHardwareDevice,
        usize,
        *mut *mut OrtEpDevice,
        usize,
        *mut usize,
    ) -> Status,
    pub create_ep: unsafe extern "C" fn(
        *mut Self,
        *const *const OrtHardwareDevice,
        *const *const OrtKeyValuePairs,
        usize,
        *const OrtSessionOptions,
        *const OrtLogger,
        *mut *mut OrtEp,
    ) -> Status,
    pub release_ep: unsafe extern "C" fn(*mut Self, *mut OrtEp),
    pub get_vendor_id: extern "C" fn(*const Self) -> u32,
    pub get_version: extern "C" fn(*const Self) -> *const c_char,
    pub validate_compatibility: Absent<1>,
    pub create_allocator: unsafe extern "C" fn(
        *mut Self,
        *const OrtMemoryInfo,
        *const OrtKeyValuePairs,
        *mut *mut OrtAllocator,
    ) -> Status,
    pub release_allocator: unsafe extern "C" fn(*mut Self, *mut OrtAllocator),
    pub create_data_transfer: unsafe extern "C" fn(*mut Self, *mut *mut OrtDataTransferImpl) -> Status,
    pub is_stream_aware: extern "C" fn(*const Self) -> bool,
    pub rest: Absent<5>,
}

#[repr(C)]
pub struct OrtEp {
    pub version: u32,
    pub get_name: extern "C" fn(*const Self) -> *const c_char,
    pub get_capability: unsafe extern "C" fn(*mut Self, *const OrtGraph, *mut OrtGraphSupport) -> Status,
    pub compile: unsafe extern "C" fn(
        *mut Self,
        *const *const OrtGraph,
        *const *const OrtNode,
        usize,
        *mut *mut OrtNodeComputeInfo,
        *mut *mut OrtNode,
    ) -> Status,
    pub release_node_compute_infos: unsafe extern "C" fn(*mut Self, *const *mut OrtNodeComputeInfo, usize),
    pub rest: Absent<10>,
}

#[repr(C)]
pub struct OrtNodeComputeInfo {
    pub version: u32,
    pub create_state: extern "C" fn(*mut Self, *mut c_void, *mut *mut c_void) -> Status,
    pub compute: unsafe extern "C" fn(*mut Self, *mut c_void, *mut OrtKernelContext) -> Status,
    pub release_state: extern "C" fn(*mut Self, *mut c_void),
}

#[repr(C)]
pub struct OrtNodeFusionOptions {
    pub version: u32,
    pub drops_constant_initializers: bool,
}

#[repr(C)]
pub struct OrtAllocator {
    pub version: u32,
    pub alloc: unsafe extern "C" fn(*mut Self, usize) -> *mut c_void,
    pub free: unsafe extern "C" fn(*mut Self, *mut c_void),
    pub info: unsafe extern "C" fn(*const Self) -> *const OrtMemoryInfo,
    pub rest: Absent<3>,
}

#[repr(C)]
pub struct OrtDataTransferImpl {
    pub version: u32,
    pub release: unsafe extern "C" fn(*mut Self),
    pub can_copy: unsafe extern "C" fn(*const Self, *const OrtMemoryDevice, *const OrtMemoryDevice) -> bool,
    pub copy_tensors: unsafe extern "C" fn(
        *mut Self,
        *const *const OrtValue,
        *const *mut OrtValue,
        *mut c_void,
        usize,
    ) -> Status,
}
