// A GEMV at memory speed. The weights are the MMA's A, 16 columns to a tile, and up to 8 rows are its B. The warps
// split K, and take turns at steps of 64 bytes a column.
//
// Any order of K serves an MMA if both operands have it, so a lane multiplies just the bytes that it copied itself.
// Its pipeline in shared memory therefore needs no barrier, and it is full before the kernel waits for the one before.
// The host defines STAGES.

constexpr int TILES = SIDES * COLUMNS / 16, PER_LANE = 128 / BITS, VECTORS = PER_LANE / VEC, STEP = 4 * PER_LANE;
constexpr int STEPS = (K + STEP * WARPS - 1) / (STEP * WARPS), ITEMS = STEPS * TILES;
// Neighbouring rows of activations start in different banks.
constexpr int STAGED = STEPS * WARPS * 4 * VECTORS, PITCH = STAGED + 4;
// With few tiles, the MMAs would wait for each other.
constexpr int CHAINS = TILES <= 2 ? 2 : 1;

typedef Pack<u32, 4> Chunk;

// Of each tile a lane has two halves: the column `lane / 4`, and its twin or else the column 8 further on.
INLINE int column_in_cta(int tile, int half) { return (SIDES == 2 ? tile : 2 * tile + half) * 8 + threadIdx.x % 32 / 4; }

INLINE Column column_of(const Params& p, Tile cta, int tile, int half) {
  return Column(p, cta.column + column_in_cta(tile, half), half % SIDES);
}

// One step of one tile.
struct Stage {
  Chunk weights[2][THREADS];
#if IS_PACKED
  // Scales, and then zero points: the aligned pair that holds the lane's.
  u32 per_block[1 + HAS_ZEROS][2][THREADS];
#endif
};

struct Shared {
  Stage stages[STAGES];
  Chunk activations[ROWS][PITCH];
  float sums[WARPS][SIDES][ROWS * COLUMNS];
};

// Where a lane's weights start along K.
INLINE int first_k(int step) { return (step * THREADS / 8 + threadIdx.x / 32 * 4 + threadIdx.x % 4) * PER_LANE; }

INLINE void fetch(const Params& p, Tile tile, Stage& stage, int item) {
  if (item < ITEMS) {
    const int wanted = first_k(item / TILES), k = imin(wanted, K - PER_LANE);
    #pragma unroll
    for (int half = 0; half < 2; half++) {
      const Column column = column_of(p, tile, item % TILES, half);
      stream<16>(&stage.weights[half][threadIdx.x], column.weights(k), wanted == k);
#if IS_PACKED
      stream<4>(&stage.per_block[0][half][threadIdx.x], column.scales() + (column.block(k) & ~1), wanted == k);
#endif
#if HAS_ZEROS
      stream<4>(&stage.per_block[1][half][threadIdx.x], column.zeros() + (column.block(k) & ~1), wanted == k);
#endif
    }
  }
  cp_async_commit();
}

// A lane's weights of one column in a stage.
struct Weights {
  Chunk chunk;
  u32 scales = 0, zeros = 0;

  INLINE Weights(const Stage& stage, int half) : chunk(stage.weights[half][threadIdx.x]) {
#if IS_PACKED
    scales = stage.per_block[0][half][threadIdx.x], zeros = stage.per_block[HAS_ZEROS][half][threadIdx.x];
#endif
  }

  // The 8 of them that are `vector` of those from `k` on.
  INLINE void take(u32 (&pairs)[4], const Column& column, int k, int vector) const {
#if IS_PACKED
    const bool is_odd = (column.block(k) + vector * VEC / BLOCK) & 1;
    unpack(Operand{}, pairs, chunk.words + vector * BITS / 4, in_both_halves(scales, is_odd), in_both_halves(zeros, is_odd));
#else
    memcpy(pairs, &chunk, sizeof chunk);
#endif
  }
};

// At most half of the registers, so that the next kernel fits beside it.
KERNEL(THREADS, THREADS > 256 || TILES > 2 ? 2 : 3) {
  Shared& shared = *(Shared*)dynamic_shared();
  pdl_trigger();
  const Tile tile = gemv_tile(p);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  #pragma unroll 4
  for (int item = 0; item < STAGES; item++) fetch(p, tile, shared.stages[item], item);

  // The four lanes of a column read neighbours at once.
  auto place = [](u32 vector) { return vector / (4 * VECTORS) * 4 * VECTORS + vector % VECTORS * 4 + vector / VECTORS % 4; };
  for (int vector = K / VEC + threadIdx.x; vector < STAGED; vector += THREADS) {
    for (int row = 0; row < ROWS; row++) shared.activations[row][place(vector)] = {};
  }
  pdl_wait();
  const Finisher finisher(p, tile);
  stage_activations(p, tile, [&](int row, int vector, const float* values) {
    Chunk chunk;
    #pragma unroll
    for (int i = 0; i < 4; i++) {
      chunk.words[i] = narrow(Operand{}, values[unpacked_order(2 * i)], values[unpacked_order(2 * i + 1)]);
    }
    shared.activations[row][place(vector)] = chunk;
  });

  float fragments[TILES][CHAINS][4] = {};
  #pragma unroll 2
  for (int step = 0; step < STEPS; step++) {
    Chunk b[VECTORS];
    #pragma unroll
    for (int vector = 0; vector < VECTORS; vector++) {
      b[vector] = shared.activations[imin(lane / 4, ROWS - 1)][((step * WARPS + warp) * VECTORS + vector) * 4 + lane % 4];
    }
    #pragma unroll
    for (int i = 0; i < TILES; i++) {
      const u32 item = step * TILES + i;
      Stage& stage = shared.stages[item % STAGES];
      cp_async_wait<STAGES - 1>();
      const Weights upper(stage, 0), lower(stage, 1);
      #pragma unroll
      for (int vector = 0; vector < VECTORS; vector++) {
        u32 first[4], second[4];
        upper.take(first, column_of(p, tile, i, 0), first_k(step), vector);
        lower.take(second, column_of(p, tile, i, 1), first_k(step), vector);
        #pragma unroll
        for (int half = 0; half < 2; half++) {
          const u32 a[4] = {first[2 * half], second[2 * half], first[2 * half + 1], second[2 * half + 1]};
          mma_sync(Operand{}, fragments[i][half % CHAINS], a, b[vector].words + 2 * half);
        }
      }
      fetch(p, tile, stage, ITEMS > STAGES ? item + STAGES : ITEMS);
    }
  }

  #pragma unroll
  for (int i = 0; i < 4 * TILES; i++) {
    const int row = lane % 4 * 2 + i % 2, half = i / 2 % 2;
    const float sum = fragments[i / 4][0][i % 4] + (CHAINS > 1 ? fragments[i / 4][CHAINS - 1][i % 4] : 0);
    if (row < ROWS) shared.sums[warp][half % SIDES][row * COLUMNS + column_in_cta(i / 4, half)] = sum;
  }
  __syncthreads();
  finisher.finish<WARPS>(p, shared.sums);
}
