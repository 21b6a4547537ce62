//! Reading files without copying the large ones.

use crate::SourceFile;
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use memmap2::Mmap;
use std::fs::{File, Metadata};
use std::io::Read;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use truexec_error::ErrorKind;

/// A smaller file is quicker to read than to map.
pub const MIN_MAPPED_BYTES: u64 = 1 << 20;

/// A mapped file. Its handle stays open, so that it can be checked under whatever name it has by then.
#[derive(Debug)]
pub(crate) struct Mapping {
    map: Mmap,
    pub(crate) file: File,
    /// How the file was when it was mapped.
    pub(crate) metadata: Metadata,
}

struct Owner(Arc<Mapping>);

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        &self.0.map
    }
}

/// A file's bytes: mapped if it is large, and read otherwise, which also serves pipes.
pub(crate) fn read_file(path: impl AsRef<Path>) -> Result<Bytes> {
    let path = path.as_ref();
    Ok(map_file(path, MIN_MAPPED_BYTES).with_context(|| cannot_read(path))?.0)
}

/// Maps a file of at least `min_bytes`, and reads one that is smaller or cannot be mapped.
pub fn map_file(path: &Path, min_bytes: u64) -> Result<(Bytes, SourceFile)> {
    // A device such as /dev/zero does not end.
    const MAX_STREAMED_BYTES: u64 = 1 << 31;
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    ensure!(!metadata.is_dir(), ErrorKind::Io.error("it is a folder; name the file inside it"));
    if metadata.len() >= min_bytes.max(1) && can_stay_open(&file) {
        // SAFETY: the mapping is read-only, and this project replaces files by renaming, which leaves
        // mapped pages as they were. Like every reader of mapped files, it trusts other programs not to
        // rewrite one while it is being read. What keeps a mapping for long checks its `SourceFile` first.
        if let Ok(map) = unsafe { Mmap::map(&file) } {
            let (mapping, mut mappings) = (Arc::new(Mapping { map, file, metadata }), mappings());
            if mappings.len() == mappings.capacity() {
                mappings.retain(|mapping| mapping.strong_count() > 0);
            }
            mappings.push(Arc::downgrade(&mapping));
            let source = SourceFile::new(path, Arc::downgrade(&mapping));
            return Ok((Bytes::from_owner(Owner(mapping)), source));
        }
    }
    let (mut bytes, max_bytes) = (Vec::new(), metadata.len().max(MAX_STREAMED_BYTES));
    file.take(max_bytes + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= max_bytes, "it is a stream of over 2 GiB; save it as a file");
    Ok((bytes.into(), SourceFile::new(path, Weak::new())))
}

/// A model may have a file for each of thousands of tensors, and must leave the process half of its handles.
/// A new descriptor is the lowest that is free, so its number tells how many are taken.
#[cfg(unix)]
fn can_stay_open(file: &File) -> bool {
    use rustix::process::{Resource, getrlimit};
    use std::os::fd::AsRawFd;
    getrlimit(Resource::Nofile).current.is_none_or(|limit| (file.as_raw_fd() as u64) < limit / 2)
}

#[cfg(not(unix))]
fn can_stay_open(_: &File) -> bool {
    true
}

/// Takes large mapped `bytes` out of the process's resident memory until they are read again. Others stay.
pub fn release_pages(bytes: &[u8]) {
    const MIN_BYTES: usize = 1 << 22;
    if bytes.len() < MIN_BYTES {
        return;
    }
    let holds = |mapping: &Arc<Mapping>| mapping.map.as_ptr_range().contains(&bytes.as_ptr());
    #[cfg(unix)]
    if let Some(mapping) = mappings().iter().filter_map(Weak::upgrade).find(holds) {
        let map = &mapping.map;
        let offset = bytes.as_ptr().addr() - map.as_ptr().addr();
        // SAFETY: `bytes` lie in this read-only, shared mapping of a file, whose pages come back unchanged
        // when they are next read. A failure only leaves them resident.
        _ = unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, offset, bytes.len()) };
    }
}

fn mappings() -> MutexGuard<'static, Vec<Weak<Mapping>>> {
    static MAPPINGS: Mutex<Vec<Weak<Mapping>>> = Mutex::new(Vec::new());
    MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn released_bytes_keep_their_values_whether_they_are_mapped_or_not() -> Result<()> {
        let (path, content) = (tempfile::NamedTempFile::new()?.into_temp_path(), vec![7; 1 << 23]);
        std::fs::write(&path, &content)?;
        for bytes in [read_file(&path)?, map_file(&path, u64::MAX)?.0] {
            release_pages(&bytes[3..]);
            assert!(bytes == content);
        }
        Ok(())
    }
}
