//! `truexec explain`: the findings of saved reports, and of trtexec's logs and exports.

use crate::Status;
use crate::console::note;
use crate::results::ResultArgs;
use anyhow::Result;
use clap::Args;
use std::path::{Path, PathBuf};
use truexec_report::{Explanation, Saved};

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
    arguments.results.check(&[], &files)?;
    arguments.results.deliver(&Explanation::of_saved(read(&files)?), &[])?;
    Ok(Status::Done)
}

/// Reads the files, and says what in them was passed over.
pub fn read(files: &[&Path]) -> Result<Saved> {
    let mut saved = Saved::default();
    for &file in files {
        if file == "-" {
            saved.add("standard input", std::io::stdin().lock())?
        } else {
            saved.add_path(file)?
        }
    }
    saved.skipped.iter().for_each(note);
    Ok(saved)
}
