//! Reading files without copying the large ones.

use crate::SourceFile;
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use memmap2::Mmap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

struct Mapping(Arc<Mmap>);

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// A file's bytes: mapped if it is large, and read otherwise, which also serves pipes.
pub(crate) fn read_file(path: impl AsRef<Path>) -> Result<Bytes> {
    const MAPPED_FROM: u64 = 1 << 20;
    let path = path.as_ref();
    Ok(map_file(path, MAPPED_FROM).with_context(|| cannot_read(path))?.0)
}

/// Maps a file of at least `least_bytes`, and reads one that is smaller or cannot be mapped.
pub fn map_file(path: &Path, least_bytes: u64) -> Result<(Bytes, SourceFile)> {
    // A device such as /dev/zero does not end.
    const MOST_STREAMED: u64 = 1 << 31;
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    ensure!(!metadata.is_dir(), "it is a folder; name the file inside it");
    if metadata.len() >= least_bytes.max(1) {
        // SAFETY: the mapping is read-only, and this project replaces files by renaming, which leaves
        // mapped pages as they were. Like every reader of mapped files, it trusts other programs not to
        // rewrite one while it is being read. What keeps a mapping for long checks its `SourceFile` first.
        if let Ok(map) = unsafe { Mmap::map(&file) }.map(Arc::new) {
            let mut mappings = mappings();
            if mappings.len() == mappings.capacity() {
                mappings.retain(|mapping| mapping.strong_count() > 0);
            }
            mappings.push(Arc::downgrade(&map));
            let source = SourceFile::new(path, Some((Arc::downgrade(&map), metadata)));
            return Ok((Bytes::from_owner(Mapping(map)), source));
        }
    }
    let (mut bytes, most) = (Vec::new(), metadata.len().max(MOST_STREAMED));
    file.take(most + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= most, "it is a stream of over 2 GiB; save it as a file");
    Ok((bytes.into(), SourceFile::new(path, None)))
}

/// Takes large mapped `bytes` out of the process's resident memory until they are read again. Others stay.
pub fn release_pages(bytes: &[u8]) {
    const LEAST_BYTES: usize = 1 << 22;
    if bytes.len() < LEAST_BYTES {
        return;
    }
    let holds = |map: &Arc<Mmap>| map.as_ptr_range().contains(&bytes.as_ptr());
    #[cfg(unix)]
    if let Some(map) = mappings().iter().filter_map(Weak::upgrade).find(holds) {
        let offset = bytes.as_ptr().addr() - map.as_ptr().addr();
        // SAFETY: `bytes` lie in this read-only, shared mapping of a file, whose pages come back unchanged
        // when they are next read. A failure only leaves them resident.
        _ = unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, offset, bytes.len()) };
    }
}

fn mappings() -> MutexGuard<'static, Vec<Weak<Mmap>>> {
    static MAPPINGS: Mutex<Vec<Weak<Mmap>>> = Mutex::new(Vec::new());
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
