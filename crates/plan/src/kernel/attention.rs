//! Fused attention: two GEMMs around a softmax, whose scores are never stored.

use super::{Matrix, Problem, parts};
use crate::{BufferId, Domain, Precision, Program};
use std::fmt;

/// Gives its epilogue `softmax(score(Q K^T)) V` at each batch, query and column of V.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    /// The operands' type in the MMAs: `Tf32`, `Fp16` or `Bf16`, or for few queries `Fp32`.
    pub precision: Precision,
    /// Samples times heads.
    pub batches: usize,
    /// The heads of one sample.
    pub heads: usize,
    /// How many neighbouring heads share their K and V, as in grouped-query attention.
    pub kv_group: usize,
    /// The rows of Q.
    pub q_len: usize,
    /// The rows of K and V.
    pub kv_len: usize,
    /// The head dimension of Q and K.
    pub qk_dim: usize,
    /// The head dimension of V.
    pub v_dim: usize,
    /// The queries.
    pub q: Heads,
    /// The keys.
    pub k: Heads,
    /// The values.
    pub v: Heads,
    /// Runs at each batch, query and key on the dot product. Its last register is the score.
    pub score: Program,
    /// The same before the masks. It is empty if `key_ranges` is.
    pub unmasked_score: Program,
    /// Runs at each batch, query and column of [`truexec_ir::KeyRanges::bounds`], which its last register is.
    /// It is empty if nothing is known of the masks.
    pub key_ranges: Program,
    /// Whether a row whose scores are all minus infinity gives zeros, not NaN.
    pub zero_if_masked: bool,
    /// Whether it is a step of a decoder: few queries, and keys of which any number may be masked.
    pub is_step: bool,
    /// If the keys are split, the epilogue is given each part's own result, as further batches.
    pub kv_parts: Option<KvParts>,
    /// With it, Q, K and V have a row for each token, and the epilogue runs at each head, token and column.
    pub varlen: Option<Varlen>,
    /// Turns the result into stores.
    pub epilogue: Program,
}

/// Sequences that lie one after the other; see [`truexec_ir::Sequences`]. No row outside a sample's own is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Varlen {
    /// The table of sequences.
    pub table: BufferId,
    /// The most tokens that they have together.
    pub tokens: usize,
}

/// How the keys are split for a reduction that follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KvParts {
    /// The keys of each part but the last, a multiple of 64.
    pub length: usize,
    /// For each part, batch and query, the log of the mean of the scores' exponentials, in `F32`. The log of their
    /// sum would lose the number of keys beside a mask as low as the least float.
    pub log_means: BufferId,
}

/// The matrices of every head. The one of `batch` starts at
/// `offset + batch / heads * batch_stride + batch % heads * head_stride`, where K and V first divide the head by
/// [`Attention::kv_group`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    /// The first head of each sample.
    pub matrix: Matrix,
    /// The distance from one head to the next.
    pub head_stride: usize,
}

parts!(Attention {
    operands: [q.matrix.buffer, k.matrix.buffer, v.matrix.buffer],
    results: [kv_parts?.log_means],
    programs: [key_ranges, unmasked_score, score, epilogue],
});

impl Attention {
    /// With so few queries a head, as in a step of a decoder, attention is bound by its reads of K and V.
    pub const FEW_QUERIES: usize = 4;

    /// The batch size.
    pub fn samples(&self) -> usize {
        self.batches / self.heads
    }

    /// Whether a kernel can tell which keys the masks rule out.
    pub fn has_key_ranges(&self) -> bool {
        !self.key_ranges.instructions.is_empty()
    }

    /// The points that [`Attention::score`] runs at.
    pub fn score_domain(&self) -> Domain {
        Domain { batches: self.batches, rows: self.q_len, columns: self.kv_len }
    }

    /// The keys of one part, or all of them.
    pub fn part_length(&self) -> usize {
        self.kv_parts.map_or(self.kv_len, |parts| parts.length)
    }
}

impl Problem for Attention {
    fn kind(&self) -> &'static str {
        "attention"
    }

    fn can_skip(&self) -> bool {
        self.varlen.is_none() && !self.is_step
    }

    fn domain(&self) -> Domain {
        if let Some(Varlen { tokens, .. }) = self.varlen {
            return Domain { batches: self.heads, rows: tokens, columns: self.v_dim };
        }
        let parts = self.kv_len.div_ceil(self.part_length());
        Domain { batches: parts * self.batches, rows: self.q_len, columns: self.v_dim }
    }

    fn precision(&self) -> Option<Precision> {
        Some(self.precision)
    }

    fn operand_bytes(&self) -> Option<usize> {
        let elements = self.kv_group * self.q_len * self.qk_dim + self.kv_len * (self.qk_dim + self.v_dim);
        let bytes = self.batches / self.kv_group * elements * self.precision.operand_type().size();
        Some(self.varlen.map_or(bytes, |packed| bytes / (self.samples() * self.q_len) * packed.tokens))
    }
}

impl fmt::Display for Attention {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} x Q={} KV={} D={}", self.batches, self.q_len, self.kv_len, self.qk_dim)?;
        if self.v_dim != self.qk_dim {
            write!(formatter, "/{}", self.v_dim)?;
        }
        if self.kv_group > 1 {
            write!(formatter, " GQA={}", self.kv_group)?;
        }
        if let Some(KvParts { length, .. }) = self.kv_parts {
            write!(formatter, " in parts of {length}")?;
        }
        if let Some(Varlen { tokens, .. }) = self.varlen {
            write!(formatter, " varlen {tokens}")?;
        }
        if self.has_key_ranges() { formatter.write_str(" masked") } else { Ok(()) }
    }
}
