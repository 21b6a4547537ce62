// Takes the place of sm90.cu, for a GEMM without a cluster. TMA and wgmma are done as soon as they are issued, and a
// fiber runs until it must wait. So a role that fails to wait gets far ahead of the others, and spoils the result.

inline u32 aligned_dynamic_smem() { return 0; }
inline int warp_index() { return threadIdx.x / 32; }
inline bool elect_one() { return __syncwarp(), threadIdx.x % 32 == 0; }
template <int REGISTERS> void setmaxnreg_dec() {}
template <int REGISTERS> void setmaxnreg_inc() {}

static fibers::Barrier named_barriers[16];

template <int ID, int THREADS> void named_barrier_sync(int warpgroup) { named_barriers[ID + warpgroup].wait(THREADS); }
template <int ID, int THREADS> void named_barrier_arrive(int warpgroup) { named_barriers[ID + warpgroup].arrive(THREADS); }

struct Mbarrier {
  struct State { i32 bytes; u8 arrivals, missing, phase; };
  u32 address;

  Mbarrier operator[](int index) const { return {address + 8 * index}; }
  State& state() const { return *(State*)__cvta_shared_to_generic(address); }
  void init(u8 arrivals) const { state() = {0, arrivals, arrivals, 0}; }
  void arrive() const { arrive_expect_tx(0); }
  void arrive_in_cta(int) const;
  void wait(int phase) const { fibers::wait_until([&] { return state().phase != phase; }); }

  void arrive_expect_tx(int bytes) const {
    if (state().missing-- == 0) fibers::fail("an mbarrier has too many arrivals");
    complete_tx(-bytes);
  }

  void complete_tx(int bytes) const {
    State& own = state();
    if ((own.bytes -= bytes) == 0 && own.missing == 0) own.missing = own.arrivals, own.phase ^= 1;
  }
};

inline void fence_mbarrier_init() {}
inline void fence_proxy_async() {}
inline void prefetch_tensor_map(const TensorMap&) {}
inline void prefetch_to_l2(const char*, int) {}

// A swizzle depends on the address alone.
inline u32& swizzled_word(u32 address, int row_bytes) {
  return *(u32*)__cvta_shared_to_generic(address ^ (address >> 7) % (row_bytes / 16) << 4);
}

// As `encoded` in memory.rs writes it.
struct Map {
  const char* start;
  int is_tf32, rank;
  struct { int size, stride, box; } axes[5];
  struct { int lower_corner, upper_corner, stride; } im2col[3];

  int row_bytes() const { return axes[0].box * axes[0].stride; }

  // Loads the innermost axis of a box, with zeros outside the tensor.
  void load_row(u32 to, Mbarrier done, const int* at) const {
    char bytes[128] = {};
    const char* from = start;
    bool is_inside = true;
    for (int i = 0; i < rank; i++) from += (i64)at[i] * axes[i].stride, is_inside &= (u32)at[i] < axes[i].size;
    if (is_inside) memcpy(bytes, from, imin(axes[0].box, axes[0].size - at[0]) * axes[0].stride);
    for (int i = 0; i < row_bytes(); i += 4) {
      const u32 word = *(const u32*)(bytes + i);
      swizzled_word(to + i, row_bytes()) = is_tf32 ? rounded_to_tf32(word) : word;
    }
    done.complete_tx(row_bytes());
  }
};

template <int CTAS = 1, class... Coordinates>
void tma_load(u32 to, const TensorMap& opaque, Mbarrier done, Coordinates... coordinates) {
  const Map& map = (const Map&)opaque;
  const int corner[] = {coordinates...};
  int at[] = {coordinates...}, axis;
  do {
    map.load_row(to, done, at);
    to += map.row_bytes();
    for (axis = 1; axis < map.rank && ++at[axis] == corner[axis] + map.axes[axis].box; axis++) at[axis] = corner[axis];
  } while (axis < map.rank);
}

template <bool HAS_DEPTH, class Point>
void tma_load_im2col(u32 to, const TensorMap& opaque, Mbarrier done, int channel, Point first, int image, Point tap) {
  constexpr int AXES = 2 + HAS_DEPTH;
  const Map& map = (const Map&)opaque;
  int corner[] = {first.x, first.y, HAS_DEPTH ? first.z : image, image};
  for (int pixel = 0; pixel < map.axes[1].box; pixel++, to += map.row_bytes()) {
    const int at[] = {channel, corner[0] + tap.x, corner[1] + tap.y, corner[2] + HAS_DEPTH * tap.z, corner[3]};
    map.load_row(to, done, at);
    int axis = 0;
    for (; axis < AXES; axis++) {
      const auto [lower_corner, upper_corner, stride] = map.im2col[axis];
      if ((corner[axis] += stride) < map.axes[1 + axis].size + upper_corner) break;
      corner[axis] = lower_corner;
    }
    corner[AXES] += axis == AXES;
  }
}

template <int ROW_BYTES, int STRIDE_BYTES = 8 * ROW_BYTES> u64 smem_descriptor(u32 address) {
  return address / 16 | (u64)STRIDE_BYTES << 32 | (u64)ROW_BYTES << 48;
}

template <class T> Slice<T> slice_at(u64 descriptor, int row) {
  const int row_bytes = descriptor >> 48;
  const u32 start = (u32)descriptor * 16 + row / 8 * (u16)(descriptor >> 32) + row % 8 * row_bytes;
  Slice<T> slice;
  for (int word = 0; word < 8; word++) slice.set(word, swizzled_word(start + 4 * word, row_bytes));
  return slice;
}

template <class T, class Accumulator> void multiply(int n, Accumulator* acc, u64 a, u64 b) {
  static Slice<T> of_warps[MAX_THREADS / 32][256];
  Slice<T>* const columns = of_warps[threadIdx.x / 32];
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane / 4;
  const Slice<T> rows[] = {slice_at<T>(a, row), slice_at<T>(a, row + 8)};
  for (int column = lane; column < n; column += 32) columns[column] = slice_at<T>(b, column);
  __syncwarp();
  for (int i = 0; i < n / 2; i++) acc[i] += (Accumulator)rows[i / 2 % 2].dot(columns[i / 4 * 8 + lane % 4 * 2 + i % 2]);
  __syncwarp();
}

template <class Accumulator> void run_wgmma(const char* instruction, Accumulator* acc, u64 a, u64 b) {
  const char* const shape = strstr(instruction, "m64n");
  auto is_of = [&](const char* type) { return strstr(shape, type); };
  const auto typed = is_of(".f16") ? multiply<f16, Accumulator> : is_of(".bf16") ? multiply<bf16, Accumulator>
                   : is_of(".s8") ? multiply<i8, Accumulator> : is_of(".e4m3") ? multiply<e4m3, Accumulator>
                   : multiply<tf32, Accumulator>;
  typed(atoi(shape + 4), acc, a, b);
}

// The one `asm volatile` that is left in a kernel's text is that of the function `wgmma(acc, a, b)`.
#define asm
#define volatile(...) run_wgmma(#__VA_ARGS__, acc, a, b)

inline void wgmma_fence() {}
inline void wgmma_commit() {}
template <int PENDING> void wgmma_wait() {}
template <class T> void fence_registers(T&) {}

// Only a cluster comes to these.
inline void in_a_cluster() { fibers::fail("clusters are not emulated"); }
inline void cluster_sync() { in_a_cluster(); }
inline void cluster_arrive() { in_a_cluster(); }
inline void cluster_wait() { in_a_cluster(); }
inline u32 in_cta(u32, int) { return in_a_cluster(), 0; }
template <class T> void store_async(u32, const T*, u32) { in_a_cluster(); }
template <class T> T opaque_select(int condition, T chosen, T otherwise) { return condition ? chosen : otherwise; }
