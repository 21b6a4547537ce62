// How a template hands its accumulators to the generated epilogue: a vector of VEC neighbouring columns at a
// time, so that global accesses are 16 bytes wide. The epilogue's own loads, such as a residual, are a separate
// call, which a template can make before its mainloop.
//
// The host defines:
//   Accumulator               float, or i32
//   ACCESS                    the columns of one call of the generated functions; it divides VEC and the row
//   Loads, epilogue_load      what the epilogue reads from global memory at those columns, and the loading
//   epilogue_store            computes and stores at those columns
//   PER_COLUMN, ColumnValues  the loads that depend on the column alone, such as a bias, if the template makes them
//   VECTOR_WORDS, ROW_WORDS   the registers that Loads takes for each vector, and for each row
//   IS_LIVE                   whether live_batches or live_rows may be less than the result has
//   GATHERS                   whether the epilogue loads at addresses that it computes from data

constexpr int VEC = 8;

// The first element of a CTA's tile of the result.
struct Tile { int batch, row, column; };

// The tile of this CTA, in a grid that has one for each. If its batch is not live, it has none.
template <int ROWS, int COLUMNS> INLINE Tile tile_of_cta(const Params& p) {
  const int cta = blockIdx.x, across = (p.columns + COLUMNS - 1) / COLUMNS, down = (live_rows(p) + ROWS - 1) / ROWS;
  if (IS_LIVE && down == 0) return {p.result_batches, 0, 0};
  return {cta / across / down, cta / across % down * ROWS, cta % across * COLUMNS};
}

struct VectorLoads { Loads accesses[VEC / ACCESS]; };

// A point outside the result reads the nearest one inside.
INLINE Loads load_access(const Params& p, int batch, int row, int column) {
  return epilogue_load(p, batch, imin(row, p.rows - 1), (u32)imin(column, p.columns - ACCESS) / ACCESS);
}

// `first` is the place of the access in its vector.
INLINE void store_access(const Params& p, int batch, int row, int column, const Accumulator* acc,
                         const VectorLoads& loads, const ColumnValues& per_column, int first) {
  // Predicated and not branched, so that the compiler can interleave the arithmetic of several vectors.
  const bool is_inside = (row < live_rows(p)) & (column < p.columns);
  if (GATHERS && !is_inside) return;
  epilogue_store(p, batch, row, (u32)column / ACCESS, is_inside, acc + first, loads.accesses[first / ACCESS], per_column, first);
}

template <int WIDTH = VEC> INLINE VectorLoads load_vector(const Params& p, int batch, int row, int column) {
  VectorLoads loads;
  #pragma unroll
  for (int first = 0; first < WIDTH; first += ACCESS) loads.accesses[first / ACCESS] = load_access(p, batch, row, column + first);
  return loads;
}

template <int WIDTH>
INLINE void store_vector(const Params& p, int batch, int row, int column, const Accumulator (&acc)[WIDTH],
                         const VectorLoads& loads) {
  #pragma unroll
  for (int first = 0; first < WIDTH; first += ACCESS) store_access(p, batch, row, column + first, acc, loads, {}, first);
}

// Transposes the vectors of VEC / UNIT lanes that lie LANE_STRIDE apart, as a square matrix of UNIT values each.
template <int UNIT, int LANE_STRIDE, class T> INLINE void transpose_among_lanes(T (&vector)[VEC]) {
  #pragma unroll
  for (int distance = UNIT; distance < VEC; distance *= 2) {
    const int lanes = distance / UNIT * LANE_STRIDE;
    const bool is_upper = threadIdx.x & lanes;
    #pragma unroll
    for (int low = 0; low < VEC; low++) {
      if (low & distance) continue;
      const T received = __shfl_xor_sync(~0u, is_upper ? vector[low] : vector[low + distance], lanes);
      vector[low] = is_upper ? received : vector[low];
      vector[low + distance] = is_upper ? vector[low + distance] : received;
    }
  }
}

// Of every 32 columns, an MMA's accumulator fragment gives a thread four pairs that lie 8 apart, in two rows.
// B enters shared memory with its columns permuted so that those pairs are one vector. This is the column of B
// at each place of the tile.
constexpr int permuted_column(int place) { return (place & ~30) | (place >> 2 & 6) | (place & 6) << 2; }

// The thread's vector in the 32 columns `column_group` of a fragment; with `lower`, in the row 8 further down.
INLINE void take_vector(Accumulator (&acc)[VEC], const Accumulator* fragment, int column_group, int lower) {
  #pragma unroll
  for (int i = 0; i < VEC; i++) acc[i] = fragment[16 * column_group + i / 2 * 4 + 2 * lower + i % 2];
}

// Runs the epilogue on a warp's mma.sync fragments, which lie below each other. `row_of(8 * i)` is the row of the
// result that is the thread's i-th.
template <int MMAS, int LENGTH, class RowOf>
INLINE void store_fragments(const Params& p, int batch, int first_column, const Accumulator (&fragments)[MMAS][LENGTH],
                            RowOf row_of) {
  #pragma unroll
  for (int group = 0; group < LENGTH / 16; group++) {
    const int column = first_column + 32 * group + threadIdx.x % 4 * VEC;
    VectorLoads loads[2 * MMAS];
    #pragma unroll
    for (int i = 0; i < 2 * MMAS; i++) loads[i] = load_vector(p, batch, row_of(8 * i), column);
    #pragma unroll
    for (int i = 0; i < 2 * MMAS; i++) {
      Accumulator acc[VEC];
      take_vector(acc, fragments[i / 2], group, i % 2);
      store_vector(p, batch, row_of(8 * i), column, acc, loads[i]);
    }
  }
}
