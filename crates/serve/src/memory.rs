//! Memory on the host or on a GPU, and copies between any two such places.

use anyhow::Result;
use itertools::{Itertools, izip};
use truexec_cuda::{Address, Event, Gpu, Stream};
use truexec_ir::row_major_strides;

/// Bytes that someone else owns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    /// The first byte.
    pub address: Address,
    /// The size.
    pub bytes: usize,
    /// The CUDA ordinal of the GPU that holds them, or `None` for the host.
    pub gpu: Option<usize>,
}

impl Buffer {
    /// Host memory that is only read.
    pub fn of(bytes: &[u8]) -> Self {
        Self { address: bytes.as_ptr() as Address, bytes: bytes.len(), gpu: None }
    }

    /// Host memory that may be written.
    pub fn of_mut(bytes: &mut [u8]) -> Self {
        Self { address: bytes.as_mut_ptr() as Address, bytes: bytes.len(), gpu: None }
    }

    pub(crate) fn part(self, offset: usize, bytes: usize) -> Self {
        assert!(offset + bytes <= self.bytes, "{bytes} bytes at {offset} lie outside {self:?}");
        Self { address: self.address + offset as Address, bytes, ..self }
    }
}

/// A dense, row-major tensor of a batch, from one of its samples on.
#[derive(Clone, Copy)]
pub struct Window<'a> {
    pub buffer: Buffer,
    pub shape: &'a [usize],
    /// The position on the first axis at which the window starts.
    pub first_sample: usize,
}

impl Window<'_> {
    fn offset(&self, strides: &[usize], point: &[usize]) -> usize {
        let start = self.first_sample * strides.first().unwrap_or(&0);
        start + izip!(point, strides).map(|(at, by)| at * by).sum::<usize>()
    }
}

/// Copies in order. It opens a GPU only once a copy involves one.
#[derive(Default)]
pub struct Copier {
    queue: Option<Queue>,
    is_busy: bool,
    /// Whether what it queues now comes after the callers' work.
    follows_callers: bool,
}

struct Queue {
    gpu: Gpu,
    stream: Stream,
    callers_work: Event,
}

impl Copier {
    /// The stream that copies are queued on, which is made on `gpu` if there is none yet.
    pub(crate) fn stream(&mut self, gpu: usize) -> Result<&Stream> {
        self.queue(gpu).map(|queue| &queue.stream)
    }

    fn queue(&mut self, ordinal: usize) -> Result<&Queue> {
        let open = || {
            let gpu = Gpu::open(ordinal)?;
            anyhow::Ok(Queue { stream: Stream::new(&gpu)?, callers_work: Event::new(&gpu)?, gpu })
        };
        let queue = self.queue.take().map_or_else(open, Ok)?;
        self.is_busy = true;
        Ok(self.queue.insert(queue))
    }

    /// If a caller's `buffer` is on a GPU, waits there for the default stream, on which most callers use their tensors.
    pub fn follow_users_of(&mut self, buffer: Buffer) -> Result<()> {
        let Some(ordinal) = buffer.gpu.filter(|_| !self.follows_callers) else { return Ok(()) };
        let Queue { gpu, stream, callers_work } = self.queue(ordinal)?;
        // SAFETY: the default stream always exists.
        unsafe { Stream::from_raw(gpu, std::ptr::null_mut()) }.record(callers_work)?;
        stream.wait(callers_work)?;
        self.follows_callers = true;
        Ok(())
    }

    /// Copies all of `from` to the start of `to`.
    ///
    /// # Safety
    /// Both must be valid and apart, and be left alone until [`Copier::wait`] has returned.
    pub unsafe fn copy(&mut self, to: Buffer, from: Buffer) -> Result<()> {
        let to = to.part(0, from.bytes);
        // SAFETY: the caller vouches for both, and `to` is large enough.
        unsafe {
            match to.gpu.or(from.gpu) {
                _ if from.bytes == 0 => {}
                Some(gpu) => self.stream(gpu)?.copy(to.address, from.address, from.bytes)?,
                None => (to.address as *mut u8).copy_from_nonoverlapping(from.address as _, from.bytes),
            }
        }
        Ok(())
    }

    /// The bytes of `pieces`, one after another, on the host.
    ///
    /// # Safety
    /// They must be valid.
    pub unsafe fn gather(&mut self, pieces: &[Buffer]) -> Result<Vec<u8>> {
        let (mut bytes, mut offset) = (vec![0; pieces.iter().map(|piece| piece.bytes).sum()], 0);
        let whole = Buffer::of_mut(&mut bytes);
        let copied = pieces.iter().try_for_each(|&piece| {
            offset += piece.bytes;
            self.follow_users_of(piece)?;
            // SAFETY: the caller vouches for the piece, and `bytes` outlives the wait.
            unsafe { self.copy(whole.part(offset - piece.bytes, piece.bytes), piece) }
        });
        self.wait().and(copied).map(|()| bytes)
    }

    /// Copies the corner of `from` that has the shape `corner` to that of `to`, in as few runs as it can.
    ///
    /// # Safety
    /// As for [`Copier::copy`].
    pub(crate) unsafe fn copy_corner(
        &mut self,
        to: Window,
        from: Window,
        corner: &[usize],
        element_bytes: usize,
    ) -> Result<()> {
        let is_cut = |axis: &usize| [to.shape, from.shape].iter().any(|shape| shape[*axis] != corner[*axis]);
        let (outer, run) = corner.split_at((0..corner.len()).rfind(is_cut).unwrap_or(0));
        let run_bytes = run.iter().product::<usize>() * element_bytes;
        let sides = [to, from].map(|window| (window, row_major_strides(window.shape)));
        for point in outer.iter().map(|&size| 0..size).multi_cartesian_product().filter(|_| run_bytes > 0) {
            let [to, from] = sides.each_ref().map(|(window, strides)| {
                window.buffer.part(window.offset(strides, &point) * element_bytes, run_bytes)
            });
            // SAFETY: the caller gives the same promise.
            unsafe { self.copy(to, from) }?;
        }
        Ok(())
    }

    /// Waits until all that was queued is done.
    pub fn wait(&mut self) -> Result<()> {
        let was_busy = std::mem::take(&mut self.is_busy);
        self.follows_callers = false;
        self.queue.iter().filter(|_| was_busy).try_for_each(|queue| queue.stream.synchronize())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_corner_lands_at_its_sample() -> Result<()> {
        let (small, mut batch) = ([1, 2, 3, 4], [0; 18]);
        let from = Window { buffer: Buffer::of(&small), shape: &[1, 2, 2], first_sample: 0 };
        let to = Window { buffer: Buffer::of_mut(&mut batch), shape: &[2, 3, 3], first_sample: 1 };
        // SAFETY: both are live arrays.
        unsafe { Copier::default().copy_corner(to, from, from.shape, 1) }?;
        assert_eq!(batch, [0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 0, 3, 4, 0, 0, 0, 0]);
        Ok(())
    }
}
