//! Internal to truexec: photographs and text as a model's inputs.
//!
//! Each becomes a [`DataSet`], as folders of arrays do, so all that takes samples takes these too. Only the
//! command links this crate: a server has no use for its decoders and tokenizers.

mod images;
mod preprocess;
mod text;

pub use preprocess::Preprocess;
pub use text::Tokenizer;

use anyhow::Result;
use std::io::Read;
use std::path::Path;
use truexec_quant::{Cache, DataSet};

/// What turns files that are not arrays into inputs.
#[derive(Clone)]
pub enum Decoder {
    /// JPEG and PNG files.
    Images(Preprocess),
    /// A text file with a sample on each line.
    Text(Tokenizer),
}

impl Decoder {
    /// The samples that `source` names, or `None` if it names arrays or a calibration cache.
    pub fn data_set(&self, source: &str) -> Result<Option<DataSet>> {
        if holds_arrays(source) {
            return Ok(None);
        }
        Ok(Some(match self {
            Self::Images(preprocess) => images::data_set(source, preprocess)?,
            Self::Text(_) if !Path::new(source).is_file() => return Ok(None),
            Self::Text(tokenizer) => text::data_set(source, tokenizer),
        }))
    }
}

/// Whether `source` is a JPEG or PNG file, or a folder that has those and no arrays.
pub fn holds_images(source: &str) -> bool {
    !holds_arrays(source) && images::find(source).is_ok()
}

/// Whether `source` is named as a text file is, and is no calibration cache.
pub fn holds_text(source: &str) -> bool {
    has_ending(Path::new(source), &["txt"]) && !holds_arrays(source)
}

fn has_ending(path: &Path, endings: &[&str]) -> bool {
    path.extension().is_some_and(|own| endings.iter().any(|ending| own.eq_ignore_ascii_case(ending)))
}

fn holds_arrays(source: &str) -> bool {
    let path = Path::new(source);
    let is_named_so = |path: &Path| has_ending(path, &["npy", "npz", "pb", "bin", "raw"]);
    if !path.is_dir() {
        return is_named_so(path) || path.is_file() && (Cache::is_cache(source) || starts_like_numpy(path));
    }
    // Photographs often have `labels.npy` beside them, and arrays a preview.
    let files = || images::files_under(path).flatten();
    let arrays =
        files().filter(|file| is_named_so(file) && file.file_stem().is_none_or(|stem| stem != "labels"));
    let count = arrays.count();
    count > 0 && count >= files().filter(|file| images::is_image(file)).count()
}

fn starts_like_numpy(path: &Path) -> bool {
    let mut start = [0; 4];
    let read = std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start));
    read.is_ok() && matches!(&start, b"\x93NUM" | b"PK\x03\x04")
}
