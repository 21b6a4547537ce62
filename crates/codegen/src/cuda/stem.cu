// A network's first convolution, straight from its image, on mma.sync.
//
// A persistent CTA keeps all weights in shared memory. For each patch of outputs it computes the input pixels of
// the halo once, with their channels innermost, and gathers A's fragments from those: K runs over the taps, and
// nothing is unfolded. The next patch's loads are in flight meanwhile.
//
// Besides what stem_plain.cu lists, the host defines:
//   Operand, PADDED_CHANNELS  a pixel in shared memory, which is one, two or four words
//   PATCH_, HALO_, TAPS_, STRIDE_ along each axis
//   STEPS                     the MMAs along K
//   MMAS_M, TILE_N            a warp accumulates MMAS_M fragments of 16 x TILE_N at a time
//   PADDED_N, COLUMN_WORDS    the columns of the weights in shared memory, and the distance between them

typedef Pack<Operand, PADDED_CHANNELS> Pixel;
constexpr int PIXEL_WORDS = sizeof(Pixel) / 4, PADDED_TAPS = 8 * STEPS / PIXEL_WORDS;
constexpr int HALO_PIXELS = HALO_Z * HALO_Y * HALO_X, PER_THREAD = (HALO_PIXELS + THREADS - 1) / THREADS;

// The first output pixel of a patch.
struct Patch {
  int image, z, y, x;

  INLINE Patch(const Params& p, u32 index) {
    const u32 line = index / p.patches_x, plane = line / p.patches_y;
    image = IS_3D ? plane / p.output_z : plane;
    z = plane - image * p.output_z, y = (line - plane * p.patches_y) * PATCH_Y, x = (index - line * p.patches_x) * PATCH_X;
  }

  // The row of the result for the patch's i-th pixel, or one beyond them all.
  INLINE int row(const Params& p, u32 i) const {
    const int own_y = y + i / PATCH_X, own_x = x + i % PATCH_X;
    const bool exists = (own_y < p.output_y) & (own_x < p.output_x);
    return exists ? ((image * p.output_z + z) * p.output_y + own_y) * p.output_x + own_x : p.rows;
  }
};

// A thread's share of a patch's input, on its way from global to shared memory.
struct Halo {
  int image, at[PER_THREAD];  // negative in the padding
  pixel_loads loads[PER_THREAD];

  INLINE void load(const Params& p, Patch patch) {
    const Origin origin = {
        {IS_3D ? patch.z * p.stride_z - p.padding_z : 0, patch.y * STRIDE_Y - p.padding_y, patch.x * STRIDE_X - p.padding_x}, 0};
    image = patch.image;
    #pragma unroll
    for (int i = 0; i < PER_THREAD; i++) {
      const u32 own = imin(threadIdx.x + i * THREADS, HALO_PIXELS - 1);
      const Tap tap = {{(int)(own / HALO_X / HALO_Y), (int)(own / HALO_X % HALO_Y), (int)(own % HALO_X)}};
      at[i] = tap.is_inside(p, origin.corner) ? (int)origin.pixel(p) + tap.pixels(p) : -1;
      loads[i] = pixel_load(p, image, imax(at[i], 0), 0);
    }
  }

  INLINE void stage(const Params& p, Pixel* to) const {
    #pragma unroll
    for (int i = 0; i < PER_THREAD; i++) {
      Accumulator values[PADDED_CHANNELS] = {};
      pixel(p, image, imax(at[i], 0), 0, values, loads[i]);
      const int own = threadIdx.x + i * THREADS;
      if (own < HALO_PIXELS) to[own] = at[i] < 0 ? Pixel{} : packed<Operand, PADDED_CHANNELS>(values);
    }
  }
};

INLINE void stage_weights(const Params& p, u32* to) {
  #pragma unroll 16
  for (int first = 0; first < PADDED_N * PADDED_TAPS; first += THREADS) {
    const u32 i = first + threadIdx.x;
    const int place = i / PADDED_TAPS, tap = i % PADDED_TAPS, column = imin(permuted_column(place), p.columns - 1);
    const auto weights = load<PADDED_CHANNELS>(p.weights + (column * TAPS + imin(tap, TAPS - 1)) * WEIGHT_PITCH);
    Accumulator values[PADDED_CHANNELS] = {};
    #pragma unroll
    for (int c = 0; c < CHANNELS; c++) values[c] = tap < TAPS ? get(weights, c) : 0;
    if (place < PADDED_N) ((Pixel*)(to + place * COLUMN_WORDS))[tap] = packed<Operand, PADDED_CHANNELS>(values);
  }
}

// A's fragment has, of each 8 words of K, the one of the lane's place in its quad and the fourth after that.
struct Gatherer {
  int offsets[2 * STEPS];

  static INLINE u32 word_of(int half_step) { return 4 * half_step + threadIdx.x % 4; }

  // From the patch's first pixel to its i-th. The patch's sides are powers of two, so disjoint bits of i add up.
  static constexpr int offset_of(u32 i) { return (i / PATCH_X * STRIDE_Y * HALO_X + i % PATCH_X * STRIDE_X) * PIXEL_WORDS; }

  INLINE explicit Gatherer(int first_row) {
    #pragma unroll
    for (int i = 0; i < 2 * STEPS; i++) {
      const u32 tap = imin(word_of(i) / PIXEL_WORDS, TAPS - 1);
      const u32 pixels = (tap / TAPS_X / TAPS_Y * HALO_Y + tap / TAPS_X % TAPS_Y) * HALO_X + tap % TAPS_X;
      offsets[i] = offset_of(first_row) + pixels * PIXEL_WORDS + word_of(i) % PIXEL_WORDS;
    }
  }

  // Beyond the last tap it gives zeros, since an infinite pixel times a zero weight would be NaN.
  INLINE void gather(u32 (&a)[4], const u32* halo, int step, int m) const {
    #pragma unroll
    for (int i = 0; i < 4; i++) {
      const bool exists = step + 1 < STEPS || word_of(2 * step + i / 2) < TAPS * PIXEL_WORDS;
      a[i] = exists ? halo[offsets[2 * step + i / 2] + offset_of(16 * m + i % 2 * 8)] : 0;
    }
    round_operands(MmaType{}, a);
  }
};

KERNEL(THREADS, CTAS_PER_SM) {
  extern __shared__ Pack<u32, 4> smem[];
  u32 *const weights = (u32*)smem, *const pixels = weights + PADDED_N * COLUMN_WORDS;
  const int lane = threadIdx.x % 32, first_row = threadIdx.x / 32 * 16 * MMAS_M + lane / 4;
  const Gatherer gatherer(first_row);
  Halo halo;
  pdl_trigger();
  const u32 plane = p.output_y * p.output_x;
  const u32 patches = IS_LIVE ? (live_rows(p) + plane - 1) / plane * p.patches_y * p.patches_x : p.patches;
  if (IS_LIVE && blockIdx.x >= patches) return skip_cta();
  // A first kernel has nothing to overlap with, so its loads of the image go first.
  pdl_wait();
  halo.load(p, Patch(p, blockIdx.x));
  stage_weights(p, weights);

  for (u32 index = blockIdx.x; index < patches; index += gridDim.x) {
    const Patch patch(p, index);
    halo.stage(p, (Pixel*)pixels);
    __syncthreads();
    if (index + gridDim.x < patches) halo.load(p, Patch(p, index + gridDim.x));

    #pragma unroll 1
    for (int first_column = 0; first_column < PADDED_N; first_column += TILE_N) {
      const u32 columns = shared_address(weights + (first_column + lane / 16 * 8 + lane % 8) * COLUMN_WORDS + lane / 8 % 2 * 4);
      Accumulator fragments[MMAS_M][TILE_N / 2] = {};
      #pragma unroll
      for (int step = 0; step < STEPS; step++) {
        u32 a[MMAS_M][4];
        #pragma unroll
        for (int m = 0; m < MMAS_M; m++) gatherer.gather(a[m], pixels, step, m);
        #pragma unroll
        for (int n = 0; n < TILE_N; n += 16) {
          u32 b[4];
          ldmatrix(b, columns + 4 * (n * COLUMN_WORDS + 8 * step));
          round_operands(MmaType{}, b);
          #pragma unroll
          for (int i = 0; i < 2 * MMAS_M; i++) mma_sync(MmaType{}, fragments[i / 2] + n / 2 + i % 2 * 4, a[i / 2], b + i % 2 * 2);
        }
      }
      store_fragments(p, 0, first_column, fragments, [&](int row) { return patch.row(p, first_row + row); });
    }
    __syncthreads();
  }
}
