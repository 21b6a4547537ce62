// A CTA for each part sorts its indices with a bitonic network. All exchanges go one way, so the
// length need not be a power of two. The host defines THREADS and CAPACITY.

KERNEL(THREADS, 1) {
  __shared__ u16 order[CAPACITY];
  const Part part = part_at(p, blockIdx.x);
  pdl_trigger();
  pdl_wait();
  auto entry_at = [&](int i) {
    return entry(rank_of(p, get(load<1>((const Bits*)p.input + part.input + order[i]), 0)), order[i]);
  };
  for (int i = threadIdx.x; i < part.length; i += THREADS) order[i] = i;
  __syncthreads();
  for (int half = 1; half < part.length; half *= 2) {
    for (int distance = half; distance > 0; distance /= 2) {
      for (int i = threadIdx.x; i < part.length; i += THREADS) {
        const int partner = i ^ (distance == half ? 2 * half - 1 : distance);
        if (partner <= i || partner >= part.length) continue;
        const u16 mine = order[i], theirs = order[partner];
        if (entry_at(partner) < entry_at(i)) order[i] = theirs, order[partner] = mine;
      }
      __syncthreads();
    }
  }
  for (int i = threadIdx.x; i < part.kept; i += THREADS) {
    const Entry entries[1] = {entry_at(i)};
    store_entries(p, part, i, entries);
  }
}
