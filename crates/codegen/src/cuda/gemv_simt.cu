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

  INLINE void read(const Params& p, int column, int k) {
#if IS_PACKED
    codes = load<BITS>((const u8*)weights_of(p, column, k));
    scale = load<1>(p.scales + (i64)column * BLOCKS + k / BLOCK);
#else
    #pragma unroll
    for (int i = 0; i < VEC / Eight::WIDTH; i++) {
      dense.packs[i] = load<Eight::WIDTH>((const Operand*)weights_of(p, column, k) + i * Eight::WIDTH);
    }
#endif
#if HAS_ZEROS
    zero = load<1>(p.zeros + (i64)column * BLOCKS + k / BLOCK);
#endif
  }

  INLINE float operator[](int i) const {
#if IS_PACKED
    // Below the exponent of 2^23 a code is its own value, which takes no conversion.
    const u32 code = codes.words[i * BITS / 32] >> i * BITS % 32 & (1 << BITS) - 1;
    const float step = __uint_as_float(0x4b000000 | code) - (8388608.f + (HAS_ZEROS ? 0 : 1 << (BITS - 1)));
    return rounded_to<Operand>((HAS_ZEROS ? step - get(zero, 0) : step) * get(scale, 0));
#else
    return dense[i];
#endif
  }
};

// The vectors that a lane has in flight.
constexpr int VECTORS = K / VEC, DEPTH = imin((VECTORS + 31) / 32, IS_PACKED ? 8 : 4);

KERNEL(THREADS, 2) {
  Eight* const staged = (Eight*)dynamic_shared();
  float* const sums = (float*)(staged + ROWS * VECTORS);
  pdl_trigger();
  const Tile tile = gemv_tile(p);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  Weights weights[DEPTH];
  auto read = [&](int column, int first) {
    #pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      weights[i].read(p, imin(tile.column + column, p.columns - 1), imin(first + 32 * i + lane, VECTORS - 1) * VEC);
    }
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
  for (int column = warp; column < COLUMNS; column += WARPS) {
    float acc[ROWS] = {};
    for (int first = 0; first < VECTORS; first += 32 * DEPTH) {
      if (column != warp || first > 0) read(column, first);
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
      if (lane == 0) sums[row * COLUMNS + column] = acc[row];
    }
  }
  __syncthreads();
  finisher.finish<1>(p, sums);
}
