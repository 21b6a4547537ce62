// Attention for one query on CUDA cores. A group of LANES threads takes a key, each thread 8 of its channels.
//
// The host defines LANES.

constexpr int GROUPS_PER_WARP = 32 / LANES, GROUPS = SPLIT * WARPS * GROUPS_PER_WARP, WIDTH = 16 / sizeof(Operand);
// The keys that a group has in flight.
constexpr int DEPTH = WIDTH / 2;

// A thread's channels of one row. Beyond the row's end they are its last ones.
struct Channels {
  Pack<Operand, WIDTH> packs[VEC / WIDTH];

  template <int DIM> INLINE void read(const Operand* row) {
    #pragma unroll
    for (int i = 0; i < VEC / WIDTH; i++) packs[i] = load<WIDTH>(row + imin(threadIdx.x % LANES * VEC, DIM - VEC) + i * WIDTH);
  }

  INLINE float operator[](int i) const { return get(packs[i / WIDTH], i % WIDTH); }
};

// Every group of the warp gets the whole warp's.
INLINE void merge_groups(Partial& own) {
  #pragma unroll
  for (int distance = LANES; distance < 32; distance *= 2) {
    auto across = [&](float value) { return __shfl_xor_sync(~0u, value, distance); };
    Partial other[1] = {{{}, across(own.row_max), across(own.row_sum)}};
    #pragma unroll
    for (int i = 0; i < VEC; i++) other[0].acc[i] = across(own.acc[i]);
    own.absorb(other);
  }
}

KERNEL(THREADS, CTAS_PER_SM) {
  const int member = threadIdx.x % LANES, group = threadIdx.x % 32 / LANES;
  const Query query(p, 0);
  const Head head(p, query.batch, {});
  if (!start_cluster(p)) return;

  Channels q;
  q.read<QK_DIM>(head.q + query.row * p.q_row_stride);
  const Keys range = query.keys(p);
  const Finisher finisher(p);
  Partial own = Partial::empty();
  for (int start = range.first + warp_in_cluster() * GROUPS_PER_WARP; start < range.end; start += DEPTH * GROUPS) {
    Channels k[DEPTH], v[DEPTH];
    score_loads loads[DEPTH];
    auto key = [&](int i) { return imin(start + group + i * GROUPS, range.end - 1); };
    #pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      k[i].read<QK_DIM>(head.k + key(i) * p.k_row_stride);
      v[i].read<V_DIM>(head.v + key(i) * p.v_row_stride);
      loads[i] = score_load(p, query.batch, query.row, key(i));
    }
    Partial keys[DEPTH];
    #pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      float s = 0;
      #pragma unroll
      for (int d = 0; d < VEC; d++) s += q[d] * k[i][d], keys[i].acc[d] = v[i][d];
      s = member * VEC < QK_DIM ? s : 0;
      #pragma unroll
      for (int distance = 1; distance < LANES; distance *= 2) s += __shfl_xor_sync(~0u, s, distance);
      score(p, query.batch, query.row, key(i), &s, loads[i]);
      keys[i].row_max = start + group + i * GROUPS < range.end ? s : -INFINITE, keys[i].row_sum = 1;
    }
    own.absorb(keys);
  }
  merge_groups(own);
  if (group == 0) finisher.take(0, member, own);
  finisher.finish(p);
}
