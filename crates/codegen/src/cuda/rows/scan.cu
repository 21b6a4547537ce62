// GROUP threads scan one part of a row, a tile at a time, with ITEMS neighbours for each thread. A part does not
// wait for those before it: it sums them up again, from L2 or from their totals. So the order of sums is fixed.
// The host defines THREADS, GROUP, ITEMS, VECTOR, IS_SPLIT, HAS_TOTALS, Input, Held, identity and step.

constexpr int TILE = GROUP * ITEMS, LANES = imin(GROUP, 32), WARPS = GROUP / LANES;

struct Step {
  INLINE Held operator()(Held x, Held y) const { return step(x, y); }
};

template <int WIDTH, class T> INLINE Held total_of(const T* from, i64 count) {
  constexpr int IN_FLIGHT = sizeof(T) > 4 ? 2 : 4;
  Held total[1] = {identity()};
  for (i64 at = threadIdx.x * ITEMS; at < count; at += IN_FLIGHT * TILE) {
    Neighbours<ITEMS, WIDTH, T> tiles[IN_FLIGHT];
    #pragma unroll
    for (int t = 0; t < IN_FLIGHT; t++) tiles[t].fetch(from + at + t * TILE, count - at - t * TILE);
    #pragma unroll
    for (int t = 0; t < IN_FLIGHT; t++) {
      #pragma unroll
      for (int i = 0; i < ITEMS; i++) {
        if (tiles[t].has(i)) total[0] = step(total[0], tiles[t][i]);
      }
    }
  }
  all_reduce<GROUP, 1>(total, Step{});
  return total[0];
}

template <class P> INLINE Held total_before(const P& p, u32 row, u32 part) {
  if constexpr (HAS_TOTALS) return total_of<1>(p.totals + (i64)row * (p.parts - 1), part);
  else if constexpr (IS_SPLIT) return total_of<VECTOR>(p.input + row * p.length, part * p.part);
  else return identity();
}

// The total of `carry` and of the threads before this one. `carry` gains that of all the group's threads.
INLINE Held scan_group(Held own, Held& carry, Held (&warp_totals)[WARPS]) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const Held through = warp_scan<LANES>(own, Step{}), previous = (Held)__shfl_up_sync(~0u, +through, 1);
  Held before = carry;
  if constexpr (WARPS > 1) {
    if (lane == 31) warp_totals[warp] = through;
    __syncthreads();
    const Held warps = warp_scan<WARPS>(warp_totals[lane % WARPS], Step{});
    const Held earlier = (Held)__shfl_sync(~0u, +warps, imax(warp - 1, 0));
    if (warp > 0) before = step(before, earlier);
    carry = step(carry, (Held)__shfl_sync(~0u, +warps, WARPS - 1));
  } else {
    carry = step(carry, (Held)__shfl_sync(~0u, +through, lane | (LANES - 1)));
  }
  return lane % LANES > 0 ? step(before, previous) : before;
}

KERNEL(THREADS, 1) {
  // Tiles take turns, so that one barrier for each is enough.
  __shared__ Held warp_totals[2][WARPS];
  const u32 number = blockIdx.x * (THREADS / GROUP) + threadIdx.x / GROUP;
  const u32 row = IS_SPLIT ? number / p.parts : number, part = IS_SPLIT ? number % p.parts : 0;
  const i64 first = part * p.part + threadIdx.x % GROUP * ITEMS, start = row * p.length + first;
  const i64 available = row < p.rows ? minimum((part + 1) * p.part, p.length) - first : 0;
  pdl_trigger();
  pdl_wait();
  Neighbours<ITEMS, VECTOR, Input> next;
  next.fetch(p.input + start, available);
  Held carry = total_before(p, row, part);
  for (i64 at = 0; at < p.part; at += TILE) {
    const auto tile = next;
    next.fetch(p.input + start + at + TILE, available - at - TILE);
    Held totals[ITEMS], own = identity();
    #pragma unroll
    for (int i = 0; i < ITEMS; i++) totals[i] = own = tile.has(i) ? step(own, tile[i]) : own;
    const Held before = scan_group(own, carry, warp_totals[at / TILE & 1]);
    #pragma unroll
    for (int i = 0; i < ITEMS; i++) totals[i] = step(before, totals[i]);
    store_first<VECTOR>(p.output + start + at, totals, tile.count);
  }
}
