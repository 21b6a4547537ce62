// Finds the next best candidate among all scores, and compares it with every survivor. The host defines THREADS.

KERNEL(THREADS, 1) {
  __shared__ Entry best[THREADS];
  pdl_trigger();
  pdl_wait();
  int kept = 0;
  Entry from = 0;
  for (int taken = 0; taken < p.max_candidates && kept < p.max_kept; taken++) {
    Entry next = NO_CANDIDATE;
    for (u32 i = threadIdx.x; i < p.length; i += THREADS) {
      const Entry entry = entry_at(p, i);
      if (entry >= from && entry < next) next = entry;
    }
    best[threadIdx.x] = next;
    __syncthreads();
    for (int thread = 0; thread < THREADS; thread++) next = best[thread] < next ? best[thread] : next;
    if (next == NO_CANDIDATE) break;
    bool is_suppressed = false;
    for (int i = threadIdx.x; i < kept; i += THREADS) is_suppressed |= overlap(survivor_box(p, i), box_at(p, next), *p.threshold);
    if (!__syncthreads_or(is_suppressed)) store(survivors(p) + kept++, {(int)next}, threadIdx.x == 0);
    from = next + 1;
  }
  finish_row<THREADS>(p, kept);
}
