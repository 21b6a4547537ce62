// Lets kernels compile and run on the host. A CTA's threads are fibers that take turns wherever one would wait for another.

#undef _FORTIFY_SOURCE  // it forbids jumps between stacks
#include <math.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define INLINE inline
#define IN_GLOBAL_MEMORY(pointer)
#define __shared__ static
#define KERNEL(threads, resident) void kernel(const Params p)

struct Coordinate { unsigned x; };
static Coordinate threadIdx, blockIdx, gridDim;

// Under PDL, a store before the wait would race with the kernel before.
constexpr int MAX_THREADS = 1024;
static bool has_waited[MAX_THREADS];
static unsigned early_stores;

template <class To, class From> To with_bits_of(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline float __uint_as_float(unsigned bits) { return with_bits_of<float>(bits); }
inline unsigned __float_as_uint(float x) { return with_bits_of<unsigned>(x); }
inline double __longlong_as_double(long long bits) { return with_bits_of<double>(bits); }
template <class T> T __ldg(const T* from) { return *from; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }

// Fibers are never interrupted.
template <class T> T exchanged(T* at, T value) {
  const T old = *at;
  *at = value;
  return old;
}

template <class T> T atomicAdd(T* at, T value) { return exchanged(at, *at + value); }
template <class T> T atomicMin(T* at, T value) { return exchanged(at, value < *at ? value : *at); }
template <class T> T atomicMax(T* at, T value) { return exchanged(at, value > *at ? value : *at); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned word = 0;
  for (int i = 0; i < 4; i++) word |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return word;
}

constexpr int MAX_SHARED_BYTES = 256 << 10;

inline char* dynamic_shared() {
  alignas(16) static char bytes[MAX_SHARED_BYTES];
  return bytes;
}

// Static shared memory lies near the dynamic one, on either side.
inline unsigned shared_address(const void* pointer) { return (const char*)pointer - dynamic_shared(); }
inline char* __cvta_shared_to_generic(unsigned address) { return dynamic_shared() + (int)address; }
inline void __builtin_assume(bool) {}

inline void pdl_trigger() {}
inline void pdl_wait() { has_waited[threadIdx.x] = true; }
template <int BYTES> void write_if(bool condition, void* to, const void* from) {
  early_stores += !has_waited[threadIdx.x];
  if (condition) memcpy(to, from, BYTES);
}
inline float widen_half(unsigned word, int lane) {
  return with_bits_of<_Float16>((unsigned short)(word >> 16 * lane));
}
inline unsigned half_bits(float x) { return with_bits_of<unsigned short>((_Float16)x); }
inline unsigned narrow_halves(float low, float high) { return half_bits(low) | half_bits(high) << 16; }
template <class Function> unsigned on_halves(Function at) { return narrow_halves(at(0), at(1)); }
inline unsigned multiply_add_halves(unsigned x, unsigned y, unsigned z) {
  return on_halves([&](int i) { return widen_half(x, i) * widen_half(y, i) + widen_half(z, i); });
}
inline unsigned multiply_halves(unsigned x, unsigned y) { return multiply_add_halves(x, y, 0x80008000); }
inline unsigned subtract_halves(unsigned x, unsigned y) { return multiply_add_halves(y, 0xbc00bc00, x); }
inline unsigned mask_and_set(unsigned word, unsigned mask, unsigned set) { return word & mask | set; }
inline int signed_byte(unsigned word, int lane) { return (signed char)(word >> 8 * lane); }
inline unsigned quantized(float x) { return x != x ? 0 : (int)fminf(fmaxf(rintf(x), -128), 127) & 0xff; }
inline unsigned quantize_pair(float low, float high, unsigned rest) {
  return quantized(low) | quantized(high) << 8 | rest << 16;
}
inline float __fmul_rz(float x, float y) { return isfinite(x) ? fminf(x * y, 3.4e38f) : x * y; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline float fast_tanh(float x) { return tanhf(x); }

namespace fibers {

constexpr int STACK_BYTES = 256 << 10;
static jmp_buf places[MAX_THREADS], scheduler;
static bool is_done[MAX_THREADS], has_moved;
static unsigned count, threads, ctas_run;
static void (*kernel)(const void*);
static const void* parameter;
static unsigned long long lanes[MAX_THREADS];

inline void yield() {
  if (!_setjmp(places[threadIdx.x])) _longjmp(scheduler, 1);
}

// For a fault after which the fibers cannot go on.
inline void fail(const char* reason) {
  fprintf(stderr, "in CTA %u of a kernel on the host, %s\n", blockIdx.x, reason);
  abort();
}

template <class Condition> void wait_until(Condition holds) {
  while (!holds()) yield();
  has_moved = true;
}

struct Barrier {
  unsigned arrived, generation;

  void arrive(unsigned members) {
    if (++arrived == members) arrived = 0, generation++;
  }

  void wait(unsigned members) {
    const unsigned mine = generation;
    arrive(members);
    wait_until([&] { return generation != mine; });
  }
};

static Barrier block, first_threads, warps[MAX_THREADS / 32];

inline void thread() {
  for (;;) yield(), kernel(parameter), is_done[threadIdx.x] = true;
}

inline void start(unsigned number) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
  makecontext(&context, thread, 0);
  threadIdx.x = number;
  if (!_setjmp(scheduler)) setcontext(&context);
}

inline void resume(unsigned number) {
  threadIdx.x = number;
  if (!_setjmp(scheduler)) _longjmp(places[number], 1);
}

inline void run_cta() {
  memset(is_done, 0, sizeof is_done);
  memset(has_waited, 0, sizeof has_waited);
  ctas_run++;
  for (int turn = 0; memchr(is_done, false, threads); turn++) {
    has_moved = false;
    for (unsigned number = 0; number < threads; number++) {
      if (!is_done[number]) resume(number);
    }
    if (turn > 0 && !has_moved) fail("all threads wait for each other");
  }
}

struct Grid { unsigned ctas, threads, shared_bytes; };

// Returns what the kernel did wrong, or null. Shared memory starts out as NaNs.
inline const char* launch(void (*function)(const void*), const void* argument, Grid grid) {
  kernel = function, parameter = argument, threads = grid.threads, gridDim.x = grid.ctas, early_stores = 0;
  memset(dynamic_shared(), 0xff, MAX_SHARED_BYTES);
  for (; count < threads; count++) start(count);
  for (blockIdx.x = 0; blockIdx.x < grid.ctas; blockIdx.x++) run_cta();
  for (int at = grid.shared_bytes; at < MAX_SHARED_BYTES; at++) {
    if (dynamic_shared()[at] != (char)0xff) return "writes beyond its shared memory";
  }
  return early_stores ? "stores before it waits" : nullptr;
}

}  // namespace fibers

inline void __syncthreads() { fibers::block.wait(fibers::threads); }
inline void __syncwarp() { fibers::warps[threadIdx.x / 32].wait(32); }
template <int COUNT> void sync_first() { fibers::first_threads.wait(COUNT); }

inline bool __syncthreads_or(bool vote) {
  static bool votes[MAX_THREADS];
  votes[threadIdx.x] = vote;
  __syncthreads();
  const bool any = memchr(votes, true, fibers::threads);
  __syncthreads();
  return any;
}

template <class T> T __shfl_sync(unsigned, T value, int lane) {
  memcpy(&fibers::lanes[threadIdx.x], &value, sizeof value);
  __syncwarp();
  memcpy(&value, &fibers::lanes[threadIdx.x / 32 * 32 + lane], sizeof value);
  __syncwarp();
  return value;
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

template <class T> T __shfl_up_sync(unsigned mask, T value, int distance) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  unsigned votes = vote << threadIdx.x % 32;
  for (int distance = 1; distance < 32; distance *= 2) votes |= __shfl_xor_sync(mask, votes, distance);
  return votes;
}

inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }

#define EXPORT(name)                                                                                             \
  extern "C" const char* launch_##name(const void* parameter, fibers::Grid grid) {                               \
    static name::Params aligned;                                                                                 \
    memcpy(&aligned, parameter, sizeof aligned);                                                                 \
    return fibers::launch([](const void* p) { name::kernel(*(const name::Params*)p); }, &aligned, grid);         \
  }
