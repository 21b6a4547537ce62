// A recurrent layer with a CTA for each sequence and direction, and a thread for each hidden unit: slow, and the
// reference for recurrent.cu, whose definitions it shares.

KERNEL((HIDDEN + 31) / 32 * 32, 1) {
  __shared__ float hidden[HIDDEN], outputs[HIDDEN];
  pdl_trigger();
  pdl_wait();
  const int direction = blockIdx.x % p.directions, sequence = blockIdx.x / p.directions;
  const int unit = imin(threadIdx.x, HIDDEN - 1), length = p.lengths[sequence];
  auto row_of = [&](i64 index) { return (index * p.sequences + sequence) * p.directions + direction; };
  auto emit = [&](int index, float value) {
    __syncthreads();
    if (threadIdx.x < HIDDEN) outputs[unit] = value;
    __syncthreads();
    if (threadIdx.x >= HIDDEN / VEC) return;
    const int row = index * p.sequences + sequence, column = threadIdx.x * VEC;
    float vector[VEC];
    for (int i = 0; i < VEC; i++) vector[i] = outputs[column + i];
    store_vector(p, direction, row, column, vector, load_vector(p, direction, row, column));
  };

  float states[STATES];
  for (int state = 0; state < STATES; state++) states[state] = p.initial[row_of(state) * HIDDEN + unit];
  for (int step = 0; step < p.steps; step++) {
    const int time = direction < p.first_reversed ? step : p.steps - 1 - step;
    if (threadIdx.x < HIDDEN) hidden[unit] = rounded_to<Operand>(states[0]);
    __syncthreads();
    float x[GATES], recurred[GATES];
    for (int gate = 0; gate < GATES; gate++) {
      const i64 weight_row = (direction * GATES + gate) * HIDDEN + unit;
      x[gate] = get(load<1>(p.x + (row_of(time) * GATES + gate) * HIDDEN + unit), 0);
      recurred[gate] = p.bias[weight_row];
      for (int k = 0; k < HIDDEN; k += 4) {
        const auto weights = load<4>(p.weights + weight_row * HIDDEN + k);
        for (int i = 0; i < 4; i++) recurred[gate] += get(weights, i) * hidden[k + i];
      }
    }
    cell_step(x, recurred, states, time < length);
    emit(time, time < length ? states[0] : 0);
  }
  for (int state = 0; state < STATES; state++) emit(p.steps + state, states[state]);
}
