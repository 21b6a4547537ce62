// What both kernels of non-maximum suppression share: a CTA has one row of scores. Every step of the IoU is rounded, as
// on the host. The host defines SCORES_PER_BOX, BOX_MARGIN and SHARED_MARGIN.

// A candidate's rank above its position. The best is the least, and no two are equal.
typedef u64 Entry;
constexpr Entry NO_CANDIDATE = ~0ull;

INLINE Entry shuffled(Entry entry, int lanes) { return __shfl_xor_sync(~0u, entry, lanes); }

INLINE Entry entry_at(const Params& p, u32 position) {
  const u32 bits = __float_as_uint(p.input[(i64)blockIdx.x * p.length + position]), magnitude = bits & 0x7fffffff;
  const u32 rank = bits == magnitude ? 0x80000000 - magnitude : 0x80000000 + magnitude;
  return magnitude > 0x7f800000 ? NO_CANDIDATE : (Entry)rank << 32 | position;
}

struct alignas(16) Box {
  float left, top, right, bottom;
};

INLINE const Box* boxes_of_row(const Params& p) { return (const Box*)p.boxes + (i64)(blockIdx.x / p.rows_per_group) * p.group_length; }
INLINE Box box_at(const Params& p, u32 position) { return boxes_of_row(p)[position / SCORES_PER_BOX]; }

// The row's survivors, and after all the room for them their count.
INLINE int* survivors(const Params& p) { return p.output + (i64)blockIdx.x * (p.max_kept + 1); }

// Reads what another thread has stored before a barrier.
INLINE Box survivor_box(const Params& p, int number) { return box_at(p, ((volatile int*)survivors(p))[number]); }

template <int MARGIN> INLINE float grown(float side) { return MARGIN == 0 ? side : side + MARGIN; }

template <int MARGIN> INLINE float area(float width, float height) {
  return width >= 0 && height >= 0 ? __fmul_rn(grown<MARGIN>(width), grown<MARGIN>(height)) : 0;
}

INLINE bool overlap(Box a, Box b, float threshold) {
  const float width = fminf(a.right, b.right) - fmaxf(a.left, b.left);
  const float shared = area<SHARED_MARGIN>(width, fminf(a.bottom, b.bottom) - fmaxf(a.top, b.top));
  if (!(shared > 0)) return false;
  const float both = area<BOX_MARGIN>(a.right - a.left, a.bottom - a.top) + area<BOX_MARGIN>(b.right - b.left, b.bottom - b.top);
  return __fdiv_rn(shared, both - shared) > threshold;
}

template <int THREADS> INLINE void finish_row(const Params& p, int kept) {
  for (int i = kept + threadIdx.x; i <= p.max_kept; i += THREADS) store(survivors(p) + i, {i == p.max_kept ? kept : 0});
}
