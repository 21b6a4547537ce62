// A depthwise convolution on NHWC images. A thread computes VEC channels of a strip of PIXELS along the width, and
// the strip's pixels share the halo in registers. A CTA's strips lie below each other, and share theirs in L1.
//
// The host defines Operand and Weight (the types of the image and the filter), THREADS, and:
//   CHANNEL_THREADS        the neighbouring threads that take neighbouring channels
//   TAPS                   how many taps along the width are unrolled
//   STRIDE_X, DILATION_X   the same as in Params, where the unrolled code needs them

constexpr int SPAN = (PIXELS - 1) * STRIDE_X + (TAPS - 1) * DILATION_X + 1;

// VEC channels. A row is aligned to 16 bytes, and may be read up to its next 16.
template <class T> struct Channels {
  static constexpr int WIDTH = imin(VEC, 16 / sizeof(T));
  Pack<T, WIDTH> packs[VEC / WIDTH] = {};

  INLINE void read(const T* from, int existing) {
    #pragma unroll
    for (int i = 0; i < VEC; i += WIDTH) packs[i / WIDTH] = load<WIDTH>(from + (i < existing ? i : 0));
  }

  INLINE Accumulator operator[](int i) const { return get(packs[i / WIDTH], i % WIDTH); }
};

// Adds the taps from `first_tap` on of one line of the filter. `x` is where the first of them lies for the first pixel.
INLINE void add_taps(Accumulator (&acc)[PIXELS][VEC], const Params& p, const Operand* line, const Weight* filter,
                     int x, int first_tap, int channels) {
  Channels<Operand> inputs[SPAN];
  #pragma unroll
  for (int i = 0; i < SPAN; i++) {
    if ((u32)(x + i) < (u32)p.input_x) inputs[i].read(line + (i64)(x + i) * p.image_stride, channels);
  }
  #pragma unroll
  for (int tap = 0; tap < TAPS; tap++) {
    if (HAS_RAGGED_TAPS && first_tap + tap >= p.taps_x) break;
    Channels<Weight> weights;
    weights.read(filter + (i64)(first_tap + tap) * p.filter_stride, channels);
    #pragma unroll
    for (int i = 0; i < PIXELS * VEC; i++) {
      const int pixel = i / VEC, channel = i % VEC;
      acc[pixel][channel] += inputs[pixel * STRIDE_X + tap * DILATION_X][channel] * weights[channel];
    }
  }
}

KERNEL(THREADS, 1) {
  pdl_trigger();
  const u32 cta = serpentine(blockIdx.x, p.ctas, p.backwards);
  const int channel = (cta % p.channel_blocks * CHANNEL_THREADS + threadIdx.x % CHANNEL_THREADS) * VEC;
  const u32 strip = cta / p.channel_blocks * (THREADS / CHANNEL_THREADS) + threadIdx.x / CHANNEL_THREADS;
  const u32 column = strip / p.output_y, plane = column / p.strips_x, image = plane / p.output_z;
  const int y = strip - column * p.output_y, x = (column - plane * p.strips_x) * PIXELS, z = plane - image * p.output_z;
  pdl_wait();
  if (strip >= p.strips || channel >= p.columns) return;

  Accumulator acc[PIXELS][VEC] = {};
  for (int tap_z = 0; tap_z < p.taps_z; tap_z++) {
    const int input_z = z * p.stride_z - p.padding_z + tap_z * p.dilation_z;
    #pragma unroll 1
    for (int tap_y = 0; tap_y < p.taps_y; tap_y++) {
      const int input_y = y * p.stride_y - p.padding_y + tap_y * p.dilation_y;
      if ((u32)input_z >= (u32)p.input_z || (u32)input_y >= (u32)p.input_y) continue;
      const i64 first_pixel = (((i64)image * p.input_z + input_z) * p.input_y + input_y) * p.input_x;
      const Operand* line = p.image + first_pixel * p.image_stride + channel;
      const Weight* filter = p.filter + (i64)(tap_z * p.taps_y + tap_y) * p.taps_x * p.filter_stride + channel;
      #pragma unroll 1
      for (int tap = 0; tap < p.taps_x; tap += TAPS) {
        add_taps(acc, p, line, filter, x * p.stride_x - p.padding_x + tap * p.dilation_x, tap, p.columns - channel);
      }
    }
  }

  auto row_of = [&](int pixel) { return x + pixel < p.output_x ? (int)(plane * p.output_y + y) * p.output_x + x + pixel : p.rows; };
  // The loads come first, since the compiler cannot move them above a store.
  VectorLoads loads[PIXELS];
  #pragma unroll
  for (int pixel = 0; pixel < PIXELS; pixel++) loads[pixel] = load_vector(p, 0, row_of(pixel), channel);
  #pragma unroll
  for (int pixel = 0; pixel < PIXELS; pixel++) store_vector(p, 0, row_of(pixel), channel, acc[pixel], loads[pixel]);
}
