// A first convolution with a thread for each vector of results: slow, and the reference for stem.cu.
// The host defines THREADS, `as_operand`, and what both have in common:
//   Element, WEIGHT_PITCH  the weights' type, and the elements from one tap to the next
//   CHANNELS, TAPS
//   pixel, pixel_load      compute all channels of one input pixel

KERNEL(THREADS, 1) {
  pdl_trigger();
  pdl_wait();
  const int vectors = (p.columns + VEC - 1) / VEC;
  const i64 thread = (i64)blockIdx.x * THREADS + threadIdx.x;
  if (thread / vectors >= p.rows) return;
  const int row = thread / vectors, column = thread % vectors * VEC;
  const Origin origin = origin_of(p, row);

  Accumulator acc[VEC] = {};
  for (Tap tap; tap.number < TAPS; tap.advance(p)) {
    if (!tap.is_inside(p, origin.corner)) continue;
    const int at = Origin{origin.corner, 0}.pixel(p) + tap.pixels(p);
    Accumulator values[WEIGHT_PITCH] = {};
    pixel(p, origin.image, at, 0, values, pixel_load(p, origin.image, at, 0));
    const auto input = packed<Element, WEIGHT_PITCH>(values);
    #pragma unroll
    for (int i = 0; i < VEC; i++) {
      const auto weights = load<WEIGHT_PITCH>(p.weights + ((column + i) * TAPS + tap.number) * WEIGHT_PITCH);
      #pragma unroll
      for (int c = 0; c < CHANNELS; c++) acc[i] += as_operand(get(input, c)) * as_operand(get(weights, c));
    }
  }
  store_vector(p, 0, row, column, acc, load_vector(p, 0, row, column));
}
