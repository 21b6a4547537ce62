//! The files that a command reads, by name or through a model or a folder, which no result may replace.

use crate::open::data_reader;
use std::path::{Path, PathBuf};
use truexec_engine::{EngineFile, Model, Shapes};
use truexec_tensor::names_file;

/// `files`, and those of the `data` options that were given.
pub fn sources<'a>(files: &[&'a Path], data: &[&'a Option<String>]) -> Vec<&'a Path> {
    files.iter().copied().chain(data.iter().copied().flatten().map(Path::new)).collect()
}

/// Whether the arguments `sources` lead to `file`.
pub fn is_read(file: &Path, sources: &[&Path]) -> bool {
    sources.iter().any(|source| names_file(source, file))
        || file.is_file() && read_through(sources).iter().any(|read| names_file(read, file))
}

/// The models' external data, the engines' ONNX files, and the inputs' files in folders.
fn read_through(sources: &[&Path]) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for model in sources.iter().flat_map(|source| models_at(source)) {
        files.extend(model.files().iter().map(|file| file.path().to_owned()));
        let reader = data_reader(&model.graph.inputs, &Shapes::default());
        files.extend(
            sources.iter().filter(|source| source.is_dir()).flat_map(|folder| reader.files_under(folder)),
        );
    }
    files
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
