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

// The first GROUP threads sort the first `count` entries of the batch, N each. They are one warp or all, since
// racecheck cannot follow a barrier of some threads while the others wait at another.
template <int GROUP, int N> INLINE void sort_batch(Shared& shared, int count) {
  Entry entries[N];
  if (threadIdx.x < GROUP) {
    #pragma unroll
    for (int i = 0; i < N; i++) entries[i] = i * GROUP + threadIdx.x < count ? shared.batch[i * GROUP + threadIdx.x] : NO_CANDIDATE;
    sort_group<GROUP>(entries, shared.batch);
  }
  __syncthreads();
  if (threadIdx.x < GROUP) {
    #pragma unroll
    for (int i = 0; i < N; i++) shared.batch[N * threadIdx.x + i] = entries[i];
  }
  __syncthreads();
}

// One candidate, as others are compared with it. Nearly all of them are ruled out without a branch or a division: an IoU
// above the threshold takes an intersection of over `share` of both areas.
struct Candidate {
  Box box;
  float threshold, share, own_share;

  INLINE Candidate(Box box, float threshold, float share) : box(box), threshold(threshold), share(share) {
    own_share = share * rough_area(box);
  }

  static INLINE float share_for(float threshold) { return threshold > 0 ? 0.999f * threshold / (1 + threshold) : 0; }
  static INLINE float rough_area(Box box) { return grown<BOX_MARGIN>(box.right - box.left) * grown<BOX_MARGIN>(box.bottom - box.top); }

  INLINE bool may_overlap(Box other) const {
    const float width = fminf(box.right, other.right) - fmaxf(box.left, other.left);
    const float height = fminf(box.bottom, other.bottom) - fmaxf(box.top, other.top);
    return !(grown<SHARED_MARGIN>(fmaxf(width, 0)) * grown<SHARED_MARGIN>(height) <= share * rough_area(other) + own_share);
  }

  INLINE bool overlaps(Box other) const { return may_overlap(other) && overlap(other, box, threshold); }
};

// Whether any of the first `kept` survivors suppresses `candidate`. A warp asks together.
INLINE bool is_suppressed(const Params& p, const Candidate& candidate, int kept) {
  constexpr int IN_FLIGHT = 4;
  const int lane = threadIdx.x % 32, cached = imin(kept, CACHED);
  for (int first = 0; first < cached; first += IN_FLIGHT * 32) {
    const auto survivor = [&](int i) { return cached_boxes[imin(first + 32 * i + lane, cached - 1)]; };
    u32 suspects = 0;
    #pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) suspects |= (u32)candidate.may_overlap(survivor(i)) << i;
    for (; __ballot_sync(~0u, suspects != 0); suspects &= suspects - 1) {
      const bool overlaps = suspects != 0 && overlap(survivor(__ffs(suspects) - 1), candidate.box, candidate.threshold);
      if (__ballot_sync(~0u, overlaps)) return true;
    }
  }
  bool overlaps = false;
  for (int i = CACHED + lane; i < kept; i += 32) overlaps |= candidate.overlaps(survivor_box(p, i));
  return kept > CACHED && __ballot_sync(~0u, overlaps);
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
  const float share = Candidate::share_for(threshold);
  const Box* boxes = boxes_of_row(p);
  const auto box = [&](int number) { return boxes[position(number) / SCORES_PER_BOX]; };
  Box next_of_lane = box(lane), next_of_warp = box(warp);
  for (int first = 0; first < count && kept < p.max_kept; first += 32) {
    const Box of_lane = next_of_lane;
    const Candidate candidate(next_of_warp, threshold, share);
    next_of_lane = box(first + 32 + lane), next_of_warp = box(first + 32 + warp);
    const bool is_out = first + warp >= count || is_suppressed(p, candidate, kept);
    const u32 suppressors = is_out ? 1u << warp : __ballot_sync(~0u, lane < warp && candidate.overlaps(of_lane));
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
    if (count <= 4 * 32) sort_batch<32, 4>(shared, count);
    else if (count <= THREADS) sort_batch<THREADS, 1>(shared, count);
    else sort_batch<THREADS, BATCH / THREADS>(shared, count);
    kept = suppress(p, shared, imin(count, wanted), kept, threshold);
    wanted -= count;
  }
  finish_row<THREADS>(p, kept);
}
