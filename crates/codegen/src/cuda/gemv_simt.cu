// A GEMV on CUDA cores: it runs FP32, and is the reference for the other tactics. A warp takes a column at a time.

// Eight neighbours in memory, of 16 or 32 bits each.
struct Eight {
  static constexpr int WIDTH = 16 / sizeof(Operand);
  Pack<Operand, WIDTH> packs[VEC / WIDTH];

  INLINE float operator[](int i) const { return get(packs[i / WIDTH], i % WIDTH); }
};

// Eight weights of one column, as they are stored.
struct Weights {
  Eight dense;
  Pack<u8, imin(BITS, 8)> codes;
  Pack<Operand, 1> scale, zero;

  INLINE void read(const Column& column, int k) {
#if IS_PACKED
    codes = load<BITS>((const u8*)column.weights(k));
    scale = load<1>(column.scales() + column.block(k));
#else
    #pragma unroll
    for (int i = 0; i < VEC / Eight::WIDTH; i++) {
      dense.packs[i] = load<Eight::WIDTH>((const Operand*)column.weights(k) + i * Eight::WIDTH);
    }
#endif
#if HAS_ZEROS
    zero = load<1>(column.zeros() + column.block(k));
#endif
  }

  INLINE float operator[](int i) const {
#if IS_PACKED
    return rounded_to<Operand>(weight_of(codes.words, i, get(scale, 0), HAS_ZEROS ? get(zero, 0) : 0));
#else
    return dense[i];
#endif
  }
};

// The vectors that a lane has in flight.
constexpr int VECTORS = K / VEC, DEPTH = imin((VECTORS + 31) / 32, IS_PACKED ? 8 : 4);

KERNEL(THREADS, 2) {
  Eight* const staged = (Eight*)dynamic_shared();
  const auto sums = (float (*)[SIDES][ROWS * COLUMNS])(staged + ROWS * VECTORS);
  pdl_trigger();
  const Tile tile = gemv_tile(p);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  Weights weights[DEPTH];
  auto read = [&](int turn, int first) {
    const Column column(p, tile.column + turn % COLUMNS, turn / COLUMNS);
    #pragma unroll
    for (int i = 0; i < DEPTH; i++) weights[i].read(column, imin(first + 32 * i + lane, VECTORS - 1) * VEC);
  };
  read(warp, 0);

  pdl_wait();
  const Finisher finisher(p, tile);
  stage_activations(p, tile, [&](int row, int vector, const float* values) {
    #pragma unroll
    for (int i = 0; i < VEC / Eight::WIDTH; i++) {
      staged[row * VECTORS + vector].packs[i] = packed<Operand, Eight::WIDTH>(values + i * Eight::WIDTH);
    }
  });
  for (int turn = warp; turn < SIDES * COLUMNS; turn += WARPS) {
    float acc[ROWS] = {};
    for (int first = 0; first < VECTORS; first += 32 * DEPTH) {
      if (turn != warp || first > 0) read(turn, first);
      #pragma unroll
      for (int i = 0; i < DEPTH * ROWS; i++) {
        const int vector = first + i / ROWS * 32 + lane;
        if (vector >= VECTORS) break;
        const Eight activations = staged[i % ROWS * VECTORS + vector];
        #pragma unroll
        for (int k = 0; k < VEC; k++) acc[i % ROWS] += activations[k] * weights[i / ROWS][k];
      }
    }
    all_reduce<32, 1>(acc, [](float x, float y) { return x + y; });
    #pragma unroll
    for (int row = 0; row < ROWS; row++) {
      if (lane == 0) sums[0][turn / COLUMNS][row * COLUMNS + turn % COLUMNS] = acc[row];
    }
  }
  __syncthreads();
  finisher.finish<1>(p, sums);
}
