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
    // B's producer, which expects A's bytes too; or the thread that loads A, and the four warps that unpack B.
    pipeline.full[stage].init(IS_PACKED ? 1 + 4 : 1);
    pipeline.empty[stage].init(4 * CONSUMERS_PER_TILE * MULTICAST);  // every warp that reads the stage
  }

#if !IS_PACKED
  INLINE void produce_a(const Params& p, const TileScheduler& scheduler) {
    if (p.is_im2col) load_a<true>(p, scheduler);
    else load_a<false>(p, scheduler);
  }

  // All that can be is done before the PDL wait, and the loop is short: a small tile's wgmmas take no longer.
  template <bool IS_IM2COL> INLINE void load_a(const Params& p, const TileScheduler& scheduler) {
    const int first_in_tap = IS_IM2COL ? scheduler.first_k_tile % p.k_tiles_per_tap : scheduler.first_k_tile;
    const Tap first_tap = IS_IM2COL ? Tap::numbered(p, scheduler.first_k_tile / p.k_tiles_per_tap) : Tap{};
    bool has_waited = false;
    for (int index = scheduler.first; index < scheduler.tiles; index += scheduler.stride) {
      const Tile tile = scheduler.tile(p, index);
      const int row = tile.row < p.rows ? tile.row : 0;  // a multicast partner's tile may lie beyond M
      const Origin origin = IS_IM2COL ? origin_of(p, row) : Origin{};
      const int first_channel = tile.batch * p.a_group_stride, end_channel = first_channel + p.k_tiles_per_tap * TILE_K;
      int next_channel = first_channel + first_in_tap * TILE_K;
      Tap next_tap = first_tap;
      #pragma unroll 1
      for (int left = scheduler.k_tiles; left > 0; left--, pipeline.advance()) {
        const u32 stage = pipeline.stage();
        const Mbarrier full = pipeline.full[pipeline.index];
        const int channel = next_channel;
        const Point tap = next_tap.at;
        next_channel += TILE_K;
        if (IS_IM2COL && next_channel == end_channel) next_channel = first_channel, next_tap.advance(p);
        pipeline.producer_wait();
        if (!has_waited) pdl_wait();
        has_waited = true;
        if (IS_IM2COL) tma_load_im2col<IS_3D>(stage, p.a, full, channel, origin.corner, origin.image, tap);
        else tma_load(stage, p.a, full, channel, row, tile.batch);
      }
    }
  }

  INLINE void produce_b(const Params& p, const TileScheduler& scheduler) {
    WeightLoader loader(p, scheduler);
    const int first_tap = scheduler.first_k_tile / p.k_tiles_per_tap;
    const int first_in_tap = scheduler.first_k_tile % p.k_tiles_per_tap;
    const int per_tap = p.k_tiles_per_tap, to_next_tap = p.b_tap_stride - (per_tap - 1) * TILE_K;
    for (int index = scheduler.first; index < scheduler.tiles; index += scheduler.stride) {
      loader.start(scheduler.tile(p, index));
      int k_tile = 0, left_in_tap = per_tap - first_in_tap, k = first_tap * p.b_tap_stride + first_in_tap * TILE_K;
      auto load_until = [&](int end) {
        #pragma unroll 1
        for (; k_tile < end; k_tile++, pipeline.advance()) {
          loader.load(pipeline.stage() + A_BYTES, pipeline.producer_acquire(A_BYTES + B_BYTES), k);
          k += left_in_tap == 1 ? to_next_tap : TILE_K;
          left_in_tap = left_in_tap == 1 ? per_tap : left_in_tap - 1;
        }
      };
      if (index == scheduler.first) load_until(imin(pipeline.stages, scheduler.k_tiles)), loader.prefetch_next_weights();
      load_until(scheduler.k_tiles);
    }
    // The other CTA's consumers release our stages too, so one of our threads must stay until they have.
    if (MULTICAST > 1) pipeline.producer_tail();
  }
#endif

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
