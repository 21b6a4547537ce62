//! Writing files so that a reader sees the old content or the new, and a failure leaves the old.

use crate::staging::Staged;
use anyhow::{Context, Result, ensure};
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use truexec_error::{ErrorKind, OrKind};

/// Replaces the file at `path` with what `write` writes, or leaves it as it was.
///
/// A symbolic link is written through, and an existing file keeps its permissions. A device, a
/// pipe and the file that standard output or error goes to cannot be replaced, so they are written in place.
///
/// ```
/// use std::io::Write;
///
/// let folder = tempfile::tempdir()?;
/// let path = folder.path().join("report.json");
/// truexec_tensor::write_atomically(&path, |file| Ok(file.write_all(b"{}")?))?;
/// assert!(truexec_tensor::write_atomically(&path, |_| anyhow::bail!("interrupted")).is_err());
/// assert_eq!(std::fs::read(&path)?, b"{}");
/// # anyhow::Ok(())
/// ```
pub fn write_atomically(
    path: impl AsRef<Path>,
    write: impl FnOnce(&mut BufWriter<&File>) -> Result<()>,
) -> Result<()> {
    let path = path.as_ref();
    let fill = |file: &File| {
        let mut writer = BufWriter::new(file);
        write(&mut writer)?;
        writer.flush()?;
        anyhow::Ok(())
    };
    let replace = || match stage(path)? {
        None => {
            let stream = standard_stream(&fs::metadata(path)?);
            fill(&stream.map_or_else(|| File::options().write(true).open(path), Ok)?)
        }
        Some((staged, target)) => {
            fill(&staged.file)?;
            Ok(staged.replace(&target)?)
        }
    };
    replace().with_context(|| cannot_write(path)).or_kind(ErrorKind::Io)
}

/// Fails as [`write_atomically`] would, so that a command can give up before its long work.
pub fn check_writable(path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    stage(path).map(drop).with_context(|| cannot_write(path)).or_kind(ErrorKind::Io)
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// Standard output or error, if it goes to `file`. Opened anew, the file would be written from its start.
#[cfg(unix)]
fn standard_stream(file: &fs::Metadata) -> Option<File> {
    use std::os::fd::AsFd;
    let streams =
        [std::io::stdout().as_fd().try_clone_to_owned(), std::io::stderr().as_fd().try_clone_to_owned()];
    let is_it = |stream: &File| stream.metadata().is_ok_and(|own| crate::paths::is_same_file(&own, file));
    streams.into_iter().flatten().map(File::from).find(is_it)
}

#[cfg(not(unix))]
fn standard_stream(_: &fs::Metadata) -> Option<File> {
    None
}

/// An empty file beside the one that `path` leads to, and that one's path. `None` if that cannot be replaced.
fn stage(path: &Path) -> Result<Option<(Staged, PathBuf)>> {
    let existing = fs::metadata(path).ok();
    let names_folder = path.as_os_str().to_string_lossy().ends_with(std::path::is_separator);
    ensure!(
        !names_folder && !existing.as_ref().is_some_and(fs::Metadata::is_dir),
        "it is a folder; give the name of a file"
    );
    if existing.as_ref().is_some_and(|metadata| !metadata.is_file() || standard_stream(metadata).is_some()) {
        return Ok(None);
    }
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let folder = target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    ensure!(folder.is_dir(), "the folder {} does not exist; create it first", folder.display());
    let staged = Staged::new(folder)?;
    if let Some(metadata) = existing {
        staged.file.set_permissions(metadata.permissions())?;
    }
    Ok(Some((staged, target)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_leaves_only_the_old_file() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("old");
        fs::write(&path, "old")?;
        let outcome = write_atomically(&path, |file| -> Result<()> {
            file.write_all(b"half")?;
            anyhow::bail!("interrupted")
        });
        assert!(outcome.is_err());
        check_writable(&path)?;
        assert_eq!(fs::read(&path)?, b"old");
        assert_eq!(fs::read_dir(folder.path())?.count(), 1);
        Ok(())
    }

    #[test]
    fn unwritable_paths_name_their_cause() -> Result<()> {
        let folder = tempfile::tempdir()?;
        for (path, cause) in [("", "is a folder"), ("new/", "is a folder"), ("new/file", "does not exist")] {
            let message = format!("{:#}", check_writable(folder.path().join(path)).unwrap_err());
            assert!(message.contains(cause), "{message}");
        }
        Ok(())
    }

    #[cfg(unix)]
    #[test]
    fn links_and_permissions_survive() -> Result<()> {
        use std::os::unix::fs::{PermissionsExt, symlink};
        let folder = tempfile::tempdir()?;
        let (file, link) = (folder.path().join("file"), folder.path().join("link"));
        fs::write(&file, "old")?;
        fs::set_permissions(&file, fs::Permissions::from_mode(0o640))?;
        symlink(&file, &link)?;
        write_atomically(&link, |file| Ok(file.write_all(b"new")?))?;
        assert!(link.is_symlink());
        assert_eq!(fs::read(&file)?, b"new");
        assert_eq!(fs::metadata(&file)?.permissions().mode() & 0o777, 0o640);
        Ok(())
    }
}
