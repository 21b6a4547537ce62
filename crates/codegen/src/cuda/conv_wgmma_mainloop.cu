// The mainloop of a direct convolution on Hopper, in the place of gemm_wgmma_mainloop.cu, for a stride of one.
//
// Im2col loads each pixel once for each tap, which makes a convolution with few output channels bound by L2. Here
// a tile is a patch of an output image. TMA loads the input patch with its halo once, and each tap's wgmmas read
// it at an offset. That works because the swizzle is a function of the address. Only B has a stage for each tap.
//
// The host defines PATCH_X and PATCH_Y, HALO_X and HALO_Y (the input patch), MAX_A_STAGES, and BLOCK_X: the 64 rows
// of one wgmma are a block of 8 x 8 pixels, or in one dimension a line of 64.

constexpr int BLOCK_Y = 64 / BLOCK_X, BLOCKS_X = PATCH_X / BLOCK_X;
constexpr int HALO_BYTES = HALO_X * HALO_Y * TILE_K_BYTES, B_BYTES = TILE_N * TILE_K_BYTES;
constexpr int A_STAGE_BYTES = (HALO_BYTES + 1023) / 1024 * 1024;

// Where a tile's rows lie in the output. The scheduler counts each patch as TILE_M rows.
struct TileRows {
  int image, z, y, x;

  INLINE TileRows(const Params& p, Tile tile) {
    const u32 patch = (u32)tile.row / TILE_M, line = patch / p.patches_x, plane = line / p.patches_y;
    x = (patch - line * p.patches_x) * PATCH_X, y = (line - plane * p.patches_y) * PATCH_Y;
    image = plane / p.output_z, z = plane - image * p.output_z;
  }

  // The row of the result, or one beyond it for a pixel outside the image.
  INLINE int at(const Params& p, u32 row) const {
    const u32 block = row / 64, pixel_x = x + block % BLOCKS_X * BLOCK_X + row % BLOCK_X;
    const u32 pixel_y = y + block / BLOCKS_X * BLOCK_Y + row % 64 / BLOCK_X;
    const bool is_inside = (pixel_x < p.output_x) & (pixel_y < p.output_y);
    return is_inside ? ((image * p.output_z + z) * p.output_y + pixel_y) * p.output_x + pixel_x : p.rows;
  }
};

// A K tile is a slice of the channels at one depth of the filter, with all taps of that plane.
struct Mainloop {
  static constexpr int MBARRIERS = 2 * (MAX_STAGES + MAX_A_STAGES);
  Pipeline<A_STAGE_BYTES> a;
  Pipeline<B_BYTES> b;
  int a_in_flight = 0, b_in_flight = 0;

  INLINE Mainloop(const Params& p, u32 smem, Mbarrier mbarriers)
      : a{smem, mbarriers[2 * MAX_STAGES], mbarriers[2 * MAX_STAGES + MAX_A_STAGES], p.a_stages},
        b{smem + p.a_stages * A_STAGE_BYTES, mbarriers, mbarriers[MAX_STAGES], p.stages} {}

  INLINE void init_stage(int stage) const {
    b.full[stage].init(1), b.empty[stage].init(4 * CONSUMERS_PER_TILE * MULTICAST);
    if (stage < MAX_A_STAGES) a.full[stage].init(1), a.empty[stage].init(4 * CONSUMERS_PER_TILE);
  }

  INLINE void produce_a(const Params& p, const TileScheduler& scheduler) {
    for (int index = scheduler.first; index < scheduler.tiles; index += scheduler.stride) {
      const Tile tile = scheduler.tile(p, index);
      const TileRows patch(p, tile);
      if (index == scheduler.first) pdl_wait();
      for (int k_tile = scheduler.first_k_tile; k_tile < scheduler.first_k_tile + scheduler.k_tiles; k_tile++) {
        const int tap_z = k_tile / p.k_tiles_per_tap, slice = k_tile - tap_z * p.k_tiles_per_tap;
        const int z = patch.z * p.stride_z - p.padding_z + tap_z * p.dilation_z;
        tma_load(a.stage(), p.a, a.producer_acquire(HALO_BYTES), slice * TILE_K + tile.batch * p.a_group_stride,
                 patch.x - p.padding_x, patch.y - p.padding_y, z, patch.image);
        a.advance();
      }
    }
  }

  INLINE void produce_b(const Params& p, const TileScheduler& scheduler) {
    const int taps = p.taps_x * p.taps_y;
    WeightLoader loader(p, scheduler);
    int until_prefetch = imin(b.stages, taps * scheduler.k_tiles);
    for (int index = scheduler.first; index < scheduler.tiles; index += scheduler.stride) {
      loader.start(scheduler.tile(p, index));
      for (int k_tile = scheduler.first_k_tile; k_tile < scheduler.first_k_tile + scheduler.k_tiles; k_tile++) {
        const int tap_z = k_tile / p.k_tiles_per_tap, slice = k_tile - tap_z * p.k_tiles_per_tap;
        int k = tap_z * taps * p.b_tap_stride + slice * TILE_K;
        #pragma unroll 1
        for (int tap = 0; tap < taps; tap++, k += p.b_tap_stride, b.advance()) {
          loader.load(b.stage(), b.producer_acquire(B_BYTES), k);
          if (--until_prefetch == 0) loader.prefetch_next_weights();
        }
      }
    }
    if (MULTICAST > 1) b.producer_tail();
  }

  INLINE void skip_tiles(const Params& p, const TileScheduler& scheduler, int count) {
    a.advance(count * scheduler.k_tiles), b.advance(count * scheduler.k_tiles * p.taps_x * p.taps_y);
  }

  // As in gemm_wgmma_mainloop.cu, one tap's wgmmas are in flight while the next tap's are issued.
  INLINE void issue(Fragments& fragments, const Params& p, const TileScheduler& scheduler, int first_row) {
    constexpr int EIGHT_ROWS_BYTES = (BLOCK_X == 8 ? HALO_X : 8) * TILE_K_BYTES;
    const int steps = scheduler.k_tiles * p.taps_x * p.taps_y;
    __builtin_assume(steps > 0);
    int tap_x = 0, tap_y = 0;
    #pragma unroll 1
    for (int step = 0; step < steps; step++) {
      const bool starts_patch = (tap_x | tap_y) == 0;
      const u32 corner = a.stage() + (tap_y * p.dilation_y * HALO_X + tap_x * p.dilation_x) * TILE_K_BYTES;
      const u64 weights = smem_descriptor<TILE_K_BYTES>(b.stage());
      u64 pixels[MMAS_M];
      #pragma unroll
      for (int m = 0; m < MMAS_M; m++) {
        const u32 block = (u32)first_row / 64 + m;
        const u32 first_pixel = block / BLOCKS_X * BLOCK_Y * HALO_X + block % BLOCKS_X * BLOCK_X;
        pixels[m] = smem_descriptor<TILE_K_BYTES, EIGHT_ROWS_BYTES>(corner + first_pixel * TILE_K_BYTES);
      }
      if (starts_patch) a.consumer_wait();
      b.consumer_wait();
      wgmma_fence();
      #pragma unroll
      for (int k = 0; k < TILE_K_BYTES; k += 32) {
        #pragma unroll
        for (int m = 0; m < MMAS_M; m++) wgmma(fragments[m], pixels[m] + k / 16, weights + k / 16);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) b.consumer_release<MULTICAST>(b_in_flight);
      if (step > 0 && starts_patch) a.consumer_release(a_in_flight);
      a_in_flight = a.index, b_in_flight = b.index;
      b.advance();
      if (++tap_x == p.taps_x) tap_x = 0, tap_y++;
      if (tap_y == p.taps_y) tap_y = 0, a.advance();
    }
  }

  INLINE void release_last() const { a.consumer_release(a_in_flight), b.consumer_release<MULTICAST>(b_in_flight); }
};
