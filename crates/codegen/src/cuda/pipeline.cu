// A multistage pipeline in shared memory, and one thread's position in it. A producer acquires a stage and has
// TMA fill it; consumers wait for the stage, use it, and release it.
template <int STAGE_BYTES> struct Pipeline {
  u32 smem;
  Mbarrier full, empty;
  int stages, index = 0, phase = 0;

  INLINE u32 stage() const { return smem + index * STAGE_BYTES; }

  INLINE void advance() {
    if (++index == stages) index = 0, phase ^= 1;
  }

  INLINE void advance(int count) {
    phase ^= (index + count) / stages % 2;
    index = (index + count) % stages;
  }

  // Every stage starts out free: a new mbarrier counts as having completed the phase before its first.
  INLINE void producer_wait() const { empty[index].wait(phase ^ 1); }

  // Waits until the stage is free, and returns the mbarrier that counts the `bytes` to come.
  INLINE Mbarrier producer_acquire(int bytes) const {
    producer_wait();
    full[index].arrive_expect_tx(bytes);
    return full[index];
  }

  // A CTA must not exit while the rest of its cluster still arrives on its mbarriers.
  INLINE void producer_tail() {
    for (int i = 0; i < stages; i++, advance()) producer_wait();
  }

  INLINE void consumer_wait() const { full[index].wait(phase); }

  // Each consumer warp calls this. It tells the CTAS whose producers multicast into the stage.
  template <int CTAS = 1> INLINE void consumer_release(int stage_index) const {
    if (threadIdx.x % 32 >= CTAS) return;
    if constexpr (CTAS == 1) empty[stage_index].arrive();
    else empty[stage_index].arrive_in_cta(threadIdx.x % 32);
  }

  INLINE void consumer_release_and_advance() { consumer_release(index), advance(); }
};
