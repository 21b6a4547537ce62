// A product without tensor cores: it takes every problem, runs FP32, and is the reference for the
// other tactics. The host defines TILE (rows and columns of a block), Operand and ROUNDS_TO_TF32.

constexpr int THREADS = 2 * TILE, DEPTH = 16, ROWS_EACH = TILE / 16;

template <class T> INLINE T as_multiplied(T x) { return x; }

INLINE float as_multiplied(float x) {
  return ROUNDS_TO_TF32 && x == x ? __uint_as_float((__float_as_uint(x) + 0x1000) & ~0x1fffu) : x;
}

// Reads 8 channels, of which the first `count` exist.
INLINE void read_channels(Sum (&values)[8], const Operand* from, int count) {
  constexpr int WIDE = least(8, 16 / sizeof(Operand));
  if (count >= 8 && (u64)from % (WIDE * sizeof(Operand)) == 0) {
    #pragma unroll
    for (int i = 0; i < 8; i++) values[i] = as_multiplied(get(load<WIDE>(from + i / WIDE * WIDE), i % WIDE));
  } else {
    #pragma unroll
    for (int i = 0; i < 8; i++) values[i] = i < count ? as_multiplied(get(load<1>(from + i), 0)) : 0;
  }
}

KERNEL(THREADS, 1) {
  __shared__ Pack<Sum, 4> activations[DEPTH][TILE / 4], weights[DEPTH][TILE / 4];
  admit_next_kernel();
  const int column_tiles = (p.columns + TILE - 1) / TILE, row_tiles = (p.rows + TILE - 1) / TILE;
  const int first_column = blockIdx.x % column_tiles * TILE, first_row = blockIdx.x / column_tiles % row_tiles * TILE;
  const int batch = blockIdx.x / column_tiles / row_tiles;

  const int line = threadIdx.x % TILE, part = threadIdx.x / TILE * 8;
  const Origin origin = origin_of(p, least(first_row + line, p.rows - 1));
  const Operand* a = p.a + batch * p.a_batch_stride + part;
  const Operand* b = p.b + batch * p.b_batch_stride + part;
  b += (i64)least(first_column + line, p.columns - 1) * p.taps * p.b_row_stride;
  Tap tap;
  int channel = 0;
  Sum next_a[8], next_b[8];
  auto read_next = [&] {
    const int count = p.channels - channel - part;
    const i64 pixel = origin.pixel + tap.pixels(p);
    read_channels(next_a, a + pixel * p.a_row_stride + channel, tap.is_inside(p, origin.corner) ? count : 0);
    read_channels(next_b, b + tap.number * p.b_row_stride + channel, count);
    if ((channel += DEPTH) >= p.channels) channel = 0, tap.advance(p);
  };

  const int row = threadIdx.x / (TILE / RUN) * ROWS_EACH, column = threadIdx.x % (TILE / RUN) * RUN;
  Sum sums[ROWS_EACH][RUN] = {};
  await_previous_kernel();
  read_next();
  for (bool goes_on = true; goes_on;) {
    __syncthreads();
    #pragma unroll
    for (int i = 0; i < 8; i++) {
      activations[part + i][line / 4].words[line % 4] = next_a[i];
      weights[part + i][line / 4].words[line % 4] = next_b[i];
    }
    __syncthreads();
    if ((goes_on = tap.number < p.taps)) read_next();
    #pragma unroll
    for (int k = 0; k < DEPTH; k++) {
      #pragma unroll
      for (int i = 0; i < ROWS_EACH * RUN; i++) {
        const int down = i / RUN, across = i % RUN;
        sums[down][across] += activations[k][row / 4 + down / 4].words[down % 4] *
                              weights[k][column / 4 + across / 4].words[across % 4];
      }
    }
  }
  #pragma unroll
  for (int down = 0; down < ROWS_EACH; down++) {
    const int y = first_row + row + down, x = first_column + column;
    finish_run(p, batch, y, x, sums[down], fetch_run(p, batch, y, x));
  }
}
