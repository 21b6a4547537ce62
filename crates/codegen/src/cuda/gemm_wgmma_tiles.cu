// The shape of the Hopper GEMM's tiles, which of them a CTA computes, and how their B is loaded.
// gemm_wgmma.cu has the overview.

// Cooperative consumers split a tile's rows. In ping-pong each has a tile to itself.
constexpr int CONSUMERS_PER_TILE = PING_PONG ? 1 : CONSUMERS;
constexpr int TILE_M = 64 * MMAS_M * CONSUMERS_PER_TILE, CLUSTER = MULTICAST * SPLIT_K;
constexpr int TILE_K = TILE_K_BYTES / MAP_UNIT;  // as the tensor maps count

// A consumer thread's accumulators: one fragment for each 64 x TILE_N wgmma.
typedef Accumulator Fragments[MMAS_M][TILE_N / 2];

// A persistent scheduler: a cluster takes the tiles `first`, `first + stride` and so on.
struct TileScheduler {
  int rank;  // in the cluster
  int first, stride;
  int first_k_tile, k_tiles;  // this CTA's slice of K
  int tiles, tiles_per_batch, raster_tiles;  // as in Params, of the live ones

  INLINE explicit TileScheduler(const Params& p)
      : rank(blockIdx.x % CLUSTER), first(blockIdx.x / CLUSTER), stride(gridDim.x / CLUSTER),
        first_k_tile(SPLIT_K > 1 ? p.k_tiles * rank / SPLIT_K : 0),
        k_tiles(SPLIT_K > 1 ? p.k_tiles * (rank + 1) / SPLIT_K - first_k_tile : p.k_tiles),
        tiles(p.tiles), tiles_per_batch(p.tiles_per_batch), raster_tiles(p.raster_tiles) {
    if constexpr (IS_LIVE) {
      // Tiles run on through a matrix. A convolution's patches start anew in each plane.
      const u32 patches = (live_rows(p) + p.rows_per_plane - 1u) / p.rows_per_plane * p.patches_per_plane;
      const u32 own_tiles = p.patches_per_plane > 0 ? patches : (live_rows(p) + TILE_M - 1u) / TILE_M;
      const int tiles_m = (own_tiles + MULTICAST - 1) / MULTICAST, tiles_n = (p.columns + TILE_N - 1) / TILE_N;
      tiles_per_batch = tiles_m * tiles_n, tiles = live_batches(p) * tiles_per_batch;
      raster_tiles = p.raster_along_m ? tiles_m : tiles_n;
    }
  }

  // Consecutive indices go along M or along N, as the host chose. CTAs that multicast take neighbouring rows.
  INLINE Tile tile(const Params& p, u32 index) const {
    index = serpentine(index, tiles, p.backwards);
    const u32 batch = IS_LIVE ? index / tiles_per_batch : index / p.tiles_per_batch;
    const u32 within = index - batch * tiles_per_batch;
    const int outer = IS_LIVE ? within / raster_tiles : within / p.raster_tiles, inner = within - outer * raster_tiles;
    const int m = p.raster_along_m ? inner : outer, n = p.raster_along_m ? outer : inner;
    return {(int)batch, (m * MULTICAST + rank % MULTICAST) * TILE_M, n * TILE_N};
  }
};

// The TMA loads of B. Constant weights are loaded without waiting for the kernel before.
struct WeightLoader {
  const Params& p;
  const int part;  // of each tile, which this CTA loads for its whole cluster
  const u32 ctas;  // those that have a tile
  int column_group = 0;

  INLINE WeightLoader(const Params& p, const TileScheduler& scheduler)
      : p(p), part(scheduler.rank % MULTICAST), ctas(IS_LIVE ? imin(gridDim.x, scheduler.tiles * CLUSTER) : gridDim.x) {
    if (!p.b_is_constant) pdl_wait();
  }

  INLINE void start(Tile tile) {
    column_group = tile.batch * p.column_groups_per_batch + (tile.column + part * (TILE_N / MULTICAST)) / 32;
  }

#if !IS_PACKED
  // B is loaded in whole groups of 32 columns. The map's three middle axes permute each group so that a thread's
  // accumulators are 8 neighbouring columns of the result; see `of_b` in tensor_maps.rs.
  INLINE void load(u32 stage, Mbarrier full, int k) const {
    tma_load<MULTICAST>(stage + part * (TILE_N / MULTICAST * TILE_K_BYTES), p.b, full, k, 0, 0, 0, column_group);
  }
#endif

  // Brings this CTA's share of the next GEMM's weights into L2. Our own first stages should go before them.
  INLINE void prefetch_next_weights() const {
    constexpr int PIECE = 8192;
    for (i64 at = blockIdx.x * PIECE; at < p.next_weights_bytes; at += ctas * PIECE) {
      prefetch_to_l2(p.next_weights + at, minimum<i64>(PIECE, p.next_weights_bytes - at));
    }
  }
};
