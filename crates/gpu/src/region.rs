//! Device memory for buffers at known offsets.
//!
//! The driver rounds a large allocation up to whole granules, but packs small ones together. So the buffers
//! that would begin one more granule get an allocation of their own.

use anyhow::Result;
use itertools::Itertools;
use std::cmp::Reverse;
use std::ops::Range;
use truexec_cuda::{Address, DeviceBuffer, Gpu};

const GRANULE: usize = 2 << 20;

pub struct Region {
    head: DeviceBuffer,
    tail: DeviceBuffer,
}

impl Region {
    /// Takes memory for buffers at these bytes, which may overlap.
    pub fn new(gpu: &Gpu, buffers: &[Range<usize>]) -> Result<Self> {
        let [head, tail] = split(buffers).map(|bytes| DeviceBuffer::new(gpu, bytes));
        Ok(Self { head: head?, tail: tail? })
    }

    /// The allocation that holds the buffer at `offset`, and its offset there.
    pub fn locate(&self, offset: usize) -> (&DeviceBuffer, usize) {
        offset.checked_sub(self.head.bytes()).map_or((&self.head, offset), |offset| (&self.tail, offset))
    }

    pub fn address(&self, offset: usize) -> Address {
        let (memory, offset) = self.locate(offset);
        memory.address() + offset as Address
    }
}

/// The sizes of the two allocations. No buffer lies in both.
fn split(buffers: &[Range<usize>]) -> [usize; 2] {
    let bytes = buffers.iter().map(|buffer| buffer.end).max().unwrap_or(0);
    let last_first = buffers.iter().sorted_by_key(|buffer| Reverse(buffer.start));
    let cut =
        last_first.fold(
            bytes / GRANULE * GRANULE,
            |cut, buffer| if buffer.contains(&cut) { buffer.start } else { cut },
        );
    if bytes - cut < GRANULE { [cut, bytes - cut] } else { [bytes, 0] }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split_kib<const N: usize>(buffers: [[usize; 2]; N]) -> [usize; 2] {
        split(&buffers.map(|[start, end]| start << 10..end << 10)).map(|bytes| bytes >> 10)
    }

    #[test]
    fn what_exceeds_whole_granules_is_cut_off_between_buffers() {
        assert_eq!(split_kib([[0, 4096], [4096, 4200]]), [4096, 104]);
        assert_eq!(split_kib([[0, 3072], [3072, 3840], [3840, 4608]]), [3840, 768]);
        assert_eq!(split_kib([[0, 3500], [3500, 3900], [3840, 4608]]), [3500, 1108]);
        assert_eq!(split_kib([[0, 3000], [2900, 4608]]), [4608, 0]);
        assert_eq!(split_kib([[0, 10]]), [0, 10]);
        assert_eq!(split_kib([]), [0, 0]);
    }
}
