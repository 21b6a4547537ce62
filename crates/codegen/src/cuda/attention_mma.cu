// FlashAttention-2 on mma.sync, from Turing on. Each warp takes 16 queries; K and V alternate between two stages,
// which cp.async fills. The host defines QK_DIM, MmaType, and what attention_scores.cu and online_softmax.cu ask for.

constexpr int THREADS = 2 * TILE_Q, ELEMENT = sizeof(Operand), QK_BYTES = (QK_DIM * ELEMENT + 31) / 32 * 32;
// The spare 16 bytes put the rows of a matrix into different banks.
constexpr int K_PITCH = QK_BYTES + 16, V_PITCH = ELEMENT * TILE_V + 16;
constexpr int STAGE_BYTES = TILE_KV * (K_PITCH + V_PITCH);

// Fills ROWS rows of PITCH, with zeros beyond the matrix.
template <int ROWS, int PITCH> INLINE void copy_rows(u32 to, const Operand* from, i64 stride, int rows, int columns) {
  constexpr int CHUNKS = PITCH / 16 - 1;
  #pragma unroll 4
  for (int i = threadIdx.x; i < ROWS * CHUNKS; i += THREADS) {
    const int row = i / CHUNKS, column = i % CHUNKS * (16 / ELEMENT);
    const int bytes = row < rows ? clamped(ELEMENT * (columns - column), 17) : 0;
    cp_async(to + row * PITCH + ELEMENT * column, (const char*)(bytes ? from + row * stride + column : from), bytes);
  }
}

// Adds P times the stage of V at `v` to the output.
INLINE void multiply_pv(Output& o, const Probabilities& probabilities, u32 v) {
  const int lane = threadIdx.x % 32;
  if constexpr (ELEMENT == 2) {
    #pragma unroll
    for (int i = 0; i < TILE_KV / 16 * (TILE_V / 16); i++) {
      const int keys = i / (TILE_V / 16), n = i % (TILE_V / 16);
      u32 b[4];
      ldmatrix_trans(b, v + (16 * keys + lane % 16) * V_PITCH + 32 * n + lane / 16 * 16);
      mma_sync(MmaType{}, o + 8 * n, probabilities + 4 * keys, b);
      mma_sync(MmaType{}, o + 8 * n + 4, probabilities + 4 * keys, b + 2);
    }
  } else {
    // ldmatrix cannot transpose TF32. A thread reads V at the two keys whose weights it has, so none are shuffled.
    const u32* own = (const u32*)__cvta_shared_to_generic(v + lane % 4 * 2 * V_PITCH) + lane / 4;
    #pragma unroll
    for (int keys = 0; keys < TILE_KV / 8; keys++) {
      const u32 *weights = probabilities + 4 * keys, *even = own + 8 * keys * V_PITCH / 4, *odd = even + V_PITCH / 4;
      u32 a[4] = {weights[0], weights[2], weights[1], weights[3]};
      round_operands(MmaType{}, a);
      #pragma unroll
      for (int n = 0; n < TILE_V; n += 16) {
        u32 b[4] = {even[n], odd[n], even[n + 8], odd[n + 8]};
        round_operands(MmaType{}, b);
        mma_sync(MmaType{}, o + n / 2, a, b);
        mma_sync(MmaType{}, o + n / 2 + 4, a, b + 2);
      }
    }
  }
}

KERNEL(THREADS, 1) {
  extern __shared__ Pack<u32, 4> smem[];
  pdl_trigger();
  const u32 q = shared_address(smem), stages = q + TILE_Q * K_PITCH;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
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

  const Scorer scorer = {p, batch, first_row + 16 * warp + lane / 4, sequence};
  OnlineSoftmax softmax;
  Output o = {};
  #pragma unroll 1
  for (int tile = range.first; tile < range.end; tile++) {
    const u32 k = stages + tile % 2 * STAGE_BYTES, v = k + TILE_KV * K_PITCH;
    const TileLoads preloaded = scorer.preload(tile, range.is_edge(tile));
    cp_async_wait_and_sync<0>();
    if (tile + 1 < range.end) load_kv(tile + 1);

    Scores s = {};
    #pragma unroll
    for (int d = 0; d < QK_BYTES / 32; d++) {
      u32 a[4], b[4];
      ldmatrix(a, q + (16 * warp + lane % 16) * K_PITCH + 32 * d + lane / 16 * 16);
      round_operands(MmaType{}, a);
      #pragma unroll
      for (int n = 0; n < TILE_KV / 16; n++) {
        ldmatrix(b, k + (16 * n + lane / 16 * 8 + lane % 8) * K_PITCH + 32 * d + lane / 8 % 2 * 16);
        round_operands(MmaType{}, b);
        mma_sync(MmaType{}, s + 8 * n, a, b);
        mma_sync(MmaType{}, s + 8 * n + 4, a, b + 2);
      }
    }
    Probabilities probabilities;
    softmax.exponentiate(s, scorer.apply(s, tile, range.is_edge(tile), preloaded));
    softmax.prepare_pv(s, probabilities, o);
    multiply_pv(o, probabilities, v);
  }
  softmax.store(p, part.result_batch, sequence, scorer.row, first_column, o);
  #pragma unroll
  for (int lower = 0; lower < 2 * HAS_KV_PARTS; lower++) {
    const bool is_first = first_column == 0 && lane % 4 == 0;
    part.store_log_mean(p, scorer.row + 8 * lower, softmax.row_max[lower], softmax.sum(lower), is_first);
  }
}
