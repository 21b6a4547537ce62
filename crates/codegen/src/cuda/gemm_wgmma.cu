// A warp-specialized, persistent GEMM for Hopper.
//
// Two producer warps have TMA fill a pipeline of stages, one with A and one with B. Consumer warpgroups run wgmma
// on each stage, and then the epilogue. This file has those roles. The text before it is, in order:
//   intrinsics.cu           PDL
//   im2col.cu               where a convolution's rows and taps lie: Origin, Tap
//   epilogue.cu             Tile, and how vectors of accumulators reach the generated epilogue
//   sm90.cu                 Mbarrier, TMA, clusters and wgmma's descriptors
//   pipeline.cu             Pipeline: how producers and consumers pass stages to each other
//   gemm_wgmma_tiles.cu     the tile scheduler, and the loads of B
//   gemm_wgmma_mainloop.cu  the pipeline and the wgmmas; or conv_wgmma_mainloop.cu, for a convolution with a halo
//   gemm_wgmma_unpacker.cu  if the weights are packed: the warpgroup that takes the place of both producers
//   gemm_wgmma_epilogue.cu  the epilogue, and split-K's reduction
//
// The host (gemm/wgmma/mod.rs) defines `wgmma`, the members of Params, which it explains, and:
//   CONSUMERS       the consumer warpgroups: 1 or 2
//   MMAS_M, TILE_N  each consumer accumulates MMAS_M fragments of 64 x TILE_N
//   TILE_K_BYTES    the bytes of K in one stage (a K tile), which is also the swizzle's width
//   PING_PONG       the consumers take tiles in turns, so that one's epilogue overlaps the other's mainloop
//   MULTICAST       a cluster of this many CTAs along M, each of which loads a part of B's tile for all
//   SPLIT_K         a cluster of this many CTAs splits one tile's K
//   MAP_UNIT        the bytes of one element of the tensor maps
//   TRANSPOSES      whether an epilogue's vector is 8 rows of one column, so that a warp stores 32 columns of a row
//   CONSTANT_COLUMNS  whether the per-column values, such as a bias, are weights
//   SETMAXNREG      whether the producers keep only PRODUCER_REGISTERS, so that each consumer thread has REGISTERS
//   THREADS, CTAS_PER_SM, MAX_STAGES, IS_PACKED

constexpr int PING_PONG_BARRIER = 3;  // and 4
constexpr int BOTH_CONSUMERS = 2 * 128;

INLINE void consume(const Params& p, const TileScheduler& scheduler, Mainloop mainloop, const SplitKReduction& split_k,
                    int warp) {
  // Two for each warpgroup, since a fast warp may fill the next tile's while a slow one still reads.
  __shared__ ColumnTable tables[CONSUMERS][2];
  const int warpgroup = CONSUMERS > 1 ? warp / 4 : 0, first_row = PING_PONG ? 0 : warpgroup * MMAS_M * 64;

  int index = scheduler.first;
  if (PING_PONG) {
    index += warpgroup * scheduler.stride;
    mainloop.skip_tiles(p, scheduler, warpgroup);
  }
  // In a wgmma's fragment each warp has 16 rows, and four neighbouring lanes share one.
  const int own_row = first_row + warp % 4 * 16 + threadIdx.x % 32 / 4;
  for (int done = 0; index < scheduler.tiles; index += (PING_PONG ? 2 : 1) * scheduler.stride, done++) {
    const Tile tile = scheduler.tile(p, index);
    Epilogue epilogue = {p, split_k, tile, TileRows(p, tile), own_row};
    // A bias comes from DRAM, which takes as long as a short mainloop. A residual is written by an earlier kernel.
    if (CONSTANT_COLUMNS) epilogue.prefetch_columns();
    if (done == 0) pdl_wait();
    if (!CONSTANT_COLUMNS) epilogue.prefetch_columns();
    epilogue.prefetch_vectors();

    Fragments fragments = {};
    #pragma unroll
    for (auto& fragment : fragments) fence_registers(fragment);
    // In ping-pong, a consumer starts its mainloop when the other has issued its own.
    if (PING_PONG && index != scheduler.first) named_barrier_sync<PING_PONG_BARRIER, BOTH_CONSUMERS>(warpgroup);
    mainloop.issue(fragments, p, scheduler, first_row);
    const bool other_has_tile = PING_PONG && index + scheduler.stride < scheduler.tiles;
    if (other_has_tile) named_barrier_arrive<PING_PONG_BARRIER, BOTH_CONSUMERS>(1 - warpgroup);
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
  const Mbarrier of_stages = {shared_address(mbarriers)}, of_split_k = of_stages[Mainloop::MBARRIERS];
  const u32 smem = aligned_dynamic_smem();
  Mainloop mainloop(p, smem, of_stages);
  const int warp = warp_index();
  if (threadIdx.x == 128 * CONSUMERS) {
    prefetch_tensor_map(p.a);
#if !IS_PACKED
    prefetch_tensor_map(p.b);
#endif
  }
  if (threadIdx.x < MAX_STAGES) {
    mainloop.init_stage(threadIdx.x);
    if (SPLIT_K > 1 && threadIdx.x == 0) of_split_k.init(1);
    fence_mbarrier_init();
  }
  pdl_trigger();
  const TileScheduler scheduler(p);
  if (IS_LIVE && scheduler.first >= scheduler.tiles) return skip_cta();  // as does its whole cluster
  __syncthreads();
  if (MULTICAST > 1) cluster_sync();
  if (SPLIT_K > 1) cluster_arrive();

  if (warp >= 4 * CONSUMERS) {
    if constexpr (SETMAXNREG) setmaxnreg_dec<PRODUCER_REGISTERS>();
#if IS_PACKED
    produce_unpacked(p, scheduler, mainloop, warp == 4 * CONSUMERS);
#else
    if (warp == 4 * CONSUMERS && elect_one()) mainloop.produce_a(p, scheduler);
    if (warp == 4 * CONSUMERS + 1 && elect_one()) mainloop.produce_b(p, scheduler);
#endif
    if (SPLIT_K > 1) __syncwarp(), cluster_wait();  // no thread may exit between the barrier's halves
  } else {
    if constexpr (SETMAXNREG) setmaxnreg_inc<REGISTERS>();
    consume(p, scheduler, mainloop, {smem + p.pipeline_bytes, of_split_k, SPLIT_K > 1 ? scheduler.rank : 0}, warp);
  }
}
