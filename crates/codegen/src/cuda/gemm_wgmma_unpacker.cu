// The producer of the Hopper GEMM if its weights are packed. It is a whole warpgroup, which keeps the codes of LOOKAHEAD
// stages in flight, and unpacks the oldest. One of its threads has TMA load A.
//
// Starting a stage waits for its release, which may wait for the next one to be full. So the host's LOOKAHEAD is less
// than the number of stages.

// A place among the K tiles of all of a CTA's tiles, and the stage that holds it.
struct Cursor {
  const TileScheduler& scheduler;
  Pipeline<A_BYTES + B_BYTES> pipeline;
  int index = scheduler.first, k_tile = scheduler.first_k_tile;
  Tile tile;

  INLINE Cursor(const Params& p, const TileScheduler& scheduler, const Mainloop& mainloop)
      : scheduler(scheduler), pipeline(mainloop.pipeline), tile(scheduler.tile(p, index)) {}

  INLINE bool has_tile() const { return index < scheduler.tiles; }
  INLINE u32 b() const { return pipeline.stage() + A_BYTES; }
  INLINE Mbarrier full() const { return pipeline.full[pipeline.index]; }

  INLINE void advance(const Params& p) {
    pipeline.advance();
    if (++k_tile < scheduler.first_k_tile + scheduler.k_tiles) return;
    index += scheduler.stride, k_tile = scheduler.first_k_tile, tile = scheduler.tile(p, index);
  }
};

INLINE void produce_unpacked(const Params& p, const TileScheduler& scheduler, const Mainloop& mainloop, bool is_first_warp) {
  const PackedTile<TILE_N, 128> weights;
  auto fetch_b = [&](const Cursor& at) { weights.fetch(p, at.b(), at.tile.column, at.k_tile); };
  auto load_a = [&](const Cursor& at) {
    if (!is_first_warp || !elect_one()) return;
    at.full().arrive_expect_tx(A_BYTES);
    tma_load(at.pipeline.stage(), p.a, at.full(), at.k_tile * TILE_K, at.tile.row, 0);
  };

  // The first stages are free. They get their weights before the PDL wait, and their activations after it.
  Cursor early(p, scheduler, mainloop), ahead(p, scheduler, mainloop);
  #pragma unroll 1
  for (int i = 0; i < LOOKAHEAD; i++) {
    if (early.has_tile()) fetch_b(early), early.advance(p);
    cp_async_commit();
  }
  if (is_first_warp && elect_one()) WeightLoader(p, scheduler).prefetch_next_weights();
  pdl_wait();
  #pragma unroll 1
  for (int i = 0; i < LOOKAHEAD && ahead.has_tile(); i++, ahead.advance(p)) load_a(ahead);

  #pragma unroll 1
  for (Cursor landed(p, scheduler, mainloop); landed.has_tile(); landed.advance(p)) {
    cp_async_wait<LOOKAHEAD - 1>();
    weights.unpack(p, landed.b(), landed.k_tile);
    fence_proxy_async();
    __syncwarp();
    if (threadIdx.x % 32 == 0) landed.full().arrive();
    if (ahead.has_tile()) {
      ahead.pipeline.producer_wait();
      load_a(ahead), fetch_b(ahead), ahead.advance(p);
    }
    cp_async_commit();
  }
}
