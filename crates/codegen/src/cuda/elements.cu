// Element types as they lie in memory, and their way to and from registers.
// A register holds a narrow float as a float, and a narrow integer as an int.

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
struct boolean { u8 bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

template <bool FIRST, class A, class B> struct Choice { typedef A Type; };
template <class A, class B> struct Choice<false, A, B> { typedef B Type; };

constexpr int imin(int a, int b) { return a < b ? a : b; }
constexpr int imax(int a, int b) { return a > b ? a : b; }

// N neighbours, moved by one instruction. Narrow ones stay packed until they are used.
template <class T, int N> struct alignas(sizeof(T) * N) Pack {
  static constexpr int BYTES = sizeof(T) * N, PER_WORD = sizeof(T) >= 4 ? 1 : imin(N, 4 / sizeof(T));
  typedef typename Choice<BYTES == 1, u8, typename Choice<BYTES == 2, u16, u32>::Type>::Type Narrow;
  typename Choice<sizeof(T) >= 4, T, Narrow>::Type words[N / PER_WORD];
};

INLINE bool widen(boolean, u32 word, int lane) { return word >> 8 * lane & 0xff; }
INLINE int widen(u8, u32 word, int lane) { return word >> 8 * lane & 0xff; }
INLINE int widen(i8, u32 word, int lane) { return signed_byte(word, lane); }
INLINE int widen(u16, u32 word, int lane) { return (u16)(word >> 16 * lane); }
INLINE int widen(i16, u32 word, int lane) { return (i16)(word >> 16 * lane); }
INLINE float widen(f16, u32 word, int lane) { return widen_half(word, lane); }
INLINE float widen(bf16, u32 word, int lane) { return __uint_as_float(lane ? word & 0xffff0000 : word << 16); }
INLINE float widen(e5m2, u32 word, int lane) { return widen_half((word >> 8 * lane & 0xff) << 8, 0); }

INLINE float widen(e4m3, u32 word, int lane) {
#if __CUDA_ARCH__ >= 890
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((u16)(word >> lane / 2 * 16)));
  return widen_half(halves, lane % 2);
#else
  const u32 byte = word >> 8 * lane, magnitude = byte & 0x7f;
  return 256 * widen_half(magnitude == 0x7f ? 0x7e00 : (byte & 0x80) << 8 | magnitude << 7, 0);
#endif
}

// Rounds to nearest even and saturates, for GPUs that have no instruction for it.
template <int MANTISSA, int BIAS> INLINE u32 narrow_byte(float x, float max) {
  if (x != x) return 0x7f;
  const float magnitude = fminf(fabsf(x), max);
  const int exponent = imax((__float_as_uint(magnitude) >> 23) - 127, 1 - BIAS);
  const int steps = rintf(magnitude * __uint_as_float((127 + MANTISSA - exponent) << 23));
  return (__float_as_uint(x) >> 24 & 0x80) | (((exponent + BIAS - 1) << MANTISSA) + steps);
}

// Each `narrow` packs two registers into the low bits of a word.
template <class T> INLINE u32 narrow(T, int low, int high) {
  constexpr u32 BITS = 8 * sizeof(T), MASK = (1 << BITS) - 1;
  return (low & MASK) | (high & MASK) << BITS;
}

INLINE u32 narrow(f16, float low, float high) { return narrow_halves(low, high); }
INLINE u32 narrow(i8, float low, float high) { return quantize_pair(low, high, 0); }

INLINE u32 narrow(bf16, float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
  return word;
#else
  auto rounded = [](float x) {
    const u32 bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
#endif
}

INLINE u32 narrow(e4m3, float low, float high) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
#else
  return narrow_byte<3, 7>(low, 448) | narrow_byte<3, 7>(high, 448) << 8;
#endif
}

INLINE u32 narrow(e5m2, float low, float high) {
  return narrow_byte<2, 15>(low, 57344) | narrow_byte<2, 15>(high, 57344) << 8;
}

template <class T, class R> INLINE u32 narrow_four(T type, const R* values) {
  return __byte_perm(narrow(type, values[0], values[1]), narrow(type, values[2], values[3]), 0x5410);
}

INLINE u32 narrow_four(i8, const float* values) {
  return quantize_pair(values[0], values[1], quantize_pair(values[2], values[3], 0));
}

// The value that `x` has after being stored as a T.
template <class T> INLINE auto rounded_to(float x) {
  if constexpr (sizeof(T) >= 4) return x;
  else return widen(T{}, narrow(T{}, x, 0.f), 0);
}

template <int N, class T> INLINE Pack<T, N> load(const T* from) {
  IN_GLOBAL_MEMORY(from);
  return *(const Pack<T, N>*)from;
}

template <class T, int N> INLINE auto get(const Pack<T, N>& pack, int lane) {
  constexpr int PER_WORD = Pack<T, N>::PER_WORD;
  if constexpr (sizeof(T) >= 4) return pack.words[lane];
  else return widen(T{}, pack.words[lane / PER_WORD], lane % PER_WORD);
}

template <class T, int N, class R> INLINE Pack<T, N> packed(const R* values) {
  constexpr int PER_WORD = Pack<T, N>::PER_WORD;
  Pack<T, N> pack;
  #pragma unroll
  for (int word = 0; word < N / PER_WORD; word++) {
    const R* own = values + word * PER_WORD;
    if constexpr (sizeof(T) >= 4) pack.words[word] = *own;
    else if constexpr (PER_WORD == 4) pack.words[word] = narrow_four(T{}, own);
    else pack.words[word] = narrow(T{}, own[0], own[PER_WORD - 1]);
  }
  return pack;
}

template <class T, class R, int N> INLINE void store(T* to, const R (&values)[N], bool condition = true) {
  const Pack<T, N> pack = packed<T, N>(values);
  write_if<sizeof pack>(condition, to, &pack);
}
