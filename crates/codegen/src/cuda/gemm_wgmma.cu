// A warp-specialized, persistent GEMM for Hopper. A convolution is an implicit GEMM, through TMA's im2col mode.
//
// Two producer warps have TMA fill a pipeline of stages, one with A and one with B. Consumer warpgroups run wgmma
// on each stage, and then the epilogue. gemm_wgmma_tiles.cu has the tile scheduler, and gemm_wgmma_epilogue.cu
// the epilogue and split-K's reduction.
//
// The host (gemm/wgmma/mod.rs) defines `wgmma`, the members of Params, and:
//   CONSUMERS       the consumer warpgroups: 1 or 2
//   MMAS_M, TILE_N  each consumer accumulates MMAS_M fragments of 64 x TILE_N
//   TILE_K_BYTES    the bytes of K in one stage (a K tile), which is also the swizzle's width
//   PING_PONG       the consumers take tiles in turns, so that one's epilogue overlaps the other's mainloop
//   MULTICAST       a cluster of this many CTAs along M, each of which loads a part of B's tile for all
//   SPLIT_K         a cluster of this many CTAs splits one tile's K
//   MAP_UNIT        the bytes of one element of the tensor maps
//   COLUMN_STRIDE   the distance between the columns of an epilogue vector
//   SETMAXNREG      whether the producers give up registers, so that each consumer thread has REGISTERS
//   THREADS, CTAS_PER_SM, MAX_STAGES

constexpr int A_BYTES = TILE_M * TILE_K_BYTES, B_BYTES = TILE_N * TILE_K_BYTES;
constexpr int TILE_K = TILE_K_BYTES / MAP_UNIT;  // as the tensor maps count
constexpr int PING_PONG_BARRIER = 3;             // and 4

// Each stage holds a K tile of A, and then one of B.
typedef Pipeline<A_BYTES + B_BYTES> Stages;

// K runs over the filter's taps, and within each tap over the channels. A matmul has one tap.
INLINE void produce_a(const Params& p, const TileScheduler& scheduler, Stages pipeline) {
  prefetch_tensor_map(p.a);
  const int first_tap = scheduler.first_k_tile / p.k_tiles_per_tap;
  const int first_in_tap = scheduler.first_k_tile % p.k_tiles_per_tap;
  const int first_tap_x = first_tap % p.taps_x * p.dilation_x, first_tap_y = first_tap / p.taps_x * p.dilation_y;
  for (int index = scheduler.first; index < p.tiles; index += scheduler.stride) {
    const Tile tile = scheduler.tile(p, index);
    // The filter's corner at the tile's first output pixel. A multicast partner's tile may lie beyond M.
    const u32 row = tile.row < p.rows ? tile.row : 0, line = row / p.output_x, image = line / p.output_y;
    const int x = (row - line * p.output_x) * p.stride_x - p.padding_x;
    const int y = (line - image * p.output_y) * p.stride_y - p.padding_y;
    if (index == scheduler.first) pdl_wait();

    int in_tap = first_in_tap, tap_x = first_tap_x, tap_y = first_tap_y;
    for (int k_tile = 0; k_tile < scheduler.k_tiles; k_tile++) {
      const Mbarrier full = pipeline.producer_acquire(A_BYTES);
      const int channel = in_tap * TILE_K + tile.batch * p.a_group_stride;
      if (p.is_im2col) tma_load_im2col(pipeline.stage(), p.a, full, channel, x, y, image, tap_x, tap_y);
      else tma_load(pipeline.stage(), p.a, full, channel, row, tile.batch);
      pipeline.advance();
      if (++in_tap < p.k_tiles_per_tap) continue;
      in_tap = 0;
      if ((tap_x += p.dilation_x) == p.taps_x * p.dilation_x) tap_x = 0, tap_y += p.dilation_y;
    }
  }
}

// Brings this CTA's share of the next GEMM's weights into L2.
INLINE void prefetch_next_weights(const Params& p) {
  constexpr int PIECE = 8192;
  for (i64 at = blockIdx.x * PIECE; at < p.next_weights_bytes; at += gridDim.x * PIECE) {
    prefetch_to_l2(p.next_weights + at, minimum<i64>(PIECE, p.next_weights_bytes - at));
  }
}

// Constant weights are loaded without waiting for the kernel before.
INLINE void produce_b(const Params& p, const TileScheduler& scheduler, Stages pipeline) {
  prefetch_tensor_map(p.b);
  if (!p.b_is_constant) pdl_wait();
  const int first_tap = scheduler.first_k_tile / p.k_tiles_per_tap;
  const int first_in_tap = scheduler.first_k_tile % p.k_tiles_per_tap;
  const int part = scheduler.rank % MULTICAST;
  int until_prefetch = imin(pipeline.stages, scheduler.k_tiles);  // our own first stages go first
  for (int index = scheduler.first; index < p.tiles; index += scheduler.stride) {
    const Tile tile = scheduler.tile(p, index);
    const int column_group = tile.batch * p.column_groups_per_batch + (tile.column + part * (TILE_N / MULTICAST)) / 32;

    int in_tap = first_in_tap, tap_start = first_tap * p.b_tap_stride;
    for (int k_tile = 0; k_tile < scheduler.k_tiles; k_tile++) {
      const u32 to = pipeline.stage() + A_BYTES + part * (B_BYTES / MULTICAST);
      const Mbarrier full = pipeline.producer_acquire(B_BYTES);
      // The map's three middle axes permute the columns of a group, which is always loaded whole.
      tma_load<MULTICAST>(to, p.b, full, tap_start + in_tap * TILE_K, 0, 0, 0, column_group);
      pipeline.advance();
      if (++in_tap == p.k_tiles_per_tap) in_tap = 0, tap_start += p.b_tap_stride;
      if (--until_prefetch == 0) prefetch_next_weights(p);
    }
  }
  if (MULTICAST > 1) pipeline.producer_tail();
}

// Issues a tile's wgmmas, on the rows from `first_row` on. One K tile's are in flight while the next's are issued,
// so the last are still running on return; the result is the stage that they read, for the caller to release.
INLINE int mainloop(Fragments& fragments, Stages& pipeline, int k_tiles, int first_row) {
  // A path around the loop can make ptxas serialize the wgmmas.
  __builtin_assume(k_tiles > 0);
  int in_flight = 0;
  #pragma unroll 1
  for (int k_tile = 0; k_tile < k_tiles; k_tile++) {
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
    wgmma_wait<1>();
    if (k_tile > 0) pipeline.consumer_release<MULTICAST>(in_flight);
    in_flight = pipeline.index;
    pipeline.advance();
  }
  return in_flight;
}

INLINE void consume(const Params& p, const TileScheduler& scheduler, Stages pipeline, Mbarrier received, int warp) {
  // Two for each warpgroup, since a fast warp may fill the next tile's while a slow one still reads.
  __shared__ ColumnTable tables[CONSUMERS][2];
  const int warpgroup = CONSUMERS > 1 ? warp / 4 : 0, first_row = PING_PONG ? 0 : warpgroup * MMAS_M * 64;
  const SplitKReduction split_k = {pipeline.smem, received, SPLIT_K > 1 ? scheduler.rank : 0};

  int index = scheduler.first;
  if (PING_PONG) index += warpgroup * scheduler.stride, pipeline.advance(warpgroup * scheduler.k_tiles);
  for (int done = 0; index < p.tiles; index += (PING_PONG ? 2 : 1) * scheduler.stride, done++) {
    Epilogue epilogue = {p, split_k, scheduler.tile(p, index), first_row + warp % 4 * 16 + (int)(threadIdx.x % 32 / 4)};
    if (done == 0) pdl_wait();
    epilogue.prefetch();

    Fragments fragments = {};
    #pragma unroll
    for (auto& fragment : fragments) fence_registers(fragment);
    // In ping-pong, a consumer starts its mainloop when the other has issued its own.
    if (PING_PONG && index != scheduler.first) named_barrier_sync<PING_PONG_BARRIER, 256>(warpgroup);
    const int last_stage = mainloop(fragments, pipeline, scheduler.k_tiles, first_row);
    if (PING_PONG && index + scheduler.stride < p.tiles) named_barrier_arrive<PING_PONG_BARRIER, 256>(1 - warpgroup);
    wgmma_wait<0>();
    #pragma unroll
    for (auto& fragment : fragments) fence_registers(fragment);
    pipeline.consumer_release<MULTICAST>(last_stage);

    epilogue.store(fragments, tables[warpgroup][done % 2], warpgroup);
    if (SPLIT_K > 1) return;  // such a grid has a cluster for each tile
    if (PING_PONG) pipeline.advance(scheduler.k_tiles);  // past the other consumer's tile
  }
}

KERNEL(THREADS, CTAS_PER_SM) {
  __shared__ u64 mbarriers[2 * MAX_STAGES + 1];
  const Mbarrier full = {shared_address(mbarriers)}, empty = full[MAX_STAGES], received = empty[MAX_STAGES];
  const int warp = warp_index();
  if (threadIdx.x < p.stages) {
    full[threadIdx.x].init(2);                                    // the two producers
    empty[threadIdx.x].init(4 * CONSUMERS_PER_TILE * MULTICAST);  // every warp that reads the stage
    if (SPLIT_K > 1 && threadIdx.x == 0) received.init(1);
    fence_mbarrier_init();
  }
  pdl_trigger();
  const TileScheduler scheduler(p);
  const Stages pipeline = {aligned_dynamic_smem(), full, empty, p.stages};
  __syncthreads();
  if (MULTICAST > 1) cluster_sync();

  if (warp >= 4 * CONSUMERS) {
    if constexpr (SETMAXNREG) setmaxnreg_dec<40>();
    if (warp == 4 * CONSUMERS && elect_one()) produce_a(p, scheduler, pipeline);
    if (warp == 4 * CONSUMERS + 1 && elect_one()) produce_b(p, scheduler, pipeline);
    if (SPLIT_K > 1) __syncwarp(), cluster_sync();  // every thread takes part in the reduction's barrier
  } else {
    if constexpr (SETMAXNREG) setmaxnreg_inc<REGISTERS>();
    consume(p, scheduler, pipeline, received, warp);
  }
}
