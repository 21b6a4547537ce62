//! Attention: a plain kernel, one for few queries, and FlashAttention on `mma.sync` and on `wgmma`.

pub mod decode;
pub mod mma;
pub mod wgmma;

use crate::scalar::storage_type;
use crate::source::Source;
use crate::{Field, Generator, Grid, Launch, Machine, Tactic, epilogue};
use itertools::Itertools;
use truexec_ir::ScalarOp;
use truexec_plan::{Action, Attention, Heads, KvParts, Precision, Problem, Program, ROW, Register};
use truexec_tensor::DType;

pub fn tactics(machine: Machine, attention: &Attention) -> Vec<Tactic> {
    let decode = decode::configs(machine, attention).into_iter().map(Tactic::AttentionDecode).collect_vec();
    if !decode.is_empty() && (attention.is_step || attention.precision == Precision::Fp32) {
        return decode;
    }
    if attention.precision == Precision::Fp32 {
        return vec![Tactic::AttentionSimt, Tactic::Plain];
    }
    // They alternate, since the tuner times only the head of a long list.
    flash_tactics(machine, attention).into_iter().interleave(decode).collect()
}

fn flash_tactics(machine: Machine, attention: &Attention) -> Vec<Tactic> {
    // `wgmma` transposes only 16-bit operands, and V needs that.
    if machine.has_wgmma() && attention.precision.operand_type().size() == 2 && attention.kv_parts.is_none() {
        wgmma::configs(machine, attention).into_iter().map(Tactic::AttentionWgmma).collect()
    } else {
        mma::configs(machine, attention).into_iter().map(Tactic::AttentionMma).collect()
    }
}

pub fn launch(generator: &Generator, attention: &Attention, tactic: Tactic) -> Launch {
    let mut source = Source::new(generator);
    let &Attention { batches, heads, kv_group, kv_len, .. } = attention;
    source.parameters.divisors([("heads", heads), ("kv_group", kv_group)]);
    source.parameters.ints([("batches", batches), ("q_len", attention.q_len), ("kv_len", kv_len)]);
    source.switch("IS_PACKED", attention.varlen.is_some());
    if let Some(packed) = attention.varlen {
        source.parameters.ints([("samples", attention.samples())]);
        source.parameters.add("sequences", source.parameters.pointer(packed.table, 0, false));
    }
    source.switch("HAS_KV_PARTS", attention.kv_parts.is_some());
    if let Some(KvParts { length, log_means }) = attention.kv_parts {
        source.parameters.ints([("part_length", length)]);
        source.parameters.add("log_means", source.parameters.pointer(log_means, 0, true));
    }
    source.alias("Operand", storage_type(attention.precision.operand_type()));
    source.constants([("QK_DIM", attention.qk_dim)]);
    source.flag("ZERO_IF_MASKED", attention.zero_if_masked);
    epilogue::define(&mut source, &attention.epilogue, attention.domain(), DType::F32, &[]);
    source.append(include_str!("../cuda/attention_sequence.cu"));
    match tactic {
        Tactic::AttentionWgmma(config) => wgmma::launch(source, attention, config),
        Tactic::AttentionMma(config) => mma::launch(source, attention, config),
        Tactic::AttentionDecode(config) => decode::launch(source, attention, config),
        Tactic::AttentionSimt => simt(source, attention, attention.v_dim.div_ceil(epilogue::VEC).min(8)),
        _ => simt(source, attention, 1),
    }
}

/// Each thread computes this many `vectors` of a query's results.
fn simt(mut source: Source, attention: &Attention, vectors: usize) -> Launch {
    const THREADS: usize = 128;
    epilogue::define_score(&mut source, "score", &attention.score, attention.score_domain(), 1);
    describe_operands(&mut source, attention);
    source.constants([("THREADS", THREADS), ("VECTORS", vectors)]);
    source.append(include_str!("../cuda/attention_plain.cu"));
    let threads =
        scored_batches(attention) * attention.q_len * attention.v_dim.div_ceil(vectors * epilogue::VEC);
    source.finish(Grid::new(threads.div_ceil(THREADS), THREADS))
}

/// The batches that a grid covers: each head of each sample, for each part of the keys.
fn scored_batches(attention: &Attention) -> usize {
    attention.domain().batches.max(attention.batches)
}

fn describe_operands(source: &mut Source, attention: &Attention) {
    let parameters = &mut source.parameters;
    for (name, Heads { matrix, head_stride }) in [("q", attention.q), ("k", attention.k), ("v", attention.v)]
    {
        parameters.add(name, parameters.pointer(matrix.buffer, matrix.offset as i64, false));
        for (axis, stride) in
            [("batch", matrix.batch_stride), ("head", head_stride), ("row", matrix.row_stride)]
        {
            parameters.longs([(&format!("{name}_{axis}_stride"), stride)]);
        }
    }
    source.append(include_str!("../cuda/attention_operands.cu"));
}

/// What a CTA works on at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Tile {
    q: usize,
    kv: usize,
    /// The columns of V. A wider head takes several tiles, each of which computes the scores.
    v: usize,
}

impl Tile {
    fn v_tiles(self, attention: &Attention) -> usize {
        attention.v_dim.div_ceil(self.v)
    }

    fn per_head(self, attention: &Attention) -> usize {
        attention.q_len.div_ceil(self.q) * self.v_tiles(attention)
    }

    /// Whether neither side is half padding where a smaller tile would do.
    fn suits(self, attention: &Attention) -> bool {
        self.kv < 2 * attention.kv_len.next_multiple_of(64)
            && self.q < 2 * attention.q_len.next_multiple_of(64)
    }

    /// The registers of a thread that hold what the scores load, if it is loaded before `Q K^T`.
    fn preloaded_registers(self, attention: &Attention) -> usize {
        let words =
            |(_, address): (_, &truexec_ir::Index)| if address.uses(ROW) { self.kv / 2 } else { self.kv / 4 };
        if attention.has_key_ranges() { 0 } else { attention.score.loads().map(words).max().unwrap_or(0) }
    }

    /// Defines what `attention_scores.cu` and `online_softmax.cu` ask for, and includes them.
    fn define_softmax(self, source: &mut Source, attention: &Attention, preloads: bool) {
        let (domain, has_ranges) = (attention.score_domain(), attention.has_key_ranges());
        source.parameters.ints([("tiles_per_head", self.per_head(attention))]);
        source.constants([("TILE_Q", self.q), ("TILE_KV", self.kv), ("TILE_V", self.v)]);
        source.constants([("V_TILES", self.v_tiles(attention))]);
        source.constants([("SCORE_ACCESS", epilogue::vector_width(attention.kv_len, 2))]);
        source.switch("HAS_KEY_RANGES", has_ranges);
        epilogue::define_score(source, "score", &attention.score, domain, 2);
        if has_ranges {
            epilogue::define_score(source, "unmasked_score", &attention.unmasked_score, domain, 2);
            epilogue::define_key_bound(source, &attention.key_ranges, domain);
        }
        let interior = if has_ranges { &attention.unmasked_score } else { &attention.score };
        let scale = scale(interior, interior.result()).filter(|scale| scale.is_normal() && *scale > 0.0);
        source.parameters.add("scale", Field::Float(scale.unwrap_or(1.0)));
        source.flag("ONLY_SCALES", scale.is_some());
        source.flag("PRELOADS", preloads && !has_ranges);
        source.append(include_str!("../cuda/attention_scores.cu"));
        source.append(include_str!("../cuda/online_softmax.cu"));
    }
}

/// The number that `register` is the accumulator times, if it is nothing else.
fn scale(program: &Program, register: Register) -> Option<f32> {
    let literal = |register: Register| match program[register].action {
        Action::Literal(number) => Some(number.to_f64() as f32),
        _ => None,
    };
    match &program[register].action {
        Action::Accumulator => Some(1.0),
        Action::Apply(ScalarOp::Mul, factors) => {
            let product = |a: Register, b: Register| Some(literal(b)? * scale(program, a)?);
            product(factors[0], factors[1]).or_else(|| product(factors[1], factors[0]))
        }
        Action::Apply(ScalarOp::Div, operands) => Some(scale(program, operands[0])? / literal(operands[1])?),
        _ => None,
    }
}
