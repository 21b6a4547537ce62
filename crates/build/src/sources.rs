//! The files that a job reads, by name or through a model or a folder, which no result may replace.

use crate::{Calib, Options, data_reader};
use anyhow::{Result, ensure};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use truexec_engine::{EngineFile, Model, Shapes};
use truexec_error::ErrorKind;
use truexec_tensor::names_file;

/// What a job reads: models, engines, logs, and data in any form that an option takes.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    named: Vec<PathBuf>,
    /// Finding these loads the models, so it waits for a target that exists.
    indirect: OnceLock<Vec<PathBuf>>,
}

impl Sources {
    /// Each of `named` is a file, a folder, or `name:FILE,...`.
    pub fn new(named: impl IntoIterator<Item: AsRef<Path>>) -> Self {
        // The working folder may have changed by the time that a result is written.
        let anchored =
            |path: &Path| std::path::absolute(path).ok().filter(|path| path.exists()).unwrap_or(path.into());
        Self {
            named: named.into_iter().map(|path| anchored(path.as_ref())).collect(),
            indirect: OnceLock::new(),
        }
    }

    /// What a build of the ONNX file `model` reads.
    pub fn of_build(model: &Path, options: &Options) -> Self {
        let calib = if let Some(Calib::Files(files)) = &options.calib { Some(files) } else { None };
        Self::new(calib.into_iter().chain(&options.input_files).map(Path::new).chain([model]))
            .and(&options.functions)
    }

    /// These, and some more files.
    pub fn and(self, files: &[PathBuf]) -> Self {
        Self::new(self.named.iter().chain(files))
    }

    /// Fails if writing `target` would replace one of them.
    pub fn check(&self, target: &Path) -> Result<()> {
        let is_among = |files: &[PathBuf]| files.iter().any(|file| names_file(file, target));
        let is_read = is_among(&self.named)
            || target.is_file() && is_among(self.indirect.get_or_init(|| self.find_indirect()));
        ensure!(
            !is_read,
            ErrorKind::BadOption
                .error(format!("{} is being read; write the result to another file", target.display()))
        );
        Ok(())
    }

    /// The models' external data, the engines' ONNX files, and the inputs' files in folders.
    fn find_indirect(&self) -> Vec<PathBuf> {
        let mut files = Vec::new();
        for model in self.named.iter().flat_map(|source| models_at(source)) {
            files.extend(model.files().iter().map(|file| file.path().to_owned()));
            let reader = data_reader(&model.graph.inputs, &Shapes::default());
            files.extend(
                self.named
                    .iter()
                    .filter(|source| source.is_dir())
                    .flat_map(|folder| reader.files_under(folder)),
            );
        }
        files
    }
}

/// The model in the file at `path`, if any; and for an engine, the one that it was built from too.
fn models_at(path: &Path) -> Vec<Model> {
    // Looking into a pipe would take its bytes away.
    let load = |path: &Path| path.is_file().then(|| Model::load(path).ok()).flatten();
    match EngineFile::is_engine(path).then(|| EngineFile::open(path)) {
        Some(Ok(engine)) => {
            engine.model().into_iter().chain(engine.origin().source.as_deref().and_then(load)).collect()
        }
        _ => load(path).into_iter().collect(),
    }
}
