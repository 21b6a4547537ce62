// What a radix select does with the histogram of one byte.

constexpr int DIGITS = 256;
typedef Pack<u32, 4> Counts;

// A digit, with the number of entries before it and of those up to its end.
struct Bin {
  int digit, before, through;
};

// The bin in which the count reaches `wanted`. Each warp finds it for itself, which saves a barrier.
INLINE Bin bin_of(const Counts* histogram, int wanted) {
  constexpr int OWN = DIGITS / 32;
  const int lane = threadIdx.x % 32;
  const Counts counts[2] = {histogram[2 * lane], histogram[2 * lane + 1]};
  int total = 0;
  #pragma unroll
  for (int i = 0; i < OWN; i++) total += counts[i / 4].words[i % 4];
  const int through = warp_scan<32>(total, [](int x, int y) { return x + y; });
  Bin bin = {0, 0, through - total};
  #pragma unroll
  for (int i = 0; i < OWN; i++) {
    if (bin.through < wanted) bin = {lane * OWN + i, bin.through, bin.through + (int)counts[i / 4].words[i % 4]};
  }
  const int owner = __ffs(__ballot_sync(~0u, through >= wanted)) - 1;
  return {__shfl_sync(~0u, bin.digit, owner), __shfl_sync(~0u, bin.before, owner), __shfl_sync(~0u, bin.through, owner)};
}
