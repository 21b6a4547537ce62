// Takes the place of mma_sync.cu on the host, for floats. The fragments are those of the PTX manual's m16n8k16 and m16n8k8.

struct tf32 { u32 bits; };

inline u32 shared_address(const void* pointer) { return (const char*)pointer - dynamic_shared(); }
inline char* __cvta_shared_to_generic(u32 address) { return dynamic_shared() + address; }

// A copy spoils its target at once and lands only at the wait, so one that is early or unawaited gives NaN.
struct Copy { u32 to; char bytes[16]; };
static Copy copies[MAX_THREADS][512];
static int pending[MAX_THREADS];

inline void cp_async(u32 to, const char* from, int bytes) {
  Copy& copy = copies[threadIdx.x][pending[threadIdx.x]++] = {to};
  memcpy(copy.bytes, from, bytes);
  memset(dynamic_shared() + to, 0xff, 16);
}

inline void cp_async_commit() {}

template <int PENDING> void cp_async_wait_and_sync() {
  static_assert(PENDING == 0, "groups of copies are not told apart");
  for (int& count = pending[threadIdx.x]; count > 0; count--) {
    const Copy& copy = copies[threadIdx.x][count - 1];
    memcpy(dynamic_shared() + copy.to, copy.bytes, 16);
  }
  __syncthreads();
}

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
      auto at = [&](int y, int x) -> u32 { return ((unsigned short*)(dynamic_shared() + rows[8 * i + y]))[x]; };
      m[i] = transposes ? at(pair, group) | at(pair + 1, group) << 16 : at(group, pair) | at(group, pair + 1) << 16;
    }
  });
}

inline void ldmatrix_trans(u32 (&m)[4], u32 row) { ldmatrix(m, row, true); }

template <class T> void round_operands(T, u32 (&)[4]) {}

inline void round_operands(tf32, u32 (&m)[4]) {
  for (u32& word : m) word = (word & 0x7fffffff) > 0x7f800000 ? word : (word + 0x1000) & ~0x1fffu;
}

inline float element(f16, u32 word, int i) { return widen_half(word, i); }
inline float element(bf16, u32 word, int i) { return __uint_as_float(word >> 16 * i << 16); }
inline float element(tf32, u32 word, int i) { return i ? 0 : __uint_as_float(word); }

template <class T> void mma_sync(T type, float* d, const u32* a, const u32* b) {
  struct Fragments { float a[4][2], b[2][2]; } own;
  for (int i = 0; i < 8; i++) own.a[i / 2][i % 2] = element(type, a[i / 2], i % 2);
  for (int i = 0; i < 4; i++) own.b[i / 2][i % 2] = element(type, b[i / 2], i % 2);
  among_lanes(own, [&](const Fragments* lanes) {
    for (int i = 0; i < 4; i++) {
      const Fragments *row = lanes + threadIdx.x % 32 / 4 * 4, *column = lanes + (threadIdx.x % 4 * 2 + i % 2) * 4;
      for (int word = 0; word < 8; word++) {
        const float *x = row[word % 4].a[word / 4 * 2 + i / 2], *y = column[word % 4].b[word / 4];
        d[i] += x[0] * y[0] + x[1] * y[1];
      }
    }
  });
}
