//! Tells whether two arguments mean one file, so that a result never replaces what it is made from.

use std::path::{Path, PathBuf};

/// The same for every spelling of a path.
pub fn identity(path: &Path) -> PathBuf {
    path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or(path.into())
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
