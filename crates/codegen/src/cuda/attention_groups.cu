// Flash attention on Hopper's `wgmma`. Each warpgroup takes 64 queries, and all share the keys and
// values, which one more warp has the copy engine bring in slices of 64 channels. A block goes from one
// tile of queries to the next, and the copies run ahead across that border.
// The host defines GROUPS, RESIDENT, MOST_STAGES, CHANNELS, start_keys, multiply_keys and multiply_values.

constexpr int KEY_SLICES = (CHANNELS + 63) / 64, VALUE_SLICES = WIDTH / 64;
constexpr int QUERY_SLICE_BYTES = GROUPS * 64 * 128, QUERY_BYTES = KEY_SLICES * QUERY_SLICE_BYTES;
constexpr int SLICE_BYTES = KEYS * 128, STAGE_BYTES = (KEY_SLICES + VALUE_SLICES) * SLICE_BYTES;

INLINE Tile tile_at(const Params& p, u32 index) {
  index = in_turn(index, p.tiles, p.backwards);
  const int batch = index / p.row_tiles;
  return {batch, ((int)index - batch * p.row_tiles) * 64 * GROUPS};
}

struct Ring {
  u32 memory;
  Barrier has_keys, has_values, empty;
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
  prefetch_map(p.queries), prefetch_map(p.keys), prefetch_map(p.values);
  for (int index = blockIdx.x, count = 0; index < p.tiles; index += gridDim.x, count++) {
    const Tile tile = tile_at(p, index);
    const int sample = (u32)tile.batch / p.heads, head = tile.batch - sample * p.heads;
    if (count == 0) await_previous_kernel();
    #pragma unroll 1
    for (int key = 0; key < p.length; key += KEYS, ring.advance(p)) {
      const Barrier has_keys = ring.has_keys[ring.slot], has_values = ring.has_values[ring.slot];
      ring.empty[ring.slot].wait(ring.phase ^ 1);
      has_keys.expect(KEY_SLICES * SLICE_BYTES + (key == 0 ? QUERY_BYTES : 0));
      #pragma unroll
      for (int slice = 0; slice < KEY_SLICES; slice++) {
        const u32 queries = ring.queries(p, count) + slice * QUERY_SLICE_BYTES;
        if (key == 0) copy_tile(queries, p.queries, has_keys, 128 * slice, tile.row, head, sample);
        copy_tile(ring.stage() + slice * SLICE_BYTES, p.keys, has_keys, 128 * slice, key, head, sample);
      }
      has_values.expect(VALUE_SLICES * SLICE_BYTES);
      #pragma unroll
      for (int slice = 0; slice < VALUE_SLICES; slice++) {
        const u32 values = ring.stage() + (KEY_SLICES + slice) * SLICE_BYTES;
        copy_tile(values, p.values, has_values, 128 * slice, key, head, sample);
      }
    }
  }
}

INLINE void multiply_by_keys(float (&dots)[KEYS / 2], u32 queries, u32 stage) {
  begin_multiplies();
  #pragma unroll
  for (int k = 0; k < (CHANNELS + 15) / 16; k++) {
    const u64 own = tile_descriptor<128>(queries) + k / 4 * (QUERY_SLICE_BYTES / 16) + k % 4 * 2;
    const u64 keys = tile_descriptor<128>(stage) + k / 4 * (SLICE_BYTES / 16) + k % 4 * 2;
    if (k == 0) start_keys(dots, own, keys);
    else multiply_keys(dots, own, keys);
  }
  commit_multiplies();
  await_multiplies<0>();
  pin(dots);
}

INLINE void multiply_by_values(float (&sums)[WIDTH / 2], u32 (&weights)[KEYS / 4], u32 stage) {
  const u64 values = tile_descriptor<128>(stage + KEY_SLICES * SLICE_BYTES);
  pin(sums), pin(weights);
  begin_multiplies();
  #pragma unroll
  for (int i = 0; i < KEYS / 16 * VALUE_SLICES; i++) {
    const int k = i / VALUE_SLICES, slice = i % VALUE_SLICES;
    multiply_values(sums + 32 * slice, weights + 4 * k, values + slice * (SLICE_BYTES / 16) + k * 128);
  }
  commit_multiplies();
  await_multiplies<0>();
  pin(sums);
}

INLINE void attend(const Params& p, Ring ring, int warp) {
  await_previous_kernel();
  for (int index = blockIdx.x, count = 0; index < p.tiles; index += gridDim.x, count++) {
    const Tile tile = tile_at(p, index);
    const u32 queries = ring.queries(p, count) + warp / 4 * 64 * 128;
    Softmax softmax = {tile.batch, tile.row + 16 * warp + (int)threadIdx.x % 32 / 4};
    float sums[WIDTH / 2] = {};
    each_step(p, [&](int step, auto whole) {
      const Masks masks = softmax.fetch<whole.IS_SET>(p, step * KEYS);
      float dots[KEYS / 2];
      u32 weights[KEYS / 4];
      ring.has_keys[ring.slot].wait(ring.phase);
      multiply_by_keys(dots, queries, ring.stage());
      softmax.weigh<whole.IS_SET>(p, step * KEYS, masks, dots, weights, sums);
      ring.has_values[ring.slot].wait(ring.phase);
      multiply_by_values(sums, weights, ring.stage());
      if (threadIdx.x % 32 == 0) ring.empty[ring.slot].arrive();
      ring.advance(p);
    });
    softmax.finish(p, sums);
  }
}

KERNEL(128 * GROUPS + 32, RESIDENT) {
  __shared__ u64 barriers[3 * MOST_STAGES];
  const Barrier first = {shared_address(barriers)};
  const Ring ring = {tile_memory(), first, first[MOST_STAGES], first[2 * MOST_STAGES]};
  const int warp = warp_number();
  if (threadIdx.x < p.stages) {
    ring.has_keys[threadIdx.x].init(1);
    ring.has_values[threadIdx.x].init(1);
    ring.empty[threadIdx.x].init(4 * GROUPS);
    publish_barriers();
  }
  admit_next_kernel();
  __syncthreads();
  if (warp < 4 * GROUPS) attend(p, ring, warp);
  else if (is_elected()) load(p, ring);
}
