// Where the matrices of one head start, for the attention kernels whose threads load them.

struct Head {
  const Operand *q, *k, *v;

  INLINE Head(const Params& p, int batch) {
    const int sample = batch / p.heads, head = batch % p.heads, kv_head = head / p.kv_group;
    q = p.q + sample * p.q_batch_stride + head * p.q_head_stride;
    k = p.k + sample * p.k_batch_stride + kv_head * p.k_head_stride;
    v = p.v + sample * p.v_batch_stride + kv_head * p.v_head_stride;
  }
};
