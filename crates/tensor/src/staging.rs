//! The file that is filled before it takes a target's place. A process that is killed leaves none for good.
//!
//! Where the file system allows, it has no name until it is whole. Elsewhere its writer holds a lock on
//! it, and the next writer in that folder removes those that nobody holds.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use tempfile::{Builder, TempPath};

const PREFIX: &str = ".truexec-";

pub(crate) struct Staged {
    pub(crate) file: File,
    name: Option<TempPath>,
    folder: PathBuf,
}

impl Staged {
    pub(crate) fn new(folder: &Path) -> io::Result<Self> {
        match unnamed::create(folder) {
            Some(file) => Ok(Self { file, name: None, folder: folder.into() }),
            None => Self::named(folder),
        }
    }

    fn named(folder: &Path) -> io::Result<Self> {
        remove_abandoned(folder);
        // Opened by hand because a temporary file's own default is private to its owner.
        let create = |path: &Path| File::options().write(true).create_new(true).open(path);
        let (file, name) = Builder::new().prefix(PREFIX).make_in(folder, create)?.into_parts();
        // Where there are no locks, nobody else gets one either, and so nothing is removed.
        _ = file.try_lock();
        Ok(Self { file, name: Some(name), folder: folder.into() })
    }

    /// Makes it the file at `target`, which is in its folder.
    pub(crate) fn replace(self, target: &Path) -> io::Result<()> {
        // A link cannot replace a file, so the name that it gives is renamed too.
        let link =
            || Builder::new().prefix(PREFIX).make_in(&self.folder, |path| unnamed::link(&self.file, path));
        let name = match self.name {
            Some(name) => name,
            None => link()?.into_temp_path(),
        };
        name.persist(target).map_err(|failure| failure.error)
    }
}

fn remove_abandoned(folder: &Path) {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX)) {
        // An empty one may be so new that it has not been locked yet.
        let was_begun = entry.metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
        if was_begun
            && File::options().write(true).open(entry.path()).is_ok_and(|file| file.try_lock().is_ok())
        {
            _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(target_os = "linux")]
mod unnamed {
    use rustix::fs::{AtFlags, CWD, Mode, OFlags};
    use std::fs::File;
    use std::os::fd::AsRawFd;
    use std::path::{Path, PathBuf};

    fn in_proc(file: &File) -> PathBuf {
        format!("/proc/self/fd/{}", file.as_raw_fd()).into()
    }

    pub fn create(folder: &Path) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(folder, flags, Mode::from_raw_mode(0o666)).ok()?);
        in_proc(&file).exists().then_some(file)
    }

    pub fn link(file: &File, path: &Path) -> std::io::Result<()> {
        Ok(rustix::fs::linkat(CWD, in_proc(file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }
}

#[cfg(not(target_os = "linux"))]
mod unnamed {
    use std::{fs::File, io, path::Path};

    pub fn create(_: &Path) -> Option<File> {
        None
    }

    pub fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    #[test]
    fn what_a_killed_writer_left_goes_and_what_a_live_one_holds_stays() -> io::Result<()> {
        let folder = tempfile::tempdir()?;
        let (folder, count) = (folder.path(), || folder.path().read_dir().map(Iterator::count));
        let [mut live, mut killed] = [Staged::named(folder)?, Staged::named(folder)?];
        live.file.write_all(b"whole")?;
        killed.file.write_all(b"half")?;
        std::mem::forget(killed.name);
        drop(killed.file);
        assert_eq!(count()?, 2);

        drop(Staged::named(folder)?);
        live.replace(&folder.join("target"))?;
        assert_eq!((count()?, fs::read(folder.join("target"))?), (1, b"whole".into()));
        Ok(())
    }

    #[test]
    fn a_killed_writer_leaves_nothing_once_another_has_written() -> io::Result<()> {
        let folder = tempfile::tempdir()?;
        let mut killed = Staged::new(folder.path())?;
        killed.file.write_all(b"half")?;
        std::mem::forget(killed.name);
        drop(killed.file);
        Staged::new(folder.path())?.replace(&folder.path().join("target"))?;
        assert_eq!(folder.path().read_dir()?.count(), 1);
        Ok(())
    }
}
