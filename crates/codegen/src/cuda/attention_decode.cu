// What both attentions for a few queries share, as in a step of a decoder.
//
// A cluster of SPLIT CTAs takes up to QUERIES queries that read the same K and V. Its warps interleave the keys, so
// that all have work however few of them the masks leave. Each CTA merges its warps' results, and then finishes a
// share of the cluster's.
//
// The host defines THREADS, CTAS_PER_SM, SPLIT, QUERIES, QK_DIM, V_DIM, ZERO_IF_MASKED, `score`, and `key_bound` if
// HAS_KEY_RANGES.

constexpr int WARPS = THREADS / 32, V_VECTORS = V_DIM / VEC, RESULTS = QUERIES * V_VECTORS;
static_assert(RESULTS <= THREADS);

// The online softmax of some keys, for one vector of a query's result. A single key is one too, whose sum is one.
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
      const float weight = fast_exp(other.row_max - shift);
      row_sum += weight * other.row_sum;
      // What a cache holds beyond its length must not count, even if it is NaN.
      if (weight == 0) continue;
      #pragma unroll
      for (int i = 0; i < VEC; i++) acc[i] += weight * other.acc[i];
    }
  }

  // The result `number`, from those of N parts of the keys.
  template <int N, int COUNT> static INLINE Partial merged(const Partial (&parts)[N][COUNT], int number) {
    Partial all = empty();
    #pragma unroll
    for (int i = 0; i < N; i += 2) all.absorb<2>({parts[i][number], i + 1 < N ? parts[i + 1][number] : empty()});
    return all;
  }
};

struct Shared {
#if SPLIT > 1
  Partial of_ctas[SPLIT][(RESULTS + 8 * SPLIT - 1) / (8 * SPLIT) * 8];  // in eights, which are whole lines
#endif
  // Until the warps have their results, a pipeline may start here.
  Partial of_warps[WARPS][RESULTS];
};

struct Keys { int first, end; };

// One that a cluster lacks, or that is not live, is computed as the nearest that is, and not stored.
struct Query {
  int batch, row;
  bool exists;

  // The `number`-th of this cluster.
  INLINE Query(const Params& p, int number) {
    const int cluster = blockIdx.x / SPLIT, in_group = cluster % p.clusters_per_group * QUERIES + number;
    const int last = p.queries_per_group - 1, nearest = imin(in_group, last);
    batch = cluster / p.clusters_per_group * p.kv_group.size + nearest / p.rows, row = nearest % p.rows;
    exists = number < QUERIES && in_group <= last && batch < live_batches(p) && row < live_rows(p);
    batch = imin(batch, live_batches(p) - 1), row = imin(row, live_rows(p) - 1);
  }

  // Those outside have no weight.
  INLINE Keys keys(const Params& p) const {
#if HAS_KEY_RANGES
    return {key_bound(p, batch, row, 0), key_bound(p, batch, row, 1)};
#else
    return {0, p.kv_len};
#endif
  }
};

// Whether the cluster has a live query. If so, it has waited for the kernel before.
INLINE bool start_cluster(const Params& p) {
  pdl_trigger();
  bool has_work = !IS_LIVE;
  for (int number = 0; number < QUERIES && !has_work; number++) has_work = Query(p, number).exists;
  if (!has_work) return skip_cta(), false;
#if SPLIT > 1
  cluster_sync();  // all CTAs have started before any writes to another
#endif
  pdl_wait();
  return true;
}

// Neighbouring warps are in different CTAs, so that a short cache is read by all of their SMs.
INLINE int warp_in_cluster() { return threadIdx.x / 32 * SPLIT + blockIdx.x % SPLIT; }

// The first threads each finish one vector of a result. Its loads, such as a residual, hide behind the mainloop.
struct Finisher {
  Shared& shared = *(Shared*)dynamic_shared();
  Query query;
  int column = threadIdx.x % V_VECTORS * VEC;
  VectorLoads loads;

  INLINE Finisher(const Params& p)
      : query(p, threadIdx.x / V_VECTORS), loads(load_vector(p, query.batch, query.row, column)) {}

  // Takes a warp's part of the result of the cluster's query `number`.
  INLINE void take(int number, int vector, const Partial& part) const {
    if (number < QUERIES && vector < V_VECTORS) shared.of_warps[threadIdx.x / 32][number * V_VECTORS + vector] = part;
  }

  INLINE void finish(const Params& p) const {
    __syncthreads();
    Partial result = query.exists ? Partial::merged(shared.of_warps, threadIdx.x) : Partial::empty();
    const int rank = blockIdx.x % SPLIT, owner = threadIdx.x % SPLIT;
#if SPLIT > 1
    if (query.exists) *in_cta(&shared.of_ctas[rank][threadIdx.x / SPLIT], owner) = result;
    cluster_sync_ordered();
#endif
    if (!query.exists || rank != owner) return;
#if SPLIT > 1
    result = Partial::merged(shared.of_ctas, threadIdx.x / SPLIT);
#endif
    #pragma unroll
    for (float& value : result.acc) value = ZERO_IF_MASKED && !(result.row_sum > 0) ? 0 : value / result.row_sum;
    store_vector(p, query.batch, query.row, column, result.acc, loads);
  }
};
