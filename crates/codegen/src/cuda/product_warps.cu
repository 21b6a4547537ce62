// A product on `mma.sync`, for every GPU with tensor cores from Turing on. Taps and channels form one
// sequence of 16-byte chunks, so short pixels waste nothing. The host defines Multiplied, Operand,
// TILE_ROWS, TILE_COLUMNS, WARPS_DOWN, WARPS_ACROSS, STEP (bytes of a row in a stage), STAGES and HAS_WINDOW.

constexpr int THREADS = 32 * WARPS_DOWN * WARPS_ACROSS, CHUNKS = STEP / 16, PASS = THREADS / CHUNKS;
constexpr int WARP_ROWS = TILE_ROWS / WARPS_DOWN, WARP_COLUMNS = TILE_COLUMNS / WARPS_ACROSS;
constexpr int STAGE_BYTES = (TILE_ROWS + TILE_COLUMNS) * STEP;

// Eight neighbouring rows put the same chunk into different banks.
INLINE u32 swizzled(int row, int chunk) { return row * STEP + (chunk ^ (row * CHUNKS / 8 % CHUNKS)) * 16; }

// One thread's share of the copies: the same chunk of every PASS-th row.
struct Loader {
  const char *rows[TILE_ROWS / PASS], *columns[TILE_COLUMNS / PASS];
  Point corners[TILE_ROWS / PASS];
  Tap tap;
  int byte = threadIdx.x % CHUNKS * 16;

  INLINE Loader(const Params& p, Tile tile) {
    #pragma unroll
    for (int i = 0; i < TILE_ROWS / PASS; i++) {
      const int row = least(tile.row + threadIdx.x / CHUNKS + i * PASS, p.rows - 1);
      const Origin origin = HAS_WINDOW ? origin_of(p, row) : Origin{{}, row};
      corners[i] = origin.corner;
      rows[i] = (const char*)(p.a + tile.batch * p.a_batch_stride + origin.pixel * p.a_row_stride);
    }
    #pragma unroll
    for (int i = 0; i < TILE_COLUMNS / PASS; i++) {
      const i64 column = least(tile.column + column_at(threadIdx.x / CHUNKS + i * PASS), p.columns - 1);
      columns[i] = (const char*)(p.b + tile.batch * p.b_batch_stride + column * p.taps * p.b_row_stride);
    }
  }

  INLINE void load(const Params& p, u32 stage) {
    const int pixel_bytes = p.channels * sizeof(Operand), padded = (pixel_bytes + 15) & ~15;
    while (HAS_WINDOW && byte >= padded) byte -= padded, tap.advance(p);
    const int bytes = tap.number < p.taps ? clamped(pixel_bytes - byte, 17) : 0;
    const i64 a = bytes ? tap.pixels(p) * p.a_row_stride * (i64)sizeof(Operand) + byte : 0;
    const i64 b = bytes ? tap.number * p.b_row_stride * (i64)sizeof(Operand) + byte : 0;
    const u32 to = stage + swizzled(threadIdx.x / CHUNKS, threadIdx.x % CHUNKS);
    #pragma unroll
    for (int i = 0; i < TILE_ROWS / PASS; i++) {
      const bool is_inside = !HAS_WINDOW || tap.is_inside(p, corners[i]);
      copy_chunk(to + i * PASS * STEP, rows[i] + a, is_inside ? bytes : 0);
    }
    #pragma unroll
    for (int i = 0; i < TILE_COLUMNS / PASS; i++) {
      copy_chunk(to + (TILE_ROWS + i * PASS) * STEP, columns[i] + b, bytes);
    }
    byte += STEP;
  }
};

KERNEL(THREADS, 1) {
  extern __shared__ Pack<u32, 4> ring[];
  admit_next_kernel();
  const Tile tile = own_tile<TILE_ROWS, TILE_COLUMNS>(p);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int warp_row = warp / WARPS_ACROSS * WARP_ROWS, warp_column = warp % WARPS_ACROSS * WARP_COLUMNS;
  const u32 stages = shared_address(ring);
  Loader loader(p, tile);

  await_previous_kernel();
  for (int step = 0; step < STAGES - 1; step++) {
    if (step < p.steps) loader.load(p, stages + step * STAGE_BYTES);
    commit_copies();
  }

  // Operands for the next 32 bytes are read while the tensor cores work on these.
  u32 a[2][WARP_ROWS / 16][4], b[2][WARP_COLUMNS / 16][4];
  auto read_operands = [&](int slot, int k) {
    const u32 stage = stages + slot * STAGE_BYTES;
    const u32 rows = stage + swizzled(warp_row + lane % 16, 2 * k + lane / 16);
    const u32 columns = stage + swizzled(TILE_ROWS + warp_column + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2);
    #pragma unroll
    for (int i = 0; i < WARP_ROWS / 16; i++) {
      load_matrices(a[k % 2][i], rows + i * 16 * STEP);
      round_operands(Multiplied{}, a[k % 2][i]);
    }
    #pragma unroll
    for (int i = 0; i < WARP_COLUMNS / 16; i++) {
      load_matrices(b[k % 2][i], columns + i * 16 * STEP);
      round_operands(Multiplied{}, b[k % 2][i]);
    }
  };

  Sum fragments[WARP_ROWS / 16][WARP_COLUMNS / 2] = {};
  await_copies<STAGES - 2>();
  read_operands(0, 0);
  for (int step = 0, slot = 0, vacant = STAGES - 1; step < p.steps; step++) {
    if (step + STAGES - 1 < p.steps) loader.load(p, stages + vacant * STAGE_BYTES);
    commit_copies();
    #pragma unroll
    for (int k = 0; k < STEP / 32; k++) {
      if (k + 1 == STEP / 32) {
        await_copies<STAGES - 2>();
        vacant = slot;
        slot = slot + 1 == STAGES ? 0 : slot + 1;
      }
      read_operands(slot, (k + 1) % (STEP / 32));
      #pragma unroll
      for (int i = 0; i < WARP_ROWS / 16 * (WARP_COLUMNS / 8); i++) {
        const int down = i / (WARP_COLUMNS / 8), across = i % (WARP_COLUMNS / 8);
        multiply(Multiplied{}, fragments[down] + 4 * across, a[k % 2][down], b[k % 2][across / 2] + across % 2 * 2);
      }
    }
  }

  #pragma unroll
  for (int group = 0; group < WARP_COLUMNS / 32; group++) {
    const int row = tile.row + warp_row + lane / 4;
    const int column = tile.column + warp_column + 32 * group + lane % 4 * RUN;
    FetchedRun fetched[WARP_ROWS / 8];
    #pragma unroll
    for (int i = 0; i < WARP_ROWS / 8; i++) fetched[i] = fetch_run(p, tile.batch, row + 8 * i, column);
    #pragma unroll
    for (int i = 0; i < WARP_ROWS / 8; i++) {
      Sum sums[RUN];
      take_run(sums, fragments[i / 2], group, i % 2);
      finish_run(p, tile.batch, row + 8 * i, column, sums, fetched[i]);
    }
  }
}
