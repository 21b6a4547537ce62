// How a mixed-input GEMM on tensor cores fills the B of a stage: COLUMNS rows of 128 bytes, swizzled and permuted as
// dense weights are, so that the MMAs and the epilogue see no difference.
//
// A thread copies a run of codes, with its scales, to where their weights will lie. Once they have landed, it unpacks
// them in its registers and writes the weights over them. That takes no barrier, and no more shared memory.

typedef Pack<u32, 4> Chunk;

// The weights of one chunk. Each of `scales` and `zeros` is a pair, of which they take the one at `half`.
template <class T> INLINE Chunk unpacked(const u32* codes, int first, Pack<T, 2> scales, Pack<T, 2> zeros, int half) {
  constexpr int COUNT = 16 / sizeof(T);
  const float scale = half ? get(scales, 1) : get(scales, 0), zero = half ? get(zeros, 1) : get(zeros, 0);
  float weights[COUNT];
  #pragma unroll
  for (int i = 0; i < COUNT; i++) weights[i] = as_operand(weight_of(codes, first + i, scale, zero));
  const Pack<T, COUNT> pack = packed<T, COUNT>(weights);
  Chunk chunk;
  memcpy(&chunk, &pack, sizeof chunk);
  return chunk;
}

INLINE Chunk unpacked(const u32* codes, int first, Pack<f16, 2> scales, Pack<f16, 2> zeros, int half) {
  u32 pairs[4];
  unpack(f16{}, pairs, codes + first * BITS / 32, in_both_halves(scales.words[0], half), in_both_halves(zeros.words[0], half));
  if (BITS == 8) return {{pairs[0], pairs[1], pairs[2], pairs[3]}};
  // A is in the order of K, so `unpacked_order` is undone.
  return {{__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[2], pairs[3], 0x5410),
           __byte_perm(pairs[0], pairs[1], 0x7632), __byte_perm(pairs[2], pairs[3], 0x7632)}};
}

// The share of one of UNPACKERS threads: the same run of every PLACES_PER_PASS-th column.
template <int COLUMNS, int UNPACKERS> struct PackedTile {
  static constexpr int K_PER_TILE = 128 / sizeof(Operand), PER_CHUNK = 16 / sizeof(Operand);
  // A run is 16 bytes of codes.
  static constexpr int PER_RUN = 128 / BITS, RUNS = K_PER_TILE / PER_RUN, CHUNKS = PER_RUN / PER_CHUNK;
  static constexpr int PLACES_PER_PASS = UNPACKERS / RUNS, PASSES = (COLUMNS + PLACES_PER_PASS - 1) / PLACES_PER_PASS;
  static_assert(TILE_K_BYTES == 128 && PLACES_PER_PASS % 8 == 0);

  // A copy takes at least 4 bytes, so these are the aligned pairs that hold the run's numbers.
  struct PerBlock { Pack<Operand, 2> scales, zeros; };
  struct Run { Chunk codes; PerBlock per_block; };

  const u32 run = threadIdx.x % RUNS, first_place = threadIdx.x % UNPACKERS / RUNS;

  INLINE int place(int pass) const { return first_place + pass * PLACES_PER_PASS; }
  INLINE bool has(int pass) const { return pass < COLUMNS / PLACES_PER_PASS || pass < PASSES && place(pass) < COLUMNS; }
  INLINE int first_k(int k_tile) const { return k_tile * K_PER_TILE + run * PER_RUN; }

  INLINE Chunk& chunk(u32 b, int pass, int number) const {
    return *(Chunk*)__cvta_shared_to_generic(b + place(pass) * 128 + ((run * CHUNKS + number) ^ first_place % 8) * 16);
  }

  // Starts the copies into the B at `b`. Beyond K the scales are zero, and so are the weights.
  INLINE void fetch(const Params& p, u32 b, int first_column, int k_tile) const {
    const bool exists = first_k(k_tile) < p.channels;
    const int k = exists ? first_k(k_tile) : 0;
    #pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      if (!has(pass)) break;
      const int column = imin(first_column + permuted_column(place(pass)), p.columns - 1);
      const i64 pair = block_of(p, column, k) & ~1;
      PerBlock* const per_block = (PerBlock*)&chunk(b, pass, 1);
      stream<16>(&chunk(b, pass, 0), codes_of(p, column, k), exists);
      stream<2 * sizeof(Operand)>(&per_block->scales, p.scales + pair, exists);
      if (HAS_ZEROS) stream<2 * sizeof(Operand)>(&per_block->zeros, p.zeros + pair, exists);
    }
  }

  INLINE Run read(u32 b, int pass) const {
    Run own = {chunk(b, pass, 0)};
    const Chunk second = chunk(b, pass, 1);
    memcpy(&own.per_block, &second, sizeof(PerBlock));
    return own;
  }

  // The caller has waited for those copies.
  INLINE void unpack(const Params& p, u32 b, int k_tile) const {
    // Which of a pair is a run's depends only on whether its column is odd, as it is if its place is. A column beyond
    // the result may take the wrong one, but is never stored.
    const int first_half = block_of(p, first_place % 2, first_k(k_tile)) & 1;
    Run next;
    #pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      if (!has(pass)) break;
      const Run own = pass == 0 ? read(b, 0) : next;
      // The next run is read first, since the compiler cannot tell that the writes leave it alone.
      if (has(pass + 1)) next = read(b, pass + 1);
      #pragma unroll
      for (int i = 0; i < CHUNKS; i++) {
        const int half = first_half + i * PER_CHUNK / BLOCK;
        chunk(b, pass, i) = unpacked(own.codes.words, i * PER_CHUNK, own.per_block.scales, own.per_block.zeros, half);
      }
    }
  }
};
