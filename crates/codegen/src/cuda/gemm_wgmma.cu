// A warp-specialized, persistent GEMM for Hopper.
//
// Two producer warps have TMA fill a pipeline of stages, one with A and one with B. Consumer warpgroups run wgmma
// on each stage, and then the epilogue. This file has those roles. The text before it is, in order:
//   gemm_wgmma_tiles.cu     the tile scheduler, and the loads of B
//   gemm_wgmma_mainloop.cu  the pipeline and the wgmmas; or conv_wgmma_mainloop.cu, for a convolution with a halo
//   gemm_wgmma_epilogue.cu  the epilogue, and split-K's reduction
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

constexpr int PING_PONG_BARRIER = 3;  // and 4

INLINE void consume(const Params& p, const TileScheduler& scheduler, Mainloop mainloop, const SplitKReduction& split_k,
                    int warp) {
  // Two for each warpgroup, since a fast warp may fill the next tile's while a slow one still reads.
  __shared__ ColumnTable tables[CONSUMERS][2];
  const int warpgroup = CONSUMERS > 1 ? warp / 4 : 0, first_row = PING_PONG ? 0 : warpgroup * MMAS_M * 64;

  int index = scheduler.first;
  if (PING_PONG) index += warpgroup * scheduler.stride, mainloop.skip_tiles(p, scheduler, warpgroup);
  for (int done = 0; index < p.tiles; index += (PING_PONG ? 2 : 1) * scheduler.stride, done++) {
    const Tile tile = scheduler.tile(p, index);
    Epilogue epilogue = {p, split_k, tile, TileRows(p, tile), first_row + warp % 4 * 16 + (int)(threadIdx.x % 32 / 4)};
    if (done == 0) pdl_wait();
    epilogue.prefetch();

    Fragments fragments = {};
    #pragma unroll
    for (auto& fragment : fragments) fence_registers(fragment);
    // In ping-pong, a consumer starts its mainloop when the other has issued its own.
    if (PING_PONG && index != scheduler.first) named_barrier_sync<PING_PONG_BARRIER, 256>(warpgroup);
    mainloop.issue(fragments, p, scheduler, first_row);
    if (PING_PONG && index + scheduler.stride < p.tiles) named_barrier_arrive<PING_PONG_BARRIER, 256>(1 - warpgroup);
    wgmma_wait<0>();
    #pragma unroll
    for (auto& fragment : fragments) fence_registers(fragment);
    mainloop.release_last();

    epilogue.store(fragments, tables[warpgroup][done % 2], warpgroup);
    if (SPLIT_K > 1) return;  // such a grid has a cluster for each tile
    if (PING_PONG) mainloop.skip_tiles(p, scheduler, 1);
  }
}

KERNEL(THREADS, CTAS_PER_SM) {
  __shared__ u64 mbarriers[Mainloop::MBARRIERS + 1];
  const Mbarrier first = {shared_address(mbarriers)}, received = first[Mainloop::MBARRIERS];
  const u32 smem = aligned_dynamic_smem();
  Mainloop mainloop(p, smem, first);
  const int warp = warp_index();
  if (threadIdx.x < MAX_STAGES) {
    mainloop.init_stage(threadIdx.x);
    if (SPLIT_K > 1 && threadIdx.x == 0) received.init(1);
    fence_mbarrier_init();
  }
  pdl_trigger();
  const TileScheduler scheduler(p);
  __syncthreads();
  if (MULTICAST > 1) cluster_sync();

  if (warp >= 4 * CONSUMERS) {
    if constexpr (SETMAXNREG) setmaxnreg_dec<40>();
    if (warp == 4 * CONSUMERS && elect_one()) mainloop.produce_a(p, scheduler);
    if (warp == 4 * CONSUMERS + 1 && elect_one()) mainloop.produce_b(p, scheduler);
    if (SPLIT_K > 1) __syncwarp(), cluster_sync();  // every thread takes part in the reduction's barrier
  } else {
    if constexpr (SETMAXNREG) setmaxnreg_inc<REGISTERS>();
    consume(p, scheduler, mainloop, {smem, received, SPLIT_K > 1 ? scheduler.rank : 0}, warp);
  }
}
