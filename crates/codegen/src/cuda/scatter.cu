// Each warp owns some rows: it copies them, and then applies their updates in order. So the result
// is the same in every run, however often a row is named. The host defines THREADS, Held and step.

KERNEL(THREADS, 1) {
  pdl_trigger();
  pdl_wait();
  const int lane = threadIdx.x % 32;
  const i64 first = ((i64)blockIdx.x * THREADS + threadIdx.x) / 32 * p.rows_each;
  const i64 end = minimum(first + p.rows_each, p.rows);
  for (i64 i = first * p.length + lane; i < end * p.length; i += 32) p.output[i] = p.input[i];
  __syncwarp();
  for (i64 start = 0; start < p.count; start += 32) {
    const i64 row = start + lane < p.count ? resolved(p.subscripts[start + lane], p.rows, p.fault, p.number) : -1;
    for (u32 ours = __ballot_sync(~0u, row >= first && row < end); ours; ours &= ours - 1) {
      const int source = __ffs(ours) - 1;
      auto* cells = p.output + __shfl_sync(~0u, row, source) * p.length;
      const auto* updates = p.updates + (start + source) * p.length;
      for (i64 i = lane; i < p.length; i += 32) {
        store(cells + i, {step(get(load<1>(cells + i), 0), get(load<1>(updates + i), 0))});
        asm volatile("" ::: "memory");  // `store` does not tell the compiler that a later load may see it
      }
    }
  }
}
