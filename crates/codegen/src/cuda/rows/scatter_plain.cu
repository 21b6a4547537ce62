// A thread for each element applies the updates of its row in order. The host defines THREADS, Held and step.

KERNEL(THREADS, 1) {
  pdl_trigger();
  pdl_wait();
  const i64 at = (i64)blockIdx.x * THREADS + threadIdx.x, column = at % p.length;
  if (at >= p.rows * p.length) return;
  const int row = at / p.length;
  const Span span = IS_SORTED ? narrowed(p, {0, p.count}, row, row + 1) : Span{0, p.count};
  Held cell = get(load<1>(p.input + at), 0);
  for (int number = span.first; number < span.end; number++) {
    if (row_of(p, number) == row) cell = step(cell, get(load<1>(update_of(p, number) + column), 0));
  }
  store(p.output + at, {cell});
}
