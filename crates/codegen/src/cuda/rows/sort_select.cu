// A CTA holds a part in registers, ITEMS entries for each thread. Radix select narrows down a bound, a byte at a
// time, until no more than CAPACITY entries lie below it; the first GROUP threads then sort those.
// The host defines THREADS, CTAS_PER_SM, ITEMS, CAPACITY and GROUP.

INLINE u32 digit_of(Entry own, int byte) {
  return (byte < INDEX_BYTES ? index_in(own) >> 8 * byte : (u32)(rank_in(own) >> 8 * (byte - INDEX_BYTES))) & 0xff;
}

INLINE Entry with_digit(Entry own, int byte, u32 digit) {
  const u32 change = digit ^ digit_of(own, byte);
  if (byte < INDEX_BYTES) return entry(rank_in(own), index_in(own) ^ change << 8 * byte);
  return entry(rank_in(own) ^ (Word)change << 8 * (byte - INDEX_BYTES), index_in(own));
}

KERNEL(THREADS, CTAS_PER_SM) {
  __shared__ Counts histograms[ENTRY_BYTES * DIGITS / 4];
  __shared__ Entry candidates[CAPACITY];
  __shared__ int filled;
  for (int i = threadIdx.x; i < ENTRY_BYTES * DIGITS / 4; i += THREADS) histograms[i] = {};
  if (threadIdx.x == 0) filled = 0;
  const Part part = part_at(p, blockIdx.x);
  __syncthreads();
  pdl_trigger();
  pdl_wait();
  Entry entries[ITEMS];
  load_entries<THREADS>(p, part, 0, entries);

  // The last entry that is kept lies from `low` to `high`, and `before` entries lie below that.
  Entry low = entry(0, 0), high = padding();
  int before = 0;
  #pragma unroll
  for (int byte = ENTRY_BYTES - 1; byte >= 0; byte--) {
    Counts* histogram = histograms + byte * DIGITS / 4;
    #pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      const bool is_open = byte == ENTRY_BYTES - 1 || (!(entries[i] < low) && !(high < entries[i]));
      if (is_open) atomicAdd((u32*)histogram + digit_of(entries[i], byte), 1u);
    }
    __syncthreads();
    const Bin bin = bin_of(histogram, part.kept - before);
    low = with_digit(low, byte, bin.digit), high = with_digit(high, byte, bin.digit);
    if (before + bin.through <= CAPACITY) break;
    before += bin.before;
  }

  // The order in which threads get their slots varies, and is lost in the sort.
  int own = 0;
  #pragma unroll
  for (int i = 0; i < ITEMS; i++) own += !(high < entries[i]);
  Entry* slot = candidates + (own > 0 ? atomicAdd(&filled, own) : 0);
  #pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    if (!(high < entries[i])) *slot++ = entries[i];
  }
  __syncthreads();
  if (threadIdx.x >= GROUP) return;
  Entry sorted[CAPACITY / GROUP];
  #pragma unroll
  for (int i = 0; i < CAPACITY / GROUP; i++) {
    const int at = i * GROUP + threadIdx.x;
    sorted[i] = at < filled ? candidates[at] : padding();
  }
  sort_group<GROUP>(sorted, candidates);
  store_entries(p, part, threadIdx.x * (CAPACITY / GROUP), sorted);
}
