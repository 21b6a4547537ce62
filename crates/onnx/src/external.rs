//! Tensors stored in files beside the model. No location leads out of the model's folder.

use crate::identify::is_lfs_pointer;
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use onnx_protobuf::StringStringEntryProto;
use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use truexec_tensor::{SourceFile, map_file};

/// A smaller file is read, since a process may have only some 65,000 mappings.
pub const MIN_MAPPED_MODEL_BYTES: u64 = 1 << 16;

/// The files that one model refers to, each mapped once.
#[derive(Default)]
pub struct Sidecars {
    model_path: Option<PathBuf>,
    /// The path and the contents, by location.
    files: HashMap<String, (PathBuf, Bytes)>,
    pub sources: Vec<SourceFile>,
}

impl Sidecars {
    pub fn beside(model_path: &Path) -> Self {
        Self { model_path: Some(model_path.into()), ..Self::default() }
    }

    /// The bytes that a tensor's `external_data` name. `needed` is their number, if the type tells it.
    pub fn read(&mut self, entries: &[StringStringEntryProto], needed: Option<usize>) -> Result<Bytes> {
        let entry = |key| entries.iter().find(|entry| entry.key == key).map(|entry| entry.value.trim());
        let number = |key| {
            let parse =
                |text: &str| text.parse().with_context(|| format!("its {key} `{text}` is not a size"));
            entry(key).filter(|text| !text.is_empty()).map(parse).transpose()
        };
        let location = entry("location").context("its external data has no location")?;
        if !self.files.contains_key(location) {
            let path = self.locate(location)?;
            let (bytes, source) = map_file(&path, MIN_MAPPED_MODEL_BYTES)
                .with_context(|| format!("cannot read {}", path.display()))?;
            self.sources.push(source);
            self.files.insert(location.into(), (path, bytes));
        }
        let (path, file) = &self.files[location];
        let shown = path.display();
        ensure!(
            !is_lfs_pointer(file),
            "{shown} is a Git LFS pointer, not the data itself; run `git lfs pull`"
        );
        let offset: usize = number("offset")?.unwrap_or(0);
        let declared = number("length")?.filter(|&length| length > 0);
        let length = declared.or(needed).unwrap_or(file.len().saturating_sub(offset));
        match offset.checked_add(length) {
            Some(end) if end <= file.len() => Ok(file.slice(offset..end)),
            _ => bail!(
                "it takes {length} bytes at offset {offset} of {shown}, which has only {} bytes; \
                 that file is incomplete or belongs to another model",
                file.len()
            ),
        }
    }

    /// Looks beside the path as it was typed, then beside its target if it is a link. In Hugging Face's
    /// cache both the model and its data are links into a third folder.
    fn locate(&self, location: &str) -> Result<PathBuf> {
        let Some(model_path) = &self.model_path else {
            bail!(
                "its data is in the file `{location}`; load the model from its path, so that it can be found"
            );
        };
        let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        ensure!(
            Path::new(location).components().all(stays_inside),
            "its data's location `{location}` is outside the model's folder; save the model with its data beside it"
        );
        let folders = [std::path::absolute(model_path)?, model_path.canonicalize()?]
            .map(|path| path.parent().and_then(|folder| folder.canonicalize().ok()).unwrap_or(path));
        let Some(found) = folders.iter().find_map(|folder| folder.join(location).canonicalize().ok()) else {
            bail!(
                "its data file {} is missing; copy it beside the model",
                folders[0].join(location).display()
            );
        };
        ensure!(
            folders.iter().any(|folder| found.starts_with(folder)),
            "its data file `{location}` is a link to {}, outside the model's folder; copy the data beside the model",
            found.display()
        );
        ensure!(found.is_file(), "its data's location `{location}` is not a file");
        Ok(found)
    }
}
