//! Device memory for buffers at known offsets.
//!
//! The driver rounds a large allocation up to whole granules, but packs small ones together. So buffers share
//! one allocation, but for those that would begin one more granule, which share a second.

use anyhow::Result;
use itertools::Itertools;
use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;
use truexec_cuda::{Address, DeviceBuffer, Gpu, Stream};

const GRANULE: usize = 2 << 20;

pub struct Region {
    head: Arc<DeviceBuffer>,
    tail: Arc<DeviceBuffer>,
}

/// A buffer's place in an allocation, which it keeps alive.
#[derive(Clone)]
pub struct Block {
    memory: Arc<DeviceBuffer>,
    offset: usize,
}

impl Region {
    /// Takes memory for buffers at these bytes, which may overlap.
    pub fn new(gpu: &Gpu, buffers: &[Range<usize>]) -> Result<Self> {
        let [head, tail] = split(buffers).map(|bytes| DeviceBuffer::new(gpu, bytes).map(Arc::new));
        Ok(Self { head: head?, tail: tail? })
    }

    /// One that lies in `memory`.
    pub fn within(memory: Arc<DeviceBuffer>) -> Self {
        Self { head: memory.clone(), tail: memory }
    }

    /// The memory that the driver would set aside for [`Region::new`].
    pub fn footprint(buffers: &[Range<usize>]) -> usize {
        let [head, tail] = split(buffers);
        tail + if head < GRANULE { head } else { head.next_multiple_of(GRANULE) }
    }

    /// The buffer that starts at `offset`.
    pub fn block(&self, offset: usize) -> Block {
        match offset.checked_sub(self.head.bytes()) {
            Some(offset) => Block { memory: self.tail.clone(), offset },
            None => Block { memory: self.head.clone(), offset },
        }
    }
}

impl Block {
    /// Takes an allocation for this block alone.
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        Ok(Self { memory: Arc::new(DeviceBuffer::new(gpu, bytes)?), offset: 0 })
    }

    /// Takes memory for blocks of these sizes, which do not overlap.
    pub fn several(gpu: &Gpu, sizes: &[usize]) -> Result<Vec<Self>> {
        let buffers = lay_out(sizes);
        let region = Region::new(gpu, &buffers)?;
        Ok(buffers.iter().map(|buffer| region.block(buffer.start)).collect())
    }

    pub fn address(&self) -> Address {
        self.memory.address() + self.offset as Address
    }

    /// Copies `bytes` to `start` in the block, and waits.
    pub fn write(&self, stream: &Stream, start: usize, bytes: &[u8]) -> Result<()> {
        stream.write(&self.memory, self.offset + start, bytes)
    }

    /// Waits, and copies a part of the block.
    pub fn read(&self, stream: &Stream, part: Range<usize>) -> Result<Vec<u8>> {
        stream.read(&self.memory, self.offset + part.start, part.len())
    }
}

/// Places buffers back to back. Last come some that add up to about what exceeds whole granules.
fn lay_out(sizes: &[usize]) -> Vec<Range<usize>> {
    let mut excess = sizes.iter().sum::<usize>() % GRANULE;
    let largest_first = (0..sizes.len()).sorted_by_key(|&number| Reverse(sizes[number]));
    let (last, first): (Vec<_>, Vec<_>) = largest_first.partition(|&number| {
        let fits = sizes[number] <= excess;
        excess -= if fits { sizes[number] } else { 0 };
        fits
    });
    let (mut buffers, mut end) = (vec![0..0; sizes.len()], 0);
    for number in first.into_iter().chain(last) {
        buffers[number] = end..end + sizes[number];
        end += sizes[number];
    }
    buffers
}

/// The sizes of the two allocations. No buffer lies in both.
fn split(buffers: &[Range<usize>]) -> [usize; 2] {
    let bytes = buffers.iter().map(|buffer| buffer.end).max().unwrap_or(0);
    // Less than a granule is cut too, before its last buffer: a sanitizer sees only an allocation's edges.
    let wanted = if bytes < GRANULE { bytes.saturating_sub(1) } else { bytes / GRANULE * GRANULE };
    let last_first = buffers.iter().sorted_by_key(|buffer| Reverse(buffer.start));
    let cut = last_first.fold(wanted, |cut, buffer| if buffer.contains(&cut) { buffer.start } else { cut });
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
    }

    #[test]
    fn less_than_a_granule_is_cut_before_its_last_buffer() {
        assert_eq!(split_kib([[0, 10], [4, 20], [20, 25]]), [20, 5]);
        assert_eq!(split_kib([[0, 10]]), [0, 10]);
        assert_eq!(split_kib([]), [0, 0]);
    }

    #[test]
    fn buffers_are_laid_out_so_that_the_first_allocation_is_full() {
        let sizes = [8, 600, 600, 600, 600, 600, 600, 600, 24, 472, 16].map(|kib| kib << 10);
        let buffers = lay_out(&sizes);
        assert_eq!(buffers.iter().map(Range::len).collect_vec(), sizes);
        let in_order = buffers.iter().sorted_by_key(|buffer| buffer.start);
        assert!(in_order.tuple_windows().all(|(earlier, later)| earlier.end == later.start));
        assert_eq!(split(&buffers), [4096 << 10, 624 << 10]);
    }
}
