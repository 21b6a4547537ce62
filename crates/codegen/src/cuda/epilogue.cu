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
//   GATHERS                   whether the epilogue loads at addresses that it computes from data
//
// If ACCESS is one, a vector's columns may lie COLUMN_STRIDE apart.

constexpr int VEC = 8;

// The first element of a CTA's tile of the result.
struct Tile { int batch, row, column; };

// The tile of this CTA, in a grid that has one for each.
template <int ROWS, int COLUMNS> INLINE Tile tile_of_cta(const Params& p) {
  const int cta = blockIdx.x, across = (p.columns + COLUMNS - 1) / COLUMNS, down = (p.rows + ROWS - 1) / ROWS;
  return {cta / across / down, cta / across % down * ROWS, cta % across * COLUMNS};
}

struct VectorLoads { Loads accesses[VEC / ACCESS]; };

// A point outside the result reads the nearest one inside.
template <int COLUMN_STRIDE = 1, int WIDTH = VEC>
INLINE VectorLoads load_vector(const Params& p, int batch, int row, int column) {
  VectorLoads loads;
  #pragma unroll
  for (int first = 0; first < WIDTH; first += ACCESS) {
    const u32 inside = imin(column + first * COLUMN_STRIDE, p.columns - ACCESS);
    loads.accesses[first / ACCESS] = epilogue_load(p, batch, imin(row, p.rows - 1), inside / ACCESS);
  }
  return loads;
}

template <int COLUMN_STRIDE = 1, int WIDTH>
INLINE void store_vector(const Params& p, int batch, int row, int column, const Accumulator (&acc)[WIDTH],
                         const VectorLoads& loads, const ColumnValues& per_column = {}) {
  #pragma unroll
  for (int first = 0; first < WIDTH; first += ACCESS) {
    // Predicated and not branched, so that the compiler can interleave the arithmetic of several vectors.
    const bool is_inside = (row < p.rows) & (column + first * COLUMN_STRIDE < p.columns);
    if (GATHERS && !is_inside) continue;
    const u32 access = (u32)(column + first * COLUMN_STRIDE) / ACCESS;
    epilogue_store(p, batch, row, access, is_inside, acc + first, loads.accesses[first / ACCESS], per_column, first);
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
