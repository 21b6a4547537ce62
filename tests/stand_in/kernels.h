// Modules and launches. A launch is checked against the kernel and the GPU, and computes nothing.

#include <algorithm>

constexpr int REGISTERS_PER_SM = 64 * KIB, MAX_PORTABLE_CLUSTER = 8;

// A module is its one kernel.
struct CUfunc_st {
  Image image;
  int max_dynamic_shared_bytes;
};

struct Launch {
  CUfunction function;
  size_t ctas, threads, shared_bytes, cluster = 1;
  bool is_pdl = false;
};

static int ctas_per_sm(const Launch& launch) {
  const Gpu& gpu = current->gpu;
  const Image& image = launch.function->image;
  const int reserved = gpu.reserved_shared_bytes(), threads = (launch.threads + 31) / 32 * 32;
  const int shared_bytes = std::max<int>(image.static_shared_bytes + launch.shared_bytes + reserved, 1);
  return std::min({(gpu.shared_bytes_per_cta + reserved) / shared_bytes, gpu.threads_per_sm / threads,
                   REGISTERS_PER_SM / ((image.registers + 7) / 8 * 8 * threads), 16});
}

static CUresult check_launch(const Launch& launch) {
  REQUIRE(is_ours(launch.function), INVALID_HANDLE);
  REQUIRE(launch.ctas >= 1 && launch.ctas < 1u << 31, INVALID_VALUE);
  REQUIRE(launch.threads >= 1 && launch.threads <= size_t(launch.function->image.max_threads), INVALID_VALUE);
  REQUIRE(launch.shared_bytes <= size_t(launch.function->max_dynamic_shared_bytes), INVALID_VALUE);
  REQUIRE(ctas_per_sm(launch) >= 1, LAUNCH_OUT_OF_RESOURCES);
  // Code for an older architecture has neither a cluster's barriers nor PDL's wait.
  REQUIRE(launch.function->image.architecture >= 90 || (launch.cluster == 1 && !launch.is_pdl), NOT_SUPPORTED);
  REQUIRE(launch.cluster <= MAX_PORTABLE_CLUSTER && launch.ctas % launch.cluster == 0, INVALID_CLUSTER_SIZE);
  return CUDA_SUCCESS;
}

static CUresult apply_attribute(Launch& launch, CUlaunchAttributeID id, const CUlaunchAttributeValue& value) {
  switch (id) {
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
      REQUIRE(value.clusterDim.x >= 1 && value.clusterDim.y == 1 && value.clusterDim.z == 1, INVALID_CLUSTER_SIZE);
      return give(&launch.cluster, value.clusterDim.x);
    case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
      return give(&launch.is_pdl, value.programmaticStreamSerializationAllowed);
    default: REQUIRE(!"an attribute that the stand-in has", INVALID_VALUE);
  }
}

// A launch's configuration and a graph node's parameters name their sizes alike.
template <class Sizes> Launch launch_of(CUfunction function, const Sizes& sizes) {
  return {function, size_t(sizes.gridDimX) * sizes.gridDimY * sizes.gridDimZ,
          size_t(sizes.blockDimX) * sizes.blockDimY * sizes.blockDimZ, sizes.sharedMemBytes};
}

static CUresult configure(Launch& launch, CUfunction function, const CUlaunchConfig& config) {
  launch = launch_of(function, config);
  for (unsigned i = 0; i < config.numAttrs; i++) {
    TRY(apply_attribute(launch, config.attrs[i].id, config.attrs[i].value));
  }
  return check_launch(launch);
}

// The time is arbitrary, but differs between tactics, so that the tuner has something to choose by.
static void run(const Launch& launch, const char* how) {
  current->clock_ms += 0.05 + 0.001 * ((launch.function->image.registers + launch.ctas) % 7);
  log_call("%s ctas=%zu threads=%zu shared=%zu cluster=%zu pdl=%d\n", how, launch.ctas, launch.threads,
           launch.shared_bytes, launch.cluster, launch.is_pdl);
}

CUresult cuModuleLoadData(CUmodule* module, const void* bytes) {
  IN_CONTEXT;
  Image image;
  TRY(read_image((const char*)bytes, current->gpu, image));
  log_call("%s architecture=%d registers=%d shared=%d\n", image.is_ptx ? "ptx" : "cubin", image.architecture,
           image.registers, image.static_shared_bytes);
  return create((CUfunction*)module, {image, 48 * KIB - image.static_shared_bytes});
}

CUresult cuModuleUnload(CUmodule module) { return destroy(CUfunction(module)); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  IN_CONTEXT;
  REQUIRE(is_ours(module), INVALID_HANDLE);
  REQUIRE(CUfunction(module)->image.kernel_name == name, NOT_FOUND);
  return give(function, CUfunction(module));
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  IN_CONTEXT;
  REQUIRE(is_ours(function), INVALID_HANDLE);
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, INVALID_VALUE);
  return give(value, function->image.static_shared_bytes);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  IN_CONTEXT;
  REQUIRE(is_ours(function), INVALID_HANDLE);
  if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return CUDA_SUCCESS;
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value >= 0, INVALID_VALUE);
  REQUIRE(function->image.static_shared_bytes + value <= current->gpu.shared_bytes_per_cta, INVALID_VALUE);
  return give(&function->max_dynamic_shared_bytes, value);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* ctas, CUfunction function, int threads, size_t shared) {
  IN_CONTEXT;
  REQUIRE(is_ours(function) && threads > 0, INVALID_VALUE);
  return give(ctas, ctas_per_sm({function, 1, size_t(threads), shared}));
}

CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction function, const CUlaunchConfig* config) {
  IN_CONTEXT;
  Launch launch;
  TRY(configure(launch, function, *config));
  return give(clusters, ctas_per_sm(launch) * (current->gpu.sms / launch.cluster));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
  IN_CONTEXT;
  REQUIRE(is_our_stream(config->hStream), INVALID_HANDLE);
  REQUIRE(parameters && !extra, INVALID_VALUE);
  Launch launch;
  TRY(configure(launch, function, *config));
  run(launch, "launch");
  return CUDA_SUCCESS;
}
