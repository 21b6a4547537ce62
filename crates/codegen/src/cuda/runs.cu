// Heavy kernels hand their epilogue runs of 8 neighbouring columns, so that its accesses are wide.
// With one lane, the columns of a run may instead lie SPACING apart.
// The host defines Sum, LANES, GATHERS, Fetched, Staged, and for LANES columns at a time fetch and finish.
// What is fetched takes RUN_WORDS registers for each run, and ROW_WORDS for each row.

constexpr int RUN = 8;

// The first element of a block's part of the result.
struct Tile { int batch, row, column; };

// The tile of a grid that has a block for each.
template <int ROWS, int COLUMNS> INLINE Tile own_tile(const Params& p) {
  const int block = blockIdx.x, across = (p.columns + COLUMNS - 1) / COLUMNS, down = (p.rows + ROWS - 1) / ROWS;
  return {block / across / down, block / across % down * ROWS, block % across * COLUMNS};
}

struct FetchedRun { Fetched parts[RUN / LANES]; };

// Starts the epilogue's loads. A point outside the result reads the nearest one inside.
template <int SPACING = 1> INLINE FetchedRun fetch_run(const Params& p, int batch, int row, int column) {
  FetchedRun run;
  #pragma unroll
  for (int first = 0; first < RUN; first += LANES) {
    const u32 inside = least(column + first * SPACING, p.columns - LANES);
    run.parts[first / LANES] = fetch(p, batch, least(row, p.rows - 1), inside / LANES);
  }
  return run;
}

template <int SPACING = 1>
INLINE void finish_run(const Params& p, int batch, int row, int column, const Sum (&sums)[RUN],
                       const FetchedRun& fetched, const Staged& staged = {}) {
  #pragma unroll
  for (int first = 0; first < RUN; first += LANES) {
    // Without a branch, the compiler can interleave the arithmetic of several runs.
    const bool is_inside = (row < p.rows) & (column + first * SPACING < p.columns);
    if (GATHERS && !is_inside) continue;
    const u32 run = (u32)(column + first * SPACING) / LANES;
    finish(p, batch, row, run, is_inside, sums + first, fetched.parts[first / LANES], staged, first);
  }
}

// Of every 32 columns, tensor cores give a thread four pairs that lie 8 apart, in two rows. Weights
// enter shared memory in an order that makes those pairs one run.
constexpr int column_at(int place) { return (place & ~30) | (place >> 2 & 6) | (place & 6) << 2; }

INLINE void take_run(Sum (&sums)[RUN], const Sum* fragment, int column_group, int lower) {
  #pragma unroll
  for (int i = 0; i < RUN; i++) sums[i] = fragment[16 * column_group + i / 2 * 4 + 2 * lower + i % 2];
}
