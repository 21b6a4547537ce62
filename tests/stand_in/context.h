// Devices, their primary contexts, and the rule that an object is used only alive and in its own context.

#include <mutex>
#include <unordered_map>
#include <utility>

static std::mutex driver_lock;
static bool is_initialized;

struct CUctx_st {
  Gpu gpu;
  int retained = 0;
  // Only launches and copies move it on, so that timings are the same on every host.
  double clock_ms = 0;
};

static std::vector<CUctx_st> contexts(GPUS.begin(), GPUS.end());
// Two deep: an application's own context, and the one that each of our calls pushes and pops.
static thread_local CUcontext current, covered;
static std::unordered_map<const void*, CUcontext> owners;

// Opens every call that needs a current context.
#define IN_CONTEXT                          \
  const std::lock_guard guard(driver_lock); \
  REQUIRE(current && current->retained, INVALID_CONTEXT)

static bool is_ours(const void* object) { return owners.contains(object) && owners[object] == current; }

template <class Object> CUresult create(Object** handle, Object object = {}) {
  owners[*handle = new Object(object)] = current;
  return CUDA_SUCCESS;
}

template <class Object> CUresult destroy(Object* object) {
  IN_CONTEXT;
  REQUIRE(is_ours(object), INVALID_HANDLE);
  owners.erase(object), delete object;
  return CUDA_SUCCESS;
}

template <class Place, class Value> CUresult give(Place* place, Value value) {
  *place = value;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
  REQUIRE(flags == 0, INVALID_VALUE);
  return GPUS.empty() ? CUDA_ERROR_NO_DEVICE : give(&is_initialized, true);
}

CUresult cuDriverGetVersion(int* version) { return give(version, DRIVER); }
CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "the stand-in refused it"); }

// NVRTC asks for this private interface to the driver's cache, and does without.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_FOUND; }

// The CUDA runtime, which Triton has, finds the driver through this. It is shown one too old to use, and does without.
CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t, CUdriverProcAddressQueryResult*) {
  const auto too_old = +[](int* version) { return give(version, 11000); };
  if (!strcmp(name, "cuDriverGetVersion")) return give(function, (void*)too_old);
  return give(function, !strcmp(name, "cuGetProcAddress") ? (void*)cuGetProcAddress : nullptr);
}

CUresult cuDeviceGetCount(int* count) {
  REQUIRE(is_initialized, NOT_INITIALIZED);
  return give(count, GPUS.size());
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  REQUIRE(is_initialized && size_t(ordinal) < GPUS.size(), INVALID_DEVICE);
  return give(device, ordinal);
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  snprintf(name, size, "Stand-in %d", GPUS[device].architecture);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice device) {
  snprintf(id, size, "0000:%02x:00.0", device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice) {
  for (int byte = 0; byte < 16; byte++) uuid->bytes[byte] = 0x11 * byte;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const Gpu& gpu = GPUS[device];
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return give(value, gpu.architecture / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return give(value, gpu.architecture % 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return give(value, gpu.sms);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return give(value, gpu.shared_bytes_per_cta);
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return give(value, 4 * KIB * KIB);
    case CU_DEVICE_ATTRIBUTE_INTEGRATED: return give(value, gpu.is_integrated);
    default: REQUIRE(!"an attribute that the stand-in has", INVALID_VALUE);
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  const std::lock_guard guard(driver_lock);
  contexts[device].retained++;
  return give(context, &contexts[device]);
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  const std::lock_guard guard(driver_lock);
  REQUIRE(contexts[device].retained > 0, INVALID_CONTEXT);
  contexts[device].retained--;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  REQUIRE(!covered, NOT_SUPPORTED);
  return give(&covered, std::exchange(current, context));
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  REQUIRE(current, INVALID_CONTEXT);
  return give(context, std::exchange(current, std::exchange(covered, nullptr)));
}
