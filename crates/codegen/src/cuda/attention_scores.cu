// Which KV tiles a tile of queries visits, and how their dot products become scores.
//
// Scores are in the accumulator fragments that mma.sync and wgmma share: of every 8 keys a thread holds one pair,
// in a row and in the row 8 below.
//
// The host defines TILE_Q, TILE_KV, and for SCORE_ACCESS keys at a time:
//   score, score_load                    the model's whole function of a dot product
//   unmasked_score, unmasked_score_load  the same without its masks, if HAS_KEY_RANGES
//   key_bound                            the four bounds of a query's keys, if HAS_KEY_RANGES
//   ONLY_SCALES   whether, but for the masks, the function is just a multiplication by the positive p.scale
//   PRELOADS      whether `score`'s loads are made before Q K^T, which takes registers and hides their latency

typedef float Scores[TILE_KV / 2];

// In KV tiles. Those outside `first..end` are masked for every query, and are skipped. Those in the interior are
// whole and masked for none; the others are on an edge.
struct alignas(16) KvRange {
  int first, end, first_interior, end_interior;

  INLINE bool is_edge(int tile) const { return tile < first_interior || tile >= end_interior; }
};

INLINE int warp_min(int x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(~0u, x);
#else
  for (int distance = 1; distance < 32; distance *= 2) x = imin(x, __shfl_xor_sync(~0u, x, distance));
  return x;
#endif
}

// A whole warp calls this.
INLINE KvRange kv_range(const Params& p, int batch, Sequence sequence, int first_row) {
  const int length = sequence.keys(p);
  KvRange keys = {0, length, 0, length};
#if HAS_KEY_RANGES
  keys = {p.kv_len, 0, 0, p.kv_len};
  #pragma unroll
  for (int i = 0; i < TILE_Q; i += 32) {
    const int row = sequence.first + imin(first_row + imin(i + threadIdx.x % 32, TILE_Q - 1), sequence.queries(p) - 1);
    keys = {imin(keys.first, key_bound(p, batch, row, 0)), imax(keys.end, key_bound(p, batch, row, 1)),
            imax(keys.first_interior, key_bound(p, batch, row, 2)), imin(keys.end_interior, key_bound(p, batch, row, 3))};
  }
  keys = {warp_min(keys.first), -warp_min(-keys.end), -warp_min(-keys.first_interior), warp_min(keys.end_interior)};
  if (IS_PACKED) {
    auto own = [&](int position) { return clamped(position - sequence.first, length + 1); };
    keys = {own(keys.first), own(keys.end), own(keys.first_interior), own(keys.end_interior)};
    if (keys.first >= keys.end) keys.first = 0, keys.end = length;  // a mainloop needs a tile
  }
#endif
  auto down = [](u32 key) -> int { return key / TILE_KV; };
  auto up = [](u32 key) -> int { return (key + TILE_KV - 1) / TILE_KV; };
  return {down(keys.first), up(keys.end), up(keys.first_interior), down(keys.end_interior)};
}

struct TileLoads { score_loads accesses[TILE_KV / 2 / SCORE_ACCESS]; };

// One thread's two queries.
struct Scorer {
  const Params& p;
  int batch, row;
  Sequence sequence;

  // Of the i-th value in a fragment.
  INLINE int key_of(int tile, int i) const { return tile * TILE_KV + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }
  INLINE int row_of(int i) const { return sequence.first + imin(row + i / 2 % 2 * 8, sequence.queries(p) - 1); }

  template <bool IS_EDGE> INLINE u32 access_of(int tile, int i) const {
    const int position = sequence.first + key_of(tile, i);
    return (u32)(IS_EDGE ? imin(position, p.kv_len - SCORE_ACCESS) : position) / SCORE_ACCESS;
  }

  template <bool IS_EDGE> INLINE TileLoads load(int tile) const {
    TileLoads loads;
    #pragma unroll
    for (int i = 0; i < TILE_KV / 2; i += SCORE_ACCESS) {
      loads.accesses[i / SCORE_ACCESS] = score_load(p, batch, row_of(i), access_of<IS_EDGE>(tile, i));
    }
    return loads;
  }

  INLINE TileLoads preload(int tile, bool is_edge) const {
    if constexpr (PRELOADS) return is_edge ? load<true>(tile) : load<false>(tile);
    else return {};
  }

  template <bool IS_EDGE> INLINE void apply_score(Scores& s, int tile, const TileLoads& preloaded) const {
    #pragma unroll
    for (int i = 0; i < TILE_KV / 2; i += SCORE_ACCESS) {
      const u32 access = access_of<IS_EDGE>(tile, i);
      score(p, batch, row_of(i), access, s + i,
            PRELOADS ? preloaded.accesses[i / SCORE_ACCESS] : score_load(p, batch, row_of(i), access));
    }
    if (!IS_EDGE || (tile + 1) * TILE_KV <= sequence.keys(p)) return;
    #pragma unroll
    for (int i = 0; i < TILE_KV / 2; i++) s[i] = key_of(tile, i) < sequence.keys(p) ? s[i] : -INFINITE;
  }

  // Turns dot products into scores, but for a positive factor that it returns: the softmax applies that for free.
  INLINE float apply(Scores& s, int tile, bool is_edge, const TileLoads& preloaded = {}) const {
    if (is_edge) return apply_score<true>(s, tile, preloaded), 1;
    if constexpr (ONLY_SCALES) return p.scale;
#if HAS_KEY_RANGES
    #pragma unroll
    for (int i = 0; i < TILE_KV / 2; i += SCORE_ACCESS) {
      const u32 access = access_of<false>(tile, i);
      unmasked_score(p, batch, row_of(i), access, s + i, unmasked_score_load(p, batch, row_of(i), access));
    }
#else
    apply_score<false>(s, tile, preloaded);
#endif
    return 1;
  }
};
