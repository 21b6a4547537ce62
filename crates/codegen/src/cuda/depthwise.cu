// A depthwise convolution on NHWC images. A thread computes CHANNELS channels of a tile of TILE_Y x TILE_X pixels,
// and loads each pixel of the tile's halo once. A CTA's tiles lie below each other, and share their halos in L1.
//
// The host defines Operand and Weight (the types of the image and the filter), THREADS, and:
//   CHANNEL_THREADS                 the neighbouring threads that take neighbouring channels
//   TAPS_Y, TAPS_X                  how many taps are unrolled; TAPS_Y is all of them, or one
//   HAS_RAGGED_TAPS                 whether TAPS_X does not divide the filter's width
//   STRIDE_, DILATION_ Y and X      the same as in Params, where the unrolled code needs them
//   IMAGE_PITCH, FILTER_PITCH       the elements from one pixel or tap to the next

constexpr int SPAN_Y = (TILE_Y - 1) * STRIDE_Y + (TAPS_Y - 1) * DILATION_Y + 1;
constexpr int SPAN_X = (TILE_X - 1) * STRIDE_X + (TAPS_X - 1) * DILATION_X + 1;

typedef Accumulator Sums[TILE_Y][TILE_X][CHANNELS];

// A thread's channels. A row is aligned to 16 bytes, and may be read up to its next 16.
template <class T> struct Channels {
  static constexpr int WIDTH = imin(CHANNELS, 16 / sizeof(T));
  Pack<T, WIDTH> packs[CHANNELS / WIDTH] = {};

  INLINE void read(const T* from, int existing) {
    #pragma unroll
    for (int i = 0; i < CHANNELS; i += WIDTH) packs[i / WIDTH] = load<WIDTH>(from + (i == 0 || i < existing ? i : 0));
  }

  INLINE Accumulator operator[](int i) const { return get(packs[i / WIDTH], i % WIDTH); }
};

// The unrolled taps: where the first of them lies for the tile's first pixel, and their weights.
struct Taps {
  const Operand* plane;
  const Weight* filter;
  int y, x;
  int existing_x, channels;

  // Adds what line `line` of the halo gives to each line of the tile.
  INLINE void add_line(Sums& sums, const Params& p, int line) const {
    const bool is_inside = (u32)(y + line) < (u32)p.input_y;
    const Operand* first = plane + ((i64)(y + line) * p.input_x + x) * IMAGE_PITCH;
    Channels<Operand> inputs[SPAN_X];
    #pragma unroll
    for (int i = 0; i < SPAN_X; i++) {
      if (is_inside & ((u32)(x + i) < (u32)p.input_x)) inputs[i].read(first + i * IMAGE_PITCH, channels);
    }
    #pragma unroll
    for (int row = 0; row < TILE_Y; row++) {
      const int reach = line - row * STRIDE_Y, tap_y = reach / DILATION_Y;
      if (reach < 0 || reach % DILATION_Y != 0 || tap_y >= TAPS_Y) continue;
      #pragma unroll
      for (int tap = 0; tap < TAPS_X; tap++) {
        if (HAS_RAGGED_TAPS && tap >= existing_x) break;
        Channels<Weight> weights;
        weights.read(filter + (tap_y * TAPS_X + tap) * FILTER_PITCH, channels);
        #pragma unroll
        for (int i = 0; i < TILE_X * CHANNELS; i++) {
          const int pixel = i / CHANNELS, channel = i % CHANNELS;
          sums[row][pixel][channel] += inputs[pixel * STRIDE_X + tap * DILATION_X][channel] * weights[channel];
        }
      }
    }
  }
};

KERNEL(THREADS, CTAS_PER_SM) {
  pdl_trigger();
  constexpr int TILES_PER_CTA = THREADS / CHANNEL_THREADS;
  const int plane_pixels = p.output_y * p.output_x;
  const u32 tiles = IS_LIVE ? (live_rows(p) + plane_pixels - 1) / plane_pixels * p.tiles_y * p.tiles_x : p.tiles;
  const u32 ctas = IS_LIVE ? (tiles + TILES_PER_CTA - 1) / TILES_PER_CTA * p.channel_blocks : p.ctas;
  if (IS_LIVE && blockIdx.x >= ctas) return skip_cta();
  const u32 cta = serpentine(blockIdx.x, ctas, p.backwards);
  const int channel = (cta % p.channel_blocks * CHANNEL_THREADS + threadIdx.x % CHANNEL_THREADS) * CHANNELS;
  const u32 tile = cta / p.channel_blocks * TILES_PER_CTA + threadIdx.x / CHANNEL_THREADS;
  const u32 column = tile / p.tiles_y, plane = column / p.tiles_x, image = plane / p.output_z;
  const int y = (tile - column * p.tiles_y) * TILE_Y, x = (column - plane * p.tiles_x) * TILE_X;
  const int z = plane - image * p.output_z;
  pdl_wait();
  if (tile >= tiles || channel >= p.columns) return;

  Sums sums = {};
  #pragma unroll 1
  for (int tap_z = 0; tap_z < p.taps_z; tap_z++) {
    const int input_z = z * p.stride_z - p.padding_z + tap_z * p.dilation_z;
    if ((u32)input_z >= (u32)p.input_z) continue;
    #pragma unroll 1
    for (int tap_y = 0; tap_y < p.taps_y; tap_y += TAPS_Y) {
      #pragma unroll 1
      for (int tap_x = 0; tap_x < p.taps_x; tap_x += TAPS_X) {
        const Taps taps = {p.image + ((i64)image * p.input_z + input_z) * p.input_y * p.input_x * IMAGE_PITCH + channel,
                           p.filter + ((i64)(tap_z * p.taps_y + tap_y) * p.taps_x + tap_x) * FILTER_PITCH + channel,
                           y * p.stride_y - p.padding_y + tap_y * p.dilation_y,
                           x * p.stride_x - p.padding_x + tap_x * p.dilation_x,
                           p.taps_x - tap_x,
                           p.columns - channel};
        #pragma unroll
        for (int line = 0; line < SPAN_Y; line++) taps.add_line(sums, p, line);
      }
    }
  }

  #pragma unroll
  for (int line = 0; line < TILE_Y; line++) {
    auto row_of = [&](int pixel) {
      const bool exists = (y + line < p.output_y) & (x + pixel < p.output_x);
      return exists ? (int)(plane * p.output_y + y + line) * p.output_x + x + pixel : p.rows;
    };
    // The loads come first, since the compiler cannot move them above a store.
    VectorLoads loads[TILE_X];
    #pragma unroll
    for (int pixel = 0; pixel < TILE_X; pixel++) loads[pixel] = load_vector<CHANNELS>(p, 0, row_of(pixel), channel);
    #pragma unroll
    for (int pixel = 0; pixel < TILE_X; pixel++) store_vector(p, 0, row_of(pixel), channel, sums[line][pixel], loads[pixel]);
  }
}
