// Flash attention on Hopper's `wgmma`. Each warpgroup takes 64 queries, and all share the keys and
// values, which the copy engine brings in slices of 64 channels.
// The host defines GROUPS, RESIDENT, MOST_STAGES, CHANNELS, start_keys, multiply_keys and multiply_values.

constexpr int KEY_SLICES = (CHANNELS + 63) / 64, VALUE_SLICES = WIDTH / 64;
constexpr int QUERY_SLICE_BYTES = GROUPS * 64 * 128, SLICE_BYTES = KEYS * 128;
constexpr int STAGE_BYTES = (KEY_SLICES + VALUE_SLICES) * SLICE_BYTES;

KERNEL(128 * GROUPS, RESIDENT) {
  __shared__ u64 barriers[3 * MOST_STAGES];
  const Barrier has_keys = {shared_address(barriers)}, has_values = has_keys[MOST_STAGES], empty = has_values[MOST_STAGES];
  const u32 queries = tile_memory(), ring = queries + KEY_SLICES * QUERY_SLICE_BYTES;
  const int warp = warp_number(), steps = (p.length + KEYS - 1) / KEYS;
  const int batch = blockIdx.x / p.row_tiles, first_row = blockIdx.x % p.row_tiles * 64 * GROUPS;
  const int sample = batch / p.heads, head = batch % p.heads;

  auto load_step = [&](int step, int slot) {
    const u32 stage = ring + slot * STAGE_BYTES;
    has_keys[slot].expect(KEY_SLICES * (SLICE_BYTES + (step == 0 ? QUERY_SLICE_BYTES : 0)));
    #pragma unroll
    for (int slice = 0; slice < KEY_SLICES; slice++) {
      if (step == 0) copy_tile(queries + slice * QUERY_SLICE_BYTES, p.queries, has_keys, 128 * slice, first_row, head, sample);
      copy_tile(stage + slice * SLICE_BYTES, p.keys, has_keys[slot], 128 * slice, step * KEYS, head, sample);
    }
    has_values[slot].expect(VALUE_SLICES * SLICE_BYTES);
    #pragma unroll
    for (int slice = 0; slice < VALUE_SLICES; slice++) {
      copy_tile(stage + (KEY_SLICES + slice) * SLICE_BYTES, p.values, has_values[slot], 128 * slice, step * KEYS, head, sample);
    }
  };

  if (threadIdx.x < p.stages) {
    has_keys[threadIdx.x].init(1), has_values[threadIdx.x].init(1), empty[threadIdx.x].init(4 * GROUPS);
    publish_barriers();
  }
  if (threadIdx.x == 32) prefetch_map(p.queries), prefetch_map(p.keys), prefetch_map(p.values);
  admit_next_kernel();
  __syncthreads();
  await_previous_kernel();
  if (warp == 0 && is_elected()) {
    for (int step = 0; step < p.stages; step++) load_step(step, step);
  }
  __syncwarp();

  Softmax softmax = {batch, first_row + 16 * warp + (int)threadIdx.x % 32 / 4};
  float sums[WIDTH / 2] = {};
  int slot = 0, phase = 0;
  each_step(p, [&](int step, auto whole) {
    const u32 stage = ring + slot * STAGE_BYTES;
    const Masks masks = softmax.fetch<whole.IS_SET>(p, step * KEYS);
    float dots[KEYS / 2];
    has_keys[slot].wait(phase);
    begin_multiplies();
    #pragma unroll
    for (int k = 0; k < (CHANNELS + 15) / 16; k++) {
      const u64 own = tile_descriptor<128>(queries + k / 4 * QUERY_SLICE_BYTES + warp / 4 * 64 * 128) + k % 4 * 2;
      const u64 keys = tile_descriptor<128>(stage + k / 4 * SLICE_BYTES) + k % 4 * 2;
      if (k == 0) start_keys(dots, own, keys);
      else multiply_keys(dots, own, keys);
    }
    commit_multiplies();
    await_multiplies<0>();
    pin(dots);

    // The stage before this one is refilled late, so that the other warpgroups are likely done with it.
    if (step > 0 && step - 1 + p.stages < steps && warp == 0 && is_elected()) {
      const int before = slot == 0 ? p.stages - 1 : slot - 1;
      empty[before].wait(slot == 0 ? phase ^ 1 : phase);
      load_step(step - 1 + p.stages, before);
    }
    __syncwarp();

    u32 weights[KEYS / 4];
    softmax.weigh<whole.IS_SET>(p, step * KEYS, masks, dots, weights, sums);
    has_values[slot].wait(phase);
    pin(sums), pin(weights);
    begin_multiplies();
    #pragma unroll
    for (int i = 0; i < KEYS / 16 * VALUE_SLICES; i++) {
      const int k = i / VALUE_SLICES, slice = i % VALUE_SLICES;
      const u32 values = stage + (KEY_SLICES + slice) * SLICE_BYTES + k * 16 * 128;
      multiply_values(sums + 32 * slice, weights + 4 * k, tile_descriptor<128>(values));
    }
    commit_multiplies();
    await_multiplies<0>();
    pin(sums);
    if (threadIdx.x % 32 == 0) empty[slot].arrive();
    if (++slot == p.stages) slot = 0, phase ^= 1;
  });
  softmax.finish(p, sums);
}
