// From a consumer warpgroup's accumulators to global memory, straight from registers.
//
// A thread's accumulators are numbered as vectors (see epilogue.cu): first the two rows of a fragment, then the
// fragments, then the groups of 32 columns. With split-K, each CTA finishes every SPLIT_K-th of them.

constexpr int VECTORS = 2 * MMAS_M * TILE_N / 32, OWN_VECTORS = VECTORS / SPLIT_K;

// The epilogue's loads are issued before the mainloop, for as many vectors as the spare registers hold.
constexpr int MAINLOOP_REGISTERS = 44;
constexpr int SPARE_REGISTERS =
    REGISTERS - MMAS_M * (TILE_N / 2 + 2 * ROW_WORDS) - VEC * imax(PER_COLUMN - 2, 0) - MAINLOOP_REGISTERS;
constexpr int PREFETCHED =
    VECTOR_WORDS == 0 ? OWN_VECTORS : imin(OWN_VECTORS, imax(2, SPARE_REGISTERS / imax(VECTOR_WORDS, 1)));

constexpr int COLUMN_TABLE_BARRIER = 1;  // and 2

INLINE void take_vector(Accumulator (&acc)[VEC], const Fragments& fragments, int vector) {
  take_vector(acc, fragments[vector / 2 % MMAS_M], vector / 2 / MMAS_M, vector % 2);
}

// Split-K's reduction, through distributed shared memory: each CTA sends a vector's partial sums to its owner.
// They have memory of their own, so no CTA waits for another's pipeline to drain.
struct SplitKReduction {
  static constexpr int HALF_BYTES = 16 * 128 * CONSUMERS, BYTES = (SPLIT_K - 1) * OWN_VECTORS * 2 * HALF_BYTES;
  u32 smem;
  Mbarrier received;
  int rank;

  // Where this thread finds half of a vector from the `sender`-th of the other CTAs.
  INLINE u32 address(int sender, int own_vector, int half) const {
    return smem + ((sender * OWN_VECTORS + own_vector) * 2 + half) * HALF_BYTES + 16 * threadIdx.x;
  }

  INLINE void exchange(const Fragments& fragments) const {
    if (threadIdx.x == 0) received.arrive_expect_tx(BYTES);
    __syncwarp();
    cluster_wait();  // the others arrived when their mbarriers were ready, which is long ago
    #pragma unroll
    for (int vector = 0; vector < VECTORS; vector++) {
      const int owner = vector % SPLIT_K, sender = rank - (rank > owner);
      if (owner == rank) continue;
      Accumulator acc[VEC];
      take_vector(acc, fragments, vector);
      const u32 to = in_cta(address(sender, vector / SPLIT_K, 0), owner), done = in_cta(received.address, owner);
      store_async(to, acc, done);
      store_async(to + HALF_BYTES, acc + 4, done);
    }
    received.wait(0);
  }

  // The whole sums of one of this CTA's vectors. Without split-K, just its accumulators.
  INLINE void reduce(Accumulator (&acc)[VEC], const Fragments& fragments, int own_vector) const {
    take_vector(acc, fragments, own_vector * SPLIT_K);
    // Registers can only be indexed by constants. The compiler would turn a branch for each rank into one index,
    // and so move all accumulators to local memory; it leaves a selection of bits alone.
    #pragma unroll
    for (int owner = 1; owner < SPLIT_K; owner++) {
      Accumulator owned[VEC];
      take_vector(owned, fragments, own_vector * SPLIT_K + owner);
      #pragma unroll
      for (int i = 0; i < VEC; i++) acc[i] = opaque_select(owner == rank, owned[i], acc[i]);
    }
    #pragma unroll
    for (int i = 0; i < 2 * (SPLIT_K - 1); i++) {
      const int sender = i / 2, half = i % 2;
      const auto sent = *(const Pack<Accumulator, 4>*)__cvta_shared_to_generic(address(sender, own_vector, half));
      #pragma unroll
      for (int word = 0; word < 4; word++) acc[4 * half + word] += sent.words[word];
    }
  }
};

// A tile's per-column values, such as a bias. They go through shared memory, so that each is loaded once.
struct ColumnTable {
  static constexpr int PER_THREAD = (TILE_N + 127) / 128, KINDS = imax(PER_COLUMN, 1);
  typedef u32 Share[PER_THREAD][KINDS];
  Pack<u32, 4> words[KINDS][TILE_N / 4];

  static INLINE void load(Share& share, const Params& p, Tile tile) {
    #pragma unroll
    for (int i = 0; i < PER_THREAD; i++) {
      const int column = tile.column + (threadIdx.x % 128 + 128 * i) % TILE_N;
      load_column(share[i], p, tile.batch, imin(column, p.columns - 1));
    }
  }

  INLINE void fill(const Share& share, int warpgroup) {
    #pragma unroll
    for (int i = 0; i < PER_THREAD * PER_COLUMN; i++) {
      const int kind = i / PER_THREAD, column = threadIdx.x % 128 + 128 * (i % PER_THREAD);
      if (column < TILE_N) words[kind][column / 4].words[column % 4] = share[i % PER_THREAD][kind];
    }
    if (PER_COLUMN > 0) named_barrier_sync<COLUMN_TABLE_BARRIER, 128>(warpgroup);
  }

  // The values of the vector that starts at this column of the tile.
  INLINE ColumnValues read(u32 column) const {
    ColumnValues values;
    #pragma unroll
    for (int i = 0; i < VEC * PER_COLUMN; i++) {
      const int at = i % VEC, kind = i / VEC;
      if (TRANSPOSES) values.words[kind][at] = words[kind][column / 4].words[column % 4];
      else values.words[kind][at] = words[kind][column / 4 + at / 4].words[at % 4];
    }
    return values;
  }
};

// One thread's epilogue of one tile: the prefetches come before the mainloop, and `store` after it.
struct Epilogue {
  const Params& p;
  const SplitKReduction& split_k;
  Tile tile;
  TileRows rows;
  int first_row;  // of the thread, in the tile
  ColumnTable::Share column_share;
  VectorLoads loads[PREFETCHED];

  // Of the i-th value of a vector.
  INLINE int row(u32 own_vector, int i) const {
    const u32 vector = own_vector * SPLIT_K + split_k.rank;
    return rows.at(p, (TRANSPOSES ? (first_row & ~7) + i : first_row) + vector / 2 % MMAS_M * 64 + vector % 2 * 8);
  }

  // In the tile.
  INLINE int column(u32 own_vector, int i) const {
    const u32 vector = own_vector * SPLIT_K + split_k.rank;
    return threadIdx.x % 4 * VEC + (TRANSPOSES ? first_row % 8 : i) + vector / 2 / MMAS_M * 32;
  }

  INLINE void load(int vector) {
    #pragma unroll
    for (int i = 0; i < VEC; i += ACCESS) {
      loads[vector % PREFETCHED].accesses[i / ACCESS] = load_access(p, tile.batch, row(vector, i), tile.column + column(vector, i));
    }
  }

  INLINE void prefetch_columns() { ColumnTable::load(column_share, p, tile); }

  INLINE void prefetch_vectors() {
    #pragma unroll
    for (int vector = 0; vector < PREFETCHED; vector++) load(vector);
  }

  INLINE void store(const Fragments& fragments, ColumnTable& table, int warpgroup) {
    table.fill(column_share, warpgroup);
    if (SPLIT_K > 1) split_k.exchange(fragments);
    ColumnValues per_column;
    #pragma unroll
    for (int vector = 0; vector < OWN_VECTORS; vector++) {
      Accumulator acc[VEC];
      split_k.reduce(acc, fragments, vector);
      if (SPLIT_K > 1 || vector % (2 * MMAS_M) == 0) per_column = table.read(column(vector, 0));
      if (TRANSPOSES) transpose_among_lanes<1, 4>(acc);
      #pragma unroll
      for (int i = 0; i < VEC; i += ACCESS) {
        store_access(p, tile.batch, row(vector, i), tile.column + column(vector, i), acc, loads[vector % PREFETCHED], per_column, i);
      }
      if (vector + PREFETCHED < OWN_VECTORS) load(vector + PREFETCHED);
    }
  }
};
