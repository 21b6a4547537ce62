// A bitonic network over entries in registers. Each merge first pairs mirrored places, so all exchanges go one way.

// Orders each pair of a thread's entries whose places differ by MASK.
template <int MASK, int N> INLINE void order_pairs(Entry (&entries)[N]) {
  #pragma unroll
  for (int i = 0; i < N; i++) {
    if (i < (i ^ MASK)) {
      const Entry x = entries[i], y = entries[i ^ MASK];
      entries[i] = y < x ? y : x, entries[i ^ MASK] = y < x ? x : y;
    }
  }
}

// Sorts each bitonic run of SIZE entries of a thread.
template <int SIZE, int N> INLINE void merge_own(Entry (&entries)[N]) {
  if constexpr (SIZE > 1) order_pairs<SIZE / 2>(entries), merge_own<SIZE / 2>(entries);
}

// Sorts each run of SIZE entries of a thread.
template <int SIZE, int N> INLINE void sort_own(Entry (&entries)[N]) {
  if constexpr (SIZE > 1) sort_own<SIZE / 2>(entries), order_pairs<SIZE - 1>(entries), merge_own<SIZE / 2>(entries);
}

// Orders pairs of entries between threads that lie `distance` apart, or mirrored in runs of twice that.
template <int GROUP, bool IS_MIRRORED, int N> INLINE void exchange(Entry (&entries)[N], int distance, Entry* scratch) {
  const int lanes = IS_MIRRORED ? 2 * distance - 1 : distance;
  Entry others[N];
  if (GROUP > 32 && distance >= 32) {
    sync_first<imax(GROUP, 32)>();
    #pragma unroll
    for (int i = 0; i < N; i++) scratch[i * GROUP + threadIdx.x] = entries[IS_MIRRORED ? N - 1 - i : i];
    sync_first<imax(GROUP, 32)>();
    #pragma unroll
    for (int i = 0; i < N; i++) others[i] = scratch[i * GROUP + (threadIdx.x ^ lanes)];
  } else {
    #pragma unroll
    for (int i = 0; i < N; i++) others[i] = shuffled(entries[IS_MIRRORED ? N - 1 - i : i], lanes);
  }
  const bool keeps_least = (threadIdx.x & distance) == 0;
  #pragma unroll
  for (int i = 0; i < N; i++) entries[i] = (others[i] < entries[i]) == keeps_least ? others[i] : entries[i];
}

// Sorts the entries of GROUP threads, so that each has N neighbours. A group of several warps must be the first
// threads of its CTA, and needs `scratch` for all its entries. The loops stay rolled: code that runs only once
// would wait for its own instructions.
template <int GROUP, int N> INLINE void sort_group(Entry (&entries)[N], Entry* scratch) {
  sort_own<N>(entries);
  #pragma unroll 1
  for (int half = 1; half < GROUP; half *= 2) {
    exchange<GROUP, true>(entries, half, scratch);
    #pragma unroll 1
    for (int distance = half / 2; distance > 0; distance /= 2) exchange<GROUP, false>(entries, distance, scratch);
    merge_own<N>(entries);
  }
}
