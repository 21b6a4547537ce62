// One CTA. Each thread lists one stretch of the flags, after all that the threads before it found.
// The host defines THREADS.

KERNEL(THREADS, 1) {
  __shared__ int counts[THREADS];
  pdl_trigger();
  pdl_wait();
  const u8* flags = (const u8*)p.input;
  const i64 stretch = (p.length + THREADS - 1) / THREADS;
  const i64 first = threadIdx.x * stretch, end = minimum(first + stretch, p.length);
  int own = 0, before = 0, total = 0;
  for (i64 i = first; i < end; i++) own += flags[i] != 0;
  counts[threadIdx.x] = own;
  __syncthreads();
  for (int thread = 0; thread < THREADS; thread++) {
    if (thread == threadIdx.x) before = total;
    total += counts[thread];
  }
  for (i64 i = first; i < end; i++) {
    if (flags[i] != 0) store(p.output + before++, {(int)i});
    if (i >= total) store(p.output + i, {0});
  }
  if (threadIdx.x == 0) store(p.output + p.length, {total});
}
