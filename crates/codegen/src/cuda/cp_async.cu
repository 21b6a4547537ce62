// Asynchronous copies from global to shared memory. Turing has none, and copies at once.

// Copies `bytes`, and fills the rest of 16 with zeros.
INLINE void cp_async(u32 to, const char* from, int bytes) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(bytes) : "memory");
#else
  Pack<u32, 4> chunk = {};
  if (bytes == 16) chunk = load<4>((const u32*)from);
  #pragma unroll
  for (int i = 0; i < 16; i++) {
    if (i < bytes && bytes < 16) chunk.words[i / 4] |= (u8)from[i] << i % 4 * 8;
  }
  *(Pack<u32, 4>*)__cvta_shared_to_generic(to) = chunk;
#endif
}

// Copies BYTES of weights, or writes zeros if they do not exist. L2 fetches the rest of their line too.
// The copy has no eviction hint: with one, ptxas 13.0 may emit an LDGSTS that Hopper refuses as illegal.
template <int BYTES> INLINE void stream(void* to, const void* from, bool exists) {
#if __CUDA_ARCH__ >= 800
  const u32 address = shared_address(to), bytes = exists ? BYTES : 0;
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" :: "r"(address), "l"(from), "r"(bytes) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %3, %2;"
                 :: "r"(address), "l"(from), "r"(bytes), "n"(BYTES) : "memory");
  }
#else
  *(Pack<u32, BYTES / 4>*)to = exists ? load<BYTES / 4>((const u32*)from) : Pack<u32, BYTES / 4>{};
#endif
}

INLINE void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of the thread's committed copies but the PENDING latest.
template <int PENDING> INLINE void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
#endif
}

// The same for those of the whole CTA.
template <int PENDING> INLINE void cp_async_wait_and_sync() { cp_async_wait<PENDING>(), __syncthreads(); }
