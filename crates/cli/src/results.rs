//! Where a result goes: the terminal, and any of JSON, HTML and CSV.
//!
//! Destinations are checked before the work starts. One that fails afterwards does not cost the others.

use crate::console::{WrongUsage, print};
use anyhow::{Result, ensure};
use clap::Args;
use std::io::Write;
use std::path::{Path, PathBuf};
use truexec_build::Sources;
use truexec_report::{Render, to_json};
use truexec_tensor::identity;

#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Output (a FILE of - is standard output, which then holds nothing else)")]
pub struct ResultArgs {
    /// Write the whole result as JSON
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Write a self-contained page with charts
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Write the data as a table
    #[arg(long, value_name = "FILE")]
    pub csv: Option<PathBuf>,
}

/// A file that may be wanted, and the way to its text.
pub type Document<'a> = (&'a Option<PathBuf>, &'a dyn Fn() -> Result<String>);

/// `files`, and those of the `data` options that were given.
pub fn sources(files: &[&Path], data: &[&Option<String>]) -> Sources {
    Sources::new(files.iter().copied().chain(data.iter().copied().flatten().map(Path::new)))
}

pub fn is_standard_output(path: &Path) -> bool {
    path == "-"
}

impl ResultArgs {
    /// Fails unless these files and `more` can all be written, and none is among the `sources`.
    pub fn check(&self, more: &[&Option<PathBuf>], sources: &Sources) -> Result<()> {
        let targets = [&self.json, &self.html, &self.csv].into_iter().chain(more.iter().copied());
        check_targets(targets.flatten().map(PathBuf::as_path), sources)
    }

    /// Whether one of these files is standard output.
    pub fn takes_standard_output(&self) -> bool {
        [&self.json, &self.html, &self.csv].into_iter().flatten().any(|path| is_standard_output(path))
    }

    /// Writes the wanted files, and the summary unless one of them took standard output.
    pub fn deliver(&self, result: &impl Render, more: &[Document]) -> Result<()> {
        let own: [Document; 3] = [
            (&self.json, &|| to_json(result)),
            (&self.html, &|| Ok(result.html())),
            (&self.csv, &|| Ok(result.csv())),
        ];
        let wanted = || own.iter().chain(more).filter_map(|(path, text)| Some((path.as_deref()?, text)));
        let mut outcome =
            if wanted().any(|(path, _)| is_standard_output(path)) { Ok(()) } else { print(result.text()) };
        for (path, text) in wanted() {
            outcome = outcome.and(text().and_then(|text| write(path, &text)));
        }
        outcome
    }
}

/// Like [`check_targets`], for a binary file.
pub fn check_output(target: &Path, sources: &Sources) -> Result<()> {
    ensure!(
        !is_standard_output(target),
        WrongUsage("this result is binary, so it cannot go to standard output; name a file".into())
    );
    check_targets([target], sources)
}

/// Fails unless each target can be written, and is neither another nor among the `sources`.
pub fn check_targets<'a>(targets: impl IntoIterator<Item = &'a Path>, sources: &Sources) -> Result<()> {
    let mut taken = Vec::new();
    for target in targets {
        let (name, same) = (target.display(), identity(target));
        if !is_standard_output(target) {
            sources.check(target).map_err(WrongUsage::of)?;
        }
        ensure!(
            !taken.contains(&same),
            WrongUsage(format!("two results would go to {name}; give each its own file"))
        );
        if !is_standard_output(target) {
            truexec_tensor::check_writable(target)?;
        }
        taken.push(same);
    }
    Ok(())
}

pub fn write(path: &Path, text: &str) -> Result<()> {
    match is_standard_output(path) {
        true => print(text),
        false => truexec_tensor::write_atomically(path, |file| Ok(file.write_all(text.as_bytes())?)),
    }
}
