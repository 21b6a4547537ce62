// What scans, sorts and scatters share.

#ifdef __CUDA_ARCH__
// A barrier for the first COUNT threads of a CTA.
template <int COUNT> INLINE void sync_first() { asm volatile("bar.sync 1, %0;" :: "n"(COUNT) : "memory"); }
#endif

// Stores the first `count` of `values`, WIDTH at a time. `count` and the address are multiples of that.
template <int WIDTH, class T, class R, int N> INLINE void store_first(T* to, const R (&values)[N], int count) {
  constexpr int STEP = imin(WIDTH, 16 / sizeof(T));
  #pragma unroll
  for (int first = 0; first < N; first += STEP) {
    R vector[STEP];
    #pragma unroll
    for (int i = 0; i < STEP; i++) vector[i] = values[first + i];
    store(to + first, vector, first < count);
  }
}

// N neighbours on their way from memory, of which the first `count` exist. Nothing waits for them until they are read.
template <int N, int WIDTH, class T> struct Neighbours {
  static constexpr int STEP = imin(WIDTH, 16 / sizeof(T));
  Pack<T, STEP> packs[N / STEP];
  int count;

  INLINE void fetch(const T* from, i64 available) {
    count = available < 0 ? 0 : available < N ? available : N;
    #pragma unroll
    for (int i = 0; i < N / STEP; i++) {
      packs[i] = {};
      if (i * STEP < count) packs[i] = load<STEP>(from + i * STEP);
    }
  }

  INLINE auto operator[](int i) const { return get(packs[i / STEP], i % STEP); }
  INLINE bool has(int i) const { return i / STEP * STEP < count; }
};

// An inclusive scan over each run of LANES lanes of a warp.
template <int LANES, class T, class Step> INLINE T warp_scan(T value, Step step) {
  #pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) {
    const T earlier = (T)__shfl_up_sync(~0u, +value, distance);
    if ((int)threadIdx.x % LANES >= distance) value = step(earlier, value);
  }
  return value;
}
