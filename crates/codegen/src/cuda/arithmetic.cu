// The scalar operations that C++ lacks or leaves undefined, as the IR's evaluator defines them.

constexpr float LOG2_E = 1.44269504f;
#define INFINITE __uint_as_float(0x7f800000)

template <class T> constexpr bool IS_SIGNED = (T)-1 < (T)1;

// A size with its reciprocal, exact for dividends from 0 to 2^31 - 1. A true division takes some thirty instructions,
// and a kernel that starts late has them all before its first load.
struct alignas(8) Divisor {
  int size;
  u32 multiplier;

  INLINE operator int() const { return size; }
};

template <class T> INLINE T operator/(T x, Divisor by) {
  static_assert(sizeof(T) == 4);
  return (u64)(u32)x * by.multiplier >> (63 - __clz(by.size - 1));
}

template <class T> INLINE T operator%(T x, Divisor by) { return x - x / by * by.size; }

// NaN passes through both.
template <class T> INLINE T maximum(T x, T y) { return x > y || x != x ? x : y; }
template <class T> INLINE T minimum(T x, T y) { return x < y || x != x ? x : y; }

template <class T> INLINE T clamped(T x, T size) { return x < 0 ? 0 : x >= size ? size - 1 : x; }

template <class T, class Float> INLINE T saturated(Float x) {
  constexpr T MAX = ~0ull >> (64 - 8 * sizeof(T) + IS_SIGNED<T>), MIN = ~MAX;
  return x != x ? 0 : x <= (Float)MIN ? MIN : x >= (Float)MAX ? MAX : (T)x;
}

template <class T> INLINE T quotient(T x, T y) {
  return y == 0 ? 0 : IS_SIGNED<T> && y == (T)-1 ? (T)(0 - (u64)x) : x / y;
}

template <class T> INLINE T remainder_of(T x, T y) { return y == 0 || (IS_SIGNED<T> && y == (T)-1) ? 0 : x % y; }

template <class T> INLINE T power(T x, T y) {
  if (IS_SIGNED<T> && (i64)y < 0) return x == 1 || x == (T)-1 ? (y % 2 ? x : 1) : 0;
  u64 result = 1;
  for (u64 base = x, exponent = y; exponent; exponent /= 2, base *= base) result *= exponent % 2 ? base : 1;
  return result;
}

template <class T> INLINE T shifted_left(T x, T y) { return (u64)y < 8 * sizeof(T) ? (u64)x << y : 0; }

template <class T> INLINE T shifted_right(T x, T y) {
  return (u64)y < 8 * sizeof(T) ? x >> y : IS_SIGNED<T> && (i64)x < 0 ? -1 : 0;
}

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
INLINE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

// The `fast` functions are off by less than the rounding to a 16-bit float.
INLINE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }
INLINE float fast_sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(x * -LOG2_E)); }

INLINE float fast_silu(float x) {
  const float half = 0.5f * x;
  return fmaf(half, fast_tanh(half), half);
}

// A polynomial fit of atanh(erf(x)), held at the square where it would turn back.
INLINE float fast_erf(float x) {
  const float square = fminf(x * x, 25.f);
  return fast_tanh(x * (1.127846f + square * (0.104668f - 0.0019885f * square)));
}

// The same fit at x over root two. Saturating is free, and also keeps it from turning back. Only infinity
// has an infinite square, and gives NaN.
INLINE float fast_twice_gelu(float x) {
  const float square = __fmul_rz(x, x), curve = __saturatef(0.0370057f - 0.00035152f * square);
  return fmaf(x, fast_tanh(x * (0.7975075f + square * curve)), x);
}

// Where a kernel tells the host of an index out of range.
struct Fault { i64 kernel, subscript, size; };

INLINE i64 resolved(i64 subscript, i64 size, Fault* fault, int kernel) {
  if (subscript >= -size && subscript < size) return subscript < 0 ? subscript + size : subscript;
  *fault = {kernel + 1, subscript, size};
  return 0;
}
