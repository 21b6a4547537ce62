// Every kernel has one entry point, with one parameter.

// TMA's descriptor, a CUtensorMap.
struct alignas(64) TensorMap { u64 opaque[16]; };

// Every other kernel goes through its tiles backwards. It then starts with what the one before it
// wrote last, which is still in L2.
INLINE u32 serpentine(u32 index, u32 count, bool backwards) { return backwards ? count - 1 - index : index; }

// A live extent is final before its reader starts, so it may be read ahead of the PDL wait. The load is pure, and
// the compiler keeps or repeats it as its registers allow.
INLINE int live_extent(const i64* extent, int max) { return clamped<i64>(__ldg(extent), max + 1ll); }

// For a CTA that has no live work, before it returns. One CTA that waits keeps the kernels in order.
INLINE void skip_cta() {
  if (blockIdx.x == 0) pdl_wait();
}

#ifdef __CUDA_ARCH__
#define KERNEL(threads, ctas_per_sm) \
  extern "C" __global__ void __launch_bounds__(threads, ctas_per_sm) kernel(const __grid_constant__ Params p)
#endif
