// FlashAttention-2 on mma.sync, from Turing on. Each warp takes M_TILES times 16 queries, which share the fragments of K
// and V that it loads. K and V alternate between two stages, which cp.async fills.
// The host defines THREADS, QK_DIM, MmaType, and what attention_scores.cu and online_softmax.cu ask for.

constexpr int M_TILES = 2 * TILE_Q / THREADS, ELEMENT = sizeof(Operand), QK_BYTES = (QK_DIM * ELEMENT + 31) / 32 * 32;
// The spare 16 bytes put the rows of a matrix into different banks.
constexpr int K_PITCH = QK_BYTES + 16, V_PITCH = ELEMENT * TILE_V + 16;
constexpr int STAGE_BYTES = TILE_KV * (K_PITCH + V_PITCH);

// Fills ROWS rows of PITCH, with zeros beyond the matrix. Eight threads take a row, so that a thread's addresses differ
// only by constants and whole strides.
template <int ROWS, int PITCH> INLINE void copy_rows(u32 to, const Operand* from, i64 stride, int rows, int columns) {
  constexpr int WIDTH = PITCH - 16, ROWS_PER_PASS = THREADS / 8;
  static_assert(ROWS % ROWS_PER_PASS == 0);
  const int own_row = threadIdx.x / 8, own_byte = threadIdx.x % 8 * 16;
  auto copy = [&](auto bytes_at) {
    const char* source = (const char*)(from + own_row * stride) + own_byte;
    #pragma unroll
    for (int row = 0; row < ROWS; row += ROWS_PER_PASS, source += ROWS_PER_PASS * ELEMENT * stride) {
      #pragma unroll
      for (int byte = 0; byte < WIDTH; byte += 128) {
        if (byte + 128 > WIDTH && own_byte + byte >= WIDTH) continue;
        cp_async(to + (own_row + row) * PITCH + own_byte + byte, source + byte, bytes_at(own_row + row, own_byte + byte));
      }
    }
  };
  // A copy whose size is not a constant takes several more instructions.
  if (rows >= ROWS && ELEMENT * columns >= WIDTH) copy([](int, int) { return 16; });
  else copy([&](int row, int byte) { return row < rows ? clamped(ELEMENT * columns - byte, 17) : 0; });
}

// Adds the warp's queries at `q` times the stage of K at `k` to the scores.
INLINE void multiply_qk(Scores (&s)[M_TILES], u32 q, u32 k) {
  const int lane = threadIdx.x % 32;
  #pragma unroll
  for (int d = 0; d < QK_BYTES / 32; d++) {
    u32 a[M_TILES][4], b[4];
    #pragma unroll
    for (int m = 0; m < M_TILES; m++) {
      ldmatrix(a[m], q + (16 * m + lane % 16) * K_PITCH + 32 * d + lane / 16 * 16);
      round_operands(MmaType{}, a[m]);
    }
    #pragma unroll
    for (int n = 0; n < TILE_KV / 16; n++) {
      ldmatrix(b, k + (16 * n + lane / 16 * 8 + lane % 8) * K_PITCH + 32 * d + lane / 8 % 2 * 16);
      round_operands(MmaType{}, b);
      #pragma unroll
      for (int m = 0; m < M_TILES; m++) {
        mma_sync(MmaType{}, s[m] + 8 * n, a[m], b);
        mma_sync(MmaType{}, s[m] + 8 * n + 4, a[m], b + 2);
      }
    }
  }
}

// Adds P times the stage of V at `v` to the output.
INLINE void multiply_pv(Output (&o)[M_TILES], const Probabilities (&probabilities)[M_TILES], u32 v) {
  constexpr int KEYS = 32 / ELEMENT;
  const int lane = threadIdx.x % 32;
  #pragma unroll
  for (int key = 0; key < TILE_KV; key += KEYS) {
    u32 a[M_TILES][4];
    #pragma unroll
    for (int m = 0; m < M_TILES; m++) {
      // ldmatrix cannot transpose TF32. A thread reads V at the two keys whose weights it has, so none are shuffled.
      const u32* weights = probabilities[m] + key / KEYS * 4;
      a[m][0] = weights[0], a[m][1] = weights[ELEMENT == 2 ? 1 : 2];
      a[m][3] = weights[3], a[m][2] = weights[ELEMENT == 2 ? 2 : 1];
      round_operands(MmaType{}, a[m]);
    }
    #pragma unroll
    for (int n = 0; n < TILE_V; n += 16) {
      u32 b[4];
      if constexpr (ELEMENT == 2) {
        ldmatrix_trans(b, v + (key + lane % 16) * V_PITCH + 2 * n + lane / 16 * 16);
      } else {
        const u32* even = (const u32*)__cvta_shared_to_generic(v + (key + lane % 4 * 2) * V_PITCH) + n + lane / 4;
        const u32* odd = even + V_PITCH / 4;
        b[0] = even[0], b[1] = odd[0], b[2] = even[8], b[3] = odd[8];
        round_operands(MmaType{}, b);
      }
      #pragma unroll
      for (int m = 0; m < M_TILES; m++) {
        mma_sync(MmaType{}, o[m] + n / 2, a[m], b);
        mma_sync(MmaType{}, o[m] + n / 2 + 4, a[m], b + 2);
      }
    }
  }
}

KERNEL(THREADS, 1) {
  pdl_trigger();
  const u32 q = shared_address(dynamic_shared()), stages = q + TILE_Q * K_PITCH;
  const int warp_row = threadIdx.x / 32 * 16 * M_TILES, lane = threadIdx.x % 32;
  // Under a causal mask the last queries have the most keys, so they go first.
  const KvPart part(p, blockIdx.x / p.tiles_per_head);
  const int batch = part.batch, in_head = p.tiles_per_head - 1 - blockIdx.x % p.tiles_per_head;
  const int first_row = in_head / V_TILES * TILE_Q, first_column = in_head % V_TILES * TILE_V;
  const Sequence sequence = Sequence::of(p, batch / p.heads);
  const int queries = sequence.queries(p) - first_row;
  if ((IS_PACKED || IS_LIVE) && queries <= 0 || IS_LIVE && batch >= live_batches(p)) return skip_cta();
  const Head head(p, batch, sequence);
  auto load_kv = [&](int tile) {
    const int first = tile * TILE_KV, left = sequence.keys(p) - first;
    const u32 k = stages + tile % 2 * STAGE_BYTES, v = k + TILE_KV * K_PITCH;
    copy_rows<TILE_KV, K_PITCH>(k, head.k + first * p.k_row_stride, p.k_row_stride, left, QK_DIM);
    copy_rows<TILE_KV, V_PITCH>(v, head.v + first * p.v_row_stride + first_column, p.v_row_stride, left,
                                p.columns - first_column);
    cp_async_commit();
  };

  pdl_wait();
  copy_rows<TILE_Q, K_PITCH>(q, head.q + first_row * p.q_row_stride, p.q_row_stride, queries, QK_DIM);
  KvRange range = kv_range(p, batch, sequence, first_row);
  if (HAS_KV_PARTS) range.first = part.first / TILE_KV, range.end = (part.end + TILE_KV - 1) / TILE_KV;
  load_kv(range.first);

  auto scorer = [&](int m) { return Scorer{p, batch, first_row + warp_row + 16 * m + lane / 4, sequence}; };
  OnlineSoftmax softmax[M_TILES];
  Output o[M_TILES] = {};
  #pragma unroll 1
  for (int tile = range.first; tile < range.end; tile++) {
    const u32 k = stages + tile % 2 * STAGE_BYTES, v = k + TILE_KV * K_PITCH;
    TileLoads preloaded[M_TILES];
    #pragma unroll
    for (int m = 0; m < M_TILES; m++) preloaded[m] = scorer(m).preload(tile, range.is_edge(tile));
    cp_async_wait_and_sync<0>();
    if (tile + 1 < range.end) load_kv(tile + 1);

    Scores s[M_TILES] = {};
    multiply_qk(s, q + warp_row * K_PITCH, k);
    Probabilities probabilities[M_TILES];
    #pragma unroll
    for (int m = 0; m < M_TILES; m++) {
      softmax[m].exponentiate(s[m], scorer(m).apply(s[m], tile, range.is_edge(tile), preloaded[m]));
      softmax[m].prepare_pv(s[m], probabilities[m], o[m]);
    }
    multiply_pv(o, probabilities, v);
  }
  #pragma unroll
  for (int m = 0; m < M_TILES; m++) {
    softmax[m].store(p, part.result_batch, sequence, scorer(m).row, first_column, o[m]);
    #pragma unroll
    for (int lower = 0; lower < 2 * HAS_KV_PARTS; lower++) {
      const bool is_first = first_column == 0 && lane % 4 == 0;
      part.store_log_mean(p, scorer(m).row + 8 * lower, softmax[m].row_max[lower], softmax[m].sum(lower), is_first);
    }
  }
}
