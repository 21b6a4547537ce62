//! NonZero and non-maximum suppression. Each is one launch, whose result is the same in every run.

use super::{MAX_THREADS, add_buffer, start};
use crate::{Generator, Grid, Launch, Machine, Tactic};
use std::fmt;
use truexec_plan::{Nms, NonZero};

const PLAIN_THREADS: usize = 256;
/// The flags that a thread lists at a time.
const ITEMS: usize = 4;
/// The candidates that are sorted at a time.
const BATCH: usize = 2048;
const BOX_BYTES: usize = 16;

/// How CTAs share the flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NonZeroConfig {
    /// The flags of a CTA.
    part: usize,
}

/// What a CTA keeps at hand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NmsConfig {
    /// The survivors whose boxes are in shared memory.
    cached: usize,
}

impl fmt::Display for NonZeroConfig {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "compaction of {}", self.part)
    }
}

impl fmt::Display for NmsConfig {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "tiled nms, {} boxes cached", self.cached)
    }
}

pub fn non_zero_tactics(machine: Machine, work: &NonZero) -> Vec<Tactic> {
    let part = work.rows.length.div_ceil(machine.sm_count).next_multiple_of(MAX_THREADS * ITEMS);
    vec![Tactic::NonZero(NonZeroConfig { part })]
}

pub fn non_zero_launch(generator: &Generator, work: &NonZero, tactic: Tactic) -> Launch {
    let mut source = start(generator, &work.rows);
    source.parameters.longs([("length", work.rows.length)]);
    let Tactic::NonZero(NonZeroConfig { part }) = tactic else {
        source.constants([("THREADS", PLAIN_THREADS)]);
        source.append(include_str!("../cuda/rows/non_zero_plain.cu"));
        return source.finish(Grid::new(1, PLAIN_THREADS));
    };
    source.parameters.longs([("part", part)]);
    source.constants([("THREADS", MAX_THREADS), ("ITEMS", ITEMS)]);
    source.append(include_str!("../cuda/block_reduce.cu"));
    source.append(include_str!("../cuda/rows/non_zero.cu"));
    source.finish(Grid::new(work.rows.length.div_ceil(part), MAX_THREADS))
}

pub fn nms_tactics(machine: Machine, work: &Nms) -> Vec<Tactic> {
    /// A batch's entries, and a generous margin for the rest.
    const STATIC_BYTES: usize = BATCH * 8 + 4096;
    // Timing on invented scores says nothing of how many survive, so there is one tactic.
    let cached = work.max_kept.min((machine.shared_bytes - STATIC_BYTES) / BOX_BYTES);
    vec![Tactic::Nms(NmsConfig { cached })]
}

pub fn nms_launch(generator: &Generator, work: &Nms, tactic: Tactic) -> Launch {
    let (Nms { rule, rows, max_kept, groups, group_length, .. }, mut source) =
        (*work, start(generator, &work.rows));
    add_buffer(&mut source, "boxes", Some(work.boxes), false);
    add_buffer(&mut source, "threshold", Some(work.threshold), false);
    source.parameters.ints([
        ("length", rows.length),
        ("max_kept", max_kept),
        ("max_candidates", rule.max_candidates.map_or(rows.length, |max| max.min(rows.length))),
        ("rows_per_group", rows.count / groups),
        ("group_length", group_length),
    ]);
    source.constants([
        ("SCORES_PER_BOX", rows.length / group_length),
        ("BOX_MARGIN", rule.counts_box_ends.into()),
        ("SHARED_MARGIN", rule.counts_shared_ends.into()),
    ]);
    source.append(include_str!("../cuda/rows/boxes.cu"));
    let Tactic::Nms(NmsConfig { cached }) = tactic else {
        source.constants([("THREADS", PLAIN_THREADS)]);
        source.append(include_str!("../cuda/rows/nms_plain.cu"));
        return source.finish(Grid::new(rows.count, PLAIN_THREADS));
    };
    source.constants([("THREADS", MAX_THREADS), ("BATCH", BATCH), ("CACHED", cached)]);
    source.append(include_str!("../cuda/rows/bitonic.cu"));
    source.append(include_str!("../cuda/rows/histogram.cu"));
    source.append(include_str!("../cuda/rows/nms.cu"));
    source.finish(Grid { shared_bytes: cached * BOX_BYTES, ..Grid::new(rows.count, MAX_THREADS) })
}
