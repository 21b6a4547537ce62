// A GEMM on CUDA cores (SIMT): it takes every problem, runs FP32, and is the reference for the
// other tactics. The host defines TILE (rows and columns of a CTA), Operand, IS_ALIGNED, IS_PACKED and `as_operand`.

constexpr int THREADS = 2 * TILE, TILE_K = 16, THREAD_M = TILE / 16;

// Four channels, of which the first `count` exist. An aligned row may be read up to its next 16 bytes.
struct Channels {
  Pack<Operand, IS_ALIGNED ? 4 : 1> packs[IS_ALIGNED ? 1 : 4];
  int count;

  INLINE void read(const Operand* from, int existing) {
    count = existing;
    #pragma unroll
    for (int i = 0; i < (IS_ALIGNED ? 1 : 4); i++) {
      if (i < count) packs[i] = load<IS_ALIGNED ? 4 : 1>(from + i);
    }
  }

  INLINE Accumulator operator[](int i) const {
    return i < count ? as_operand(IS_ALIGNED ? get(packs[0], i) : get(packs[i], 0)) : 0;
  }
};

#if IS_PACKED
// The same of a column's packed weights. They all exist, since K is a multiple of TILE_K.
struct Weights {
  int column;
  u32 codes;
  float scale, zero;

  INLINE void start(const Params&, int, int own) { column = own; }

  INLINE void read_at(const Params& p, Tap, int first) {
    codes = load<BITS / 2>(codes_of(p, column, first)).words[0];
    scale = get(load<1>(p.scales + block_of(p, column, first)), 0);
    zero = HAS_ZEROS ? get(load<1>(p.zeros + block_of(p, column, first)), 0) : 0;
  }

  INLINE float operator[](int i) const { return as_operand(rounded_to<Operand>(weight_of(&codes, i, scale, zero))); }
};
#else
struct Weights : Channels {
  const Operand* column;

  INLINE void start(const Params& p, int batch, i64 own) { column = p.b + batch * p.b_batch_stride + own * p.taps * p.b_row_stride; }
  INLINE void read_at(const Params& p, Tap tap, int first) { read(column + tap.number * p.b_row_stride + first, p.channels - first); }
};
#endif

// The two halves of a vector lie apart, so that neighbouring threads read neighbouring banks.
constexpr int place_of_four(int four) { return four / 2 + four % 2 * (TILE / VEC); }

KERNEL(THREADS, 2) {
  __shared__ Pack<Accumulator, 4> smem_a[TILE_K][TILE / 4 + 1], smem_b[TILE_K][TILE / 4 + 1];
  pdl_trigger();
  const Tile tile = tile_of_cta<TILE, TILE>(p);
  if (IS_LIVE && tile.batch >= live_batches(p)) return skip_cta();

  // A thread fetches four channels of two rows and of two columns.
  const int part = threadIdx.x % 4 * 4, lines[2] = {(int)threadIdx.x / 4, (int)threadIdx.x / 4 + TILE / 2};
  const Operand* a[2];
  Point corners[2];
  Channels next_a[2] = {};
  Weights next_b[2] = {};
  #pragma unroll
  for (int i = 0; i < 2; i++) {
    const Origin origin = origin_of(p, imin(tile.row + lines[i], p.rows - 1));
    corners[i] = origin.corner;
    a[i] = p.a + tile.batch * p.a_batch_stride + origin.pixel(p) * p.a_row_stride;
    next_b[i].start(p, tile.batch, imin(tile.column + lines[i], p.columns - 1));
  }
  Tap tap;
  int channel = 0;
  auto read_next = [&] {
    const int first = channel + part, count = p.channels - first;
    #pragma unroll
    for (int i = 0; i < 2; i++) {
      next_a[i].read(a[i] + tap.pixels(p) * p.a_row_stride + first, tap.is_inside(p, corners[i]) ? count : 0);
      next_b[i].read_at(p, tap, first);
    }
    if ((channel += TILE_K) >= p.channels) channel = 0, tap.advance(p);
  };

  const int row = threadIdx.x / (TILE / VEC) * THREAD_M, column = threadIdx.x % (TILE / VEC) * VEC;
  Accumulator acc[THREAD_M][VEC] = {};
  pdl_wait();
  read_next();
  for (bool goes_on = true; goes_on;) {
    __syncthreads();
    #pragma unroll
    for (int i = 0; i < 8; i++) {
      const int line = lines[i / 4], k = part + i % 4;
      smem_a[k][line / 4].words[line % 4] = next_a[i / 4][i % 4];
      smem_b[k][place_of_four(line / 4)].words[line % 4] = next_b[i / 4][i % 4];
    }
    __syncthreads();
    if ((goes_on = tap.number < p.taps)) read_next();
    #pragma unroll
    for (int k = 0; k < TILE_K; k++) {
      #pragma unroll
      for (int i = 0; i < THREAD_M * VEC; i++) {
        const int m = i / VEC, n = i % VEC;
        acc[m][n] += smem_a[k][row / 4 + m / 4].words[m % 4] *
                              smem_b[k][place_of_four(column / 4) + place_of_four(n / 4)].words[n % 4];
      }
    }
  }
  #pragma unroll
  for (int m = 0; m < THREAD_M; m++) {
    const int y = tile.row + row + m, x = tile.column + column;
    store_vector(p, tile.batch, y, x, acc[m], load_vector(p, tile.batch, y, x));
  }
}
