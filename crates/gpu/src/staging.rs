//! Copies between a caller's tensors and pinned memory. One core moves a tenth of what PCIe does, so several share a
//! large copy. They are not rayon's, where a request would wait behind another engine's compiling.

use anyhow::{Context, Result};
use bytes::{Bytes, BytesMut};
use std::sync::LazyLock;
use std::thread;
use truexec_plan::ALIGNMENT;

/// A smaller chunk would not repay the start of a thread.
const MIN_CHUNK: usize = 2 << 20;
const MAX_THREADS: usize = 8;
/// Asked once, since the answer comes from the cgroup's files.
static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));

pub fn copy(to: &mut [u8], from: &[u8]) -> Result<()> {
    in_chunks(to, from, <[u8]>::copy_from_slice)
}

/// Host memory for large outputs, which is used again once the caller has dropped them. An allocator gives that much
/// back to the system, and the page faults of new memory take several times as long as the copy.
pub struct OutputMemory(BytesMut);

impl OutputMemory {
    pub fn faulted_in(bytes: usize) -> Self {
        let mut memory = BytesMut::with_capacity(bytes);
        memory.resize(bytes, 1); // zeros might be left to the system
        memory.clear();
        Self(memory)
    }

    /// A small output gets memory of its own, so that keeping it holds no more.
    pub fn copies_of(&mut self, outputs: &[&[u8]]) -> Result<Vec<Bytes>> {
        let room =
            |output: &[u8]| (output.len() >= MIN_CHUNK).then(|| output.len().next_multiple_of(ALIGNMENT));
        self.0.reserve(outputs.iter().copied().filter_map(room).sum());
        let copy = |&output: &&[u8]| {
            let Some(room) = room(output) else { return Ok(Bytes::copy_from_slice(output)) };
            let rest = self.0.split_off(room);
            let mut own = std::mem::replace(&mut self.0, rest);
            let to = &mut own.spare_capacity_mut()[..output.len()];
            in_chunks(to, output, |to, from| _ = to.write_copy_of_slice(from))?;
            // SAFETY: every chunk has been written.
            unsafe { own.set_len(output.len()) };
            Ok(own.freeze())
        };
        outputs.iter().map(copy).collect()
    }
}

fn in_chunks<T: Send>(to: &mut [T], from: &[u8], copy: fn(&mut [T], &[u8])) -> Result<()> {
    let threads = (from.len() / MIN_CHUNK).min(MAX_THREADS).min(*CORES);
    if threads < 2 {
        copy(to, from);
        return Ok(());
    }
    let chunk = from.len().div_ceil(threads);
    let (own, others) = to.split_at_mut(chunk);
    thread::scope(|scope| {
        for (to, from) in others.chunks_mut(chunk).zip(from[chunk..].chunks(chunk)) {
            let started = thread::Builder::new().spawn_scoped(scope, move || copy(to, from));
            started.context("cannot start a thread to copy a tensor; raise the limit on threads")?;
        }
        copy(own, &from[..chunk]);
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_arrives_however_the_size_divides() -> Result<()> {
        for size in [0, 1, 2 * MIN_CHUNK - 1, 2 * MIN_CHUNK, 3 * MIN_CHUNK + 1] {
            let (mut from, mut to) = (vec![0; size], vec![0; size]);
            fastrand::Rng::with_seed(0).fill(&mut from);
            copy(&mut to, &from)?;
            assert!(to == from, "{size} bytes");
            assert!(
                OutputMemory::faulted_in(0).copies_of(&[&from, &[7], &from])? == [&from[..], &[7], &from]
            );
        }
        Ok(())
    }

    #[test]
    fn output_memory_is_used_again_only_once_it_is_dropped() -> Result<()> {
        let (mut memory, [ones, twos]) =
            (OutputMemory::faulted_in(MIN_CHUNK), [1, 2].map(|n| vec![n; MIN_CHUNK]));
        let start = memory.0.as_ptr();
        let [large, small] = memory.copies_of(&[&twos, &[3]])?.try_into().unwrap();
        assert_eq!(large.as_ptr(), start);
        drop(large);
        let (kept, next) = (memory.copies_of(&[&ones])?, memory.copies_of(&[&twos])?);
        assert_eq!(kept[0].as_ptr(), start);
        assert!(kept == [ones] && next == [twos] && small == [3][..]);
        Ok(())
    }
}
