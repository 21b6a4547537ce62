// Merges the RUNS sorted runs of each part. A thread takes one rank, and finds its place by searching all the other
// runs at once. Neighbours search the same places, so that is served from L1. The host defines THREADS and RUNS.

KERNEL(THREADS, 1) {
  const Part part = part_at(p, blockIdx.x / p.ctas_per_part);
  const int index = blockIdx.x % p.ctas_per_part * THREADS + threadIdx.x, own = index / p.run;
  pdl_trigger();
  pdl_wait();
  if (index >= part.length) return;
  const Bits* ranks = p.input + part.input;
  const Word rank = get(load<1>(ranks + index), 0);
  const u32 position = position_of(p, part, index);
  // How many ranks of each other run are known to come before this one.
  int before[RUNS] = {}, slot = index - own * p.run;
  for (int step = p.first_step; step > 0 && slot < part.kept; step /= 2) {
    Word others[RUNS];
    bool exists[RUNS];
    #pragma unroll
    for (int run = 0; run < RUNS; run++) {
      const u32 reach = before[run] + step, probe = (u32)run * p.run + reach - 1;
      exists[run] = run != own && reach <= p.run && probe < part.length;
      others[run] = exists[run] ? get(load<1>(ranks + probe), 0) : 0;
    }
    #pragma unroll
    for (int run = 0; run < RUNS; run++) {
      if (exists[run] && (run < own ? others[run] <= rank : others[run] < rank)) before[run] += step, slot += step;
    }
  }
  store_results(p, part, slot, {rank}, {position});
}
