// Hopper's mbarriers, clusters, TMA and wgmma. Shared memory goes by 32-bit addresses.

// Swizzle patterns repeat every 1024 bytes, and tiles must start where they do.
INLINE u32 aligned_dynamic_smem() {
  extern __shared__ char dynamic_smem[];
  return (shared_address(dynamic_smem) + 1023) & ~1023;
}

// The shuffles show the compiler that the value is warp-uniform, so that wgmmas under it stay pipelined.
template <class T> INLINE T warp_uniform(T value) {
  int words[sizeof(T) / 4];
  memcpy(words, &value, sizeof value);
  #pragma unroll
  for (int& word : words) word = __shfl_sync(~0u, word, 0);
  memcpy(&value, words, sizeof value);
  return value;
}

INLINE int warp_index() { return warp_uniform(threadIdx.x / 32); }

INLINE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

template <int REGISTERS> INLINE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(REGISTERS));
}

template <int REGISTERS> INLINE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(REGISTERS));
}

// The same address in the distributed shared memory of the cluster's CTA `rank`.
INLINE u32 in_cta(u32 address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

template <class T> INLINE T* in_cta(T* pointer, int rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(pointer) : "r"(rank));
  return pointer;
}

INLINE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Its two halves.
INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// As `cluster_sync`, and what each CTA stored before is visible to all.
INLINE void cluster_sync_ordered() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Named barrier ID + `warpgroup`, of COUNT. Ids are constants, or a CTA would take all 16 barriers.
template <int ID, int THREADS, int COUNT = 2> INLINE void named_barrier_sync(int warpgroup) {
  if (COUNT == 1 || warpgroup == 0) asm volatile("bar.sync %0, %1;" :: "n"(ID), "n"(THREADS) : "memory");
  else if constexpr (COUNT > 1) named_barrier_sync<ID + 1, THREADS, COUNT - 1>(warpgroup - 1);
}

template <int ID, int THREADS, int COUNT = 2> INLINE void named_barrier_arrive(int warpgroup) {
  if (COUNT == 1 || warpgroup == 0) asm volatile("bar.arrive %0, %1;" :: "n"(ID), "n"(THREADS) : "memory");
  else if constexpr (COUNT > 1) named_barrier_arrive<ID + 1, THREADS, COUNT - 1>(warpgroup - 1);
}

// An mbarrier, or the first of an array of them.
struct Mbarrier {
  u32 address;

  INLINE Mbarrier operator[](int index) const { return {address + 8 * index}; }

  INLINE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address), "r"(arrivals) : "memory");
  }

  INLINE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(address) : "memory"); }

  INLINE void arrive_in_cta(int rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" :: "r"(in_cta(address, rank)) : "memory");
  }

  INLINE void arrive_expect_tx(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(address), "r"(bytes) : "memory");
  }

  // Tests bound the wait, so that a fault in a protocol is an error and not a hang.
  INLINE void wait(int phase) const {
#if BOUNDED_WAITS
    asm volatile("{ .reg .pred p; .reg .u64 now, end; mov.u64 end, %%globaltimer; add.u64 end, end, 10000000000;\n"
                 "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;\n"
                 "mov.u64 now, %%globaltimer; setp.lt.u64 p, now, end; @p bra AGAIN; trap; DONE: }"
                 :: "r"(address), "r"(phase) : "memory");
#else
    asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
                 :: "r"(address), "r"(phase) : "memory");
#endif
  }
};

// Makes initialized mbarriers visible to TMA and to the rest of the cluster.
INLINE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

// Makes what this thread has written to shared memory visible to wgmma.
INLINE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory");
}

INLINE void prefetch_to_l2(const char* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(from), "r"(bytes) : "memory");
}

#define TMA_LOAD(rank, mode) \
  "cp.async.bulk.tensor." rank ".shared::cluster.global" mode ".mbarrier::complete_tx::bytes"

INLINE void tma_load(u32 to, const TensorMap& map, Mbarrier done, int x, int y, int z) {
  asm volatile(TMA_LOAD("3d", "") " [%0], [%1, {%3, %4, %5}], [%2];"
               :: "r"(to), "l"(&map), "r"(done.address), "r"(x), "r"(y), "r"(z) : "memory");
}

// What is read only once can be marked to leave L2 first.
template <bool EVICTS_FIRST> INLINE void tma_load(u32 to, const TensorMap& map, Mbarrier done, int x, int y, int z, int w) {
  u64 policy;
  if constexpr (EVICTS_FIRST) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile(TMA_LOAD("4d", ".L2::cache_hint") " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;"
                 :: "r"(to), "l"(&map), "r"(done.address), "r"(x), "r"(y), "r"(z), "r"(w), "l"(policy) : "memory");
  } else {
    asm volatile(TMA_LOAD("4d", "") " [%0], [%1, {%3, %4, %5, %6}], [%2];"
                 :: "r"(to), "l"(&map), "r"(done.address), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
  }
}

// With CTAS over one, the box is multicast to the same place in the cluster's first CTAS.
template <int CTAS = 1>
INLINE void tma_load(u32 to, const TensorMap& map, Mbarrier done, int x, int y, int z, int w, int v) {
  if constexpr (CTAS == 1) {
    asm volatile(TMA_LOAD("5d", "") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];"
                 :: "r"(to), "l"(&map), "r"(done.address), "r"(x), "r"(y), "r"(z), "r"(w), "r"(v) : "memory");
  } else {
    asm volatile(TMA_LOAD("5d", "") ".multicast::cluster [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;"
                 :: "r"(to), "l"(&map), "r"(done.address), "r"(x), "r"(y), "r"(z), "r"(w), "r"(v),
                    "h"((u16)((1 << CTAS) - 1)) : "memory");
  }
}

// Loads the pixels at `tap` of the filter, for a run of output pixels whose first has the filter's corner at `corner`.
template <bool HAS_DEPTH, class Point>
INLINE void tma_load_im2col(u32 to, const TensorMap& map, Mbarrier done, int channel, Point corner, int image, Point tap) {
  if constexpr (HAS_DEPTH) {
    asm volatile(TMA_LOAD("5d", ".im2col") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};"
                 :: "r"(to), "l"(&map), "r"(done.address), "r"(channel), "r"(corner.x), "r"(corner.y), "r"(corner.z),
                    "r"(image), "h"((u16)tap.x), "h"((u16)tap.y), "h"((u16)tap.z) : "memory");
  } else {
    asm volatile(TMA_LOAD("4d", ".im2col") " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
                 :: "r"(to), "l"(&map), "r"(done.address), "r"(channel), "r"(corner.x), "r"(corner.y), "r"(image),
                    "h"((u16)tap.x), "h"((u16)tap.y) : "memory");
  }
}

INLINE void store_shared(u32 to, const float* four) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
               :: "r"(to), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]) : "memory");
}

INLINE Pack<float, 4> load_from_cluster(u32 from) {
  Pack<float, 4> four;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(four.words[0]), "=f"(four.words[1]), "=f"(four.words[2]), "=f"(four.words[3]) : "r"(from) : "memory");
  return four;
}

INLINE u32 bits_of(float x) { return __float_as_uint(x); }
template <class Integer> INLINE u32 bits_of(Integer x) { return x; }

template <class T> INLINE T opaque_select(int condition, T chosen, T otherwise) {
  u32 bits;
  asm("{ .reg .pred p; setp.ne.b32 p, %1, 0; selp.b32 %0, %2, %3, p; }"
      : "=r"(bits) : "r"(condition), "r"(bits_of(chosen)), "r"(bits_of(otherwise)));
  memcpy(&chosen, &bits, 4);
  return chosen;
}

// Stores four words in another CTA's shared memory, and counts their bytes on its mbarrier `done`.
template <class T> INLINE void store_async(u32 to, const T* values, u32 done) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
               :: "r"(to), "r"(done), "r"(bits_of(values[0])), "r"(bits_of(values[1])), "r"(bits_of(values[2])),
                  "r"(bits_of(values[3])) : "memory");
}

// wgmma's matrix descriptor for swizzled rows of ROW_BYTES each. Adding n moves it by 16 n bytes. Groups of eight
// rows are STRIDE_BYTES apart; where an N-major operand is wider than a row, its slices are LEADING_BYTES apart.
template <int ROW_BYTES, int STRIDE_BYTES = 8 * ROW_BYTES, int LEADING_BYTES = 16>
INLINE u64 smem_descriptor(u32 address) {
  constexpr u64 SWIZZLE = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
  return (address & 0x3ffff) / 16 | (u64)(LEADING_BYTES / 16) << 16 | (u64)(STRIDE_BYTES / 16) << 32 | SWIZZLE << 62;
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of these registers across the three calls above.
template <int N> INLINE void fence_registers(float (&values)[N]) {
  #pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value) :: "memory");
}

template <class T, int N> INLINE void fence_registers(T (&values)[N]) {
  #pragma unroll
  for (T& value : values) asm volatile("" : "+r"(value) :: "memory");
}
