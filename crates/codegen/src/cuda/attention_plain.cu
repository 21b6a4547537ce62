// Attention with a thread for each run of results: slow, and the reference for the other tactics.
// The host defines THREADS, QK_DIM and what softmax.cu needs, for one key at a time.

KERNEL(THREADS, 1) {
  pdl_trigger();
  pdl_wait();
  const int runs = p.columns / VEC;
  const i64 thread = (i64)blockIdx.x * THREADS + threadIdx.x, query = thread / runs;
  if (query >= (i64)p.batches * p.rows) return;
  const int batch = query / p.rows, row = query % p.rows, column = thread % runs * VEC;
  const Operand *own = HEAD(queries, batch) + row * p.queries_row_stride;
  const Operand *keys = HEAD(keys, batch), *values = HEAD(values, batch) + column;

  float row_max = -INFINITE, row_sum_all = 0, acc[VEC] = {};
  for (int key = 0; key < p.kv_len; key++) {
    float dot = 0;
    for (int channel = 0; channel < QK_DIM; channel += VEC) {
      const auto q = load<VEC>(own + channel), k = load<VEC>(keys + key * p.keys_row_stride + channel);
      #pragma unroll
      for (int i = 0; i < VEC; i++) dot += get(q, i) * get(k, i);
    }
    score(p, batch, row, key, &dot, score_load(p, batch, row, key));
    const float latest = fmaxf(row_max, dot), shift = latest == -INFINITE ? 0 : latest;
    const float decay = expf(row_max - shift), weight = expf(dot - shift);
    const auto v = load<VEC>(values + key * p.values_row_stride);
    row_max = latest;
    row_sum_all = row_sum_all * decay + weight;
    #pragma unroll
    for (int i = 0; i < VEC; i++) acc[i] = acc[i] * decay + rounded_to<Operand>(weight) * get(v, i);
  }
  #pragma unroll
  for (float& sum : acc) sum = ZERO_IF_MASKED && !(row_sum_all > 0) ? 0 : sum / row_sum_all;
  store_vector(p, batch, row, column, acc, load_vector(p, batch, row, column));
}
