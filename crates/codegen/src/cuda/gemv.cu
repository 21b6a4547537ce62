// What both GEMVs share: a CTA computes ROWS x COLUMNS results, from activations that it stages in shared memory.
//
// The host defines Operand, THREADS, ROWS, COLUMNS, K, and:
//   BITS, IS_PACKED   the width of a weight, and whether it is a code
//   BLOCK, HAS_ZEROS  the codes that share a scale, and whether they have a zero point of their own
//   SIDES             two if each result has a twin: a second dot product, which its epilogue also gets
//   PARTNER_DISTANCE  if the twins are in the same weights: those alternate between this many first ones and twins
//   prologue          computes a row of activations with all threads, and hands each vector of them to `stage`

constexpr int WARPS = THREADS / 32, BLOCKS = K / BLOCK;

// The CTAs that read the same weights are neighbours, so that all but one find them in L2.
INLINE Tile gemv_tile(const Params& p) {
  const int down = (p.rows + ROWS - 1) / ROWS;
  return {0, (int)blockIdx.x % down * ROWS, (int)blockIdx.x / down * COLUMNS};
}

// The weights of one side of a column. A column beyond the result has the last one's.
struct Column {
  const Params& p;
  int side, row;

  INLINE Column(const Params& p, int column, int side) : p(p), side(side), row(imin(column, p.columns - 1)) {
    if constexpr (PARTNER_DISTANCE > 0) row += ((u32)row / imax(PARTNER_DISTANCE, 1) + side) * PARTNER_DISTANCE;
  }

  INLINE const char* weights(int k) const {
    return (const char*)(side ? p.twin_weights : p.weights) + row * p.column_bytes + k * BITS / 8;
  }

  INLINE i64 block(int k) const { return (i64)row * BLOCKS + (u32)k / BLOCK; }
#if IS_PACKED
  INLINE const Operand* scales() const { return side ? p.twin_scales : p.scales; }
#endif
#if HAS_ZEROS
  INLINE const Operand* zeros() const { return side ? p.twin_zeros : p.zeros; }
#endif
};

// `stage(row, vector, values)` puts 8 activations into shared memory.
template <class Stage> INLINE void stage_activations(const Params& p, Tile tile, Stage stage) {
  #pragma unroll 1
  for (int row = 0; row < ROWS; row++) {
    prologue(p, imin(tile.row + row, p.rows - 1), [&](int vector, const float (&values)[VEC]) {
      stage(row, vector, values);
    });
    // A reduction's shared memory serves the next row too.
    if (PROLOGUE_REDUCES || row == ROWS - 1) __syncthreads();
  }
}

// Each thread finishes one result at a time. The loads of its first, such as a residual, hide behind the mainloop.
struct Finisher {
  Tile tile;
  VectorLoads first_loads;

  INLINE Finisher(const Params& p, Tile tile) : tile(tile), first_loads(loads_of(p, threadIdx.x)) {}

  INLINE VectorLoads loads_of(const Params& p, int result) const {
    return load_vector<1>(p, 0, tile.row + result / COLUMNS % ROWS, tile.column + result % COLUMNS);
  }

  // Each result is the sum of PARTS terms.
  template <int PARTS> INLINE void finish(const Params& p, const float (*sums)[SIDES][ROWS * COLUMNS]) const {
    #pragma unroll
    for (int first = 0; first < ROWS * COLUMNS; first += THREADS) {
      const int result = first + threadIdx.x;
      if (result >= ROWS * COLUMNS) break;
      float acc[SIDES] = {};
      #pragma unroll
      for (int i = 0; i < PARTS * SIDES; i++) acc[i % SIDES] += sums[i / SIDES][i % SIDES][result];
      store_access(p, 0, tile.row + result / COLUMNS, tile.column + result % COLUMNS, acc,
                   first == 0 ? first_loads : loads_of(p, result), {}, 0);
    }
  }
};
