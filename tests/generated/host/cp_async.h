// Takes the place of cp_async.cu. A copy spoils its target at once and lands only when its group is awaited, so one that
// is early or unawaited gives NaN.

struct Copy {
  void* to;
  int size, group;
  char bytes[16];
};

static struct Copies {
  Copy pending[512];
  int first, end, groups, cta;

  void start(void* to, int size, const void* from, int bytes) {
    if (cta != fibers::ctas_run) cta = fibers::ctas_run, first = end;
    if (end - first == 512) fibers::fail("too many copies are pending");
    if (((u64)to | (bytes ? (u64)from : 0)) % size) fibers::fail("a copy is misaligned");
    Copy& copy = pending[end++ % 512] = {to, size, groups};
    memcpy(copy.bytes, from, bytes);
    memset(to, 0xff, size);
  }

  void land_all_but(int latest_groups) {
    for (; cta == fibers::ctas_run && first < end && pending[first % 512].group < groups - latest_groups; first++) {
      const Copy& copy = pending[first % 512];
      memcpy(copy.to, copy.bytes, copy.size);
    }
  }
} copies[MAX_THREADS];

inline void cp_async(u32 to, const char* from, int bytes) {
  copies[threadIdx.x].start(__cvta_shared_to_generic(to), 16, from, bytes);
}

template <int BYTES> void stream(void* to, const void* from, bool exists) {
  copies[threadIdx.x].start(to, BYTES, from, exists ? BYTES : 0);
}

inline void cp_async_commit() { copies[threadIdx.x].groups++; }
template <int PENDING> void cp_async_wait() { copies[threadIdx.x].land_all_but(PENDING); }
template <int PENDING> void cp_async_wait_and_sync() { cp_async_wait<PENDING>(), __syncthreads(); }
