// The mainloop of the Hopper GEMM. A convolution is an implicit GEMM, through TMA's im2col mode: K runs over the
// filter's taps, and within each tap over the channels. A matmul has one tap.

constexpr int A_BYTES = TILE_M * TILE_K_BYTES, B_BYTES = TILE_N * TILE_K_BYTES;

// Where a tile's rows lie in the result.
struct TileRows {
  int first;

  INLINE TileRows(const Params&, Tile tile) : first(tile.row) {}
  INLINE int at(const Params&, int row) const { return first + row; }
};

struct Mainloop {
  static constexpr int MBARRIERS = 2 * MAX_STAGES;
  Pipeline<A_BYTES + B_BYTES> pipeline;  // each stage holds a K tile of A, and then one of B
  int in_flight = 0;                     // the stage that the latest wgmmas read

  INLINE Mainloop(const Params& p, u32 smem, Mbarrier mbarriers)
      : pipeline{smem, mbarriers, mbarriers[MAX_STAGES], p.stages} {}

  INLINE void init_stage(int stage) const {
    pipeline.full[stage].init(2);                                    // the two producers
    pipeline.empty[stage].init(4 * CONSUMERS_PER_TILE * MULTICAST);  // every warp that reads the stage
  }

  INLINE void produce_a(const Params& p, const TileScheduler& scheduler) {
    prefetch_tensor_map(p.a);
    const int first_in_tap = scheduler.first_k_tile % p.k_tiles_per_tap;
    const Tap first_tap = Tap::numbered(p, scheduler.first_k_tile / p.k_tiles_per_tap);
    for (int index = scheduler.first; index < scheduler.tiles; index += scheduler.stride) {
      const Tile tile = scheduler.tile(p, index);
      const int row = tile.row < p.rows ? tile.row : 0;  // a multicast partner's tile may lie beyond M
      const Origin origin = origin_of(p, row);
      if (index == scheduler.first) pdl_wait();

      Tap tap = first_tap;
      for (int k_tile = 0, in_tap = first_in_tap; k_tile < scheduler.k_tiles; k_tile++) {
        const Mbarrier full = pipeline.producer_acquire(A_BYTES);
        const int channel = in_tap * TILE_K + tile.batch * p.a_group_stride;
        if (p.is_im2col) tma_load_im2col<IS_3D>(pipeline.stage(), p.a, full, channel, origin.corner, origin.image, tap.at);
        else tma_load(pipeline.stage(), p.a, full, channel, row, tile.batch);
        pipeline.advance();
        if (++in_tap == p.k_tiles_per_tap) in_tap = 0, tap.advance(p);
      }
    }
  }

  INLINE void produce_b(const Params& p, const TileScheduler& scheduler) {
    WeightLoader loader(p, scheduler, imin(pipeline.stages, scheduler.k_tiles));
    const int first_tap = scheduler.first_k_tile / p.k_tiles_per_tap;
    const int first_in_tap = scheduler.first_k_tile % p.k_tiles_per_tap;
    for (int index = scheduler.first; index < scheduler.tiles; index += scheduler.stride) {
      loader.start(scheduler.tile(p, index));
      int in_tap = first_in_tap, tap_start = first_tap * p.b_tap_stride;
      for (int k_tile = 0; k_tile < scheduler.k_tiles; k_tile++, pipeline.advance()) {
        loader.load(pipeline.stage() + A_BYTES, pipeline.producer_acquire(B_BYTES), tap_start + in_tap * TILE_K);
        if (++in_tap == p.k_tiles_per_tap) in_tap = 0, tap_start += p.b_tap_stride;
      }
    }
    // The other CTA's consumers release our stages too, so one of our threads must stay until they have.
    if (MULTICAST > 1) pipeline.producer_tail();
  }

  // Moves a consumer past the stages of tiles that are not its own.
  INLINE void skip_tiles(const Params&, const TileScheduler& scheduler, int count) {
    pipeline.advance(count * scheduler.k_tiles);
  }

  // Issues a tile's wgmmas, on its rows from `first_row` on. One K tile's are in flight while the next's are issued,
  // so the last are still running on return: the caller waits for them, and then calls `release_last`.
  INLINE void issue(Fragments& fragments, const Params&, const TileScheduler& scheduler, int first_row) {
    const int k_tiles = scheduler.k_tiles;
    __builtin_assume(k_tiles > 0);  // a path around the loop can make ptxas serialize the wgmmas
    #pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; k_tile++) {
      // Descriptors are only addresses, and are worked out while the stage still fills.
      const u64 a = smem_descriptor<TILE_K_BYTES>(pipeline.stage() + first_row * TILE_K_BYTES);
      const u64 b = smem_descriptor<TILE_K_BYTES>(pipeline.stage() + A_BYTES);
      pipeline.consumer_wait();
      wgmma_fence();
      // One wgmma takes 32 bytes of K, and a descriptor counts in units of 16 bytes.
      #pragma unroll
      for (int k = 0; k < TILE_K_BYTES; k += 32) {
        #pragma unroll
        for (int m = 0; m < MMAS_M; m++) wgmma(fragments[m], a + (64 * m * TILE_K_BYTES + k) / 16, b + k / 16);
      }
      wgmma_commit();
      wgmma_wait<1>();  // for the K tile before this one, whose stage is then free
      if (k_tile > 0) pipeline.consumer_release<MULTICAST>(in_flight);
      in_flight = pipeline.index;
      pipeline.advance();
    }
  }

  INLINE void release_last() const { pipeline.consumer_release<MULTICAST>(in_flight); }
};
