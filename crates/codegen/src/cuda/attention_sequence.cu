// The queries and keys of one sample, which a kernel counts from zero.
//
// If IS_PACKED, the samples have lengths of their own, and lie one after the other in the operands and the result
// (varlen). The scores' programs still take a token's position in its padded sample.

#if IS_PACKED

struct alignas(16) Sequence {
  int start;  // its first row in the operands
  int first;  // the position of that token
  int length, unused;

  // The table is final before the kernel starts, like a live extent.
  static INLINE Sequence of(const Params& p, int sample) { return ((const Sequence*)p.sequences)[sample]; }

  INLINE int queries(const Params&) const { return length; }
  INLINE int keys(const Params&) const { return length; }
  INLINE int result_batch(const Params& p, u32 batch) const { return batch % p.heads; }
  INLINE int result_row(const Params& p, int query) const { return query < length ? start + query : p.rows; }
};

#else

struct Sequence {
  static constexpr int start = 0, first = 0;

  static INLINE Sequence of(const Params&, int) { return {}; }

  INLINE int queries(const Params& p) const { return live_rows(p); }
  INLINE int keys(const Params& p) const { return p.kv_len; }
  INLINE int result_batch(const Params&, int batch) const { return batch; }
  INLINE int result_row(const Params&, int query) const { return query; }
};

#endif
