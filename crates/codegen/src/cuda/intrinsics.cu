// The single instructions that every kernel may use. Tests on the host supply their own.

#ifdef __CUDA_ARCH__

#define INLINE __forceinline__
#define IN_GLOBAL_MEMORY(pointer) __builtin_assume(__isGlobal(pointer))

INLINE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

INLINE char* dynamic_shared() {
  extern __shared__ __align__(16) char shared_bytes[];
  return shared_bytes;
}

// Programmatic dependent launch (PDL): lets the next kernel start its prologue while this one runs.
INLINE void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Until this returns, only constants may be touched. Every kernel must call it, or the order
// between its neighbours is lost.
INLINE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#define STORE_IF(kind, value) "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global." kind " [%1], " value "; }"

// A store under a predicate, which the compiler cannot turn into a branch around the arithmetic before it.
template <int BYTES> INLINE void write_if(int condition, void* to, const void* from) {
  unsigned w[4] = {};
  memcpy(w, from, BYTES);
  if (BYTES == 1) asm volatile(STORE_IF("b8", "%2") :: "r"(condition), "l"(to), "r"(w[0]));
  if (BYTES == 2) asm volatile(STORE_IF("b16", "%2") :: "r"(condition), "l"(to), "r"(w[0]));
  if (BYTES == 4) asm volatile(STORE_IF("b32", "%2") :: "r"(condition), "l"(to), "r"(w[0]));
  if (BYTES == 8) asm volatile(STORE_IF("v2.b32", "{%2, %3}") :: "r"(condition), "l"(to), "r"(w[0]), "r"(w[1]));
  if (BYTES == 16) {
    asm volatile(STORE_IF("v4.b32", "{%2, %3, %4, %5}")
                 :: "r"(condition), "l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
  }
}

INLINE float widen_half(unsigned word, int lane) {
  float value;
  if (lane == 0) asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, l; }" : "=f"(value) : "r"(word));
  else asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, h; }" : "=f"(value) : "r"(word));
  return value;
}

INLINE unsigned narrow_halves(float low, float high) {
  unsigned word;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
#else
  asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(word) : "f"(low), "f"(high));
#endif
  return word;
}

INLINE unsigned subtract_halves(unsigned x, unsigned y) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}

INLINE unsigned multiply_halves(unsigned x, unsigned y) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}

INLINE unsigned multiply_add_halves(unsigned x, unsigned y, unsigned z) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  return x;
}

// (word & mask) | set, in one instruction.
INLINE unsigned mask_and_set(unsigned word, unsigned mask, unsigned set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(set));
  return word;
}

// Opaque to the compiler, which would otherwise convert bytes to floats on the slow unit.
INLINE int signed_byte(unsigned word, int lane) {
  int value;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(value) : "r"(word), "r"(0x8880 + 0x1111 * lane));
  return value;
}

// Rounds and saturates two floats to bytes, below the low half of `rest`.
INLINE unsigned quantize_pair(float low, float high, unsigned rest) {
  unsigned word;
  asm("{ .reg .s32 l, h; cvt.rni.s32.f32 l, %1; cvt.rni.s32.f32 h, %2; cvt.pack.sat.s8.s32.b32 %0, h, l, %3; }"
      : "=r"(word) : "f"(low), "f"(high), "r"(rest));
  return word;
}

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

#if __CUDA_ARCH__ >= 800
INLINE float maximum(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

INLINE float minimum(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
#endif

#endif
