//! `truexec explain`: the findings of saved reports, and of trtexec's logs and exports.

use crate::Status;
use crate::console::note;
use crate::results::ResultArgs;
use anyhow::Result;
use clap::Args;
use std::path::{Path, PathBuf};
use truexec_build::Sources;
use truexec_report::{Explanation, Saved};
use truexec_tensor::identity;

#[derive(Args)]
pub struct Arguments {
    /// Reports, trtexec's logs or exports, folders of them, or - for standard input
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    results: ResultArgs,
}

pub fn run(arguments: &Arguments) -> Result<Status> {
    let files: Vec<&Path> = arguments.files.iter().map(PathBuf::as_path).collect();
    arguments.results.check(
        &[],
        &Sources::new(files.iter().copied().chain(runs_in_the_way(&files, &arguments.results))),
    )?;
    arguments.results.deliver(&Explanation::of_saved(read(&files)?), &[])?;
    Ok(Status::Done)
}

/// The results' files that are runs in a folder among `files`. A folder's other files, such as an earlier
/// explanation, are passed over and may be replaced.
pub fn runs_in_the_way<'a>(files: &[&Path], ResultArgs { json, html, csv }: &'a ResultArgs) -> Vec<&'a Path> {
    let is_run_in_folder = |path: &&Path| {
        let is_in_folder = files.iter().any(|folder| identity(path).parent() == Some(&identity(folder)));
        is_in_folder && path.is_file() && Saved::default().add_path(path).is_ok()
    };
    [json, html, csv].into_iter().filter_map(Option::as_deref).filter(is_run_in_folder).collect()
}

/// Reads the files, and says what in them was passed over.
pub fn read(files: &[&Path]) -> Result<Saved> {
    let mut saved = Saved::default();
    for stretch in files.chunk_by(|&file, &next| file != "-" && next != "-") {
        match stretch {
            [only] if *only == "-" => saved.add("standard input", std::io::stdin().lock())?,
            paths => saved.add_paths(paths)?,
        }
    }
    saved.skipped.iter().for_each(note);
    Ok(saved)
}
