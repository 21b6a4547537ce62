// Flash attention on Hopper's `wgmma`. Each warpgroup takes 64 queries, and all share the keys and
// values, which one more warp has TMA bring in slices of 64 channels. A block goes from one
// tile of queries to the next, and the copies run ahead across that border.
// The host defines GROUPS, RESIDENT, MAX_STAGES, QK_DIM, start_keys, multiply_keys and multiply_values.

constexpr int KEY_SLICES = (QK_DIM + 63) / 64, VALUE_SLICES = WIDTH / 64;
constexpr int QUERY_SLICE_BYTES = GROUPS * 64 * 128, QUERY_BYTES = KEY_SLICES * QUERY_SLICE_BYTES;
constexpr int SLICE_BYTES = TILE_KV * 128, STAGE_BYTES = (KEY_SLICES + VALUE_SLICES) * SLICE_BYTES;

INLINE Tile tile_at(const Params& p, u32 index) {
  index = serpentine(index, p.tiles, p.backwards);
  const int batch = index / p.row_tiles;
  return {batch, ((int)index - batch * p.row_tiles) * 64 * GROUPS};
}

struct Ring {
  u32 memory;
  Mbarrier has_keys, has_values, empty;
  int slot = 0, phase = 0;

  INLINE u32 stage() const { return memory + slot * STAGE_BYTES; }

  // Two tiles' queries lie behind the stages. There are too few stages to reach a third.
  INLINE u32 queries(const Params& p, int count) const {
    return memory + p.stages * STAGE_BYTES + count % 2 * QUERY_BYTES;
  }

  INLINE void advance(const Params& p) {
    if (++slot == p.stages) slot = 0, phase ^= 1;
  }
};

INLINE void load(const Params& p, Ring ring) {
  prefetch_tensor_map(p.queries), prefetch_tensor_map(p.keys), prefetch_tensor_map(p.values);
  for (int index = blockIdx.x, count = 0; index < p.tiles; index += gridDim.x, count++) {
    const Tile tile = tile_at(p, index);
    const int sample = (u32)tile.batch / p.heads, head = tile.batch - sample * p.heads;
    if (count == 0) pdl_wait();
    #pragma unroll 1
    for (int key = 0; key < p.kv_len; key += TILE_KV, ring.advance(p)) {
      const Mbarrier has_keys = ring.has_keys[ring.slot], has_values = ring.has_values[ring.slot];
      ring.empty[ring.slot].wait(ring.phase ^ 1);
      has_keys.arrive_expect_tx(KEY_SLICES * SLICE_BYTES + (key == 0 ? QUERY_BYTES : 0));
      #pragma unroll
      for (int slice = 0; slice < KEY_SLICES; slice++) {
        const u32 queries = ring.queries(p, count) + slice * QUERY_SLICE_BYTES;
        if (key == 0) tma_load(queries, p.queries, has_keys, 128 * slice, tile.row, head, sample);
        tma_load(ring.stage() + slice * SLICE_BYTES, p.keys, has_keys, 128 * slice, key, head, sample);
      }
      has_values.arrive_expect_tx(VALUE_SLICES * SLICE_BYTES);
      #pragma unroll
      for (int slice = 0; slice < VALUE_SLICES; slice++) {
        const u32 values = ring.stage() + (KEY_SLICES + slice) * SLICE_BYTES;
        tma_load(values, p.values, has_values, 128 * slice, key, head, sample);
      }
    }
  }
}

INLINE void multiply_by_keys(float (&dots)[TILE_KV / 2], u32 queries, u32 stage) {
  wgmma_fence();
  #pragma unroll
  for (int k = 0; k < (QK_DIM + 15) / 16; k++) {
    const u64 own = smem_descriptor<128>(queries) + k / 4 * (QUERY_SLICE_BYTES / 16) + k % 4 * 2;
    const u64 keys = smem_descriptor<128>(stage) + k / 4 * (SLICE_BYTES / 16) + k % 4 * 2;
    if (k == 0) start_keys(dots, own, keys);
    else multiply_keys(dots, own, keys);
  }
  wgmma_commit();
  wgmma_wait<0>();
  fence_registers(dots);
}

INLINE void multiply_by_values(float (&acc)[WIDTH / 2], u32 (&weights)[TILE_KV / 4], u32 stage) {
  const u64 values = smem_descriptor<128>(stage + KEY_SLICES * SLICE_BYTES);
  fence_registers(acc), fence_registers(weights);
  wgmma_fence();
  #pragma unroll
  for (int i = 0; i < TILE_KV / 16 * VALUE_SLICES; i++) {
    const int k = i / VALUE_SLICES, slice = i % VALUE_SLICES;
    multiply_values(acc + 32 * slice, weights + 4 * k, values + slice * (SLICE_BYTES / 16) + k * 128);
  }
  wgmma_commit();
  wgmma_wait<0>();
  fence_registers(acc);
}

INLINE void attend(const Params& p, Ring ring, int warp) {
  pdl_wait();
  for (int index = blockIdx.x, count = 0; index < p.tiles; index += gridDim.x, count++) {
    const Tile tile = tile_at(p, index);
    const u32 queries = ring.queries(p, count) + warp / 4 * 64 * 128;
    Softmax softmax = {tile.batch, tile.row + 16 * warp + (int)threadIdx.x % 32 / 4};
    float acc[WIDTH / 2] = {};
    each_step(p, [&](int step, auto whole) {
      const Masks masks = softmax.fetch<whole.IS_SET>(p, step * TILE_KV);
      float dots[TILE_KV / 2];
      u32 weights[TILE_KV / 4];
      ring.has_keys[ring.slot].wait(ring.phase);
      multiply_by_keys(dots, queries, ring.stage());
      softmax.weigh<whole.IS_SET>(p, step * TILE_KV, masks, dots, weights, acc);
      ring.has_values[ring.slot].wait(ring.phase);
      multiply_by_values(acc, weights, ring.stage());
      if (threadIdx.x % 32 == 0) ring.empty[ring.slot].arrive();
      ring.advance(p);
    });
    softmax.finish(p, acc);
  }
}

KERNEL(128 * GROUPS + 32, RESIDENT) {
  __shared__ u64 barriers[3 * MAX_STAGES];
  const Mbarrier first = {shared_address(barriers)};
  const Ring ring = {aligned_dynamic_smem(), first, first[MAX_STAGES], first[2 * MAX_STAGES]};
  const int warp = warp_index();
  if (threadIdx.x < p.stages) {
    ring.has_keys[threadIdx.x].init(1);
    ring.has_values[threadIdx.x].init(1);
    ring.empty[threadIdx.x].init(4 * GROUPS);
    fence_mbarrier_init();
  }
  pdl_trigger();
  __syncthreads();
  if (warp < 4 * GROUPS) attend(p, ring, warp);
  else if (elect_one()) load(p, ring);
}
