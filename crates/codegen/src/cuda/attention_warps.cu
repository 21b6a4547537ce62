// Flash attention on `mma.sync`. Each warp takes 16 queries; keys and values alternate between two
// stages. The host defines WARPS and CHANNELS.

constexpr int THREADS = 32 * WARPS, DEPTH = (CHANNELS + 15) / 16 * 16;
// The spare 16 bytes put the rows of a matrix into different banks.
constexpr int KEY_PITCH = 2 * DEPTH + 16, VALUE_PITCH = 2 * WIDTH + 16;
constexpr int STAGE_BYTES = KEYS * (KEY_PITCH + VALUE_PITCH);

// Fills ROWS rows of PITCH, with zeros beyond the matrix.
template <int ROWS, int PITCH> INLINE void copy_rows(u32 to, const Operand* from, i64 stride, int rows, int columns) {
  constexpr int CHUNKS = PITCH / 16 - 1;
  #pragma unroll 4
  for (int i = threadIdx.x; i < ROWS * CHUNKS; i += THREADS) {
    const int row = i / CHUNKS, column = i % CHUNKS * 8;
    const bool exists = row < rows && column < columns;
    const Operand* chunk = exists ? from + row * stride + column : from;
    copy_chunk(to + row * PITCH + 2 * column, (const char*)chunk, exists ? 16 : 0);
  }
}

KERNEL(THREADS, 1) {
  extern __shared__ Pack<u32, 4> memory[];
  admit_next_kernel();
  const u32 queries = shared_address(memory), ring = queries + 16 * WARPS * KEY_PITCH;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int batch = blockIdx.x / p.row_tiles, first_row = blockIdx.x % p.row_tiles * 16 * WARPS;
  const Operand *keys = HEAD(keys, batch), *values = HEAD(values, batch);
  auto load_step = [&](int step) {
    const int first = step * KEYS, left = p.length - first;
    const u32 stage = ring + step % 2 * STAGE_BYTES;
    if (left <= 0) return;
    copy_rows<KEYS, KEY_PITCH>(stage, keys + first * p.keys_row_stride, p.keys_row_stride, left, CHANNELS);
    copy_rows<KEYS, VALUE_PITCH>(stage + KEYS * KEY_PITCH, values + first * p.values_row_stride,
                                 p.values_row_stride, left, p.columns);
    commit_copies();
  };

  await_previous_kernel();
  const Operand* own = HEAD(queries, batch) + first_row * p.queries_row_stride;
  copy_rows<16 * WARPS, KEY_PITCH>(queries, own, p.queries_row_stride, p.rows - first_row, CHANNELS);
  load_step(0);

  Softmax softmax = {batch, first_row + 16 * warp + lane / 4};
  float sums[WIDTH / 2] = {};
  each_step(p, [&](int step, auto whole) {
    const u32 stage = ring + step % 2 * STAGE_BYTES;
    const Masks masks = softmax.fetch<whole.IS_SET>(p, step * KEYS);
    await_copies<0>();
    load_step(step + 1);
    float dots[KEYS / 2] = {};
    #pragma unroll
    for (int k = 0; k < DEPTH / 16; k++) {
      u32 a[4], b[4];
      load_matrices(a, queries + (16 * warp + lane % 16) * KEY_PITCH + 32 * k + lane / 16 * 16);
      #pragma unroll
      for (int n = 0; n < KEYS / 16; n++) {
        load_matrices(b, stage + (16 * n + lane / 16 * 8 + lane % 8) * KEY_PITCH + 32 * k + lane / 8 % 2 * 16);
        multiply(Operand{}, dots + 8 * n, a, b);
        multiply(Operand{}, dots + 8 * n + 4, a, b + 2);
      }
    }
    u32 weights[KEYS / 4];
    softmax.weigh<whole.IS_SET>(p, step * KEYS, masks, dots, weights, sums);
    #pragma unroll
    for (int i = 0; i < KEYS / 16 * (WIDTH / 16); i++) {
      const int k = i / (WIDTH / 16), n = i % (WIDTH / 16);
      u32 b[4];
      load_transposed(b, stage + KEYS * KEY_PITCH + (16 * k + lane % 16) * VALUE_PITCH + 32 * n + lane / 16 * 16);
      multiply(Operand{}, sums + 8 * n, weights + 4 * k, b);
      multiply(Operand{}, sums + 8 * n + 4, weights + 4 * k, b + 2);
    }
  });
  softmax.finish(p, sums);
}
