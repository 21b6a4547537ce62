// FlashAttention's online softmax, on the fragments of attention_scores.cu.
// The host defines TILE_V (the columns of V that a CTA computes), Operand and ZERO_IF_MASKED.

// P, packed as the A operand of P V.
constexpr int PER_WORD = 4 / sizeof(Operand);
typedef u32 Probabilities[TILE_KV / 2 / PER_WORD];
typedef float Output[TILE_V / 2];

// A row's max may lag this far behind its greatest score. Weights then reach 148, which any float holds as well as
// it holds 1, and the output seldom needs rescaling.
constexpr float MAX_LAG = 5;

// The state of a thread's two rows. The row sums are partial: a row lies in four threads.
struct OnlineSoftmax {
  float row_max[2] = {-INFINITE, -INFINITE}, row_sum[2] = {}, rescale[2] = {};
  bool must_rescale = false, is_huge = false;  // the same in a whole warp

  // What is subtracted from a row's scores.
  static INLINE float shift(float max) { return max == -INFINITE ? 0 : max; }

  // Replaces `scale * s` by its exponential, less the row max.
  INLINE void exponentiate(Scores& s, float scale) {
    float max[4] = {s[0], s[1], s[2], s[3]};
    #pragma unroll
    for (int i = 4; i < TILE_KV / 2; i++) max[i % 4] = fmaxf(max[i % 4], s[i]);
    const float tile_max[2] = {scale * fmaxf(max[0], max[1]), scale * fmaxf(max[2], max[3])};
    must_rescale = __any_sync(~0u, (tile_max[0] > row_max[0] + MAX_LAG) | (tile_max[1] > row_max[1] + MAX_LAG));
    if (must_rescale) raise_max(tile_max);

    float shifts[2] = {shift(row_max[0]), shift(row_max[1])};
    // Scaling and shifting in one FMA is not exact enough where a finite mask made a whole row huge.
    if (is_huge) {
      #pragma unroll
      for (int i = 0; i < TILE_KV / 2; i++) s[i] = __fmul_rn(s[i], scale) - shifts[i / 2 % 2];
      scale = 1, shifts[0] = shifts[1] = 0;
      __syncwarp();  // keeps this a branch
    }
    #pragma unroll
    for (int i = 0; i < TILE_KV / 2; i++) {
      s[i] = fast_exp2(fmaf(s[i], scale * LOG2_E, shifts[i / 2 % 2] * -LOG2_E));
      if (i % 2) row_sum[i / 2 % 2] += s[i - 1] + s[i];
    }
  }

  INLINE void raise_max(const float (&tile_max)[2]) {
    #pragma unroll
    for (int lower = 0; lower < 2; lower++) {
      float max = fmaxf(row_max[lower], tile_max[lower]);
      max = fmaxf(max, __shfl_xor_sync(~0u, max, 1));
      max = fmaxf(max, __shfl_xor_sync(~0u, max, 2));
      rescale[lower] = fast_exp(row_max[lower] - shift(max));
      row_sum[lower] *= rescale[lower];
      row_max[lower] = max;
    }
    is_huge = __any_sync(~0u, fmaxf(fabsf(shift(row_max[0])), fabsf(shift(row_max[1]))) > 512);
  }

  // Readies the operands of P V, after `exponentiate`.
  INLINE void prepare_pv(const Scores& s, Probabilities& probabilities, Output& o) const {
    #pragma unroll
    for (int i = 0; i < TILE_KV / 2; i += PER_WORD) {
      const auto word = packed<Operand, PER_WORD>(s + i);
      memcpy(probabilities + i / PER_WORD, &word, 4);
    }
    if (!must_rescale) return;
    #pragma unroll
    for (int i = 0; i < TILE_V / 2; i++) o[i] *= rescale[i / 2 % 2];
  }

  // Takes in the state of other keys of the same rows. `other_o(i)` gives their output.
  template <class OtherOutput>
  INLINE void merge(Output& o, const float (&other_max)[2], const float (&other_sum)[2], OtherOutput other_o) {
    float theirs[2];
    #pragma unroll
    for (int lower = 0; lower < 2; lower++) {
      const float max = fmaxf(row_max[lower], other_max[lower]);
      rescale[lower] = fast_exp(row_max[lower] - shift(max)), theirs[lower] = fast_exp(other_max[lower] - shift(max));
      row_sum[lower] = row_sum[lower] * rescale[lower] + other_sum[lower] * theirs[lower];
      row_max[lower] = max;
    }
    #pragma unroll
    for (int i = 0; i < TILE_V / 2; i++) o[i] = o[i] * rescale[i / 2 % 2] + other_o(i) * theirs[i / 2 % 2];
  }

  // The whole sum of a row, in each of its threads.
  INLINE float sum(int lower) const {
    const float half = row_sum[lower] + __shfl_xor_sync(~0u, row_sum[lower], 1);
    return half + __shfl_xor_sync(~0u, half, 2);
  }

  // Normalizes the output, and hands it to the epilogue.
  INLINE void store(const Params& p, int own_batch, Sequence sequence, int row, int first_column, const Output& o) const {
    const int batch = sequence.result_batch(p, own_batch), quarter = threadIdx.x % 4;
    #pragma unroll
    for (int lower = 0; lower < 2; lower++) {
      const float total = sum(lower), inverse = fast_reciprocal(total);
      #pragma unroll
      for (int group = 0; group < (TILE_V + 31) / 32; group++) {
        float vector[VEC];
        #pragma unroll
        for (int i = 0; i < VEC; i++) {
          const int at = 16 * group + i / 2 * 4 + 2 * lower + i % 2;
          vector[i] = at >= TILE_V / 2 || (ZERO_IF_MASKED && !(total > 0)) ? 0 : o[imin(at, TILE_V / 2 - 1)] * inverse;
        }
        // V's columns are not permuted as a GEMM's B is, so four lanes transpose their pairs.
        transpose_among_lanes<2, 1>(vector);
        const int y = sequence.result_row(p, row + 8 * lower), x = first_column + 32 * group + VEC * quarter;
        store_vector(p, batch, y, x, vector, load_vector(p, batch, y, x));
      }
    }
  }
};
