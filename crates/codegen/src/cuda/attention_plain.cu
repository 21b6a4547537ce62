// Attention on CUDA cores, with a thread for each VECTORS vectors of a query's results. It skips no masked key.
// With one vector it is slow, and the reference for the other tactics. With a whole head it runs FP32: the query stays
// in registers, and a warp's loads of a key are one broadcast.
// The host defines THREADS, VECTORS, QK_DIM, ZERO_IF_MASKED, and `score` for one key at a time.

constexpr int WIDTH = 16 / sizeof(Operand);

KERNEL(THREADS, 1) {
  pdl_trigger();
  pdl_wait();
  const int parts = (p.columns + VECTORS * VEC - 1) / (VECTORS * VEC);
  const i64 thread = (i64)blockIdx.x * THREADS + threadIdx.x, query = thread / parts;
  const KvPart part(p, query / p.q_len);
  if (part.first >= p.kv_len) return;
  const int batch = part.batch, row = query % p.q_len, column = thread % parts * VECTORS * VEC;
  const Sequence sequence = Sequence::of(p, batch / p.heads);
  if (row >= sequence.queries(p) || (IS_LIVE && batch >= live_batches(p))) return;
  const Head head(p, batch, sequence);

  float row_max = -INFINITE, row_sum = 0, acc[VECTORS][VEC] = {};
  for (int key = part.first; key < imin(part.end, sequence.keys(p)); key++) {
    float s = 0;
    #pragma unroll(VECTORS > 1 ? QK_DIM : 4)
    for (int d = 0; d < QK_DIM; d += WIDTH) {
      const auto q = load<WIDTH>(head.q + row * p.q_row_stride + d), k = load<WIDTH>(head.k + key * p.k_row_stride + d);
      #pragma unroll
      for (int i = 0; i < WIDTH; i++) s += QK_DIM % WIDTH == 0 || d + i < QK_DIM ? get(q, i) * get(k, i) : 0;
    }
    const int y = sequence.first + row, x = sequence.first + key;
    score(p, batch, y, x, &s, score_load(p, batch, y, x));
    const float new_max = fmaxf(row_max, s), shift = new_max == -INFINITE ? 0 : new_max;
    const float rescale = expf(row_max - shift), weight = expf(s - shift);
    row_max = new_max;
    row_sum = row_sum * rescale + weight;
    #pragma unroll
    for (int i = 0; i < VECTORS * VEC; i++) {
      const auto v = load<WIDTH>(head.v + key * p.v_row_stride + imin(column + i / WIDTH * WIDTH, (p.columns - 1) / WIDTH * WIDTH));
      acc[i / VEC][i % VEC] = acc[i / VEC][i % VEC] * rescale + rounded_to<Operand>(weight) * get(v, i % WIDTH);
    }
  }
  const int result_batch = sequence.result_batch(p, part.result_batch), result_row = sequence.result_row(p, row);
  #pragma unroll
  for (int i = 0; i < VECTORS; i++) {
    #pragma unroll
    for (float& value : acc[i]) value = ZERO_IF_MASKED && !(row_sum > 0) ? 0 : value / row_sum;
    const int x = column + i * VEC;
    store_vector(p, result_batch, result_row, x, acc[i], load_vector(p, result_batch, result_row, x));
  }
  part.store_log_mean(p, row, row_max, row_sum, column == 0);
}
