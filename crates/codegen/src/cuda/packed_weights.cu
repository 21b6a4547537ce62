// Where a mixed-input GEMM finds the code of a column's weight at `k`, and the number of its scale and zero point.

INLINE const u8* codes_of(const Params& p, int column, u32 k) { return p.codes + (i64)column * p.code_stride + k / (8 / BITS); }
INLINE i64 block_of(const Params& p, int column, u32 k) { return (i64)column * p.column_blocks + k / BLOCK; }
