//! Remembers a file that was read, to notice when another program rewrites it under its mapping.

use crate::identity;
use anyhow::{Result, ensure};
use std::fs::Metadata;
use std::path::{Path, PathBuf};

/// A file whose contents are still in use.
#[derive(Clone, Debug)]
pub struct SourceFile {
    path: PathBuf,
    /// How it was when it was mapped. What was copied cannot change.
    mapped: Option<Metadata>,
}

impl SourceFile {
    pub(crate) fn new(path: &Path, mapped: Option<Metadata>) -> Self {
        Self { path: identity(path), mapped }
    }

    /// Whether `path` names it.
    pub fn is_at(&self, path: &Path) -> bool {
        self.path == identity(path)
    }

    /// Fails if its mapping now shows other bytes. A file that was removed, or replaced by renaming, is whole.
    pub fn check_unchanged(&self) -> Result<()> {
        let Some(then) = &self.mapped else { return Ok(()) };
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

#[cfg(unix)]
fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

/// Elsewhere a mapped file cannot be rewritten.
#[cfg(not(unix))]
fn is_same_file(_: &Metadata, _: &Metadata) -> bool {
    false
}
