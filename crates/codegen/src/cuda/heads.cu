// Where the matrices of one head start.

#define HEAD(operand, batch) \
  (p.operand + (batch) / p.heads * p.operand##_batch_stride + (batch) % p.heads * p.operand##_head_stride)
