// Attention with a thread for each run of results: slow, and the reference for the other tactics.
// The host defines THREADS, CHANNELS and what softmax.cu needs, for one key at a time.

KERNEL(THREADS, 1) {
  admit_next_kernel();
  await_previous_kernel();
  const int runs = p.columns / RUN;
  const i64 thread = (i64)blockIdx.x * THREADS + threadIdx.x, query = thread / runs;
  if (query >= (i64)p.batches * p.rows) return;
  const int batch = query / p.rows, row = query % p.rows, column = thread % runs * RUN;
  const Operand *own = HEAD(queries, batch) + row * p.queries_row_stride;
  const Operand *keys = HEAD(keys, batch), *values = HEAD(values, batch) + column;

  float peak = -INFINITE, total = 0, sums[RUN] = {};
  for (int key = 0; key < p.length; key++) {
    float dot = 0;
    for (int channel = 0; channel < CHANNELS; channel += RUN) {
      const auto q = load<RUN>(own + channel), k = load<RUN>(keys + key * p.keys_row_stride + channel);
      #pragma unroll
      for (int i = 0; i < RUN; i++) dot += get(q, i) * get(k, i);
    }
    score(p, batch, row, key, &dot, score_fetch(p, batch, row, key));
    const float latest = fmaxf(peak, dot), shift = latest == -INFINITE ? 0 : latest;
    const float decay = expf(peak - shift), weight = expf(dot - shift);
    const auto v = load<RUN>(values + key * p.values_row_stride);
    peak = latest;
    total = total * decay + weight;
    #pragma unroll
    for (int i = 0; i < RUN; i++) sums[i] = sums[i] * decay + rounded_to<Operand>(weight) * get(v, i);
  }
  #pragma unroll
  for (float& sum : sums) sum = ZERO_IF_MASKED && !(total > 0) ? 0 : sum / total;
  finish_run(p, batch, row, column, sums, fetch_run(p, batch, row, column));
}
