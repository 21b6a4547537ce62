// A CTA takes its row's candidates a batch at a time, best first, until enough survive. It selects and sorts a batch in
// shared memory, and goes through it in tiles of 32: each warp compares one candidate with the survivors so far and
// with the rest of its tile, and then one warp decides. So the work grows with the candidates that there are, and not
// with the room for them. The host defines THREADS, BATCH and CACHED.

static_assert(THREADS == 32 * 32, "a warp for each candidate of a tile");

#ifdef __CUDA_ARCH__
extern __shared__ Box cached_boxes[];
#else
static Box cached_boxes[CACHED];
#endif

struct Shared {
  Entry batch[BATCH];
  Counts histogram[DIGITS / 4];
  // For each candidate of a tile, the earlier ones that overlap it. Its own bit says that it is out already.
  u32 suppressors[32];
  int filled, kept;
};

// Puts the entries from `from` up to `end` into the batch, in any order, as far as they fit. Returns how many there are.
INLINE int collect(const Params& p, Shared& shared, Entry from, Entry end) {
  constexpr int IN_FLIGHT = 8;
  __syncthreads();
  if (threadIdx.x == 0) shared.filled = 0;
  __syncthreads();
  for (u32 first = threadIdx.x; first < p.length; first += IN_FLIGHT * THREADS) {
    Entry entries[IN_FLIGHT];
    #pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) entries[i] = first + i * THREADS < p.length ? entry_at(p, first + i * THREADS) : NO_CANDIDATE;
    #pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      const int slot = entries[i] >= from && entries[i] < end ? atomicAdd(&shared.filled, 1) : BATCH;
      if (slot < BATCH) shared.batch[slot] = entries[i];
    }
  }
  __syncthreads();
  return shared.filled;
}

// Radix select, where more entries than a batch follow `from`: an end before which they fill at least half of one.
INLINE Entry end_of_batch(const Params& p, Shared& shared, Entry from) {
  Entry low = 0;
  for (int shift = 56, before = 0; before < BATCH / 2; shift -= 8) {
    __syncthreads();
    if (threadIdx.x < DIGITS / 4) shared.histogram[threadIdx.x] = {};
    __syncthreads();
    #pragma unroll 4
    for (u32 i = threadIdx.x; i < p.length; i += THREADS) {
      const Entry entry = entry_at(p, i), digit = (entry ^ low) >> shift;
      if (entry >= from && entry != NO_CANDIDATE && digit < DIGITS) atomicAdd((u32*)shared.histogram + digit, 1u);
    }
    __syncthreads();
    const Bin bin = bin_of(shared.histogram, BATCH + 1 - before);
    low |= (Entry)bin.digit << shift, before += bin.before;
  }
  return low;
}

// The first GROUP threads sort the first `count` entries of the batch.
template <int GROUP> INLINE void sort_batch(Shared& shared, int count) {
  Entry entries[4];
  if (threadIdx.x < GROUP) {
    #pragma unroll
    for (int i = 0; i < 4; i++) entries[i] = i * GROUP + threadIdx.x < count ? shared.batch[i * GROUP + threadIdx.x] : NO_CANDIDATE;
    sort_group<GROUP>(entries, shared.batch);
  }
  __syncthreads();
  if (threadIdx.x < GROUP) {
    #pragma unroll
    for (int i = 0; i < 4; i++) shared.batch[4 * threadIdx.x + i] = entries[i];
  }
  __syncthreads();
}

// Whether any of the first `kept` survivors suppresses `box`. A warp asks together.
INLINE bool is_suppressed(const Params& p, Box box, int kept, float threshold) {
  const int lane = threadIdx.x % 32, cached = imin(kept, CACHED);
  bool overlaps = false;
  for (int first = 0; first < cached; first += 4 * 32) {
    #pragma unroll
    for (int i = first + lane; i < first + lane + 4 * 32; i += 32) overlaps |= i < cached && overlap(cached_boxes[i], box, threshold);
    if (__ballot_sync(~0u, overlaps)) return true;
  }
  for (int i = CACHED + lane; i < kept; i += 32) overlaps |= overlap(survivor_box(p, i), box, threshold);
  return __ballot_sync(~0u, overlaps);
}

// The first warp adds a tile's survivors to the `kept` before them. Each round settles at least one more candidate.
INLINE void keep_survivors(const Params& p, Shared& shared, int kept, u32 position, Box box) {
  const u32 own = 1u << threadIdx.x, suppressors = shared.suppressors[threadIdx.x];
  u32 alive = ~0u, before;
  do {
    before = alive;
    alive = __ballot_sync(~0u, (suppressors & (before | own)) == 0);
  } while (alive != before);
  const int slot = kept + __popc(alive & (own - 1));
  const bool is_kept = (alive & own) != 0 && slot < p.max_kept;
  if (is_kept && slot < CACHED) cached_boxes[slot] = box;
  store(survivors(p) + slot, {(int)position}, is_kept);
  if (threadIdx.x == 0) shared.kept = imin(kept + __popc(alive), p.max_kept);
}

// Goes through the first `count` entries of the sorted batch, and returns how many survivors there are then.
INLINE int suppress(const Params& p, Shared& shared, int count, int kept, float threshold) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const auto position = [&](int number) { return (u32)shared.batch[imin(number, count - 1)]; };
  Box next = box_at(p, position(lane));
  for (int first = 0; first < count && kept < p.max_kept; first += 32) {
    const Box of_lane = next;
    next = box_at(p, position(first + 32 + lane));
    const Box of_warp = {__shfl_sync(~0u, of_lane.left, warp), __shfl_sync(~0u, of_lane.top, warp),
                         __shfl_sync(~0u, of_lane.right, warp), __shfl_sync(~0u, of_lane.bottom, warp)};
    const bool is_out = first + warp >= count || is_suppressed(p, of_warp, kept, threshold);
    const u32 suppressors = is_out ? 1u << warp : __ballot_sync(~0u, lane < warp && overlap(of_lane, of_warp, threshold));
    if (lane == 0) shared.suppressors[warp] = suppressors;
    __syncthreads();
    if (warp == 0) keep_survivors(p, shared, kept, position(first + lane), of_lane);
    __syncthreads();
    kept = shared.kept;
  }
  return kept;
}

KERNEL(THREADS, 1) {
  __shared__ Shared shared;
  pdl_trigger();
  pdl_wait();
  const float threshold = *p.threshold;
  int kept = 0, wanted = p.max_candidates;
  for (Entry from = 0, end; from != NO_CANDIDATE && wanted > 0 && kept < p.max_kept; from = end) {
    int count = collect(p, shared, from, end = NO_CANDIDATE);
    if (count == 0) break;
    if (count > BATCH) count = collect(p, shared, from, end = end_of_batch(p, shared, from));
    if (count <= 4 * 32) sort_batch<32>(shared, count);
    else if (count <= BATCH / 2) sort_batch<BATCH / 8>(shared, count);
    else sort_batch<BATCH / 4>(shared, count);
    kept = suppress(p, shared, imin(count, wanted), kept, threshold);
    wanted -= count;
  }
  finish_row<THREADS>(p, kept);
}
