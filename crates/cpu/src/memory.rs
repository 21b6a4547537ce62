//! Host memory that the threads of one kernel read and write together.
//!
//! Every access is checked against its buffer's bounds. That threads keep out of each other's way is
//! the plan's promise: a kernel never loads what it stores, and no two points store different
//! values at one address.

use anyhow::{Result, anyhow};
use bytes::Bytes;
use hashbrown::HashMap;
use std::marker::PhantomData;
use truexec_error::ErrorKind;
use truexec_plan::BufferId;

pub const CACHE_LINE: usize = 64;
/// How far ahead a stream of weights is fetched. The processor's own prefetcher stops at the end of each page.
pub const PREFETCH_BYTES: usize = 2048;

/// Zeroed bytes that start at a cache line.
#[derive(Default)]
pub struct Block {
    storage: Vec<u8>,
    start: usize,
    length: usize,
}

impl Block {
    pub fn zeroed(length: usize) -> Result<Self> {
        let storage: Vec<u8> = bytemuck::try_zeroed_vec(length.saturating_add(CACHE_LINE)).map_err(|()| {
            anyhow!(
                ErrorKind::OutOfMemory
                    .error(format!("cannot allocate {length} bytes of memory; use smaller shapes"))
            )
        })?;
        Ok(Self { start: storage.as_ptr().align_offset(CACHE_LINE), storage, length })
    }

    /// Makes the block at least `length` long. Its contents are then unspecified.
    pub fn reserve(&mut self, length: usize) -> Result<()> {
        if self.length < length {
            *self = Self::zeroed(length)?;
        }
        Ok(())
    }

    /// The first `count` elements.
    #[inline(always)]
    pub fn first<T: bytemuck::Pod>(&mut self, count: usize) -> &mut [T] {
        if count == 0 {
            &mut []
        } else {
            bytemuck::cast_slice_mut(&mut self.as_mut()[..count * size_of::<T>()])
        }
    }
}

impl AsRef<[u8]> for Block {
    #[inline(always)]
    fn as_ref(&self) -> &[u8] {
        &self.storage[self.start..][..self.length]
    }
}

impl AsMut<[u8]> for Block {
    #[inline(always)]
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.storage[self.start..][..self.length]
    }
}

impl From<Block> for Bytes {
    fn from(block: Block) -> Self {
        Self::from_owner(block)
    }
}

/// The bytes of one buffer.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    start: *mut u8,
    length: usize,
    is_writable: bool,
    borrowed: PhantomData<&'a [u8]>,
}

// SAFETY: a span borrows its bytes for `'a`, and by the plan's promise no thread reads or changes
// what another is writing.
unsafe impl Send for Span<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span<'_> {}

impl<'a> Span<'a> {
    pub fn readable(bytes: &'a [u8]) -> Self {
        Self {
            start: bytes.as_ptr().cast_mut(),
            length: bytes.len(),
            is_writable: false,
            borrowed: PhantomData,
        }
    }

    pub fn writable(bytes: &'a mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), length: bytes.len(), is_writable: true, borrowed: PhantomData }
    }

    #[inline(always)]
    pub fn part(self, offset: usize, length: usize) -> Self {
        assert!(offset <= self.length && length <= self.length - offset, "a kernel left its buffer");
        Self { start: self.start.wrapping_add(offset), length, ..self }
    }

    pub fn is_aligned_for<T>(self) -> bool {
        self.start.cast::<T>().is_aligned()
    }

    /// The bytes, none of which the running kernel may store to.
    #[inline(always)]
    pub fn bytes(self) -> &'a [u8] {
        // SAFETY: the range is borrowed for `'a`, and a kernel never loads what it stores.
        unsafe { std::slice::from_raw_parts(self.start, self.length) }
    }

    /// The bytes, for a caller that is about to store to all of them.
    #[inline(always)]
    pub fn bytes_mut(self) -> &'a mut [u8] {
        assert!(self.is_writable, "a kernel wrote to a constant");
        // SAFETY: the range is borrowed mutably for `'a`, and no other point of the kernel stores there.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.length) }
    }

    /// Copies `bytes` to `offset`.
    #[inline(always)]
    pub fn write(self, offset: usize, bytes: &[u8]) {
        assert!(self.is_writable, "a kernel wrote to a constant");
        let target = self.part(offset, bytes.len()).start;
        // SAFETY: the range was checked and is borrowed mutably, so `bytes` lies elsewhere.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), target, bytes.len()) }
    }

    /// The element of `N` bytes at `position`.
    #[inline(always)]
    pub fn get<const N: usize>(self, position: usize) -> [u8; N] {
        assert!(position < self.length / N, "a kernel left its buffer");
        // SAFETY: the position was checked, and an array of bytes needs no alignment.
        unsafe { self.start.cast::<[u8; N]>().add(position).read() }
    }

    /// Replaces the element of `N` bytes at `position`.
    #[inline(always)]
    pub fn set<const N: usize>(self, position: usize, element: [u8; N]) {
        assert!(self.is_writable && position < self.length / N, "a kernel left its buffer");
        // SAFETY: as in `get`, and the bytes are borrowed mutably.
        unsafe { self.start.cast::<[u8; N]>().add(position).write(element) }
    }
}

/// The buffers that one kernel uses.
pub type Memory<'a> = HashMap<BufferId, Span<'a>>;
