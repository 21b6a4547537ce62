//! The runtime's functions, each with its position in its table. Positions never change, as tables only grow.

use super::*;
use std::ffi::c_void;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

type Table = *mut *const c_void;

/// Earlier ones have the API, but leave what a branch reads out of a partition's inputs.
const MIN_RELEASE: u32 = 27;

/// `OrtApi`, `OrtEpApi` and `OrtModelEditorApi`.
static API: AtomicPtr<*const c_void> = AtomicPtr::new(null_mut());
static EP_API: AtomicPtr<*const c_void> = AtomicPtr::new(null_mut());
static EDITOR_API: AtomicPtr<*const c_void> = AtomicPtr::new(null_mut());

#[repr(C)]
pub struct OrtApiBase {
    get_api: unsafe extern "C" fn(version: u32) -> Table,
    get_version_string: unsafe extern "C" fn() -> *const c_char,
}

/// Takes the tables. Even if the runtime is too old, errors can be reported afterwards.
pub unsafe fn initialize(base: &OrtApiBase) -> Result<()> {
    // SAFETY: the runtime gives null for a version that it lacks, and every one has the first.
    unsafe {
        let is_too_old = (base.get_api)(MIN_RELEASE).is_null();
        API.store((base.get_api)(if is_too_old { 1 } else { VERSION }), Relaxed);
        if is_too_old {
            let found = owned((base.get_version_string)());
            bail!("truexec needs ONNX Runtime 1.{MIN_RELEASE} or later, and this is {found}");
        }
        EP_API.store(GetEpApi(), Relaxed);
        EDITOR_API.store(GetModelEditorApi(), Relaxed);
    }
    Ok(())
}

macro_rules! functions {
    ($table:ident: $($position:literal $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        $(#[allow(non_snake_case, clippy::too_many_arguments)]
        pub unsafe fn $name($($argument: $type),*) $(-> $result)? {
            let table = $table.load(Relaxed).cast::<unsafe extern "C" fn($($type),*) $(-> $result)?>();
            // SAFETY: the position and the type are those of the header, and the caller keeps to the contract.
            unsafe { (*table.add($position))($($argument),*) }
        })*
    };
}

functions! { API:
    0 CreateStatus(code: c_int, message: *const c_char) -> Status;
    2 GetErrorMessage(status: Status) -> *const c_char;
    55 CastTypeInfoToTensorInfo(info: *const OrtTypeInfo, tensor: *mut *const OrtTensorInfo) -> Status;
    56 GetOnnxTypeFromTypeInfo(info: *const OrtTypeInfo, kind: *mut c_int) -> Status;
    60 GetTensorElementType(info: *const OrtTensorInfo, code: *mut c_int) -> Status;
    61 GetDimensionsCount(info: *const OrtTensorInfo, rank: *mut usize) -> Status;
    62 GetDimensions(info: *const OrtTensorInfo, sizes: *mut i64, rank: usize) -> Status;
    63 GetSymbolicDimensions(info: *const OrtTensorInfo, names: *mut *const c_char, rank: usize) -> Status;
    72 MemoryInfoGetId(info: *const OrtMemoryInfo, device: *mut c_int) -> Status;
    90 KernelContext_GetInput(
        context: *const OrtKernelContext, index: usize, value: *mut *const OrtValue
    ) -> Status;
    91 KernelContext_GetOutput(
        context: *mut OrtKernelContext, index: usize, shape: *const i64, rank: usize, value: *mut *mut OrtValue
    ) -> Status;
    93 ReleaseStatus(status: Status);
    94 ReleaseMemoryInfo(info: *mut OrtMemoryInfo);
    96 ReleaseValue(value: *mut OrtValue);
    211 CreateOpAttr(
        name: *const c_char, data: *const c_void, length: c_int, kind: c_int, attribute: *mut *mut OrtOpAttr
    ) -> Status;
    247 Logger_LogMessage(
        logger: *const OrtLogger, level: c_int, message: *const c_char, file: *const c_char, line: c_int,
        function: *const c_char
    ) -> Status;
    272 ReadOpAttr(
        attribute: *const OrtOpAttr, kind: c_int, data: *mut c_void, room: usize, bytes: *mut usize
    ) -> Status;
    289 GetValueInfoName(value: *const OrtValueInfo, name: *mut *const c_char) -> Status;
    290 GetValueInfoTypeInfo(value: *const OrtValueInfo, info: *mut *const OrtTypeInfo) -> Status;
    291 GetModelEditorApi() -> Table;
    295 CreateKeyValuePairs(pairs: *mut *mut OrtKeyValuePairs);
    296 AddKeyValuePair(pairs: *mut OrtKeyValuePairs, key: *const c_char, value: *const c_char);
    298 GetKeyValuePairs(
        pairs: *const OrtKeyValuePairs, keys: *mut *const *const c_char, values: *mut *const *const c_char,
        count: *mut usize
    );
    300 ReleaseKeyValuePairs(pairs: *mut OrtKeyValuePairs);
    307 HardwareDevice_Type(device: *const OrtHardwareDevice) -> c_int;
    317 GetEpApi() -> Table;
    318 GetTensorSizeInBytes(value: *const OrtValue, bytes: *mut usize) -> Status;
    320 CreateMemoryInfo_V2(
        name: *const c_char, device_type: c_int, vendor: u32, device: i32, memory_type: c_int, alignment: usize,
        allocator_type: c_int, info: *mut *mut OrtMemoryInfo
    ) -> Status;
    326 ValueInfo_GetInitializerValue(
        value: *const OrtValueInfo, initializer: *mut *const OrtValue
    ) -> Status;
    331 ValueInfo_IsConstantInitializer(value: *const OrtValueInfo, is_constant: *mut bool) -> Status;
    332 ValueInfo_IsFromOuterScope(value: *const OrtValueInfo, is_outer: *mut bool) -> Status;
    334 Graph_GetModelPath(graph: *const OrtGraph, path: *mut *const c_char) -> Status;
    336 Graph_GetNumOperatorSets(graph: *const OrtGraph, count: *mut usize) -> Status;
    337 Graph_GetOperatorSets(
        graph: *const OrtGraph, domains: *mut *const c_char, versions: *mut i64, count: usize
    ) -> Status;
    338 Graph_GetNumInputs(graph: *const OrtGraph, count: *mut usize) -> Status;
    339 Graph_GetInputs(graph: *const OrtGraph, values: *mut *const OrtValueInfo, count: usize) -> Status;
    340 Graph_GetNumOutputs(graph: *const OrtGraph, count: *mut usize) -> Status;
    341 Graph_GetOutputs(graph: *const OrtGraph, values: *mut *const OrtValueInfo, count: usize) -> Status;
    344 Graph_GetNumNodes(graph: *const OrtGraph, count: *mut usize) -> Status;
    345 Graph_GetNodes(graph: *const OrtGraph, nodes: *mut *const OrtNode, count: usize) -> Status;
    346 Graph_GetParentNode(graph: *const OrtGraph, node: *mut *const OrtNode) -> Status;
    349 Node_GetName(node: *const OrtNode, name: *mut *const c_char) -> Status;
    350 Node_GetOperatorType(node: *const OrtNode, operator: *mut *const c_char) -> Status;
    351 Node_GetDomain(node: *const OrtNode, domain: *mut *const c_char) -> Status;
    353 Node_GetNumInputs(node: *const OrtNode, count: *mut usize) -> Status;
    354 Node_GetInputs(node: *const OrtNode, values: *mut *const OrtValueInfo, count: usize) -> Status;
    355 Node_GetNumOutputs(node: *const OrtNode, count: *mut usize) -> Status;
    356 Node_GetOutputs(node: *const OrtNode, values: *mut *const OrtValueInfo, count: usize) -> Status;
    357 Node_GetNumImplicitInputs(node: *const OrtNode, count: *mut usize) -> Status;
    358 Node_GetImplicitInputs(
        node: *const OrtNode, values: *mut *const OrtValueInfo, count: usize
    ) -> Status;
    359 Node_GetNumAttributes(node: *const OrtNode, count: *mut usize) -> Status;
    360 Node_GetAttributes(node: *const OrtNode, attributes: *mut *const OrtOpAttr, count: usize) -> Status;
    362 OpAttr_GetTensorAttributeAsOrtValue(attribute: *const OrtOpAttr, value: *mut *mut OrtValue) -> Status;
    363 OpAttr_GetType(attribute: *const OrtOpAttr, kind: *mut c_int) -> Status;
    364 OpAttr_GetName(attribute: *const OrtOpAttr, name: *mut *const c_char) -> Status;
    365 Node_GetNumSubgraphs(node: *const OrtNode, count: *mut usize) -> Status;
    366 Node_GetSubgraphs(
        node: *const OrtNode, graphs: *mut *const OrtGraph, count: usize, attributes: *mut *const c_char
    ) -> Status;
    368 Node_GetEpName(node: *const OrtNode, name: *mut *const c_char) -> Status;
    378 GetTensorData(value: *const OrtValue, data: *mut *const c_void) -> Status;
    379 GetSessionOptionsConfigEntries(
        options: *const OrtSessionOptions, pairs: *mut *mut OrtKeyValuePairs
    ) -> Status;
    390 TensorTypeAndShape_HasShape(info: *const OrtTensorInfo) -> bool;
    414 GetTensorElementTypeAndShapeDataReference(
        value: *const OrtValue, code: *mut c_int, shape: *mut *const i64, rank: *mut usize
    ) -> Status;
}

functions! { EP_API:
    0 CreateEpDevice(
        factory: *mut OrtEpFactory, hardware: *const OrtHardwareDevice, metadata: *const OrtKeyValuePairs,
        options: *const OrtKeyValuePairs, device: *mut *mut OrtEpDevice
    ) -> Status;
    2 EpGraphSupportInfo_AddNodesToFuse(
        support: *mut OrtGraphSupport, nodes: *const *const OrtNode, count: usize, options: *const OrtNodeFusionOptions
    ) -> Status;
    5 EpDevice_AddAllocatorInfo(device: *mut OrtEpDevice, info: *const OrtMemoryInfo) -> Status;
    7 Value_GetMemoryDevice(value: *const OrtValue) -> *const OrtMemoryDevice;
    9 MemoryDevice_GetDeviceType(device: *const OrtMemoryDevice) -> c_int;
    10 MemoryDevice_GetMemoryType(device: *const OrtMemoryDevice) -> c_int;
    11 MemoryDevice_GetVendorId(device: *const OrtMemoryDevice) -> u32;
    12 MemoryDevice_GetDeviceId(device: *const OrtMemoryDevice) -> u32;
    16 CreateHardwareDevice(
        kind: c_int, vendor: u32, device: u32, vendor_name: *const c_char, metadata: *const OrtKeyValuePairs,
        hardware: *mut *mut OrtHardwareDevice
    ) -> Status;
    17 ReleaseHardwareDevice(hardware: *mut OrtHardwareDevice);
}

functions! { EDITOR_API:
    6 CreateNode(
        operator: *const c_char, domain: *const c_char, name: *const c_char, inputs: *const *const c_char,
        input_count: usize, outputs: *const *const c_char, output_count: usize, attributes: *mut *mut OrtOpAttr,
        attribute_count: usize, node: *mut *mut OrtNode
    ) -> Status;
}
