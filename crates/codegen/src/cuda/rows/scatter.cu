// A CTA copies TILE elements, finds the updates of the rows among them, and then writes those rows anew. LANES
// threads share the updates of VECTOR neighbours in a row. The host defines THREADS, TILE, LANES, VECTOR, COPIED,
// MAX_ROWS, LENGTH, COMBINES, Input, Update, Held, identity and step.

constexpr int CELLS = THREADS / LANES;

INLINE void copy_tile(const Params& p, i64 start, int size) {
  constexpr int STEPS = (TILE + THREADS * COPIED - 1) / (THREADS * COPIED);
  const int whole = size / COPIED * COPIED;
  Neighbours<COPIED, COPIED, Input> vectors[STEPS];
  #pragma unroll
  for (int s = 0; s < STEPS; s++) {
    const int at = (s * THREADS + threadIdx.x) * COPIED;
    vectors[s].fetch(p.input + start + at, whole - at);
  }
  #pragma unroll
  for (int s = 0; s < STEPS; s++) {
    Held values[COPIED];
    #pragma unroll
    for (int i = 0; i < COPIED; i++) values[i] = vectors[s][i];
    store_first<COPIED>(p.output + start + (s * THREADS + threadIdx.x) * COPIED, values, vectors[s].count);
  }
  const int rest = whole + threadIdx.x;
  if (rest < size) store(p.output + start + rest, {(Held)get(load<1>(p.input + start + rest), 0)});
}

// Gives each of `count` rows the least span that holds all its updates. Returns whether any has one.
INLINE bool find_spans(const Params& p, int first_row, int count, Span* spans) {
  if constexpr (IS_SORTED) {
    const Span all = narrowed(p, {0, p.count}, first_row, first_row + count);
    if (all.first == all.end) return false;
    for (int i = threadIdx.x; i < count; i += THREADS) spans[i] = narrowed(p, all, first_row + i, first_row + i + 1);
    __syncthreads();
    return true;
  } else {
    for (int i = threadIdx.x; i < count; i += THREADS) spans[i] = {p.count, 0};
    __syncthreads();
    bool has_any = false;
    for (int number = threadIdx.x; number < p.count; number += THREADS) {
      const u32 i = row_of(p, number) - first_row;
      if (i < count) atomicMin(&spans[i].first, number), atomicMax(&spans[i].end, number + 1), has_any = true;
    }
    return __syncthreads_or(has_any);
  }
}

template <class T> INLINE void apply(Held (&cells)[VECTOR], const T* from) {
  Neighbours<VECTOR, VECTOR, T> update;
  update.fetch(from, VECTOR);
  #pragma unroll
  for (int i = 0; i < VECTOR; i++) cells[i] = step(cells[i], update[i]);
}

KERNEL(THREADS, 1) {
  __shared__ Span spans[MAX_ROWS];
  const i64 start = (i64)blockIdx.x * TILE;
  const int size = minimum<i64>(TILE, p.rows * LENGTH - start), first_row = start / LENGTH;
  const int lane = threadIdx.x / CELLS;
  pdl_trigger();
  pdl_wait();
  copy_tile(p, start, size);
  if (!find_spans(p, first_row, (start + size - 1) / LENGTH - first_row + 1, spans)) return;
  // Threads that share cells have one round, which all of them take part in.
  for (int offset = threadIdx.x % CELLS * VECTOR; offset < TILE; offset += CELLS * VECTOR) {
    const i64 at = start + offset, column = at % LENGTH;
    const int row = at / LENGTH;
    const Span span = offset < size ? spans[row - first_row] : Span{0, 0};
    const bool is_updated = span.first < span.end;
    if (LANES == 1 && !is_updated) continue;
    Held cells[VECTOR];
    #pragma unroll
    for (int i = 0; i < VECTOR; i++) cells[i] = identity();
    if constexpr (COMBINES) {
      if (lane == 0 && is_updated) apply(cells, p.input + at);
      #pragma unroll 4
      for (int number = span.first + lane; number < span.end; number += LANES) {
        if (IS_SORTED || row_of(p, number) == row) apply(cells, update_of(p, number) + column);
      }
      all_reduce<LANES, CELLS>(cells, [](Held x, Held y) { return step(x, y); });
    } else {
      apply(cells, update_of(p, span.end - 1) + column);
    }
    store_first<VECTOR>(p.output + at, cells, lane == 0 && is_updated ? VECTOR : 0);
  }
}
