// Which tiles of queries a CTA of attention_wgmma.cu computes.

// The CTAs take the tiles in waves, and each wave goes the other way than the last.
INLINE u32 index_in_wave(int wave) {
  constexpr u32 CLUSTER = SPLIT_KV;
  return wave * (gridDim.x / CLUSTER) + serpentine(blockIdx.x / CLUSTER, gridDim.x / CLUSTER, wave % 2);
}

INLINE u32 tiles_per_head(u32 queries) { return (queries + TILE_Q - 1) / TILE_Q * V_TILES; }

INLINE Tile tile_in_head(int batch, u32 number) {
  return {batch, (int)(number / V_TILES * TILE_Q), (int)(number % V_TILES * TILE_V)};
}

#if IS_PACKED

// Only the tiles that the sequences have are counted. A whole warp looks for the next one, among 32 samples at a time.
struct TileScheduler {
  int wave = 0, first_sample = 0;
  u32 earlier_tiles = 0;  // of the samples before that one
  Tile found = {};
  Sequence sequence = {};

  INLINE bool has_tile(const Params& p) {
    const int lane = threadIdx.x % 32;
    for (; first_sample < p.samples; first_sample += 32) {
      const Sequence own = first_sample + lane < p.samples ? Sequence::of(p, first_sample + lane) : Sequence{};
      const u32 count = p.heads * tiles_per_head(own.length), index = index_in_wave(wave) - earlier_tiles;
      u32 end = count;
      #pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const u32 before = __shfl_up_sync(~0u, end, distance);
        if (lane >= distance) end += before;
      }
      if (const u32 reaching = __ballot_sync(~0u, end > index)) {
        const int owner = __ffs(reaching) - 1;
        auto owners = [&](int value) { return __shfl_sync(~0u, value, owner); };
        sequence = {owners(own.start), owners(own.first), owners(own.length)};
        const u32 within = index - owners(end - count), per_head = tiles_per_head(sequence.length);
        found = tile_in_head((first_sample + owner) * p.heads + within / per_head, within % per_head);
        return true;
      }
      earlier_tiles += __shfl_sync(~0u, end, 31);
    }
    return false;
  }

  INLINE Tile tile(const Params&) const { return found; }
};

#else

// A static schedule that stays balanced when a mask gives the tiles unequal work.
//
// Heads go in sections whose K and V fit L2. A section's tiles are sorted by their queries, and the sections go up
// and down in turn. So every CTA gets long and short tiles.
struct TileScheduler {
  int wave = 0;
  Sequence sequence;

  static INLINE u32 per_head(const Params& p) { return IS_LIVE ? tiles_per_head(live_rows(p)) : p.tiles_per_head; }
  static INLINE u32 tiles(const Params& p) { return IS_LIVE ? live_batches(p) * per_head(p) : p.tiles; }

  INLINE bool has_tile(const Params& p) const { return index_in_wave(wave) < tiles(p); }

  INLINE Tile tile(const Params& p) const {
    const u32 at = serpentine(index_in_wave(wave), tiles(p), p.backwards && p.section_heads == 1);
    const u32 section = at / (p.section_heads * per_head(p)), first_head = section * p.section_heads;
    const u32 heads = imin(p.section_heads, live_batches(p) - first_head), within = at - first_head * per_head(p);
    return tile_in_head(first_head + within % heads, serpentine(within / heads, per_head(p), (p.sections - section) % 2));
  }
};

#endif
