// An all-reduce of each of N values over GROUP threads that lie STRIDE apart. All of them get the results.

template <int GROUP, int STRIDE, class T, int N, class Step> INLINE void all_reduce(T (&values)[N], Step step) {
  constexpr int SPAN = GROUP * STRIDE, APART = imax(STRIDE, 32);
  #pragma unroll
  for (int distance = STRIDE; distance < imin(SPAN, 32); distance *= 2) {
    #pragma unroll
    for (int i = 0; i < N; i++) values[i] = step(values[i], (T)__shfl_xor_sync(~0u, +values[i], distance));
  }
  if constexpr (SPAN > APART) {
    // Each call has a lambda, and so an array, of its own: none is written twice.
    __shared__ T parts[N][THREADS];
    #pragma unroll
    for (int i = 0; i < N; i++) parts[i][threadIdx.x] = values[i];
    __syncthreads();
    const int first = threadIdx.x / SPAN * SPAN + threadIdx.x % APART;
    #pragma unroll
    for (int i = 0; i < N; i++) {
      values[i] = parts[i][first];
      #pragma unroll
      for (int other = APART; other < SPAN; other += APART) values[i] = step(values[i], parts[i][first + other]);
    }
  }
}
