// A multistage GEMM on mma.sync, fed by cp.async, for every GPU with tensor cores from Turing on. A convolution's
// taps and channels form one sequence of 16-byte chunks along K, so pixels of few channels waste nothing.
// The host defines Operand, MmaType, TILE_M, TILE_N, TILE_K_BYTES, WARPS_M, WARPS_N, STAGES, IS_CONVOLUTION and IS_PACKED.

constexpr int THREADS = 32 * WARPS_M * WARPS_N, CHUNKS = TILE_K_BYTES / 16, ROWS_PER_PASS = THREADS / CHUNKS;
constexpr int WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N;
constexpr int STAGE_BYTES = (TILE_M + TILE_N) * TILE_K_BYTES;

// Eight neighbouring rows put the same chunk into different banks.
INLINE u32 swizzled(int row, int chunk) { return row * TILE_K_BYTES + (chunk ^ (row * CHUNKS / 8 % CHUNKS)) * 16; }

// One thread's share of the copies: the same chunk of every ROWS_PER_PASS-th row.
struct Loader {
  const char *rows[TILE_M / ROWS_PER_PASS], *columns[TILE_N / ROWS_PER_PASS];
  Point corners[TILE_M / ROWS_PER_PASS];
  Tap tap;
  int byte = threadIdx.x % CHUNKS * 16, first_column;

  INLINE Loader(const Params& p, Tile tile) : first_column(tile.column) {
    #pragma unroll
    for (int i = 0; i < TILE_M / ROWS_PER_PASS; i++) {
      const int row = imin(tile.row + threadIdx.x / CHUNKS + i * ROWS_PER_PASS, p.rows - 1);
      const Origin origin = IS_CONVOLUTION ? origin_of(p, row) : Origin{};
      corners[i] = origin.corner;
      rows[i] = (const char*)(p.a + tile.batch * p.a_batch_stride + (IS_CONVOLUTION ? origin.pixel(p) : row) * p.a_row_stride);
    }
#if !IS_PACKED
    #pragma unroll
    for (int i = 0; i < TILE_N / ROWS_PER_PASS; i++) {
      const i64 column = imin(tile.column + permuted_column(threadIdx.x / CHUNKS + i * ROWS_PER_PASS), p.columns - 1);
      columns[i] = (const char*)(p.b + tile.batch * p.b_batch_stride + column * p.taps * p.b_row_stride);
    }
#endif
  }

  INLINE void load(const Params& p, u32 stage) {
    const int pixel_bytes = p.channels * sizeof(Operand), padded = (pixel_bytes + 15) & ~15;
    while (IS_CONVOLUTION && byte >= padded) byte -= padded, tap.advance(p);
    const int bytes = tap.number < p.taps ? clamped(pixel_bytes - byte, 17) : 0;
    const i64 a = bytes ? tap.pixels(p) * p.a_row_stride * (i64)sizeof(Operand) + byte : 0;
    const u32 to = stage + swizzled(threadIdx.x / CHUNKS, threadIdx.x % CHUNKS);
    #pragma unroll
    for (int i = 0; i < TILE_M / ROWS_PER_PASS; i++) {
      const bool is_inside = !IS_CONVOLUTION || tap.is_inside(p, corners[i]);
      cp_async(to + i * ROWS_PER_PASS * TILE_K_BYTES, rows[i] + a, is_inside ? bytes : 0);
    }
#if IS_PACKED
    PackedTile<TILE_N, THREADS>().fetch(p, stage + TILE_M * TILE_K_BYTES, first_column, byte / TILE_K_BYTES);
#else
    const i64 b = bytes ? tap.number * p.b_row_stride * (i64)sizeof(Operand) + byte : 0;
    #pragma unroll
    for (int i = 0; i < TILE_N / ROWS_PER_PASS; i++) {
      cp_async(to + (TILE_M + i * ROWS_PER_PASS) * TILE_K_BYTES, columns[i] + b, bytes);
    }
#endif
    byte += TILE_K_BYTES;
  }

  // After this the whole CTA may read the oldest stage in flight, which holds `k_tile`.
  INLINE void await(const Params& p, u32 stage, int k_tile) const {
    cp_async_wait<STAGES - 2>();
#if IS_PACKED
    if (k_tile < p.k_tiles) PackedTile<TILE_N, THREADS>().unpack(p, stage + TILE_M * TILE_K_BYTES, k_tile);
#endif
    __syncthreads();
  }
};

KERNEL(THREADS, 1) {
  extern __shared__ Pack<u32, 4> smem[];
  pdl_trigger();
  const Tile tile = tile_of_cta<TILE_M, TILE_N>(p);
  if (IS_LIVE && tile.batch >= live_batches(p)) return skip_cta();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int warp_row = warp / WARPS_N * WARP_M, warp_column = warp % WARPS_N * WARP_N;
  const u32 stages = shared_address(smem);
  Loader loader(p, tile);

  pdl_wait();
  for (int k_tile = 0; k_tile < STAGES - 1; k_tile++) {
    if (k_tile < p.k_tiles) loader.load(p, stages + k_tile * STAGE_BYTES);
    cp_async_commit();
  }

  // Operands for the next 32 bytes are read while the tensor cores work on these.
  u32 a[2][WARP_M / 16][4], b[2][WARP_N / 16][4];
  auto read_operands = [&](int reading, int k) {
    const u32 stage = stages + reading * STAGE_BYTES;
    const u32 rows = stage + swizzled(warp_row + lane % 16, 2 * k + lane / 16);
    const u32 columns = stage + swizzled(TILE_M + warp_column + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2);
    #pragma unroll
    for (int i = 0; i < WARP_M / 16; i++) {
      ldmatrix(a[k % 2][i], rows + i * 16 * TILE_K_BYTES);
      round_operands(MmaType{}, a[k % 2][i]);
    }
    #pragma unroll
    for (int i = 0; i < WARP_N / 16; i++) {
      ldmatrix(b[k % 2][i], columns + i * 16 * TILE_K_BYTES);
      round_operands(MmaType{}, b[k % 2][i]);
    }
  };

  Accumulator fragments[WARP_M / 16][WARP_N / 2] = {};
  loader.await(p, stages, 0);
  read_operands(0, 0);
  for (int k_tile = 0, reading = 0, writing = STAGES - 1; k_tile < p.k_tiles; k_tile++) {
    if (k_tile + STAGES - 1 < p.k_tiles) loader.load(p, stages + writing * STAGE_BYTES);
    cp_async_commit();
    #pragma unroll
    for (int k = 0; k < TILE_K_BYTES / 32; k++) {
      if (k + 1 == TILE_K_BYTES / 32) {
        const int next = reading + 1 == STAGES ? 0 : reading + 1;
        loader.await(p, stages + next * STAGE_BYTES, k_tile + 1);
        writing = reading, reading = next;
      }
      read_operands(reading, (k + 1) % (TILE_K_BYTES / 32));
      #pragma unroll
      for (int i = 0; i < WARP_M / 16 * (WARP_N / 8); i++) {
        const int m = i / (WARP_N / 8), n = i % (WARP_N / 8);
        mma_sync(MmaType{}, fragments[m] + 4 * n, a[k % 2][m], b[k % 2][n / 2] + n % 2 * 2);
      }
    }
  }

  store_fragments(p, tile.batch, tile.column + warp_column, fragments,
                  [&](int row) { return tile.row + warp_row + lane / 4 + row; });
}
