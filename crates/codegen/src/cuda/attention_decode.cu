// Attention for a few queries, as in a step of a decoder: bound by latency, and so without tensor cores.
//
// A cluster of SPLIT CTAs takes one query. A group of LANES threads takes a key, each thread 8 of its channels, and
// the groups take turns, so that all have work however few of the keys the masks leave.
// The host defines THREADS, LANES, SPLIT, QK_DIM, V_DIM, ZERO_IF_MASKED, `score`, and `key_bound` if HAS_KEY_RANGES.

constexpr int WARPS = THREADS / 32, GROUPS = SPLIT * THREADS / LANES, WIDTH = 16 / sizeof(Operand);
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

// The online softmax of some keys. A single key is one too, whose sum is one.
struct alignas(16) Partial {
  float acc[VEC], row_max, row_sum;

  static INLINE Partial empty() { return {{}, -INFINITE, 0}; }

  template <int N> INLINE void absorb(const Partial (&others)[N]) {
    float new_max = row_max;
    #pragma unroll
    for (const Partial& other : others) new_max = fmaxf(new_max, other.row_max);
    const float shift = new_max == -INFINITE ? 0 : new_max, rescale = fast_exp(row_max - shift);
    row_max = new_max, row_sum *= rescale;
    #pragma unroll
    for (float& value : acc) value *= rescale;
    #pragma unroll
    for (const Partial& other : others) {
      // What a cache holds beyond its length must not count, even if it is NaN.
      const float weight = fast_exp(other.row_max - shift);
      if (weight == 0) continue;
      row_sum += weight * other.row_sum;
      #pragma unroll
      for (int i = 0; i < VEC; i++) acc[i] += weight * other.acc[i];
    }
  }

  // Every group of the warp gets the whole warp's.
  INLINE void merge_groups() {
    #pragma unroll
    for (int distance = LANES; distance < 32; distance *= 2) {
      auto across = [&](float value) { return __shfl_xor_sync(~0u, value, distance); };
      Partial other[1] = {{{}, across(row_max), across(row_sum)}};
      #pragma unroll
      for (int i = 0; i < VEC; i++) other[0].acc[i] = across(acc[i]);
      absorb(other);
    }
  }
};

// A cluster stays within one GPC. With only two CTAs an SM, the last clusters of a full grid would wait for a second wave.
KERNEL(THREADS, 3) {
  __shared__ Partial of_warps[SPLIT * WARPS][LANES];
  pdl_trigger();
  const int query = blockIdx.x / SPLIT, rank = blockIdx.x % SPLIT, batch = query / p.rows, row = query % p.rows;
  const int member = threadIdx.x % LANES, warp = rank * WARPS + threadIdx.x / 32, in_warp = threadIdx.x % 32 / LANES;
  if (IS_LIVE && (batch >= live_batches(p) || row >= live_rows(p))) return skip_cta();
  const Head head(p, batch, {});
#if SPLIT > 1
  // All CTAs have started before any writes to another.
  cluster_sync();
#endif

  pdl_wait();
  Channels q;
  q.read<QK_DIM>(head.q + row * p.q_row_stride);
#if HAS_KEY_RANGES
  const int first = key_bound(p, batch, row, 0), end = key_bound(p, batch, row, 1);
#else
  const int first = 0, end = p.kv_len;
#endif
  const VectorLoads epilogue_loads = load_vector(p, batch, row, member * VEC);
  Partial own = Partial::empty();
  for (int start = first + warp * (32 / LANES); start < end; start += DEPTH * GROUPS) {
    Channels k[DEPTH], v[DEPTH];
    score_loads loads[DEPTH];
    auto key = [&](int i) { return imin(start + in_warp + i * GROUPS, end - 1); };
    #pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      k[i].read<QK_DIM>(head.k + key(i) * p.k_row_stride);
      v[i].read<V_DIM>(head.v + key(i) * p.v_row_stride);
      loads[i] = score_load(p, batch, row, key(i));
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
      score(p, batch, row, key(i), &s, loads[i]);
      keys[i].row_max = start + in_warp + i * GROUPS < end ? s : -INFINITE, keys[i].row_sum = 1;
    }
    own.absorb(keys);
  }
  own.merge_groups();

#if SPLIT > 1
  if (in_warp == 0) *in_cta(&of_warps[warp][member], 0) = own;
  cluster_sync_ordered();
#else
  if (in_warp == 0) of_warps[warp][member] = own;
  __syncthreads();
#endif
  if (warp > 0) return;
  constexpr int PER_GROUP = (SPLIT * WARPS * LANES + 31) / 32, AT_ONCE = imin(PER_GROUP, 4);
  own = Partial::empty();
  #pragma unroll 2
  for (int done = 0; done < PER_GROUP; done += AT_ONCE) {
    Partial parts[AT_ONCE];
    #pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const int part = (done + i) * (32 / LANES) + in_warp;
      parts[i] = part < SPLIT * WARPS ? of_warps[part][member] : Partial::empty();
    }
    own.absorb(parts);
  }
  own.merge_groups();
  #pragma unroll
  for (float& value : own.acc) value = ZERO_IF_MASKED && !(own.row_sum > 0) ? 0 : value / own.row_sum;
  if (in_warp == 0) store_vector(p, batch, row, member * VEC, own.acc, epilogue_loads);
}
