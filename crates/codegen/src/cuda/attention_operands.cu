// Where the matrices of one head start, for the attention kernels whose threads load them.

struct Head {
  const Operand *q, *k, *v;

  INLINE Head(const Params& p, int batch, Sequence sequence) {
    const int sample = batch / p.heads, head = batch % p.heads, kv_head = head / p.kv_group;
    q = p.q + sample * p.q_batch_stride + head * p.q_head_stride + sequence.start * p.q_row_stride;
    k = p.k + sample * p.k_batch_stride + kv_head * p.k_head_stride + sequence.start * p.k_row_stride;
    v = p.v + sample * p.v_batch_stride + kv_head * p.v_head_stride + sequence.start * p.v_row_stride;
  }
};

// The keys of one batch of the result. If the planner has split them, each part's results are further batches.
struct KvPart {
  int result_batch, batch, first, end;

  INLINE KvPart(const Params& p, int result_batch) : result_batch(result_batch), batch(result_batch % p.batches) {
#if HAS_KV_PARTS
    const int length = p.part_length;
#else
    const int length = p.kv_len;
#endif
    first = minimum<i64>((i64)(result_batch / p.batches) * length, p.kv_len);
    end = first + imin(length, p.kv_len - first);
  }

  INLINE void store_log_mean(const Params& p, int row, float row_max, float row_sum, bool is_own) const {
#if HAS_KV_PARTS
    store(p.log_means + (i64)result_batch * p.rows + row, {row_max + logf(row_sum / (end - first))}, is_own & (row < p.rows));
#endif
  }
};
