// Takes the place of mma_sync.cu. The fragments are those of the PTX manual's m16n8k8, m16n8k16 and m16n8k32.

struct tf32 { u32 bits; };

// Calls `read` with the values of all the warp's lanes.
template <class T, class Read> void among_lanes(const T& own, Read read) {
  static T values[MAX_THREADS];
  values[threadIdx.x] = own;
  __syncwarp();
  read(values + threadIdx.x / 32 * 32);
  __syncwarp();
}

inline void ldmatrix(u32 (&m)[4], u32 row, bool transposes = false) {
  const int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  among_lanes(row, [&](const u32* rows) {
    for (int i = 0; i < 4; i++) {
      auto at = [&](int y, int x) -> u32 { return ((u16*)__cvta_shared_to_generic(rows[8 * i + y]))[x]; };
      m[i] = transposes ? at(pair, group) | at(pair + 1, group) << 16 : at(group, pair) | at(group, pair + 1) << 16;
    }
  });
}

inline void ldmatrix_trans(u32 (&m)[4], u32 row) { ldmatrix(m, row, true); }

inline u32 rounded_to_tf32(u32 word) { return (word & 0x7fffffff) > 0x7f800000 ? word : (word + 0x1000) & ~0x1fffu; }

template <class T> void round_operands(T, u32 (&)[4]) {}

inline void round_operands(tf32, u32 (&m)[4]) {
  for (u32& word : m) word = rounded_to_tf32(word);
}

// A tensor core ignores the low bits of an operand that was not rounded.
inline float widen(tf32, u32 word, int) { return __uint_as_float(word & ~0x1fffu); }

// 32 bytes of one row or column.
template <class T> struct Slice {
  static constexpr int PER_WORD = 4 / sizeof(T);
  float values[8 * PER_WORD];

  void set(int position, u32 word) {
    for (int i = 0; i < PER_WORD; i++) values[position * PER_WORD + i] = widen(T{}, word, i);
  }

  __attribute__((optimize("O2"))) float dot(const Slice& other) const {
    float sum = 0;
    for (int i = 0; i < 8 * PER_WORD; i++) sum += values[i] * other.values[i];
    return sum;
  }
};

template <class T, class Accumulator> void mma_sync(T, Accumulator* d, const u32* a, const u32* b) {
  static struct { Slice<T> rows[16], columns[8]; } warps[MAX_THREADS / 32];
  auto& [rows, columns] = warps[threadIdx.x / 32];
  const int group = threadIdx.x % 32 / 4, word = threadIdx.x % 4;
  for (int i = 0; i < 4; i++) rows[group + i % 2 * 8].set(word + i / 2 * 4, a[i]);
  for (int i = 0; i < 2; i++) columns[group].set(word + i * 4, b[i]);
  __syncwarp();
  for (int i = 0; i < 4; i++) d[i] += (Accumulator)rows[group + i / 2 * 8].dot(columns[2 * word + i % 2]);
  __syncwarp();
}
