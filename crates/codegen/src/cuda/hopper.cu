// Hopper's barriers, clusters, copy engine and warpgroup instructions. Shared memory goes by 32-bit addresses.

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Swizzle patterns repeat every 1024 bytes, and tiles must start where they do.
INLINE u32 tile_memory() {
  extern __shared__ char dynamic_memory[];
  return (shared_address(dynamic_memory) + 1023) & ~1023;
}

// The warp's number, in a way that shows the compiler that it is the same in all lanes.
INLINE int warp_number() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

INLINE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

INLINE u32 in_block(u32 address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Named barrier ID for the first warpgroup, and the next for the second. Ids are constants, or a block
// would take all 16 barriers.
template <int ID, int THREADS> INLINE void sync_threads(int group) {
  if (group == 0) asm volatile("bar.sync %0, %1;" :: "n"(ID), "n"(THREADS) : "memory");
  else asm volatile("bar.sync %0, %1;" :: "n"(ID + 1), "n"(THREADS) : "memory");
}

template <int ID, int THREADS> INLINE void pass_threads(int group) {
  if (group == 0) asm volatile("bar.arrive %0, %1;" :: "n"(ID), "n"(THREADS) : "memory");
  else asm volatile("bar.arrive %0, %1;" :: "n"(ID + 1), "n"(THREADS) : "memory");
}

struct Barrier {
  u32 address;

  INLINE Barrier operator[](int index) const { return {address + 8 * index}; }

  INLINE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address), "r"(arrivals) : "memory");
  }

  INLINE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(address) : "memory"); }

  INLINE void arrive_in(int rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" :: "r"(in_block(address, rank)) : "memory");
  }

  INLINE void expect(int bytes) const {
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

INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory"); }

INLINE void prefetch_bytes(const char* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(from), "r"(bytes) : "memory");
}

#define COPY_TENSOR(rank, mode) \
  "cp.async.bulk.tensor." rank ".shared::cluster.global" mode ".mbarrier::complete_tx::bytes"

INLINE void copy_tile(u32 to, const TensorMap& map, Barrier done, int x, int y, int z) {
  asm volatile(COPY_TENSOR("3d", "") " [%0], [%1, {%3, %4, %5}], [%2];"
               :: "r"(to), "l"(&map), "r"(done.address), "r"(x), "r"(y), "r"(z) : "memory");
}

INLINE void copy_tile(u32 to, const TensorMap& map, Barrier done, int x, int y, int z, int w) {
  asm volatile(COPY_TENSOR("4d", "") " [%0], [%1, {%3, %4, %5, %6}], [%2];"
               :: "r"(to), "l"(&map), "r"(done.address), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}

INLINE void copy_pixels(u32 to, const TensorMap& map, Barrier done, int channel, int x, int y, int image,
                        u16 tap_x, u16 tap_y) {
  asm volatile(COPY_TENSOR("4d", ".im2col") " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
               :: "r"(to), "l"(&map), "r"(done.address), "r"(channel), "r"(x), "r"(y), "r"(image),
                  "h"(tap_x), "h"(tap_y) : "memory");
}

// Whole groups of 32 columns, to the same place in the first BLOCKS blocks of the cluster.
template <int BLOCKS> INLINE void copy_columns(u32 to, const TensorMap& map, Barrier done, int depth, int group) {
  if constexpr (BLOCKS == 1) {
    asm volatile(COPY_TENSOR("5d", "") " [%0], [%1, {%3, 0, 0, 0, %4}], [%2];"
                 :: "r"(to), "l"(&map), "r"(done.address), "r"(depth), "r"(group) : "memory");
  } else {
    asm volatile(COPY_TENSOR("5d", "") ".multicast::cluster [%0], [%1, {%3, 0, 0, 0, %4}], [%2], %5;"
                 :: "r"(to), "l"(&map), "r"(done.address), "r"(depth), "r"(group), "h"((u16)((1 << BLOCKS) - 1))
                 : "memory");
  }
}

INLINE u32 bits_of(float x) { return __float_as_uint(x); }
INLINE u32 bits_of(int x) { return x; }

template <class T> INLINE void send_four(u32 to, const T* values, u32 done) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
               :: "r"(to), "r"(done), "r"(bits_of(values[0])), "r"(bits_of(values[1])), "r"(bits_of(values[2])),
                  "r"(bits_of(values[3])) : "memory");
}

// Describes a tile of swizzled rows of BYTES each. Adding n moves it by 16 n bytes.
template <int BYTES> INLINE u64 tile_descriptor(u32 address) {
  constexpr u64 EIGHT_ROWS = 8 * BYTES / 16, SWIZZLE = BYTES == 128 ? 1 : BYTES == 64 ? 2 : 3;
  return (address & 0x3ffff) / 16 | 1ull << 16 | EIGHT_ROWS << 32 | SWIZZLE << 62;
}

INLINE void begin_multiplies() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_multiplies() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> INLINE void await_multiplies() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of these registers across the calls above.
template <int N> INLINE void pin(float (&values)[N]) {
  #pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value) :: "memory");
}

template <class T, int N> INLINE void pin(T (&values)[N]) {
  #pragma unroll
  for (T& value : values) asm volatile("" : "+r"(value) :: "memory");
}
