// Turns packed codes into weights, in registers. The host defines BITS and HAS_ZEROS.
//
// For an MMA of 16 bits, eight codes become four pairs. Those of 4 bits pair up as they lie in the halves of a word,
// the first with the fifth and so on, which costs nothing where the other operand is in the same order.

// The code at each place of the four pairs.
constexpr int unpacked_order(int place) { return BITS == 4 ? place / 2 + place % 2 * 4 : place; }

INLINE u32 in_both_halves(u32 pair, bool takes_high) { return __byte_perm(pair, 0, takes_high ? 0x3232 : 0x1010); }

// The weight of the code at `position`. Below the exponent of 2^23 a code is its own value, which takes no conversion.
INLINE float weight_of(const u32* codes, int position, float scale, float zero) {
  const u32 code = codes[position * BITS / 32] >> position * BITS % 32 & (1ull << BITS) - 1;
  const float steps = __uint_as_float(0x4b000000 | code) - (8388608.f + (HAS_ZEROS ? 0 : 1u << (BITS - 1)));
  return (HAS_ZEROS ? steps - zero : steps) * scale;
}

// `scale` and `zero` have their number in both halves. A code below the exponent of 1024 is its own value.
INLINE void unpack(f16, u32 (&pairs)[4], const u32* codes, u32 scale, u32 zero) {
  constexpr u32 BOTH = 0x10001, FROM_1024 = 0x6400 * BOTH, MINUS_64 = 0xd400 * BOTH, SIXTEENTH = 0x2c00 * BOTH;
  constexpr u32 OFFSET = HAS_ZEROS ? 0 : (1 << (BITS - 1)) * BOTH;
  #pragma unroll
  for (int i = 0; i < 4; i++) {
    u32 steps;
    if (BITS == 8) {
      steps = subtract_halves(__byte_perm(codes[i / 2], 0x64, i % 2 ? 0x4342 : 0x4140), FROM_1024 + OFFSET);
    } else if (i % 2 == 0) {
      steps = subtract_halves(mask_and_set(codes[0] >> i / 2 * 8, 0xf * BOTH, FROM_1024), FROM_1024 + OFFSET);
    } else {
      const u32 sixteenfold = mask_and_set(codes[0] >> i / 2 * 8, 0xf0 * BOTH, FROM_1024);
      steps = multiply_add_halves(sixteenfold, SIXTEENTH, MINUS_64 + 16 * OFFSET);
    }
    pairs[i] = multiply_halves(HAS_ZEROS ? subtract_halves(steps, zero) : steps, scale);
  }
}

INLINE void unpack(bf16 type, u32 (&pairs)[4], const u32* codes, u32 scale, u32 zero) {
  auto weight = [&](int place) { return weight_of(codes, unpacked_order(place), widen(type, scale, 0), widen(type, zero, 0)); };
  #pragma unroll
  for (int i = 0; i < 4; i++) pairs[i] = narrow(type, weight(2 * i), weight(2 * i + 1));
}
