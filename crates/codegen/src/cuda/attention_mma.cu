// Flash attention on `mma.sync`. Each warp takes 16 queries; keys and values alternate between two
// stages. The host defines WARPS and QK_DIM.

constexpr int THREADS = 32 * WARPS, DEPTH = (QK_DIM + 15) / 16 * 16;
// The spare 16 bytes put the rows of a matrix into different banks.
constexpr int KEY_PITCH = 2 * DEPTH + 16, VALUE_PITCH = 2 * WIDTH + 16;
constexpr int STAGE_BYTES = TILE_KV * (KEY_PITCH + VALUE_PITCH);

// Fills ROWS rows of PITCH, with zeros beyond the matrix.
template <int ROWS, int PITCH> INLINE void copy_rows(u32 to, const Operand* from, i64 stride, int rows, int columns) {
  constexpr int CHUNKS = PITCH / 16 - 1;
  #pragma unroll 4
  for (int i = threadIdx.x; i < ROWS * CHUNKS; i += THREADS) {
    const int row = i / CHUNKS, column = i % CHUNKS * 8;
    const bool exists = row < rows && column < columns;
    const Operand* chunk = exists ? from + row * stride + column : from;
    cp_async(to + row * PITCH + 2 * column, (const char*)chunk, exists ? 16 : 0);
  }
}

KERNEL(THREADS, 1) {
  extern __shared__ Pack<u32, 4> memory[];
  pdl_trigger();
  const u32 queries = shared_address(memory), ring = queries + 16 * WARPS * KEY_PITCH;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int batch = blockIdx.x / p.row_tiles, first_row = blockIdx.x % p.row_tiles * 16 * WARPS;
  const Operand *keys = HEAD(keys, batch), *values = HEAD(values, batch);
  auto load_step = [&](int step) {
    const int first = step * TILE_KV, left = p.kv_len - first;
    const u32 stage = ring + step % 2 * STAGE_BYTES;
    if (left <= 0) return;
    copy_rows<TILE_KV, KEY_PITCH>(stage, keys + first * p.keys_row_stride, p.keys_row_stride, left, QK_DIM);
    copy_rows<TILE_KV, VALUE_PITCH>(stage + TILE_KV * KEY_PITCH, values + first * p.values_row_stride,
                                 p.values_row_stride, left, p.columns);
    cp_async_commit();
  };

  pdl_wait();
  const Operand* own = HEAD(queries, batch) + first_row * p.queries_row_stride;
  copy_rows<16 * WARPS, KEY_PITCH>(queries, own, p.queries_row_stride, p.rows - first_row, QK_DIM);
  load_step(0);

  Softmax softmax = {batch, first_row + 16 * warp + lane / 4};
  float acc[WIDTH / 2] = {};
  each_step(p, [&](int step, auto whole) {
    const u32 stage = ring + step % 2 * STAGE_BYTES;
    const Masks masks = softmax.fetch<whole.IS_SET>(p, step * TILE_KV);
    cp_async_wait_and_sync<0>();
    load_step(step + 1);
    float dots[TILE_KV / 2] = {};
    #pragma unroll
    for (int k = 0; k < DEPTH / 16; k++) {
      u32 a[4], b[4];
      ldmatrix(a, queries + (16 * warp + lane % 16) * KEY_PITCH + 32 * k + lane / 16 * 16);
      #pragma unroll
      for (int n = 0; n < TILE_KV / 16; n++) {
        ldmatrix(b, stage + (16 * n + lane / 16 * 8 + lane % 8) * KEY_PITCH + 32 * k + lane / 8 % 2 * 16);
        mma_sync(Operand{}, dots + 8 * n, a, b);
        mma_sync(Operand{}, dots + 8 * n + 4, a, b + 2);
      }
    }
    u32 weights[TILE_KV / 4];
    softmax.weigh<whole.IS_SET>(p, step * TILE_KV, masks, dots, weights, acc);
    #pragma unroll
    for (int i = 0; i < TILE_KV / 16 * (WIDTH / 16); i++) {
      const int k = i / (WIDTH / 16), n = i % (WIDTH / 16);
      u32 b[4];
      ldmatrix_trans(b, stage + TILE_KV * KEY_PITCH + (16 * k + lane % 16) * VALUE_PITCH + 32 * n + lane / 16 * 16);
      mma_sync(Operand{}, acc + 8 * n, weights + 4 * k, b);
      mma_sync(Operand{}, acc + 8 * n + 4, weights + 4 * k, b + 2);
    }
  });
  softmax.finish(p, acc);
}
