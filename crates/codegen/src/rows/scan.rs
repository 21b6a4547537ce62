//! Prefix scans. Short rows share a CTA, and a few long ones are split among many.

use super::{MAX_THREADS, add_buffer, common_width, start_combining, threads_for};
use crate::{Generator, Grid, Launch, Machine, Tactic};
use itertools::Itertools;
use std::fmt;
use truexec_plan::{Rows, Scan};

/// The neighbours that a thread scans by itself.
const ITEMS: usize = 8;

/// How threads share the rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    /// The threads that scan one part of a row.
    group: usize,
    /// The elements of a part.
    part: usize,
}

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "scan of {} by {} threads", self.part, self.group)
    }
}

pub fn tactics(machine: Machine, scan: &Scan) -> Vec<Tactic> {
    let Rows { count, length, .. } = scan.rows;
    let widest = length.div_ceil(ITEMS).next_power_of_two();
    let config = |group: usize| {
        let parts = match count < machine.sm_count && group < widest {
            true => (machine.sm_count * MAX_THREADS / group / count).min(length.div_ceil(group * ITEMS)),
            false => 1,
        };
        let own = if parts == 1 { length } else { length.div_ceil(parts).next_multiple_of(group * ITEMS) };
        Config { group, part: if scan.totals.is_some() { scan.part } else { own } }
    };
    // One warp for a row needs no barrier, and pays off where there are rows enough.
    let narrowest = if count < machine.sm_count { 128 } else { 32 };
    let groups = [512, 256, MAX_THREADS, narrowest].map(|group| group.min(widest));
    groups.into_iter().unique().map(config).map(Tactic::Scan).collect()
}

pub fn launch(generator: &Generator, scan: &Scan, tactic: Tactic) -> Launch {
    let Rows { count, length, .. } = scan.rows;
    let mut source = start_combining(generator, &scan.rows, Some(scan.op));
    let Tactic::Scan(Config { group, part }) = tactic else {
        let threads = length.div_ceil(4).next_power_of_two().clamp(32, 256);
        source.constants([("THREADS", threads)]);
        source.append(include_str!("../cuda/rows/scan_plain.cu"));
        return source.finish(Grid::new(count, threads));
    };
    let parts = length.div_ceil(part);
    let threads = if parts > 1 { group } else { threads_for(group) };
    add_buffer(&mut source, "totals", scan.totals, false);
    source.parameters.ints([("parts", parts)]);
    source.parameters.longs([("part", part)]);
    let vector = common_width(ITEMS, [length]);
    source.constants([("THREADS", threads), ("GROUP", group), ("ITEMS", ITEMS), ("VECTOR", vector)]);
    source.flag("IS_SPLIT", parts > 1);
    source.flag("HAS_TOTALS", scan.totals.is_some());
    source.append(include_str!("../cuda/block_reduce.cu"));
    source.append(include_str!("../cuda/rows/scan.cu"));
    source.finish(Grid::new((count * parts).div_ceil(threads / group), threads))
}
