// A persistent recurrent layer: one launch takes its sequences through all steps, with the weights in registers.
//
// A cluster takes up to 8 sequences of one direction. Its warps share the hidden units, in groups of 8. In each step
// a warp multiplies its units' weights by the whole hidden state, applies the cell, and sends its part of the next
// hidden state to every CTA of the cluster. As in an MMA's result, a thread has one unit of two sequences.
//
// The host defines Input, Operand, HIDDEN, GATES, STATES, cell_step, and:
//   CLUSTER, WARPS   the CTAs that share the units, and the warps of each
//   SEQUENCES        the sequences of a cluster
//   GROUPS           the groups of units of a warp
//   RESIDENT         how many 64-byte chunks of each weight row stay in registers; the rest come from L1 or L2
//   USES_MMA         whether tensor cores multiply, in MmaType

constexpr int ROW_BYTES = HIDDEN * sizeof(Operand), CHUNKS = (ROW_BYTES + 63) / 64;
constexpr int PER_PACK = 16 / sizeof(Operand);
// An odd number of chunks puts the two rows that a quarter of a warp reads into different banks.
constexpr int PITCH = 4 * (CHUNKS | 1);

// A thread's 16 bytes of a chunk. Both operands take K in the same order, so that order is free.
typedef Pack<Operand, PER_PACK> Fragment;
typedef Fragment HiddenState[8][PITCH];

// The sums of a thread's unit, for each gate and each of its two sequences.
struct Products {
#if USES_MMA
  // An MMA's upper and lower rows are two gates. Each half of a chunk has its own chain of MMAs.
  float acc[(GATES + 1) / 2][2][4] = {};

  INLINE void add(const Fragment (&weights)[GATES], const HiddenState& hidden, int chunk) {
    const Fragment state = hidden[threadIdx.x % 32 / 4][4 * chunk + threadIdx.x % 4];
    u32 b[4];
    memcpy(b, &state, 16);
    round_operands(MmaType{}, b);
#pragma unroll
    for (int gate = 0; gate < GATES; gate += 2) {
      u32 upper[4], lower[4] = {};
      memcpy(upper, &weights[gate], 16);
      if (gate + 1 < GATES) memcpy(lower, &weights[gate + 1], 16);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        u32 a[4] = {upper[2 * half], lower[2 * half], upper[2 * half + 1], lower[2 * half + 1]};
        round_operands(MmaType{}, a);
        mma_sync(MmaType{}, acc[gate / 2][half], a, b + 2 * half);
      }
    }
  }

  INLINE float sum(int gate, int own) const {
    return acc[gate / 2][0][gate % 2 * 2 + own] + acc[gate / 2][1][gate % 2 * 2 + own];
  }
#else
  // The four threads of a unit each have a part of K, for all sequences.
  float acc[GATES][SEQUENCES] = {};

  INLINE void add(const Fragment (&weights)[GATES], const HiddenState& hidden, int chunk) {
#pragma unroll
    for (int sequence = 0; sequence < SEQUENCES; sequence++) {
      const Fragment state = hidden[sequence][4 * chunk + threadIdx.x % 4];
#pragma unroll
      for (int i = 0; i < GATES * PER_PACK; i++) {
        acc[i % GATES][sequence] += get(weights[i % GATES], i / GATES) * get(state, i / GATES);
      }
    }
  }

  INLINE float sum(int gate, int own) const {
    float mine = 0;
#pragma unroll
    for (int sequence = own; sequence < SEQUENCES; sequence += 2) {
      float total = acc[gate][sequence] + __shfl_xor_sync(~0u, acc[gate][sequence], 1);
      total += __shfl_xor_sync(~0u, total, 2);
      mine = sequence / 2 == threadIdx.x % 4 ? total : mine;
    }
    return mine;
  }
#endif
};

// The sequences and the direction of this CTA.
struct Job {
  int direction, first_sequence;

  // A sequence beyond the batch repeats the last one, and is never stored.
  INLINE int sequence(const Params& p, int in_tile) const { return imin(first_sequence + in_tile, p.sequences - 1); }
  INLINE i64 row(const Params& p, i64 index, int in_tile) const {
    return (index * p.sequences + sequence(p, in_tile)) * p.directions + direction;
  }
  INLINE int time(const Params& p, int step) const { return direction < p.first_reversed ? step : p.steps - 1 - step; }
};

INLINE int own_sequence(int own) { return threadIdx.x % 4 * 2 + own; }

// One thread's part of a group of units.
struct Group {
  int first_unit;
  Fragment resident[imax(RESIDENT, 1)][GATES];
  float bias[GATES], states[2][STATES];
  Pack<Input, 1> next_x[2][GATES];

  INLINE int unit() const { return first_unit + threadIdx.x % 32 / 4; }

  INLINE void load_weights(Fragment (&weights)[GATES], const Params& p, Job job, int chunk) const {
    const int k = (4 * chunk + threadIdx.x % 4) * PER_PACK;
#pragma unroll
    for (int gate = 0; gate < GATES; gate++) {
      const Operand* from = p.weights + ((job.direction * GATES + gate) * HIDDEN + unit()) * HIDDEN + k;
      weights[gate] = ROW_BYTES % 64 == 0 || k < HIDDEN ? load<PER_PACK>(from) : Fragment{};
    }
  }

  INLINE void prefetch_x(const Params& p, Job job, int step) {
#pragma unroll
    for (int i = 0; i < 2 * GATES; i++) {
      const i64 row = job.row(p, job.time(p, imin(step, p.steps - 1)), own_sequence(i / GATES));
      next_x[i / GATES][i % GATES] = load<1>(p.x + (row * GATES + i % GATES) * HIDDEN + unit());
    }
  }

  INLINE void start(const Params& p, Job job) {
#pragma unroll
    for (int chunk = 0; chunk < RESIDENT; chunk++) load_weights(resident[chunk], p, job, chunk);
#pragma unroll
    for (int gate = 0; gate < GATES; gate++) bias[gate] = p.bias[(job.direction * GATES + gate) * HIDDEN + unit()];
#pragma unroll
    for (int i = 0; i < 2 * STATES; i++) {
      states[i % 2][i / 2] = p.initial[job.row(p, i / 2, own_sequence(i % 2)) * HIDDEN + unit()];
    }
    prefetch_x(p, job, 0);
  }

  INLINE void advance(const Params& p, Job job, int step, const HiddenState& hidden, const bool (&is_running)[2]) {
    Products products;
#pragma unroll
    for (int chunk = 0; chunk < RESIDENT; chunk++) products.add(resident[chunk], hidden, chunk);
#pragma unroll 2
    for (int chunk = RESIDENT; chunk < CHUNKS; chunk++) {
      Fragment streamed[GATES];
      load_weights(streamed, p, job, chunk);
      products.add(streamed, hidden, chunk);
    }
#pragma unroll
    for (int own = 0; own < 2; own++) {
      float x[GATES], recurred[GATES];
#pragma unroll
      for (int gate = 0; gate < GATES; gate++) {
        x[gate] = get(next_x[own][gate], 0), recurred[gate] = products.sum(gate, own) + bias[gate];
      }
      cell_step(x, recurred, states[own], is_running[own]);
    }
    prefetch_x(p, job, step + 1);
  }

  // Transposes a state, so that each lane has the whole group for the sequence `lane % 8`.
  INLINE void take_vector(float (&vector)[VEC], int state) const {
#pragma unroll
    for (int i = 0; i < VEC; i++) {
      const int source = 4 * i + threadIdx.x % 8 / 2;
      const float even = __shfl_sync(~0u, states[0][state], source), odd = __shfl_sync(~0u, states[1][state], source);
      vector[i] = threadIdx.x % 2 ? odd : even;
    }
  }

  INLINE void emit(const Params& p, Job job, int index, const float (&vector)[VEC]) const {
    const int lane = threadIdx.x % 32, sequence = job.first_sequence + lane;
    const int row = lane < SEQUENCES && sequence < p.sequences ? index * p.sequences + sequence : p.rows;
    store_vector(p, job.direction, row, first_unit, vector, load_vector(p, job.direction, row, first_unit));
  }
};

// Two hidden states take turns. A warp can only start to overwrite one after it has received every other warp's
// part of the other, which they sent when they had read this one.
struct Exchange {
  HiddenState hidden[2];
  u64 mbarriers[2];

#if CLUSTER > 1
  INLINE Mbarrier received(int step) const { return {shared_address(mbarriers + step % 2)}; }

  INLINE void start() const {
    if (threadIdx.x < 2) received(threadIdx.x).init(1), fence_mbarrier_init();
    cluster_sync_ordered();
  }

  INLINE void wait(int step) const {
    if (threadIdx.x == 0) received(step).arrive_expect_tx(8 * ROW_BYTES);
    received(step).wait((step - 1) / 2 % 2);
  }

  // The four lanes with the same vector share the CTAs that it goes to.
  INLINE void send(Fragment& to, Fragment fragment, int step) const {
#pragma unroll
    for (int first = 0; first < CLUSTER; first += 4) {
      const int rank = first + threadIdx.x % 32 / 8;
      if (rank < CLUSTER) store_async(in_cta(shared_address(&to), rank), fragment.words, in_cta(received(step).address, rank));
    }
  }

  INLINE void finish() const { cluster_sync(); }
#else
  INLINE void start() const { __syncthreads(); }
  INLINE void wait(int) const { __syncthreads(); }
  INLINE void send(Fragment& to, Fragment fragment, int) const {
    if (threadIdx.x % 32 < 8) to = fragment;
  }
  INLINE void finish() const {}
#endif

  INLINE void send_group(const float (&vector)[VEC], int first_unit, int step) {
#pragma unroll
    for (int first = 0; first < VEC; first += PER_PACK) {
      Fragment& to = hidden[step % 2][threadIdx.x % 8][(first_unit + first) / PER_PACK];
      send(to, packed<Operand, PER_PACK>(vector + first), step);
    }
  }

  // The padding of both, and the first hidden state.
  INLINE void fill(const Params& p, Job job) {
    for (int i = threadIdx.x; i < 8 * PITCH; i += 32 * WARPS) {
      const int k = i % PITCH * PER_PACK;
      float values[PER_PACK];
#pragma unroll
      for (int j = 0; j < PER_PACK; j++) values[j] = k < HIDDEN ? p.initial[job.row(p, 0, i / PITCH) * HIDDEN + k + j] : 0;
      hidden[0][i / PITCH][i % PITCH] = packed<Operand, PER_PACK>(values);
      hidden[1][i / PITCH][i % PITCH] = {};
    }
  }
};

KERNEL(32 * WARPS, 1) {
  __shared__ Exchange exchange;
  pdl_trigger();
  const int cluster = blockIdx.x / CLUSTER;
  const Job job = {cluster % p.directions, cluster / p.directions * SEQUENCES};
  Group groups[GROUPS];
  auto each_group = [&](auto visit) {
#pragma unroll
    for (Group& group : groups) {
      if (HIDDEN == 8 * CLUSTER * WARPS * GROUPS || group.first_unit < HIDDEN) visit(group);
    }
  };
#pragma unroll
  for (int i = 0; i < GROUPS; i++) groups[i].first_unit = 8 * ((i * WARPS + threadIdx.x / 32) * CLUSTER + blockIdx.x % CLUSTER);
  pdl_wait();
  each_group([&](Group& group) { group.start(p, job); });
  const int lengths[2] = {p.lengths[job.sequence(p, own_sequence(0))], p.lengths[job.sequence(p, own_sequence(1))]};
  const int vector_length = p.lengths[job.sequence(p, threadIdx.x % 8)];
  exchange.fill(p, job);
  exchange.start();

  // A warp without units sends nothing, so nothing would keep it in step with the mbarriers.
  const int steps = groups[0].first_unit < HIDDEN ? p.steps : 0;
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    const int time = job.time(p, step);
    const bool is_running[2] = {time < lengths[0], time < lengths[1]};
    if (step > 0) exchange.wait(step);
    each_group([&](Group& group) {
      group.advance(p, job, step, exchange.hidden[step % 2], is_running);
      float vector[VEC];
      group.take_vector(vector, 0);
      if (step + 1 < steps) exchange.send_group(vector, group.first_unit, step + 1);
#pragma unroll
      for (float& value : vector) value = time < vector_length ? value : 0;
      group.emit(p, job, time, vector);
    });
  }

  each_group([&](Group& group) {
#pragma unroll
    for (int state = 0; state < STATES; state++) {
      float vector[VEC];
      group.take_vector(vector, state);
      group.emit(p, job, p.steps + state, vector);
    }
  });
  exchange.finish();
}
