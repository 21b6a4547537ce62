// Sorts work on entries: a key's rank, above its index in its part. No two are equal, so ties keep their order
// whatever is done with them. The host defines Bits and Rank as unsigned types, INFINITY_BITS, and the flags.

typedef typename Choice<sizeof(Bits) == 8, u64, u32>::Type Word;

template <class P> INLINE Word rank_of(const P& p, Word bits) {
  constexpr Word MAX = (Bits)~0ull, SIGN = MAX / 2 + 1, FLIPPED = IS_DESCENDING ? MAX : 0;
  if constexpr (IS_SUBSCRIPT) {
    return resolved(bits, p.size, p.fault, p.number);
  } else if constexpr (IS_FLOAT) {
    const Word magnitude = bits & ~SIGN;
    return FLIPPED ^ (magnitude > INFINITY_BITS ? MAX : bits >= SIGN ? SIGN - magnitude : SIGN + magnitude);
  } else {
    return FLIPPED ^ (IS_SIGNED_INTEGER ? SIGN : 0) ^ bits;
  }
}

// An entry of up to 48 bits is a plain integer, and this is one with a rank of 64 bits.
struct Wide {
  u64 rank;
  u32 index;

  INLINE bool operator<(const Wide& other) const { return rank < other.rank || (rank == other.rank && index < other.index); }
};

typedef typename Choice<sizeof(Rank) == 8, Wide, typename Choice<sizeof(Rank) == 4, u64, u32>::Type>::Type Entry;
constexpr int INDEX_BYTES = 2, ENTRY_BYTES = sizeof(Rank) + INDEX_BYTES;
// A rank of 32 bits has a register to itself.
constexpr int RANK_SHIFT = sizeof(Rank) == 4 ? 32 : 16;

template <class E = Entry> INLINE E entry(Word rank, u32 index) {
  if constexpr (sizeof(Rank) == 8) return {rank, index};
  else return (E)rank << RANK_SHIFT | index;
}

// Comes after every key.
INLINE Entry padding() { return entry((Rank)~0ull, 0xffff); }

template <class E> INLINE Word rank_in(E entry) { return entry >> RANK_SHIFT; }
template <class E> INLINE u32 index_in(E entry) { return entry & 0xffff; }
template <class E> INLINE E shuffled(E entry, int lanes) { return __shfl_xor_sync(~0u, entry, lanes); }
INLINE u64 rank_in(Wide entry) { return entry.rank; }
INLINE u32 index_in(Wide entry) { return entry.index; }
INLINE Wide shuffled(Wide entry, int lanes) { return {shuffled(entry.rank, lanes), shuffled(entry.index, lanes)}; }

// Where one part is read and written. Those beyond the last are empty.
struct Part {
  i64 input, output;
  int first, length, kept;
};

INLINE Part part_at(const Params& p, u32 number) {
  const u32 row = number / p.parts, index = number % p.parts;
  const int first = index * p.part, length = row < p.rows ? imin(p.part, p.length - first) : 0;
  return {(i64)row * p.length + first, (i64)row * p.output_length + index * p.kept, first, length, imin(p.kept, length)};
}

// GROUP threads load the next N entries each, from `start` on, in no particular order.
template <int GROUP, int N> INLINE void load_entries(const Params& p, const Part& part, int start, Entry (&entries)[N]) {
  const int first = start + threadIdx.x % GROUP * LOADED;
  Neighbours<LOADED, LOADED, Bits> keys[N / LOADED];
  #pragma unroll
  for (int v = 0; v < N / LOADED; v++) {
    const int index = first + v * GROUP * LOADED;
    keys[v].fetch((const Bits*)p.input + part.input + index, index < part.length ? LOADED : 0);
  }
  #pragma unroll
  for (int i = 0; i < N; i++) {
    const int v = i / LOADED, index = first + v * GROUP * LOADED + i % LOADED;
    const Entry own = entry(rank_of(p, keys[v][i % LOADED]), index);
    entries[i] = keys[v].count > 0 ? own : padding();
  }
}

template <class P> INLINE u32 position_of(const P& p, const Part& part, int index) {
  if constexpr (HAS_POSITIONS) return get(load<1>(p.positions + part.input + index), 0);
  else return part.first + index;
}

// Stores those results that are kept, of the N from `slot` on.
template <class P, int N>
INLINE void store_results(const P& p, const Part& part, int slot, const Word (&ranks)[N], const u32 (&positions)[N]) {
  store_first<STORED>(p.output + part.output + slot, positions, part.kept - slot);
  if constexpr (WRITES_RANKS) store_first<STORED>(p.ranks + part.output + slot, ranks, part.kept - slot);
}

template <int N> INLINE void store_entries(const Params& p, const Part& part, int slot, const Entry (&entries)[N]) {
  Word ranks[N];
  u32 positions[N];
  #pragma unroll
  for (int i = 0; i < N; i++) {
    ranks[i] = rank_in(entries[i]);
    positions[i] = slot + i < part.kept ? position_of(p, part, index_in(entries[i])) : 0;
  }
  store_results(p, part, slot, ranks, positions);
}
