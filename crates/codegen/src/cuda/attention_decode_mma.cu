// Attention for up to 8 queries on mma.sync, at memory speed. Grouped-query heads read their K and V once.
//
// A warp takes KV tiles of 16 keys, and each quad of its lanes has one query. Every warp has a cp.async pipeline of its own.
// Any order of the channels serves an MMA if both operands have it, so a lane takes whole vectors as its fragments.
//
// The host defines TILE_KV and STAGES.

static_assert(TILE_KV == 16);
constexpr int QK_STEPS = (QK_DIM + 31) / 32, V_SLICES = (V_DIM + 63) / 64;

typedef Pack<Operand, VEC> Channels;

INLINE int quad() { return threadIdx.x % 32 / 4; }
INLINE int in_quad() { return threadIdx.x % 4; }

INLINE Keys union_over_quads(Keys keys) {
  #pragma unroll
  for (int distance = 4; distance < 32; distance *= 2) {
    keys.first = imin(keys.first, __shfl_xor_sync(~0u, keys.first, distance));
    keys.end = imax(keys.end, __shfl_xor_sync(~0u, keys.end, distance));
  }
  return keys;
}

// Its keys beyond the end are read as the last one.
struct KvTile {
  int start, end;

  INLINE bool has_keys() const { return start < end; }
  INLINE KvTile later(int tiles) const { return {start + tiles * TILE_KV * WARPS * SPLIT, end}; }
  INLINE int key(int place) const { return imin(start + place, end - 1); }
};

// A lane has the scores of four of a tile's keys.
INLINE int scored_place(int i) { return i / 2 * 8 + in_quad() * 2 + i % 2; }

// A tile's rows of K or V, filled up with zeros to slices of 64 channels.
template <int DIM> struct SharedTile {
  static constexpr int SLICES = (DIM + 63) / 64;
  Channels vectors[SLICES][TILE_KV][8];

  // Neither way of reading has a bank conflict: two neighbouring rows of K, or four of V that are two apart.
  static INLINE int swizzled(int place, int vector) { return vector % 8 ^ (place & 6) ^ place % 2 * 4; }

  INLINE Channels at(int place, int vector) const { return vectors[vector / 8][place][swizzled(place, vector)]; }

  // Eight lanes copy a whole line. Shorter requests, straight into fragments, reach two thirds of the bandwidth.
  INLINE void fetch(const Operand* rows, i64 stride, KvTile tile) {
    #pragma unroll
    for (int first = 0; first < TILE_KV; first += 4) {
      const int place = first + threadIdx.x % 32 / 8;
      const Operand* row = rows + tile.key(place) * stride;
      #pragma unroll
      for (int slice = 0; slice < SLICES; slice++) {
        const int vector = 8 * slice + threadIdx.x % 8;
        const bool exists = DIM % 64 == 0 || vector < DIM / VEC;
        stream<16>(&vectors[slice][place][swizzled(place, vector)], row + (exists ? vector * VEC : 0), exists);
      }
    }
  }
};

struct Stage {
  SharedTile<QK_DIM> k;
  SharedTile<V_DIM> v;

  INLINE void fetch(const Params& p, const Head& head, KvTile tile) {
    if (tile.has_keys()) k.fetch(head.k, p.k_row_stride, tile), v.fetch(head.v, p.v_row_stride, tile);
    cp_async_commit();
  }
};

// S = Q K^T. A quad reads two keys, which are its column of B in two MMAs.
struct Scorer {
  const Params& p;
  Query query;
  Channels q[QK_STEPS];
  score_loads loads[4];

  INLINE void load_query(const Head& head) {
    #pragma unroll
    for (int step = 0; step < QK_STEPS; step++) {
      const int first = 32 * step + in_quad() * VEC;
      q[step] = first < QK_DIM ? load<VEC>(head.q + query.row * p.q_row_stride + first) : Channels{};
    }
  }

  INLINE void preload(KvTile tile) {
    if (!tile.has_keys()) return;
    #pragma unroll
    for (int i = 0; i < 4; i++) loads[i] = score_load(p, query.batch, query.row, tile.key(scored_place(i)));
  }

  // A has twice the rows that the queries need. Its upper ones hold half of a lane's channels, its lower ones the rest.
  INLINE void apply(const Stage& stage, KvTile tile, float (&s)[4]) const {
    #pragma unroll
    for (int half = 0; half < 2; half++) {
      float upper[4] = {}, lower[4] = {};
      #pragma unroll
      for (int step = 0; step < QK_STEPS; step++) {
        const Channels k = stage.k.at(8 * half + quad(), 4 * step + in_quad());
        const u32 *words = q[step].words, a[4] = {words[0], words[2], words[1], words[3]};
        mma_sync(Operand{}, upper, a, k.words), mma_sync(Operand{}, lower, a, k.words + 2);
      }
      s[2 * half] = upper[0] + lower[2], s[2 * half + 1] = upper[1] + lower[3];
    }
    #pragma unroll
    for (int i = 0; i < 4; i++) {
      score(p, query.batch, query.row, tile.key(scored_place(i)), s + i, loads[i]);
      s[i] = tile.start + scored_place(i) < tile.end ? s[i] : -INFINITE;
    }
  }
};

// The online softmax, and O^T = V^T P^T. A lane reads one vector of each slice, of the keys that it has scored, and
// accumulates that vector for two queries.
struct Output {
  float fragments[V_SLICES][VEC / 2][4] = {}, row_max = -INFINITE, row_sum = 0;

  static INLINE int query(int i) { return 2 * in_quad() + i; }
  static INLINE float of_query(int i, float of_quad) { return __shfl_sync(~0u, of_quad, 4 * query(i)); }

  // Turns scores into weights, and returns the factor for what has been accumulated.
  INLINE float exponentiate(float (&s)[4]) {
    float new_max = fmaxf(fmaxf(fmaxf(s[0], s[1]), fmaxf(s[2], s[3])), row_max);
    #pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) new_max = fmaxf(new_max, __shfl_xor_sync(~0u, new_max, distance));
    const float shift = new_max == -INFINITE ? 0 : new_max, rescale = fast_exp(row_max - shift);
    row_max = new_max, row_sum *= rescale;
    #pragma unroll
    for (float& value : s) value = fast_exp(value - shift), row_sum += value;
    return rescale;
  }

  INLINE void absorb(const Stage& stage, float (&s)[4]) {
    const float rescale = exponentiate(s), rescales[2] = {of_query(0, rescale), of_query(1, rescale)};
    const u32 b[2] = {narrow(Operand{}, s[0], s[1]), narrow(Operand{}, s[2], s[3])};
    // What a cache holds beyond its length must not count, even if it is NaN. So a key that no query weighs is zeroed.
    u32 kept[2] = {};
    #pragma unroll
    for (int i = 0; i < 4; i++) {
      const bool is_weighted = __ballot_sync(~0u, s[i] != 0) >> in_quad() & 0x11111111;
      kept[i / 2] |= is_weighted ? 0xffffu << i % 2 * 16 : 0;
    }
    #pragma unroll
    for (int slice = 0; slice < V_SLICES; slice++) {
      Channels v[4];
      #pragma unroll
      for (int i = 0; i < 4; i++) v[i] = stage.v.at(scored_place(i), 8 * slice + quad());
      #pragma unroll
      for (int word = 0; word < VEC / 2; word++) {
        u32 a[4];
        #pragma unroll
        for (int i = 0; i < 4; i++) {
          // The same channel of two keys.
          a[i] = __byte_perm(v[i & 2].words[word], v[i | 1].words[word], i % 2 ? 0x7632 : 0x5410) & kept[i / 2];
          fragments[slice][word][i] *= rescales[i % 2];
        }
        mma_sync(Operand{}, fragments[slice][word], a, b);
      }
    }
  }

  INLINE void hand_to(const Finisher& finisher) {
    #pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) row_sum += __shfl_xor_sync(~0u, row_sum, distance);
    #pragma unroll
    for (int i = 0; i < 2; i++) {
      Partial part = {{}, of_query(i, row_max), of_query(i, row_sum)};
      #pragma unroll
      for (int slice = 0; slice < V_SLICES; slice++) {
        #pragma unroll
        for (int d = 0; d < VEC; d++) part.acc[d] = fragments[slice][d / 2][d % 2 * 2 + i];
        finisher.take(query(i), 8 * slice + quad(), part);
      }
    }
  }
};

KERNEL(THREADS, CTAS_PER_SM) {
  Scorer scorer = {p, Query(p, imin(quad(), QUERIES - 1))};
  const Head head(p, scorer.query.batch, {});
  if (!start_cluster(p)) return;

  Stage* stages = (Stage*)((Shared*)dynamic_shared())->of_warps + threadIdx.x / 32 * STAGES;
  const Keys keys = union_over_quads(scorer.query.keys(p));
  KvTile tile = {keys.first + TILE_KV * warp_in_cluster(), keys.end};
  #pragma unroll 1
  for (int i = 0; i < STAGES; i++) stages[i].fetch(p, head, tile.later(i));
  scorer.preload(tile), scorer.load_query(head);
  const Finisher finisher(p);

  Output output;
  for (int i = 0; tile.has_keys(); i = i + 1 < STAGES ? i + 1 : 0, tile = tile.later(1)) {
    float s[4];
    cp_async_wait<STAGES - 1>(), __syncwarp();
    scorer.apply(stages[i], tile, s);
    scorer.preload(tile.later(1));
    output.absorb(stages[i], s);
    __syncwarp();
    stages[i].fetch(p, head, tile.later(STAGES));
  }
  __syncthreads();  // the results take the place of the stages
  output.hand_to(finisher);
  finisher.finish(p);
}
