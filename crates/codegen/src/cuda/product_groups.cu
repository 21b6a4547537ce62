// A product on Hopper's `wgmma`. Two warps have the copy engine fill a ring of stages, one with
// activations and one with weights, and warpgroups multiply them. A block goes from tile to tile.
//
// The host defines `multiply`, and:
//   GROUPS, SLABS, TILE_COLUMNS  each warpgroup holds SLABS times 64 rows of TILE_COLUMNS sums
//   ALTERNATES   the warpgroups take tiles in turns, so that one's epilogue hides behind the other's sums
//   SHARERS      this many blocks take neighbouring rows, and each fetches a part of the weights for all
//   SPLIT        this many blocks share one tile's depth, and exchange their sums
//   STEP, DEPTH_UNIT   the bytes of a row in one stage, and of one element of the tensor maps
//   SPACING      the distance between the columns of a run
//   THREADS, RESIDENT, REGISTERS, TRADES_REGISTERS, MOST_STAGES

constexpr int SUMMING = ALTERNATES ? 1 : GROUPS, TILE_ROWS = 64 * SLABS * SUMMING, CLUSTER = SHARERS * SPLIT;
constexpr int ROWS_BYTES = TILE_ROWS * STEP, COLUMNS_BYTES = TILE_COLUMNS * STEP;
constexpr int STAGE_BYTES = ROWS_BYTES + COLUMNS_BYTES;
constexpr int RUNS = SLABS * 2 * TILE_COLUMNS / 32, OWN_RUNS = RUNS / SPLIT;
// The epilogue's loads start before the sums do, as far as the registers allow.
constexpr int SPARE_WORDS = REGISTERS - SLABS * (TILE_COLUMNS / 2 + 2 * ROW_WORDS) - RUN * most(STAGED - 2, 0) - 44;
constexpr int AHEAD = RUN_WORDS == 0 ? OWN_RUNS : least(OWN_RUNS, most(2, SPARE_WORDS / most(RUN_WORDS, 1)));
constexpr int STAGING_BARRIER = 1, TURN_BARRIER = 3;

struct Ring {
  u32 memory;
  Barrier full, empty;
  int stages, slot = 0, phase = 0;

  INLINE u32 stage() const { return memory + slot * STAGE_BYTES; }

  INLINE void advance() {
    if (++slot == stages) slot = 0, phase ^= 1;
  }

  INLINE void skip(int steps) {
    phase ^= (slot + steps) / stages % 2;
    slot = (slot + steps) % stages;
  }

  INLINE Barrier claim(int bytes) const {
    empty[slot].wait(phase ^ 1);
    full[slot].expect(bytes);
    return full[slot];
  }

  INLINE void release(int used) const {
    if (threadIdx.x % 32 >= SHARERS) return;
    if constexpr (SHARERS == 1) empty[used].arrive();
    else empty[used].arrive_in(threadIdx.x % 32);
  }
};

// This block's part of the problem.
struct Share {
  int rank, first_tile, tile_stride, first_step, steps;

  INLINE explicit Share(const Params& p)
      : rank(blockIdx.x % CLUSTER), first_tile(blockIdx.x / CLUSTER), tile_stride(gridDim.x / CLUSTER),
        first_step(SPLIT > 1 ? p.steps * rank / SPLIT : 0),
        steps(SPLIT > 1 ? p.steps * (rank + 1) / SPLIT - first_step : p.steps) {}

  INLINE Tile tile(const Params& p, u32 index) const {
    index = in_turn(index, p.tiles, p.backwards);
    const u32 batch = index / p.tiles_in_batch, within = index - batch * p.tiles_in_batch;
    const int outer = within / p.inner_tiles, inner = within - outer * p.inner_tiles;
    const int down = p.rows_are_inner ? inner : outer, across = p.rows_are_inner ? outer : inner;
    return {(int)batch, (down * SHARERS + rank % SHARERS) * TILE_ROWS, across * TILE_COLUMNS};
  }
};

INLINE void load_activations(const Params& p, const Share& share, Ring ring) {
  prefetch_map(p.a);
  const int first_tap = share.first_step / p.steps_per_tap, first_part = share.first_step % p.steps_per_tap;
  const int first_x = first_tap % p.taps_x * p.dilation_x, first_y = first_tap / p.taps_x * p.dilation_y;
  for (int index = share.first_tile; index < p.tiles; index += share.tile_stride) {
    const Tile tile = share.tile(p, index);
    const u32 row = tile.row < p.rows ? tile.row : 0, line = row / p.output_x, image = line / p.output_y;
    const int x = (row - line * p.output_x) * p.stride_x - p.padding_x;
    const int y = (line - image * p.output_y) * p.stride_y - p.padding_y;
    if (index == share.first_tile) await_previous_kernel();
    for (int step = 0, part = first_part, tap_x = first_x, tap_y = first_y; step < share.steps; step++) {
      const Barrier done = ring.claim(ROWS_BYTES);
      const int depth = part * (STEP / DEPTH_UNIT) + tile.batch * p.group_depth;
      if (p.has_window) copy_pixels(ring.stage(), p.a, done, depth, x, y, image, tap_x, tap_y);
      else copy_tile(ring.stage(), p.a, done, depth, row, tile.batch);
      ring.advance();
      if (++part < p.steps_per_tap) continue;
      part = 0;
      if ((tap_x += p.dilation_x) == p.taps_x * p.dilation_x) tap_x = 0, tap_y += p.dilation_y;
    }
  }
}

// Brings this block's part of the next product's weights into L2.
INLINE void prefetch_upcoming(const Params& p) {
  constexpr int PIECE = 8192;
  for (i64 at = blockIdx.x * PIECE; at < p.upcoming_bytes; at += gridDim.x * PIECE) {
    prefetch_bytes(p.upcoming + at, lesser<i64>(PIECE, p.upcoming_bytes - at));
  }
}

INLINE void load_weights(const Params& p, const Share& share, Ring ring) {
  prefetch_map(p.b);
  if (!p.weights_are_constant) await_previous_kernel();
  const int first_tap = share.first_step / p.steps_per_tap, first_part = share.first_step % p.steps_per_tap;
  const int own = share.rank % SHARERS;
  int until_prefetch = least(ring.stages, share.steps);
  for (int index = share.first_tile; index < p.tiles; index += share.tile_stride) {
    const Tile tile = share.tile(p, index);
    const int group = tile.batch * p.groups_in_batch + (tile.column + own * (TILE_COLUMNS / SHARERS)) / 32;
    for (int step = 0, part = first_part, tap = first_tap * p.tap_depth; step < share.steps; step++) {
      const u32 to = ring.stage() + ROWS_BYTES + own * (COLUMNS_BYTES / SHARERS);
      copy_columns<SHARERS>(to, p.b, ring.claim(COLUMNS_BYTES), tap + part * (STEP / DEPTH_UNIT), group);
      ring.advance();
      if (++part == p.steps_per_tap) part = 0, tap += p.tap_depth;
      if (--until_prefetch == 0) prefetch_upcoming(p);
    }
  }
  // The other blocks still report to this one's barriers.
  for (int i = 0; SHARERS > 1 && i < ring.stages; i++, ring.advance()) ring.empty[ring.slot].wait(ring.phase ^ 1);
}

typedef Sum Fragments[SLABS][TILE_COLUMNS / 2];

// Issues the multiplications of one tile, and returns the slot that the last of them read.
INLINE int accumulate(Fragments& fragments, Ring& ring, int steps, int first_slab) {
  // A path around the loop can make the assembler wait for every multiplication by itself.
  __builtin_assume(steps > 0);
  int used = 0;
  #pragma unroll 1
  for (int step = 0; step < steps; step++) {
    const u64 rows = tile_descriptor<STEP>(ring.stage() + first_slab * 64 * STEP);
    const u64 columns = tile_descriptor<STEP>(ring.stage() + ROWS_BYTES);
    ring.full[ring.slot].wait(ring.phase);
    begin_multiplies();
    #pragma unroll
    for (int i = 0; i < STEP / 32 * SLABS; i++) {
      const int k = i / SLABS * 2, slab = i % SLABS;
      multiply(fragments[slab], rows + slab * 4 * STEP + k, columns + k);
    }
    commit_multiplies();
    await_multiplies<1>();
    if (step > 0) ring.release(used);
    used = ring.slot;
    ring.advance();
  }
  return used;
}

INLINE void take_numbered_run(Sum (&sums)[RUN], const Fragments& fragments, int run) {
  take_run(sums, fragments[run / 2 % SLABS], run / 2 / SLABS, run % 2);
}

// With SPLIT, each run belongs to one block, and the others send it their sums. The ring is free by then.
struct Exchange {
  static constexpr int PLANE_BYTES = 16 * 128 * GROUPS, BYTES = (SPLIT - 1) * OWN_RUNS * 2 * PLANE_BYTES;
  u32 memory;
  Barrier arrived;
  int rank;

  INLINE u32 place(int sender, int own_run, int half) const {
    return memory + ((sender * OWN_RUNS + own_run) * 2 + half) * PLANE_BYTES + 16 * threadIdx.x;
  }

  INLINE void send(const Fragments& fragments) const {
    if (threadIdx.x == 0) arrived.expect(BYTES);
    sync_cluster();
    #pragma unroll
    for (int run = 0; run < RUNS; run++) {
      const int owner = run % SPLIT, sender = rank - (rank > owner);
      if (owner == rank) continue;
      Sum sums[RUN];
      take_numbered_run(sums, fragments, run);
      const u32 to = in_block(place(sender, run / SPLIT, 0), owner), done = in_block(arrived.address, owner);
      send_four(to, sums, done);
      send_four(to + PLANE_BYTES, sums + 4, done);
    }
    arrived.wait(0);
  }

  INLINE void total(Sum (&sums)[RUN], const Fragments& fragments, int own_run) const {
    take_numbered_run(sums, fragments, own_run * SPLIT);
    #pragma unroll
    for (int owner = 1; owner < SPLIT; owner++) {
      if (owner == rank) take_numbered_run(sums, fragments, own_run * SPLIT + owner);
    }
    #pragma unroll
    for (int i = 0; i < 2 * (SPLIT - 1); i++) {
      const auto sent = *(const Pack<Sum, 4>*)__cvta_shared_to_generic(place(i / 2, own_run, i % 2));
      #pragma unroll
      for (int lane = 0; lane < 4; lane++) sums[i % 2 * 4 + lane] += sent.words[lane];
    }
  }
};

// What the epilogue reads for each column goes through shared memory, so that it is loaded once.
struct ColumnTable {
  static constexpr int EACH = (TILE_COLUMNS + 127) / 128, KINDS = most(STAGED, 1);
  Pack<u32, 4> words[KINDS][TILE_COLUMNS / 4];

  static INLINE void fetch(u32 (&values)[EACH][KINDS], const Params& p, Tile tile) {
    #pragma unroll
    for (int i = 0; i < EACH; i++) {
      const int column = tile.column + (threadIdx.x % 128 + 128 * i) % TILE_COLUMNS;
      stage(values[i], p, tile.batch, least(column, p.columns - 1));
    }
  }

  INLINE void fill(const u32 (&values)[EACH][KINDS], int group) {
    #pragma unroll
    for (int i = 0; i < EACH * STAGED; i++) {
      const int column = threadIdx.x % 128 + 128 * (i % EACH);
      if (column < TILE_COLUMNS) words[i / EACH][column / 4].words[column % 4] = values[i % EACH][i / EACH];
    }
    if (STAGED > 0) sync_threads<STAGING_BARRIER, 128>(group);
  }

  INLINE Staged read(u32 column) const {
    Staged staged;
    #pragma unroll
    for (int i = 0; i < RUN * STAGED; i++) {
      const int lane = i % RUN, kind = i / RUN;
      if (SPACING > 1) staged.words[kind][lane] = words[kind][column / 4 + lane].words[column % 4];
      else staged.words[kind][lane] = words[kind][column / 4 + lane / 4].words[lane % 4];
    }
    return staged;
  }
};

INLINE void compute(const Params& p, const Share& share, Ring ring, Barrier arrived, int warp) {
  __shared__ ColumnTable tables[GROUPS][2];
  const int group = GROUPS > 1 ? warp / 4 : 0, first_slab = ALTERNATES ? 0 : group * SLABS;
  const int turns = ALTERNATES ? GROUPS : 1;
  const Exchange exchange = {ring.memory, arrived, SPLIT > 1 ? share.rank : 0};
  const int own_row = 64 * first_slab + warp % 4 * 16 + threadIdx.x % 32 / 4;
  const int own_column = threadIdx.x % 4 * (SPACING > 1 ? 1 : RUN);
  auto row_of = [&](u32 own_run) {
    const u32 run = own_run * SPLIT + exchange.rank;
    return own_row + run / 2 % SLABS * 64 + run % 2 * 8;
  };
  auto column_of = [&](u32 own_run) { return own_column + (own_run * SPLIT + exchange.rank) / 2 / SLABS * 32; };

  int index = share.first_tile;
  if (ALTERNATES) index += group * share.tile_stride, ring.skip(group * share.steps);
  for (int count = 0; index < p.tiles; index += turns * share.tile_stride, count++) {
    const Tile tile = share.tile(p, index);
    auto fetch_own = [&](int run) {
      return fetch_run<SPACING>(p, tile.batch, tile.row + row_of(run), tile.column + column_of(run));
    };
    if (count == 0) await_previous_kernel();
    u32 column_values[ColumnTable::EACH][ColumnTable::KINDS];
    ColumnTable::fetch(column_values, p, tile);
    FetchedRun fetched[AHEAD];
    #pragma unroll
    for (int run = 0; run < AHEAD; run++) fetched[run] = fetch_own(run);

    Fragments fragments = {};
    #pragma unroll
    for (auto& slab : fragments) pin(slab);
    if (ALTERNATES && index != share.first_tile) sync_threads<TURN_BARRIER, 256>(group);
    const int used = accumulate(fragments, ring, share.steps, first_slab);
    if (ALTERNATES && index + share.tile_stride < p.tiles) pass_threads<TURN_BARRIER, 256>(1 - group);
    ColumnTable& table = tables[group][count % 2];
    await_multiplies<0>();
    #pragma unroll
    for (auto& slab : fragments) pin(slab);
    ring.release(used);
    table.fill(column_values, group);
    if (SPLIT > 1) exchange.send(fragments);

    Staged staged;
    #pragma unroll
    for (int run = 0; run < OWN_RUNS; run++) {
      Sum sums[RUN];
      exchange.total(sums, fragments, run);
      if (SPLIT > 1 || run % (2 * SLABS) == 0) staged = table.read(column_of(run));
      const int row = tile.row + row_of(run), column = tile.column + column_of(run);
      finish_run<SPACING>(p, tile.batch, row, column, sums, fetched[run % AHEAD], staged);
      if (run + AHEAD < OWN_RUNS) fetched[run % AHEAD] = fetch_own(run + AHEAD);
    }
    if (SPLIT > 1) return;
    if (ALTERNATES) ring.skip((GROUPS - 1) * share.steps);
  }
}

KERNEL(THREADS, RESIDENT) {
  __shared__ u64 barriers[2 * MOST_STAGES + 1];
  const Barrier full = {shared_address(barriers)}, empty = full[MOST_STAGES], arrived = empty[MOST_STAGES];
  const int warp = warp_number();
  if (threadIdx.x < p.stages) {
    full[threadIdx.x].init(2);
    empty[threadIdx.x].init(4 * SUMMING * SHARERS);
    if (SPLIT > 1 && threadIdx.x == 0) arrived.init(1);
    publish_barriers();
  }
  admit_next_kernel();
  const Share share(p);
  const Ring ring = {tile_memory(), full, empty, p.stages};
  __syncthreads();
  if (SHARERS > 1) sync_cluster();

  if (warp >= 4 * GROUPS) {
    if (TRADES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == 4 * GROUPS && is_elected()) load_activations(p, share, ring);
    if (warp == 4 * GROUPS + 1 && is_elected()) load_weights(p, share, ring);
    if (SPLIT > 1) __syncwarp(), sync_cluster();
  } else {
    if (TRADES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(REGISTERS));
    compute(p, share, ring, arrived, warp);
  }
}
