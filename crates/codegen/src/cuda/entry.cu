// Every kernel has one entry point, with one parameter.

// TMA's descriptor, a CUtensorMap.
struct alignas(64) TensorMap { u64 opaque[16]; };

// Every other kernel goes through its tiles backwards. It then starts with what the one before it
// wrote last, which is still in L2.
INLINE u32 serpentine(u32 index, u32 count, bool backwards) { return backwards ? count - 1 - index : index; }

#ifdef __CUDA_ARCH__
#define KERNEL(threads, ctas_per_sm) \
  extern "C" __global__ void __launch_bounds__(threads, ctas_per_sm) kernel(const __grid_constant__ Params p)
#endif
