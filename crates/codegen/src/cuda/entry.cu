// Every kernel has one entry point, with one parameter.

struct alignas(64) TensorMap { u64 opaque[16]; };

#ifdef __CUDA_ARCH__
#define KERNEL(threads, resident) \
  extern "C" __global__ void __launch_bounds__(threads, resident) kernel(const __grid_constant__ Params p)
#endif
