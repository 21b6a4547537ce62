//! Running other programs, with errors that show the command.

use anyhow::{Context, Result, ensure};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// The workspace's folder.
pub fn root() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask)
}

/// A path in Cargo's build folder, where everything that a task makes is kept.
pub fn in_target(name: &str) -> PathBuf {
    root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into())).join(name)
}

/// Runs a command to its end; a nonzero exit status is an error.
pub trait Run {
    /// Lets the program write to the terminal.
    fn run(&mut self) -> Result<()>;
    /// Returns what the program wrote to standard output.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(Stdio::inherit()).read().map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let words = [self.get_program()].into_iter().chain(self.get_args());
        let shown = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        eprintln!("$ {shown}");
        let output =
            self.stderr(Stdio::inherit()).output().with_context(|| format!("cannot start `{shown}`"))?;
        ensure!(output.status.success(), "`{shown}` failed ({})", output.status);
        Ok(String::from_utf8(output.stdout)?)
    }
}
