// ldmatrix and mma.sync, with stand-ins for what Turing lacks. An MMA is 16 x 8, over 32 bytes of K.

struct tf32 { u32 bits; };

// Four matrices of 8 rows of 16 bytes. Each lane names one row.
INLINE void ldmatrix(u32 (&m)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(row) : "memory");
}

INLINE void ldmatrix_trans(u32 (&m)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(row) : "memory");
}

template <class T> INLINE void round_operands(T, u32 (&)[4]) {}

INLINE void round_operands(tf32, u32 (&m)[4]) {
  #pragma unroll
  for (u32& word : m) asm("cvt.rna.tf32.f32 %0, %0;" : "+r"(word));
}

#define MMA(Operand, Accumulator, constraint, instruction)                                                     \
  INLINE void mma_sync(Operand, Accumulator* d, const u32* a, const u32* b) {                                       \
    asm("mma.sync.aligned." instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"    \
        : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])                              \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                                  \
  }

#if __CUDA_ARCH__ >= 800
MMA(f16, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
MMA(bf16, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
MMA(tf32, float, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32")
MMA(i8, int, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
#if 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1204
MMA(e4m3, float, "+f", "m16n8k32.row.col.f32.e4m3.e4m3.f32")
#else
template <class T> INLINE void mma_sync(e4m3, T*, const u32*, const u32*) {
  static_assert(sizeof(T) == 0, "NVRTC 12.4 or later is needed for FP8 on this GPU");
}
#endif
#else
INLINE void mma_sync(f16, float* d, const u32* a, const u32* b) {
  #pragma unroll
  for (int k = 0; k < 2; k++) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));
  }
}

INLINE void mma_sync(i8, int* d, const u32* a, const u32* b) {
  #pragma unroll
  for (int i = 0; i < 4; i++) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1]) : "r"(a[i]), "r"(b[i / 2]));
  }
}
#endif
