//! Copies between a caller's tensors and pinned memory. One core moves a tenth of what PCIe does, so several share a
//! large copy. They are not rayon's, where a request would wait behind another engine's compiling.

use anyhow::{Context, Result};
use std::sync::LazyLock;
use std::thread;

/// A smaller chunk would not repay the start of a thread.
const MIN_CHUNK: usize = 2 << 20;
const MAX_THREADS: usize = 8;
/// Asked once, since the answer comes from the cgroup's files.
static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));

pub fn copy(to: &mut [u8], from: &[u8]) -> Result<()> {
    in_chunks(to, from, <[u8]>::copy_from_slice)
}

/// The threads also share the page faults of the new memory.
pub fn to_vec(from: &[u8]) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(from.len());
    in_chunks(&mut bytes.spare_capacity_mut()[..from.len()], from, |to, from| {
        _ = to.write_copy_of_slice(from)
    })?;
    // SAFETY: every chunk has been written.
    unsafe { bytes.set_len(from.len()) };
    Ok(bytes)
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
            assert!(to == from && to_vec(&from)? == from, "{size} bytes");
        }
        Ok(())
    }
}
