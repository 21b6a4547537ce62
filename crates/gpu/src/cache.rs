//! The folder of compiled kernels and timings.
//!
//! Each entry is a file of its own, written atomically and led by a checksum. So builds may run at once
//! or be killed, and a damaged entry is merely made again.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

/// Names an entry by everything that went into it.
pub type Key = [u8; 32];

pub fn key(parts: &[&str]) -> Key {
    blake3::hash(parts.join("\0").as_bytes()).into()
}

#[derive(Debug, Default)]
pub struct Cache {
    folder: Option<PathBuf>,
    trouble: Mutex<Option<String>>,
}

impl Cache {
    pub fn new(folder: Option<&Path>) -> Self {
        Self { folder: folder.map(Path::to_owned), ..Self::default() }
    }

    pub fn get(&self, kind: &str, key: &Key) -> Option<Vec<u8>> {
        let path = self.path(kind, key)?;
        let bytes = std::fs::read(&path).ok()?;
        let entry = bytes.split_first_chunk().filter(|(sum, contents)| blake3::hash(contents) == **sum);
        if entry.is_none() {
            self.complain(format!("{} was damaged, and is made again", path.display()));
        }
        entry.map(|(_, contents)| contents.to_vec())
    }

    pub fn put(&self, kind: &str, key: &Key, contents: &[u8]) {
        let Some(path) = self.path(kind, key) else { return };
        let written =
            path.parent().map_or(Ok(()), std::fs::create_dir_all).map_err(Into::into).and_then(|()| {
                truexec_tensor::write_atomically(&path, |file| {
                    file.write_all(blake3::hash(contents).as_bytes())?;
                    Ok(file.write_all(contents)?)
                })
            });
        if let Err(error) = written {
            self.complain(format!(
                "builds stay slow, since the cache fails: {error:#}; set TRUEXEC_CACHE to another folder"
            ));
        }
    }

    /// What has gone wrong since the last call, which the user should know.
    pub fn take_trouble(&self) -> Option<String> {
        self.trouble.lock().ok()?.take()
    }

    fn complain(&self, message: String) {
        if let Ok(mut trouble) = self.trouble.lock() {
            trouble.get_or_insert(message);
        }
    }

    fn path(&self, kind: &str, key: &Key) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(kind).join(blake3::Hash::from(*key).to_hex().as_str()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_entry_is_a_miss_and_is_reported() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, key) = (Cache::new(Some(folder.path())), key(&["source"]));
        cache.put("kernels", &key, b"machine code");
        assert_eq!(cache.get("kernels", &key).unwrap(), b"machine code");
        let path = cache.path("kernels", &key).unwrap();
        let whole = std::fs::read(&path).unwrap();
        for damaged in [&whole[..0], &whole[..20], &whole[..40], &[&whole[..], b"!"].concat()] {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!(cache.get("kernels", &key), None);
            assert!(cache.take_trouble().unwrap().contains("was damaged"));
        }
    }

    #[test]
    fn readers_never_see_half_of_an_entry() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, key) = (&Cache::new(Some(folder.path())), &key(&["source"]));
        std::thread::scope(|scope| {
            for byte in 0..4 {
                scope.spawn(move || {
                    for _ in 0..10 {
                        cache.put("kernels", key, &[byte; 100_000]);
                        assert_eq!(cache.get("kernels", key).unwrap().len(), 100_000);
                    }
                });
            }
        });
        assert_eq!(cache.take_trouble(), None);
    }

    #[test]
    fn a_folder_that_cannot_be_made_is_reported() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = Cache::new(Some(file.path()));
        cache.put("kernels", &key(&[]), b"");
        assert!(cache.take_trouble().unwrap().contains("TRUEXEC_CACHE"));
    }
}
