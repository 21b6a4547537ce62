// Attention for up to 8 queries on mma.sync, at memory speed. Grouped-query heads read their K and V once.
//
// A warp's turn is 16 keys, and each quad of its lanes has one query. Any order of the channels serves an MMA if both
// operands have it, so K and V go from global memory straight into fragments, 16 bytes at a time.

constexpr int TURN = 16, QK_STEPS = (QK_DIM + 31) / 32, V_SLICES = (V_DIM + 63) / 64;

typedef Pack<Operand, VEC> Channels;

INLINE int quad() { return threadIdx.x % 32 / 4; }
INLINE int in_quad() { return threadIdx.x % 4; }

// Zeros beyond the row's end.
template <int DIM, int STEP> INLINE Channels channels_of(const Operand* row, int vector) {
  return DIM % STEP == 0 || vector < DIM / VEC ? load<VEC>(row + vector * VEC) : Channels{};
}

INLINE Keys of_any_quad(Keys keys) {
  #pragma unroll
  for (int distance = 4; distance < 32; distance *= 2) {
    keys = {imin(keys.first, __shfl_xor_sync(~0u, keys.first, distance)), imax(keys.end, __shfl_xor_sync(~0u, keys.end, distance))};
  }
  return keys;
}

// The keys of one turn. Those beyond the end are read as the last one.
struct Turn {
  int start, end;

  INLINE bool has_keys() const { return start < end; }
  INLINE Turn next() const { return {start + TURN * WARPS * SPLIT, end}; }
  INLINE int key(int place) const { return imin(start + place, end - 1); }
};

// A lane has the scores of four of a turn's keys.
INLINE int scored_place(int i) { return i / 2 * 8 + in_quad() * 2 + i % 2; }

// S = Q K^T. A quad loads two keys, which are its column of B in two MMAs.
struct Scorer {
  const Params& p;
  Query query;
  Channels q[QK_STEPS], k[2][QK_STEPS];
  score_loads loads[4];

  INLINE void fetch_q(const Head& head) {
    #pragma unroll
    for (int step = 0; step < QK_STEPS; step++) {
      q[step] = channels_of<QK_DIM, 32>(head.q + query.row * p.q_row_stride, 4 * step + in_quad());
    }
  }

  INLINE void fetch(const Head& head, Turn turn) {
    #pragma unroll
    for (int half = 0; half < 2; half++) {
      const Operand* row = head.k + turn.key(8 * half + quad()) * p.k_row_stride;
      #pragma unroll
      for (int step = 0; step < QK_STEPS; step++) k[half][step] = channels_of<QK_DIM, 32>(row, 4 * step + in_quad());
    }
    #pragma unroll
    for (int i = 0; i < 4; i++) loads[i] = score_load(p, query.batch, query.row, turn.key(scored_place(i)));
  }

  // A has twice the rows that the queries need. Its upper ones hold half of a lane's channels, its lower ones the rest.
  INLINE void apply(Turn turn, float (&s)[4]) const {
    #pragma unroll
    for (int half = 0; half < 2; half++) {
      float upper[4] = {}, lower[4] = {};
      #pragma unroll
      for (int step = 0; step < QK_STEPS; step++) {
        const u32 *words = q[step].words, a[4] = {words[0], words[2], words[1], words[3]};
        mma_sync(Operand{}, upper, a, k[half][step].words), mma_sync(Operand{}, lower, a, k[half][step].words + 2);
      }
      s[2 * half] = upper[0] + lower[2], s[2 * half + 1] = upper[1] + lower[3];
    }
    #pragma unroll
    for (int i = 0; i < 4; i++) {
      score(p, query.batch, query.row, turn.key(scored_place(i)), s + i, loads[i]);
      s[i] = turn.start + scored_place(i) < turn.end ? s[i] : -INFINITE;
    }
  }
};

// The online softmax, and O^T = V^T P^T. A lane loads the values of the keys that it has scored, one vector of every
// 64 channels, and accumulates that vector for two queries.
struct Output {
  Channels v[4][V_SLICES];
  float fragments[V_SLICES][VEC / 2][4] = {}, row_max = -INFINITE, row_sum = 0;

  static INLINE int query(int i) { return 2 * in_quad() + i; }
  static INLINE float of_query(int i, float of_quad) { return __shfl_sync(~0u, of_quad, 4 * query(i)); }

  INLINE void fetch(const Params& p, const Head& head, Turn turn) {
    #pragma unroll
    for (int i = 0; i < 4; i++) {
      const Operand* row = head.v + turn.key(scored_place(i)) * p.v_row_stride;
      #pragma unroll
      for (int slice = 0; slice < V_SLICES; slice++) v[i][slice] = channels_of<V_DIM, 64>(row, 8 * slice + quad());
    }
  }

  // Turns scores into weights, and returns the factor for what has been accumulated.
  INLINE float exponentiate(float (&s)[4]) {
    float new_max = fmaxf(fmaxf(fmaxf(s[0], s[1]), fmaxf(s[2], s[3])), row_max);
    #pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) new_max = fmaxf(new_max, __shfl_xor_sync(~0u, new_max, distance));
    const float shift = new_max == -INFINITE ? 0 : new_max, rescale = fast_exp(row_max - shift);
    row_max = new_max, row_sum *= rescale;
    #pragma unroll
    for (float& value : s) value = fast_exp(value - shift), row_sum += value;
    return rescale;
  }

  // What a cache holds beyond its length must not count, even if it is NaN.
  INLINE void drop_unweighted(const float (&weights)[4]) {
    #pragma unroll
    for (int i = 0; i < 4; i++) {
      const bool is_weighted = __ballot_sync(~0u, weights[i] != 0) >> in_quad() & 0x11111111;
      #pragma unroll
      for (Channels& channels : v[i]) channels = is_weighted ? channels : Channels{};
    }
  }

  INLINE void absorb(float (&s)[4]) {
    const float rescale = exponentiate(s), rescales[2] = {of_query(0, rescale), of_query(1, rescale)};
    const u32 b[2] = {narrow(Operand{}, s[0], s[1]), narrow(Operand{}, s[2], s[3])};
    drop_unweighted(s);
    #pragma unroll
    for (int at = 0; at < V_SLICES * VEC / 2; at++) {
      const int slice = at / (VEC / 2), word = at % (VEC / 2);
      u32 a[4];
      #pragma unroll
      for (int i = 0; i < 4; i++) {
        // The same channel of two keys.
        a[i] = __byte_perm(v[i & 2][slice].words[word], v[i | 1][slice].words[word], i % 2 ? 0x7632 : 0x5410);
        fragments[slice][word][i] *= rescales[i % 2];
      }
      mma_sync(Operand{}, fragments[slice][word], a, b);
    }
  }

  INLINE void hand_to(const Finisher& finisher) {
    #pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) row_sum += __shfl_xor_sync(~0u, row_sum, distance);
    #pragma unroll
    for (int i = 0; i < 2; i++) {
      Partial part = {{}, of_query(i, row_max), of_query(i, row_sum)};
      #pragma unroll
      for (int slice = 0; slice < V_SLICES; slice++) {
        #pragma unroll
        for (int d = 0; d < VEC; d++) part.acc[d] = fragments[slice][d / 2][d % 2 * 2 + i];
        finisher.take(query(i), 8 * slice + quad(), part);
      }
    }
  }
};

KERNEL(THREADS, CTAS_PER_SM) {
  Scorer scorer = {p, Query(p, imin(quad(), QUERIES - 1))};
  const Head head(p, scorer.query.batch, {});
  if (!start_cluster(p)) return;

  scorer.fetch_q(head);
  const Keys keys = of_any_quad(scorer.query.keys(p));
  const Finisher finisher(p);
  Turn turn = {keys.first + TURN * turn_of_warp(), keys.end};
  Output output;
  if (turn.has_keys()) scorer.fetch(head, turn), output.fetch(p, head, turn);
  // Each operand's next loads start as soon as its registers are free.
  while (turn.has_keys()) {
    float s[4];
    scorer.apply(turn, s);
    turn = turn.next();
    if (turn.has_keys()) scorer.fetch(head, turn);
    output.absorb(s);
    if (turn.has_keys()) output.fetch(p, head, turn);
  }
  output.hand_to(finisher);
  finisher.finish(p);
}
