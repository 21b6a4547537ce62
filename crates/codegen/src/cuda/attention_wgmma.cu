// FlashAttention-3's design, for Hopper: a persistent, warp-specialized kernel on TMA and wgmma.
//
// Each consumer warpgroup takes 64 queries, and all share K and V. A producer warp loads Q, K and V into three
// pipelines, in slices of 64 channels, and runs ahead from one tile of queries into the next.
//
// attention_wgmma_tiles.cu has the tile scheduler. Besides what attention_scores.cu and online_softmax.cu ask for,
// the host defines:
//   CONSUMERS   the consumer warpgroups: 1 to 3
//   PIPELINED   a tile's softmax overlaps the previous tile's P V, and several consumers ping-pong
//   SPLIT_KV    a cluster of this many CTAs splits the keys of one tile of queries
//   EVICTS_FIRST  whether the operands are streamed through L2, which they would not fit
//   SETMAXNREG  whether the producer gives up registers, so that each consumer thread has REGISTERS
//   QK_DIM, THREADS, CTAS_PER_SM, MAX_STAGES, and the wgmmas: wgmma_qk_first, wgmma_qk and wgmma_pv

constexpr int QK_SLICES = (QK_DIM + 63) / 64, V_SLICES = (TILE_V + 63) / 64;
constexpr int Q_SLICE_BYTES = TILE_Q * 128, KV_SLICE_BYTES = TILE_KV * 128;
constexpr int Q_BYTES = QK_SLICES * Q_SLICE_BYTES, K_BYTES = QK_SLICES * KV_SLICE_BYTES;
constexpr int V_BYTES = V_SLICES * KV_SLICE_BYTES;
constexpr int PING_PONG_BARRIER = 1;  // and one more for each further consumer
constexpr bool PING_PONG = PIPELINED && CONSUMERS > 1;

// What the producer finds out about a tile of queries, and hands on with its Q.
struct Job {
  KvRange range;
#if IS_PACKED
  Sequence sequence;  // without a length once the tiles have run out
  Tile tile;
#endif
};

struct Pipelines {
  Pipeline<Q_BYTES> q;
  Pipeline<K_BYTES> k;
  Pipeline<V_BYTES> v;
  Job* jobs;  // one for each stage of Q

  INLINE void hand_on(const Job& job) const { q.producer_wait(), jobs[q.index] = job; }

  // Once Q's stage is full. The lane that releases the stage for its warp also reads the job for it.
  INLINE Job take_job() const { return warp_uniform(threadIdx.x % 32 == 0 ? jobs[q.index] : Job{}); }
};

// The part of the keys that this CTA takes.
INLINE KvRange own_range(const Params& p, Tile tile, Sequence sequence) {
  KvRange range = kv_range(p, tile.batch, sequence, tile.row);
  const int first = range.first, count = range.end - first, rank = blockIdx.x % SPLIT_KV;
  range.first = first + count * rank / SPLIT_KV, range.end = first + count * (rank + 1) / SPLIT_KV;
  return range;
}

template <int SLICES, int BYTES>
INLINE void load_slices(Pipeline<BYTES>& pipeline, const TensorMap& map, int column, int row, int head, int sample) {
  const Mbarrier full = pipeline.producer_acquire(BYTES);
  #pragma unroll
  for (int slice = 0; slice < SLICES; slice++) {
    const u32 to = pipeline.stage() + slice * (BYTES / SLICES);
    tma_load<EVICTS_FIRST>(to, map, full, 2 * column + 128 * slice, row, head, sample);
  }
  pipeline.advance();
}

// A whole warp finds each tile's keys, and one of its threads issues the loads.
INLINE void produce(const Params& p, Pipelines pipelines) {
  const bool is_leader = elect_one();
  for (TileScheduler scheduler; scheduler.has_tile(p); scheduler.wave++) {
    const Tile tile = scheduler.tile(p);
    const Sequence sequence = scheduler.sequence;
    if (HAS_KEY_RANGES && scheduler.wave == 0) pdl_wait();  // an earlier kernel may have made the mask
    const KvRange range = own_range(p, tile, sequence);
    if (is_leader) {
      const int head = tile.batch % p.heads, kv_head = head / p.kv_group;
      if (!HAS_KEY_RANGES && scheduler.wave == 0) pdl_wait();
#if IS_PACKED
      // The maps are ragged: a sequence is placed so that it ends where its axis does, and TMA then gives zeros
      // for the rows after it. They belong to another sample, or are stale, and a zero weight would not cancel a NaN.
      const int first_row = p.kv_len - sequence.length, sample = sequence.start + sequence.length;
      pipelines.hand_on({range, sequence, tile});
#else
      const int first_row = 0, sample = tile.batch / p.heads;
      if (HAS_KEY_RANGES) pipelines.hand_on({range});
#endif
      load_slices<QK_SLICES>(pipelines.q, p.q, 0, first_row + tile.row, head, sample);
      #pragma unroll 1
      for (int key = range.first * TILE_KV; key < range.end * TILE_KV; key += TILE_KV) {
        load_slices<QK_SLICES>(pipelines.k, p.k, 0, first_row + key, kv_head, sample);
        load_slices<V_SLICES>(pipelines.v, p.v, tile.column, first_row + key, kv_head, sample);
      }
    }
    __syncwarp();
  }
  if (IS_PACKED && is_leader) pipelines.hand_on({}), pipelines.q.producer_acquire(0);
}

// One warpgroup's work on one tile of queries.
struct Consumer {
  Pipelines& pipelines;
  const int warpgroup;
  const Scorer scorer;
  const KvRange range;
  OnlineSoftmax softmax;
  Output o = {};

  INLINE void issue_qk(Scores& s) const {
    const u64 q = smem_descriptor<128>(pipelines.q.stage() + warpgroup * 64 * 128);
    const u64 k = smem_descriptor<128>(pipelines.k.stage());
    wgmma_fence();
    // One wgmma takes 16 channels, and a descriptor counts in units of 16 bytes.
    #pragma unroll
    for (int d = 0; d < QK_DIM; d += 16) {
      const u64 a = q + (d / 64 * Q_SLICE_BYTES + d % 64 * 2) / 16, b = k + (d / 64 * KV_SLICE_BYTES + d % 64 * 2) / 16;
      if (d == 0) wgmma_qk_first(s, a, b);
      else wgmma_qk(s, a, b);
    }
    wgmma_commit();
  }

  INLINE void issue_pv(Probabilities& probabilities) {
    const u64 v = smem_descriptor<128, 8 * 128, KV_SLICE_BYTES>(pipelines.v.stage());
    fence_registers(o), fence_registers(probabilities);
    pipelines.v.consumer_wait();
    wgmma_fence();
    #pragma unroll
    for (int key = 0; key < TILE_KV; key += 16) wgmma_pv(o, probabilities + key / 4, v + key * 128 / 16);
    wgmma_commit();
  }

  // Waits for Q K^T, while PENDING later groups of wgmmas run on, and takes the scores through the softmax.
  template <int PENDING> INLINE void softmax_step(Scores& s, int tile, const TileLoads& preloaded = {}) {
    wgmma_wait<PENDING>();
    fence_registers(s);
    pipelines.k.consumer_release_and_advance();
    softmax.exponentiate(s, scorer.apply(s, tile, range.is_edge(tile), preloaded));
  }

  INLINE void finish_pv(Probabilities& probabilities) {
    wgmma_wait<0>();
    fence_registers(o), fence_registers(probabilities);
    pipelines.v.consumer_release_and_advance();
  }

  // Other CTAs on the SM fill the tensor cores during a softmax.
  INLINE void serial_mainloop() {
    #pragma unroll 1
    for (int tile = range.first; tile < range.end; tile++) {
      const TileLoads preloaded = scorer.preload(tile, range.is_edge(tile));
      Scores s;
      Probabilities probabilities;
      pipelines.k.consumer_wait();
      issue_qk(s);
      softmax_step<0>(s, tile, preloaded);
      softmax.prepare_pv(s, probabilities, o);
      issue_pv(probabilities);
      finish_pv(probabilities);
    }
    pipelines.q.consumer_release_and_advance();
  }

  // Each turn issues this tile's Q K^T and the previous tile's P V. The consumers take turns, so that the others'
  // softmax runs meanwhile. A range is never empty without split-KV.
  INLINE void pipelined_mainloop() {
    Scores s;
    Probabilities probabilities;
    pipelines.k.consumer_wait();
    issue_qk(s);
    softmax_step<0>(s, range.first);
    softmax.prepare_pv(s, probabilities, o);
    #pragma unroll 1
    for (int tile = range.first + 1; tile < range.end; tile++) {
      pipelines.k.consumer_wait();
      if (PING_PONG) named_barrier_sync<PING_PONG_BARRIER, 256, CONSUMERS>(warpgroup);
      issue_qk(s);
      issue_pv(probabilities);
      if (PING_PONG) named_barrier_arrive<PING_PONG_BARRIER, 256, CONSUMERS>((warpgroup + 1) % CONSUMERS);
      softmax_step<1>(s, tile);
      fence_registers(s);  // or the exponentials could sink below the wait
      finish_pv(probabilities);
      softmax.prepare_pv(s, probabilities, o);
    }
    pipelines.q.consumer_release_and_advance();
    issue_pv(probabilities);
    finish_pv(probabilities);
  }

  // Split-KV's reduction: each CTA leaves its state in its own shared memory, where the pipelines were, and the
  // cluster's first CTA merges them. Only the threads with a query take part.
  INLINE void merge_splits(const Params& p) {
    constexpr int PACKS = TILE_V / 8 + 1;
    const u32 own = pipelines.q.smem + 16 * threadIdx.x, pitch = 16 * 128;
    const bool has_query = scorer.row < scorer.sequence.queries(p), is_first = blockIdx.x % SPLIT_KV == 0;
    const float statistics[4] = {softmax.row_max[0], softmax.row_max[1], softmax.row_sum[0], softmax.row_sum[1]};
    named_barrier_sync<PING_PONG_BARRIER, 128, 1>(0);
    #pragma unroll
    for (int i = 0; i < PACKS; i++) {
      if (has_query && !is_first) store_shared(own + i * pitch, i < PACKS - 1 ? o + 4 * i : statistics);
    }
    cluster_sync_ordered();
    for (int rank = 1; rank < SPLIT_KV && has_query && is_first; rank++) {
      Pack<float, 4> packs[PACKS];
      #pragma unroll
      for (int i = 0; i < PACKS; i++) packs[i] = load_from_cluster(in_cta(own + i * pitch, rank));
      const float* theirs = packs[PACKS - 1].words;
      softmax.merge(o, {theirs[0], theirs[1]}, {theirs[2], theirs[3]}, [&](int i) { return packs[i / 4].words[i % 4]; });
    }
    __syncwarp();
    cluster_sync_ordered();  // no CTA exits while the first still reads it
  }
};

INLINE void attend(const Params& p, Pipelines& pipelines, int warp, Tile tile, Sequence sequence, KvRange range) {
  const Scorer scorer = {p, tile.batch, tile.row + 16 * warp + (int)(threadIdx.x % 32 / 4), sequence};
  Consumer consumer = {pipelines, CONSUMERS > 1 ? warp / 4 : 0, scorer, range};
  if constexpr (PIPELINED) consumer.pipelined_mainloop();
  else consumer.serial_mainloop();
  if constexpr (SPLIT_KV > 1) consumer.merge_splits(p);
  if (blockIdx.x % SPLIT_KV == 0) consumer.softmax.store(p, tile.batch, sequence, scorer.row, tile.column, consumer.o);
}

INLINE void consume(const Params& p, Pipelines pipelines, int warp) {
  const int warpgroup = CONSUMERS > 1 ? warp / 4 : 0;
  if (PING_PONG && warpgroup == CONSUMERS - 1) named_barrier_arrive<PING_PONG_BARRIER, 256, CONSUMERS>(0);
#if IS_PACKED
  pdl_wait();
  while (true) {
    pipelines.q.consumer_wait();
    const Job job = pipelines.take_job();
    if (job.sequence.length == 0) break;
    attend(p, pipelines, warp, job.tile, job.sequence, job.range);
  }
#else
  for (TileScheduler scheduler; scheduler.has_tile(p); scheduler.wave++) {
    const Tile tile = scheduler.tile(p);
    if (scheduler.wave == 0) pdl_wait();
    pipelines.q.consumer_wait();
    attend(p, pipelines, warp, tile, {}, HAS_KEY_RANGES ? pipelines.take_job().range : own_range(p, tile, {}));
  }
#endif
  // The first consumer takes the turn that the last has offered, so that no barrier is left half reached.
  if (PING_PONG && warpgroup == 0) named_barrier_sync<PING_PONG_BARRIER, 256, CONSUMERS>(0);
}

KERNEL(THREADS, CTAS_PER_SM) {
  __shared__ u64 mbarriers[6 * MAX_STAGES];
  __shared__ Job jobs[2];
  const Mbarrier full = {shared_address(mbarriers)}, empty = full[3 * MAX_STAGES];
  const u32 q = aligned_dynamic_smem(), k = q + p.q_stages * Q_BYTES, v = k + p.stages * K_BYTES;
  const Pipelines pipelines = {{q, full, empty, p.q_stages},
                               {k, full[MAX_STAGES], empty[MAX_STAGES], p.stages},
                               {v, full[2 * MAX_STAGES], empty[2 * MAX_STAGES], p.stages},
                               jobs};
  const int warp = warp_index();
  if (threadIdx.x == 128 * CONSUMERS) prefetch_tensor_map(p.q), prefetch_tensor_map(p.k), prefetch_tensor_map(p.v);
  if (threadIdx.x < 3 * MAX_STAGES) {
    full[threadIdx.x].init(1);
    empty[threadIdx.x].init(4 * CONSUMERS);
    fence_mbarrier_init();
  }
  pdl_trigger();
  if (IS_LIVE && !TileScheduler{}.has_tile(p)) return skip_cta();  // as does its whole cluster
  __syncthreads();
  if (warp >= 4 * CONSUMERS) {
    if constexpr (SETMAXNREG) setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (warp == 4 * CONSUMERS) produce(p, pipelines);
    if (SPLIT_KV > 1) cluster_sync_ordered(), cluster_sync_ordered();  // as the consumers do when they merge
  } else {
    if constexpr (SETMAXNREG) setmaxnreg_inc<REGISTERS>();
    consume(p, pipelines, warp);
  }
}
