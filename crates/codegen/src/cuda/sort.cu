// A CTA for each row sorts its positions with a bitonic network. All exchanges go one way, so the
// length need not be a power of two. The host defines THREADS and DESCENDING.

KERNEL(THREADS, 1) {
  pdl_trigger();
  pdl_wait();
  const auto* keys = p.input + blockIdx.x * p.length;
  i64* order = p.output + blockIdx.x * p.length;
  auto is_below = [](auto x, auto y) { return x < y || (x == x && y != y); };
  auto precedes = [&](i64 a, i64 b) {
    const auto x = get(load<1>(keys + (DESCENDING ? b : a)), 0), y = get(load<1>(keys + (DESCENDING ? a : b)), 0);
    return is_below(x, y) || (!is_below(y, x) && a < b);
  };
  for (i64 i = threadIdx.x; i < p.length; i += THREADS) order[i] = i;
  for (i64 half = 1; half < p.length; half *= 2) {
    for (i64 distance = half; distance > 0; distance /= 2) {
      __syncthreads();
      for (i64 i = threadIdx.x; i < p.length; i += THREADS) {
        const i64 partner = i ^ (distance == half ? 2 * half - 1 : distance);
        if (partner <= i || partner >= p.length) continue;
        const i64 mine = order[i], theirs = order[partner];
        if (precedes(theirs, mine)) order[i] = theirs, order[partner] = mine;
      }
    }
  }
}
