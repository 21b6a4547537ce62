//! Packs the intermediate buffers into one arena, so that those never live together share memory.

use crate::{ALIGNMENT, Place, Plan};
use itertools::Itertools;
use std::cmp::Reverse;
use std::ops::{Range, RangeInclusive};

pub fn pack(plan: &mut Plan) {
    let mut lifetimes: Vec<Option<RangeInclusive<usize>>> = vec![None; plan.buffers.len()];
    for (step, kernel) in plan.kernels.iter().enumerate() {
        for buffer in kernel.reads().into_iter().chain(kernel.writes()) {
            let first = lifetimes[buffer.0].as_ref().map_or(step, |lifetime| *lifetime.start());
            lifetimes[buffer.0] = Some(first..=step);
        }
    }
    let mut placed: Vec<Vec<Range<usize>>> = vec![Vec::new(); plan.kernels.len()];
    let intermediates =
        plan.buffers.iter_mut().zip(lifetimes).filter(|(buffer, _)| matches!(buffer.place, Place::Arena(_)));
    // The largest go first, and the small ones fill the gaps that they leave.
    for (buffer, lifetime) in intermediates.sorted_by_key(|(buffer, _)| Reverse(buffer.bytes())) {
        let Some(lifetime) = lifetime else {
            buffer.elements = 0;
            continue;
        };
        let size = buffer.bytes().next_multiple_of(ALIGNMENT);
        let taken = placed[lifetime.clone()].iter().flatten().unique().sorted_by_key(|range| range.start);
        let offset = taken.fold(
            0,
            |offset, range| if offset + size <= range.start { offset } else { offset.max(range.end) },
        );
        placed[lifetime].iter_mut().for_each(|ranges| ranges.push(offset..offset + size));
        buffer.place = Place::Arena(offset);
        plan.arena_bytes = plan.arena_bytes.max(offset + size);
    }
}
