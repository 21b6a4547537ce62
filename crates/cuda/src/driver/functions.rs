//! The driver's functions that this crate calls. All are in CUDA 12.0, unless a comment says otherwise.

use crate::symbols::function_table;
use cudarc::driver::sys::{self, *};
use std::ffi::{c_char, c_void};

function_table! {
    /// The functions of `libcuda.so.1`.
    struct Driver -> CUresult, or else CUresult::CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER;

    cuInit(flags: u32);
    cuDriverGetVersion(version: *mut i32);
    cuGetErrorString(status: CUresult, text: *mut *const c_char);

    cuDeviceGetCount(count: *mut i32);
    cuDeviceGet(device: *mut CUdevice, ordinal: i32);
    cuDeviceGetAttribute(value: *mut i32, attribute: CUdevice_attribute, device: CUdevice);
    cuDeviceGetName(name: *mut c_char, size: i32, device: CUdevice);
    cuDeviceGetPCIBusId(id: *mut c_char, size: i32, device: CUdevice);
    cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);

    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize);
    cuMemFree_v2(address: CUdeviceptr);
    cuMemHostAlloc(start: *mut *mut c_void, bytes: usize, flags: u32);
    cuMemFreeHost(start: *mut c_void);
    cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemsetD8Async(to: CUdeviceptr, byte: u8, bytes: usize, stream: CUstream);

    cuStreamCreate(stream: *mut CUstream, flags: u32);
    cuStreamSynchronize(stream: CUstream);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: u32);
    cuStreamDestroy_v2(stream: CUstream);
    cuEventCreate(event: *mut CUevent, flags: u32);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventSynchronize(event: CUevent);
    // The second version came with CUDA 12.8.
    cuEventElapsedTime_v2 or cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);
    cuEventDestroy_v2(event: CUevent);

    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuModuleUnload(module: CUmodule);
    cuFuncGetAttribute(value: *mut i32, attribute: CUfunction_attribute, function: CUfunction);
    cuFuncSetAttribute(function: CUfunction, attribute: CUfunction_attribute, value: i32);
    cuOccupancyMaxActiveBlocksPerMultiprocessor(
        ctas: *mut i32, function: CUfunction, threads: i32, shared_bytes: usize
    );
    cuOccupancyMaxActiveClusters(clusters: *mut i32, function: CUfunction, config: *const CUlaunchConfig);
    cuLaunchKernelEx(
        config: *const CUlaunchConfig, function: CUfunction, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );

    cuGraphCreate(graph: *mut CUgraph, flags: u32);
    cuGraphAddKernelNode_v2(
        node: *mut CUgraphNode, graph: CUgraph, dependencies: *const CUgraphNode, count: usize,
        parameters: *const CUDA_KERNEL_NODE_PARAMS
    );
    cuGraphKernelNodeSetAttribute(node: CUgraphNode, id: CUkernelNodeAttrID, value: *const CUkernelNodeAttrValue);
    // This came with CUDA 12.3.
    cuGraphAddDependencies_v2(
        graph: CUgraph, from: *const CUgraphNode, to: *const CUgraphNode, edges: *const CUgraphEdgeData,
        count: usize
    );
    cuGraphInstantiateWithFlags(ready: *mut CUgraphExec, graph: CUgraph, flags: u64);
    cuGraphUpload(graph: CUgraphExec, stream: CUstream);
    cuGraphLaunch(graph: CUgraphExec, stream: CUstream);
    cuGraphExecDestroy(graph: CUgraphExec);
    cuGraphDestroy(graph: CUgraph);

    cuTensorMapEncodeTiled(
        map: *mut CUtensorMap, data_type: CUtensorMapDataType, rank: u32, address: *mut c_void,
        sizes: *const u64, strides: *const u64, box_sizes: *const u32, steps: *const u32,
        interleave: CUtensorMapInterleave, swizzle: CUtensorMapSwizzle, promotion: CUtensorMapL2promotion,
        fill: CUtensorMapFloatOOBfill
    );
    cuTensorMapEncodeIm2col(
        map: *mut CUtensorMap, data_type: CUtensorMapDataType, rank: u32, address: *mut c_void,
        sizes: *const u64, strides: *const u64, lower: *const i32, upper: *const i32, channels: u32, pixels: u32,
        steps: *const u32, interleave: CUtensorMapInterleave, swizzle: CUtensorMapSwizzle,
        promotion: CUtensorMapL2promotion, fill: CUtensorMapFloatOOBfill
    );
}
