// Keeps no more than ITEMS entries of a part. Each of GROUP lanes holds the least that it has seen, and then the
// lanes merge theirs. The host defines THREADS, GROUP and ITEMS.

// Of two sorted runs, one against the other mirrored leaves the least half as a bitonic run.
INLINE void keep_least(Entry (&least)[ITEMS], const Entry (&others)[ITEMS]) {
  #pragma unroll
  for (int i = 0; i < ITEMS; i++) least[i] = others[ITEMS - 1 - i] < least[i] ? others[ITEMS - 1 - i] : least[i];
  merge_own<ITEMS>(least);
}

KERNEL(THREADS, 1) {
  const Part part = part_at(p, blockIdx.x * (THREADS / GROUP) + threadIdx.x / GROUP);
  pdl_trigger();
  pdl_wait();
  Entry least[ITEMS], others[ITEMS];
  load_entries<GROUP>(p, part, 0, least);
  sort_own<ITEMS>(least);
  for (int start = GROUP * ITEMS; start < part.length; start += GROUP * ITEMS) {
    load_entries<GROUP>(p, part, start, others);
    sort_own<ITEMS>(others);
    keep_least(least, others);
  }
  #pragma unroll 1
  for (int distance = 1; distance < GROUP; distance *= 2) {
    #pragma unroll
    for (int i = 0; i < ITEMS; i++) others[i] = shuffled(least[i], distance);
    keep_least(least, others);
  }
  if (threadIdx.x % GROUP == 0) store_entries(p, part, 0, least);
}
