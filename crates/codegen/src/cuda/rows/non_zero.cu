// Stream compaction. A CTA does not wait for those before it: it counts their flags again, from L2. Each false flag
// clears a place from the end backwards, so nobody needs the total. The host defines THREADS and ITEMS.

static_assert(THREADS == 32 * 32, "one warp scans the totals of all");

struct Sum {
  INLINE int operator()(int x, int y) const { return x + y; }
};

// The flags that are set among the first `count`, which is a multiple of 16.
INLINE int count_set(const u8* flags, i64 count) {
  int total[1] = {0};
  #pragma unroll 4
  for (i64 at = threadIdx.x * 16; at < count; at += THREADS * 16) {
    const Pack<u32, 4> pack = load<4>((const u32*)(flags + at));
    #pragma unroll
    for (int i = 0; i < 4; i++) {
      const u32 word = pack.words[i];
      total[0] += __popc((((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) & 0x80808080);
    }
  }
  all_reduce<THREADS, 1>(total, Sum{});
  return total[0];
}

KERNEL(THREADS, 1) {
  // Tiles take turns, so that one barrier for each is enough.
  __shared__ int warp_totals[2][32];
  const u8* flags = (const u8*)p.input;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const i64 first = blockIdx.x * p.part, end = minimum(first + p.part, p.length);
  pdl_trigger();
  pdl_wait();
  int found = first > 0 ? count_set(flags, first) : 0, turn = 0;
  for (i64 start = first; start < end; start += THREADS * ITEMS, turn ^= 1) {
    const i64 at = start + threadIdx.x * ITEMS;
    bool is_set[ITEMS];
    int own = 0;
    #pragma unroll
    for (int i = 0; i < ITEMS; i++) own += is_set[i] = at + i < end && flags[at + i] != 0;
    const int through = warp_scan<32>(own, Sum{});
    if (lane == 31) warp_totals[turn][warp] = through;
    __syncthreads();
    const int of_warp = warp_totals[turn][lane], warps = warp_scan<32>(of_warp, Sum{});
    int before = found + __shfl_sync(~0u, warps - of_warp, warp) + through - own;
    found += __shfl_sync(~0u, warps, 31);
    #pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      const i64 place = is_set[i] ? before : p.length - 1 - (at + i - before);
      store(p.output + place, {is_set[i] ? (int)(at + i) : 0}, at + i < end);
      before += is_set[i];
    }
  }
  if (end == p.length && threadIdx.x == 0) store(p.output + p.length, {found});
}
