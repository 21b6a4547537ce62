//! Remembers a file that was read, to notice when another program rewrites it under its mapping.

use crate::mapping::Mapping;
use crate::paths::{identity, is_same_file};
use anyhow::{Context, Result, ensure};
use std::fs::Metadata;
use std::path::{Path, PathBuf};
use std::sync::Weak;
use truexec_error::ErrorKind;

/// A file that was read.
#[derive(Clone, Debug)]
pub struct SourceFile {
    path: PathBuf,
    /// Dangling if the file was copied, or once its bytes are out of use. It may then change freely.
    mapping: Weak<Mapping>,
}

impl SourceFile {
    pub(crate) fn new(path: &Path, mapping: Weak<Mapping>) -> Self {
        Self { path: identity(path), mapping }
    }

    /// Where it was, as [`identity`] spells that.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether `path` is where it was read from, or is what it has been renamed to while mapped.
    pub fn is_at(&self, path: &Path) -> bool {
        let moved = self.mapping.upgrade().zip(path.metadata().ok());
        identity(path) == self.path
            || moved.is_some_and(|(mapping, there)| is_same_file(&mapping.metadata, &there))
    }

    /// Fails if its mapping now shows other bytes. A file that was removed, or replaced by renaming, is whole.
    pub fn check_unchanged(&self) -> Result<()> {
        let Some(mapping) = self.mapping.upgrade() else { return Ok(()) };
        let version = |file: &Metadata| (file.len(), file.modified().ok());
        let now = mapping.file.metadata().with_context(|| format!("cannot check {}", self.path.display()))?;
        ensure!(
            version(&now) == version(&mapping.metadata),
            ErrorKind::BadModel.error(format!(
                "{} was rewritten while its weights were in use; build or load the engine again. To replace a \
                 file that is in use, write the new one beside it and rename that",
                self.path.display()
            ))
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
