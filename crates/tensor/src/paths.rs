//! Tells whether two arguments mean one file, so that a result never replaces what it is made from.

use std::fs::Metadata;
use std::path::{Path, PathBuf};

/// The same for every spelling of a path.
pub fn identity(path: &Path) -> PathBuf {
    let absolute = std::path::absolute(path).unwrap_or(path.into());
    let in_folder = || Some(absolute.parent()?.canonicalize().ok()?.join(absolute.file_name()?));
    path.canonicalize().ok().or_else(in_folder).unwrap_or(absolute)
}

#[cfg(unix)]
pub(crate) fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

#[cfg(not(unix))]
pub(crate) fn is_same_file(_: &Metadata, _: &Metadata) -> bool {
    false
}

/// Whether `argument` stands for `file`: by itself, as the log of `LOG#2`, or as one of `name:FILE,...`.
pub fn names_file(argument: &Path, file: &Path) -> bool {
    let text = argument.to_str().filter(|_| !argument.exists()).unwrap_or_default();
    let named =
        text.split(',').flat_map(|entry| entry.match_indices(':').map(|(at, _)| entry[at + 1..].trim()));
    let parts = named.chain(text.rsplit_once('#').map(|(log, _)| log)).map(Path::new);
    let file = identity(file);
    parts.chain([argument]).any(|part| identity(part) == file)
}
