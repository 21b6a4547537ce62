// The shape of the Hopper GEMM's tiles, and which of them a CTA computes. gemm_wgmma.cu has the overview.

// Cooperative consumers split a tile's rows. In ping-pong each has a tile to itself.
constexpr int CONSUMERS_PER_TILE = PING_PONG ? 1 : CONSUMERS;
constexpr int TILE_M = 64 * MMAS_M * CONSUMERS_PER_TILE, CLUSTER = MULTICAST * SPLIT_K;

// A consumer thread's accumulators: one fragment for each 64 x TILE_N wgmma.
typedef Accumulator Fragments[MMAS_M][TILE_N / 2];

// A persistent scheduler: a cluster takes the tiles `first`, `first + stride` and so on.
struct TileScheduler {
  int rank;  // in the cluster
  int first, stride;
  int first_k_tile, k_tiles;  // this CTA's slice of K

  INLINE explicit TileScheduler(const Params& p)
      : rank(blockIdx.x % CLUSTER), first(blockIdx.x / CLUSTER), stride(gridDim.x / CLUSTER),
        first_k_tile(SPLIT_K > 1 ? p.k_tiles * rank / SPLIT_K : 0),
        k_tiles(SPLIT_K > 1 ? p.k_tiles * (rank + 1) / SPLIT_K - first_k_tile : p.k_tiles) {}

  // Consecutive indices go along M or along N, as the host chose. CTAs that multicast take neighbouring rows.
  INLINE Tile tile(const Params& p, u32 index) const {
    index = serpentine(index, p.tiles, p.backwards);
    const u32 batch = index / p.tiles_per_batch, within = index - batch * p.tiles_per_batch;
    const int outer = within / p.raster_tiles, inner = within - outer * p.raster_tiles;
    const int m = p.raster_along_m ? inner : outer, n = p.raster_along_m ? outer : inner;
    return {(int)batch, (m * MULTICAST + rank % MULTICAST) * TILE_M, n * TILE_N};
  }
};
