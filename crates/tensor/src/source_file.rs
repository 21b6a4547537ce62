//! Remembers a file that was read, to notice when another program rewrites it under its mapping.

use crate::paths::{identity, is_same_file};
use anyhow::{Result, ensure};
use memmap2::Mmap;
use std::fs::Metadata;
use std::path::{Path, PathBuf};
use std::sync::Weak;

/// A file that was read.
#[derive(Clone, Debug)]
pub struct SourceFile {
    path: PathBuf,
    /// Its mapping, and how it was at that time. What was copied cannot change.
    mapped: Option<(Weak<Mmap>, Metadata)>,
}

impl SourceFile {
    pub(crate) fn new(path: &Path, mapped: Option<(Weak<Mmap>, Metadata)>) -> Self {
        Self { path: identity(path), mapped }
    }

    /// Where it was, as [`identity`] spells that.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Fails if its mapping now shows other bytes. A file that was removed, or replaced by renaming, is whole.
    pub fn check_unchanged(&self) -> Result<()> {
        let Some((_, then)) = self.mapped.as_ref().filter(|(map, _)| map.strong_count() > 0) else {
            return Ok(());
        };
        let version = |file: &Metadata| (file.len(), file.modified().ok());
        let now = self.path.metadata().ok().filter(|now| is_same_file(now, then));
        ensure!(
            now.is_none_or(|now| version(&now) == version(then)),
            "{} was rewritten while its weights were in use; build or load the engine again. To replace a \
             file that is in use, write the new one beside it and rename that",
            self.path.display()
        );
        Ok(())
    }
}

#[cfg(all(test, unix))]
mod tests {
    use crate::map_file;

    #[test]
    fn a_rewrite_matters_only_while_the_bytes_are_mapped() -> anyhow::Result<()> {
        let path = tempfile::NamedTempFile::new()?.into_temp_path();
        std::fs::write(&path, "old")?;
        let ((bytes, mapped), (_, copied)) = (map_file(&path, 1)?, map_file(&path, u64::MAX)?);
        assert!(mapped.check_unchanged().is_ok());
        std::fs::write(&path, "newer")?;
        assert!(mapped.check_unchanged().is_err() && copied.check_unchanged().is_ok());
        drop(bytes);
        mapped.check_unchanged()
    }
}
