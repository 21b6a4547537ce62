// A CTA for each row. Each thread scans one stretch, starting from the total of those before it.
// The host defines THREADS, Held, identity and step.

KERNEL(THREADS, 1) {
  __shared__ Held totals[THREADS];
  pdl_trigger();
  pdl_wait();
  const i64 stretch = (p.length + THREADS - 1) / THREADS, row = blockIdx.x * p.length;
  const i64 first = threadIdx.x * stretch, end = minimum(first + stretch, p.length);
  Held total = identity();
  for (i64 i = first; i < end; i++) total = step(total, get(load<1>(p.input + row + i), 0));
  totals[threadIdx.x] = total;
  __syncthreads();
  total = identity();
  for (int before = 0; before < (int)threadIdx.x; before++) total = step(total, totals[before]);
  for (i64 i = first; i < end; i++) {
    total = step(total, get(load<1>(p.input + row + i), 0));
    store(p.output + row + i, {total});
  }
}
