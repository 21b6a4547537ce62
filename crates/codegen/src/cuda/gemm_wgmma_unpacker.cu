// The producer of the Hopper GEMM if its weights are packed. It is a whole warpgroup, which copies the codes of a stage,
// and unpacks them when LOOKAHEAD more stages have been started. One of its threads has TMA load A.
//
// Starting a stage waits for its release, which may wait for the next one to be full. So the host's LOOKAHEAD is less
// than the number of stages.

// A place among the K tiles of all of a CTA's tiles, and the stage that holds it.
struct Cursor {
  Pipeline<A_BYTES + B_BYTES> pipeline;
  int index, k_tile;

  INLINE bool has_tile(const TileScheduler& scheduler) const { return index < scheduler.tiles; }
  INLINE u32 b() const { return pipeline.stage() + A_BYTES; }
  INLINE Mbarrier full() const { return pipeline.full[pipeline.index]; }

  // Returns whether a new tile begins.
  INLINE bool advance(const TileScheduler& scheduler) {
    pipeline.advance();
    if (++k_tile < scheduler.first_k_tile + scheduler.k_tiles) return false;
    index += scheduler.stride, k_tile = scheduler.first_k_tile;
    return true;
  }
};

INLINE void produce_unpacked(const Params& p, const TileScheduler& scheduler, const Mainloop& mainloop, bool is_first_warp) {
  const PackedTile<TILE_N, 128> weights;
  const Cursor start = {mainloop.pipeline, scheduler.first, scheduler.first_k_tile};
  Cursor ahead = start;
  Tile tile = scheduler.tile(p, ahead.index);
  auto load_next = [&](bool loads_b, bool loads_a) {
    if (ahead.has_tile(scheduler)) {
      ahead.pipeline.producer_wait();
      if (loads_a && is_first_warp && elect_one()) {
        ahead.full().arrive_expect_tx(A_BYTES);
        tma_load(ahead.pipeline.stage(), p.a, ahead.full(), ahead.k_tile * TILE_K, tile.row, 0);
      }
      if (loads_b) weights.fetch(p, ahead.b(), tile.column, ahead.k_tile);
      if (ahead.advance(scheduler)) tile = scheduler.tile(p, ahead.index);
    }
    if (loads_b) cp_async_commit();
  };

  // The first stages get their weights before the PDL wait, and their activations after it.
  #pragma unroll 1
  for (int i = 0; i < LOOKAHEAD; i++) load_next(true, false);
  if (is_first_warp && elect_one()) WeightLoader(p, scheduler).prefetch_next_weights();
  ahead = start, tile = scheduler.tile(p, ahead.index);
  pdl_wait();
  #pragma unroll 1
  for (int i = 0; i < LOOKAHEAD; i++) load_next(false, true);

  #pragma unroll 1
  for (Cursor landed = start; landed.has_tile(scheduler); landed.advance(scheduler)) {
    cp_async_wait<LOOKAHEAD - 1>();
    weights.unpack(p, landed.b(), landed.k_tile);
    fence_proxy_async();
    __syncwarp();
    if (threadIdx.x % 32 == 0) landed.full().arrive();
    load_next(true, true);
  }
}
