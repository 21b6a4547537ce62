//! Packs the intermediate buffers into one arena, so that those never live together share memory.

use crate::{ALIGNMENT, Place, Plan};
use itertools::Itertools;
use std::cmp::Reverse;
use std::ops::Range;

pub fn pack(plan: &mut Plan) {
    let mut lifetimes: Vec<Option<Range<usize>>> = vec![None; plan.buffers.len()];
    for (step, kernel) in plan.kernels.iter().enumerate() {
        for buffer in kernel.reads().into_iter().chain(kernel.writes()) {
            let first = lifetimes[buffer.0].as_ref().map_or(step, |lifetime| lifetime.start);
            lifetimes[buffer.0] = Some(first..step + 1);
        }
    }
    let mut timeline = Timeline::new(plan.kernels.len());
    let intermediates =
        plan.buffers.iter_mut().zip(lifetimes).filter(|(buffer, _)| matches!(buffer.place, Place::Arena(_)));
    // The largest go first, and the small ones fill the gaps that they leave.
    for (buffer, lifetime) in intermediates.sorted_by_key(|(buffer, _)| Reverse(buffer.bytes())) {
        let Some(lifetime) = lifetime else {
            buffer.elements = 0;
            continue;
        };
        let size = buffer.bytes().next_multiple_of(ALIGNMENT);
        let offset = timeline.take(&lifetime, size);
        buffer.place = Place::Arena(offset);
        plan.arena_bytes = plan.arena_bytes.max(offset + size);
    }
}

/// The bytes that are taken at each step, as a segment tree, so that long lifetimes cost no more than short ones.
struct Timeline(Vec<Period>);

/// A run of steps. Its ranges of bytes are sorted, and merged where they touch.
#[derive(Clone, Default)]
struct Period {
    taken_throughout: Vec<Range<usize>>,
    taken_at_all: Vec<Range<usize>>,
}

impl Timeline {
    fn new(steps: usize) -> Self {
        Self(vec![Period::default(); 2 * steps.next_power_of_two()])
    }

    /// Takes the lowest `size` bytes that are free throughout `lifetime`, and returns their offset.
    fn take(&mut self, lifetime: &Range<usize>, size: usize) -> usize {
        let periods = self.periods(lifetime);
        let taken = periods.iter().map(|&(period, is_inside)| match is_inside {
            true => &self.0[period].taken_at_all,
            false => &self.0[period].taken_throughout,
        });
        let taken = taken.kmerge_by(|a, b| a.start < b.start);
        let offset = taken.fold(
            0,
            |offset, range| if offset + size <= range.start { offset } else { offset.max(range.end) },
        );
        for (period, is_inside) in periods {
            insert(&mut self.0[period].taken_at_all, offset..offset + size);
            if is_inside {
                insert(&mut self.0[period].taken_throughout, offset..offset + size);
            }
        }
        offset
    }

    /// The largest periods inside `lifetime`, and those that hold them, each with whether it is inside.
    fn periods(&self, lifetime: &Range<usize>) -> Vec<(usize, bool)> {
        let (mut found, mut pending) = (Vec::new(), vec![(1, 0..self.0.len() / 2)]);
        while let Some((period, steps)) = pending.pop() {
            if steps.start < lifetime.end && lifetime.start < steps.end {
                let is_inside = lifetime.start <= steps.start && steps.end <= lifetime.end;
                found.push((period, is_inside));
                if !is_inside {
                    let middle = steps.start.midpoint(steps.end);
                    pending.extend([(2 * period, steps.start..middle), (2 * period + 1, middle..steps.end)]);
                }
            }
        }
        found
    }
}

fn insert(ranges: &mut Vec<Range<usize>>, new: Range<usize>) {
    let first = ranges.partition_point(|range| range.end < new.start);
    let touched = first..ranges.partition_point(|range| range.start <= new.end);
    let merged = ranges[touched.clone()]
        .iter()
        .fold(new, |all, range| all.start.min(range.start)..all.end.max(range.end));
    ranges.splice(touched, [merged]);
}
