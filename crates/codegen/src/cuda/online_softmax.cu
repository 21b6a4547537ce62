// The running softmax of flash attention, on the fragments that both kinds of tensor core share: of
// every 8 columns a thread holds one pair, in a row and in the row 8 below.
// The host defines TILE_KV (of one step), WIDTH (the padded columns of the values), Operand,
// ZERO_IF_MASKED, and for SCORE_ACCESS keys at a time ScoreLoads, score_load and score.

// A row's row_max may lag this far behind its greatest score. Weights then reach 148, which any float
// holds as well as it holds 1, and the acc seldom need rescaling.
constexpr float SLACK = 5;

struct Masks { ScoreLoads parts[TILE_KV / 2 / SCORE_ACCESS]; };

struct Softmax {
  int batch, row;
  float row_max[2] = {-INFINITE, -INFINITE}, row_sum[2] = {};

  // The key, from the step's first, of the i-th value in a fragment.
  static INLINE int key_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

  INLINE int row_of(const Params& p, int i) const { return imin(row + i / 2 % 2 * 8, p.rows - 1); }

  template <bool IS_WHOLE> static INLINE u32 run_of(const Params& p, int key) {
    return (u32)(IS_WHOLE ? key : imin(key, p.kv_len - SCORE_ACCESS)) / SCORE_ACCESS;
  }

  template <bool IS_WHOLE> INLINE Masks fetch(const Params& p, int first_key) const {
    Masks masks;
    #pragma unroll
    for (int i = 0; i < TILE_KV / 2; i += SCORE_ACCESS) {
      masks.parts[i / SCORE_ACCESS] = score_load(p, batch, row_of(p, i), run_of<IS_WHOLE>(p, first_key + key_of(i)));
    }
    return masks;
  }

  // What is subtracted from a row's scores.
  INLINE float shift(int lower) const { return row_max[lower] == -INFINITE ? 0 : row_max[lower]; }

  INLINE void raise_peaks(float (&latest)[2], float (&acc)[WIDTH / 2]) {
    float decays[2];
    #pragma unroll
    for (int lower = 0; lower < 2; lower++) {
      const float earlier = row_max[lower];
      latest[lower] = fmaxf(latest[lower], __shfl_xor_sync(~0u, latest[lower], 1));
      row_max[lower] = fmaxf(latest[lower], __shfl_xor_sync(~0u, latest[lower], 2));
      decays[lower] = fast_exp(earlier - shift(lower));
      row_sum[lower] *= decays[lower];
    }
    #pragma unroll
    for (int i = 0; i < WIDTH / 2; i++) acc[i] *= decays[i / 2 % 2];
  }

  // Turns dot products into weights, packed as the next product's operand.
  template <bool IS_WHOLE>
  INLINE void weigh(const Params& p, int first_key, const Masks& masks, float (&dots)[TILE_KV / 2],
                    u32 (&weights)[TILE_KV / 4], float (&acc)[WIDTH / 2]) {
    float latest[2] = {row_max[0], row_max[1]};
    #pragma unroll
    for (int i = 0; i < TILE_KV / 2; i++) {
      const int key = first_key + key_of(i);
      if (i % SCORE_ACCESS == 0) {
        score(p, batch, row_of(p, i), run_of<IS_WHOLE>(p, key), dots + i, masks.parts[i / SCORE_ACCESS]);
      }
      if (!IS_WHOLE && key >= p.kv_len) dots[i] = -INFINITE;
      latest[i / 2 % 2] = fmaxf(latest[i / 2 % 2], dots[i]);
    }
    if (__any_sync(~0u, (latest[0] > row_max[0] + SLACK) | (latest[1] > row_max[1] + SLACK))) raise_peaks(latest, acc);

    float shifts[2] = {shift(0), shift(1)};
    // Scaling and shifting in one instruction is not exact enough where a mask made a whole row huge.
    if (__any_sync(~0u, fmaxf(fabsf(shifts[0]), fabsf(shifts[1])) > 512)) {
      #pragma unroll
      for (int i = 0; i < TILE_KV / 2; i++) dots[i] -= shifts[i / 2 % 2];
      shifts[0] = shifts[1] = 0;
      __syncwarp();
    }
    #pragma unroll
    for (int i = 0; i < TILE_KV / 4; i++) {
      const float offset = shifts[i % 2] * -LOG2_E;
      const float first = fast_exp2(fmaf(dots[2 * i], LOG2_E, offset));
      const float second = fast_exp2(fmaf(dots[2 * i + 1], LOG2_E, offset));
      row_sum[i % 2] += first + second;
      weights[i] = narrow(Operand{}, first, second);
    }
  }

  INLINE void finish(const Params& p, const float (&acc)[WIDTH / 2]) const {
    const int quarter = threadIdx.x % 4;
    #pragma unroll
    for (int lower = 0; lower < 2; lower++) {
      float row_sum_all = row_sum[lower] + __shfl_xor_sync(~0u, row_sum[lower], 1);
      row_sum_all += __shfl_xor_sync(~0u, row_sum_all, 2);
      const float scale = fast_reciprocal(row_sum_all);
      #pragma unroll
      for (int group = 0; group < WIDTH / 32; group++) {
        float run[VEC];
        take_vector(run, acc, group, lower);
        // Four lanes transpose their pairs, so that each has 8 neighbouring columns.
        #pragma unroll
        for (int i = 0; i < 2 * VEC; i++) {
          const int distance = i / VEC + 1, low = i % VEC, high = low + 2 * distance;
          if (low & 2 * distance) continue;
          const bool is_upper = quarter & distance;
          const float received = __shfl_xor_sync(~0u, is_upper ? run[low] : run[high], distance);
          run[low] = is_upper ? received : run[low];
          run[high] = is_upper ? run[high] : received;
        }
        #pragma unroll
        for (float& value : run) value = ZERO_IF_MASKED && !(row_sum_all > 0) ? 0 : value * scale;
        const int y = row + 8 * lower, x = 32 * group + VEC * quarter;
        store_vector(p, batch, y, x, run, load_vector(p, batch, y, x));
      }
    }
  }
};

template <bool VALUE> struct Flag { static constexpr bool IS_SET = VALUE; };

// Calls `step(number, flag)` for each step; the flag says whether all its keys exist.
template <class Step> INLINE void each_step(const Params& p, Step step) {
  #pragma unroll 1
  for (int number = 0; number < p.kv_len / TILE_KV; number++) step(number, Flag<true>{});
  if (p.kv_len % TILE_KV) step(p.kv_len / TILE_KV, Flag<false>{});
}
